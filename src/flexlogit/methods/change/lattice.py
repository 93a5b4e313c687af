"""The exact distribution of the largest likelihood ratio for 0/1 outcomes.

Given their number, the events fall on the ordered rows at random: the running count is a path on
a lattice. The chance of each count is carried forward, and paths are taken out as they first
reach the observed ratio.
"""

import math

import numpy as np
from scipy import special

from flexlogit.engine.jit import helper, kernel


def is_affordable(rows: float, events: float) -> bool:
    """The work is the rows times the width of the band of likely counts."""
    rarer = min(events, rows - events)
    return rows * math.sqrt(rarer) <= 1e7 or (rarer <= 500 and rows <= 2e7)


def exact_tail(below: np.ndarray, rows: float, events: float, gain: float) -> float:
    """P(half the largest likelihood ratio >= gain), with cuts after `below` rows."""
    total, rarer, first = round(rows), round(min(events, rows - events)), round(below[0])
    counts = np.arange(rarer + 1)

    def log_ways(n: float, k: np.ndarray | int) -> np.ndarray:
        return special.gammaln(n + 1) - special.gammaln(k + 1) - special.gammaln(n - k + 1)

    chances = np.exp(
        log_ways(first, counts) + log_ways(total - first, rarer - counts) - log_ways(total, rarer)
    )
    negligible = max(math.exp(-gain - 45), 1e-305)
    found = _walk(
        np.append(chances, 0.0),
        below.astype(np.int64),
        total,
        rarer,
        gain * (1 - 1e-9) - 1e-9,
        negligible,
    )
    return min(max(found, 1e-300), 1.0)


@helper
def _fit(events: int, rows: int) -> float:
    if events <= 0 or events >= rows:
        return 0.0
    return events * math.log(events / rows) + (rows - events) * math.log1p(-events / rows)


@kernel
def _walk(
    chances: np.ndarray, cuts: np.ndarray, total: int, events: int, gain: float, negligible: float
) -> float:
    needed = gain + _fit(events, total)
    low, high, row, reached = 0, events, cuts[0], 0.0
    rising = np.zeros(chances.size + 1)
    for cut in cuts:
        while row < cut:
            share = 1.0 / (total - row)
            here, moved = chances[low : high + 2], rising[low : high + 2]
            moved[0] = here[-1] = 0.0
            for i in range(here.size - 1):
                moved[i + 1] = here[i] * (events - low - i) * share
                here[i] *= (total - row - events + low + i) * share
            for i in range(here.size):
                here[i] += moved[i]
            row, high = row + 1, min(high + 1, events)
            while low < high and chances[high] < negligible:
                high -= 1
            while low < high and chances[low] < negligible:
                low += 1
        # The ratio is convex in the count, so the paths that reach it lie at the two ends.
        while low <= high and (
            chances[low] == 0.0 or _fit(low, cut) + _fit(events - low, total - cut) >= needed
        ):
            reached += chances[low]
            low += 1
        while low <= high and (
            chances[high] == 0.0 or _fit(high, cut) + _fit(events - high, total - cut) >= needed
        ):
            reached += chances[high]
            high -= 1
        if low > high:
            break
    return reached
