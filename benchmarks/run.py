"""Time flexlogit beside its peers, in one run, and write docs/speed.md."""

import argparse
import cProfile
import math
import os
import platform
import pstats
import re
import sys
import tempfile
import time
from functools import cache, partial
from itertools import chain
from pathlib import Path

import numpy as np

from benchmarks import beyond_memory, jobs, peers, processes
from flexlogit.report.document import number
from studies.runner import markdown

PAGE = Path(__file__).parents[1] / "docs" / "speed.md"
_ROUNDS = 3
_LONG = 5  # Seconds in which a call averages out the machine's drift by itself.
_PASSES = re.compile(
    "mixture_pass|_cross|_times|_row_terms|_locate|_entries|_quadratic|scan_chunk|_step_maxima"
    "|.*(sort|cumsum)' of.*"
)


def best_seconds(call):
    """By the peers' rule. Other work on the machine can only add time, so the least is kept."""
    times = []
    while sum(times) < 0.5 and len(times) < 50:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return min(times)


def share_in_passes(call):
    """The share of one thread's time that goes to sorting and to compiled passes over the rows."""
    whole, shares = best_seconds(call), []
    for _ in range(3):
        profile = cProfile.Profile()
        profile.runcall(call)
        own = pstats.Stats(profile).stats.items()
        shares.append(sum(times[2] for (*_, name), times in own if _PASSES.fullmatch(name)) / whole)
    return min(shares)


def shown(seconds):
    if math.isinf(seconds):
        return f"over {peers.PATIENCE}"
    return "failed" if math.isnan(seconds) else number(seconds, 2)


def race(job, table, file):
    """Our seconds, and each peer's seconds and value. The sides take turns, in case of drift."""
    call = partial(job.ours, table, *([job.prepare(table)] if job.prepare else []))
    call()  # Loads the compiled code.
    ours, theirs = math.inf, {}
    patience = 900 if job.is_headline else peers.PATIENCE
    running = job.peers
    for _ in range(_ROUNDS):
        ours = min(ours, best_seconds(call))
        for name, code in running.items():
            found = peers.time_peer(name, code, file, job.setup, patience)
            theirs[name] = min(theirs.get(name, found), found, key=lambda each: each[0])
        counted = (seconds for name, (seconds, _) in theirs.items() if name != jobs.ROUNDED)
        fastest = min(counted, default=ours)
        running = {name: job.peers[name] for name in running if theirs[name][0] < 2 * fastest}
        if fastest > _LONG:
            break
    return ours, theirs


def comparison(job, table, ours, theirs):
    row, remarks = {"job": job.name, "rows": f"{job.rows:,}", "ours (s)": shown(ours)}, []
    if theirs:
        fastest, *others = sorted(
            theirs,
            key=lambda name: (math.isnan(theirs[name][0]) or name == jobs.ROUNDED, theirs[name][0]),
        )
        (seconds, value), peer = theirs[fastest], fastest.split(",")[0]
        ratio = f"over {number(peers.PATIENCE / ours, 2)}"
        row["fastest peer (s)"] = f"{peer}: {shown(seconds)}"
        row["ratio"] = ratio if math.isinf(seconds) else number(seconds / ours, 2)
        others = [name for name in others if name.split(",")[0] != peer]
        remarks = [f"{name} {shown(theirs[name][0])}" for name in others]
        if job.is_headline and peer == "flexmix":
            remarks.append(f"our log-likelihood {job.ours(table)[1] - value:+.3f}")
    if job.is_headline:
        remarks.append(f"passes {share_in_passes(partial(job.ours, table, n_jobs=1)):.0%}")
    return row | {"remarks": "; ".join(remarks)}


def compare(folder, seed, pattern):
    @cache
    def data_for(make, rows):
        table = make(np.random.default_rng(seed), rows)
        file = folder / f"{make.__name__}-{rows}.csv"
        table.to_csv(file, index=False)
        return table, file

    for job in jobs.all_jobs():
        if re.search(pattern, f"{job.name} {job.rows}"):
            table, file = data_for(job.make, job.rows)
            yield comparison(job, table, *race(job, table, file))


def commands(folder, seed):
    for name, rows, ours, theirs in processes.commands(folder, seed):
        row = {"job": name, "rows": rows and f"{rows:,}", "ours (s)": shown(ours)}
        yield row | (
            {"fastest peer (s)": f"Rscript: {shown(theirs)}", "ratio": number(theirs / ours, 2)}
            if theirs
            else {}
        )


def growth(seed):
    for name, rows, seconds, *sizes in processes.growth(seed):
        headings = ("data (MB)", "extra (MB)", "whole process (MB)")
        yield {"job": name, "rows": f"{rows:,}", "seconds": shown(seconds)} | {
            h: f"{s:,.0f}" for h, s in zip(headings, sizes, strict=True)
        }


def on_dask(folder, seed):
    for name, rows, excess, seconds, gap in beyond_memory.run(folder, seed):
        yield {
            "job": name,
            "rows": f"{rows:,}",
            "data / workers' memory": f"{excess:.1f}",
            "seconds": shown(seconds),
            "gap to the in-memory fit (SE)": f"{gap:.1g}",
        }


def echoed(rows):
    for row in rows:
        print(*row.values(), sep=" | ", file=sys.stderr)
        yield row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", help="a pattern for jobs, or: commands, growth, dask; writes no page"
    )
    parser.add_argument("--seed", type=int, default=2027)
    options = parser.parse_args()
    peers.install()
    with tempfile.TemporaryDirectory() as name:
        folder, seed = Path(name), options.seed
        parts = {
            "commands": commands(folder, seed),
            "growth": growth(seed),
            "dask": on_dask(folder, seed),
        }
        if options.only:
            print(markdown(echoed(parts.get(options.only) or compare(folder, seed, options.only))))
            return
        speed = markdown(echoed(chain(compare(folder, seed, ""), parts["commands"])))
        tables = {"speed": speed, "growth": markdown(echoed(parts["growth"]))}
        # Last, since Dask leaves settings in the environment that slow every later process.
        tables["dask"] = markdown(echoed(parts["dask"]))
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = (
        f"{os.cpu_count()} cores "
        f"({processor[1] if processor else platform.machine()}), Python {platform.python_version()}"
    )
    PAGE.write_text(
        Path(__file__)
        .with_name("page.md")
        .read_text()
        .format(machine=machine, peers=peers.versions(), **tables)
    )


if __name__ == "__main__":
    main()
