"""A mixture of regressions as an objective for the solver."""

import numpy as np

from flexlogit.engine import newton, parallel
from flexlogit.engine.chunks import Chunks
from flexlogit.engine.rowmath import packed
from flexlogit.methods.cluster import effects
from flexlogit.methods.cluster.kernels import membership_pass, mixture_pass
from flexlogit.methods.cluster.layout import Layout
from flexlogit.methods.cluster.units import Units

_NO_LABELS = np.zeros((0, 0), dtype=np.int8)
_NO_JOINTS = np.zeros((0, 0, 0))
_WORTH_A_THREAD = 20_000  # Rows times clusters times points.
_QUADRATURE_ERROR = 1e-3
_BATCH_ENTRIES = 4_000_000  # Of the information matrices held at once.


def _run(
    units: Units, layout: Layout, points: np.ndarray, labels: np.ndarray, joints: np.ndarray
) -> tuple[np.ndarray, ...]:
    count, size = points.shape
    value, gradient = np.zeros(count), np.zeros((count, size))
    complete, missing = np.zeros((2, 0 if len(joints) else count, size, size))
    outcome = units.outcome
    if layout.spread.effects and len(units) and len(joints):
        effects.log_joints(units, layout, points, joints)
    elif layout.spread.effects and len(units):
        with np.errstate(all="ignore"):  # A trial step may go anywhere.
            effects.add_pass(units, layout, points, value, gradient, complete, missing)
    for blocks, present in [] if layout.spread.effects else units.stretches:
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
    membership, is_penalised = layout.membership_slots[1:].ravel(), layout.penalty.any()
    slack = _QUADRATURE_ERROR * bool(layout.spread.effects)

    def ascent(part: slice) -> newton.Ascent:
        def objective(points: np.ndarray, runs: np.ndarray) -> newton.Evaluation:
            fixed = _NO_LABELS if labels is None else labels[part][runs]
            found = newton.Evaluation(*chunks.total(_run, layout, points, fixed, _NO_JOINTS))
            if is_penalised:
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
            objective, starts[part], tolerance=max(tolerance, 1e-3 * slack), max_steps=max_steps,
            damping=damping, slack=slack,
        )  # fmt: skip

    # Threads share out the chunks if there are several, and otherwise the starts.
    count, parts = len(starts), 1
    if chunks.is_local and len(chunks.items) == 1:
        work = chunks.items[0].rows * layout.k * count * (1 + 4 * bool(layout.spread))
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


def log_total(logs: np.ndarray) -> np.ndarray:
    """log Σ exp over the first axis. NumPy's logaddexp takes a logarithm for every term."""
    top = logs.max(axis=0)
    return top + np.log(np.exp(np.maximum(logs - top, -300.0)).sum(axis=0))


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
        if layout.spread.effects:
            groups = effects.Groups(units, layout)
            by_unit = groups.scores(groups.posterior(own))
        else:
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
