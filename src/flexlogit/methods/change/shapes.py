"""What may change at a threshold, and the columns that such changes add to a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Change(NamedTuple):
    location: float
    group: int | None = None


def multiplier(carried: np.ndarray, group: int | None) -> np.ndarray | None:
    """m, by which a change's columns are multiplied; None for 1.

    `carried` holds z, and then any code of a group or covariate whose effect changes.
    """
    if len(carried) == 1:
        return None
    return carried[1] if group is None else (carried[1] == group).astype(float)


@dataclass(frozen=True)
class Shape:
    """A plateau is fitted as a hinge in the reversed variable."""

    jumps: bool
    bends: bool
    has_trend: bool = False  # Whether the variable has a slope of its own under the null.
    mirrored: bool = False

    @property
    def is_continuous(self) -> bool:
        return not self.jumps

    @property
    def changes(self) -> int:
        return self.jumps + self.bends

    def columns(self, carried: np.ndarray, changes: Sequence[Change]) -> list[np.ndarray]:
        """For each change at c in turn: m 1{z > c} if it jumps, and m max(z − c, 0) if it bends."""
        z, columns = carried[0], []
        for location, group in changes:
            own = [(z > location).astype(float)] if self.jumps else []
            own += [np.maximum(z - location, 0.0)] if self.bends else []
            m = multiplier(carried, group)
            columns += own if m is None else [each * m for each in own]
        return columns


SHAPES = {
    "step": Shape(jumps=True, bends=False),
    "segmented": Shape(jumps=False, bends=True, has_trend=True),
    "hinge": Shape(jumps=False, bends=True),
    "plateau": Shape(jumps=False, bends=True, mirrored=True),
    "step_slope": Shape(jumps=True, bends=True, has_trend=True),
}
STEP, BOTH = SHAPES["step"], SHAPES["step_slope"]
