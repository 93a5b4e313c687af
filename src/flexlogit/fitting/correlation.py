"""The correlation of errors along time: an autoregression, beside noise that has no memory.

    Cor(e_s, e_t) = share × ρ^|s − t|,  within a series, whatever the gaps

Each of several series may also have a level of its own. Rows run along the first axis here.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from flexlogit.engine.jit import kernel
from flexlogit.engine.rowmath import packed
from flexlogit.fitting.sample import Sample

_BLOCK = 2_048  # Rows that are filtered and multiplied at once, so as to stay in the cache.


@dataclass(frozen=True)
class Times:
    order: np.ndarray  # Of the rows: by series, and then by time.
    lags: np.ndarray  # Since the row before, in steps. Infinite where a series starts.
    carrying: np.ndarray | float = 1.0  # How much of its series' level each row has.

    @classmethod
    def of(cls, sample: Sample) -> Self:
        assert sample.time is not None
        units = np.zeros(sample.time.size, dtype=int) if sample.units is None else sample.units
        order = np.lexsort((sample.time, units))
        lags = np.diff(sample.time[order], prepend=0.0)
        whole = np.maximum(np.rint(lags), 1.0)
        lags = np.where((np.abs(lags - whole) < 0.2) | (lags > 4.5), whole, lags)
        return cls(order, np.where(np.diff(units[order], prepend=-1), np.inf, lags))

    def __len__(self) -> int:
        return self.order.size

    def first(self, count: int) -> Self:
        return type(self)(self.order[:count], self.lags[:count])

    @cached_property
    def starts(self) -> np.ndarray:
        return np.flatnonzero(np.isinf(self.lags))

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.starts, append=len(self))

    @cached_property
    def is_whole(self) -> bool:
        """Only whole lags have a negative correlation's powers."""
        return bool((self.lags == np.rint(self.lags)).all())


class Whitened(NamedTuple):
    """Of columns A, under a covariance V."""

    gram: np.ndarray  # The leading rows of A′V⁻¹A.
    squares: np.ndarray  # Its whole diagonal.
    log_det: float  # Of V.


