"""What a regression with random effects adds: their tables, and predictions that use them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Unpack

import numpy as np
import pandas as pd

from flexlogit.design.expressions import check_expression, evaluate
from flexlogit.design.formula import Input
from flexlogit.design.frame import Frame
from flexlogit.design.missing import filled
from flexlogit.design.scenario import Scenario
from flexlogit.design.syntax import parse_expression
from flexlogit.errors import OptionError, require
from flexlogit.report.document import Panel, Section, number, section
from flexlogit.results.curves import CurvedModel
from flexlogit.results.random import Averaged, RandomFactor, RandomPart
from flexlogit.results.reported import Reported
from flexlogit.tables.files import open_table
from flexlogit.tables.table import ReadOptions, Wanted


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class MixedModel(Reported, CurvedModel):
    random: tuple[RandomFactor, ...] = ()
    row_sd: tuple[float, ...] = ()  # On the link scale; then its interval, if it was estimated.

    def __post_init__(self) -> None:
        super().__post_init__()
        require(len(self.row_sd) in ((1, 3) if self.random else (0,)), "arrays differ in size")
        for columns in (each.columns for each in self.random):
            require(
                set(columns.encoding.variables) <= set(self.encoding.variables),
                "a slope is unknown",
            )
            require(columns.factors, "a random effect has no factor")
            for factor in columns.factors:
                check_expression(parse_expression(factor.source))

    @cached_property
    def variances(self) -> pd.DataFrame:
        """The standard deviation of each random effect, on the link scale, with its interval."""
        tables = {each.columns.label: each.variances() for each in self._random}
        if len(self.row_sd) > 1:
            columns, name = (
                ["sd", "ci_low", "ci_high"],
                "(Residual)" if "Residual" in tables else "Residual",
            )
            tables[name] = pd.DataFrame([self.row_sd], [""], columns)
        return pd.concat(tables, names=["group", "term"])

    @cached_property
    def correlations(self) -> pd.Series:
        """Between a level's effects."""
        found = {key: value for each in self._random for key, value in each.correlations().items()}
        index = pd.MultiIndex.from_tuples(list(found), names=["group", "term", "with"])
        return pd.Series(list(found.values()), index, dtype=float, name="correlation")

    @property
    def icc(self) -> float:
        """The intraclass correlation: the random effects' share of the variance on the link scale,
        at typical values.
        """
        between = sum(float(each.at(self._typical(1))[2, 0]) for each in self._random)
        return between / (between + self.row_sd[0] ** 2)

    @cached_property
    def random_effects(self) -> pd.DataFrame:
        """Each level's predicted effect, which is its posterior mean."""
        tables = {each.columns.label: each.effects(self.about.level) for each in self._random}
        return pd.concat(tables, names=["group", "term", "level"])

    def predict(
        self,
        data: Any = None,
        scale: str = "response",
        interval: bool = False,
        level: float | None = None,
        population: bool = False,
        **reading: Unpack[ReadOptions],
    ) -> pd.Series | pd.DataFrame:
        """One value for each row of `data`, in order; NaN where a row is incomplete.

        The response scale is a probability per trial, an expected count or a mean. With
        `interval`, a frame of estimate, std_error, ci_low and ci_high. Without `data`, the rows
        of the fit. For an ordinal outcome, scale="probabilities" gives a column for each level.
        scale="terms" gives each term's share of the linear predictor, against an average row's.

        A level that has a random effect gets it. Any other row, and with `population` every row,
        gets the average over the random effects.
        """
        frame = self._frame(data, self.response.offsets, reading)
        if population:
            columns = {
                key: each for key, each in frame.columns.items() if key not in self._random_factors
            }
            frame = replace(frame, columns=columns)
        return self._predicted(frame, scale, interval, level)

    def _frame(self, data: Any, more: Iterable[Input], reading: ReadOptions) -> Frame:
        """A row is complete without its level."""
        if data is None or not self.random:
            return super()._frame(data, more, reading)
        table = filled(open_table(data, self.wanted(more := list(more)), reading), self.fills)
        frame = super()._frame(table, more, reading)
        for each in self._random_factors:
            if all(map(table.has, each.columns)):
                labels = evaluate(parse_expression(each.source), table, "labels")
                frame.columns[each] = labels if frame.kept is None else labels.take(frame.kept)
        return frame

    def wanted(self, more: Iterable[Input] = (), everything: bool = False) -> Wanted:
        return super().wanted([*more, *self._random_factors], everything)

    @property
    def _random(self) -> tuple[RandomFactor, ...]:
        if not self.random:
            raise OptionError("The model has no random effect. Add one, as in (1 | site).")
        return self.random

    @property
    def _random_factors(self) -> list[Input]:
        return [factor for each in self.random for factor in each.columns.factors]

    def _levels(self, frame: Frame) -> list[np.ndarray | None]:
        return [each.places(frame) for each in self.random]

    def _random_part(
        self, rows: Scenario | Frame, levels: list[np.ndarray | None] | None, part: int | None
    ) -> RandomPart:
        if not self.random:
            return super()._random_part(rows, levels, part)
        if isinstance(rows, Frame):
            levels = self._levels(rows)
            rows = Scenario.of(self._variables, (), rows)
        pairs = zip(self.random, levels or [None] * len(self.random), strict=True)
        shift, doubt, spread = np.sum([each.at(rows, places) for each, places in pairs], axis=0)
        return RandomPart(shift, doubt, Averaged(self.fitted_family(part), np.sqrt(spread)))

    def _random_sections(self) -> list[Section]:
        if not self.random:
            return []
        sizes = {each.columns.label: f"{len(each.fitted.names):,}" for each in self.random}
        table = self.variances.assign(
            levels=[sizes.get(each, "") for each, _ in self.variances.index]
        )
        title = f"Random effects (intraclass correlation {number(self.icc, 2)})"
        sections = [section(title, table, self.about.level)]
        if len(self.correlations):
            sections.append(section("Their correlations", self.correlations.to_frame()))
        return sections

    def _random_fields(self) -> dict[str, Any]:
        if not self.random:
            return {}
        return self._attributes("variances", "icc") | {"correlations": self.correlations.to_frame()}

    def _random_estimation(self) -> list[str]:
        method = "maximum likelihood, with adaptive Gauss–Hermite quadrature"
        method += " for the factor with most levels and Laplace's method for the others" * (
            len(self.random) > 1
        )
        method = "REML" if self.family.is_least_squares else method
        sentence = f"Normal random effects were fitted by {method}, with Satterthwaite's (1946) df."
        return [sentence] * bool(self.random)

    def _random_plots(self) -> dict[str, Callable[..., list[Panel]]]:
        def panels() -> list[Panel]:
            arguments = self.about.level, self.family.scale_name
            return [panel for each in self.random for panel in each.panels(*arguments)]

        return {"random": panels} if self.random else {}
