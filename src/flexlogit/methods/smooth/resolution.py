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


def _fine_sums(
    rows: Rows, family: Family, coefficients: np.ndarray, scale: float, curves: int
) -> np.ndarray:
    """Per curve and part of a knot interval: the score, its variance, and gaussian 4th powers."""
    _, residual, weight = rows.terms(family, coefficients)
    residual = residual / math.sqrt(scale)
    matrix = rows.matrix
    sums = np.zeros((curves, 3, _PARTS * len(matrix.pieces.first)))
    for out, band in zip(sums, range(-curves, 0), strict=True):
        factor = matrix.factors[band] if len(matrix.factors) else 1.0
        parts = matrix.cells[band] * np.int64(_PARTS) + (
            matrix.positions[band] * (_PARTS - 1e-9)
        ).astype(np.int64)
        score = residual * factor
        if family.name == "gaussian":  # Under one variance, a noisy stretch would pass for detail.
            squares = score**2
            terms = [score, squares, squares**2]
        else:
            terms = [score, weight * factor**2]
        for total, term in zip(out, terms, strict=False):
            total[:] = np.bincount(parts, rows.counted(term), len(total))
    return sums


def misfits(likelihood: Likelihood, fit: Fit, observations: float, curves: int) -> list[bool]:
    """Whether residuals show detail between the knots, which can leave the edf low."""
    is_gaussian = likelihood.family.name == "gaussian"
    if not curves or (is_gaussian and likelihood.is_exact(fit.parameters, observations)):
        return [False] * curves
    coefficients = likelihood.coefficients(fit.parameters)
    found = []
    for score, variance, fourths in likelihood.chunks.total(
        _fine_sums, likelihood.family, coefficients, fit.scale, curves
    ):
        usable = variance > (1e-100 if is_gaussian else 1.0)
        excess = (score[usable] ** 2 / variance[usable] - 1).sum()
        # A part counts for less the more one row makes up its variance.
        parts = (1 - fourths[usable] / variance[usable] ** 2).sum()
        found.append(bool(excess > 4 * math.sqrt(2 * parts + 4)))
    return found
