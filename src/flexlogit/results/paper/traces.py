"""A model along one column, with its intervals and its band."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from flexlogit.design.encoding import Variable
from flexlogit.errors import OptionError, check_choice, check_whole
from flexlogit.inference.bands import simultaneous_multiplier
from flexlogit.inference.derived import Derived
from flexlogit.results import axes
from flexlogit.results.curves import CurvedModel, CurveTerm, warn_beyond
from flexlogit.results.estimates import exponentiated
from flexlogit.results.paper.effects import Members

Figures = tuple[np.ndarray, np.ndarray]  # Values, and their gradients in the estimates.
_SEARCHED, _DRAWS = 200, 2_000
_SIDES = np.array([[-1.0], [1.0]])


@dataclass(frozen=True, eq=False)
class Trace:
    members: Members
    name: str | None
    scale: str = "ratio"
    cluster: int | None = None
    anchor: float | None = None
    is_slope: bool = False
    data: Any = None
    between: tuple[Variable, int, int] | None = None  # A factor, a baseline and another level.

    def __post_init__(self) -> None:
        check_choice("scale", self.scale, ("ratio", "link", "response"))
        if self.data is not None and self.scale != "response":
            raise OptionError("data is only for scale='response'.")

    @property
    def lead(self) -> CurvedModel:
        return self.members[0]

    @cached_property
    def terms(self) -> list[CurveTerm]:
        if self.between is None:
            return [model._term(self.name) for model in self.members]
        columns = [model.variable_named(self.name or "") for model in self.members]
        return [
            CurveTerm(each.source.label, each, model._even_knots(each), self.between[0])
            for model, each in zip(self.members, columns, strict=True)
        ]

    @property
    def variable(self) -> Variable:
        return self.terms[0].covariate

    @property
    def _is_linked(self) -> bool:
        """Whether the figures are the link of a mean."""
        return self.scale == "response" and not self.is_slope and self.between is None

    @property
    def is_ratio(self) -> bool:
        return self.scale == "ratio" and not self.is_slope and bool(self.lead.family.ratio_name)

    def against(self, reference: Any) -> Trace:
        """With its anchor at a value, at the "median", "mean", "nadir" or "peak", or at what a
        mapping gives for its column.
        """
        variable, lead = self.variable, self.lead
        if isinstance(reference, Mapping):
            for name in reference:
                lead.variable_named(name)
            reference = reference.get(variable.source.label)
        if reference is None:
            if self.scale != "ratio" or self.terms[0].is_coefficient:
                return self
            reference = "median"
        if self.scale == "response":
            raise OptionError("Adjusted values have no reference. Use scale='ratio' or 'link'.")
        bulk = lead.bulk(variable)
        match reference:
            case "median" | "mean":
                anchor = bulk.median if bulk and reference == "median" else variable.typical
            case "nadir" | "peak":
                anchor = self.lowest(1 if reference == "nadir" else -1)
            case _:
                anchor = float(axes.from_user(reference, variable, "reference")[0])
        return replace(self, anchor=anchor)

    def _means(self, model: CurvedModel, term: CurveTerm, grid: np.ndarray) -> Figures:
        (link, gradients), part = self._links(model, term, grid), model._part(self.cluster)
        family = self._family(model, term, grid, part)
        return family.mean(link), gradients * family.mean_slopes(link)[0][:, None]

    def _links(self, model: CurvedModel, term: CurveTerm, grid: np.ndarray) -> Figures:
        part = model._part(self.cluster)
        if self.data is None:
            return model._adjusted(term, grid, part)
        return model._averaged(term, grid, self.data, part)

    def _family(self, model: CurvedModel, term: CurveTerm, grid: np.ndarray, part: int) -> Any:
        if self.data is None:
            return model._random_part(model._along(term, grid), None, part).family
        return model.fitted_family(part)

    def _heights(self, model: CurvedModel, term: CurveTerm, grid: np.ndarray) -> Figures:
        if self._is_linked:
            return self._links(model, term, grid)
        if self.between is None:
            return self._plain_heights(model, term, grid)
        low, high = (
            self._plain_heights(model, replace(term, level=each), grid) for each in self.between[1:]
        )
        return high[0] - low[0], high[1] - low[1]

    def _plain_heights(self, model: CurvedModel, term: CurveTerm, grid: np.ndarray) -> Figures:
        if self.scale == "response":
            return self._means(model, term, grid)
        part = model._part(self.cluster)
        if self.is_slope or (self.between and self.anchor is None):
            rows = model._heights(term, grid, part)
        else:
            rows = model._contrasts(term, grid, self.anchor, part)
        return rows @ model.estimates.values, rows

    def _figures(self, model: CurvedModel, term: CurveTerm, grid: np.ndarray) -> Figures:
        if not self.is_slope:
            return self._heights(model, term, grid)
        low, high = term.straddled(grid)
        below, above = self._heights(model, term, low), self._heights(model, term, high)
        return (above[0] - below[0]) / (high - low), (above[1] - below[1]) / (high - low)[:, None]

    def derived(self, grid: np.ndarray, *kinds: str) -> list[Derived]:
        """Under each of these of the models' covariances."""
        pairs = zip(self.members, self.terms, strict=True)
        found = [(model, self._figures(model, term, grid)) for model, term in pairs]
        return [Derived.pooled([m.derived(*own, kind) for m, own in found]) for kind in kinds]

    def pointwise(self, grid: np.ndarray, level: float) -> dict[str, np.ndarray]:
        (found,) = self.derived(grid, self._kind)
        return self._columns(grid, found, {"ci": self._interval(found, level)})

    @property
    def _kind(self) -> str:
        """Adjusted values are predictions, and have the same intervals."""
        return "plain" if self._is_linked else "curve"

    @staticmethod
    def _interval(found: Derived, level: float) -> np.ndarray:
        margins = found.sources[0].multiplier(level) * found.std_errors
        return found.values + _SIDES * (found.margins(level) if len(found.sources) > 1 else margins)

    def _columns(
        self, grid: np.ndarray, found: Derived, ends: dict[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        columns = {"estimate": found.values, "std_error": found.std_errors}
        for name, (low, high) in ends.items():
            columns |= {f"{name}_low": low, f"{name}_high": high}
        if not self._is_linked:
            return columns
        families = [
            self._family(model, term, grid, model._part(self.cluster))
            for model, term in zip(self.members, self.terms, strict=True)
        ]
        slope = np.mean([each.mean_slopes(found.values)[0] for each in families], axis=0)
        return {
            name: np.mean([each.mean(values) for each in families], axis=0)
            for name, values in columns.items()
        } | {"std_error": slope * found.std_errors}

    def grid(self, ends: tuple[float, float], points: int) -> np.ndarray:
        bulk = self.lead.shown_range(self.variable)
        grid = axes.spread_over(ends, bulk, check_whole("points", points, 2, 100_000))
        more = [*self.terms[0].corners * (not self.is_slope), self.anchor]
        inside = [each for each in more if each is not None and ends[0] <= each <= ends[1]]
        return np.union1d(grid, np.array(inside, dtype=float))

    def ends(self, given: Any) -> tuple[float, float]:
        if given is None:
            return self.variable.extent
        values = axes.from_user(given, self.variable, "range")
        if values.size != 2 or not values[0] < values[1]:
            raise OptionError("range takes a lower value and then a higher one.")
        return values[0], values[1]

    def user(self, value: float) -> Any:
        return axes.to_user(value, self.variable.is_date)

    def shown(self, given: Any) -> Any:
        """The range of a plot, as a user would give it."""
        if given is not None:
            return given
        if (term := self.terms[0]).is_cyclic and np.ptp(self.variable.extent) > np.ptp(term.knots):
            middle = self.variable.typical if self.anchor is None else self.anchor
            return [self.user(middle + side * np.ptp(term.knots)) for side in (-0.5, 0.5)]
        places = [*self.lead.shown_range(self.variable), *self.terms[0].corners, self.anchor]
        return [self.user(each(x for x in places if x is not None)) for each in (min, max)]

    def table(self, at: Any, points: int, ends: tuple[float, float], level: float) -> pd.DataFrame:
        variable, knots = self.variable, self.terms[0].knots
        grid = self.grid(ends, points) if at is None else axes.from_user(at, variable, "at")
        if not self.terms[0].is_cyclic:
            warn_beyond(
                variable, np.append(grid, [self.anchor] * (self.anchor is not None)), "values"
            )
        # The band must hold between the reported points too, and most of all between close knots.
        knots = knots + (ends[0] - knots[0]) * self.terms[0].is_cyclic  # One cycle has it all.
        places = np.linspace(0, knots.size - 1, min(6 * knots.size, 1200))
        path = np.unique(np.clip(np.interp(places, np.arange(knots.size), knots), *ends))
        kind = self.lead.band_kind(variable, self.lead._part(self.cluster))
        (along,) = replace(self, data=None).derived(path, kind)
        multiplier = simultaneous_multiplier(along, level)
        found, corrected = self.derived(grid, self._kind, kind)
        interval = self._interval(found, level)
        band = corrected.values + _SIDES * multiplier * corrected.std_errors
        band = _SIDES * np.maximum(_SIDES * band, _SIDES * interval)
        table = pd.DataFrame(self._columns(grid, found, {"ci": interval, "band": band}))
        table = exponentiated(table) if self.is_ratio else table
        x = axes.on_axis(grid, variable.is_date)
        table.insert(0, variable.source.label, x, allow_duplicates=True)
        return table

    @cached_property
    def _searched(self) -> tuple[np.ndarray, Derived]:
        """A thin tail may dip lowest by chance, so the search keeps to the range that is drawn."""
        grid = self.grid(self.lead.shown_range(self.variable), _SEARCHED)
        return grid, Trace(self.members, self.name, "link", self.cluster).derived(grid, "curve")[0]

    def lowest(self, sign: int) -> float:
        """Where `sign` times the curve is least."""
        (grid, found), trace = self._searched, Trace(self.members, self.name, "link", self.cluster)
        best = int(np.argmin(sign * found.values))
        if best in (0, grid.size - 1):
            return float(grid[best])
        fine = np.union1d(np.linspace(grid[best - 1], grid[best + 1], 101), grid[best])
        return float(fine[np.argmin(sign * trace.derived(fine, "curve")[0].values)])

    def drawn_lowest(self, sign: int) -> np.ndarray:
        """The same for fixed draws from the curve's posterior, with infinity for an end."""
        grid, found = self._searched
        values, vectors = np.linalg.eigh(np.nan_to_num(found.covariance))
        vectors *= np.sign(
            np.linspace(1, 2, grid.size) ** 3 @ vectors
        )  # Their signs are arbitrary.
        root = (vectors * np.sqrt(np.maximum(values, 0.0)))[:, ::-1][:, :60]
        rng, df = np.random.default_rng(0), min(found.sources[0].residual_df, 1e6)
        normal = rng.normal(size=(_DRAWS, root.shape[1]))
        noise = normal / np.sqrt(rng.chisquare(df, (_DRAWS, 1)) / df) @ root.T
        best = np.argmin(sign * found.values + np.vstack([noise, -noise]), axis=1)
        return np.concatenate([[-np.inf], grid[1:-1], [np.inf]])[best]
