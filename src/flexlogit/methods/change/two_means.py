"""Tests for a step when the null model is a single mean."""

import numpy as np

from flexlogit.engine.jit import helper, kernel
from flexlogit.methods.change import lattice
from flexlogit.methods.change.bridge import Bridge, bridge_times
from flexlogit.methods.change.null import Null
from flexlogit.methods.change.resampling import LEVELS, Sampling, Verdict, batch_size, spelled_out
from flexlogit.methods.change.series import Series
from flexlogit.methods.change.spread import spreads

_MOST_PERMUTED = 10_000


def _by_recursion(series: Series, method: str, process: np.ndarray, times: np.ndarray) -> Verdict:
    bridge, statistic = Bridge.on(times), float(np.abs(process).max())

    def critical() -> list[float]:
        return [bridge.critical(level) for level in LEVELS]

    return Verdict(method, statistic, bridge.escape(statistic), critical, series.ends, process)


def least_squares(series: Series) -> tuple[np.ndarray, float]:
    """The published process U_n, and the least-squares location."""
    outcome, total, below = series.outcome, series.observations, series.below
    y = outcome.y / outcome.trials
    mean = float(np.sum(outcome.counts * y)) / total
    sums = series.cumulative(y - mean)
    scaled = sums * np.sqrt(total / (below * (total - below)))
    best = int(np.argmax(np.abs(scaled) >= np.abs(scaled).max() * (1 - 1e-12)))
    alpha, beta = mean + sums[best] / below[best], mean - sums[best] / (total - below[best])
    fitted = np.where(np.arange(y.size) < series.ends[best], alpha, beta)
    sigma = np.sqrt(np.sum(outcome.counts * (y - fitted) ** 2) / total)
    return scaled / max(sigma, 1e-15 * abs(scaled[best]), 1e-300), float(series.stops[best])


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
    return Verdict("multiplier", statistic, p_value, critical, series.ends, process, draws)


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
        series.ends,
        process,
    )


def continuous(null: Null, sampling: Sampling) -> Verdict:
    """The difference of means over a standard error that lets the two sides' variances differ."""
    series, residual = null.series, null.residual
    fractions, squares = series.below / series.observations, residual**2
    lower = series.cumulative(squares)
    variance = (1 - fractions) ** 2 * lower + fractions**2 * (-2 * null.loglik - lower)
    process = series.cumulative(residual) / np.sqrt(variance)
    if series.observations > _MOST_PERMUTED:
        # The process forgets its past as fast as new variance enters it.
        times = bridge_times(fractions)
        rate = np.diff(lower) / np.diff(series.below) * series.observations
        steps = np.diff(times) * rate * (fractions * (1 - fractions) / variance)[1:]
        # Heavy tails make single rows' variances erratic, so they are pooled in blocks.
        edges = np.unique(np.linspace(0, steps.size, 41).astype(np.int64))
        pooled = np.interp(times, times[edges], np.append(0.0, np.cumsum(steps))[edges])
        return _by_recursion(series, "recursion", process, pooled)

    values, cuts = residual[spelled_out(series, residual)], series.below.astype(np.int64)
    spread = spreads(values, cuts)
    standard = values / spread - np.mean(values / spread)

    def sample(rng: np.random.Generator, count: int) -> np.ndarray:
        maxima = np.empty(count)
        _shuffled_maxima(
            standard.copy(), spread, cuts, rng.integers(2**63, dtype=np.uint64), maxima
        )
        return maxima

    statistic = float(np.abs(process).max())
    p_value, critical, draws = sampling.run(sample, statistic, batch_size(values.size), 9_999)
    return Verdict("permutation", statistic, p_value, critical, series.ends, process, draws)


@helper
def _split_mix(state: np.uint64) -> np.uint64:
    """Steele, Lea and Flood's generator, several times quicker here than a call to NumPy's."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@kernel
def _shuffled_maxima(
    values: np.ndarray, spread: np.ndarray, cuts: np.ndarray, state: np.uint64, maxima: np.ndarray
) -> None:
    count = values.size
    sums, squares = np.zeros(count), np.zeros(count)
    for draw in range(maxima.size):
        total = total_squares = 0.0
        for i in range(count):
            state += np.uint64(0x9E3779B97F4A7C15)
            other = np.uint64(i) + (
                ((_split_mix(state) >> np.uint64(20)) * np.uint64(count - i)) >> np.uint64(44)
            )
            values[i], values[other] = values[other], values[i]
            value = values[i] * spread[i]
            total += value
            total_squares += value * value
            sums[i], squares[i] = total, total_squares
        mean, largest = total / count, 0.0
        for cut in cuts:
            last, share = np.uint64(cut - 1), cut * (1.0 / count)
            excess = sums[last] - cut * mean
            lower = squares[last] - mean * (sums[last] + excess)
            upper = total_squares - total * mean - lower
            variance = (1.0 - share) ** 2 * lower + share**2 * upper
            if excess * excess > largest * variance:
                largest = excess * excess / variance
        maxima[draw] = np.sqrt(largest)
