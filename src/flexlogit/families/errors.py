"""Errors that a mixture may take in place of normal ones: skewed and heavy-tailed, or censored."""

import math

import numpy as np
from scipy import special

from flexlogit.engine.jit import Pointer, Routine
from flexlogit.engine.rowmath import CEILING, EXTRAS, FLOOR, IS_EXPECTED, exp, log, log1p
from flexlogit.families.continuous import Gaussian
from flexlogit.families.distribution import Distribution

_MOST_SKEW = 2.5  # A sharper edge would find rows that line up by chance.
_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


@Routine
def _skewed_t_rows(
    n: int,
    family: Pointer,
    eta: Pointer,
    y: Pointer,
    trials: Pointer,
    loglik: Pointer,
    score: Pointer,
    weight: Pointer,
) -> None:
    """For the identity link. The observed weight is negative in the tails."""
    log_sigma, tail = family[EXTRAS], family[EXTRAS + 2]
    skew = _MOST_SKEW ** math.tanh(family[EXTRAS + 1])
    df, precision = 2.0 + 1.0 / (tail * tail + 1e-12), exp(-log_sigma)
    peak = -0.25 / df + 1.0 / (24.0 * df**3)  # Its log, over the normal's.
    if df < 200.0:
        peak = math.lgamma(0.5 * df + 0.5) - math.lgamma(0.5 * df) - 0.5 * log(0.5 * df)
    shift = 2.0 * exp(peak - _LOG_ROOT_TWO_PI) * df / (df - 1.0) * (skew - 1.0 / skew)
    level = peak - log_sigma - log(0.5 * (skew + 1.0 / skew))
    above, below = 1.0 / (skew * skew * df), skew * skew / df
    for i in range(n):
        z = (y[i] - eta[i]) * precision + shift
        stretch = above if z > 0.0 else below
        loglik[i] = stretch * z * z
        damped = 1.0 / (1.0 + loglik[i])
        bend = (df + 1.0) * precision * stretch * damped
        score[i], weight[i] = bend * z, bend * precision * (1.0 - loglik[i]) * damped
    for i in range(n):
        loglik[i] = level - 0.5 * (df + 1.0) * log1p(loglik[i])
    for i in range(n if family[IS_EXPECTED] else 0):
        weight[i] = precision * precision * (df + 1.0) / (df + 3.0)


class SkewedT(Gaussian):
    """Student's t, stretched by γ above its mode and 1/γ below (Fernández and Steel, 1998), and
    moved to have the mean μ. The extra parameters are log σ, a and s, with log γ ∝ tanh a and
    2 + 1/s² degrees of freedom. So normal errors are an ordinary maximum, at 0.
    """

    name, is_offered, overdispersed = "skewed_t", False, None
    rows, canonical_rows, extra_rows = _skewed_t_rows, None, Distribution.extra_rows

    def extra_count(self, levels: int) -> int:
        return 3

    def described(self, extras: np.ndarray) -> dict[str, np.ndarray]:
        shape = {
            "skew": _MOST_SKEW ** np.tanh(extras[..., 1]),
            "df": 2 + 1 / (extras[..., 2] ** 2 + 1e-12),
        }
        return super().described(extras) | shape


@Routine
def _censored(
    n: int,
    family: Pointer,
    y: Pointer,
    trials: Pointer,
    mean: Pointer,
    rest: Pointer,
    loglik: Pointer,
    score: Pointer,
    observed: Pointer,
    expected: Pointer,
) -> None:
    """A row at a limit has the chance Φ(z), whose log has the slope r and curvature −r(r + z)."""
    log_sigma = family[EXTRAS]
    precision = exp(-log_sigma)
    for i in range(n):
        z = (y[i] - mean[i]) * precision
        loglik[i], score[i] = -0.5 * z * z - log_sigma, precision * z
        observed[i] = expected[i] = precision * precision
    for i in range(n):
        if not family[FLOOR] < y[i] < family[CEILING]:
            side = 1.0 if y[i] <= family[FLOOR] else -1.0
            z = side * (y[i] - mean[i]) * precision
            if z > -30.0:
                loglik[i] = math.log(0.5 * math.erfc(-z / math.sqrt(2.0))) + _LOG_ROOT_TWO_PI
                ratio = exp(-0.5 * z * z - loglik[i])
            else:
                ratio = -z - 1.0 / z + 2.0 / z**3
                loglik[i] = -0.5 * z * z - log(ratio)
            score[i] = -side * precision * ratio
            observed[i] = expected[i] = observed[i] * min(max(ratio * (ratio + z), 0.0), 1.0)


class Censored(Gaussian):
    """Tobin's (1958) model: a normal measurement, recorded at a limit whenever it lies beyond."""

    name, is_offered, overdispersed = "censored", False, None
    density, canonical_rows, extra_rows = _censored, None, Distribution.extra_rows


def censored_mean(
    centre: np.ndarray, sigma: float, limits: tuple[float, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """And its slope in the centre, which is the chance of lying between the limits."""
    mean, slope = centre, np.ones(np.shape(centre))
    for side, limit in zip((1, -1), limits, strict=True):
        if math.isfinite(limit):
            z = side * (limit - centre) / sigma
            beyond = special.ndtr(z)
            mean = mean + side * sigma * (z * beyond + np.exp(-z * z / 2 - _LOG_ROOT_TWO_PI))
            slope = slope - beyond
    return mean, slope
