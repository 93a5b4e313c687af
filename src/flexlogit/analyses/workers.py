"""Reaching a Dask cluster, and seeing its partitions as tables."""

import os
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd

from flexlogit.engine.chunks import Chunks
from flexlogit.engine.partitions import Partitions
from flexlogit.errors import DataError, OptionError
from flexlogit.tables.columns import as_labels
from flexlogit.tables.levels import spelling_key
from flexlogit.tables.table import ReadOptions, Table, Wanted

_KEY = "(group key)"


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
        places = sorted({first.position(name) for name in wanted.names if first.has(name)})
        data = data[[data.columns[place] for place in places]]
    if groups is not None:
        keyed = data.map_partitions(
            _with_group_key, groups, reading, meta=data._meta.assign(**{_KEY: np.uint64(0)})
        )
        data = keyed.shuffle(on=_KEY).drop(columns=_KEY)
        data = data if client is None else client.persist(data)
    return first, Partitions[Any](data.to_delayed(), client).derive(_table, options, reading)


def _table(partition: pd.DataFrame, options: ReadOptions, reading: str | None) -> Table:
    """It assumes no decimal mark, since other partitions may show a different one."""
    return Table(partition, options, reading, usual_decimal=None)


def _with_group_key(partition: pd.DataFrame, groups: str, reading: str | None) -> pd.DataFrame:
    """The same key for all spellings of a group's name."""
    labels = as_labels(Table(partition, reading=reading), groups)
    keys = pd.util.hash_array(np.array([*map(spelling_key, labels.levels), ""], dtype=object))
    return partition.assign(**{_KEY: keys[labels.codes]})
