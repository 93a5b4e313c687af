"""A chunk of rows: their model columns and their outcomes."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from flexlogit.engine.matrix import Matrix
from flexlogit.engine.rowmath import HIGH, HIGH_WALL, LOW, LOW_WALL
from flexlogit.families import Family, Outcome, RowTerms
from flexlogit.fitting.sample import Sample

# A row with less weight than this is fitted at 0 or 1, and tells nothing more.
SATURATED_WEIGHT = 1e-7
MOST_LEVERAGE = 0.75  # Past it, one step overstates a jackknife (Fay and Graubard, 2001).
_PAST = 1e-11  # In eta: enough for a row to count as on a bound, and too little to cost anything.


@dataclass(frozen=True)
class Rows:
    """Coefficients are those of the matrix's columns, and then the family's extra parameters."""

    matrix: Matrix
    outcome: Outcome
    sample: Sample = Sample()  # noqa: RUF009
    # (values, rows), from which a search makes further columns.
    carried: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    rest: np.ndarray | None = None  # (columns, rows): each score's part beyond x × its residual.

    def __len__(self) -> int:
        return len(self.outcome)

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(self.matrix.take(rows), self.outcome.take(rows))

    def eta(self, coefficients: np.ndarray) -> np.ndarray:
        eta = self.matrix.times(coefficients)
        return eta + self.outcome.offset if self.outcome.has_offset else eta

    def terms(self, family: Family, coefficients: np.ndarray) -> RowTerms:
        return family.at(coefficients).rows(self.eta(coefficients), self.outcome)

    def counted(self, values: np.ndarray) -> np.ndarray:
        """Per-row values, times how often each row occurs."""
        return values * self.outcome.counts if self.outcome.has_counts else values

    def gram(self, weights: np.ndarray, extras: int = 0) -> np.ndarray:
        """Σ weight × x x′ over the observations, with zeros for any `extras` after the columns."""
        gram = self.matrix.gram(self.counted(weights))
        return np.pad(gram, (0, extras)) if extras else gram

    def bordered(self, gram: np.ndarray, across: np.ndarray, corner: np.ndarray) -> np.ndarray:
        """With a row and column for each extra parameter, from its per-row values `across`."""
        edge = np.array([self.matrix.sums(self.counted(each)) for each in across])
        return np.block([[gram, edge.T], [edge, corner]])

    def split_gram(self, weights: np.ndarray, extras: int) -> np.ndarray:
        """With a row of `weights` for each cut point, Σ weight × g g′ for g = ∂(eta − cut)."""
        if len(weights) == 1:
            return self.gram(weights[0], extras)
        corner = np.diag(self.counted(weights[1:]).sum(axis=1))
        return self.bordered(self.gram(weights.sum(axis=0)), -weights[1:], corner)


@dataclass(frozen=True)
class Residuals:
    """Rows at a fit. Weights are the expected ones."""

    rows: Rows
    eta: np.ndarray
    residual: np.ndarray  # The score in eta.
    weight: np.ndarray
    leverage: np.ndarray  # Of one observation; kept off 0 and 1.
    # (cut points, rows): their entries in each ordinal row's column.
    cuts: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))

    @classmethod
    def of(cls, rows: Rows, family: Family, coefficients: np.ndarray, inverse: np.ndarray) -> Self:
        """`inverse` is that of the penalised information."""
        eta = rows.eta(coefficients)
        here, cuts = family.at(coefficients), np.zeros((0, len(rows)))
        _, residual, weight = here.expected.rows(eta, rows.outcome)
        variances = rows.matrix.variances(inverse)
        if family.levels and (count := family.estimated):
            # A row is measured from the cut points around its own level, and not from the first.
            across = here.extra_rows(eta, rows.outcome, rows.outcome.counts).across
            cuts = across / np.maximum(weight, 1e-200)
            with_eta = np.array([rows.matrix.times(each) for each in inverse[-count:]])
            variances += (cuts * (2 * with_eta + inverse[-count:, -count:] @ cuts)).sum(axis=0)
        return cls(rows, eta, residual, weight, np.clip(weight * variances, 1e-15, 1 - 1e-6), cuts)

    def total(self, values: np.ndarray) -> float:
        return float(self.rows.counted(values).sum())


def over_levels(family: Family, eta: np.ndarray, outcome: Outcome) -> tuple[np.ndarray, ...]:
    """E r², E r s and Σ (E s s′ − E r s E r s′ / E r²), for scores r in eta and s in the cuts."""
    moments = np.zeros((family.estimated + 1, eta.size))
    corner = np.zeros((family.estimated, family.estimated))
    for level, chance in enumerate(family.chances(eta)):
        seen = replace(outcome, y=np.full(eta.size, float(level)))
        residual, scores = family.rows(eta, seen)[1], family.extra_rows(eta, seen, chance).scores
        scores = scores[: family.estimated]  # None, if the cut points are held.
        moments += chance * residual * np.vstack([residual, scores])
        corner += scores * (chance * outcome.counts) @ scores.T
    weight, across = np.maximum(moments[0], 1e-100), moments[1:]
    return weight, across, corner - across * (outcome.counts / weight) @ across.T


def ordinal_information(rows: Rows, family: Family, coefficients: np.ndarray) -> np.ndarray:
    """The expected one. The observed is least just where a score is largest."""
    weight, across, rest = over_levels(
        family.at(coefficients), rows.eta(coefficients), rows.outcome
    )
    return rows.bordered(rows.gram(weight), across, rest + rows.counted(across / weight) @ across.T)


def _is_on_boundary(rows: Rows, family: Family, coefficients: np.ndarray) -> np.ndarray:
    eta, (low, high) = rows.eta(coefficients), family.compiled[[LOW, HIGH]]
    return (eta < low + 1e-7) | (eta > high - 1e-7)


def on_boundary(rows: Rows, family: Family, coefficients: np.ndarray) -> float:
    """How many rows are fitted at an end of the link's range."""
    return float(rows.counted(_is_on_boundary(rows, family, coefficients)).sum())


def boundary_meat(rows: Rows, family: Family, coefficients: np.ndarray) -> np.ndarray:
    """Σ s s′ for those rows' scores s = (r − λ) x, summed by any unit. λ is the wall's push."""
    places = np.flatnonzero(_is_on_boundary(rows, family, coefficients))
    held = rows.take(places)
    pushed = held.terms(family, coefficients).residual
    if rows.sample.units is None:
        return held.gram(pushed**2, family.estimated)
    units, codes = np.unique(rows.sample.units[places], return_inverse=True)
    scores = held.matrix.sums_by(codes, units.size, held.counted(pushed))
    return np.pad(scores.T @ scores, (0, family.estimated))


def first_wall(rows: Rows, family: Family, coefficients: np.ndarray, step: np.ndarray) -> float:
    """The share of a step that takes the first row just onto a bound of its mean.

    This is the ratio test of an active-set method. Only a row whose outcome is at that bound can
    get there, since the likelihood keeps the others away.
    """
    eta, move, y = rows.eta(coefficients), rows.matrix.times(step), rows.outcome.y
    low, high, low_wall, high_wall = family.compiled[[LOW, HIGH, LOW_WALL, HIGH_WALL]]
    falls = (y == 0) & (eta > low) & (eta + move < low - _PAST) & bool(low_wall)
    rises = (
        (y == rows.outcome.trials) & (eta < high) & (eta + move > high + _PAST) & bool(high_wall)
    )
    room = np.where(falls, low - _PAST, high + _PAST) - eta
    return float(np.min(room[falls | rises] / move[falls | rises], initial=1.0))