@dataclass(frozen=True)
class Correlation:
    rho: float
    share: float = 1.0
    between: float = 0.0  # The variance of the series' levels, over the errors'.

    def _carried(self, times: Times) -> np.ndarray:
        carried, gaps = np.full(len(times), self.rho), times.lags != 1
        carried[gaps] = self.rho ** times.lags[gaps]
        return carried

    def _filtered(
        self, times: Times, columns: np.ndarray, variances: np.ndarray
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """Blocks of L⁻¹A, where LL′ is the covariance without the series' levels."""
        carried, state = self._carried(times), np.zeros(columns.shape[1] + 1)
        for start in range(0, len(times), _BLOCK):
            rows = slice(start, start + _BLOCK)
            block = packed(columns[rows])
            white = np.empty(block.shape)
            _innovations(carried[rows], self.share, block, state, white, variances[rows])
            yield rows, white

    def surprises(self, times: Times, values: np.ndarray) -> np.ndarray:
        """Each value less its prediction from the earlier ones, standardised."""
        blocks = self._filtered(times, values[:, None], np.empty(len(times)))
        return np.concatenate([white[:, 0] for _, white in blocks])

    def whitened(self, times: Times, columns: np.ndarray, leading: int | None = None) -> Whitened:
        """A series' level takes away b (l′W)′(l′W) / (1 + b l′l), with W = L⁻¹A and l = L⁻¹1."""
        starts, width, variances = times.starts, columns.shape[1], np.empty(len(times))
        gram, squares = np.zeros((width if leading is None else leading, width)), np.zeros(width)
        if self.between:
            level, sums = (
                self.surprises(times, times.carrying * np.ones(len(times))),
                np.zeros((starts.size, width)),
            )
        for rows, white in self._filtered(times, columns, variances):
            gram += white[:, :leading].T @ white
            squares[len(gram) :] += np.einsum("ij,ij->j", *[white[:, len(gram) :]] * 2)
            if self.between:
                own = slice(starts.searchsorted(rows.start + 1) - 1, starts.searchsorted(rows.stop))
                cuts = np.maximum(starts[own] - rows.start, 0)
                sums[own] += np.add.reduceat(level[rows, None] * white, cuts)
        log_det = np.log(variances).sum()
        if self.between:
            sizes = self.between * np.add.reduceat(level**2, starts)
            sums *= np.sqrt(self.between / (1 + sizes))[:, None]
            gram -= sums[:, :leading].T @ sums
            squares -= np.einsum("ij,ij->j", sums, sums)
            log_det += np.log1p(sizes).sum()
        squares[: len(gram)] = np.diag(gram)
        return Whitened(gram, squares, float(log_det))

    def gram(self, times: Times, columns: np.ndarray) -> np.ndarray:
        """A′ Cov A. With F = A + ρ F at the row before, A′ [ρ^|s − t|] A = A′F + F′A − A′A."""
        carried, half = self._carried(times), np.zeros((columns.shape[1],) * 2)
        last = np.zeros(columns.shape[1])
        for start in range(0, len(times), _BLOCK):
            block, own = columns[start : start + _BLOCK], carried[start : start + _BLOCK]
            forward = np.array(block, order="C")
            forward[0] += own[0] * last
            _accumulate(own, forward)
            last = forward[-1]
            half += block.T @ (self.share * forward + (0.5 - self.share) * block)
        if self.between:
            levels = np.add.reduceat(columns, times.starts)
            half += self.between / 2 * (levels.T @ levels)
        return half + half.T

    def draw(self, times: Times, rng: np.random.Generator, count: int) -> np.ndarray:
        carried, shape = self._carried(times), (len(times), count)
        errors = rng.standard_normal(shape) * np.sqrt(self.share * (1 - carried**2))[:, None]
        _accumulate(carried, errors)
        if self.share < 1:
            errors += np.sqrt(1 - self.share) * rng.standard_normal(shape)
        if self.between:
            levels = np.sqrt(self.between) * rng.standard_normal((times.starts.size, count))
            errors += (np.repeat(levels.T, times.sizes, axis=1) * times.carrying).T
        return errors


@dataclass(frozen=True, eq=False)
class Serial:
    """What a fit's residuals say of their correlation. Each comes with the errors' scale."""

    times: Times
    variances: np.ndarray  # Of the rows' scores, up to that scale.
    restricted_scale: float  # REML's, for the smoothing.
    centre: tuple[Correlation, float]
    independent_scale: float
    # For each parameter, the correlations a standard error to either side.
    doubts: tuple[tuple[tuple[Correlation, float], ...], ...]


@kernel
def _innovations(
    carried: np.ndarray,
    share: float,
    columns: np.ndarray,
    state: np.ndarray,
    white: np.ndarray,
    variances: np.ndarray,
) -> None:
    """Kalman's filter. `state` has each column's prediction, and then their variance."""
    doubt = state[-1]
    for i in range(carried.size):
        rho = carried[i]
        doubt = rho * rho * doubt + share * (1.0 - rho * rho)
        variances[i] = doubt + 1.0 - share + 1e-12
        gain, scale = doubt / variances[i], 1.0 / np.sqrt(variances[i])
        for j in range(columns.shape[1]):
            surprise = columns[i, j] - rho * state[j]
            state[j] = rho * state[j] + gain * surprise
            white[i, j] = scale * surprise
        doubt *= 1.0 - gain
    state[-1] = doubt


@kernel
def _accumulate(carried: np.ndarray, columns: np.ndarray) -> None:
    for i in range(1, carried.size):
        for j in range(columns.shape[1]):
            columns[i, j] += carried[i] * columns[i - 1, j]
