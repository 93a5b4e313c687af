"""The data of a mixture, arranged by unit: a row, or a group of rows that share a cluster."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np

from flexlogit.engine.chunks import spans
from flexlogit.engine.rowmath import BLOCK, packed
from flexlogit.families import Outcome

_CHUNK_ROWS = 8192
_FEW_COLUMNS = 12
_PER_ROW = ("trials", "offset", "counts")
_SHORTEST_STRETCH = 96  # Rows.


@dataclass(frozen=True)
class Units:
    x: np.ndarray  # (columns, rows)
    outcome: Outcome  # Its counts are repeats within a unit.
    starts: np.ndarray  # Each unit's first row, and then the number of rows.
    counts: np.ndarray  # How many times each unit occurs.
    z: np.ndarray  # (membership columns, units)

    @classmethod
    def of(
        cls, x: np.ndarray, z: np.ndarray, outcome: Outcome, groups: np.ndarray | None = None
    ) -> Self:
        """`groups` must be sorted. Without them, a repeated row is a repeated unit."""
        rows = len(outcome)
        if groups is None:
            starts, counts = np.arange(rows + 1), outcome.counts
            outcome = replace(outcome, counts=np.ones(rows))
        else:
            starts = np.append(np.flatnonzero(np.diff(groups, prepend=-1)), rows)
            counts, z = np.ones(starts.size - 1), z[:, starts[:-1]]
        parts = {name: packed(getattr(outcome, name)) for name in ("y", *_PER_ROW)}
        whole = replace(outcome, **parts)
        return cls(packed(x), whole, starts, packed(counts), packed(z))

    def __len__(self) -> int:
        return self.counts.size

    @property
    def rows(self) -> int:
        return self.x.shape[1]

    @cached_property
    def is_grouped(self) -> bool:
        return self.rows > len(self) or bool((self.outcome.counts != 1).any())

    @property
    def all_rows(self) -> Outcome:
        """The outcome, with counts that include the repeats of whole units."""
        return replace(self.outcome, counts=self.outcome.counts * self.per_row(self.counts))

    @cached_property
    def sizes(self) -> np.ndarray:
        """Observations in one copy of each unit."""
        return np.diff(np.append(0.0, np.cumsum(self.outcome.counts))[self.starts])

    @cached_property
    def stretches(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Runs of units, each as its blocks and the columns that are not all zero in it.

        Sorted by level, a run touches only a few of a large factor's columns.
        """
        if len(self.x) <= _FEW_COLUMNS or not len(self):
            return [(self._blocks(0, len(self), BLOCK), np.arange(len(self.x)))]
        edges = self._blocks(0, len(self), _SHORTEST_STRETCH)
        touched = np.logical_or.reduceat(self.x != 0, self.starts[edges[:-1]], axis=1).T
        firsts, columns = [0], [touched[0]]
        for first, own in zip(edges[:-1], touched, strict=True):
            if (columns[-1] | own).sum() > max(_FEW_COLUMNS, 1.2 * own.sum()):
                firsts.append(first)
                columns.append(own)
            columns[-1] = columns[-1] | own
        return [
            (self._blocks(*ends, BLOCK), np.flatnonzero(each))
            for ends, each in zip(pairwise([*firsts, len(self)]), columns, strict=True)
        ]

    def _blocks(self, first: int, end: int, rows: int) -> np.ndarray:
        """The first unit of each block of about so many rows, and then `end`."""
        marks = np.arange(self.starts[first], self.starts[end], rows)
        return np.unique(np.append(np.searchsorted(self.starts, marks), end))

    @cached_property
    def patterns(self) -> tuple[np.ndarray, np.ndarray]:
        """Membership columns and their counts: a single pattern if all units are alike."""
        if len(self) and (self.z == self.z[:, :1]).all():
            return packed(self.z[:, :1]), self.counts.sum(keepdims=True)
        return self.z, self.counts

    def per_row(self, values: np.ndarray) -> np.ndarray:
        """Per-unit values, along the last axis, repeated for each row."""
        return np.repeat(values, np.diff(self.starts), axis=-1)

    def rows_of(self, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their rows, and where each unit's begin among those."""
        lengths = self.starts[units + 1] - self.starts[units]
        starts = np.append(0, np.cumsum(lengths))
        return np.repeat(self.starts[units] - starts[:-1], lengths) + np.arange(starts[-1]), starts

    def take(self, units: np.ndarray, counts: np.ndarray | None = None) -> Self:
        rows, starts = self.rows_of(units)
        counts = self.counts[units] if counts is None else packed(counts)
        x, z = self.x.take(rows, axis=1), self.z.take(units, axis=1)
        return type(self)(x, self.outcome.take(rows), starts, counts, z)

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        def join(name: str) -> np.ndarray:
            return np.concatenate([getattr(part.outcome, name) for part in parts])

        lengths = np.concatenate([np.diff(part.starts) for part in parts])
        return cls(
            np.hstack([part.x for part in parts]),
            Outcome.of(join("y"), **{name: join(name) for name in _PER_ROW}),
            np.append(0, np.cumsum(lengths)),
            np.concatenate([part.counts for part in parts]),
            np.hstack([part.z for part in parts]),
        )

    def chunked(self) -> list[Self]:
        firsts = np.searchsorted(self.starts, [s.start for s in spans(self.rows, _CHUNK_ROWS)])
        if firsts.size == 1:
            return [self]
        parts = np.split(np.arange(len(self)), firsts[1:])
        return [self.take(part) for part in parts if part.size]

    def repeated(self) -> Self:
        """Each copy of a unit as a unit of its own."""
        units = np.repeat(np.arange(len(self)), self.counts.astype(np.int64))
        return self.take(units, np.ones(units.size))

    def _row_columns(self) -> list[np.ndarray]:
        outcome = self.outcome
        return [*self.x, outcome.y, outcome.trials, outcome.offset, *self.per_row(self.z)]

    def canonical_order(self) -> np.ndarray:
        """Of the units, whatever order their rows came in. Groups are sorted by name already."""
        if self.rows > len(self):
            return np.arange(len(self))
        return self._by_level(np.argsort(mixed(self._row_columns())))

    def _by_level(self, order: np.ndarray) -> np.ndarray:
        """Single rows in that order, but with those together that share a rarely used column."""
        if len(self.x) <= _FEW_COLUMNS:
            return order
        used = self.x != 0
        rare = used[[8 * self.counts[each].sum() < self.counts.sum() for each in used]]
        return order[np.argsort(rare.argmax(axis=0)[order], kind="stable")] if len(rare) else order

    def collapsed(self) -> Self:
        """Equal rows as one, in an order that depends on neither row order nor units.

        That order is what makes random starts, and so results, the same for shuffled rows.
        """
        if not len(self):
            return self
        outcome, columns = self.outcome, self._row_columns()
        key = mixed(columns)
        if self.is_grouped:
            unit = self.per_row(np.arange(len(self)))
            order, columns = np.lexsort((key, unit)), [*columns, unit]
        else:
            order = self._by_level(np.argsort(key))
        is_new = np.zeros(self.rows, dtype=bool)
        for column in columns:
            ordered = column[order]
            is_new[1:] |= ordered[1:] != ordered[:-1]
        firsts = np.append(0, np.flatnonzero(is_new))
        rows = order[firsts]
        if not self.is_grouped:
            return self.take(rows, np.add.reduceat(self.counts[order], firsts))
        merged = replace(outcome.take(rows), counts=np.add.reduceat(outcome.counts[order], firsts))
        return self.of(self.x[:, rows], self.z[:, unit[rows]], merged, unit[rows])


def mixed(columns: list[np.ndarray]) -> np.ndarray:
    """One number per row, different for different rows, that keeps its order in any units."""
    key = np.zeros(columns[0].size)
    for place, column in enumerate(columns):
        low, high = column.min(), column.max()
        if high > low:
            key += (column - low) * (np.exp(np.sin(place + 1.0)) / (high - low))
    return key
