"""What estimating the random effects' variances does to everything else."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from flexlogit.families import Family
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.mixed.marginal import Marginal
from flexlogit.fitting.mixed.spread import Sums, has_free_variance, level_sums, row_sums
from flexlogit.fitting.mixed.variances import DIFFERENCE, in_parameters
from flexlogit.fitting.rows import Rows
from flexlogit.fitting.separation import bounded_inverse
from flexlogit.inference.units import MOST_OUTLIERS

_MANY_LEVELS = 400  # So many fix the variances well enough.
_EVIDENT = 1.5  # In standard errors. An excess counts from there, and in full from one more.


class Doubt(NamedTuple):
    df: np.ndarray
    bias: np.ndarray  # The factor by which maximum likelihood understates each variance.

    @property
    def cautious_df(self) -> np.ndarray:
        """Whose t quantile at 2.5% makes up for that too. It is about 1.96 (1 + 1.21/df)."""
        return np.maximum(1 / (1 / self.df + np.log(self.bias) / 2.42), 1.0)

    def as_normal(self, z: np.ndarray) -> np.ndarray:
        """For scores whose own effect is in the variances, so that z²/df is a beta variable."""
        df = np.maximum(self.df, 3.0)
        ratios = -(df / self.bias - 1.5) * np.log1p(-np.minimum(z**2 / df, 0.99))
        return np.sign(z) * np.sqrt(np.maximum(ratios, 0.5 * z**2 / self.bias))


def doubt(
    fit: Fit, variances: Callable[[Marginal], np.ndarray], unfitted: np.ndarray | bool = False
) -> Doubt:
    """Satterthwaite's 2/df = Var(log variance), for variances that depend on θ.

    The bias is what one step from the maximum likelihood toward REML would add. The
    `unfitted` columns play no part in that.
    """
    likelihood = fit.likelihood
    assert isinstance(likelihood, Marginal) and likelihood.parts.covariance is not None
    parts, is_free = likelihood.parts, (fit.penalty == 0) & np.logical_not(unfitted)
    is_free &= np.diag(fit.information) > 1e-6 * fit.family.can_separate

    def logs(at: Marginal) -> np.ndarray:
        at.joint(fit.coefficients, moves_modes=False)
        information = at.at(fit.parameters).information[np.ix_(is_free, is_free)] / at.parts.scale
        found = np.log(np.maximum(variances(at), 1e-290))
        return np.append(found, max(np.linalg.slogdet(information)[1], -1e4))

    centre, most = logs(likelihood), max(fit.observations - is_free.sum(), 1.0)
    if parts.fewest_levels > _MANY_LEVELS:
        return Doubt(np.full(centre.size - 1, parts.fewest_levels), np.ones(centre.size - 1))
    # Forward differences, since a variance that is estimated as 0 could still be larger.
    steps = DIFFERENCE * parts.sizes * np.where(parts.theta < 0, -1, 1)
    slopes = np.array(
        [logs(likelihood.under(parts.moved(each))) - centre for each in np.diag(steps)]
    )
    slopes /= steps[:, None]
    own, spread = slopes[:, :-1], parts.covariance @ slopes[:, :-1]
    df = np.clip(2 / ((own * spread).sum(axis=0) + 1e-100), 1.0, most)
    bias = -0.5 * slopes[:, -1] @ spread * (not fit.family.is_least_squares)
    return Doubt(df, np.exp(np.clip(bias, 0.0, 1.5)))


def inverse_under(fit: Fit, likelihood: Marginal) -> np.ndarray:
    """The covariance of the parameters, if θ were known."""
    information = likelihood.at(fit.parameters).information / likelihood.parts.scale
    return bounded_inverse(information + np.diag(fit.penalty / fit.scale), fit.diverging)


def through_variances(fit: Fit) -> np.ndarray:
    """The parameters' covariance from moving with θ. Under REML they do not, on average."""
    likelihood, size = fit.likelihood, fit.parameters.size
    assert isinstance(likelihood, Marginal)
    if fit.family.is_least_squares:
        return np.zeros((size, size))
    information = in_parameters(likelihood, likelihood.joint(fit.coefficients))[1]
    slopes = fit.scale * fit.inverse @ information[:size, size:]
    return slopes @ likelihood.parts.covariance @ slopes.T


