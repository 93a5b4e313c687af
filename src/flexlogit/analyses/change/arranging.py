"""A data set's rows along the threshold variable, with the places where they may be cut."""

from dataclasses import dataclass, replace

import numpy as np

from flexlogit.design.dataset import Dataset
from flexlogit.design.encoding import Encoding
from flexlogit.design.formula import Input
from flexlogit.design.frame import Frame
from flexlogit.design.grouping import group_codes
from flexlogit.design.response import Response
from flexlogit.engine import parallel
from flexlogit.engine.chunks import Chunks, spans
from flexlogit.families import Family, Outcome
from flexlogit.fitting.rows import Rows
from flexlogit.methods.change.candidates import LEAST_EVENTS, LEAST_ROWS, Candidates, Tally
from flexlogit.methods.change.series import Series
from flexlogit.methods.change.shapes import Shape
from flexlogit.results.breaks import Axis

_WORTH_THREADS = 70_000  # Entries of the model matrix.


@dataclass(frozen=True)
class _Reader:
    """All that a worker needs to place its rows."""

    axis: Axis
    response: Response
    sign: int
    by_rows: bool  # Whether shares count rows, and not trials or exposure.
    origin: float = 0.0
    unit: float = 1.0

    def values(self, frame: Frame) -> np.ndarray:
        values = self.axis.variable.read(frame)
        return values if self.sign > 0 else -values

    def partner(self, frame: Frame) -> list[np.ndarray]:
        return [self.axis.multiplier(each.read(frame)) for each in self.axis.partners]

    def scaled(self, values: np.ndarray, partner: list[np.ndarray]) -> np.ndarray:
        z = (values - self.origin) / self.unit
        return np.array([z, *partner]) if partner else z[None]

    def carry(self, frame: Frame) -> np.ndarray:
        return self.scaled(self.values(frame), self.partner(frame))

    def tallies(self, frame: Frame) -> list[tuple[Tally, np.ndarray]]:
        order = np.argsort(values := self.values(frame))
        partner = [each[order] for each in self.partner(frame)]
        return self.by_group(values[order], self.response.read(frame).take(order), partner)

    def by_group(
        self, values: np.ndarray, outcome: Outcome, partner: list[np.ndarray]
    ) -> list[tuple[Tally, np.ndarray]]:
        """Each with its events and its non-events; or with its rows, twice."""
        found, family = [], self.response.family
        for group in range(len(self.axis.by.levels)) if self.axis.by else [None]:
            rows = slice(None) if group is None else np.flatnonzero(partner[0] == group)
            own = outcome.take(rows)
            sizes = (
                own.counts
                if self.by_rows or family.is_relative or not _is_counted(family)
                else family.sizes(own)
            )
            if own.has_counts and sizes is not own.counts:
                sizes = sizes * own.counts
            found.append((Tally(values[rows], sizes), _information(family, own)))
        return found


def _is_counted(family: Family) -> bool:
    return family.distribution.support in ("successes", "counts")


def _information(family: Family, outcome: Outcome) -> np.ndarray:
    if not _is_counted(family):
        return np.full(2, outcome.counts.sum() if outcome.has_counts else len(outcome))
    events = np.sum(outcome.counts * outcome.y)
    if family.distribution.support == "counts" or family.distribution.compared == "times":
        return np.full(2, events)
    return np.array([events, np.sum(outcome.counts * outcome.trials) - events])


def _tally(groups: list[tuple[Tally, np.ndarray]], group: int) -> Tally:
    return groups[group][0]


def _counts(groups: list[tuple[Tally, np.ndarray]], group: int) -> np.ndarray:
    return groups[group][1]


def _distinct_pairs(frame: Frame, axis: Axis, factors: list[Input]) -> int:
    """A group's rows at one value may tell no more than one row does."""
    return np.unique(axis.variable.read(frame) + 1j * group_codes(frame, *factors)).size


def arranged(
    dataset: Dataset, encoding: Encoding, axis: Axis, shape: Shape, trim: float | None
) -> tuple[Series, list[Candidates]]:
    """The series, and each group's candidates. z runs from about −1 to 1 over most rows."""
    family, frames = dataset.family, dataset.frames
    reader = _Reader(axis, dataset.response, -1 if shape.mirrored else 1, trim is not None)
    if frames.is_local:
        (frame,) = frames.items
        order = np.argsort(values := reader.values(frame))
        values, outcome = values[order], dataset.response.read(frame).take(order)
        partner = [each[order] for each in reader.partner(frame)]
        tallies = Chunks([reader.by_group(values, outcome, partner)])
    else:
        tallies = frames.derive(reader.tallies).kept()
    groups, count = [], len(axis.by.levels) if axis.by else 1
    factors = list(dataset.random[0].factors) if dataset.random else dataset.plan.units
    is_tied = factors and trim is None and not dataset.dependence.is_series
    pairs = frames.total(_distinct_pairs, axis, factors) if is_tied else np.inf
    for group in range(count):
        every = Candidates.of(tallies.derive(_tally, group))
        if trim is None:
            needed = LEAST_ROWS if family.has_scale else LEAST_EVENTS
            information = min(tallies.total(_counts, group).min(), pairs / count)
            every = every.informative(shape, information, needed)
        else:
            every = every.trimmed(trim, shape.mirrored)
        groups.append(replace(every, group=group if axis.by else None))
    low, high = np.multiply(reader.sign, axis.variable.extent)[:: reader.sign]
    ends = [each.core.values[[0, -1]] for each in groups if len(each)] or [np.array([low, high])]
    first, last = np.min(ends), np.max(ends)
    origin, unit = float(first + last) / 2, float(last - first or high - low) / 2
    groups = [replace(each, origin=origin, unit=unit) for each in groups]
    reader = replace(reader, origin=origin, unit=unit)
    if not frames.is_local:
        return Series(family, dataset.rows(encoding, reader.carry).kept(), groups[0]), groups
    carried, columns = reader.scaled(values, partner), encoding.read(frame)

    def rows(part: slice) -> Rows:
        matrix = encoding.matrix(columns, order[part], len(frame))
        return Rows(matrix, outcome.take(part), carried=carried[:, part])

    if (
        dataset.dependence or dataset.time or family.is_relative
    ):  # Dependent rows stay in one chunk.
        chunks = Chunks([replace(rows(slice(None)), sample=dataset.sample(frame).take(order))])
    elif len(order) * encoding.width < _WORTH_THREADS:
        chunks = Chunks([rows(slice(None))])
    else:
        chunks = Chunks(parallel.in_order(rows, spans(len(order))))
    return Series(family, chunks, groups[0], (outcome, carried)), groups
