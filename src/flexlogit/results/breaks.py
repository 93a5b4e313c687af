"""What a threshold model keeps of its search: along what, how many, and where each may lie."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from flexlogit.design.encoding import Variable
from flexlogit.design.scenario import Scenario
from flexlogit.errors import require
from flexlogit.methods.change.counting import LEVEL
from flexlogit.methods.change.evidence import CLEAR, Evidence


@dataclass(frozen=True)
class Axis:
    """The threshold's variable, with any factor of groups or any covariate whose effect changes.

    That covariate multiplies a change about its `centre`, so that the change says nothing of the
    average outcome, and a step in that cannot pass for one in the effect.
    """

    variable: Variable
    by: Variable | None = None
    effect_of: Variable | None = None
    centre: float = 0.0

    def __post_init__(self) -> None:
        is_factor = self.by is None or (self.by.levels and self.effect_of is None)
        require(is_factor and not self.variable.levels and self.spread > 0, "an axis is impossible")

    @property
    def partners(self) -> list[Variable]:
        return list(filter(None, [self.by, self.effect_of]))

    @property
    def spread(self) -> float:
        return float(np.ptp(self.effect_of.extent)) if self.effect_of else 1.0

    def after(self, variables: tuple[Variable, ...]) -> tuple[Variable, ...]:
        return (*variables, *self.partners, self.variable)

    def multiplier(self, values: np.ndarray) -> np.ndarray:
        """From the partner's values, what rows carry beside z."""
        return (values - self.centre) / self.spread

    def of_effect(self, rows: Scenario, figure: Callable[[Scenario], np.ndarray]) -> np.ndarray:
        """The figure; or its difference between two levels, or over a unit, of `effect_of`."""
        other = self.effect_of
        if other is None:
            return figure(rows)
        step = 1.0 if other.levels else 1e-3 * self.spread
        low = 0.0 if other.levels else other.typical - step / 2
        return (figure(rows.where(other, low + step)) - figure(rows.where(other, low))) / step

    @property
    def effect(self) -> str:
        """Words for the effect that changes, if it is one."""
        other = self.effect_of
        if other is None:
            return ""
        levels = f" ({other.levels[1]} against {other.levels[0]})" if other.levels else ""
        return f"the effect of {other.source.label}{levels}"

    def where(self, group: int | None) -> str:
        by = self.by
        return f"{by.source.label} is {by.levels[group]}" if by and group is not None else ""


@dataclass(frozen=True)
class Break:
    location: float
    group: int | None
    regions: tuple[tuple[float, float], ...]  # Of plausible locations, in rising order.
    is_open: tuple[bool, bool]
    on_edge: bool
    p_value: float
    cutoff: float
    stops: np.ndarray
    heights: np.ndarray

    def __post_init__(self) -> None:
        require(
            self.stops.ndim == 1 and self.stops.shape == self.heights.shape, "arrays differ in size"
        )
        require(self.stops.size and self.regions, "the threshold has no candidates")

    @property
    def ends(self) -> tuple[float, float]:
        return self.regions[0][0], self.regions[-1][1]


@dataclass(frozen=True)
class Choice:
    count: int  # As given, or as the tests chose.
    p_values: tuple[float, ...]  # Of no more than 0, 1, 2... thresholds; NaN if not tested.
    is_given: bool  # Whether some threshold was asked for.
    evidence: Evidence | None  # If there is a change, and its place was sought.
    p_differ: float = np.nan

    def __post_init__(self) -> None:
        require(self.p_values, "a test is missing")

    @property
    def best(self) -> str:
        """What explains the rows best: nothing, or a threshold, a curve or a line."""
        if not self.p_values[0] <= LEVEL:
            return "nothing"
        if self.evidence is None or self.evidence.threshold >= max(self.evidence):
            return "threshold"
        return "curve" if self.evidence.curve > self.evidence.line + CLEAR else "line"

    @property
    def rival(self) -> str | None:
        """The smooth explanation that the data cannot tell from a threshold, or the reverse."""
        if self.evidence is None:
            return None
        threshold, curve, line = self.evidence
        if self.best != "threshold":
            return "threshold" if max(curve, line) - threshold < CLEAR else None
        close = {"line": line, "curve": curve}
        return next((name for name, each in close.items() if threshold - each < CLEAR), None)

    @property
    def has_thresholds(self) -> bool:
        return self.is_given or self.best == "threshold"

    @property
    def may_have_thresholds(self) -> bool:
        return self.has_thresholds or self.rival == "threshold"
