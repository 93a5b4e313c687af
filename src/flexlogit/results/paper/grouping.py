"""Rows in groups, by a column or an expression that the model need not have."""

from contextlib import suppress

import numpy as np
import pandas as pd

from flexlogit.design.expressions import check_expression, evaluate
from flexlogit.design.frame import Frame
from flexlogit.design.syntax import Name, Node, columns_in, parse_expression, quote
from flexlogit.errors import FormulaError, LimitError, OptionError
from flexlogit.results import axes
from flexlogit.results.curves import CurvedModel
from flexlogit.tables.columns import Labels, Numbers, labels_from
from flexlogit.tables.levels import Census, learn_levels, places
from flexlogit.tables.table import Table

_MOST_CODES = 10  # Numbers with more values are measurements, and are split at their median.
_MOST_GROUPS = 100


def names_in(text: str) -> list[str]:
    """What a file must be searched for: a column of that name, or an expression's columns."""
    if not isinstance(text, str):
        raise OptionError("Groups are named by a column, or by an expression such as 'age >= 60'.")
    with suppress(FormulaError):
        return [text, *columns_in(parse_expression(text))]
    return [text]


def _node(table: Table, text: str) -> Node:
    if table.has(text) or not any(mark in text for mark in "<>=("):
        return Name(text)
    check_expression(node := parse_expression(text))
    return node


def settled(model: CurvedModel, table: Table, text: str, rows: np.ndarray) -> str:
    """The text itself; or for a measurement, the comparison that splits it at the rows' median."""
    node = _node(table, text)
    column = evaluate(node, table, "any")
    if not isinstance(column, Numbers) or any(each.column == text for each in model._factors):
        return text
    values = column.values[rows][~column.missing()[rows]]
    if np.unique(values).size <= _MOST_CODES:
        return text
    median = float(np.quantile(values, 0.5, method="lower"))
    cut = repr(axes.spelled(median, True)) if column.is_date else f"{median:.10g}"
    relation = ">" if median < values.max() else ">="
    return f"{quote(text) if isinstance(node, Name) else f'({text})'} {relation} {cut}"


def grouped(table: Table, text: str, rows: np.ndarray) -> pd.Categorical:
    """For each row of the table, with the levels that occur in these rows."""
    node = _node(table, text)
    column = evaluate(node, table, "labels" if isinstance(node, Name) else "any")
    if isinstance(column, Numbers):
        is_flag = np.isin(column.values[~column.missing()], (0, 1)).all()
        codes = np.nan_to_num(column.values, nan=-1).astype(np.int32)
        column = Labels(codes, ("no", "yes"), True) if is_flag else labels_from(column.values, text)
    present = column.take(rows[~column.missing()[rows]])
    if len(census := Census.of(present).counts) > _MOST_GROUPS:
        raise LimitError(f"{text!r} makes {len(census):,} groups, and there can be {_MOST_GROUPS}.")
    levels = learn_levels(text, [Census.of(present)])[0] if census else ()
    if not levels:
        raise OptionError(f"{text!r} is missing in every row.")
    codes = np.append(places(column.levels, levels), -1)[column.codes]
    return pd.Categorical.from_codes(codes, levels)


def tallies(model: CurvedModel, frame: Frame, codes: np.ndarray, count: int) -> np.ndarray:
    """Each group's trials or rows, and its events if there are any. Neither is weighted.

    A row whose code is −1 is in none.
    """
    outcome = model.response.read(frame)
    events = outcome.y if model.response.has_events else np.nan
    sizes = outcome.counts * outcome.trials, outcome.counts * events
    return np.array([np.bincount(codes + 1, each, count + 1)[1:] for each in sizes])
