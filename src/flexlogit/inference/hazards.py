"""From a fitted Cox model: its baseline hazard, and a test that the hazards are proportional."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import special

from flexlogit.engine.algebra import invert
from flexlogit.engine.matrix import Matrix
from flexlogit.errors import require
from flexlogit.fitting.conditional.cox import (
    CROSSED,
    HAZARD,
    SPARED,
    SQUARES,
    Cox,
    over_follow_up,
    running,
)
from flexlogit.fitting.rows import Rows
from flexlogit.fitting.sample import Design, RiskSets
from flexlogit.fitting.units import centred

_MOST_SLOPES = 200_000  # Beyond so many numbers, the baseline's slopes are interpolated.
_DESIGN_TIMES = 12
_NO_EVENT = 1e-6  # Of one event, since 0 has no logarithm.


def _whole(cox: Cox) -> tuple[Rows, RiskSets]:
    (rows,) = cox.chunks.items
    assert rows.sample.sets is not None
    return rows, rows.sample.sets


def _by_unit(rows: Rows, design: Design, scores: np.ndarray) -> tuple[np.ndarray, float]:
    """The variance of the weighted sum of the rows' scores, and its degrees of freedom."""
    sample, outcome = rows.sample, rows.outcome
    if sample.replicates is not None:
        changes = (sample.replicates - 1) * outcome.shares @ scores
        return changes.T * design.scales @ changes, design.replicate_df
    strata = np.zeros(len(rows), dtype=np.int64) if sample.strata is None else sample.strata
    scores, repeats = scores * outcome.weights[:, None], outcome.counts
    if sample.units is not None:
        owners = np.zeros(sample.units.max() + 1, dtype=np.int64)
        owners[sample.units] = strata
        scores = Matrix.of(scores.T).sums_by(sample.units, owners.size, repeats)
        strata, repeats = owners, np.ones(owners.size)
    totals = Matrix.of(scores.T).sums_by(strata, design.sizes.size, repeats)
    squares = scores.T * (repeats * design.factors[strata]) @ scores
    count = float(repeats.sum())
    variance = centred(squares, totals, design) * (
        1 if design.is_stratified else count / max(count - 1, 1)
    )
    return variance, max(count - np.unique(strata).size, 1.0)


