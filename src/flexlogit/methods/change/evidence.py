"""Thresholds against their smooth rivals: a steady trend, a parabola and a penalised curve.

Each has twice its log Bayes factor against the null model: its likelihood ratio, less log z² for
each coefficient (a normal prior as wide as the estimate), and averaged over whatever was searched.
A curve is a sum of many small kinks, so the quadratic model at the thresholds' fit has them all.
"""

import math
from typing import NamedTuple

import numpy as np

from flexlogit.fitting.reml import Spectrum
from flexlogit.methods.change.quadratic import Quadratic
from flexlogit.methods.change.search import Maximum
from flexlogit.methods.change.shapes import Shape

CLEAR = 4.0  # A Bayes factor of about 7.
_KNOTS = 32


class Evidence(NamedTuple):
    threshold: float
    curve: float
    line: float  # Minus infinity if the null model has the line already.


def location_cost(stops: np.ndarray, shares: np.ndarray, ratios: np.ndarray, jumps: bool) -> float:
    """Of averaging over a profile whose likelihood ratios fall so, with each location weighted by
    the share of the rows that lie there. A kink may also lie between tied values.
    """
    weights = _widths(shares) + (0.0 if jumps else _widths(stops))
    least = float(ratios.min())
    return least - 2 * math.log(weights @ np.exp((least - ratios) / 2) / weights.sum() + 1e-300)


def _widths(places: np.ndarray) -> np.ndarray:
    width = np.ptp(places)
    return np.asarray(np.gradient(places)) / width if width else np.ones(places.size)


def _net(ratio: float, coefficients: int = 1) -> float:
    return ratio - coefficients * math.log(max(ratio / coefficients, 1.0))


def weigh(found: Maximum, shape: Shape, scales: list[float], extent: np.ndarray) -> Evidence:
    """`scales` are what twice each profile is over a likelihood ratio, and `extent` is z's."""
    null, anchor, count, scale = found.null, found.anchor, len(scales), float(np.mean(scales))
    knots = null.series.candidates.thinned(_KNOTS, 3).stops
    knots = np.concatenate([extent[:1], knots[knots > extent[0]]])  # A kink there is the line.
    model = Quadratic.at(null, shape, knots, anchor, bends=True)
    costs = (
        location_cost(each.grid.stops, each.grid.shares, 2 * each.falls / own, shape.jumps)
        for each, own in zip(found.profiles, scales, strict=True)
    )
    ratio = 2 * max(anchor.value - model.value, 0.0) / scale
    threshold = _net(ratio, count * shape.changes) - sum(costs) + 2 * math.lgamma(count + 1)
    scores, information, line = model.scores[1] / scale, model.information(1) / scale, -np.inf
    floor = 100 * model.floor[1] / scale
    if information[0, 0] > floor[0]:
        line, share = _net(scores[0] ** 2 / information[0, 0]), information[0] / information[0, 0]
        scores, information = (
            scores - share * scores[0],
            information - np.outer(share, information[0]),
        )
    # Kinks in proportion to the knots' spacing make a parabola; as variances, a spline's prior.
    spacing = np.append(0.0, np.append(knots[2:], extent[1]) - knots[:-1])
    size, root = spacing @ information @ spacing, np.sqrt(spacing)
    parabola = _net((spacing @ scores) ** 2 / size) if size > floor @ spacing**2 else 0.0
    spectrum, spline = Spectrum.of(information * root * root[:, None], 1e12 * floor @ spacing), 0.0
    if spectrum.values.size:
        squares = (scores * root @ spectrum.vectors) ** 2
        spline = max(float(spectrum.evidence(squares, spectrum.grid()).max()), 0.0)
    curve = 2 * float(np.logaddexp(parabola / 2, spline / 2) - math.log(2))
    return Evidence(threshold, curve + max(line, 0.0), line)
