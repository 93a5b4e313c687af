"""Linear algebra on information matrices, which may be singular."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import linalg


def _inverse_root(information: np.ndarray) -> np.ndarray:
    """R, with R′R the inverse of a positive semi-definite matrix; huge where it is flat."""
    scale = 1 / np.sqrt(np.maximum(np.abs(information.diagonal()), 1e-100))
    scaled = information * scale
    scaled *= scale[:, None]
    factor, failed = linalg.lapack.dpotrf(scaled, lower=True)
    if failed:
        values, vectors = np.linalg.eigh(scaled)
        return (vectors / np.sqrt(np.maximum(values, 1e-15))).T * scale
    return linalg.lapack.dtrtri(factor, lower=True, overwrite_c=True)[0] * scale


def invert(information: np.ndarray) -> np.ndarray:
    root = _inverse_root(information)
    return root.T @ root


def variances(information: np.ndarray) -> np.ndarray:
    """The diagonal of the inverse."""
    root = _inverse_root(information)
    return np.einsum("ij,ij->j", root, root)


def explained(information: np.ndarray, scores: np.ndarray) -> tuple[float, float]:
    """s′H⁻¹s, and log det H."""
    factor, failed = linalg.lapack.dpotrf(information, lower=True)
    if failed:
        return scores @ invert(information) @ scores, np.linalg.slogdet(information)[1]
    z = linalg.lapack.dtrtrs(factor, scores, lower=True)[0]
    return z @ z, 2 * np.log(factor.diagonal()).sum()


def whitening(information: np.ndarray, ridge: float = 0.0) -> np.ndarray:
    """R, with R R′ the inverse. The ridge holds directions still whose information is rounding."""
    held = information + np.diag(1e-12 * np.diag(information) + ridge + 1e-200)
    factor, failed = linalg.lapack.dpotrf(held, lower=True)
    if failed:
        values, vectors = np.linalg.eigh(invert(held))
        return vectors * np.sqrt(np.maximum(values, 0.0))
    return linalg.lapack.dtrtri(factor, lower=True)[0].T


def square_root(covariance: np.ndarray) -> np.ndarray:
    """R, with R′R the matrix less any negative part. It has no signs for rounding to flip."""
    factor, failed = linalg.lapack.dpotrf(covariance)
    if not failed:
        return factor
    values, vectors = np.linalg.eigh(covariance)
    return vectors * np.sqrt(np.maximum(values, 0.0)) @ vectors.T


def symmetric(square: np.ndarray) -> np.ndarray:
    """To the last digit, since a saved file holds one triangle."""
    return (square + square.T) / 2


def eliminate(
    information: np.ndarray, sides: np.ndarray, kept: np.ndarray, penalty: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Profile out the parameters that are not `kept`, under their `penalty`.

    With k for kept and o for the others, and G = H_ko (H_oo + S_o)⁻¹, this gives the Schur
    complement H_kk − G H_ok and the adjusted right-hand sides b_k − G b_o.
    """
    if kept.all():
        return information, sides
    here, others = np.flatnonzero(kept), np.flatnonzero(~kept)
    rows = information.take(others, axis=0)
    inner, across = rows.take(others, axis=1), rows.take(here, axis=1)
    if penalty is not None:
        inner.flat[:: others.size + 1] += penalty[others]
    _, solved, failed = linalg.lapack.dposv(inner.T, across, lower=True)
    gain = (invert(inner) @ across if failed else solved).T
    own = information.take(here, axis=0).take(here, axis=1)
    return own - gain @ across, sides[here] - gain @ sides[others]


def each_part(
    information: np.ndarray, sides: np.ndarray, penalty: np.ndarray, parts: Sequence[slice]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """`eliminate` for each part in turn, in about the time of one inverse.

    Halving the parts shares the work among them. `penalty` is read as late as can be, so a caller
    that changes a part's penalty has the later parts adjusted for the change.
    """

    def within(
        places: np.ndarray, information: np.ndarray, sides: np.ndarray, parts: Sequence[slice]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        wanted = np.zeros(penalty.size, dtype=bool)
        for part in parts:
            wanted[part] = True
        kept = wanted[places]
        reduced = eliminate(information, sides, kept, penalty[places])
        if len(parts) == 1:
            yield reduced
        else:
            yield from within(places[kept], *reduced, parts[: len(parts) // 2])
            yield from within(places[kept], *reduced, parts[len(parts) // 2 :])

    return within(np.arange(penalty.size), information, sides, parts) if parts else iter(())


def first_dependent(information: np.ndarray, tolerance: float = 1e-6) -> int | None:
    """The first column that is zero, or that the earlier ones span."""
    size = np.sqrt(np.maximum(np.diag(information), 1e-300))
    factor, failed = linalg.lapack.dpotrf(information / size / size[:, None], lower=True)
    weak = np.flatnonzero(np.diag(factor)[: failed - 1 if failed else None] < tolerance)
    return int(weak[0]) if weak.size else failed - 1 if failed else None
