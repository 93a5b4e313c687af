"""The list of known failures."""

from pathlib import Path
from typing import NamedTuple

PATH = Path(__file__).with_name("known.txt")
_HEADER = """\
# Rows that are known to fail, each with its misses, its trials and the seed that showed them.
# `python -m trust --mark` adds the rows that fail, and removes those that have passed.
"""


class Mark(NamedTuple):
    misses: int
    trials: int
    seed: int


def read() -> dict[str, Mark]:
    lines = [line.partition("#")[0].split() for line in PATH.read_text().splitlines()]
    return {row: Mark(*map(int, figures)) for row, *figures in filter(None, lines)}


def write(marks: dict[str, Mark]) -> None:
    lines = [f"{row:48}{a:6} {b:6} {seed:4}\n" for row, (a, b, seed) in sorted(marks.items())]
    PATH.write_text(_HEADER + "".join(lines))
