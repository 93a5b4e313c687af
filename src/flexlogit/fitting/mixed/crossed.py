"""The effects of further factors, crossed with the first or holding it, by Laplace's method.

Given these, the first factor's levels are independent, and quadrature removes them. That leaves an
information S on the standardised effects v of the others. Nested factors make S banded.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np
from scipy import linalg
lazy from scipy import sparse
lazy from scipy.sparse import csgraph

from flexlogit import limits
from flexlogit.engine.jit import kernel
from flexlogit.engine.matrix import Matrix
from flexlogit.errors import LimitError
from flexlogit.fitting.mixed.quadrature import Posterior
from flexlogit.fitting.sample import Grouping


class Crossing:
    """A row has an entry for each term of these factors. A cell is a first level and a column."""

    def __init__(self, first: Grouping, others: Sequence[Grouping]) -> None:
        self.first, self.z = first, np.vstack([each.z for each in others])
        shapes = [(len(each.names), len(each.z)) for each in others]
        ends = np.cumsum([levels * terms for levels, terms in shapes])
        blocks = [
            np.arange(end - levels * terms, end).reshape(levels, terms)
            for end, (levels, terms) in zip(ends, shapes, strict=True)
        ]
        self.size, levels = int(ends[-1]), len(first.names)
        columns = np.vstack(
            [block[each.codes].T for block, each in zip(blocks, others, strict=True)]
        )
        # Cuthill and McKee's order keeps columns close that share a level of the first factor.
        edges = (levels + columns).ravel(), np.tile(first.codes, len(columns))
        graph = sparse.csr_array((np.ones(columns.size, bool), edges), (levels + self.size,) * 2)
        order = csgraph.reverse_cuthill_mckee(graph + graph.T, symmetric_mode=True)
        places = np.argsort(order[order >= levels])
        self.columns = places[columns]
        keys, cells = np.unique(first.codes * self.size + self.columns, return_inverse=True)
        self.cells, (cell_levels, self.cell_columns) = (
            cells.reshape(columns.shape),
            np.divmod(keys, self.size),
        )
        self.blocks = [places[block] for block in blocks]
        self.starts = np.searchsorted(cell_levels, np.arange(levels + 1))
        lowest, highest = self.cell_columns[np.array([self.starts[:-1], self.starts[1:] - 1])]
        self.width = int((highest - lowest).max()) + 1
        if self.size * self.width > limits.CROSSED_LEVELS**2:
            raise LimitError(
                f"Beside the factor with most levels, crossed ones can have "
                f"{limits.CROSSED_LEVELS:,} random effects in all, and these have {self.size:,}."
            )
        self.effects, self.ahead = np.zeros((2, self.size))  # b in the last pass, and a step on.

    def offsets(self) -> np.ndarray:
        return (self.z * self.effects[self.columns]).sum(axis=0)

    def transformed(self, values: np.ndarray, matrices: Sequence[np.ndarray]) -> np.ndarray:
        """Each level's values, times its factor's matrix."""
        out = np.empty(self.size)
        for block, matrix in zip(self.blocks, matrices, strict=True):
            out[block] = values[block] @ matrix.T
        return out

    def sums(self, entries: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Z′ times each row of `values`, in columns, for Z with these entries."""
        matrix = Matrix.of(values)
        pairs = zip(self.columns, entries, strict=True)
        return np.sum([matrix.sums_by(at, self.size, each) for at, each in pairs], axis=0)


class Laplace:
    """At one posterior of the first factor, and one Cholesky factor for each of the others."""

    def __init__(self, crossing: Crossing, found: Posterior, roots: Sequence[np.ndarray]) -> None:
        self.crossing, self.found = crossing, found
        self.entries = linalg.block_diag(*roots).T @ crossing.z
        cells, count = crossing.cells.ravel(), crossing.cell_columns.size
        self.loadings = np.column_stack(
            [np.bincount(cells, (self.entries * each).ravel(), count) for each in found.loadings]
        )
        band = np.zeros((crossing.size, crossing.width))
        _fill_band(
            crossing.columns, self.entries, found.weight, crossing.starts, crossing.cell_columns,
            self.loadings, band,
        )  # fmt: skip
        self.diagonal = band[:, 0] = np.maximum(band[:, 0], 0.0) + 1.0
        self.factor, failed = linalg.lapack.dpbtrf(band.T, lower=True, overwrite_ab=True)
        self.log_det = np.inf if failed else 2 * float(np.log(self.factor[0]).sum())

    def solve(self, sides: np.ndarray) -> np.ndarray:
        return linalg.lapack.dpbtrs(self.factor, sides, lower=True)[0]

    def first_doubt(self) -> np.ndarray:
        """For each first level, the covariance of its functions' means that is due to v."""
        crossing, terms = self.crossing, len(self.crossing.first.z)
        scaled = self.loadings[:, :terms] / np.sqrt(self.diagonal[crossing.cell_columns, None])
        return np.add.reduceat(scaled[:, :, None] * scaled[:, None], crossing.starts[:-1])

    def tilt(self, slopes: np.ndarray) -> np.ndarray:
        """The slope of ½ log det S in each row's eta, given that of its weight.

        It is ½ × that × the variance of eta due to v, with S taken as diagonal. The first factor's
        effects move with v, and with eta.
        """
        crossing, first, doubt = self.crossing, self.crossing.first, self.first_doubt()
        terms, codes = len(first.z), first.codes
        moves = [(first.z * self.found.roots[codes, :, j].T).sum(axis=0) for j in range(terms)]
        induced = sum(moves[j] * self.loadings[crossing.cells, j] for j in range(terms))
        own = self.entries * (self.entries + 2 * induced) / self.diagonal[crossing.columns]
        variances = own.sum(axis=0)
        for j, k in product(range(terms), repeat=2):
            variances += moves[j] * moves[k] * doubt[codes, j, k]
        tilt = 0.5 * slopes * variances
        pairs = zip(self.found.loadings, moves, strict=False)
        return tilt + sum(each * np.bincount(codes, move * tilt)[codes] for each, move in pairs)


@kernel
def _fill_band(
    columns: np.ndarray,
    entries: np.ndarray,
    weight: np.ndarray,
    starts: np.ndarray,
    cell_columns: np.ndarray,
    loadings: np.ndarray,
    band: np.ndarray,
) -> None:
    """Z′WZ less each level's Σ a a′, with entry (i, j) in band[j, i − j]. Cells are sorted."""
    for a in range(len(columns)):
        for b in range(a + 1):
            for i in range(weight.size):
                low, apart = min(columns[a, i], columns[b, i]), abs(columns[a, i] - columns[b, i])
                band[low, apart] += weight[i] * entries[a, i] * entries[b, i]
    for level in range(starts.size - 1):
        for a in range(starts[level], starts[level + 1]):
            low, row = cell_columns[a], band[cell_columns[a]]
            for b in range(a, starts[level + 1]):
                total, other = 0.0, np.uint64(b)
                for j in range(loadings.shape[1]):
                    total += loadings[np.uint64(a), j] * loadings[other, j]
                row[np.uint64(cell_columns[other] - low)] -= total
