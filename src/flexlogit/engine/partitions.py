"""Chunks that live on Dask's workers. Dask does all the scheduling, retrying and spilling."""

from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass
from typing import Any

import dask
import numpy as np
from dask.sizeof import sizeof

from flexlogit.engine.chunks import Chunks, add_up
from flexlogit.errors import LimitError

_KEPT_SHARE = 0.25  # Of the workers' memory. Past it, reading afresh is quicker than spilling.
_STALLED_SECONDS = 120


class _Pipeline:
    """The steps from a partition to its chunks. As one opaque object, Dask does not search it."""

    def __init__(self, steps: tuple[tuple[Callable[..., Any], tuple[Any, ...], bool], ...]) -> None:
        self.steps = steps

    def then(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], splits: bool
    ) -> _Pipeline:
        return _Pipeline((*self.steps, (function, arguments, splits)))


class _Kept(list[Any]):
    """Chunks that stay on a worker. Unless Dask knows their size, it copies them between workers
    at will, and does not spill them when memory runs short.
    """


def _run(partition: Any, pipeline: _Pipeline) -> list[Any]:
    items = partition if isinstance(partition, list) else [partition]
    for function, arguments, splits in pipeline.steps:
        results = [function(item, *arguments) for item in items]
        items = [each for result in results for each in result] if splits else results
    return items


def _run_and_keep(partition: Any, pipeline: _Pipeline) -> list[Any]:
    return _Kept(_run(partition, pipeline))


def _run_and_add(partition: Any, pipeline: _Pipeline) -> list[Any]:
    items = _run(partition, pipeline)
    return [add_up(items)] if items else []


def _join(parts: list[list[Any]], join: Callable[[list[Any]], Any]) -> list[Any]:
    return _Kept([join([item for part in parts for item in part])])


@sizeof.register(_Kept)
def _bytes_in(value: Any) -> int:
    if isinstance(value, _Kept):
        return sum(map(_bytes_in, value))
    if is_dataclass(value):
        return sum(_bytes_in(getattr(value, field.name)) for field in fields(value))
    return value.nbytes if isinstance(value, np.ndarray) and any(value.strides) else 0


class Partitions[C](Chunks[C]):
    """Each pass runs the whole pipeline on a partition and returns only its small result."""

    is_local = False

    def __init__(
        self, partitions: list[Any], client: Any, pipeline: _Pipeline | None = None
    ) -> None:
        self.partitions, self.client, self.pipeline = partitions, client, pipeline or _Pipeline(())

    def map[T](self, function: Callable[..., T], *arguments: Any) -> Iterator[T]:
        return self._compute(_run, self.pipeline.then(function, arguments, False))

    def total[T](self, function: Callable[..., T], *arguments: Any) -> T:
        return add_up(self._compute(_run_and_add, self.pipeline.then(function, arguments, False)))

    def derive[T](self, function: Callable[..., T], *arguments: Any) -> Partitions[T]:
        pipeline = self.pipeline.then(function, arguments, False)
        return Partitions(self.partitions, self.client, pipeline)

    def passing[T](self, function: Callable[[C], T]) -> Partitions[T]:
        return self.derive(function)

    def split[T](self, function: Callable[..., list[T]], *arguments: Any) -> Partitions[T]:
        pipeline = self.pipeline.then(function, arguments, True)
        return Partitions(self.partitions, self.client, pipeline)

    def kept(self, arrange: Callable[[C], list[C]] | None = None) -> Partitions[C]:
        if self.client is None:
            return self
        memory = sum(each["memory_limit"] or 0 for each in self._workers())
        if self.total(_bytes_in) > _KEPT_SHARE * memory:
            return self
        arranged = self if arrange is None else self.split(arrange)
        return self._persisted(self._tasks(_run_and_keep, arranged.pipeline))

    def joined[T](self, join: Callable[[list[C]], T]) -> Partitions[T]:
        return self._persisted([dask.delayed(_join)(self._tasks(_run, self.pipeline), join)])

    def _persisted(self, tasks: list[Any]) -> Partitions[Any]:
        held = dask.persist(*tasks) if self.client is None else self.client.persist(tasks)
        return Partitions(list(held), self.client)

    def _workers(self) -> list[dict[str, Any]]:
        return list(self.client.scheduler_info(n_workers=-1)["workers"].values())

    def _tasks(self, run: Callable[..., list[Any]], pipeline: _Pipeline) -> list[Any]:
        shared = dask.delayed(pipeline, traverse=False)
        return [dask.delayed(run)(partition, shared) for partition in self.partitions]

    def _compute(self, run: Callable[..., list[Any]], pipeline: _Pipeline) -> Iterator[Any]:
        tasks = self._tasks(run, pipeline)
        if self.client is None:
            parts = dask.compute(*tasks)
        else:
            futures = self.client.compute(tasks)
            for future in futures:
                self._wait(future)
            parts = self.client.gather(futures)
        return (each for part in parts for each in part)

    def _wait(self, future: Any) -> None:
        """Dask pauses a worker that is short of memory, for ever if nothing can be spilled."""
        stalled = 0
        while stalled < _STALLED_SECONDS:
            try:
                future.exception(timeout=1)
            except TimeoutError:
                workers = self._workers()
                is_paused = any(each["status"] == "paused" for each in workers)
                counts = [each["metrics"].get("task_counts", {}) for each in workers]
                is_busy = any(each.get("executing") for each in counts)
                stalled = stalled + 1 if is_paused and not is_busy else 0
            else:
                return
        raise LimitError(
            f"A Dask worker has been paused for {stalled} seconds for lack of memory. Give each "
            "worker 1 GB or more, or use smaller partitions."
        )
