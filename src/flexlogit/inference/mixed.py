"""What estimating the random effects' variances does to everything else."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from flexlogit.families import Family
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.mixed.marginal import Marginal
from flexlogit.fitting.mixed.variances import DIFFERENCE, in_parameters
from flexlogit.fitting.rows import Rows
from flexlogit.fitting.separation import bounded_inverse
from flexlogit.inference.units import MOST_OUTLIERS

_MANY_LEVELS = 400  # So many fix the variances well enough.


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
