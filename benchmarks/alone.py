"""Time flexlogit alone, and print a line of JSON for each job.

To compare two checkouts, run this from the newer with each one's src on PYTHONPATH.
"""

import argparse
import json
import multiprocessing
import sys

import numpy as np

import flexlogit as fl
from benchmarks import jobs, timing


def _measure(label, seed, rounds):
    job = next(each for each in jobs.all_jobs() if each.label == label)
    try:
        call = job.call(job.make(np.random.default_rng(seed), job.rows))
        times = [timing.best_seconds(call)]
        while len(times) < rounds and min(times) < jobs.LONG:
            times.append(timing.best_seconds(call, warm_up=False))
    except fl.FlexlogitError as error:
        return {"seconds": None, "skipped": str(error)}
    return {"seconds": float(f"{min(times):.4g}")} | (
        {"test": jobs.test_used(call())} if job.has_test else {}
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help='a pattern for "JOB ROWS"')
    parser.add_argument("--seed", type=int, default=jobs.SEED)
    parser.add_argument("--rounds", type=int, default=jobs.ROUNDS)
    parser.add_argument("--patience", type=float, default=120, help="the most seconds for a job")
    options = parser.parse_args()
    print(f"Timing {fl.__path__[0]}", file=sys.stderr)
    # Compiled code cannot be interrupted, so the jobs run in a process that can be ended.
    context = multiprocessing.get_context("spawn")
    worker = context.Pool(1)
    try:
        for job in jobs.matching(options.only):
            pending = worker.apply_async(_measure, (job.label, options.seed, options.rounds))
            try:
                found = pending.get(options.patience)
            except multiprocessing.TimeoutError:
                found = {"seconds": None, "skipped": f"no answer in {options.patience:g} s"}
                worker.terminate()
                worker = context.Pool(1)
            print(json.dumps({"job": job.name, "rows": job.rows} | found), flush=True)
    finally:
        worker.terminate()


if __name__ == "__main__":
    main()
