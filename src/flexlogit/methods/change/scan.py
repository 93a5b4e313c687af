"""From one exact fit, the profile likelihood at every other location, with an error allowance.

Keep the fit's two regimes and move the boundary between them: the likelihood and its gradient
then follow exactly from sums above each stop. One Newton step from there nearly
reaches each location's own maximum. The allowance grows with the cube of that step, and is never
more than the step's whole gain, which bounds the error by duality while fitted means stay in range.
"""

import numpy as np

from flexlogit.engine.jit import helper, kernel

# For each stop. With the null's terms profiled out, a change (a + b z) above it has the score
# (SCORE_A, SCORE_B) and the information [[AA, AB], [AB, BB]]; those terms' own step gains REST/2.
STOP, GAP, VALUE, REST, SCORE_A, SCORE_B, AA, AB, BB, SIDE, MISMATCH, FLOOR = range(12)
# What the kernel is told about the anchor.
JUMP, SLOPE, ROUGHNESS, STEEPNESS, SATURATED = range(5)
# What it reports for each stop, and for the best point between that stop and the next.
ESTIMATE, ALLOWANCE, LOCATION = range(3)


@helper
def _allowance(step: float, reach: float, mismatch: float, side: float) -> float:
    """`step` is Newton's squared length; `reach` turns a length into a change in log weight.

    A `side` of little weight may be separated, and then the bound by duality does not hold.
    """
    change = reach * np.sqrt(max(step, 0.0))
    if side < 5.0:
        return 0.5 * min(2.0 * change, 8.0) * (step + mismatch * min(change, 1.0))
    return 0.5 * min(change, 1.0) * (step + mismatch * min(change, 1.0))


@kernel
def scan(table: np.ndarray, anchor: np.ndarray, jumps: bool, bends: bool, out: np.ndarray) -> None:
    """`out` is (3, stops, 2).

    From the anchor's (a, b)₀, a move d gains s′d − ½ d′I d. So the free maximum solves
    I (a, b) = t = s + I (a, b)₀.
    """
    jump, slope = anchor[JUMP], anchor[SLOPE]
    for stop in range(table.shape[1]):
        rest, sa, sb = table[REST, stop], table[SCORE_A, stop], table[SCORE_B, stop]
        aa, ab, bb, tiny = table[AA, stop], table[AB, stop], table[BB, stop], table[FLOOR, stop]
        ta, tb = sa + aa * jump + ab * slope, sb + ab * jump + bb * slope
        side, mismatch = max(table[SIDE, stop], 1e-200), table[MISMATCH, stop]
        reach = anchor[STEEPNESS] * (anchor[ROUGHNESS] + (2.0 if bends else 1.0) / np.sqrt(side))
        left_over = bb - ab * ab / aa if aa > tiny else bb
        free_b = 0.0
        if bends and left_over > tiny:
            free_b = (tb - ab * ta / aa if aa > tiny else tb) / left_over
        free_a = (ta - ab * free_b) / aa if aa > tiny else 0.0
        for inside in range(2):
            a, b, location = free_a, free_b, table[STOP, stop]
            if inside:  # Between two stops, the best kink is where the free lines cross.
                location = -free_a / free_b if free_b else location
                if jumps or not 0.0 < location - table[STOP, stop] < table[GAP, stop]:
                    out[ESTIMATE, stop, 1] = -np.inf
                    out[ALLOWANCE, stop, 1] = out[ALLOWANCE, stop, 0]
                    break
            elif not jumps:
                information = bb - 2.0 * location * ab + location * location * aa
                b = (tb - location * ta) / information if information > tiny else 0.0
                a = -location * b
            da, db = a - jump, b - slope
            moved = aa * da * da + 2.0 * ab * da * db + bb * db * db
            out[ESTIMATE, stop, inside] = (
                table[VALUE, stop] + 0.5 * (rest - moved) + sa * da + sb * db
            )
            out[ALLOWANCE, stop, inside] = _allowance(rest + abs(moved), reach, mismatch, side)
            # Rows fitted near 0 or 1 have no weight, so by weight a long step can look short.
            gap = abs(jump + slope * location) if not jumps else abs(da)
            out[ALLOWANCE, stop, inside] += anchor[SATURATED] * 0.2 * gap * gap
            out[LOCATION, stop, inside] = location
