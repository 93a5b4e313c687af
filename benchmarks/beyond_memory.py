"""Fits on a local Dask cluster whose workers together hold under a third of the data."""

import os
import shutil
import signal
import time
from functools import partial

import numpy as np
import pandas as pd
from distributed import Client, LocalCluster

import flexlogit as fl
from benchmarks import jobs, workloads
from flexlogit import progress

_WORKERS, _LIMIT = 2, 900e6
_PARTITION_ROWS = 400_000
_FITS = {
    "smooth": (workloads.smooth, f"y ~ {jobs.FIVE} + s(u1)", {}, "Choosing the smoothing"),
    "cluster": (
        workloads.wide_clusters,
        "y ~ " + " + ".join(f"x{j}" for j in range(12)),
        {"trials": "m", "k": 2},
        "Refining 2 clusters",
    ),
}


def _write(folder, make, seed):
    folder.mkdir()
    size = number = 0
    while size < 3 * _WORKERS * _LIMIT:
        part = make(np.random.default_rng([seed, number]), _PARTITION_ROWS)
        part.to_parquet(folder / f"{number:03}.parquet", compression=None, use_dictionary=False)
        size, number = size + part.memory_usage().sum(), number + 1
    return size


def _fit_losing_a_worker(fit, stage):
    """The model, and its seconds. A worker is killed at the second step of `stage`."""
    killed = []

    def kill_one(now, done, _total):
        if now == stage and done == 2 and not killed:
            holder = max(client.has_what().items(), key=lambda held: len(held[1]))[0]
            killed.append(client.run(os.getpid)[holder])
            os.kill(killed[0], signal.SIGKILL)

    options = {"n_workers": _WORKERS, "threads_per_worker": 1, "memory_limit": _LIMIT}
    with (
        LocalCluster(**options, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster) as client,
        progress.listening(kill_one),
    ):
        started = time.perf_counter()
        model = fit()
        assert killed
        return model, time.perf_counter() - started


def run(folder, seed):
    """Name, rows, data over workers' memory, seconds, and the gap to the in-memory fit in SEs."""
    for name, (make, formula, options, stage) in _FITS.items():
        rows, verb = folder / name, partial(getattr(fl, name), formula, **options)
        size = _write(rows, make, seed)
        model, seconds = _fit_losing_a_worker(partial(verb, rows), stage)
        expected = verb(pd.read_parquet(rows)).coefficients
        shutil.rmtree(rows)
        gaps = (model.coefficients["estimate"] - expected["estimate"]) / expected["std_error"]
        yield name, model.n_rows, size / (_WORKERS * _LIMIT), seconds, gaps.abs().max()
