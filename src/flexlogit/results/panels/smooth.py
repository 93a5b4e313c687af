"""The plots of a smooth model."""

from typing import TYPE_CHECKING, Any

import numpy as np

from flexlogit.report.document import Layer, Panel
from flexlogit.results import axes
from flexlogit.results.axes import on_axis, thinned

if TYPE_CHECKING:
    from flexlogit.results.smooth import CurveTerm, SmoothModel

MOST_SHOWN = 12


def curves(
    model: "SmoothModel", term: str | None = None, reference: Any = None, scale: str = "ratio"
) -> list[Panel]:
    terms = model._terms[:MOST_SHOWN] if term is None else [model._term(term)]
    return [_curve_panel(model, each, reference, scale) for each in terms]


def _curve_panel(model: "SmoothModel", term: "CurveTerm", reference: Any, scale: str) -> Panel:
    table, variable = model.curve(term.label, reference, scale=scale), term.covariate
    name, x = variable.source.label, table.iloc[:, 0].to_numpy()
    estimate, _, low, high, band_low, band_high = table.iloc[:, 1:].to_numpy().T
    percent = f"{100 * model.about.level:g}%"
    is_ratio = scale == "ratio" and model.family.ratio_name is not None
    if is_ratio:  # A separated curve would overflow the axis.
        estimate, low, high, band_low, band_high = np.clip(
            [estimate, low, high, band_low, band_high], 1e-12, 1e12
        )
    layers = [
        Layer("line", x, estimate, "Estimate"),
        Layer("band", x, np.array([low, high]), f"{percent} interval"),
        Layer(
            "band",
            x,
            np.array([band_low, band_high]),
            f"{percent} for the whole curve",
            faint=True,
        ),
    ]
    if scale != "response":
        layers.append(Layer("level", x, np.array([float(is_ratio)]), color=None, faint=True))
    if model.training is not None:
        values = variable.read(model.training)
        if term.by and term.level is not None:
            values = values[term.by.read(model.training) == term.level]
        rug = np.sort(values[thinned(values.size, 50_000)])
        layers.append(
            Layer("rug", on_axis(rug[thinned(rug.size, 400)], variable.is_date), color=None)
        )
    y_label = model.response.label
    if scale != "response":
        change = (
            "difference in "
            f"{y_label if model.family.ratio_name is None else model.family.link_name}"
        )
        y_label = (model.family.ratio_name or "") if is_ratio else change
        if term.by and term.is_coefficient:
            y_label += f" per unit of {term.by.source.label}"
        elif reference is not None or scale == "ratio":
            anchor = (
                variable.typical
                if reference is None
                else axes.from_user(reference, variable, "reference")[0]
            )
            y_label += f" against {name} = {axes.spelled(anchor, variable.is_date, 3)}"
    return Panel(
        term.label,
        name,
        y_label[0].upper() + y_label[1:] if scale != "response" else y_label,
        layers,
        log_y=is_ratio,
    )
