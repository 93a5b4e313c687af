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


def _marks(model: ThresholdModel) -> list[Layer]:
    best = on_axis(np.array([model.best]), model.variable.is_date)
    ends = on_axis(np.array(model.ends), model.variable.is_date)
    return [
        Layer("mark", best, label="Threshold", color=1),
        Layer("span", ends, label=f"Its {100 * model.about.level:g}% interval", color=1),
    ]


def profile(model: ThresholdModel) -> list[Panel]:
    x = on_axis(model.stops, model.variable.is_date)
    layers = [
        Layer("step" if SHAPES[model.shape].jumps else "line", x, model.heights, "Profile"),
        Layer("level", x, np.array([model.loglik - model.cutoff]), "Cut-off", None, faint=True),
        *_marks(model),
    ]
    return [Panel("Profile likelihood", model.variable.source.label, "Log-likelihood", layers)]


def fit(model: ThresholdModel) -> list[Panel]:
    variable, family = model.variable, model.fitted_family()
    either_side = [model.best, np.nextafter(model.best, np.inf)]
    grid = np.union1d(np.linspace(*variable.extent, 200), either_side)
    eta, error = model.link_along(variable, grid, errors=True)
    assert error is not None
    margin = model.estimates.multiplier(model.about.level) * error
    x = on_axis(grid, variable.is_date)
    mean = model.family_along(variable, grid).mean
    layers = [
        Layer("band", x, mean(np.array([eta - margin, eta + margin]))),
        Layer("line", x, mean(eta), "Fit"),
        *_marks(model),
    ]
    if model.training is not None:
        layers.insert(0, _data_layer(model, model.training))
    title = CHANGES[model.shape].capitalize()
    if model.held(variable):
        title += ", other terms typical"
    # Rates that differ many times over would hide their bend along the axis.
    is_rate = family.link_name == "log" or (family.link_name == "logit" and eta.max() < -1)
    is_steep = is_rate and not family.levels and 3 < np.ptp(eta) < 12
    return [Panel(title, variable.source.label, model.response.label, layers, log_y=is_steep)]


def _data_layer(model: ThresholdModel, frame: Frame) -> Layer:
    """The fit at typical values plus the residuals, which without other terms is the data."""
    family = model.fitted_family()
    z, outcome = model.variable.read(frame), model.response.read(frame)
    eta = model.link_at(frame)
    residual = family.observed(outcome) - outcome.trials * family.mean(eta)
    is_single = len(z) <= _MOST_SINGLE_POINTS and model.event is None
    if is_single:
        where = np.arange(len(z))
    else:
        where = diagnostics.bins(z, int(np.clip(len(z) // 25, 8, 40)), model.best)

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(where, values * outcome.shares)

    size = total(outcome.trials)
    typical = model.link_along(model.variable, z)[0]
    here, there = (total(outcome.trials * family.mean_slopes(each)[0]) for each in (eta, typical))
    moved = total(residual) * there / np.maximum(here, 1e-300)
    means = model.family_along(model.variable, z).mean(typical)
    heights = (total(outcome.trials * means) + moved) / size
    x = on_axis(total(outcome.trials * z) / size, model.variable.is_date)
    return Layer("points", x, heights, "Data" if is_single else "Data, binned", None)
