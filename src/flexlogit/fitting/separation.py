"""Finding the coefficients that have no finite estimate.

At the maximum, rows fitted at 0 or 1 constrain nothing. A direction that the other rows leave
free is one in which the likelihood rises for ever.
"""

import numpy as np

from flexlogit.engine.algebra import invert
from flexlogit.families import Family
from flexlogit.fitting.likelihood import Likelihood, Sweep
from flexlogit.fitting.rows import SATURATED_WEIGHT, Rows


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
    eta, here = rows.eta(coefficients), family.at(coefficients)
    terms = here.rows(eta, rows.outcome)
    pulls = terms.pull[None]
    if (
        family.levels and family.estimated
    ):  # A row holds each of the two cut points around it, or neither.
        scores = here.extra_rows(eta, rows.outcome, rows.outcome.counts).scores
        pulls = np.abs(np.vstack([terms.residual + scores.sum(axis=0), scores]))
    gram = rows.split_gram((pulls >= SATURATED_WEIGHT).astype(float), family.estimated)
    if family.estimated and not family.levels:
        gram[-1, -1] = 1.0
    return gram


def is_possible(family: Family, sweep: Sweep, unpenalised: np.ndarray) -> bool:
    """A quick look. Columns are scaled to about 1, so separation leaves huge variances."""
    if not sweep.saturated_rows and not (family.levels and family.estimated):
        return False
    return not np.diag(invert(sweep.information[np.ix_(unpenalised, unpenalised)])).max() < 1


def diverging(
    likelihood: Likelihood, parameters: np.ndarray, unpenalised: np.ndarray
) -> np.ndarray:
    """The directions, in columns, along which the fit runs off to infinity."""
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