@dataclass(frozen=True)
class Baseline:
    """The cumulative hazard Λ where eta is 0, in each cell of the risk sets."""

    table: np.ndarray  # In rows: the stratum, the time, Λ, and the variance of log Λ given θ.
    places: np.ndarray  # The cells that have slopes: at least each stratum's first and last.
    slopes: np.ndarray  # Of log Λ in θ.

    def __post_init__(self) -> None:
        is_fitting = self.table.ndim == self.slopes.ndim == 2 and len(self.table) == 4
        require(is_fitting and self.places.shape == self.slopes.shape[:1], "arrays differ in size")

    @classmethod
    def of(cls, cox: Cox, coefficients: np.ndarray, design: Design | None) -> Self:
        hazard, (_, sets) = cox.hazard(coefficients), _whole(cox)
        owners, table = sets.owners, hazard.table
        cumulative, variances = (running(table[each], owners) for each in (HAZARD, SQUARES))
        if design is not None:
            variances *= _design_effects(cox, coefficients, table, design)
        is_end = np.diff(owners, prepend=-1) + np.diff(owners, append=owners[-1] + 1) > 0
        stride = -(-owners.size * coefficients.size // _MOST_SLOPES)
        places = np.flatnonzero(
            is_end | np.roll(is_end, 1) | (np.arange(owners.size) % stride == 0)
        )
        steps = np.zeros((places.size, coefficients.size))  # Up to each place, from the last.
        for cells, at_risk, events in cox.blocks(hazard):
            own = table[SQUARES, cells, None] * at_risk - table[CROSSED, cells, None] * events
            labels = places.searchsorted(np.arange(cells.start, cells.stop))
            steps += Matrix.of(own.T).sums_by(labels, places.size, np.ones(labels.size))
        floored = np.maximum(cumulative, 1e-150)
        slopes = -running(steps, owners[places]) / floored[places, None]
        table = np.array([owners, sets.times, cumulative, variances / floored**2])
        return cls(table, places.astype(float), slopes)

    def at(self, time: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each stratum: log Λ, its slopes, and its own variance."""
        owners, times, cumulative, variances = self.table
        firsts = np.flatnonzero(np.diff(owners, prepend=-1))
        cells = firsts + np.add.reduceat(1 * (times <= time), firsts) - 1
        slopes = np.array([np.interp(cells, self.places, each) for each in self.slopes.T]).T
        return np.log(np.maximum(cumulative[cells], 1e-100)), slopes, variances[cells]

    def bounded_at(self, time: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The same; but with no event yet, Λ is next to 0, and its 95% interval reaches that of
        three events (Hanley and Lippman-Hand, 1983).
        """
        (values, slopes, variances), (owners, _, cumulative, _) = self.at(time), self.table
        firsts = np.flatnonzero(np.diff(owners, prepend=-1))
        jumps = np.minimum.reduceat(np.where(cumulative > 0, cumulative, np.inf), firsts)
        jumps = np.minimum(jumps, jumps[np.isfinite(jumps)].max())
        is_empty = values < np.log(jumps) - 1
        doubt = (np.log(3 / _NO_EVENT) / special.ndtri(0.975)) ** 2
        values = np.where(is_empty, np.log(_NO_EVENT * jumps), values)
        return values, slopes, np.where(is_empty, doubt, variances)


def _design_effects(
    cox: Cox, coefficients: np.ndarray, table: np.ndarray, design: Design
) -> np.ndarray:
    """On Λ: the variance of Σ w ∫ dM/S by sampling unit over the model's, at some times."""
    (rows, sets), shares = _whole(cox), np.linspace(0, 1, _DESIGN_TIMES + 1)[1:]
    times = np.unique(np.quantile(sets.times[cox.events[0] > 0], shares, method="higher"))
    is_passed, y = sets.times[:, None] <= times, rows.outcome.y[:, None]
    steps = table[SQUARES, :, None] * is_passed
    jumps = (table[HAZARD] / np.maximum(cox.events[1], 1e-300))[:, None] * is_passed
    passed = over_follow_up(
        running(steps, sets.owners), table[CROSSED, :, None] * is_passed, sets, y
    )
    scores = y * jumps[sets.exits] - np.exp(rows.eta(coefficients))[:, None] * passed
    effects = np.diag(_by_unit(rows, design, scores)[0]) / steps.sum(axis=0)
    return np.interp(sets.times, times, effects)


def proportionality(
    cox: Cox, coefficients: np.ndarray, terms: Sequence[np.ndarray], design: Design | None
) -> np.ndarray:
    """For each set of columns, the chi-square, df and p-value against their effects' changing with
    the Kaplan–Meier share who have had the event (Grambsch and Therneau, 1994).
    """
    rows, sets = _whole(cox)
    scales = _event_shares(cox)
    (_, plain, information, *_), (_, scores, across, *_), (_, _, own, *_) = (
        cox.partial(coefficients, True, scales**power) for power in range(3)
    )
    taken = across @ invert(information)
    scores, variance, df = scores - taken @ plain, own - taken @ across.T, np.inf
    if design is not None:
        x, y, table = rows.matrix.dense.T, rows.outcome.y, cox.hazard(coefficients).table

        def by_row(scales: np.ndarray) -> np.ndarray:
            passed, at_event = cox.scores(coefficients, scales)
            hazard = running(table[HAZARD] * scales, sets.owners)
            expected = np.exp(rows.eta(coefficients)) * over_follow_up(
                hazard, table[SPARED] * scales, sets, y
            )
            return x * (y * scales[sets.exits] - expected)[:, None] - at_event + passed

        variance, df = _by_unit(rows, design, by_row(scales) - by_row(scales**0) @ taken.T)
    found = []
    for places in terms:
        size, block = places.size, variance[np.ix_(places, places)]
        if size > df or not (np.diag(own - taken @ across.T)[places] > 1e-9).all():
            found.append([np.nan, size, np.nan])
            continue
        square, rest = scores[places] @ invert(block) @ scores[places], min(df, 1e10) - size + 1
        found.append(
            [square, size, special.fdtrc(size, rest, square / size * rest / min(df, 1e10))]
        )
    return np.reshape(found, (-1, 3))


def _event_shares(cox: Cox) -> np.ndarray:
    """Just before each cell's time, over all strata; less their mean over the events."""
    rows, sets = _whole(cox)
    times, ranks = np.unique(sets.times, return_inverse=True)
    events, leaving = np.bincount(ranks, cox.events[0]), np.zeros(times.size)
    for when, sign in zip(rows.carried[::-1], (1, -1), strict=False):
        places = times.searchsorted(when + 1e-12 * np.abs(when).max(), "right") - 1
        leaving += sign * np.bincount(places, rows.outcome.counts, times.size)
    surviving = np.cumprod(1 - events / np.maximum(np.cumsum(leaving[::-1])[::-1], 1.0))
    shares = 1 - np.append(1.0, surviving[:-1])
    return (shares - events @ shares / events.sum())[ranks]
