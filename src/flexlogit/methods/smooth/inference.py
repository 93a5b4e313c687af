"""Covariances and tests for a finished fit."""

from dataclasses import dataclass

import numpy as np

from flexlogit.engine import separation
from flexlogit.methods.smooth.fitting import Fit, Fitter
from flexlogit.methods.smooth.hypotheses import Hypotheses
from flexlogit.methods.smooth.reml import Spectrum, profile_out
from flexlogit.methods.smooth.variance import blind_spots, score_variance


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
    blind: np.ndarray  # Directions, in columns, whose variance the residuals cannot show.
    tests: list[TermTests]


def infer(fitter: Fitter, fit: Fit, cov_type: str) -> Inference:
    meat, residual_df = score_variance(fitter, fit, cov_type)
    hypotheses = Hypotheses(fitter, fit, cov_type, meat, residual_df)
    diverging, scores = hypotheses.diverging, hypotheses.scores
    inverse = fit.inverse
    if diverging.size:
        inverse = separation.bounded_inverse(fit.information + np.diag(fit.penalty), diverging)
    blind = np.zeros((len(meat), 0))
    if cov_type == "model" and fit.dispersion is None:
        covariance = fit.scale * inverse
    else:
        covariance = inverse @ (meat + fit.scale * np.diag(fit.penalty)) @ inverse
    if cov_type != "model":
        blind = blind_spots(fit, meat, diverging)
        covariance += fit.scale * blind @ blind.T
    testers = [hypotheses]
    if (plain := fit.without_firth) and fitter.terms:  # Firth's pull is no evidence of a curve.
        variance = score_variance(fitter, plain, cov_type)
        testers.insert(0, Hypotheses(fitter, plain, cov_type, *variance))
    band, tests = covariance.copy(), []
    for term, span in zip(fitter.terms, fitter.spans, strict=True):
        able = [each for each in testers if each.is_bounded(span)]
        p_value, p_nonlinear = able[0].p_values(span) if able else (np.nan, np.nan)
        part, penalty = span.penalised, fit.penalty[span.stop - 1]
        adjust = profile_out(fit.information, part, fit.penalty)
        spectrum = Spectrum.of(
            adjust @ fit.information[:, part], fit.information[part, part].trace()
        )
        roughness = fit.penalty[part] @ fit.parameters[part] ** 2 / fit.scale
        charge = float(roughness + np.log1p(spectrum.values / penalty).sum())
        tests.append(TermTests(float(fit.freedom[span.whole].sum()), p_value, p_nonlinear, charge))
        if term.penalty is None and spectrum.values.size:
            through = adjust.T @ spectrum.vectors
            doubt = _smoothing_doubt(spectrum, scores @ through, penalty, fit.scale)
            band += through @ doubt @ through.T
    return Inference(covariance, band, residual_df, diverging, blind, tests)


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
