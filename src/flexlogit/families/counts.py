"""Distributions of successes and of counts.

The over-dispersed ones have the extra parameter σ, with θ or φ = 1/σ². The likelihood is then even
in σ, so that no over-dispersion at all is an ordinary maximum, at 0.
"""

import math
from typing import Any, ClassVar

import numpy as np
from scipy import special

from flexlogit.engine.jit import Pointer, Routine, allocating, helper
from flexlogit.engine.rowmath import EXTRAS, exp, log, log1p
from flexlogit.families.distribution import Belief, Distribution
from flexlogit.families.outcome import Outcome


@Routine
def _logistic_rows(
    n: int,
    family: Pointer,
    eta: Pointer,
    y: Pointer,
    trials: Pointer,
    loglik: Pointer,
    score: Pointer,
    weight: Pointer,
) -> None:
    # Three short loops overlap more of their rows' work than one long loop would.
    for i in range(n):
        weight[i] = exp(-abs(eta[i]))
    for i in range(n):
        loglik[i] = log1p(weight[i])
    for i in range(n):
        odds = weight[i]
        likelier = 1.0 / (1.0 + odds)
        rarer = odds * likelier
        # Counting the rarer outcome keeps every digit when probabilities near 0 or 1.
        high = eta[i] > 0.0
        surprises = trials[i] - y[i] if high else y[i]
        excess = surprises - trials[i] * rarer
        loglik[i] = -surprises * abs(eta[i]) - trials[i] * loglik[i]
        score[i] = -excess if high else excess
        weight[i] = trials[i] * likelier * rarer


