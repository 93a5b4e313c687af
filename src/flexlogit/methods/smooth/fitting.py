"""The penalised fit: Newton steps, with the smoothing chosen afresh before each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from flexlogit import progress
from flexlogit.engine import glm, separation
from flexlogit.engine.chunks import Chunks
from flexlogit.engine.dispersion import Dispersion, estimate_dispersion
from flexlogit.engine.families import Family
from flexlogit.engine.glm import Likelihood, Rows
from flexlogit.errors import FitError
from flexlogit.methods.smooth.reml import Spectrum, profile_out
from flexlogit.methods.smooth.terms import SmoothTerm, parameterise

_SETTLED = 1e-6  # A squared step, in standard errors.
_DRIFTED = 0.05  # A smaller move, in the same units, leaves Laplace's correction as it was.
_GLOBAL_ROUNDS = 25  # After these, smoothing may only creep, which ends any cycle between maxima.
_FREE_ROUNDS = 60
_SHRINKAGE = 0.43  # Per unit variance of the log odds: 1/2 for small effects, π/8 for large.
_BALANCED = 2  # In log odds. With rarer events, the first step does not fall short.
_MOST_SHRINKAGE = 0.75  # At most doubles the step, as near separation there is no bound.
_MUCH_INFORMATION = 1_000  # Past this total weight, the two forms of REML agree.


@dataclass(frozen=True)
class Fit:
    parameters: np.ndarray
    penalty: np.ndarray  # On each parameter, in the units of the information.
    information: np.ndarray
    inverse: np.ndarray  # Of the information plus the penalty.
    scale: float  # The gaussian variance, or the counts' average dispersion.
    dispersion: Dispersion | None  # Only for counts taken to be over-dispersed.
    without_firth: "Fit | None" = None

    @property
    def freedom(self) -> np.ndarray:
        """Each parameter's effective degrees of freedom."""
        return 1 - np.diag(self.inverse) * self.penalty


def _plain_gram(rows: Rows) -> np.ndarray:
    weights = rows.counted(rows.outcome.trials)
    return rows.matrix.cross(weights, weights)[0]


def _has_offset(rows: Rows) -> int:
    return int(rows.outcome.has_offset)


