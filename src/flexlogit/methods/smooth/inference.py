"""Covariances and tests for a finished fit."""

from dataclasses import dataclass

import numpy as np

from flexlogit.engine import sandwich, separation
from flexlogit.engine.glm import Likelihood, invert
from flexlogit.errors import FitError
from flexlogit.methods.smooth.fitting import Fit, Fitter
from flexlogit.methods.smooth.reml import Spectrum, profile_out
from flexlogit.methods.smooth.terms import Span
from flexlogit.methods.smooth.testing import term_p_value

COV_TYPES = ("model", "robust", "cluster", "HC0", "HC1", "HC3")
_TOWARD_NULL = 0.5


@dataclass(frozen=True)
class TermTests:
    edf: float
    p_value: float
    p_nonlinear: float
    charge: float  # What its flexibility takes from twice the log marginal likelihood.


@dataclass(frozen=True)
class Inference:
    covariance: np.ndarray  # Of the parameters, allowing for the bias of smoothing.
    band_covariance: np.ndarray  # The same, allowing too for the smoothing being estimated.
    residual_df: float  # Degrees of freedom of the t distribution; infinite for the normal.
    diverging: np.ndarray
    tests: list[TermTests]


def _meat(
    likelihood: Likelihood, fit: Fit, cov_type: str, observations: float
) -> tuple[np.ndarray, float]:
    """The variance of the score, and the degrees of freedom behind it."""
    chunks, family = likelihood.chunks, likelihood.family
    coefficients = likelihood.coefficients(fit.parameters)
    residual_df = max(observations - fit.freedom.sum(), 1.0)
    if cov_type == "cluster":
        meat, groups = sandwich.cluster_meat(chunks, family, coefficients)
        if groups < 2:
            raise FitError("A cluster-robust covariance needs at least two groups.")
        meat *= groups / (groups - 1) * (observations - 1) / residual_df
        residual_df = groups - 1
    elif cov_type != "model":
        inverse = likelihood.in_coefficients(fit.inverse) if cov_type in ("robust", "HC3") else None
        meat = sandwich.robust_meat(chunks, family, coefficients, inverse)
        meat *= observations / residual_df if cov_type == "HC1" else 1.0
    elif fit.dispersion is not None:
        meat = sandwich.modelled_meat(chunks, family, coefficients, fit.dispersion)
    else:
        return fit.scale * fit.information, residual_df if family.name == "gaussian" else np.inf
    meat = likelihood.in_parameters(meat)
    if family.name == "gaussian":  # An exact fit's residuals are rounding error, not evidence.
        meat += likelihood.rounding_variance(fit.parameters, observations) * fit.information
    return meat, residual_df


def infer(fitter: Fitter, fit: Fit, cov_type: str) -> Inference:
    likelihood, observations = fitter.likelihood, fitter.observations
    meat, residual_df = _meat(likelihood, fit, cov_type, observations)
    penalised = fit.information + np.diag(fit.penalty)
    diverging = separation.diverging(likelihood, fit.parameters, fit.penalty == 0)
    inverse = separation.bounded_inverse(penalised, diverging) if diverging.size else fit.inverse
    if cov_type == "model" and fit.dispersion is None:
        covariance = fit.scale * inverse
    else:
        covariance = inverse @ (meat + fit.scale * np.diag(fit.penalty)) @ inverse
    scores = likelihood.at(fit.parameters).gradient + fit.information @ fit.parameters
    # Robust variances belong to the fit, so only model-based tests can move toward the null.
    is_movable = fitter.weights_matter and cov_type == "model" and fit.dispersion is None
    # A few rows behind a separated linear term are simply out of play, and harm no test.
    is_saturated = likelihood.at(fit.parameters).saturated_rows > (
        0.2 * observations if diverging.size else 0
    )
    band, tests = covariance.copy(), []
    for term, span in zip(fitter.terms, fitter.spans, strict=True):
        p_values = [np.nan, np.nan]
        if not separation.unbounded(np.eye(len(scores))[span.whole], diverging).any():
            working = _Working.of(fit, span, fit.information, scores, meat)
            for place, (assumed, free) in enumerate(_hypotheses(span)):
                at = (
                    working.toward_null(fitter, fit, span, assumed, is_saturated)
                    if is_movable
                    else working
                )
                rough = slice(span.free, span.stop - span.start)
                p_values[place] = term_p_value(
                    at.information, at.scores, at.variance, assumed, free, rough, residual_df
                )
        part = span.penalised
        adjust = profile_out(penalised, part)
        spectrum = Spectrum.of(
            adjust @ fit.information[:, part], np.trace(fit.information[part, part])
        )
        roughness = fit.penalty[part] @ fit.parameters[part] ** 2 / fit.scale
        charge = float(roughness + np.log1p(spectrum.values / fit.penalty[part][0]).sum())
        tests.append(
            TermTests(float(fit.freedom[span.whole].sum()), p_values[0], p_values[1], charge)
        )
        if term.penalty is None and spectrum.values.size:
            through = adjust.T @ spectrum.vectors
            band += (
                through
                @ _smoothing_doubt(spectrum, scores @ through, fit.penalty[part][0], fit.scale)
                @ through.T
            )
    return Inference(covariance, band, residual_df, diverging, tests)


