"""What a threshold model says of itself: its headline, its tables and its method."""

from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd

from flexlogit.methods.change.counting import LEVEL
from flexlogit.report.document import (
    Section,
    digits_apart,
    listed,
    number,
    p_phrase,
    probability,
    section,
)
from flexlogit.results import axes
from flexlogit.results.breaks import Break
from flexlogit.results.change import CHANGES
from flexlogit.results.estimates import COLUMNS, for_display
from flexlogit.results.segments import slope_of
from flexlogit.results.threshold_tables import ThresholdTables

_SEVERAL = {"step": "steps", "step_slope": "steps with changes of slope"}
_RIVALS = {"line": "a steady trend", "curve": "a smooth curve"}
_MOST_NAMED = 6  # In a sentence. The table has them all.


def _change(model: ThresholdTables, count: int = 1) -> str:
    what = (
        CHANGES[model.shape]
        if count == 1
        else f"{count} {_SEVERAL.get(model.shape, 'changes of slope')}"
    )
    return f"{what} in {model.axis.effect}" if model.axis.effect else what


def _place(model: ThresholdTables, value: float) -> str:
    return axes.spelled_place(value, model.variable, model.shape)


def _interval(model: ThresholdTables, own: Break) -> str:
    """An open end has no number, since the data do not bound it."""
    spans = []
    for place, (low, high) in enumerate(own.regions):
        is_low, is_high = (
            own.is_open[0] and not place,
            own.is_open[1] and place == len(own.regions) - 1,
        )
        first, last = _place(model, low), _place(model, high)
        spans.append(
            [f"{first} to {last}", f"up to {last}", f"from {first} on", "anywhere"][
                is_low + 2 * is_high
            ]
        )
    return ", or ".join(spans)


def _located(model: ThresholdTables, own: Break) -> str:
    where = axes.spelled_location(own.location, model.variable, model.shape)
    if own.cutoff:
        where += f" ({100 * model.about.level:g}% interval {_interval(model, own)})"
    return f"{where} where {model.axis.where(own.group)}" if model.axis.by else where


def _where(model: ThresholdTables) -> str:
    if len(model._shown) > _MOST_NAMED:
        return "as the table shows"
    return listed([_located(model, each) for each in model._shown])


def finding(model: ThresholdTables) -> list[str]:
    choice, name, phrase = model.choice, model.variable.source.label, model.calibration.phrase
    count = len(model._shown) // len(model._groups) if choice.has_thresholds else choice.count
    change, subject = _change(model, max(count, 1)), model.axis.effect or "the outcome"
    if choice.best == "threshold" and not model.strongest.cutoff and len(model.found) > 1:
        sentences = [
            f"There is a change along {name} ({phrase}). The model has {change} {_where(model)}."
        ]
    elif choice.best == "threshold":
        sentences = [f"There {'is' if count == 1 else 'are'} {change} {_where(model)}; {phrase}."]
        if choice.rival:
            sentences.append(f"The data cannot tell that from {_RIVALS[choice.rival]}.")
        elif choice.evidence and choice.evidence.line > -np.inf:
            sentences.append("Neither a steady trend nor a smooth curve does as well.")
    else:
        if choice.best == "nothing":
            first = f"There is no clear evidence of {_change(model)} along {name} ({phrase})."
        else:
            how = "bends along" if choice.best == "curve" else "changes with"
            first = f"{subject[0].upper()}{subject[1:]} {how} {name} ({phrase}), but "
            if choice.rival:
                first += f"the data cannot tell {change} from {_RIVALS[choice.best]}."
            else:
                first += f"as {_RIVALS[choice.best]}: there is no threshold."
        sentences = [first]
        if choice.has_thresholds:
            put = "The best fit puts" if model.strongest.cutoff else "The model has"
            sentences.append(f"{put} {_change(model, count)} {_where(model)}.")
        elif choice.rival:
            sentences.append("The tables show what holds if it is a threshold.")
    if choice.has_thresholds:
        sentences += _differences(model) if model.axis.by else [_effects(model)]
    if choice.best == "curve" and not model.axis.partners:
        sentences.append(f"For the curve, use smooth with s({model.variable.source.spelling}).")
    return [" ".join(sentences), model.calibration.sentence]


def _differences(model: ThresholdTables) -> list[str]:
    if np.isnan(model.p_differ):
        return []
    claim = "differ" if model.p_differ <= LEVEL else "do not clearly differ"
    return [f"The groups' thresholds {claim} ({p_phrase(model.p_differ)})."]


def _slope_unit(model: ThresholdTables) -> tuple[str, float]:
    variable = model.variable
    return axes.time_unit(variable) if variable.is_date else (f"unit of {variable.source.label}", 1)


def _effects(model: ThresholdTables) -> str:
    is_one, variable, family = len(model.found) == 1, model.variable, model.fitted_family()
    values = (model.effects[:2] if is_one else model.segments)["estimate"].to_numpy()
    per, length = _slope_unit(model)
    values = values * (length if model.shape != "step" else 1.0)
    sides = ("up to there", "beyond") if model.shape == "step" else ("below it", "above")
    is_mean, ratio = model.shape == "step" and not model.axis.effect_of, family.ratio_name
    with np.errstate(over="ignore"):
        if is_mean:
            there = model.family_along(variable, np.full(values.size, model.strongest.location))
            subject, values = family.mean_name, there.mean(values)
        elif model.axis.effect_of:
            subject = f"{ratio or 'difference'} for {model.axis.effect_of.source.label}"
            subject = subject if model.shape == "step" else f"change in the {subject} per {per}"
            values = np.exp(values) if ratio else values
        else:
            subject, values = f"{ratio or 'slope'} per {per}", np.exp(values) if ratio else values
    digits = (
        max(map(digits_apart, values[1:], values[:-1], strict=True)) if ratio and not is_mean else 3
    )
    figures = [number(each, digits) for each in values]
    sentence = f"The {subject} is {figures[0]} {sides[0]}, and {figures[1]} {sides[1]}"
    if not is_one:
        sentence = f"From segment to segment, the {subject} is {listed(figures)}"
    if model.shape != "step" and _is_bent(model):
        sentence += ", right beside it" if is_one else ", in their middles"
    is_held = is_mean or (model._interacts(variable) and not model.axis.effect_of)
    held = model.held(variable) if is_held else ""
    return sentence + (f", with {held}." if held else ".")


