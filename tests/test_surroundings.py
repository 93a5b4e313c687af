"""flexlogit beside other libraries, without its extras, and on a full disk."""

import errno
import importlib
import os
import subprocess
import sys

import numba
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numba.core import caching
from numba.experimental import jitclass

import flexlogit as fl
from flexlogit.engine import jit
from flexlogit.estimators import SmoothRegressor


def test_the_users_own_numba_code_still_compiles():
    @jitclass([("size", numba.float64)])
    class Box:
        def __init__(self, size):
            self.size = size

    assert Box(2.0).size == 2


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, monkeypatch):
    def full(_self, path):
        attempts.append(path)
        raise OSError(errno.ENOSPC, "No space left on device")

    attempts = []
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(caching.IndexDataCacheFile, "_open_for_write", full)
    assert jit.kernel(lambda x: 2 * x)(21) == 42
    assert attempts


def test_a_cache_that_can_be_written_is_used(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    first, second = (jit.kernel(lambda x: 3 * x) for _ in range(2))
    assert first(1) == second(1) == 3
    assert sum(second.stats.cache_hits.values()) == 1


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_gives_a_message():
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "flexlogit", "examples"]
        ended = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert ended.returncode == 2
    assert ended.stderr.endswith("No space left on device.\n")
    assert "Traceback" not in ended.stderr


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    for library in ("sklearn.base", "pyreadstat", "distributed"):
        monkeypatch.setitem(sys.modules, library, None)
    for module in ("flexlogit.estimators", "flexlogit.analyses.workers"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    monkeypatch.delattr("flexlogit.analyses.workers", raising=False)
    (tmp_path / "f.dta").touch()
    with pytest.raises(ImportError, match="extra sklearn"):
        importlib.import_module("flexlogit.estimators")
    with pytest.raises(fl.DataError, match="extra stat-files"):
        fl.smooth("y ~ x", tmp_path / "f.dta")
    with pytest.raises(fl.OptionError, match="extra dask"):
        fl.smooth("y ~ x", tmp_path)


@pytest.mark.parametrize("unit", ["M8[D]", "m8[ms]"])
@pytest.mark.parametrize(
    "convert",
    [
        lambda t: pl.DataFrame({"t": t}),
        lambda t: pa.table({"t": t}),
        lambda t: pd.DataFrame({"t": t}),
        lambda t: t[:, None],
        lambda t: [[each] for each in t],
    ],
)
def test_estimators_count_days_in_any_container(convert, unit):
    times = np.arange(30).astype(unit[:3] + "D]").astype(unit)
    model = SmoothRegressor(smooth=[], shrink=False).fit(convert(times), 2.0 * np.arange(30))
    assert model.result_.coefficients["estimate"].iloc[1] == pytest.approx(2)
