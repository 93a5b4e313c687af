"""What a result has to say, apart from how it is shown."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

_HEADINGS = {
    "std_error": "std. error",
    "p_value": "p",
    "p_interaction": "p for interaction",
    "p_nonlinear": "p (not a line)",
    "loglik": "log-likelihood",
    "bic": "BIC",
    "aic": "AIC",
    "icl": "ICL",
    "lgc": "LG-C",
    "bootstrap": "p (k vs k+1)",
}
_ON_LIKELIHOOD_SCALE = ("loglik", "mixture_loglik", "bic", "aic", "icl", "lgc", "evidence")
# Controls and the marks that reorder text could rewrite a terminal or disguise a name.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Section:
    """A table whose cells are already text. The first `labels` columns name the rows."""

    title: str
    headings: list[str]
    rows: list[list[str]]
    labels: int = 1


@dataclass(frozen=True)
class Document:
    title: str
    facts: list[str]
    finding: list[str]
    sections: list[Section]
    notes: list[str]
    method: str = ""

    def relabelled(self, labels: Mapping[str, str] | None) -> Document:
        """With the user's words for the names of columns, in the finding and the tables."""
        worded = partial(_worded, labels or {})
        sections = [
            replace(
                each,
                title=worded(each.title),
                rows=[[*map(worded, row[: each.labels]), *row[each.labels :]] for row in each.rows],
            )
            for each in self.sections
        ]
        return replace(self, finding=list(map(worded, self.finding)), sections=sections)


@dataclass(frozen=True)
class Layer:
    """One thing drawn: line, step, band, bars, points, histogram, contour, forest, level, mark or
    span.
    """

    kind: str
    x: np.ndarray
    y: np.ndarray = field(default_factory=lambda: np.zeros(0))
    label: str | None = None
    color: int | None = 0  # A place in the palette, or None for grey.
    faint: bool = False
    z: np.ndarray | None = None  # The heights of a contour plot, a row for each y.


@dataclass(frozen=True)
class Panel:
    title: str
    x_label: str
    y_label: str
    layers: list[Layer]
    log_y: bool = False
    falling_y: bool = False
    x_names: tuple[str, ...] = ()  # Names for x = 0, 1, ...
    whole_x: bool = False
    x_limits: tuple[Any, Any] | None = None
    y_limits: tuple[float, float] | None = None
    caption: str = ""  # Under the title.
    # A forest plot has a line for each of these: its name, and the cells on its right.
    lines: tuple[tuple[str, ...], ...] = ()
    log_x: bool = False

    def relabelled(self, labels: Mapping[str, str] | None) -> Panel:
        """With the user's words for the names of columns."""
        worded = partial(_worded, labels or {})
        texts = {name: worded(getattr(self, name)) for name in ("title", "x_label", "y_label")}
        lines = tuple((worded(name), *cells) for name, *cells in self.lines)
        return replace(self, lines=lines, **texts)  # type: ignore[arg-type]


def _worded(labels: Mapping[str, str], text: str) -> str:
    """Words that are there already stay, though they may hold their column's name."""
    if not labels:
        return text
    words = {str(each): str(each) for each in labels.values()} | dict(labels)
    names = "|".join(map(re.escape, sorted(filter(None, words), key=len, reverse=True)))
    text = re.sub(rf"^s\(({names})\)$", r"\1", text)
    return re.sub(rf"(?<!\w)(?!p [=<])({names})(?!\w)", lambda found: str(words[found[0]]), text)


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: repr(found[0])[1:-1], text)


def number(value: float, digits: int = 3) -> str:
    if math.isnan(value):
        return ""
    if math.isinf(value):
        return "+∞" if value > 0 else "-∞"
    if value == 0:
        return "0"
    if not 1e-4 <= abs(value) < 1e9:
        return f"{value:.{digits - 1}e}"
    return f"{value:.{max(digits - 1 - math.floor(math.log10(abs(value))), 0)}f}"


def digits_apart(first: float, second: float) -> int:
    """Enough to tell two numbers apart, such as the ratios 1.0002 and 1.0005 for a small unit."""
    gap = abs(first - second)
    if not 0 < gap < math.inf:
        return 3
    return min(max(math.ceil(math.log10(max(abs(first), abs(second)) / gap)) + 1, 3), 9)


def estimate_cell(cells: Iterable[float], is_ratio: bool) -> str:
    """As journals print it: two decimals, or as many as a narrow interval needs."""
    estimate, low, high = cells
    if math.isnan(estimate):
        return ""
    if math.isnan(low):
        return f"{estimate:g} (reference)" if estimate == is_ratio else number(estimate)
    smallest = min(high - low, low if is_ratio else math.inf)
    decimals = max(2, math.ceil(-math.log10(smallest) + 0.5)) if 0 < smallest < math.inf else 2
    decimals = 0 if 100 < smallest < math.inf else decimals

    def shown(value: float) -> str:
        return (
            f"{value:.{decimals}f}"
            if decimals < 8 and abs(value) < 1e7
            else number(value, digits_apart(low, high))
        )

    return f"{shown(estimate)} ({shown(low)} to {shown(high)})"


def p_cell(value: float) -> str:
    """Never rounded across 0.05."""
    if math.isnan(value) or value < 0.001:
        return "" if math.isnan(value) else "<0.001"
    return f"{value:.{2 if value >= 0.1 else 4 if 0.0495 <= value < 0.05 else 3}f}"


def probability(value: float) -> str:
    return "<0.0001" if value < 1e-4 else number(value, 2)


def percentage(share: float) -> str:
    """Never rounded to 0% or 100%."""
    nearest = max(min(share, 1 - share), 1e-9)
    return f"{share:.{max(-2 - math.floor(math.log10(nearest)), 0) * (share < 1)}%}"


def p_phrase(value: float) -> str:
    return "p < 0.0001" if value < 1e-4 else f"p = {probability(value)}"


def listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def _cell(column: str, value: object, digits: int) -> str:
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if not isinstance(value, float):
        return "" if value is pd.NA or value is pd.NaT else str(value)
    if math.isnan(value):
        return ""
    if column.startswith("p_") or column == "bootstrap":
        return probability(value)
    return f"{value:.2f}" if column in _ON_LIKELIHOOD_SCALE else number(value, digits)


def section(title: str, table: pd.DataFrame, level: float = 0.95) -> Section:
    """Joins an interval's two ends in one column."""
    columns = {
        str(name or ""): list(map(str, table.index.get_level_values(i)))
        for i, name in enumerate(table.index.names)
    }
    has_ratio = any(name.endswith("ratio") for name in table.columns)
    usual = digits = [3] * len(table)
    if "ci_low" in table and table["ci_low"].dtype.kind == "M":
        table = table.rename(columns={"ci_low": "from", "ci_high": "to"})
    if "ci_low" in table:
        digits = list(map(digits_apart, table["ci_low"], table["ci_high"], strict=True))
    for name in table.columns:
        if name == "ci_low":
            ends = zip(table["ci_low"], table["ci_high"], digits, strict=True)
            columns[f"{100 * level:g}% interval"] = [
                "" if math.isnan(low) else f"{number(low, each)} to {number(high, each)}"
                for low, high, each in ends
            ]
        elif name != "ci_high":
            heading = _HEADINGS.get(name, name.replace("_", " "))
            # The interval belongs to the ratio, if there is one.
            is_centre = name.endswith("ratio") or (name == "estimate" and not has_ratio)
            cells = zip(table[name], digits if is_centre else usual, strict=True)
            columns[heading] = [_cell(name, *each) for each in cells]
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    return Section(title, list(columns), rows, table.index.nlevels)
