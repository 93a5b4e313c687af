"""A threshold model at its maximum: the location's interval, and covariances that allow for it."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from flexlogit.engine import sandwich, separation
from flexlogit.engine.dispersion import estimate_dispersion
from flexlogit.engine.estimates import Estimates
from flexlogit.engine.families import gaussian_loglik
from flexlogit.engine.glm import Likelihood, Rows
from flexlogit.methods.change.locating import Anchor, Profile
from flexlogit.methods.change.null import Null
from flexlogit.methods.change.series import SHAPES, Series

_RIVALS = 6
_KINK_MARGIN = 1.2  # The chi-square limit alone covers weak kinks a little too seldom.


def estimate(
    series: Series, likelihood: Likelihood, coefficients: np.ndarray, dispersion: float | None
) -> tuple[Estimates, float]:
    """The estimates, and the gaussian variance or the counts' dispersion.

    Unequal variances are allowed for by a sandwich, and over-dispersion by its fitted model.
    """
    sweep, chunks, family = likelihood.at(coefficients), likelihood.chunks, series.family
    diverging = separation.diverging(
        likelihood, coefficients, np.ones(coefficients.size, dtype=bool)
    )
    inverse = separation.bounded_inverse(sweep.information, diverging)
    residual_df = max(series.observations - coefficients.size - 1, 1.0)
    meat, scale = None, dispersion or 1.0
    if dispersion is None and family.name == "gaussian":
        scale = -2 * sweep.loglik / residual_df
        meat = sandwich.blended_meat(chunks, coefficients, inverse, scale)
    elif dispersion is None:
        excess = estimate_dispersion(chunks, family, coefficients, inverse)
        if excess.is_evident:
            meat = sandwich.modelled_meat(chunks, family, coefficients, excess)
            scale = excess.average
    if meat is None:
        return Estimates(coefficients, scale * inverse, diverging), scale
    return Estimates(coefficients, inverse @ meat @ inverse, diverging, residual_df), scale


def single_line(null: Null, has_slope: bool, dispersion: float | None) -> Estimates | None:
    """The null model, with a slope in front if it lacks one.

    None if it has the variable in another guise, such as a polynomial.
    """
    series, start = null.series, null.coefficients
    likelihood = Likelihood(
        series.chunks if has_slope else series.with_columns(lambda z: [z]), series.family
    )
    if not has_slope:
        start = np.append(0.0, start)
        if _is_spanned(likelihood.at(start).information, np.zeros((start.size - 1, 0))):
            return None
    return estimate(series, likelihood, likelihood.maximum(start), dispersion)[0]


def _is_spanned(information: np.ndarray, diverging: np.ndarray) -> bool:
    """Whether the first column adds nothing to the others."""
    across = information[0, 1:]
    explained = across @ separation.bounded_inverse(information[1:, 1:], diverging) @ across
    return bool(information[0, 0] - explained < 1e-8 * information[0, 0] + 1e-7)


def full_loglik(series: Series, values: np.ndarray | float) -> np.ndarray:
    if series.family.name == "gaussian":
        return gaussian_loglik(-2 * values, series.observations)
    return np.asarray(values + series.family.constant(series.outcome))


@dataclass(frozen=True)
class ThresholdFit:
    location: float
    interval: tuple[float, float]
    cutoff: float  # The fall in log-likelihood that bounds the interval.
    best: Estimates
    scale: float
    # Fits at other plausible locations, each with its fall as a share of the cut-off.
    rivals: list[tuple[float, Estimates]]


def fit_threshold(profile: Profile, dispersion: float | None, level: float) -> ThresholdFit:
    series, shape = profile.series, profile.shape
    anchor = profile.fit(profile.location)
    coefficients = anchor.likelihood.maximum(anchor.coefficients)
    held, scale = estimate(series, anchor.likelihood, coefficients, dispersion)
    best = held
    if shape.is_continuous:
        best = _with_moving_kink(series, anchor.location, held, dispersion)
    inflated = scale * _side_inflation(series, anchor, held)
    cutoff = inflated * _ratio_cutoff(shape.jumps, level, held.residual_df) / 2
    profile.sharpen(cutoff)
    falls = np.maximum(profile.value - profile.values, 0.0)
    near, rivals = np.flatnonzero(falls < 0.8 * cutoff), []
    picks = np.linspace(0, near.size - 1, _RIVALS if near.size else 0).astype(np.int64)
    for stop in np.unique(near[picks]):
        other = profile.fit(float(profile.stops[stop]))
        if other.location != anchor.location:
            fitted, _ = estimate(series, other.likelihood, other.coefficients, dispersion)
            rivals.append((float(falls[stop] / cutoff), fitted))
    if series.family.name == "gaussian":
        drop = series.observations / 2 * math.log1p(cutoff / max(-profile.value, 1e-300))
    else:
        drop = cutoff
    return ThresholdFit(
        anchor.location, _interval(profile, falls, cutoff), drop, best, scale, rivals
    )


def _ratio_cutoff(jumps: bool, level: float, residual_df: float) -> float:
    """Hansen's (2000) limit for a jump, which the usual chi-square badly undercuts."""
    if jumps:
        ratio = -2 * math.log1p(-math.sqrt(level))
    else:
        ratio = _KINK_MARGIN * float(special.chdtri(1, 1 - level))
    if math.isinf(residual_df):
        return ratio
    return residual_df * math.expm1(ratio / max(residual_df - 0.5, 1.0))


def _side_inflation(series: Series, anchor: Anchor, held: Estimates) -> float:
    """The larger side's variance over the pooled one."""
    if series.family.name != "gaussian" or math.isinf(held.residual_df):
        return 1.0
    fitted = np.concatenate(list(anchor.likelihood.chunks.map(Rows.eta, held.values)))
    squares, above = (series.outcome.y - fitted) ** 2, series.z > anchor.location
    pooled, *sides = (
        np.average(squares, weights=series.outcome.counts * side) for side in (1.0, above, ~above)
    )
    return float(max(sides) / pooled) if pooled else 1.0


def _with_moving_kink(
    series: Series, location: float, held: Estimates, dispersion: float | None
) -> Estimates:
    """To first order, moving a kink adds a step, so a step's column carries its doubt."""
    chunks = series.with_columns(lambda z: SHAPES["step_slope"].columns(z, location))
    likelihood = Likelihood(chunks, series.family)
    start = np.append(0.0, held.values)
    if _is_spanned(likelihood.at(start).information, held.diverging):  # Too few distinct values.
        return held
    moved, _ = estimate(series, likelihood, start, dispersion)
    return replace(held, covariance=moved.covariance[1:, 1:])


def _interval(profile: Profile, falls: np.ndarray, cutoff: float) -> tuple[float, float]:
    """The hull of the plausible locations. A step may lie anywhere up to the next value."""
    stops, location = profile.stops, profile.location
    if profile.shape.jumps:
        inside = np.flatnonzero((falls <= cutoff) | (stops == location))
        return float(stops[inside[0]]), float(profile.series.z[profile.ends[inside[-1]]])
    place = int(np.searchsorted(stops, location))
    stops, roots = np.insert(stops, place, location), np.sqrt(np.insert(falls, place, 0.0))
    inside = np.flatnonzero(roots <= math.sqrt(cutoff))

    def crossing(last: int, beyond: int) -> float:
        if not 0 <= beyond < stops.size:
            return float(stops[last])
        return float(np.interp(math.sqrt(cutoff), roots[[last, beyond]], stops[[last, beyond]]))

    return crossing(inside[0], inside[0] - 1), crossing(inside[-1], inside[-1] + 1)
