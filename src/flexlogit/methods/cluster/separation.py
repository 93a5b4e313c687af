"""Usable values where a cluster is separated, or has no rows."""

from dataclasses import replace

import numpy as np

from flexlogit.engine.algebra import invert
from flexlogit.engine.chunks import Chunks
from flexlogit.engine.matrix import Matrix
from flexlogit.fitting.likelihood import Likelihood
from flexlogit.fitting.rows import Rows
from flexlogit.fitting.separation import bounded_part
from flexlogit.methods.cluster import mixture
from flexlogit.methods.cluster.inference import Appraisal
from flexlogit.methods.cluster.layout import Layout
from flexlogit.methods.cluster.units import Units


def _cluster_rows(units: Units, layout: Layout, point: np.ndarray, away: np.ndarray) -> list[Rows]:
    """Every row in every cluster, weighted by its chance there. Columns are the moves `away`.

    A measurement's distance from its mean is put in units of its cluster's σ.
    """
    found, chances = [], units.per_row(mixture.posterior(units, layout, point))
    for slots, weights, family in zip(layout.slots, chances, layout.families(point), strict=True):
        own, y = slots[: layout.columns], units.outcome.y
        offset, columns = units.outcome.offset + point[own] @ units.x, away[own].T @ units.x
        if family.has_scale:
            sigma = np.exp(family.extras[0])
            offset, columns = y + (offset - y) / sigma, columns / sigma
        outcome = replace(units.all_rows, offset=offset, weights=weights)
        found.append(Rows(Matrix.of(columns), outcome))
    return found


def _least_squares(rows: Rows, level: float | None) -> tuple[np.ndarray, np.ndarray]:
    weights = rows.counted(rows.outcome.weights + 1e-9)
    target = rows.outcome.y if level is None else level
    return rows.matrix.cross(weights, weights * (target - rows.outcome.offset))


def borrowed(appraisal: Appraisal, unestimated: np.ndarray, has_intercept: bool) -> Appraisal:
    """Where a cluster has no rows, it gets the effects of the others, so that it can predict."""
    layout, point = appraisal.layout, appraisal.point
    slots = layout.slots[:, has_intercept : layout.columns]
    is_known = np.abs(unestimated[slots]).max(axis=2) < 1e-7 * np.abs(unestimated).max()
    weights = appraisal.proportions[:, None] * (is_known + 1e-12)
    gaps = (weights * point[slots]).sum(axis=0) / weights.sum(axis=0) - point[slots]
    move = np.linalg.lstsq(unestimated[slots.ravel()], gaps.ravel())[0]
    return replace(appraisal, point=point + unestimated @ move)


def with_firth(
    chunks: Chunks[Units], appraisal: Appraisal, unestimated: np.ndarray, level: float
) -> Appraisal:
    """Firth's fit along the regressions' separated directions, with all else at its maximum.

    `level` is an ordinary value of the linear predictor, to start from. Censored rows start at
    their limit.
    """
    layout, point = appraisal.layout, appraisal.point
    is_membership = appraisal.diverging[layout.membership_slots[1:].ravel()].any(axis=0)
    away = appraisal.diverging[:, ~is_membership]
    if unestimated.size:
        away = away @ bounded_part(np.linalg.lstsq(away, unestimated)[0])
    if not away.size:
        return appraisal
    rows = chunks.split(_cluster_rows, layout, point, away)
    family = replace(layout.families(point)[0], is_held=True)
    gram, sums = rows.total(_least_squares, None if family.has_scale else level)
    likelihood = Likelihood(rows, replace(family, extras=()) if family.has_scale else family)
    start, penalty = invert(gram) @ sums, np.zeros(away.shape[1])
    move = likelihood.climb(start, penalty, firth=True, tolerance=1e-10).points[0]
    covariance = (
        appraisal.covariance + away @ invert(likelihood.expected(move).information) @ away.T
    )
    rest = np.hstack([appraisal.diverging[:, is_membership], unestimated])
    return replace(appraisal, point=point + away @ move, covariance=covariance, diverging=rest)
