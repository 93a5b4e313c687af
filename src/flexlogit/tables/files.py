"""Opening whatever the user gave as `data`."""

import io
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from flexlogit.errors import (
    DataError,
    FlexlogitError,
    OptionError,
    check_choice,
    quoted,
    suggestion,
)
from flexlogit.tables import header, numbers, totals
from flexlogit.tables.columns import label_of
from flexlogit.tables.delimited import read_delimited
from flexlogit.tables.table import ReadOptions, Table, Wanted, matching

EXAMPLES = Path(__file__).parents[1] / "datasets"
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_STAT_READERS = {
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".por": "read_por",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}


@dataclass(frozen=True)
class Piped:
    """Standard input, kept so that it can be read twice."""

    raw: bytes


def example_path(name: str) -> Path:
    known = {path.stem: path for path in sorted(EXAMPLES.glob("*.csv"))}
    if name not in known:
        raise DataError(f"There is no example {name!r}. {suggestion(str(name), known)}")
    return known[name]


def is_partitioned(data: Any) -> bool:
    """Whether the data are a Dask frame or a folder, which are never loaded whole."""
    if isinstance(data, str | os.PathLike):
        return os.path.isdir(os.path.expanduser(data))
    return type(data).__module__.startswith("dask")


def open_table(data: Any, wanted: Wanted, options: ReadOptions, verbatim: bool = False) -> Table:
    """With `verbatim`, a text file's cells stay as they were typed."""
    _check_options(options)
    if isinstance(data, Table):
        return data
    if is_partitioned(data):
        raise DataError(
            "A Dask frame or a folder would have to be loaded whole for this. Pass one file, or "
            "work partition by partition, as in frame.map_partitions(model.predict)."
        )
    if isinstance(data, str) and data == "-":
        data = Piped(sys.stdin.buffer.read())
    if isinstance(data, Piped):
        table = read_delimited(data.raw, "standard input", wanted, options, verbatim)
    elif isinstance(data, str | os.PathLike):
        table = _read_file(os.fspath(data), wanted, options, verbatim)
    else:
        return Table(_as_frame(data), options, usual_decimal=wanted.decimal)
    totals.refuse_totals(table, wanted)
    return table


def _check_options(options: ReadOptions) -> None:
    for name in options.keys() - ReadOptions.__optional_keys__:
        raise OptionError(f"There is no option {name!r} here. See help() for the options.")
    if options.get("decimal") is not None:
        check_choice("decimal", options["decimal"], (".", ","))
    if (encoding := options.get("encoding")) is not None:
        try:
            "".encode(encoding)
        except (LookupError, TypeError):
            raise OptionError(
                f"There is no encoding {encoding!r}. Try 'utf-8' or 'cp1252'."
            ) from None


def _as_frame(data: Any) -> Any:
    if isinstance(data, pd.DataFrame):
        return data
    is_one_row = isinstance(data, Mapping) and data and all(map(np.isscalar, data.values()))
    if is_one_row or isinstance(data, pd.Series):
        raise DataError("data must be a table. For a single row, pass pandas.DataFrame([row]).")
    try:
        if isinstance(data, Mapping):
            return pd.DataFrame(data)
        return nw.from_native(data, eager_only=True)
    except (TypeError, ValueError) as error:
        raise DataError(
            "data must be a pandas, polars or pyarrow table in memory, or the path of a file; "
            f"this {type(data).__name__} cannot be used ({error})."
        ) from None


def _read_file(given: str, wanted: Wanted, options: ReadOptions, verbatim: bool) -> Table:
    is_example = given.startswith("example:")
    path = example_path(given.removeprefix("example:")) if is_example else Path(given).expanduser()
    suffix = path.suffix.lower()
    if options.get("sheet") is not None and suffix not in _WORKBOOKS:
        raise OptionError(f"{path.name} is not a workbook, so it has no sheets. Leave out sheet.")
    reader: Callable[[Path, Wanted, ReadOptions], Table]
    try:
        if suffix in _WORKBOOKS:
            reader = _read_workbook
        elif suffix in (".parquet", ".pq"):
            reader = _read_parquet
        elif suffix in _STAT_READERS:
            reader = _read_stat_file
        else:
            return read_delimited(path.read_bytes(), path.name, wanted, options, verbatim)
        path.stat()
    except OSError as error:
        raise DataError(f"Cannot open {given!r}: {error.strerror}.") from None
    try:
        return reader(path, wanted, options)
    except FlexlogitError:
        raise
    except Exception as error:  # Each of these libraries has errors of its own.
        raise DataError(f"{path.name} is damaged, or is not a {suffix} file: {error}") from error


