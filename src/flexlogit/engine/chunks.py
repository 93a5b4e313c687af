"""Rows in chunks, and map-reduce over them.

A method sees its data only through the methods of `Chunks`, so the same chunk computations
run on threads or on a cluster's partitions. Chunk boundaries depend on the data alone and sums
are taken in chunk order, so no result depends on the number of threads.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any

from flexlogit.engine import parallel

CHUNK_ROWS = 32_768
_FEW_CHUNKS = 6


def spans(rows: int, most: int = CHUNK_ROWS) -> list[slice]:
    """Equal slices; if there are several, an even number of them to keep two cores level."""
    count = 1 if rows <= most // 2 else 2 * -(-rows // (2 * most))
    return [slice(*ends) for ends in pairwise(rows * i // count for i in range(count + 1))]


def add_up(parts: Iterable[Any]) -> Any:
    """The sum of numbers, of arrays, or field by field of tuples of them."""
    parts = iter(parts)
    total = next(parts)
    for part in parts:
        if isinstance(total, tuple):
            total = tuple(a + b for a, b in zip(total, part, strict=True))
        else:
            total = total + part
    return total


class Chunks[C]:
    """Chunks held in this process's memory."""

    is_local = True

    def __init__(self, items: Iterable[C]) -> None:
        self.items = list(items)

    def map[T](self, function: Callable[..., T], *arguments: Any) -> Iterator[T]:
        return parallel.in_order(function, self.items, *arguments)

    def total[T](self, function: Callable[..., T], *arguments: Any) -> T:
        if len(self.items) == 1:
            return function(self.items[0], *arguments)
        return add_up(self.map(function, *arguments))

    def derive[T](self, function: Callable[..., T], *arguments: Any) -> Chunks[T]:
        return Chunks(self.map(function, *arguments))

    def passing[T](self, function: Callable[[C], T]) -> Chunks[T]:
        """Like `derive`, for a result that serves only a few passes.

        Many chunks are made anew in each pass, which takes far less memory and about as long.
        """
        if len(self.items) <= _FEW_CHUNKS:
            return self.derive(function)
        return _Passing(self, function)

    def kept(self, arrange: Callable[[C], list[C]] | None = None) -> Chunks[C]:
        """The same rows, made ready for many passes.

        `arrange` turns a chunk into others that are quicker to pass over. It is skipped if the
        result could not be held.
        """
        return self if arrange is None else self.split(arrange)

    def joined[T](self, join: Callable[[list[C]], T]) -> Chunks[T]:
        """One chunk made of all, and kept."""
        return Chunks([join(self.items)])

    def split[T](self, function: Callable[..., list[T]], *arguments: Any) -> Chunks[T]:
        """Like `derive`, where each chunk gives several."""
        return Chunks(item for items in self.map(function, *arguments) for item in items)


class _Passing[C](Chunks[C]):
    """Each is made from its source when a pass reaches it, so there are no `items`."""

    def __init__(self, source: Chunks[Any], make: Callable[[Any], C]) -> None:
        self.source, self.make = source, make

    def map[T](self, function: Callable[..., T], *arguments: Any) -> Iterator[T]:
        return self.source.map(lambda item: function(self.make(item), *arguments))

    def total[T](self, function: Callable[..., T], *arguments: Any) -> T:
        return add_up(self.map(function, *arguments))
