"""A threshold beside random effects or in risk sets, which tie the rows together.

One pass gives the score and information of many candidates' columns at once.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from flexlogit.engine.algebra import eliminate
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.likelihood import Likelihood
from flexlogit.methods.change.null import Anchor, Null
from flexlogit.methods.change.shapes import Change, Shape


def with_candidates(
    null: Null, kinds: Shape, stops: np.ndarray, shape: Shape, anchor: Anchor | None = None
) -> Fit:
    """Their columns come first, kind by kind, at coefficients of zero; then any anchor's own."""
    changes = [Change(each, null.series.candidates.group) for each in stops.tolist()]
    fit = null.widened(partial(_columns, kinds, changes, shape, anchor.changes if anchor else ()))
    if anchor is None:
        return fit
    return replace(
        fit, parameters=np.append(np.zeros(stops.size * kinds.changes), anchor.fit.parameters)
    )


def _columns(
    kinds: Shape, changes: list[Change], shape: Shape, own: tuple[Change, ...], carried: np.ndarray
) -> list[np.ndarray]:
    columns = kinds.columns(carried, changes)
    by_kind = [each for kind in range(kinds.changes) for each in columns[kind :: kinds.changes]]
    return by_kind + shape.columns(carried, own)


def adjusted(
    fit: Fit, likelihood: Likelihood, count: int, dropped: int = 0
) -> tuple[float, np.ndarray, np.ndarray]:
    """In the quadratic model, with the `dropped` columns after the first `count` taken out and the
    others profiled out: the value without those first columns, their scores and their information.
    """
    value, gradient, information, *_ = likelihood.at(fit.parameters)
    value, gradient = (
        value - 0.5 * fit.penalty @ fit.parameters**2,
        gradient - fit.penalty * fit.parameters,
    )
    move, places = np.zeros(gradient.size), np.arange(gradient.size)
    move[count : count + dropped] = -fit.parameters[count : count + dropped]
    value += move @ gradient - 0.5 * move @ information @ move
    gradient, kept = gradient - information @ move, (places < count) | (places >= count + dropped)
    # Bordered by the gradient, the Schur complement also holds what the others gain.
    table = np.block(
        [
            [np.zeros((1, 1)), gradient[None, kept]],
            [gradient[kept, None], information[np.ix_(kept, kept)]],
        ]
    )
    penalty = np.append(0.0, fit.penalty[kept] + 1e-7 * fit.family.can_separate)
    left = eliminate(table, table[:, :0], np.arange(len(table)) <= count, penalty)[0]
    return value - left[0, 0] / 2, left[1:, 0], left[1:, 1:]
