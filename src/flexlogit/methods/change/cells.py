"""Sums over the rows above each of some stops, from which every change's score follows.

A change at c adds the column m (a + b z) 1{z > c}. With weights w and residuals r, its products
with the residuals, the model's columns x and other such columns need only, above each stop:

    Σ r m (1, z),    Σ w m (1, z) x,    Σ w m² (1, z, z²)

Rows are added into the cells between stops in any order, so one pass serves, on threads or on Dask.
"""

import math
from typing import NamedTuple

import numpy as np

from flexlogit.engine.jit import kernel
from flexlogit.engine.rowmath import dot, packed
from flexlogit.fitting.likelihood import Likelihood
from flexlogit.fitting.rows import Rows
from flexlogit.methods.change.shapes import multiplier


def cell_sums(
    rows: Rows,
    stops: np.ndarray,
    group: int | None,
    weight: np.ndarray,
    residual: np.ndarray,
    more: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """For `Above.of`. Rows have been counted. The first of any `more` values is summed with each
    column, and the others alone.
    """
    z, m, matrix = rows.carried[0], multiplier(rows.carried, group), rows.matrix
    crossed = 2 + (more is not None)
    values = np.empty((7 + (0 if more is None else len(more)), len(rows)))
    values[0] = weight if m is None else weight * m
    np.multiply(values[0], z, out=values[1])
    own = values[crossed:]
    own[0], own[3] = (weight, residual) if m is None else (values[0] * m, residual * m)
    for power in (1, 2, 4):
        np.multiply(own[power - 1], z, out=own[power])
    if more is not None:
        values[2], own[5:] = more[0], more[1:]
    plain = np.zeros((len(own), stops.size + 1))
    across = np.zeros((crossed, stops.size + 1, matrix.pieces.width))
    dense = matrix.dense[: len(matrix.dense) * (not len(matrix.cells))]
    _add_runs(packed(z), packed(stops), dense, values, plain, across)
    if len(matrix.cells):
        labels = stops.searchsorted(z)
        for place, each in enumerate(values[:crossed]):
            across[place] = matrix.sums_by(labels, stops.size + 1, each)
    return plain, across


def above(cells: np.ndarray, axis: int = 0) -> np.ndarray:
    """From each cell's sum: that of all rows, and then of those above each stop."""
    sums = np.array(cells, dtype=float, order="C")
    _add_downward(sums.reshape(math.prod(sums.shape[:axis]), sums.shape[axis], -1))
    return sums


class Above(NamedTuple):
    """Along the second axis: all rows, and then those above each stop."""

    powers: np.ndarray  # Σ w m² (1, z, z²)
    scores: np.ndarray  # Σ r m (1, z)
    more: np.ndarray
    across: np.ndarray  # Σ w m (1, z) x, and any more; the last axis is the parameters'.

    @classmethod
    def of(cls, plain: np.ndarray, across: np.ndarray, likelihood: Likelihood) -> Above:
        plain, across = above(plain, 1), above(across, 1)
        if likelihood.basis is not None:
            across = across @ likelihood.basis.matrix
        return cls(plain[:3], plain[3:5], plain[5:], across)


def products(powers: np.ndarray, places: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Σ w c c′, for the columns c that are m (a + b z) above the stops in these places."""
    higher = np.maximum.outer(places, places)
    own = np.outer(a, a) * powers[0].take(higher)
    if b.any():
        mixed = np.outer(a, b)
        own += (mixed + mixed.T) * powers[1].take(higher) + np.outer(b, b) * powers[2].take(higher)
    return own


@kernel
def _add_downward(sums: np.ndarray) -> None:
    """NumPy's cumsum is several times slower along any axis but the last."""
    for first in range(sums.shape[0]):
        for cell in range(sums.shape[1] - 1, 0, -1):
            for last in range(sums.shape[2]):
                sums[first, np.uint64(cell - 1), last] += sums[first, np.uint64(cell), last]


@kernel
def _add_runs(
    z: np.ndarray,
    stops: np.ndarray,
    dense: np.ndarray,
    values: np.ndarray,
    plain: np.ndarray,
    across: np.ndarray,
) -> None:
    """Successive rows in one cell are added together, which is quick if they are in order."""
    start, cell, crossed = 0, 0, across.shape[0]
    while start < z.size:
        low, high = 0, stops.size
        if (
            cell < high
            and z[start] > stops[cell]
            and (cell + 1 == high or z[start] <= stops[cell + 1])
        ):
            low = high = cell + 1
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if z[start] > stops[middle] else (low, middle)
        cell, end = low, start + 1
        floor = stops[cell - 1] if cell else -np.inf
        ceiling = stops[cell] if cell < stops.size else np.inf
        while end < z.size and floor < z[end] <= ceiling:
            end += 1
        for kind in range(plain.shape[0]):
            total = 0.0
            for i in range(np.uint64(start), np.uint64(end)):
                total += values[crossed + kind, i]
            plain[kind, cell] += total
        for kind in range(crossed):
            for column in range(dense.shape[0]):
                if end - start < 8:
                    total = 0.0
                    for i in range(np.uint64(start), np.uint64(end)):
                        total += dense[column, i] * values[kind, i]
                else:
                    total = dot(dense[column, start:], values[kind, start:], end - start)
                across[kind, cell, column] += total
        start = end
