"""Spreading independent tasks over threads, with results that do not depend on how many."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np
import scipy.linalg  # noqa: F401  (its BLAS must be loaded before the controller looks)
from threadpoolctl import ThreadpoolController

# Pool threads start from the defaults, so work inside a task is serial and cannot deadlock.
_threads: ContextVar[int] = ContextVar("threads", default=0)
_remote: ContextVar[tuple[Executor, int] | None] = ContextVar("remote", default=None)


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@cache
def _pool(threads: int, _process: int) -> ThreadPoolExecutor:
    """Keyed by process, because a forked child inherits the pool but not its threads."""
    return ThreadPoolExecutor(threads, thread_name_prefix="flexlogit")


class _SingleThreadedBlas:
    """BLAS threads would compete with ours, and their sums vary with their number.

    The limit is process-wide, so it is counted: the last analysis to finish lifts it.
    """

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._controller = ThreadpoolController()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._limit = self._controller.limit(limits=1, user_api="blas")
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limit.restore_original_limits()


_single_threaded_blas = _SingleThreadedBlas()


@contextmanager
def using(threads: int | None, remote: tuple[Executor, int] | None = None) -> Iterator[None]:
    """Run the enclosed work on `threads` threads: by default all cores, or as many as an
    enclosing analysis has. `remote` is an executor, and its size.
    """
    threads = threads or _threads.get() or available_cores()
    tokens = _threads.set(threads), _remote.set(remote)
    try:
        with _single_threaded_blas:
            yield
    finally:
        _threads.reset(tokens[0])
        _remote.reset(tokens[1])


def thread_count() -> int:
    return _threads.get() or 1


def in_order[T](function: Callable[..., T], items: Iterable[Any], *arguments: Any) -> Iterator[T]:
    """function(item, *arguments) for each item, computed on threads and yielded in order."""
    items, threads = list(items), thread_count()
    if threads == 1 or len(items) == 1:
        return (function(item, *arguments) for item in items)
    return _ahead(_pool(threads, os.getpid()), 2 * threads, function, items, arguments)


def replicates[T](function: Callable[..., T], items: Iterable[Any], *arguments: Any) -> Iterator[T]:
    """Like `in_order`, for tasks big enough to be worth sending to other machines."""
    remote = _remote.get()
    if remote is None:
        return in_order(function, items, *arguments)
    return _ahead(remote[0], 2 * remote[1], function, items, arguments)


def _ahead[T](
    executor: Executor,
    window: int,
    function: Callable[..., T],
    items: Iterable[Any],
    arguments: tuple[Any, ...],
) -> Iterator[T]:
    """Only a few tasks run ahead of the reader, which bounds memory and lets it stop early."""
    pending: deque[Future[T]] = deque()
    try:
        for item in items:
            pending.append(executor.submit(function, item, *arguments))
            if len(pending) >= window:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def generator(seed: int, *task: int) -> np.random.Generator:
    """A stream of its own for each task, whichever thread or machine runs it."""
    return np.random.default_rng([seed, *task])
