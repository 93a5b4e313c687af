"""Tests of a smooth term: for any effect, and for any departure from a straight line.

The statistic is the restricted likelihood ratio of the working model. With z the standardised
scores, and s = μ/(μ + λ) for the term's spectrum μ, it is

    Σ z² over the unpenalised directions under test + max over λ of (Σ s z² + Σ log(1 − s))

Its null distribution follows from the same spectrum (Crainiceanu and Ruppert, 2004), so the choice
of smoothing is paid for.
"""

from functools import cache
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg, special

from flexlogit.engine.algebra import eliminate, invert
from flexlogit.engine.jit import kernel
from flexlogit.engine.rowmath import exp
from flexlogit.fitting.reml import Spectrum
from flexlogit.inference.moderated import ONE_ROW

_DRAWS = 2048
_ROUGH_LEVEL = 0.003  # About what rough curves take of the test's level.
_BELOW_ONE = 1 - 1e-12
_MOST_DIRECTIONS = 48  # Rougher ones than these add nothing that a test could find.


class Working(NamedTuple):
    """The quadratic model of one term, with all others profiled out."""

    adjust: np.ndarray  # From all scores to the term's.
    information: np.ndarray
    scores: np.ndarray


class Directions(NamedTuple):
    """Combinations of a term's scores: the unpenalised ones under test, and then the others."""

    contrasts: np.ndarray  # In rows.
    values: np.ndarray  # μ

    @classmethod
    def of(
        cls,
        information: np.ndarray,
        assumed: np.ndarray,
        free: np.ndarray,
        first_penalised: int,
        noise: np.ndarray | None = None,
    ) -> Self:
        """Columns of `assumed` are present under the null too, and those of `free` under test.

        The combinations are independent if the scores' variance is `noise`, or the information.
        """
        fixed, tested = assumed.shape[1] + free.shape[1], free.shape[1]
        change = np.hstack([assumed, free, np.eye(len(information))[:, first_penalised:]])
        moved, places = change.T @ information @ change, np.arange(change.shape[1])
        own, adjust = eliminate(moved, change.T, places >= fixed)
        spectrum, leading = Spectrum.of(own, 1e3 * np.trace(moved[fixed:, fixed:])), change.T[:0]
        if tested:
            is_tested = places[:fixed] >= fixed - tested
            own, leading = eliminate(moved[:fixed, :fixed], change.T[:fixed], is_tested)
            ridge = np.diag(1e-12 * np.abs(np.diag(own)) + 1e-290)
            leading = np.linalg.solve(
                linalg.lapack.dpotrf(own + ridge, lower=True)[0] + ridge, leading
            )
        if noise is not None and spectrum.values.size:
            across = adjust @ noise @ leading.T
            adjust = (
                adjust - across @ invert(leading @ noise @ leading.T) @ leading
                if tested
                else adjust
            )
            spectrum = spectrum.whitened(adjust @ noise @ adjust.T)
        rough = spectrum.vectors[:, :_MOST_DIRECTIONS].T @ adjust
        return cls(np.vstack([leading, rough]), spectrum.values[:_MOST_DIRECTIONS])


class Smoothings:
    """The alternatives: no penalised part at all, and then a grid of λ."""

    def __init__(self, directions: Directions, is_capped: bool = True) -> None:
        values, size = directions.values, len(directions.contrasts)
        self.tested, self.shares = size - values.size, np.zeros((0, 0))
        if values.size:
            top, bottom = np.log(values[[0, -1]])
            grid = np.linspace(top + 2, bottom - 2, int((top - bottom) / 1.2) + 5)
            self.shares = values / (values + np.exp(grid)[:, None])
        self.costs, self.weights = (
            np.append(0.0, _costs(self.shares, is_capped)),
            np.zeros((len(self.shares) + 1, size)),
        )
        self.weights[:, : self.tested], self.weights[1:, self.tested :] = 1.0, self.shares

    def evidence(self, z: np.ndarray) -> np.ndarray:
        """Of each. The first column of `z` has the scores, and the others single rows' parts."""
        return _bounded_squares(self.weights, z[:, 0], z[:, 1:]) - self.costs

    def p_value(self, statistic: float) -> float:
        if not self.shares.size:
            return float(special.chdtrc(self.tested, statistic))
        return _tail(statistic, self.tested, self.shares, self.costs[1:])


def term_p_value(
    working: Working,
    variance: np.ndarray,
    floor: np.ndarray | None,
    alone: np.ndarray,
    assumed: np.ndarray,
    free: np.ndarray,
    first_penalised: int,
    residual_df: float,
    is_flattened: bool,
) -> float:
    """`variance` is that of the scores, on `residual_df`, and `floor` the least to be believed.

    Columns of `alone` are what single outlying rows add to the scores. If the term `is_flattened`,
    its penalised part counts for nothing.
    """
    directions = Directions.of(working.information, assumed, free, first_penalised)
    contrasts = directions.contrasts
    if not len(contrasts):
        return np.nan
    variance = contrasts @ variance @ contrasts.T
    if floor is not None:
        least = np.einsum("ij,ij->i", contrasts @ floor, contrasts)
        np.fill_diagonal(variance, np.maximum(np.diag(variance), least))
    scores, trust = (
        contrasts @ np.column_stack([working.scores, alone]),
        1 / (1 + len(variance) / residual_df),
    )
    smoothings = Smoothings(directions)
    evidence = smoothings.evidence(standardised(scores, variance, trust))
    return smoothings.p_value(
        _as_ratio(evidence[0] if is_flattened else evidence.max(), residual_df)
    )


