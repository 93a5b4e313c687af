"""Writing files so that each is whole or absent."""

import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TextIO

import pandas as pd
import pyarrow as pa
lazy import pyarrow.parquet as pq

from flexlogit.errors import OptionError
from flexlogit.report.document import printable

# A spreadsheet runs a cell that starts like this, unless it is a plain number.
_RUNS = r"\s*[=+@-]|[\t\r]"
_NUMBER = r"\s*[+-]?(?:[\d.,]*(?:[eE][+-]?\d+)?%?|inf)\s*"


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[TextIO]:
    """Write beside the file, and move into its place only when all is written."""
    target = Path(path).expanduser()
    try:
        if target.exists() and not target.is_file():  # A pipe or a device must stay what it is.
            with target.open("w", encoding="utf-8", newline="") as stream:
                yield stream
            return
        target = target.resolve()
        draft = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.tmp")
        try:
            with draft.open("x", encoding="utf-8", newline="") as stream:
                if target.exists():
                    shutil.copymode(target, draft)
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise OptionError(f"Cannot write {os.fspath(path)!r}: {error.strerror}.") from None


def _inert(text: object) -> object:
    runs = isinstance(text, str) and re.match(_RUNS, text) and not re.fullmatch(_NUMBER, text)
    return f"'{text}" if runs else text


def write_rows(parts: Iterable[pd.DataFrame], stream: TextIO, as_parquet: bool = False) -> None:
    """One table, of which only a part is in memory at a time."""
    with ExitStack() as stack:
        writer = None
        for number, part in enumerate(parts):
            if not as_parquet:
                write_csv(part, stream, stream.isatty(), header=not number)
                continue
            if part.columns.has_duplicates:
                raise OptionError("Two columns have the same name, which Parquet does not allow.")
            # A workbook's column may mix numbers and text, and a block may see few categories.
            kinds = {
                name: "string"
                for name, kind in part.dtypes.items()
                if kind.name in ("object", "category")
            }
            table = pa.Table.from_pandas(part.astype(kinds), preserve_index=False)
            writer = writer or stack.enter_context(pq.ParquetWriter(stream.buffer, table.schema))
            writer.write_table(table.cast(writer.schema))


def write_csv(
    table: pd.DataFrame, stream: TextIO, for_terminal: bool = False, header: bool = True
) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    table = table.set_axis([_inert(name) for name in table.columns], axis=1)
    for place in range(table.shape[1]):
        cells = table.iloc[:, place]
        if cells.dtype.kind in "OSU":
            texts = cells.astype(object).astype("string")
            runs = (texts.str.match(f"(?:{_RUNS})") & ~texts.str.fullmatch(_NUMBER)).fillna(False)
            table.isetitem(place, texts.mask(runs, "'" + texts))
    if for_terminal:
        table = table.rename(columns=printable)
        table = table.map(lambda cell: printable(cell) if isinstance(cell, str) else cell)
    table.to_csv(stream, index=False, header=header, lineterminator="\n")
