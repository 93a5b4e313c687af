"""The places where rows may be cut: how near the ends, and how near each other."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from flexlogit.engine.chunks import Chunks
from flexlogit.methods.change.shapes import Shape

CORE = 0.1  # The published trim. The largest score test stays this far from either end.
LEAST_ROWS, LEAST_EVENTS = 3, 5  # In a segment; for counts, expected at the overall rate.
_SKETCH = 2_048
_FEWEST_KINKS = 200  # A kink's profile is drawn on at least this many points.


@dataclass(frozen=True)
class Tally:
    """Some rows' values in rising order, and the size of each: its rows, trials or exposure."""

    values: np.ndarray
    sizes: np.ndarray

    def distinct(self, lows: np.ndarray, highs: np.ndarray, most: int) -> np.ndarray:
        """Up to `most` of the values strictly between each low and high."""
        firsts, ends = self.values.searchsorted(lows, "right"), self.values.searchsorted(highs)
        return np.unique(self.values[_spread_over(firsts, ends, most)])

    def around(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The size at or below each of these values, and the next value above it."""
        ends = self.values.searchsorted(values, "right")
        return np.append(0.0, np.cumsum(self.sizes))[ends], np.append(self.values, np.inf)[ends]


def _spread_over(firsts: np.ndarray, ends: np.ndarray, most: int) -> np.ndarray:
    """Positions in each range: all, or `most` of them evenly, with the first and the last."""
    counts = np.clip(ends - firsts, 0, most)
    ranks = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    strides = (ends - firsts - 1) / np.maximum(counts - 1, 1)
    return np.repeat(firsts, counts) + np.rint(ranks * np.repeat(strides, counts)).astype(np.int64)


@dataclass(frozen=True)
class Candidates:
    """Values rise: those of a mirrored shape have their signs changed."""

    values: np.ndarray
    following: np.ndarray  # The next value that a row has.
    shares: np.ndarray  # Of the total size, at or below each.
    origin: float = 0.0
    unit: float = 1.0
    least: float = 0.0  # The smallest share that a segment may have.
    group: int | None = None  # The one whose rows these are.
    tallies: Chunks[Tally] | None = None  # On Dask, where these are only some of the candidates.

    def __len__(self) -> int:
        return self.values.size

    @classmethod
    def of(cls, tallies: Chunks[Tally]) -> Self:
        """Every distinct value; or on Dask, enough of them to start from."""
        if tallies.is_local:
            (tally,) = tallies.items
            values = tally.values
            lasts = np.append(np.flatnonzero(values[1:] != values[:-1]), values.size - 1)
            is_even = tally.sizes.strides == (0,)
            sizes = lasts + 1.0 if is_even else np.cumsum(tally.sizes)[lasts]
            values = values if lasts.size == values.size else values[lasts]
            return cls(values, np.append(values[1:], np.inf), sizes / sizes[-1])
        empty = cls(np.zeros(0), np.zeros(0), np.zeros(0), tallies=tallies)
        found = empty.between(np.array([-np.inf]), np.array([np.inf]), _SKETCH)
        near = min(len(found) - 1, 4)  # The first and last few rows decide where the search ends.
        ends = found.values[[0, -1 - near]], found.values[[near, -1]]
        return found.joined(found.between(*ends, _SKETCH // 4))

    @cached_property
    def stops(self) -> np.ndarray:
        """As fitted."""
        return (self.values - self.origin) / self.unit

    @cached_property
    def is_whole(self) -> np.ndarray:
        """Whether no row lies between each candidate and the next."""
        return np.append(self.following[:-1] >= self.values[1:], True)

    @cached_property
    def gaps(self) -> np.ndarray:
        """How far above each a kink can move before it passes a row, or the next candidate."""
        return np.diff(self.stops, append=self.stops[-1]) * self.is_whole

    def spacing(self, shape: Shape) -> np.ndarray:
        """For a threshold at each, the first place for the next. A slope needs two values."""
        after = self.shares.searchsorted(self.shares + max(self.least * (1 - 1e-9), 1e-14))
        if shape.bends:
            steps = np.where(self.is_whole[:-1], np.diff(self.shares) > 0, 2)
            ranks = np.append(0, np.cumsum(steps))
            after = np.maximum(after, ranks.searchsorted(ranks + 2))
        return after

    def places(self, locations: np.ndarray | list[float]) -> np.ndarray:
        """The candidate at or below each."""
        return np.maximum(self.stops.searchsorted(locations, "right") - 1, 0)

    def apart(self, shape: Shape, locations: list[float]) -> np.ndarray:
        """Whether each leaves room for thresholds at these locations."""
        after, places = self.spacing(shape), self.places(locations)[:, None]
        return ((np.arange(len(self)) >= after[places]) | (after <= places)).all(axis=0)

    def snapped(self, z: float) -> float:
        """A kink that differs from a candidate by rounding alone is at it."""
        nearest = float(self.stops[np.abs(self.stops - z).argmin()])
        return nearest if abs(nearest - z) < 1e-12 else z

    def in_units(self, z: np.ndarray | float) -> np.ndarray:
        """Observed values come back exactly."""
        nearest = np.minimum(self.stops.searchsorted(z), len(self) - 1)
        scaled = self.origin + self.unit * np.asarray(z)
        return np.where(self.stops[nearest] == z, self.values[nearest], scaled)

    def take(self, picks: np.ndarray | slice) -> Self:
        values, following, shares = self.values[picks], self.following[picks], self.shares[picks]
        return replace(self, values=values, following=following, shares=shares)

    def joined(self, other: Candidates) -> Self:
        values, picks = np.unique(np.append(self.values, other.values), return_index=True)
        following = np.append(self.following, other.following)[picks]
        shares = np.append(self.shares, other.shares)[picks]
        return replace(self, values=values, following=following, shares=shares)

    def between(self, lows: np.ndarray, highs: np.ndarray, most: int) -> Self:
        """Up to about `most` candidates strictly between each of these values and its partner."""
        if self.tallies is None:
            ranges = self.values.searchsorted(lows, "right"), self.values.searchsorted(highs)
            return self.take(_spread_over(*ranges, most))
        seen = np.unique(np.concatenate(list(self.tallies.map(Tally.distinct, lows, highs, most))))
        values = seen[
            _spread_over(seen.searchsorted(lows, "right"), seen.searchsorted(highs), most)
        ]
        sizes, nexts = zip(*self.tallies.map(Tally.around, np.append(values, np.inf)), strict=True)
        below, following = np.sum(sizes, axis=0), np.min(nexts, axis=0)
        return replace(self, values=values, following=following[:-1], shares=below[:-1] / below[-1])

    def trimmed(self, trim: float, mirrored: bool = False) -> Self:
        """Those with trim ≤ F ≤ 1 − trim, where F counts up the user's own variable."""
        low, high = trim * (1 - 1e-9), min((1 - trim) * (1 + 1e-12), 1 - 1e-15)
        first, end = self.shares.searchsorted([low, high])
        if mirrored:  # Nothing lies before a plateau that starts at the lowest value.
            first, end = first + 1, min(end + 1, int(self.shares.searchsorted(1 - 1e-15)))
        return replace(self.take(slice(first, end)), least=trim)

    def informative(self, shape: Shape, information: float, needed: int) -> Self:
        """Those that leave the `needed` rows or events on each side, or else a tenth of them.

        A slope needs two values as well.
        """
        least = min(needed / max(information, 1e-300), CORE)
        first, last = int(shape.has_trend), len(self) - 2 - (shape.jumps and shape.bends)
        return self.take(slice(first, max(last + 1, 0))).trimmed(least)

    @cached_property
    def core(self) -> Self:
        inner = self.trimmed(CORE) if self.least < CORE else self
        return inner if len(inner) else self

    def thinned(self, most: int, ends: int = 0) -> Self:
        """Evenly by size, and with so many more toward each end at ever smaller distances."""
        if len(self) <= most + 2 * ends:
            return self
        low, high = self.shares[[0, -1]]
        targets = np.linspace(low, high, most)
        if ends:
            distances = np.geomspace(1 / len(self), 3 / most, ends) * (high - low)
            targets = np.concatenate([targets, low + distances, high - distances])
        picks = np.minimum(self.shares.searchsorted(targets - 1e-13), len(self) - 1)
        return self.take(np.unique(picks))

    def filled(self) -> Self:
        """If they are few, with places between the rows too, where a kink may lie."""
        if not 1 < len(self) < _FEWEST_KINKS:
            return self
        even = np.linspace(self.stops[0], self.stops[-1], _FEWEST_KINKS)[1:-1]
        even = even[np.abs(even[:, None] - self.stops).min(axis=1) > (even[1] - even[0]) / 2]
        if len(self) <= _FEWEST_KINKS // 4:
            even = np.append(even, self.stops[1:] - 1e-6 * np.diff(self.stops))
        below = self.take(self.places(even))
        return self.joined(replace(below, values=self.origin + self.unit * even))

    def multiplicity(self, shape: Shape, square: float, segments: int = 1) -> float:
        """The factor by which a search over them multiplies the tail beyond a squared z.

        It is one more than the expected upcrossings over the tail, in the time T = log(F/(1 − F)):
        T z²/2 for a jump (Miller and Siegmund, 1982), and by Rice's formula T z √(3/8π) for a kink.
        """
        least = max(self.least, 1 / (len(self) + 1))
        span = 2 * segments * math.log(max(1 / (segments * least) - 1, 1.0))
        if shape.jumps:
            return min(1 + span * square / 2, len(self) if self.tallies is None else math.inf)
        return 1 + span * math.sqrt(square * 3 / (8 * math.pi))
