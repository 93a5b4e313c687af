"""B-splines of degree 2 * order - 1, as polynomial pieces, and their roughness penalty."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import linalg, special

from flexlogit import limits
from flexlogit.engine.jit import kernel
from flexlogit.engine.rowmath import packed

_SKETCH_SIZE = 2 * limits.KNOTS + 1


@dataclass(frozen=True)
class Sketch:
    """A column's distinct values, or evenly spaced ones among them if there are many."""

    values: np.ndarray
    weights: np.ndarray  # How many distinct values each stands for.

    @classmethod
    def of(cls, column: np.ndarray) -> Self:
        ordered = np.sort(column)
        distinct = ordered[np.append(ordered[1:] != ordered[:-1], True)] if column.size else ordered
        kept = min(distinct.size, _SKETCH_SIZE)
        picks = np.linspace(0, distinct.size - 1, kept).round().astype(np.int64)
        return cls(distinct[picks], np.full(kept, distinct.size / max(kept, 1)))

    @classmethod
    def merged(cls, parts: Iterable[Self]) -> Self:
        first, *others = parts
        if not others:
            return first
        values, slots = np.unique(
            np.concatenate([p.values for p in (first, *others)]), return_inverse=True
        )
        weights = np.zeros(values.size)
        np.maximum.at(weights, slots, np.concatenate([p.weights for p in (first, *others)]))
        return cls(values, weights)

    @property
    def distinct(self) -> int:
        return round(self.weights.sum())

    def knots(self, count: int, generous: bool) -> np.ndarray:
        """Spread by rank, to follow the data, and by value, to reach into thin tails.

        If `generous`, values beside a wide gap get knots too, on top of `count`.
        """
        if count >= self.values.size:
            return _apart(self.values)
        gaps = np.diff(self.values)
        # No gap may draw much more than one knot's share, or an outlier would use them all up.
        gaps = np.minimum(gaps, gaps.sum() / count)
        gaps = np.minimum(gaps, 2 * gaps.sum() / count)
        steps = self.weights[1:] / self.weights[1:].sum() + gaps / gaps.sum()
        ranks = np.append(0.0, np.cumsum(steps))
        wanted = np.linspace(0, ranks[-1], count)
        picks = np.floor(np.interp(wanted, ranks, np.arange(ranks.size)) + 0.5001).astype(np.int64)
        wide = np.flatnonzero(
            generous & (gaps > 0.7 * gaps.sum() / count) & (steps > 4 / steps.size)
        )
        return _apart(self.values[np.unique(np.concatenate([picks, wide, wide + 1]))])


def _apart(knots: np.ndarray) -> np.ndarray:
    """Less those that rounding would join, once all are scaled to run from 0 to 1."""
    unit = (knots - knots[0]) / (knots[-1] - knots[0])
    return knots[np.append(True, np.diff(unit) > 0)]


