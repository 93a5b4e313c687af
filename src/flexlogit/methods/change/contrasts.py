"""The columns that a change would add, on a grid of locations, less the null model's part."""

from functools import cached_property

import numpy as np

from flexlogit.engine.algebra import invert
from flexlogit.engine.chunks import Chunks
from flexlogit.families import Family, RowTerms
from flexlogit.fitting.rows import Rows
from flexlogit.methods.change.cells import Above, cell_sums, products
from flexlogit.methods.change.null import Null
from flexlogit.methods.change.shapes import Shape, multiplier

_LEAST_WEIGHT = 5.0
_MOST_SKEW = 0.25
_MOST_STOPS = 200
MOST_KINKS = 64  # A kink's score is so smooth in the location that more would add nothing.

# The scores' variances and, with two kinds of column, the covariance within each pair.
ScoreMoments = tuple[np.ndarray, np.ndarray | None]
Scores = tuple[np.ndarray, np.ndarray, np.ndarray | None]  # The scores, and then their moments.
Variances = Chunks[tuple[Rows, np.ndarray]]  # Of the rows' scores.


class Contrasts:
    """Arrays run over the kind of column (jump, bend) first, and then over the locations."""

    def __init__(self, null: Null, shape: Shape, most: int | None = None) -> None:
        self.null, self.shape, self.series = null, shape, null.series
        self.grid = self.series.candidates.thinned(
            most or (MOST_KINKS if shape.bends else _MOST_STOPS)
        )
        self.stops, count = self.grid.stops, len(self.grid)
        # Each column is m (a + b z) above its stop.
        kinds = [(np.ones(count), np.zeros(count))] * shape.jumps
        kinds += [(-self.stops, np.ones(count))] * shape.bends
        self.a, self.b = (np.concatenate(each) for each in zip(*kinds, strict=True))
        self.stop_of = np.tile(np.arange(count), len(kinds))
        self.sums, *self._by_weight = self._products(null.by_chunk)
        inverse = null.fit.inverse
        if null.is_tied:  # Only to tell which columns are informative.
            inverse = invert(self._by_weight[2] + np.diag(null.fit.penalty))
        self.projection = self._by_weight[1] @ inverse

    @cached_property
    def ends(self) -> np.ndarray:
        """The rows at or below each stop."""
        return self.series.z.searchsorted(self.stops, "right")

    @cached_property
    def below(self) -> np.ndarray:
        """And the observations."""
        return np.cumsum(self.series.outcome.counts)[self.ends - 1]

    def in_columns(self, level: np.ndarray, slope: np.ndarray) -> np.ndarray:
        """From sums with m and with m z above each stop, along the first axis."""
        return (self.a * level[self.stop_of].T + self.b * slope[self.stop_of].T).T

    def scores(self) -> np.ndarray:
        # A null fit that ends on a boundary has a score of its own, which is no sign of a change.
        fit = self.null.fit
        left_over = fit.sweep.gradient - fit.penalty * fit.parameters
        return self.in_columns(*self.sums.scores[:, 1:]) - self.projection @ left_over

    def covariance(self, variances: Variances | float) -> np.ndarray:
        """Of the scores, given the rows' variances, or their multiple of the rows' weights."""
        fit = self.null.fit
        if isinstance(variances, Chunks):
            own, *others = self._products(variances)[1:]
            # The parts nearly cancel where a column has no residuals to see.
            covariance = self._projected(own, *others) + np.diag(1e-12 * np.abs(np.diag(own)))
        else:
            covariance = variances * self.information
        if fit.terms.spans:  # A curve's unknown roughness is noise too.
            covariance += self.projection * (fit.scale * fit.penalty) @ self.projection.T
        return covariance

    @cached_property
    def information(self) -> np.ndarray:
        """Σ weight × c c′, for the columns less the null model's part."""
        return self._projected(*self._by_weight)

    @cached_property
    def informative(self) -> np.ndarray:
        """Which columns the null model does not already span."""
        own, across, _ = self._by_weight
        return np.diag(own) - (self.projection * across).sum(axis=1) > 1e-9 * np.diag(own) + 1e-7

    @cached_property
    def is_sparse(self) -> bool:
        """Whether the few events beyond the outermost cuts make their scores far from normal."""
        null, family = self.null, self.null.family
        if family.distribution.variance != "tested":
            return False
        arguments = family, null.fit.coefficients, self.stops[[0, -1]], self.grid.group
        weight, second, third = null.by_chunk.total(_outer_cumulants, *arguments).T
        is_few = family.can_separate and weight.min() < _LEAST_WEIGHT
        return bool(is_few or (np.abs(third) > _MOST_SKEW * second**1.5).any())

    def null_columns(self, rows: np.ndarray) -> np.ndarray:
        """Of the parameters, written out for a few rows."""
        series = self.series
        x = np.empty((series.chunks.items[0].matrix.pieces.width, rows.size))
        for chunk, where in series.parts:
            here = np.flatnonzero((rows >= where.start) & (rows < where.stop))
            x[:, here] = chunk.matrix.take(rows[here] - where.start).to_dense()
        basis = self.null.fit.terms.basis
        return x if basis is None else basis.matrix.T @ x

    def _projected(self, own: np.ndarray, across: np.ndarray, plain: np.ndarray) -> np.ndarray:
        mixed = self.projection @ (across - 0.5 * self.projection @ plain).T
        return own - mixed - mixed.T

    def _products(
        self, weights: Variances | Chunks[tuple[Rows, RowTerms]]
    ) -> tuple[Above, np.ndarray, np.ndarray, np.ndarray]:
        """Weighted products: of the raw columns, of those with the null's, and of the null's."""
        likelihood = self.null.fit.likelihood
        plain, *cells = weights.total(_weighted_sums, self.stops, self.grid.group)
        sums = Above.of(cells[0], cells[1], likelihood)
        own = products(sums.powers[:, 1:], self.stop_of, self.a, self.b)
        across = self.in_columns(*sums.across[:, 1:])
        return sums, own, across, likelihood.in_parameters(plain)


def _weighted_sums(
    part: tuple[Rows, np.ndarray | RowTerms], stops: np.ndarray, group: int | None
) -> tuple[np.ndarray, ...]:
    rows, given = part
    residual, weight = map(rows.counted, given[1:] if isinstance(given, RowTerms) else [given] * 2)
    return rows.matrix.gram(weight), *cell_sums(rows, stops, group, weight, residual)


def _outer_cumulants(
    part: tuple[Rows, RowTerms],
    family: Family,
    coefficients: np.ndarray,
    cuts: np.ndarray,
    group: int | None,
) -> np.ndarray:
    """Below the first cut and above the last: the weight, and the second and third cumulants."""
    rows, terms = part
    z, m, eta = rows.carried[0], multiplier(rows.carried, group), rows.eta(coefficients)
    found = []
    for side in map(np.flatnonzero, (z <= cuts[0], z > cuts[1])):
        weight, own = terms.weight[side] * rows.outcome.counts[side], 1.0 if m is None else m[side]
        parts = own != 0, own**2, own**3 * family.skew(eta[side])
        found.append([np.sum(weight * each) for each in parts])
    return np.array(found)
