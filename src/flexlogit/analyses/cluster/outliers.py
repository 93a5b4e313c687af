"""Measurements that no regression describes: wild values, and a spike at one value.

A cluster that holds only such rows has no variance, and is not a valid fit. They can draw in every
start, and so hide the clusters among the other rows.
"""

from dataclasses import dataclass, replace

import numpy as np

from flexlogit.analyses.cluster.problem import MixtureProblem
from flexlogit.design.frame import Frame
from flexlogit.design.response import Response
from flexlogit.errors import DataError, FitError
from flexlogit.families import Outcome
from flexlogit.methods.cluster import selection
from flexlogit.methods.cluster.selection import Mixtures

_FAR = 5.0  # Times the range of the middle 80%, beyond its ends.
_SPIKE = 0.15  # Of the rows; and ten times as many as have any other value.
_HARMLESS = 0.02  # A rise in the log of the single regression's standard deviation.


@dataclass(frozen=True)
class _Usual:
    low: float
    high: float
    spike: float  # NaN if there is none.

    @classmethod
    def of(cls, outcome: Outcome) -> "_Usual":
        values, places = np.unique(outcome.y, return_inverse=True)
        shares = np.bincount(places, outcome.counts) / outcome.counts.sum()
        *_, second, first = np.sort(np.append(shares, 0.0))
        is_spike = first >= max(_SPIKE, 10 * second)
        spike = values[shares.argmax()] if is_spike else np.nan
        shares[values == spike] = 0.0
        deciles = np.searchsorted(np.cumsum(shares), np.array([0.1, 0.9]) * shares.sum() - 1e-9)
        low, high = values[deciles]
        margin = _FAR * (high - low) or np.inf
        return cls(low - margin, high + margin, spike)

    def excludes(self, y: np.ndarray) -> np.ndarray:
        return (y < self.low) | (y > self.high) | (y == self.spike)


def _survey(frame: Frame, response: Response, usual: _Usual) -> tuple[float, list[str]]:
    """How many rows are outliers, and words for the first."""
    outcome = response.read(frame)
    rows = np.flatnonzero(usual.excludes(outcome.y))
    words = [f"is {outcome.y[row]:g} in {frame.where(row)}" for row in rows[:1]]
    return float(outcome.shares[rows].sum()), words


def _without(frame: Frame, response: Response, usual: _Usual) -> Frame:
    return frame.take(np.flatnonzero(~usual.excludes(response.read(frame).y)))


def check_outliers(
    problem: MixtureProblem, mixtures: Mixtures, ks: list[int] | None, k: int
) -> list[str]:
    """A note on any outliers, or an error if they hide clusters. `k` is BIC's choice among `ks`."""
    dataset, response = problem.dataset, problem.dataset.response
    if not problem.layout.family.has_scale or mixtures.is_exact or ks == [1]:
        return []
    usual = _Usual.of(mixtures.search.proposer.units.all_rows)
    count, words = dataset.frames.total(_survey, response, usual)
    if not count:
        return []
    how = "far from the rest" if np.isnan(usual.spike) else "in a spike at one value"
    others = f"one of {count:,.0f} rows " if count > 1.5 else ""
    described = f"{response.outcome.label!r} {words[0]}, {others}{how}"
    rest = _other_rows(problem, mixtures, usual, count)
    if rest is not None:
        widening = mixtures.log_sigma - rest.log_sigma
        if np.isnan(usual.spike) and widening < _HARMLESS:  # The regression explains them.
            return []
        could_be_more = ks is None or (k < max(ks) and not rest.obstacle(max(ks)))
        if could_be_more and (found := selection.by_criterion(rest, "bic", ks)[1]) > k:
            raise DataError(
                f"{described}. Such rows hide the clusters: BIC chooses k = {found} without them, "
                f"and k = {k} with them. Correct or remove them, or fix k."
            )
    return [f"{described}. Such rows can distort the clusters; check them."]


def _other_rows(
    problem: MixtureProblem, mixtures: Mixtures, usual: _Usual, outliers: float
) -> Mixtures | None:
    """None if those rows alone do not determine every term."""
    dataset = problem.dataset
    totals = dataset.totals._replace(observations=dataset.totals.observations - outliers)
    frames = dataset.frames.derive(_without, dataset.response, usual)
    rest = problem.on(replace(dataset, frames=frames, totals=totals))
    try:
        return rest.mixtures(mixtures.seed, mixtures.effort, 1)
    except (DataError, FitError):
        return None
