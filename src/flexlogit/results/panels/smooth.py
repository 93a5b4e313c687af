"""The plot of a curve."""

from typing import Any

import numpy as np

from flexlogit.errors import check_choice
from flexlogit.report.document import Layer, Panel, p_phrase
from flexlogit.results import axes
from flexlogit.results.axes import on_axis
from flexlogit.results.paper.traces import Trace

_BINS = 40
_BANDS = {"both": ("ci", "band"), "pointwise": ("ci",), "simultaneous": ("band",), "none": ()}


def curve(trace: Trace, table: Any, band: Any, p_values: dict[str, float]) -> Panel:
    band = {True: "both", False: "none", None: "none"}.get(band, band)
    check_choice("band", band, _BANDS)
    model, x = trace.lead, table.iloc[:, 0].to_numpy()
    heights = table.iloc[:, 1:]
    heights = heights.clip(1e-100, 1e100) if trace.is_ratio else heights  # Under separation.
    percent = f"{100 * model.about.level:g}%"
    names = {"ci": f"{percent} interval", "band": f"{percent} for the whole curve"}
    layers = [Layer("line", x, heights["estimate"].to_numpy(), "Estimate")]
    for each in _BANDS[band]:
        ends = heights[[f"{each}_low", f"{each}_high"]].to_numpy().T
        layers.append(Layer("band", x, ends, names[each], faint=each == "band" and band == "both"))
    levels = [float(trace.is_ratio)] * bool(trace.scale != "response" or trace.between)
    limits = _limits(layers, levels, trace.is_ratio, model.training is not None)
    layers += [Layer("level", x, np.array(levels), color=None, faint=True)] * len(levels)
    if model.training is not None:
        layers.append(_histogram(trace, axes.from_user(x[[0, -1]], trace.variable, "range")))
    title = trace.terms[0].label
    if trace.between:
        factor, low, high = trace.between
        title = f"{factor.source.label}: {factor.levels[high]} against {factor.levels[low]}"
    return Panel(
        title if trace.cluster is None else f"{title} in cluster {trace.cluster}",
        trace.variable.source.label,
        _y_label(trace),
        layers,
        log_y=trace.is_ratio,
        x_limits=(x[0], x[-1]),
        y_limits=limits,
        caption="; ".join(f"{name} {p_phrase(p)}" for name, p in p_values.items() if p == p),
    )


def _limits(
    layers: list[Layer], levels: list[float], is_log: bool, has_histogram: bool
) -> tuple[float, float] | None:
    """The estimate and its bands, as far as those are no more than twice their usual width."""
    estimate, *bands = (np.log(each.y) if is_log else each.y for each in layers)
    shown = [estimate, np.log(levels) if is_log else levels]
    for gaps in (np.nan_to_num(each - estimate) for each in bands):
        most = 2 * np.quantile(np.abs(gaps), 0.6, axis=1, keepdims=True)
        shown += list(estimate + np.clip(gaps, -most, most))
    low, high = (each(np.concatenate(shown)) for each in (np.nanmin, np.nanmax))
    if not 0 < high - low < np.inf:
        return None
    ends = np.array([low, high]) + (high - low) * np.array(
        [-0.17 if has_histogram else -0.04, 0.12]
    )
    return tuple(np.exp(np.clip(ends, -200, 200)) if is_log else ends)


def _histogram(trace: Trace, ends: np.ndarray) -> Layer:
    model, term = trace.lead, trace.terms[0]
    frame = model._frame(None, (), {})
    values, shares = trace.variable.read(frame), model.response.shares(frame)
    shares = ~model.gaps_in(trace.variable) * (1.0 if shares is None else shares)
    if term.by and term.level is not None:
        shares = (term.by.read(frame) == term.level) * shares
    # Rounded values need bins that each hold as many of them.
    step = np.diff(np.unique(values[axes.thinned(values.size, 50_000)])).min(initial=np.ptp(ends))
    width = step * np.ceil(np.ptp(ends) / _BINS / step)
    edges = np.arange(ends[0] - step / 2, ends[1] + width, width)
    counts = np.histogram(values, edges, weights=shares)[0] + 1e-300
    return Layer("histogram", on_axis(edges, trace.variable.is_date), counts, "Distribution", None)


def _y_label(trace: Trace) -> str:
    model, term, variable = trace.lead, trace.terms[0], trace.variable
    family, outcome = model.family, model.response.label
    if trace.scale == "response" and not trace.between:
        return outcome
    if trace.is_ratio:
        label = str(family.ratio_name)
    elif family.link_name == "identity" or trace.scale == "response":
        label = f"difference in {outcome.replace('Probability', 'probability')}"
    else:
        label = f"difference in {family.scale_name}"
    if term.by and term.is_coefficient and not trace.between:
        label += f" {'for' if term.by.levels else 'per unit of'} {term.by.source.label}"
    if trace.anchor is not None:
        is_daily = variable.is_date and np.ptp(variable.extent) > 30
        place = axes.spelled(
            np.floor(trace.anchor) if is_daily else trace.anchor, variable.is_date, 3
        )
        label += f" against {variable.source.label} = {place}"
    return label[0].upper() + label[1:]
