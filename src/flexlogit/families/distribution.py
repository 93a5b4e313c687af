"""What a distribution declares, and the routines that join any of them to any link.

A new distribution is a subclass and its `density`. Extra parameters, such as a variance, get their
derivatives by differences unless it has a routine for them.
"""

import math
from typing import ClassVar, Literal

import numpy as np

from flexlogit.engine.jit import Pointer, Routine
from flexlogit.engine.rowmath import (
    DENSITY,
    EXTRA_COUNT,
    EXTRAS,
    HIGH,
    HIGH_WALL,
    INVERSE,
    IS_EXPECTED,
    LOW,
    LOW_WALL,
    ROWS,
    dot,
)
from flexlogit.engine.simd import call
from flexlogit.families.links import Link
from flexlogit.families.outcome import Outcome

# How far a variance is believed: "exact", "tested" for a departure, or always "estimated".
Belief = Literal["exact", "tested", "estimated"]
DISTRIBUTIONS: dict[str, Distribution] = {}
_LEAST_CURVATURE = 0.01  # Of the usual. With none, Newton's step would have no length.
_NEAR_A_BOUND = 0.2  # In eta.


@Routine
def _through_mean(
    n: int,
    family: Pointer,
    eta: Pointer,
    y: Pointer,
    trials: Pointer,
    loglik: Pointer,
    score: Pointer,
    weight: Pointer,
) -> None:
    """By the chain rule, score = l′ μ′ and weight = −l″ μ′² − l′ μ″.

    Past the range of eta, the log-likelihood goes on as a parabola. Where that end is a true bound
    on the mean, a stiff wall joins it, so that a maximum on the boundary is an ordinary one.
    """
    work = np.empty((6, n))
    inside, mean, rest, d1, d2, expected = work[0], work[1], work[2], work[3], work[4], work[5]
    low, high, low_wall, high_wall = family[LOW], family[HIGH], family[LOW_WALL], family[HIGH_WALL]
    beyond = 0
    for i in range(n):
        inside[i] = low if eta[i] < low else high if eta[i] > high else eta[i]
        beyond += inside[i] != eta[i]
    call(family[INVERSE], (n, inside, mean, rest, d1, d2))
    call(family[DENSITY], (n, family, y, trials, mean, rest, loglik, score, weight, expected))
    for i in range(n):
        expected[i] *= d1[i] * d1[i]
        observed = weight[i] * d1[i] * d1[i] - score[i] * d2[i]
        square = (score[i] * d1[i]) ** 2
        least = _LEAST_CURVATURE * (expected[i] if expected[i] < square else square)
        d2[i] = observed if observed > least else least
        rest[i] = observed if observed > 0.0 else 0.0
    for i in range(n):
        score[i] *= d1[i]
        weight[i] = d2[i]
    if beyond:
        for i in range(n):
            past = eta[i] - inside[i]
            weight[i] += trials[i] * (low_wall if past < 0.0 else high_wall if past > 0.0 else 0.0)
            loglik[i] += past * (score[i] - 0.5 * weight[i] * past)
            score[i] -= weight[i] * past
    if family[IS_EXPECTED]:
        # That is infinite at a bound, and would pass for certainty. So the observed information
        # (Efron and Hinkley, 1978) takes over as the mean nears one. But it is no score's variance,
        # so for a test at a null fit the expected one is only capped, and the score with it.
        is_null, cap = family[IS_EXPECTED] > 1.0, low_wall if low_wall else high_wall
        for i in range(n):
            room = inside[i] - low if low_wall else math.inf
            room = high - inside[i] if high_wall and high - inside[i] < room else room
            share = (room + 1e-9) / _NEAR_A_BOUND if room < _NEAR_A_BOUND else 1.0
            capped = expected[i] if expected[i] < cap * trials[i] else cap * trials[i]
            weight[i] = capped if is_null else share * expected[i] + (1.0 - share) * rest[i]
        if beyond:  # The wall's push holds the row in place, and is no part of its residual.
            call(family[INVERSE], (n, inside, mean, rest, d1, d2))
            call(family[DENSITY], (n, family, y, trials, mean, rest, inside, score, d2, expected))
            for i in range(n):
                score[i] *= d1[i]
        for i in range(n if is_null else 0):
            usual = expected[i] * d1[i] * d1[i] if beyond else expected[i]
            score[i] *= weight[i] / usual if usual > weight[i] else 1.0


