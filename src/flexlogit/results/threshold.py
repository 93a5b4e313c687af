"""The result of `threshold`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from flexlogit.report.document import Panel, Section
from flexlogit.results import threshold_text
from flexlogit.results.panels import threshold as panels
from flexlogit.results.threshold_tables import ThresholdTables


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ThresholdModel(ThresholdTables):
    """A regression that changes at some values of one covariate."""

    @property
    def title(self) -> str:
        return "Threshold model"

    def _finding(self) -> list[str]:
        return threshold_text.finding(self) + self._hazard_caveats()

    def _sections(self) -> list[Section]:
        return [
            *threshold_text.sections(self),
            *self._curve_sections(),
            *self._coefficient_sections(),
            *self._test_sections(),
            *self._random_sections(),
            *self._survival_sections(),
            self._fit_section(),
        ]

    def _method(self) -> str:
        return f"We fitted {self._described()}{threshold_text.method(self)}{self._estimation()}"

    def _fields(self) -> dict[str, Any]:
        names = ["shape", "verdict", "rival", "breaks", "locations", "intervals", "regions"]
        names += ["thresholds", "selection", "location", "interval", "on_edge", "p_value"]
        names += ["p_differ"] * bool(self.axis.by) + ["statistic", "method", "loglik_null"]
        names += ["single_line", "effects", "segments", "tests"] + [
            "average_slope"
        ] * self._shape.bends
        return self._attributes(*names) | self._fit_fields()

    def _plots(self) -> dict[str, Callable[..., list[Panel]]]:
        profile = {"profile": partial(panels.profile, self)} if self.strongest.cutoff else {}
        return {
            "fit": partial(panels.fit, self),
            **profile,
            **self._curve_plots(),
            **self._forest_plots(),
            **self._random_plots(),
            **self._survival_plots(),
            **self._checks(self.variable),
        }
