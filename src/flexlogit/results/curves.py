"""A fitted model's curves, each taken from its predictions along the curve's covariate."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from flexlogit.design.encoding import Curve, Variable
from flexlogit.design.frame import Frame
from flexlogit.design.scenario import Scenario
from flexlogit.errors import (
    FlexlogitWarning,
    OptionError,
    check_choice,
    check_whole,
    quoted,
    require,
)
from flexlogit.families import Family
from flexlogit.inference.bands import simultaneous_multiplier
from flexlogit.inference.curves import CurveSummary
from flexlogit.report.document import Panel, Section, section
from flexlogit.results import axes
from flexlogit.results.estimates import interval_columns
from flexlogit.results.model import Model
from flexlogit.results.panels import smooth as panels
from flexlogit.results.random import Averaged

_HEADER = pd.Index(["edf", "p_value", "p_nonlinear", "lam", "knots"])
_DIFFERENCE = 1e-4  # Of the distance between knots.


@dataclass(frozen=True)
class CurveTerm:
    curve: Curve
    level: int | None
    label: str
    columns: slice
    covariate: Variable
    by: Variable | None
    corners: tuple[float, ...] = ()  # Where it must be drawn, besides its even points.

    @property
    def is_coefficient(self) -> bool:
        """Whether the curve is the coefficient of another number, or of a second level."""
        return self.by is not None and self.level is None

    def at_level(self, rows: Scenario) -> Scenario:
        return rows.where(self.by, self.level) if self.by and self.level is not None else rows


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class CurvedModel(Model):
    summaries: tuple[CurveSummary, ...]
    # What estimating the smoothing adds to the covariance; empty for nothing.
    smoothing_variance: np.ndarray

    def __post_init__(self) -> None:
        super().__post_init__()
        shapes = self.estimates.covariance.shape, (0, 0)
        require(self.smoothing_variance.shape in shapes, "arrays differ in size")

    @cached_property
    def smooths(self) -> pd.DataFrame:
        """Each curve's effective degrees of freedom (1 is a line), tests and smoothing."""
        index = self._curve_index()
        terms = self._terms * (len(index) // max(len(self._terms), 1))
        rows = [
            (each.edf, each.p_value, each.p_nonlinear, each.lam, term.curve.spline.knots.size)
            for each, term in zip(self.summaries, terms, strict=True)
        ]
        return pd.DataFrame(np.reshape(rows, (-1, 5)), index, _HEADER.view(), copy=False)

    def curve(
        self,
        term: str | None = None,
        reference: Any = None,
        *,
        scale: str = "ratio",
        at: Any = None,
        points: int = 200,
        derivative: bool = False,
        data: Any = None,
        level: float | None = None,
        cluster: int | None = None,
    ) -> pd.DataFrame:
        """The model along a curve's covariate, with a pointwise interval and a simultaneous band.

        Every term that reads the covariate moves with it, and other columns are `typical`.

        Parameters
        ----------
        term
            As in `smooths`, or just the covariate's name. Not needed if there is only one, or
            for a threshold's own variable.
        reference
            The value that others are compared with. For ratios it defaults to the mean.
        scale
            "ratio": odds, risk or rate ratios (differences if the link has none). "link": their
            logarithms, centred over the data unless there is a reference. "response": adjusted
            probabilities or means.
        at, points
            The covariate's values; by default, `points` of them spread over its range.
        derivative
            The slope on the link scale instead.
        data
            With the response scale: average over these rows, instead of using typical values.
        cluster
            In a mixture, the cluster whose curve it is.
        """
        check_choice("scale", scale, ("ratio", "link", "response"))
        found, level, part = self._term(term), self._level(level), self._part(cluster)
        if scale == "response" and (derivative or reference is not None):
            raise OptionError("Adjusted values have no reference or derivative. Use scale='link'.")
        if data is not None and scale != "response":
            raise OptionError("data is only for scale='response'.")
        variable, anchor = found.covariate, None
        if reference is not None:
            anchor = float(axes.from_user(reference, variable, "reference")[0])
        elif scale == "ratio" and not found.is_coefficient:
            anchor = variable.typical
        if at is None:
            grid = np.linspace(*variable.extent, check_whole("points", points, 2, 100_000))
            more = [*found.corners * (not derivative), *[anchor] * (anchor is not None)]
            grid = np.union1d(grid, np.array(more, dtype=float))
        else:
            grid = axes.from_user(at, variable, "at")
        _warn_beyond(variable, grid if anchor is None else np.append(grid, anchor), "values")

        # The band must hold between the reported points too, and most of all between close knots.
        knots = found.curve.spline.knots
        places = np.linspace(0, knots.size - 1, min(6 * knots.size, 1200))
        both = np.append(grid, np.interp(places, np.arange(knots.size), knots))
        family: Family | Averaged | None = self.fitted_family(part)
        if scale == "response":
            link, rows = self._adjusted(found, both, part)
            if data is None:
                family = self._random_part(self._along(found, grid), None, part).family
            else:
                link[: grid.size], rows[: grid.size] = self._averaged(found, grid, data, part)
        else:
            rows = self._contrasts(found, both, anchor, derivative, part)
            link = rows @ self.estimates.values
            family = None
        link, rows, path = link[: grid.size], rows[: grid.size], rows[grid.size :]
        widened = self.estimates
        if self.smoothing_variance.size:
            widened = replace(widened, covariance=widened.covariance + self.smoothing_variance)
        error = widened.std_errors(rows)
        wide = simultaneous_multiplier(path, widened.covariance, level, widened.residual_df)
        band = interval_columns(link, error, wide, family)
        if scale == "response":  # These are predictions, and have the same intervals.
            error = self.estimates.std_errors(rows)
        columns = interval_columns(link, error, widened.multiplier(level), family)
        table = pd.DataFrame(columns | {"band_low": band["ci_low"], "band_high": band["ci_high"]})
        if scale == "ratio" and not derivative and self.family.ratio_name:
            with np.errstate(over="ignore"):
                table = np.exp(table).assign(std_error=error * np.exp(link))
        x = axes.on_axis(grid, variable.is_date)
        table.insert(0, variable.source.label, x, allow_duplicates=True)
        return table

    def curves(self) -> pd.DataFrame:
        """Every default `curve` in one long table, with its covariate's values in `at`."""
        index, tables = self._curve_index(), []
        if self._own_terms:
            index = pd.Index([*(each.label for each in self._own_terms), *index], name="term")
        if index.empty:
            self._term(None)
        for key in index:
            cluster, label = key if isinstance(key, tuple) else (None, key)
            table = self.curve(label, cluster=cluster)
            tables.append(table.set_axis(["at", *table.columns[1:]], axis=1))
        joined = pd.concat(tables, keys=index, names=index.names)
        return joined.reset_index(index.names).reset_index(drop=True)

    def curve_terms(self, name: str | None = None) -> list[CurveTerm]:
        """For plots: every smooth term, or the one that `name` means."""
        return self._own_terms + self._terms if name is None else [self._term(name)]

    def _curve_index(self) -> pd.Index:
        return pd.Index([term.label for term in self._terms], name="term")

    @cached_property
    def _terms(self) -> list[CurveTerm]:
        variables = self.encoding.variables
        terms = []
        for curve, level, label, columns in self.encoding.splines():
            by = None if curve.by is None else variables[curve.by]
            terms.append(CurveTerm(curve, level, label, columns, variables[curve.covariate], by))
        return terms

    @cached_property
    def _own_terms(self) -> list[CurveTerm]:
        """Curves that are not splines."""
        return []

    def _term(self, name: str | None) -> CurveTerm:
        terms = self._own_terms + self._terms
        found = [term for term in terms if name == term.label]
        found = found or [
            term
            for term in (terms if name else self._own_terms or terms)
            if name in (None, term.covariate.source.label, f"s({term.covariate.source.label})")
        ]
        if not terms:
            raise OptionError("The model has no s() term, so it has no curve.")
        if len(found) != 1:
            labels = [term.label for term in terms]
            raise OptionError(f"Name one of the model's curves, not {name!r}: {quoted(labels)}.")
        return found[0]

    def _along(self, term: CurveTerm, grid: np.ndarray) -> Scenario:
        return term.at_level(self._typical(grid.size)).where(term.covariate, grid)

    def _heights(self, term: CurveTerm, grid: np.ndarray, part: int) -> np.ndarray:
        """Of the linear predictor; or for a varying coefficient, of its slope in `by`."""
        rows = self._along(term, grid)
        if term.by is None or not term.is_coefficient:
            return self._design(rows, part)
        step = _DIFFERENCE * (np.ptp(term.by.extent) or 1.0)
        middle = rows.values[self._variables.index(term.by)]
        low, high = (
            (0 * middle, 0 * middle + 1) if term.by.levels else (middle - step, middle + step)
        )
        below, above = (self._design(rows.where(term.by, each), part) for each in (low, high))
        return (above - below) / (high - low)[:, None]

    def _contrasts(
        self, term: CurveTerm, grid: np.ndarray, anchor: float | None, slope: bool, part: int
    ) -> np.ndarray:
        if slope:
            spline = term.curve.spline
            step = _DIFFERENCE * np.diff(spline.knots)[spline.first[spline.locate(grid)[0]]]
            step = np.maximum(step, 1e-10 * np.abs(grid))  # Knots may differ by rounding alone.
            low, high = grid - step, grid + step
            rise = self._heights(term, high, part) - self._heights(term, low, part)
            return rise / (high - low)[:, None]
        if anchor is None and term.is_coefficient:
            return self._heights(term, grid, part)
        rows = self._heights(
            term, np.append(grid, term.covariate.typical if anchor is None else anchor), part
        )
        for each in self._terms if anchor is None else ():
            if each.covariate.is_like(term.covariate) and not each.is_coefficient:
                rows[-1, self._places(part)[each.columns]] = 0.0  # It is centred already.
        return rows[:-1] - rows[-1]

    def _adjusted(
        self, term: CurveTerm, grid: np.ndarray, part: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The linear predictor at typical values, and the mean's gradient in its units."""
        rows = self._design(self._along(term, grid), part)
        link = rows @ self.estimates.values
        rows[:, self._extra_places(part)] = self._through_extras(link, part).T
        return link, rows

    def _averaged(
        self, term: CurveTerm, grid: np.ndarray, data: Any, part: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The same for the mean over the rows of `data`, by their weights."""
        family, (frame, shares) = self.fitted_family(part), self._weighted_frame(data)
        offset, levels = self.response.offset(frame), self._levels(frame)
        rows = term.at_level(Scenario.of(self._variables, self.raw, frame))
        places, extras = self._matrix_places(part), self._extra_places(part)
        means, gradients = np.empty(grid.size), np.zeros((grid.size, self.estimates.values.size))
        for place, value in enumerate(grid):
            moved = rows.where(term.covariate, value)
            matrix = self._matrix(moved.values, len(frame))
            shift, _, there = self._random_part(moved, levels, part)
            eta = matrix.times(self.estimates.values[places]) + (0.0 if offset is None else offset)
            eta += shift
            slopes = there.mean_slopes(eta) * shares
            means[place] = shares @ there.mean(eta)
            gradients[place, places] = matrix.sums(slopes[0])
            gradients[place, extras] = slopes[1:].sum(axis=1)
        is_chance = family.distribution.means[1] == 1 and not family.levels
        link = family.eta(np.minimum(means, 1 - 1e-16) if is_chance else means)
        return link, gradients / family.mean_slopes(link)[0][:, None]

    def _predicted(self, frame: Frame, *arguments: Any, **options: Any) -> Any:
        for variable in dict.fromkeys(term.covariate for term in self._terms):
            _warn_beyond(variable, variable.read(frame), "rows")
        return super()._predicted(frame, *arguments, **options)

    def _curve_sections(self) -> list[Section]:
        if not self._terms:
            return []
        curves = self.smooths.drop(columns="lam").astype({"knots": int}).dropna(axis=1, how="all")
        return [section("Curves (edf 1 is a straight line)", curves)]

    def _interacts(self, variable: Variable) -> bool:
        """Whether some term joins the variable's column with another."""
        variables, own = self.encoding.variables, set(variable.source.columns)
        products = [[variables[v] for v in block.variables] for block in self.encoding.blocks]
        products += [[term.covariate, *filter(None, [term.by])] for term in self._terms]
        read = [{name for each in product for name in each.source.columns} for product in products]
        return any(own & names and names - own for names in read)

    def _curve_caveats(self) -> list[str]:
        plain = dict.fromkeys(term.covariate for term in self._terms if term.by is None)
        return [
            f"The curve of {each.source.label} is drawn with {self.held(each)}."
            for each in plain
            if self._interacts(each)
        ]

    def _curve_plots(self) -> dict[str, Any]:
        def curve(
            term: str | None = None, reference: Any = None, scale: str = "ratio"
        ) -> list[Panel]:
            clusters = [key[0] for key in self._curve_index() if isinstance(key, tuple)] or [None]
            return [
                panels.curve(self, each, reference, scale, cluster)
                for each in self.curve_terms(term)
                for cluster in dict.fromkeys(clusters)
            ]

        return {"curve": curve} if self.curve_terms() else {}


def _warn_beyond(variable: Variable, values: np.ndarray, what: str) -> None:
    low, high = variable.extent
    beyond = np.count_nonzero((values < low) | (values > high))
    if beyond:
        ends = " to ".join(axes.spelled(each, variable.is_date) for each in variable.extent)
        message = (
            f"{beyond:,} of the {what} have {variable.source.label!r} beyond the fitted range "
            f"({ends}). The curve is extrapolated there as a straight line on the link scale."
        )
        warnings.warn(message, FlexlogitWarning, stacklevel=4 if what == "rows" else 3)
