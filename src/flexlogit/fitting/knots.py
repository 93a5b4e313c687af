"""How many knots a curve needs for its basis to stand in for one with a knot at every value."""

import math

import numpy as np

from flexlogit.engine.splines import Spline
from flexlogit.families import Family
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.rows import Rows

MOST_KNOTS = 400
# By order. Lower orders give rougher estimates, whose detail takes more knots to follow.
_KNOTS_PER_EDF = {1: 12.0, 2: 3.0, 3: 2.3}
SURFACE_KNOTS, _SURFACE_KNOTS_PER_EDF = 7, 2.0
_PARTS = 4
_KNOT_BUDGET, _FEWEST_KNOTS = 4_000, 10


def starting_knots(order: int, trials: float, curves: int) -> int:
    """Growing as the best number of degrees of freedom does, so that one fit is usually enough.

    The time goes with the square of all knots together, so each of many curves starts with few.
    """
    rate = trials ** (1 / (2 * order + 1))
    alone = {1: max(80, 14 * rate), 2: max(24, 5.5 * rate), 3: max(20, 5 * rate)}[order]
    share = max(_KNOT_BUDGET / curves**2, _FEWEST_KNOTS) * _KNOTS_PER_EDF[order] / _KNOTS_PER_EDF[2]
    return round(min(alone, share))


def needed_knots(spline: Spline, edf: float, misfits: bool) -> int:
    return max(math.ceil(_KNOTS_PER_EDF[spline.order] * edf), 2 * spline.knots.size * misfits)


def needed_surface_knots(edf: float) -> int:
    """Along each margin."""
    return math.ceil(math.sqrt(_SURFACE_KNOTS_PER_EDF * edf))


def _fine_sums(
    rows: Rows,
    family: Family,
    coefficients: np.ndarray,
    departs: bool,
    scale: float,
    bands: list[int],
) -> np.ndarray:
    """Per curve and part of a knot interval: the score, its weight, and its 2nd and 4th powers."""
    _, residual, weight = rows.terms(family, coefficients)
    residual = residual / math.sqrt(scale)
    matrix = rows.matrix
    sums = np.zeros((len(bands), 4, _PARTS * len(matrix.pieces.first)))
    for out, band in zip(sums, bands, strict=True):
        factor = matrix.factors[band] if len(matrix.factors) else 1.0
        parts = matrix.cells[band] * np.int64(_PARTS) + (
            matrix.positions[band] * (_PARTS - 1e-9)
        ).astype(np.int64)
        score = residual * factor
        terms = [score, weight * factor**2 if len(matrix.factors) else weight]
        if departs:
            terms += [squares := score * score, squares * squares]
        for total, term in zip(out, terms, strict=False):
            total[:] = np.bincount(parts, rows.counted(term), len(total))
    return sums


def misfits(fit: Fit, bands: list[int]) -> list[bool]:
    """Whether residuals show detail between the knots, which can leave the edf low."""
    if not bands or fit.is_exact:
        return [False] * len(bands)
    family = fit.family.expected
    departs = fit.departs or fit.dependence.is_weighted  # Whose dispersion is not estimated.
    found, arguments = [], (family, fit.coefficients, departs, fit.scale, bands)
    for score, weight, squares, fourths in fit.rows.total(_fine_sums, *arguments):
        variance = np.maximum(weight, squares)  # Or a noisy stretch would pass for detail.
        variance *= max([fit.scale, *fit.design_effects.values()]) / fit.scale
        usable = variance > (1e-100 if fit.departs else 1.0)
        excess = (score[usable] ** 2 / variance[usable] - 1).sum()
        # A part counts for less the more one row makes up its variance.
        parts = (1 - fourths[usable] / variance[usable] ** 2).sum()
        found.append(bool(excess > 4 * math.sqrt(2 * parts + 4)))
    return found
