"""The textbook variances of a survey: by linearisation, and from replicate weights."""

from dataclasses import replace

import numpy as np

from flexlogit.fitting.fit import Fit
from flexlogit.fitting.likelihood import Likelihood
from flexlogit.fitting.rows import Rows
from flexlogit.fitting.sample import Design
from flexlogit.fitting.units import UnitModel, UnitSums, centred

_LONGEST_STEP = 3.0  # Times the first one. Beyond that, a replicate is running to separation.


def _sums(units: UnitSums, design: Design) -> tuple[np.ndarray, np.ndarray]:
    return units.stratum_sums(units.scores(units.residual), design)


def linearised_meat(model: UnitModel) -> np.ndarray:
    """Binder's (1983)."""
    design = model.design
    if design.scales is not None:
        return model.in_parameters(model.replicated.T * design.scales @ model.replicated)
    meat = model.in_parameters(centred(*model.chunks.total(_sums, design), design))
    count = design.sizes[0] or model.count
    return meat if design.is_stratified else meat * count / (count - 1)


def _replicate(rows: Rows, number: int) -> Rows:
    assert rows.sample.replicates is not None
    weights = rows.outcome.weights * rows.sample.replicates[number]
    return replace(rows, outcome=replace(rows.outcome, weights=weights))


def replicated_covariance(model: UnitModel) -> np.ndarray:
    """From a fit under each replicate's weights, about the full sample's estimate."""
    fit, scales = model.fit, model.design.scales
    assert scales is not None
    likelihood = fit.likelihood
    scores = np.roll(model.replicated, -fit.family.estimated, axis=1)
    moves = np.array([fit.inverse @ likelihood.in_parameters(each) for each in scores])
    if fit.without_firth is None and not fit.diverging.size:
        for number, move in enumerate(moves):
            rows = likelihood.chunks.derive(_replicate, number)
            move[:] = _refitted(fit, likelihood.on(rows, fit.family, likelihood.basis), move)
    return moves.T * scales @ moves


def _refitted(fit: Fit, likelihood: Likelihood, first: np.ndarray) -> np.ndarray:
    """The move to a replicate's maximum; or if it has none, the `first` step toward it."""
    metric = fit.information + np.diag(fit.penalty)
    length = first @ metric @ first
    ascent = likelihood.climb(
        fit.parameters + first,
        fit.penalty,
        tolerance=1e-4 * length + 1e-290,
        max_steps=8,
        scale=1.0,
    )
    move = ascent.points[0] + ascent.steps[0] - fit.parameters
    is_near = move @ metric @ move <= _LONGEST_STEP**2 * length
    return move if ascent.converged[0] and is_near else first
