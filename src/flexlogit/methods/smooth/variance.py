"""The variance of the score under each `cov_type`."""

import numpy as np

from flexlogit.engine import sandwich, separation
from flexlogit.errors import FitError
from flexlogit.methods.smooth.fitting import Fit, Fitter

COV_TYPES = ("model", "robust", "cluster", "HC0", "HC1", "HC3")
_UNSEEN = 1e-6  # Of the model's variance: no more than an unfinished last step leaves.


def score_variance(
    fitter: Fitter, fit: Fit, cov_type: str, move: np.ndarray | None = None
) -> tuple[np.ndarray, float]:
    """With its degrees of freedom. Groups' residuals are those after any `move` of the fit."""
    likelihood, observations = fitter.likelihood, fitter.observations
    chunks, family = likelihood.chunks, likelihood.family
    coefficients = likelihood.coefficients(fit.parameters)
    residual_df = max(observations - fit.freedom.sum(), 1.0)
    if cov_type == "cluster":
        shift = None if move is None else likelihood.coefficients(move)
        meat, groups = sandwich.cluster_meat(chunks, family, coefficients, shift)
        if groups < 2:
            raise FitError("A cluster-robust covariance needs at least two groups.")
        meat *= groups / (groups - 1) * (observations - 1) / residual_df
        residual_df = groups - 1
    elif cov_type != "model":
        inverse = likelihood.in_coefficients(fit.inverse) if cov_type in ("robust", "HC3") else None
        meat = sandwich.robust_meat(chunks, family, coefficients, inverse)
        meat *= observations / residual_df if cov_type == "HC1" else 1.0
    elif fit.dispersion is not None:
        meat = sandwich.modelled_meat(chunks, family, coefficients, fit.dispersion)
    else:
        return fit.scale * fit.information, residual_df if family.name == "gaussian" else np.inf
    meat = likelihood.in_parameters(meat)
    if family.name == "gaussian":  # An exact fit's residuals are rounding error, not evidence.
        meat += likelihood.rounding_variance(fit.parameters, observations) * fit.information
    return meat, residual_df


def blind_spots(fit: Fit, meat: np.ndarray, diverging: np.ndarray) -> np.ndarray:
    """Directions, in columns of unit information, in which the residuals show no variance.

    If one row or group alone decides a coefficient, its score is zero whatever its outcomes.
    """
    free = fit.penalty == 0
    basis = np.eye(free.size)[:, free] @ separation.bounded_part(diverging[free])
    if not basis.size:
        return basis
    information = basis.T @ fit.information @ basis
    scale = 1 / np.sqrt(np.diag(information))
    values, vectors = np.linalg.eigh(information * scale * scale[:, None])
    whitening = basis * scale @ (vectors / np.sqrt(np.maximum(values, 1e-14)))
    shares, directions = np.linalg.eigh(whitening.T @ meat @ whitening / fit.scale)
    return whitening @ directions[:, shares < _UNSEEN]
