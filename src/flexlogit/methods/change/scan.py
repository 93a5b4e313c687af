"""From one exact fit, the profile likelihood at every other location, with an error allowance.

Keep the fit's two regimes and move the boundary between them: the likelihood and its gradient
then follow exactly from running sums. One Newton step from there, also from running sums, nearly
reaches each location's own maximum. The allowance grows with the cube of that step, and is never
more than the step's whole gain, which bounds the error by duality while fitted means stay in range.
"""

import numpy as np

from flexlogit.engine.jit import helper, kernel
from flexlogit.engine.rowmath import dot

# Running sums over the rows above the boundary.
VALUE, SCORE_JUMP, SCORE_SLOPE, WEIGHT, WEIGHT_Z, WEIGHT_ZZ, MISMATCH = range(7)
# And, in whitened columns, the gradient and the cross-information with the jump and the slope.
GRADIENT, WITH_JUMP, WITH_SLOPE = range(3)
# What the kernel is told about the anchor.
JUMP, SLOPE, ROUGHNESS, STEEPNESS, TOTAL_WEIGHT, MISMATCH_ABOVE, SATURATED = range(7)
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
def scan_chunk(
    columns: np.ndarray,
    entries: np.ndarray,
    whitening: np.ndarray,
    z: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
    anchor_end: int,
    anchor: np.ndarray,
    jumps: bool,
    bends: bool,
    stops: np.ndarray,
    ends: np.ndarray,
    first_row: int,
    stop: int,
    sums: np.ndarray,
    vectors: np.ndarray,
    out: np.ndarray,
) -> None:
    """Go down through a chunk's rows, carrying `sums` and `vectors` on to the chunk below.

    `lower` and `upper` hold each row's counted log-likelihood, residual and weight under either
    regime. `ends` counts the rows at or below each stop. `stop` is the highest in this
    chunk. `out` is (3, stops, 2).
    """
    width = whitening.shape[1]
    gradient, with_jump, with_slope = vectors[GRADIENT], vectors[WITH_JUMP], vectors[WITH_SLOPE]
    jump, slope, white = anchor[JUMP], anchor[SLOPE], np.zeros(width)
    for i in range(z.size - 1, -1, -1):
        above = first_row + i >= anchor_end
        weight = upper[2, i] if above else lower[2, i]
        other = lower[2, i] if above else upper[2, i]
        swing = upper[1, i] - lower[1, i]
        sums[VALUE] += upper[0, i] - lower[0, i]
        sums[SCORE_JUMP] += upper[1, i]
        sums[SCORE_SLOPE] += upper[1, i] * z[i]
        sums[WEIGHT] += weight
        sums[WEIGHT_Z] += weight * z[i]
        sums[WEIGHT_ZZ] += weight * z[i] * z[i]
        sums[MISMATCH] += abs(weight - other)
        for j in range(width):
            white[j] = 0.0
        for entry in range(columns.shape[1]):
            column, x = np.uint64(columns[i, entry]), entries[i, entry]
            if x != 0.0:
                for j in range(width):
                    white[j] += x * whitening[column, j]
        weight_z = weight * z[i]
        for j in range(width):
            gradient[j] += swing * white[j]
            with_jump[j] += weight * white[j]
            with_slope[j] += weight_z * white[j]
        while stop >= 0 and ends[stop] == first_row + i:
            # The change is (a + b z) above the stop. With other terms profiled out, its score is
            # s = (sa, sb) and its information I = [[aa, ab], [ab, bb]]. From the anchor's (a, b), a
            # move d gains s′d − ½ d′I d, so the free maximum solves I (a, b) = t = s + I (a, b)₀.
            rest = dot(gradient, gradient, width)
            sa = sums[SCORE_JUMP] - dot(with_jump, gradient, width)
            sb = sums[SCORE_SLOPE] - dot(with_slope, gradient, width)
            aa = sums[WEIGHT] - dot(with_jump, with_jump, width)
            ab = sums[WEIGHT_Z] - dot(with_jump, with_slope, width)
            bb = sums[WEIGHT_ZZ] - dot(with_slope, with_slope, width)
            ta, tb = sa + aa * jump + ab * slope, sb + ab * jump + bb * slope
            # A column that the others span, to within rounding, can add nothing.
            tiny = 1e-11 * (sums[WEIGHT] + sums[WEIGHT_ZZ]) + 1e-200
            side = max(min(sums[WEIGHT], anchor[TOTAL_WEIGHT] - sums[WEIGHT]), 1e-200)
            reach = anchor[ROUGHNESS] + (2.0 if bends else 1.0) / np.sqrt(side)
            reach *= anchor[STEEPNESS]  # Zero for least squares, whose one step is exact.
            mismatch = abs(sums[MISMATCH] - anchor[MISMATCH_ABOVE])
            left_over = bb - ab * ab / aa if aa > tiny else bb
            free_b = 0.0
            if bends and left_over > tiny:
                free_b = (tb - ab * ta / aa if aa > tiny else tb) / left_over
            free_a = (ta - ab * free_b) / aa if aa > tiny else 0.0
            for inside in range(2):
                a, b, location = free_a, free_b, stops[stop]
                if inside:  # Between two stops, the best kink is where the free lines cross.
                    location = -free_a / free_b if free_b else location
                    has_gap = not jumps and stop + 1 < stops.size
                    if not (has_gap and stops[stop] < location < stops[stop + 1]):
                        out[ESTIMATE, stop, 1] = -np.inf
                        out[ALLOWANCE, stop, 1] = out[ALLOWANCE, stop, 0]
                        break
                elif not jumps:
                    information = bb - 2.0 * location * ab + location * location * aa
                    b = (tb - location * ta) / information if information > tiny else 0.0
                    a = -location * b
                da, db = a - jump, b - slope
                moved = aa * da * da + 2.0 * ab * da * db + bb * db * db
                out[ESTIMATE, stop, inside] = sums[VALUE] + 0.5 * (rest - moved) + sa * da + sb * db
                out[ALLOWANCE, stop, inside] = _allowance(rest + abs(moved), reach, mismatch, side)
                # Rows fitted near 0 or 1 have no weight, so by weight a long step can look short.
                gap = abs(jump + slope * location) if not jumps else abs(da)
                out[ALLOWANCE, stop, inside] += anchor[SATURATED] * 0.2 * gap * gap
                out[LOCATION, stop, inside] = location
            stop -= 1
