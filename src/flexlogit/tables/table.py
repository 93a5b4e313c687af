"""One view of a user's table, whichever library or file it came from."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, TypedDict

import numpy as np
import pandas as pd
import pyarrow as pa

from flexlogit.errors import DataError, suggestion


class ReadOptions(TypedDict, total=False):
    """What settles an ambiguous file."""

    sheet: str | int | None
    decimal: str | None
    dayfirst: bool | None
    encoding: str | None


@dataclass(frozen=True)
class Wanted:
    """The columns that an analysis names. They locate a file's header."""

    names: tuple[str, ...]
    labels: tuple[str, ...] = ()  # Read as text, so that the identifiers 007 and 7 stay apart.
    everything: bool = False
    decimal: str | None = "."  # To assume; None for a model whose own data had decimal commas.


def tidy(text: object) -> str:
    """With single spaces, no padding, and accents composed the one way."""
    return unicodedata.normalize("NFC", " ".join(str(text).strip("\0").split()))


def folded(name: object) -> str:
    """A header without the case and spacing that people do not keep constant."""
    return tidy(name).casefold()


def matching(wanted: Iterable[str], names: Iterable[Any]) -> list[Any]:
    """Those of a file's column names that may be meant."""
    keys = {folded(name) for name in wanted}
    return [name for name in names if folded(name) in keys]


@dataclass
class Table:
    frame: Any  # A pandas frame, or a narwhals one.
    options: ReadOptions = field(default_factory=lambda: ReadOptions())
    reading: str | None = None  # How a file was read; None for a frame.
    row_word: str = "row"
    row_numbers: np.ndarray | None = None  # As the user's editor or spreadsheet shows them.
    usual_decimal: str | None = "."  # The mark to assume when a column itself does not tell.
    notes: list[str] = field(default_factory=list)
    is_typed: bool = True  # The source can mark a value as missing, so that NA is only text.
    codes: dict[str, pd.Series] = field(default_factory=dict)  # Behind columns of value labels.
    added: dict[str, pd.Series] = field(default_factory=dict)  # Each hides any of its name.

    def __len__(self) -> int:
        return len(self.frame)

    @cached_property
    def names(self) -> list[str]:
        columns = self.frame.columns  # A pandas index is slow to walk.
        names = list(map(str, columns.tolist() if isinstance(columns, pd.Index) else columns))
        return names + [name for name in self.added if name not in names]

    def with_column(self, name: str, values: Any) -> Self:
        codes = {key: each for key, each in self.codes.items() if key != name}
        return replace(self, added=self.added | {name: pd.Series(values)}, codes=codes)

    @property
    def index(self) -> pd.Index:
        if isinstance(self.frame, pd.DataFrame):
            return self.frame.index
        return pd.RangeIndex(len(self))

    @property
    def row_names(self) -> pd.Index:
        return self.index if self.row_numbers is None else pd.Index(self.row_numbers)

    def take(self, rows: np.ndarray) -> Self:
        is_pandas = isinstance(self.frame, pd.DataFrame)
        return replace(
            self,
            frame=self.frame.iloc[rows] if is_pandas else self.frame[rows],
            row_numbers=self.row_names[rows].to_numpy(),
            codes={name: each.iloc[rows] for name, each in self.codes.items()},
            added={name: each.iloc[rows] for name, each in self.added.items()},
        )

    def where(self, row: int) -> str:
        number = self.index[row] if self.row_numbers is None else self.row_numbers[row]
        return f"{self.row_word} {number}"

    def has(self, name: str) -> bool:
        if name in self.names:
            return True
        return self.reading is not None and bool(matching([name], self.names))

    def position(self, name: str) -> int:
        names = self.names
        found = [place for place, each in enumerate(names) if each == name]
        if not found and self.reading is not None:
            found = [place for place, each in enumerate(names) if folded(each) == folded(name)]
        if not found:
            raise DataError(f"There is no column {name!r}. {suggestion(name, names)}")
        if len(found) > 1:
            raise DataError(f"{len(found)} columns are named {name!r}. Rename all but one.")
        return found[0]

    def codes_of(self, name: str) -> pd.Series | None:
        return self.codes.get(self.names[self.position(name)]) if self.codes else None

    def series(self, name: str) -> pd.Series:
        if name in self.added:
            return self.added[name]
        position = self.position(name)
        if isinstance(self.frame, pd.DataFrame):
            is_plain = name in self.frame.columns and self.frame.columns.is_unique
            series = self.frame[name] if is_plain else self.frame.iloc[:, position]
            is_arrow = isinstance(series.dtype, pd.ArrowDtype)
            return _arrow_series(pa.array(series.array)) if is_arrow else series
        column = self.frame.get_column(self.frame.columns[position])
        if column.dtype.is_float() or (column.dtype.is_integer() and not column.null_count()):
            return pd.Series(column.to_numpy(), copy=False)
        return _arrow_series(column.to_arrow())


def arrow_frame(table: pa.Table) -> pd.DataFrame:
    """Columns stay Arrow's until they are used. What pandas noted on writing them is restored."""
    frame = table.to_pandas(  # Periods and intervals are extension types, which pandas restores.
        types_mapper=lambda t: None if isinstance(t, pa.ExtensionType) else pd.ArrowDtype(t)
    )
    frame = frame.reset_index(drop=not any(frame.index.names) or frame.index.name in frame)
    for noted in (table.schema.pandas_metadata or {}).get("columns", ()):
        if noted["pandas_type"] == "categorical" and noted["name"] in table.column_names:
            frame[noted["name"]] = _arrow_series(table[noted["name"]], True).astype("category")
    return frame


def _arrow_series(column: pa.Array | pa.ChunkedArray, ordered: bool = False) -> pd.Series:
    kind = column.type
    if pa.types.is_dictionary(kind):
        whole = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        levels = _arrow_series(whole.dictionary)
        # Unordered ones list levels as they first appear, which must not set the baseline.
        order = levels.dropna().unique() if ordered or kind.ordered else None
        coded = pd.Categorical(levels, order)
        rows = whole.indices.cast(pa.int64()).fill_null(-1).to_numpy()
        return pd.Series(coded.take(rows, allow_fill=True))
    if pa.types.is_decimal(kind):  # Through text, since a direct cast can miss the nearest float.
        column = column.cast(pa.string())
        column = column.cast(pa.float64()) if kind.scale else column
    if pa.types.is_integer(kind):  # Beside a null, NumPy would round long ones.
        return pd.Series(column, dtype=pd.ArrowDtype(kind))
    return column.to_pandas(date_as_object=False)
