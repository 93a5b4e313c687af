"""The plots of a threshold model."""

from dataclasses import replace

import numpy as np

from flexlogit.design.frame import Frame
from flexlogit.design.scenario import Scenario
from flexlogit.methods.change.shapes import SHAPES
from flexlogit.report.document import Layer, Panel
from flexlogit.results.axes import on_axis
from flexlogit.results.breaks import Break
from flexlogit.results.change import CHANGES
from flexlogit.results.panels import diagnostics
from flexlogit.results.threshold_tables import ThresholdTables

_MOST_SINGLE_POINTS = 400


def _marks(model: ThresholdTables, breaks: list[Break]) -> list[Layer]:
    """Each kind has one entry in the legend."""
    is_date, layers = model.variable.is_date, list[Layer]()
    name = "Threshold" if model.choice.has_thresholds else "Best candidate"
    labels = {"mark": name, "span": f"Its {100 * model.about.level:g}% interval"}
    for own in breaks:
        parts = [("mark", (own.location,)), *(("span", each) for each in own.regions if own.cutoff)]
        for kind, values in parts:
            x = on_axis(np.array(values), is_date)
            layers.append(Layer(kind, x, label=labels.pop(kind, None), color=1))
    return layers


def profile(model: ThresholdTables) -> list[Panel]:
    panels, kind = [], "step" if SHAPES[model.shape].jumps else "line"
    for place, label in zip(model._order, model._labels(), strict=True):
        own = model.found[place]
        x = on_axis(own.stops, model.variable.is_date)
        layers = [
            Layer(kind, x, own.heights, "Profile"),
            Layer("level", x, np.array([model.loglik - own.cutoff]), "Cut-off", None, faint=True),
            *_marks(model, [own]),
        ]
        title = "Profile likelihood" + f": {label}" * bool(label)
        panels.append(Panel(title, model.variable.source.label, "Log-likelihood", layers))
    return panels


def fit(model: ThresholdTables) -> list[Panel]:
    """One panel for each group, or for each level whose effect changes."""
    partner = model.axis.by or model.axis.effect_of
    levels = range(len(partner.levels)) if partner and partner.levels else [None]
    return [_fit(model, each) for each in levels]


def _rows(model: ThresholdTables, level: int | None, values: np.ndarray) -> Scenario:
    rows = model._typical(values.size).where(model.variable, values)
    return rows if level is None else rows.where(model.axis.partners[0], level)


def _fit(model: ThresholdTables, level: int | None) -> Panel:
    variable, family = model.variable, model.fitted_family()
    breaks = [each for each in model.found if each.group in (None, level)]
    cuts = np.array([each.location for each in breaks])
    ends = [*model.shown_range(variable), *cuts]
    grid = np.union1d(np.linspace(min(ends), max(ends), 200), [cuts, np.nextafter(cuts, np.inf)])
    rows = _rows(model, level, grid)
    eta, error = model._linear(rows.values, np.zeros(grid.size), "response", None)
    assert error is not None
    margin = model.estimates.multiplier(model.about.level) * error
    x, mean = on_axis(grid, variable.is_date), model._random_part(rows, None, None).family.mean
    layers = [
        Layer("band", x, mean(np.array([eta - margin, eta + margin]))),
        Layer("line", x, mean(eta), "Fit"),
        *_marks(model, breaks),
    ]
    if model.training is not None and not (model.response.times or family.is_relative):
        frame = model.training
        if level is not None:
            frame = frame.take(np.flatnonzero(model.axis.partners[0].read(frame) == level))
        data = _data_layer(model, frame, level, cuts)
        is_shown = (x[0] <= data.x) & (data.x <= x[-1])
        layers.insert(0, replace(data, x=data.x[is_shown], y=data.y[is_shown]))
    title = CHANGES[model.shape].capitalize() if len(breaks) == 1 else f"{len(breaks)} thresholds"
    if level is not None:
        title = model.axis.partners[0].names(True)[level]
    if model.held(variable, *model.axis.partners * (level is not None)):
        title += ", other terms typical"
    # Rates that differ many times over would hide their bend along the axis.
    is_rate = family.link_name == "log" or (family.link_name == "logit" and eta.max() < -1)
    is_steep = is_rate and not family.levels and 3 < np.ptp(eta) < 12
    is_steep |= family.is_relative
    return Panel(title, variable.source.label, model.response.label, layers, log_y=is_steep)


def _data_layer(model: ThresholdTables, frame: Frame, level: int | None, cuts: np.ndarray) -> Layer:
    """The fit at typical values plus the residuals, which without other terms is the data."""
    family = model.fitted_family()
    z, outcome = model.variable.read(frame), model.response.read(frame)
    eta = model.link_at(frame)
    residual = family.observed(outcome) - outcome.trials * family.mean(eta)
    is_single = len(z) <= _MOST_SINGLE_POINTS and model.event is None
    if is_single:
        where = np.arange(len(z))
    else:
        where = diagnostics.bins(z, int(np.clip(len(z) // 25, 8, 40)), cuts.tolist())

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(where, values * outcome.shares)

    size, rows = total(outcome.trials), _rows(model, level, z)
    typical = model._linear(rows.values, np.zeros(z.size), None, None)[0]
    here, there = (total(outcome.trials * family.mean_slopes(each)[0]) for each in (eta, typical))
    moved = total(residual) * there / np.maximum(here, 1e-300)
    means = model._random_part(rows, None, None).family.mean(typical)
    heights = (total(outcome.trials * means) + moved) / size
    x = on_axis(total(outcome.trials * z) / size, model.variable.is_date)
    return Layer("points", x, heights, "Data" if is_single else "Data, binned", None)
