"""A learned encoding, which turns any frame into the same model columns."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, product

import numpy as np

from flexlogit import limits
from flexlogit.design.formula import Input, smooth_label
from flexlogit.design.frame import Frame
from flexlogit.design.response import level_codes
from flexlogit.engine.matrix import Matrix, Pieces
from flexlogit.engine.simd import LANES
from flexlogit.engine.splines import Spline
from flexlogit.engine.tensor import Tensor
from flexlogit.errors import DataError, LimitError
from flexlogit.tables.columns import Numbers

_MOST_DENSE_LEVELS = 8  # A factor with more is cheaper as a band.


def too_wide(columns: int) -> LimitError:
    return LimitError(
        f"The model has {columns:,} coefficients, and can have {limits.COEFFICIENTS:,}. "
        "Use fewer terms, levels or knots."
    )


@dataclass(frozen=True)
class Variable:
    source: Input
    levels: tuple[str, ...]  # Empty for a number.
    typical: float  # The mean, or the code of the commonest level.
    extent: tuple[float, float]
    shift: float = 0.0
    unit: float = 1.0
    is_date: bool = False

    def read(self, frame: Frame) -> np.ndarray:
        """Level codes, or numbers."""
        if self.levels:
            return level_codes(frame, self.source, self.levels)
        column = frame.columns[self.source]
        if len(frame) and isinstance(column, Numbers) and column.is_date != self.is_date:
            kinds = "dates, not numbers" if self.is_date else "numbers, not dates"
            raise DataError(
                f"The model knows {self.source.label!r} as {kinds}. Convert the column."
            )
        return frame.numbers(self.source)

    def is_like(self, other: Variable) -> bool:
        """Whether the two always have the same values, as `u` and `poly(u, 2)` do."""
        return (self.source.source, self.levels) == (other.source.source, other.levels)

    def width(self, full: bool) -> int:
        return len(self.levels) - (not full) if self.levels else self.source.degree

    def names(self, full: bool) -> list[str]:
        label = self.source.label
        if self.levels:
            return [f"{label}[{'' if full else 'T.'}{each}]" for each in self.levels[not full :]]
        if self.source.treatment == "poly":
            return [f"{label}[{power + 1}]" for power in range(self.source.degree)]
        return [label]

    def columns(self, values: np.ndarray, full: bool) -> list[np.ndarray]:
        if self.levels:
            return [values == code for code in range(not full, len(self.levels))]
        if (self.shift, self.unit) != (0, 1):
            values = (values - self.shift) / self.unit
        return [values, *(values**power for power in range(2, self.source.degree + 1))]


@dataclass(frozen=True)
class Block:
    """The columns of a product of variables. A factor has a column for each level if `full`."""

    term: str
    variables: tuple[int, ...]
    full: tuple[bool, ...]


@dataclass(frozen=True)
class Curve:
    """One spline, or one for each level of `by`, or an interaction with `partner`."""

    covariate: int
    by: int | None
    spline: Spline
    partner: int | None = None
    across: Spline | None = None  # The partner's.

    def __post_init__(self) -> None:
        if (self.partner is None) != (self.across is None) or (self.across and self.by is not None):
            raise ValueError("a surface has two covariates and two splines")

    @cached_property
    def basis(self) -> Spline | Tensor:
        return Tensor(self.spline, self.across) if self.across else self.spline

    @property
    def covariates(self) -> tuple[int, ...]:
        return (self.covariate,) if self.partner is None else (self.covariate, self.partner)

    @property
    def bands(self) -> int:
        return 2 * self.spline.order if self.across else 1


@dataclass(frozen=True)
class Encoding:
    """Its columns are the dense linear ones, those of large factors, and then the splines."""

    variables: tuple[Variable, ...]
    blocks: tuple[Block, ...]
    curves: tuple[Curve, ...]
    # Dense columns are held centred and scaled, which keeps sums accurate in any units.
    center: np.ndarray
    scale: np.ndarray

    def __post_init__(self) -> None:
        """Kernels do not check their bounds, so an encoding read from a file is checked here."""
        known = range(len(self.variables))
        used = [v for block in self.blocks for v in block.variables]
        used += [v for curve in self.curves for v in (*curve.covariates, curve.by) if v is not None]
        if not all(v in known for v in used) or any(
            self.variables[v].levels for c in self.curves for v in c.covariates
        ):
            raise ValueError("a term refers to no fitting variable")
        if any(
            each.levels and each.typical not in range(len(each.levels)) for each in self.variables
        ):
            raise ValueError("a factor's typical level is not one of its levels")
        curves = [
            c.basis.size * (1 if c.by is None else self.variables[c.by].width(True))
            for c in self.curves
        ]
        columns = sum(map(self.block_width, self.blocks)) + sum(curves)
        if columns > limits.COEFFICIENTS:
            raise too_wide(columns)

    @property
    def width(self) -> int:
        return self._pieces[0].width

    @property
    def inputs(self) -> list[Input]:
        return [variable.source for variable in self.variables]

    def block_width(self, block: Block) -> int:
        return math.prod(variable.width(full) for variable, full in self._parts(block))

    @cached_property
    def dense_blocks(self) -> list[Block]:
        return [block for block in self.blocks if not self._is_band(block)]

    @cached_property
    def band_blocks(self) -> list[Block]:
        return [block for block in self.blocks if self._is_band(block)]

    @cached_property
    def column_blocks(self) -> list[Block]:
        """The block of each linear column."""
        blocks = self.dense_blocks + self.band_blocks
        return [block for block in blocks for _ in range(self.block_width(block))]

    @cached_property
    def names(self) -> list[str]:
        """Of the linear columns."""
        return [
            ":".join(parts) or "Intercept"
            for block in self.dense_blocks + self.band_blocks
            for parts in product(*(variable.names(full) for variable, full in self._parts(block)))
        ]

    @cached_property
    def display_order(self) -> np.ndarray:
        """The linear columns in the formula's order."""
        rank = {block: place for place, block in enumerate(self.blocks)}
        return np.argsort([rank[block] for block in self.column_blocks], kind="stable")

    @property
    def has_intercept(self) -> bool:
        return bool(self.blocks) and not self.blocks[0].variables

    def to_user_units(self) -> np.ndarray:
        """The matrix that takes the linear coefficients to those of the uncentred columns."""
        dense = len(self.scale)
        change = np.eye(len(self.names))
        change[:dense, :dense] /= self.scale
        change[:1, :dense] -= self.center / self.scale
        return change

    def splines(self) -> Iterator[tuple[Curve, int | None, str, slice]]:
        """Each fitted curve's term, level of `by`, label and columns."""
        start = len(self.names)
        for curve in self.curves:
            label = self._label(curve)
            by = None if curve.by is None else self.variables[curve.by]
            labels = [f"{label}:{name}" for name in by.names(True)] if by else [label]
            for level, each in enumerate(labels):
                columns = slice(start, start + curve.basis.size)
                yield curve, level if by and by.levels else None, each, columns
                start = columns.stop

    @cached_property
    def curve_bands(self) -> list[int]:
        """Each curve's first band in the matrix."""
        sizes = [each.bands for each in self.curves]
        return list(accumulate(sizes, initial=len(self.band_blocks)))[:-1]

    @cached_property
    def term_columns(self) -> dict[str, list[int]]:
        """In the formula's order, but for the curves, which come last."""
        found: dict[str, list[int]] = {block.term: [] for block in self.blocks}
        for column, block in enumerate(self.column_blocks):
            found[block.term].append(column)
        for curve, _, label, columns in self.splines():
            if curve.by is not None:
                label = f"{self._label(curve)}:{self.variables[curve.by].source.label}"
            found.setdefault(label, []).extend(range(columns.start, columns.stop))
        return found

    def read(self, frame: Frame) -> list[np.ndarray]:
        return [variable.read(frame) for variable in self.variables]

    def matrix(self, values: list[np.ndarray], rows: slice | np.ndarray, size: int) -> Matrix:
        """The model columns of some of the `size` rows that `read` gave."""
        count = len(range(size)[rows]) if isinstance(rows, slice) else len(rows)
        values = [each[rows] if isinstance(rows, slice) else each.take(rows) for each in values]
        dense = np.empty((len(self.scale), count))
        for place, column in enumerate(self.dense_columns(values, count)):
            np.subtract(column, self.center[place], out=dense[place])
            dense[place] *= 1 / self.scale[place]
        pieces, cell_starts = self._pieces
        shape = len(cell_starts), count
        cells, positions = np.empty(shape, dtype=np.int32), np.zeros(shape)
        multiplied = any(c.by is not None and not self.variables[c.by].levels for c in self.curves)
        multiplied |= any(each.across for each in self.curves)
        factors = np.ones(shape if multiplied else (0, count))
        for band, block in enumerate(self.band_blocks):
            cells[band] = values[block.variables[0]]
        for band, curve in zip(self.curve_bands, self.curves, strict=True):
            if isinstance(curve.basis, Tensor):
                own, both = slice(band, band + curve.bands), (values[v] for v in curve.covariates)
                cells[own], positions[own], factors[own] = curve.basis.locate(*both)
                continue
            cells[band], positions[band] = curve.spline.locate(values[curve.covariate])
            if curve.by is not None and self.variables[curve.by].levels:
                cells[band] += values[curve.by] * len(curve.spline.first)
            elif curve.by is not None:
                factors[band] = values[curve.by]
        cells += cell_starts[:, None]
        return Matrix(dense, cells, positions, factors, pieces)

    def encode(self, frame: Frame) -> Matrix:
        return self.matrix(self.read(frame), slice(None), len(frame))

    def check_scaling(self) -> None:
        dense = (sum(map(self.block_width, self.dense_blocks)),)
        if self.center.shape != dense or self.scale.shape != dense or not self.scale.all():
            raise ValueError("the columns and their scales differ in number")

    def dense_columns(self, values: list[np.ndarray], count: int) -> Iterator[np.ndarray]:
        for block in self.dense_blocks:
            pairs = zip(block.variables, block.full, strict=True)
            for parts in product(
                *(self.variables[v].columns(values[v], full) for v, full in pairs)
            ):
                yield math.prod(parts[1:], start=parts[0]) if parts else np.ones(count)

    def _label(self, curve: Curve) -> str:
        """A cycle is named by its period if its column has another curve."""
        is_shared = (
            sum((c.covariates, c.by) == (curve.covariates, curve.by) for c in self.curves) > 1
        )
        period = float(np.ptp(curve.spline.knots)) if is_shared and curve.spline.is_cyclic else None
        return smooth_label([self.variables[v].source for v in curve.covariates], period)

    def cycles(self, variable: Variable) -> np.ndarray:
        """Which columns are those of a cyclic curve in the variable's own column."""
        found, own = np.zeros(self.width, dtype=bool), variable.source.columns
        for curve, _, _, columns in self.splines():
            found[columns] = (
                curve.spline.is_cyclic and self.variables[curve.covariate].source.columns == own
            )
        return found

    def _parts(self, block: Block) -> list[tuple[Variable, bool]]:
        return [(self.variables[v], f) for v, f in zip(block.variables, block.full, strict=True)]

    def _is_band(self, block: Block) -> bool:
        only = self.variables[block.variables[0]] if len(block.variables) == 1 else None
        return only is not None and len(only.levels) > _MOST_DENSE_LEVELS

    @cached_property
    def _pieces(self) -> tuple[Pieces, np.ndarray]:
        """All cells, and the first cell of each band."""
        powers = max((2 * curve.spline.order for curve in self.curves), default=1)
        lanes = -(-powers // LANES) * LANES
        firsts, polynomials = [np.zeros(0, dtype=np.int64)], [np.zeros((0, powers, lanes))]
        starts: list[int] = []

        def add(first: np.ndarray, pieces: np.ndarray, new_band: bool) -> None:
            if new_band:
                starts.append(sum(map(len, firsts)))
            firsts.append(first)
            polynomials.append(np.zeros((len(first), powers, lanes)))
            polynomials[-1][:, : pieces.shape[1], : pieces.shape[2]] = pieces

        width = len(self.scale)
        for block in self.band_blocks:
            column = np.arange(-(not block.full[0]), self.block_width(block))
            add(width + np.maximum(column, 0), (column >= 0)[:, None, None], True)
            width += self.block_width(block)
        for curve, level, _, columns in self.splines():
            for start in range(columns.start, columns.stop, curve.spline.size):
                is_first = not level and start == columns.start
                add(start + curve.spline.first, curve.spline.polynomials, is_first)
            starts += starts[-1:] * (curve.bands - 1)  # A surface's bands share their cells.
            width = columns.stop
        pieces = Pieces(np.concatenate(firsts), np.concatenate(polynomials), width)
        return pieces, np.array(starts, dtype=np.int32)
