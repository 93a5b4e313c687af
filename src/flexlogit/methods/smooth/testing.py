"""Tests of a smooth term: for any effect, and for any departure from a straight line.

The statistic is the restricted likelihood ratio of the working model, plus the squared scores of
any unpenalised directions under test. Its null distribution follows from the same spectrum
(Crainiceanu and Ruppert, 2004), so the choice of smoothing is paid for.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from flexlogit.engine.jit import kernel
from flexlogit.engine.rowmath import exp
from flexlogit.methods.smooth.reml import Spectrum, profile_out

_DRAWS = 2048
_MOST_DIRECTIONS = 48  # Rougher ones than these add nothing that a test could find.


class Working(NamedTuple):
    """The quadratic model of one term, with all others profiled out."""

    adjust: np.ndarray  # From all scores to the term's.
    information: np.ndarray
    scores: np.ndarray


def term_p_value(
    working: Working,
    variance: np.ndarray,
    floor: np.ndarray | None,
    assumed: np.ndarray,
    free: np.ndarray,
    penalised: slice,
    residual_df: float,
) -> float:
    """`variance` is that of the scores, on `residual_df`, and `floor` the least to be believed.

    Columns of `assumed` are directions present under the null too, and those of `free` the
    unpenalised ones under test.
    """
    _, information, scores = working
    fixed, tested = assumed.shape[1] + free.shape[1], free.shape[1]
    change = np.hstack([assumed, free, np.eye(len(scores))[:, penalised]])
    moved = change.T @ information @ change
    rest = slice(fixed, len(moved))
    adjust = profile_out(moved, rest)
    spectrum = Spectrum.of(adjust @ moved[:, rest], 1e3 * np.trace(moved[rest, rest]))
    contrasts = spectrum.vectors[:, :_MOST_DIRECTIONS].T @ adjust @ change.T
    if tested:
        leading = profile_out(moved[:fixed, :fixed], slice(fixed - tested, fixed))
        contrasts = np.vstack([leading @ change[:, :fixed].T, contrasts])
    if not len(contrasts):
        return np.nan
    variance = contrasts @ variance @ contrasts.T
    if floor is not None:
        least = np.einsum("ij,ij->i", contrasts @ floor, contrasts)
        np.fill_diagonal(variance, np.maximum(np.diag(variance), least))
    squares = _standardised(contrasts @ scores, variance, residual_df) ** 2
    spectrum = Spectrum(spectrum.values[:_MOST_DIRECTIONS], spectrum.vectors)
    statistic = squares[:tested].sum()
    if not spectrum.values.size:
        return float(special.chdtrc(tested, _as_ratio(statistic, residual_df)))
    top, bottom = np.log(spectrum.values[[0, -1]])
    grid = np.linspace(top + 2, bottom - 2, int((top - bottom) / 1.2) + 5)
    statistic += max(spectrum.evidence(squares[tested:], grid).max(), 0.0)
    return _tail(
        _as_ratio(statistic, residual_df), tested, np.exp(-grid)[:, None] * spectrum.values
    )


def _as_ratio(statistic: float, residual_df: float) -> float:
    """An estimated variance lengthens the tails, as from normal to t."""
    if np.isinf(residual_df):
        return statistic
    return (residual_df - 0.5) * np.log1p(statistic / residual_df)


def _standardised(scores: np.ndarray, variance: np.ndarray, residual_df: float) -> np.ndarray:
    """Independent with unit variance, smoothest first. Noisy correlations are shrunk to zero."""
    sd = np.sqrt(np.maximum(np.diag(variance), 1e-300))
    trust = 1 - max(len(scores) / (len(scores) + residual_df), 1e-2)
    correlation = variance * (trust / sd) / sd[:, None]
    np.fill_diagonal(correlation, 1.0)
    root, failed = linalg.lapack.dpotrf(correlation, lower=True)
    return scores / sd if failed else linalg.lapack.dtrtrs(root, scores / sd, lower=True)[0]


@cache
def _chi_squares() -> np.ndarray:
    """A fixed Latin hypercube, so that p-values need no seed and vary smoothly with the data."""
    quantiles = special.ndtri(0.5 + (np.arange(_DRAWS) + 0.5) / (2 * _DRAWS)) ** 2
    return np.random.default_rng(0).permuted(np.tile(quantiles, (_MOST_DIRECTIONS, 1)), axis=1)


def _tail(statistic: float, tested: int, ratios: np.ndarray) -> float:
    """P(chi-square(tested) + the largest evidence > statistic), by importance sampling.

    Draws come from the alternatives on the grid, whose likelihood ratios are the evidence itself.
    The relative error is then a few percent however small the p-value.
    """
    if statistic <= 0:
        return 1.0
    costs, shrinkage = np.log1p(ratios).sum(axis=1), ratios / (1 + ratios)
    # An alternative is useful only if its draws can land near the statistic.
    useful = np.flatnonzero(ratios.sum(axis=1) - costs < 20 * statistic + 20)
    each = _DRAWS // useful.size
    squares = _chi_squares()[: ratios.shape[1], : each * useful.size].reshape(-1, useful.size, each)
    evidence = shrinkage @ (squares * (1 + ratios[useful].T[..., None])).reshape(len(squares), -1)
    largest, weights = np.full(evidence.shape[1], -np.inf), np.zeros(evidence.shape[1])
    _weigh(evidence, costs, useful, largest, weights)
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
        return p_value / float(weights.sum())
    # If no draw lands near a huge statistic, the exponential rate of the tail is all there is.
    return p_value or max(float(np.exp(-statistic / 2)), 1e-300)


@kernel
def _weigh(
    gains: np.ndarray, costs: np.ndarray, useful: np.ndarray, largest: np.ndarray, sums: np.ndarray
) -> None:
    """Each draw's largest evidence, and the useful likelihood ratios' sum relative to that."""
    for point in range(costs.size):
        for draw in range(largest.size):
            evidence = gains[point, draw] - costs[point]
            largest[draw] = evidence if evidence > largest[draw] else largest[draw]
    for point in useful:
        row, cost = gains[point], costs[point]
        for draw in range(largest.size):
            sums[draw] += exp(0.5 * (row[draw] - cost - largest[draw]))
