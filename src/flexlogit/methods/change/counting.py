"""How many thresholds: test for one more until none is found (Kim et al., 2000; Bai and Perron).

To choose too many, the test at the true number must reject, so the error rate is that test's level.
The largest score test keeps away from the ends and from known thresholds, where scores are far from
normal, and it is weak against changes that undo each other. Those get a bound of their own, with a
twentieth of the level.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import special

from flexlogit import progress
from flexlogit.errors import DataError, FitError
from flexlogit.fitting.estimation import refit
from flexlogit.methods.change.bounds import bound, likelihood_ratio
from flexlogit.methods.change.candidates import CORE, Candidates
from flexlogit.methods.change.dependent import score_test
from flexlogit.methods.change.estimation import with_moving_kinks
from flexlogit.methods.change.locating import Located, locate
from flexlogit.methods.change.null import Null
from flexlogit.methods.change.resampling import LEVELS, Sampling, Verdict
from flexlogit.methods.change.search import first_grid, likeliest, quadratic
from flexlogit.methods.change.series import Columns
from flexlogit.methods.change.shapes import Change, Shape

LEVEL = 0.05
_STOPS, _DRAWS = 100, 999  # Enough for a later test, which is only to be compared with LEVEL.
_MOST_ADDED = 12
_FAINT = 6.0  # An approximate likelihood ratio that is not worth an exact fit.


@dataclass(frozen=True)
class Counted:
    located: Located | None
    count: int
    p_values: tuple[float, ...]  # Of no more than 0, 1, 2... thresholds.


def first_test(null: Null, shape: Shape, sampling: Sampling, reaches_ends: bool) -> Verdict:
    """Of no change, at the null's candidates."""
    candidates = null.series.candidates
    core = candidates.core if reaches_ends else candidates
    verdict = score_test(null.searching(core), shape, sampling)
    if len(core) == len(candidates) or verdict.method == "none":
        return verdict
    location, gain = likeliest(null, shape)
    if likelihood_ratio(null.fit, gain) < _FAINT or core.stops[0] <= location <= core.stops[-1]:
        return verdict
    best = Change(location, candidates.group)
    p_value, square = bound(null, shape, [best], 1, verdict.p_value)
    if p_value >= verdict.p_value:
        return verdict
    spot = candidates.in_units(location)
    place, statistic = verdict.values.searchsorted(spot), max(square**0.5, verdict.statistic)
    tails = np.divide(LEVELS, p_value) * special.chdtrc(shape.changes, square)
    return replace(
        verdict, method="bound", statistic=statistic, p_value=p_value, draws=0,
        critical_values=np.sqrt(special.chdtri(shape.changes, tails)).tolist,
        values=np.insert(verdict.values, place, spot),
        process=np.insert(verdict.process, place, statistic),
    )  # fmt: skip


def _further(null: Null, shape: Shape, located: Located | None) -> list[Change]:
    """More thresholds, singly or in pairs, for as long as each repays the search for it."""
    known = located.anchor.locations if located else ()
    subsets = located.maxima[0].subsets if located and located.maxima else None
    grid = null.series.candidates
    if subsets is None:
        held, start = (located.null, located.anchor) if located else (null, None)
        some = first_grid(held, shape).joined(grid.take(grid.places(list(known))))
        subsets = quadratic(held, shape, some, start)
    fit, base = located.fit if located else null.fit, subsets.beside(known, loose=True)[0]
    cost = 2 * math.log(grid.multiplicity(shape, 20.0, len(known) + 1)) + shape.changes

    def surplus(option: tuple[float, tuple[float, ...]]) -> float:
        return likelihood_ratio(fit, option[0] - base) - cost * (len(option[1]) - len(known))

    best = (base, known)
    while len(best[1]) < len(known) + _MOST_ADDED:
        pairs = subsets.coarse(96, best[1]).with_two(best[1])
        options = [subsets.with_one(best[1]), *pairs]
        # A promising pair from the coarse grid finds its exact places.
        for each in (each for each in pairs if surplus(each) > surplus(best) - cost / 2):
            first = subsets.with_one((*best[1], each.locations[-1])).locations[-1]
            options.append(subsets.with_one((*best[1], first)))
        better = max((each for each in options if each[0] > -np.inf), key=surplus, default=best)
        if not surplus(better) > surplus(best):
            break
        best = better
    for added in best[1][len(known) :]:  # Later ones may have made it idle.
        others = tuple(other for other in best[1] if other != added)
        best = max(best, (subsets.beside(others)[0], others), key=surplus)
    return [Change(each) for each in best[1][len(known) :] if surplus(best) > 4]


