"""The difference between two groups' curves, and its tests."""

from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from flexlogit.design import editing
from flexlogit.design.formula import Input
from flexlogit.design.syntax import Name
from flexlogit.errors import OptionError, quoted
from flexlogit.results.curves import CurvedModel
from flexlogit.results.paper.effects import Contrast, Members
from flexlogit.results.paper.terms import pooled_test
from flexlogit.results.paper.traces import Trace


def pairs(model: CurvedModel) -> list[tuple[str, str]]:
    """Each column that has a curve for each level of a factor, with that factor."""
    terms = [each for each in model.curve_terms() if each.by and each.by.levels]
    found = ((t.covariate.source.columns[0], t.by.source.columns[0]) for t in terms if t.by)
    return list(dict.fromkeys(found))


def traced(members: Members, column: str | None, by: str | None, levels: Any, **more: Any) -> Trace:
    lead = members[0]
    known = [each for each in pairs(lead) if column in (None, each[0]) and by in (None, each[1])]
    if not (column and by):
        if len(known) != 1:
            raise OptionError("Name the column of numbers, and in by= the factor of its groups.")
        ((column, by),) = known
    factor = lead.variable_named(by)
    if len(factor.levels) < 2 or lead.variable_named(column).levels:
        raise OptionError(f"{column!r} must hold numbers, and {by!r} be a factor of the model.")
    codes = Contrast._of_levels(factor, levels).settings
    if len(codes) != 2:
        raise OptionError(f"Name two levels, the baseline first: {quoted(factor.levels)}.")
    return Trace(members, column, between=(factor, int(codes[0]), int(codes[1])), **more)


def p_values(trace: Trace) -> dict[str, float]:
    """Against the same curve in both groups, and against parallel ones."""
    assert trace.between is not None
    found = {}
    for name, has_level in (("p_value", False), ("p_interaction", True)):
        tests = [_by_refitting(model, trace, has_level) for model in trace.members]
        if None in tests:
            found[name] = _by_wald(trace, has_level)
        else:
            found[name] = pooled_test(*np.array(tests).T).p_value
    return found


def _by_refitting(model: CurvedModel, trace: Trace, has_level: bool) -> tuple[float, float] | None:
    """With the two levels joined, their difference is a curve of its own, with a curve's test."""
    assert trace.between is not None
    factor, *codes = trace.between
    name, column = factor.source.columns[0], trace.variable.source.label
    is_own = [
        each.by is not None and each.by.is_like(factor) and column in each.covariate.source.columns
        for each in model._terms
    ]
    if not any(is_own):
        return None
    if model.origin is None or model.about.settings.get("by") or model._parts > 1:
        return np.nan, np.nan
    origin, joined, flag = model.origin, Input.of(Name(name)), Input.of(Name("(second level)"))
    own = np.full(len(table := origin.table()), -1)
    own[model.positions] = factor.read(model._frame(None, (), {}))
    merged = pd.Categorical.from_codes(np.where(own == codes[1], codes[0], own), factor.levels)
    table = table.with_column(name, merged).with_column(flag.label, 1.0 * (own == codes[1]))
    plain, kept = editing.plain(origin.formula, name), joined if len(factor.levels) > 2 else None
    smooths = {
        one.label: one
        for each in plain.smooths
        for by in ((kept, flag) if each.by and each.by.columns == [name] else (each.by,))
        for one in [replace(each, by=by)]
    }
    formula = replace(plain, terms=(), smooths=tuple(smooths.values()))
    for term, by in product(plain.terms, (kept, flag)):
        formula = formula.with_term(tuple(filter(None, (by if v == joined else v for v in term))))
    formula = formula if has_level else formula.without_term((flag,))
    refit = origin.refit(formula, table, model.positions, **model.choices)
    return next(
        (summary.edf, summary.p_value)
        for term, summary in zip(refit._terms, refit.summaries, strict=True)
        if term.by and term.by.source == flag and column in term.covariate.source.columns
    )


def _by_wald(trace: Trace, has_level: bool) -> float:
    """Without a penalised curve, the difference has only a few directions."""
    grid = trace.grid(trace.variable.extent, 50)
    plain = replace(trace, scale="link", data=None, anchor=grid[0] if has_level else None)
    (found,) = plain.derived(grid, "plain")
    directions, sizes, _ = np.linalg.svd(found.parts[0][0], full_matrices=False)
    if not (kept := sizes > max(1e-8 * sizes[0], 1e-10)).any():
        return np.nan
    return found.mapped(directions[:, kept].T).joint_test(trace.lead.is_sandwich).p_value
