"""Rows of sums or means under a sheet's data, which would pass for data themselves."""

import re

import numpy as np
import pandas as pd

from flexlogit.errors import DataError
from flexlogit.tables import numbers
from flexlogit.tables.table import Table, Wanted, folded, matching

_LAST_ROWS = 6  # Footnotes may follow the totals.
_SAMPLE_ROWS = 50
_SUM = re.compile(
    r"(grand |sub-?)?(totals?|totale|totaal|sum|suma|summ[ae]|somme|gesamt|all|overall)\b.{0,20}"
)
_MEAN = re.compile(r"(mean|average|avg|mittelwert|durchschnitt|moyenne|media)\b.{0,20}")
# Without a label, a sum must be this many times the largest value above it to rule out chance.
_ALONE, _IN_COMPANY = 5, 2


def refuse_totals(table: Table, wanted: Wanted) -> None:
    names = table.names if wanted.everything else matching(wanted.names, table.names)
    names = [name for name in names if table.names.count(name) == 1]
    start = max(len(table) - _SAMPLE_ROWS, 0)
    tails = {name: _values(table, name, slice(start, None)) for name in names}
    for row in range(max(len(table) - _LAST_ROWS, 2), len(table)):
        says_sum, says_mean = (_is_labelled(table, row, label) for label in (_SUM, _MEAN))
        # Only a row that stands out is worth a pass over the whole columns.
        columns = {
            name: _values(table, name, slice(row + 1))
            for name, tail in tails.items()
            if says_sum or says_mean or _towers(tail[: row - start + 1], _IN_COMPANY)
        }
        sums = [name for name, each in columns.items() if _ends_in_sum(each)]
        if not says_sum:
            several = [name for name in sums if _towers(columns[name], _IN_COMPANY)]
            sums = [name for name in several if len(several) > 1 or _towers(columns[name], _ALONE)]
        means = [name for name, each in columns.items() if says_mean and _ends_in_mean(each)]
        filled = sum(np.isfinite(each[-1]) for each in columns.values())
        if sums or (means and len(means) >= min(filled, 2)):
            raise DataError(
                f"Under the data, {table.where(row)} holds the {'sum' if sums else 'mean'} of "
                f"column {(sums or means)[0]!r}. Remove that row or, if it is data, "
                "move it to the top."
            )


def _is_labelled(table: Table, row: int, label: re.Pattern[str]) -> bool:
    """A word such as Average is a factor's level if a row above has it too."""
    texts = (table.frame.iloc[:, i] for i, t in enumerate(table.frame.dtypes) if t.kind in "OU")
    return any(
        not cells.iloc[:row].isin([cell]).any()
        for cells in texts
        if isinstance(cell := cells.iloc[row], str) and label.fullmatch(folded(cell))
    )


def _values(table: Table, name: str, rows: slice) -> np.ndarray:
    cells = table.series(name).iloc[rows]
    if cells.dtype.kind in "iuf":
        return cells.to_numpy(float, na_value=np.nan)
    codes, texts = pd.factorize(cells.astype(str))
    readings = [numbers.readings(text) for text in texts.tolist()]
    mark = table.options.get("decimal") or numbers.evident_mark(readings) or table.usual_decimal
    return np.array([*(each.get(mark or ".", np.nan) for each in readings), np.nan])[codes]


def _towers(values: np.ndarray, times: float) -> bool:
    return bool(abs(values[-1]) > times * np.nanmax(np.abs(values[:-1]), initial=0.0))


def _ends_in_sum(values: np.ndarray) -> bool:
    return bool(values[-1] and np.isclose(np.nansum(values[:-1]), values[-1], rtol=1e-3, atol=0))


def _ends_in_mean(values: np.ndarray) -> bool:
    """A mean that no row has, to as few as two decimals."""
    above = values[:-1][np.isfinite(values[:-1])]
    if not above.size or (above == values[-1]).any():
        return False
    return bool(abs(above.mean() - values[-1]) <= min(0.005, 0.01 * above.std()) + 1e-12)
