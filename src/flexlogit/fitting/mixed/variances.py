"""The maximum over the coefficients and the random effects' variances together.

Laplace's method integrates out the curves' penalised coefficients, and for least squares the others
too, which is REML. With any further factors, the likelihood so loses half a log determinant D.
"""

from dataclasses import replace
from itertools import combinations

import numpy as np

from flexlogit import progress
from flexlogit.engine import newton
from flexlogit.engine.algebra import eliminate
from flexlogit.errors import DataError, FitError
from flexlogit.families import Family
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.mixed.marginal import Components, Joint, Marginal, predicted
from flexlogit.fitting.mixed.starts import starting_components
from flexlogit.fitting.rows import Rows
from flexlogit.fitting.smoothing import Smoother

DIFFERENCE = 0.02  # These three are in the sizes of θ's entries.
_NEW_SLOPE, _NEW_CURVATURE = 0.004, 0.2
_MOST_STEPS, _MOST_ROUNDS = 50, 30
_BOUNDLESS_SD = 20.0  # In log odds, an intraclass correlation of over 0.99.
_PLAIN_EXCESS = 3.0  # The z statistic at which counts are taken to be over-dispersed.


def in_parameters(likelihood: Marginal, joint: Joint) -> tuple[np.ndarray, np.ndarray]:
    """The gradient and the information, in the parameters and then θ."""
    gradient, information, basis = joint.gradient - joint.drift, joint.information, likelihood.basis
    if basis is None:
        return gradient, information
    size = basis.shape[0]
    edge = information[size:, :size] @ basis.matrix
    blocks = [
        [basis.congruent(information[:size, :size]), edge.T],
        [edge, information[size:, size:]],
    ]
    return np.append(gradient[:size] @ basis.matrix, gradient[size:]), np.block(blocks)


class _Ascent:
    """D's derivatives in θ come from differences, which are renewed as θ moves."""

    def __init__(self, fit: Fit, likelihood: Marginal) -> None:
        self.likelihood, self.size = likelihood, fit.parameters.size
        self.prior = fit.penalty / likelihood.parts.scale
        self.integrated = (self.prior > 0) | fit.family.is_least_squares
        self.has_determinant = self.integrated.any() or len(likelihood.parts.terms) > 1
        self.start, self.last, self._best = likelihood.parts.theta, likelihood, -np.inf
        self._slope, self._bend = np.zeros(self.start.size), np.zeros((self.start.size,) * 2)
        self._slope_at = self._bend_at = np.full(self.start.size, np.inf)

    def _determinant(self, likelihood: Marginal, joint: Joint) -> float:
        information = in_parameters(likelihood, joint)[1][: self.size, : self.size]
        own = (information + np.diag(self.prior))[np.ix_(self.integrated, self.integrated)]
        return float(joint.log_det + np.linalg.slogdet(own)[1]) / 2

    def _expand(self, likelihood: Marginal, coefficients: np.ndarray, centre: float) -> None:
        parts = likelihood.parts
        theta, steps = parts.theta, np.diag(DIFFERENCE * parts.sizes)
        if (np.abs(theta - self._slope_at) < _NEW_SLOPE * parts.sizes).all():
            return

        def rise(change: np.ndarray) -> float:
            near = likelihood.under(parts.moved(change))
            if not self.integrated.any():
                return near.log_det(coefficients) / 2 - centre
            return self._determinant(near, near.joint(coefficients, moves_modes=False)) - centre

        # The last entries first, which leave the first factor's posterior as it is.
        up, h = np.array([rise(each) for each in steps[::-1]])[::-1], np.diag(steps)
        if not (np.abs(theta - self._bend_at) < _NEW_CURVATURE * parts.sizes).all():
            self._bend, self._bend_at = (
                np.diag((up + [rise(-each) for each in steps]) / h**2),
                theta,
            )
            for a, b in combinations(range(theta.size), 2):
                both = (rise(steps[a] + steps[b]) - up[a] - up[b]) / (h[a] * h[b])
                self._bend[a, b] = self._bend[b, a] = both
        self._slope, self._slope_at = up / h - h / 2 * np.diag(self._bend), theta

    def __call__(self, points: np.ndarray, _starts: np.ndarray) -> newton.Evaluation:
        size, (parameters, theta) = self.size, np.split(points[0], [self.size])
        likelihood = self.likelihood
        if (theta != likelihood.parts.theta).any():
            likelihood = likelihood.under(replace(likelihood.parts, theta=theta.copy()))
        coefficients = likelihood.coefficients(parameters)
        joint, self.last = likelihood.joint(coefficients), likelihood
        gradient, information = (each.copy() for each in in_parameters(likelihood, joint))
        least = likelihood.parts.least_squares / max(likelihood.parts.scale, 1e-290)
        value = joint.loglik - 0.5 * (self.prior @ parameters**2 + least)
        gradient[size] += least
        information[size, size] += 2 * least
        if self.has_determinant and np.isfinite(value + information.sum() + joint.log_det):
            determinant = self._determinant(likelihood, joint)
            value = value - determinant if np.isfinite(determinant) else -np.inf
            if value > self._best - 1:
                self._expand(likelihood, coefficients, determinant)
            gradient[size:] -= self._slope + self._bend @ (theta - self._slope_at)
            information[size:, size:] += self._bend
        elif self.has_determinant:
            value = -np.inf
        self._best = max(self._best, value)
        gradient[:size] -= self.prior * parameters
        information[range(size), range(size)] += self.prior
        # The likelihood need not be concave in θ, or in the family's extra parameters.
        columns, metric = size - likelihood.family.estimated, np.zeros(information.shape)
        metric[:columns, :columns] = information[:columns, :columns]
        usual = np.append(np.ones(size - columns), likelihood.parts.sizes**-2.0)
        metric[columns:, columns:] = np.diag(np.abs(np.diag(information)[columns:]) + usual)
        return newton.Evaluation(np.array([value]), gradient[None], information[None], metric[None])


