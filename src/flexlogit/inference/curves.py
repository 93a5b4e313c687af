"""What a fit says of each of its curves."""

from dataclasses import dataclass

import numpy as np

from flexlogit.engine.algebra import eliminate, symmetric
from flexlogit.fitting.reml import Spectrum
from flexlogit.inference.bands import Correction
from flexlogit.inference.dependent import hypotheses
from flexlogit.inference.variance import Variance, sandwich


@dataclass(frozen=True)
class CurveSummary:
    edf: float
    p_value: float
    p_nonlinear: float
    # What the curve's flexibility takes from twice the log marginal likelihood.
    complexity: float
    lam: float
    design_effect: float = 1.0  # By which dependent rows inflate its likelihood ratio.


def summarise_curves(
    variance: Variance, trials: float
) -> tuple[list[CurveSummary], np.ndarray, Correction]:
    """The summaries; what estimating the smoothing adds to the coefficients' covariance; and the
    correction for its bias.
    """
    fit = variance.fit
    added = np.zeros((fit.parameters.size,) * 2)
    if not fit.terms.spans:
        return [], np.zeros((0, 0)), Correction()
    testers = [hypotheses(variance)]
    if fit.without_firth is not None:  # Firth's pull is no evidence of a curve.
        testers.insert(0, hypotheses(Variance(fit.without_firth, variance.cov_type)))
    summaries = []
    for place, (span, working) in enumerate(zip(fit.terms.spans, testers[-1].working, strict=True)):
        able = [each for each in testers if each.is_bounded(span)]
        p_values = able[0].p_values(place) if able else (np.nan, np.nan)
        part, penalty = span.penalised, fit.penalty[span.stop - 1]
        scale = fit.design_effects.get(span.smooth.label, variance.scale)
        is_rough = np.arange(len(working.scores)) >= span.free
        own, adjust = eliminate(working.information, working.adjust, is_rough)
        spectrum = Spectrum.of(own, fit.information[part, part].trace())
        roughness = fit.penalty[part] @ fit.parameters[part] ** 2 / scale
        complexity = float(roughness + np.log1p(spectrum.values / penalty).sum())
        edf, lam = float(fit.freedom[span.whole].sum()), float(np.sqrt(penalty / (2 * trials)))
        effect = scale / fit.scale if fit.family.has_scale else scale
        summaries.append(CurveSummary(edf, *p_values, complexity, lam, effect))
        if span.smooth.penalty is None and spectrum.values.size:
            through = adjust.T @ spectrum.vectors
            doubt = _smoothing_doubt(spectrum, testers[-1].scores @ through, penalty, scale)
            added += through @ doubt @ through.T
    likelihood, shrinkage = fit.likelihood, fit.inverse * fit.penalty
    fixed = Correction.of(fit.parameters, variance.in_parameters[0], shrinkage, sandwich(fit, 0.0))
    added, excess = (
        symmetric(likelihood.in_coefficients(each)) for each in (added, fixed.variance)
    )
    return summaries, added, Correction(likelihood.coefficients(fixed.shift), excess)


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
