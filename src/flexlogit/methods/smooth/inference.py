"""Covariances and tests for a finished fit."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flexlogit.engine import sandwich, separation
from flexlogit.engine.glm import Likelihood
from flexlogit.errors import FitError
from flexlogit.methods.smooth.fitting import Fit
from flexlogit.methods.smooth.reml import Spectrum, profile_out
from flexlogit.methods.smooth.terms import SmoothTerm, Span
from flexlogit.methods.smooth.testing import term_p_value

COV_TYPES = ("model", "robust", "cluster", "HC0", "HC1", "HC3")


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
    spare: float  # Degrees of freedom of the t distribution; infinite for the normal.
    diverging: np.ndarray
    tests: list[TermTests]


def _meat(likelihood: Likelihood, fit: Fit, cov_type: str, observations: float) -> tuple[np.ndarray, float]:
    """The variance of the score, and the degrees of freedom behind it."""
    chunks, family = likelihood.chunks, likelihood.family
    coefficients = likelihood.coefficients(fit.parameters)
    spare = max(observations - fit.freedom.sum(), 1.0)
    if cov_type == "cluster":
        meat, groups = sandwich.cluster_meat(chunks, family, coefficients)
        if groups < 2:
            raise FitError("A cluster-robust covariance needs at least two groups.")
        meat *= groups / (groups - 1) * (observations - 1) / spare
        spare = groups - 1
    elif cov_type != "model":
        inverse = likelihood.in_coefficients(fit.inverse) if cov_type in ("robust", "HC3") else None
        meat = sandwich.robust_meat(chunks, family, coefficients, inverse)
        meat *= observations / spare if cov_type == "HC1" else 1.0
    elif fit.dispersion is not None:
        meat = sandwich.modelled_meat(chunks, family, coefficients, fit.dispersion)
    else:
        return fit.scale * fit.information, spare if family.name == "gaussian" else np.inf
    return likelihood.in_parameters(meat), spare


def infer(
    likelihood: Likelihood,
    fit: Fit,
    terms: Sequence[SmoothTerm],
    spans: Sequence[Span],
    cov_type: str,
    observations: float,
) -> Inference:
    meat, spare = _meat(likelihood, fit, cov_type, observations)
    penalised = fit.information + np.diag(fit.penalty)
    diverging = separation.diverging(likelihood, fit.parameters, fit.penalty == 0)
    inverse = separation.bounded_inverse(penalised, diverging) if diverging.size else fit.inverse
    if cov_type == "model" and fit.dispersion is None:
        covariance = fit.scale * inverse
    else:
        covariance = inverse @ (meat + fit.scale * np.diag(fit.penalty)) @ inverse
    scores = likelihood.at(fit.parameters).gradient + fit.information @ fit.parameters
    band, tests = covariance.copy(), []
    for term, span in zip(terms, spans, strict=True):
        adjust = profile_out(penalised, span.whole)
        information = adjust @ fit.information[:, span.whole]
        # Other terms' penalties stand for their unknown roughness, which is noise here.
        prior = fit.scale * fit.penalty
        prior[span.whole] = 0.0
        variance = adjust @ (meat + np.diag(prior)) @ adjust.T
        p_values = _p_values(span, information, adjust @ scores, variance, spare)
        if separation.unbounded(np.eye(len(scores))[span.whole], diverging).any():
            p_values = np.nan, np.nan
        part = span.penalised
        adjust = profile_out(penalised, part)
        spectrum = Spectrum.of(adjust @ fit.information[:, part], np.trace(fit.information[part, part]))
        roughness = fit.penalty[part] @ fit.parameters[part] ** 2 / fit.scale
        charge = float(roughness + np.log1p(spectrum.values / fit.penalty[part][0]).sum())
        tests.append(TermTests(float(fit.freedom[span.whole].sum()), *p_values, charge))
        if term.penalty is None and spectrum.values.size:
            through = adjust.T @ spectrum.vectors
            band += through @ _smoothing_doubt(spectrum, scores @ through, fit.penalty[part][0], fit.scale) @ through.T
    return Inference(covariance, band, spare, diverging, tests)


def _p_values(
    span: Span, information: np.ndarray, scores: np.ndarray, variance: np.ndarray, spare: float
) -> tuple[float, float]:
    free, rough = np.eye(len(scores))[:, : span.free], slice(span.free, len(scores))
    level = int(span.has_level)
    straight = np.column_stack([free[:, :level], span.line])
    return (
        term_p_value(information, scores, variance, free[:, :0], free, rough, spare),
        term_p_value(information, scores, variance, straight, free[:, level + 1 :], rough, spare),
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
