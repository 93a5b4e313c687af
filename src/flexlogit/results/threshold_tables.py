"""The figures and tables of `threshold`'s result, from which its words and plots are made."""

from dataclasses import dataclass
from functools import cached_property, wraps
from typing import Any

import numpy as np
import pandas as pd

from flexlogit.design.encoding import Variable
from flexlogit.results import axes
from flexlogit.results.axes import on_axis
from flexlogit.results.breaks import Break, Choice
from flexlogit.results.change import Calibration
from flexlogit.results.curves import CurveTerm
from flexlogit.results.estimates import COLUMNS
from flexlogit.results.segments import SegmentedModel

_VERDICTS = {"nothing": "plain", "line": "plain", "curve": "curve", "threshold": "threshold"}


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ThresholdTables(SegmentedModel):
    choice: Choice
    calibration: Calibration
    loglik_null: float
    line: tuple[float, ...]

    @property
    def verdict(self) -> str:
        """ "threshold", "curve", or "plain" where a straight line is enough."""
        return _VERDICTS[self.choice.best]

    @property
    def rival(self) -> str | None:
        """ "line", "curve" or "threshold", if the data cannot tell that from the verdict."""
        return self.choice.rival

    @property
    def breaks(self) -> int:
        return len(self._shown)

    @property
    def locations(self) -> list[Any]:
        """Every threshold, in order. For a step, the last value below the change."""
        return [self._to_user(each.location) for each in self._shown]

    @property
    def intervals(self) -> list[tuple[Any, Any]]:
        """An interval that reaches an end of the search runs on to the end of the data."""
        return [self._pair(each.ends) for each in self._shown]

    @property
    def regions(self) -> list[list[tuple[Any, Any]]]:
        """For each threshold, the separate parts of its interval that are plausible."""
        return [list(map(self._pair, each.regions)) for each in self._shown]

    @property
    def strongest(self) -> Break:
        return self.found[self._strongest]

    @property
    def location(self) -> Any:
        """Of the strongest threshold, or where there is none, of the best candidate."""
        return self._to_user(self.strongest.location)

    @property
    def interval(self) -> tuple[Any, Any]:
        return self._pair(self.strongest.ends)

    @property
    def on_edge(self) -> bool:
        return self.strongest.on_edge

    @property
    def p_value(self) -> float:
        """Against no change, corrected for the search."""
        return self.calibration.p_value

    @property
    def p_differ(self) -> float:
        """With `by`: against all groups having the same threshold."""
        return self.choice.p_differ

    @property
    def statistic(self) -> float:
        return self.calibration.statistic

    @property
    def method(self) -> str:
        return self.calibration.method

    @cached_property
    def thresholds(self) -> pd.DataFrame:
        """Each one's interval, whether that is open, and its p-value beside the others."""
        shown, is_date = self._shown, self.variable.is_date
        places = np.reshape([(each.location, *each.ends) for each in shown], (-1, 3)).T
        names = "location", "ci_low", "ci_high"
        columns = {name: on_axis(each, is_date) for name, each in zip(names, places, strict=True)}
        for side, name in enumerate(("open_low", "open_high")):
            columns[name] = np.array([each.is_open[side] for each in shown], dtype=bool)
        columns["p_value"] = np.array([each.p_value for each in shown])
        keys = [(group, n + 1) for group in self._groups for n in range(len(self._own(group)))]
        return pd.DataFrame(columns, self._keyed(keys, "threshold")[: len(shown)])

    @cached_property
    def selection(self) -> pd.DataFrame:
        """The `p_value` of each test of so many `breaks` against more."""
        index = pd.RangeIndex(len(self.choice.p_values), name="breaks")
        return pd.DataFrame({"p_value": self.choice.p_values}, index).dropna()

    @cached_property
    def profile(self) -> pd.DataFrame:
        """The highest `loglik` with the strongest threshold held at each `location`."""
        locations = on_axis(self.strongest.stops, self.variable.is_date)
        return pd.DataFrame({"location": locations, "loglik": self.strongest.heights})

    @cached_property
    def single_line(self) -> pd.Series:
        """The slope of the variable with no threshold, on the link scale."""
        return pd.Series(self.line, COLUMNS, name="single line")

    @wraps(SegmentedModel.curve)
    def curve(self, *arguments: Any, **options: Any) -> pd.DataFrame:
        table = SegmentedModel.curve(self, *arguments, **options)
        is_own = table.columns[0] == self.variable.source.label
        if is_own and self._shape.jumps and not options.get("derivative"):
            # Within a jump's interval, either side's level may hold.
            for side in (0, 1):
                given = options | {"at": table.iloc[:, 0].to_numpy()}
                other = SegmentedModel.curve(self._shifted(side), *arguments, **given)
                for name in table.columns[3:]:
                    table[name] = (np.fmin if "low" in name else np.fmax)(table[name], other[name])
        return table

    @property
    def choices(self) -> dict[str, Any]:
        if self.axis.by:
            return {}
        places = [self._to_user(each.location) for each in self.found]
        return {"location": places, "breaks": None, "trim": None}

    @property
    def _shown(self) -> list[Break]:
        return [self.found[place] for place in self._order if self.choice.has_thresholds]

    def _to_user(self, value: float) -> Any:
        return axes.to_user(value, self.variable.is_date)

    def _pair(self, ends: tuple[float, float]) -> tuple[Any, Any]:
        return self._to_user(ends[0]), self._to_user(ends[1])

    def bends(self, variable: Variable) -> list[tuple[float, float, float]]:
        return [
            (each.location, *each.ends) for each in self.found if variable.is_like(self.variable)
        ]

    def _own_tests(self) -> dict[str, tuple[float, float]]:
        df = len(self.found) * (self._shape.changes + bool(self.strongest.cutoff))
        return {f"threshold({self.variable.source.label})": (df, self.p_value)}

    @cached_property
    def _own_terms(self) -> list[CurveTerm]:
        variable, by, terms = self.variable, self.axis.by, []
        for group in self._groups:
            corners = np.array(self._edges(group)[1:-1])
            knots = np.union1d(np.linspace(*variable.extent, 20), corners)
            if self._shape.jumps:
                corners = np.append(corners, corners + 1e-7 * np.ptp(variable.extent))
            partner = by or self.axis.effect_of
            parts = [variable.source.label, *(by.names(True)[group or 0 :][:1] if by else ())]
            terms.append(
                CurveTerm(":".join(parts), variable, knots, partner, group, corners=tuple(corners))
            )
        return terms
