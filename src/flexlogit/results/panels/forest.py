"""Forest plots: estimates with their intervals, a line each."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from flexlogit.report.document import Layer, Panel, estimate_cell, p_cell

_MOST_LINES = 50


def _panels(
    title: str, x_label: str, lines: Sequence[tuple[str, ...]], cells: np.ndarray, is_ratio: bool
) -> list[Panel]:
    """The first of the `lines` has the headings. `cells` has the others' estimates and ends."""
    with np.errstate(divide="ignore"):
        even = np.log(cells) if is_ratio else cells
    known, panels = even[np.isfinite(even).all(axis=1)], []
    # An interval that says nothing must not squeeze the others.
    most = 2 * np.median(known[:, 2] - known[:, 1]) if known.size else 1.0
    shown = np.clip(known, known[:, :1] - most, known[:, :1] + most)
    ends = np.array([shown.min(initial=0.0), shown.max(initial=0.0)])
    ends += 0.05 * (np.ptp(ends) or 1.0) * np.array([-1, 1])
    limits = np.exp(np.clip(ends, -200, 200)) if is_ratio else ends
    for first in range(0, len(cells), _MOST_LINES):
        own = np.clip(cells[first : first + _MOST_LINES], *limits)
        layers = [
            Layer("mark", np.array([float(is_ratio)]), color=None),
            Layer("forest", np.arange(1, len(own) + 1), own.T),
        ]
        texts = lines[0], *lines[first + 1 : first + 1 + _MOST_LINES]
        label = x_label[0].upper() + x_label[1:]
        panels.append(
            Panel(title, label, "", layers, x_limits=tuple(limits), lines=texts, log_x=is_ratio)
        )
    return panels


def estimates(table: pd.DataFrame, name: str, is_ratio: bool, level: float) -> list[Panel]:
    cells = table[["estimate", "ci_low", "ci_high"]].to_numpy()
    keys = (key if isinstance(key, str) else f"{key[1]}, cluster {key[0]}" for key in table.index)
    lines = [("", f"Estimate ({100 * level:g}% CI)", "p")] + [
        (key, estimate_cell(row, is_ratio), p_cell(p))
        for key, row, p in zip(keys, cells, table["p_value"], strict=True)
    ]
    return _panels("Coefficients", name, lines, cells, is_ratio)


def subgroups(table: pd.DataFrame, name: str, is_ratio: bool, level: float) -> list[Panel]:
    """A panel for each comparison of the exposure."""
    panels, has_events = [], "events" in table
    headings = "Events/total" if has_events else "N", f"Estimate ({100 * level:g}% CI)"
    for contrast, own in table.groupby(level=2, sort=False):
        lines: list[tuple[str, ...]] = [("", *headings, "p for interaction")]
        cells = []
        for column, rows in own.groupby(level=0, sort=False):
            if len(rows) > 1:
                lines.append((column, "", "", p_cell(rows["p_interaction"].iloc[0])))
                cells.append([np.nan] * 3)
            for (_, label, _), row in rows.iterrows():
                cells.append([float(row[each]) for each in ("estimate", "ci_low", "ci_high")])
                count = (f"{row['events']:,.0f}/" if has_events else "") + f"{row['n']:,.0f}"
                label = f"    {label}" if len(rows) > 1 else column
                lines.append((label, count, estimate_cell(cells[-1], is_ratio), ""))
        title = f"{table.index.names[2]}: {contrast}"
        panels += _panels(title, name, lines, np.array(cells), is_ratio)
    return panels
