"""Whole processes: start-up, the command line, memory, and Ctrl-C."""

import compileall
import gc
import os
import resource
import signal
import subprocess
import sys
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import flexlogit
from benchmarks import jobs, peers, workloads

COMMAND = str(Path(sys.executable).with_name("flexlogit"))
# Without collecting garbage, which the command line also leaves out.
_IMPORTS = "import gc; gc.disable(); import pandas, numba, scipy.linalg, scipy.special; gc.freeze()"
_R_SMOOTH = (
    f"library(mgcv); summary(bam(y ~ {jobs.FIVE} + s(u1, "
    "bs='cr', k=20), binomial, d, discrete=TRUE))"
)
_R_THRESHOLD = (
    "library(segmented); m <- glm(y ~ x1 + x2 + z, binomial, d); "
    "confint(segmented(m, ~z)); davies.test(m, ~z)"
)
_R_CLUSTER = (
    "library(flexmix); stepFlexmix(cbind(y, m - y) ~ x1 + x2, data=d, "
    "k=1:5, nrep=5, model=FLXMRglm(family='binomial'))"
)
_ARGUMENTS = {
    "smooth": ([f"y ~ {jobs.FIVE} + s(u1)"], _R_SMOOTH),
    "threshold": (["y ~ x1 + x2 + z", "--at", "z"], _R_THRESHOLD),
    "cluster": (["y ~ x1 + x2", "--trials", "m", "--k", "1-5"], _R_CLUSTER),
}
_GROUPED = jobs.Job(
    "a curve, with groups of 20",
    workloads.mixed,
    0,
    lambda d: flexlogit.smooth("y ~ s(x1) + x2 + x3", d, groups="g").smooths,
)
_SERIES = jobs.Job(
    "a curve in a series",
    workloads.series,
    0,
    lambda d: flexlogit.smooth("y ~ s(x)", d, family="gaussian", serial="time").smooths,
)
_MEMORY_CAP = 6 << 30  # Bytes.
_SORT = jobs.Job(
    "NumPy's sort alone", workloads.step, 0, lambda d: d.y.to_numpy()[np.argsort(d.z.to_numpy())]
)


def seconds(command, repeats=3, **environment):
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True, env=os.environ | environment)
        times.append(time.perf_counter() - started)
    return min(times)


def commands(folder, seed):
    """Name, rows, our seconds, R's from the same file, and perhaps the test that we used."""
    compileall.compile_dir(flexlogit.__path__[0], quiet=1)  # As installing does.
    yield "`flexlogit --help`", "", seconds([COMMAND, "--help"], 5), None
    yield "importing the libraries alone", "", seconds([sys.executable, "-c", _IMPORTS], 5), None
    for verb, rows in (
        ("smooth", 1_000),
        ("threshold", 1_000),
        ("cluster", 1_000),
        ("smooth", 1_000_000),
    ):
        table, (arguments, code) = (
            getattr(workloads, verb)(np.random.default_rng(seed), rows),
            _ARGUMENTS[verb],
        )
        file = folder / f"{verb}.csv"
        table.to_csv(file, index=False)
        theirs = seconds(
            [peers.rscript(), "-e", f"d <- data.table::fread('{file}'); {code}"],
        )
        ours, test = seconds([COMMAND, verb, file, *arguments]), []
        if verb == "threshold":
            test = [jobs.test_used(flexlogit.threshold(arguments[0], file, at="z"))]
        yield f"`flexlogit {verb}`, CSV", rows, ours, theirs, *test
        if rows == 1_000:
            cold = seconds(
                [COMMAND, verb, file, *arguments], 1, NUMBA_CACHE_DIR=str(folder / f"empty-{verb}")
            )
            yield f"`flexlogit {verb}`, first run", rows, cold, None, *test
    table.to_parquet(folder / "smooth.parquet")
    table[:20_000].to_excel(folder / "smooth.xlsx", index=False)
    for suffix, size in (("parquet", rows), ("xlsx", 20_000)):
        yield (
            f"`flexlogit smooth`, {suffix}",
            size,
            seconds([COMMAND, "smooth", folder / f"smooth.{suffix}", *arguments]),
            None,
        )
    explore = [COMMAND, "explore", "example:down", "cases ~ age", "--trials", "births"]
    yield (
        "`flexlogit explore`, first run",
        30,
        seconds(explore, 1, NUMBA_CACHE_DIR=str(folder / "empty")),
        None,
    )
    yield (
        "from Ctrl-C to exit, at worst",
        rows,
        max(
            _interrupted([COMMAND, "explore", file, f"y ~ {jobs.FIVE} + u1"], wait)
            for wait in (0.3, 1, 3)
        ),
        None,
    )


def _interrupted(command, wait):
    with subprocess.Popen(
        command,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        time.sleep(wait)
        process.send_signal(signal.SIGINT)
        started = time.perf_counter()
        process.wait()
    return time.perf_counter() - started


def _megabytes(field):
    status = Path("/proc/self/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) / 1024


def _measure(name, rows, seed):
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_CAP, _MEMORY_CAP))
    job = next(each for each in (*jobs.all_jobs(), _SORT, _GROUPED, _SERIES) if each.name == name)
    job.ours(job.make(np.random.default_rng(seed), min(rows, 40_000)))
    data = job.make(np.random.default_rng(seed), rows).copy()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _megabytes("VmRSS")
    tests = []

    def call():
        result = job.ours(data)
        tests.append(jobs.test_used(result) if job.has_test else "")

    shortest = min(timeit.repeat(call, gc.enable, number=1, repeat=2))
    peak = _megabytes("VmHWM")
    return tests[0], shortest, data.memory_usage().sum() / 2**20, peak - before, peak


def growth(seed):
    """Name, rows, test, seconds, and megabytes: the data's, the extra at the peak, and the peak."""
    for name, largest in (
        ("cluster, k = 1..5", 10**6),
        ("smooth", 10**7),
        ("smooth, four curves", 10**7),
        ("step test", 10**7),
        ("threshold", 10**7),
        ("three kinks", 10**6),
        ("steps, their number chosen", 10**6),
        ("mixed", 10**7),
        (_GROUPED.name, 10**7),
        (_SERIES.name, 10**6),
        ("survey, our s(u1)", 10**6),
        ("survival", 10**6),
        ("matched sets", 10**6),
        ("surface", 10**6),
        ("SmoothClassifier", 10**6),
        ("explore, 8 covariates, 0/1", 10**5),
        (_SORT.name, 10**7),
    ):
        for rows in (largest // 10, largest):
            with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as fresh:
                yield name, rows, *fresh.submit(_measure, name, rows, seed).result()
