"""The plot of a curve."""

from typing import TYPE_CHECKING, Any

import numpy as np

from flexlogit.design.frame import Frame
from flexlogit.report.document import Layer, Panel
from flexlogit.results import axes
from flexlogit.results.axes import on_axis, thinned

if TYPE_CHECKING:
    from flexlogit.results.curves import CurvedModel, CurveTerm


def curve(
    model: CurvedModel, term: CurveTerm, reference: Any, scale: str, cluster: int | None
) -> Panel:
    table = model.curve(term.label, reference, scale=scale, cluster=cluster)
    x = table.iloc[:, 0].to_numpy()
    heights = table.iloc[:, 1:].to_numpy().T
    is_ratio = scale == "ratio" and model.family.ratio_name is not None
    if is_ratio:  # A separated curve would overflow the axis.
        heights = np.clip(heights, 1e-12, 1e12)
    estimate, interval, band = heights[0], heights[2:4], heights[4:6]
    percent = f"{100 * model.about.level:g}%"
    layers = [
        Layer("line", x, estimate, "Estimate"),
        Layer("band", x, interval, f"{percent} interval"),
        Layer("band", x, band, f"{percent} for the whole curve", faint=True),
    ]
    if scale != "response":
        layers.append(Layer("level", x, np.array([float(is_ratio)]), color=None, faint=True))
    if model.training is not None:
        layers.append(_rug(model.training, term))
    y_label = _y_label(model, term, reference, scale)
    title = term.label if cluster is None else f"{term.label} in cluster {cluster}"
    return Panel(title, term.covariate.source.label, y_label, layers, log_y=is_ratio)


def _rug(frame: Frame, term: CurveTerm) -> Layer:
    values = term.covariate.read(frame)
    if term.by and term.level is not None:
        values = values[term.by.read(frame) == term.level]
    sample = np.sort(values[thinned(values.size, 50_000)])
    ticks = sample[thinned(sample.size, 400)]
    return Layer("rug", on_axis(ticks, term.covariate.is_date), color=None)


def _y_label(model: CurvedModel, term: CurveTerm, reference: Any, scale: str) -> str:
    if scale == "response":
        return model.response.label
    family, variable = model.family, term.covariate
    if family.link_name == "identity":
        label = f"difference in {model.response.label}"
    elif scale == "ratio" and family.ratio_name:
        label = family.ratio_name
    else:
        label = f"difference in {family.scale_name}"
    if term.by and term.is_coefficient:
        label += f" {'for' if term.by.levels else 'per unit of'} {term.by.source.label}"
    elif reference is not None or scale == "ratio":
        anchor = variable.typical
        if reference is not None:
            anchor = axes.from_user(reference, variable, "reference")[0]
        label += f" against {variable.source.label} = {axes.spelled(anchor, variable.is_date, 3)}"
    return label[0].upper() + label[1:]
