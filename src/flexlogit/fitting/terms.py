"""A model's terms as parameters, in which each roughness penalty is a plain sum of squares."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from flexlogit.engine.algebra import first_dependent
from flexlogit.engine.basis import Basis
from flexlogit.engine.splines import Spline
from flexlogit.engine.tensor import Tensor
from flexlogit.errors import DataError, quoted


@dataclass(frozen=True)
class Smooth:
    """One spline. Its columns follow those of the linear terms and of the earlier splines."""

    label: str
    spline: Spline | Tensor
    centred: bool
    penalty: float | None  # Fixed by the user, or None for REML.
    is_nested: bool  # Whether it is for some rows, or multiplies a column.
    df: float | None = None
    sign: int = 0  # Of its slope, if it is monotone.
    is_selected: bool = False  # Whether its polynomials have a penalty too.


@dataclass(frozen=True)
class Penalty:
    """One λ, which the data choose, on the sum of the squares of some parameters."""

    penalised: slice
    kind: str  # Under shrinkage, those of a kind are thought alike.
    df: float | None = None  # What it is to leave them, in place of REML's choice.


@dataclass(frozen=True)
class Span:
    """A spline's parameters: first the polynomials that cost nothing, then the penalised ones."""

    smooth: Smooth
    start: int
    powers: tuple[int, ...]  # Of those polynomials.
    block: np.ndarray  # Takes the parameters to the spline's coefficients.

    @property
    def free(self) -> int:
        return len(self.powers)

    @property
    def is_void(self) -> bool:
        return not self.block.any()

    @property
    def stop(self) -> int:
        return self.start + self.block.shape[1]

    @property
    def whole(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def penalised(self) -> slice:
        return slice(self.start + self.free, self.stop)

    def is_flattened(self, freedom: np.ndarray) -> bool:
        """Whether REML left nothing of the penalised part, given the parameters' own freedom."""
        return self.smooth.penalty is None and freedom[self.penalised].sum() < 0.05

    @property
    def hypotheses(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For no effect and for a line: the directions assumed, and the other unpenalised ones."""
        free = np.eye(self.block.shape[1])[:, : self.free]
        return [(free[:, :0], free), (self._lines, free[:, [each > 1 for each in self.powers]])]

    @property
    def _lines(self) -> np.ndarray:
        """In columns, the parameters of the straight lines that the term can draw."""
        size, spline = self.block.shape[1], self.smooth.spline
        lines = np.eye(size)[:, : sum(power < 2 for power in self.powers)]
        if isinstance(spline, Tensor) or spline.is_cyclic or spline.order > 1:
            return lines
        # The penalty of order 1 charges for a slope too.
        slope = np.append(np.zeros(self.free), np.sqrt(np.diff(spline.line())))
        return np.column_stack([lines, slope])


@dataclass(frozen=True)
class Terms:
    """The parameters are the linear terms', each span's, and then the family's extra ones."""

    names: tuple[str, ...]  # Of the linear columns.
    spans: tuple[Span, ...] = ()
    extras: int = 0
    ridges: tuple[Penalty, ...] | None = None  # On the linear terms, if every term is shrunk.

    @classmethod
    def of(
        cls,
        names: Sequence[str],
        smooths: Sequence[Smooth],
        extras: int,
        totals: np.ndarray,
        powers: Sequence[tuple[int, ...] | None] = (),
        ridges: tuple[Penalty, ...] | None = None,
    ) -> Self:
        """`totals` are the columns' sums, over which curves are centred. A curve whose `powers`
        are None is held at zero.
        """
        spans, column, start = [], len(names), len(names)
        for place, smooth in enumerate(smooths):
            free, costly = smooth.spline.directions
            kept = powers[place] if powers else tuple(range(smooth.centred, free.shape[1]))
            block = np.hstack([free[:, kept or ()], costly * (kept is not None)])
            sums = totals[column : column + len(block)]
            if smooth.centred:  # The basis sums to one, so this subtracts the curve's mean.
                block = block - sums @ block / (sums.sum() or 1.0)
            spans.append(Span(smooth, start, kept or (), block))
            column, start = column + len(block), spans[-1].stop
        return cls(tuple(names), tuple(spans), extras, ridges)

    @property
    def size(self) -> int:
        return (self.spans[-1].stop if self.spans else len(self.names)) + self.extras

    @cached_property
    def basis(self) -> Basis | None:
        blocks = [span.block for span in self.spans]
        return Basis(len(self.names), [*blocks, np.eye(self.extras)]) if blocks else None

    @cached_property
    def adaptive(self) -> list[Penalty]:
        found = list(self.ridges or ())
        for span in self.spans:
            smooth = span.smooth
            is_joint = smooth.is_nested or isinstance(smooth.spline, Tensor)
            if smooth.is_selected and span.free:
                lines = slice(span.start, span.penalised.start)
                found.append(Penalty(lines, "product" if is_joint else "line"))
            if smooth.penalty is None:
                df = smooth.df and smooth.df - span.free
                found.append(Penalty(span.penalised, "surface" if is_joint else "bend", df))
        return found

    def moderate_penalty(self, information: np.ndarray, share: float | None = None) -> np.ndarray:
        """On each parameter: any that the user fixed, or that `share` of the information. The
        default allows a few bends.
        """
        penalty = np.zeros(self.size)
        for span in self.spans:
            penalty[span.penalised] = span.smooth.penalty or 0.0
        share = share or (1e-3 if self.ridges is None else 0.1)
        for part in (each.penalised for each in self.adaptive):
            penalty[part] = share * np.diag(information)[part].mean() or 1.0
        return penalty

    def widened(self, names: Sequence[str], extras: int) -> Self:
        """With more linear columns in front."""
        spans = tuple(replace(span, start=span.start + len(names)) for span in self.spans)
        return type(self)((*names, *self.names), spans, extras)

    def identified_powers(
        self, information: np.ndarray, gram: np.ndarray
    ) -> list[tuple[int, ...] | None]:
        """Each span's polynomials, less those that other terms supply or that no rows show.

        So overlapping curves share one straight line. Where a curve per level stands beside a
        common one, the baseline level is the one that gives up its own. Linear terms that
        overlap are an error. A curve that no rows show at all, as in a level with one value of the
        covariate, gets None. `gram` is the information in the rows' own columns.
        """
        if self.ridges is not None:
            return [span.powers for span in self.spans]
        is_seen, column = np.ones(self.size, dtype=bool), len(self.names)
        for span in self.spans:
            own, size = slice(column, column + len(span.block)), np.abs(span.block)
            rounding = 1e-14 * np.einsum("ij,ij->j", gram[own, own] @ size, size)
            is_seen[span.whole], column = np.diag(information)[span.whole] > rounding, own.stop
        nested = [span for span in reversed(self.spans) if span.smooth.is_nested]
        places = list(range(len(self.names)))
        for span in [span for span in self.spans if not span.smooth.is_nested] + nested:
            places += [each for each in range(span.start, span.penalised.start) if is_seen[each]]
        while (found := first_dependent(information[np.ix_(places, places)])) is not None:
            if found < len(self.names):
                raise collinear(information, self.names, found)
            del places[found]
        return [
            tuple(power for i, power in enumerate(span.powers) if span.start + i in places)
            if is_seen[span.whole].any()
            else None
            for span in self.spans
        ]


def collinear(information: np.ndarray, names: Sequence[str], column: int) -> DataError:
    """For a column that the earlier ones span."""
    size = np.sqrt(np.diag(information)[: column + 1])
    if not size[column] > 0:
        return DataError(
            f"{names[column]!r} is constant in the complete rows, so its effect cannot be "
            "estimated. Leave it out, or join sparse levels."
        )
    scaled = information[: column + 1, : column + 1] / size / size[:, None]
    loadings = np.abs(np.linalg.solve(scaled[:column, :column], scaled[:column, column]))
    partners = dict.fromkeys(names[i] for i in np.flatnonzero(loadings > 1e-4).tolist())
    if len(partners) > 1:  # The intercept joins in only because columns are centred.
        partners.pop("Intercept", None)
    return DataError(
        f"{names[column]!r} is collinear with {quoted(partners)}, so their effects cannot be "
        "told apart. Remove one of these terms."
    )
