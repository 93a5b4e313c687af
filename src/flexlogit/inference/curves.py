"""What a fit says of each of its curves."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from flexlogit.engine.algebra import eliminate, symmetric
from flexlogit.engine.tensor import Tensor
from flexlogit.fitting.dependent import chased_noise
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.reml import Spectrum
from flexlogit.fitting.smoothing import Smoother
from flexlogit.fitting.terms import Span
from flexlogit.inference.bands import Correction
from flexlogit.inference.dependent import hypotheses
from flexlogit.inference.hypotheses import Hypotheses
from flexlogit.inference.rlrt import Working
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
    variance: Variance, trials: float, tests_curves: bool = True
) -> tuple[list[CurveSummary], np.ndarray, Correction]:
    """The summaries; what estimating the smoothing adds to the coefficients' covariance; and the
    correction for its bias.
    """
    fit = variance.fit
    added = np.zeros((fit.parameters.size,) * 2)
    if not fit.terms.spans:
        return [], np.zeros((0, 0)), Correction()
    if fit.terms.ridges is not None:  # What is shrunk with the others has no test of its own.
        return (
            [_untested(fit, span, trials) for span in fit.terms.spans],
            added[:0, :0],
            Correction(),
        )
    testers = [hypotheses(variance)]
    if fit.without_firth is not None:  # Firth's pull is no evidence of a curve.
        testers.insert(0, hypotheses(Variance(fit.without_firth, variance.cov_type)))
    summaries, beside_surfaces = (
        [],
        cache(lambda: [_smoothed_as_additive(each) for each in testers]),
    )
    for place, (span, working) in enumerate(zip(fit.terms.spans, testers[-1].working, strict=True)):
        own_testers = beside_surfaces() if isinstance(span.smooth.spline, Tensor) else testers
        able = [each for each in own_testers if tests_curves and each.is_bounded(span)]
        p_values = able[0].p_values(place) if able else (np.nan, np.nan)
        if span.smooth.sign and not span.is_void:
            p_values = _one_sided(p_values[0], span, working), p_values[1]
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
        if span.smooth.penalty is None and span.smooth.df is None and spectrum.values.size:
            through = adjust.T @ spectrum.vectors
            doubt = _smoothing_doubt(spectrum, testers[-1].scores @ through, penalty, scale)
            added += through @ doubt @ through.T
    likelihood, shrinkage = fit.likelihood, fit.inverse * fit.penalty
    bias = sandwich(fit, 0.0)
    fixed = Correction.of(fit.parameters, variance.in_parameters[0], shrinkage, bias)
    if chased_noise(fit) is not None:  # Among the quiet rows, no noise hides what bias is left.
        fixed = replace(fixed, variance=fixed.variance + shrinkage @ bias @ shrinkage.T)
    added, excess = (
        symmetric(likelihood.in_coefficients(each)) for each in (added, fixed.variance)
    )
    return summaries, added, Correction(likelihood.coefficients(fixed.shift), excess)


def _smoothed_as_additive(tester: Hypotheses) -> Hypotheses:
    """Where two covariates are correlated, their interaction can stand in for a curve's bends, and
    REML then flattens the curve. So it is tested beside curves as free as they would be without it.
    """
    fit = tester.fit
    penalty, is_surface = fit.penalty.copy(), np.zeros(fit.penalty.size, dtype=bool)
    for span in fit.terms.spans:
        is_surface[span.whole] = isinstance(span.smooth.spline, Tensor)
    curves = replace(fit.terms, spans=tuple(s for s in fit.terms.spans if not is_surface[s.start]))
    smoother = Smoother(fit.likelihood, curves, fit.observations, fit.scale, fit.least_scale)
    penalty[is_surface] = 1e10 * np.diag(fit.information)[is_surface].max()
    for _ in range(2):
        penalty = smoother.smoothed(fit.parameters, penalty, fit.scale, 0)
    loose = replace(fit, penalty=np.minimum(penalty, fit.penalty), units=None)
    return hypotheses(replace(tester.variance, fit=loose))


def _untested(fit: Fit, span: Span, trials: float) -> CurveSummary:
    lam = float(np.sqrt(fit.penalty[span.stop - 1] / (2 * trials)))
    return CurveSummary(float(fit.freedom[span.whole].sum()), np.nan, np.nan, np.nan, lam)


def _one_sided(p_value: float, span: Span, working: Working) -> float:
    """The statistic is even in the scores and a line's score is odd, so under the null its sign is
    a fair coin.
    """
    lines = span.hypotheses[1][0]
    if not lines.size:  # Another term supplies the line.
        return p_value
    is_agreeing = span.smooth.sign * (lines[:, -1] @ working.scores) > 0
    return p_value / 2 if is_agreeing else 1 - p_value / 2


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
