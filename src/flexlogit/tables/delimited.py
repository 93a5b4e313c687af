"""CSV and its relatives."""

import codecs
import csv
import io
import re
import warnings

import chardet
import pandas as pd

from flexlogit.errors import DataError
from flexlogit.tables import header, numbers
from flexlogit.tables.table import ReadOptions, Table, Wanted, matching, tidy

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
DECIMAL_COMMAS = "decimal commas"
_HEAD_BYTES = 1 << 20
_SAMPLE_ROWS = 200


def read_delimited(
    raw: bytes, name: str, wanted: Wanted, options: ReadOptions, verbatim: bool
) -> Table:
    """With `verbatim`, every cell stays the text that it was."""
    detected = chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=_ENCODINGS)
    encoding = options.get("encoding") or detected["encoding"]
    if encoding is None:
        raise DataError(f"{name} is not a text file. Save it as CSV, xlsx or Parquet.")
    try:
        return _read(raw, name, encoding, wanted, options, verbatim)
    except UnicodeError:
        raise DataError(
            f"{name} is not valid {encoding} text. Name its encoding with encoding= (--encoding)."
        ) from None
    except (csv.Error, pd.errors.ParserError, pd.errors.ParserWarning) as error:
        ragged = re.search(r"Expected \d+ fields in line (\d+)", str(error))
        if ragged or isinstance(error, pd.errors.ParserWarning):
            line = f"line {ragged[1]}" if ragged else "a line"
            raise DataError(
                f"In {name}, {line} has more cells than the header. "
                "Put quotes around values that contain the separator."
            ) from None
        raise DataError(f"{name} cannot be read; look for an unclosed quote. {error}") from None


def _read(
    raw: bytes, name: str, encoding: str, wanted: Wanted, options: ReadOptions, verbatim: bool
) -> Table:
    head = codecs.getincrementaldecoder(encoding)().decode(raw[:_HEAD_BYTES]).lstrip("\ufeff")
    lines = re.split(r"\r\n|\n|\r", head, maxsplit=header.SEARCHED_ROWS + _SAMPLE_ROWS)
    if not head.strip():
        raise DataError(f"{name} is empty.")
    separator, rows, position = _layout(lines[: header.SEARCHED_ROWS + _SAMPLE_ROWS], wanted)
    names = [tidy(cell) for cell in rows[position]]
    as_text = [i for i, each in enumerate(names) if matching(wanted.labels, [each])]
    used = list(range(len(names)))
    if not wanted.everything:
        used = [i for i in used if matching(wanted.names, [names[i]])]
    sample = rows[position + 1 : position + _SAMPLE_ROWS]
    numeric = [_cells(sample, i) for i in used if i not in as_text]
    decimal = options.get("decimal") or _evident_mark(numeric)
    if decimal is None and (not wanted.decimal or _may_mark_thousands(separator, sample, numeric)):
        as_text = used  # The columns must be examined.
    # One spare column takes a trailing separator, and shows a line that overflows.
    width = len(names) + 1
    with warnings.catch_warnings():
        warnings.simplefilter("error", pd.errors.ParserWarning)
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)
        frame = pd.read_csv(
            io.BytesIO(raw),
            encoding=encoding,
            sep=separator,
            skiprows=position + 1,
            names=range(width),
            index_col=False,
            decimal=decimal or ".",
            dtype=dict.fromkeys(range(width) if verbatim else as_text, str),
            keep_default_na=False,
            na_values=[""],
            skipinitialspace=True,
            skip_blank_lines=False,
            low_memory=decimal != ",",  # Typed in pieces, a column could mix both decimal marks.
        )
    frame, row_numbers = header.without_blank_rows(frame, position + 2)
    spare = frame.pop(width - 1).notna().to_numpy()
    if spare.any():
        raise pd.errors.ParserError(f"Expected {width} fields in line {row_numbers[spare][0]}")
    frame.columns = names
    described = [f"{len(frame):,} rows", f"separated by {_SEPARATORS[separator]}", encoding]
    if decimal == ",":
        described.append(DECIMAL_COMMAS)
    if position > 0:
        described.append(f"header on line {position + 1}")
    reading = f"Read {name}: {', '.join(described)}."
    return Table(frame, options, reading, "line", row_numbers, decimal)


def _cells(rows: list[list[str]], column: int) -> list[str]:
    return [row[column] for row in rows if column < len(row)]


def _evident_mark(columns: list[list[str]]) -> str | None:
    return numbers.evident_mark(numbers.readings(cell) for cells in columns for cell in cells)


def _may_mark_thousands(separator: str, sample: list[list[str]], used: list[list[str]]) -> bool:
    """Whether 1.234 may be over a thousand, given that no cell in use settles it."""
    if separator in ",;":
        return separator == ";"
    has_point = [{"." in cell for cell in cells if numbers.readings(cell)} for cells in used]
    if any(len(each) > 1 for each in has_point):  # As in 950 beside 3.671.
        return True
    return any(map(any, has_point)) and _evident_mark(sample) == ","


def _layout(lines: list[str], wanted: Wanted) -> tuple[str, list[list[str]], int]:
    """The separator is the one under which some line best matches the wanted names."""
    text = "\n".join(lines)
    best = None
    for separator in _SEPARATORS:
        rows = list(csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True))
        (found, cells), position = header.find_header(rows, wanted)
        # A title that mentions the columns must not pass for a header separated by spaces.
        quality = found > 0 and cells > 1 and separator != " ", found, cells * (separator != " ")
        if best is None or quality > best[0]:
            best = quality, (separator, rows, position)
    assert best is not None
    return best[1]
