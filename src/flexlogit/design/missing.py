"""The missing-indicator method: a gap gets a usual value, and a column marks that it was a gap."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from flexlogit.design.formula import Formula, Input, wanted_columns
from flexlogit.design.scenario import as_series
from flexlogit.design.syntax import Name
from flexlogit.engine.chunks import Chunks
from flexlogit.errors import DataError
from flexlogit.tables.columns import Column, Labels, Numbers, as_labels, read_column
from flexlogit.tables.levels import Census
from flexlogit.tables.table import Table

_INDICATOR = re.compile(r"missing\((.+)\)", re.DOTALL)


@dataclass(frozen=True)
class Fill:
    column: str
    number: float = 0.0
    level: str | None = None
    is_date: bool = False

    @property
    def indicator(self) -> Input:
        return Input.of(Name(f"missing({self.column})"))


def filled(table: Table, fills: Sequence[Fill]) -> Table:
    """A table that was filled before stays as it is."""
    for fill in (each for each in fills if each.indicator.label not in table.added):
        if not table.has(fill.column):  # If it is needed, what reads it will say so.
            continue
        name, column = fill.column, _read(table, fill)
        gaps = column.missing()
        table = table.with_column(fill.indicator.label, gaps.astype(float))
        if not gaps.any():
            continue
        if isinstance(column, Numbers):
            is_date = column.is_date or (fill.is_date and bool(gaps.all()))
            values = as_series(Numbers(np.where(gaps, fill.number, column.values), is_date))
        else:
            levels = tuple(dict.fromkeys([*column.levels, str(fill.level)]))
            codes = np.where(gaps, levels.index(str(fill.level)), column.codes)
            values = as_series(replace(column, codes=codes, levels=levels))
            values = values if column.declared else values.astype(object)
        table = table.with_column(name, values)
    return table


def _read(table: Table, fill: Fill) -> Column:
    if fill.level is None:
        return read_column(table, fill.column, numeric=True)
    return as_labels(table, fill.column)


def _described(table: Table, names: list[str], labels: Sequence[str]) -> list[tuple[int, object]]:
    """Each column's gaps, and its levels or its median."""
    found: list[tuple[int, object]] = []
    for name in names:
        is_label = name in labels
        column = as_labels(table, name) if is_label else read_column(table, name)
        known = np.flatnonzero(~column.missing())
        present = column.take(known)
        gaps = len(table) - known.size
        if gaps == len(table):
            found.append((gaps, None))
        elif isinstance(present, Labels):
            found.append((gaps, Census.of(present)))
        else:
            median = float(np.quantile(present.values, 0.5, method="lower"))
            found.append((gaps, Fill(name, median, is_date=present.is_date)))
    return found


def learn_fills(
    first: Table, tables: Chunks[Table], inputs: Sequence[Input], spared: Sequence[Input]
) -> dict[Fill, int]:
    """For the columns that `inputs` read and the `spared` do not, each with its gaps' number."""
    wanted, taken = wanted_columns(inputs), {name for each in spared for name in each.columns}
    names = [
        found[1] if not first.has(name) and (found := _INDICATOR.fullmatch(name)) else name
        for name in wanted.names
    ]
    names, fills = [name for name in dict.fromkeys(names) if name not in taken], {}
    parts = zip(*tables.map(_described, names, wanted.labels), strict=True)
    for name, own in zip(names, parts, strict=True):
        counts = sum(
            (Counter(each.counts) for _, each in own if isinstance(each, Census)), Counter[str]()
        )
        medians = sorted(
            (each for _, each in own if isinstance(each, Fill)), key=lambda each: each.number
        )
        if not counts and not medians:
            raise DataError(f"{name!r} is missing in every row. Leave it out.")
        level = max(sorted(counts), key=counts.__getitem__) if counts else None
        fill = Fill(name, level=level) if counts else medians[len(medians) // 2]
        if first.has(fill.indicator.label) and fill.indicator.label not in first.added:
            raise DataError(f"The name {fill.indicator.label!r} is taken. Rename that column.")
        fills[fill] = sum(gaps for gaps, _ in own)
    return fills


def unnamed_levels(factors: Sequence[Input]) -> dict[Fill, int]:
    """Rows that lack a random factor's level share one. It needs no term of its own."""
    return {Fill(each.column, level="(missing)"): 0 for each in factors if each.column}


def with_indicators(formula: Formula, fills: dict[Fill, int]) -> tuple[Formula, list[str]]:
    gapped = {fill: count for fill, count in fills.items() if count}
    for fill in gapped:
        formula = formula.with_term((fill.indicator,))
    counts = ", ".join(f"{fill.column!r} in {count:,}" for fill, count in list(gapped.items())[:6])
    note = (
        f"Rows with missing values were kept ({counts}{', and others' * (len(gapped) > 6)}), with "
        "a term for what being missing adds. That suits prediction, but unless a value does not "
        "exist, it can leave other terms confounded: for those, impute and pool."
    )
    return formula, [note] * bool(gapped)
