"""The one covariance: the variance of a fit's score under each `cov_type`, between two inverses."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from flexlogit.engine.algebra import symmetric
from flexlogit.engine.chunks import Chunks
from flexlogit.engine.matrix import Matrix
from flexlogit.errors import OptionError
from flexlogit.families import Family
from flexlogit.fitting import separation
from flexlogit.fitting.correlation import Correlation
from flexlogit.fitting.dependent import chased_noise
from flexlogit.fitting.dispersion import Dispersion
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.mixed.spread import excess_meat
from flexlogit.fitting.rows import Residuals, Rows
from flexlogit.fitting.serial import SerialModel
from flexlogit.fitting.units import UnitModel, unit_model
from flexlogit.inference import mixed, surveys, wald
from flexlogit.inference.estimates import Estimates
from flexlogit.inference.moderated import Variances, moderated_variances, satterthwaite_df
from flexlogit.inference.units import UnitVariance
from flexlogit.inference.widening import widening

_UNSEEN = 1e-6  # Of the model's variance: no more than an unfinished last step leaves.
# With the residual degrees of freedom, and any that each coefficient has of its own.
Covariance = tuple[np.ndarray, float, np.ndarray | None]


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


def _squared_set_scores(rows: Rows, fit: Fit, is_jackknife: bool) -> np.ndarray:
    """The same in risk sets. A matched set's rows have one score between them."""
    at = Residuals.of(
        rows, fit.family, fit.coefficients, fit.likelihood.in_coefficients(fit.inverse)
    )
    scores = rows.matrix.dense * at.residual + (0.0 if rows.rest is None else rows.rest)
    matrix = Matrix.of(scores / (1 - np.minimum(at.leverage, 0.5)) if is_jackknife else scores)
    if fit.family.distribution.compared == "times":
        return matrix.gram(rows.outcome.counts)
    assert rows.sample.sets is not None
    sums = matrix.sums_by(rows.sample.sets.exits, rows.sample.sets.owners.size, rows.outcome.counts)
    events, mean = at.total(at.weight), rows.matrix.sums(rows.counted(at.weight))
    return sums.T @ sums + np.outer(mean, mean) / events  # For the intercept, which has no score.


def _modelled(at: Residuals, family: Family, dispersion: Dispersion) -> np.ndarray:
    return at.rows.gram(at.weight * dispersion.factors(family, at.rows.outcome, at.eta))


def _moderated_excess(rows: Variances, scale: float, extras: int) -> np.ndarray:
    return rows.at.rows.gram(rows.values - scale * rows.at.weight, extras)


