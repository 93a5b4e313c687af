"""Averaged effects: every row's prediction at one value of a column, against another."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import special

from flexlogit.design.encoding import Variable
from flexlogit.design.frame import Frame
from flexlogit.design.scenario import Scenario
from flexlogit.errors import OptionError, check_between, check_choice, quoted
from flexlogit.inference.derived import Derived
from flexlogit.results import axes
from flexlogit.results.curves import CurvedModel, warn_beyond
from flexlogit.results.estimates import derived_table
from flexlogit.results.paper import grouping
from flexlogit.tables.columns import Labels, label_of
from flexlogit.tables.files import open_table
from flexlogit.tables.levels import Census, learn_levels, places

SCALES = "difference", "ratio", "odds_ratio", "model"
Members = Sequence[CurvedModel]


@dataclass(frozen=True)
class Contrast:
    """The settings of a column, of which the first is the baseline."""

    variable: Variable
    settings: tuple[float, ...]  # Values or level codes; if it `is_step`, added to each row's own.
    names: tuple[str, ...]  # Of the comparisons.
    is_step: bool = False

    @classmethod
    def of(
        cls, model: CurvedModel, column: str, frame: Frame, values: Any = None, per: Any = None
    ) -> Self:
        variable = model.variable_named(column)
        if values is not None and per is not None:
            raise OptionError("Give values or per, not both.")
        if variable.levels:
            if per is not None:
                raise OptionError(f"{column!r} is a factor, so it has no unit. Leave out per.")
            return cls._of_levels(_with_all_levels(model, variable, frame), values)
        if values is None and per is None and _is_two_valued(variable, frame):
            return cls._between(variable, np.array(variable.extent))
        if values is not None:
            return cls._between(variable, axes.from_user(values, variable, "values"))
        if isinstance(per, str):
            check_choice("per", per, ("sd", "iqr"))
            bulk = model.bulk(variable) or replace(model, training=frame).bulk(variable)
            assert bulk is not None
            ends = variable.typical + bulk.sd * np.array([-0.5, 0.5])
            ends = np.array([bulk.lower_quartile, bulk.upper_quartile]) if per == "iqr" else ends
            if ends[0] == ends[1]:
                raise OptionError(f"The {per} of {column!r} is 0. Give values instead.")
            return cls._between(variable, ends)
        unit, step = axes.time_unit(variable) if variable.is_date else ("", 1.0)
        if per is not None:
            unit, step = "days" * variable.is_date, check_between("per", per, 0, np.inf)
        size = "" if variable.is_date and per is None else f" {step:g}"
        return cls(variable, (0.0, step), (f"per{size} {unit}".strip(),), is_step=True)

    @classmethod
    def usual(cls, model: CurvedModel, column: str, values: Any = None, per: Any = None) -> Self:
        """For a table: where a unit has no one effect, from the lower quartile to the upper."""
        frame, variable = model._frame(None, (), {}), model.variable_named(column)
        bulk = model.bulk(variable)
        is_open = values is None and per is None and not _is_two_valued(variable, frame)
        if is_open and bulk and bulk.lower_quartile < bulk.upper_quartile:
            per = None if is_straight(model, column) else "iqr"
        return cls.of(model, column, frame, values, per)

    @classmethod
    def _between(cls, variable: Variable, values: np.ndarray) -> Self:
        if values.size < 2:
            raise OptionError("values needs a baseline, and then at least one value to compare.")
        warn_beyond(variable, values, "values")
        first, *others = (axes.spelled(each, variable.is_date, 4) for each in values)
        return cls(variable, tuple(values), tuple(f"{each} vs {first}" for each in others))

    @classmethod
    def _of_levels(cls, variable: Variable, values: Any) -> Self:
        levels = variable.levels
        given = levels if values is None else [label_of(each) for each in np.ravel(values)]
        codes = places(given, levels)
        if len(codes) < 2 or (codes < 0).any():
            raise OptionError(f"values needs two or more of {quoted(levels)}, the baseline first.")
        names = (f"{levels[each]} vs {levels[codes[0]]}" for each in codes[1:])
        return cls(variable, tuple(codes.tolist()), tuple(names))

    @property
    def user_values(self) -> list[Any]:
        """The settings as a user would give them."""
        levels, is_date = self.variable.levels, self.variable.is_date
        return [levels[int(x)] if levels else axes.to_user(x, is_date) for x in self.settings]

    def scenarios(self, model: CurvedModel, frame: Frame) -> list[Scenario]:
        variable = self.variable
        own = model.variable_named(variable.source.column or variable.source.label)
        settings: Sequence[Any] = self.settings
        if variable.levels:  # Another fit may order its levels otherwise.
            own = _with_all_levels(model, own, frame)
            settings = places(
                [variable.levels[int(each)] for each in settings], own.levels
            ).tolist()
            if min(settings) < 0:
                raise OptionError(f"These rows lack a level of {variable.source.label!r}.")
        rows = Scenario.of(model._variables, model.raw, frame)
        start = own.read(frame) if self.is_step else 0
        found = [rows.where(own, start + each) for each in settings]
        for each in (each for one in found for each in one.undefined()):
            raise OptionError(f"{each.source.label!r} is undefined at some of these values.")
        return found


def is_straight(model: CurvedModel, column: str) -> bool:
    """Whether the column enters the linear predictor only as itself."""
    bent = [term.covariate for term in model.curve_terms()]
    bent += [each for each in model._variables if not each.source.column or each.source.degree > 1]
    return not any(column in each.source.columns for each in bent)


def _is_two_valued(variable: Variable, frame: Frame) -> bool:
    return not variable.levels and bool(np.isin(variable.read(frame), variable.extent).all())


def _with_all_levels(model: CurvedModel, variable: Variable, frame: Frame) -> Variable:
    """Of a column that only expressions read, a model keeps just the commonest level."""
    if variable not in model.raw or not isinstance(
        column := frame.columns[variable.source], Labels
    ):
        return variable
    return replace(variable, levels=learn_levels(variable.source.label, [Census.of(column)])[0])


def is_logarithmic(model: CurvedModel, scale: str) -> bool:
    check_choice("scale", scale, SCALES)
    if model.family.is_relative and scale != "model":
        cure = ", or for risks at_horizon() first" * bool(model.response.times)
        raise OptionError(
            f"This model has only {model.family.ratio_name}s. Use scale='model'{cure}."
        )
    if scale == "odds_ratio" and (model.family.distribution.means != (0, 1) or model.family.levels):
        raise OptionError("Only a probability has odds. Use scale='ratio', or 'model'.")
    return scale.endswith("ratio") or (scale == "model" and model.family.ratio_name is not None)


def scale_name(model: CurvedModel, scale: str) -> str:
    family = model.family
    if scale == "model" and family.link_name != "identity":
        return family.ratio_name or f"difference in {family.scale_name}"
    mean = "mean" if family.levels else family.mean_name.replace("probability", "risk")
    return {"odds_ratio": "marginal odds ratio", "ratio": f"{mean} ratio"}.get(
        scale, f"{mean} difference"
    )


def contrasted(
    model: CurvedModel,
    contrast: Contrast,
    scale: str,
    rows: tuple[Frame, np.ndarray],
    codes: np.ndarray | None = None,
    cluster: int | None = None,
) -> list[Derived]:
    """Each comparison, in each group of the weighted rows in turn: as it is to be shown, and as it
    is to be tested against others. Ratios are left as logarithms.
    """
    frame, shares = rows
    codes = np.zeros(len(frame), dtype=np.int64) if codes is None else codes
    shares, codes = shares * (codes >= 0), np.maximum(codes, 0)
    shares = shares / np.maximum(np.bincount(codes, shares), 1e-300)[codes]
    offset, groups = model.response.offset(frame), (codes, int(codes.max()) + 1)
    offset = np.zeros(len(frame)) if offset is None else offset
    part = None if cluster is None else model._part(cluster)
    found = (
        model._sums(each, offset, shares, groups, part, scale == "model")
        for each in contrast.scenarios(model, frame)
    )
    means, gradients = (np.stack(each, axis=1) for each in zip(*found, strict=True))
    if scale.endswith("ratio"):
        if (means <= 0).any():
            raise OptionError("A ratio needs means above 0. Use scale='difference'.")
        gradients /= (means if scale == "ratio" else means * (1 - means))[..., None]
        means = np.log(means) if scale == "ratio" else special.logit(means)
    values = (means[:, 1:] - means[:, :1]).ravel()
    columns = set(contrast.variable.source.columns)
    is_curved = any(columns & set(each.covariate.source.columns) for each in model._terms)
    gradients = np.concatenate(gradients[:, 1:] - gradients[:, :1])
    return [
        model.derived(values, gradients, each if is_curved else "plain")
        for each in ("curve", "test")
    ]


def effect(
    members: Members,
    column: str,
    scale: str,
    values: Any,
    per: Any,
    by: str | None,
    data: Any,
    level: float,
    cluster: int | None,
) -> pd.DataFrame:
    lead, is_log = members[0], is_logarithmic(members[0], scale)
    more = [] if by is None else grouping.names_in(by)
    if data is not None:
        response = lead.response
        given = [response.counts, response.weights, response.trials]
        wanted = lead.wanted([*filter(None, given), *(each.source for each in lead.raw)])
        data = open_table(data, replace(wanted, names=(*wanted.names, *more)), {})
    found, contrast, levels = [], None, None
    for model in members:
        rows, codes = model._weighted_frame(data), None
        contrast = contrast or Contrast.of(model, column, rows[0], values, per)
        if by is not None:
            table = model.refittable("by=, without data=,").table(more) if data is None else data
            kept = np.arange(len(table)) if rows[0].kept is None else rows[0].kept
            by = grouping.settled(model, table, by, kept)
            groups = grouping.grouped(table, by, kept)
            levels = groups.categories if levels is None else levels
            codes = groups.set_categories(levels).codes[kept].astype(np.int64)
        found.append(contrasted(model, contrast, scale, rows, codes, cluster)[0])
    assert contrast is not None
    index = pd.Index(contrast.names, name=column)
    if levels is not None:
        index = pd.MultiIndex.from_product(
            [levels, index], names=[by, column if by != column else "contrast"]
        )
    return derived_table(Derived.pooled(found), index, level, is_log)
