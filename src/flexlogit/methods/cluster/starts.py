"""Starting points for the search. All are tables of own parameters, a row for each cluster."""

import numpy as np

from flexlogit.families import Family, Outcome
from flexlogit.methods.cluster import mixture
from flexlogit.methods.cluster.layout import Layout
from flexlogit.methods.cluster.units import Units

_MOST_FITTED_ROWS = 60
_SCREENED_PER_KEPT = 6


class Proposer:
    """Proposes clusters around the single regression, on scales that the data set."""

    def __init__(self, units: Units, layout: Layout, pooled: np.ndarray) -> None:
        self.units, self.layout, self.pooled = units, layout.with_k(1), pooled
        family = layout.family.with_extras(pooled[layout.extras])
        self.x = units.x[layout.varying]
        eta = pooled[: layout.columns] @ units.x + units.outcome.offset
        self.errors, self.weights = _working_residuals(family, eta, units.outcome)
        self.row_counts = units.all_rows.counts
        self.gram = (self.x * self.row_counts) @ self.x.T / self.row_counts.sum()
        self.gram += np.diag(1e-9 * np.diag(self.gram) + 1e-12 * (np.diag(self.gram) == 0))
        if layout.penalties:  # Starts are to be no rougher than fits.
            usual = self.row_counts @ family.expected.rows(eta, units.outcome).weight
            self.gram += np.diag(np.array(layout.penalties[0])[layout.varying] / usual)
        # Multiplying standard normals by this moves the linear predictor by about one.
        self.shake = np.linalg.inv(np.linalg.cholesky(self.gram)) / np.sqrt(len(self.x))
        # How far clusters may lie apart on the link scale; for measurements, σ on that scale.
        self.spread, self.per_sigma = 1.0, 1.0
        if family.has_scale:
            self.spread = float(family.expected.rows(eta, units.outcome).weight.mean() ** -0.5)
            self.per_sigma = self.spread / float(np.exp(pooled[layout.columns]))
        elif not family.can_separate:
            self.spread = float(np.sqrt(np.average(self.errors**2, weights=self.row_counts)))

    def clusters(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Single clusters: fits to a few units, and random moves from the single regression."""
        layout = self.layout
        own = np.tile(self.pooled, (count, 1))
        is_binary = (
            layout.family.distribution.means[1] == 1 and self.units.outcome.trials.max() == 1
        )
        fitted = rng.random(count) < (0.2 if is_binary and not self.units.is_grouped else 0.75)
        moves = self._shaken(rng, (count,)) * self.spread * _log_uniform(rng, 0.4, 3, (count, 1))
        if is_binary:  # A mixture of steep curves looks shallow when pooled.
            steeper = _log_uniform(rng, 1, 6, (count, 1))
            moves = moves * steeper + (steeper - 1) * own[:, layout.varying]
        moves[fitted] = self._subset_fits(rng, int(fitted.sum()))
        own[:, layout.varying] += moves
        if layout.family.has_scale:
            rows = np.unique(rng.integers(self.units.rows, size=200))
            distances = np.sort(np.abs(self.errors[rows] - moves @ self.x[:, rows]), axis=1)
            ranks = (rng.uniform(0.08, 0.4, count) * rows.size).astype(np.int64)
            sigma = np.maximum(distances[np.arange(count), ranks], 1e-3 * self.spread)
            own[:, layout.columns] = np.log(sigma / self.per_sigma)
        return own

    def fresh(self, rng: np.random.Generator, k: int, count: int) -> np.ndarray:
        return self.clusters(rng, count * k).reshape(count, k, self.pooled.size)

    def split(self, rng: np.random.Generator, own: np.ndarray, which: np.ndarray) -> np.ndarray:
        """For each entry of `which`, the solution with that cluster parted in two."""
        layout, runs = self.layout, np.arange(which.size)
        grown = np.concatenate([np.tile(own, (which.size, 1, 1)), own[which, None]], axis=1)
        apart = np.zeros((which.size, own.shape[1]))
        directions = self._shaken(rng, which.shape)
        apart[:, layout.varying] = directions * rng.uniform(0.2, 0.9, (which.size, 1))
        if layout.family.has_scale:
            apart *= self.per_sigma * np.exp(own[which, layout.columns, None])
            apart[:, layout.columns] = rng.normal(scale=0.4, size=which.size)
        else:
            apart *= self.spread
        grown[runs, which] += apart
        grown[:, -1] -= apart
        if layout.membership:
            share = rng.uniform(0.2, 0.8, which.size)
            grown[runs, which, layout.lead] += np.log(share)
            grown[:, -1, layout.lead] += np.log1p(-share)
        return grown

    def insert(self, rng: np.random.Generator, own: np.ndarray, count: int) -> np.ndarray:
        """The solution with one more cluster: the most promising of many that were screened."""
        layout, units = self.layout, self.units
        present = layout.with_k(len(own))
        point = present.pack(own)
        joints = mixture.log_joints(units, present, point[None])[0]
        logits = present.unpack(point)[:, layout.lead :] @ units.z[: layout.membership]
        density = _log_sum(joints) - _log_sum(logits)
        candidates = self.clusters(rng, count * _SCREENED_PER_KEPT)
        common = np.r_[np.flatnonzero(layout.shared), layout.spreading]
        candidates[:, common] = own[0, common]
        ratios = mixture.log_joints(units, layout, layout.pack(candidates[:, None]))[:, 0] - density
        shares = _log_uniform(rng, 0.1, 1, (len(candidates), 1)) / (len(own) + 1)
        gains = np.log(1 - shares + shares * np.exp(np.minimum(ratios, 600))) @ units.counts
        kept = np.argsort(-gains, kind="stable")[:count]
        if layout.membership:
            candidates[:, layout.lead :] = own[:, layout.lead :].mean(axis=0)
            candidates[:, layout.lead] = _log_sum(own[:, layout.lead]) + np.log(shares[:, 0])
        return np.concatenate([np.tile(own, (count, 1, 1)), candidates[kept, None]], axis=1)

    def exchange(self, rng: np.random.Generator, own: np.ndarray, count: int) -> np.ndarray:
        """Pairs of clusters trade their fits on part of the data.

        Where two curves cross, or a factor's levels are tied together only by the weights,
        the wrong pairing is a local maximum that no small move escapes.
        """
        varying, results = self.layout.varying, np.tile(own, (count, 1, 1))
        for result in results:
            a, b = rng.choice(len(own), 2, replace=False)
            column = self.x[rng.integers(len(self.x))]
            pivot = column[rng.integers(column.size)]
            side = (column >= pivot if rng.random() < 0.5 else column <= pivot) * self.row_counts
            traded = self.x @ (side * ((own[b] - own[a])[varying] @ self.x)) / self.row_counts.sum()
            move = self.shake.T @ (self.shake @ traded) * len(self.x)
            result[a, varying] += move
            result[b, varying] -= move
        results[..., varying] += 0.1 * self.spread * self._shaken(rng, results.shape[:2])
        return results

    def varied(
        self,
        rng: np.random.Generator,
        k: int,
        count: int,
        bases: np.ndarray | None,
        leader: np.ndarray | None,
    ) -> np.ndarray:
        """`count` of each of four kinds, from any fits with k − 1 clusters and `leader` with k."""
        turns, spreading = np.arange(count), self.layout.spreading
        starts = [self.fresh(rng, k, 4 * count if bases is None else count)]
        if bases is not None:
            starts += [
                self.split(rng, bases[0], turns % (k - 1))
                if leader is None
                else self.exchange(rng, leader, count),
                self.insert(rng, bases[0], count),
                self.split(rng, bases[-1], (k - 2 - turns) % (k - 1)),
            ]
        own = np.concatenate(starts)
        if self.layout.spread:  # The whole of it would take in the clusters before they had formed.
            own[..., spreading] = self.pooled[spreading] * rng.uniform(0.25, 0.9, (len(own), 1, 1))
        return own

    def _shaken(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return rng.normal(size=(*shape, len(self.x))) @ self.shake

    def _subset_fits(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Least squares on the link scale through a few random units."""
        units, columns = self.units, len(self.x)
        per_unit = min(-(-units.rows // len(units)), _MOST_FITTED_ROWS)
        most = max(1, -(-2 * columns // per_unit))
        cumulative = np.cumsum(units.counts)
        chosen = np.searchsorted(cumulative, rng.random((count, most)) * cumulative[-1])
        lengths = np.diff(units.starts)[chosen, None]
        marks = np.arange(per_unit) + rng.random((count, most, 1))
        within = (marks * lengths / per_unit).astype(np.int64)
        rows = (units.starts[chosen, None] + within).reshape(count, most * per_unit)
        used = np.arange(most) < rng.integers(-(-most // 2), most + 1, (count, 1))
        weights = self.weights[rows] * np.repeat(used, per_unit, axis=1)
        x = self.x.T[rows]
        weighted = np.swapaxes(x * weights[..., None], 1, 2)
        strength = (1e-4 if self.layout.family.has_scale else 0.03) * weights.max(axis=1)
        information = weighted @ x + strength[:, None, None] * self.gram
        return np.linalg.solve(information, weighted @ self.errors[rows][..., None])[..., 0]


def _working_residuals(
    family: Family, eta: np.ndarray, outcome: Outcome
) -> tuple[np.ndarray, np.ndarray]:
    """How far each row's outcome lies from `eta` on the link scale, and its weight there."""
    if family.levels:
        _, residual, weight = family.rows(eta, outcome)
        return np.clip(residual / np.maximum(weight, 1e-100), -4, 4), weight
    mean = outcome.y
    if not family.has_scale:  # Off the values at which the link is infinite.
        mean = (outcome.y + 0.5) / (outcome.trials + (family.distribution.means[1] == 1))
    elif family.link.means[0] == 0:
        mean = np.maximum(mean, 0.01 * family.mean(eta))
    own = family.eta(mean)
    return own - eta, family.expected.rows(own, outcome).weight


def _log_uniform(
    rng: np.random.Generator, low: float, high: float, shape: tuple[int, ...]
) -> np.ndarray:
    return np.exp(rng.uniform(np.log(low), np.log(high), shape))


def _log_sum(logs: np.ndarray) -> np.ndarray:
    top = logs.max(axis=0)
    return top + np.log(np.exp(logs - top).sum(axis=0))
