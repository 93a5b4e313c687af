"""Rows in order of the threshold variable, and the places where they may be cut."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from flexlogit.engine import parallel
from flexlogit.engine.chunks import Chunks, spans
from flexlogit.engine.jit import kernel
from flexlogit.engine.matrix import Matrix
from flexlogit.engine.rowmath import packed
from flexlogit.families import Family, Outcome
from flexlogit.fitting.dispersion import Dispersion
from flexlogit.fitting.rows import Rows
from flexlogit.fitting.sample import Sample


@dataclass(frozen=True)
class Shape:
    """What may change at the threshold. A plateau is fitted as a hinge in the reversed variable."""

    jumps: bool
    bends: bool
    has_trend: bool  # Whether the variable has a slope of its own under the null.
    mirrored: bool = False

    @property
    def is_continuous(self) -> bool:
        return not self.jumps

    @property
    def changes(self) -> int:
        return self.jumps + self.bends

    def columns(self, z: np.ndarray, location: float) -> list[np.ndarray]:
        jump = [(z > location).astype(float)] if self.jumps else []
        return jump + ([np.maximum(z - location, 0.0)] if self.bends else [])


SHAPES = {
    "step": Shape(jumps=True, bends=False, has_trend=False),
    "segmented": Shape(jumps=False, bends=True, has_trend=True),
    "hinge": Shape(jumps=False, bends=True, has_trend=False),
    "plateau": Shape(jumps=False, bends=True, has_trend=False, mirrored=True),
    "step_slope": Shape(jumps=True, bends=True, has_trend=True),
}


@dataclass(frozen=True)
class Series:
    family: Family
    values: np.ndarray  # The variable in its own units, in the order of the rows.
    origin: float
    unit: float  # Negative if mirrored.
    outcome: Outcome
    chunks: Chunks[Rows]  # The null model's rows, in order.
    ends: np.ndarray  # For each candidate, the number of rows at or below it.

    @cached_property
    def z(self) -> np.ndarray:
        """The variable as fitted: rising, and from about -1 to 1 over the candidates."""
        return (self.values - self.origin) / self.unit

    @cached_property
    def stops(self) -> np.ndarray:
        return self.z[self.ends - 1]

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
        return self.cumulative(np.ones(len(self.values)))

    @cached_property
    def observations(self) -> float:
        return float(self.outcome.counts.sum())

    def weighted(self, weighting: Dispersion | None) -> Self:
        if weighting is None:
            return self
        outcome = replace(self.outcome, weights=weighting.precisions(self.family, self.outcome))
        return replace(
            self, outcome=outcome, chunks=self.chunks.derive(weighting.reweighted, self.family)
        )

    def cumulative(self, values: np.ndarray) -> np.ndarray:
        """For each candidate, the sum over the observations at or below it."""
        if self.outcome.has_counts:
            values = self.outcome.counts * values
        sums = np.empty(self.ends.size)
        _running_sums(packed(values), self.ends, sums)
        return sums

    def means_around(self, location: float) -> list[float]:
        """Per trial, at or below the location and above it."""
        outcome, cut = self.outcome, np.searchsorted(self.z, location, side="right")
        sides = outcome.take(slice(None, cut)), outcome.take(slice(cut, None))
        return [
            float(
                np.sum(side.shares * self.family.observed(side)) / np.sum(side.shares * side.trials)
            )
            for side in sides
        ]

    def in_units(self, z: np.ndarray | float) -> np.ndarray:
        """Observed values come back exactly."""
        nearest = np.minimum(np.searchsorted(self.z, z), len(self.z) - 1)
        return np.where(
            self.z[nearest] == z, self.values[nearest], self.origin + self.unit * np.asarray(z)
        )

    def with_columns(self, columns: Callable[[np.ndarray], list[np.ndarray]]) -> Chunks[Rows]:
        """The rows with more columns, which are made from z and come first."""
        z = self.z

        def widened(part: tuple[Rows, slice]) -> Rows:
            rows, where = part
            return replace(rows, matrix=rows.matrix.prepended(columns(z[where])))

        return Chunks(self.parts).passing(widened)

    def eta(self, coefficients: np.ndarray) -> np.ndarray:
        return np.concatenate(list(self.chunks.map(Rows.eta, coefficients)))

    @classmethod
    def of(
        cls,
        family: Family,
        values: np.ndarray,
        outcome: Outcome,
        encode: Callable[[np.ndarray], Matrix],
        trim: float,
        mirrored: bool,
        sample: Sample | None = None,
    ) -> Self:
        """`encode` gives the null model's columns for given rows. Dependent rows have a `sample`,
        and stay in one chunk.
        """
        order = np.argsort(values)
        ordered = values[order]
        ends = np.flatnonzero(ordered[1:] != ordered[:-1]) + 1
        counts = outcome.counts
        below = np.cumsum(counts[order])[ends - 1] if outcome.has_counts else ends
        total = counts.sum()
        low, high = np.searchsorted(
            below, [trim * total - 1e-9 * trim * total, (1 - trim) * total * (1 + 1e-12)]
        )
        ends = ends[low:high]
        first, last = ordered[ends[[0, -1]] - 1] if ends.size else ordered[[0, -1]]
        unit = (last - first) / 2 or (ordered[-1] - ordered[0]) / 2 or 1.0
        if mirrored:
            ends = len(order) - np.searchsorted(ordered, ordered[ends - 1][::-1])
            # Nothing lies before a plateau that starts at the lowest value.
            ends = ends[ends < len(order)]
            order, ordered, unit = order[::-1].copy(), ordered[::-1], -unit
        outcome = outcome.take(order)

        def rows(part: slice) -> Rows:
            return Rows(encode(order[part]), outcome.take(part))

        if sample is None:
            chunks = Chunks(parallel.in_order(rows, spans(len(order))))
        else:
            chunks = Chunks([replace(rows(slice(None)), sample=sample.take(order))])
        return cls(family, ordered, float((first + last) / 2), float(unit), outcome, chunks, ends)


@kernel
def _running_sums(values: np.ndarray, ends: np.ndarray, sums: np.ndarray) -> None:
    total, start = 0.0, 0
    for place in range(ends.size):
        for row in range(start, ends[place]):
            total += values[np.uint64(row)]
        sums[place], start = total, ends[place]
