"""What every fitted model can do: tabulate, predict, check its fit, and be saved."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Unpack

import numpy as np
import pandas as pd

from flexlogit.design.encoding import Encoding, Variable
from flexlogit.design.expressions import check_expression
from flexlogit.design.formula import Input, wanted_columns
from flexlogit.design.frame import Frame
from flexlogit.design.response import Response
from flexlogit.design.syntax import parse_expression
from flexlogit.engine import parallel
from flexlogit.engine.chunks import spans
from flexlogit.engine.estimates import Estimates
from flexlogit.engine.families import FAMILIES, Family
from flexlogit.engine.matrix import Matrix
from flexlogit.errors import DataError, OptionError, check_between, check_choice, require
from flexlogit.report.document import Panel, Section, section
from flexlogit.results import storage
from flexlogit.results.base import Result
from flexlogit.results.codec import UNSAVED
from flexlogit.results.estimates import as_ratios, for_display, interval_columns
from flexlogit.results.panels import diagnostics
from flexlogit.tables.files import open_table
from flexlogit.tables.table import ReadOptions, Wanted

# The linear predictor of some rows, and its standard errors if they were asked for.
Linear = tuple[np.ndarray, np.ndarray | None]


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Model(Result):
    response: Response
    encoding: Encoding
    estimates: Estimates
    loglik: float
    # For per-row results and plots. Absent from a loaded model, and from a fit on Dask.
    training: Frame | None = field(default=None, metadata=UNSAVED)

    def __post_init__(self) -> None:
        require(self.response.family in FAMILIES, "unknown family")
        self.encoding.check_scaling()

    @property
    def family(self) -> Family:
        return FAMILIES[self.response.family]

    @property
    def event(self) -> str | None:
        """The level of a two-level outcome whose probability is modelled."""
        return self.response.event

    @cached_property
    def coefficients(self) -> pd.DataFrame:
        """On the link scale, indexed by term."""
        return self._coefficient_table()

    def ratios(self) -> pd.DataFrame:
        """The coefficients as odds ratios, or as rate ratios for counts."""
        if self.family.ratio_name is None:
            raise OptionError("A gaussian model has no ratios: its coefficients are differences.")
        return as_ratios(self.coefficients)

    def predict(
        self,
        data: Any = None,
        scale: str = "response",
        interval: bool = False,
        level: float | None = None,
        **reading: Unpack[ReadOptions],
    ) -> pd.Series | pd.DataFrame:
        """One value for each row of `data`, in order; NaN where a row is incomplete.

        The response scale is a probability per trial, an expected count or a mean. With
        `interval`, a frame of estimate, std_error, ci_low and ci_high. Without `data`, the rows
        of the fit.
        """
        frame = self._frame(data, self.response.offsets, reading)
        return self._predicted(frame, scale, interval, level)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as JSON, for `flexlogit.load`. No row of the data goes into it."""
        storage.write(self, path)

    def rehearse(self) -> None:
        """Summarise and predict once, so that a damaged model fails on opening, not in use."""
        for source in (*(each.source for each in self._variables), *self.response.inputs):
            check_expression(parse_expression(source.source))
        self.summary()
        self.to_json()
        self.link_along(None, np.zeros(1), errors=True)

    def wanted(self, more: Iterable[Input] = (), everything: bool = False) -> Wanted:
        """The columns that prediction reads."""
        inputs = [*(each.source for each in self._variables), *self.response.offsets, *more]
        wanted = wanted_columns(inputs, self._factors, everything)
        return replace(wanted, decimal=None) if self.about.had_decimal_commas else wanted

    def link_along(
        self, variable: Variable | None, grid: np.ndarray, errors: bool = False, **options: Any
    ) -> Linear:
        """For plots: the linear predictor along a variable, the rest typical, with no offset."""
        values = self._typical(grid.size, {variable.source: grid} if variable else {})
        return self._linear(values, np.zeros(grid.size), errors, **options)

    def link_at(self, frame: Frame) -> np.ndarray:
        """For plots: the linear predictor of checked rows, offset included."""
        return self._link(frame)[0]

    @property
    def _variables(self) -> tuple[Variable, ...]:
        return self.encoding.variables

    @property
    def _factors(self) -> set[Input]:
        factors = {each.source for each in self._variables if each.levels}
        return factors | {self.response.outcome} if self.response.levels else factors

    def _frame(self, data: Any, more: Iterable[Input], reading: ReadOptions) -> Frame:
        if data is None:
            if self.training is None:
                raise DataError(
                    "This model holds no rows, being loaded or fitted on Dask. Pass data."
                )
            return self.training
        more = list(more)
        table = open_table(data, self.wanted(more), reading)
        inputs = [each.source for each in self._variables]
        exposures = set(self.response.exposures) - set(inputs)
        return Frame.of(table, [*inputs, *more], self._factors, exposures)

    def _level(self, level: float | None) -> float:
        return self.about.level if level is None else check_between("level", level, 0, 1)

    def _predicted(
        self, frame: Frame, scale: str, interval: bool, level: float | None, **options: Any
    ) -> pd.Series | pd.DataFrame:
        check_choice("scale", scale, ("response", "link"))
        eta, error = self._link(frame, interval, **options)
        family = self.family if scale == "response" else None
        if error is None:
            values = family.mean(eta) if family else eta
            return pd.Series(frame.spread(values), index=frame.index, name="estimate")
        multiplier = self.estimates.multiplier(self._level(level))
        columns = interval_columns(eta, error, multiplier, family)
        spread = {name: frame.spread(each) for name, each in columns.items()}
        return pd.DataFrame(spread, frame.index)

    def _link(self, frame: Frame, errors: bool = False, **options: Any) -> Linear:
        """The linear predictor, offset included, a chunk at a time."""
        values = [each.read(frame) for each in self._variables]
        offset = self.response.offset(frame)
        unexposed = np.zeros(0, dtype=int) if offset is None else np.flatnonzero(offset == -np.inf)
        if offset is not None:
            offset[unexposed] = 0.0  # A mixture cannot average over means that are all 0.

        def chunk(rows: slice) -> Linear:
            shift = np.zeros(rows.stop - rows.start) if offset is None else offset[rows]
            return self._linear([each[rows] for each in values], shift, errors, **options)

        with parallel.using(None):
            etas, spreads = zip(*parallel.in_order(chunk, spans(len(frame))), strict=True)
        eta = np.concatenate(etas)
        eta[unexposed] = -np.inf
        return eta, np.concatenate(spreads) if errors else None

    def _linear(self, values: list[np.ndarray], offset: np.ndarray, errors: bool) -> Linear:
        matrix = self._matrix(values, len(offset))
        eta = matrix.times(self.estimates.values) + offset
        return eta, self.estimates.row_errors(matrix) if errors else None

    def _matrix(self, values: list[np.ndarray], count: int) -> Matrix:
        return self.encoding.matrix(values, slice(None), count)

    def _typical(self, count: int, given: dict[Input, np.ndarray | float]) -> list[np.ndarray]:
        """Rows in which every variable that is not `given` has its typical value."""
        columns = []
        for each in self._variables:
            value = given.get(each.source, each.typical)
            columns.append(np.full(count, value, dtype=np.int32 if each.levels else float))
        return columns

    def _coefficient_table(self) -> pd.DataFrame:
        raise NotImplementedError

    def _linear_contrasts(self) -> tuple[np.ndarray, list[str]]:
        """From the encoding's linear columns to the user's terms, in the formula's order."""
        order = self.encoding.display_order
        return self.encoding.to_user_units()[order], [self.encoding.names[i] for i in order]

    def _coefficient_section(self, title: str = "Coefficients") -> Section:
        table = self.coefficients
        is_level = np.asarray(table.index.get_level_values(-1) == "Intercept")
        return section(title, for_display(table, self.family, is_level), self.about.level)

    def _checks(self) -> dict[str, Callable[..., list[Panel]]]:
        """Plots of the fit against the rows, for a model that has them."""
        frame = self.training
        if frame is None:
            return {}

        def panels(make: Callable[..., Panel]) -> list[Panel]:
            outcome = self.response.read(frame)
            return [make(self.family, outcome, self.link_at(frame), self.response.label)]

        return {
            "calibration": lambda: panels(diagnostics.calibration),
            "residuals": lambda: panels(diagnostics.residuals),
        }
