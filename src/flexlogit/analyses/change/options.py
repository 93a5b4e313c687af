"""The options of `change_test` and `threshold`, checked."""

from dataclasses import dataclass
from typing import Any

from flexlogit import limits
from flexlogit.analyses.job import changed_options
from flexlogit.errors import OptionError, check_between, check_choice, check_whole
from flexlogit.methods.change.series import SHAPES

METHODS = ("auto", "multiplier", "asymptotic")


@dataclass(frozen=True)
class ChangeOptions:
    at: str
    shape: str
    trim: float = 0.1
    method: str = "auto"
    draws: int | None = None
    dispersion: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.at, str):
            raise OptionError("at must name the column in which the threshold lies.")
        check_choice("shape", self.shape, SHAPES)
        check_choice("method", self.method, METHODS)
        check_between("trim", self.trim, 0, 0.5, or_low=True)
        if self.draws is not None:
            check_whole("draws", self.draws, 99, limits.DRAWS)

    def settings(self) -> dict[str, Any]:
        return changed_options(self)
