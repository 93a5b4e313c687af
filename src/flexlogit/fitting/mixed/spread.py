"""In a mixed model, the variance among the rows and the levels that a score rests on.

With V the working outcomes' covariance and w a row's weight, a column x has the score
x′V⁻¹(y − Xβ), and so a row's own score has the loading a = V⁻¹x/w. If that has the variance wρ,
the column's gains Σ a² w (ρ − 1). Likewise a level's summed residual, standardised, has the
loading u = 1′V⁻¹x / √(1′V⁻¹1). Levels are those of the factor that has most.
"""

from typing import NamedTuple, Self

import numpy as np

from flexlogit.engine.matrix import Matrix
from flexlogit.families import Family
from flexlogit.fitting.dispersion import Modelled, scaled_to_residuals
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.mixed.marginal import Components, Marginal, posteriors
from flexlogit.fitting.rows import MOST_LEVERAGE, Residuals, Rows
from flexlogit.fitting.spread import Spread

_VALUES = 2**22  # Held at once.


class _Levels(NamedTuple):
    """Given any further factors' effects, V⁻¹x = w x − Σ loading × its level's shift."""

    rows: Rows
    weight: np.ndarray
    loadings: np.ndarray  # (effects, rows)
    shifts: np.ndarray  # (effects, levels, columns)
    u: np.ndarray  # (levels, columns)
    residual: np.ndarray

    @classmethod
    def of(cls, rows: Rows, family: Family, coefficients: np.ndarray, parts: Components) -> Self:
        found, first = posteriors(rows, family, coefficients, parts)[0], rows.sample.groupings[0]
        loadings, count = found.loadings[: len(first.z)], len(first.names)
        shifts = np.array([rows.matrix.sums_by(first.codes, count, each) for each in loadings])
        weight, residual, *ones = (
            np.bincount(first.codes, each, count)
            for each in (found.weight, found.residual, *loadings)
        )
        variance = weight - np.square(ones).sum(axis=0)
        sd = np.where(variance > 1e-9 * np.abs(weight), np.sqrt(np.abs(variance)), np.inf)
        u = rows.matrix.sums_by(first.codes, count, found.weight) - np.einsum(
            "ji,jik->ik", ones, shifts
        )
        return cls(
            rows, np.maximum(found.weight, 1e-100), loadings, shifts, u / sd[:, None], residual / sd
        )

    @property
    def codes(self) -> np.ndarray:
        return self.rows.sample.groupings[0].codes

    def leverages(self, covariance: np.ndarray) -> np.ndarray:
        """In the coefficients, which have this covariance."""
        size = self.u.shape[1]
        return np.einsum("ij,ij->i", self.u @ covariance[:size, :size], self.u)

    def row_leverages(self, covariance: np.ndarray) -> np.ndarray:
        """The same for a row, whose columns are taken less its level's part."""
        matrix, codes, size = self.rows.matrix, self.codes, self.u.shape[1]
        (columns, values), variances = matrix.entries(), matrix.variances(covariance)
        shares = self.loadings / self.weight
        for share, moved in zip(shares, self.shifts @ covariance[:size, :size], strict=True):
            variances -= 2 * share * np.einsum("ij,ij->i", values, moved[codes[:, None], columns])
            variances += share * (shares * (self.shifts * moved).sum(axis=2)[:, codes]).sum(axis=0)
        return variances * self.weight / self.rows.outcome.counts


def _as_rows(levels: _Levels, inverse: np.ndarray) -> Modelled:
    """Each row with its level's residual."""
    codes, leverage = levels.codes, levels.leverages(inverse).clip(0, 0.999)
    ones = np.ones(codes.size)
    return Modelled(
        Residuals(levels.rows, ones, levels.residual[codes], ones, leverage[codes]), ones
    )


def _count(levels: _Levels) -> int:
    return levels.residual.size


def _excess(levels: _Levels, of_rows: Spread | None, of_levels: Spread | None) -> np.ndarray:
    matrix, codes, count = levels.rows.matrix, levels.codes, levels.residual.size
    total = np.zeros((levels.u.shape[1],) * 2)
    if of_levels is not None:
        more = np.bincount(codes, of_levels.at(matrix) - 1, count)
        total += levels.u.T * (more / np.bincount(codes, None, count).clip(1)) @ levels.u
    if of_rows is not None:
        more = of_rows.at(matrix) - 1
        total += matrix.gram(levels.weight * more)
        for loading, shift in zip(levels.loadings * more, levels.shifts, strict=True):
            half = -matrix.sums_by(codes, count, loading)
            for other, its in zip(levels.loadings / levels.weight, levels.shifts, strict=True):
                half += its * np.bincount(codes, loading * other / 2, count)[:, None]
            total += (across := shift.T @ half) + across.T
    return total


def has_free_variance(fit: Fit) -> bool:
    """Whether, given the random effects, the rows' variance is estimated."""
    return fit.family.distribution.variance == "estimated" or fit.unweighted is not None


