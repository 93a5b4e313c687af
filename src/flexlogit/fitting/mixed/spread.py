"""In a mixed model, the variance among the rows and the levels that a score rests on.

With V the working outcomes' covariance and w a row's weight, a column x has the score
x′V⁻¹(y − Xβ), and so a row's own score has the loading a = V⁻¹x/w. If that has the variance wρ,
the column's gains Σ a² w (ρ − 1). Likewise a level's summed residual, standardised, has the
loading u = 1′V⁻¹x / √(1′V⁻¹1). Levels are those of the factor that has most.
"""

from typing import NamedTuple, Self

import numpy as np

from flexlogit.families import Family
from flexlogit.fitting.dispersion import Modelled, scaled_to_residuals
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.mixed.marginal import Components, Marginal, posteriors
from flexlogit.fitting.rows import Residuals, Rows
from flexlogit.fitting.spread import Spread


class Levels(NamedTuple):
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
        u = rows.matrix.sums_by(first.codes, count, found.weight)
        u -= np.einsum("ji,jik->ik", ones, shifts)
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


def _as_rows(levels: Levels, inverse: np.ndarray) -> Modelled:
    """Each row with its level's residual."""
    codes, leverage = levels.codes, levels.leverages(inverse).clip(0, 0.999)
    ones = np.ones(codes.size)
    return Modelled(
        Residuals(levels.rows, ones, levels.residual[codes], ones, leverage[codes]), ones
    )


def _count(levels: Levels) -> int:
    return levels.residual.size


def _excess(levels: Levels, of_rows: Spread | None, of_levels: Spread | None) -> np.ndarray:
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
    levels = likelihood.chunks.derive(Levels.of, fit.family, fit.coefficients, likelihood.parts)
    inverse, worth = likelihood.in_coefficients(fit.scale * fit.inverse), levels.total(_count)
    of_levels = Spread.of(levels.derive(_as_rows, inverse), linear, worth / fit.observations)
    of_rows = None
    if has_free_variance(fit):
        of_rows = Spread.of(scaled_to_residuals(fit.modelled), linear, 1.0)
    if of_rows is None and of_levels is None:
        return None
    excess = np.pad(levels.total(_excess, of_rows, of_levels), (0, fit.terms.extras))
    return fit.scale**2 * likelihood.in_parameters(excess)
