"""Whether clusters are distinct: each pair must fit better than any one-peaked spread between them.

A mixture can imitate any distribution, so a gain in likelihood is no evidence of groups. For two
clusters, let a unit's parameters be θ_a + t (θ_b − θ_a). The mixture puts t at 0 and 1. Its rival
gives t any unimodal distribution, fitted by nonparametric maximum likelihood on a grid.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
from scipy import special

from flexlogit.families import Outcome
from flexlogit.methods.cluster import mixture
from flexlogit.methods.cluster.inference import Appraisal
from flexlogit.methods.cluster.layout import Layout, Spread
from flexlogit.methods.cluster.unimodal import best_mixture, best_unimodal
from flexlogit.methods.cluster.units import Units

_MARGIN = 1.0  # In log-likelihood. Twice that for single measurements, which can line up by chance.
_MARGIN_EACH = 0.002  # For each unit of the smaller cluster, since the rival's grid is never exact.
# To suggest peaks, a free distribution must beat a unimodal one by this, and by this for each unit.
_BUMPY, _BUMPY_EACH = 8.0, 0.01
_VALLEY, _VALLEY_ROWS = 0.9, 0.15  # Its greatest height over the lower peak, in this share of rows.
# Bhattacharyya's coefficient. Normals that overlap more are under 1.7 SD apart, and have one peak.
_MOST_OVERLAP = 0.7
_BETWEEN, _BEYOND = 8, 12  # Steps of the grid from one cluster to the other, and past each.
_VALLEY_SAMPLE = 2_000
_MANY_GROUPS = 100
_FINE = 41  # Points of the grid for measurements.
_FEWEST_EVENTS = 0.05  # A unit that expects fewer is as good as separated.
_KEPT = 0.01  # Of the pair's own density, so that a unit beyond the grid cannot decide.


def are_distinct(units: Units, fitted: Appraisal) -> bool:
    layout, point = fitted.layout, fitted.point
    shrunk = (1 - fitted.freedom[layout.slots[:, layout.varying]]).sum() / layout.k
    shaping = layout.lead - sum(layout.shared) - layout.triangle.sum() - shrunk
    return all(
        pair.overlap < _MOST_OVERLAP
        and _has_valley(units, layout, point, pair)
        and _beats_rivals(units, layout, pair, shaping)
        for pair in _neighbours(units, layout, point)
    )


def are_bumpy(units: Units, fitted: Appraisal) -> bool:
    """Whether some pair's line has peaks that the pair misses, and more clusters might fit."""
    for pair in _neighbours(units, fitted.layout, fitted.point):
        *_, (ratios, peaks) = pair.lines()
        bar = best_mixture(ratios, units.counts) - _BUMPY - _BUMPY_EACH * units.counts.sum()
        if bar > 0 and best_unimodal(ratios, units.counts, peaks, bar) < bar:
            return True
    return False


