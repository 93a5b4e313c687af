"""Tests for a step when the null model is a single mean."""

from itertools import pairwise

import numpy as np
from scipy import special

from flexlogit.engine.chunks import spans
from flexlogit.methods.change import lattice
from flexlogit.methods.change.bridge import Bridge, bridge_times
from flexlogit.methods.change.null import Null
from flexlogit.methods.change.permutations import step_maxima
from flexlogit.methods.change.resampling import (
    LEVELS,
    Sampling,
    Verdict,
    batch_size,
    is_beyond_doubt,
    spelled_out,
)
from flexlogit.methods.change.series import Series
from flexlogit.methods.change.spread import MOST_SKEWED_ROWS, allowing_for_skew, spreads

_MOST_PERMUTED = 10_000


def _by_recursion(series: Series, method: str, process: np.ndarray, times: np.ndarray) -> Verdict:
    bridge, statistic = Bridge.on(times), float(np.abs(process).max())

    def critical() -> list[float]:
        return [bridge.critical(level) for level in LEVELS]

    return Verdict(
        method, statistic, bridge.escape(statistic), critical, series.candidates.values, process
    )


def least_squares(series: Series) -> tuple[np.ndarray, float]:
    """The published process U_n, and the least-squares location."""
    outcome, total, below = series.outcome, series.observations, series.below
    y = series.family.observed(outcome) / outcome.trials
    mean = float(np.sum(outcome.counts * y)) / total
    sums = series.cumulative(y - mean)
    scaled = sums * np.sqrt(total / (below * (total - below)))
    best = int(np.argmax(np.abs(scaled) >= np.abs(scaled).max() * (1 - 1e-12)))
    alpha, beta = mean + sums[best] / below[best], mean - sums[best] / (total - below[best])
    fitted = np.where(np.arange(y.size) < series.ends[best], alpha, beta)
    sigma = np.sqrt(np.sum(outcome.counts * (y - fitted) ** 2) / total)
    return scaled / max(sigma, 1e-15 * abs(scaled[best]), 1e-300), float(
        series.candidates.stops[best]
    )


def asymptotic(series: Series, process: np.ndarray) -> Verdict:
    return _by_recursion(
        series, "asymptotic", process, bridge_times(series.below / series.observations)
    )


def multiplier(series: Series, process: np.ndarray, sampling: Sampling) -> Verdict:
    """The published bootstrap. The multipliers between two candidates sum to one normal draw."""
    fractions = series.below / series.observations
    sd = np.sqrt(np.diff(fractions, prepend=0.0, append=1.0))
    scale = 1 / np.sqrt(fractions * (1 - fractions))

    def sample(rng: np.random.Generator, count: int) -> np.ndarray:
        walks = np.cumsum(rng.standard_normal((count, sd.size)) * sd, axis=1)
        return (np.abs(walks[:, :-1] - fractions * walks[:, -1:]) * scale).max(axis=1)

    statistic = float(np.abs(process).max())
    size = batch_size(sd.size)
    p_value, critical, draws = sampling.run(sample, statistic, size, 9_999, stop_early=False)
    return Verdict(
        "multiplier", statistic, p_value, critical, series.candidates.values, process, draws
    )


def binary(null: Null) -> Verdict:
    """The signed root of the likelihood ratio."""
    series = null.series
    process = np.copysign(np.sqrt(2 * null.two_means_gain), series.cumulative(null.residual))
    rows, events = series.observations, float(np.sum(series.outcome.counts * series.outcome.y))
    if not lattice.is_affordable(rows, events):
        return _by_recursion(series, "recursion", process, bridge_times(series.below / rows))

    def tail(statistic: float) -> float:
        return lattice.exact_tail(series.below, rows, events, statistic**2 / 2)

    def critical(level: float) -> float:
        low, high = 0.5, 4.6
        for _ in range(10):
            middle = (low + high) / 2
            low, high = (middle, high) if tail(middle) > level else (low, middle)
        return high

    statistic = float(np.abs(process).max())
    return Verdict(
        "exact",
        statistic,
        tail(statistic),
        lambda: [critical(each) for each in LEVELS],
        series.candidates.values,
        process,
    )


def continuous(null: Null, sampling: Sampling) -> Verdict:
    """The difference of means over a standard error that lets the two sides' variances differ."""
    series, residual = null.series, null.residual
    below, total = series.below, series.observations
    process, lower = series.cumulative(residual), series.cumulative(residual**2)

    def variance(part: slice) -> np.ndarray:
        fractions = below[part] / total
        return (1 - fractions) ** 2 * lower[part] + fractions**2 * (-2 * null.loglik - lower[part])

    for part in spans(below.size):  # In pieces that the cache holds.
        process[part] /= np.sqrt(variance(part))
    statistic = float(np.abs(process).max())
    if total > _MOST_PERMUTED or is_beyond_doubt(
        total, below.size * special.chdtrc(1, statistic**2)
    ):
        times = bridge_times(below / total)

        def elapsed(part: slice) -> float:
            """The process forgets its past as fast as new variance enters it."""
            fractions, rate = below[part] / total, np.diff(lower[part]) / np.diff(below[part])
            share = fractions * (1 - fractions) / variance(part)
            return float(np.diff(times[part]) @ (rate * share[1:])) * total

        # Heavy tails make single rows' variances erratic, so they are pooled in blocks.
        edges = np.unique(np.linspace(0, times.size - 1, 41).astype(np.int64))
        blocks = [slice(first, last + 1) for first, last in pairwise(edges)]
        pooled = np.interp(times, times[edges], np.cumsum([0.0, *map(elapsed, blocks)]))
        return _by_recursion(series, "recursion", process, pooled)

    values, cuts = residual[spelled_out(series, residual)], series.below.astype(np.int64)
    spread = spreads(values, cuts)
    standard = values / spread - np.mean(values / spread)

    def sample(rng: np.random.Generator, count: int) -> np.ndarray:
        return step_maxima(rng, count, standard, spread, cuts)

    if total <= MOST_SKEWED_ROWS:
        cut = int(cuts[np.argmax(np.abs(process))])
        step = (np.arange(values.size) < cut) - cut / values.size
        process = allowing_for_skew(process, values, step[None], [cut])
        statistic = float(np.abs(process).max())
    p_value, critical, draws = sampling.run(sample, statistic, batch_size(values.size), 9_999)
    return Verdict(
        "permutation", statistic, p_value, critical, series.candidates.values, process, draws
    )
