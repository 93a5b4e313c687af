"""A threshold model at its maximum: intervals for its locations, and covariances to match."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import special

from flexlogit.engine.algebra import eliminate, invert
from flexlogit.fitting.estimation import refit
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.serial import estimate_serial
from flexlogit.inference import generalised, wald
from flexlogit.inference.estimates import Estimates
from flexlogit.inference.moderated import Variances
from flexlogit.inference.variance import Variance, as_estimates, sandwich
from flexlogit.methods.change.candidates import Candidates
from flexlogit.methods.change.inflation import Inflation, Step, inflation
from flexlogit.methods.change.intervals import ConfidenceSet, ratio_cutoff
from flexlogit.methods.change.locating import Located
from flexlogit.methods.change.null import Null, widened
from flexlogit.methods.change.series import Columns, Series
from flexlogit.methods.change.shapes import STEP, Change, Shape

_RIVALS = 6
# An interval that covers no more of either segment leaves the effects as first order has them.
_NARROW_JUMP, _NARROW_KINK = 0.25, 0.03


@dataclass(frozen=True)
class Rival:
    """A fit with a threshold at another plausible location."""

    fall: float  # In log-likelihood, as a share of the cut-off.
    estimates: Estimates


@dataclass(frozen=True)
class ThresholdFit:
    located: Located
    variance: Variance
    # With a step of zero in front for each kink in `moved`, which carries its location's doubt.
    estimates: Estimates
    moved: list[int]
    sets: list[ConfidenceSet]
    inflations: list[Inflation]
    rivals: list[Rival]

    def logliks(self, falls: np.ndarray) -> np.ndarray:
        """From falls in a profile to the scale of the model's own log-likelihood."""
        fit, values = self.variance.fit, -np.append(falls, 0.0)
        if fit.dependence.random:
            values = values / fit.scale
        elif fit.family.has_scale:
            deviances = -2 * (values + (self.located.tamed or self.located).anchor.value)
            values = fit.family.distribution.best_scale(deviances, fit.observations)[1]
        return values[:-1] - values[-1] + fit.loglik_and_deviance[0]


