"""Distributions of measurements. Their extra parameter is log σ, where σ² is the dispersion."""

import math
from typing import ClassVar

import numpy as np
from scipy import special

from flexlogit.engine.jit import Pointer, Routine
from flexlogit.engine.rowmath import EXTRAS, ROWS, dot, exp, log
from flexlogit.engine.simd import call
from flexlogit.families.distribution import Distribution
from flexlogit.families.outcome import Outcome


@Routine
def _least_squares_rows(
    n: int,
    family: Pointer,
    eta: Pointer,
    y: Pointer,
    trials: Pointer,
    loglik: Pointer,
    score: Pointer,
    weight: Pointer,
) -> None:
    log_sigma = family[EXTRAS]
    precision = exp(-2.0 * log_sigma)
    for i in range(n):
        error = y[i] - eta[i]
        loglik[i] = -0.5 * precision * error * error - log_sigma
        score[i], weight[i] = precision * error, precision


@Routine
def _gaussian(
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
    log_sigma = family[EXTRAS]
    precision = exp(-2.0 * log_sigma)
    for i in range(n):
        error = y[i] - mean[i]
        loglik[i] = -0.5 * precision * error * error - log_sigma
        score[i], observed[i], expected[i] = precision * error, precision, precision


@Routine
def _gaussian_scale(
    n: int,
    family: Pointer,
    eta: Pointer,
    y: Pointer,
    trials: Pointer,
    stride: int,
    scores: Pointer,
    across: Pointer,
    shares: Pointer,
    curvature: Pointer,
) -> None:
    """With z² = (y − μ)²/σ², the slope in log σ is z² − 1 and minus the curvature is 2z²."""
    squares, log_sigma = np.empty(n), family[EXTRAS]
    call(family[ROWS], (n, family, eta, y, trials, scores, across, squares))
    for i in range(n):
        squares[i] = -2.0 * (scores[i] + log_sigma)
        scores[i], across[i] = squares[i] - 1.0, 2.0 * across[i]
    curvature[0] += 2.0 * dot(squares, shares, n)


class Gaussian(Distribution):
    overdispersed: ClassVar[str | None] = "skewed_t"
    canonical_rows: ClassVar[Routine | None]
    name, default_link, extra_name = "gaussian", "identity", "sigma"
    density, canonical_rows, extra_rows = _gaussian, _least_squares_rows, _gaussian_scale
    support, has_scale = "measurements", True

    def shown(self, extras: np.ndarray) -> np.ndarray:
        return np.exp(extras)

    def constant(self, outcome: Outcome) -> float:
        return -0.5 * float(np.log(2 * np.pi) * outcome.counts.sum())

    def best_scale(self, deviance: np.ndarray, rows: float) -> tuple[np.ndarray, np.ndarray]:
        log_sigma = 0.5 * np.log(np.maximum(deviance, 1e-300) / rows)
        return log_sigma, -rows * (log_sigma + 0.5)

    def draw(
        self, rng: np.random.Generator, mean: np.ndarray, trials: np.ndarray, extra: np.ndarray
    ) -> np.ndarray:
        return rng.normal(mean, np.exp(extra))


@Routine
def _gamma(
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
    shape = exp(-2.0 * family[EXTRAS])
    level = shape * log(shape) - shape - math.lgamma(shape) + 1.0
    if shape > 1e4:  # By Stirling's series, since those terms cancel.
        level = 0.5 * log(shape / (2.0 * math.pi)) - 1.0 / (12.0 * shape) + 1.0
    for i in range(n):
        ratio = y[i] / mean[i]
        loglik[i] = shape * (log(ratio) - (ratio - 1.0)) + level
    for i in range(n):
        ratio, expected[i] = y[i] / mean[i], shape / mean[i] / mean[i]
        score[i], observed[i] = shape * (ratio - 1.0) / mean[i], expected[i] * (2.0 * ratio - 1.0)


class Gamma(Distribution):
    """Of variance μ²/ν, with the shape ν = 1/σ²."""

    name, default_link, extra_name = "gamma", "log", "shape"
    density = _gamma
    means, support, has_scale = (0, math.inf), "measurements", True

    def shown(self, extras: np.ndarray) -> np.ndarray:
        return np.exp(-2 * extras)

    def constant(self, outcome: Outcome) -> float:
        return -float(np.sum(outcome.counts * (np.log(outcome.y) + 1)))

    def best_scale(self, deviance: np.ndarray, rows: float) -> tuple[np.ndarray, np.ndarray]:
        """The shape solves log ν − ψ(ν) = s. Minka's (2002) start is within 1.5% of it."""
        s = np.maximum(deviance / (2 * rows), 1e-10)
        shape = (3 - s + np.sqrt((s - 3) ** 2 + 24 * s)) / (12 * s)
        for _ in range(4):
            slope = 1 / shape - special.polygamma(1, shape)
            step = (np.log(shape) - special.digamma(shape) - s) / np.minimum(slope, -1e-300)
            shape = shape - np.where(shape < 1e4, step, 0.0)
        level = shape * np.log(shape) - shape - special.gammaln(shape) + 1
        return -0.5 * np.log(shape), rows * (level - shape * s)

    def draw(
        self, rng: np.random.Generator, mean: np.ndarray, trials: np.ndarray, extra: np.ndarray
    ) -> np.ndarray:
        shape = self.shown(extra)
        return np.maximum(rng.gamma(shape, mean / shape), 1e-100 * mean)
