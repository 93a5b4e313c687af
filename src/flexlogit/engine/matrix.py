"""A model matrix that never spells out its zeros, and the products that fitting needs."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from flexlogit.engine.jit import helper, kernel
from flexlogit.engine.rowmath import BLOCK, add_gram, dot, packed, scratch, tiled
from flexlogit.engine.simd import LANES, add_outer, add_scaled

MANY_BANDS = 8  # With this many, their products with each other take most of a pass.
# A loop of fixed length is unrolled, which outweighs its idle steps.
_MOST_POWERS = 6  # Those of a spline of order 3, the highest that a formula allows.


@dataclass(frozen=True)
class Pieces:
    """The cells of all bands. A band is a set of columns of which a row touches only a few.

    A spline's cells are its knot intervals, and a factor's are its levels. A row in cell c, at
    position t, has the values sum(polynomials[c, j] * t**j) from column first[c] onward.
    """

    first: np.ndarray  # (cells,)
    polynomials: np.ndarray  # (cells, powers, a multiple of LANES)
    width: int  # Columns of the whole matrix, dense ones included.

    @classmethod
    def none(cls, width: int) -> Self:
        return cls(np.zeros(0, dtype=np.int64), np.zeros((0, 1, LANES)), width)


@dataclass(frozen=True)
class Matrix:
    """Dense columns first, then bands. Rows run along the last axis of every array."""

    dense: np.ndarray  # (dense columns, rows)
    cells: np.ndarray  # (bands, rows)
    positions: np.ndarray  # (bands, rows)
    factors: np.ndarray  # (bands, rows), multiplying each band; (0, rows) if all are 1.
    pieces: Pieces

    @classmethod
    def of(cls, dense: np.ndarray) -> Self:
        columns, rows = dense.shape
        empty = np.zeros((0, rows))
        return cls(packed(dense), empty.astype(np.int32), empty, empty, Pieces.none(columns))

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        names = ("dense", "cells", "positions", "factors")
        arrays: Any = {name: np.hstack([getattr(each, name) for each in parts]) for name in names}
        return replace(parts[0], **arrays)

    def __len__(self) -> int:
        return self.dense.shape[1]

    def take(self, rows: np.ndarray) -> Self:
        names = ("dense", "cells", "positions", "factors")
        return replace(self, **{name: getattr(self, name).take(rows, axis=1) for name in names})

    def times(self, coefficients: np.ndarray) -> np.ndarray:
        """X @ coefficients"""
        out = np.zeros(len(self))
        _times(*self._arrays(), self._padded(coefficients), out)
        return out

    def cross(self, weights: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.gram(weights), self.sums(values)

    def gram(self, weights: np.ndarray) -> np.ndarray:
        """X' diag(weights) X."""
        first, width, count = self.pieces.first, self.pieces.width, len(self.dense)
        lanes = self.pieces.polynomials.shape[2]
        # Adding to lanes that overlap a recent store stalls the processor. So with many bands,
        # each cell has lanes of its own, which are folded in at the end.
        is_apart = len(self.cells) >= MANY_BANDS and len(self) > 8 * first.size
        gram = np.zeros((width + lanes, width + lanes))
        if is_apart:
            slots = lanes * (-(-count // lanes) + np.arange(first.size))
            apart = np.zeros(len(gram) * (slots[-1] + lanes) + LANES)
            skipped = -apart.ctypes.data // 8 % LANES  # To a vector's boundary.
            apart = apart[skipped : skipped - LANES].reshape(len(gram), -1)
            _gram(*self._arrays(), slots, packed(weights), apart)
            _fold(apart, count, slots, first, lanes, gram)
        else:
            _gram(*self._arrays(), first, packed(weights), gram)
        _mirror(gram)
        return gram[:width, :width]

    def sums(self, values: np.ndarray) -> np.ndarray:
        """X' values."""
        width, values = self.pieces.width, packed(values)
        sums = np.zeros(width + self.pieces.polynomials.shape[2])
        _sums(*self._arrays(), values, sums)
        return sums[:width]

    def prepended(self, columns: list[np.ndarray]) -> Self:
        pieces, count = self.pieces, len(columns)
        pieces = Pieces(pieces.first + count, pieces.polynomials, pieces.width + count)
        dense = np.concatenate([*(each[None] for each in columns), self.dense])
        return type(self)(dense, self.cells, self.positions, self.factors, pieces)

    def entries(self) -> tuple[np.ndarray, np.ndarray]:
        """The columns and values of each row's entries, both of shape (rows, entries)."""
        shape = len(self), len(self.dense) + len(self.cells) * self.pieces.polynomials.shape[2]
        columns, values = np.empty(shape, dtype=np.int32), np.empty(shape)
        _entries(*self._arrays(), self.pieces.width, columns, values)
        return columns, values

    def to_dense(self) -> np.ndarray:
        """All columns, of shape (columns, rows)."""
        if not len(self.cells):
            return self.dense
        return self.scaled_rows(np.ones(len(self))).T.copy()

    def scaled_rows(self, factors: np.ndarray) -> np.ndarray:
        """Each row times its factor, of shape (rows, columns)."""
        return self.sums_by(np.arange(len(self)), len(self), factors)

    def sums_by(self, labels: np.ndarray, count: int, weights: np.ndarray) -> np.ndarray:
        """The weighted sum of the rows that have each label, of shape (count, columns)."""
        width = self.pieces.width
        sums = np.zeros((count, width + self.pieces.polynomials.shape[2] * bool(len(self.cells))))
        _sums_by(*self._arrays(), np.array(labels, dtype=np.int64), packed(weights), sums)
        return sums[:, :width]

    def products(self, directions: np.ndarray) -> np.ndarray:
        """`times` for each row of `directions`."""
        if not len(self.cells):
            return directions[:, : len(self.dense)] @ self.dense
        return np.reshape([self.times(each) for each in directions], (len(directions), len(self)))

    def scaled(self, values: np.ndarray) -> Self:
        """With each row multiplied by its value."""
        factors = self.factors if len(self.factors) else np.ones(self.cells.shape)
        return replace(self, dense=self.dense * values, factors=factors * values)

    def variances(self, covariance: np.ndarray) -> np.ndarray:
        """x' covariance x for each row x. Parameters past the columns are left out."""
        covariance = covariance[: self.pieces.width, : self.pieces.width]
        if not len(self.cells):
            return np.maximum(np.einsum("ij,ij->j", covariance @ self.dense, self.dense), 0.0)
        out = np.empty(len(self))
        _quadratic(*self.entries(), packed(covariance), out)
        return np.maximum(out, 0.0)

    def _arrays(self) -> tuple[np.ndarray, ...]:
        pieces = self.pieces
        return (
            self.dense,
            self.cells,
            self.positions,
            self.factors,
            pieces.first,
            pieces.polynomials,
        )

    def _padded(self, coefficients: np.ndarray) -> np.ndarray:
        if not len(self.cells):
            return packed(coefficients)
        return np.concatenate([coefficients, np.zeros(self.pieces.polynomials.shape[2])])


@helper
def _band_rows(
    cells: np.ndarray,
    positions: np.ndarray,
    factors: np.ndarray,
    polynomials: np.ndarray,
    band: int,
    start: int,
    rows: int,
    out: np.ndarray,
) -> None:
    _, powers, lanes = polynomials.shape
    flat = out.reshape(-1)
    for i in range(rows * lanes):
        flat[i] = 0.0
    for lane in range(0, lanes, LANES):
        for i in range(rows):
            at = cells[band, start + i] * powers * lanes + lane
            position = positions[band, start + i]
            monomial = factors[band, start + i] if factors.shape[0] else 1.0
            for power in range(powers):
                add_scaled(out, i * lanes + lane, monomial, polynomials, at + power * lanes)
                monomial *= position


@kernel
def _entries(
    dense: np.ndarray,
    cells: np.ndarray,
    positions: np.ndarray,
    factors: np.ndarray,
    first: np.ndarray,
    polynomials: np.ndarray,
    width: int,
    columns: np.ndarray,
    values: np.ndarray,
) -> None:
    (count, total), lanes = dense.shape, polynomials.shape[2]
    band_values = np.zeros((64, lanes))
    for start in range(0, total, 64):
        rows = min(64, total - start)
        for column in range(count):
            for i in range(start, start + rows):
                columns[i, column], values[i, column] = column, dense[column, i]
        for band in range(cells.shape[0]):
            _band_rows(cells, positions, factors, polynomials, band, start, rows, band_values)
            for i in range(rows):
                for lane in range(lanes):
                    at = count + band * lanes + lane
                    # Lanes past the last column hold zeros, so any column will do for them.
                    columns[start + i, at] = min(first[cells[band, start + i]] + lane, width - 1)
                    values[start + i, at] = band_values[i, lane]


@kernel
def _times(
    dense: np.ndarray,
    cells: np.ndarray,
    positions: np.ndarray,
    factors: np.ndarray,
    first: np.ndarray,
    polynomials: np.ndarray,
    coefficients: np.ndarray,
    out: np.ndarray,
) -> None:
    for column in range(dense.shape[0]):
        coefficient = coefficients[column]
        for i in range(out.size):
            out[i] += coefficient * dense[column, i]
    count, powers, lanes = polynomials.shape
    curve = np.zeros((count, _MOST_POWERS))
    for cell in range(count):
        for power in range(powers):
            curve[cell, power] = dot(polynomials[cell, power], coefficients[first[cell] :], lanes)
    for band in range(cells.shape[0]):
        for i in range(out.size):
            piece, position, value = np.uint32(cells[band, i]), positions[band, i], 0.0
            for power in range(_MOST_POWERS - 1, -1, -1):
                value = value * position + curve[piece, power]
            out[i] += value * factors[band, i] if factors.shape[0] else value


@helper
def _add_band_pair(
    gram: np.ndarray,
    rows: int,
    left: np.ndarray,
    left_first: np.ndarray,
    right: np.ndarray,
    right_first: np.ndarray,
) -> None:
    room, lanes = gram.shape[1], left.shape[1]
    for a in range(0, lanes, LANES):
        for b in range(0, lanes, LANES):
            for i in range(rows):
                corner = (left_first[i] + a) * room + right_first[i] + b
                add_outer(gram, corner, room, left, i * lanes + a, right, i * lanes + b)


@kernel
def _sums(
    dense: np.ndarray,
    cells: np.ndarray,
    positions: np.ndarray,
    factors: np.ndarray,
    first: np.ndarray,
    polynomials: np.ndarray,
    values: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Each cell sums the powers of its rows' positions, and its polynomials then combine those."""
    for column in range(dense.shape[0]):
        sums[column] = dot(dense[column], values, values.size)
    count, powers, lanes = polynomials.shape
    moments = np.zeros((count, _MOST_POWERS))
    for band in range(cells.shape[0]):
        for i in range(values.size):
            own, position = np.uint32(cells[band, i]), positions[band, i]
            monomial = values[i] * factors[band, i] if factors.shape[0] else values[i]
            for power in range(_MOST_POWERS):
                moments[own, power] += monomial
                monomial *= position
    for cell in range(count):
        for power in range(powers):
            for lane in range(lanes):
                sums[first[cell] + lane] += moments[cell, power] * polynomials[cell, power, lane]


@kernel
def _sums_by(
    dense: np.ndarray,
    cells: np.ndarray,
    positions: np.ndarray,
    factors: np.ndarray,
    first: np.ndarray,
    polynomials: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    sums: np.ndarray,
) -> None:
    for i in range(labels.size):
        for column in range(dense.shape[0]):
            sums[np.uint64(labels[i]), column] += dense[column, i] * weights[i]
    lanes = polynomials.shape[2]
    values = np.empty((64, lanes))
    for band in range(cells.shape[0]):
        for start in range(0, labels.size, 64):
            rows = min(64, labels.size - start)
            _band_rows(cells, positions, factors, polynomials, band, start, rows, values)
            for i in range(rows):
                at = labels[start + i] * sums.shape[1] + first[cells[band, start + i]]
                for lane in range(0, lanes, LANES):
                    add_scaled(sums, at + lane, weights[start + i], values, i * lanes + lane)


@kernel
def _gram(
    dense: np.ndarray,
    cells: np.ndarray,
    positions: np.ndarray,
    factors: np.ndarray,
    first: np.ndarray,
    polynomials: np.ndarray,
    slots: np.ndarray,
    weights: np.ndarray,
    gram: np.ndarray,
) -> None:
    """Fills the upper triangle. A cell's rows start at its `first`, and columns at its slot."""
    count, bands, lanes = dense.shape[0], cells.shape[0], polynomials.shape[2]
    plain = scratch(tiled(count), BLOCK + 8)  # Off a power of two, to spread over the cache.
    corner = np.zeros((tiled(count), tiled(count)))
    band_values, weighted = np.empty((bands, BLOCK, lanes)), np.empty((BLOCK, lanes))
    band_first, at = np.empty((bands, BLOCK), dtype=np.int64), np.empty(BLOCK, dtype=np.int64)
    for start in range(0, weights.size, BLOCK):
        block_weights = weights[start : start + BLOCK]
        rows = block_weights.size
        for column in range(count):
            source = dense[column][start:]
            for i in range(rows):
                plain[column, i] = source[i]
        add_gram(corner, plain, block_weights, count, rows)
        for band in range(bands):
            here = band_values[band]
            _band_rows(cells, positions, factors, polynomials, band, start, rows, here)
            for i in range(rows):
                cell = np.uint32(cells[band, start + i])
                band_first[band, i], at[i] = first[cell], slots[cell]
            for lane in range(0, lanes, LANES):
                for i in range(rows):
                    for each in range(LANES):
                        place = np.uint32(lane + each)
                        weighted[i, place] = block_weights[i] * here[i, place]
                for i in range(rows):
                    for column in range(count):
                        target = column * gram.shape[1] + at[i] + lane
                        add_scaled(gram, target, plain[column, i], weighted, i * lanes + lane)
            for other in range(band + 1):
                _add_band_pair(gram, rows, band_values[other], band_first[other], weighted, at)
    for a in range(count):
        for b in range(a, count):
            gram[a, b] = corner[a, b]


@kernel
def _fold(
    apart: np.ndarray, count: int, slots: np.ndarray, first: np.ndarray, lanes: int, out: np.ndarray
) -> None:
    for row in range(apart.shape[0]):
        for column in range(count):
            out[row, column] = apart[row, column]
        for cell in range(first.size):
            for lane in range(lanes):
                out[row, first[cell] + lane] += apart[row, slots[cell] + lane]


@kernel
def _mirror(gram: np.ndarray) -> None:
    for a in range(gram.shape[0]):
        for b in range(a):
            gram[a, b] = gram[b, a]


@kernel
def _quadratic(
    columns: np.ndarray, values: np.ndarray, covariance: np.ndarray, out: np.ndarray
) -> None:
    for i in range(out.size):
        total = 0.0
        for a in range(columns.shape[1]):
            row = covariance[columns[i, a]]
            inner = 0.5 * row[columns[i, a]] * values[i, a]
            for b in range(a):
                inner += row[columns[i, b]] * values[i, b]
            total += inner * values[i, a]
        out[i] = 2.0 * total
