"""An exposure's effect in each subgroup, from one model in which the two interact."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from flexlogit.design import editing
from flexlogit.design.formula import Input
from flexlogit.design.syntax import Name, columns_in, parse_expression, parse_sides
from flexlogit.errors import DataError, FlexlogitError, OptionError
from flexlogit.inference.derived import Derived
from flexlogit.results.curves import CurvedModel
from flexlogit.results.estimates import derived_table
from flexlogit.results.paper import grouping
from flexlogit.results.paper.effects import Contrast, Members, contrasted, is_logarithmic


def columns_of(model: CurvedModel) -> list[str]:
    """Those that the terms read, as they are written; but any threshold's first."""
    own = [name for each in model._own_terms for name in each.covariate.source.columns]
    marks = {each.indicator.label for each in model.fills}
    known = [name for name in model._typical(1).described if name not in marks]
    written = [*own, *columns_in(parse_sides(model.about.formula)[1]), *known]
    return [name for name in dict.fromkeys(written) if name in known]


def exposure_of(model: CurvedModel, given: str | None) -> str:
    if given is not None:
        model.variable_named(given)
        return given
    if not (columns := columns_of(model)):
        raise OptionError("The model has no term, and so no exposure.")
    return columns[0]


def subgroups(
    members: Members,
    columns: str | Sequence[str],
    exposure: str | None,
    scale: str,
    values: Any,
    per: Any,
    level: float,
) -> pd.DataFrame:
    lead, is_log = members[0], is_logarithmic(members[0], scale)
    lead.refittable("subgroups")
    exposure, tables = exposure_of(lead, exposure), {}
    contrast = Contrast.usual(lead, exposure, values, per)

    def rows(found: list[tuple[list[Derived], np.ndarray]], levels: Sequence[str]) -> pd.DataFrame:
        effects, tested = (Derived.pooled([each[kind] for each, _ in found]) for kind in (0, 1))
        size = len(contrast.names)
        index = pd.MultiIndex.from_product([levels, contrast.names], names=["level", exposure])
        counts = np.repeat(np.mean([each for _, each in found], axis=0).round(), size, axis=1)
        table = pd.DataFrame({"n": counts[0], "events": counts[1]}, index).astype("Int64")
        table = table.join(derived_table(effects, index, level, is_log)).assign(
            p_interaction=np.nan
        )
        if len(levels) > 1:
            gaps = tested.mapped(np.kron(np.diff(np.eye(len(levels)), axis=0), np.eye(size)))
            table["p_interaction"] = gaps.joint_test(lead.is_sandwich).p_value
        return table

    tables["All"] = rows([_within(each, contrast, scale) for each in members], [""])
    for given in [columns] if isinstance(columns, str) else columns:
        sources = [m.refittable("subgroups").table(grouping.names_in(given)) for m in members]
        if exposure in grouping.names_in(given):
            raise OptionError(f"{exposure!r} is the exposure, so it cannot also make subgroups.")
        _check_units(lead, given, exposure)
        text = grouping.settled(lead, sources[0], given, lead.positions)
        levels = grouping.grouped(sources[0], text, lead.positions).categories
        if len(levels) < 2:
            raise DataError(f"{text!r} is the same in all of the model's rows.")
        found = []
        for model, table in zip(members, sources, strict=True):
            groups = grouping.grouped(table, text, model.positions).set_categories(levels)
            refit = _interacted(model, exposure, table, text, groups)
            codes = groups.codes[refit.positions].astype(np.int64)
            found.append(_within(refit, contrast, scale, codes))
        tables[text] = rows(found, levels)
    table = pd.concat(tables, names=["subgroup"])
    return table if lead.response.has_events else table.drop(columns="events")


def _check_units(model: CurvedModel, column: str, exposure: str) -> None:
    origin = model.refittable("subgroups")
    if column in (
        origin.options.groups,
        origin.options.psu,
        *(each.column for each in origin.formula.random_factors),
    ):
        raise OptionError(
            f"The model takes the levels of {column!r} for a sample, and one level shows no "
            f"variance between them. For each one's own estimate, fit C({column}) as a term "
            f"instead; or for their spread, (1 + {exposure} | {column})."
        )


def _within(
    model: CurvedModel, contrast: Contrast, scale: str, codes: np.ndarray | None = None
) -> tuple[list[Derived], np.ndarray]:
    frame, _ = rows = model._weighted_frame(None)
    codes = np.zeros(len(frame), dtype=np.int64) if codes is None else codes
    counts = grouping.tallies(model, frame, codes, int(codes.max()) + 1)
    return contrasted(model, contrast, scale, rows, codes), counts


def _interacted(
    model: CurvedModel, exposure: str, table: Any, text: str, groups: pd.Categorical
) -> CurvedModel:
    """The groups take the place of their column, so any term of it becomes their own."""
    origin, changes = model.refittable("subgroups"), model.choices
    formula, factor = origin.formula, Input.of(Name(text))
    if table.has(text):
        formula = editing.plain(formula, text)
    else:  # The same split may be a term already.
        same = {Input.of(parse_expression(each)).source for each in (text, f"I({text})")}
        kept = (t for t in formula.terms if not (len(t) == 1 and t[0].source in same))
        formula = replace(formula, terms=tuple(kept))
    if any(exposure in each.covariate.source.columns for each in model._own_terms):
        if "location" not in changes or "effect_of" in model.about.settings:
            raise OptionError("With by or effect_of, a threshold's own column has no subgroups.")
        changes = changes | {"by": text}
    else:
        formula = editing.crossed(formula, exposure, factor)
    try:
        rows = model.positions[groups.codes[model.positions] >= 0]
        return origin.refit(formula, table.with_column(text, groups), rows, **changes)
    except FlexlogitError as error:
        raise type(error)(f"In the subgroups of {text!r}: {error}") from None