def _hypotheses(span: Span) -> list[tuple[np.ndarray, np.ndarray]]:
    """For no effect, and for a line: the directions under the null, and the free ones tested."""
    free, level = np.eye(span.stop - span.start)[:, : span.free], int(span.has_level)
    return [
        (free[:, :0], free),
        (np.column_stack([free[:, :level], span.line]), free[:, level + 1 :]),
    ]


@dataclass(frozen=True)
class _Working:
    """The quadratic model of one term, with all others profiled out."""

    adjust: np.ndarray
    information: np.ndarray
    scores: np.ndarray
    variance: np.ndarray

    @classmethod
    def of(
        cls, fit: Fit, span: Span, information: np.ndarray, scores: np.ndarray, meat: np.ndarray
    ) -> "_Working":
        adjust = profile_out(information + np.diag(fit.penalty), span.whole)
        # Other terms' penalties stand for their unknown roughness, which is noise here.
        prior = fit.scale * fit.penalty
        prior[span.whole] = 0.0
        variance = adjust @ (meat + np.diag(prior)) @ adjust.T
        return cls(adjust, adjust @ information[:, span.whole], adjust @ scores, variance)

    def toward_null(
        self, fitter: Fitter, fit: Fit, span: Span, assumed: np.ndarray, is_saturated: bool
    ) -> "_Working":
        """Part of the way to the null fit, where its statistic is near the likelihood ratio.

        At the fit it is Wald's, which with few events rejects too seldom. Rows fitted at 0 or 1
        make it meaningless, and then the test is the score test, at the null fit itself.
        """
        null = (
            assumed @ invert(assumed.T @ self.information @ assumed) @ assumed.T @ self.scores
            if assumed.size
            else 0.0
        )
        point = fit.parameters + _TOWARD_NULL * (null - fit.parameters[span.whole]) @ self.adjust
        if is_saturated:
            held = fit.penalty.copy()
            is_tested = (np.arange(span.stop - span.start) >= span.free) | ~assumed.any(axis=1)
            held[span.whole][is_tested] = 1e12 * fitter.observations
            point = fitter.likelihood.climb(fitter.start, held, firth=fitter.firth).points[0]
        _, gradient, information, _ = fitter.likelihood.at(point)
        return self.of(
            fit, span, information, gradient + information @ point, fit.scale * information
        )


def _smoothing_doubt(spectrum: Spectrum, z: np.ndarray, penalty: float, scale: float) -> np.ndarray:
    """What averaging over the term's plausible smoothings adds to the covariance.

    Without it, a mild curve that REML flattens to a line gets a line's narrow band. The prior
    is flat in the curve's standard deviation.
    """
    grid = spectrum.grid()
    # With few directions, the evidence falls too slowly to hold a flat prior in check.
    capped = np.maximum(grid, np.log(spectrum.values[-1]) - 2)
    logs = 0.5 * (spectrum.evidence(z**2 / scale, grid) - capped - (capped - grid))
    weights = np.exp(logs - logs.max())
    weights /= weights.sum()
    kept = spectrum.values / (spectrum.values + np.exp(grid)[:, None])
    now = spectrum.values / (spectrum.values + penalty)
    shifts = (kept - now) * z
    return (shifts.T * weights) @ shifts + scale * np.diag(np.maximum(weights @ kept - now, 0))
