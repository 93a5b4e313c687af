"""The parametric bootstrap for scores: outcomes drawn from the null fit, and the null refitted."""

import numpy as np

from flexlogit.engine.jit import kernel
from flexlogit.engine.newton import Evaluation, maximize
from flexlogit.engine.rowmath import family_rows, packed, scratch
from flexlogit.engine.simd import WIDE, add_rows
from flexlogit.methods.change.contrasts import Contrasts, Scores
from flexlogit.methods.change.resampling import spelled_out

_MOST_ROWS = 1_500
_STAND_INS = 320
_CLOSE = 0.02  # A squared step, in standard errors.
_MOST_WORK = 2e6  # Rows times columns squared, in one Newton step of one draw.
_TILE = 16  # Rows whose terms stay in the fastest cache.
_LOGLIK, _RESIDUAL, _WEIGHT = range(3)


def is_possible(contrasts: Contrasts) -> bool:
    """Refits would be too slow with very many columns, or at the bounds of a link."""
    null = contrasts.null
    work = min(null.fit.observations, _MOST_ROWS) * null.fit.terms.size**2
    return work <= _MOST_WORK and not null.family.is_bounded and null.series.whole is not None


class ScoreBootstrap:
    batch = 8 * WIDE

    def __init__(self, contrasts: Contrasts) -> None:
        null, series = contrasts.null, contrasts.series
        self.contrasts, self.family, fit = contrasts, null.family, null.fit
        self.start, self.penalty = fit.parameters, np.diag(fit.penalty)
        if not null.is_constant:
            # With few events the maximum overfits, and draws from it are too predictable.
            ascent = fit.likelihood.climb(fit.flat, fit.penalty, firth=True, tolerance=1e-6)
            self.start = ascent.points[0]
        weight = null.terms.weight
        if series.observations <= _MOST_ROWS:
            rows, copies = spelled_out(series, null.eta, weight), np.ones(1)
        else:  # Events are rare, so a few rows can each stand for many.
            order = np.lexsort((np.round(null.eta, 9), series.z))
            cumulative = np.cumsum((weight * series.outcome.counts)[order])
            share = cumulative[-1] / _STAND_INS
            rows = order[np.searchsorted(cumulative, (np.arange(_STAND_INS) + 0.5) * share)]
            copies = np.maximum(np.round(share / weight[rows]), 1)
        is_poisson = self.family.distribution.support == "counts"
        self.trials = series.outcome.trials[rows] * (1 if is_poisson else copies)
        self.offset = series.outcome.offset[rows] + (np.log(copies) if is_poisson else 0)
        self.x = x = packed(contrasts.null_columns(rows).T)
        self.cuts = np.searchsorted(series.z[rows], contrasts.stops, side="right")
        # Each sum that is needed is of a row term times a feature: first those of a change's
        # score and its information, then those of a Newton step.
        one, z, width = np.ones(rows.size), series.z[rows], fit.terms.size
        left, right = np.triu_indices(width)
        m = series.m[rows]
        of_change = np.array([one, m, m * z, *x.T]) * m
        self.features = np.vstack([of_change, of_change * z, one, x.T, x.T[left] * x.T[right]])
        change, step = [_RESIDUAL] + [_WEIGHT] * (width + 2), [_LOGLIK] + [_RESIDUAL] * width
        self.terms = np.array(2 * change + step + [_WEIGHT] * left.size)
        self.for_change = 2 * len(change)
        self.lines = np.array([contrasts.a, contrasts.b])
        self.entries = np.empty((width, width), dtype=np.int64)
        self.entries[left, right] = self.entries[right, left] = len(step) + np.arange(left.size)

    def scores(self, rng: np.random.Generator, count: int) -> Scores:
        """Those of each draw, at its own fit of the null."""
        contrasts, y = self.contrasts, self.outcomes(rng, count)

        def objective(points: np.ndarray, runs: np.ndarray) -> Evaluation:
            return self._sums(y, points, runs, self.cuts[:0])[0]

        starts = np.tile(self.start, (count, 1))
        ascent = maximize(objective, starts, tolerance=_CLOSE, max_steps=25)
        # The pending step squares the remaining error, and `left` takes out most of that.
        points = ascent.points + ascent.steps * ascent.converged[:, None]
        (_, gradient, information, _), sums = self._sums(y, points, np.arange(count), self.cuts)
        (scores, with_one, with_z), across = sums[:3], sums[3:]
        ridge = np.eye(self.start.size) * (1e-9 + 1e-11 * information)
        whitening = np.linalg.inv(np.linalg.cholesky(information + ridge))
        across = np.einsum("ijd,jcd->icd", packed(whitening.transpose(1, 2, 0)), across)
        variances = contrasts.a[:, None] * with_one + contrasts.b[:, None] * with_z
        variances -= _summed_products(across, across)
        variances[variances < 1e-7] = np.inf
        left = np.einsum("id,icd->cd", packed((whitening @ gradient[..., None])[..., 0].T), across)
        pairs = None
        if contrasts.shape.changes == 2:
            pairs = (with_one[self.cuts.size :] - _summed_products(*np.split(across, 2, axis=1))).T
        return (scores - left).T, variances.T, pairs

    def _sums(
        self, y: np.ndarray, points: np.ndarray, runs: np.ndarray, cuts: np.ndarray
    ) -> tuple[Evaluation, np.ndarray]:
        """For the draws in `runs`: the null's likelihood, and a change's sums above any `cuts`."""
        skipped, room = 0 if cuts.size else self.for_change, -(-runs.size // WIDE) * WIDE
        above = np.empty((self.for_change // 2, cuts.size and self.lines.shape[1], room))
        totals = np.empty((self.terms.size - skipped, room))
        _drawn_sums(
            self.family.expected.compiled, self.x, self.offset, self.trials, y, runs, points,
            self.features[skipped:], self.terms[skipped:], cuts, self.lines, above, totals,
        )  # fmt: skip
        found = totals[self.for_change - skipped :, : runs.size].T
        value, gradient = packed(found[:, 0]), packed(found[:, 1 : 1 + self.start.size])
        information = packed(found[:, self.entries])
        if self.penalty.any():
            pull = points @ self.penalty
            value, gradient = value - 0.5 * (pull * points).sum(axis=1), gradient - pull
            information += self.penalty
        return Evaluation(value, gradient, information, information), above[..., : runs.size]

    def outcomes(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """A column for each draw. The test is best made conditional on the number of events."""
        series, eta = self.contrasts.series, self.x @ self.start + self.offset
        events = round(float(np.sum(series.outcome.counts * series.outcome.y)))
        if self.family.distribution.support == "counts":
            mean = self.family.mean(eta)
            return packed(rng.multinomial(events, mean / mean.sum(), count).T)
        if (self.trials == 1).all() and eta.size == series.observations:
            # Pareto sampling (Rosén, 1997): the rows of highest latent odds have the events.
            latent = rng.random((count, eta.size))
            latent /= 1 - latent
            latent *= np.divide(*self.family.inverse(eta)[:2])
            has_event = latent >= np.partition(latent, -events, axis=1)[:, -events, None]
            return packed(has_event.T.copy())
        # Row by row, since the generator sets itself up anew whenever the parameters change.
        trials = np.broadcast_to(self.trials[:, None], (eta.size, count))
        return self.family.draw(rng, eta[:, None], trials)


def _summed_products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("icd,icd->cd", left, right)


@kernel
def _drawn_sums(
    family: np.ndarray,
    x: np.ndarray,
    offset: np.ndarray,
    trials: np.ndarray,
    y: np.ndarray,
    runs: np.ndarray,
    points: np.ndarray,
    features: np.ndarray,
    terms: np.ndarray,
    cuts: np.ndarray,
    lines: np.ndarray,
    above: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Sum each feature times its row term, for the outcomes y[:, runs] at their own `points`.

    `totals` gets the sums over all rows. The first features come again times z, and `above` gets
    their sums with each column of the change, which is one of `lines` above its cut.
    Draws run along the outputs' last axis, and WIDE of them are taken side by side.
    """
    rows, width = x.shape
    given, found = scratch(3, _TILE * WIDE), scratch(3, _TILE * WIDE)
    eta, outcomes, sizes = given[0], given[1], given[2]
    loglik, residual, weight = found[_LOGLIK], found[_RESIDUAL], found[_WEIGHT]
    slopes, draws = scratch(width, WIDE), np.empty(WIDE, dtype=np.int64)
    for deck in range(0, runs.size, WIDE):
        sums, cut = scratch(terms.size, WIDE), cuts.size - 1
        for lane in range(WIDE):
            place = min(deck + lane, runs.size - 1)
            draws[lane] = runs[place]
            for column in range(width):
                slopes[column, lane] = points[place, column]
        for end in range(rows, 0, -_TILE):
            first = max(end - _TILE, 0)
            for i in range(first, end):
                for lane in range(WIDE):
                    at = np.uint64((i - first) * WIDE + lane)
                    eta[at], sizes[at] = offset[i], trials[i]
                    outcomes[at] = y[i, np.uint64(draws[lane])]
                add_rows(eta, i - first, x, i * width, slopes, 0, width)
            family_rows(family, eta, outcomes, sizes, loglik, residual, weight)
            top = end
            while top > first or (cut >= 0 and cuts[cut] == first):
                low = max(first, cuts[cut]) if cut >= 0 else first
                for each in range(terms.size):
                    source = terms[each] * _TILE + low - first
                    add_rows(sums, each, features, each * rows + low, found, source, top - low)
                if cut >= 0 and cuts[cut] == low:
                    for column in range(cut, above.shape[1], cuts.size):
                        a, b, half = lines[0, column], lines[1, column], above.shape[0]
                        for each in range(half):
                            for lane in range(WIDE):
                                line = a * sums[each, lane] + b * sums[half + each, lane]
                                above[each, column, np.uint64(deck + lane)] = line
                    cut -= 1
                top = low
        for each in range(terms.size):
            for lane in range(WIDE):
                totals[each, np.uint64(deck + lane)] = sums[each, lane]
