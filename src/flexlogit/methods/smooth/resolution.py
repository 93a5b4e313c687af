"""How many knots a curve needs for its basis to stand in for one with a knot at every value."""

import math

import numpy as np

from flexlogit.design.splines import Spline
from flexlogit.engine.families import Family
from flexlogit.engine.glm import Likelihood, Rows
from flexlogit.methods.smooth.fitting import Fit

MOST_KNOTS = 400
# By order. Lower orders give rougher estimates, whose detail takes more knots to follow.
_KNOTS_PER_EDF = {1: 12.0, 2: 3.0, 3: 2.3}
_PARTS = 4


def starting_knots(order: int, trials: float) -> int:
    """Growing as the best number of degrees of freedom does, so that one fit is usually enough."""
    rate = trials ** (1 / (2 * order + 1))
    return round({1: max(80, 14 * rate), 2: max(24, 5.5 * rate), 3: max(20, 5 * rate)}[order])


def needed_knots(spline: Spline, edf: float, misfits: bool) -> int:
    return max(math.ceil(_KNOTS_PER_EDF[spline.order] * edf), 2 * spline.knots.size * misfits)


def _fine_sums(rows: Rows, family: Family, coefficients: np.ndarray, curves: int) -> np.ndarray:
    _, residual, weight = rows.terms(family, coefficients)
    matrix = rows.matrix
    sums = np.zeros((curves, 2, _PARTS * len(matrix.pieces.first)))
    for out, band in zip(sums, range(-curves, 0), strict=True):
        factor = matrix.factors[band] if len(matrix.factors) else 1.0
        parts = matrix.cells[band] * np.int64(_PARTS) + (
            matrix.positions[band] * (_PARTS - 1e-9)
        ).astype(np.int64)
        out[0] = np.bincount(parts, rows.counted(residual * factor), out.shape[1])
        out[1] = np.bincount(parts, rows.counted(weight * factor**2), out.shape[1])
    return sums


def misfits(likelihood: Likelihood, fit: Fit, curves: int) -> list[bool]:
    """Whether residuals show detail between the knots, which can leave the edf low."""
    if not curves:
        return []
    coefficients = likelihood.coefficients(fit.parameters)
    found = []
    for residual, weight in likelihood.chunks.total(
        _fine_sums, likelihood.family, coefficients, curves
    ):
        usable = weight > (1e-300 if likelihood.family.name == "gaussian" else 1.0)
        excess = (residual[usable] ** 2 / weight[usable]).sum() / fit.scale - usable.sum()
        found.append(bool(excess > 4 * math.sqrt(2 * usable.sum() + 4)))
    return found