def fit_thresholds(
    located: Located, shape: Shape, level: float, firth: bool | None, cov_type: str | None
) -> ThresholdFit:
    """Thresholds with no profile are known."""
    null, changes = located.null, located.changes
    variance = Variance.of(located.fit.finite(firth), cov_type)
    stepped, moving, moved = variance.fit, variance.estimates, list[int]()
    if shape.is_continuous and (located.maxima or located.tamed):
        series = null.unweighted.weighted(stepped.weighting)
        stepped, columns, moved = with_moving_kinks(stepped, series, shape, changes)
        if moved and stepped.serial:  # REML must allow for the noise that the locations take up.
            stepped = replace(stepped, serial=estimate_serial(stepped))
        moving = _like(variance, stepped, columns) if moved else moving
    own, count = variance.estimates, len(moved)
    if not (located.maxima or located.tamed) and generalised.is_possible(variance.fit):
        own = moving = generalised.generalised(variance.fit)
    estimates = Estimates(
        np.append(np.zeros(count), own.values), moving.covariance,
        np.vstack([np.zeros((count, own.diverging.shape[1])), own.diverging]), own.residual_df,
        None if own.own_df is None else _padded(own.own_df, moving.values.size),
    )  # fmt: skip
    found = ThresholdFit(located, variance, estimates, moved, [], [], [])
    if located.tamed is not None:
        tamed = fit_thresholds(located.tamed, shape, level, firth, cov_type)
        return replace(found, sets=tamed.sets, inflations=tamed.inflations)
    searched = [each.null.series.candidates for each in located.maxima for _ in each.profiles]
    for place, (profile, candidates) in enumerate(zip(located.profiles, searched, strict=True)):
        column = moved.index(place) if place in moved else len(moved) + place * shape.changes
        neighbours = _neighbours(changes, place)
        location, step = changes[place].location, Step(stepped, moving, column)
        inflated = inflation(variance, changes[place], neighbours, shape.jumps, candidates, step)
        cutoff = inflated.largest * ratio_cutoff(shape.jumps, level, inflated.df) / 2
        found.inflations.append(inflated)
        tried = {location}
        for _ in range(2 if stepped.serial and shape.is_continuous else 0):
            # A long move adds a smoother column than a step, and correlation inflates that more.
            inside = profile.grid.stops[profile.falls <= cutoff]
            for stop in {*inside[:1], *inside[-1:]} - tried:
                tried.add(stop)
                other = changes[place]._replace(location=float(stop))
                cutoff = max(cutoff, _cutoff_toward(found, stepped, other, level))
        found.sets.append(ConfidenceSet.of(profile, candidates, shape.jumps, cutoff, neighbours))
        grid, falls = profile.grid, profile.falls
        is_near = (
            (falls < 0.8 * cutoff) & (grid.stops > neighbours[0]) & (grid.stops < neighbours[1])
        )
        near = np.flatnonzero(is_near)
        narrow = _NARROW_JUMP if shape.jumps else _NARROW_KINK
        if not near.size or _covered(grid.shares[near[[0, -1]]], candidates, neighbours) < narrow:
            continue
        picks = np.linspace(0, near.size - 1, max(_RIVALS // len(changes), 2)).astype(np.int64)
        for stop in np.unique(near[picks]):
            if grid.stops[stop] != location:
                other = changes[place]._replace(location=float(grid.stops[stop]))
                estimates = _elsewhere(
                    found, [*changes[:place], other, *changes[place + 1 :]], firth
                )
                found.rivals.append(Rival(float(falls[stop] / cutoff), estimates))
    return found


def _cutoff_toward(found: ThresholdFit, stepped: Fit, other: Change, level: float) -> float:
    """In a series, from the design effect of a further kink at `other`."""
    located, variance = found.located, found.variance
    columns = partial(located.shape.columns, changes=[other, *located.changes])
    fit = widened(variance.fit, located.null.unweighted.weighted(stepped.weighting), columns, 1)
    if _first_spanned(fit, 1) is not None:
        return 0.0
    estimates = _like(variance, replace(fit, serial=stepped.serial), columns)
    candidates, step = located.null.series.candidates, Step(fit, estimates, 0)
    inflated = inflation(variance, other, (-np.inf, np.inf), False, candidates, step)
    return inflated.largest * ratio_cutoff(False, level, inflated.df) / 2


def _elsewhere(found: ThresholdFit, changes: list[Change], firth: bool | None) -> Estimates:
    """If the best fit has Firth's penalty, so has this, which then needs no plain fit first."""
    null, shape = found.located.null, found.located.shape
    columns, is_penalised = (
        partial(shape.columns, changes=changes),
        found.variance.fit.without_firth,
    )
    fit = (
        null.widened(columns)
        if is_penalised
        else null.fit_at(shape, changes, found.located.anchor).fit
    )
    fit = null.released(fit, columns, weighted=True).finite(True if is_penalised else firth)
    return _like(found.variance, fit, columns)


def _neighbours(changes: Sequence[Change], place: int) -> tuple[float, float]:
    own = changes[place]
    others = [each.location for each in changes if each.group == own.group]
    return (
        max((each for each in others if each < own.location), default=-np.inf),
        min((each for each in others if each > own.location), default=np.inf),
    )


def _covered(ends: np.ndarray, candidates: Candidates, neighbours: tuple[float, float]) -> float:
    """The share between these two, over what is left of the shorter segment beside them."""
    low, high = np.interp(neighbours, candidates.stops, candidates.shares, 0.0, 1.0)
    return float(ends[1] - ends[0]) / max(min(ends[0] - low, high - ends[1]), 1e-12)


def with_moving_kinks(
    fit: Fit, series: Series, shape: Shape, changes: Sequence[Change]
) -> tuple[Fit, Columns, list[int]]:
    """To first order, moving a kink adds a step. Gives the fit with those in front, all its added
    columns, and which kinks have one: with too few distinct values, others span it.
    """
    moved = list(range(len(changes)))
    while True:
        columns = partial(_with_steps, shape, changes, [changes[each] for each in moved])
        moving = widened(fit, series, columns, len(moved))
        spanned = _first_spanned(moving, len(moved))
        if spanned is None:
            return moving if moved else fit, columns, moved
        del moved[spanned]


def _with_steps(
    shape: Shape, changes: Sequence[Change], steps: list[Change], carried: np.ndarray
) -> list[np.ndarray]:
    return STEP.columns(carried, steps) + shape.columns(carried, changes)


def _first_spanned(fit: Fit, count: int) -> int | None:
    """Among the first `count` columns, one that adds nothing to the rest and those before it."""
    if not count:
        return None
    information, floor = fit.information, 1e-7 * fit.family.can_separate
    is_own = np.arange(len(information)) < count
    sizes = np.diag(information)
    # Separated rows span nothing. A kink's column near the edge is small, but no less telling.
    ridge = (
        fit.penalty + 1e-12 * sizes + 1e-2 * floor * np.where(sizes < floor, 1, sizes.clip(0, 1))
    )
    left = eliminate(information, information[:, :0], is_own, ridge)[0].copy()
    for place in range(count):
        if left[place, place] < 1e-8 * information[place, place] + floor + 1e-290:
            return place
        left -= np.outer(left[place], left[place]) / left[place, place]
    return None


def is_identified(null: Null, shape: Shape, changes: Sequence[Change]) -> bool:
    fit = null.widened(partial(shape.columns, changes=changes))
    return _first_spanned(replace(fit, parameters=fit.flat), len(changes) * shape.changes) is None


def single_line(null: Null, has_slope: bool) -> Fit | None:
    """The null model, with a slope in front if it lacks one.

    None if it has the variable in another guise, such as a polynomial.
    """
    if has_slope:
        return null.source
    columns = partial(_slope, null.series.candidates.group is None)
    fit = null.widened(columns)
    return None if _first_spanned(fit, 1) == 0 else refit(null.released(fit, columns))


def _slope(is_multiplied: bool, carried: np.ndarray) -> list[np.ndarray]:
    return [carried.prod(axis=0) if is_multiplied else carried[0]]


def joint_p_value(estimates: Estimates, places: np.ndarray, are_apart: bool = False) -> float:
    """Wald's, that these values are all zero. If they `are_apart`, each has its own rows to
    estimate its variance from.
    """
    contrasts, values = np.eye(estimates.values.size)[places], estimates.values[places]
    square = float(values @ invert(estimates.covariance[np.ix_(places, places)]) @ values)
    own = np.broadcast_to(estimates.df(contrasts), places.size)
    df = float(min(own.sum(), max(estimates.residual_df, own.min())) if are_apart else own.min())
    if np.isinf(estimates.residual_df):
        return float(special.chdtrc(places.size, square))
    return float(special.fdtrc(places.size, df, square / places.size))


def _like(variance: Variance, fit: Fit, columns: Columns) -> Estimates:
    """Of a fit with other `columns` in front, whose rows' variances are as `variance` found.

    A series keeps any correlation of its own. A rival has the null's, since the best location was
    chosen for taking up the noise, and leaves too little.
    """
    best = variance.fit
    if best.dependence:
        fit = replace(fit, serial=fit.serial or best.serial, design_effects=best.design_effects)
        return replace(variance, fit=fit).estimates
    if variance.is_family:
        return as_estimates(fit, variance.scale * fit.inverse, variance.residual_df, None)
    if variance.cov_type != "moderated":
        return replace(variance, fit=fit).estimates
    own_df, count = variance.estimates.own_df, len(columns(np.zeros((2, 0))))
    both = variance.rows.total(_excess_gram, best.scale, fit.terms.extras, columns)
    kept = np.r_[:count, len(both) - fit.coefficients.size + count : len(both)]
    excess = both[np.ix_(kept, kept)]
    meat = best.scale * fit.information + fit.likelihood.in_parameters(excess)
    assert own_df is not None
    own_df = _padded(own_df, fit.coefficients.size)
    covariance = wald.for_dominant_rows(fit, sandwich(fit, meat, best.scale * fit.penalty))
    return as_estimates(fit, covariance, variance.residual_df, own_df)


def _excess_gram(rows: Variances, scale: float, extras: int, columns: Columns) -> np.ndarray:
    own = rows.at.rows
    both = replace(own, matrix=own.matrix.prepended(columns(own.carried)))
    return both.gram(rows.values - scale * rows.at.weight, extras)


def _padded(own_df: np.ndarray, size: int) -> np.ndarray:
    """A kink's step has the kink's degrees of freedom."""
    return np.append(own_df[: size - own_df.size], own_df)
