"""The result of `change_test`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from flexlogit.design.encoding import Variable
from flexlogit.engine import parallel
from flexlogit.methods.change.resampling import LEVELS
from flexlogit.report.document import Layer, Panel, Section, number, p_phrase, probability
from flexlogit.results import axes
from flexlogit.results.axes import on_axis, thinned
from flexlogit.results.base import Result
from flexlogit.results.breaks import Axis

CHANGES = {
    "step": "a step",
    "segmented": "a change of slope",
    "hinge": "a slope that starts at a threshold",
    "plateau": "a slope that ends at a threshold",
    "step_slope": "a step with a change of slope",
}
_CALIBRATIONS = {
    "multiplier": "the published statistic T_n, with its Gaussian multiplier bootstrap",
    "asymptotic": "the published statistic T_n, with its limiting distribution",
    "exact": "the largest likelihood ratio, with its exact conditional distribution",
    "recursion": "the largest standardised difference, with its large-sample distribution",
    "permutation": "the largest studentised score, with the residuals permuted",
    "bootstrap": "the largest score, with a parametric bootstrap",
    "gaussian-process": "the largest score, with its limiting Gaussian process",
    "units": "the largest score, studentised by its sampling units",
    "bound": "the likelihood ratio at the best location, with a bound on its upcrossings",
    "serial": "the largest likelihood ratio, with the correlation free under both hypotheses",
}


@dataclass(frozen=True)
class Calibration:
    """A test's outcome, and what it was a test against."""

    method: str
    statistic: float
    p_value: float
    draws: int
    null_model: str

    @property
    def phrase(self) -> str:
        """When no draw reached the statistic, the p-value is only as small as sampling can show."""
        is_floor = self.draws and self.p_value * (self.draws + 1) < 1.5
        if is_floor and self.p_value >= 1e-4:
            return f"p ≤ {probability(self.p_value)}"
        return p_phrase(self.p_value)

    @property
    def sentence(self) -> str:
        if self.method == "none":
            return (
                f"The null model ({self.null_model}) fits perfectly, which leaves nothing to test."
            )
        if self.method == "wald":
            return f"The test was Wald's. Its null model was {self.null_model}."
        draws = f" ({self.draws:,} draws)" if self.draws else ""
        return (
            f"The test used {_CALIBRATIONS[self.method]}{draws}, and so allows for the search. "
            f"Its null model was {self.null_model}."
        )


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ChangeTest(Result):
    """A test of no change against a change at some unknown value."""

    axis: Axis
    group: int | None  # The one whose process is shown.
    shape: str
    calibration: Calibration
    best: float
    critical: Callable[[], list[float]]  # They can cost more than the test, so they wait.
    stops: np.ndarray
    heights: np.ndarray
    # For a step without covariates: the mean at or below the location, and the mean above it.
    alpha: float | None
    beta: float | None

    @property
    def variable(self) -> Variable:
        return self.axis.variable

    @property
    def statistic(self) -> float:
        return self.calibration.statistic

    @property
    def p_value(self) -> float:
        return self.calibration.p_value

    @property
    def method(self) -> str:
        """The calibration that was used; never "auto"."""
        return self.calibration.method

    @property
    def null_model(self) -> str:
        return self.calibration.null_model

    @property
    def location(self) -> Any:
        """Where the change is likeliest. For a step, the last value below it."""
        return axes.to_user(self.best, self.variable.is_date)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"critical": partial(list, self.critical_values)}

    @cached_property
    def critical_values(self) -> pd.Series:
        with parallel.using(1):
            return pd.Series(self.critical(), pd.Index(LEVELS, name="level"), name="critical_value")

    @cached_property
    def process(self) -> pd.DataFrame:
        """The statistic at each candidate `location`. The test's is the largest in size."""
        locations = on_axis(self.stops, self.variable.is_date)
        return pd.DataFrame({"location": locations, "statistic": self.heights})

    @property
    def title(self) -> str:
        return "Change-point test"

    def _finding(self) -> list[str]:
        name, change = self.variable.source.label, CHANGES[self.shape]
        where = axes.spelled_location(self.best, self.variable, self.shape)
        where += f" where {self.axis.where(self.group)}" * (self.group is not None)
        subject = f"{self.axis.effect} along {name}" if self.axis.effect else name
        claim = f"evidence of {change} in {subject} ({self.calibration.phrase})"
        if self.p_value <= 0.05:
            first = f"There is {claim}, likeliest {where}."
        else:
            first = f"There is no clear {claim}. The best candidate is {where}."
        if self.alpha is not None and self.beta is not None:
            below, above = number(self.alpha, 4), number(self.beta, 4)
            first += f" The mean is {below} up to there, and {above} beyond."
        return [first, self.calibration.sentence]

    def _sections(self) -> list[Section]:
        headings = ["method", "statistic", "p", *(f"{level:.0%} critical" for level in LEVELS)]
        row = [self.method, number(self.statistic), probability(self.p_value)]
        row += map(number, self.critical_values)
        return [Section("Test", headings, [row])]

    def _method(self) -> str:
        return (
            f"We tested for {CHANGES[self.shape]} in {self.variable.source.label} at "
            f"an unknown location. {self.calibration.sentence}"
        )

    def _fields(self) -> dict[str, Any]:
        test = self._attributes("shape", "method", "null_model", "statistic", "p_value")
        return test | self._attributes("location", "alpha", "beta", "critical_values")

    def _plots(self) -> dict[str, Callable[..., list[Panel]]]:
        return {"process": self._process_panels}

    def _process_panels(self) -> list[Panel]:
        heights, is_date = np.abs(self.heights), self.variable.is_date
        shown = np.union1d(thinned(heights.size), [np.argmax(heights)])
        x = on_axis(self.stops[shown], is_date)
        best = on_axis(np.array([self.best]), is_date)
        kind = "step" if self.shape.startswith("step") else "line"
        layers = [
            Layer(kind, x, heights[shown], "Statistic"),
            Layer("level", x, np.array([self.critical_values[0.05]]), "5% critical value", 1),
            Layer("mark", best, label="Likeliest location", color=None),
        ]
        title = f"Test for {CHANGES[self.shape]}"
        return [Panel(title, self.variable.source.label, "Size of the statistic", layers)]
