"""What kind of term each raw column becomes."""

from dataclasses import dataclass

import numpy as np

from flexlogit.design.syntax import quote
from flexlogit.tables import dates, numbers
from flexlogit.tables.columns import Labels, Numbers

FEWEST_CURVED_VALUES = 5
_MOST_FIXED_LEVELS = 150  # A factor with more is quicker as a random effect.
_TAIL = 0.002  # Beyond this share of the rows at each end, a term stays level.
_SKEWED = 1.0
_BINS = 6


@dataclass(frozen=True)
class Feature:
    name: str
    expression: str  # As a formula has it.
    distinct: int
    is_factor: bool
    bins: np.ndarray  # Each row's level, or its place among a few quantiles.

    @property
    def is_curved(self) -> bool:
        return not self.is_factor and self.distinct >= FEWEST_CURVED_VALUES

    @property
    def is_random(self) -> bool:
        return self.is_factor and self.distinct > _MOST_FIXED_LEVELS


def feature(name: str, column: Labels | Numbers, weights: np.ndarray, is_robust: bool) -> Feature:
    is_known = ~column.missing()
    if isinstance(column, Labels):
        used = np.unique(column.codes[is_known])
        commonest = np.argmax(np.bincount(column.codes[is_known], weights[is_known], 1))
        codes = used.searchsorted(np.where(is_known, column.codes, commonest))
        return Feature(
            name,
            f"C({quote(name)})" * _reads_as_numbers(column) or quote(name),
            used.size,
            True,
            codes,
        )
    values, weights = column.values[is_known], weights[is_known]
    distinct, expression = np.unique(values).size, quote(name)
    if distinct < 2:
        return Feature(name, expression, distinct, False, np.zeros(is_known.size, dtype=np.int64))
    shares = [_TAIL, 1 - _TAIL, 0.5, 0.03, *np.arange(1, _BINS) / _BINS, 0.92]
    low, high, median, *cuts = np.quantile(values, shares, weights=weights, method="inverted_cdf")
    if is_robust and distinct >= FEWEST_CURVED_VALUES and not column.is_date:
        expression, distinct = _tamed(expression, values, weights, low, high) or (
            expression,
            distinct,
        )
    edges = np.unique(cuts if distinct > _BINS else values)
    bins = np.unique(
        edges.searchsorted(np.where(is_known, column.values, median)), return_inverse=True
    )[1]
    return Feature(name, expression, distinct, False, bins)


def _reads_as_numbers(column: Labels) -> bool:
    """Then only C() keeps a column of these codes a factor."""
    return any(numbers.readings(each) or dates.looks_like_date(each) for each in column.levels)


def _skewness(values: np.ndarray, weights: np.ndarray) -> float:
    centred = values - np.average(values, weights=weights)
    second, third = (np.average(centred**power, weights=weights) for power in (2, 3))
    return float(third / second**1.5)


def _tamed(
    name: str, values: np.ndarray, weights: np.ndarray, low: float, high: float
) -> tuple[str, int] | None:
    """Winsorised, and if skewed, on the shifted log scale that makes it most nearly symmetric."""
    decimals = 3 - int(np.floor(np.log10(high - low))) if high > low else 0
    low, high = (round(float(each), decimals) for each in (low, high))
    values = np.clip(values, low, high)
    distinct = np.unique(values)
    if distinct.size < FEWEST_CURVED_VALUES:
        return None
    clipped, above = f"clip({name}, {low:.15g}, {high:.15g})", values - low
    if _skewness(above, weights) < _SKEWED:
        return clipped, distinct.size
    # Many rows at the lowest value must not draw the shift to nothing.
    least = np.quantile(above[above > 0], 0.2, weights=weights[above > 0], method="inverted_cdf")
    shifts = np.geomspace(least, high - low, 8)
    shift = min(shifts, key=lambda each: abs(_skewness(np.log(above + each), weights)))
    added = round(float(shift) - low, decimals + 2)
    if low + added <= 0:
        return clipped, distinct.size
    return f"log({clipped} {'-' if added < 0 else '+'} {abs(added):.15g})", distinct.size
