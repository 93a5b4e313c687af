"""A model's rows along the threshold variable z, which each chunk carries."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from flexlogit.engine.chunks import Chunks
from flexlogit.engine.jit import kernel
from flexlogit.engine.rowmath import packed
from flexlogit.families import Family, Outcome
from flexlogit.fitting.dispersion import Dispersion
from flexlogit.fitting.rows import Rows
from flexlogit.methods.change.candidates import Candidates
from flexlogit.methods.change.shapes import multiplier

Columns = Callable[[np.ndarray], list[np.ndarray]]  # From what the rows carry.


@dataclass(frozen=True)
class Series:
    """Rows in one machine's memory are in order of z, and can be seen `whole`. All that follows
    `with_columns` here needs that.
    """

    family: Family
    chunks: Chunks[Rows]
    candidates: Candidates
    whole: tuple[Outcome, np.ndarray] | None = None

    def weighted(self, weighting: Dispersion | None) -> Self:
        if weighting is None:
            return self
        return self.with_outcomes(partial(_reweighted, weighting, self.family))

    def with_outcomes(self, change: Callable[[Rows], Rows]) -> Self:
        chunks = self.chunks.derive(change)
        if self.whole is None:
            return replace(self, chunks=chunks)
        outcome = Outcome.joined([each.outcome for each in chunks.items])
        return replace(self, chunks=chunks, whole=(outcome, self.whole[1]))

    def widened(self, columns: Columns) -> Self:
        return replace(self, chunks=self.chunks.derive(partial(_widened, columns)))

    def with_columns(self, columns: Columns) -> Chunks[Rows]:
        """The rows with more columns, which come first."""
        return self.chunks.passing(partial(_widened, columns))

    @property
    def outcome(self) -> Outcome:
        assert self.whole is not None
        return self.whole[0]

    @property
    def carried(self) -> np.ndarray:
        assert self.whole is not None
        return self.whole[1]

    @property
    def z(self) -> np.ndarray:
        return self.carried[0]

    @cached_property
    def m(self) -> np.ndarray:
        found = multiplier(self.carried, self.candidates.group)
        return np.broadcast_to(1.0, self.z.size) if found is None else found

    @cached_property
    def ends(self) -> np.ndarray:
        """For each candidate, the number of rows at or below it."""
        stops = self.candidates.stops
        first, last = self.z.searchsorted(stops[[0, -1]], "right")
        if last - first == stops.size - 1:  # No ties, which spares a search for each.
            return np.arange(first, last + 1)
        return self.z.searchsorted(stops, "right")

    @cached_property
    def parts(self) -> list[tuple[Rows, slice]]:
        """Each chunk, and where its rows lie in the series."""
        ends = np.cumsum([len(each) for each in self.chunks.items]).tolist()
        return [
            (each, slice(end - len(each), end))
            for each, end in zip(self.chunks.items, ends, strict=True)
        ]

    @cached_property
    def below(self) -> np.ndarray:
        """For each candidate, the observations at or below it."""
        if not self.outcome.has_counts:
            return self.ends.astype(float)
        return self.cumulative(np.ones(self.z.size))

    @cached_property
    def observations(self) -> float:
        return float(self.outcome.counts.sum()) if self.outcome.has_counts else float(self.z.size)

    def cumulative(self, values: np.ndarray) -> np.ndarray:
        """For each candidate, the sum over the observations at or below it."""
        if self.outcome.has_counts:
            values = self.outcome.counts * values
        sums = np.empty(self.ends.size)
        _running_sums(packed(values), self.ends, sums)
        return sums


def _widened(columns: Columns, rows: Rows) -> Rows:
    return replace(rows, matrix=rows.matrix.prepended(columns(rows.carried)))


def _reweighted(weighting: Dispersion, family: Family, rows: Rows) -> Rows:
    return weighting.reweighted(rows, family)


@kernel
def _running_sums(values: np.ndarray, ends: np.ndarray, sums: np.ndarray) -> None:
    total, start = 0.0, 0
    for place in range(ends.size):
        for row in range(start, ends[place]):
            total += values[np.uint64(row)]
        sums[place], start = total, ends[place]
