"""A measurement's variance along its curves, from the residuals of neighbouring rows.

Each row of a thin tail decides its own stretch of a curve, and cannot show its own variance. Yet a
skewed covariate's tail is just where measurements tend to be noisiest.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from flexlogit.engine.matrix import Matrix

_NEIGHBOURS = 50, 10  # In rows. A wide window has power, and a narrow one follows a trend.
_EVIDENT = 2.0  # In standard errors. An excess counts from there, and in full from one more.


def cell_sums(matrix: Matrix, counts: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """By band and knot interval: the rows, their squared studentised residuals, and two powers of a
    bounded measure of those, to which one wild row adds little.
    """
    size, cells = np.sqrt(squares), len(matrix.pieces.first)
    size /= size + 0.5
    terms = counts, counts * squares, counts * size, counts * size**2
    return np.array([[np.bincount(band, each, cells) for each in terms] for band in matrix.cells])


def _nearby(sums: np.ndarray, rows: int) -> np.ndarray:
    """The sums over so many rows around each interval, or over its own if it has more."""
    running = np.hstack([np.zeros((len(sums), 1)), sums.cumsum(axis=1)])
    ranks, width = running[0], np.maximum(sums[0], min(rows, running[0, -1] / 4))
    start = np.clip(ranks[1:] - (sums[0] + width) / 2, 0, ranks[-1] - width)
    return np.diff([np.interp([start, start + width], ranks, each) for each in running], axis=1)[
        :, 0
    ]


def _factors(sums: np.ndarray) -> np.ndarray:
    count, squares, sizes = np.stack([_nearby(sums[:3], each) for each in _NEIGHBOURS], axis=1)
    mean, square = sums[2:].sum(axis=1) / sums[0].sum()
    z = ((sizes - mean * count) / np.sqrt(max(square - mean**2, 1e-12) * count)).max(axis=0)
    return 1 + np.clip(z - _EVIDENT, 0, 1) * np.maximum((squares / count).max(axis=0) - 1, 0)


@dataclass(frozen=True)
class Spread:
    factors: np.ndarray  # For each knot interval, its variance over that of all rows; at least 1.

    @classmethod
    def of(cls, sums: np.ndarray, is_curve: np.ndarray) -> Self | None:
        """From `cell_sums` of squares that average 1. None if no stretch is evidently noisier."""
        factors = np.ones(is_curve.size)
        for band in sums:
            if (own := np.flatnonzero(is_curve & (band[0] > 0))).size:
                factors[own] = np.maximum(factors[own], _factors(band[:, own]))
        return cls(factors) if factors.max() > 1 else None

    def at(self, matrix: Matrix) -> np.ndarray:
        return self.factors[matrix.cells].max(axis=0, initial=1.0)
