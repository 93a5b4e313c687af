"""CSV and its relatives."""

import csv
import io
import re
import warnings
from contextlib import suppress
from typing import TextIO

import pandas as pd
lazy import chardet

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
    encoding = encoding_of(raw, name, options)
    try:
        return _read(raw, name, encoding, wanted, options, verbatim)
    except UnicodeError:
        raise not_valid(name, encoding) from None


def encoding_of(raw: bytes, name: str, options: ReadOptions) -> str:
    encoding = options.get("encoding")
    encoding = (
        encoding
        or chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=_ENCODINGS)["encoding"]
    )
    if encoding is None:
        raise DataError(f"{name} is not a text file. Save it as CSV, xlsx or Parquet.")
    return encoding


def not_valid(name: str, encoding: str) -> DataError:
    return DataError(
        f"{name} is not valid {encoding} text. Name its encoding with encoding= (--encoding)."
    )


def header_of(text: str, wanted: Wanted) -> str:
    """All the lines above the rows."""
    lines = _head(io.StringIO(text[: 2 * _HEAD_BYTES]))
    return "".join(lines[: _layout(lines, wanted)[3]])


def _head(text: TextIO) -> list[str]:
    lines = text.readlines(_HEAD_BYTES)[: header.SEARCHED_ROWS + _SAMPLE_ROWS] or [""]
    return [lines[0].lstrip("\ufeff"), *lines[1:]]


def _unparsed(name: str, error: Exception, lines_before: int) -> DataError:
    ragged = re.search(r"Expected \d+ fields in line (\d+)", str(error))
    if ragged or isinstance(error, pd.errors.ParserWarning):
        return _overflow(name, f"line {int(ragged[1]) + lines_before}" if ragged else "a line")
    quote = re.search(r"starting at row (\d+)", str(error))
    where = f"in line {int(quote[1]) + lines_before + 1}" if quote else f"({error})"
    return DataError(f"{name} cannot be read; look for an unclosed quote {where}.")


def _overflow(name: str, line: str) -> DataError:
    return DataError(
        f"In {name}, {line} has more cells than the header. "
        "Put quotes around values that contain the separator."
    )


def _read(
    raw: bytes, name: str, encoding: str, wanted: Wanted, options: ReadOptions, verbatim: bool
) -> Table:
    # Python reads the lines, since pandas loses cells and miscounts lines that end in CR.
    text = io.TextIOWrapper(io.BytesIO(raw), encoding)
    lines = _head(text)
    if not any(map(str.strip, lines)):
        raise DataError(f"{name} is empty.")
    separator, cells, sample, header_end = _layout(lines, wanted)
    names = [tidy(cell) for cell in cells]
    if separator != "," and lines[header_end - 1].startswith('"') and _has_row_names(names, sample):
        names.insert(0, "")
    as_text = [i for i, each in enumerate(names) if matching(wanted.labels, [each])]
    used = list(range(len(names)))
    if not wanted.everything:
        used = [i for i in used if matching(wanted.names, [names[i]])]
    numeric = [_cells(sample, i) for i in used if i not in as_text]
    decimal = options.get("decimal") or _evident_mark(numeric)
    if decimal is None and (not wanted.decimal or _may_mark_thousands(separator, sample, numeric)):
        as_text = used  # The columns must be examined.
    # One spare column takes a trailing separator, and shows a line that overflows.
    width = len(names) + 1

    def parse(mending: bool) -> pd.DataFrame:
        text.seek(0)
        for _ in range(header_end):
            text.readline()
        with warnings.catch_warnings():
            warnings.simplefilter("error", pd.errors.ParserWarning)
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)
            return pd.read_csv(
                _with_stray_quotes_as_text(list(text), separator, len(names)) if mending else text,
                sep=separator,
                names=range(width),
                index_col=False,
                decimal=decimal or ".",
                dtype=dict.fromkeys(range(width) if verbatim else as_text, str),
                keep_default_na=False,
                na_values=[""],
                skipinitialspace=True,
                skip_blank_lines=False,
                low_memory=decimal != ",",  # Typed in pieces, a column could mix both marks.,
            )

    frame = None
    with suppress(pd.errors.ParserError, pd.errors.ParserWarning):
        frame = parse(mending=False)
    try:
        if frame is None or (b'"' in raw and _has_merged(frame, raw, separator, header_end)):
            frame = parse(mending=True)
    except (csv.Error, pd.errors.ParserError, pd.errors.ParserWarning) as error:
        raise _unparsed(name, error, header_end) from None
    frame, row_numbers = header.without_blank_rows(frame, header_end + 1)
    spare = frame.pop(width - 1).notna().to_numpy()
    if spare.any():
        raise _overflow(name, f"line {row_numbers[spare][0]}")
    frame.columns = names
    described = [f"{len(frame):,} rows", f"separated by {_SEPARATORS[separator]}", encoding]
    if decimal == ",":
        described.append(DECIMAL_COMMAS)
    if header_end > 1:
        described.append(f"header on line {header_end}")
    reading = f"Read {name}: {', '.join(described)}."
    return Table(frame, options, reading, "line", row_numbers, decimal, is_typed=False)


