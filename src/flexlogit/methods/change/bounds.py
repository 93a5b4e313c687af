"""A bound on the p-value of changes that were sought anywhere, from their own fit."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special

from flexlogit.families import Family
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.rows import Rows
from flexlogit.fitting.serial import Linearised
from flexlogit.inference.variance import Variance
from flexlogit.methods.change.bridge import SMALLEST_P
from flexlogit.methods.change.dependent import ratio_test
from flexlogit.methods.change.estimation import joint_p_value
from flexlogit.methods.change.inflation import around, relative_variances
from flexlogit.methods.change.null import Anchor, Null
from flexlogit.methods.change.shapes import STEP, Change, Shape

_SHARE_OF_LEVEL = 0.05
_NEAR = 20  # Rows on either side of a change, which show the variance there.


def bound(
    null: Null, shape: Shape, changes: Sequence[Change], segments: int, useful: float
) -> tuple[float, float]:
    """A p-value for these changes that allows for their having been sought anywhere, and the
    squared z of one of them. It is only worked out in full if it may be below `useful`.

    Unless the family's variance is known, the likelihood ratio, Wald's test under the default
    covariance, and in a series the ratio with the correlation free, must all agree.
    """
    df, candidates = len(changes) * shape.changes, null.series.candidates

    def corrected(tail: float) -> tuple[float, float]:
        square = float(special.chdtri(df, max(tail, SMALLEST_P))) / len(changes)
        rough = shape if len(changes) < 3 else STEP  # Kinks close together make a step.
        factor = candidates.multiplicity(rough, square, segments) ** len(changes)
        return min(max(tail, SMALLEST_P) * factor / _SHARE_OF_LEVEL, 1.0), square

    anchor = null.fit_at(shape, changes)
    gain = anchor.value - null.loglik
    if corrected(tail := float(special.chdtrc(df, likelihood_ratio(null.fit, gain))))[0] >= useful:
        return 1.0, 0.0
    fit = null.refitted(shape, anchor)
    ratio = likelihood_ratio(null.fit, gain)
    if fit.departs or fit.dependence:
        ratio = _without_the_few(null, anchor, df, ratio)
    if fit.departs:  # The search is drawn to wherever the rows vary most.
        reach = min(_NEAR / fit.observations, 0.5)
        lows, highs = around(candidates, list(anchor.locations), reach)
        ratio /= max(relative_variances(fit, lows, highs, candidates.group).mean(), 1.0)
    if corrected(tail := float(special.chdtrc(df, ratio)))[0] >= useful:
        return 1.0, 0.0
    if fit.dependence or fit.departs or fit.family.distribution.variance != "tested":
        estimates = Variance.of(fit.finite(None), None).estimates
        tail = max(tail, joint_p_value(estimates, np.arange(df), len(changes) > 2))
    if (serial := null.source.serial) is not None:
        model = Linearised.of(null.source, serial.times, serial.variances)
        added = np.array(shape.columns(null.series.carried[:, serial.times.order], changes))
        free = ratio_test(null.source, model).run((added * model.slope).T, _together, False)
        tail = max(tail, float(special.chdtrc(df, free.statistic)))
    return corrected(tail)


def _without_the_few(null: Null, anchor: Anchor, count: int, ratio: float) -> float:
    """A short segment can fit a few wild rows, or one odd group, and leave no residual to show it.

    So `count` rows' gains are taken out, and the ratio is at most that of the groups' own scores
    s along the fitted change: (Σ s)² / Σ s².
    """
    fit, gain = anchor.fit, anchor.value - null.loglik
    before = np.append(np.zeros(count), null.fit.coefficients)
    rows = fit.likelihood.linearised(before) if fit.family.is_relative else fit.likelihood.chunks
    parts = rows.map(_gains, fit.family, before, fit.coefficients, count)
    largest, sums = zip(*parts, strict=True)
    (total, squares), few = np.sum(sums, axis=0), np.sort(np.concatenate(largest))[-count:]
    if not null.is_tied:  # Then a row's gain is not its own.
        ratio *= max(1 - few.clip(0).sum() / max(gain, 1e-290), 0.0)
    is_grouped = squares > 0 and not null.fit.dependence.is_series
    return min(ratio, total**2 / squares) if is_grouped else ratio


def _gains(
    rows: Rows, family: Family, before: np.ndarray, after: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    old, new, sample = rows.terms(family, before), rows.terms(family, after), rows.sample
    units, scores = sample.groupings[0].codes if sample.groupings else sample.units, np.zeros(0)
    if units is not None:
        scores = np.bincount(units, rows.counted(old.residual * rows.matrix.times(after - before)))
    return np.sort(rows.counted(new.loglik - old.loglik))[-count:], np.array(
        [scores.sum(), scores @ scores]
    )


def _together(information: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, float]:
    return (scores * (np.linalg.pinv(information) @ scores)).sum(axis=0)[None], 0.0


def likelihood_ratio(fit: Fit, gain: float) -> float:
    """The likelihood ratio of a gain over this fit, whose scale the change may have inflated."""
    gain, df = max(gain, 0.0), max(fit.residual_df, 1.0)
    if not fit.departs or fit.dependence.random:
        return 2 * gain / fit.scale
    share = 2 * gain / (fit.scale * df)
    found = -df * math.log1p(-min(share, 1 - 1e-15))
    return found if fit.family.has_scale else min(found, 2 * gain / min(fit.scale, 1.0))
