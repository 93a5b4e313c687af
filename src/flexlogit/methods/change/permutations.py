"""Random permutations in compiled loops, several times quicker than calls to NumPy's generator."""

import numpy as np

from flexlogit.engine.jit import helper, kernel

_STRIDE = np.uint64(0x9E3779B97F4A7C15)


def random_orders(rng: np.random.Generator, count: int, size: int) -> np.ndarray:
    """`count` permutations of range(size), one to a row."""
    orders = np.tile(np.arange(size), (count, 1))
    _shuffle_each(orders, rng.integers(2**63, dtype=np.uint64))
    return orders


def step_maxima(
    rng: np.random.Generator, count: int, values: np.ndarray, spread: np.ndarray, cuts: np.ndarray
) -> np.ndarray:
    """For each shuffle of `values`, scaled by `spread`: the largest studentised step at a cut."""
    maxima = np.empty(count)
    _step_maxima(values.copy(), spread, cuts, rng.integers(2**63, dtype=np.uint64), maxima)
    return maxima


@helper
def _partner(state: np.uint64, place: int, size: int) -> np.uint64:
    """A place from `place` on, by Steele, Lea and Flood's generator. Sizes stay under 2**20."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    fraction = (state ^ (state >> np.uint64(31))) >> np.uint64(20)
    return np.uint64(place) + ((fraction * np.uint64(size - place)) >> np.uint64(44))


@kernel
def _shuffle_each(orders: np.ndarray, state: np.uint64) -> None:
    for order in orders:
        for i in range(order.size):
            state += _STRIDE
            other = _partner(state, i, order.size)
            order[i], order[other] = order[other], order[i]


@kernel
def _step_maxima(
    values: np.ndarray, spread: np.ndarray, cuts: np.ndarray, state: np.uint64, maxima: np.ndarray
) -> None:
    count = values.size
    sums, squares = np.zeros(count), np.zeros(count)
    for draw in range(maxima.size):
        total = total_squares = 0.0
        for i in range(count):
            state += _STRIDE
            other = _partner(state, i, count)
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