def _check_bounded(parts: Components, family: Family) -> None:
    """If the terms separate each level's own rows, they and the SD grow together for ever."""
    for term, root in zip(parts.terms, parts.roots, strict=True):
        if family.can_separate and abs(root[0, 0]) > _BOUNDLESS_SD:
            raise DataError(
                f"The data cannot identify a random effect of {term.label!r}: within nearly every "
                "level the terms predict the outcome perfectly, as when it switches once and for "
                "all. Use groups= in its place, or model the time to the switch with Surv()."
            )


def maximum(fit: Fit, tolerance: float, is_final: bool = True) -> Fit:
    """Under the fit's penalty. On the way to a better penalty, it is enough to come near."""
    assert isinstance(fit.likelihood, Marginal)
    objective = _Ascent(fit, fit.likelihood)
    point, size = np.append(fit.parameters, objective.start), fit.parameters.size
    # The gradient leaves out some of how D moves with the rows' weights, so the value may fall.
    is_exact = fit.family.is_least_squares or not objective.has_determinant
    # Its differences are also rough where a level's quadrature changes, and steps may then cycle.
    for slack, close in ((0.02 if is_exact else 0.2, 0.01), (5.0, 0.25)):
        with np.errstate(all="ignore"):  # A wild trial step is simply refused.
            ascent = newton.maximize(
                objective, point[None], tolerance=tolerance, max_steps=_MOST_STEPS, slack=slack
            )
        point = ascent.points[0]
        _check_bounded(replace(objective.likelihood.parts, theta=point[size:]), fit.family)
        is_close = ascent.steps[0] @ ascent.reached.gradient[0] < close
        if ascent.converged[0] or is_close or not is_final:
            break
    else:
        raise FitError(
            "The random effects did not converge, so the data may not identify them. Use fewer "
            "random terms, or groups= in their place."
        )
    likelihood = objective.last
    if (likelihood.parts.theta != point[size:]).any():
        likelihood = likelihood.under(replace(likelihood.parts, theta=point[size:].copy()))
    sizes, is_theta = likelihood.parts.sizes, np.arange(point.size) >= size
    own = eliminate(ascent.reached.information[0], np.zeros((point.size, 0)), is_theta)[0]
    values, vectors = np.linalg.eigh(own * sizes * sizes[:, None])
    covariance = vectors / np.maximum(values, 1.0) @ vectors.T * sizes * sizes[:, None]
    likelihood.parts = replace(likelihood.parts, covariance=covariance)
    scale = likelihood.parts.scale
    penalty = fit.penalty.copy()
    for span in fit.terms.adaptive:
        penalty[span.penalised] = scale * objective.prior[span.penalised]
    return replace(
        fit, likelihood=likelihood, parameters=point[:size], penalty=penalty, known=scale
    )


