"""Measurements that no regression describes: wild values, and a spike at one value.

A cluster that holds only such rows has no variance, and is not a valid fit. They can draw in every
start, and so hide the clusters among the other rows.
"""

from dataclasses import dataclass, replace

import numpy as np

from flexlogit.analyses.cluster.problem import MixtureProblem
from flexlogit.analyses.cluster.solving import Solution
from flexlogit.analyses.cluster.spikes import Treatment
from flexlogit.design.frame import Frame
from flexlogit.design.response import Response
from flexlogit.errors import DataError, FitError
from flexlogit.families import Outcome
from flexlogit.methods.cluster.selection import Mixtures
from flexlogit.options import ClusterOptions

_FAR = 5.0  # Times the range of the middle 80%, beyond its ends.
_SPIKE = 0.15  # Of the rows; and ten times as many as have any other value.
_HARMLESS = 0.02  # A rise in the log of the single regression's standard deviation.


@dataclass(frozen=True)
class _Usual:
    low: float
    high: float
    spike: float  # NaN if there is none.

    @classmethod
    def of(cls, outcome: Outcome, limits: tuple[float, ...]) -> _Usual:
        values, places = np.unique(outcome.y, return_inverse=True)
        shares = np.bincount(places, outcome.counts) / outcome.counts.sum()
        *_, second, first = np.sort(np.append(shares, 0.0))
        is_spike = first >= max(_SPIKE, 10 * second)
        spike = values[shares.argmax()] if is_spike else np.nan
        shares[np.isin(values, (spike, *limits))] = 0.0
        deciles = np.searchsorted(np.cumsum(shares), np.array([0.1, 0.9]) * shares.sum() - 1e-9)
        low, high = values[deciles]
        margin = _FAR * (high - low) or np.inf
        if limits:  # Censored rows are accounted for.
            return cls(
                limits[0] if limits[0] > -np.inf else low - margin,
                limits[1] if limits[1] < np.inf else high + margin,
                np.nan,
            )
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
    problem: MixtureProblem, mixtures: Mixtures, options: ClusterOptions, k: int
) -> list[str]:
    """A note on any outliers, or an error if they hide clusters. `k` is the number found."""
    dataset, response, ks = problem.dataset, problem.dataset.response, options.ks
    if not problem.layout.family.has_scale or mixtures.is_exact or ks == [1]:
        return []
    usual = _Usual.of(mixtures.search.proposer.units.all_rows, problem.family.limits)
    count, words = dataset.frames.total(_survey, response, usual)
    if not count:
        return []
    how = "far from the rest" if np.isnan(usual.spike) else "in a spike at one value"
    among = f"one of {count:,.0f} rows " if count > 1.5 else ""
    described = f"{response.outcome.label!r} {words[0]}, {among}{how}"
    rest = _other_rows(problem, usual, count)
    try:
        others = rest.mixtures(options.effort, 1)
    except DataError, FitError:  # Those rows alone do not determine every term.
        others = None
    if others is not None:
        widening = mixtures.log_sigma - others.log_sigma
        if np.isnan(usual.spike) and widening < _HARMLESS:  # The regression explains them.
            return []
        if ks is None or (k < max(ks) and not others.obstacle(max(ks))):
            by_bic = ClusterOptions("", None, k=ks, spread=not options.is_classical)
            if (found := Solution.of(rest, Treatment(rest.dataset), by_bic).k) > k:
                raise DataError(
                    f"{described}. Such rows hide the clusters: BIC chooses k = {found} without "
                    f"them, and k = {k} with them. Correct or remove them, or fix k."
                )
    return [f"{described}. Such rows can distort the clusters; check them."]


def _other_rows(problem: MixtureProblem, usual: _Usual, outliers: float) -> MixtureProblem:
    dataset = problem.dataset
    totals = dataset.totals._replace(observations=dataset.totals.observations - outliers)
    frames = dataset.frames.derive(_without, dataset.response, usual)
    return problem.on(replace(dataset, frames=frames, totals=totals))
