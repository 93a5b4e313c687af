"""The columns that a change would add, on a grid of locations, less the null model's part."""

from functools import cached_property

import numpy as np

from flexlogit.engine import parallel
from flexlogit.engine.algebra import invert
from flexlogit.engine.chunks import add_up
from flexlogit.fitting.rows import Rows
from flexlogit.methods.change.null import Null
from flexlogit.methods.change.series import Shape

_LEAST_WEIGHT = 5.0
_MOST_SKEW = 0.25
_MOST_STOPS = 200
MOST_KINKS = 64  # A kink's score is so smooth in the location that more would add nothing.

# The scores' variances and, with two kinds of column, the covariance within each pair.
ScoreMoments = tuple[np.ndarray, np.ndarray | None]
Scores = tuple[np.ndarray, np.ndarray, np.ndarray | None]  # The scores, and then their moments.


class Contrasts:
    """Arrays run over the kind of column (jump, bend) first, and then over the locations."""

    def __init__(self, null: Null, shape: Shape, most: int | None = None) -> None:
        self.null, self.shape, self.series = null, shape, null.series
        series, most = self.series, most or (MOST_KINKS if shape.bends else _MOST_STOPS)
        picks = np.arange(series.ends.size)
        if picks.size > most:
            even = np.linspace(series.below[0], series.below[-1], most)
            picks = np.unique(np.minimum(np.searchsorted(series.below, even - 1e-6), picks[-1]))
        self.ends, self.below = series.ends[picks], series.below[picks]
        self.stops = series.stops[picks]
        # Each column is (a + b z) above its stop.
        kinds = [(np.ones(picks.size), np.zeros(picks.size))] * shape.jumps
        kinds += [(-self.stops, np.ones(picks.size))] * shape.bends
        self.a, self.b = (np.concatenate(each) for each in zip(*kinds, strict=True))
        self.stop_of = np.tile(np.arange(picks.size), len(kinds))
        self._by_weight = self._products(null.terms.weight)
        inverse = null.fit.inverse
        if null.fit.dependence.random:  # Only to tell which columns are informative.
            inverse = invert(self._by_weight[2] + np.diag(null.fit.penalty))
        self.projection = self._by_weight[1] @ inverse

    def raw_scores(self, residual: np.ndarray) -> np.ndarray:
        residual, z = residual * self.series.outcome.counts, self.series.z
        level, slope = (
            self.above(np.add.reduceat(each, np.append(0, self.ends)))
            for each in (residual, residual * z)
        )
        return self.a * level + self.b * slope

    def scores(self) -> np.ndarray:
        # A null fit that ends on a boundary has a score of its own, which is no sign of a change.
        fit = self.null.fit
        left_over = fit.sweep.gradient - fit.penalty * fit.parameters
        return self.raw_scores(self.null.residual) - self.projection @ left_over

    def covariance(self, variance: np.ndarray) -> np.ndarray:
        """Of the scores, given each row's variance."""
        is_model = variance is self.null.terms.weight
        own, across, plain = self._by_weight if is_model else self._products(variance)
        mixed, fit = self.projection @ across.T, self.null.fit
        if fit.terms.spans:  # A curve's unknown roughness is noise too.
            plain = plain + np.diag(fit.scale * fit.penalty)
        return own - mixed - mixed.T + self.projection @ plain @ self.projection.T

    @cached_property
    def information(self) -> np.ndarray:
        """Σ weight × c c′, for the columns less the null model's part."""
        own, across, plain = self._by_weight
        mixed = self.projection @ across.T
        return own - mixed - mixed.T + self.projection @ plain @ self.projection.T

    @cached_property
    def informative(self) -> np.ndarray:
        """Which columns the null model does not already span."""
        own, across, _ = self._by_weight
        return np.diag(own) - (self.projection * across).sum(axis=1) > 1e-9 * np.diag(own) + 1e-7

    @cached_property
    def is_sparse(self) -> bool:
        """Whether the few events beyond the outermost cuts make their scores far from normal."""
        series, null = self.series, self.null
        if null.family.distribution.variance != "tested":
            return False
        for side in (slice(None, self.ends[0]), slice(self.ends[-1], None)):
            weight = null.terms.weight[side] * series.outcome.counts[side]
            third = weight @ null.family.skew(null.eta[side])
            if abs(third) > _MOST_SKEW * weight.sum() ** 1.5:
                return True
            if null.family.can_separate and weight.sum() < _LEAST_WEIGHT:
                return True
        return False

    def null_columns(self, rows: np.ndarray) -> np.ndarray:
        """Of the parameters, written out for a few rows."""
        series = self.series
        x = np.empty((series.chunks.items[0].matrix.pieces.width, rows.size))
        for chunk, where in series.parts:
            here = np.flatnonzero((rows >= where.start) & (rows < where.stop))
            x[:, here] = chunk.matrix.take(rows[here] - where.start).to_dense()
        basis = self.null.fit.terms.basis
        return x if basis is None else basis.matrix.T @ x

    def above(self, cells: np.ndarray) -> np.ndarray:
        return np.cumsum(cells[::-1], axis=0)[::-1][1:][self.stop_of]

    def _products(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Weighted products: of the raw columns, of those with the null's, and of the null's."""
        series, count = self.series, self.ends.size + 1

        def sums(part: tuple[Rows, slice]) -> tuple[np.ndarray, ...]:
            rows, where = part
            w, z = rows.counted(weights[where]), series.z[where]
            edges = np.clip([0, *self.ends, where.stop], where.start, where.stop)
            cells = np.repeat(np.arange(count), np.diff(edges))
            powers = np.column_stack(
                [np.bincount(cells, each, count) for each in (w, w * z, w * z * z)]
            )
            level = rows.matrix.sums_by(cells, count, w)
            slope = rows.matrix.sums_by(cells, count, w * z) if self.shape.bends else level
            return powers, level, slope, rows.matrix.gram(w)

        powers, level, slope, plain = add_up(parallel.in_order(sums, series.parts))
        a, b = self.a[:, None], self.b[:, None]
        higher = np.maximum.outer(self.stop_of, self.stop_of)
        w, wz, wzz = (each[higher] for each in self.above(powers).T)
        own = a * a.T * w + (a * b.T + b * a.T) * wz + b * b.T * wzz
        across, basis = a * self.above(level) + b * self.above(slope), self.null.fit.terms.basis
        return own, *((across @ basis.matrix, basis.congruent(plain)) if basis else (across, plain))
