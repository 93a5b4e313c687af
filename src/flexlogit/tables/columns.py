"""A table's columns as checked numbers or labels."""

import datetime
import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Self

import numpy as np
import pandas as pd

from flexlogit.errors import DataError
from flexlogit.tables import dates, numbers
from flexlogit.tables.table import Table, tidy

# "None" is absent on purpose: it is a common level of a factor.
MISSING_MARKS = ("", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A", "<NA>", "\\N", ".")
_PLACEHOLDERS = ("-", "--", "–", "—", "?", "..", "none", "missing", "n.a.", "nat")
# Counts that end in an open class, as 0, 1, 2, 3+ do, are a factor's levels.
_CLASS = re.compile(r"(?:[>≥]=? ?)?\d+(?: ?\+| or more)?")
_MOST_CLASSES = 12
_MISSING_AMONG_NUMBERS = {mark.casefold() for mark in MISSING_MARKS + _PLACEHOLDERS}


@dataclass(frozen=True)
class Numbers:
    values: np.ndarray  # NaN where missing.
    is_date: bool = False

    def missing(self) -> np.ndarray:
        return np.isnan(self.values)

    def take(self, rows: np.ndarray | slice) -> Self:
        return type(self)(self.values[rows], self.is_date)


@dataclass(frozen=True)
class Labels:
    codes: np.ndarray  # -1 where missing.
    levels: tuple[str, ...]
    declared: bool = False  # The user's own categories, to be kept apart and in this order.

    def missing(self) -> np.ndarray:
        return self.codes < 0

    def take(self, rows: np.ndarray | slice) -> Self:
        return type(self)(self.codes[rows], self.levels, self.declared)


Column = Numbers | Labels


def label_of(value: object) -> str:
    """The same label for 1, 1.0 and " 1"."""
    if isinstance(value, Decimal) and value.is_finite() and value == int(value):
        return str(int(value))
    if isinstance(value, float | np.floating | Decimal):
        return repr(float(value)).removesuffix(".0")
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    text = tidy(value)
    return text[:-2] if text.endswith(".0") and text[:-2].lstrip("-").isdigit() else text


def as_labels(table: Table, name: str) -> Labels:
    series = table.series(name)
    if isinstance(series.dtype, pd.CategoricalDtype):
        levels = tuple(label_of(level) for level in series.cat.categories)
        return Labels(series.cat.codes.to_numpy(np.int32), levels, declared=True)
    return labels_from(series, name, ("",) if table.is_typed else MISSING_MARKS)


def labels_from(values: pd.Series | np.ndarray, name: str, missing: tuple[str, ...] = ()) -> Labels:
    try:
        codes, distinct = pd.factorize(values)
    except TypeError, NotImplementedError:
        raise DataError(
            f"Column {name!r} holds lists or other objects, not single values."
        ) from None
    if distinct.dtype.kind in "iu":  # Identifiers may be many, and these need no tidying.
        return Labels(codes.astype(np.int32), tuple(map(str, distinct.tolist())))
    texts = [label_of(value) for value in distinct.tolist()]
    place = {text: i for i, text in enumerate(dict.fromkeys(t for t in texts if t not in missing))}
    recode = np.array([*(place.get(text, -1) for text in texts), -1], dtype=np.int32)
    return Labels(recode[codes], tuple(place))


def read_column(table: Table, name: str, *, numeric: bool = False) -> Column:
    """Numbers or dates if that is what the column holds (or must hold), otherwise labels."""
    codes = table.codes_of(name) if numeric else None
    series = table.series(name) if codes is None else codes
    kind = series.dtype.kind
    if kind in "iufb":
        if isinstance(series.dtype, np.dtype):
            return Numbers(np.asarray(series.to_numpy(), dtype=float))
        return Numbers(series.to_numpy(dtype=float, na_value=np.nan))
    if kind == "M":
        return Numbers(dates.to_days(series), is_date=True)
    if kind == "m":
        return Numbers((series / pd.Timedelta(days=1)).to_numpy(dtype=float, na_value=np.nan))
    labels = as_labels(table, name)
    if labels.declared and not numeric:
        return labels
    # Cells that are already numbers were spelled by `label_of`, with a decimal point.
    cells = series if series.dtype == object else ()
    has_numbers = any(type(cell) in (float, Decimal) and float(cell) % 1 > 0 for cell in cells)
    mark = "." if has_numbers else table.options.get("decimal")
    return _interpret(table, name, labels, numeric, mark)


def _interpret(table: Table, name: str, labels: Labels, numeric: bool, mark: str | None) -> Column:
    def cell(level: int) -> str:
        row = int(np.argmax(labels.codes == level))
        return f"Column {name!r}, {table.where(row)}, holds {labels.levels[level][:60]!r}"

    counts = np.bincount(labels.codes + 1, minlength=len(labels.levels) + 1)[1:]
    filled = [
        level
        for level, text in enumerate(labels.levels)
        if counts[level] and text.casefold() not in _MISSING_AMONG_NUMBERS
    ]
    texts = [labels.levels[level] for level in filled]
    values = np.full(len(labels.levels) + 1, np.nan)

    def mostly(fits: list[bool]) -> bool:
        by_rows = 2 * counts[filled][np.array(fits, dtype=bool)].sum() > counts[filled].sum()
        return bool(by_rows or 2 * sum(fits) > len(fits))

    if {text.casefold() for text in texts} <= {"true", "false"}:
        values[filled] = [text.casefold() == "true" for text in texts]
        return Numbers(values[labels.codes])
    readings = [numbers.readings(text) for text in texts]
    if not mostly([bool(each) for each in readings]):
        is_date = [dates.looks_like_date(text) for text in texts]
        if mostly(is_date):
            if not all(is_date):
                raise DataError(
                    f"{cell(filled[is_date.index(False)])}, which is not a date. "
                    "Correct it, or leave it empty."
                )
            dayfirst = table.options.get("dayfirst")
            values[filled] = dates.parse_dates(texts, dayfirst, lambda i: cell(filled[i]))
            return Numbers(values[labels.codes], is_date=True)
        if mostly(is_time := [bool(dates.DURATION.fullmatch(text)) for text in texts]):
            if not all(is_time):
                raise DataError(f"{cell(filled[is_time.index(False)])}, which is not a time.")
            values[filled] = pd.to_timedelta(texts) / pd.Timedelta(days=1)
            return Numbers(values[labels.codes])
        if not numeric:
            return labels
    is_few = len(texts) <= _MOST_CLASSES
    if not numeric and is_few and not all(readings) and all(map(_CLASS.fullmatch, texts)):
        return labels
    mark = mark or numbers.evident_mark(readings) or table.usual_decimal
    values[filled] = _numbers(mark, name, readings, lambda i: cell(filled[i]), numeric)
    if any(text.endswith("%") for text in texts):
        table.notes.append(f"Percentages in {name!r} were read as fractions: 12% is 0.12.")
    return Numbers(values[labels.codes])


def _numbers(
    mark: str | None,
    name: str,
    readings: list[dict[str, float]],
    cell: Callable[[int], str],
    numeric: bool,
) -> list[float]:
    values = []
    for i, found in enumerate(readings):
        if not found:
            otherwise = "" if numeric else f" If the column holds categories, write C({name})."
            raise DataError(
                f"{cell(i)}, which is not a number. Correct it, empty it or remove its row."
                + otherwise
            )
        if len(set(found.values())) > 1 and mark is None:
            raise DataError(
                f"{cell(i)}, which could be {found['.']:g} or {found[',']:g}. Name the decimal "
                "mark with decimal='.' or decimal=',' (--decimal)."
            )
        if mark is not None and mark not in found:
            raise DataError(
                f"{cell(i)}, which is not a number when the decimal mark is {mark!r}. "
                "Correct it, or name the mark with decimal= (--decimal)."
            )
        values.append(found[mark or "."])
    return values