def _smoothed(fit: Fit) -> Fit:
    terms = fit.terms
    smoother = Smoother(fit.likelihood, terms, fit.observations, 1.0, 0.0)
    for number in range(_MOST_ROUNDS if terms.adaptive else 0):
        progress.report("Choosing the smoothing", number)
        fit = maximum(fit, 0.01, is_final=False)
        smoother.likelihood = fit.likelihood
        smoothed = replace(
            fit, penalty=smoother.smoothed(fit.parameters, fit.penalty, fit.scale, number)
        )
        fit, change = smoothed, np.abs(smoothed.freedom - fit.freedom).sum()
        if change < 0.02:
            break
    return maximum(fit, 1e-6)


def _pearson_sums(
    rows: Rows, family: Family, coefficients: np.ndarray, parts: Components
) -> np.ndarray:
    """At the predicted effects: the statistic, and its degrees of freedom.

    Taking out the part that is linear in the residual (Farrington, 1996) steadies sparse counts.
    """
    eta, doubt = rows.eta(coefficients), np.zeros(len(rows))
    found = predicted(rows, family, coefficients, parts)
    for each, own in zip(rows.sample.groupings, found, strict=True):
        eta = eta + np.einsum("ai,ia->i", each.z, own.means[each.codes])
        doubt += np.einsum("ai,iab,bi->i", each.z, own.covariances[each.codes], each.z)
    _, residual, weight = family.expected.rows(eta, rows.outcome)
    is_counted = family.distribution.support == "counts"
    counts = rows.outcome.counts * (weight > 1e-7) * (is_counted | (rows.outcome.trials > 1))
    squares = (residual**2 - family.skew(eta) * residual) / np.maximum(weight, 1e-7)
    return np.array(
        [counts @ squares, counts @ np.maximum(1 - parts.precision * weight * doubt, 0)]
    )


def _allowing_for_excess(fit: Fit) -> Fit:
    """Counts that plainly vary too much, given their random effects, have their weight cut."""
    for number in range(3):
        likelihood = fit.likelihood
        assert isinstance(likelihood, Marginal)
        arguments = fit.family, fit.coefficients, likelihood.parts
        squares, df = likelihood.chunks.total(_pearson_sums, *arguments)
        df -= fit.freedom.sum()
        if df < 5 or squares < df + (0 if number else _PLAIN_EXCESS * np.sqrt(2 * df)):
            break
        tempered = likelihood.under(replace(likelihood.parts, precision=df / squares))
        fit = _smoothed(replace(fit, likelihood=tempered, unweighted=fit.unweighted or fit))
    return fit


def settled(start: Fit) -> Fit:
    fit, given = start, start.dependence.dispersion
    if not isinstance(start.likelihood, Marginal):
        likelihood, fit = start.likelihood, start.pilot
        if fit.family.can_separate and np.diag(fit.inverse).max() > 0.5:  # It may separate.
            fit = replace(start, parameters=likelihood.maximum(fit.parameters, fit.penalty))
        parts, attenuation = starting_components(fit)
        if given and not fit.family.has_scale:
            parts = replace(parts, precision=1 / given)
        marginal = Marginal(likelihood.chunks, fit.family, likelihood.basis, parts)
        parameters = fit.parameters * attenuation
        fit = replace(fit, likelihood=marginal, parameters=parameters, known=parts.scale)
    elif not given:
        fit = replace(
            fit, likelihood=start.likelihood.under(replace(start.likelihood.parts, precision=1.0))
        )
    fit = _smoothed(fit)
    if fit.family.distribution.variance == "tested" and not given:
        return _allowing_for_excess(fit)
    return fit
