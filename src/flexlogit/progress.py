"""How long work tells whoever is listening, without knowing who that is."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Listener = Callable[[str, int, int | None], None]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def report(stage: str, done: int = 0, total: int | None = None) -> None:
    listener = _listener.get()
    if listener is not None:
        listener(stage, done, total)


@contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    """Send reports to `listener`; None silences an inner job for the sake of an outer one."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
