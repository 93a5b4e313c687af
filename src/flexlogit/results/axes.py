"""Values of a covariate between the model's numbers and the user's, which may be dates."""

from typing import Any

import numpy as np
import pandas as pd

from flexlogit.design.encoding import Variable
from flexlogit.errors import OptionError
from flexlogit.tables import dates
from flexlogit.tables.columns import label_of

DAYS_A_YEAR = 365.25


def to_user(value: float, is_date: bool) -> Any:
    return dates.from_days(np.array([value]))[0] if is_date else float(value)


def from_user(given: Any, variable: Variable, option: str) -> np.ndarray:
    try:
        values = np.atleast_1d(given)
        values = dates.to_days(pd.to_datetime(values)) if variable.is_date else values.astype(float)
    except TypeError, ValueError:
        values = np.array([np.nan])
    if values.ndim != 1 or not values.size or not np.isfinite(values).all():
        kind = "dates" if variable.is_date else "finite numbers"
        raise OptionError(f"{option} takes {kind}, as values of {variable.source.label!r}.")
    return values


def spelled(value: float, is_date: bool, digits: int = 6) -> str:
    if is_date:
        return label_of(to_user(value, True).round("s"))
    whole = len(f"{abs(value):.0f}") if abs(value) < 1e15 else 0
    return f"{value:.{max(digits, whole)}g}"


def spelled_place(value: float, variable: Variable, shape: str) -> str:
    """With as many digits as the variable's range calls for. A step's observed date is exact."""
    low, high = variable.extent
    if variable.is_date:
        is_rounded = high - low > 30 and not shape.startswith("step")
        return spelled(np.floor(value) if is_rounded else value, True)
    digits = 4 + max(int(np.log10(max(abs(low), abs(high)) / (high - low))), 0)
    return spelled(value, False, digits + shape.startswith("step"))


def spelled_location(value: float, variable: Variable, shape: str) -> str:
    relation = "just after" if shape.startswith("step") else "at"
    return f"{relation} {variable.source.label} = {spelled_place(value, variable, shape)}"


def thinned(count: int, most: int = 3_000) -> np.ndarray:
    """Evenly spaced positions."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)


def on_axis(values: np.ndarray, is_date: bool) -> np.ndarray:
    return dates.from_days(values).to_numpy() if is_date else np.asarray(values)


def time_unit(variable: Variable) -> tuple[str, float]:
    """One that suits the dates' range, and its length in days."""
    units = ("year", DAYS_A_YEAR), ("month", DAYS_A_YEAR / 12), ("day", 1.0)
    span = np.ptp(variable.extent)
    return next((each for each in units if span >= 3 * each[1]), ("hour", 1 / 24))


def spread_over(ends: tuple[float, float], bulk: tuple[float, float], count: int) -> np.ndarray:
    """Evenly spaced values, but that a thin tail gets at most half as many as the bulk."""
    corners = np.clip([ends[0], *bulk, ends[1]], *ends)
    lengths = np.diff(corners)
    places = np.append(0.0, np.cumsum(np.minimum(lengths, lengths[1] * np.array([0.5, 1, 0.5]))))
    if not lengths[1]:
        return np.linspace(*ends, count)
    return np.interp(np.linspace(0, places[-1], count), places, corners)
