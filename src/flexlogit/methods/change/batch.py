"""Exact fits at many locations side by side, where a few rows are far from a quadratic model."""

import numpy as np

from flexlogit.engine.newton import Evaluation, maximize
from flexlogit.methods.change.null import Null
from flexlogit.methods.change.shapes import Shape

_MOST_WORK = 4e7  # Locations times rows times columns squared.
_WORK_OF_A_FIT = 4e5
TOLERANCE = 1e-4


def cost(null: Null, shape: Shape, count: int) -> float:
    """Of so many fits side by side, in about as many single fits with their scans."""
    series, width = null.series, null.fit.parameters.size + shape.changes
    if series.whole is None or len(series.chunks.items) > 1:
        return np.inf
    work = count * series.z.size * width**2
    return 4 + work / _WORK_OF_A_FIT if work <= _MOST_WORK else np.inf


def values_at(null: Null, shape: Shape, stops: np.ndarray) -> np.ndarray:
    """The maximum with the threshold at each stop, to within about TOLERANCE below it."""
    series, fit, kinds = null.series, null.fit, shape.changes
    (rows,), basis, size = series.chunks.items, fit.terms.basis, fit.parameters.size
    x = rows.matrix.to_dense() if basis is None else basis.matrix.T @ rows.matrix.to_dense()
    beyond = series.z - stops[:, None]
    own = np.array([beyond > 0] * shape.jumps + [np.maximum(beyond, 0.0)] * shape.bends) * series.m
    outcomes = rows.outcome.take(np.tile(np.arange(len(rows)), stops.size))
    pairs, penalty = (
        (x[:, None] * x).reshape(size**2, -1).T,
        np.append(np.zeros(kinds), fit.penalty),
    )

    def objective(points: np.ndarray, runs: np.ndarray) -> Evaluation:
        columns, information = own[:, runs], np.empty((runs.size, *[kinds + size] * 2))
        eta = points[:, kinds:] @ x + rows.outcome.offset
        for kind in range(kinds):
            eta += points[:, kind, None] * columns[kind]
        terms = fit.family.rows(eta.ravel(), outcomes.take(slice(eta.size)))
        loglik, residual, weight = (rows.counted(each.reshape(eta.shape)) for each in terms)
        weighted = columns * weight
        information[:, :kinds, :kinds] = np.einsum("ari,bri->rab", weighted, columns)
        information[:, :kinds, kinds:] = across = (weighted @ x.T).transpose(1, 0, 2)
        information[:, kinds:, :kinds] = across.transpose(0, 2, 1)
        information[:, kinds:, kinds:] = (weight @ pairs).reshape(-1, size, size)
        information += np.diag(penalty)
        gradient = np.hstack([np.einsum("ari,ri->ra", columns, residual), residual @ x.T])
        value = loglik.sum(axis=1) - 0.5 * points**2 @ penalty
        return Evaluation(value, gradient - penalty * points, information, information)

    starts = np.tile(np.append(np.zeros(kinds), fit.parameters), (stops.size, 1))
    with np.errstate(over="ignore", invalid="ignore"):  # A wild trial step is simply refused.
        return maximize(objective, starts, tolerance=TOLERANCE * min(fit.scale, 1.0)).reached.value