@dataclass(frozen=True)
class Spline:
    """Cell 0 and the last cell lie beyond the knots, where the curve goes on as a straight line.

    A cyclic one starts again at its last knot.
    """

    knots: np.ndarray
    order: int
    is_cyclic: bool = False

    def __post_init__(self) -> None:
        increasing = self.knots.ndim == 1 and (np.diff(self.knots) > 0).all()
        if not (increasing and 2 <= self.knots.size <= limits.KNOTS and 1 <= self.order <= 3):
            raise ValueError("a spline needs increasing knots and an order from 1 to 3")

    @property
    def size(self) -> int:
        return self.knots.size + 2 * self.order - 2

    @cached_property
    def _unit_knots(self) -> np.ndarray:
        return (self.knots - self.knots[0]) / (self.knots[-1] - self.knots[0])

    @cached_property
    def first(self) -> np.ndarray:
        """The first basis function of each cell."""
        intervals = self.knots.size - 1
        return np.clip(np.arange(-1, intervals + 1), 0, intervals - 1)

    @cached_property
    def polynomials(self) -> np.ndarray:
        """Of shape (cells, powers, functions), in the position within the cell."""
        inner = _pieces(self._unit_knots, 2 * self.order - 1)
        before, after = np.zeros((2, 1, *inner.shape[1:]))
        before[0, :2] = inner[0, :2]
        after[0, 0], after[0, 1] = inner[-1].sum(axis=0), np.arange(inner.shape[1]) @ inner[-1]
        return np.concatenate([before, inner, after])

    def locate(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each value's cell, and its position there."""
        if self.is_cyclic:
            values = self.knots[0] + np.mod(values - self.knots[0], np.ptp(self.knots))
        cells, positions = np.empty(values.size, dtype=np.int32), np.empty(values.size)
        _locate(packed(self.knots), packed(values), cells, positions)
        return cells, positions

    def basis(self, values: np.ndarray) -> np.ndarray:
        """The basis functions, written out: for a grid, never for the data."""
        cells, positions = self.locate(values)
        powers = np.arange(2 * self.order)
        monomials = positions[:, None] ** powers
        out = np.zeros((values.size, self.size))
        local = np.einsum("ip,ipf->if", monomials, self.polynomials[cells])
        np.put_along_axis(out, self.first[cells, None] + powers, local, axis=1)
        return out

    def grid(self, each: int) -> np.ndarray:
        """So many points in each knot interval, and the last knot."""
        count = self.knots.size
        return np.interp(np.arange(each * (count - 1) + 1) / each, range(count), self.knots)

    def line(self) -> np.ndarray:
        """The coefficients of the straight line from 0 to 1."""
        return np.append(0.0, np.cumsum(_spans(self._unit_knots, 2 * self.order - 1)))

    @cached_property
    def directions(self) -> tuple[np.ndarray, np.ndarray]:
        """Coefficients of the polynomials that cost nothing, and of curves that cost one each.

        The cost is the integral over [0, 1] of the squared derivative of this order, and adds
        over the curves. Integrating up from that derivative, instead of differencing down to
        it, stays accurate however close the knots.
        """
        knots, order = self._unit_knots, self.order
        pieces = _pieces(knots, order - 1)
        powers = np.arange(order)
        products = np.einsum("ipf,pq,iqg->ifg", pieces, 1 / (powers[:, None] + powers + 1), pieces)
        gram = np.zeros((knots.size + order - 2,) * 2)
        at = np.arange(knots.size - 1)[:, None] + powers
        np.add.at(gram, (at[:, :, None], at[:, None, :]), products * np.diff(knots)[:, None, None])
        columns = linalg.lapack.dtrtri(linalg.lapack.dpotrf(gram)[0])[0]
        for degree in range(order, 2 * order):
            integrated = np.zeros((len(columns) + 1, columns.shape[1] + 1))
            integrated[:, 0] = 1.0
            integrated[1:, 1:] = np.cumsum(columns * _spans(knots, degree)[:, None], axis=0)
            columns = integrated
        free, costly = columns[:, :order], columns[:, order:]
        if self.is_cyclic:
            return free[:, :1], self._closed(free[:, 1:], costly)
        # Tied down at the ends, a bend among the data does not swing a far outlier.
        pins = powers * (self.size - 1) // max(order - 1, 1)
        return free, costly - free @ np.linalg.solve(free[pins], costly[pins])

    def _closed(self, free: np.ndarray, costly: np.ndarray) -> np.ndarray:
        """The curves whose value and continuous derivatives agree at the two ends."""
        count, widths = 2 * self.order - 1, np.diff(self._unit_knots)
        powers = np.arange(count)[:, None]
        # Taylor coefficients, in units of the narrower of the two intervals.
        start = self.polynomials[1, :count] * (widths[[0, -1]].min() / widths[0]) ** powers
        end = special.comb(np.arange(count + 1), powers) @ self.polynomials[-2]
        gaps = np.zeros((count, self.size))
        gaps[:, : count + 1] = start
        gaps[:, -count - 1 :] -= end * (widths[[0, -1]].min() / widths[-1]) ** powers
        # The polynomials close the first gaps, and the others restrict the costly curves.
        taken = free.shape[1]
        costly = costly - free @ np.linalg.solve(gaps[:taken] @ free, gaps[:taken] @ costly)
        return costly @ np.linalg.qr((gaps[taken:] @ costly).T, "complete")[0][:, count - taken :]


def _extended(knots: np.ndarray, degree: int) -> np.ndarray:
    return np.concatenate([np.full(degree, knots[0]), knots, np.full(degree, knots[-1])])


def _spans(knots: np.ndarray, degree: int) -> np.ndarray:
    """The integral of each B-spline of the degree below."""
    extended = _extended(knots, degree - 1)
    return (extended[degree:] - extended[:-degree]) / degree


def _pieces(knots: np.ndarray, degree: int) -> np.ndarray:
    """The Cox-de Boor recursion, carried out on polynomials for all intervals at once."""
    extended, widths = _extended(knots, degree), np.diff(knots)[:, None]
    left = np.arange(widths.size)[:, None] + degree
    pieces = np.ones((widths.size, 1, 1))
    for reached in range(1, degree + 1):
        low = extended[left + np.arange(1 - reached, 1)]
        support = extended[left + np.arange(1, reached + 1)] - low
        rising = np.zeros((widths.size, reached + 1, reached))
        rising[:, :-1] = pieces * ((knots[:-1, None] - low) / support)[:, None]
        rising[:, 1:] += pieces * (widths / support)[:, None]
        grown = np.zeros((widths.size, reached + 1, reached + 1))
        grown[:, :-1, :-1] = pieces
        grown[:, :, :-1] -= rising
        grown[:, :, 1:] += rising
        pieces = grown
    return pieces


@kernel
def _locate(
    knots: np.ndarray, values: np.ndarray, cells: np.ndarray, positions: np.ndarray
) -> None:
    for i in range(values.size):
        cells[i] = 0
    span = knots.size - 1
    while span > 1:  # Bisecting all rows level by level leaves no branch to mispredict.
        half, upper = np.int32(span // 2), knots[span // 2 :]
        for i in range(values.size):
            cells[i] += half if upper[np.uint32(cells[i])] <= values[i] else np.int32(0)
        span -= span // 2
    following = knots[1:]
    for i in range(values.size):
        low = np.uint32(cells[i])
        position = (values[i] - knots[low]) / (following[low] - knots[low])
        cells[i] += 1 - (position < 0.0) + (position > 1.0)
        positions[i] = position - 1.0 if position > 1.0 else position
