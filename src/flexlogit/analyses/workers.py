"""Reaching a Dask cluster, and seeing its partitions as tables."""

import os
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import dask
import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd

from flexlogit.analyses import folders
from flexlogit.design.expressions import evaluate
from flexlogit.design.formula import Input
from flexlogit.design.syntax import parse_expression
from flexlogit.engine.chunks import Chunks
from flexlogit.engine.partitions import Partitions
from flexlogit.errors import DataError, OptionError
from flexlogit.tables.columns import Labels, label_of
from flexlogit.tables.levels import merged
from flexlogit.tables.table import ReadOptions, Table, Wanted

_KEY = "(group key)"


@contextmanager
def connected(given: Any) -> Iterator[Any]:
    """A client, from itself or a scheduler's address. By default the current one, if any."""
    if isinstance(given, str):
        try:
            client = distributed.Client(given, timeout=10, set_as_default=False)
        except OSError, ValueError:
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
    data: Any, wanted: Wanted, options: ReadOptions, groups: list[Input], client: Any
) -> tuple[Table, Chunks[Table]]:
    """A table with the columns and no rows, and the partitions. No group spans two of them."""
    reading = None
    if isinstance(data, str | os.PathLike):
        folder = Path(data).expanduser().resolve()
        names, parts = folders.parts(folder, wanted)
        reading = f"Read the folder {folder.name}: {len(parts):,} partitions."
        first = Table(pd.DataFrame(columns=names), options, reading)
        partitions = [dask.delayed(_read)(dask.delayed(part, traverse=False)) for part in parts]
        if groups:
            for column in (column for each in groups for column in each.columns):
                first.position(column)
            meta = dd.utils.clear_known_categories(replace(parts[0], row_groups=[]).read())
            data = dd.from_delayed(partitions, meta=meta, verify_meta=False)
    elif isinstance(data, dd.DataFrame):
        first = Table(data._meta, options, reading)
        if not wanted.everything:
            places = sorted({first.position(name) for name in wanted.names if first.has(name)})
            data = data[[data.columns[place] for place in places]]
        partitions = data.to_delayed()
    else:
        raise DataError(f"data must be a Dask DataFrame, not a {type(data).__name__}.")
    if groups:
        data = _with_known_levels(data, client)
        keyed = data.map_partitions(
            partial(_with_group_key, groups=groups, reading=reading),
            meta=data._meta.assign(**{_KEY: np.uint64(0)}),
        )
        data = keyed.shuffle(on=_KEY).drop(columns=_KEY)
        partitions = (data if client is None else client.persist(data)).to_delayed()
    return first, Partitions[Any](partitions, client).derive(_table, options, reading)


def _read(part: folders.Part) -> pd.DataFrame:
    return part.read()


def _with_known_levels(data: dd.DataFrame, client: Any) -> dd.DataFrame:
    """A shuffle would order unknown categories as they happen to arrive."""
    names = [name for name in data.select_dtypes("category") if not data[name].cat.known]
    if not names:
        return data
    found = list(Partitions[Any](data[names].to_delayed(), client).map(_levels))
    for place, name in enumerate(names):
        levels = {label: value for part in found for label, value in part[place].items()}
        order = [levels[label] for label in merged(tuple(part[place]) for part in found)]
        data = data.assign(**{name: data[name].cat.set_categories(order)})
    return data


def _levels(partition: pd.DataFrame) -> list[dict[str, Any]]:
    return [{label_of(each): each for each in dtype.categories} for dtype in partition.dtypes]


def _table(partition: pd.DataFrame, options: ReadOptions, reading: str | None) -> Table:
    """It assumes no decimal mark, since other partitions may show a different one."""
    return Table(partition, options, reading, usual_decimal=None)


def _with_group_key(
    partition: pd.DataFrame, groups: list[Input], reading: str | None
) -> pd.DataFrame:
    table, keys = Table(partition, reading=reading), np.zeros(len(partition), dtype=np.uint64)
    for each in groups:
        labels = evaluate(parse_expression(each.source), table, "labels")
        assert isinstance(labels, Labels)
        hashes = pd.util.hash_array(np.array([*labels.levels, ""], dtype=object))
        keys = keys * np.uint64(31) + hashes[labels.codes]
    return partition.assign(**{_KEY: keys})
