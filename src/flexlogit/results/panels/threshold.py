"""The plots of a threshold model."""

from typing import TYPE_CHECKING

import numpy as np

from flexlogit.design.frame import Frame
from flexlogit.methods.change.series import SHAPES
from flexlogit.report.document import Layer, Panel
from flexlogit.results.axes import on_axis
from flexlogit.results.change import CHANGES
from flexlogit.results.panels import diagnostics

if TYPE_CHECKING:
    from flexlogit.results.threshold import ThresholdModel

_MOST_SINGLE_POINTS = 400


def _marks(model: "ThresholdModel") -> list[Layer]:
    best = on_axis(np.array([model.best]), model.variable.is_date)
    ends = on_axis(np.array(model.ends), model.variable.is_date)
    return [
        Layer("mark", best, label="Threshold", color=1),
        Layer("span", ends, label=f"Its {100 * model.about.level:g}% interval", color=1),
    ]


def profile(model: "ThresholdModel") -> list[Panel]:
    x = on_axis(model.stops, model.variable.is_date)
    layers = [
        Layer("step" if SHAPES[model.shape].jumps else "line", x, model.heights, "Profile"),
        Layer("level", x, np.array([model.loglik - model.cutoff]), "Cut-off", None, faint=True),
        *_marks(model),
    ]
    return [Panel("Profile likelihood", model.variable.source.label, "Log-likelihood", layers)]


def fit(model: "ThresholdModel") -> list[Panel]:
    variable, family = model.variable, model.family
    either_side = [model.best, np.nextafter(model.best, np.inf)]
    grid = np.union1d(np.linspace(*variable.extent, 200), either_side)
    eta, error = model.link_along(variable, grid, errors=True)
    assert error is not None
    margin = model.estimates.multiplier(model.about.level) * error
    x = on_axis(grid, variable.is_date)
    layers = [
        Layer("band", x, family.mean(np.array([eta - margin, eta + margin]))),
        Layer("line", x, family.mean(eta), "Fit"),
        *_marks(model),
    ]
    if model.training is not None:
        layers.insert(0, _data_layer(model, model.training))
    title = CHANGES[model.shape].capitalize()
    if any(each.source != variable.source for each in model.encoding.variables):
        title += ", other terms typical"
    # Rates that differ many times over would hide their bend along the axis.
    is_rate = family.name == "poisson" or (family.name == "binomial" and eta.max() < -1)
    is_steep = is_rate and 3 < np.ptp(eta) < 12
    return [Panel(title, variable.source.label, model.response.label, layers, log_y=is_steep)]


def _data_layer(model: "ThresholdModel", frame: Frame) -> Layer:
    """The fit at typical values plus the residuals, which without other terms is the data."""
    family = model.family
    z, outcome = model.variable.read(frame), model.response.read(frame)
    _, residual, weight = family.rows(model.link_at(frame), outcome)
    is_single = len(z) <= _MOST_SINGLE_POINTS and model.event is None
    if is_single:
        where = np.arange(len(z))
    else:
        where = diagnostics.bins(z, int(np.clip(len(z) // 25, 8, 40)), model.best)

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(where, values * outcome.counts)

    size = total(outcome.trials)
    mean = family.mean(model.link_along(model.variable, z)[0])
    slope = total(outcome.trials * family.unit_variance(mean)) / np.maximum(total(weight), 1e-300)
    heights = (total(outcome.trials * mean) + total(residual) * slope) / size
    x = on_axis(total(outcome.trials * z) / size, model.variable.is_date)
    return Layer("points", x, heights, "Data" if is_single else "Data, binned", None)
