"""Where the likelihood is no parabola, and a Wald test would claim too much."""

from typing import NamedTuple

import numpy as np

from flexlogit.engine.algebra import invert
from flexlogit.families import Family
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.likelihood import Likelihood
from flexlogit.fitting.rows import MOST_LEVERAGE, Residuals, Rows, boundary_meat

_FEW_EVENTS = 0.5  # The variance of an eta that two events decide.
_LEAST_FALL = 0.5  # Of the promised one.
_MOST_STEPS = 40
_DOMINANT = 0.1  # A leverage under the observed information.


class Checked(NamedTuple):
    covariance: np.ndarray
    widened: list[int]


def from_boundary(fit: Fit) -> np.ndarray | float:
    """The covariance that is due to which rows happen to lie on a link's bound.

    Such a row has no information, yet holds back all the others with a force λ, and so moves the
    estimates by λH⁻¹x. The part of that which shifts or rescales eta is left out, since the next
    row in line would do the same.
    """
    if not fit.family.is_bounded or fit.family.has_scale:
        return 0.0
    meat = fit.likelihood.in_parameters(fit.rows.total(boundary_meat, fit.family, fit.coefficients))
    line = np.column_stack([fit.flat, fit.parameters])
    line[len(line) - fit.terms.extras :] = 0.0
    own = np.linalg.pinv(line.T @ (fit.information + np.diag(fit.penalty)) @ line, hermitian=True)
    across = fit.inverse - line @ own @ line.T
    return across @ meat @ across


class _Observed(NamedTuple):
    at: Residuals
    weight: np.ndarray


def _observed(at: Residuals, family: Family) -> _Observed:
    return _Observed(at, np.maximum(family.rows(at.eta, at.rows.outcome).weight, 0.0))


def _dominant(rows: _Observed) -> int:
    return int(np.count_nonzero(rows.weight * rows.at.leverage > _DOMINANT * rows.at.weight))


def _curvature(rows: _Observed, extras: int) -> np.ndarray:
    return rows.at.rows.gram(rows.weight - rows.at.weight, extras)


def _jackknives(rows: _Observed, inverse: np.ndarray, extras: int) -> np.ndarray:
    """HC3's meat under each information."""
    at = rows.at
    leverages = rows.weight * at.rows.matrix.variances(inverse), at.leverage
    scores = (at.residual / (1 - np.minimum(each, MOST_LEVERAGE)) for each in leverages)
    return np.array([at.rows.gram(each**2, extras) for each in scores])


def for_dominant_rows(fit: Fit, covariance: np.ndarray) -> np.ndarray:
    """Under a log link that is not canonical, the largest outcomes hold the observed information,
    and have far more leverage than the expected one gives them. So each linear coefficient's
    variance is raised by the ratio of the jackknife's under the two.
    """
    family, likelihood, extras = fit.family, fit.likelihood, fit.terms.extras
    is_open = family.link_name == "log" and not family.is_bounded and family.expected is not family
    if not (is_open and likelihood.is_by_row) or fit.diverging.size or fit.is_exact:
        return covariance
    rows = fit.residuals.derive(_observed, family.at(fit.parameters))
    if not rows.total(_dominant):
        return covariance
    excess = likelihood.in_parameters(rows.total(_curvature, extras))
    inverses = invert(fit.information + excess + np.diag(fit.penalty)), fit.inverse
    meats = rows.total(_jackknives, likelihood.in_coefficients(inverses[0]), extras)
    observed, expected = (
        np.einsum("ij,ij->i", inverse @ likelihood.in_parameters(meat), inverse)
        for inverse, meat in zip(inverses, meats, strict=True)
    )
    least = 1e-6 * np.diag(covariance) + 1e-290  # A row that decides a term has no residual.
    factors = np.sqrt(np.maximum((observed + least) / (expected + least), 1.0))
    factors[len(fit.terms.names) :] = 1.0
    return covariance * factors * factors[:, None]


def _farthest(rows: Rows, covariance: np.ndarray, moves: np.ndarray) -> list[np.ndarray]:
    """The most that each move does to any row's eta."""
    loose = np.flatnonzero(rows.matrix.variances(covariance) > _FEW_EVENTS)
    return [np.abs(rows.matrix.take(loose).products(moves)).max(axis=1, initial=0.0)]


def checked(fit: Fit, covariance: np.ndarray) -> Checked:
    """With each overstated z² cut to the share that the likelihood bears out, but not below 1.

    Wald's z² is the fall in deviance that a parabola promises. Behind one or two events the true
    fall is far less. After Firth's penalty it may be nothing, since the estimate is then the
    penalty's pull and not the data's (Rainey, 2024).
    """
    family, estimates, inverse = fit.family, fit.parameters, fit.inverse
    linear = np.flatnonzero([name != "Intercept" for name in fit.terms.names])
    linear = linear[_LEAST_FALL * estimates[linear] ** 2 > np.diag(covariance)[linear]]
    if family.has_scale or fit.diverging.size or not linear.size:
        return Checked(covariance, [])
    likelihood = fit.likelihood
    # Each coefficient by one standard error, with the others following it.
    moves = likelihood.coefficients(inverse[:, linear] / np.sqrt(np.diag(inverse)[linear])).T
    reach = np.max(fit.rows.total(_farthest, likelihood.in_coefficients(inverse), moves), axis=0)
    if not (doubted := linear[reach**2 > _FEW_EVENTS]).size:
        return Checked(covariance, [])
    if fit.dependence.random:  # With their effects held, which can only add to the fall.
        likelihood = Likelihood(fit.rows, family, likelihood.basis)

    def top(start: np.ndarray, penalty: np.ndarray, tolerance: float) -> float:
        ascent = likelihood.climb(start, penalty, tolerance=tolerance, max_steps=_MOST_STEPS)
        return float(ascent.reached.value[0])

    best, own = top(estimates, fit.penalty, 1e-3), np.diag(covariance)
    covariance, widened = covariance.copy(), []
    for j in doubted.tolist():
        along, square, held = inverse[j] / inverse[j, j], estimates[j] ** 2, fit.penalty.copy()
        held[j], promised = 1e12 * fit.observations, square / inverse[j, j]
        share = 2 * (best - top(estimates - estimates[j] * along, held, promised / 200)) / promised
        if share < _LEAST_FALL:
            wanted = square / max(share * square / own[j], 1.0)
            covariance += max(wanted - covariance[j, j], 0.0) * np.outer(along, along)
            widened.append(j)
    return Checked(covariance, widened)
