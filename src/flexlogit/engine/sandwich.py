"""The variance of the score, for covariances that do not take the family at its word."""

import numpy as np

from flexlogit.engine.chunks import Chunks
from flexlogit.engine.dispersion import Dispersion
from flexlogit.engine.families import Family
from flexlogit.engine.glm import Rows


def _modelled(
    rows: Rows, family: Family, coefficients: np.ndarray, dispersion: Dispersion
) -> np.ndarray:
    weight = rows.terms(family, coefficients).weight
    variance = rows.counted(weight * dispersion.factors(family, rows.outcome, weight))
    return rows.matrix.cross(variance, variance)[0]


def modelled_meat(
    chunks: Chunks[Rows], family: Family, coefficients: np.ndarray, dispersion: Dispersion
) -> np.ndarray:
    return chunks.total(_modelled, family, coefficients, dispersion)


def _empirical(
    rows: Rows, family: Family, coefficients: np.ndarray, inverse: np.ndarray | None
) -> np.ndarray:
    _, residual, weight = rows.terms(family, coefficients)
    if inverse is not None:
        # A row that decides its own fit has no residual to enlarge.
        free = 1 - weight * rows.matrix.variances(inverse)
        residual = residual / np.where(free > 1e-6, free, 1.0)
    squares = rows.counted(residual**2)
    return rows.matrix.cross(squares, squares)[0]


def robust_meat(
    chunks: Chunks[Rows], family: Family, coefficients: np.ndarray, inverse: np.ndarray | None
) -> np.ndarray:
    """From squared residuals: HC3 given the inverse information, and HC0 without."""
    return chunks.total(_empirical, family, coefficients, inverse)


def _grouped(
    rows: Rows, family: Family, coefficients: np.ndarray, shift: np.ndarray | None
) -> tuple[np.ndarray, int]:
    groups = np.zeros(0, dtype=np.int64) if rows.groups is None else rows.groups
    _, residual, weight = rows.terms(family, coefficients)
    if shift is not None:
        residual = residual - weight * rows.matrix.times(shift)
    scores = rows.matrix.sums_by(groups, int(groups.max(initial=-1)) + 1, rows.counted(residual))
    return scores.T @ scores, len(scores)


def cluster_meat(
    chunks: Chunks[Rows], family: Family, coefficients: np.ndarray, shift: np.ndarray | None
) -> tuple[np.ndarray, int]:
    """From each group's summed score, to first order after any `shift`; and their number."""
    return chunks.total(_grouped, family, coefficients, shift)


def _blended(
    rows: Rows, coefficients: np.ndarray, inverse: np.ndarray, variance: float
) -> np.ndarray:
    squares = (rows.outcome.y - rows.eta(coefficients)) ** 2
    squares = rows.counted(squares + variance * rows.matrix.variances(inverse))
    return rows.matrix.cross(squares, squares)[0]


def blended_meat(
    chunks: Chunks[Rows], coefficients: np.ndarray, inverse: np.ndarray, variance: float
) -> np.ndarray:
    """For a gaussian fit: each squared residual, plus the pooled `variance` times its leverage.

    Unlike HC3, this stays sound for a row that the fit passes through, as beside an early kink.
    """
    return chunks.total(_blended, coefficients, inverse, variance)