class Widening(NamedTuple):
    factors: np.ndarray  # Of the variances.
    noise: np.ndarray  # Half the variance of their logs, which adds to 1/df.

    @classmethod
    def of(cls, sums: Sums, whole: np.ndarray, usual: float) -> Self:
        """The evidence is the excess itself, or that residuals grow with their loadings. It is
        measured from the `usual` ratio of the squares to their expected values.
        """
        parts, seen, left_out, expected, fourth, roots, sizes, _ = (each[1:] for each in sums)
        count, mean = sums.parts[0], sums.sizes[0] / sums.parts[0]
        seen, left_out = seen / usual, left_out / usual
        variance = max(sums.squared_sizes[0] / count - mean**2, 1e-12)
        spread = np.maximum(parts - roots**2 / count, 1e-6 * parts + 1e-290)
        trend = (sizes - mean * roots) / np.sqrt(variance * spread)
        z = np.maximum((seen - expected) / np.sqrt(2 * fourth + 1e-290), trend)
        share = np.clip(z - _EVIDENT, 0.0, 1.0) * np.minimum(parts / whole, 1.0)
        ratio = np.maximum(left_out / (expected + 1e-290), 1.0)
        factors = 1 + share * (ratio - 1)
        return cls(factors, (share * ratio / factors) ** 2 * fourth / (expected**2 + 1e-290))


def widening(fit: Fit, loadings: np.ndarray, inverse: np.ndarray) -> Widening:
    """For `loadings` @ the parameters' scores, where the rows or the levels that they rest on vary
    more than the others, or a link misfits. `inverse` is that of the terms that were fitted.
    """
    likelihood = fit.likelihood
    assert isinstance(likelihood, Marginal)
    if fit.is_exact or not len(loadings):
        return Widening(np.ones(len(loadings)), np.zeros(len(loadings)))
    whole = np.maximum(np.einsum("ij,ij->i", loadings @ fit.information, loadings), 1e-290)
    columns = likelihood.coefficients(loadings.T).T
    covariance = likelihood.in_coefficients(fit.scale * inverse)
    arguments = fit.family, fit.coefficients, likelihood.parts, columns, covariance
    sums = Sums(*likelihood.chunks.total(level_sums, *arguments))
    found = Widening.of(sums, whole, max(sums.ratio, 1.0))
    if not (has_free_variance(fit) or fit.may_misfit):
        return found
    sums = Sums(*likelihood.chunks.total(row_sums, *arguments))
    usual = 1.0 if fit.may_misfit else sums.ratio
    return Widening(*np.maximum(found, Widening.of(sums, whole, usual)))


def _level_scores(
    rows: Rows, family: Family, coefficients: np.ndarray, loadings: np.ndarray
) -> list[np.ndarray]:
    residual, found = rows.counted(rows.terms(family, coefficients).residual), []
    for each in rows.sample.groupings:
        scores = (
            loadings[:, : rows.matrix.pieces.width]
            @ rows.matrix.sums_by(each.codes, len(each.names), residual).T
        )
        surprise = (scores**2).sum(axis=0)
        found.append(
            scores[:, np.argsort(-surprise)[: min(np.count_nonzero(surprise > 1), MOST_OUTLIERS)]]
        )
    return found


def lone_scores(fit: Fit, loadings: np.ndarray) -> np.ndarray:
    """In columns, what the most outlying levels add to z = `loadings` @ the parameters' scores."""
    likelihood = fit.likelihood
    assert isinstance(likelihood, Marginal)
    loadings = likelihood.parts.precision * likelihood.coefficients(loadings.T).T
    return np.hstack(fit.rows.total(_level_scores, fit.family, fit.coefficients, loadings))
