"""A regression at its maximum: what every verb fits, and what all inference starts from."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from flexlogit.engine.algebra import first_dependent, invert
from flexlogit.engine.chunks import Chunks
from flexlogit.families import Family, Outcome
from flexlogit.fitting import separation
from flexlogit.fitting.conditional.likelihood import Conditioned
from flexlogit.fitting.correlation import Serial
from flexlogit.fitting.dispersion import Dispersion, Modelled, estimate_dispersion, modelled_rows
from flexlogit.fitting.likelihood import Likelihood, Sweep
from flexlogit.fitting.rows import Residuals, Rows
from flexlogit.fitting.sample import Dependence
from flexlogit.fitting.smoothing import stiff_penalty
from flexlogit.fitting.spread import Spread
from flexlogit.fitting.terms import Span, Terms

_MOST_EXCESS = 1.2  # In the variance of the scores, which is a tenth in a standard error.
_MOST_CENTRED = 5e6  # Entries of the model matrix.
_MOST_WEIGHT = 10.0  # Of a trial near a bound, over that of one at the overall mean.


@dataclass(frozen=True, eq=False)
class Fit:
    likelihood: Likelihood
    terms: Terms
    parameters: np.ndarray
    penalty: np.ndarray  # On each parameter, in the units of the information.
    observations: float
    known: float | None  # The dispersion, unless it is estimated.
    flat: np.ndarray  # The parameters of a fit with no effects.
    least_scale: float = 0.0
    weighting: Dispersion | None = None  # What the rows are weighted by, if anything.
    passed: bool = False  # Whether the family's variance has already passed its test.
    unweighted: Fit | None = None
    without_firth: Fit | None = None
    dependence: Dependence = Dependence()  # noqa: RUF009
    serial: Serial | None = None
    units: Any = None  # The sums by sampling unit, if the smoothing left any. See `unit_model`.
    # With dependent rows: each curve's penalty over the prior precision that it stands for.
    design_effects: dict[str, float] = field(default_factory=dict)

    @property
    def family(self) -> Family:
        return self.likelihood.family

    @cached_property
    def loglik_and_deviance(self) -> tuple[float, float]:
        """Those of the ordinary maximum, before any weighting or Firth's penalty."""
        ordinary = self.unweighted or self.without_firth or self
        loglik, deviance = ordinary.likelihood.full(ordinary.parameters, self.observations)
        if self.family.has_scale and not self.dependence.is_weighted:
            loglik += ordinary.likelihood.chunks.total(_precision_constant)
        return loglik, deviance

    @cached_property
    def coefficients(self) -> np.ndarray:
        return self.likelihood.coefficients(self.parameters)

    @cached_property
    def sweep(self) -> Sweep:
        return self.likelihood.expected(self.parameters)

    @property
    def information(self) -> np.ndarray:
        return self.sweep.information

    @cached_property
    def diverging(self) -> np.ndarray:
        """The directions, in columns, that have no finite estimate."""
        is_free = self.penalty == 0
        if self.without_firth or not separation.is_possible(self.family, self.sweep, is_free):
            return np.zeros((self.parameters.size, 0))
        if isinstance(self.likelihood, Conditioned):
            return self.likelihood.diverging(self.parameters, is_free)
        return separation.diverging(self.likelihood, self.parameters, is_free)

    @cached_property
    def inverse(self) -> np.ndarray:
        """Of the information plus the penalty, with diverging directions held still."""
        return separation.bounded_inverse(self.information + np.diag(self.penalty), self.diverging)

    @cached_property
    def freedom(self) -> np.ndarray:
        """Each parameter's effective degrees of freedom."""
        return np.clip(1 - np.diag(self.inverse) * self.penalty, 0.0, 1.0)

    @property
    def residual_df(self) -> float:
        return self.observations - float(self.freedom.sum())

    @cached_property
    def rows(self) -> Chunks[Rows]:
        """With any random effects in their offsets."""
        return self.likelihood.conditional(self.coefficients)

    @property
    def centred(self) -> Chunks[Rows]:
        """Rows in risk sets are measured from those sets, unless they are too many for any one to
        matter.
        """
        is_few = self.observations * self.parameters.size < _MOST_CENTRED
        is_centred = self.family.is_relative and is_few
        return self.likelihood.linearised(self.coefficients) if is_centred else self.rows

    @cached_property
    def residuals(self) -> Chunks[Residuals]:
        inverse = self.likelihood.in_coefficients(self.inverse)
        return self.centred.derive(Residuals.of, self.family, self.coefficients, inverse)

    @cached_property
    def dispersion(self) -> Dispersion | None:
        """Of counts whose family's variance is in doubt."""
        is_tested = self.family.distribution.variance == "tested" and not self.passed
        if self.known or not is_tested or self.residual_df < 1 or self.dependence.is_weighted:
            return None
        return estimate_dispersion(self._weighted_by_variance(1e12).residuals, self.family)

    @cached_property
    def modelled(self) -> Chunks[Modelled]:
        return modelled_rows(
            self.residuals, self.family.at(self.parameters), self.dispersion, self.scale
        )

    @cached_property
    def spread(self) -> Spread | None:
        return self.spread_among(self.observations)

    def spread_among(self, units: float) -> Spread | None:
        """If the rows, worth so many independent ones, are noisier along part of a curve."""
        is_free = self.family.distribution.variance != "exact" and not self.known
        if not (is_free and self.terms.spans) or self.is_exact:
            return None
        if not (self.departs or self.dependence.is_weighted):
            return None
        return Spread.of(self.modelled, len(self.terms.names), units / self.observations)

    @property
    def fitted_share(self) -> float:
        """The leverage, averaged by information: how much of its rows' noise the fit takes up."""
        return 1 - self.residuals.total(_moments)[1] / self.sweep.moments[1]

    @property
    def departs(self) -> bool:
        """Whether the variance is taken from the residuals, and not from the family alone."""
        if self.dispersion is not None:
            return self.dispersion.is_evident or self.weighting is not None
        if self.known is None:
            return self.family.distribution.variance == "estimated"
        return self.misfits_link

    @cached_property
    def may_misfit(self) -> bool:
        """Whether 0/1 outcomes have scores without bound. A logit's are within ±1. Another link's
        grow on the wrong side, where a row has next to no information.
        """
        family, distribution = self.family, self.family.distribution
        is_binomial = distribution.variance == "tested" and distribution.support == "successes"
        is_open = is_binomial and not (family.is_canonical or family.is_bounded)
        return is_open and not self.likelihood.chunks.total(_several_trials)

    @cached_property
    def misfits_link(self) -> bool:
        """Whether their scores vary more than their information says (White, 1982)."""
        if not self.likelihood.is_by_row or self.dependence.is_weighted or not self.may_misfit:
            return False
        squares, weight = self.sweep.moments
        return bool(squares > _MOST_EXCESS * weight)

    @cached_property
    def scale(self) -> float:
        """The variance of the rows' scores, over their weights."""
        if not self.departs:
            return self.known or 1.0
        if not self.family.has_scale:
            squares, weight = self.residuals.total(_moments)
            return max(squares / weight, 1e-4)
        if self.residual_df < 1:  # By REML, since a curve through every row leaves 0/0.
            contrasts = self.observations - np.count_nonzero(self.penalty == 0)
            found = (self.penalty @ self.parameters**2 - 2 * self.sweep.loglik) / contrasts
        elif self.family.is_least_squares:
            found = -2 * self.sweep.loglik / self.residual_df
        else:
            found = self.residuals.total(_pearson) / self.residual_df
        return max(float(found), self.least_variance)

    def scale_of(self, span: Span) -> float:
        """The same for a curve's scores, which dependent rows may inflate."""
        return self.design_effects.get(span.smooth.label) or self.scale

    @property
    def roughness(self) -> np.ndarray:
        """What the prior that each penalty stands for adds to the variance of its score."""
        scales = np.full(self.penalty.size, self.scale)
        for span in self.terms.spans:
            scales[span.whole] = self.scale_of(span)
        return scales * self.penalty

    @property
    def is_exact(self) -> bool:
        """Whether a fit to measurements leaves next to nothing but rounding error."""
        variance = -2 * self.sweep.loglik / self.observations
        return self.family.has_scale and variance < self.least_variance

    @property
    def least_variance(self) -> float:
        return max(self.likelihood.rounding(self.parameters) / self.observations, self.least_scale)

    @property
    def pilot(self) -> Self:
        """Near the maximum. At a flat start its curves are stiff, and cannot chase the groups."""
        penalty = self.penalty
        if np.array_equal(self.parameters, self.flat):
            penalty = stiff_penalty(self.terms, self.information, penalty)
        rough = self.likelihood.climb(self.parameters, penalty, tolerance=1.0, max_steps=30)
        return replace(self, parameters=rough.points[0], penalty=penalty)

    @property
    def as_null(self) -> Self:
        """For a score test, in which rows near a link's bound must not outweigh all others."""
        return self._weighted_by_variance(_MOST_WEIGHT)

    def _weighted_by_variance(self, most: float) -> Self:
        """Even near a link's bound, up to `most` times the weight at the overall mean."""
        family, likelihood = self.family, self.likelihood
        if not family.is_bounded or not likelihood.is_by_row:
            return self
        family, (y, trials) = replace(family, is_null=True), likelihood.chunks.total(_outcome_sums)
        mean = np.array([y / trials])
        usual = family.at(self.parameters).expected.rows(family.eta(mean), Outcome.of(mean)).weight
        family = replace(family, wall=most * usual.item())
        likelihood = likelihood.on(likelihood.chunks, family, likelihood.basis)
        return replace(self, likelihood=likelihood, units=None)

    def without_rows(self) -> Self:
        """Only a start for another fit."""
        likelihood = self.likelihood.on(Chunks([]), self.family, None)
        return replace(
            self, likelihood=likelihood, weighting=None, unweighted=None, passed=False, units=None
        )

    def finite(self, firth: bool | None) -> Self:
        """With Firth's penalty if that is asked for, or by default if the fit is separated.

        The smoothing stays as it is. Firth's term rewards bending a thin tail toward the middle,
        and REML would take that for a curve.
        """
        if not firth and (firth is not None or not self.diverging.size):
            return self
        start, away, penalty = self.parameters, self.diverging, self.penalty.copy()
        if away.size:
            metric, is_free = self.likelihood.expected(self.flat).information, penalty == 0
            is_free[is_free.size - self.terms.extras :] = False
            if first_dependent(metric[np.ix_(is_free, is_free)]) is not None:
                return self  # As for a kink at the lowest value. No penalty identifies that.
            # Back from infinity, to where the rows are nearest the flat fit.
            toward = invert(away.T @ metric @ away) @ away.T @ metric
            start = start - away @ toward @ (start - self.flat)
            moderate = self.terms.moderate_penalty(metric)
            for span in self.terms.spans:  # Rows with no weight made any penalty look large.
                if span.is_flattened(self.freedom):
                    penalty[span.penalised] = np.maximum(penalty, 1e8 * moderate)[span.penalised]
            heights = [
                self.likelihood.climb(each, penalty, firth=True, max_steps=0).reached.value[0]
                for each in (start, self.flat)
            ]
            start = start if heights[0] > heights[1] else self.flat
        parameters = self.likelihood.maximum(start, penalty, firth=True)
        # What the penalty leaves of a perfect fit's residuals is no measure of their variance.
        passed = self.passed or self.loglik_and_deviance[1] < 1e-3
        return replace(
            self, parameters=parameters, penalty=penalty, without_firth=self, passed=passed
        )


def _precision_constant(rows: Rows) -> float:
    """A normal row of precision w has the constant ½ log(w/2π), and not that of w repeats."""
    if not rows.outcome.has_weights:
        return 0.0
    weights = rows.outcome.weights
    return 0.5 * float(rows.counted(np.log(weights) + (weights - 1) * np.log(2 * np.pi)).sum())


def _outcome_sums(rows: Rows) -> np.ndarray:
    return np.array([rows.outcome.y, rows.outcome.trials]) @ rows.outcome.shares


def _several_trials(rows: Rows) -> int:
    return int(np.count_nonzero(rows.outcome.trials > 1))


def _moments(at: Residuals) -> np.ndarray:
    return np.array([at.total(at.residual**2), at.total(at.weight * (1 - at.leverage))])


def _pearson(at: Residuals) -> float:
    return at.total(at.residual**2 / at.weight)
