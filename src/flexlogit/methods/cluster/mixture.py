"""A mixture of regressions as an objective for the solver."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from flexlogit.engine import newton, parallel
from flexlogit.engine.chunks import Chunks
from flexlogit.engine.rowmath import packed
from flexlogit.families import Family
from flexlogit.methods.cluster.kernels import membership_pass, mixture_pass
from flexlogit.methods.cluster.units import Units

_NO_LABELS = np.zeros((0, 0), dtype=np.int8)
_NO_JOINTS = np.zeros((0, 0, 0))
_WORTH_A_THREAD = 20_000  # Rows times clusters times points.
_BATCH_ENTRIES = 4_000_000  # Of the information matrices held at once.


@dataclass(frozen=True)
class Layout:
    """Where each cluster's own parameters lie in the vector that the solver moves.

    Own parameters are a table with a row for each cluster: the coefficients, the family's extra
    parameters, and the membership coefficients.
    """

    family: Family
    shared: tuple[bool, ...]  # For each column of x.
    membership: int  # Columns of z; none for a hard partition.
    k: int = 1
    # On each column's coefficient: one row for all clusters, or a row for each.
    penalties: tuple[tuple[float, ...], ...] = ()

    @property
    def columns(self) -> int:
        return len(self.shared)

    @property
    def lead(self) -> int:
        """Own parameters before the membership coefficients."""
        return self.columns + self.family.extra_count

    @cached_property
    def varying(self) -> np.ndarray:
        return np.flatnonzero(~np.array(self.shared))

    @cached_property
    def slots(self) -> np.ndarray:
        names = np.arange(self.k * (self.lead + self.membership)).reshape(self.k, -1)
        names[:, np.flatnonzero(self.shared)] = np.flatnonzero(self.shared)
        names[0, self.lead :] = -1
        slots = np.unique(names, return_inverse=True)[1].reshape(names.shape)
        return slots - (self.membership > 0)

    @cached_property
    def membership_slots(self) -> np.ndarray:
        return np.ascontiguousarray(self.slots[:, self.lead :])

    def slots_of(self, columns: np.ndarray) -> np.ndarray:
        """Without the coefficients of the other columns of x."""
        if columns.size == self.columns:
            return self.slots
        return np.hstack([self.slots.take(columns, axis=1), self.slots[:, self.columns :]])

    @cached_property
    def size(self) -> int:
        common = sum(self.shared)
        return common + self.k * (self.lead - common) + (self.k - 1) * self.membership

    @cached_property
    def penalty(self) -> np.ndarray:
        """On each parameter."""
        found = np.zeros(self.size)
        if self.penalties:
            found[self.slots[:, : self.columns]] = self.penalties
        return found

    def families(self, point: np.ndarray) -> list[Family]:
        """Each cluster's."""
        return list(map(self.family.with_extras, self.unpack(point)[:, self.columns : self.lead]))

    def with_k(self, k: int) -> Self:
        return replace(self, k=k)

    def unpack(self, points: np.ndarray) -> np.ndarray:
        return np.where(self.slots >= 0, points[..., self.slots], 0.0)

    def pack(self, own: np.ndarray) -> np.ndarray:
        own = own.copy()
        own[..., self.lead :] -= own[..., :1, self.lead :].copy()
        points = np.zeros((*own.shape[:-2], self.size + 1))
        points[..., self.slots] = own
        return packed(points[..., :-1])


def _run(
    units: Units, layout: Layout, points: np.ndarray, labels: np.ndarray, joints: np.ndarray
) -> tuple[np.ndarray, ...]:
    count, size = points.shape
    value, gradient = np.zeros(count), np.zeros((count, size))
    complete, missing = np.zeros((2, 0 if len(joints) else count, size, size))
    outcome = units.outcome
    for blocks, present in units.stretches:
        mixture_pass(
            layout.family.compiled, units.x, present, outcome.y, outcome.trials, outcome.offset,
            outcome.counts, units.starts, units.counts, units.z[: layout.membership], blocks,
            units.is_grouped, layout.slots_of(present), points, labels,
            value, gradient, complete, missing, joints,
        )  # fmt: skip
    if layout.membership and len(units) and not len(joints):
        membership_pass(*units.patterns, layout.membership_slots, points, value, gradient, complete)
    return value, gradient, complete - missing, complete


