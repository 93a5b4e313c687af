"""A paper's table: crude and adjusted models side by side."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from flexlogit.design import editing
from flexlogit.design.percentiles import quantiles as quantiles_of
from flexlogit.errors import DataError, OptionError, check_whole
from flexlogit.inference.derived import Derived
from flexlogit.report.document import estimate_cell, p_cell
from flexlogit.report.tables import write_table
from flexlogit.results import axes
from flexlogit.results.estimates import COLUMNS, derived_table
from flexlogit.results.paper import comparison, effects, grouping
from flexlogit.results.paper.effects import Contrast, Members
from flexlogit.results.paper.subgroups import columns_of
from flexlogit.results.paper.terms import pooled_test
from flexlogit.tables.columns import label_of

_TREND, _NONLINEAR = "p for trend", "p for non-linearity"
_RECODED = "(recoded)"


def table(
    models: Any,
    terms: str | Sequence[str] | None = None,
    *,
    quantiles: int | Mapping[str, int | Sequence[float]] | None = None,
    per: Mapping[str, float | str] | None = None,
    scale: str = "model",
    crude: bool | None = None,
    labels: Mapping[str, str] | None = None,
    formatted: bool = True,
    path: str | os.PathLike[str] | None = None,
) -> pd.DataFrame:
    """Models side by side, with events and totals, reference rows and p-values.

    Models of the same outcome and sample are fitted again on the rows that they all have.

    Parameters
    ----------
    models
        A model, a list of them, or a dict from their headings.
    terms
        The columns to show; by default all.
    quantiles
        Show the first column in so many groups, with p for trend. A dict gives for any column a
        number of groups, or the values at which to cut it.
    per
        For any column of numbers, its unit as in `effect`. A curve is shown across its quartiles.
    scale
        As in `effect`. By default the model's own odds ratio, rate ratio or difference.
    crude
        Add each column's unadjusted result. That is the default for a single model.
    labels
        The words to print for columns' names.
    formatted
        False gives numbers, a row for each model's estimate.
    path
        Also write a .docx, .tex, .md or .csv file.
    """
    named, notes = comparison.on_common_rows(comparison.named(models))
    fits = {name: each._members for name, each in named.items()}
    for members in fits.values():
        members[0].refittable("table")
    known = list(dict.fromkeys(name for each in fits.values() for name in columns_of(each[0])))
    shown = known if terms is None else [terms] if isinstance(terms, str) else list(terms)
    if not shown:
        raise OptionError("There is no column to show.")
    cuts = quantiles if isinstance(quantiles, Mapping) else {shown[0]: quantiles}
    for name in {*shown, *cuts, *(per or ())} - set(known):
        next(iter(fits.values()))[0].variable_named(name)
    parts: dict[str, dict[str, pd.DataFrame]] = {}
    for column in shown:
        own = {name: each for name, each in fits.items() if column in columns_of(each[0])}
        first = next(iter(own.values()))
        if len(fits) == 1 if crude is None else crude:
            own = {"Crude": [_crude(each, column) for each in first]} | own
        edges = None if cuts.get(column) is None else _edges(first[0], column, cuts[column])
        contrast = Contrast.usual(first[0], column, per=(per or {}).get(column))
        for name, members in own.items():
            parts.setdefault(name, {})[column] = _rows(members, contrast, edges, scale)
    order = [name for name in dict.fromkeys(["Crude", *fits]) if name in parts]
    numbers = pd.concat(
        {name: pd.concat(parts[name]) for name in order}, names=["model", "variable", "level"]
    )
    text = _formatted(numbers, shown, fits, scale)
    notes += _adjustments(fits, shown, labels or {})
    numbers, text = (each.rename(index=labels or {}, level="variable") for each in (numbers, text))
    numbers.attrs["notes"] = text.attrs["notes"] = notes
    if path is not None:
        write_table(text, path)
    return text if formatted else numbers


def _crude(model: Any, column: str) -> Any:
    origin = model.origin
    is_own = any(column in each.covariate.source.columns for each in model._own_terms)
    if is_own and not any(column in each.columns for each in origin.formula.inputs):
        formula = replace(editing.alone(origin.formula, column), terms=((),))
    else:
        formula = editing.alone(origin.formula, column)
    changes = {} if is_own else {"verb": "smooth"}
    return origin.refit(formula, rows=model.positions, **changes)


def _edges(model: Any, column: str, given: Any) -> np.ndarray:
    """The groups' upper ends, but for the last's."""
    variable, frame = model.variable_named(column), model.training
    if variable.levels:
        raise OptionError(f"{column!r} is a factor already, and has no quantiles.")
    frame = frame.take(np.flatnonzero(~model.gaps_in(variable)))
    values = variable.read(frame)
    if np.ndim(given):
        edges = axes.from_user(given, variable, "quantiles")
    else:
        count = check_whole("quantiles", given, 2, 100)
        edges = quantiles_of(values, model.response.shares(frame), np.arange(1, count) / count)
    # Ties can leave a group empty.
    edges = np.unique(edges)
    edges = edges[np.unique(np.searchsorted(edges, values))[:-1]]
    if not edges.size:
        raise DataError(f"These cuts leave all of {column!r} in one group.")
    return edges


def _recoded(model: Any, column: str, values: Any) -> Any:
    """With these values, for the model's rows, in place of the column in every term."""
    table = (origin := model.origin).table()
    values = pd.Series(values, model.positions).mask(model.gaps_in(model.variable_named(column)))
    values = values.reindex(range(len(table)))
    is_own = any(column in each.covariate.source.columns for each in model._own_terms)
    changes = {"verb": "smooth"} if is_own else model.choices
    formula = editing.plain(origin.formula, column, _RECODED)
    return origin.refit(formula, table.with_column(_RECODED, values), model.positions, **changes)


