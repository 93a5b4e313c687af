"""The compiled loops that add thresholds to a quadratic model.

Columns are taken in one at a time, as in a Cholesky factorisation. Taking c leaves, of every other,

    l = I[:, c] / √I[c, c],    t ← t − l t[c] / √I[c, c],    I ← I − l l′

of which only the diagonal is kept. So adding a threshold costs one pass over the stops.
"""

import numpy as np

from flexlogit.engine.jit import helper, kernel

# The rows of `table`, of `state`, and of what `_gains` finds.
STOP, GAP, W, WZ, WZZ, STEP_FLOOR, KINK_FLOOR = range(7)
STEP, KINK, STEPS, ACROSS, KINKS = range(5)  # Two scores, and their information.
AT_STOP, BEST, SHIFT = range(3)


@helper
def _take(
    table: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    state: np.ndarray,
    basis: np.ndarray,
    depth: int,
    stop: int,
    a: float,
    b: float,
) -> float:
    """Take in a × the stop's step + b × its kink, as basis[depth]. Gives the gain."""
    kinds, count = left.shape[0], table.shape[1]
    level, last = a - b * table[STOP, stop], kinds - 1
    for g in range(count):
        higher = max(g, stop)
        own = level * table[W, higher] + b * table[WZ, higher]
        basis[depth, 0, g] = own
        basis[depth, 1, g] = (
            level * table[WZ, higher] + b * table[WZZ, higher] - table[STOP, g] * own
        ) * last
    for kind in range(kinds):
        for j in range(left.shape[1]):
            factor = a * right[0, j, stop] + b * right[last, j, stop]
            for g in range(count if factor != 0.0 else 0):
                basis[depth, kind, g] -= factor * left[kind, j, g]
        for j in range(depth):
            factor = a * basis[j, 0, stop] + b * basis[j, 1, stop]
            for g in range(count):
                basis[depth, kind, g] -= factor * basis[j, kind, g]
    size = a * basis[depth, 0, stop] + b * basis[depth, 1, stop]
    floor = a * a * table[STEP_FLOOR, stop] + b * b * table[KINK_FLOOR, stop]
    scale = 1.0 / np.sqrt(size) if size > floor else 0.0
    z = scale * (a * state[STEP, stop] + b * state[KINK, stop])
    for g in range(count):
        basis[depth, 0, g] *= scale
    for g in range(count):
        state[STEP, g] -= z * basis[depth, 0, g]
        state[STEPS, g] -= basis[depth, 0, g] * basis[depth, 0, g]
    for g in range(count * last):
        kink = basis[depth, 1, g] = basis[depth, 1, g] * scale
        state[KINK, g] -= z * kink
        state[ACROSS, g] -= basis[depth, 0, g] * kink
        state[KINKS, g] -= kink * kink
    return 0.5 * z * z


@helper
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    for row in range(source.shape[0]):
        for g in range(source.shape[1]):
            target[row, g] = source[row, g]


@helper
def _take_all(
    table: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    state: np.ndarray,
    basis: np.ndarray,
    depth: int,
    has_steps: bool,
    places: np.ndarray,
    shifts: np.ndarray,
    skipped: int,
) -> tuple[float, int]:
    """Those thresholds but one. Gives the gain, and the depth that is reached."""
    gain = 0.0
    for each in range(places.size):
        for kind in range(0 if has_steps else 1, left.shape[0] if each != skipped else 0):
            a = -shifts[each] if kind else 1.0
            gain += _take(table, left, right, state, basis, depth, places[each], a, float(kind))
            depth += 1
    return gain, depth


@helper
def _gains(
    table: np.ndarray, state: np.ndarray, jumps: bool, bends: bool, first: int, out: np.ndarray
) -> None:
    """Of one more threshold: at each stop, and at the best shift into the gap above it."""
    for g in range(first, table.shape[1]):
        t, u, tt, tu, uu = state[0, g], state[1, g], state[2, g], state[3, g], state[4, g]
        has_step, floor, shift = tt > table[STEP_FLOOR, g], table[KINK_FLOOR, g], 0.0
        gain = best = 0.5 * t * t / tt if has_step and jumps else 0.0
        if bends and not jumps:
            gain = best = 0.5 * u * u / uu if uu > floor else 0.0
        if bends and (jumps or table[GAP, g] > 0.0):
            ratio = tu / tt if has_step else 0.0
            rest = uu - ratio * tu
            slope = (u - ratio * t) / rest if rest > floor else 0.0
            if jumps:
                gain = best = gain + 0.5 * slope * slope * rest
            else:  # The best kink is where two free lines cross, or else at an end of the gap.
                crossing, edge = (ratio - t / (tt * slope) if slope else 0.0), table[GAP, g]
                shift = crossing if 0.0 < crossing < edge else edge * (1.0 - 1e-7)
                size = uu - shift * (2.0 * tu - shift * tt)
                inside = 0.5 * (u - shift * t) ** 2 / size if size > floor else 0.0
                best, shift = (inside, shift) if inside > gain else (gain, 0.0)
        out[AT_STOP, g], out[BEST, g], out[SHIFT, g] = gain, best, shift


