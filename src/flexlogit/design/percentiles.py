"""Where the bulk of a column lies, counting each row by its weight."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from flexlogit.design.encoding import Variable
from flexlogit.design.frame import Frame
from flexlogit.design.response import Response

_SHARES = np.array([0.01, 0.25, 0.5, 0.75, 0.99])
_SKETCHED = (np.arange(1000) + 0.5) / 1000


def quantiles(values: np.ndarray, weights: np.ndarray | None, shares: np.ndarray) -> np.ndarray:
    """The inverse of the distribution function, averaged where that is flat (Hyndman and Fan's
    second definition), so that a weight of two is the same as a repeated row.
    """
    if weights is None:
        ordered, total = np.sort(values), np.arange(1.0, values.size + 1)
    else:
        order = np.argsort(values)
        ordered, total = values[order], np.cumsum(weights[order])
    sides = (np.searchsorted(total, shares * total[-1] * each) for each in (1 - 1e-12, 1 + 1e-12))
    return np.mean([ordered[np.minimum(each, values.size - 1)] for each in sides], axis=0)


class Percentiles(NamedTuple):
    low: float  # The first.
    lower_quartile: float
    median: float
    upper_quartile: float
    high: float  # The 99th.
    sd: float

    @classmethod
    def of(cls, values: np.ndarray, weights: np.ndarray | None, count: float) -> Self:
        """`count` is the number of observations."""
        squares = np.average((values - np.average(values, weights=weights)) ** 2, weights=weights)
        sd = float(np.sqrt(squares * count / max(count - 1, 1)))
        return cls._make([*quantiles(values, weights, _SHARES).tolist(), sd])


def sketches(frame: Frame, variables: Sequence[Variable], response: Response) -> list[np.ndarray]:
    """Of a partition: for each variable, some values and the weight that each stands for."""
    if not len(frame):
        return [np.zeros((2, 0))] * len(variables)
    shares = response.shares(frame)
    weights = np.full(_SKETCHED.size, len(frame) if shares is None else shares.sum())
    return [np.array([quantiles(v.read(frame), shares, _SKETCHED), weights]) for v in variables]
