"""Thresholds against their smooth rivals: a steady trend, a parabola and a penalised curve.

Each has twice its log Bayes factor against the null model: its likelihood ratio, less log z² for
each coefficient (a normal prior as wide as the estimate), and averaged over whatever was searched.
A curve is a sum of many small kinks, so the quadratic model at the thresholds' fit has them all.
Where that is not exact and a rival comes close, an exact fit of the rival's own shape corrects it.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from flexlogit.fitting.reml import Spectrum
from flexlogit.methods.change.quadratic import Quadratic
from flexlogit.methods.change.search import Maximum
from flexlogit.methods.change.shapes import Shape, multiplier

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
    # Rows that are fitted at 0 or 1 have no weight, and would let a rival do anything there.
    is_saturated = anchor.fit.sweep.saturated_rows > null.fit.sweep.saturated_rows
    model = Quadratic.at(null, shape, knots, None if is_saturated else anchor, bends=True)
    costs = (
        location_cost(each.grid.stops, each.grid.shares, 2 * each.falls / own, shape.jumps)
        for each, own in zip(found.profiles, scales, strict=True)
    )
    ratio = 2 * max(anchor.value - model.value, 0.0) / scale
    threshold = _net(ratio, count * shape.changes) - sum(costs) + 2 * math.lgamma(count + 1)
    if is_saturated and anchor.fit.loglik_and_deviance[1] < 1e-3:
        return Evidence(threshold, -np.inf, -np.inf)  # A rival matches that only by becoming it.
    scores, information = model.scores[1] / scale, model.information(1) / scale
    floor, slope, lines = 100 * model.floor[1] / scale, 0.0, []
    if information[0, 0] > floor[0]:
        slope, share = scores[0] ** 2 / information[0, 0], information[0] / information[0, 0]
        scores, information = (
            scores - share * scores[0],
            information - np.outer(share, information[0]),
        )
        lines = [np.eye(knots.size)[0]]
    bend, kinks = _bend(scores, information, floor, np.append(knots, extent[1]))

    def error(shapes: list[np.ndarray], expected: float, evidence: float) -> float:
        is_far = evidence < threshold - 2 * CLEAR and not is_saturated
        if null.family.is_least_squares or is_far:
            return 0.0
        corners = np.append(knots, extent[1])
        heights = np.array(shapes) @ np.maximum(corners - knots[:, None], 0.0)
        fit = null.widened(partial(_drawn, corners, heights, null.series.candidates.group))
        exact = fit.likelihood.climb(fit.parameters, fit.penalty, tolerance=1e-3).reached.value[0]
        return float(2 * (exact - model.value) / scale - expected)

    line = _net(slope) + error(lines, slope, _net(slope)) if lines else -np.inf
    curve, size = _net(slope) + bend, kinks @ information @ kinks
    if size > 0:
        curve += error([*lines, kinks], slope + (kinks @ scores) ** 2 / size, curve)
    return Evidence(
        float(threshold), float(curve if size > 0 else bend + max(line, 0.0)), float(line)
    )


def _bend(
    scores: np.ndarray, information: np.ndarray, floor: np.ndarray, corners: np.ndarray
) -> tuple[float, np.ndarray]:
    """The evidence for a parabola or a spline, at even odds; and the better one's kinks.

    Kinks in proportion to the knots' spacing make a parabola; as variances, they make the prior of
    a penalised spline.
    """
    spacing = np.append(0.0, corners[2:] - corners[:-2])
    size, root = spacing @ information @ spacing, np.sqrt(spacing)
    options = [(0.0, 0 * spacing)] * 2
    if size > floor @ spacing**2:
        options[0] = _net((spacing @ scores) ** 2 / size), spacing
    spectrum = Spectrum.of(information * root * root[:, None], 1e12 * floor @ spacing)
    if spectrum.values.size:
        z, grid = scores * root @ spectrum.vectors, spectrum.grid()
        evidence = spectrum.evidence(z**2, grid)
        kept = spectrum.values / (spectrum.values + np.exp(grid[np.argmax(evidence)]))
        options[1] = float(evidence.max()), root * (spectrum.vectors @ (kept * z))
    kinks = max(options, key=lambda each: each[0])[1]
    average = 2 * float(np.logaddexp(options[0][0] / 2, options[1][0] / 2) - math.log(2))
    return average, kinks / (np.abs(kinks).max() or 1.0)


def _drawn(
    corners: np.ndarray, heights: np.ndarray, group: int | None, carried: np.ndarray
) -> list[np.ndarray]:
    m = multiplier(carried, group)
    return [np.interp(carried[0], corners, each) * (1.0 if m is None else m) for each in heights]
