"""Fits on a local Dask cluster whose workers together hold under a third of the data."""

import os
import shutil
import signal
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from distributed import Client, LocalCluster

import flexlogit as fl
from benchmarks import jobs, workloads
from flexlogit import progress

_WORKERS, _LIMIT = 2, 900e6
_PARTITION_ROWS = 400_000


class Fit(NamedTuple):
    verb: Callable
    make: Callable
    stage: str  # A worker is killed at its second step.
    copies: int  # Of each partition, so that frequency weights let the in-memory fit hold them all.


_TWELVE = " + ".join(f"x{j}" for j in range(12))
_FITS = {
    "smooth": Fit(
        partial(fl.smooth, f"y ~ {jobs.FIVE} + s(u1)"),
        workloads.smooth,
        "Choosing the smoothing",
        1,
    ),
    "cluster": Fit(
        partial(fl.cluster, f"y ~ {_TWELVE}", trials="m", k=2),
        workloads.wide_clusters,
        "Refining 2 clusters",
        4,
    ),
}


def _write(folder, fit, seed):
    """The size of all the rows in memory."""
    folder.mkdir()
    size = number = 0
    while size < 3 * _WORKERS * _LIMIT:
        part = fit.make(np.random.default_rng([seed, number]), _PARTITION_ROWS)
        for copy in range(fit.copies):
            file = folder / f"{copy}-{number:03}.parquet"
            part.to_parquet(file, compression=None, use_dictionary=False)
        size, number = size + fit.copies * part.memory_usage().sum(), number + 1
    return size


def _in_memory(folder, fit):
    table = pd.read_parquet(sorted(folder.glob("0-*")))
    if fit.copies == 1:
        return fit.verb(table)
    return fit.verb(table.assign(copies=fit.copies), freq_weights="copies")


def _fit_losing_a_worker(fit, stage):
    """The model, and its seconds."""
    killed = []

    def kill_one(now, done, _total):
        if now == stage and done == 2 and not killed:
            holder = max(client.has_what().items(), key=lambda held: len(held[1]))[0]
            killed.append(client.run(os.getpid)[holder])
            os.kill(killed[0], signal.SIGKILL)

    options = {"n_workers": _WORKERS, "threads_per_worker": 1, "memory_limit": _LIMIT}
    with (
        LocalCluster(
            **options, host="127.0.0.1", dashboard_address=None, silence_logs="ERROR"
        ) as cluster,
        Client(cluster) as client,
        progress.listening(kill_one),
    ):
        started = time.perf_counter()
        model = fit()
        assert killed
        return model, time.perf_counter() - started


def run(folder, seed):
    """Name, rows, data over workers' memory, seconds, and the gap to the in-memory fit in SEs."""
    for name, fit in _FITS.items():
        rows = folder / name
        size = _write(rows, fit, seed)
        model, seconds = _fit_losing_a_worker(partial(fit.verb, rows), fit.stage)
        expected = _in_memory(rows, fit).coefficients
        shutil.rmtree(rows)
        gaps = (model.coefficients["estimate"] - expected["estimate"]) / expected["std_error"]
        yield name, model.n_rows, size / (_WORKERS * _LIMIT), seconds, gaps.abs().max()
