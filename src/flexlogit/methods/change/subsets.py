"""The best set of thresholds in a quadratic model: by enumeration, exchange and recursion.

Columns are taken in one at a time, as in a Cholesky factorisation. Taking c leaves, of every other,

    l = I[:, c] / √I[c, c],    t ← t − l t[c] / √I[c, c],    I ← I − l l′

of which only the diagonal is kept. So adding a threshold costs one pass over the stops.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np

from flexlogit.engine.jit import helper, kernel
from flexlogit.engine.rowmath import packed
from flexlogit.methods.change.candidates import Candidates
from flexlogit.methods.change.quadratic import Quadratic
from flexlogit.methods.change.shapes import Shape

# The rows of `table`, of `state`, and of what `_gains` finds.
_STOP, _GAP, _W, _WZ, _WZZ, _STEP_FLOOR, _KINK_FLOOR = range(7)
_STEP, _KINK, _STEPS, _ACROSS, _KINKS = range(5)  # Two scores, and their information.
_AT_STOP, _BEST, _SHIFT = range(3)
_IN_FULL = 150  # With no more stops than this, every pair and triple is tried.
_MOST_PARTITIONED = 1_040
_MOST_SWEEPS = 300


class Subset(NamedTuple):
    value: float
    locations: tuple[float, ...]


@dataclass(frozen=True)
class Subsets:
    model: Quadratic
    grid: Candidates
    shape: Shape
    slack: float  # Differences in value that are mere rounding.

    @cached_property
    def _arguments(self) -> tuple[object, ...]:
        model, kinds = self.model, len(self.model.scores)
        table, state = np.zeros((7, model.stops.size)), np.zeros((5, model.stops.size))
        table[: 5 + kinds] = model.stops, self.grid.gaps, *model.powers, *model.floor
        state[:kinds], state[_STEPS : 1 + 2 * kinds] = model.scores, model.diagonal
        return table, model.left, model.right, state, self._spacing, self.shape.jumps

    @cached_property
    def _spacing(self) -> np.ndarray:
        return self.grid.spacing(self.shape)

    def _placed(self, locations: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
        places = self.grid.places(list(locations))
        if self.shape.jumps:
            return places, np.zeros(places.size)
        return places, np.clip(locations - self.grid.stops[places], 0.0, self.grid.gaps[places])

    def beside(self, others: tuple[float, ...], loose: bool = False) -> tuple[float, np.ndarray]:
        """The value with these thresholds, and `_gains` of one more. `loose` kinks may move."""
        found = np.empty((3, len(self.grid)))
        gain = _beside(*self._arguments, *self._placed(others), loose, found)
        return self.model.value + gain, found

    def profile(self, others: tuple[float, ...], loose: bool = False) -> np.ndarray:
        value, found = self.beside(others, loose)
        return value + found[_AT_STOP]

    def with_one(self, others: tuple[float, ...]) -> Subset:
        """Among equals, the lowest location wins."""
        value, (_, gains, shifts) = self.beside(others)
        best = int(np.argmax(gains >= gains.max() - self.slack))
        return Subset(value + gains[best], (*others, float(self.grid.stops[best] + shifts[best])))

    def with_two(self, others: tuple[float, ...], most: int = 1, first: int = 0) -> list[Subset]:
        """For each stop from the `first` on, its best partner above it: the `most` best pairs."""
        found = np.empty((2, len(self.grid)))
        _pairs(*self._arguments, *self._placed(others), first, found)
        best = np.argsort(-found[0], kind="stable")[:most]
        return [
            Subset(self.model.value + gain, (*others, stop, partner))
            for stop, gain, partner in zip(self.grid.stops[best], *found[:, best], strict=True)
            if gain > -np.inf
        ]

    def polished(self, locations: tuple[float, ...]) -> Subset:
        """Each threshold in turn goes to its best place, until none moves."""
        places, shifts = self._placed(locations)
        found, sweeps = np.empty((3, len(self.grid))), _MOST_SWEEPS if len(locations) > 1 else 1
        gain = _ascend(*self._arguments, places, shifts, self.slack, sweeps, found)
        moved = np.sort(self.grid.stops[places] + shifts)
        return Subset(self.model.value + gain, tuple(moved.tolist()))

    def coarse(self, most: int, kept: tuple[float, ...] = (), whole: int = _IN_FULL) -> Subsets:
        """On about `most` stops and those `kept`, unless there are no more than `whole`."""
        grid = self.grid
        if len(grid) <= max(most, whole):
            return self
        firsts = np.flatnonzero(np.diff(grid.shares, prepend=-1.0))
        if len(firsts) <= _IN_FULL // 3:  # Few values, and kinks at the ends or middles of gaps.
            lasts = np.append(firsts[1:], len(grid)) - 1
            picks = np.concatenate([firsts, (firsts + lasts) // 2, lasts])
        else:
            picks = grid.values.searchsorted(grid.thinned(most, most // 12).values)
        some = grid.take(picks := np.union1d(picks, grid.places(list(kept))))
        return Subsets(self.model.take(picks), some, self.shape, self.slack)

    def best(
        self, count: int, most: int, fewer: tuple[float, ...], are_means: bool = False
    ) -> list[Subset]:
        """Up to `most` good sets of `count` thresholds, and what polishing makes of them; the
        best first. `fewer` is the best set of one less, if that is known. If the segments
        `are_means` of a least-squares model, the recursion needs no help.
        """
        if count == 1:
            return [self.with_one(())]
        found = []
        if self.shape.jumps and self.model.totals.any():
            found.append(self.coarse(400, fewer, _MOST_PARTITIONED)._partition(count))
        if are_means and found[0].value > -np.inf:
            return [self.polished(found[0].locations)]
        if count <= 3:
            found += self._enumerated(count, most)
        else:
            found += self._enumerated(count % 2 + 2, 1)
            while found and len(found[-1].locations) < count:
                last = found.pop().locations
                found += self.coarse(96, last).with_two(last)
        if fewer:
            found.append(self.with_one(fewer))
        found = [each for each in found if each.value > -np.inf and len(each.locations) == count]
        climbed = sorted((self.polished(each.locations) for each in found), reverse=True)
        if count > 3 and climbed:
            climbed.insert(0, self._exchanged(climbed[0]))
        found = self._distinct(found * (most > 3) + climbed)
        return found or [Subset(-np.inf, ())]

    def _distinct(self, found: list[Subset]) -> list[Subset]:
        """The best of those that cut the rows alike, in falling order of value."""
        kept: dict[bytes, Subset] = {}
        for value, locations in sorted(found, reverse=True):
            ordered = sorted(locations)
            key = self.grid.shares[self.grid.places(ordered)].tobytes()
            kept.setdefault(key, Subset(value, tuple(ordered)))
        return list(kept.values())

    def _enumerated(self, count: int, most: int) -> list[Subset]:
        if count == 2:
            return self._distinct(self.coarse(192).with_two((), 6 * most))[:most]
        some, found = self.coarse(48), []
        for stop, after in zip(some.grid.stops.tolist(), some._spacing.tolist(), strict=True):
            found += some.with_two((stop,), 1 + most // 3 * (most > 3), after)
        return self._distinct(sorted(found, reverse=True)[: 12 * most])[:most]

    def _exchanged(self, best: Subset) -> Subset:
        """Each pair in turn gives way to the best pair."""
        while True:
            start, some = best, self.coarse(64, best.locations)
            for kept in combinations(start.locations, len(start.locations) - 2):
                for other in some.with_two(kept):
                    if set(some.grid.places(list(other.locations))) != set(
                        some.grid.places(list(start.locations))
                    ):
                        best = max(best, self.polished(other.locations))
            if best.value <= start.value + 10 * self.slack:
                return start

    def _partition(self, count: int) -> Subset:
        """Bellman's recursion for jumps, which is exact if the segments share no term."""
        model, places = self.model, np.zeros(count, dtype=np.int64)
        level = model.scores[0]
        above = np.array([level, model.scores[-1] + model.stops * level, *model.powers]).T
        sums = packed(np.vstack([above, np.zeros(5), np.append([0.0, 0.0], model.totals)]))
        if _recursion(sums, self.shape.bends, self._spacing, places) == -np.inf:
            return Subset(-np.inf, ())
        locations = tuple(self.grid.stops[places].tolist())
        return Subset(self.beside(locations)[0], locations)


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
    level, last = a - b * table[_STOP, stop], kinds - 1
    for g in range(count):
        higher = max(g, stop)
        own = level * table[_W, higher] + b * table[_WZ, higher]
        basis[depth, 0, g] = own
        basis[depth, 1, g] = (
            level * table[_WZ, higher] + b * table[_WZZ, higher] - table[_STOP, g] * own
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
    floor = a * a * table[_STEP_FLOOR, stop] + b * b * table[_KINK_FLOOR, stop]
    scale = 1.0 / np.sqrt(size) if size > floor else 0.0
    z = scale * (a * state[_STEP, stop] + b * state[_KINK, stop])
    for g in range(count):
        basis[depth, 0, g] *= scale
    for g in range(count):
        state[_STEP, g] -= z * basis[depth, 0, g]
        state[_STEPS, g] -= basis[depth, 0, g] * basis[depth, 0, g]
    for g in range(count * last):
        kink = basis[depth, 1, g] = basis[depth, 1, g] * scale
        state[_KINK, g] -= z * kink
        state[_ACROSS, g] -= basis[depth, 0, g] * kink
        state[_KINKS, g] -= kink * kink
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
        has_step, floor, shift = tt > table[_STEP_FLOOR, g], table[_KINK_FLOOR, g], 0.0
        gain = best = 0.5 * t * t / tt if has_step and jumps else 0.0
        if bends and not jumps:
            gain = best = 0.5 * u * u / uu if uu > floor else 0.0
        if bends and (jumps or table[_GAP, g] > 0.0):
            ratio = tu / tt if has_step else 0.0
            rest = uu - ratio * tu
            slope = (u - ratio * t) / rest if rest > floor else 0.0
            if jumps:
                gain = best = gain + 0.5 * slope * slope * rest
            else:  # The best kink is where two free lines cross, or else at an end of the gap.
                crossing, edge = (ratio - t / (tt * slope) if slope else 0.0), table[_GAP, g]
                shift = crossing if 0.0 < crossing < edge else edge * (1.0 - 1e-7)
                size = uu - shift * (2.0 * tu - shift * tt)
                inside = 0.5 * (u - shift * t) ** 2 / size if size > floor else 0.0
                best, shift = (inside, shift) if inside > gain else (gain, 0.0)
        out[_AT_STOP, g], out[_BEST, g], out[_SHIFT, g] = gain, best, shift


@helper
def _exclude(spacing: np.ndarray, places: np.ndarray, skipped: int, out: np.ndarray) -> None:
    for each in range(places.size):
        g = spacing[places[each]] - 1
        while each != skipped and g >= 0 and spacing[g] > places[each]:
            out[_AT_STOP, g] = out[_BEST, g] = -np.inf
            g -= 1


@kernel
def _beside(
    table: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    start: np.ndarray,
    spacing: np.ndarray,
    jumps: bool,
    places: np.ndarray,
    shifts: np.ndarray,
    loose: bool,
    out: np.ndarray,
) -> float:
    state, basis = np.empty(start.shape), np.empty((2 * places.size, 2, table.shape[1]))
    zero, none = np.int64(0), np.int64(-1)
    _copy(start, state)
    gain, _ = _take_all(
        table, left, right, state, basis, zero, jumps or loose, places, shifts, none
    )
    _gains(table, state, jumps, left.shape[0] == 2, zero, out)
    _exclude(spacing, places, none, out)
    return gain


@kernel
def _ascend(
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
    state, basis = np.empty(start.shape), np.empty((2 * places.size, 2, table.shape[1]))
    value, still, zero = -np.inf, 0, np.int64(0)
    for turn in range(sweeps * places.size):
        own = turn % places.size
        _copy(start, state)
        gain, _ = _take_all(table, left, right, state, basis, zero, jumps, places, shifts, own)
        _gains(table, state, jumps, left.shape[0] == 2, zero, out)
        _exclude(spacing, places, own, out)
        best = 0
        for g in range(table.shape[1]):
            best = g if out[_BEST, g] > out[_BEST, best] + slack else best
        reached = gain + out[_BEST, best]
        still = 1 if reached > value + slack else still + 1
        if reached > value:
            value, places[own], shifts[own] = reached, best, out[_SHIFT, best]
        if still >= places.size:
            break
    return value


@kernel
def _pairs(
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
        if stop < first or allowed[_BEST, stop] < 0.0 or spacing[stop] >= count:
            continue
        _copy(fixed, state)
        gain, _ = _take_all(table, left, right, state, basis, depth, jumps, own, unshifted, none)
        _gains(table, state, jumps, left.shape[0] == 2, spacing[stop], found)
        for g in range(spacing[stop], count):
            total = base + gain + found[_BEST, g] + allowed[_BEST, g]
            if total > out[0, stop]:
                out[0, stop], out[1, stop] = total, table[_STOP, g] + found[_SHIFT, g]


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
def _recursion(sums: np.ndarray, bends: bool, spacing: np.ndarray, places: np.ndarray) -> float:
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
