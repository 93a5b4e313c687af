"""An outcome's variance along its curves, from the residuals of neighbouring rows.

Each row of a thin tail decides its own stretch of a curve, and cannot show its own variance. Yet a
skewed covariate's tail is just where outcomes tend to be noisiest.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import special

from flexlogit.engine.chunks import Chunks
from flexlogit.engine.matrix import Matrix
from flexlogit.fitting.dispersion import Modelled

_NEIGHBOURS = 50, 10  # In rows. A wide window has power, and a narrow one follows a trend.
_EVIDENT = 2.0  # In standard errors. An excess counts from there, and in full from one more.
_EVIDENT_TREND = 2.5
_STEPS = 12
_SIZES = 64  # Intervals for a curve's multiplier, each √2 times the last.


def _multiplier_sums(rows: Modelled) -> tuple[np.ndarray, float]:
    counts = rows.at.rows.outcome.counts
    return np.abs(rows.at.rows.matrix.factors) @ counts, float(counts.sum())


def _places(matrix: Matrix, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's knot intervals and positions there; then the same for any multipliers' sizes."""
    if not len(matrix.factors):
        return matrix.cells, matrix.positions
    logs = 2 * np.log2(np.abs(matrix.factors) / units[:, None] + 1e-30) + (_SIZES + 1) / 2
    positions, cells = np.modf(logs.clip(0, _SIZES - 1))
    cells += len(matrix.pieces.first) + _SIZES * np.arange(len(logs))[:, None]
    cells = np.vstack([matrix.cells, cells.astype(np.int32)])
    return cells, np.vstack([matrix.positions, positions])


def _cell_sums(rows: Modelled, linear: int, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """By band and knot interval: the rows, their squared studentised residuals, and two powers of a
    bounded measure of those, to which one wild row adds little. Also which intervals are curves'.
    """
    at, matrix, counts = rows.at, rows.at.rows.matrix, rows.at.rows.outcome.counts
    squares = at.residual**2 / (rows.variances * (1 - at.leverage))
    is_curve = np.append(matrix.pieces.first >= linear, np.ones(_SIZES * len(matrix.factors), bool))
    size, cells = np.sqrt(squares), is_curve.size
    size /= size + 0.5
    terms = counts, counts * squares, counts * size, counts * size**2
    sums = [
        [np.bincount(band, each, cells) for each in terms] for band in _places(matrix, units)[0]
    ]
    return np.array(sums, dtype=float), is_curve


def _nearby(sums: np.ndarray, rows: int) -> np.ndarray:
    """The sums over so many rows around each interval, or over its own if it has more."""
    running = np.hstack([np.zeros((len(sums), 1)), sums.cumsum(axis=1)])
    ranks, width = running[0], np.maximum(sums[0], min(rows, running[0, -1] / 4))
    start = np.clip(ranks[1:] - (sums[0] + width) / 2, 0, ranks[-1] - width)
    return np.diff([np.interp([start, start + width], ranks, each) for each in running], axis=1)[
        :, 0
    ]


def _trend(counts: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """At each interval's two ends, a log variance that is linear in the ranks' normal scores
    (Harvey, 1976). Unlike a window's mean, it goes on rising to the last row.
    """
    total, half = counts.sum(), min(0.5, counts.min() / 4)
    edges = np.clip(np.append(0.0, counts.cumsum()), half, total - half) / total
    ends = special.ndtri(edges)
    scores, slope = -np.diff(np.exp(-(ends**2) / 2)) / np.sqrt(2 * np.pi) / np.diff(edges), 0.0
    centre = counts @ scores / total
    for _ in range(_STEPS):
        shares = special.softmax(np.log(squares + 1e-290) - slope * scores)
        mean = shares @ scores
        slope += (mean - centre) / max(shares @ (scores - mean) ** 2, 1.0)
    logs = np.log(squares @ np.exp(-slope * scores) / total + 1e-290) + slope * ends
    return np.array([logs[:-1], logs[1:]])


def _log_factors(sums: np.ndarray) -> np.ndarray:
    """For each interval: by the windows around it, and by any trend at its two ends."""
    count, squares, sizes = np.stack([_nearby(sums[:3], each) for each in _NEIGHBOURS], axis=1)
    mean, square = sums[2:].sum(axis=1) / sums[0].sum()
    variance, ratios = max(square - mean**2, 1e-12), (squares / count).max(axis=0)
    z = ((sizes - mean * count) / np.sqrt(variance * count)).max(axis=0)
    # In few rows a steady trend shows long before any one stretch does.
    ranks = sums[0].cumsum() - (sums[0] + sums[0].sum()) / 2
    trend = ranks @ sums[2] / np.sqrt(variance * (sums[0] @ ranks**2) + 1e-290)
    logs = np.zeros((3, z.size))
    if abs(trend) > _EVIDENT_TREND:
        z, logs[1:] = np.where((trend * ranks > 0) & (ratios > 1), np.inf, z), _trend(*sums[:2])
    # Among so many, some pass by chance.
    if z[ratios > 1].max(initial=0.0) > _EVIDENT + 1:
        logs[0] = np.log1p(np.clip(np.sign(ratios - 1) * z - _EVIDENT, 0, 1) * (ratios - 1) + 1e-12)
    if abs(trend) <= _EVIDENT_TREND:
        logs[1:] = logs[0]
    return logs


@dataclass(frozen=True)
class Spread:
    logs: np.ndarray  # Of a variance over the modelled one: see `_log_factors`.
    units: np.ndarray  # The multipliers' mean sizes.

    @classmethod
    def of(cls, rows: Chunks[Modelled], linear: int, worth: float) -> Self | None:
        """None if no stretch is evidently noisier. A row is `worth` so many independent ones."""
        units = np.divide(*rows.total(_multiplier_sums)) + 1e-290
        sums, is_curve = rows.total(_cell_sums, linear, units)
        logs = np.zeros((3, is_curve.size))
        for band in sums * worth:
            if (own := np.flatnonzero(is_curve & (band[0] > 0))).size > 1:
                logs[:, own] = _log_factors(band[:, own])
        return cls(logs, units) if logs[0].max() > 1e-9 else None

    def at(self, matrix: Matrix, least: float = 1.0) -> np.ndarray:
        cells, positions = _places(matrix, self.units)
        nearby, low, high = self.logs[:, cells]
        logs = np.maximum(nearby, low + positions.clip(0, 1) * (high - low))
        return np.exp(logs.max(axis=0, initial=np.log(least)))
