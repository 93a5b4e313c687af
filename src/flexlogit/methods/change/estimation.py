"""A threshold model at its maximum: the location's interval, and covariances that allow for it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import special

from flexlogit.fitting import separation
from flexlogit.fitting.estimation import refit
from flexlogit.fitting.fit import Fit
from flexlogit.inference.estimates import Estimates
from flexlogit.inference.variance import Variance, as_estimates, sandwich
from flexlogit.methods.change.locating import Profile, widened
from flexlogit.methods.change.mixed import MixedProfile
from flexlogit.methods.change.null import Null
from flexlogit.methods.change.series import SHAPES, Series, Shape

_RIVALS = 6
_KINK_MARGIN = 1.2  # The chi-square limit alone covers weak kinks a little too seldom.
_MOST_ROUNDS = 8

Columns = Callable[[np.ndarray], list[np.ndarray]]


def released(null: Null, fit: Fit, columns: Columns, weighted: bool = False) -> Fit:
    """`fit` is the null's with more `columns`. Here its extra parameters are estimated again."""
    source = null.source
    extras, is_same_rows = source.terms.extras, weighted or source.weighting is None
    if not extras and is_same_rows:
        return fit
    series, terms = null.series if weighted else null.unweighted, fit.terms.widened((), extras)
    parameters, penalty, flat = (
        np.append(getattr(fit, name), getattr(source, name)[source.terms.size - extras :])
        for name in ("parameters", "penalty", "flat")
    )
    return replace(
        fit, likelihood=fit.likelihood.on(series.with_columns(columns), source.family, terms.basis),
        terms=terms, parameters=parameters, penalty=penalty, flat=flat,
        weighting=source.weighting if weighted else None,
    )  # fmt: skip


def locate(null: Null, shape: Shape) -> tuple[Profile, Fit]:
    """The search and the fit at its best location take turns, if the search holds anything."""
    own, last = null.source, None
    for _ in range(_MOST_ROUNDS):
        profile = (MixedProfile if own.dependence.random else Profile)(null, shape)
        columns = partial(shape.columns, location=profile.location)
        best = refit(released(null, profile.fit(profile.location).fit, columns))
        is_weighted = best.weighting is not None or null.source.weighting is not None
        holds = best.terms.extras or best.terms.adaptive or is_weighted or own.dependence.random
        is_same_rows = (best.weighting is None) == (null.source.weighting is None)
        if not holds or (is_same_rows and last is not None and abs(profile.location - last) < 1e-4):
            break
        null, last = Null.of(null.unweighted, own, best), profile.location
    return profile, best


def best_location(null: Null, shape: Shape) -> tuple[float, Fit]:
    """And the fit there, if that could change what the search holds; or else the null's."""
    source = null.source
    may_be_weighted = source.dispersion is not None and source.departs
    has_variances = source.dependence.random or source.serial is not None
    if source.terms.extras or source.terms.adaptive or may_be_weighted or has_variances:
        profile, best = locate(null, shape)
        return profile.location, best
    return Profile(null, shape).location, source


def single_line(null: Null, has_slope: bool) -> Fit | None:
    """The null model, with a slope in front if it lacks one.

    None if it has the variable in another guise, such as a polynomial.
    """
    if has_slope:
        return null.source
    fit = widened(null, _slope)
    return None if _is_spanned(fit) else refit(released(null, fit, _slope))


def _slope(z: np.ndarray) -> list[np.ndarray]:
    return [z]


def _is_spanned(fit: Fit) -> bool:
    """Whether the first column adds nothing to the others."""
    information = fit.information + np.diag(fit.penalty)
    across, held = information[0, 1:], fit.diverging[1:, ~fit.diverging[0].astype(bool)]
    explained = across @ separation.bounded_inverse(information[1:, 1:], held) @ across
    floor = 1e-7 * fit.family.can_separate
    return bool(information[0, 0] - explained < 1e-8 * information[0, 0] + floor)


@dataclass(frozen=True)
class Rival:
    """A fit with the threshold at another plausible location."""

    fall: float  # In log-likelihood, as a share of the cut-off.
    estimates: Estimates


@dataclass(frozen=True)
class ThresholdFit:
    profile: Profile
    variance: Variance
    estimates: Estimates
    interval: tuple[float, float]
    cutoff: float  # The fall in the profile's values that bounds the interval.
    rivals: list[Rival]

    def logliks(self, values: np.ndarray) -> np.ndarray:
        """From the profile's values to the scale of the model's own log-likelihood."""
        fit, values = self.variance.fit, np.append(values, self.profile.value)
        if fit.dependence.random:
            values = values / fit.scale
        elif fit.family.has_scale:
            values = fit.family.distribution.best_scale(-2 * values, fit.observations)[1]
        return values[:-1] - values[-1] + fit.loglik_and_deviance[0]


