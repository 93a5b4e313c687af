"""The one solver: damped Newton ascent, run from many starts at once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flexlogit.engine.jit import helper, kernel, summing
from flexlogit.engine.rowmath import dot


class Evaluation(NamedTuple):
    """An objective at a batch of points; the first axis of each array runs over the batch."""

    value: np.ndarray
    gradient: np.ndarray
    information: np.ndarray  # Minus the Hessian, which may be indefinite.
    # Positive semi-definite. Damping adds multiples of it to the information: the information
    # itself gives step halving, and a mixture's complete-data information leans toward EM.
    metric: np.ndarray


# Takes the points, and for each the number of the start that it came from.
Objective = Callable[[np.ndarray, np.ndarray], Evaluation]


@dataclass(frozen=True)
class Ascent:
    """Where each start ended."""

    points: np.ndarray
    reached: Evaluation
    converged: np.ndarray
    steps: np.ndarray  # The step that would come next.

    @classmethod
    def joined(cls, parts: list[Ascent]) -> Ascent:
        if len(parts) == 1:
            return parts[0]
        fields = ((each.points, each.converged, each.steps, *each.reached) for each in parts)
        points, converged, steps, *reached = map(np.concatenate, zip(*fields, strict=True))
        return cls(points, Evaluation(*reached), converged, steps)


_RUNNING, _CONVERGED, _STUCK = range(3)
_DAMPING, _GROWTH, _EXPECTED = range(3)


def maximize(
    objective: Objective,
    starts: np.ndarray,
    *,
    tolerance: float = 1e-9,
    max_steps: int = 200,
    damping: float = 0.0,
    slack: float = 0.0,
    reach: Callable[[np.ndarray, np.ndarray], float] | None = None,
) -> Ascent:
    """Climb from each row of `starts` until a step promises less than `tolerance`.

    An objective that is only approximate may fall by `slack` in a step. `reach` gives the share of
    a step from a point that can be taken before it meets a wall.
    """
    points = np.array(starts, dtype=float, order="C")
    active = np.arange(len(points))
    trial = objective(points, active)
    reached = Evaluation(*(np.array(part, order="C") for part in trial))
    steps = np.zeros_like(points)
    control = np.full((len(points), 3), [4.0 * damping, 2.0, 0.0])
    status = np.zeros(len(points), dtype=np.int64)
    for taken in range(max_steps + 1):
        _advance(points, steps, control, status, active, tolerance, slack, *reached, *trial)
        active = (status == _RUNNING).nonzero()[0]
        if not active.size or taken == max_steps:
            break
        if reach is not None:
            shares = np.array([reach(points[run], steps[run]) for run in active])
            steps[active] *= shares[:, None]
            control[active, _EXPECTED] *= shares
        trial = objective(points[active] + steps[active], active)
    return Ascent(points, reached, status == _CONVERGED, steps)


class Secant:
    """What an approximate curvature leaves out, learned from the gradients along the way.

    This is the symmetric rank-one update (Nocedal and Wright, 2006, section 6.2).
    """

    def __init__(self, size: int) -> None:
        self.missing = np.zeros((size, size))
        self._point = self._gradient = np.full(size, np.nan)

    def update(self, point: np.ndarray, gradient: np.ndarray, information: np.ndarray) -> None:
        step = point - self._point
        if (length := step @ information @ step) < 0.1:  # A longer one meets other curvatures.
            error = self._gradient - gradient - (information + self.missing) @ step
            if abs(error @ step) > 0.01 * length > 0:
                self.missing += np.outer(error, error) / (error @ step)
        else:
            self.missing[:] = 0.0
        self._point, self._gradient = point.copy(), gradient


@summing
def _four_products(lower: np.ndarray, first: int, other: int) -> tuple[float, float, float, float]:
    """Of four rows with another, up to that one's diagonal."""
    a = b = c = d = 0.0
    for i in range(other):
        a += lower[first, i] * lower[other, i]
        b += lower[first + 1, i] * lower[other, i]
        c += lower[first + 2, i] * lower[other, i]
        d += lower[first + 3, i] * lower[other, i]
    return a, b, c, d


@helper
def _solve(
    information: np.ndarray,
    metric: np.ndarray,
    damping: float,
    gradient: np.ndarray,
    lower: np.ndarray,
    step: np.ndarray,
) -> bool:
    """Cholesky solve that leaves flat directions alone; False if the matrix is indefinite."""
    size = gradient.size
    for b in range(size):
        for a in range(b, size, 4):
            known = _four_products(lower, a, b)
            for row in range(a, min(a + 4, size)):
                lower[row, b] = information[b, row] + damping * metric[b, row] - known[row - a]
        rest, usual = lower[b, b], (1.0 + damping) * metric[b, b]
        if not rest >= -1e-9 * usual - 1e-200:
            return False
        # The diagonal is kept inverted.
        lower[b, b] = 1.0 / np.sqrt(rest) if rest > 1e-14 * usual + 1e-200 else 0.0
        for row in range(b + 1, size):
            lower[row, b] *= lower[b, b]
        step[b] = (gradient[b] - dot(lower[b], step, b)) * lower[b, b]
    for a in range(size - 1, -1, -1):
        step[a] *= lower[a, a]
        for b in range(a):
            step[b] -= lower[a, b] * step[a]
    return True


@kernel
def _advance(
    points: np.ndarray,
    steps: np.ndarray,
    control: np.ndarray,
    status: np.ndarray,
    active: np.ndarray,
    tolerance: float,
    slack: float,
    value: np.ndarray,
    gradient: np.ndarray,
    information: np.ndarray,
    metric: np.ndarray,
    trial_value: np.ndarray,
    trial_gradient: np.ndarray,
    trial_information: np.ndarray,
    trial_metric: np.ndarray,
) -> None:
    """Accept or refuse each trial point, adjust the damping, and propose the next step."""
    size = points.shape[1]
    lower = np.zeros((size + 3, size))  # Rows are read four at a time.
    for trial in range(active.size):
        run = active[trial]
        damping = control[run, _DAMPING]
        gain = trial_value[trial] - value[run]
        # Near the top the true gain is smaller than the rounding error of a long sum.
        rounding = 1e-14 * abs(value[run])
        if gain >= -rounding - slack and trial_value[trial] < np.inf:
            value[run] = trial_value[trial]
            for a in range(size):
                points[run, a] += steps[run, a]
                gradient[run, a] = trial_gradient[trial, a]
                for b in range(size):
                    information[run, a, b] = trial_information[trial, a, b]
                    metric[run, a, b] = trial_metric[trial, a, b]
            if gain + rounding + slack >= 0.2 * control[run, _EXPECTED]:
                damping = damping / 4.0 if damping > 1e-6 else 0.0
            control[run, _GROWTH] = 2.0
        else:
            control[run, _GROWTH] *= 2.0
            damping = damping * control[run, _GROWTH] + 0.02 * control[run, _GROWTH]
        while damping < 1e30 and not _solve(
            information[run], metric[run], damping, gradient[run], lower, steps[run]
        ):
            damping = 3.0 * damping + 0.002
        expected = dot(gradient[run], steps[run], size)
        control[run, _DAMPING], control[run, _EXPECTED] = damping, expected
        if not (damping < 1e30 and abs(value[run]) + abs(expected) < np.inf):
            status[run] = _STUCK
        elif expected * (1.0 + damping) < tolerance:
            status[run] = _CONVERGED
        elif expected < rounding and damping > 1e3:
            status[run] = _CONVERGED if expected * damping < 1e-4 else _STUCK
