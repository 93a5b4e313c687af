"""Tables of estimates."""

import numpy as np
import pandas as pd

from flexlogit.families import Family
from flexlogit.inference.derived import Derived
from flexlogit.inference.estimates import Estimates
from flexlogit.results.random import Averaged

COLUMNS = ["estimate", "std_error", "ci_low", "ci_high", "p_value"]
_HEADER = pd.Index(COLUMNS)  # Building an index of text costs as much as a small table's numbers.


def wald_table(
    estimates: Estimates, contrasts: np.ndarray, index: pd.Index, level: float
) -> pd.DataFrame:
    """A separated contrast is infinite, and gets no Wald figures."""
    estimate, error = contrasts @ estimates.values, estimates.std_errors(contrasts)
    estimate = np.where(estimates.is_unbounded(contrasts), np.copysign(np.inf, estimate), estimate)
    with np.errstate(divide="ignore", invalid="ignore"):
        p_value = estimates.two_sided(estimate / error, contrasts)
    margin = estimates.multiplier(level, contrasts) * error
    cells = np.column_stack([estimate, error, estimate - margin, estimate + margin, p_value])
    return pd.DataFrame(cells, index, _HEADER.view(), copy=False)


def derived_table(found: Derived, index: pd.Index, level: float, is_log: bool) -> pd.DataFrame:
    """If the figures are logarithms, the table has the ratios."""
    values = np.where(found.is_unbounded, np.copysign(np.inf, found.values), found.values)
    margins = found.margins(level)
    cells = [values, found.std_errors, values - margins, values + margins, found.p_values]
    table = pd.DataFrame(np.column_stack(cells), index, _HEADER.view())
    return exponentiated(table) if is_log else table


def exponentiated(table: pd.DataFrame) -> pd.DataFrame:
    """With the standard error by the delta method."""
    logs = table.columns.difference(["std_error", "p_value"])
    with np.errstate(over="ignore"):
        table = table.assign(**{name: np.exp(table[name]) for name in logs})
    return table.assign(std_error=table["std_error"] * table["estimate"])


def as_ratios(table: pd.DataFrame) -> pd.DataFrame:
    return exponentiated(table).drop(columns="std_error")


def for_display(table: pd.DataFrame, family: Family, is_level: np.ndarray) -> pd.DataFrame:
    """Ratios with their intervals, for families that have them. A level has no ratio."""
    if family.ratio_name is None:
        return table
    ratios = as_ratios(table).drop(columns="p_value")
    ratios = ratios.rename(columns={"estimate": family.ratio_name})
    ratios.loc[is_level | ~np.isfinite(table["estimate"].to_numpy())] = np.nan
    return pd.concat([table[["estimate", "std_error"]], ratios, table["p_value"]], axis=1)


def interval_columns(
    eta: np.ndarray, error: np.ndarray, multiplier: float, family: Family | Averaged | None
) -> dict[str, np.ndarray]:
    """On the link scale, or given a family on the response's."""
    low, high = eta - multiplier * error, eta + multiplier * error
    if family is not None:
        error = error * family.mean_slopes(eta)[0]
        eta, low, high = family.mean(eta), family.mean(low), family.mean(high)
    return dict(zip(COLUMNS, (eta, error, low, high), strict=False))
