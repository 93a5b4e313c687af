"""The maximum among curves that never fall, or never rise.

A spline whose coefficients are in order is monotone, and so are the lines that continue it. Those
are linear constraints D θ ≥ 0, under which each Newton step is a quadratic programme.
"""

from dataclasses import replace

import numpy as np
from scipy import linalg, special
lazy from scipy import optimize

from flexlogit.engine.algebra import first_dependent, invert, whitening
from flexlogit.errors import FitError
from flexlogit.fitting.fit import Fit

_MOST_STEPS, _MOST_HALVINGS = 100, 30
_PLAINLY = 1e-3
_FLAT = 1e-7  # A difference of coefficients, in its standard errors.


def _constraints(fit: Fit) -> np.ndarray:
    rows = [np.zeros((0, fit.parameters.size))]
    for span in fit.terms.spans:
        if span.smooth.sign and not span.is_void:
            rows.append(np.zeros((len(span.block) - 1, fit.parameters.size)))
            rows[-1][:, span.whole] = span.smooth.sign * np.diff(span.block, axis=0)
    return np.vstack(rows)


def _projected(point: np.ndarray, information: np.ndarray, constraints: np.ndarray) -> np.ndarray:
    """The nearest point that meets them, by its dual: non-negative least squares."""
    root = whitening(information)
    normals = constraints @ root
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    white = np.linalg.solve(root, point)
    return point + root @ normals.T @ optimize.nnls(normals.T, -white, maxiter=50 * len(normals))[0]


def constrained(fit: Fit) -> tuple[Fit, np.ndarray]:
    """With the smoothing as it is; and each parameter's degrees of freedom."""
    constraints, point = _constraints(fit), fit.parameters
    if (constraints @ point >= 0).all():
        return fit, fit.freedom
    is_firth = fit.without_firth is not None

    def at(point: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        found = fit.likelihood.climb(point, fit.penalty, firth=is_firth, max_steps=0).reached
        # Away from the maximum, the likelihood need not be concave in a family's extra parameters.
        is_concave = first_dependent(found.information[0]) is None
        curvature = found.information if is_concave else found.metric
        return found.value[0], found.gradient[0], curvature[0]

    point = _projected(point, fit.information + np.diag(fit.penalty), constraints)
    here = at(point)
    if not np.isfinite(here[0]):
        point, here = fit.flat, at(fit.flat)
    for _ in range(_MOST_STEPS):
        value, gradient, information = here
        step = _projected(point + invert(information) @ gradient, information, constraints) - point
        if step @ gradient < 1e-9 * fit.scale + fit.likelihood.slack:
            break
        for _ in range(_MOST_HALVINGS):
            if (here := at(point + step))[0] > value:
                break
            step /= 2
        else:
            break
        point = point + step
    else:
        raise FitError("The monotone fit did not converge. Leave out shape, and look at the curve.")
    held = replace(fit, parameters=point, unweighted=None, without_firth=None)
    return held, _freedom(held, constraints)


def _freedom(fit: Fit, constraints: np.ndarray) -> np.ndarray:
    """Within the face on which the active constraints hold."""
    root = whitening(fit.information + np.diag(fit.penalty))
    normals = constraints @ root
    sizes = np.linalg.norm(normals, axis=1)
    is_active = constraints @ fit.parameters < _FLAT * sizes * np.sqrt(fit.scale)
    if is_active.any():
        root = root @ linalg.null_space(normals[is_active] / sizes[is_active, None], 1e-10)
    return np.einsum("ij,ij->i", root, fit.information @ root)


def contradicted(fit: Fit, held: Fit) -> list[str]:
    """The monotone curves, if the data plainly run against them. The likelihood ratio is at most a
    chi-square on their edf, which it would be if every constraint were active.
    """
    spans = [span for span in fit.terms.spans if span.smooth.sign]
    if held is fit or not spans:
        return []
    step = held.parameters - fit.parameters
    statistic = step @ fit.information @ step / max(map(fit.scale_of, spans))
    df = max(sum(fit.freedom[span.whole].sum() for span in spans), 1.0)
    return [span.smooth.label for span in spans] * bool(special.chdtrc(df, statistic) < _PLAINLY)
