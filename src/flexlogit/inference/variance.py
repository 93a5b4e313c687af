"""The one covariance: the variance of a fit's score under each `cov_type`, between two inverses."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flexlogit.engine.algebra import symmetric
from flexlogit.engine.chunks import Chunks
from flexlogit.errors import FitError
from flexlogit.families import Family
from flexlogit.fitting import separation
from flexlogit.fitting.dispersion import Dispersion
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.rows import Residuals
from flexlogit.inference.estimates import Estimates
from flexlogit.inference.moderated import Variances, moderated_variances, satterthwaite_df

_UNSEEN = 1e-6  # Of the model's variance: no more than an unfinished last step leaves.


def _extra_scores(at: Residuals, family: Family) -> np.ndarray:
    return family.extra_rows(at.eta, at.rows.outcome, at.rows.outcome.counts).scores


def _squared_scores(at: Residuals, family: Family, is_jackknife: bool) -> np.ndarray:
    """HC0, or HC3. A row that decides its own fit has no residual to enlarge."""
    rest = np.where(at.leverage < 1 - 2e-6, 1 - at.leverage, 1.0) if is_jackknife else 1.0
    residual = at.residual / rest
    meat = at.rows.gram(residual**2)
    if not family.estimated:
        return meat
    scores = _extra_scores(at, family) / rest
    return at.rows.bordered(meat, scores * residual, at.rows.counted(scores) @ scores.T)


def _grouped_scores(
    at: Residuals, family: Family, shift: np.ndarray | None
) -> tuple[np.ndarray, int]:
    """Each group's summed score, to first order after any `shift` of the coefficients."""
    rows, residual = at.rows, at.residual
    groups = np.zeros(0, dtype=np.int64) if rows.groups is None else rows.groups
    count = int(groups.max(initial=-1)) + 1
    if shift is not None:
        residual = residual - at.weight * rows.matrix.times(shift)
    scores = rows.matrix.sums_by(groups, count, rows.counted(residual))
    if family.estimated:
        extra = [
            np.bincount(groups, rows.counted(each), count) for each in _extra_scores(at, family)
        ]
        scores = np.column_stack([scores, *extra])
    return scores.T @ scores, count


def _modelled(at: Residuals, family: Family, dispersion: Dispersion) -> np.ndarray:
    return at.rows.gram(at.weight * dispersion.factors(family, at.rows.outcome, at.eta))


def _moderated_excess(rows: Variances, scale: float, extras: int) -> np.ndarray:
    return rows.at.rows.gram(rows.values - scale * rows.at.weight, extras)


