"""The rule by which both sides are timed. The peers' Python runs this file too."""

import time

ENOUGH = 0.3  # Seconds for which a quick call is repeated.
MOST_CALLS = 50
SLOW = 10  # Seconds beyond which warming up is a negligible part of a call.


def seconds(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def best_seconds(call, warm_up=True):
    """Other work on the machine can only add time, so the least is kept.

    The first call loads code, and counts only if it is slow.
    """
    if warm_up and (first := seconds(call)) > SLOW:
        return first
    times = []
    while sum(times) < ENOUGH and len(times) < MOST_CALLS:
        times.append(seconds(call))
    return min(times)
