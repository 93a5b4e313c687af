"""The correlation of errors along time: an autoregression, beside noise that has no memory.

    Cor(e_s, e_t) = share × ρ^|s − t|,  within a series, whatever the gaps

Each of several series may also have a level of its own. Rows run along the first axis here.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from flexlogit.engine.jit import kernel
from flexlogit.engine.rowmath import packed
from flexlogit.fitting.sample import Sample


@dataclass(frozen=True)
class Times:
    order: np.ndarray  # Of the rows: by series, and then by time.
    lags: np.ndarray  # Since the row before, in steps. Infinite where a series starts.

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

    @cached_property
    def is_whole(self) -> bool:
        """Only whole lags have a negative correlation's powers."""
        return bool((self.lags == np.rint(self.lags)).all())

    def by_series(self, values: np.ndarray) -> np.ndarray:
        """Each row gets its series' sum."""
        sizes = np.diff(self.starts, append=len(self))
        return np.repeat(np.add.reduceat(values, self.starts), sizes, axis=0)


@dataclass(frozen=True)
class Correlation:
    rho: float
    share: float = 1.0
    between: float = 0.0  # The variance of the series' levels, over the errors'.

    def _carried(self, times: Times) -> np.ndarray:
        carried, gaps = np.full(len(times), self.rho), times.lags != 1
        carried[gaps] = self.rho ** times.lags[gaps]
        return carried

    def whiten(self, times: Times, columns: np.ndarray) -> tuple[np.ndarray, float]:
        """L⁻¹ times the columns, where LL′ is the covariance; and its log determinant."""
        if self.between:
            columns = np.column_stack([columns, np.ones(len(times))])
        white = np.empty(columns.shape)
        variances = np.empty(len(times))
        _innovations(self._carried(times), self.share, packed(columns), white, variances)
        log_det = float(np.log(variances).sum())
        if not self.between:
            return white, log_det
        white, level = white[:, :-1], white[:, -1:]
        size = times.by_series(level**2)
        shrinkage = (1 - 1 / np.sqrt(1 + self.between * size)) / size
        log_det += np.log1p(self.between * size[times.starts]).sum()
        return white - shrinkage * level * times.by_series(level * white), log_det

    def gram(self, times: Times, columns: np.ndarray) -> np.ndarray:
        """A′ Cov A. With F = A + ρ F at the row before, A′ [ρ^|s − t|] A = A′F + F′A − A′A."""
        forward = np.array(columns, order="C")
        _accumulate(self._carried(times), forward)
        half, levels = columns.T @ forward, np.add.reduceat(columns, times.starts)
        own = (1 - 2 * self.share) * (columns.T @ columns)
        return own + self.share * (half + half.T) + self.between * (levels.T @ levels)

    def draw(self, times: Times, rng: np.random.Generator, count: int) -> np.ndarray:
        carried, shape = self._carried(times), (len(times), count)
        errors = rng.standard_normal(shape) * np.sqrt(self.share * (1 - carried**2))[:, None]
        _accumulate(carried, errors)
        if self.share < 1:
            errors += np.sqrt(1 - self.share) * rng.standard_normal(shape)
        if self.between:
            levels = np.sqrt(self.between) * rng.standard_normal((times.starts.size, count))
            errors += np.repeat(levels, np.diff(times.starts, append=len(times)), axis=0)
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
    carried: np.ndarray, share: float, columns: np.ndarray, white: np.ndarray, variances: np.ndarray
) -> None:
    """Kalman's filter: each row less its prediction from the earlier ones, standardised."""
    state, doubt = np.zeros(columns.shape[1]), share
    for i in range(carried.size):
        rho = carried[i]
        doubt = rho * rho * doubt + share * (1.0 - rho * rho)
        variances[i] = doubt + 1.0 - share + 1e-12
        gain, scale = doubt / variances[i], 1.0 / np.sqrt(variances[i])
        for j in range(state.size):
            surprise = columns[i, j] - rho * state[j]
            state[j] = rho * state[j] + gain * surprise
            white[i, j] = scale * surprise
        doubt *= 1.0 - gain


@kernel
def _accumulate(carried: np.ndarray, columns: np.ndarray) -> None:
    for i in range(1, carried.size):
        for j in range(columns.shape[1]):
            columns[i, j] += carried[i] * columns[i - 1, j]