class Fitter:
    def __init__(
        self,
        chunks: Chunks[Rows],
        family: Family,
        names: Sequence[str],
        terms: Sequence[SmoothTerm],
        observations: float,
        firth: bool,
    ) -> None:
        """`names` are those of the linear columns."""
        self.terms, self.observations, self.firth = terms, observations, firth
        flat = glm.flat_start(
            chunks, family, names, terms[-1].columns.stop if terms else len(names)
        )
        first = Likelihood(chunks, family).sweep(flat)
        # Without an offset the first pass weights all trials alike, and so gives X'X for nothing.
        has_offset = bool(terms) and chunks.total(_has_offset) > 0
        gram = chunks.total(_plain_gram) if has_offset else first.information
        is_level = bool(terms) and names[0] == "Intercept" and not has_offset
        self._is_balanced = is_level and family.name == "binomial" and abs(flat[0]) < _BALANCED
        basis, self.spans = parameterise(len(names), terms, gram)
        self._adaptive = [
            span for term, span in zip(terms, self.spans, strict=True) if term.penalty is None
        ]
        self.likelihood = Likelihood(chunks, family, basis)
        self.start = flat[: self.spans[-1].stop if terms else None]
        self.likelihood.remember(self.start, first)
        # Where it was last computed, and its value.
        self._drift: tuple[np.ndarray, np.ndarray] | None = None
        is_small = first.information[0, 0] < _MUCH_INFORMATION
        self.weights_matter = is_small and family.name != "gaussian"
        free, labels = list(range(len(names))), list(names)
        for term, span in zip(terms, self.spans, strict=True):
            free += range(span.start, span.start + span.free)
            labels += [term.label] * span.free
        glm.check_rank(self.likelihood.at(self.start).information[np.ix_(free, free)], labels)

    def fit(self, dispersion: float | None) -> Fit:
        """`dispersion` fixes the scale; None estimates it, for counts if they show the need."""
        start = self.start
        penalty, information = np.zeros(start.size), self.likelihood.at(start).information
        for term, span in zip(self.terms, self.spans, strict=True):
            moderate = 1e-3 * np.diag(information)[span.penalised].mean()
            penalty[span.penalised] = term.penalty or moderate
        fit = self._settle(*self._head_start(penalty), dispersion)
        if fit.dispersion is not None and not fit.dispersion.is_evident:
            fit, dispersion = self._settle(fit.parameters, fit.penalty, 1.0), 1.0
        return self._with_firth(fit, information, dispersion) if self.firth else fit

    def _head_start(self, penalty: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first Newton step, stretched to save a pass or two over the rows, and its penalty.

        From a flat start, a logistic fit's step falls short by the factor that averaging over
        normal effects shrinks log odds by.
        """
        likelihood, start = self.likelihood, self.start
        if not self._is_balanced:
            return start, penalty
        flat, penalty = likelihood.at(start), self._smoothed(start, penalty, 1.0, 0)
        step = likelihood.climb(start, penalty, max_steps=0).steps[0]
        variance = step @ flat.information @ step / flat.information[0, 0]
        ahead = (start + step) / np.sqrt(1 - min(_SHRINKAGE * variance, _MOST_SHRINKAGE))
        return ahead if likelihood.at(ahead).loglik > flat.loglik else start, penalty

    def _with_firth(self, plain: Fit, metric: np.ndarray, dispersion: float | None) -> Fit:
        """The nearest maximum, at the same smoothing.

        Firth's term rewards bending a thin tail toward the middle. Left free, REML would take
        that for a curve.
        """
        start = plain.parameters
        away = separation.diverging(self.likelihood, start, plain.penalty == 0)
        if away.size:
            start = start - away @ glm.invert(away.T @ metric @ away) @ away.T @ metric @ start
        parameters = self.likelihood.maximum(start, plain.penalty, firth=True)
        return replace(self._record(parameters, plain.penalty, dispersion), without_firth=plain)

    def _settle(self, parameters: np.ndarray, penalty: np.ndarray, fixed: float | None) -> Fit:
        likelihood, adaptive = self.likelihood, self._adaptive
        if adaptive and fixed is None:  # The scale means nothing until the mean is roughly right.
            parameters = likelihood.climb(parameters, penalty, max_steps=3, tolerance=1.0).points[0]
        for number in range(_FREE_ROUNDS if adaptive else 0):
            progress.report("Choosing the smoothing", number)
            scale = fixed or self._record(parameters, penalty, None).scale
            last, penalty = penalty, self._smoothed(parameters, penalty, scale, number)
            # One step at a time while the smoothing moves, unless that step is too long to take.
            is_steady = number > 1 and (np.abs(penalty - last) <= 0.02 * penalty).all()
            for steps in (30,) if is_steady else (1, 30):
                ascent = likelihood.climb(
                    parameters, penalty, tolerance=_SETTLED, max_steps=steps, scale=scale
                )
                if (ascent.points[0] != parameters).any():
                    break
                if ascent.converged[0]:
                    if likelihood.at(parameters).saturated_rows:  # Run any separation to its end.
                        parameters = likelihood.maximum(parameters, penalty)
                    return self._record(parameters, penalty, fixed)
            parameters = ascent.points[0]
        return self._record(likelihood.maximum(parameters, penalty), penalty, fixed)

    def _smoothed(
        self, parameters: np.ndarray, penalty: np.ndarray, scale: float, number: int
    ) -> np.ndarray:
        _, gradient, information, saturated = self.likelihood.at(parameters)
        # Smoothing moves the fit, and so the weights. Allowing for that gives Laplace's REML and
        # not just the working model's. It rewards separation, so it stops where that begins.
        creep = number >= _GLOBAL_ROUNDS
        if not self.weights_matter or not number or saturated or creep:
            self._drift = None
        elif (
            self._drift is None
            or (moved := parameters - self._drift[0]) @ information @ moved > _DRIFTED
        ):
            inverse = glm.invert(information + np.diag(penalty))
            self._drift = parameters, self.likelihood.volume_slope(parameters, inverse)
        drift = np.zeros(parameters.size) if self._drift is None else self._drift[1]
        scores, penalty = gradient + information @ parameters, penalty.copy()
        for span in self._adaptive:
            part = span.penalised
            adjust = profile_out(information, part, penalty)
            spectrum = Spectrum.of(adjust @ information[:, part], information[part, part].trace())
            if spectrum.values.size:
                z, pull = (adjust @ each @ spectrum.vectors for each in (scores, drift))
                squares = z * (z / scale - 2 * pull)
                penalty[part] = np.exp(
                    spectrum.best(squares, np.log(penalty[part][0]) if creep else None)
                )
        return penalty

    def _record(self, parameters: np.ndarray, penalty: np.ndarray, fixed: float | None) -> Fit:
        likelihood = self.likelihood
        loglik, _, information, _ = likelihood.at(parameters)
        inverse = glm.invert(information + np.diag(penalty))
        residual_df = self.observations - parameters.size + np.diag(inverse) @ penalty
        scale, dispersion = fixed or 1.0, None
        if fixed is None and likelihood.family.name == "gaussian":
            contrasts = self.observations - np.count_nonzero(penalty == 0)
            if contrasts < 1:
                raise FitError("There are no more rows than coefficients. Use fewer terms.")
            # At REML's optimum the two agree, but the first is 0/0 for a curve through every row.
            scale = (
                -2 * loglik / residual_df
                if residual_df >= 1
                else (penalty @ parameters**2 - 2 * loglik) / contrasts
            )
            scale = max(scale, likelihood.rounding_variance(parameters, self.observations))
        elif fixed is None and residual_df >= 1:
            coefficients = likelihood.coefficients(parameters)
            covariance = likelihood.in_coefficients(inverse)
            dispersion = estimate_dispersion(
                likelihood.chunks, likelihood.family, coefficients, covariance
            )
            scale = dispersion.average
        return Fit(parameters, penalty, information, inverse, scale, dispersion)
