"""Opening whatever the user gave as `data`."""

import io
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
lazy import narwhals.stable.v2 as nw
lazy import pyarrow.parquet as pq
lazy from python_calamine import CalamineWorkbook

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
from flexlogit.tables.table import ReadOptions, Table, Wanted, arrow_frame, matching

EXAMPLES = Path(__file__).parents[1] / "datasets"
PARQUET = (".parquet", ".pq")
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_STAT_READERS = {
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".por": "read_por",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}
# These programs store a time as a number, and only its display format says so. pyreadstat knows
# few of the formats, and wraps durations at 24 hours. Here: format, unit in ms, and origin.
_STAT_TIMES = {
    "read_dta": [
        (r"%-?t[cC][Hh][^DdYyNn]*", 1, None),
        (r"%-?t[cC].*", 1, "1960"),
        (r"%-?t?d.*", 864e5, "1960"),
    ],
    "read_sav": [
        (r"[DM]?TIME", 1e3, None),
        (r"[AEJS]?DATE|DATETIME|YMDHMS|(Q|MO|WK)YR", 1e3, "1582-10-14"),
    ],
    "read_xport": [
        (r"TIME(AMPM)?|TOD|HHMM|HOUR|MMSS|NLTIME|(IS|[BE])8601T[MZ]", 1e3, None),
        (r"DATETIME|(DATE|MDY)AMPM|DT(DATE|MONYY|WKDATX|YEAR)|NLDATM|\w+8601D[NTXZ]", 1e3, "1960"),
        (r"(NL)?DATE|(DDMMYY|MMDDYY|YYMM(DD)?|MMYY|YYQ)[BCDNPS]?|MONYY|YYMON", 864e5, "1960"),
        (r"(WEEK|WORD)DAT[EX]|JULIAN|\w+8601DA", 864e5, "1960"),
    ],
}
# How many make a year, and the length of one.
_STATA_PERIODS: dict[str, Any] = {
    "%th": (2, 6, "M"),
    "%tq": (4, 3, "M"),
    "%tm": (12, 1, "M"),
    "%tw": (52, 7, "D"),
}
_STAT_TIMES |= {"read_por": _STAT_TIMES["read_sav"], "read_sas7bdat": _STAT_TIMES["read_xport"]}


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
        except LookupError, TypeError:
            raise OptionError(
                f"There is no encoding {encoding!r}. Try 'utf-8' or 'cp1252'."
            ) from None


def _as_frame(data: Any) -> Any:
    if isinstance(data, pd.DataFrame):
        return data
    if isinstance(data, pd.Series):
        raise DataError("data must be a table. For a single row, pass row.to_dict().")
    try:
        if isinstance(data, Mapping):
            is_one_row = all(map(pd.api.types.is_scalar, data.values()))
            return pd.DataFrame([data] if is_one_row else data)
        if isinstance(data, pa.Table):
            return arrow_frame(data)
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
        elif suffix in PARQUET:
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
    except UnicodeError:
        raise DataError(f"Name the encoding of {path.name} with encoding= (--encoding).") from None
    except Exception as error:  # Each of these libraries has errors of its own.
        raise DataError(f"{path.name} is damaged, or is not a {suffix} file: {error}") from error


def _read_workbook(path: Path, wanted: Wanted, options: ReadOptions) -> Table:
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
    return Table(frame, options, reading, "row", row_numbers, decimal, is_typed=False)


def _needed(wanted: Wanted, names: list[str]) -> list[str] | None:
    """With a name missing, all are read, so that the message can offer the nearest."""
    columns = matching(wanted.names, names)
    return columns if not wanted.everything and len(columns) >= len(set(wanted.names)) else None


def _read_parquet(path: Path, wanted: Wanted, options: ReadOptions) -> Table:
    with pq.ParquetFile(path) as file:
        frame = arrow_frame(file.read(_needed(wanted, file.schema_arrow.names)))
    return _typed_table(frame, path, wanted, options)


def _read_stat_file(path: Path, wanted: Wanted, options: ReadOptions) -> Table:
    try:
        import pyreadstat
    except ImportError:
        raise DataError(
            f"Reading {path.suffix} files needs the extra stat-files: pip install pyreadstat"
        ) from None
    reader, encoding = _STAT_READERS[path.suffix.lower()], options.get("encoding")
    # A transport file names no encoding. Latin-1 keeps every byte, so that no label stops it.
    is_raw = reader == "read_xport" and not encoding
    given = {"encoding": "latin1" if is_raw else encoding} if reader != "read_por" else {}
    read = partial(getattr(pyreadstat, reader), str(path), disable_datetime_conversion=True)
    names = read(metadataonly=True, **given)[1].column_names
    frame, described = read(usecols=_needed(wanted, names), **given)
    table = _typed_table(frame, path, wanted, options)
    for name, cells in frame.items():
        is_text = described.readstat_variable_types[name] == "string"
        if not is_text:
            form = described.original_variable_types.get(name) or ""
            cells = _stat_times(pd.to_numeric(cells), form, reader)
        elif is_raw and matching(wanted.names, [name]):
            cells = cells.str.encode("latin1").str.decode("utf-8")
        labels = described.variable_value_labels.get(name, {})
        # Stata's labels for .a to .z have text for a code.
        labels = {code: text for code, text in labels.items() if isinstance(code, str) == is_text}
        # Only codes that all have labels are categories; a scale may label just its ends.
        if labels and cells.dtype.kind not in "mM" and cells.dropna().isin(list(labels)).all():
            order = list(dict.fromkeys(label for _, label in sorted(labels.items())))
            table.codes[name], cells = cells, pd.Categorical(cells.map(labels), categories=order)
        table.frame[name] = cells
    return table


def _stat_times(values: pd.Series, form: str, reader: str) -> pd.Series:
    if period := _STATA_PERIODS.get(form.replace("-", "")[:3]):
        years, rest = np.divmod(values.to_numpy(float), period[0])
        days = np.datetime64("1960") + years.astype("m8[Y]") + rest * np.timedelta64(*period[1:])
        return pd.Series(days.astype("M8[ms]"))
    for pattern, unit, origin in _STAT_TIMES[reader]:
        if re.fullmatch(rf"(?:{pattern})[\d.]*", form):
            lengths = np.rint(values.to_numpy(float) * unit).astype("m8[ms]")
            return pd.Series(lengths if origin is None else np.datetime64(origin, "ms") + lengths)
    return values


def _typed_table(frame: pd.DataFrame, path: Path, wanted: Wanted, options: ReadOptions) -> Table:
    reading = f"Read {path.name}: {len(frame):,} rows."
    row_numbers = np.arange(1, len(frame) + 1)
    return Table(frame.copy(deep=False), options, reading, "row", row_numbers, wanted.decimal)