def climb(
    chunks: Chunks[Units],
    layout: Layout,
    starts: np.ndarray,
    *,
    labels: np.ndarray | None = None,
    tolerance: float = 1e-6,
    max_steps: int = 200,
    damping: float = 0.0,
) -> newton.Ascent:
    """Maximise from each start. `labels`, a row per start, fix the partition of a single chunk."""
    membership = layout.membership_slots[1:].ravel()

    def ascent(part: slice) -> newton.Ascent:
        def objective(points: np.ndarray, runs: np.ndarray) -> newton.Evaluation:
            fixed = _NO_LABELS if labels is None else labels[part][runs]
            found = newton.Evaluation(*chunks.total(_run, layout, points, fixed, _NO_JOINTS))
            if layout.penalties:
                pull, places = layout.penalty * points, np.arange(layout.size)
                found.value[:] -= 0.5 * (pull * points).sum(axis=1)
                found.gradient[:] -= pull
                for each in (found.information, found.metric):
                    each[:, places, places] += layout.penalty
            # The value is a difference of two sums over these, and would be all rounding error.
            logits = np.abs(points.take(membership, axis=1))
            found.value[logits.max(axis=1, initial=0) > 1e4] = -np.inf
            return found

        return newton.maximize(
            objective, starts[part], tolerance=tolerance, max_steps=max_steps, damping=damping
        )

    # Threads share out the chunks if there are several, and otherwise the starts.
    count, parts = len(starts), 1
    if chunks.is_local and len(chunks.items) == 1:
        work = chunks.items[0].rows * layout.k * count
        parts = min(parallel.thread_count(), count, 1 + work // _WORTH_A_THREAD)
    slices = [slice(count * i // parts, count * (i + 1) // parts) for i in range(parts)]
    return newton.Ascent.joined(list(parallel.in_order(ascent, slices)))


def largest_batch(layout: Layout) -> int:
    return max(2, _BATCH_ENTRIES // layout.size**2)


def log_joints(units: Units, layout: Layout, points: np.ndarray) -> np.ndarray:
    """Of shape (points, clusters, units): each unit's log weight, up to a constant per unit."""
    joints = np.empty((len(points), layout.k, len(units)))
    _run(units, layout, packed(points), _NO_LABELS, joints)
    return joints


def softmax(logs: np.ndarray) -> np.ndarray:
    """Over the last axis but one, which is the clusters'."""
    weights = np.exp(logs - logs.max(axis=-2, keepdims=True))
    return weights / weights.sum(axis=-2, keepdims=True)


def posterior(units: Units, layout: Layout, point: np.ndarray) -> np.ndarray:
    """Of shape (clusters, units)."""
    return softmax(log_joints(units, layout, point[None])[0])


def prior(z: np.ndarray, layout: Layout, point: np.ndarray) -> np.ndarray:
    return softmax(layout.unpack(point)[:, layout.lead :] @ z)


def unit_scores(units: Units, layout: Layout, point: np.ndarray) -> np.ndarray:
    """Of shape (parameters, units), for one copy of each unit."""
    chances, outcome = posterior(units, layout, point), units.outcome
    scores = np.zeros((layout.size + 1, len(units)))  # The last place takes fixed parameters.
    parts = layout.unpack(point), layout.slots, layout.families(point), chances
    for own, slots, family, chance in zip(*parts, strict=True):
        eta = own[: layout.columns] @ units.x + outcome.offset
        by_row = units.x * family.rows(eta, outcome).residual
        if family.extra_count:
            by_row = np.vstack([by_row, family.extra_rows(eta, outcome, outcome.counts).scores])
        by_unit = np.add.reduceat(by_row * outcome.counts, units.starts[:-1], axis=1)
        scores[slots[: layout.lead]] += chance * by_unit
    for slots, surprise in zip(
        layout.membership_slots, chances - prior(units.z, layout, point), strict=True
    ):
        scores[slots] += surprise * units.z
    return scores[:-1]
