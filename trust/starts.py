"""How often `cluster` gives the same answer from other starts, on the sweep's problems.

Its starts do not depend on the user's seed, so their own stream is varied here.
"""

import argparse
import multiprocessing
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import flexlogit as fl
from flexlogit.methods.cluster import selection
from trust.jobs import Job

_COUNTS = {"independent": 70, "panel": 20, "series": 10}


def answers(job: Job, streams: int) -> tuple[list[tuple[int, float, bool]], float]:
    """Each stream's k, log-likelihood and whether it was settled; and the time of one."""
    call, started, fits = next(job.calls()), time.process_time(), []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fl.FlexlogitWarning)
        try:
            for selection.STREAM in range(streams):
                fits.append(call.run())
        except fl.FlexlogitError:
            fits = []
    found = [(each.k, round(each.loglik, 2), each.settled) for each in fits]
    return found, (time.process_time() - started) / streams


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m trust.starts", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="another seed gives other problems")
    parser.add_argument("--streams", type=int, default=10, help="fits of each problem")
    options = parser.parse_args()
    jobs = [
        Job(options.seed, kind, index, "cluster")
        for kind, count in _COUNTS.items()
        for index in range(count + 2)  # A few are refused.
    ]
    fitted, misses, warned, times = 0, 0, 0, []
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        results = pool.map(answers, jobs, [options.streams] * len(jobs))
        for job, (found, seconds) in zip(jobs, results, strict=True):
            if found:
                ks, logliks, settled = zip(*found, strict=True)
                differs = len(set(ks)) > 1 or np.ptp(logliks) > 0.1
                fitted, misses, warned = (
                    fitted + 1,
                    misses + differs,
                    warned + (differs and not all(settled)),
                )
                times.append(seconds)
                if differs or seconds > 2:
                    print(
                        f"{job} {job.problem.source}, {seconds:.1f} s: {sorted(set(found))}",
                        flush=True,
                    )
    print(
        f"{fitted - misses} of {fitted} problems agree. Of the others, {warned} said at least once "
        f"that they were not settled. The median fit took {np.median(times):.2f} s."
    )


if __name__ == "__main__":
    main()
