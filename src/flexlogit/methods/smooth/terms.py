"""Smooth terms in parameters whose roughness penalty is a plain sum of squares."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flexlogit.design.splines import Spline
from flexlogit.engine.basis import Basis


@dataclass(frozen=True)
class SmoothTerm:
    label: str
    spline: Spline
    columns: slice  # In the model matrix.
    centred: bool
    penalty: float | None  # Fixed by the user, or None for REML.
    reach: float  # The largest size of any number that multiplies the curve.


@dataclass(frozen=True)
class Span:
    """A term's parameters: first those that the penalty leaves free, then the penalised."""

    start: int
    free: int
    stop: int
    has_level: bool
    line: np.ndarray  # The parameters of a straight line.
    heights: np.ndarray  # Takes parameters to values whose range holds the term's, in any row.

    @property
    def whole(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def penalised(self) -> slice:
        return slice(self.start + self.free, self.stop)


def parameterise(
    linear: int, terms: Sequence[SmoothTerm], gram: np.ndarray
) -> tuple[Basis | None, list[Span]]:
    """The map from parameters to coefficients, and each term's span. `gram` is X'X."""
    if not terms:
        return None, []
    spans, blocks, start = [], [], linear
    for term in terms:
        free, costly = term.spline.directions
        own = np.hstack([free, costly])
        line = np.zeros(own.shape[1])
        if term.spline.order > 1:
            line[1] = 1.0
        else:  # The penalty of order 1 charges for a slope too.
            line[1:] = np.sqrt(np.diff(term.spline.line()))
        if term.centred:  # The basis sums to one, so this subtracts the curve's mean.
            totals = gram[term.columns, term.columns].sum(axis=0)
            own, line = (own - totals @ own / (totals.sum() or 1.0))[:, 1:], line[1:]
        stop = start + own.shape[1]
        blocks.append(own)
        free_count = stop - start - costly.shape[1]
        spans.append(Span(start, free_count, stop, not term.centred, line, term.reach * own))
        start = stop
    return Basis(linear, blocks), spans
