"""The complete rows of a table, with every input of the model evaluated."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from flexlogit.design.expressions import evaluate
from flexlogit.design.formula import Input
from flexlogit.design.syntax import parse_expression
from flexlogit.errors import DataError
from flexlogit.tables.columns import Column, Labels, Numbers
from flexlogit.tables.table import Table

_KINDS = {"plain": "any", "labels": "labels"}


def _mixed_kinds(source: Input) -> DataError:
    return DataError(f"{source.label!r} holds text in some parts of the data, and not in others.")


@dataclass(frozen=True)
class Frame:
    columns: dict[Input, Column]
    index: pd.Index  # Of all the table's rows.
    kept: np.ndarray | None  # Positions of this frame's rows among them; None for all.
    size: int
    row_word: str
    row_names: pd.Index
    missing: dict[str, int]  # How many rows lack each input.
    notes: tuple[str, ...]
    incomplete: int = 0
    outside: int = 0  # Rows that are not in the subset.
    census: Any = None  # Of a survey's units, among all the table's rows.

    @classmethod
    def of(
        cls,
        table: Table,
        inputs: Iterable[Input],
        factors: Container[Input] | None = None,
        exposures: Container[Input] = (),
    ) -> Self:
        """A fitted model knows its `factors`; otherwise each column's contents decide its kind.

        `exposures` are logarithms that may be those of 0.
        """
        columns: dict[Input, Column] = {}
        for each in dict.fromkeys(inputs):
            node = parse_expression(each.source)
            kind = _KINDS.get(each.treatment, "numbers")
            if factors is not None:
                kind = "labels" if each in factors else "numbers"
            columns[each] = evaluate(node, table, "exposure" if each in exposures else kind)
        gaps = [
            (each.label, gap) for each, column in columns.items() if (gap := column.missing()).any()
        ]
        missing = {name: int(np.count_nonzero(gap)) for name, gap in gaps}
        names, notes = table.row_names, tuple(dict.fromkeys(table.notes))
        frame = cls(columns, table.index, None, len(table), table.row_word, names, missing, notes)
        if not gaps:
            return frame
        complete = np.flatnonzero(~np.any([gap for _, gap in gaps], axis=0))
        return replace(frame.take(complete), incomplete=len(table) - complete.size)

    def __len__(self) -> int:
        return self.size

    def take(self, rows: np.ndarray) -> Self:
        columns = {each: column.take(rows) for each, column in self.columns.items()}
        kept = rows if self.kept is None else self.kept[rows]
        return replace(self, columns=columns, kept=kept, size=len(rows))

    def within(self, table: Table, rows: np.ndarray) -> Self:
        """Lined up with a table, of which this frame was made from those rows."""
        kept, outside = rows if self.kept is None else rows[self.kept], len(table) - len(rows)
        return replace(
            self, index=table.index, row_names=table.row_names, kept=kept, outside=outside
        )

    def where(self, row: int) -> str:
        return f"{self.row_word} {self.row_names[row if self.kept is None else self.kept[row]]}"

    def numbers(self, source: Input) -> np.ndarray:
        column = self.columns[source]
        if isinstance(column, Numbers):
            return column.values
        raise _mixed_kinds(source)

    def labels(self, source: Input) -> Labels:
        column = self.columns[source]
        if isinstance(column, Labels):
            return column
        if not self.size:
            return Labels(np.zeros(0, dtype=np.int32), ())
        raise _mixed_kinds(source)

    def require(self, good: np.ndarray, source: Input, problem: str) -> None:
        """Stop at the first row that is not `good`."""
        if not good.all():
            row = int(np.argmin(good))
            value = self.numbers(source)[row]
            raise DataError(f"{source.label!r} is {value:.10g} in {self.where(row)}, {problem}")

    def spread(self, values: np.ndarray) -> np.ndarray:
        """Per-row values lined up with the table, with NaN for the rows left out."""
        if self.kept is None:
            return values
        full = np.full((len(self.index), *values.shape[1:]), np.nan)
        full[self.kept] = values
        return full
