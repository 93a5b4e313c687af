"""Ordered levels 0, 1, ..., with P(Y ≤ j) = F(c_j − eta), where F is the link's inverse.

The lowest cut point is 0, since eta has an intercept. The others are the extra parameters.
"""

import numpy as np

from flexlogit.engine.jit import Pointer, Routine, allocating
from flexlogit.engine.rowmath import EXTRA_COUNT, EXTRAS, HIGH, INVERSE, LOW, log
from flexlogit.engine.simd import call
from flexlogit.families.distribution import Distribution
from flexlogit.families.links import Link
from flexlogit.families.outcome import Outcome

_CHANCE, _UPPER, _LOWER, _UPPER_BEND, _LOWER_BEND = range(5)


@allocating
def _interval(n: int, family: Pointer, eta: Pointer, y: Pointer) -> np.ndarray:
    """Each row's chance F(upper) − F(lower), and F′ and F″ at both cuts over that chance."""
    work, out, top = np.empty((5, 2 * n)), np.empty((5, n)), int(family[EXTRA_COUNT]) + 1
    cuts, below, above, d1, d2 = work[0], work[1], work[2], work[3], work[4]
    for side in range(2):
        for i in range(n):
            j = int(y[i]) - side
            cut = (family[EXTRAS + j - 1] if 0 < j < top else 0.0) - eta[i]
            cut = family[HIGH] if j == top else family[LOW] if j < 0 else cut
            cuts[side * n + i] = min(max(cut, family[LOW]), family[HIGH])
    call(family[INVERSE], (2 * n, cuts, below, above, d1, d2))
    for i in range(n):
        chance = above[n + i] - above[i] if below[n + i] > 0.5 else below[i] - below[n + i]
        out[_CHANCE, i] = chance
        inverse = 1.0 / chance if chance > 1e-250 else 0.0
        out[_UPPER, i], out[_LOWER, i] = d1[i] * inverse, d1[n + i] * inverse
        out[_UPPER_BEND, i], out[_LOWER_BEND, i] = d2[i] * inverse, d2[n + i] * inverse
    return out


@Routine
def _cumulative_rows(
    n: int,
    family: Pointer,
    eta: Pointer,
    y: Pointer,
    trials: Pointer,
    loglik: Pointer,
    score: Pointer,
    weight: Pointer,
) -> None:
    found = _interval(n, family, eta, y)
    for i in range(n):
        loglik[i], score[i] = log(found[_CHANCE, i]), found[_LOWER, i] - found[_UPPER, i]
        weight[i] = max(score[i] ** 2 - found[_UPPER_BEND, i] + found[_LOWER_BEND, i], 0.0)


@Routine
def _cut_rows(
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
    """A row depends on the two cut points around its level."""
    found, count = _interval(n, family, eta, y), int(family[EXTRA_COUNT])
    for j in range(count):
        for i in range(n):
            scores[j * stride + i] = across[j * stride + i] = 0.0
    for i in range(n):
        up, down, a, b = found[_UPPER, i], found[_LOWER, i], int(y[i]) - 1, int(y[i]) - 2
        at_upper, at_lower = up * up - found[_UPPER_BEND, i], down * down + found[_LOWER_BEND, i]
        if 0 <= a < count:
            scores[a * stride + i], across[a * stride + i] = up, up * down - at_upper
            curvature[a * count + a] += shares[i] * at_upper
        if 0 <= b < count:
            scores[b * stride + i], across[b * stride + i] = -down, up * down - at_lower
            curvature[b * count + b] += shares[i] * at_lower
        if b >= 0 and a < count:
            curvature[a * count + b] -= shares[i] * up * down
            curvature[b * count + a] -= shares[i] * up * down


class Ordinal(Distribution):
    name, default_link = "ordinal", "logit"
    rows, extra_rows, has_expected_weights = _cumulative_rows, _cut_rows, False
    means, mean_name, support, variance = (0, 1), "mean level", "levels", "exact"

    def takes(self, link: Link) -> bool:
        return link.means == self.means

    def extra_count(self, levels: int) -> int:
        return levels - 2

    def tallies(self, outcome: Outcome, levels: int) -> np.ndarray:
        return np.bincount(outcome.y.astype(np.int64), outcome.shares, levels)

    def start(self, link: Link, mean: float, tallies: np.ndarray) -> tuple[float, list[float]]:
        cuts = link.function(np.cumsum(tallies)[:-1] / tallies.sum())
        return -float(cuts[0]), (cuts[1:] - cuts[0]).tolist()
