"""The pure interaction of two covariates: products of their splines (Wood, 2006)."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flexlogit.engine.jit import kernel
from flexlogit.engine.splines import Spline

_POINTS = 8  # In each knot interval, for the means over a margin.


@dataclass(frozen=True)
class Tensor:
    """Its coefficients are those of a spline `along`, for each basis function `across` in turn."""

    along: Spline
    across: Spline

    def __post_init__(self) -> None:
        if self.along.order != self.across.order:
            raise ValueError("a surface's margins differ in order")

    @property
    def size(self) -> int:
        return self.along.size * self.across.size

    @cached_property
    def directions(self) -> tuple[np.ndarray, np.ndarray]:
        """As a spline's. The cost of a product is the sum of its two factors' roughness."""
        (along, first), (across, second) = _harmonics(self.along), _harmonics(self.across)
        products, costs = np.kron(across, along), np.add.outer(second, first).ravel()
        return products[:, costs == 0], products[:, costs > 0] / np.sqrt(costs[costs > 0])

    def locate(self, along: np.ndarray, across: np.ndarray) -> tuple[np.ndarray, ...]:
        """A row is in a few of the splines `along`: its cell in each, its position there, and the
        basis functions `across` that multiply them.
        """
        (cells, positions), other = self.along.locate(along), self.across
        own, place = other.locate(across)
        factors = np.empty((2 * other.order, place.size))
        _functions(other.polynomials, own, place, factors)
        first = other.first.astype(np.int32)[own] + np.arange(len(factors), dtype=np.int32)[:, None]
        return cells + first * np.int32(len(self.along.first)), positions, factors


def _harmonics(spline: Spline) -> tuple[np.ndarray, np.ndarray]:
    """Uncorrelated curves of mean 0 and variance 1, and their roughness over that of the first
    that has any (Demmler and Reinsch, 1975). Each knot interval weighs the same.
    """
    free, costly = spline.directions
    basis = spline.basis(spline.grid(_POINTS))
    basis /= np.sqrt(len(basis))
    values, triangle = np.linalg.qr(basis @ free)
    free = np.linalg.solve(triangle.T, free.T).T
    costly = costly - free @ (values.T @ basis @ costly)
    _, sizes, turned = np.linalg.svd(basis @ costly, full_matrices=False)
    sizes = np.maximum(sizes, 1e-6 * sizes[0])
    costs = np.append(np.zeros(free.shape[1] - 1), (sizes[0] / sizes) ** 2)
    return np.hstack([free[:, 1:], costly @ turned.T / sizes]), costs


@kernel
def _functions(
    polynomials: np.ndarray, cells: np.ndarray, positions: np.ndarray, out: np.ndarray
) -> None:
    for function in range(out.shape[0]):
        for i in range(cells.size):
            cell, value = np.uint32(cells[i]), 0.0
            for power in range(out.shape[0] - 1, -1, -1):
                value = value * positions[i] + polynomials[cell, power, function]
            out[function, i] = value
