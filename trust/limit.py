"""A limit on a call's processor time, which a busy machine or a first compilation cannot trip."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace

from numba.core import event


class TimeLimit(BaseException):
    """Not an Exception, so that the code under test cannot swallow it."""


class _PauseWhileCompiling(event.Listener):
    depth, left = 0, 0.0

    def on_start(self, _) -> None:
        if not self.depth:
            self.left = signal.setitimer(signal.ITIMER_PROF, 0)[0]
        self.depth += 1

    def on_end(self, _) -> None:
        self.depth -= 1
        if not self.depth:
            signal.setitimer(signal.ITIMER_PROF, self.left)


def _expire(*_) -> None:
    raise TimeLimit


@contextmanager
def limited(seconds: float) -> Iterator[SimpleNamespace]:
    """Afterwards, `seconds` of the value is the time that was used."""
    used = SimpleNamespace(seconds=0.0)
    previous = signal.signal(signal.SIGPROF, _expire)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        with event.install_listener("numba:compiler_lock", _PauseWhileCompiling()):
            yield used
    finally:
        used.seconds = max(seconds - signal.setitimer(signal.ITIMER_PROF, 0)[0], 0.0)
        signal.signal(signal.SIGPROF, previous)