@dataclass(frozen=True)
class _Pair:
    units: Units
    layout: Layout  # Of one cluster.
    first: np.ndarray
    second: np.ndarray
    overlap: float
    smaller: float  # The units that the smaller cluster expects.
    fitted: np.ndarray  # Each unit's log density in the mixture.
    chance: np.ndarray  # The pair's share of that.
    prior: np.ndarray  # Its share beforehand.

    def lines(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each of a few kernels: the units' densities along the line, over those in the
        mixture; and the clusters' places on the line.

        The first kernel is the clusters' own. The second is narrower, which leaves more of their
        spread for the rival to shape.
        """
        layout, steps = self.layout, self._steps()
        table = self.first + steps[:, None] * (self.second - self.first)
        yield self._line(layout, steps, table)
        if layout.spread.effects:
            table[:, layout.extras.stop : layout.lead] = self._narrowed_root()[layout.triangle]
        elif self.units.is_grouped or layout.family.levels or not layout.family.extra_count:
            return
        elif layout.family.has_scale:
            layout, steps, table = self._measured()
        else:
            table[:, layout.columns] /= 2
        yield self._line(layout, steps, table)

    def _line(
        self, layout: Layout, steps: np.ndarray, table: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        logs = mixture.log_joints(self.units, layout, layout.pack(table[:, None]))[:, 0]
        own = self.prior * np.exp(np.fmin(np.fmax(logs - self.fitted, -50), 50))
        ratios = (1 - _KEPT) * (1 - self.chance + own) + _KEPT
        return ratios, np.abs(steps[:, None] - [0, 1, 0.5]).argmin(axis=0)

    def etas(self, rows: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
        """In the first cluster, and the change from there to the second."""
        start, end = (
            np.array([self.first, self.second])[:, : self.layout.columns] @ self.units.x[:, rows]
        )
        return start + self.units.outcome.offset[rows], end - start

    def _steps(self) -> np.ndarray:
        """Values of t that are evenly spaced on the link scale, but skip the stretch in which a
        mean is as good as 0 or 1.
        """
        units, family = self.units, self.layout.family
        places = np.arange(-_BEYOND, _BETWEEN + _BEYOND + 1) / _BETWEEN
        if not family.can_separate or family.levels:
            return places
        rows = np.linspace(0, units.rows - 1, min(units.rows, 100)).astype(np.int64)
        least = _FEWEST_EVENTS / (units.outcome.trials * units.per_row(units.sizes))[rows]
        high = family.eta(1 - least) if family.distribution.means[1] == 1 else np.inf
        fine, (start, change) = (
            np.linspace(places[0], places[-1], 8 * places.size - 7),
            self.etas(rows),
        )
        moves = np.diff(np.clip(start + fine[:, None] * change, family.eta(least), high), axis=0)
        lengths = np.append(0.0, np.cumsum(np.sqrt((moves**2).mean(axis=1)) + 1e-9))
        low, top = np.interp([0, 1], fine, lengths)
        wanted = low + places * (top - low)
        return np.interp(wanted[(wanted > -1e-9) & (wanted < lengths[-1] + 1e-9)], lengths, fine)

    def _narrowed_root(self) -> np.ndarray:
        """Of the random effects, with half of their spread along the line."""
        z, root = np.array(self.layout.spread.effects) @ self.units.x, self.layout.root(self.first)
        along = np.linalg.lstsq(root, np.linalg.lstsq(z.T, self.etas(slice(None))[1])[0])[0]
        root = root - 0.5 * np.outer(root @ along, along) / (along @ along + 1e-300)
        return np.linalg.qr(root.T, "r").T

    def places(self) -> np.ndarray:
        """Each measurement's own t."""
        (start, change), family, y = (
            self.etas(slice(None)),
            self.layout.family,
            self.units.outcome.y,
        )
        least = family.link.means[0] + 1e-3 * np.abs(y).mean()
        return (family.eta(np.maximum(y, least)) - start) / np.where(change, change, 1)

    def _measured(self) -> tuple[Layout, np.ndarray, np.ndarray]:
        """Plain errors, narrower than either cluster's, on a grid over the pair's own rows."""
        layout, outcome = replace(self.layout, spread=Spread()), self.units.outcome
        start, change = self.etas(slice(None))
        weights = self.chance * self.units.counts * change**2 + 1e-300
        places = self.places()
        ends = np.quantile(places, [0.002, 0.998], weights=weights, method="inverted_cdf")
        steps = np.linspace(min(ends[0], 0), max(ends[1], 1), _FINE)
        table = layout.with_spread(
            self.first + steps[:, None] * (self.second - self.first), np.zeros(0)
        )
        precision = layout.family.expected.rows(start, outcome).weight.mean()  # At σ = 1.
        width = 0.6 * (steps[1] - steps[0]) * np.sqrt(np.mean(change**2) * precision)
        narrower = min(self.first[layout.columns], self.second[layout.columns]) - np.log(2)
        table[:, layout.columns] = max(np.log(width + 1e-100), narrower)
        return layout, steps, table


def _beats_rivals(units: Units, layout: Layout, pair: _Pair, shaping: float) -> bool:
    """Each of a cluster's `shaping` degrees of freedom gains it about ½ by chance, and its rival
    may not.
    """
    margin = _MARGIN * (1 + (layout.family.has_scale and not units.is_grouped))
    bar = -margin - _MARGIN_EACH * pair.smaller - shaping / 2
    if units.is_grouped and not layout.plain_family.extra_count:
        # A few groups show no shape, and BIC against normal effects is then protection enough.
        bar *= min(units.counts.sum() / _MANY_GROUPS, 1.0)
    return all(best_unimodal(r, units.counts, peaks, bar) < bar for r, peaks in pair.lines())


def _has_valley(units: Units, layout: Layout, point: np.ndarray, pair: _Pair) -> bool:
    """Whether the whole mixture's density of a single measurement dips between the pair, and the
    rows are fewer there than at either peak. If not, the pair only helps to draw one peak, with an
    edge or beside other clusters that the rival cannot match.
    """
    if units.is_grouped or not layout.family.has_scale:
        return True
    rows = np.linspace(0, units.rows - 1, min(units.rows, _VALLEY_SAMPLE)).astype(np.int64)
    (start, change), steps = pair.etas(rows), np.linspace(-1, 2, 49)[:, None]
    outcome = Outcome.of(layout.plain_family.inverse(start + steps * change)[0].ravel())
    etas = layout.unpack(point)[:, : layout.columns] @ units.x[:, rows] + units.outcome.offset[rows]
    densities = [
        replace(family, limits=()).rows(np.tile(eta, steps.size), outcome).loglik
        for family, eta in zip(layout.families(point), etas, strict=True)
    ]
    prior = np.log(mixture.prior(units.z[:, rows], layout, point) + 1e-300)
    logs = np.fmax(
        np.reshape(densities, (layout.k, steps.size, -1)), -1e100
    )  # Past a link's range.
    heights = mixture.log_total(logs + prior[:, None])
    peaks = np.minimum(np.maximum.accumulate(heights), np.maximum.accumulate(heights[::-1])[::-1])
    depths = np.where((steps > -0.5) & (steps < 1.2), heights - peaks, 0.0)
    counts = units.counts[rows] * (depths.min(axis=0) < np.log(_VALLEY))
    if counts.sum() < _VALLEY_ROWS * units.counts[rows].sum():
        return False
    valley = steps[depths.argmin(axis=0), 0]
    left, right = (
        steps[np.where(side * (steps - valley) > 0, heights, -np.inf).argmax(axis=0), 0]
        for side in (-1, 1)
    )
    reach, places = np.minimum(valley - left, right - valley) / 2, pair.places()[rows]
    middle, *sides = (counts @ (np.abs(places - each) <= reach) for each in (valley, left, right))
    return bool(middle < _VALLEY * min(sides))


def _neighbours(units: Units, layout: Layout, point: np.ndarray) -> Iterator[_Pair]:
    """The pairs that overlap, and enough others to join all the clusters."""
    own, prior, single = (
        layout.unpack(point),
        mixture.prior(units.z, layout, point),
        layout.with_k(1),
    )
    logs = mixture.log_joints(units, single, single.pack(own[:, None]))[:, 0]
    chances = special.softmax(logs + np.log(prior + 1e-300), axis=0)
    roots = np.sqrt(chances / (chances @ units.counts + 1e-300)[:, None])
    overlaps, parts = roots * units.counts @ roots.T, np.arange(layout.k)
    for a, b in sorted(combinations(range(layout.k), 2), key=lambda pair: -overlaps[pair]):
        if parts[a] != parts[b] or overlaps[a, b] > 0.1:
            parts[parts == parts[b]] = parts[a]
            # The rival has no model of membership within the pair, so the mixture does without too.
            together, sizes, weights = (
                prior[a] + prior[b],
                prior[[a, b]] @ units.counts,
                prior.copy(),
            )
            weights[[a, b]] = together * sizes[:, None] / sizes.sum()
            joints = logs + np.log(weights + 1e-300)
            fitted = mixture.log_total(joints)
            chance = np.minimum(np.exp(joints[[a, b]] - fitted).sum(axis=0), 1.0)
            yield _Pair(
                units, single, own[a], own[b], overlaps[a, b], sizes.min(), fitted, chance, together
            )
