"""The result of `threshold`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from flexlogit.design.encoding import Encoding, Variable
from flexlogit.design.scenario import Scenario
from flexlogit.engine.matrix import Matrix
from flexlogit.errors import require
from flexlogit.methods.change.estimation import Rival
from flexlogit.methods.change.series import SHAPES
from flexlogit.report.document import Panel, Section, digits_apart, number, section
from flexlogit.results import axes
from flexlogit.results.axes import on_axis
from flexlogit.results.change import CHANGES, Calibration
from flexlogit.results.estimates import COLUMNS, for_display, wald_table
from flexlogit.results.panels import threshold as panels
from flexlogit.results.regression import Regression


def slope_of(encoding: Encoding, pair: Scenario, variable: Variable, value: float) -> np.ndarray:
    """Of each of the encoding's columns in the variable, by a central difference on two rows."""
    step = min(1e-5 * np.ptp(variable.extent), 1e-4 * abs(value) or np.inf)
    ends = value + np.array([-step, step])
    values = pair.where(variable, ends).values[: len(encoding.variables)]
    columns = encoding.matrix(values, slice(None), 2).to_dense()
    return (columns[:, 1] - columns[:, 0]) / (ends[1] - ends[0])


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ThresholdModel(Regression):
    """A regression that changes at an estimated value of one covariate."""

    variable: Variable
    shape: str
    unit: float  # The change's own columns are in these units of the variable.
    best: float
    ends: tuple[float, float]
    calibration: Calibration
    loglik_null: float
    cutoff: float
    stops: np.ndarray
    heights: np.ndarray
    rivals: tuple[Rival, ...]
    line: tuple[float, ...]
    on_edge: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = {rival.estimates.values.size for rival in self.rivals}
        require(sizes <= {self.estimates.values.size}, "arrays differ in size")
        require(self.stops.ndim == 1, "arrays differ in size")
        require(self.stops.shape == self.heights.shape, "arrays differ in size")
        require(self.stops.size and not self.variable.levels, "the threshold has no candidates")

    @property
    def location(self) -> Any:
        """The threshold. For a step, the last value below the change."""
        return axes.to_user(self.best, self.variable.is_date)

    @property
    def interval(self) -> tuple[Any, Any]:
        """The confidence interval of the threshold."""
        low, high = (axes.to_user(each, self.variable.is_date) for each in self.ends)
        return low, high

    @property
    def p_value(self) -> float:
        """Against no change, corrected for the search."""
        return self.calibration.p_value

    @property
    def statistic(self) -> float:
        return self.calibration.statistic

    @property
    def method(self) -> str:
        return self.calibration.method

    @cached_property
    def profile(self) -> pd.DataFrame:
        """The highest `loglik` with the threshold held at each `location`."""
        locations = on_axis(self.stops, self.variable.is_date)
        return pd.DataFrame({"location": locations, "loglik": self.heights})

    @cached_property
    def single_line(self) -> pd.Series:
        """The slope of the variable with no threshold, on the link scale."""
        return pd.Series(self.line, COLUMNS, name="single line")

    @cached_property
    def effects(self) -> pd.DataFrame:
        """Below, above, and their difference, on the link scale.

        For a step these are levels, and otherwise slopes: at the threshold, with other columns
        at their `typical` values.
        """
        shape, size = SHAPES[self.shape], self.estimates.values.size
        change, below = np.eye(size)[shape.changes - 1], np.zeros(size)
        if not shape.bends:
            below = self._design(self._typical(1).where(self.variable, self.best), 0)[0]
        else:
            change = change / self.unit
            below[self._places(0)] = slope_of(
                self.encoding, self._typical(2), self.variable, self.best
            )
            if shape.mirrored:
                below, change = below + change, -change
        index = pd.Index(["below", "above", "difference"], name="effect")
        table = self._table(np.array([below, below + change, change]), index)
        if self.family.ratio_name is not None:
            cells = table.to_numpy()
            with np.errstate(over="ignore"):
                cells = np.hstack([cells, np.exp(cells[:, [0, 2, 3]])])
            return pd.DataFrame(cells, index, [*COLUMNS, "ratio", "ratio_low", "ratio_high"])
        return table

    def _table(self, contrasts: np.ndarray, index: pd.Index) -> pd.DataFrame:
        """A row that exists only if there is a change may be zero unless the search found one."""
        level = self.about.level
        table = wald_table(self.estimates, contrasts, index, level)
        cells = table.to_numpy(copy=True)
        # The profile likelihood interval: a rival spends part of the allowance on its location.
        for rival in self.rivals:
            other, multiplier = rival.estimates, rival.estimates.multiplier(level, contrasts)
            estimate, error = contrasts @ other.values, other.std_errors(contrasts)
            margin = multiplier * np.sqrt(max(1 - rival.fall, 0.0)) * error
            with np.errstate(divide="ignore", invalid="ignore"):
                z = np.maximum(estimate * np.sign(cells[:, 0]) / error, 0.0)
            p_value = other.two_sided(np.sqrt(z**2 + rival.fall * multiplier**2), contrasts)
            cells[:, 2] = np.minimum(cells[:, 2], np.fmin(cells[:, 2], estimate - margin))
            cells[:, 3] = np.maximum(cells[:, 3], np.fmax(cells[:, 3], estimate + margin))
            cells[:, 4] = np.maximum(cells[:, 4], np.fmax(cells[:, 4], p_value))
        changes = SHAPES[self.shape].changes
        searched = contrasts[:, :changes].any(axis=1) & ~contrasts[:, changes:].any(axis=1)
        is_format_1 = not self.cov_type  # It keeps its numbers: the search's p-value alone.
        cells[searched, 4] = np.maximum(cells[searched, 4] * (not is_format_1), self.p_value)
        if self.p_value >= 1 - level and not is_format_1:
            cells[searched, 2] = np.minimum(cells[searched, 2], 0.0)
            cells[searched, 3] = np.maximum(cells[searched, 3], 0.0)
        return pd.DataFrame(cells, index, COLUMNS)

    def _coefficient_contrasts(self) -> tuple[np.ndarray, pd.Index]:
        shape, (linear, names) = SHAPES[self.shape], super()._coefficient_contrasts()
        per_unit = np.array([1.0] * shape.jumps + [1 / self.unit] * shape.bends)
        changes = per_unit[:, None] * np.eye(shape.changes, linear.shape[1])
        own = ["change", "slope_change"][: shape.changes]
        own = [f"{name}_at_threshold" if name in names else name for name in own]
        return np.vstack([linear, changes]), self._index([*names, *own])

    def _matrix_places(self, part: int) -> np.ndarray:
        return np.arange(SHAPES[self.shape].changes + self.encoding.width)

    @property
    def _variables(self) -> tuple[Variable, ...]:
        return (*self.encoding.variables, self.variable)

    def _matrix(self, values: list[np.ndarray], count: int) -> Matrix:
        columns = SHAPES[self.shape].columns((values[-1] - self.best) / self.unit, 0.0)
        return super()._matrix(values, count).prepended(columns)

    @property
    def title(self) -> str:
        return "Threshold model"

    def _finding(self) -> list[str]:
        where = axes.spelled_location(self.best, self.variable, self.shape)
        low, high = (axes.spelled_place(each, self.variable, self.shape) for each in self.ends)
        place = f"{where} ({100 * self.about.level:g}% interval {low} to {high})"
        if self.p_value <= 0.05:
            first = f"There is {CHANGES[self.shape]} {place}; {self.calibration.phrase}."
        else:
            first = (
                f"There is no clear evidence of {CHANGES[self.shape]} "
                f"({self.calibration.phrase}). The best fit puts it {place}."
            )
        below, above, _ = self.effects["estimate"]
        family = self.fitted_family()
        per = "day" if self.variable.is_date else f"unit of {self.variable.source.label}"
        if self.shape == "step":
            there = self.family_along(self.variable, np.full(2, self.best))
            means = [number(each) for each in there.mean(np.array([below, above]))]
            second = f"The {family.mean_name} is {means[0]} up to there, and {means[1]} beyond"
        elif family.ratio_name:
            ratios = self.effects["ratio"].to_numpy()[:2]
            before, after = (number(each, digits_apart(*ratios)) for each in ratios)
            second = f"The {family.ratio_name} per {per} is {before} below it, and {after} above"
        else:
            second = f"The slope per {per} is {number(below)} below it, and {number(above)} above"
        if self.shape != "step" and self._is_bent():
            second += ", right beside it"
        held = (
            self.held(self.variable)
            if self.shape == "step" or self._interacts(self.variable)
            else ""
        )
        second += f", with {held}." if held else "."
        return [f"{first} {second}", self.calibration.sentence]

    def _is_bent(self) -> bool:
        """Whether the variable's slope changes elsewhere too."""
        first, last = (
            slope_of(self.encoding, self._typical(2), self.variable, each)
            for each in self.stops[[0, -1]]
        )
        return not np.allclose(first, last, rtol=1e-6, atol=0)

    def _sections(self) -> list[Section]:
        table = pd.concat([self.single_line.to_frame().T, self.effects[COLUMNS]])
        is_level = np.array([False, *[self.shape == "step"] * 2, False])
        table.loc[is_level, "p_value"] = np.nan
        title = f"Effects of {self.variable.source.label}"
        title += " (below and above are levels)" if self.shape == "step" else " (slopes)"
        return [
            section(title, for_display(table, self.family, is_level), self.about.level),
            *self._curve_sections(),
            *self._coefficient_sections(),
            *self._random_sections(),
            self._fit_section(),
        ]

    def _method(self) -> str:
        return (
            f"We fitted {self._described()} and {CHANGES[self.shape]} in "
            f"{self.variable.source.label}, locating the threshold at the global maximum of the "
            "likelihood. Its interval inverts the profile likelihood, and the effects' intervals "
            f"allow for its being estimated. {self.calibration.sentence}{self._estimation()}"
        )

    def _fields(self) -> dict[str, Any]:
        place = self._attributes("shape", "location", "interval", "on_edge")
        test = self._attributes("p_value", "statistic", "method", "loglik_null")
        effects = self._attributes("single_line", "effects")
        return place | test | effects | self._fit_fields()

    def _plots(self) -> dict[str, Callable[..., list[Panel]]]:
        return {
            "fit": partial(panels.fit, self),
            "profile": partial(panels.profile, self),
            **self._curve_plots(),
            **self._random_plots(),
            **self._checks(),
        }
