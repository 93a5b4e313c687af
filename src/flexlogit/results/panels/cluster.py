"""The plots of a cluster model."""

import numpy as np

from flexlogit.design.encoding import Variable
from flexlogit.design.frame import Frame
from flexlogit.errors import OptionError, suggestion
from flexlogit.report.document import Layer, Panel, percentage
from flexlogit.results.axes import on_axis, thinned
from flexlogit.results.cluster_tables import ClusterTables

_BINS, _FEWEST_AVERAGED = 15, 100


def selection(model: ClusterTables) -> list[Panel]:
    column = "bic" if model.criterion == "bootstrap" else model.criterion
    k, values = model.selection.index.to_numpy(), model.selection[column].to_numpy()
    usable = model.selection["identified"].to_numpy() | (model.criterion == "lgc")
    layers = [
        Layer("line", k[usable], values[usable], faint=True),
        Layer("points", k[usable], values[usable]),
    ]
    if not usable.all():
        layers.append(Layer("points", k[~usable], values[~usable], "Not identified", None))
    blurred = np.equal(model.selection_columns.get("distinct", np.ones(k.size)), 0)
    if blurred.any():
        layers.append(Layer("points", k[blurred], values[blurred], "Not distinct", 2))
    layers.append(Layer("mark", np.array([model.k]), label="Chosen", color=1))
    criterion = column.upper().replace("LGC", "LG-C")
    title = "Choosing the number of clusters"
    y_label = f"{criterion} (lower is better)"
    return [Panel(title, "Number of clusters", y_label, layers, whole_x=True)]


def _plotted_variable(model: ClusterTables, name: str | None) -> Variable | None:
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


def clusters(model: ClusterTables, x: str | None = None) -> list[Panel]:
    variable = _plotted_variable(model, x)
    if variable is None:
        grid = np.linspace(-0.4, 0.4, 100)
    else:
        grid = np.linspace(*variable.extent, len(variable.levels) or 100)
    frame, is_date = model.training, variable is not None and variable.is_date
    layers = [] if frame is None else _data_layers(model, frame, variable)
    for cluster, share in enumerate(model.proportions):
        own = grid
        if variable is not None and not variable.levels:
            own = np.linspace(*model.own_range(cluster, variable), grid.size)
            own = np.unique(own.clip(*model.shown_range(variable)))
        eta, error = model.link_along(variable, own, errors=True, part=cluster)
        assert error is not None
        family, along = model.family_along(variable, own, cluster), on_axis(own, is_date)
        margin = model.estimates.multiplier(model.about.level) * error
        label = f"Cluster {cluster} ({percentage(share)})"
        layers.append(Layer("line", along, family.mean(eta), label, cluster))
        if np.isfinite(margin).all():
            band = np.array([family.mean(eta - margin), family.mean(eta + margin)])
            layers.append(Layer("band", along, band, color=cluster))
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


def _data_layers(model: ClusterTables, frame: Frame, variable: Variable | None) -> list[Layer]:
    """Each cluster's rows and, with groups, its observed means. They are shown at an offset of
    zero, like the curves.
    """
    outcome, is_date = model.response.read(frame), variable is not None and variable.is_date
    chances = model.posterior.to_numpy()[slice(None) if frame.kept is None else frame.kept]
    x = variable.read(frame) if variable else np.zeros(len(frame))
    y = model.family.observed(outcome) / model.family.sizes(outcome)
    if model.family.link_name == "identity":
        y = y - outcome.offset
    low, high = model.shown_range(variable) if variable else (0, 0)
    rows = np.flatnonzero((low <= x) & (x <= high))
    rows = rows[thinned(rows.size)]
    labels, where = np.where(np.isnan(chances[rows, 0]), -1, chances[rows].argmax(axis=1)), x[rows]
    if variable is None or variable.levels:
        where = where + np.random.default_rng(0).uniform(-0.2, 0.2, rows.size)
    has_means = model.groups is not None and len(frame) >= _FEWEST_AVERAGED
    layers = [
        Layer(
            "points",
            on_axis(where[labels == c], is_date),
            y[rows][labels == c],
            color=c if c >= 0 else None,
            faint=has_means or rows.size > 400,
        )
        for c in np.unique(labels).tolist()
    ]
    values = np.unique(x)
    edges = values[1:] if values.size <= _BINS else np.quantile(x, np.arange(1, _BINS) / _BINS)
    bins, sizes = (
        np.searchsorted(edges, x, side="right"),
        outcome.shares * model.family.sizes(outcome),
    )
    is_counted = ~np.isin(outcome.y, [value for value, _ in model.spikes])
    for cluster, own in enumerate(np.nan_to_num(chances).T * is_counted if has_means else ()):
        total, at, height = (np.bincount(bins, own * sizes * each) for each in (1.0, x, y))
        shown = np.bincount(bins, own * outcome.counts) >= 2
        middle = on_axis(at[shown] / total[shown], is_date)
        label = None if cluster else "Observed means"
        layers.append(Layer("points", middle, height[shown] / total[shown], label, cluster))
    return layers
