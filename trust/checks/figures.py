"""Every figure in a table or a plot equals what `predict` gives on raw columns."""

import re

import numpy as np
from matplotlib.figure import Figure

from trust.calls import Call

_CURVE = re.compile(r"s\((\w+)\)(?::(\w+)(?:\[(.*)\])?)?", re.DOTALL)
_MOST_CURVES = 4


def compare(what: str, shown, predicted, floor: float = 0.0):
    """To four digits of the largest. Whether a figure is finite is another check's question."""
    shown, predicted = np.broadcast_arrays(np.ravel(shown), np.ravel(predicted))
    kept = np.isfinite(predicted) & np.isfinite(shown)
    if shown.size and np.isnan(shown).all() and np.isfinite(predicted).all():
        yield f"{what} is missing, but predict gives {predicted[0]:.6g}"
    elif kept.any():
        shown, predicted = shown[kept], predicted[kept]
        worst = np.abs(shown - predicted).argmax()
        # A level far from zero must not hide a wrong shape.
        size = np.ptp(predicted) if predicted.size > 1 else abs(predicted[0])
        allowed = 1e-4 * size + 1e-8 * np.abs(predicted).max() + floor + 1e-12
        if abs(shown[worst] - predicted[worst]) > allowed:
            yield f"{what} is {shown[worst]:.6g}, but predict gives {predicted[worst]:.6g}"


def _rounding(link) -> float:
    """What a difference of these predictions may have lost."""
    return 1e-9 * (1 + np.abs(link).max())


def coefficients(call: Call, model):
    """Of the columns that enter once, as themselves, so that a coefficient is a plain contrast."""
    right = call.formula.split("~")[1]
    words = [
        *re.findall(r"\w+", " ".join([right, *getattr(model, "added", ())])),
        call.options.get("at"),
    ]
    lone = [term for term in right.strip().split(" + ") if words.count(term) == 1]
    for cluster in range(model.k) if call.verb == "cluster" else [None]:
        if not lone or model.coefficients.empty:
            break
        table = model.coefficients if cluster is None else model.coefficients.loc[cluster]
        options = {} if cluster is None else {"cluster": cluster}
        for name in filter(call.rows.__contains__, lone):
            column = call.rows[name]
            if column.dtype == "category":
                values = list(column.cat.remove_unused_categories().cat.categories)
                terms, step = [f"{name}[T.{level}]" for level in values[1:]], 1.0
            else:
                values, terms, step = [column.min(), column.max()], [name], np.ptp(column)
            link = call.predict(model, {name: values}, **options)
            for term, change in zip(terms, link[1:] - link[0], strict=True):
                if np.isfinite(shown := table.loc[term, "estimate"]):
                    yield from compare(term, shown, change / step, _rounding(link) / step)
    if call.family.ratios:
        with np.errstate(over="ignore"):
            expected = np.exp(model.coefficients["estimate"].to_numpy())
        if not np.allclose(model.ratios()["estimate"], expected, atol=0, equal_nan=True):
            yield "ratios() are not the exponentials of the coefficients"


def _curves(call: Call, model):
    """Each curve's label, covariate, level, the number whose coefficient it is, and a grid."""
    for label in list(filter(_CURVE.fullmatch, model.smooths.index))[:_MOST_CURVES]:
        x, by, level = _CURVE.fullmatch(label).groups()
        grid = np.quantile(call.rows[x], [0.02, 0.25, 0.5, 0.75, 0.98])
        yield (
            label,
            x,
            {by: level} if level is not None else {},
            by if level is None else None,
            grid,
        )


def curves(call: Call, model):
    for label, x, level, by, grid in _curves(call, model):

        def shown(label=label, at=grid, **options):
            return model.curve(label, at=at, **options)["estimate"].to_numpy()

        link = call.predict(model, level | {x: grid})
        if by:
            step = 1e-6 * np.ptp(call.rows[by])  # Other terms may be curved in `by`.
            below, above = (
                call.predict(model, {x: grid, by: call.typical[by] + each})
                for each in (-step, step)
            )
            slope = (above - below) / (2 * step)
            yield from compare(label, shown(scale="link"), slope, 1e-2 * _rounding(link) / step)
            continue
        floor = _rounding(link)
        against = shown(scale="link", reference=grid[2])
        yield from compare(f"{label} on the link scale", against, link - link[2], floor)
        halves = 0.5 + np.array([-1e-13, 1e-13])
        median = np.quantile(
            call.rows[x], halves, weights=call.weights, method="inverted_cdf"
        ).mean()
        change = link - call.predict(model, level | {x: median})
        if np.abs(change).max() < 500 or not call.family.ratios:
            ratio = np.log(shown()) if call.family.ratios else shown()
            yield from compare(f"{label} against the median", ratio, change, floor)

        h = 1e-6 * (np.ptp(grid[1:4]) or np.ptp(call.rows[x]))
        above, below = (call.predict(model, level | {x: grid + each}) for each in (h, -h))
        slope = (above - below) / (2 * h)
        floor = 1e-5 * floor / h + 1e-3 * np.abs(slope).max()
        yield from compare(f"{label}'s derivative", shown(derivative=True), slope, floor)

        if call.family.has_mean:
            mean = call.predict(model, level | {x: grid}, "response")
            yield from compare(f"{label} at typical values", shown(scale="response"), mean)
            # It is over the population's trials, with any random effects averaged.
            each = model.predict(call.rows.assign(**level, **{x: grid[1]}), population=True)
            shares = call.weights * call.rows.get("trials", 1.0)
            average = shown(at=grid[1:2], scale="response", data=call.rows)
            yield from compare(f"{label} averaged", average, np.average(each, weights=shares))


