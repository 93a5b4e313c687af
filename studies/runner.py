"""Running cells on all cores, or on a Dask cluster."""

import warnings
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
from threadpoolctl import threadpool_limits

import flexlogit as fl
from flexlogit.engine import parallel
from studies.tables import Row, Table

_BATCH = 20


def _one_thread() -> None:
    threadpool_limits(1)


@contextmanager
def workers(jobs: int | None, scheduler: str | None) -> Iterator[Executor]:
    if scheduler:
        from distributed import Client

        with Client(scheduler) as client:
            yield client.get_executor(pure=False)
        return
    pool = ThreadPoolExecutor(1) if jobs == 1 else ProcessPoolExecutor(jobs, None, _one_thread)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _batch(run: Callable[..., dict], cell: dict, numbers: range) -> tuple[list[dict], list[str]]:
    """Each run's seed depends on its cell and number alone."""
    key, scores, errors = zlib.crc32(repr(sorted(cell.items())).encode()), [], []
    with warnings.catch_warnings(), parallel.using(1):
        warnings.simplefilter("ignore", fl.FlexlogitWarning)
        for number in numbers:
            try:
                scores.append(run(np.random.default_rng([key, number]), **cell))
            except Exception as error:  # It fails its row, without losing all the others.
                errors.append(f"run {number}: {error!r}")
    return scores, errors


def simulate(executor: Executor, plan: list[tuple[Table, dict, int]]) -> Iterator[Row]:
    """A row for each table, cell and number of runs. All are queued first, so no worker waits."""
    queued = [
        [
            executor.submit(_batch, table.run, cell, range(start, min(start + _BATCH, runs)))
            for start in range(0, runs, _BATCH)
        ]
        for table, cell, runs in plan
    ]
    for (table, cell, _), futures in zip(plan, queued, strict=True):
        scores, errors = [], []
        for future in futures:
            found, raised = future.result()
            scores += found
            errors += raised
        yield table.judged(cell, scores, errors)
