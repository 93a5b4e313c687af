"""Messages and the progress bar, on standard error."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

lazy from rich.console import Console
lazy from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from flexlogit import progress
lazy from flexlogit.report.document import printable

_QUIET_SECONDS = 0.7  # Work that ends sooner shows no bar.


def say(message: str) -> None:
    print(f"flexlogit: {printable(message)}", file=sys.stderr)


@contextmanager
def progress_bar() -> Iterator[None]:
    started = time.monotonic()
    bars: list[Any] = []

    def listener(stage: str, done: int, total: int | None) -> None:
        if not bars and time.monotonic() - started > _QUIET_SECONDS:
            bars.append(stack.enter_context(_bar()))
            bars[0].console.show_cursor(True)  # Ctrl-C leaves no chance to bring it back.
            bars[0].add_task("", total=None)
        for bar in bars:
            bar.tasks[0].total = total  # `update` would take None to mean "unchanged".
            bar.update(bar.task_ids[0], description=printable(stage), completed=done)

    with ExitStack() as stack, progress.listening(listener if sys.stderr.isatty() else None):
        yield


def _bar() -> Any:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    return Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
