"""How rows depend on each other: by sampling unit, along time, or through random effects."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd


def sorting(codes: np.ndarray) -> np.ndarray:
    """A stable order. NumPy sorts short integers in linear time."""
    is_short = codes.max(initial=0) < 2**16
    return np.argsort(codes.astype(np.uint16) if is_short else codes, kind="stable")


def varies_within(codes: np.ndarray, values: np.ndarray) -> bool:
    some = np.empty(codes.max(initial=-1) + 1)
    some[codes] = values
    return bool((some[codes] != values).any())


def _recoded(codes: np.ndarray) -> tuple[np.ndarray, slice]:
    """From 0, and the range that they had. A chunk holds a run of the levels."""
    low = int(codes.min()) if codes.size else 0
    return codes - low, slice(low, int(codes.max(initial=-1)) + 1)


@dataclass(frozen=True)
class Grouping:
    """The rows of a factor that has random effects."""

    codes: np.ndarray
    names: np.ndarray  # Of the levels.
    z: np.ndarray  # (terms, rows)
    # What one pass over these rows leaves for the next to start from.
    memory: dict[str, Any] = field(default_factory=dict, repr=False)

    def take(self, rows: np.ndarray | slice) -> Self:
        codes, levels = _recoded(self.codes[rows])
        return type(self)(codes, self.names[levels], np.ascontiguousarray(self.z[:, rows]))

    @cached_property
    def order(self) -> np.ndarray:
        return sorting(self.codes)

    @cached_property
    def starts(self) -> np.ndarray:
        return np.append(0, np.cumsum(np.bincount(self.codes, minlength=len(self.names))))


@dataclass(frozen=True)
class RiskSets:
    """Each stratum has a cell for the time before its first event, and then one for each time of
    an event. A row is at risk in the cells after its entry, up to its exit. A matched set is a
    stratum of one cell.
    """

    exits: np.ndarray
    entries: np.ndarray | None  # None if all rows are there from the start.
    owners: np.ndarray  # Each cell's stratum.
    times: np.ndarray  # Each cell's.

    @classmethod
    def matched(cls, sets: np.ndarray) -> Self:
        owners = np.arange(sets.max(initial=-1) + 1)
        return cls(sets, None, owners, np.zeros(owners.size))

    @classmethod
    def timed(cls, times: list[np.ndarray], is_event: np.ndarray, strata: np.ndarray) -> Self:
        """`times` are any starts, and then the stops."""
        codes, distinct = pd.factorize(np.concatenate(times))
        order = np.argsort(distinct)
        # Times that differ by rounding alone are tied, whatever their units.
        is_new = np.diff(distinct[order], prepend=-np.inf) > 1e-12 * np.abs(distinct).max()
        ranks, distinct = np.empty(order.size, dtype=np.int64), distinct[order][is_new]
        ranks[order], span = np.cumsum(is_new), distinct.size + 1
        keys = ranks.take(codes).reshape(len(times), -1)
        count = int(strata.max(initial=0)) + 1
        keys = keys + span * strata if count > 1 else keys
        cells = np.union1d(pd.unique(keys[-1][is_event]), span * np.arange(count))
        if span * count <= keys.size:  # A table is quicker than a search for each row.
            found = (cells.searchsorted(np.arange(span * count), "right") - 1).take(keys)
        else:
            found = cells.searchsorted(keys, "right") - 1
        when = np.append(-np.inf, distinct)[cells % span]
        return cls(found[-1], found[0] if len(found) > 1 else None, cells // span, when)

    def take(self, rows: np.ndarray | slice) -> Self:
        entries = None if self.entries is None else self.entries[rows]
        return replace(self, exits=self.exits[rows], entries=entries)


@dataclass(frozen=True)
class Sample:
    """A chunk's part. No unit, and no level of the first grouping, spans two chunks."""

    units: np.ndarray | None = None  # Codes from 0. Without them each row is a unit.
    strata: np.ndarray | None = None
    replicates: np.ndarray | None = None  # (replicates, rows), each over the weight.
    time: np.ndarray | None = None  # In steps. Each unit is then a series.
    groupings: tuple[Grouping, ...] = ()
    sets: RiskSets | None = None

    def take(self, rows: np.ndarray | slice) -> Self:
        def part(values: np.ndarray | None) -> np.ndarray | None:
            return None if values is None else values[..., rows]

        return replace(
            self,
            units=None if self.units is None else _recoded(self.units[rows])[0],
            strata=part(self.strata),
            replicates=part(self.replicates),
            time=part(self.time),
            groupings=tuple(each.take(rows) for each in self.groupings),
            sets=self.sets and self.sets.take(rows),
        )


@dataclass(frozen=True, eq=False)
class Design:
    """What is known of the sampling units. Arrays have an entry for each stratum."""

    sizes: np.ndarray  # Units in the design, in the subset or not; 0 if all are in the rows.
    unsampled: np.ndarray  # The finite population correction, 1 − f.
    scales: np.ndarray | None = None  # Of each replicate's squared deviation.
    replicate_df: float = np.inf

    @property
    def is_stratified(self) -> bool:
        return self.sizes.size > 1

    @cached_property
    def centring(self) -> np.ndarray:
        """1/n, where a stratum's n units are compared with their own mean; else 0."""
        return self.is_stratified * (self.sizes > 1) / np.maximum(self.sizes, 1)

    @cached_property
    def factors(self) -> np.ndarray:
        """(1 − f) n/(n − 1)"""
        return self.unsampled / (1 - self.centring)


@dataclass(frozen=True, eq=False)
class RandomTerm:
    label: str
    names: tuple[str, ...]
    mask: np.ndarray  # Which entries of its covariance's Cholesky factor are estimated.


@dataclass(frozen=True)
class Dependence:
    design: Design | None = None
    is_series: bool = False
    random: tuple[RandomTerm, ...] = ()  # The one with most levels first.
    is_weighted: bool = False
    dispersion: float | None = None  # As given, for a fit with random effects.

    def __bool__(self) -> bool:
        return self.design is not None or self.is_series or bool(self.random)