def _beside(null: Null, shape: Shape, located: Located) -> Null:
    """The model with these thresholds as a null. Its kinks are free to move, to first order."""
    held, fit, changes = located.null, located.fit, located.changes
    columns: Columns = partial(shape.columns, changes=changes)
    if shape.is_continuous:
        plain = held.released(located.anchor.fit, columns)
        moving, columns, _ = with_moving_kinks(plain, null.unweighted, shape, changes)
        fit = refit(moving)
    return Null.of(null.unweighted.widened(columns), fit)


def _next_p_value(
    null: Null, shape: Shape, sampling: Sampling, located: Located, reaches_ends: bool
) -> float:
    candidates, known = null.series.candidates, list(located.anchor.locations)
    beside, p_value = _beside(null, shape, located), 1.0
    if beside.fit.is_exact or beside.fit.residual_df < shape.changes + 3:
        return 1.0
    core = (candidates.core if reaches_ends else candidates).thinned(_STOPS)
    spaced = core.joined(candidates.take(candidates.places(known)))
    spaced = replace(spaced, least=max(candidates.least, CORE / (len(known) + 1)))
    inner = spaced.take(spaced.apart(shape, known) & np.isin(spaced.values, core.values))
    fewer = replace(sampling, draws=sampling.draws or _DRAWS)
    if len(inner):
        with suppress(FitError):  # The thresholds already span every other.
            p_value = score_test(beside.searching(inner), shape, fewer).p_value
    return _with_bound(p_value, beside, shape, located)


def _with_bound(p_value: float, null: Null, shape: Shape, located: Located | None) -> float:
    if p_value <= LEVEL or null.is_perfect or not (more := _further(null, shape, located)):
        return p_value
    if null.fit.residual_df < len(more) * shape.changes + 3:
        return p_value
    segments = 1 + (len(located.changes) if located else 0)
    # Dependent rows' noise passes for further changes, which would hide the first few.
    for count in sorted({len(more), *[1, 2] * bool(null.fit.dependence)}):
        if count <= len(more) and p_value > LEVEL:
            p_value = min(p_value, bound(null, shape, more[:count], segments, p_value)[0])
    return p_value


def count_thresholds(
    null: Null,
    shape: Shape,
    sampling: Sampling,
    first: Callable[[], Located],
    p_value: float,
    allowed: Sequence[int],
    reaches_ends: bool,
) -> Counted:
    """`first` gives the best single threshold, and `p_value` its test's."""
    groups: list[Candidates] = [null.series.candidates]
    p_values = [_with_bound(p_value, null, shape, None) if allowed[-1] > 1 else p_value]
    count = max(allowed[0], int(p_values[0] <= LEVEL))
    if not count:
        return Counted(None, 0, tuple(p_values))
    located = first() if count < 2 else locate(null, shape, groups, count)
    while True:
        progress.report("Counting the thresholds", count)
        if count > len(located.changes):
            try:
                located = locate(null, shape, groups, count, located)
            except DataError:  # No room.
                return Counted(located, count - 1, tuple(p_values))
        if count == allowed[-1]:
            break
        p_values += [math.nan] * (count - len(p_values))
        p_values.append(_next_p_value(null, shape, sampling, located, reaches_ends))
        if p_values[-1] > LEVEL:
            break
        count += 1
    return Counted(located, count, tuple(p_values))