def excess_meat(fit: Fit) -> np.ndarray | None:
    """What noisy stretches of the curves add to the score's variance. None if there are none."""
    likelihood, linear = fit.likelihood, len(fit.terms.names)
    assert isinstance(likelihood, Marginal)
    if not fit.terms.spans or fit.is_exact:
        return None
    levels = likelihood.chunks.derive(_Levels.of, fit.family, fit.coefficients, likelihood.parts)
    inverse, worth = likelihood.in_coefficients(fit.scale * fit.inverse), levels.total(_count)
    of_levels = Spread.of(levels.derive(_as_rows, inverse), linear, worth / fit.observations)
    of_rows = None
    if has_free_variance(fit):
        of_rows = Spread.of(scaled_to_residuals(fit.modelled), linear, 1.0)
    if of_rows is None and of_levels is None:
        return None
    excess = np.pad(levels.total(_excess, of_rows, of_levels), (0, fit.terms.extras))
    return fit.scale**2 * likelihood.in_parameters(excess)


class Sums(NamedTuple):
    """Over rows or levels. Each has a part b of a score's variance, a standardised residual e that
    keeps the share k of its own, and a bounded size s. The first entries are for b = 1.
    """

    parts: np.ndarray  # Σ b
    seen: np.ndarray  # Σ b e²/(1 − h), for the leverage h in the coefficients.
    left_out: np.ndarray  # Σ b e²/(1 − h)²
    expected: np.ndarray  # Σ b k
    fourth: np.ndarray  # Σ (b k)²
    roots: np.ndarray  # Σ √b
    sizes: np.ndarray  # Σ √b s
    squared_sizes: np.ndarray  # Σ b s²

    @property
    def ratio(self) -> float:
        return float(self.seen[0] / (self.expected[0] + 1e-290)) + 1e-290


def _sums(
    parts: np.ndarray,
    squares: np.ndarray,
    kept: np.ndarray,
    counts: np.ndarray,
    leverages: np.ndarray,
) -> np.ndarray:
    rest = 1 - np.clip(leverages / np.maximum(kept, 1e-6), 0.0, MOST_LEVERAGE)
    size = np.sqrt(squares / np.maximum(kept * rest, 1e-6))
    size, roots = size / (size + 0.5), np.sqrt(parts)
    pairs = (
        (parts, 1.0), (parts, squares / rest), (parts, squares / rest**2), (parts, kept),
        (parts**2, kept**2), (roots, 1.0), (roots, size), (parts, size**2),
    )  # fmt: skip
    return np.array([left @ (counts * right) for left, right in pairs])


def level_sums(
    rows: Rows, family: Family, coefficients: np.ndarray, parts: Components, columns: np.ndarray,
    covariance: np.ndarray,
) -> np.ndarray:  # fmt: skip
    """`Sums`, times any σ². Each row of `columns` combines the model's into an x."""
    levels = _Levels.of(rows, family, coefficients, parts)
    ones = np.ones(levels.residual.size)
    own = np.vstack([ones, parts.scale * (columns[:, : levels.u.shape[1]] @ levels.u.T) ** 2])
    return _sums(own, levels.residual**2, ones, ones, levels.leverages(covariance))


def row_sums(
    rows: Rows, family: Family, coefficients: np.ndarray, parts: Components, columns: np.ndarray,
    covariance: np.ndarray,
) -> np.ndarray:  # fmt: skip
    """The same for the rows' conditional residuals."""
    (found, laplace), first = (
        posteriors(rows, family, coefficients, parts),
        rows.sample.groupings[0],
    )
    loadings, counts, scale = found.loadings[: len(first.z)], rows.outcome.counts, parts.scale
    weight = np.maximum(found.weight / counts, 1e-100)
    kept = np.maximum(1 - ((loadings / counts) ** 2).sum(axis=0) / weight, 0.0)
    leverages = _Levels.of(rows, family, coefficients, parts).row_leverages(covariance)
    residuals = (found.residual / counts) ** 2 / weight, kept, counts, leverages

    def given_others(x: np.ndarray) -> np.ndarray:
        """V⁻¹x, if further factors' effects were known."""
        product = x * found.weight
        for each in loadings:
            product -= (
                Matrix.of(x).sums_by(first.codes, len(first.names), each)[first.codes].T * each
            )
        return product

    # Their sizes are compared with the mean, and their squares with that by information.
    even, informed = _sums(np.array([np.ones(len(rows)), weight]), *residuals).T
    even[1:4] = informed[1:4]
    sums = [even[:, None]]
    blocks = min(len(columns) * len(rows) // _VALUES + 1, len(columns))
    for some in np.array_split(columns, blocks):
        a = given_others(rows.matrix.products(some))
        if laplace is not None:
            moves = laplace.solve(laplace.crossing.sums(laplace.entries, a)).T
            a -= given_others((moves[:, laplace.crossing.columns] * laplace.entries).sum(axis=1))
        sums.append(_sums((a / counts) ** 2 * (scale / weight), *residuals))
    return np.hstack(sums)
