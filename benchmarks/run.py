"""Time flexlogit beside its peers, in one run, and write docs/speed.md."""

import argparse
import math
import os
import platform
import re
import sys
import tempfile
from contextlib import closing
from functools import lru_cache
from itertools import chain
from pathlib import Path

import numpy as np

import flexlogit as fl
from benchmarks import beyond_memory, jobs, peers, processes
from benchmarks.sessions import Sessions
from benchmarks.timing import best_seconds
from flexlogit.report.document import number
from studies.page import markdown

PAGE = Path(__file__).parents[1] / "docs" / "speed.md"
_TEMPLATE = Path(__file__).with_name("page.md")
_PATIENCE = 60  # Seconds after which a peer is stopped, unless it is a headline's.
_DASK = "## Beyond memory"
_KEPT = "This table is kept from an earlier run. `python -m benchmarks.run --dask` renews it."


def shown(seconds):
    if math.isinf(seconds):
        return f"over {_PATIENCE}"
    return "failed" if math.isnan(seconds) else number(seconds, 2)


def race(job, call, file, sessions):
    """Our seconds, and each peer's timing. The sides take turns, in case of drift."""
    ours, theirs, running = math.inf, {}, job.peers
    patience = 900 if job.is_headline else _PATIENCE
    for turn in range(jobs.ROUNDS):
        ours = min(ours, best_seconds(call, warm_up=not turn))
        for name, code in running.items():
            found = sessions.time(name, code, file, job.setup, not turn, patience)
            theirs[name] = min(theirs.get(name, found), found, key=_rank)
        fastest = min(map(_rank, theirs.values()), default=ours)
        running = {
            name: code for name, code in running.items() if _rank(theirs[name]) < 2 * fastest
        }
        if max(fastest, ours) > jobs.LONG:
            break
    return ours, theirs


def _rank(timing):
    return math.inf if math.isnan(timing.seconds) else timing.seconds


def comparison(job, call, ours, theirs):
    row = {"ours (s)": shown(ours)}
    remarks = [f"our test: {jobs.test_used(call())}"] if job.has_test else []
    if theirs:
        fastest, *others = sorted(theirs, key=lambda name: _rank(theirs[name]))
        (seconds, value), peer = theirs[fastest], fastest.split(",")[0]
        ratio = f"over {number(_PATIENCE / ours, 2)}"
        row["fastest peer (s)"] = f"{peer}: {shown(seconds)}"
        row["ratio"] = ratio if math.isinf(seconds) else number(seconds / ours, 2)
        listed = {peer}  # Each peer once, at the better of its settings.
        for name in others:
            if (other := name.split(",")[0]) not in listed:
                listed.add(other)
                remarks.append(f"{other} {shown(theirs[name].seconds)}")
        if job.is_headline and peer == "flexmix" and value is not None:
            remarks.append(f"our log-likelihood {call()[1] - value:+.3f}")
    return row | {"remarks": "; ".join(remarks)}


def compare(folder, seed, pattern):
    @lru_cache(maxsize=4)
    def data_for(make, rows):
        return make(np.random.default_rng(seed), rows)

    with closing(Sessions()) as sessions:
        for job in jobs.matching(pattern):
            table, file = (
                data_for(job.make, job.rows),
                folder / f"{job.make.__name__}-{job.rows}.csv",
            )
            if job.peers and not file.exists():
                table.to_csv(file, index=False)
            row = {"job": job.name, "rows": f"{job.rows:,}"}
            try:
                call = job.call(table)
                yield row | comparison(job, call, *race(job, call, file, sessions))
            except fl.FlexlogitError as error:
                yield row | {"ours (s)": "failed", "remarks": str(error)}


def commands(folder, seed):
    for name, rows, ours, theirs, *test in processes.commands(folder, seed):
        row = {"job": name, "rows": rows and f"{rows:,}", "ours (s)": shown(ours)}
        if theirs:
            row |= {
                "fastest peer (s)": f"Rscript: {shown(theirs)}",
                "ratio": number(theirs / ours, 2),
            }
        yield row | {"remarks": f"our test: {test[0]}" if test else ""}


def growth(seed):
    for name, rows, test, seconds, *sizes in processes.growth(seed):
        headings = ("data (MB)", "extra (MB)", "whole process (MB)")
        memory = {h: f"{s:,.0f}" for h, s in zip(headings, sizes, strict=True)}
        yield {"job": name, "rows": f"{rows:,}", "seconds": shown(seconds), **memory, "test": test}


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


def machine():
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{os.cpu_count()} cores "
        f"({processor[1] if processor else platform.machine()}), Python {platform.python_version()}"
    )


def write_page(folder, seed):
    """All but the Dask table, which takes minutes, and leaves settings that slow later work."""
    kept = re.findall(r"^\|.*", PAGE.read_text("utf-8").partition(_DASK)[2], re.MULTILINE)
    tables = {
        "speed": markdown(echoed(chain(compare(folder, seed, ""), commands(folder, seed)))),
        "growth": markdown(echoed(growth(seed))),
        "dask": "\n".join([_KEPT, "", *kept]),
    }
    page = _TEMPLATE.read_text("utf-8").format(machine=machine(), peers=peers.versions(), **tables)
    PAGE.write_text(page, "utf-8")


def renew_dask_table(folder, seed):
    table = markdown(echoed(on_dask(folder, seed)))
    measured = f"Measured by `python -m benchmarks.run --dask` on {machine()}.\n\n{table}"
    section = _TEMPLATE.read_text("utf-8").partition(_DASK)[2].format(dask=measured)
    PAGE.write_text(PAGE.read_text("utf-8").partition(_DASK)[0] + _DASK + section, "utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--only", help="a pattern for jobs, or: commands, growth, dask; writes no page"
    )
    choice.add_argument("--dask", action="store_true", help="renew only the page's Dask table")
    parser.add_argument("--seed", type=int, default=jobs.SEED)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, seed = Path(name), options.seed
        if options.dask:
            renew_dask_table(folder, seed)
            return
        peers.install()
        if not options.only:
            write_page(folder, seed)
            return
        parts = {
            "commands": commands(folder, seed),
            "growth": growth(seed),
            "dask": on_dask(folder, seed),
        }
        print(markdown(echoed(parts.get(options.only) or compare(folder, seed, options.only))))


if __name__ == "__main__":
    main()
