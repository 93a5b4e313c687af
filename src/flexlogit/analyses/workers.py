"""Reaching a Dask cluster, and seeing its partitions as tables."""

import os
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dask.dataframe as dd
import distributed

from flexlogit.engine.chunks import Chunks
from flexlogit.engine.partitions import Partitions
from flexlogit.errors import DataError, OptionError
from flexlogit.tables.table import ReadOptions, Table, Wanted


@contextmanager
def connected(given: Any) -> Iterator[Any]:
    """A client, from itself or a scheduler's address. By default the current one, if any."""
    if isinstance(given, str):
        try:
            client = distributed.Client(given, timeout=10, set_as_default=False)
        except (OSError, ValueError):
            raise OptionError(
                f"No Dask scheduler answers at {given!r}. Check the address."
            ) from None
        with client:
            yield client
        return
    if given is None:
        try:
            given = distributed.default_client()
        except ValueError:
            given = None  # Dask then uses this machine's threads.
    elif not isinstance(given, distributed.Client):
        raise OptionError("client must be a distributed.Client, or a scheduler's address.")
    yield given


def executor(client: Any) -> tuple[Executor, int] | None:
    if client is None:
        return None
    return client.get_executor(pure=False), max(sum(client.nthreads().values()), 1)


def tables(
    data: Any, wanted: Wanted, options: ReadOptions, groups: str | None, client: Any
) -> tuple[Table, Chunks[Table]]:
    """A table with the columns and no rows, and the partitions. No group spans two of them."""
    reading = None
    if isinstance(data, str | os.PathLike):
        folder = Path(data).expanduser().resolve()
        try:
            data = dd.read_parquet(folder)
        except (OSError, ValueError) as error:
            raise DataError(
                f"The folder {folder.name!r} cannot be read as Parquet files: {error}"
            ) from None
        if not len(data.columns):
            raise DataError(f"The folder {folder.name!r} holds no Parquet files.")
        reading = f"Read the folder {folder.name}: {data.npartitions:,} partitions."
    if not isinstance(data, dd.DataFrame):
        raise DataError(f"data must be a Dask DataFrame, not a {type(data).__name__}.")
    first = Table(data._meta, options, reading)
    if not wanted.everything:
        data = data[
            [
                data.columns[place]
                for place in sorted({first.position(n) for n in wanted.names if first.has(n)})
            ]
        ]
    if groups is not None:
        data = data.shuffle(on=first.frame.columns[first.position(groups)])
        data = data if client is None else client.persist(data)
    return first, Partitions[Any](data.to_delayed(), client).derive(Table, options, reading)