def _rows(members: Members, contrast: Contrast, edges: Any, scale: str) -> pd.DataFrame:
    lead, variable = members[0], contrast.variable
    column, scores, last = variable.source.column or "", None, {}
    gaps = lead.gaps_in(variable)
    unknown = grouping.tallies(lead, lead._frame(None, (), {}), gaps - 1, 1)[:, 0]
    if edges is not None:
        own = [each.variable_named(column).read(each._frame(None, (), {})) for each in members]
        codes = [np.searchsorted(edges, each) for each in own]
        ends = [axes.spelled(each, variable.is_date, 4) for each in edges]
        if len(set(ends)) < len(ends):
            ends = [axes.spelled(each, variable.is_date, 12) for each in edges]
        inner = (f"> {low} to {high}" for low, high in pairwise(ends))
        names = [f"up to {ends[0]}", *inner, f"> {ends[-1]}"]
        medians = pd.Series(own[0][~gaps]).groupby(codes[0][~gaps]).median().to_numpy()
        scores = [(m, medians[each]) for m, each in zip(members, codes, strict=True)]
        members = [
            _recoded(m, column, pd.Categorical.from_codes(each, names))
            for m, each in zip(members, codes, strict=True)
        ]
        contrast = Contrast.usual(members[0], _RECODED)
    elif len(variable.levels) > 2 and _is_ordered(lead, column):
        order = lead.refittable("table").table().series(column).cat.categories.map(str)
        scores = [
            (m, order.get_indexer(np.take(v.levels, v.read(m._frame(None, (), {})))) * 1.0)
            for m in members
            for v in [m.variable_named(column)]
        ]
    curves = [
        i
        for i, t in enumerate(lead._terms)
        if t.covariate.source.columns == [column] and not t.partner
    ]
    if len(curves) == 1 and lead._parts == 1 and edges is None:
        summaries = [each.summaries[curves[0]] for each in members]
        tests = np.array([(each.edf - 1, each.p_nonlinear) for each in summaries])
        last[_NONLINEAR] = pooled_test(*tests.T).p_value
    if scores:
        lines = [_recoded(m, column, each) for m, each in scores]
        step = Contrast.of(lines[0], _RECODED, lines[0].training, per=1.0)
        last[_TREND] = _effects(lines, step, "model").p_values[0]
    found = _effects(members, contrast, scale)
    is_log = effects.is_logarithmic(lead, scale)
    rows = derived_table(found, pd.Index(contrast.names), lead.about.level, is_log)
    counts = np.mean([_counts(each, contrast) for each in members], axis=0).round()
    if counts.shape[1] > 1:
        names = list(map(label_of, contrast.user_values))
        baseline = pd.DataFrame([[float(is_log), *[np.nan] * 4]], columns=COLUMNS)
        rows = pd.concat([baseline, rows]).set_axis(names)
    rows = rows.assign(n=counts[0], events=counts[1])[["events", "n", *COLUMNS]]
    if gaps.any():
        rows.loc["missing", ["n", "events"]] = unknown
    return pd.concat([rows, pd.DataFrame({"p_value": last}, dtype=float)])


