"""Rows of sums or means under a sheet's data, which would pass for data themselves."""

import re

import numpy as np
import pandas as pd

from flexlogit.errors import DataError
from flexlogit.tables import numbers
from flexlogit.tables.table import Table, Wanted, matching

_LAST_ROWS = 6  # Footnotes may follow the totals.
_SAMPLE_ROWS = 50
_LABEL = re.compile(
    r"(grand |sub-?)?(totals?|totale|totaal|sum|suma|summ[ae]|somme|gesamt|all|overall"
    r"|mean|average|avg|mittelwert|durchschnitt|moyenne|media)\b.{0,20}",
    re.IGNORECASE,
)
# How many times the largest value above it a sum must be, to rule out chance without a label.
_ALONE, _IN_COMPANY = 5, 2


def refuse_totals(table: Table, wanted: Wanted) -> None:
    names = table.names if wanted.everything else matching(wanted.names, table.names)
    names = [name for name in names if table.names.count(name) == 1]
    start = max(len(table) - _SAMPLE_ROWS, 0)
    tails = {name: np.abs(_values(table, name, slice(start, None))) for name in names}
    last = table.frame.iloc[max(len(table) - _LAST_ROWS, 2) :].to_numpy(object)
    for row, cells in enumerate(last, len(table) - len(last)):
        is_labelled = any(isinstance(c, str) and _LABEL.fullmatch(c.strip()) for c in cells)
        # Only a row that stands out is worth a pass over the whole columns.
        suspects = [n for n in names if is_labelled or _towers(tails[n], row - start, _IN_COMPANY)]
        columns = {name: _values(table, name, slice(row + 1)) for name in suspects}
        sums = [name for name, each in columns.items() if _ends_in(each, np.nansum(each[:-1]))]
        if is_labelled:
            means = [name for name, each in columns.items() if _ends_in_mean(each)]
            found = sums or means
        else:
            times = _IN_COMPANY if len(sums) > 1 else _ALONE
            found = [name for name in sums if _towers(np.abs(columns[name]), row, times)]
        if found:
            raise DataError(
                f"Under the data, {table.where(row)} holds the {'sum' if sums else 'mean'} of "
                f"column {found[0]!r}. Remove that row."
            )


def _values(table: Table, name: str, rows: slice) -> np.ndarray:
    cells = table.series(name).iloc[rows]
    if cells.dtype.kind in "iuf":
        return cells.to_numpy(float, na_value=np.nan)
    codes, texts = pd.factorize(cells.astype(str))
    readings = [numbers.readings(text) for text in texts.tolist()]
    mark = table.options.get("decimal") or numbers.evident_mark(readings) or table.usual_decimal
    return np.array([*(each.get(mark or ".", np.nan) for each in readings), np.nan])[codes]


def _towers(sizes: np.ndarray, row: int, times: float) -> bool:
    return bool(sizes[row] > times * np.nanmax(sizes[:row], initial=0.0))


def _ends_in(values: np.ndarray, total: float) -> bool:
    return bool(values[-1] and np.isclose(total, values[-1], rtol=1e-3, atol=0))


def _ends_in_mean(values: np.ndarray) -> bool:
    """A mean that no row has, to as few as two decimals."""
    above = values[:-1][np.isfinite(values[:-1])]
    if not above.size or (above == values[-1]).any():
        return False
    return bool(abs(above.mean() - values[-1]) <= min(0.005, 0.01 * above.std()) + 1e-12)
