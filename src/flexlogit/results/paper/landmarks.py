"""Places on a curve: its lowest or highest point, and where it reaches a given value."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from flexlogit.design import editing
from flexlogit.errors import DataError, FitError, OptionError, check_between
from flexlogit.results import axes
from flexlogit.results.paper.traces import Trace


def extreme(trace: Trace, sign: int, level: float) -> pd.Series:
    """An interval that reaches an end of the search runs on to the end of the data."""
    variable, draws, place = trace.variable, trace.drawn_lowest(sign), trace.lowest(sign)
    low, high = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], method="inverted_cdf")
    for each in trace.lead.bends(variable):  # At a threshold, it is no surer than that is.
        if np.isclose(each[0], place, rtol=0, atol=1e-6 * np.ptp(variable.extent)):
            low, high = min(low, each[1]), max(high, each[2])
    if np.isfinite(draws).mean() > 0.5 and (kinks := _kinks(trace, sign)):
        low, high = min(low, np.mean(kinks, axis=0)[0]), max(high, np.mean(kinks, axis=0)[1])
    ends = np.clip([place, min(low, place), max(high, place)], *variable.extent)
    cells = [*(axes.to_user(each, variable.is_date) for each in ends), np.isfinite(draws).mean()]
    return pd.Series(cells, ["estimate", "ci_low", "ci_high", "inside"], name=variable.source.label)


def _kinks(trace: Trace, sign: int) -> list[np.ndarray]:
    """For each model, the interval of a V-shaped threshold that the data do not rule out.

    Smoothing moves the point of a lopsided V toward its flatter side, by more than the curve's own
    interval allows.
    """
    found, name = [], trace.variable.source.column
    for model, term in zip(trace.members, trace.terms, strict=True):
        origin, is_spline = model.origin, any(t.label == term.label for t in model._terms)
        if origin is None or origin.verb != "smooth" or term.by or not (name and is_spline):
            continue
        with suppress(DataError, FitError):  # Too few values for a threshold.
            formula = editing.plain(origin.formula, name)
            kink = origin.refit(formula, verb="threshold", at=name, breaks=1, draws=199)
            below, above = sign * kink.effects["estimate"].iloc[:2]
            if below < 0 < above and "threshold" in (kink.verdict, kink.rival):
                found.append(np.array(kink.strongest.ends))
    return found


def crossings(trace: Trace, target: float, level: float) -> pd.DataFrame:
    """The interval holds the nearby values whose own interval has the target (Fieller, 1954)."""
    target, variable = check_between("response", target, -np.inf, np.inf), trace.variable
    grid = trace.grid(variable.extent, 100)
    gaps = {name: each - target for name, each in trace.pointwise(grid, level).items()}
    cells = np.flatnonzero(np.diff(gaps["estimate"] >= 0))
    if not cells.size:
        low, high = (target + each(gaps["estimate"]) for each in (np.min, np.max))
        raise OptionError(
            f"Within the data, the curve of {variable.source.label!r} runs from {low:.3g} to "
            f"{high:.3g}, and never reaches {target:g}."
        )

    def root(name: str, cell: Any) -> float:
        ends = grid[cell : cell + 2]
        for _ in range(3):
            fine = np.linspace(ends[0], ends[1], 12)
            gap = trace.pointwise(fine, level)[name] - target
            first = int(np.argmax(np.diff(gap >= 0)))
            ends, gap = fine[first : first + 2], gap[first : first + 2]
        return float(ends[0] + np.ptp(ends) * gap[0] / (gap[0] - gap[1] + 1e-300))

    def end(place: Any, side: int) -> float:
        """Between the first point on that side that is ruled out, and its inner neighbour."""
        beyond = excluded[excluded > place][:1] if side > 0 else excluded[excluded <= place][-1:]
        if not beyond.size:
            return np.nan if variable.is_date else side * np.inf
        return root(
            "ci_low" if gaps["ci_low"][beyond[0]] > 0 else "ci_high", beyond[0] - (side > 0)
        )

    excluded = np.flatnonzero((gaps["ci_low"] > 0) | (gaps["ci_high"] < 0))
    places = np.array([root("estimate", each) for each in cells])
    slopes = replace(trace, is_slope=True).pointwise(places, level)["estimate"]
    columns = {"estimate": axes.on_axis(places, variable.is_date)}
    columns["std_error"] = trace.pointwise(places, level)["std_error"] / (np.abs(slopes) + 1e-300)
    for name, side in (("ci_low", -1), ("ci_high", 1)):
        columns[name] = axes.on_axis(np.array([end(c, side) for c in cells]), variable.is_date)
    directions = np.where(gaps["estimate"][cells] < 0, "rising", "falling")
    return pd.DataFrame(columns, pd.Index(directions, name=variable.source.label))
