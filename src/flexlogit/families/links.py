"""Links. A new one is a routine and a record here, and every verb then has it.

A link's routine takes eta to the mean μ, to 1 − μ with all its digits, and to μ′ and μ″.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from flexlogit.engine.jit import Pointer, Routine
from flexlogit.engine.rowmath import exp, polynomial


@dataclass(frozen=True)
class Link:
    name: str
    function: Callable[[np.ndarray], np.ndarray]  # From the mean to eta.
    inverse: Routine
    means: tuple[float, float]  # The range of the mean.
    limits: tuple[float, float]  # Of eta. Beyond them the mean's powers would overflow.
    scale_name: str  # What eta is called; {} stands for the mean's name.
    ratio_name: str | None = None  # What exp(coefficient) is called, likewise.
    # Averaging over normal effects of variance v shrinks eta by about √(1 + attenuation × v).
    attenuation: float = 0.0
    latent_variance: float | None = None  # Of the distribution whose function is the inverse.


@Routine
def _logit(n: int, eta: Pointer, mean: Pointer, rest: Pointer, d1: Pointer, d2: Pointer) -> None:
    for i in range(n):
        odds = exp(eta[i])
        rest[i] = 1.0 / (1.0 + odds)
        mean[i] = odds * rest[i]
    for i in range(n):
        d1[i] = mean[i] * rest[i]
        d2[i] = d1[i] * (rest[i] - mean[i])


def _mills_series() -> tuple[float, ...]:
    """(x + 4) Φ(−x) / φ(x) as a polynomial in (x − 4) / (x + 4), good to 13 digits for x ≥ 0."""

    def scaled(u: np.ndarray) -> Any:
        x = 4 * (1 + u) / (1 - u)
        return (x + 4) * special.erfcx(x / math.sqrt(2)) * math.sqrt(math.pi / 2)

    chebyshev = np.polynomial.chebyshev
    return tuple(chebyshev.cheb2poly(chebyshev.chebinterpolate(scaled, 21))[::-1].tolist())


_MILLS_SERIES = _mills_series()
_EXPM1_SERIES = tuple(1 / math.factorial(power) for power in range(8, 0, -1))  # Of (eˣ − 1)/x.


@Routine
def _probit(n: int, eta: Pointer, mean: Pointer, rest: Pointer, d1: Pointer, d2: Pointer) -> None:
    for i in range(n):
        d1[i] = exp(-0.5 * eta[i] * eta[i]) * (1 / math.sqrt(2 * math.pi))
    for i in range(n):  # Written out, since a call to erfc keeps the loop from being vectorised.
        inverse = 1.0 / (abs(eta[i]) + 4.0)
        d2[i] = polynomial(_MILLS_SERIES, 1.0 - 8.0 * inverse) * inverse
    for i in range(n):
        tail = d1[i] * d2[i]
        mean[i] = 1.0 - tail if eta[i] > 0.0 else tail
        d2[i] = tail
    for i in range(n):
        rest[i] = d2[i] if eta[i] > 0.0 else 1.0 - d2[i]
        d2[i] = -eta[i] * d1[i]


@Routine
def _cloglog(n: int, eta: Pointer, mean: Pointer, rest: Pointer, d1: Pointer, d2: Pointer) -> None:
    for i in range(n):
        d2[i] = exp(eta[i])
    for i in range(n):
        rest[i] = exp(-d2[i])
    for i in range(n):
        hazard = d2[i]
        mean[i] = 1.0 - rest[i] if hazard > 0.05 else hazard * polynomial(_EXPM1_SERIES, -hazard)
    for i in range(n):
        d1[i] = d2[i] * rest[i]
        d2[i] = d1[i] * (1.0 - d2[i])


@Routine
def _log(n: int, eta: Pointer, mean: Pointer, rest: Pointer, d1: Pointer, d2: Pointer) -> None:
    for i in range(n):
        mean[i] = exp(eta[i])
    for i in range(n):
        rest[i], d1[i], d2[i] = 1.0 - mean[i], mean[i], mean[i]


@Routine
def _identity(n: int, eta: Pointer, mean: Pointer, rest: Pointer, d1: Pointer, d2: Pointer) -> None:
    for i in range(n):
        mean[i], rest[i], d1[i], d2[i] = eta[i], 1.0 - eta[i], 1.0, 0.0


def _log_hazard(mean: np.ndarray) -> np.ndarray:
    return np.log(-np.log1p(-mean))


_ALL = -math.inf, math.inf
LINKS = {
    each.name: each
    for each in (
        Link(
            "logit",
            special.logit,
            _logit,
            (0, 1),
            (-300, 300),
            "log odds",
            "odds ratio",
            0.43,
            math.pi**2 / 3,
        ),
        Link("probit", special.ndtri, _probit, (0, 1), (-24, 24), "probit", None, 1.0, 1.0),
        Link(
            "cloglog",
            _log_hazard,
            _cloglog,
            (0, 1),
            (-300, 5.5),
            "log hazard",
            "hazard ratio",
            0.0,
            math.pi**2 / 6,
        ),
        Link("log", np.log, _log, (0, math.inf), (-200, 200), "log {}", "{} ratio"),
        Link("identity", np.positive, _identity, _ALL, _ALL, "{}"),
    )
}