@helper
def _exclude(spacing: np.ndarray, places: np.ndarray, skipped: int, out: np.ndarray) -> None:
    for each in range(places.size):
        g = spacing[places[each]] - 1
        while each != skipped and g >= 0 and spacing[g] > places[each]:
            out[AT_STOP, g] = out[BEST, g] = -np.inf
            g -= 1


@kernel
def beside(
    table: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    start: np.ndarray,
    spacing: np.ndarray,
    jumps: bool,
    places: np.ndarray,
    shifts: np.ndarray,
    loose: bool,
    skipped: int,
    out: np.ndarray,
) -> float:
    """The gain of those thresholds but one; and in `out`, that of one more at each stop."""
    state, basis = np.empty(start.shape), np.empty((2 * places.size, 2, table.shape[1]))
    zero = np.int64(0)
    _copy(start, state)
    gain, _ = _take_all(
        table, left, right, state, basis, zero, jumps or loose, places, shifts, skipped
    )
    _gains(table, state, jumps, left.shape[0] == 2, zero, out)
    _exclude(spacing, places, skipped, out)
    return gain


@kernel
def ascend(
    table: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    start: np.ndarray,
    spacing: np.ndarray,
    jumps: bool,
    places: np.ndarray,
    shifts: np.ndarray,
    slack: float,
    sweeps: int,
    out: np.ndarray,
) -> float:
    """Each threshold in turn goes to its best place beside the others."""
    value, still = -np.inf, 0
    for turn in range(sweeps * places.size):
        own = turn % places.size
        gain = beside(table, left, right, start, spacing, jumps, places, shifts, jumps, own, out)
        best = 0
        for g in range(table.shape[1]):
            best = g if out[BEST, g] > out[BEST, best] + slack else best
        reached = gain + out[BEST, best]
        still = 1 if reached > value + slack else still + 1
        if reached > value:
            value, places[own], shifts[own] = reached, best, out[SHIFT, best]
        if still >= places.size:
            break
    return value


@kernel
def pairs(
    table: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    start: np.ndarray,
    spacing: np.ndarray,
    jumps: bool,
    places: np.ndarray,
    shifts: np.ndarray,
    first: int,
    out: np.ndarray,
) -> None:
    """For each stop: the gain with its best partner, and that one's location."""
    count, zero, none = table.shape[1], np.int64(0), np.int64(-1)
    fixed, state = np.empty(start.shape), np.empty(start.shape)
    basis, found = np.empty((2 * places.size + 2, 2, count)), np.empty((3, count))
    allowed, own, unshifted = np.zeros((3, count)), np.zeros(1, dtype=np.int64), np.zeros(1)
    _copy(start, fixed)
    base, depth = _take_all(table, left, right, fixed, basis, zero, jumps, places, shifts, none)
    _exclude(spacing, places, none, allowed)
    for stop in range(count):
        out[0, stop], out[1, stop], own[0] = -np.inf, 0.0, stop
        if stop < first or allowed[BEST, stop] < 0.0 or spacing[stop] >= count:
            continue
        _copy(fixed, state)
        gain, _ = _take_all(table, left, right, state, basis, depth, jumps, own, unshifted, none)
        _gains(table, state, jumps, left.shape[0] == 2, spacing[stop], found)
        for g in range(spacing[stop], count):
            total = base + gain + found[BEST, g] + allowed[BEST, g]
            if total > out[0, stop]:
                out[0, stop], out[1, stop] = total, table[STOP, g] + found[SHIFT, g]


@helper
def _explained(sums: np.ndarray, low: int, high: int, bends: bool) -> float:
    """By a segment's own mean, or its own line."""
    r, w = sums[low, 0] - sums[high, 0], sums[low, 2] - sums[high, 2] + 1e-290
    if not bends:
        return r * r / w
    mean = (sums[low, 3] - sums[high, 3]) / w
    spread = sums[low, 4] - sums[high, 4] - w * mean * mean
    tilt = sums[low, 1] - sums[high, 1] - r * mean
    return r * r / w + (tilt * tilt / spread if spread > 1e-11 * sums[low, 4] else 0.0)


@kernel
def recursion(sums: np.ndarray, bends: bool, spacing: np.ndarray, places: np.ndarray) -> float:
    """`sums` has Σ r (1, z) and Σ w (1, z, z²) above each stop, then for no rows, then for all."""
    count = spacing.size
    best, then = np.empty((places.size, count)), np.zeros((places.size, count), dtype=np.int64)
    explained = np.empty(count)
    for g in range(count - 1, -1, -1):  # best[k, g]: above a cut at g, with k more cuts to come.
        best[0, g] = _explained(sums, g, count, bends)
        for h in range(spacing[g], count):
            explained[np.uint64(h)] = _explained(sums, g, h, bends)
        for k in range(1, places.size):
            top, at = -np.inf, 0
            for h in range(spacing[g], count):
                total = explained[np.uint64(h)] + best[k - 1, np.uint64(h)]
                if total > top:
                    top, at = total, h
            best[k, g], then[k, g] = top, at
    value = -np.inf
    for g in range(count):
        total = _explained(sums, count + 1, g, bends) + best[places.size - 1, g]
        if total > value:
            value, places[0] = total, g
    for k in range(1, places.size if value > -np.inf else 0):
        places[k] = then[places.size - k, places[k - 1]]
    return value
