"""What every fitted model can do: tabulate, predict, check its fit, and be saved."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from importlib import import_module
from itertools import pairwise
from typing import Any, Unpack

import numpy as np
import pandas as pd

from flexlogit.design.encoding import Encoding, Variable
from flexlogit.design.expressions import check_expression
from flexlogit.design.formula import Input, wanted_columns
from flexlogit.design.frame import Frame
from flexlogit.design.missing import Fill, filled
from flexlogit.design.percentiles import Percentiles
from flexlogit.design.response import Response
from flexlogit.design.scenario import Scenario, as_series
from flexlogit.design.survey import Plan
from flexlogit.design.syntax import parse_expression
from flexlogit.engine import parallel
from flexlogit.engine.chunks import add_up, spans
from flexlogit.engine.matrix import Matrix
from flexlogit.errors import (
    DataError,
    OptionError,
    check_between,
    check_choice,
    require,
    suggestion,
)
from flexlogit.families import Family
from flexlogit.fitting.sample import Design
from flexlogit.inference.estimates import Estimates
from flexlogit.report.document import Panel, Section, listed, section
from flexlogit.results import axes
from flexlogit.results.base import Result
from flexlogit.results.estimates import (
    COLUMNS,
    as_ratios,
    for_display,
    interval_columns,
    wald_table,
)
from flexlogit.results.origin import Origin
from flexlogit.results.panels import diagnostics
from flexlogit.results.random import Averaged, RandomPart
from flexlogit.tables.files import open_table
from flexlogit.tables.table import ReadOptions, Wanted

# The linear predictor of some rows, and its standard errors if they were asked for.
Linear = tuple[np.ndarray, np.ndarray | None]
# Of some rows' predictions, in the estimates at some places: columns, and each row's multiplier.
Gradient = tuple[np.ndarray, Matrix, np.ndarray | float]


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Model(Result):
    """A `part` is one regression: the only one, or a cluster's."""

    response: Response
    encoding: Encoding
    raw: tuple[Variable, ...]  # The columns that terms read only through expressions.
    estimates: Estimates
    loglik: float
    # For per-row results and plots. Absent from a loaded model, and from a fit on Dask.
    training: Frame | None = None
    origin: Origin | None = None
    sampling: tuple[Plan, Design | None] | None = None  # Of rows in risk sets.
    percentiles: dict[str, Percentiles]  # By a variable's source. Found from the rows when needed.
    term_moments: dict[str, tuple[float, float]]  # The same: each term's mean and its SD.
    fills: tuple[Fill, ...]  # What stands in for a missing value.

    def __post_init__(self) -> None:
        family = self.family
        family = family if family.is_relative else Family.of(family.name, family.link_name)
        require(family.link_name == "log" or not family.is_relative, "the link is impossible")
        levels = len(self.response.levels) * (family.distribution.support == "levels")
        require(
            len(self.family.levels) == levels, "the outcome's levels and scores differ in number"
        )
        require(all(each.source.column for each in self.raw), "a raw column is an expression")
        require(self.response.horizon is None or self.response.times, "a horizon has no times")
        self.encoding.check_scaling()

    @property
    def family(self) -> Family:
        return self.response.family

    @property
    def is_shrunk(self) -> bool:
        return "shrink" in self.about.settings

    @property
    def event(self) -> str | None:
        """The level of a two-level outcome whose probability is modelled."""
        return self.response.event

    @cached_property
    def coefficients(self) -> pd.DataFrame:
        """On the link scale, indexed by term."""
        table = self._table(*self._coefficient_contrasts())
        return table.assign(p_value=np.nan) if self.is_shrunk else table

    @cached_property
    def covariance(self) -> pd.DataFrame:
        """Of `coefficients`."""
        contrasts, index = self._coefficient_contrasts()
        bounded = np.where(self.estimates.is_unbounded(contrasts)[:, None], np.nan, contrasts)
        return pd.DataFrame(bounded @ self.estimates.covariance @ bounded.T, index, index)

    @cached_property
    def cut_points(self) -> pd.DataFrame:
        """Between an ordinal outcome's levels: link(P(at most a level)) = cut − terms."""
        if not self.family.levels:
            raise OptionError("Only an ordinal model has cut points.")
        names = [f"{low}|{high}" for low, high in pairwise(self.response.levels)]
        contrasts = np.zeros((self._parts, len(names), self.estimates.values.size))
        for part, own in enumerate(contrasts):
            intercept = self.encoding.to_user_units()[0]
            own[:, self._places(part)[: intercept.size]] = -intercept
            own[1:, self._extra_places(part)] = np.eye(len(names) - 1)
        return self._table(np.concatenate(contrasts), self._index(names))

    @cached_property
    def typical(self) -> pd.DataFrame:
        """The row at which figures hold other columns: each one's mean, or its commonest level."""
        return pd.DataFrame({name: as_series(each) for name, each in self._typical(1).raw.items()})

    def ratios(self) -> pd.DataFrame:
        """The coefficients as odds, risk, rate or hazard ratios, as the link makes them."""
        if self.family.ratio_name is None:
            raise OptionError(
                f"With the {self.family.link_name} link there are no ratios: the coefficients are "
                "differences."
            )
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
        of the fit. For an ordinal outcome, scale="probabilities" gives a column for each level.
        """
        frame = self._frame(data, self.response.offsets, reading)
        return self._predicted(frame, scale, interval, level)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as JSON, for `flexlogit.load`. No row of the data goes into it."""
        self.complete()
        import_module("flexlogit.saving.storage").write(self, path)  # Which knows every model.

    def complete(self) -> None:
        """Find now all that is otherwise found from the rows when it is needed."""
        for each in (*self._variables, *self.raw):
            self.bulk(each)

    def rehearse(self) -> None:
        """Summarise and predict once, so that a damaged model fails on opening, not in use."""
        for source in (
            *(each.source for each in self._variables + self.raw),
            *self.response.inputs,
        ):
            check_expression(parse_expression(source.source))
        self.summary()
        self.to_json()
        self.link_along(None, np.zeros(1), errors=True)

    def wanted(self, more: Iterable[Input] = (), everything: bool = False) -> Wanted:
        """The columns that prediction reads."""
        inputs = [*(each.source for each in self._variables), *self.response.offsets, *more]
        wanted = wanted_columns(inputs, self._factors, everything)
        sources = {each.indicator.label: each.column for each in self.fills}
        wanted = replace(wanted, names=tuple(sources.get(name, name) for name in wanted.names))
        return replace(wanted, decimal=None) if self.about.had_decimal_commas else wanted

    def bulk(self, variable: Variable) -> Percentiles | None:
        """None for a factor, and in a model of format 1."""
        key, frame = variable.source.source, self.training
        if key not in self.percentiles and frame is not None and not variable.levels:
            if (gaps := self.gaps_in(variable)).any():
                frame = frame.take(np.flatnonzero(~gaps))
            count = self.n_rows * (1 - gaps.mean())
            self.percentiles[key] = Percentiles.of(
                variable.read(frame), self.response.shares(frame), count
            )
        return None if variable.levels else self.percentiles.get(key)

    def gaps_in(self, variable: Variable) -> np.ndarray:
        """Which of the model's rows lacked the variable, and had it filled in."""
        frame = self._frame(None, (), {})
        own = (each.indicator for each in self.fills if each.column in variable.source.columns)
        found = (frame.numbers(each) > 0 for each in own if each in frame.columns)
        return reduce(np.logical_or, found, np.zeros(len(frame), dtype=bool))

    def variable_named(self, name: str) -> Variable:
        """A column that the terms read, or else an expression as the formula has it."""
        known = {each.source.label: each for each in self._variables} | self._typical(1).described
        if not isinstance(name, str) or name not in known:
            raise OptionError(f"The model has no column {name!r}. {suggestion(str(name), known)}")
        return known[name]

    def refittable(self, what: str) -> Origin:
        if self.origin is None:
            raise DataError(
                f"{what} needs the model's own data, and one that was loaded, unpickled or fitted "
                "on Dask holds none. Fit it again on a table in memory."
            )
        return self.origin

    @property
    def positions(self) -> np.ndarray:
        """Of the rows that were used, in the table."""
        frame = self._frame(None, (), {})
        return np.arange(len(frame)) if frame.kept is None else frame.kept

    @property
    def choices(self) -> dict[str, Any]:
        """The options that hold what this fit chose, in a fit with further terms."""
        return {}

    @property
    def is_sandwich(self) -> bool:
        """Whether the covariance is estimated from the scores of sampling units."""
        return bool({"psu", "replicates"} & self.about.settings.keys())

    def link_along(
        self,
        variable: Variable | None,
        grid: np.ndarray,
        errors: bool = False,
        part: int | None = None,
    ) -> Linear:
        """For plots: the linear predictor along a variable, the rest typical, with no offset."""
        rows = self._typical(grid.size)
        rows = rows if variable is None else rows.where(variable, grid)
        return self._linear(rows.values, np.zeros(grid.size), "response" if errors else None, part)

    def fitted_family(self, part: int | None = None) -> Family:
        """With its extra parameters as estimated. Its mean goes with the linear predictor."""
        extras = self._extra_places(part or 0, every=True)
        return (
            self.family.with_extras(self.estimates.values[extras]) if extras.size else self.family
        )

    def family_along(
        self, variable: Variable | None, grid: np.ndarray, part: int | None = None
    ) -> Family | Averaged:
        """For plots: what takes `link_along` to the response scale."""
        rows = self._typical(grid.size)
        rows = rows if variable is None else rows.where(variable, grid)
        return self._random_part(rows, None, part).family

    def _random_part(
        self, rows: Scenario | Frame, levels: list[np.ndarray | None] | None, part: int | None
    ) -> RandomPart:
        return RandomPart(0.0, 0.0, self.fitted_family(part))

    def held(self, *moving: Variable | None) -> str:
        """Words for the columns that a figure along `moving` holds at their typical values."""
        names = {name for each in moving if each for name in each.source.columns}
        others = [
            name for each in self._variables for name in each.source.columns if name not in names
        ]
        described, words = self._typical(1).described, []
        for name in dict.fromkeys(others):
            if (each := described.get(name)) is not None:
                value = (
                    each.levels[int(each.typical)]
                    if each.levels
                    else axes.spelled(each.typical, each.is_date, 4)
                )
                words.append(f"{name} = {value}")
        if not others:
            return ""
        return "other terms at typical values" + (
            f" ({listed(words)})" if 0 < len(words) <= 6 else ""
        )

    def link_at(self, frame: Frame) -> np.ndarray:
        """For plots: the linear predictor of checked rows, offset included."""
        return self._link(frame)[0] + self._random_part(frame, None, None).shift

    @property
    def _variables(self) -> tuple[Variable, ...]:
        return self.encoding.variables

    @property
    def _factors(self) -> set[Input]:
        factors = {each.source for each in self._variables + self.raw if each.levels}
        factors |= set(self.response.strata)
        return factors | {self.response.outcome} if self.response.levels else factors

    def _frame(self, data: Any, more: Iterable[Input], reading: ReadOptions) -> Frame:
        if data is None:
            if self.training is None:
                raise DataError(
                    "This model holds no rows, being loaded or fitted on Dask. Pass data."
                )
            return self.training
        more = list(more)
        table = filled(open_table(data, self.wanted(more), reading), self.fills)
        inputs = [each.source for each in self._variables]
        exposures = set(self.response.exposures) - set(inputs)
        return Frame.of(table, [*inputs, *more], self._factors, exposures)

    def _weighted_frame(self, data: Any) -> tuple[Frame, np.ndarray]:
        """Rows to average over, and their shares: by any of the model's trials and weights that
        `data` has.
        """
        response = self.response
        given = list(filter(None, [response.counts, response.weights, response.trials]))
        more = [*response.offsets, *(each.source for each in self.raw)]
        if data is not None:
            data = open_table(data, self.wanted([*more, *given]), {})
            given = [each for each in given if data.has(each.label)]
        frame, weights = self._frame(data, [*more, *given], {}), np.ones(1)
        for each in given:
            frame.require(frame.numbers(each) >= 0, each, "but a weight cannot be negative.")
            weights = weights * frame.numbers(each)
        weights = np.broadcast_to(weights, len(frame))
        if not weights.sum():
            raise OptionError("data has no complete row to average over.")
        return frame, weights / weights.sum()

    def _sums(
        self,
        rows: Scenario,
        offset: np.ndarray,
        shares: np.ndarray,
        groups: tuple[np.ndarray, int],
        part: int | None,
        on_link: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Σ share × prediction in each of so many groups of rows, and its gradient. Predictions are
        the population's, averaged over any random effects.
        """

        def chunk(own: slice) -> tuple[np.ndarray, np.ndarray]:
            labels, count = groups[0][own], groups[1]
            heights, parts = self._gradients(rows.take(own), offset[own], part, on_link)
            gradients = np.zeros((count, self.estimates.values.size))
            for places, matrix, factors in parts:
                gradients[:, places] = matrix.sums_by(labels, count, factors * shares[own])
            return np.bincount(labels, heights * shares[own], count), gradients

        with parallel.using(None):
            return add_up(parallel.in_order(chunk, spans(rows.size)))

    def _gradients(
        self, rows: Scenario, offset: np.ndarray, part: int | None, on_link: bool
    ) -> tuple[np.ndarray, list[Gradient]]:
        matrix, places = self._matrix(rows.values, rows.size), self._matrix_places(0)
        eta = matrix.times(self.estimates.values)
        if on_link:
            return eta, [(places, matrix, 1.0)]
        family = self._random_part(rows, None, None).family
        slopes = family.mean_slopes(eta + offset)
        extras: list[Gradient] = [(self._extra_places(0), Matrix.of(slopes[1:]), 1.0)]
        return family.mean(eta + offset), [(places, matrix, slopes[0]), *extras * (len(slopes) > 1)]

    def _level(self, level: float | None) -> float:
        return self.about.level if level is None else check_between("level", level, 0, 1)

    def _predicted(
        self, frame: Frame, scale: str, interval: bool, level: float | None, part: int | None = None
    ) -> pd.Series | pd.DataFrame:
        check_choice(
            "scale", scale, ("response", "link", *["probabilities"] * bool(self.family.levels))
        )
        if scale == "probabilities":
            if interval:
                raise OptionError("Intervals are for scale='response' or 'link'.")
            chances = self._level_chances(frame, part).T
            return pd.DataFrame(frame.spread(chances), frame.index, list(self.response.levels))
        eta, error = self._link(frame, scale if interval else None, part)
        shift, doubt, averaging = self._random_part(frame, None, part)
        eta, family = eta + shift, averaging if scale == "response" else None
        if error is None:
            values = family.mean(eta) if family else eta
            return pd.Series(frame.spread(values), index=frame.index, name="estimate")
        multiplier = self.estimates.multiplier(self._level(level))
        columns = interval_columns(eta, np.sqrt(error**2 + doubt), multiplier, family)
        spread = {name: frame.spread(each) for name, each in columns.items()}
        return pd.DataFrame(spread, frame.index)

    def _level_chances(self, frame: Frame, part: int | None) -> np.ndarray:
        shift, _, family = self._random_part(frame, None, part)
        return family.chances(self._link(frame, None, part)[0] + shift)

    def _link(self, frame: Frame, errors: str | None = None, part: int | None = None) -> Linear:
        """The linear predictor, offset included, a chunk at a time."""
        values = [each.read(frame) for each in self._variables]
        offset = self.response.offset(frame)
        unexposed = np.zeros(0, dtype=int) if offset is None else np.flatnonzero(offset == -np.inf)
        if offset is not None:
            offset[unexposed] = 0.0  # A mixture cannot average over means that are all 0.

        def chunk(rows: slice) -> Linear:
            shift = np.zeros(rows.stop - rows.start) if offset is None else offset[rows]
            return self._linear([each[rows] for each in values], shift, errors, part)

        with parallel.using(None):
            etas, spreads = zip(*parallel.in_order(chunk, spans(len(frame))), strict=True)
        eta = np.concatenate(etas)
        eta[unexposed] = -np.inf
        return eta, np.concatenate(spreads) if errors else None

    def _linear(
        self, values: list[np.ndarray], offset: np.ndarray, errors: str | None, part: int | None
    ) -> Linear:
        """`errors` is the scale that any standard errors are for. They are in units of eta."""
        matrix = self._matrix(values, len(offset))
        eta = matrix.times(self.estimates.values) + offset
        if errors is None:
            return eta, None
        extra = self._through_extras(eta, 0) if errors == "response" else np.zeros((0, eta.size))
        return eta, self.estimates.row_errors(matrix, extra)

    def _through_extras(self, eta: np.ndarray, part: int) -> np.ndarray:
        """How the mean moves with an ordinal outcome's cut points, over how it moves with eta."""
        if not self.family.levels:
            return np.zeros((0, eta.size))
        slopes = self.fitted_family(part).mean_slopes(eta)
        return slopes[1:] / np.maximum(slopes[0], 1e-300)

    def _matrix(self, values: list[np.ndarray], count: int) -> Matrix:
        return self.encoding.matrix(values[: len(self.encoding.variables)], slice(None), count)

    def _typical(self, count: int) -> Scenario:
        return Scenario.typical(self._variables, self.raw, count)

    def _design(self, rows: Scenario, part: int) -> np.ndarray:
        """For each row, the gradient of its linear predictor in all the estimates."""
        design = np.zeros((rows.size, self.estimates.values.size))
        design[:, self._matrix_places(part)] = self._matrix(rows.values, rows.size).to_dense().T
        return design

    @property
    def _parts(self) -> int:
        return 1

    def _part(self, cluster: int | None) -> int:
        if cluster is not None:
            raise OptionError("cluster is only for a mixture.")
        return 0

    def _matrix_places(self, part: int) -> np.ndarray:
        """Among the estimates, those of `_matrix`'s columns."""
        return np.arange(self.encoding.width)

    def _places(self, part: int) -> np.ndarray:
        """Those of the encoding's columns, which come last in the matrix."""
        return self._matrix_places(part)[-self.encoding.width :]

    def _extra_places(self, part: int, every: bool = False) -> np.ndarray:
        """Those of the family's extra parameters that the mean depends on, or of `every` one."""
        size = self.estimates.values.size
        return np.arange(size - self.family.estimated * bool(every or self.family.levels), size)

    def _index(self, names: list[str]) -> pd.Index:
        """Of a table with these rows for each part."""
        return pd.Index(names, name="term")

    def _table(self, contrasts: np.ndarray, index: pd.Index) -> pd.DataFrame:
        return wald_table(self.estimates, contrasts, index, self.about.level)

    def _coefficient_contrasts(self) -> tuple[np.ndarray, pd.Index]:
        """To the user's terms, in their order. An ordinal intercept is in the cut points."""
        order = self.encoding.display_order[bool(self.family.levels or self.family.is_relative) :]
        change = self.encoding.to_user_units()[order]
        contrasts = np.zeros((self._parts, len(order), self.estimates.values.size))
        for part, own in enumerate(contrasts):
            own[:, self._places(part)[: change.shape[1]]] = change
        return np.concatenate(contrasts), self._index([self.encoding.names[i] for i in order])

    def _coefficient_sections(self, title: str = "Coefficients") -> list[Section]:
        table, level = self._in_readable_units(self.coefficients), self.about.level
        is_level = np.asarray(table.index.get_level_values(-1) == "Intercept")
        sections = [section(title, for_display(table, self.family, is_level), level)] * bool(
            len(table)
        )
        if self.family.levels:
            sections.append(section("Cut points", self.cut_points.drop(columns="p_value"), level))
        return sections

    def _in_readable_units(self, table: pd.DataFrame) -> pd.DataFrame:
        """A date's slope is for a day, which over years would show only zeros."""
        for each in self.encoding.variables:
            if not each.is_date or each.source.treatment != "plain":
                continue
            (unit, days), name = axes.time_unit(each), each.source.label
            factors = np.where(table.index.get_level_values(-1) == name, days, 1.0)
            table = table.assign(**{column: table[column] * factors for column in COLUMNS[:4]})
            table = table.rename(index={name: f"{name}, per {unit}"})
        return table

    def _model_fields(self) -> dict[str, Any]:
        names = "event", "coefficients", *["cut_points"] * bool(self.family.levels)
        return {"link": self.family.link_name} | self._attributes(*names)

    def _described(self) -> str:
        if self.response.times:
            strata = " stratified" * bool(self.response.strata)
            return f"a{strata} Cox (1972) model, with Efron's (1977) rule for ties"
        if self.response.strata:
            return "a conditional logistic regression, by the exact conditional likelihood"
        article = "an" if self.family.title[0] in "aeiou" else "a"
        return f"{article} {self.family.title} regression with the {self.family.link_name} link"

    def _checks(self, along: Variable | None = None) -> dict[str, Callable[..., list[Panel]]]:
        """Plots of the fit against the rows, for a model that has them. Residuals may be binned
        `along` a variable, where a bad fit would hide among equal fitted values.
        """
        frame = self.training
        if frame is None or self.family.is_relative or self.response.times:
            return {}

        def panels(make: Callable[..., Panel]) -> list[Panel]:
            outcome, eta = self.response.read(frame), self.link_at(frame)
            axis = along and (along, along.read(frame))
            return [make(self.fitted_family(), outcome, eta, self.response.label, axis)]

        return {
            "calibration": lambda: panels(diagnostics.calibration),
            "residuals": lambda: panels(diagnostics.residuals),
        }
