"""A folder of Parquet files, as parts that are each read as one file would be."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from flexlogit.errors import DataError
from flexlogit.tables.columns import Labels, read_column
from flexlogit.tables.levels import in_order
from flexlogit.tables.table import Table, Wanted, arrow_frame, matching

_PART_BYTES = 256 << 20  # Before compression, as in Dask's own reader.
_HIDDEN = (".", "_")  # As Arrow, Spark and Hive have it.
_TEMPORARY = re.compile(r"^~|(~|\.(te?mp|bak|part|partial|crdownload|inprogress))$", re.IGNORECASE)
_PARQUET = re.compile(r"\.(parquet|parq|pq)(\.(gz|gzip|snappy|zstd?|lz4|br))?$", re.IGNORECASE)
_NULL_KEY = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class Part:
    path: Path
    row_groups: list[int]
    schema: pa.Schema  # Of the columns to read, in the types that all files share.
    keys: pd.DataFrame  # One row: the values in the path's key=value folders.

    def read(self) -> pd.DataFrame:
        try:
            with pq.ParquetFile(self.path) as file:
                rows = file.read_row_groups(self.row_groups, self.schema.names)
                before = range(min(self.row_groups, default=0))
                first = sum(file.metadata.row_group(group).num_rows for group in before)
                for name, values in _ranges(file).items():
                    rows = rows.append_column(name, pa.array(values[first:][: len(rows)], "int64"))
            rows = rows.select(self.schema.names).cast(self.schema) if self.schema else rows
        except (OSError, pa.ArrowException) as error:
            raise _unreadable(self.path, error) from None
        table = Table(arrow_frame(rows))
        frame = self.keys.take(np.zeros(len(rows), dtype=int)).reset_index(drop=True)
        own = pd.DataFrame({name: table.series(name) for name in self.schema.names})
        return pd.concat([own, frame], axis=1)


def _ranges(file: pq.ParquetFile) -> dict[str, range]:
    """pandas stores an index of evenly spaced numbers, such as years, only as its ends and step."""
    noted = (file.schema_arrow.pandas_metadata or {}).get("index_columns", ())
    ranges = {
        each["name"]: range(each["start"], each["stop"], each["step"])
        for each in noted
        if isinstance(each, dict) and each["name"] not in (None, *file.schema_arrow.names)
    }
    return {name: each for name, each in ranges.items() if len(each) == file.metadata.num_rows}


def _unreadable(path: Path, error: Exception) -> DataError:
    return DataError(f"{str(path)!r} is damaged, or cannot be read as a Parquet file: {error}")


def parts(folder: Path, wanted: Wanted) -> tuple[list[str], list[Part]]:
    """The names of all columns, and parts that hold the wanted ones."""
    try:
        paths = _data_files(folder)
    except OSError as error:
        raise DataError(f"Cannot open {error.filename!r}: {error.strerror}.") from None
    if not paths:
        raise DataError(f"The folder {folder.name!r} holds no Parquet files.")
    schemas, row_groups = zip(*map(_layout, paths), strict=True)
    stored = dict.fromkeys(name for schema in schemas for name in schema.names)
    stored = {name: None for name in stored if not re.fullmatch(r"__\w*index\w*__", name)}
    keys = pd.DataFrame([_keys(path.relative_to(folder)) for path in paths], dtype=object)
    names = list(dict.fromkeys([*stored, *keys.columns]))
    used = names if wanted.everything else matching(wanted.names, names)
    schema = _shared_schema(paths, schemas, [name for name in used if name in stored])
    keys = keys[[name for name in used if name not in stored]]
    for name in keys.columns:
        keys = keys.assign(**{name: _typed_key(keys, name)})
    return names, [
        Part(path, groups, schema, keys.iloc[[place]])
        for place, path in enumerate(paths)
        for groups in row_groups[place]
    ]


def _data_files(folder: Path) -> list[Path]:
    paths = []
    # Numbers in names count as numbers, which keeps part.10 after part.9.
    for name in sorted(
        os.listdir(folder), key=lambda n: re.sub(r"\d+", lambda m: m[0].zfill(20), n)
    ):
        path = folder / name
        if name.startswith(_HIDDEN) or (
            ("=" not in name or path.is_file()) and _TEMPORARY.search(name)
        ):
            continue
        if path.is_dir():
            paths += _data_files(path)
        elif _PARQUET.search(name):
            paths.append(path)
        elif _is_parquet(path):
            if path.suffix:
                raise DataError(
                    f"{str(path)!r} may be data or a leftover copy. "
                    "End its name in .parquet, or move it out of the folder."
                )
            paths.append(path)  # Hive and Athena write no extension.
    return paths


def _is_parquet(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def _layout(path: Path) -> tuple[pa.Schema, list[list[int]]]:
    """A file's schema, and its row groups in batches that fit in memory."""
    try:
        with pq.ParquetFile(path) as file:
            schema, described = file.schema_arrow, file.metadata
            for name in _ranges(file):
                schema = schema.append(pa.field(name, pa.int64()))
    except (OSError, pa.ArrowException) as error:
        raise _unreadable(path, error) from None
    batches: dict[int, list[int]] = {0: []}
    before = 0
    for group in range(described.num_row_groups):
        batches.setdefault(before // _PART_BYTES, []).append(group)
        before += described.row_group(group).total_byte_size
    return schema, list(batches.values())


def _shared_schema(paths: list[Path], schemas: tuple[pa.Schema, ...], used: list[str]) -> pa.Schema:
    shared = pa.schema([], schemas[0].metadata)
    for path, schema in zip(paths, schemas, strict=True):
        for name in set(used) - set(schema.names):
            raise DataError(f"{str(path)!r} has no column {name!r}, which other files there have.")
        own = pa.schema([schema.field(name) for name in used])
        try:
            shared = pa.unify_schemas([shared, own], promote_options="permissive")
        except pa.ArrowException as error:
            raise DataError(f"{str(path)!r} differs from the files before it: {error}") from None
    return shared


def _keys(path: Path) -> dict[str, str | None]:
    pairs = (folder.split("=", 1) for folder in path.parent.parts if "=" in folder)
    return {unquote(key): None if value == _NULL_KEY else unquote(value) for key, value in pairs}


def _typed_key(keys: pd.DataFrame, name: str) -> pd.Series:
    """The whole folder settles a key's kind, since each part sees only one value of it."""
    texts = keys[name].astype("string")
    try:
        column = read_column(Table(keys), name)
    except DataError:
        column = None
    if column is None or isinstance(column, Labels):
        return texts.astype(pd.CategoricalDtype(in_order(set(texts.dropna()))))
    # Whole numbers stay text, which keeps long identifiers and leading zeros.
    has_fractions = not column.is_date and (column.values % 1 > 0).any()
    return pd.Series(column.values) if has_fractions else texts