def _bounded_squares(weights: np.ndarray, z: np.ndarray, alone: np.ndarray) -> np.ndarray:
    """Σ weight × z² for each row of `weights`, with the influence of single rows bounded.

    A row's part of z is shrunk until by itself it would add ONE_ROW, as in Krasker and Welsch's
    (1982) estimator.
    """
    shrunk = 1 - np.sqrt(ONE_ROW / np.maximum(weights @ alone**2, ONE_ROW))
    return np.minimum(weights @ z**2, (weights * (z - shrunk @ alone.T) ** 2).sum(axis=1))


def _costs(shares: np.ndarray, is_capped: bool = True) -> np.ndarray:
    """What each smoothing's weighted sum of squared scores must exceed to count as evidence.

    REML's log determinant is so large for rough curves that a clear ripple could leave no evidence
    at all. So it is capped at a high quantile of the sum.
    """
    log_det = -np.log1p(-_BELOW_ONE * shares).sum(axis=1)
    if not is_capped:
        return log_det
    mean = shares.sum(axis=1)
    scale = (shares**2).sum(axis=1) / mean
    quantile = scale * special.chdtri(mean / scale, _ROUGH_LEVEL)
    return np.minimum(log_det, quantile)


def _as_ratio(statistic: float, residual_df: float) -> float:
    """An estimated variance lengthens the tails, as from normal to t."""
    if np.isinf(residual_df):
        return statistic
    return (residual_df - 0.5) * np.log1p(statistic / residual_df)


def standardised(scores: np.ndarray, variance: np.ndarray, trust: float) -> np.ndarray:
    """Independent with unit variance, smoothest first. Correlations are shrunk by `trust`."""
    sd = np.sqrt(np.where(np.diag(variance) > 0, np.diag(variance), np.inf))  # Else all rounding.
    correlation = variance * (min(trust, 0.99) / sd) / sd[:, None]
    np.fill_diagonal(correlation, 1.0)
    root, failed = linalg.lapack.dpotrf(correlation, lower=True)
    z = scores / sd[:, None]
    return z if failed else linalg.lapack.dtrtrs(root, z, lower=True)[0]


@cache
def _chi_squares() -> np.ndarray:
    """A fixed Latin hypercube, so that p-values need no seed and vary smoothly with the data."""
    quantiles = special.ndtri(0.5 + (np.arange(_DRAWS) + 0.5) / (2 * _DRAWS)) ** 2
    return np.random.default_rng(0).permuted(np.tile(quantiles, (_MOST_DIRECTIONS, 1)), axis=1)


def _tail(statistic: float, tested: int, shares: np.ndarray, costs: np.ndarray) -> float:
    """P(chi-square(tested) + the largest evidence > statistic), by importance sampling.

    Each smoothing's draws are tilted so that its own evidence lands near the statistic. The
    relative error is then a few percent however small the p-value.
    """
    if statistic <= 0:
        return 1.0
    mean = shares.sum(axis=1)
    tilts = (1 - mean / (costs + statistic)) * mean / (shares**2).sum(axis=1)
    tilts = np.minimum(tilts, _BELOW_ONE)
    variances = 1 / (1 - tilts * shares.T)
    each = _DRAWS // costs.size
    squares = _chi_squares()[: len(variances), : each * costs.size].reshape(-1, costs.size, each)
    gains = shares @ (squares * variances[..., None]).reshape(len(squares), -1)
    largest, weights = np.full(gains.shape[1], -np.inf), np.zeros(gains.shape[1])
    _weigh(gains, costs, tilts, np.log(variances).sum(axis=0), largest, weights)
    near = largest < statistic + 40
    largest = largest[near]
    weights = np.exp(-largest / 2) / (each * weights[near])
    short = np.maximum(statistic - np.maximum(largest, 0.0), 0.0)
    if tested == 1:  # Far quicker than the general function.
        chance = special.erfc(np.sqrt(short / 2))
    else:
        chance = special.chdtrc(tested, short) if tested else short == 0
    p_value = float(weights @ chance)
    if p_value > 0.2:  # Here the weights' own noise is the larger part of the error.
        return min(p_value / float(weights.sum()), 1.0)
    # If no draw lands near a huge statistic, the exponential rate of the tail is all there is.
    return p_value or max(float(np.exp(-statistic / 2)), 1e-300)


@kernel
def _weigh(
    gains: np.ndarray,
    costs: np.ndarray,
    tilts: np.ndarray,
    volumes: np.ndarray,
    largest: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Each draw's largest evidence, and the sum of its likelihood ratios relative to that."""
    for point in range(costs.size):
        for draw in range(largest.size):
            evidence = gains[point, draw] - costs[point]
            largest[draw] = evidence if evidence > largest[draw] else largest[draw]
    for point in range(costs.size):
        row, tilt, volume = gains[point], tilts[point], volumes[point]
        for draw in range(largest.size):
            sums[draw] += exp(0.5 * (tilt * row[draw] - volume - largest[draw]))