def fit_threshold(
    null: Null, shape: Shape, level: float, firth: bool | None, cov_type: str | None
) -> ThresholdFit:
    profile, best = locate(null, shape)
    null, location = profile.null, profile.location
    variance = Variance.of(best.finite(firth), cov_type)
    estimates, stepped = variance.estimates, (variance.fit, variance.estimates)
    if shape.is_continuous and (moving := _with_moving_kink(null, variance, location)):
        stepped = moving, _like(variance, moving)
        estimates = replace(estimates, covariance=stepped[1].covariance[1:, 1:])
    inflated, df = _inflation(null.series, variance, location, *stepped)
    cutoff = inflated * _ratio_cutoff(shape.jumps, level, df) / 2
    profile.sharpen(cutoff)
    falls = np.maximum(profile.value - profile.values, 0.0)
    near, rivals = np.flatnonzero(falls < 0.8 * cutoff), []
    picks = np.linspace(0, near.size - 1, _RIVALS if near.size else 0).astype(np.int64)
    for stop in np.unique(near[picks]):
        other = profile.fit(float(profile.stops[stop]))
        if other.location != location:
            columns = partial(shape.columns, location=other.location)
            fit = released(null, other.fit, columns, weighted=True).finite(firth)
            rivals.append(Rival(float(falls[stop] / cutoff), _like(variance, fit)))
    return ThresholdFit(
        profile, variance, estimates, _interval(profile, falls, cutoff), cutoff, rivals
    )


def _like(variance: Variance, fit: Fit) -> Estimates:
    """Of another fit to the same rows, whose variances are taken to be as `variance` found."""
    best = variance.fit
    if best.dependence:
        fit = replace(fit, serial=best.serial, design_effects=best.design_effects)
        return Variance(fit, variance.cov_type).estimates
    if variance.is_family:
        return as_estimates(fit, variance.scale * fit.inverse, variance.residual_df, None)
    if variance.cov_type != "moderated":
        return Variance(fit, variance.cov_type).estimates
    excess, own_df = np.zeros((fit.coefficients.size,) * 2), variance.estimates.own_df
    excesses = variance.rows.map(lambda rows: rows.values - best.scale * rows.at.weight)
    for rows, values in zip(fit.likelihood.chunks.map(lambda rows: rows), excesses, strict=True):
        excess += rows.gram(values, fit.terms.extras)
    meat = best.scale * fit.information + fit.likelihood.in_parameters(excess)
    assert own_df is not None
    own_df = np.append(own_df[: fit.coefficients.size - own_df.size], own_df)
    return as_estimates(
        fit, sandwich(fit, meat, best.scale * fit.penalty), variance.residual_df, own_df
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


def _inflation(
    series: Series, variance: Variance, location: float, stepped: Fit, estimates: Estimates
) -> tuple[float, float]:
    """What multiplies the profile's cut-off, and its degrees of freedom.

    Moving a threshold adds a step, which is the first column of `stepped`. So dependent rows
    inflate the profile by that column's design effect, or by single rows' if that is more.
    """
    fit = variance.fit
    if not fit.dependence:
        return variance.scale * _side_inflation(series, variance, location), variance.residual_df
    df = float(np.min(estimates.df(np.eye(1, estimates.values.size))))
    if fit.dependence.random:
        return fit.scale, df
    squares, weight = fit.sweep.moments
    by_rows = squares / weight * fit.observations / max(fit.residual_df, 1.0)
    return max(estimates.covariance[0, 0] / (stepped.inverse[0, 0] + 1e-290), by_rows), df


def _side_inflation(series: Series, variance: Variance, location: float) -> float:
    """The larger side's variance over the pooled one."""
    if not variance.fit.family.has_scale or variance.is_family:
        return 1.0
    parts = variance.fit.residuals.map(lambda at: at.residual**2 / at.weight)
    squares, above = np.concatenate(list(parts)), series.z > location
    pooled, *sides = (
        np.average(squares, weights=series.outcome.counts * side) for side in (1.0, above, ~above)
    )
    return float(max(sides) / pooled) if pooled else 1.0


def _with_moving_kink(null: Null, variance: Variance, location: float) -> Fit | None:
    """To first order, moving a kink adds a step, so a step's column carries its doubt."""
    best = variance.fit
    columns = partial(SHAPES["step_slope"].columns, location=location)
    terms = best.terms.widened(["step"], best.terms.extras)
    rows = null.unweighted.weighted(best.weighting).with_columns(columns)
    parameters, penalty, flat = (
        np.append(0.0, each) for each in (best.parameters, best.penalty, best.flat)
    )
    moving = replace(
        best, likelihood=best.likelihood.on(rows, best.family, terms.basis), terms=terms,
        parameters=parameters, penalty=penalty, flat=flat,
    )  # fmt: skip
    return None if _is_spanned(moving) else moving  # Too few distinct values.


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
