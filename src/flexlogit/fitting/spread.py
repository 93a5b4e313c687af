"""An outcome's variance along its curves, from the residuals of neighbouring rows.

Each row of a thin tail decides its own stretch of a curve, and cannot show its own variance. Yet a
skewed covariate's tail is just where outcomes tend to be noisiest.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from flexlogit.engine.chunks import Chunks
from flexlogit.engine.matrix import Matrix
from flexlogit.fitting.dispersion import Modelled
from flexlogit.fitting.rows import Residuals

_NEIGHBOURS = 50, 10  # In rows. A wide window has power, and a narrow one follows a trend.
_EVIDENT = 2.0  # In standard errors. An excess counts from there, and in full from one more.


def _cell_sums(rows: Modelled, linear: int) -> tuple[np.ndarray, np.ndarray]:
    """By band and knot interval: the rows, their squared studentised residuals, and two powers of a
    bounded measure of those, to which one wild row adds little. Also which intervals are curves'.
    """
    at, matrix, counts = rows.at, rows.at.rows.matrix, rows.at.rows.outcome.counts
    squares = at.residual**2 / (rows.variances * (1 - at.leverage))
    size, cells = np.sqrt(squares), len(matrix.pieces.first)
    size /= size + 0.5
    terms = counts, counts * squares, counts * size, counts * size**2
    sums = [[np.bincount(band, each, cells) for each in terms] for band in matrix.cells]
    return np.array(sums, dtype=float), matrix.pieces.first >= linear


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
    variance, ratios = max(square - mean**2, 1e-12), (squares / count).max(axis=0)
    z = ((sizes - mean * count) / np.sqrt(variance * count)).max(axis=0)
    # In few rows a steady trend shows long before any one stretch does.
    ranks = sums[0].cumsum() - (sums[0] + sums[0].sum()) / 2
    trend = ranks @ sums[2] / np.sqrt(variance * (sums[0] @ ranks**2) + 1e-290)
    z = np.where((trend * ranks > 0) & (ratios > 1), np.maximum(z, abs(trend) + 0.5), z)
    if not z[ratios > 1].max(initial=0.0) > _EVIDENT + 1:  # Among so many, some pass by chance.
        return np.ones(z.size)
    return 1 + np.clip(np.sign(ratios - 1) * z - _EVIDENT, 0, 1) * (ratios - 1)


@dataclass(frozen=True)
class Spread:
    factors: np.ndarray  # For each knot interval, its variance over the modelled one.

    @classmethod
    def of(cls, rows: Chunks[Modelled], linear: int, worth: float) -> Self | None:
        """None if no stretch is evidently noisier. A row is `worth` so many independent ones."""
        sums, is_curve = rows.total(_cell_sums, linear)
        factors = np.ones(is_curve.size)
        for band in sums * worth:
            if (own := np.flatnonzero(is_curve & (band[0] > 0))).size:
                factors[own] = _factors(band[:, own])
        return cls(factors) if factors.max() > 1 else None

    def at(self, matrix: Matrix, least: float = 1.0) -> np.ndarray:
        return self.factors[matrix.cells].max(axis=0, initial=least)

    def _leveraged(self, at: Residuals) -> tuple[float, float]:
        return at.total(at.leverage * self.at(at.rows.matrix)), at.total(at.leverage)

    def at_leverage(self, residuals: Chunks[Residuals]) -> float:
        """The rows' factors, averaged by their leverage."""
        raised, plain = residuals.total(self._leveraged)
        return raised / plain
