"""A mixture under weights or a survey's design.

The weights are scaled to add up to the effective sample size, so that BIC, the smoothing and the
search all weigh the evidence as the design does (Lumley and Scott, 2015).
"""

from dataclasses import replace
from typing import Any

import numpy as np

from flexlogit.analyses.cluster.problem import MixtureProblem, frame_units
from flexlogit.design.dataset import Dataset
from flexlogit.design.formula import Formula, Input
from flexlogit.design.frame import Frame
from flexlogit.design.survey import Plan
from flexlogit.engine.algebra import symmetric
from flexlogit.engine.matrix import Matrix
from flexlogit.errors import DataError
from flexlogit.fitting.sample import Design
from flexlogit.fitting.units import centred
from flexlogit.inference.estimates import Estimates
from flexlogit.methods.cluster import mixture
from flexlogit.methods.cluster.inference import Appraisal
from flexlogit.methods.cluster.layout import Layout
from flexlogit.tables.columns import Numbers

_ONE = Input("(weight)", "`(weight)`", "`(weight)`", "numbers")


def has_design(dataset: Dataset) -> bool:
    """Groups alone are part of the mixture itself."""
    return dataset.plan.weights is not None or dataset.plan.is_survey


def _with_ones(frame: Frame) -> Frame:
    return replace(frame, columns=frame.columns | {_ONE: Numbers(np.ones(len(frame)))})


def _deflated(dataset: Dataset, effect: float) -> Dataset:
    response, frames, totals = dataset.response, dataset.frames, dataset.totals
    if response.weights is None:
        response, frames = replace(response, weights=_ONE), frames.derive(_with_ones)
    return replace(
        dataset,
        frames=frames,
        response=replace(response, mean_weight=response.mean_weight * effect),
        totals=totals._replace(observations=totals.observations / effect),
    )


def _sums(
    frame: Frame,
    reading: tuple[Any, ...],
    plan: Plan,
    design: Design,
    layout: Layout,
    point: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """Of the scores: their squares by weight, and by sampling unit; and the strata's totals."""
    (units, owners), sample = frame_units(frame, *reading), plan.sample(frame)
    scores, rows = mixture.unit_scores(units, layout, point), np.arange(len(frame))
    if not isinstance(owners, slice):
        rows = np.zeros(len(units), dtype=np.int64)
        rows[owners] = np.arange(len(frame))
        if sample.units is not None and (sample.units[rows][owners] != sample.units).any():
            raise DataError("A group has one cluster, so it must lie within one PSU.")
    outer, sample, weighted = (
        scores * units.counts @ scores.T,
        sample.take(rows),
        scores * units.counts,
    )
    strata, repeats = (
        np.zeros(len(units), dtype=np.int64) if sample.strata is None else sample.strata,
        np.ones(len(units)),
    )
    if sample.replicates is not None:
        return outer, 0 * outer, (sample.replicates - 1) @ weighted.T, np.zeros(1)
    if sample.units is None:  # Each copy of a repeated row is a unit.
        repeats = reading[3].read(frame).counts
        weighted = weighted / repeats
    else:
        count = int(sample.units.max(initial=-1)) + 1
        weighted, repeats = (
            Matrix.of(weighted).sums_by(sample.units, count, repeats).T,
            np.ones(count),
        )
        strata, own = np.zeros(count, dtype=np.int64), strata
        strata[sample.units] = own
    matrix, size = Matrix.of(weighted), design.sizes.size
    squares = matrix.gram(repeats * design.factors[strata])
    return outer, squares, matrix.sums_by(strata, size, repeats), np.bincount(strata, repeats, size)


def _score_variances(
    problem: MixtureProblem, design: Design, appraisal: Appraisal
) -> tuple[np.ndarray, np.ndarray, float]:
    """If the weights were repeats, and under the design; and the design's degrees of freedom."""
    arguments = problem.reading, problem.dataset.plan, design, appraisal.layout, appraisal.point
    outer, squares, totals, counts = problem.dataset.frames.total(_sums, *arguments)
    if design.scales is not None:
        return outer, totals.T * design.scales @ totals, design.replicate_df
    df = max(counts.sum() - max(np.count_nonzero(counts > 1), 1), 1.0)
    return outer, centred(squares, totals, design) * (1 if design.is_stratified else 1 + 1 / df), df


def effective(dataset: Dataset, membership: Formula, shared: Formula) -> Dataset:
    """The design effect is that of one regression's scores, and then that of two clusters'."""
    design = dataset.dependence.design
    if design is None or not has_design(dataset):
        return dataset
    design = replace(design, unsampled=np.ones(design.sizes.size))
    scaled, effect = dataset, 1.0
    for k in (1, 2):
        problem = MixtureProblem(scaled, membership, shared)
        mixtures = problem.mixtures(1.0, 1)
        if mixtures.obstacle(k):
            break
        outer, variance, _ = _score_variances(problem, design, mixtures[k].appraisal)
        size = np.sqrt(np.diag(outer)) + 1e-150
        values, vectors = np.linalg.eigh(outer / size / size[:, None])
        white = vectors[:, values > 1e-8] / np.sqrt(values[values > 1e-8]) / size[:, None]
        effect = max(effect * np.trace(white.T @ variance @ white) / max(white.shape[1], 1), 1.0)
        scaled = _deflated(dataset, effect)
    return scaled


def linearised(
    problem: MixtureProblem, design: Design, appraisal: Appraisal, estimates: Estimates
) -> Estimates:
    _, meat, df = _score_variances(problem, design, appraisal)
    inverse = estimates.covariance
    covariance = inverse @ (meat + np.diag(appraisal.layout.penalty)) @ inverse
    return replace(estimates, covariance=symmetric(covariance), residual_df=df)
