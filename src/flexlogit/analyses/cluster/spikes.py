"""Values at which measurements pile up, such as a zero or a limit of detection.

No continuous distribution has them, and a cluster that takes them in is distorted. They are either
set aside as a part of their own, or, at an end of the range, taken to be censored.
"""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from flexlogit.design.dataset import Dataset
from flexlogit.design.frame import Frame
from flexlogit.design.response import Response

_NEIGHBOURS = 5  # On each side.
_RATIO = 5.0  # Of a spike's rows to those of any neighbour.
_LEAST_SHARE = 0.005  # Fewer rows are outliers, which heavy tails take in.
_MOST = 3  # More are the heaps of rounding, which follow the distribution.


@dataclass(frozen=True)
class Treatment:
    dataset: Dataset  # Without the rows that are set aside.
    aside: tuple[tuple[float, float], ...] = ()  # Each value, with its share of the rows.
    limits: tuple[float, ...] = ()
    bic: float = 0.0  # Of those shares.


def _local_spikes(frame: Frame, response: Response) -> tuple[list[float], float, float]:
    outcome = response.read(frame)
    values, places = np.unique(outcome.y, return_inverse=True)
    counts = np.bincount(places, outcome.counts)
    found = []
    for place in np.argsort(-counts, kind="stable")[: 4 * _MOST * (values.size > _NEIGHBOURS)]:
        near = np.sort(counts[max(place - _NEIGHBOURS, 0) : place + _NEIGHBOURS + 1])
        if counts[place] >= max(_RATIO * near[-2], _LEAST_SHARE * counts.sum()):
            found.append(float(values[place]))
    return found, values.min(initial=np.inf), values.max(initial=-np.inf)


def _tallies(frame: Frame, response: Response, values: list[float]) -> np.ndarray:
    outcome = response.read(frame)
    return np.array([outcome.shares @ (outcome.y == each) for each in values])


def without(frame: Frame, response: Response, values: list[float]) -> Frame:
    return frame.take(np.flatnonzero(~np.isin(response.read(frame).y, values)))


def _setting_aside(dataset: Dataset, values: list[float], limits: tuple[float, ...]) -> Treatment:
    if not values:
        return Treatment(dataset, limits=limits)
    response, total = dataset.response, dataset.totals.observations
    counts = dataset.frames.total(_tallies, response, values)
    rest = replace(
        dataset,
        frames=dataset.frames.derive(without, response, values),
        totals=dataset.totals._replace(observations=total - counts.sum()),
    )
    parts = np.append(counts, total - counts.sum())
    bic = len(values) * np.log(total) - 2 * parts @ np.log(parts / total)
    return Treatment(rest, tuple(zip(values, (counts / total).tolist(), strict=True)), limits, bic)


def treatments(dataset: Dataset) -> list[Treatment]:
    """The ways to fit the rows. Their likelihoods can be compared."""
    if not dataset.family.has_scale:
        return [Treatment(dataset)]
    found, lows, highs = zip(*dataset.frames.map(_local_spikes, dataset.response), strict=True)
    votes, ends = Counter(value for part in found for value in part), (min(lows), max(highs))
    values = sorted(value for value, count in votes.items() if 2 * count >= len(found))
    values = [each for each in values if len(values) <= _MOST or each in ends]
    ways = [_setting_aside(dataset, values, ())]
    if set(values) & set(ends) and dataset.family.is_least_squares:
        limits = tuple(
            end if end in values else side * np.inf for end, side in zip(ends, (-1, 1), strict=True)
        )
        ways.append(_setting_aside(dataset, [each for each in values if each not in ends], limits))
    return ways