@dataclass(frozen=True)
class Variance:
    """Of a fit's score. `cov_type` is never None here: see `of`."""

    fit: Fit
    cov_type: str

    @classmethod
    def of(cls, fit: Fit, cov_type: str | None) -> "Variance":
        """By default the family's own, wherever that is known or has passed its test."""
        if cov_type in (None, "moderated"):
            cov_type = "moderated" if fit.departs and not fit.is_exact else "model"
        assert cov_type is not None
        return cls(fit, cov_type)

    @property
    def is_empirical(self) -> bool:
        """Whether it rests on the residuals alone."""
        return self.cov_type not in ("model", "moderated")

    @property
    def is_family(self) -> bool:
        """Whether it is a multiple of the information."""
        return self.cov_type == "model" and not (self.fit.departs and self.fit.dispersion)

    @cached_property
    def rows(self) -> Chunks[Variances]:
        return moderated_variances(self.fit)

    @property
    def scale(self) -> float:
        """What the model alone would multiply the information by."""
        is_own = self.cov_type == "model" and self.fit.family.distribution.extra_name
        return (
            (self.fit.known or 1.0) if is_own and not self.fit.family.has_scale else self.fit.scale
        )

    @cached_property
    def meat(self) -> np.ndarray:
        fit, family = self.fit, self.fit.family.at(self.fit.parameters)
        in_parameters = fit.likelihood.in_parameters
        if self.is_family:
            return self.scale * fit.information
        if self.cov_type == "model":
            return in_parameters(fit.residuals.total(_modelled, family, fit.dispersion))
        if self.cov_type == "moderated":
            excess = self.rows.total(_moderated_excess, fit.scale, family.estimated)
            return fit.scale * fit.information + in_parameters(excess)
        if self.cov_type == "cluster":
            meat = self.grouped_meat(None)
        else:
            is_jackknife = self.cov_type in ("robust", "HC3")
            meat = in_parameters(fit.residuals.total(_squared_scores, family, is_jackknife))
            meat *= fit.observations / max(fit.residual_df, 1.0) if self.cov_type == "HC1" else 1.0
        # An exact fit's residuals are rounding error, not evidence.
        return meat + fit.scale * fit.information if fit.is_exact else meat

    def grouped_meat(self, move: np.ndarray | None) -> np.ndarray:
        """From the groups' residuals after any `move` of the parameters."""
        fit = self.fit
        meat, groups = self._grouped if move is None else self._group_sums(move)
        size = groups / (groups - 1) * (fit.observations - 1) / max(fit.residual_df, 1.0)
        return size * fit.likelihood.in_parameters(meat)

    @cached_property
    def _grouped(self) -> tuple[np.ndarray, int]:
        return self._group_sums(None)

    def _group_sums(self, move: np.ndarray | None) -> tuple[np.ndarray, int]:
        fit = self.fit
        shift = None if move is None else fit.likelihood.coefficients(move)
        meat, groups = fit.residuals.total(_grouped_scores, fit.family.at(fit.parameters), shift)
        if groups < 2:
            raise FitError("A cluster-robust covariance needs at least two groups.")
        return meat, groups

    @property
    def residual_df(self) -> float:
        """Of the t distribution; infinite if no variance was estimated."""
        fit = self.fit
        if self.cov_type == "cluster":
            return self._grouped[1] - 1.0
        is_estimated = fit.family.has_scale and fit.known is None
        return max(fit.residual_df, 1.0) if is_estimated or not self.is_family else np.inf

    @cached_property
    def blind(self) -> np.ndarray:
        """Directions, in columns of unit information, in which the residuals show no variance.

        If one row or group alone decides a coefficient, its score is zero whatever its outcomes.
        """
        fit = self.fit
        free = fit.penalty == 0
        if not self.is_empirical:
            return np.zeros((free.size, 0))
        basis = np.eye(free.size)[:, free] @ separation.bounded_part(fit.diverging[free])
        if not basis.size:
            return basis
        information = basis.T @ fit.information @ basis
        scale = 1 / np.sqrt(np.maximum(np.diag(information), 1e-300))
        values, vectors = np.linalg.eigh(information * scale * scale[:, None])
        whitening = basis * scale @ (vectors / np.sqrt(np.maximum(values, 1e-14)))
        shares, directions = np.linalg.eigh(whitening.T @ self.meat @ whitening / fit.scale)
        return whitening @ directions[:, shares < _UNSEEN]

    @cached_property
    def estimates(self) -> Estimates:
        fit, own_df = self.fit, None
        if self.is_family:
            covariance = self.scale * fit.inverse
        else:
            covariance = sandwich(fit, self.meat, fit.scale) + fit.scale * self.blind @ self.blind.T
        if self.cov_type == "moderated":
            own_df = satterthwaite_df(fit, self.rows, fit.scale * np.diag(fit.inverse))
        return as_estimates(fit, covariance, self.residual_df, own_df)


def sandwich(fit: Fit, meat: np.ndarray, scale: float) -> np.ndarray:
    """The penalty stands for a prior, so the covariance allows for the bias of smoothing."""
    return fit.inverse @ (meat + scale * np.diag(fit.penalty)) @ fit.inverse


def as_estimates(
    fit: Fit, covariance: np.ndarray, residual_df: float, own_df: np.ndarray | None
) -> Estimates:
    """From the fit's parameters to its coefficients."""
    covariance = fit.likelihood.in_coefficients(covariance)
    diverging = fit.likelihood.coefficients(fit.diverging)
    return Estimates(fit.coefficients, symmetric(covariance), diverging, residual_df, own_df)
