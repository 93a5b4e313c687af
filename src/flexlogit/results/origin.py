"""What a model needs to be fitted again: with other terms, or on some of its rows."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any, Self

import numpy as np
import pandas as pd

from flexlogit.design.dataset import Dataset
from flexlogit.design.formula import Formula, Input
from flexlogit.design.syntax import columns_in, parse_sides
from flexlogit.errors import DataError
from flexlogit.options import VERBS, Options
from flexlogit.tables.files import open_table
from flexlogit.tables.table import Table, Wanted

_CHOSEN = "(chosen rows)"


def _stamp(data: Any) -> tuple[int, int] | None:
    if not isinstance(data, str | os.PathLike) or not os.path.isfile(os.path.expanduser(data)):
        return None
    status = os.stat(os.path.expanduser(data))
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True, eq=False)
class Origin:
    verb: str
    options: Options
    formula: Formula  # With any dot written out.
    wanted: Wanted
    time: Input | None  # Of any series.
    stamp: tuple[int, int] | None
    horizon: float | None = None
    opened: list[Table] = field(default_factory=list)  # The last one, to spare reading it again.

    @classmethod
    def of(cls, verb: str, options: Options, dataset: Dataset) -> Self:
        if isinstance(options.data, pd.DataFrame):  # Copied on write, so later edits do not show.
            options = replace(options, data=options.data.copy(deep=False))
        time = dataset.time[0] if dataset.time else None
        return cls(verb, options, dataset.formula, dataset.wanted, time, _stamp(options.data))

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle must not carry off columns that the model never used."""
        return type(None), ()

    def table(self, more: Sequence[str] = ()) -> Table:
        data = self.options.data
        if (isinstance(data, str) and data == "-") or _stamp(data) != self.stamp:
            raise DataError(
                "This needs the model's data again, but the file has changed or gone since the "
                "fit. Fit the model again."
            )
        if not self.opened or not all(map(self.opened[0].has, more)):
            wanted = replace(self.wanted, names=(*self.wanted.names, *more))
            self.opened[:] = [open_table(data, wanted, self.options.reading)]
        return replace(self.opened[0], notes=list(self.opened[0].notes))

    def refit(
        self,
        formula: Formula | str | None = None,
        table: Table | None = None,
        rows: np.ndarray | None = None,
        verb: str | None = None,
        **changes: Any,
    ) -> Any:
        """`rows` are places in the table. The others stay in a survey's design."""
        if table is None:
            table = self.table(
                columns_in(parse_sides(formula)[1]) if isinstance(formula, str) else ()
            )
        if rows is not None:
            is_chosen = np.zeros(len(table))
            is_chosen[rows] = 1.0
            table = table.with_column(_CHOSEN, is_chosen)
            changes["subset"] = f"`{_CHOSEN}` == 1"
        if self.time and not getattr(self.options, "by", None):  # Other terms might not find it.
            changes["serial"] = self.time.column
        kind, text = VERBS[verb or self.verb], str(formula or self.formula)
        options = self.options.turned(kind, formula=text, data=table, **changes)
        model = analysed(options)
        return model if self.horizon is None else model.at_horizon(self.horizon)


def analysed(options: Options) -> Any:
    return import_module("flexlogit.api").ANALYSES[type(options)](options)  # It knows every verb.