def _read_workbook(path: Path, wanted: Wanted, options: ReadOptions) -> Table:
    from python_calamine import CalamineWorkbook

    book = CalamineWorkbook.from_filelike(io.BytesIO(path.read_bytes()))
    names, sheet = book.sheet_names, options.get("sheet")
    if sheet is not None:
        by_number = {str(number): name for number, name in enumerate(names, 1)}
        chosen = matching([str(sheet)], names) or [by_number.get(str(sheet), "")]
        if chosen[0] not in names:
            raise DataError(f"{path.name} has no sheet {sheet!r}. Its sheets: {quoted(names)}.")
        names = chosen[:1]
    sheets = {
        name: book.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
        for name in names
    }
    headers = {name: header.find_header(rows, wanted) for name, rows in sheets.items()}
    name = max(names, key=lambda each: headers[each][0])
    (found, cells), position = headers[name]
    if not cells:
        raise DataError(f"Sheet {name!r} of {path.name} is empty.")
    rivals = [each for each in names if headers[each][0][0] == found]
    if found and len(rivals) > 1:
        raise DataError(
            f"The sheets {quoted(rivals)} of {path.name} all have these columns. "
            "Choose one with sheet= (--sheet)."
        )
    rows = sheets[name]
    frame = pd.DataFrame(rows[position + 1 :], columns=range(len(rows[position])), dtype=object)
    frame, row_numbers = header.without_blank_rows(frame.mask(frame == ""), position + 2)
    frame = frame.infer_objects().set_axis([label_of(cell) for cell in rows[position]], axis=1)
    where = f"sheet {name!r}, header in row {position + 1}"
    reading = f"Read {path.name}: {len(frame):,} rows, {where}."
    used = frame if wanted.everything else frame[matching(wanted.names, frame.columns)]
    texts = (cell for cell in used[:200].to_numpy(object).flat if isinstance(cell, str))
    decimal = numbers.evident_mark(map(numbers.readings, texts))
    return Table(frame, options, reading, "row", row_numbers, decimal)


def _read_parquet(path: Path, wanted: Wanted, options: ReadOptions) -> Table:
    import pyarrow.parquet as pq

    names = pq.read_schema(path).names
    columns = matching(wanted.names, names)
    # With a name missing, read them all, so that the message can offer the nearest.
    partial = not wanted.everything and len(columns) >= len(set(wanted.names))
    frame = pd.read_parquet(path, columns=columns if partial else None)
    if any(frame.index.names):
        frame = frame.reset_index()
    return _typed_table(frame, path, wanted, options)


def _read_stat_file(path: Path, wanted: Wanted, options: ReadOptions) -> Table:
    try:
        import pyreadstat
    except ImportError:
        raise DataError(
            f"Reading {path.suffix} files needs the extra stat-files: pip install pyreadstat"
        ) from None
    frame, described = getattr(pyreadstat, _STAT_READERS[path.suffix.lower()])(str(path))
    for name, labels in described.variable_value_labels.items():
        # Only codes that all have labels are categories; a scale may label just its ends.
        if frame[name].dropna().isin(list(labels)).all():
            order = list(dict.fromkeys(label for _, label in sorted(labels.items())))
            frame[name] = pd.Categorical(frame[name].map(labels), categories=order)
    return _typed_table(frame, path, wanted, options)


def _typed_table(frame: pd.DataFrame, path: Path, wanted: Wanted, options: ReadOptions) -> Table:
    reading = f"Read {path.name}: {len(frame):,} rows."
    row_numbers = np.arange(1, len(frame) + 1)
    return Table(frame.reset_index(drop=True), options, reading, "row", row_numbers, wanted.decimal)
