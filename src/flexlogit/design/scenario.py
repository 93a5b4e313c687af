"""Rows made up from raw columns, on which every reported figure is a prediction.

Setting a column moves every term that reads it, so `z`, `z^2`, `x:z` and `s(log(z))` move together.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from flexlogit.design.encoding import Variable
from flexlogit.design.expressions import evaluate
from flexlogit.design.formula import Input
from flexlogit.design.frame import Frame
from flexlogit.design.syntax import parse_expression
from flexlogit.errors import DataError
from flexlogit.tables import dates
from flexlogit.tables.columns import Column, Labels, Numbers
from flexlogit.tables.levels import places
from flexlogit.tables.table import Table


def as_series(column: Column) -> Any:
    """As a user's table would hold it."""
    if isinstance(column, Labels):
        return pd.Categorical.from_codes(column.codes, column.levels)
    return dates.from_days(column.values) if column.is_date else column.values


def _as_column(variable: Variable, values: np.ndarray) -> Column:
    if variable.levels:
        return Labels(values.astype(np.int32), variable.levels, declared=True)
    return Numbers(values, variable.is_date)


def _evaluated(source: Input, raw: dict[str, Column], as_labels: bool) -> Column | None:
    """None if the columns are unknown, as in an old saved model, or leave it undefined."""
    if not raw.keys() >= set(source.columns):
        return None
    if source.column and isinstance(raw[source.column], Labels) == as_labels:
        return raw[source.column]
    table = Table(pd.DataFrame({name: as_series(raw[name]) for name in source.columns}))
    try:
        return evaluate(
            parse_expression(source.source), table, "labels" if as_labels else "numbers"
        )
    except DataError:
        return None


@dataclass(frozen=True)
class Scenario:
    variables: tuple[Variable, ...]  # The model's.
    described: dict[str, Variable]  # The raw columns that they read.
    raw: dict[str, Column]
    values: list[np.ndarray]  # Of each variable: numbers, or level codes.
    size: int

    @classmethod
    def typical(
        cls, variables: tuple[Variable, ...], columns: Sequence[Variable], size: int
    ) -> Self:
        """Each raw column at its mean, or at its commonest level."""
        described = _by_name([*variables, *columns])
        raw = {
            name: _as_column(each, np.full(size, each.typical)) for name, each in described.items()
        }
        values = [
            np.full(size, each.typical, np.int32 if each.levels else float) for each in variables
        ]
        return cls(variables, described, raw, values, size)._updated(set(raw), None)

    @classmethod
    def of(cls, variables: tuple[Variable, ...], columns: Sequence[Variable], frame: Frame) -> Self:
        described = _by_name([*variables, *columns])
        raw = {name: frame.columns[each.source] for name, each in described.items()}
        return cls(variables, described, raw, [each.read(frame) for each in variables], len(frame))

    def take(self, rows: slice) -> Self:
        raw = {name: each.take(rows) for name, each in self.raw.items()}
        values = [each[rows] for each in self.values]
        return type(self)(self.variables, self.described, raw, values, len(range(self.size)[rows]))

    def where(self, variable: Variable, values: np.ndarray | float) -> Self:
        """With the variable at these values, and its raw column at whatever gives them."""
        given = np.full(self.size, values, np.int32 if variable.levels else float)
        raw, name = dict(self.raw), variable.source.columns[0]
        if variable.source.column:
            raw[name] = _as_column(variable, given)
        elif (solved := self._solved(variable, given)) is not None:
            raw[name] = solved
        moved = type(self)(self.variables, self.described, raw, list(self.values), self.size)
        for place, each in enumerate(self.variables):
            if each.is_like(variable):
                moved.values[place] = given
        return moved._updated(
            {name} if raw.get(name) is not self.raw.get(name) else set(), variable
        )

    def undefined(self) -> list[Variable]:
        """The variables to which the raw columns give no value, as 0 gives none to its log."""
        return [
            each
            for each in self.variables
            if self.raw.keys() >= set(each.source.columns)
            and _evaluated(each.source, self.raw, bool(each.levels)) is None
        ]

    def _updated(self, names: set[str], fixed: Variable | None) -> Self:
        """A variable that the raw columns do not settle keeps its values."""
        for place, each in enumerate(self.variables):
            if names.isdisjoint(each.source.columns) or (fixed and each.is_like(fixed)):
                continue
            column = _evaluated(each.source, self.raw, bool(each.levels))
            if isinstance(column, Labels):
                codes = np.append(places(column.levels, each.levels), -1)[column.codes]
                self.values[place] = np.where(codes < 0, self.values[place], codes).astype(np.int32)
            elif column is not None:
                self.values[place] = column.values
        return self

    def _solved(self, variable: Variable, targets: np.ndarray) -> Column | None:
        """For a monotone expression in one column of numbers, if another term reads that too."""
        name, *more = set(variable.source.columns)
        column = self.described.get(name)
        is_shared = any(
            name in each.source.columns for each in self.variables if not each.is_like(variable)
        )
        if more or variable.levels or column is None or column.levels or not is_shared:
            return None

        def at(values: np.ndarray) -> np.ndarray | None:
            found = _evaluated(variable.source, {name: _as_column(column, values)}, False)
            return found.values if isinstance(found, Numbers) else None

        heights = at(np.linspace(*column.extent, 200))
        if heights is None or abs(np.sign(np.diff(heights)).sum()) < heights.size - 1:
            return None
        distinct, repeats = np.unique(targets, return_inverse=True)
        sign, step = np.sign(heights[1] - heights[0]), np.ptp(column.extent) / 4
        solved = np.full(distinct.size, np.mean(column.extent))
        for _ in range(50):
            reached = at(solved)
            if reached is None:
                return None
            solved, step = solved + sign * np.sign(distinct - reached) * step, step / 2
        return _as_column(column, solved[repeats])


def _by_name(variables: Sequence[Variable]) -> dict[str, Variable]:
    """Of a column that is both a factor and a number, only a level is a possible value."""
    ordered = sorted(variables, key=lambda each: bool(each.levels))
    return {each.source.column: each for each in ordered if each.source.column}