def _is_ordered(model: Any, column: str) -> bool:
    return bool(getattr(model.origin.table().series(column).dtype, "ordered", False))


def _effects(members: Members, contrast: Contrast, scale: str) -> Derived:
    return Derived.pooled(
        [effects.contrasted(m, contrast, scale, m._weighted_frame(None))[0] for m in members]
    )


def _counts(model: Any, contrast: Contrast) -> np.ndarray:
    """At each setting, if every row is at one; or else in all."""
    frame, variable = model.training, contrast.variable
    own = model.variable_named(variable.source.column)
    values = replace(own, levels=variable.levels).read(frame)
    codes, gaps = pd.Index(contrast.settings).get_indexer(values), model.gaps_in(own)
    if contrast.is_step or (codes < 0).any():
        return grouping.tallies(model, frame, -1 * gaps, 1)
    return grouping.tallies(model, frame, np.where(gaps, -1, codes), len(contrast.settings))


def _formatted(
    numbers: pd.DataFrame, shown: list[str], fits: dict[str, Members], scale: str
) -> pd.DataFrame:
    keys = sorted(
        dict.fromkeys(numbers.index.droplevel(0)),
        key=lambda key: (shown.index(key[0]), key[1] in (_TREND, _NONLINEAR)),
    )
    text = pd.DataFrame(index=pd.MultiIndex.from_tuples(keys, names=["variable", "level"]))
    counted = numbers[numbers["n"].notna()]
    has_events = counted["events"].notna().all()
    counts = counted["n"].map("{:,.0f}".format)
    counts = counted["events"].map("{:,.0f}/".format) + counts if has_events else counts
    heading, by_row = "Events/total" if has_events else "N", counts.groupby(level=[1, 2])
    if is_shared := (by_row.nunique() == 1).all():
        text[heading] = by_row.first()
    for name in numbers.index.unique(0):
        own, lead = numbers.loc[name], fits.get(name, next(iter(fits.values())))[0]
        if not is_shared:
            text[f"{name}: {heading.lower()}"] = counts.loc[name]
        is_log = effects.is_logarithmic(lead, scale)
        cells = [
            estimate_cell(row, is_log) for row in own[["estimate", "ci_low", "ci_high"]].to_numpy()
        ]
        title = f"{name}: {effects.scale_name(lead, scale)} ({100 * lead.about.level:g}% CI)"
        text[title] = pd.Series(cells, own.index)
        text[f"{name}: p"] = own["p_value"].map(p_cell)
    return text.fillna("")


def _adjustments(
    fits: dict[str, Members], shown: list[str], labels: Mapping[str, str]
) -> list[str]:
    notes, leads = [], [each[0] for each in fits.values()]
    for name, lead in zip(fits, leads, strict=True):
        others = [labels.get(each, each) for each in columns_of(lead) if [each] != shown]
        lead_in = "adjusted for" if len(shown) == 1 else "includes"
        notes.append(f"{name}: {lead_in} {', '.join(others) or 'nothing'}.")
    crossed = [
        c for c in shown for m in leads if c in columns_of(m) and m._interacts(m.variable_named(c))
    ]
    if crossed:
        names = ", ".join(labels.get(each, each) for each in dict.fromkeys(crossed))
        notes.append(f"Averaged over the rows, because of interactions: {names}.")
    if any(each.response.weights for each in leads):
        notes.append("Estimates and quantiles are weighted, and counts are not.")
    return notes
