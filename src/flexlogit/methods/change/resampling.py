"""Simulated p-values, and the record that every test returns."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from flexlogit import progress
from flexlogit.engine import parallel
from flexlogit.methods.change.series import Series

LEVELS = (0.1, 0.05, 0.01)
_ENOUGH = 200  # Exceedances that fix a p-value to within about 7% of itself.
_BATCH_VALUES = 250_000  # About what the cache holds.


@dataclass(frozen=True)
class Verdict:
    method: str
    statistic: float
    p_value: float
    critical_values: Callable[[], list[float]]  # At LEVELS; computed only if wanted.
    values: np.ndarray  # Of the candidates at which the process is taken.
    process: np.ndarray
    draws: int = 0


def is_beyond_doubt(rows: float, bound: float) -> bool:
    """On so many rows, a normal p-value so small needs no shuffling to be believed."""
    return rows >= 500 and bound < 1e-6


def batch_size(values_per_draw: int) -> int:
    fewest = 20 if values_per_draw < 100_000 else 1
    return int(np.clip(_BATCH_VALUES // values_per_draw, fewest, 500))


@dataclass(frozen=True)
class Sampling:
    seed: int
    draws: int | None = None

    def run(
        self,
        sample: Callable[[np.random.Generator, int], np.ndarray],
        statistic: float,
        size: int,
        usual_draws: int,
        stop_early: bool = True,
    ) -> tuple[float, Callable[[], list[float]], int]:
        """The p-value, never 0, with critical values and the number of draws made.

        `sample` is asked for `size` draws at a time.
        """
        draws = self.draws or usual_draws

        def batch(start: int) -> np.ndarray:
            return sample(parallel.generator(self.seed, start), min(size, draws - start))

        maxima, exceeded, done = [], 0, 0
        for part in parallel.in_order(batch, range(0, draws, size)):
            maxima.append(part)
            done += part.size
            exceeded += int(np.count_nonzero(part >= statistic * (1 - 1e-9)))
            progress.report("Simulating the test", done, draws)
            if stop_early and exceeded >= _ENOUGH:
                break

        def critical() -> list[float]:
            levels = 1 - np.array(LEVELS)
            return np.quantile(np.concatenate(maxima), levels, method="higher").tolist()

        return (exceeded + 1) / (done + 1), critical, done


def spelled_out(series: Series, *keys: np.ndarray) -> np.ndarray:
    """A row number for each observation. `keys` settle ties, so that row order changes no draw."""
    order = np.arange(len(series.z))
    if (series.z[1:] == series.z[:-1]).any():
        rounded = [np.round(key / (np.abs(key).max() or 1.0), 9) for key in (*keys, series.m)]
        order = np.lexsort((*rounded, series.z))
    return np.repeat(order, series.outcome.counts[order].astype(np.int64))
