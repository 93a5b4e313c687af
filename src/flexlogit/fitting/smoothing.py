"""Newton steps to the penalised maximum, with the smoothing chosen afresh before each."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from flexlogit import progress
from flexlogit.engine.algebra import each_part, invert, variances
from flexlogit.engine.matrix import MANY_BANDS
from flexlogit.fitting import separation
from flexlogit.fitting.likelihood import Likelihood, Sweep
from flexlogit.fitting.reml import Spectrum
from flexlogit.fitting.shrinkage import SharedPrior, column_variance
from flexlogit.fitting.terms import Terms

MUCH_INFORMATION = 1_000  # Past this total weight, the weights hardly depend on the fit.
_SETTLED = 1e-6  # A squared step, in standard errors.
_DRIFTED = 0.05  # A smaller move, in the same units, leaves Laplace's correction as it was.
_FREE_ROUNDS = 4  # After these, a smoothing that turns back may go only half as far.
_STEADY = 0.01  # In degrees of freedom.
_SAFE_MOVE = 2.0  # In log lambda.
_LAG = 0.1  # In eta: how far the fit may move before a costly information is renewed.
_MOST_ROUNDS = 50
_STIFF_BENDS = 2
_LEADING = 5  # Directions in which the residuals are compared with a working model.

Choice = Callable[[Spectrum, np.ndarray], float]  # Of a log penalty, from the squared scores.


class Noise(NamedTuple):
    """The variance of the score of dependent rows: by a working model, and by the residuals."""

    modelled: np.ndarray
    observed: np.ndarray | None = None
    least: np.ndarray | None = None  # What is believed, however small the residuals.

    def of_term(self, adjust: np.ndarray, spectrum: Spectrum, others: np.ndarray) -> np.ndarray:
        """In the model's shape, and scaled to the residuals' size (Rao and Scott, 1981).

        `others` is what the other curves' roughness adds to each score's variance.
        """
        variance = adjust @ self.modelled @ adjust.T
        if self.observed is not None:
            leading = spectrum.vectors[:, :_LEADING].T @ adjust
            expected, seen, least = (np.einsum("ij,ij->i", leading @ m, leading) for m in self)
            expected = np.maximum(expected, 1e-6 * np.abs(seen) + 1e-290)
            variance *= max(np.mean(seen / expected), np.mean(least / expected), 1e-3)
        return variance + adjust * others @ adjust.T


class Smoother:
    def __init__(
        self,
        likelihood: Likelihood,
        terms: Terms,
        observations: float,
        scale: float | None,
        least_scale: float,
        noise: Noise | None = None,
    ) -> None:
        """Without a `scale`, it is estimated as the fit goes. With `noise` it only sets units."""
        self.noise, self._first_weight = noise, 0.0
        kinds = [each.kind for each in terms.adaptive]
        self._shared = None if terms.ridges is None else SharedPrior(kinds)
        self.likelihood, self.spans, self.observations = likelihood, terms.adaptive, observations
        self.fixed_scale, self.least_scale = scale, least_scale
        self._drift: tuple[np.ndarray, np.ndarray] | None = None  # Where, and its value there.
        # For each span, in log lambda: its last move, and the longest that it may make.
        self._moves, self._radii = np.zeros(len(self.spans)), np.full(len(self.spans), np.inf)
        self._change = 0.0  # The most that the last moves did to a term's degrees of freedom.

    def settle(
        self, parameters: np.ndarray, penalty: np.ndarray, is_level: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """The parameters and penalty at which neither moves the other."""
        likelihood = self.likelihood
        if not self.spans:
            return likelihood.maximum(parameters, penalty), penalty
        with likelihood.lagging(_LAG if len(self.spans) >= MANY_BANDS else 0.0):
            parameters, penalty, is_done = self._alternate(parameters, penalty, is_level)
        # Any separation is run to its end.
        return parameters if is_done else likelihood.maximum(parameters, penalty), penalty

    def _alternate(
        self, parameters: np.ndarray, penalty: np.ndarray, is_level: bool
    ) -> tuple[np.ndarray, np.ndarray, bool]:
        likelihood = self.likelihood
        if is_level:
            parameters, penalty = self._head_start(parameters, penalty)
        if self.fixed_scale is None:  # The scale means nothing until the mean is roughly right.
            parameters = likelihood.climb(parameters, penalty, max_steps=3, tolerance=1.0).points[0]
        is_at_top, steady = False, 0
        for number in range(_MOST_ROUNDS):
            progress.report("Choosing the smoothing", number)
            scale = self.fixed_scale or self._scale(parameters, penalty)
            climb = partial(likelihood.climb, parameters, tolerance=_SETTLED, scale=scale)
            proposed = self.smoothed(parameters, penalty, scale, number)
            pending, move = climb(proposed, max_steps=0), np.abs(self._moves).max()
            steady += number > 1 and (move < 0.02 or self._change < _STEADY)
            if pending.converged[0]:
                sweep, is_free = likelihood.at(parameters), penalty == 0
                return (
                    parameters,
                    proposed,
                    not separation.is_possible(likelihood.family, sweep, is_free),
                )
            if steady > _FREE_ROUNDS:
                return parameters, proposed, False
            if move >= 0.02 and self._is_as_promised(parameters, pending.steps[0], scale):
                parameters, penalty, is_at_top = parameters + pending.steps[0], proposed, False
            elif is_at_top and move > _SAFE_MOVE:  # It was the smoothing that went too far.
                self._radii = np.minimum(self._radii, max(move / 3, _SAFE_MOVE))
            else:
                penalty = proposed if move <= _SAFE_MOVE else penalty
                ascent = climb(penalty, max_steps=30, tolerance=_SETTLED if move < 0.02 else 1.0)
                parameters, is_at_top = ascent.points[0], True
        return parameters, penalty, False

    def _is_as_promised(self, parameters: np.ndarray, step: np.ndarray, scale: float) -> bool:
        """Whether the quadratic model, by which the smoothing was chosen, holds over a step.

        One row that is fitted far on the wrong side has no weight, and promises any gain at all.
        """
        before, gradient, information, *_ = self.likelihood.at(parameters)
        promised = step @ gradient - 0.5 * step @ information @ step
        with np.errstate(over="ignore", invalid="ignore"):
            gain = self.likelihood.at(parameters + step).loglik - before
        return bool(promised - gain < max(scale, 0.5 * abs(promised)))

    def _head_start(self, flat: np.ndarray, penalty: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first Newton step, stretched to save a pass or two over the rows, and its penalty.

        From a flat start the step falls short by the link's attenuation, unless events are rare.
        """
        likelihood, family = self.likelihood, self.likelihood.family
        if (
            not family.link.attenuation
            or family.estimated
            or not 0.12 < family.mean(flat[0]) < 0.88
        ):
            return flat, penalty
        first, penalty = likelihood.at(flat), self.smoothed(flat, penalty, 1.0, 0)
        step = likelihood.climb(flat, penalty, max_steps=0).steps[0]
        variance = step @ first.information @ step / first.information[0, 0]
        # At most doubled, as near separation there is no bound.
        ahead = (flat + step) / np.sqrt(1 - min(family.link.attenuation * variance, 0.75))
        return ahead if likelihood.at(ahead).loglik > first.loglik else flat, penalty

    def _working(self, parameters: np.ndarray) -> Sweep:
        """A bound's wall, or the link with an extra parameter, would pass for information."""
        likelihood, family = self.likelihood, self.likelihood.family
        is_plain = not family.is_bounded and not family.estimated
        return (likelihood.at if is_plain else likelihood.expected)(parameters)

    def _scale(self, parameters: np.ndarray, penalty: np.ndarray) -> float:
        family, sweep = self.likelihood.family, self._working(parameters)
        used = np.clip(1 - variances(sweep.information + np.diag(penalty)) * penalty, 0, 1).sum()
        residual_df = self.observations - used
        squares, weight = sweep.moments
        pearson = squares / (weight or 1.0) * self.observations
        if not family.has_scale:
            return max(pearson / max(residual_df, 1.0), 1e-4)
        # Pearson's statistic misses outcomes far below their means, and the deviance those above.
        scale = max(pearson, -2 * sweep.loglik) / max(residual_df, 1.0)
        if residual_df < 1:  # At REML's optimum the two agree, but the first is then 0/0.
            contrasts = self.observations - np.count_nonzero(penalty == 0)
            scale = (penalty @ parameters**2 - 2 * sweep.loglik) / contrasts
        rounding = self.likelihood.rounding(parameters) / self.observations
        return max(scale, rounding, self.least_scale)

    def _laplace_drift(self, parameters: np.ndarray, penalty: np.ndarray) -> np.ndarray:
        """Smoothing moves the fit, and so the weights. Allowing for that gives Laplace's REML and
        not just the working model's. It rewards separation, so it stops where that begins.
        """
        family, sweep = self.likelihood.family, self.likelihood.at(parameters)
        is_small = sweep.information[0, 0] < MUCH_INFORMATION / 2
        is_exempt = family.has_scale or family.is_bounded or family.levels
        is_dependent = self.noise is not None or not self.likelihood.is_by_row
        if is_exempt or is_dependent or sweep.saturated_rows or not is_small:
            return np.zeros(parameters.size)
        if self._drift is not None:
            moved = parameters - self._drift[0]
            if moved @ sweep.information @ moved <= _DRIFTED:
                return self._drift[1]
        inverse = invert(sweep.information + np.diag(penalty))
        self._drift = parameters, self.likelihood.log_det_slope(parameters, inverse)[0]
        return self._drift[1]

    def smoothed(
        self, parameters: np.ndarray, penalty: np.ndarray, scale: float, number: int
    ) -> np.ndarray:
        """Each term's penalty in turn goes to the global maximum of its own criterion."""
        _, gradient, information, *_ = self._working(parameters)
        drift = self._laplace_drift(parameters, penalty) if number else 0 * gradient
        sides = np.column_stack([gradient + information @ parameters, drift])
        growth, family = 1.0, self.likelihood.family
        if self.noise is not None:
            sides = np.hstack([sides, np.eye(penalty.size)])
            if family.estimated and not family.levels:
                # Over-dispersion scales the weights, and the scores with them, as the fit moves.
                self._first_weight = self._first_weight or information[0, 0]
                growth = (information[0, 0] / self._first_weight) ** 2
        penalty, parts = penalty.copy(), [span.penalised for span in self.spans]
        self._change = 0.0
        for place, (own, adjusted) in enumerate(each_part(information, sides, penalty, parts)):
            part = parts[place]
            spectrum = Spectrum.of(own, information[part, part].trace())
            if not spectrum.values.size:
                continue
            choose: Choice = Spectrum.best
            if self._shared:
                choose = partial(self._shared.best, place, column_variance(information, part))
            if (df := self.spans[place].df) is not None:
                best = spectrum.leaving(df)
            elif self.noise is None:
                z, pull = adjusted.T @ spectrum.vectors
                best = choose(spectrum, z * (z / scale - 2 * pull))
            else:
                others = scale * penalty / growth
                others[part] = 0.0
                variance = growth * self.noise.of_term(adjusted[:, 2:], spectrum, others)
                best = _best_under_noise(spectrum, variance, adjusted[:, 0], choose)
            move = best - np.log(penalty[part.start])
            # The criterion shifts with the weights, and could chase two maxima for ever.
            if number >= _FREE_ROUNDS and move * self._moves[place] < 0:
                self._radii[place] = max(abs(self._moves[place]) / 2, min(abs(move), 0.01))
            elif abs(self._moves[place]) == self._radii[place] and number >= _FREE_ROUNDS:
                self._radii[place] *= 1.4  # Held back twice in one direction.
            self._moves[place] = np.clip(move, -self._radii[place], self._radii[place])
            ends = np.log(penalty[part.start]) + np.array([0.0, self._moves[place]])
            self._change = max(self._change, np.ptp(spectrum.freedom(ends)))
            penalty[part] *= np.exp(self._moves[place])
        return penalty