@Routine
def _by_differences(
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
    """For extra parameters α: each row's ∂l/∂α and −∂²l/∂α∂η, and the sum of −∂²l/∂α∂α′."""
    count = int(family[EXTRA_COUNT])
    work, steps, bends = np.empty((6, n)), np.empty(count), np.empty(count)
    call(family[ROWS], (n, family, eta, y, trials, work[4], work[2], work[5]))
    for a in range(count):
        first = family[EXTRAS + a]
        steps[a] = 1e-3 * min(max(abs(first), 1e-3 if count == 1 else 0.1), 1.0)
        for b in range(a, -1, -1):  # Along α_a, and then along α_a and α_b together.
            second = family[EXTRAS + b]
            for side in range(2):
                family[EXTRAS + a] = first + (2 * side - 1) * steps[a]
                family[EXTRAS + b] = second + (2 * side - 1) * steps[b]
                call(family[ROWS], (n, family, eta, y, trials, work[side], work[2 + side], work[5]))
            family[EXTRAS + a], family[EXTRAS + b] = first, second
            for i in range(n):
                work[5, i] = 2.0 * work[4, i] - work[0, i] - work[1, i]
            bend = dot(work[5], shares, n)
            if b < a:
                bend = (bend - bends[a] - bends[b]) / 2.0
                curvature[b * count + a] += bend / (steps[a] * steps[b])
            else:
                bends[a], rate = bend, 0.5 / steps[a]
                for i in range(n):
                    scores[a * stride + i] = (work[1, i] - work[0, i]) * rate
                    across[a * stride + i] = (work[2, i] - work[3, i]) * rate
            curvature[a * count + b] += bend / (steps[a] * steps[b])


class Distribution:
    name: ClassVar[str]
    default_link: ClassVar[str]
    # In μ: the log-likelihood less `constant`, its slope, and minus its curvature as observed and
    # as expected.
    density: ClassVar[Routine]
    rows: ClassVar[Routine] = _through_mean
    canonical_rows: ClassVar[Routine | None] = None  # With the default link, where terms cancel.
    extra_rows: ClassVar[Routine] = _by_differences

    means: ClassVar[tuple[float, float]] = (-math.inf, math.inf)  # Per trial.
    mean_name: ClassVar[str] = "mean"
    # What the outcome holds: "successes" in trials, "counts", "levels" or "measurements".
    support: ClassVar[Literal["successes", "counts", "levels", "measurements"]]
    variance: ClassVar[Belief] = "estimated"
    # Whether its one extra parameter, log σ, only divides the score in eta by σ². A single fit
    # then leaves it at 0, where the log-likelihood is minus half the deviance.
    has_scale: ClassVar[bool] = False
    extra_name: ClassVar[str | None] = None  # As users know it; see `shown`.
    overdispersed: ClassVar[str | None] = None  # What adds over-dispersion, or heavy tails, to it.
    needs_trials: ClassVar[bool] = False
    is_offered: ClassVar[bool] = True  # As a `family`. If not, a mixture or a formula brings it.
    # If rows are only compared with each other: at each of their "times", or in matched "sets".
    compared: ClassVar[Literal["times", "sets"] | None] = None
    has_expected_weights: ClassVar[bool] = True  # If not, covariances use the observed ones.

    def __init_subclass__(cls) -> None:
        DISTRIBUTIONS[cls.name] = cls()

    def takes(self, link: Link) -> bool:
        """A link to probabilities suits only a mean that is one."""
        return link.means[1] >= self.means[1]

    def extra_count(self, levels: int) -> int:
        return int(self.extra_name is not None)

    def tallies(self, outcome: Outcome, levels: int) -> np.ndarray:
        """Any sums over the rows that `start` needs."""
        return np.zeros(0)

    def start(self, link: Link, mean: float, tallies: np.ndarray) -> tuple[float, list[float]]:
        """The intercept and extra parameters of a flat fit to an outcome with this mean."""
        return float(link.function(np.array(mean))), [0.3] * self.extra_count(0)

    def shown(self, extras: np.ndarray) -> np.ndarray:
        """The extra parameter on the scale of `extra_name`."""
        return extras

    def described(self, extras: np.ndarray) -> dict[str, np.ndarray]:
        """Extra parameters, which run along the last axis, by the names that users know."""
        return {self.extra_name: self.shown(extras[..., 0])} if self.extra_name else {}

    def constant(self, outcome: Outcome) -> float:
        """What `density` leaves out of the log-likelihood."""
        return 0.0

    def best_scale(self, deviance: np.ndarray, rows: float) -> tuple[np.ndarray, np.ndarray]:
        """If it `has_scale`: log σ at its maximum, and the log-likelihood there."""
        raise NotImplementedError

    def skewness(self, mean: np.ndarray) -> np.ndarray:
        """If its variance is "tested": V′(μ) / V(μ)."""
        raise NotImplementedError

    def draw(
        self, rng: np.random.Generator, mean: np.ndarray, trials: np.ndarray, extra: np.ndarray
    ) -> np.ndarray:
        raise NotImplementedError
