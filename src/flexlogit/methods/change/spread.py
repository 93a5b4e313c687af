"""The spread of residuals along the series, which shuffling them must allow for."""

import numpy as np

MOST_SKEWED_ROWS = 500
_SKEWED = 1.3  # A standardised L-skewness that normal errors pass in one sample in ten.
_DOUBT = 4.0  # Over the rows of the short side: what its relative spread is enlarged by.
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


def allowing_for_skew(
    process: np.ndarray, residual: np.ndarray, columns: np.ndarray, cuts: list[int]
) -> np.ndarray:
    """The process, scaled down if its peak may be only a short, wide stretch of skewed errors.

    `columns` are the change's at the peak, less the null model's part, and the stretch lies beyond
    one of the `cuts`. It usually lacks its rare large values, so both its mean and its variance
    come out low. Its typical distance between two rows does not. So if the rest is skewed, and the
    stretch is wider by that measure and lies against the skew, its variance is taken to be the
    rest's times the squared ratio of those distances.
    """
    peak = least = float(np.abs(process).max())
    fitted = np.linalg.lstsq(columns.T, residual)[0] @ columns
    table = np.array([residual - fitted, fitted, residual])
    for cut in cuts:
        short, long = sorted(np.split(table, [cut], axis=1), key=np.size)
        count = short.shape[1]
        if count < 2 or long.shape[1] < 8:
            continue
        is_against = -np.sign(short[2].sum()) * _skewness(long[0]) > _SKEWED
        typical = _typical_distance(long[0]) if is_against else 0.0
        if typical and (ratio := _typical_distance(short[0]) / typical) > 1:
            squares = (ratio * (1 + _DOUBT / count)) ** 2 * short[1] @ short[1] + long[1] @ long[1]
            least = min(least, fitted @ fitted / np.sqrt(long[0].var(ddof=1) * squares + 1e-290))
    return process * (least / (peak or 1.0))


def _typical_distance(values: np.ndarray) -> float:
    return float(np.median(np.abs(values[:, None] - values)[np.triu_indices(values.size, 1)]))


def _skewness(values: np.ndarray) -> float:
    """Hosking's (1990) L-skewness, over its standard error for normal values."""
    count, ranks, ordered = values.size, np.arange(values.size), np.sort(values)
    first = ranks / (count - 1)
    second = first * (ranks - 1) / (count - 2)
    ratio = (6 * second - 6 * first + 1) @ ordered / ((2 * first - 1) @ ordered + 1e-290)
    return float(ratio * np.sqrt(count / 0.187))
