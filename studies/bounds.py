"""What a figure must satisfy, and the judgement of it."""

import math
from dataclasses import dataclass, field
from enum import Enum

from studies.figures import Figure

SIZE = (3.5, 6.5)
AT_MOST_SIZE = (-math.inf, 6.5)
COVERAGE = (93, math.inf)
UNBOUNDED = (-math.inf, math.inf)

ALPHA = 0.01  # Of the one-sided test that a figure lies beyond its bound.
KNOWN_MARGIN = 1.5  # The points by which a known failure may worsen, as a size may exceed 5%.


def at_least(low: float) -> tuple[float, float]:
    return low, math.inf


def at_most(high: float) -> tuple[float, float]:
    return -math.inf, high


def matches(where: dict, cell: dict) -> bool:
    """Each entry of `where` is a value of the cell's, or a tuple of them."""
    return all(cell[name] in as_tuple(wanted) for name, wanted in where.items())


def as_tuple(value) -> tuple:
    return value if isinstance(value, tuple) else (value,)


@dataclass(frozen=True)
class Bound:
    """The limits of one column or several, in the cells that match `where`."""

    columns: str | tuple[str, ...]
    limits: tuple[float, float]
    where: dict = field(default_factory=dict)
    why: str = ""


@dataclass(frozen=True)
class Known:
    """A figure that is out of bounds, with its `value` when it was marked."""

    column: str
    value: float
    where: dict


class Status(Enum):
    PASS = "pass"
    KNOWN = "known failure"
    MISS = "miss"
    WORSE = "known failure, now worse"
    MENDED = "passes: unmark it"

    @property
    def fails(self) -> bool:
        return self not in (Status.PASS, Status.KNOWN)


def _is_outside(figure: Figure, low: float, high: float) -> bool:
    return figure.p_below(low) < ALPHA or figure.p_above(high) < ALPHA


def judge(figure: Figure, limits: tuple[float, float], known: float | None = None) -> Status:
    if limits == UNBOUNDED:
        return Status.PASS
    if math.isnan(figure.value):
        return Status.MISS
    low, high = limits
    if known is None:
        return Status.MISS if _is_outside(figure, low, high) else Status.PASS
    if _is_outside(figure, min(low, known - KNOWN_MARGIN), max(high, known + KNOWN_MARGIN)):
        return Status.WORSE
    # Being within bounds is not enough: a mild failure often is, by chance.
    is_mended = low <= figure.value <= high and _is_outside(figure, known, known)
    return Status.MENDED if is_mended else Status.KNOWN
