"""A fitted model over two columns at once: its table, and its contour plot."""

from typing import Any

import numpy as np
import pandas as pd
lazy from scipy import spatial

from flexlogit.errors import OptionError, check_choice, check_whole, quoted
from flexlogit.report.document import Layer, Panel, p_phrase
from flexlogit.results import axes
from flexlogit.results.curves import CurvedModel, CurveTerm
from flexlogit.results.estimates import interval_columns

_FAR = 0.1  # From every row, in a plot whose sides are 1.


def surface_terms(model: CurvedModel, name: str | None) -> list[CurveTerm]:
    terms = [each for each in model._terms if each.partner]
    found = [each for each in terms if name in (None, each.label)]
    if not found:
        known = f"Name one of {quoted(each.label for each in terms)}." if terms else "Add te(u, v)."
        raise OptionError(f"The model has no surface{f' {name!r}' if name else ''}. {known}")
    return found


def _sides(model: CurvedModel, term: CurveTerm, points: int) -> list[np.ndarray]:
    assert term.partner is not None
    return [np.linspace(*model.shown_range(v), points) for v in (term.covariate, term.partner)]


def table(
    model: CurvedModel, term: CurveTerm, scale: str, points: int, level: float, part: int
) -> pd.DataFrame:
    check_choice("scale", scale, ("response", "link"))
    assert term.partner is not None
    nodes = np.meshgrid(*_sides(model, term, check_whole("points", points, 2, 1_000)))
    rows, places = model._typical(points**2), {}
    for variable, values in zip((term.covariate, term.partner), nodes, strict=True):
        rows = rows.where(variable, values.ravel())
        places[variable.source.label] = axes.on_axis(values.ravel(), variable.is_date)
    eta, error = model._linear(rows.values, np.zeros(rows.size), scale, part)
    family = model._random_part(rows, None, part).family if scale == "response" else None
    assert error is not None
    cells = interval_columns(eta, error, model.estimates.multiplier(level), family)
    return pd.concat([pd.DataFrame(places), pd.DataFrame(cells)], axis=1)


def panel(model: CurvedModel, term: CurveTerm, scale: str, part: int, points: int = 60) -> Panel:
    """Blank where no row is near, since there the surface is a guess."""
    assert term.partner is not None
    pair, sides = (term.covariate, term.partner), _sides(model, term, points)
    heights = (
        table(model, term, scale, points, model.about.level, part).iloc[:, 2].to_numpy(copy=True)
    )
    x, y = (axes.on_axis(side, each.is_date) for side, each in zip(sides, pair, strict=True))
    dots: list[Layer] = []
    if (frame := model.training) is not None:
        seen = np.array([each.read(frame)[axes.thinned(len(frame), 50_000)] for each in pair])
        sizes, nodes = np.ptp(sides, axis=1), np.reshape(np.meshgrid(*sides), (2, -1))
        heights[spatial.KDTree(seen.T / sizes).query(nodes.T / sizes)[0] > _FAR] = np.nan
        seen = seen[:, axes.thinned(seen.shape[1], 600)]
        own: Any = [axes.on_axis(row, each.is_date) for row, each in zip(seen, pair, strict=True)]
        dots = [
            Layer(
                "points",
                own[0],
                own[1],
                "Rows" if len(frame) <= 600 else "600 of the rows",
                None,
                faint=True,
            )
        ]
    what = model.response.label if scale == "response" else model.family.scale_name.capitalize()
    summary = model.summaries[part * len(model._terms) + model._terms.index(term)]
    tested = f", interaction {p_phrase(summary.p_value)}" if summary.p_value >= 0 else ""
    return Panel(
        what + (f" in cluster {part}" if model._parts > 1 else "") + tested,
        pair[0].source.label,
        pair[1].source.label,
        [Layer("contour", x, y, z=heights.reshape(points, points)), *dots],
        x_limits=(x[0], x[-1]),
        y_limits=(y[0], y[-1]),
    )
