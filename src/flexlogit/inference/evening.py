"""Weighting a series by its spread along a covariate, before a test along that covariate.

A likelihood ratio takes all rows to be equally noisy, and a noisy stretch would pass for an effect.
The model is Harvey's (1976): the log of the standard deviation is linear in some features.
"""

from dataclasses import replace

import numpy as np
from scipy import special

from flexlogit.fitting.fit import Fit
from flexlogit.fitting.serial import Linearised

_EVIDENT = 0.05
_MOST_STEPS, _SETTLED = 20, 0.01
_WIDEST = 10.0  # In the log of a weight. Past it, a few rows are being fitted exactly.


def _normal_scores(values: np.ndarray) -> np.ndarray:
    """Centred. Values that differ by rounding alone are tied."""
    rounded = np.round(values / (np.abs(values).max() or 1.0), 10)
    _, places, ties = np.unique(rounded, return_inverse=True, return_counts=True)
    scores = special.ndtri((np.cumsum(ties) - ties / 2) / values.size)[places]
    return scores - scores.mean()


def _left(model: Linearised, is_free: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weighted residuals, after the free columns and the series' levels are fitted again. An
    unweighted fit is dragged by the noisy rows, and so makes the quiet ones look noisy.
    """
    table, times = np.vstack([model.columns.T[is_free], model.residual]), model.times
    if times.starts.size > 1:
        sums, totals = (np.add.reduceat(each * weights**2, times.starts, -1) for each in (table, 1))
        table -= np.repeat(sums / totals, times.sizes, axis=1)
    table *= weights
    gram = table @ table.T
    return table[-1] - np.linalg.lstsq(gram[:-1, :-1], gram[:-1, -1], rcond=1e-10)[0] @ table[:-1]


def evened(model: Linearised, fit: Fit, along: np.ndarray) -> Linearised:
    """As it is, unless the spread evidently varies with the ranks of the rows of `along`.

    With centred features F and u = e exp(−Fγ), the deviance is n log u′V⁻¹u. Its fall is judged
    with an allowance for kurtosis (Koenker, 1981).
    """
    if not fit.departs:
        return model
    assert fit.serial is not None
    times, correlation = model.times, replace(fit.serial.centre[0], between=0.0)
    features, count = np.column_stack([_normal_scores(each) for each in along]), len(times)
    slopes, sums = np.zeros(len(along)), []
    for _ in range(_MOST_STEPS):
        weights = np.exp(-features @ slopes)
        errors = _left(model, fit.penalty == 0, weights)
        table = np.column_stack([errors, errors[:, None] * features])
        gram = correlation.whitened(times, table).gram
        sums.append(gram[0, 0] + 1e-290)
        step = np.linalg.lstsq(2 * gram[1:, 1:], gram[0, 1:], rcond=1e-9)[0]
        if count * step @ gram[0, 1:] < _SETTLED * sums[-1]:
            break
        slopes += step
        if np.abs(features @ slopes).max() > _WIDEST:
            break
    squares = correlation.surprises(times, errors) ** 2
    kurtosis = max(squares.var() / (2 * squares.mean() ** 2 + 1e-290), 1.0)
    if count * np.log(sums[0] / sums[-1]) < kurtosis * special.chdtri(len(along), _EVIDENT):
        return model
    weights *= np.sqrt(sums[0] / sums[-1])  # The penalties are in the units of the old scale.
    return replace(
        model, columns=model.columns * weights[:, None], residual=model.residual * weights,
        slope=model.slope * weights, times=replace(times, carrying=weights), is_evened=True,
    )  # fmt: skip
