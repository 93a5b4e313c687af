"""The best set of thresholds in a quadratic model: by enumeration, exchange and recursion."""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np

from flexlogit.engine.rowmath import packed
from flexlogit.methods.change import subset_kernels as kernels
from flexlogit.methods.change.candidates import Candidates
from flexlogit.methods.change.quadratic import Quadratic
from flexlogit.methods.change.shapes import Shape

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
        state[:kinds], state[kernels.STEPS : 1 + 2 * kinds] = model.scores, model.diagonal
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
        gain = kernels.beside(*self._arguments, *self._placed(others), loose, -1, found)
        return self.model.value + gain, found

    def profile(self, others: tuple[float, ...], loose: bool = False) -> np.ndarray:
        value, found = self.beside(others, loose)
        return value + found[kernels.AT_STOP]

    def with_one(self, others: tuple[float, ...]) -> Subset:
        """Among equals, the lowest location wins."""
        value, (_, gains, shifts) = self.beside(others)
        best = int(np.argmax(gains >= gains.max() - self.slack))
        return Subset(value + gains[best], (*others, float(self.grid.stops[best] + shifts[best])))

    def with_two(self, others: tuple[float, ...], most: int = 1, first: int = 0) -> list[Subset]:
        """For each stop from the `first` on, its best partner above it: the `most` best pairs."""
        found = np.empty((2, len(self.grid)))
        kernels.pairs(*self._arguments, *self._placed(others), first, found)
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
        gain = kernels.ascend(*self._arguments, places, shifts, self.slack, sweeps, found)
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
        if kernels.recursion(sums, self.shape.bends, self._spacing, places) == -np.inf:
            return Subset(-np.inf, ())
        locations = tuple(self.grid.stops[places].tolist())
        return Subset(self.beside(locations)[0], locations)
