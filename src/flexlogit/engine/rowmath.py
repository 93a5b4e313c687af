"""Compiled arithmetic on blocks of rows, shared by every method's kernels.

exp and log are written out because calls to the C library keep a loop from being vectorised.
Both are accurate to a unit or two in the last place.
"""

import math

import numpy as np

from flexlogit.engine.jit import helper, kernel, summing
from flexlogit.engine.simd import bits_of_float, call, float_from_bits

# A family reaches compiled code as one array: the addresses of its routines; the range of eta, and
# the stiffness of the wall at each end; whether weights are expected ones; the values at which
# measurements are censored; its extra parameters.
ROWS, EXTRA_ROWS, INVERSE, DENSITY, LOW, HIGH, LOW_WALL, HIGH_WALL = range(8)
IS_EXPECTED, FLOOR, CEILING, EXTRA_COUNT, EXTRAS = range(8, 13)
BLOCK = 512  # Rows whose working arrays stay in the fastest caches.

_LN2 = math.log(2)
_LN2_HIGH, _LN2_LOW = 6.93147180369123816490e-01, 1.90821492927058770002e-10
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(13, -1, -1))
_ATANH_SERIES = tuple(2 / power for power in range(19, 0, -2))
_ROUNDER = 1.5 * 2.0**52
_MANTISSA = (1 << 52) - 1
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD


def packed(values: np.ndarray) -> np.ndarray:
    """The one array layout that kernels are compiled for."""
    flags = values.flags
    if flags.c_contiguous and flags.writeable and values.dtype == np.float64:
        return values
    return np.array(values, dtype=np.float64, order="C")


@helper
def polynomial(series: tuple[float, ...], x: float) -> float:
    """An even number of terms, highest first. Taken in pairs, they wait less for each other."""
    square, total = x * x, series[0] * x + series[1]
    for term in range(2, len(series), 2):
        total = total * square + (series[term] * x + series[term + 1])
    return total


@helper
def exp(x: float) -> float:
    """exp(x) with x held within ±300, so that products of results neither overflow nor vanish."""
    x = -300.0 if x < -300.0 else x
    x = 300.0 if x > 300.0 else x
    shifted = x * (1 / _LN2) + _ROUNDER
    twos = shifted - _ROUNDER
    rest = x - twos * _LN2_HIGH - twos * _LN2_LOW
    return polynomial(_EXP_SERIES, rest) * float_from_bits((bits_of_float(shifted) + 1023) << 52)


@helper
def log1p(x: float) -> float:
    """log(1 + x) for finite x >= 0."""
    bits = bits_of_float(1.0 + x) - _SQRT_HALF_BITS
    twos = bits >> 52
    rest = x if twos == 0 else float_from_bits((bits & _MANTISSA) + _SQRT_HALF_BITS) - 1.0
    ratio = rest / (2.0 + rest)
    return polynomial(_ATANH_SERIES, ratio * ratio) * ratio + twos * _LN2


@helper
def log(x: float) -> float:
    """log(x) for finite x, taken to be at least 1e-300."""
    bits = bits_of_float(x if x > 1e-300 else 1e-300) - _SQRT_HALF_BITS
    rest = float_from_bits((bits & _MANTISSA) + _SQRT_HALF_BITS) - 1.0
    ratio = rest / (2.0 + rest)
    return polynomial(_ATANH_SERIES, ratio * ratio) * ratio + (bits >> 52) * _LN2


@helper
def family_rows(
    family: np.ndarray,
    eta: np.ndarray,
    y: np.ndarray,
    trials: np.ndarray,
    loglik: np.ndarray,
    score: np.ndarray,
    weight: np.ndarray,
) -> None:
    """Each row's log-likelihood less its constant, its slope in eta, and minus its curvature."""
    call(family[ROWS], (y.size, family, eta, y, trials, loglik, score, weight))


@helper
def fill(into: np.ndarray, value: float, size: int) -> None:
    for i in range(size):
        into[i] = value


@helper
def copy(into: np.ndarray, source: np.ndarray, size: int) -> None:
    for i in range(size):
        into[i] = source[i]


@helper
def multiply(into: np.ndarray, left: np.ndarray, right: np.ndarray, size: int) -> None:
    for i in range(size):
        into[i] = left[i] * right[i]


@helper
def add_multiple(into: np.ndarray, factor: float, source: np.ndarray, size: int) -> None:
    for i in range(size):
        into[i] += factor * source[i]


@summing
def dot(left: np.ndarray, right: np.ndarray, size: int) -> float:
    total = 0.0
    for i in range(size):
        total += left[i] * right[i]
    return total


@summing
def add_gram(into: np.ndarray, x: np.ndarray, weights: np.ndarray, count: int, rows: int) -> None:
    """into[a, b] += (x[a] * weights * x[b])[:rows].sum() for a <= b < count.

    Works on tiles of 2 by 4, so `into` and `x` need room for `count` rounded up to 4.
    Entries below the diagonal or past `count` are left as rubbish.
    """
    for a in range(0, count, 2):
        for b in range(a - a % 4, count, 4):
            s0 = s1 = s2 = s3 = t0 = t1 = t2 = t3 = 0.0
            for i in range(rows):
                first, second = x[a, i] * weights[i], x[a + 1, i] * weights[i]
                r0, r1, r2, r3 = x[b, i], x[b + 1, i], x[b + 2, i], x[b + 3, i]
                s0 += first * r0
                s1 += first * r1
                s2 += first * r2
                s3 += first * r3
                t0 += second * r0
                t1 += second * r1
                t2 += second * r2
                t3 += second * r3
            into[a, b] += s0
            into[a, b + 1] += s1
            into[a, b + 2] += s2
            into[a, b + 3] += s3
            into[a + 1, b] += t0
            into[a + 1, b + 1] += t1
            into[a + 1, b + 2] += t2
            into[a + 1, b + 3] += t3


@kernel
def scratch(rows: int, columns: int) -> np.ndarray:
    """Zeros that start on a cache line, since a vector across two lines is twice as slow."""
    spare = np.zeros(rows * columns + 8)
    start = -(np.int64(spare.ctypes.data) // 8) % 8
    return spare[start : start + rows * columns].reshape(rows, columns)


@helper
def tiled(count: int) -> int:
    """The room that `add_gram` needs for `count` columns."""
    return (count + 3) // 4 * 4
