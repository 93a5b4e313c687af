"""The result of `smooth`."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from flexlogit.design.encoding import Curve, Variable
from flexlogit.design.frame import Frame
from flexlogit.engine.families import FAMILIES, Family
from flexlogit.errors import (
    FlexlogitWarning,
    OptionError,
    check_choice,
    check_whole,
    quoted,
    require,
)
from flexlogit.methods.smooth.bands import simultaneous_multiplier
from flexlogit.report.document import Panel, Section, number, p_phrase, section
from flexlogit.results import axes
from flexlogit.results.axes import on_axis
from flexlogit.results.estimates import interval_columns, wald_table
from flexlogit.results.model import Model
from flexlogit.results.panels import smooth as panels

_ALL_BUT_STRAIGHT = 1.5  # In effective degrees of freedom.
_HEADER = pd.Index(["edf", "p_value", "p_nonlinear", "lam", "knots"])


@dataclass(frozen=True)
class SmoothSummary:
    edf: float
    p_value: float
    p_nonlinear: float
    charge: float
    lam: float


@dataclass(frozen=True)
class CurveTerm:
    curve: Curve
    level: int | None
    label: str
    columns: slice
    covariate: Variable
    by: Variable | None

    @property
    def is_coefficient(self) -> bool:
        """Whether the curve is the coefficient of another number."""
        return self.by is not None and not self.by.levels


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class SmoothModel(Model):
    """A partly linear or additive regression."""

    title = "Smooth regression"

    summaries: tuple[SmoothSummary, ...]
    band_covariance: np.ndarray
    deviance: float
    edf: float  # Of the whole model.
    dispersion: float  # The variance if gaussian; 1 for counts that are not over-dispersed.
    cov_type: str
    firth: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        width = self.encoding.width
        shapes = {self.band_covariance.shape, self.estimates.covariance.shape}
        require(shapes == {(width, width)}, "arrays differ in size")

    @cached_property
    def smooths(self) -> pd.DataFrame:
        """Each curve's effective degrees of freedom (1 is a line), tests and smoothing."""
        rows = [
            (each.edf, each.p_value, each.p_nonlinear, each.lam, term.curve.spline.knots.size)
            for each, term in zip(self.summaries, self._terms, strict=True)
        ]
        index = pd.Index([term.label for term in self._terms], name="term")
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
    ) -> pd.DataFrame:
        """A smooth term along its covariate, with its pointwise interval and simultaneous band.

        Parameters
        ----------
        term
            As in `smooths`, or just the covariate's name. Not needed if there is only one.
        reference
            The value that others are compared with. For ratios it defaults to the mean.
        scale
            "ratio": odds or rate ratios (differences if gaussian). "link": their logarithms,
            centred over the data unless there is a reference. "response": adjusted
            probabilities or means, with the other terms at their typical values.
        at, points
            The covariate's values; by default, `points` of them spread over its range.
        derivative
            The slope on the link scale instead.
        data
            With the response scale: average over these rows, instead of using typical values.
        """
        check_choice("scale", scale, ("ratio", "link", "response"))
        found, level = self._term(term), self._level(level)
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
            grid = grid if anchor is None else np.union1d(grid, [anchor])
        else:
            grid = axes.from_user(at, variable, "at")
        _warn_beyond(variable, grid if anchor is None else np.append(grid, anchor), "values")

        # The band must hold between the reported points too, and most of all between close knots.
        knots = found.curve.spline.knots
        places = np.linspace(0, knots.size - 1, min(6 * knots.size, 1200))
        fine = np.interp(places, np.arange(knots.size), knots)
        if scale == "response":
            link, rows = self._adjusted(found, grid, data)
            _, path = self._adjusted(found, fine, None)
            family: Family | None = self.family
        else:
            rows = self._contrasts(found, grid, anchor, derivative)
            path = self._contrasts(found, fine, anchor, derivative)
            link = rows @ self.estimates.values
            is_ratio = scale == "ratio" and not derivative and self.family.ratio_name
            family = FAMILIES["poisson"] if is_ratio else None  # Its mean is the exponential.
        estimates = replace(self.estimates, covariance=self.band_covariance)
        error = estimates.std_errors(rows)
        wide = simultaneous_multiplier(path, self.band_covariance, level, estimates.residual_df)
        band = interval_columns(link, error, wide, family)
        columns = interval_columns(link, error, estimates.multiplier(level), family)
        table = pd.DataFrame(columns | {"band_low": band["ci_low"], "band_high": band["ci_high"]})
        x = on_axis(grid, variable.is_date)
        table.insert(0, variable.source.label, x, allow_duplicates=True)
        return table

    def curves(self) -> pd.DataFrame:
        """Every term's default `curve` in one long table, with its covariate's values in `at`."""
        tables = {term.label: self.curve(term.label) for term in self._terms or [self._term(None)]}
        renamed = {
            label: table.set_axis(["at", *table.columns[1:]], axis=1)
            for label, table in tables.items()
        }
        return pd.concat(renamed, names=["term"]).reset_index("term").reset_index(drop=True)

    def curve_terms(self, name: str | None = None) -> list[CurveTerm]:
        """For plots: every smooth term, or the one that `name` means."""
        return list(self._terms) if name is None else [self._term(name)]

    @cached_property
    def _terms(self) -> list[CurveTerm]:
        variables = self.encoding.variables
        terms = []
        for curve, level, label, columns in self.encoding.splines():
            by = None if curve.by is None else variables[curve.by]
            terms.append(CurveTerm(curve, level, label, columns, variables[curve.covariate], by))
        return terms

    def _term(self, name: str | None) -> CurveTerm:
        found = [term for term in self._terms if name == term.label]
        found = found or [
            term
            for term in self._terms
            if name in (None, term.covariate.source.label, f"s({term.covariate.source.label})")
        ]
        if not self._terms:
            raise OptionError("The model has no s() term, so it has no curve.")
        if len(found) != 1:
            labels = [term.label for term in self._terms]
            raise OptionError(f"Name one of the model's curves, not {name!r}: {quoted(labels)}.")
        return found[0]

    def _contrasts(
        self, term: CurveTerm, grid: np.ndarray, anchor: float | None, slope: bool
    ) -> np.ndarray:
        spline = term.curve.spline
        rows = np.zeros((grid.size, self.encoding.width))
        rows[:, term.columns] = spline.basis(grid, slope)
        if slope:
            return rows
        if anchor is not None:
            rows[:, term.columns] -= spline.basis(np.array([anchor]))
        elif term.by and term.is_coefficient and term.by.source.label in self.encoding.names:
            place = self.encoding.names.index(term.by.source.label)
            rows[:, place] = 1 / self.encoding.scale[place]  # The curve is centred on this slope.
        return rows

    def _adjusted(
        self, term: CurveTerm, grid: np.ndarray, data: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """The link of the adjusted mean at each point, and its gradient."""
        given: dict[Any, Any] = {term.covariate.source: grid}
        if term.by and term.level is not None:
            given[term.by.source] = term.level
        if data is None:
            rows = self._matrix(self._typical(grid.size, given), grid.size).to_dense().T
            return rows @ self.estimates.values, rows
        family = self.family
        frame = self._frame(data, self.response.offsets, {})
        if not len(frame):
            raise OptionError("data has no complete row to average over.")
        offset, values = self.response.offset(frame), self.encoding.read(frame)
        if term.curve.by is not None and term.level is not None:
            values[term.curve.by] = np.full(len(frame), term.level, dtype=np.int32)
        means, rows = np.empty(grid.size), np.empty((grid.size, self.encoding.width))
        for place, value in enumerate(grid):
            values[term.curve.covariate] = np.full(len(frame), value)
            matrix = self._matrix(values, len(frame))
            eta = matrix.times(self.estimates.values)
            mean = family.mean(eta if offset is None else eta + offset)
            slope = family.unit_variance(mean) / len(frame)
            means[place], rows[place] = mean.mean(), matrix.cross(slope, slope)[1]
        return family.link(means), rows / family.unit_variance(means)[:, None]

    def _predicted(self, frame: Frame, *arguments: Any, **options: Any) -> Any:
        for variable in dict.fromkeys(term.covariate for term in self._terms):
            _warn_beyond(variable, variable.read(frame), "rows")
        return super()._predicted(frame, *arguments, **options)

    def _coefficient_table(self) -> pd.DataFrame:
        contrasts, names = self._linear_contrasts()
        padded = np.zeros((len(names), self.encoding.width))
        padded[:, : len(names)] = contrasts
        return wald_table(self.estimates, padded, pd.Index(names, name="term"), self.about.level)

    def _finding(self) -> list[str]:
        if not self._terms:
            return ["With no s() term, this is the ordinary regression."]
        sentences = []
        for term, each in list(zip(self._terms, self.summaries, strict=True))[: panels.MOST_SHOWN]:
            name = term.covariate.source.label
            if term.by and term.level is not None:
                name += f" where {term.by.source.label} is {term.by.levels[term.level]}"
            elif term.by:
                name = f"{term.by.source.label} along {name}"
            if np.isnan(each.p_value):
                sentences.append(f"The effect of {name} cannot be tested: see the notes.")
            elif each.p_nonlinear < 0.05:
                is_flattened = each.edf < _ALL_BUT_STRAIGHT
                sentences.append(
                    f"The effect of {name} is curved "
                    f"({p_phrase(each.p_nonlinear)} against a straight line)"
                    f"{', in detail that the chosen smoothing leaves out' * is_flattened}."
                )
            elif each.p_value < 0.05:
                sentences.append(
                    f"There is an effect of {name} ({p_phrase(each.p_value)}), and a straight line "
                    f"may be enough for it ({p_phrase(each.p_nonlinear)})."
                )
            else:
                sentences.append(f"There is no clear effect of {name} ({p_phrase(each.p_value)}).")
        return sentences

    def _sections(self) -> list[Section]:
        sections = []
        if self._terms:
            curves = self.smooths.drop(columns="lam").astype({"knots": int})
            sections.append(section("Curves (edf 1 is a straight line)", curves))
        fit = [
            f"{self.loglik:.2f}",
            number(self.deviance, 5),
            number(self.edf),
            number(self.dispersion),
        ]
        scale = "variance" if self.family.name == "gaussian" else "dispersion"
        closing = Section("Fit", ["log-likelihood", "deviance", "edf", scale], [fit], labels=0)
        return [*sections, self._coefficient_section(), closing]

    def _method(self) -> str:
        text = f"We fitted a {self.family.name} regression with its canonical link"
        if self._terms:
            text += (
                ", with penalised B-splines for the smooth terms. Unless fixed in the formula, "
                "their smoothing was chosen by restricted maximum likelihood, and each was tested "
                "by its restricted likelihood ratio, with a capped charge for roughness and a null "
                "distribution that allows for that choice"
            )
        text += ", using Firth's penalty." if self.firth else "."
        if self.cov_type != "model":
            kind = "cluster-robust" if self.cov_type == "cluster" else "robust"
            return f"{text} Standard errors are {kind}."
        if self.dispersion != 1 and self.family.name != "gaussian":
            return f"{text} Standard errors allow for a dispersion of {number(self.dispersion)}."
        return text

    def _fields(self) -> dict[str, Any]:
        fit = self._attributes("loglik", "deviance", "edf", "dispersion", "event")
        return fit | self._attributes("coefficients", "smooths")

    def _plots(self) -> dict[str, Callable[..., list[Panel]]]:
        if not self._terms:
            return self._checks()
        return {"curve": partial(panels.curves, self), **self._checks()}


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
