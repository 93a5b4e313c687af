"""A fitted model's curves, each taken from its predictions along the curve's covariate."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from flexlogit.design.encoding import Variable
from flexlogit.design.frame import Frame
from flexlogit.design.scenario import Scenario
from flexlogit.engine.algebra import symmetric
from flexlogit.errors import (
    FlexlogitWarning,
    OptionError,
    quoted,
    require,
)
from flexlogit.inference.bands import Correction
from flexlogit.inference.curves import CurveSummary
from flexlogit.inference.derived import Derived
from flexlogit.report.document import Section, section
from flexlogit.results import axes
from flexlogit.results.model import Model

_HEADER = pd.Index(["edf", "p_value", "p_nonlinear", "lam", "knots"])
_DIFFERENCE = 2e-3  # Of the distance between knots.
_NEAR = 0.1  # Of the distance between the 1st and 99th percentiles.
# Whether a figure is corrected for the smoothing's bias, and how much of the doubt in the smoothing
# is added to its variance. A corrected curve depends less on that: see docs/methods/curves.md.
_KINDS = {"plain": (False, 0.0), "curve": (False, 1.0), "band": (True, 0.5), "test": (True, 0.0)}
_KINDS["unclear band"] = True, 1.0  # What REML may have flattened, no correction restores.
_CLEARLY_CURVED = 0.001


@dataclass(frozen=True, eq=False)
class CurveTerm:
    label: str
    covariate: Variable
    knots: np.ndarray  # Between which it bends little.
    by: Variable | None = None
    level: int | None = None
    columns: slice = slice(0)
    corners: tuple[float, ...] = ()  # Where it must be drawn, besides its even points.
    partner: Variable | None = None  # With one, it is a surface's interaction, and no curve.
    is_cyclic: bool = False

    @property
    def is_coefficient(self) -> bool:
        """Whether the curve is the coefficient of another number, or of a second level."""
        return self.by is not None and self.level is None

    @property
    def has_line(self) -> bool:
        """Whether a straight line in the covariate is a special case of it."""
        return not (self.by or self.partner or self.is_cyclic)

    def straddled(self, grid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Values just below and above each, for a slope."""
        cells = np.clip(np.searchsorted(self.knots, grid, "right") - 1, 0, self.knots.size - 2)
        # Knots may differ by rounding alone.
        step = np.maximum(_DIFFERENCE * np.diff(self.knots)[cells], 1e-10 * np.abs(grid))
        return grid - step, grid + step

    def at_level(self, rows: Scenario) -> Scenario:
        return rows.where(self.by, self.level) if self.by and self.level is not None else rows


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class CurvedModel(Model):
    summaries: tuple[CurveSummary, ...]
    # What estimating the smoothing adds to the covariance; empty for nothing.
    smoothing_variance: np.ndarray
    correction: Correction  # Empty for none.

    def __post_init__(self) -> None:
        super().__post_init__()
        shapes, size = {self.estimates.covariance.shape, (0, 0)}, self.correction.shift.size
        is_square = self.correction.variance.shape == (size, size)
        is_fitting = {self.smoothing_variance.shape, (size, size)} <= shapes
        require(is_square and is_fitting, "arrays differ in size")

    @cached_property
    def smooths(self) -> pd.DataFrame:
        """Each curve's effective degrees of freedom (1 is a line), tests and smoothing."""
        index = self._curve_index()
        terms = self._terms * (len(index) // max(len(self._terms), 1))
        rows = [
            (each.edf, each.p_value, each.p_nonlinear, each.lam, term.knots.size)
            for each, term in zip(self.summaries, terms, strict=True)
        ]
        return pd.DataFrame(np.reshape(rows, (-1, 5)), index, _HEADER.view(), copy=False)

    def mapped(
        self, change: np.ndarray, shift: np.ndarray, variance: np.ndarray, **fields: Any
    ) -> Self:
        """With other estimates: see `Estimates.mapped`."""
        if self.smoothing_variance.size:
            doubt, excess = (
                symmetric(change @ each @ change.T)
                for each in (self.smoothing_variance, self.correction.variance)
            )
            fields["smoothing_variance"] = doubt
            fields["correction"] = Correction(change @ self.correction.shift, excess)
        return replace(self, estimates=self.estimates.mapped(change, shift, variance), **fields)

    def derived(self, values: np.ndarray, gradients: np.ndarray, kind: str) -> Derived:
        """Figures of one of the `_KINDS`."""
        is_corrected, doubt = _KINDS[kind]
        covariance, correction = self.estimates.covariance, self.correction
        if is_corrected and correction.shift.size:
            values, covariance = (
                values + gradients @ correction.shift,
                covariance + correction.variance,
            )
        elif is_corrected:
            doubt = 1.0
        if doubt and self.smoothing_variance.size:
            covariance = covariance + doubt * self.smoothing_variance
        return Derived.of(replace(self.estimates, covariance=covariance), gradients, values)

    def band_kind(self, variable: Variable, part: int) -> str:
        pairs = zip(self._terms, self.summaries[part * len(self._terms) :], strict=False)
        own = (
            each for term, each in pairs if term.covariate.source.columns == variable.source.columns
        )
        return "band" if all(each.p_nonlinear < _CLEARLY_CURVED for each in own) else "unclear band"

    def curve_terms(self, name: str | None = None) -> list[CurveTerm]:
        """For plots: every smooth term, or the one that `name` means."""
        if name is not None:
            return [self._term(name)]
        return [each for each in self._own_terms + self._terms if not each.partner]

    def _curve_index(self) -> pd.Index:
        return pd.Index([term.label for term in self._terms], name="term")

    @cached_property
    def _terms(self) -> list[CurveTerm]:
        variables = self.encoding.variables
        terms = []
        for curve, level, label, columns in self.encoding.splines():
            by = None if curve.by is None else variables[curve.by]
            covariate = variables[curve.covariate]
            partner, spline = (
                None if curve.partner is None else variables[curve.partner],
                curve.spline,
            )
            terms.append(
                CurveTerm(
                    label,
                    covariate,
                    spline.knots,
                    by,
                    level,
                    columns,
                    (),
                    partner,
                    spline.is_cyclic,
                )
            )
        return terms

    @cached_property
    def _own_terms(self) -> list[CurveTerm]:
        """Curves that are not splines."""
        return []

    def bends(self, variable: Variable) -> list[tuple[float, float, float]]:
        """Any thresholds along the variable, each with its interval."""
        return []

    def _own_tests(self) -> dict[str, tuple[float, float]]:
        """The degrees of freedom and the p-value of terms that the formula does not have."""
        return {}

    def _term(self, name: str | None) -> CurveTerm:
        """In its column's own units, unless `name` is the expression that the curve is of."""
        terms = self.curve_terms()
        found = [term for term in terms if name == term.label]
        found = found or [
            term
            for term in (terms if name else self._own_terms or terms)
            if name in (None, *_names(term.covariate))
        ]
        found = [each for each in found if each.by is None] * bool(name) or found
        found = [each for each in found if not each.is_cyclic] * bool(name) or found
        if not found and (column := self._lone_column(name)):
            return CurveTerm(column.source.label, column, self._even_knots(column))
        if len(found) != 1:
            labels = [term.label for term in terms] or list(self._typical(1).described)
            raise OptionError(f"Name one of the model's curves, not {name!r}: {quoted(labels)}.")
        (term,), columns = found, set(found[0].covariate.source.columns)
        column = self._typical(1).described.get(columns.pop())
        is_named = (
            name or term.label
        ) == term.covariate.source.label or term.covariate.source.column
        if is_named or columns or column is None or column.levels:
            return term
        return replace(term, covariate=column, knots=self._even_knots(column), corners=())

    def _lone_column(self, name: str | None) -> Variable | None:
        """Any column of numbers has a curve, if only a straight one."""
        numbers = [each for each in self._typical(1).described.values() if not each.levels]
        if name is None:
            return numbers[0] if len(numbers) == 1 else None
        found = self.variable_named(name)
        return None if found.levels else found

    def _even_knots(self, variable: Variable) -> np.ndarray:
        bulk = self.bulk(variable)
        corners = np.unique([*variable.extent, *(bulk[:5] if bulk else ())])
        return np.interp(np.linspace(0, corners.size - 1, 49), range(corners.size), corners)

    def shown_range(self, variable: Variable) -> tuple[float, float]:
        """All but the thin tails: an end beyond the 1st or 99th percentile stays only if near."""
        bulk, (low, high) = self.bulk(variable), variable.extent
        if bulk is None or bulk.low == bulk.high:
            return low, high
        near = _NEAR * (bulk.high - bulk.low)
        return (
            low if bulk.low - low < near else bulk.low,
            high if high - bulk.high < near else bulk.high,
        )

    def _along(self, term: CurveTerm, grid: np.ndarray) -> Scenario:
        return term.at_level(self._typical(grid.size)).where(term.covariate, grid)

    def _design_along(self, term: CurveTerm, grid: np.ndarray, part: int) -> np.ndarray:
        """A cycle and a trend in one column are shown apart, each with the other at its mean."""
        rows, places = self._design(self._along(term, grid), part), self._places(part)
        if term.is_cyclic:
            own = rows[:, places[term.columns]]
            rows[:] = self._design(self._along(term, np.full(1, term.covariate.typical)), part)
        if term.is_cyclic or term.label != term.covariate.source.label:
            rows[:, places[self.encoding.cycles(term.covariate)]] = 0.0
        if term.is_cyclic:
            rows[:, places[term.columns]] = own
        return rows

    def _heights(self, term: CurveTerm, grid: np.ndarray, part: int) -> np.ndarray:
        """Of the linear predictor; or for a varying coefficient, of its slope in `by`."""
        if term.by is None or not term.is_coefficient:
            return self._design_along(term, grid, part)
        rows = self._along(term, grid)
        step = 1e-6 * (np.ptp(term.by.extent) or 1.0)  # Short, as other terms may bend in it.
        middle = rows.values[self._variables.index(term.by)]
        low, high = (
            (0 * middle, 0 * middle + 1) if term.by.levels else (middle - step, middle + step)
        )
        below, above = (self._design(rows.where(term.by, each), part) for each in (low, high))
        return (above - below) / (high - low)[:, None]

    def _contrasts(
        self, term: CurveTerm, grid: np.ndarray, anchor: float | None, part: int
    ) -> np.ndarray:
        if anchor is None and term.is_coefficient:
            return self._heights(term, grid, part)
        rows = self._heights(
            term, np.append(grid, term.covariate.typical if anchor is None else anchor), part
        )
        for each in self._terms if anchor is None else ():
            if each.covariate.source.columns == term.covariate.source.columns and not (
                each.is_coefficient or each.partner
            ):
                rows[-1, self._places(part)[each.columns]] = 0.0  # It is centred already.
        return rows[:-1] - rows[-1]

    def _adjusted(
        self, term: CurveTerm, grid: np.ndarray, part: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The linear predictor at typical values, and the mean's gradient in its units."""
        rows = self._design_along(term, grid, part)
        link = rows @ self.estimates.values
        rows[:, self._extra_places(part)] = self._through_extras(link, part).T
        return link, rows

    def _averaged(
        self, term: CurveTerm, grid: np.ndarray, data: Any, part: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The same for the mean over the rows of `data`, by their weights."""
        family, (frame, shares) = self.fitted_family(part), self._weighted_frame(data)
        rows = term.at_level(Scenario.of(self._variables, self.raw, frame))
        offset, whole = self.response.offset(frame), (np.zeros(len(frame), dtype=np.int64), 1)
        offset = np.zeros(len(frame)) if offset is None else offset
        found = (
            self._sums(rows.where(term.covariate, value), offset, shares, whole, part, False)
            for value in grid
        )
        means, gradients = map(np.concatenate, zip(*found, strict=True))
        is_chance = family.distribution.means[1] == 1 and not family.levels
        link = family.eta(np.minimum(means, 1 - 1e-16) if is_chance else means)
        return link, gradients / family.mean_slopes(link)[0][:, None]

    def _predicted(self, frame: Frame, *arguments: Any, **options: Any) -> Any:
        for variable in dict.fromkeys(t.covariate for t in self._terms if not t.is_cyclic):
            warn_beyond(variable, variable.read(frame), "rows")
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
        products += [
            [term.covariate, *filter(None, [term.by, term.partner])] for term in self._terms
        ]
        read = [{name for each in product for name in each.source.columns} for product in products]
        return any(own & names and names - own for names in read)

    def _curve_caveats(self) -> list[str]:
        plain = dict.fromkeys(term.covariate for term in self._terms if term.by is None)
        return [
            f"The curve of {each.source.label} is drawn with {self.held(each)}."
            for each in plain
            if self._interacts(each)
        ]


def _names(variable: Variable) -> set[str]:
    source = variable.source
    return {source.label, f"s({source.label})", *source.columns * (len(set(source.columns)) == 1)}


def warn_beyond(variable: Variable, values: np.ndarray, what: str) -> None:
    low, high = variable.extent
    beyond = np.count_nonzero((values < low) | (values > high))
    if beyond:
        ends = " to ".join(axes.spelled(each, variable.is_date) for each in variable.extent)
        message = (
            f"{beyond:,} of the {what} have {variable.source.label!r} beyond the fitted range "
            f"({ends}). The curve is extrapolated there as a straight line on the link scale."
        )
        warnings.warn(message, FlexlogitWarning, stacklevel=4)
