"""The plots of a threshold model."""

from typing import TYPE_CHECKING, Any

import numpy as np

from flexlogit.methods.change.series import SHAPES
from flexlogit.report.document import Layer, Panel
from flexlogit.results.axes import on_axis
from flexlogit.results.change import CHANGES
from flexlogit.results.panels import diagnostics

if TYPE_CHECKING:
    from flexlogit.results.threshold import ThresholdModel

_MOST_SINGLE_POINTS = 400


def _marks(model: "ThresholdModel") -> list[Layer]:
    is_date = model.variable.is_date
    return [
        Layer("mark", on_axis(np.array([model.best]), is_date), label="Threshold", color=1),
        Layer(
            "span",
            on_axis(np.array(model.ends), is_date),
            label=f"Its {100 * model.about.level:g}% interval",
            color=1,
        ),
    ]


def profile(model: "ThresholdModel") -> list[Panel]:
    x = on_axis(model.stops, model.variable.is_date)
    layers = [
        Layer("step" if SHAPES[model.shape].jumps else "line", x, model.heights, "Profile"),
        Layer("level", x, np.array([model.loglik - model.cutoff]), "Cut-off", None, faint=True),
    ]
    return [
        Panel(
            "Profile likelihood",
            model.variable.source.label,
            "Log-likelihood",
            layers + _marks(model),
        )
    ]


def _along(model: "ThresholdModel", z: np.ndarray, errors: bool) -> tuple[np.ndarray, Any]:
    return model._linear(
        model._typical(z.size, {model.variable.source: z}), np.zeros(z.size), errors
    )


def fit(model: "ThresholdModel") -> list[Panel]:
    variable, family = model.variable, model.family
    grid = np.union1d(
        np.linspace(*variable.extent, 200), [model.best, np.nextafter(model.best, np.inf)]
    )
    eta, error = _along(model, grid, True)
    margin, x = (
        model.estimates.multiplier(model.about.level) * error,
        on_axis(grid, variable.is_date),
    )
    layers = [
        Layer("band", x, family.mean(np.array([eta - margin, eta + margin]))),
        Layer("line", x, family.mean(eta), "Fit"),
    ]
    if model.training is not None:
        layers.insert(0, _data_layer(model))
    others = ", other terms typical" if len({each.source for each in model._variables}) > 1 else ""
    # Rates that differ many times over would hide their bend along the axis.
    is_steep = (
        family.ratio_name is not None
        and 3 < np.ptp(eta) < 12
        and (family.name == "poisson" or eta.max() < -1)
    )
    title = f"{CHANGES[model.shape].capitalize()}{others}"
    return [
        Panel(
            title,
            variable.source.label,
            model.response.label,
            layers + _marks(model),
            log_y=is_steep,
        )
    ]


def _data_layer(model: "ThresholdModel") -> Layer:
    """The fit at typical values plus the residuals, which without other terms is the data."""
    frame, family = model._frame(None, (), {}), model.family
    z, outcome = model.variable.read(frame), model.response.read(frame)
    _, residual, weight = family.rows(model._link(frame)[0], outcome)
    is_single = len(z) <= _MOST_SINGLE_POINTS and model.event is None
    where = (
        np.arange(len(z))
        if is_single
        else diagnostics.bins(z, int(np.clip(len(z) // 25, 8, 40)), model.best)
    )

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(where, values * outcome.counts)

    size, mean = total(outcome.trials), family.mean(_along(model, z, False)[0])
    slope = total(outcome.trials * family.unit_variance(mean)) / np.maximum(total(weight), 1e-300)
    heights = (total(outcome.trials * mean) + total(residual) * slope) / size
    x = on_axis(total(outcome.trials * z) / size, model.variable.is_date)
    return Layer("points", x, heights, "Data" if is_single else "Data, binned", None)
