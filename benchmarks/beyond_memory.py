"""Fits on a local Dask cluster whose workers together hold under a third of the data."""

import numpy as np
import pandas as pd
from distributed import Client, LocalCluster

import flexlogit as fl
from benchmarks import jobs, workloads

_WORKERS, _LIMIT = 2, 900e6
_PARTITION_ROWS = 400_000


def _write(folder, make, seed):
    folder.mkdir()
    size = number = 0
    while size < 3 * _WORKERS * _LIMIT:
        part = make(np.random.default_rng([seed, number]), _PARTITION_ROWS)
        part.to_parquet(folder / f"{number:03}.parquet", compression=None, use_dictionary=False)
        size, number = size + part.memory_usage().sum(), number + 1
    return size


def run(folder, seed):
    """Name, rows, data over workers' memory, and the gap to the in-memory fit in SEs."""
    rows = folder / "rows"
    size, formula = _write(rows, workloads.smooth, seed), f"y ~ {jobs.FIVE} + s(u1)"
    options = {"n_workers": _WORKERS, "threads_per_worker": 1, "memory_limit": _LIMIT}
    with (
        LocalCluster(**options, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        model = fl.smooth(formula, rows, client=client)
    expected = fl.smooth(formula, pd.read_parquet(rows)).coefficients
    gap = (
        (model.coefficients["estimate"] - expected["estimate"]).abs() / expected["std_error"]
    ).max()
    yield "smooth", model.n_rows, size / (_WORKERS * _LIMIT), gap