def curve_intervals(call: Call, model):
    for label, x, level, by, grid in _curves(call, model):
        if by or not call.family.has_mean:
            continue
        table = model.curve(label, at=grid, scale="response")
        predicted = call.predict(model, level | {x: grid}, "response", interval=True)
        if any(compare(label, table["estimate"], predicted[:, 0])):
            continue  # Already counted by `curves`.
        yield from compare(f"{label}'s interval", table[["ci_low", "ci_high"]], predicted[:, 2:])


def _lines(model, kind: str, **options) -> list[np.ndarray]:
    """The x and y of each line drawn, leaving out the rules that mark one value."""
    ax = Figure().add_subplot()
    model.plot(kind, ax, **options)
    return [line.get_xydata().T for line in ax.lines if len(line.get_xydata()) > 2]


def curve_plot(call: Call, model):
    for label, x, level, by, _ in list(_curves(call, model))[:1]:
        if by is None and call.family.has_mean:
            along, drawn = _lines(model, "curve", term=label, scale="response")[0]
            mean = call.predict(model, level | {x: along}, "response")
            yield from compare(f"the plot of {label}", drawn, mean)


def threshold_plot(call: Call, model):
    if call.family.has_mean:
        along, drawn = _lines(model, "fit")[0]
        # Rounding decides on which side of a step its own location falls.
        places = np.array(model.locations or [model.location])[:, None]
        away = np.abs(along - places).min(axis=0) > 1e-9 * np.ptp(along)
        mean = call.predict(model, {call.focus: along[away]}, "response")
        yield from compare("the plotted fit", drawn[away], mean)


def cluster_plot(call: Call, model):
    if not call.family.has_mean:
        return
    lines = _lines(model, "clusters", x=call.focus)
    if len(lines) < model.k:
        yield f"{len(lines)} lines are drawn for {model.k} clusters"
    for cluster, (along, drawn) in enumerate(lines[: model.k]):
        mean = call.predict(model, {call.focus: along}, "response", cluster=cluster)
        yield from compare(f"the plot of cluster {cluster}", drawn, mean)


def either_side(call: Call, model, scale: str = "link") -> tuple[np.ndarray, float]:
    """A step's levels, or else the slopes, next to the threshold; and their rounding error."""
    width = np.ptp(call.rows[call.focus])
    if call.options["shape"] == "step":
        places = model.location + 1e-9 * width * np.array([-1, 1])
        levels = call.predict(model, {call.focus: places}, scale)
        return levels, 1e3 * _rounding(levels)
    h = 1e-5 * width
    y = call.predict(model, {call.focus: model.location + h * np.array([-1, -2, -3, 1, 2, 3])})
    # The slope at zero of the parabola through three points on one side.
    slopes = y.reshape(2, 3) @ [-2.5, 4.0, -1.5] / [-h, h]
    return slopes, 1e-3 * _rounding(y) / h


def effects(call: Call, model):
    (below, above), floor = either_side(call, model)
    floor += 1e-5 * max(abs(below), abs(above)) * (call.options["shape"] != "step")
    for name, value in {"below": below, "above": above, "difference": above - below}.items():
        if np.isfinite(shown := model.effects.loc[name, "estimate"]):
            yield from compare(f"the effect {name!r}", shown, value, floor)


def means(call: Call, test):
    """With nothing to adjust for, the prediction on either side of a step is the mean."""
    if test.alpha is None:
        return
    y = call.rows[call.formula.split(" ~")[0]]
    if y.dtype == "category":
        y = y == call.options["event"]
    trials = call.rows.get("trials", 1.0) * call.weights
    is_below = (call.rows[call.focus] <= test.location).to_numpy()
    for name, side in {"alpha": is_below, "beta": ~is_below}.items():
        mean = np.sum((y * call.weights)[side]) / np.sum(trials[side])
        yield from compare(name, getattr(test, name), mean)