@Routine
def _binomial(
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
    for i in range(n):
        score[i] = log(mean[i])
    for i in range(n):
        observed[i] = log(rest[i])
    for i in range(n):
        loglik[i] = y[i] * score[i] + (trials[i] - y[i]) * observed[i]
    for i in range(n):
        expected[i] = 1.0 / (mean[i] * rest[i])
    for i in range(n):
        up, down = expected[i] * rest[i], expected[i] * mean[i]
        score[i] = y[i] * up - (trials[i] - y[i]) * down
        observed[i] = y[i] * up * up + (trials[i] - y[i]) * down * down
    for i in range(n):
        expected[i] *= trials[i]


class Binomial(Distribution):
    overdispersed: ClassVar[str | None]
    canonical_rows: ClassVar[Routine | None]
    variance: ClassVar[Belief]
    name, default_link, overdispersed = "binomial", "logit", "beta_binomial"
    density, canonical_rows = _binomial, _logistic_rows
    means, mean_name, support, variance = (0, 1), "probability", "successes", "tested"

    def constant(self, outcome: Outcome) -> float:
        several = np.flatnonzero(outcome.trials > 1)
        y, trials = outcome.y[several], outcome.trials[several]
        ways = special.gammaln(trials + 1) - special.gammaln(y + 1)
        return float(outcome.counts[several] @ (ways - special.gammaln(trials - y + 1)))

    def skewness(self, mean: np.ndarray) -> np.ndarray:
        return (1 - 2 * mean) / np.maximum(mean * (1 - mean), 1e-300)

    def draw(
        self, rng: np.random.Generator, mean: np.ndarray, trials: np.ndarray, extra: np.ndarray
    ) -> np.ndarray:
        return rng.binomial(trials.astype(np.int64, order="C"), mean).astype(float)


@Routine
def _log_linear_rows(
    n: int,
    family: Pointer,
    eta: Pointer,
    y: Pointer,
    trials: Pointer,
    loglik: Pointer,
    score: Pointer,
    weight: Pointer,
) -> None:
    for i in range(n):
        mean = exp(eta[i])
        loglik[i], score[i], weight[i] = y[i] * eta[i] - mean, y[i] - mean, mean


@Routine
def _poisson(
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
    for i in range(n):
        loglik[i] = y[i] * log(mean[i]) - mean[i]
    for i in range(n):
        expected[i] = 1.0 / mean[i]
        score[i], observed[i] = y[i] * expected[i] - 1.0, y[i] * expected[i] * expected[i]


class Poisson(Distribution):
    support: ClassVar[Any]
    overdispersed: ClassVar[str | None]
    canonical_rows: ClassVar[Routine | None]
    variance: ClassVar[Belief]
    name, default_link, overdispersed = "poisson", "log", "negative_binomial"
    density, canonical_rows = _poisson, _log_linear_rows
    means, mean_name, support, variance = (0, math.inf), "rate", "counts", "tested"

    def constant(self, outcome: Outcome) -> float:
        return -float(np.sum(outcome.counts * special.gammaln(outcome.y + 1)))

    def skewness(self, mean: np.ndarray) -> np.ndarray:
        return 1 / np.maximum(mean, 1e-300)

    def draw(
        self, rng: np.random.Generator, mean: np.ndarray, trials: np.ndarray, extra: np.ndarray
    ) -> np.ndarray:
        return rng.poisson(np.minimum(mean, 1e17)).astype(float)


@helper
def _stirling(x: float) -> tuple[float, float, float]:
    """What Stirling's leading terms leave of log Γ(x), with two derivatives, for x ≥ 8."""
    v = 1.0 / x
    s = v * v
    return (
        v * (1 / 12 - s * (1 / 360 - s * (1 / 1260 - s * (1 / 1680 - s / 1188)))),
        -s * (1 / 12 - s * (1 / 120 - s * (1 / 252 - s * (1 / 240 - s / 132)))),
        s * v * (1 / 6 - s * (1 / 30 - s * (1 / 42 - s * (1 / 30 - s * 5 / 66)))),
    )


@helper
def _shift(x: float) -> tuple[float, float, float]:
    """Γ(x + 8) / Γ(x), and its log's slope and minus its curvature."""
    value, slope, bend = x, 1.0, 0.0
    for j in range(1, 8):
        value, slope, bend = value * (x + j), slope * (x + j) + value, bend * (x + j) + 2.0 * slope
    inverse = 1.0 / value
    return value, slope * inverse, (slope * inverse) ** 2 - bend * inverse


@allocating
def _rising(n: int, a: Pointer, count: Pointer) -> np.ndarray:
    """log(Γ(a + count) / (Γ(a) a^count)), and ψ(a + count) − ψ(a) with minus its slope in a.

    A difference of log gammas would be rounding error for the large a of slight over-dispersion.
    The loops are short and have no branches, so that they are vectorised.
    """
    out = np.empty((4, n))
    value, first, second, growth = out[0], out[1], out[2], out[3]
    for i in range(n):
        x = a[i] if a[i] > 1e-100 else 1e-100
        (low, low1, low2), (top, top1, top2) = _shift(x), _shift(x + count[i])
        value[i], first[i], second[i] = low / top, low1 - top1, low2 - top2
    for i in range(n):
        value[i] = log(value[i]) + count[i] * log1p(8.0 / (a[i] if a[i] > 1e-100 else 1e-100))
    for i in range(n):
        growth[i] = log1p(count[i] / (a[i] + 8.0))
    for i in range(n):
        x, end = a[i] + 8.0, a[i] + 8.0 + count[i]
        (top, top1, top2), (low, low1, low2), both = _stirling(end), _stirling(x), 1.0 / (x * end)
        value[i] += (end - 0.5) * growth[i] - count[i] + top - low
        first[i] += growth[i] + 0.5 * count[i] * both + top1 - low1
        second[i] += count[i] * both * (1.0 + 0.5 * (x + end) * both) + low2 - top2
    return out


@helper
def _size(sigma: float) -> float:
    return 1.0 / (sigma * sigma + 1e-20)


@Routine
def _negative_binomial(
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
    theta = _size(family[EXTRAS])
    for i in range(n):
        loglik[i] = y[i] * log(mean[i]) - (y[i] + theta) * log1p(mean[i] / theta)
    for i in range(n):
        score[i] = theta
    rising = _rising(n, score, y)[0]
    for i in range(n):
        loglik[i] += rising[i]
    for i in range(n):
        expected[i] = theta / (mean[i] * (theta + mean[i]))
        score[i] = (y[i] - mean[i]) * expected[i]
        observed[i] = y[i] / mean[i] / mean[i] - (y[i] + theta) / (theta + mean[i]) ** 2


class NegativeBinomial(Poisson):
    """Of variance μ + μ²/θ."""

    name, extra_name, overdispersed = "negative_binomial", "theta", None
    density, canonical_rows, variance = _negative_binomial, None, "estimated"

    def shown(self, extras: np.ndarray) -> np.ndarray:
        return 1 / (extras**2 + 1e-20)

    def draw(
        self, rng: np.random.Generator, mean: np.ndarray, trials: np.ndarray, extra: np.ndarray
    ) -> np.ndarray:
        theta = self.shown(extra)
        return super().draw(rng, rng.gamma(theta, mean / theta), trials, extra)


@Routine
def _beta_binomial(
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
    phi = _size(family[EXTRAS])
    for i in range(n):
        score[i] = mean[i] * phi
    up = _rising(n, score, y)
    for i in range(n):
        score[i], observed[i] = rest[i] * phi, trials[i] - y[i]
    down = _rising(n, score, observed)
    for i in range(n):
        score[i] = phi
    whole = _rising(n, score, trials)
    for i in range(n):
        loglik[i] = y[i] * log(mean[i]) + observed[i] * log(rest[i])
    for i in range(n):
        loglik[i] += up[0, i] + down[0, i] - whole[0, i]
        score[i], observed[i] = phi * (up[1, i] - down[1, i]), phi * phi * (up[2, i] + down[2, i])
        # That of the quasi-likelihood, since the exact one has no closed form.
        expected[i] = trials[i] * (phi + 1.0) / (mean[i] * rest[i] * (phi + trials[i]))


class BetaBinomial(Binomial):
    """Each row's probability is drawn from Beta(μφ, (1 − μ)φ)."""

    name, extra_name, overdispersed = "beta_binomial", "phi", None
    density, canonical_rows, variance, needs_trials = _beta_binomial, None, "estimated", True
    has_expected_weights = False

    def shown(self, extras: np.ndarray) -> np.ndarray:
        return 1 / (extras**2 + 1e-20)

    def draw(
        self, rng: np.random.Generator, mean: np.ndarray, trials: np.ndarray, extra: np.ndarray
    ) -> np.ndarray:
        phi = self.shown(extra)
        chance = rng.beta(mean * phi + 1e-300, (1 - mean) * phi + 1e-300)
        return super().draw(rng, chance, trials, extra)
