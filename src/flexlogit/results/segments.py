"""A regression in segments: its columns, each segment's level or slope, and their tables."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pandas as pd

from flexlogit.design.encoding import Encoding, Variable
from flexlogit.design.scenario import Scenario
from flexlogit.design.syntax import Call, parse_expression
from flexlogit.engine.matrix import Matrix
from flexlogit.errors import OptionError, require
from flexlogit.methods.change.estimation import Rival
from flexlogit.methods.change.intervals import KINK_MARGIN
from flexlogit.methods.change.shapes import SHAPES, STEP, Change, Shape
from flexlogit.results.axes import DAYS_A_YEAR, on_axis
from flexlogit.results.breaks import Axis, Break
from flexlogit.results.estimates import COLUMNS, wald_table
from flexlogit.results.regression import Regression
from flexlogit.results.sql import Writer, literal

_BEYOND_DOUBT = 0.001  # A search's p-value below this may be only as small as sampling can show.


def slope_of(encoding: Encoding, pair: Scenario, variable: Variable, value: float) -> np.ndarray:
    """Of each of the encoding's columns in the variable, by a central difference on two rows.

    A trend leaves out any cycle.
    """

    def between(low: float, high: float) -> np.ndarray:
        values = pair.where(variable, np.array([low, high])).values[: len(encoding.variables)]
        return encoding.matrix(values, slice(None), 2).to_dense()

    wide = 1e-5 * np.ptp(variable.extent)
    step = min(wide, 1e-4 * abs(value) or np.inf)  # A logarithm bends ever faster toward zero.
    columns = between(value - step, value + step)
    slopes = np.diff(columns)[:, 0] / ((value + step) - (value - step))
    if step < 1e-3 * wide:  # Other columns' differences are then lost in rounding.
        is_lost = np.abs(slopes * step) < 1e-9 * np.abs(columns).max(axis=1)
        ahead = 1e-2 * wide
        slopes[is_lost] = np.diff(between(value, value + ahead))[is_lost, 0] / ahead
    return ~encoding.cycles(variable) * slopes


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class SegmentedModel(Regression):
    """Its estimates are the steps of the kinks that are `moved`, each break's, and the rest."""

    axis: Axis
    shape: str
    unit: float  # The changes' own columns are in these units of the variable.
    found: tuple[Break, ...]
    moved: tuple[int, ...]
    rivals: tuple[Rival, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = {rival.estimates.values.size + len(self.moved) for rival in self.rivals}
        require(sizes <= {self.estimates.values.size}, "arrays differ in size")
        is_known = set(self.moved) <= set(range(len(self.found)))
        groups = set(range(len(self.axis.by.levels))) if self.axis.by else {None}
        require(
            is_known and {each.group for each in self.found} == groups, "a threshold is unknown"
        )

    @property
    def variable(self) -> Variable:
        return self.axis.variable

    def mapped(
        self, change: np.ndarray, shift: np.ndarray, variance: np.ndarray, **fields: Any
    ) -> Self:
        own = slice(len(self.moved), None)
        arguments = change[own, own], shift[own], variance[own, own]
        rivals = (
            replace(each, estimates=each.estimates.mapped(*arguments)) for each in self.rivals
        )
        return super().mapped(change, shift, variance, rivals=tuple(rivals), **fields)

    @property
    def _shape(self) -> Shape:
        return SHAPES[self.shape]

    @cached_property
    def _order(self) -> list[int]:
        """The breaks by group, and then in rising order."""
        keys = [(each.group or 0, each.location) for each in self.found]
        return sorted(range(len(keys)), key=keys.__getitem__)

    @property
    def _groups(self) -> list[int | None]:
        return list(dict.fromkeys(self.found[place].group for place in self._order))

    def _own(self, group: int | None) -> list[int]:
        return [place for place in self._order if self.found[place].group == group]

    def _column(self, place: int) -> int:
        """A break's last: that of its bend, if it has one."""
        return len(self.moved) + (place + 1) * self._shape.changes - 1

    @cached_property
    def _strongest(self) -> int:
        """The one whose profile falls furthest; among known ones, that of the least p-value."""
        sizes = [
            np.ptp(each.heights) / each.cutoff if each.cutoff else -each.p_value
            for each in self.found
        ]
        return int(np.argmax(sizes))

    def _in_group(self, rows: Scenario, group: int | None) -> Scenario:
        return rows.where(self.axis.by, group) if self.axis.by and group is not None else rows

    def _segment(self, group: int | None, number: int, value: float) -> np.ndarray:
        """The contrast for the level or slope of a group's segment, taken at this value."""
        shape, row, own = self._shape, np.zeros(self.estimates.values.size), self._own(group)

        def figure(rows: Scenario) -> np.ndarray:
            if shape.bends:
                return slope_of(self.encoding, rows, self.variable, value)
            values = rows.where(self.variable, value).values[: len(self.encoding.variables)]
            level = self.encoding.matrix(values, slice(None), 2).to_dense()[:, 0]
            return ~self.encoding.cycles(self.variable) * level

        row[self._places(0)] = self.axis.of_effect(self._in_group(self._typical(2), group), figure)
        for place in own[number:] if shape.mirrored else own[:number]:
            row[self._column(place)] = 1 / self.axis.spread / (self.unit if shape.bends else 1.0)
        return row

    def _sides(self, place: int) -> np.ndarray:
        """The contrasts right below a break and right above it."""
        own = self.found[place]
        number = self._own(own.group).index(place)
        return np.array([self._segment(own.group, number + each, own.location) for each in (0, 1)])

    @cached_property
    def effects(self) -> pd.DataFrame:
        """Below the strongest threshold, above it, and their difference, on the link scale.

        For a step these are levels, and otherwise slopes: at the threshold, with other columns
        at their `typical` values.
        """
        below, above = self._sides(self._strongest)
        index = pd.Index(["below", "above", "difference"], name="effect")
        return self._with_ratios(self._table(np.array([below, above, above - below]), index))

    @cached_property
    def segments(self) -> pd.DataFrame:
        """Each segment's `start` and `end`, and its level or its slope, taken at its middle."""
        keys, spans, contrasts = [], [], []
        for group in self._groups:
            for number, span in enumerate(pairwise(self._edges(group))):
                keys.append((group, number + 1))
                spans.append(span)
                contrasts.append(self._segment(group, number, sum(span) / 2))
        table = self._table(np.array(contrasts), self._keyed(keys, "segment"))
        table = self._with_percentages(self._with_ratios(table))
        for name, values in zip(("end", "start"), np.array(spans).T[::-1], strict=True):
            table.insert(0, name, on_axis(values, self.variable.is_date))
        return table

    @cached_property
    def average_slope(self) -> pd.DataFrame:
        """Over the whole range, with each segment weighted by its length."""
        if not self._shape.bends:
            raise OptionError("A model of steps has levels, and no slope to average.")
        contrasts, extent = [], np.array(self.variable.extent)
        for group in self._groups:
            rows = self._in_group(self._typical(2), group).where(self.variable, extent)
            low, high = self.axis.of_effect(rows, lambda each: self._design(each, 0))
            contrasts.append((high - low) / np.ptp(extent))
            contrasts[-1][self._places(0)[self.encoding.cycles(self.variable)]] = 0.0
            if self._shape.jumps:
                contrasts[-1][[self._column(place) - 1 for place in self._own(group)]] = 0.0
        index = self._keyed([(group, "average") for group in self._groups], "segment")
        margin = KINK_MARGIN if self.moved else 1.0  # As for the locations' own intervals.
        estimates = replace(self.estimates, covariance=margin * self.estimates.covariance)
        table = wald_table(estimates, np.array(contrasts), index, self.about.level)
        return self._with_percentages(self._with_ratios(table))

    def _edges(self, group: int | None) -> list[float]:
        low, high = self.variable.extent
        return [low, *(self.found[place].location for place in self._own(group)), high]

    def _keyed(self, keys: Sequence[tuple[int | None, object]], name: str) -> pd.Index:
        by = self.axis.by
        if by is None:
            return pd.Index([key for _, key in keys], name=name)
        labelled = [(by.levels[group or 0], key) for group, key in keys]
        return pd.MultiIndex.from_tuples(labelled, names=["group", name])

    def _with_ratios(self, table: pd.DataFrame) -> pd.DataFrame:
        if self.family.ratio_name is None:
            return table
        cells = table.to_numpy()
        with np.errstate(over="ignore"):
            cells = np.hstack([cells, np.exp(cells[:, [0, 2, 3]])])
        return pd.DataFrame(cells, table.index, [*COLUMNS, "ratio", "ratio_low", "ratio_high"])

    @property
    def _has_percentages(self) -> bool:
        """Whether the slopes are those of a logarithm of the outcome."""
        node = parse_expression(self.response.outcome.source)
        is_logged = isinstance(node, Call) and node.function in ("log", "np.log")
        has_logs = self.family.link_name == ("identity" if is_logged else "log")
        return has_logs and self._shape.bends and not self.axis.effect_of

    def _with_percentages(self, table: pd.DataFrame) -> pd.DataFrame:
        """For each unit of the variable; or for dates, each year."""
        if not self._has_percentages:
            return table
        slopes = table[["estimate", "ci_low", "ci_high"]].to_numpy()
        with np.errstate(over="ignore"):
            changes = 100 * np.expm1(slopes * (DAYS_A_YEAR if self.variable.is_date else 1.0))
        names = "percent_change", "percent_low", "percent_high"
        return table.assign(**dict(zip(names, changes.T, strict=True)))

    def _table(self, contrasts: np.ndarray, index: pd.Index) -> pd.DataFrame:
        """Each row's standard error, interval and p-value tell one story.

        The interval is the profile likelihood's, in which a rival spends part of the allowance on
        its location. A row that exists only if there is a change is no surer than the search.
        """
        level, steps = self.about.level, len(self.moved)
        cells = wald_table(self.estimates, contrasts, index, level).to_numpy(copy=True)
        if steps > 1 and not self.axis.by:  # Rivals move one kink, and a slope lies between two.
            wider = replace(self.estimates, covariance=KINK_MARGIN * self.estimates.covariance)
            is_bent = contrasts[:, : self._column(len(self.found) - 1) + 1].any(axis=1)
            cells[is_bent] = wald_table(wider, contrasts, index, level).to_numpy()[is_bent]
        if self.family.is_relative:  # The reference's level is zero, but for rounding.
            cells[np.abs(cells[:, 0]) < 1e-12] = 0.0, *[np.nan] * 4
        estimates, errors, lows, highs, p_values = cells.T
        for rival in self.rivals:
            other, own = rival.estimates, contrasts[:, steps:]
            estimate, error, multiplier = (
                own @ other.values,
                other.std_errors(own),
                other.multiplier(level, own),
            )
            margin = multiplier * np.sqrt(max(1 - rival.fall, 0.0)) * error
            with np.errstate(divide="ignore", invalid="ignore"):
                z = np.maximum(estimate * np.sign(estimates) / error, 0.0)
            p_value = other.two_sided(np.sqrt(z**2 + rival.fall * multiplier**2), own)
            lows[:] = np.minimum(lows, np.fmin(lows, estimate - margin))
            highs[:] = np.maximum(highs, np.fmax(highs, estimate + margin))
            p_values[:] = np.maximum(p_values, np.fmax(p_values, p_value))
        searches = self._search_p_values(contrasts)
        if not self.cov_type:  # Format 1 keeps its numbers.
            p_values[:] = np.where(searches > 0, searches, p_values)
            return pd.DataFrame(cells, index, COLUMNS)
        multipliers = self.estimates.multiplier(level, contrasts)
        is_doubted = searches > np.maximum(p_values, _BEYOND_DOUBT)
        # The error at which Wald's test would agree with the search; at most, one that gives z = 1.
        z = self.estimates.quantile(np.maximum(searches, _BEYOND_DOUBT), contrasts)
        margins = np.where(is_doubted, multipliers * np.abs(estimates) / np.maximum(z, 1.0), 0.0)
        lows[:], highs[:] = (
            np.minimum(lows, estimates - margins),
            np.maximum(highs, estimates + margins),
        )
        p_values[is_doubted] = searches[is_doubted]
        with np.errstate(invalid="ignore"):
            errors[:] = np.where(estimates > 0, estimates - lows, highs - estimates) / multipliers
        return pd.DataFrame(cells, index, COLUMNS)

    def _search_p_values(self, contrasts: np.ndarray) -> np.ndarray:
        """For rows of changes alone, the least of those changes' p-values; for others, 0."""
        first, end = len(self.moved), self._column(len(self.found) - 1) + 1
        is_used = contrasts[:, first:end].reshape(len(contrasts), len(self.found), -1).any(axis=2)
        least = np.where(is_used, [each.p_value for each in self.found], 1.0).min(axis=1)
        is_sought = all(each.cutoff for each in self.found)
        return least * (is_used.any(axis=1) & ~contrasts[:, end:].any(axis=1) & is_sought)

    def _labels(self) -> list[str]:
        """Of the breaks in order, to follow a name in brackets."""
        by, labels = self.axis.by, []
        for group in self._groups:
            count = len(self._own(group))
            for number in range(1, count + 1):
                parts = [by.levels[group or 0]] if by else []
                labels.append(", ".join(parts + [str(number)] * (count > 1)))
        return labels

    def _coefficient_contrasts(self) -> tuple[np.ndarray, pd.Index]:
        shape, (linear, names) = self._shape, super()._coefficient_contrasts()
        per_unit = np.array([1.0] * shape.jumps + [1 / self.unit] * shape.bends) / self.axis.spread
        rows, own = [linear], []
        for place, label in zip(self._order, self._labels(), strict=True):
            first = self._column(place) + 1 - shape.changes
            rows.append(per_unit[:, None] * np.eye(shape.changes, linear.shape[1], first))
            own += [
                f"{name}[{label}]" if label else name
                for name in ("change", "slope_change")[: shape.changes]
            ]
        own = [f"{name}_at_threshold" if name in names else name for name in own]
        return np.vstack(rows), self._index([*names, *own])

    def _matrix_places(self, part: int) -> np.ndarray:
        own = len(self.moved) + len(self.found) * self._shape.changes
        return np.arange(own + self.encoding.width)

    @property
    def _variables(self) -> tuple[Variable, ...]:
        return self.axis.after(self.encoding.variables)

    def _matrix(self, values: list[np.ndarray], count: int) -> Matrix:
        partner = [self.axis.multiplier(each) for each in values[len(self.encoding.variables) : -1]]
        steps, columns = [], []
        for place, each in enumerate(self.found):
            carried = np.array([(values[-1] - each.location) / self.unit, *partner])
            columns += self._shape.columns(carried, change := [Change(0.0, each.group)])
            steps += STEP.columns(carried, change) if place in self.moved else []
        return super()._matrix(values, count).prepended(steps + columns)

    def _own_columns(self) -> dict[str, list[int]]:
        return {f"threshold({self.axis.variable.source.label})": list(range(self._places(0)[0]))}

    def _own_sql(self, writer: Writer) -> list[str]:
        """A kink's further step is only for its variance, and its coefficient is zero."""
        axis, parts, values = self.axis, [], iter(self.estimates.values[len(self.moved) :])
        at = writer.number(axis.variable.source)
        for each in self.found:
            z = f"(({at} - {literal(each.location)}) / {literal(self.unit)})"
            own = [literal(next(values))] if self._shape.jumps else []
            own += [f"{literal(next(values))} * {z}"] if self._shape.bends else []
            change = f"CASE WHEN {z} > 0 THEN {' + '.join(own)} WHEN {z} <= 0 THEN 0 END"
            for partner in axis.partners:
                if not partner.levels:
                    zero, one = axis.multiplier(np.arange(2.0))
                    other = writer.number(partner.source)
                    change += f" * ({literal(zero)} + {literal(one - zero)} * {other})"
                    continue
                factors = axis.multiplier(np.arange(len(partner.levels)))
                factors = factors if each.group is None else np.arange(factors.size) == each.group
                change += f" * {writer.by_level(partner, map(literal, factors))}"
            parts.append(change)
        return parts

    def _shifted(self, side: int) -> SegmentedModel:
        """With each threshold at one end of its interval."""
        found = tuple(replace(each, location=each.ends[side]) for each in self.found)
        return replace(self, found=found)