def _is_bent(model: ThresholdTables) -> bool:
    """Whether the variable's slope changes elsewhere too."""
    pair, variable = model._typical(2), model.variable
    first, last = (
        model.axis.of_effect(pair, partial(slope_of, model.encoding, variable=variable, value=each))
        for each in np.interp([0.1, 0.9], [0, 1], variable.extent)
    )
    return not np.allclose(first, last, rtol=1e-4, atol=1e-6 / np.ptp(variable.extent))


def sections(model: ThresholdTables) -> list[Section]:
    name, level = model.variable.source.label, model.about.level
    unit, length = _slope_unit(model)
    per, factors = f" per {unit}" * model.variable.is_date, [length] * (len(COLUMNS) - 1) + [1]
    line = model.single_line.to_frame().T * factors
    title = (
        f"Association with {name}"
        if not model.axis.effect
        else f"Along {name}, {model.axis.effect}"
    )
    if not model.choice.may_have_thresholds:
        shown = for_display(line, model.family, np.zeros(1, dtype=bool))
        return [_tests(model), section(f"{title} (slope{per})", shown, level)]
    if len(model.found) == 1:
        table, count = model.effects[COLUMNS], 2
    else:
        table = model.segments[COLUMNS].set_axis(_spans(model))
        count = len(table)
    is_level = (np.arange(-1, len(table)) >= 0) & (np.arange(-1, len(table)) < count)
    is_level &= model.shape == "step" and not model.axis.effect_of
    table = pd.concat([line, table if model.shape == "step" else table * factors])
    table.loc[is_level, "p_value"] = np.nan
    kinds = "levels, but for the single line" if model.shape == "step" else "slopes"
    title += f" ({kinds}{per})"
    effects = section(title, for_display(table, model.family, is_level), level)
    return [_thresholds(model), _tests(model), effects, *_percentages(model)]


def _spans(model: ThresholdTables) -> list[str]:
    spans = []
    for group in model._groups:
        edges = [_place(model, each) for each in model._edges(group)]
        prefix = f"{model.axis.by.levels[group or 0]}: " if model.axis.by else ""
        spans += [f"{prefix}{low} to {high}" for low, high in pairwise(edges)]
    return spans


def _thresholds(model: ThresholdTables) -> Section:
    ordered = [model.found[place] for place in model._order]
    headings = ["", model.variable.source.label, f"{100 * model.about.level:g}% interval", "p"]
    rows = [
        [
            label,
            _place(model, own.location),
            _interval(model, own) if own.cutoff else "given",
            probability(own.p_value),
        ]
        for label, own in zip(model._labels(), ordered, strict=True)
    ]
    return Section("Thresholds" if model.breaks else "If it is a threshold", headings, rows)


def _tests(model: ThresholdTables) -> Section:
    names = {0: "no change", 1: "no more than 1 threshold"}
    rows = [
        [names.get(count, f"no more than {count} thresholds"), probability(p_value)]
        for count, p_value in model.selection["p_value"].items()
    ]
    if not np.isnan(model.p_differ):
        rows.append(["the same threshold in all groups", probability(model.p_differ)])
    title = "Tests, allowing for the search" if model.strongest.cutoff else "Test"
    return Section(title, ["hypothesis", "p"], rows)


def _percentages(model: ThresholdTables) -> list[Section]:
    if not model._has_percentages:
        return []
    names = {"percent_change": "estimate", "percent_low": "ci_low", "percent_high": "ci_high"}
    averages = [" ".join(map(str, np.atleast_1d(key))) for key in model.average_slope.index]
    table = pd.concat([model.segments, model.average_slope])[list(names)].rename(columns=names)
    per = "year" if model.variable.is_date else f"unit of {model.variable.source.label}"
    return [
        section(
            f"Percent change per {per}", table.set_axis(_spans(model) + averages), model.about.level
        )
    ]


def method(model: ThresholdTables) -> str:
    """To follow the words for the regression."""
    by, name = model.axis.by, model.variable.source.label
    text = f" and {_change(model, len(model._own(model._groups[0])))} along {name}"
    text += f" for each {by.source.label}" if by else ""
    if not model.strongest.cutoff:
        return f"{text}, at a place that was given in advance. {model.calibration.sentence}"
    sentences = [
        f"{text}, at the global maximum of the likelihood. A threshold's interval inverts the "
        "profile likelihood (Hansen, 2000), and the effects' intervals allow for its being "
        "estimated.",
        model.calibration.sentence,
    ]
    if len(model.choice.p_values) > 1:
        sentences.append(
            "The number of thresholds was chosen by testing for one more, at the 5% level, until "
            "none was found (Bai and Perron, 1998)."
        )
    if model.choice.evidence:
        sentences.append(
            "Approximate Bayes factors compared the thresholds with a trend and a smooth curve."
        )
    if by:
        sentences.append(
            "The groups' thresholds were compared by a simulated likelihood ratio test."
        )
    return " ".join(sentences)
