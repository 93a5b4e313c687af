"""The plots of a cluster model."""

from typing import TYPE_CHECKING

import numpy as np

from flexlogit.design.encoding import Variable
from flexlogit.design.frame import Frame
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
    criterion = column.upper().replace("LGC", "LG-C")
    title = "Choosing the number of clusters"
    y_label = f"{criterion} (lower is better)"
    return [Panel(title, "Number of clusters", y_label, layers, whole_x=True)]


def _plotted_variable(model: "ClusterModel", name: str | None) -> Variable | None:
    by_name = {each.source.label: each for each in model.encoding.variables}
    if name is None:  # A measurement shows more than an indicator or a factor does.
        return min(
            by_name.values(),
            key=lambda each: (bool(each.levels) or each.extent == (0, 1), not each.source.column),
            default=None,
        )
    if name not in by_name:
        raise OptionError(f"The model has no covariate {name!r}. {suggestion(name, by_name)}")
    return by_name[name]


def clusters(model: "ClusterModel", x: str | None = None) -> list[Panel]:
    variable = _plotted_variable(model, x)
    if variable is None:
        grid = np.linspace(-0.4, 0.4, 100)
    else:
        grid = np.linspace(*variable.extent, len(variable.levels) or 100)
    along = on_axis(grid, variable is not None and variable.is_date)
    layers = [] if model.training is None else _data_layers(model, model.training, variable)
    for cluster, share in enumerate(model.proportions):
        eta, _ = model.link_along(variable, grid, part=cluster)
        label = f"Cluster {cluster} ({share:.0%})"
        layers.append(Layer("line", along, model.fitted_family(cluster).mean(eta), label, cluster))
    others = ", other terms typical" if model.held(variable) else ""
    panel = Panel(
        title=f"Each cluster's regression{others}",
        x_label=variable.source.label if variable else "",
        y_label=model.response.label,
        layers=layers,
        x_names=variable.levels if variable else ("",),
        whole_x=variable is not None and variable.extent == (0, 1),
    )
    return [panel]


def _data_layers(model: "ClusterModel", frame: Frame, variable: Variable | None) -> list[Layer]:
    """Each cluster's rows. They are shown at an offset of zero, like the curves."""
    rows = thinned(len(frame))
    outcome = model.response.read(frame).take(rows)
    labels = model.labels.dropna().to_numpy(int)[rows]
    where = variable.read(frame)[rows] if variable else np.zeros(rows.size)
    if variable is None or variable.levels:
        where = where + np.random.default_rng(0).uniform(-0.2, 0.2, rows.size)
    x = on_axis(where, variable is not None and variable.is_date)
    y = model.family.observed(outcome) / model.family.sizes(outcome)
    if model.family.link_name == "identity":
        y = y - outcome.offset
    return [
        Layer("points", x[labels == c], y[labels == c], color=c, faint=rows.size > 400)
        for c in range(model.k)
    ]
