"""A raw frame's columns, as far as a model can use them."""

import numpy as np

from flexlogit.analyses.prediction.features import FEWEST_CURVED_VALUES
from flexlogit.design.response import NEW_LEVEL
from flexlogit.errors import DataError
from flexlogit.tables import dates, numbers
from flexlogit.tables.columns import Column, Labels, Numbers, as_labels, read_column
from flexlogit.tables.table import Table

_STRAY = 0.02  # No more than this share of text among numbers is a fault, and more makes codes.
_MOST_LEVELS = 300  # Where a factor cannot be a random effect, its rarer levels are pooled.


def raw_column(table: Table, name: str) -> Column:
    try:
        return read_column(table, name)
    except DataError:
        labels = as_labels(table, name)
        is_text = [not (numbers.readings(t) or dates.looks_like_date(t)) for t in labels.levels]
        if np.append(is_text, False)[labels.codes].mean() <= _STRAY:
            raise
        return labels


def usable(columns: dict[str, Column], is_shrunk: bool) -> dict[str, Column]:
    """Pipelines hand on constant and redundant columns, such as a full one-hot coding."""
    kept, complete = {}, {}
    for name, column in columns.items():
        values, gaps = (
            column.codes if isinstance(column, Labels) else column.values,
            column.missing(),
        )
        if isinstance(column, Labels) and np.bincount(values[~gaps], minlength=1).max() < 2:
            continue  # It names the rows.
        # Where only being missing varies, shrinkage can make use of that.
        if not gaps.all() and (np.ptp(values[~gaps]) or (is_shrunk and gaps.any())):
            kept[name] = column
            # A curve in a difference of columns is not redundant beside theirs.
            is_curved = is_shrunk and np.unique(values).size >= FEWEST_CURVED_VALUES
            if isinstance(column, Numbers) and not (gaps.any() or is_curved):
                complete[name] = values - values[0]
    if complete:
        rest = np.atleast_2d(np.cov(list(complete.values())))
        for place, (name, size) in enumerate(zip(complete, np.diag(rest).copy(), strict=True)):
            if rest[place, place] > 1e-9 * size:
                rest = rest - np.outer(rest[place], rest[place]) / rest[place, place]
            else:
                del kept[name]
    return kept


def pooled(table: Table, name: str, column: Column, weights: np.ndarray) -> Table:
    """A large factor's rarest levels become the one that stands for any new level."""
    if not isinstance(column, Labels) or len(column.levels) <= _MOST_LEVELS:
        return table
    totals = np.bincount(column.codes + 1, weights, len(column.levels) + 1)[1:]
    names = np.array([*column.levels, None], dtype=object)
    names[np.argsort(-totals, kind="stable")[_MOST_LEVELS:]] = NEW_LEVEL
    return table.with_column(name, names[column.codes])
