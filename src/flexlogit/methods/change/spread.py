"""The spread of residuals along the series, to be kept in place when they are shuffled."""

import numpy as np

_CLEAR = 3.0  # A standardised rank sum that equal spreads reach in about one sample in 25.


def spreads(residual: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """Constant, unless ranks show that it changes at one of `cuts`.

    Shuffling assumes that rows are exchangeable. Studentising repairs the statistic's variance
    when they are not, but not its correlation from cut to cut, or its skew.
    """
    count = residual.size
    distances = np.abs(residual - np.median(residual))
    distances = np.round(distances / (distances.max() or 1.0), 9)
    _, places, ties = np.unique(distances, return_inverse=True, return_counts=True)
    ranks = ((np.cumsum(ties) - ties / 2) / count)[places]
    scores = ranks**2 - np.mean(ranks**2)
    sums = np.cumsum(scores)[cuts - 1] ** 2 * count / (cuts * (count - cuts))
    result = np.ones(count)
    if sums.max() > _CLEAR**2 * np.mean(scores**2):
        cut = cuts[np.argmax(sums)]
        below, above = (np.sqrt(np.mean(side**2)) for side in (residual[:cut], residual[cut:]))
        result[cut:] = np.clip(above / max(below, 1e-300), 1e-3, 1e3)
    return result
