"""A file that may be larger than memory, a block of rows at a time."""

import codecs
import io
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
lazy import pyarrow.parquet as pq

from flexlogit.errors import DataError
from flexlogit.tables import delimited, totals
from flexlogit.tables.files import PARQUET, Piped, open_table
from flexlogit.tables.table import ReadOptions, Table, Wanted, arrow_frame

BLOCK_BYTES, BLOCK_ROWS = 1 << 25, 1 << 18
_TEXT = ("", ".csv", ".tsv", ".txt", ".dat")
Block = tuple[Table, Table]  # To be scored, and with every cell as it was written.


def blocks(data: str, wanted: Wanted, options: ReadOptions) -> Iterator[Block]:
    """Workbooks and other programs' files come whole."""
    path = Path(data).expanduser()
    is_large = path.is_file() and path.stat().st_size > BLOCK_BYTES
    if data == "-" or (is_large and path.suffix.lower() in _TEXT):
        with nullcontext(sys.stdin.buffer) if data == "-" else path.open("rb") as stream:
            yield from _text(
                stream, "standard input" if data == "-" else path.name, wanted, options
            )
    elif is_large and path.suffix.lower() in PARQUET:
        yield from _parquet(path, wanted, options)
    else:
        yield _whole(data, wanted, options)


def _whole(data: str | Piped, wanted: Wanted, options: ReadOptions) -> Block:
    everything = replace(wanted, everything=True)
    return open_table(data, wanted, options), open_table(data, everything, options, verbatim=True)


def _parquet(path: Path, wanted: Wanted, options: ReadOptions) -> Iterator[Block]:
    done = 0
    try:
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
            for batch in file.iter_batches(BLOCK_ROWS):
                frame = arrow_frame(pa.Table.from_batches([batch]))
                numbers, done = done + np.arange(1, len(frame) + 1), done + len(frame)
                table = Table(frame, options, f"Read {path.name}.", "row", numbers, wanted.decimal)
                yield table, table
    except pa.ArrowException as error:
        raise DataError(f"{path.name} is damaged, or is not a Parquet file: {error}") from error


def _text(stream: BinaryIO, name: str, wanted: Wanted, options: ReadOptions) -> Iterator[Block]:
    """Each block is read as a file of its own, under the first one's header."""
    raw = stream.read(BLOCK_BYTES)
    if len(raw) < BLOCK_BYTES:
        yield _whole(Piped(raw), wanted, options)
        return
    encoding = delimited.encoding_of(raw[: raw.rfind(b"\n") // 2 * 2], name, options)
    decoder = codecs.getincrementaldecoder("utf-8" if encoding == "ascii" else encoding)()
    decoder = io.IncrementalNewlineDecoder(decoder, translate=True)  # type: ignore[assignment]
    options, header, rest, lines = options | {"encoding": "utf-8"}, "", "", 0
    while raw:
        following = stream.read(BLOCK_BYTES)
        try:
            text = rest + decoder.decode(raw, not following)
        except UnicodeError:
            raise delimited.not_valid(name, encoding) from None
        end = _last_whole_row(text) if following else len(text)
        content, rest, raw = (header + text[:end]).encode(), text[end:], following
        own, whole = (
            delimited.read_delimited(content, name, each, options, each.everything)
            for each in (wanted, replace(wanted, everything=True))
        )
        totals.refuse_totals(own, wanted)
        assert own.row_numbers is not None
        yield replace(own, row_numbers=own.row_numbers + lines), whole
        lines += text.count("\n", 0, end)
        if not header:
            header = delimited.header_of(text, wanted)
            lines -= header.count("\n")
            options |= {"decimal": own.usual_decimal} if own.usual_decimal == "," else {}


def _last_whole_row(text: str) -> int:
    """Where a line ends outside quotes; or where the last one does, after a stray quote."""
    last = end = text.rfind("\n") + 1
    quotes = text.count('"', 0, end)
    while quotes % 2 and last - end < len(text) // 2 and end:
        start = text.rfind("\n", 0, end - 1) + 1
        quotes, end = quotes - text.count('"', start, end), start
    return last if quotes % 2 else end