def _has_row_names(names: list[str], sample: list[list[str]]) -> bool:
    """R's write.table starts each row with its own name, under no heading."""
    rows = list(filter(None, sample))[:-1]  # The sample may end within a row.
    is_longer = all(len(row) == len(names) + 1 for row in rows) and any(row[-1] for row in rows)
    return is_longer and len({row[0] for row in rows}) == len(rows)


def _has_merged(frame: pd.DataFrame, raw: bytes, separator: str, header_end: int) -> bool:
    """Whether quotes have joined lines, or two cells that held nothing but a quote."""
    ends = raw.count(b"\n") + (raw.count(b"\r") - raw.count(b"\r\n") if b"\r" in raw else 0)
    if header_end + len(frame) < ends + (raw[-1:] not in b"\r\n"):
        return True
    short = frame[frame.iloc[:, -2].isna()].select_dtypes(exclude="number")
    return bool(short.isin([separator]).any(axis=None))


def _with_stray_quotes_as_text(lines: list[str], separator: str, width: int) -> io.StringIO:
    """A quote opens no cell if that cell would swallow other cells or rows, as a ditto mark's."""
    inside = False
    for i, line in enumerate(lines):
        if '"' not in line:
            continue
        plain = line.rstrip("\n").split(separator)
        alone = ['"' * inside + line.rstrip("\n") + "\n"]
        cells = next(csv.reader(alone, delimiter=separator, skipinitialspace=True))
        was_inside, inside = inside, cells[-1].endswith("\n")
        is_stray = '"' in plain and len(cells) < len(plain) == width
        if inside:  # Then the next line is a row if it is as wide, and its cells are alike.
            is_lone = '"' in plain
            after = next(filter(str.strip, lines[i + 1 : i + 20]), line * is_lone).split(separator)
            is_alike = any(
                (numbers.readings(above) and numbers.readings(below)) or above == below != ""
                for above, below in zip(plain, after, strict=False)
            )
            is_stray = (
                len(after) >= width - is_lone if is_alike else is_lone and len(after) == width
            )
        if is_stray and not was_inside:
            plain = ['"' + c.replace('"', '""') + '"' if c.count('"') % 2 else c for c in plain]
            lines[i], inside = separator.join(plain) + "\n", False
    return io.StringIO("".join(lines))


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


def _layout(lines: list[str], wanted: Wanted) -> tuple[str, list[str], list[list[str]], int]:
    """The separator under which a line best matches the wanted names; that header, some rows
    under it, and its last line's number.
    """
    layouts = []
    for separator in _SEPARATORS:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        rows, ends = [], []
        with suppress(csv.Error):  # Under a wrong separator, a cell can outgrow csv's limit.
            for row in reader:
                rows.append(row)
                ends.append(reader.line_num)
        (found, cells), at = header.find_header(rows, wanted)
        # A title that mentions the columns must not pass for a header separated by spaces.
        quality = found > 0 and cells > 1 and separator != " ", found, cells * (separator != " ")
        names, end = (rows[at], ends[at]) if rows else ([""], 1)
        layouts.append((quality, (separator, names, rows[at + 1 : at + _SAMPLE_ROWS], end)))
    return max(layouts, key=lambda each: each[0])[1]
