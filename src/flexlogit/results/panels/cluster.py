"""The plots of a cluster model."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from flexlogit.design.encoding import Variable
from flexlogit.errors import OptionError, suggestion
from flexlogit.report.document import Layer, Panel
from flexlogit.results.axes import on_axis, thinned

if TYPE_CHECKING:
    from flexlogit.results.cluster import ClusterModel


def selection(model: "ClusterModel") -> list[Panel]:
    column = "bic" if model.criterion == "bootstrap" else model.criterion
    k, values = model.selection.index.to_numpy(), model.selection[column].to_numpy()
    usable = model.selection["identified"].to_numpy() | (model.criterion == "lgc")
    layers = [
        Layer("line", k[usable], values[usable], faint=True),
        Layer("points", k[usable], values[usable]),
    ]
    if not usable.all():
        layers.append(Layer("points", k[~usable], values[~usable], "Not identified", None))
    layers.append(Layer("mark", np.array([model.k]), label="Chosen", color=1))
    return [
        Panel(
            "Choosing the number of clusters",
            "Number of clusters",
            f"{column.upper().replace('LGC', 'LG-C')} (lower is better)",
            layers,
            whole_x=True,
        )
    ]


def _plotted_variable(model: "ClusterModel", name: str | None) -> Variable | None:
    by_name = {each.source.label: each for each in model.encoding.variables}
    if name is None:  # A measurement shows more than an indicator or a factor does.
        return min(
            by_name.values(),
            key=lambda each: bool(each.levels) or each.extent == (0, 1),
            default=None,
        )
    if name not in by_name:
        raise OptionError(f"The model has no covariate {name!r}. {suggestion(name, by_name)}")
    return by_name[name]


def clusters(model: "ClusterModel", x: str | None = None) -> list[Panel]:
    variable = _plotted_variable(model, x)
    names = () if variable is None else variable.levels
    is_date = variable is not None and variable.is_date
    grid = np.linspace(*(variable.extent if variable else (-0.4, 0.4)), len(names) or 100)
    values = model._typical(grid.size, {variable.source: grid} if variable else {})
    layers, frame = [], model.training
    if frame is not None:
        rows = thinned(len(frame))
        outcome, labels = (
            model.response.read(frame).take(rows),
            model.labels.dropna().to_numpy(int)[rows],
        )
        where = variable.read(frame)[rows] if variable else np.zeros(rows.size)
        if variable is None or names:
            where = where + np.random.default_rng(0).uniform(-0.2, 0.2, rows.size)
        observed = outcome.y / outcome.trials
        if model.family.name != "binomial":  # At an offset of zero, like the curves.
            observed = (
                observed - outcome.offset
                if model.sigma is not None
                else observed / np.exp(outcome.offset)
            )
        layers = [
            Layer(
                "points",
                on_axis(where[labels == c], is_date),
                observed[labels == c],
                color=c,
                faint=rows.size > 400,
            )
            for c in range(model.k)
        ]
    for c, share in enumerate(model.proportions):
        mean = model.family.mean(model._linear(values, np.zeros(grid.size), False, c)[0])
        layers.append(Layer("line", on_axis(grid, is_date), mean, f"Cluster {c} ({share:.0%})", c))
    others = ", other terms typical" if len(model.encoding.variables) > 1 else ""
    label = variable.source.label if variable else ""
    panel = Panel(f"Each cluster's regression{others}", label, model.response.label, layers)
    return [
        replace(
            panel,
            x_names=names if variable else ("",),
            whole_x=variable is not None and variable.extent == (0, 1),
        )
    ]