def stiff_penalty(terms: Terms, information: np.ndarray, penalty: np.ndarray) -> np.ndarray:
    """With one that lets each curve bend about twice, in place of those that REML chooses."""
    stiff, parts = penalty.copy(), [span.penalised for span in terms.adaptive]
    moderate = terms.moderate_penalty(information)
    found = each_part(information, np.zeros((len(information), 0)), penalty, parts)
    for each, part, (own, _) in zip(terms.adaptive, parts, found, strict=True):
        values = Spectrum.of(own, information[part, part].trace()).values
        if each.kind in ("line", "product"):
            stiff[part] = moderate[part]
        elif values.size:
            stiff[part] = values[min(_STIFF_BENDS, values.size - 1)]
    return stiff


def _best_under_noise(
    spectrum: Spectrum, variance: np.ndarray, scores: np.ndarray, choose: Choice
) -> float:
    """REML gives the curve's prior precision. The log penalty is that times the design effect."""
    white = spectrum.whitened(variance)
    precision = np.exp(choose(white, (scores @ white.vectors) ** 2))
    penalty = precision * spectrum.values[0] / white.values[0]
    for _ in range(3):
        penalty = precision * spectrum.design_effect(variance, penalty)
    return float(max(np.log(penalty), spectrum.grid()[-1]))
