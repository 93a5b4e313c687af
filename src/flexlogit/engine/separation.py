"""Finding the coefficients that have no finite estimate.

At the maximum, rows fitted at 0 or 1 constrain nothing. A direction that the other rows leave
free is one in which the likelihood rises for ever.
"""

import numpy as np

from flexlogit.engine.families import Family
from flexlogit.engine.glm import SATURATED_WEIGHT, Likelihood, Rows, invert


def free_directions(gram: np.ndarray) -> np.ndarray:
    """A basis, in columns, of the null space of the informative rows' Gram matrix."""
    diagonal = np.diag(gram)
    scale = 1 / np.sqrt(np.where(diagonal > 0, diagonal, 1.0))
    values, vectors = np.linalg.eigh(gram * scale * scale[:, None])
    return vectors[:, values < 1e-11] * scale[:, None]


def unbounded(contrasts: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Which rows of `contrasts` move along any of the directions."""
    if not directions.size:
        return np.zeros(len(contrasts), dtype=bool)
    unit = directions / np.linalg.norm(directions, axis=0)
    moved = np.abs(contrasts @ unit).max(axis=1, initial=0.0)
    return moved > 1e-7 * np.linalg.norm(contrasts, axis=1)


def _informative_gram(rows: Rows, family: Family, coefficients: np.ndarray) -> np.ndarray:
    terms = rows.terms(family, coefficients)
    informative = (terms.pull >= SATURATED_WEIGHT).astype(float)
    return rows.matrix.cross(informative, informative)[0]


def diverging(
    likelihood: Likelihood, parameters: np.ndarray, unpenalised: np.ndarray
) -> np.ndarray:
    """The directions, in columns, along which the fit runs off to infinity."""
    if not likelihood.at(parameters).saturated_rows:
        return np.zeros((parameters.size, 0))
    coefficients = likelihood.coefficients(parameters)
    gram = likelihood.chunks.total(_informative_gram, likelihood.family, coefficients)
    found = free_directions(likelihood.in_parameters(gram)[np.ix_(unpenalised, unpenalised)])
    directions = np.zeros((parameters.size, found.shape[1]))
    directions[unpenalised] = found
    return directions


def bounded_part(directions: np.ndarray) -> np.ndarray:
    """An orthonormal basis, in columns, of what is left when `directions` are held still."""
    size, count = directions.shape
    return np.linalg.qr(directions, mode="complete")[0][:, count:] if count else np.eye(size)


def bounded_inverse(information: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """A generalised inverse, which is right for every contrast that has a finite estimate."""
    if not directions.size:
        return invert(information)
    basis = bounded_part(directions)
    return (
        basis @ invert(basis.T @ information @ basis) @ basis.T if basis.size else 0 * information
    )
