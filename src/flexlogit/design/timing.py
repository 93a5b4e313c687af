"""Telling whether rows form a series along a column."""

import math

import numpy as np

from flexlogit.design.formula import Input
from flexlogit.design.frame import Frame
from flexlogit.errors import DataError

FEWEST_ROWS = 20
_SLACK = 0.15  # In steps. Months differ in length, and years with a fraction are rounded.
_SPARSEST = 20  # Steps for each row.


def _differences(time: np.ndarray, units: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Between successive times within a series, and the later row of each."""
    order = np.argsort(time) if units is None else np.lexsort((time, units))
    is_within = slice(None) if units is None else np.diff(units[order]) == 0
    return np.diff(time[order])[is_within], order[1:][is_within]


def _usual_step(differences: np.ndarray) -> float:
    middle = np.quantile(differences, 0.25, method="lower")
    return float(differences[np.abs(differences - middle) <= _SLACK * middle].mean())


def regular_step(time: np.ndarray, units: np.ndarray | None) -> float | None:
    """None unless no time is repeated, and the times are evenly spaced but for gaps."""
    if time.size < FEWEST_ROWS:
        return None
    if units is None:  # A few rows of an ordinary covariate are already too close for a series.
        few = np.sort(time[: 10 * math.isqrt(time.size)])
        if np.diff(few).min() * _SPARSEST * time.size <= few[-1] - few[0]:
            return None
    differences = _differences(time, units)[0]
    if differences.size < FEWEST_ROWS - 1 or not differences.min() > 0:
        return None
    step = _usual_step(differences)
    lags = differences / step
    near = lags[lags < 5]
    is_whole = (np.abs(near - np.maximum(np.rint(near), 1)) <= _SLACK).all()
    return step if is_whole and np.mean(lags < 1.5) >= 0.4 else None


def named_step(frame: Frame, source: Input, units: np.ndarray | None) -> float:
    """For a column that the user named, whose times may be spaced in any way."""
    differences, rows = _differences(frame.numbers(source), units)
    if not differences.all():
        cure = "Name the series in groups=" if units is None else "Check groups="
        raise DataError(
            f"{source.label!r} has a repeated time within a series, in "
            f"{frame.where(int(rows[np.argmin(differences)]))}. {cure}, or add up such rows."
        )
    if differences.size < 4:
        raise DataError(f"There are too few rows along {source.label!r} to form a series.")
    return _usual_step(differences)