@dataclass(frozen=True)
class Variance:
    """Of a fit's score. `cov_type` is never None here: see `of`."""

    fit: Fit
    cov_type: str
    is_default: bool = False

    @classmethod
    def of(cls, fit: Fit, cov_type: str | None) -> Variance:
        """By default the family's own, wherever that is known or has passed its test."""
        dependence = fit.dependence
        if dependence.random and cov_type not in (None, "moderated", "model"):
            raise OptionError("With random effects, cov_type is 'model' or 'moderated'.")
        if cov_type == "linearized" and dependence.design is None:
            raise OptionError("cov_type='linearized' is for a sample: give weights= or psu=.")
        if is_default := cov_type in (None, "moderated"):
            is_doubted = fit.departs or dependence.design is not None or bool(dependence.random)
            cov_type = "moderated" if is_doubted and not fit.is_exact else "model"
        assert cov_type is not None
        return cls(fit, cov_type, is_default)

    @property
    def is_empirical(self) -> bool:
        """Whether it rests on the residuals alone."""
        return self.cov_type not in ("model", "moderated")

    @property
    def is_by_unit(self) -> bool:
        """Whether the scores are summed by sampling unit."""
        is_summed = self.cov_type in ("moderated", "cluster", "linearized")
        return is_summed and self.fit.dependence.design is not None

    @cached_property
    def unit_model(self) -> UnitModel:
        return unit_model(self.fit)

    @cached_property
    def units(self) -> UnitVariance:
        return UnitVariance(self.unit_model)

    @cached_property
    def within_units(self) -> np.ndarray | None:
        """What a noisy tail's rows add to the meat. A curve hides it from the units' residuals."""
        return chased_noise(self.fit) if self.unit_model.count < self.fit.observations else None

    @property
    def is_family(self) -> bool:
        """Whether it is a multiple of the information, but for any serial correlation."""
        is_model = self.cov_type == "model" or bool(self.fit.dependence.random)
        return is_model and not (self.fit.departs and self.fit.dispersion)

    @cached_property
    def rows(self) -> Chunks[Variances]:
        return moderated_variances(self.fit)

    @property
    def scale(self) -> float:
        """What the model alone would multiply the information by."""
        fit = self.fit
        is_own = self.cov_type == "model" and (fit.known or fit.family.distribution.extra_name)
        return (fit.known or 1.0) if is_own and not fit.family.has_scale else fit.scale

    @cached_property
    def meat(self) -> np.ndarray:
        fit, family = self.fit, self.fit.family.at(self.fit.parameters)
        in_parameters = fit.likelihood.in_parameters
        if self.is_family:
            return self.scale * fit.information
        if self.cov_type == "model":
            return in_parameters(fit.residuals.total(_modelled, family, fit.dispersion))
        if self.cov_type == "moderated" and self.is_by_unit:
            return self.units.meat
        if self.cov_type == "moderated":
            excess = self.rows.total(_moderated_excess, fit.scale, family.estimated)
            return fit.scale * fit.information + in_parameters(excess)
        if self.is_by_unit:
            meat = surveys.linearised_meat(self.unit_model)
            is_cluster = self.cov_type == "cluster"
            meat *= (fit.observations - 1) / max(fit.residual_df, 1.0) if is_cluster else 1.0
        else:
            is_jackknife = self.cov_type in ("robust", "HC3")
            if family.is_relative:
                rows = fit.likelihood.linearised(fit.coefficients)
                meat = in_parameters(rows.total(_squared_set_scores, fit, is_jackknife))
            else:
                meat = in_parameters(fit.residuals.total(_squared_scores, family, is_jackknife))
            meat *= fit.observations / max(fit.residual_df, 1.0) if self.cov_type == "HC1" else 1.0
        # An exact fit's residuals are rounding error, not evidence.
        return meat + fit.scale * fit.information if fit.is_exact else meat

    @property
    def residual_df(self) -> float:
        """Of the t distribution; infinite if no variance was estimated."""
        fit = self.fit
        if self.is_by_unit:
            return self.unit_model.df
        is_estimated = fit.family.has_scale and fit.known is None
        return max(fit.residual_df, 1.0) if is_estimated or not self.is_family else np.inf

    @cached_property
    def blind(self) -> np.ndarray:
        """Directions, in columns of unit information, in which the residuals show no variance.

        If one row or group alone decides a coefficient, its score is zero whatever its outcomes.
        """
        fit = self.fit
        free = fit.penalty == 0
        design = fit.dependence.design
        if not self.is_empirical or (design is not None and design.sizes.any()):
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
        return as_estimates(self.fit, self.checked.covariance, *self.in_parameters[1:])

    @cached_property
    def checked(self) -> wald.Checked:
        covariance = self.in_parameters[0]
        if not self.is_default:
            return wald.Checked(covariance, [])
        covariance = wald.for_dominant_rows(self.fit, covariance)
        return wald.checked(self.fit, covariance + wald.from_boundary(self.fit))

    @cached_property
    def in_parameters(self) -> Covariance:
        fit, design = self.fit, self.fit.dependence.design
        if fit.dependence.random:
            return self._mixed
        if fit.serial is not None:
            return self._serial
        if self.is_by_unit and self.cov_type == "moderated":
            assert design is not None
            return self._by_unit if design.scales is None else self._replicated
        if self.is_family:
            covariance = self.scale * fit.inverse
        else:
            covariance = sandwich(fit, self.meat) + fit.scale * self.blind @ self.blind.T
        return covariance, self.residual_df, self._row_df

    @property
    def _row_df(self) -> np.ndarray | None:
        if self.cov_type != "moderated" or self.is_by_unit:
            return None
        return satterthwaite_df(self.fit, self.rows, self.fit.scale * np.diag(self.fit.inverse))

    def _padded(self, df: np.ndarray, rest: float) -> np.ndarray:
        return np.append(df, np.full(self.fit.coefficients.size - df.size, rest))

    @property
    def _by_unit(self) -> Covariance:
        """A linear coefficient's variance allows for each unit's own leverage on it."""
        fit, (variances, df) = self.fit, self.units.coefficients()
        covariance, factors = sandwich(fit, self.meat), np.ones(fit.parameters.size)
        if self.within_units is not None:
            covariance += fit.inverse @ self.within_units @ fit.inverse
        prior = (fit.inverse[: df.size] ** 2) @ fit.roughness
        own, wanted = np.arange(df.size), variances + prior
        # Residuals that show next to nothing show no correlations either.
        factors[own] = np.sqrt(wanted / np.maximum(np.diag(covariance)[own], wanted / 4))
        covariance *= factors * factors[:, None]
        covariance[own, own] = wanted
        return covariance, self.residual_df, self._padded(df, self.residual_df)

    @property
    def _replicated(self) -> Covariance:
        fit = self.fit
        covariance = surveys.replicated_covariance(self.unit_model) + sandwich(fit, 0.0)
        return covariance, self.residual_df, None

    @property
    def _serial(self) -> Covariance:
        """The independent rows' meat, stretched as the correlation stretches the modelled one."""
        fit, serial = self.fit, self.fit.serial
        assert serial is not None
        model, ridge = SerialModel(fit, serial), np.diag(fit.roughness)
        plain = model.variance(Correlation(0.0), serial.independent_scale)
        ridge += np.diag(1e-10 * np.diag(plain) + 1e-200)
        values, vectors = linalg.eigh(model.variance(*serial.centre) + ridge, plain + ridge)
        stretch = (plain + ridge) @ vectors * np.sqrt(np.maximum(values, 0.0)) @ vectors.T
        own = plain if self.is_family else self.meat
        covariance = fit.inverse @ stretch @ (own + ridge) @ stretch.T @ fit.inverse
        linear, most = len(fit.terms.names), max(fit.residual_df, 1.0)
        independent = self._row_df
        noise = 1 / (most if independent is None else independent[:linear])
        for ends in serial.doubts:
            # Rounding can take a nearly spanned column's variance below zero.
            low, high = (
                np.abs(np.diag(sandwich(fit, model.variance(*each))))[:linear] for each in ends
            )
            noise = noise + np.log((high + 1e-290) / (low + 1e-290)) ** 2 / 8
        df = np.minimum(1 / noise + 1, most)  # Var(log χ²) is about 2/(df − 1).
        return covariance, float(df[0]), self._padded(df, df[0])

    @property
    def _mixed(self) -> Covariance:
        fit, linear = self.fit, len(self.fit.terms.names)
        df = mixed.doubt(fit, lambda at: np.diag(mixed.inverse_under(fit, at))[:linear]).cautious_df
        covariance = sandwich(fit, self.meat) if fit.design_effects else fit.scale * fit.inverse
        covariance = covariance + mixed.through_variances(fit)
        if self.cov_type == "moderated":
            widened, noise = widening(fit, fit.inverse[:linear], fit.inverse)
            wanted, factors = widened * np.diag(covariance)[:linear], np.ones(len(covariance))
            if (excess := excess_meat(fit)) is not None:
                covariance = covariance + fit.inverse @ excess @ fit.inverse
            # The two do not add up, since both may have seen the same rows.
            factors[:linear] = np.fmax(np.sqrt(wanted / (np.diag(covariance)[:linear] + 1e-290)), 1)
            covariance = covariance * factors * factors[:, None]
            own_df = np.maximum(1 / (1 / df + noise), 1.0)
            return covariance, float(df.min()), self._padded(own_df, df.min())
        return covariance, float(df.min()), self._padded(df, df.min())


def sandwich(fit: Fit, meat: np.ndarray | float, roughness: np.ndarray | None = None) -> np.ndarray:
    """The penalty stands for a prior, so the covariance allows for the bias of smoothing."""
    prior = np.diag(fit.roughness if roughness is None else roughness)
    return fit.inverse @ (meat + prior) @ fit.inverse


def as_estimates(
    fit: Fit, covariance: np.ndarray, residual_df: float, own_df: np.ndarray | None
) -> Estimates:
    """From the fit's parameters to its coefficients."""
    covariance = fit.likelihood.in_coefficients(covariance)
    diverging = fit.likelihood.coefficients(fit.diverging)
    return Estimates(fit.coefficients, symmetric(covariance), diverging, residual_df, own_df)
