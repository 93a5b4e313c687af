"""Smoothing for rows that are dependent or unequally noisy, in turns with the variance of their
scores.

The estimates stay those of independent rows. Only the penalties allow for the dependence.
"""

from dataclasses import replace

import numpy as np

from flexlogit.engine.algebra import each_part
from flexlogit.fitting.correlation import Serial
from flexlogit.fitting.dispersion import Modelled
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.mixed import variances
from flexlogit.fitting.mixed.spread import excess_meat
from flexlogit.fitting.reml import Spectrum
from flexlogit.fitting.serial import SerialModel, estimate_serial
from flexlogit.fitting.smoothing import Noise, Smoother
from flexlogit.fitting.spread import Spread
from flexlogit.fitting.units import UnitModel

_MOST_TURNS = 5
_SETTLED = 0.2  # In the log of a design effect.
_MOST_EXCESS = 0.5  # In the rows' variance, averaged by leverage.


def chased_noise(fit: Fit) -> np.ndarray | None:
    """What the noisier rows add to the score's variance, if REML would take it for signal."""
    if not fit.terms.adaptive:
        return None
    if fit.dependence.random:
        excess = excess_meat(fit)
    else:
        excess = None if fit.spread is None else _spread_meat(fit, is_excess=True)
    if excess is None:
        return None
    is_much = np.vdot(fit.inverse, excess) > _MOST_EXCESS * fit.scale * fit.freedom.sum()
    return excess if is_much else None


def with_noise(fit: Fit, earlier: Serial | None = None) -> tuple[Fit, Noise | None]:
    """With any serial correlation and its curves' design effects; and its curves' noise."""
    if fit.dependence.random:
        excess = excess_meat(fit)
        own = Noise(fit.scale * fit.information + (0.0 if excess is None else excess))
        return replace(fit, design_effects=_design_effects(fit, own)), own
    if fit.dependence.design is not None:
        fit = replace(fit, units=UnitModel(replace(fit, units=None)))
    if fit.dependence.is_series:
        fit = replace(fit, serial=estimate_serial(fit, earlier))
    if not fit.terms.spans or (fit.units and fit.units.is_separated):
        return replace(fit, design_effects={}), None
    if fit.serial is not None:
        model = SerialModel(fit, fit.serial)
        variance = model.variance(fit.serial.centre[0], fit.serial.restricted_scale)
        excess = chased_noise(fit)
        noise = Noise(variance if excess is None else variance + excess)
    elif fit.dependence.design is not None and not fit.is_exact:
        noise = fit.units.noise
        if fit.units.count < fit.observations and (excess := chased_noise(fit)) is not None:
            noise = Noise(noise.modelled + excess, noise.observed, noise.least + excess)
    elif fit.spread is None:
        noise = Noise(fit.scale * fit.information)
    else:
        noise = Noise(_spread_meat(fit, is_excess=False))
    return replace(fit, design_effects=_design_effects(fit, noise)), noise


def _spread_gram(part: Modelled, spread: Spread, is_excess: bool, extras: int) -> np.ndarray:
    rows = part.at.rows
    factors = spread.at(rows.matrix) - 1 if is_excess else spread.at(rows.matrix, least=1e-3)
    return rows.gram(part.variances * factors, extras)


def _spread_meat(fit: Fit, is_excess: bool) -> np.ndarray:
    """The score's variance under the rows' own, or only what the noisier ones add."""
    arguments = fit.spread, is_excess, fit.terms.extras
    return fit.likelihood.in_parameters(fit.modelled.total(_spread_gram, *arguments))


def _design_effects(fit: Fit, noise: Noise) -> dict[str, float]:
    spans, effects = fit.terms.spans, {}
    parts, nothing = [span.penalised for span in spans], np.zeros(fit.penalty.size)
    found = each_part(fit.information, np.eye(fit.penalty.size), fit.penalty, parts)
    for span, part, (own, adjust) in zip(spans, parts, found, strict=True):
        spectrum = Spectrum.of(own, fit.information[part, part].trace())
        if spectrum.values.size:
            variance = noise.of_term(adjust, spectrum, nothing)
            effects[span.smooth.label] = spectrum.design_effect(variance, fit.penalty[part.start])
    return effects


def settled(start: Fit) -> Fit:
    """From stiff curves, since one that chases the groups would hide their variance."""
    terms = start.terms
    if not terms.adaptive:
        parameters = start.likelihood.maximum(start.parameters, start.penalty)
        return with_noise(replace(start, parameters=parameters))[0]
    fit, noise = with_noise(start if start.dependence.random else start.pilot)
    for _ in range(_MOST_TURNS):
        before = np.array(list(fit.design_effects.values()))
        scale = float(np.exp(np.log(before).mean())) if before.size else fit.scale
        smoother = Smoother(fit.likelihood, terms, fit.observations, scale, fit.least_scale, noise)
        parameters, penalty = smoother.settle(fit.parameters, fit.penalty, False)
        last, fit = noise, replace(fit, parameters=parameters, penalty=penalty, units=None)
        if last is None:  # Separated rows show no dependence, and are smoothed as independent.
            return with_noise(fit)[0]
        if fit.dependence.random:
            fit = variances.maximum(fit, 1e-6)
        expected = _design_effects(fit, last)
        fit, noise = with_noise(fit, fit.serial)
        changes = [
            np.log(each / expected.get(name, each)) for name, each in fit.design_effects.items()
        ]
        if np.abs(changes).max(initial=0.0) < _SETTLED:
            break
    return fit
