"""A fit's scores summed by sampling unit, and a working model of their variance.

With R a unit's summed residual, W its summed weight and x̄ its mean row, its score is x̄R plus a part
from within it. In the working model each row has noise of its own and each unit a random intercept:

    Var R = φ N + τ² W²,    N = Σ weight × (sampling weight, unless those act as precisions)
"""

from copy import copy
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import numpy as np

from flexlogit.engine.chunks import Chunks
from flexlogit.engine.matrix import Matrix
from flexlogit.errors import DataError
from flexlogit.families import Family
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.rows import Rows
from flexlogit.fitting.sample import Design
from flexlogit.fitting.separation import bounded_inverse
from flexlogit.fitting.smoothing import Noise

_FEW_UNITS = 10_000  # So few are gathered into one chunk.
_ROUNDS = 3
_PRIOR_UNITS = 10
_SEPARATED = 0.4  # Of the squared residuals' expected sum.


@dataclass(frozen=True)
class UnitSums:
    """Units run along the last axis. Any extra parameters come before the matrix's columns."""

    means: Matrix
    within: np.ndarray  # Of the first columns alone, if each row is a unit.
    inner: np.ndarray  # The information within each unit on each dense coefficient, up to a factor.
    residual: np.ndarray
    weight: np.ndarray
    noise: np.ndarray  # N, with sampling weights.
    repeats: np.ndarray
    strata: np.ndarray
    leverage: np.ndarray

    def __len__(self) -> int:
        return self.residual.size

    def take(self, units: np.ndarray) -> Self:
        arrays = (getattr(self, each.name)[..., units] for each in fields(self)[1:])
        return type(self)(self.means.take(units), *arrays)

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        arrays = ([getattr(part, each.name) for part in parts] for each in fields(cls)[1:])
        means = Matrix.joined([each.means for each in parts])
        return cls(means, *(np.concatenate(each, axis=-1) for each in arrays))

    def scores(self, between: np.ndarray, within: np.ndarray | float = 1.0) -> Matrix:
        """x̄ × `between`, plus a multiple of the part within."""
        scores = self.means.scaled(between)
        scores.dense[: len(self.within)] += self.within * within
        return scores

    def stratum_sums(self, scores: Matrix, design: Design) -> tuple[np.ndarray, np.ndarray]:
        """Σ factor × s s′, and each stratum's Σ s. `centred` finishes them."""
        squares = scores.gram(self.repeats * design.factors[self.strata])
        return squares, scores.sums_by(self.strata, design.sizes.size, self.repeats)


def centred(squares: np.ndarray, totals: np.ndarray, design: Design) -> np.ndarray:
    """Σ (1 − f) n/(n − 1) Σ (s − s̄)(s − s̄)′, over strata and their units."""
    return squares - totals.T * (design.factors * design.centring) @ totals


def row_terms(
    rows: Rows, family: Family, coefficients: np.ndarray, shift: np.ndarray | None = None
) -> tuple[Matrix, np.ndarray, np.ndarray, np.ndarray]:
    """Columns x, residuals r and weights, and the part of any extra parameters' scores beyond x r.

    A `shift` of the coefficients moves the residuals to first order.
    """
    eta, here, matrix = rows.eta(coefficients), family.at(coefficients), rows.matrix
    _, residual, weight = here.expected.rows(eta, rows.outcome)
    weight, rest = np.maximum(weight, 1e-100), np.zeros((0, len(rows)))
    if family.estimated:
        scores, across, _ = here.extra_rows(eta, rows.outcome, rows.outcome.counts)
        columns = across / weight * bool(family.levels)  # Over-dispersion counts as orthogonal.
        matrix, rest = matrix.prepended(list(columns)), scores - columns * residual
    rest = rest if rows.rest is None else rows.rest
    if shift is not None:
        residual = residual - weight * matrix.times(np.roll(shift, family.estimated))
    return matrix, residual, weight, rest


@dataclass(frozen=True)
class _Chunk:
    units: UnitSums
    moments: np.ndarray
    replicated: np.ndarray  # Each replicate's change in the score.


def _summed(
    rows: Rows,
    family: Family,
    coefficients: np.ndarray,
    shift: np.ndarray | None,
    inverse: np.ndarray,
    by_row: bool,
) -> _Chunk:
    matrix, residual, weight, rest = row_terms(rows, family, coefficients, shift)
    sample, counts, given = rows.sample, rows.outcome.counts, rows.outcome.weights
    noise = weight * given if rows.outcome.has_weights else weight
    strata = np.zeros(len(rows), dtype=np.int64) if sample.strata is None else sample.strata
    parts = [residual**2, weight, noise]
    if (
        rows.outcome.has_weights
    ):  # Whether squared residuals grow with the weights or their squares.
        parts += [(residual / given) ** 2, weight / given, weight / given**2]
    moments = np.zeros(9)
    moments[: len(parts)] = [rows.counted(each).sum() for each in parts]
    replicated = [
        matrix.sums(change * residual) + np.pad(rest @ change, (0, matrix.pieces.width - len(rest)))
        for change in (() if sample.replicates is None else rows.counted(sample.replicates - 1))
    ]
    if by_row or sample.units is None:
        nothing = np.zeros((0, len(rows)))
        sums = UnitSums(matrix, rest, nothing, residual, weight, noise, counts, strata, weight)
    else:
        sums, moments[6:] = _by_unit(rows, matrix, residual, weight, rest, strata, inverse)
    leverage = np.clip(sums.weight * sums.means.variances(inverse), 1e-15, 1 - 1e-6)
    return _Chunk(replace(sums, leverage=leverage), moments, np.array(replicated))


def _by_unit(
    rows: Rows,
    matrix: Matrix,
    residual: np.ndarray,
    weight: np.ndarray,
    rest: np.ndarray,
    strata: np.ndarray,
    inverse: np.ndarray,
) -> tuple[UnitSums, list[float]]:
    """With what the units' means take from Σ r², and from its two expectations."""
    units = rows.sample.units
    assert units is not None
    count, counted = int(units.max(initial=-1)) + 1, rows.counted(weight)

    def summed(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return Matrix.of(values).sums_by(units, count, weights).T

    given = rows.outcome.weights
    parts = np.array(
        [residual / weight, np.ones(len(rows)), given, residual, weight, weight * given]
    )
    total, mass, noise, crossed, squares, noisy = summed(parts, counted)
    means = matrix.sums_by(units, count, counted).T / mass
    within = matrix.sums_by(units, count, rows.counted(residual)).T - means * total
    if len(rest):
        within[: len(rest)] += summed(rest, rows.outcome.counts)
    loadings = inverse[: len(matrix.dense), : len(matrix.dense)]
    inner = summed((loadings @ matrix.dense) ** 2, counted)
    inner = np.maximum(inner - mass * (loadings @ means[: len(loadings)]) ** 2 - 1e-9 * inner, 0.0)
    owners, level = np.zeros(count, dtype=np.int64), total / mass
    owners[units] = strata
    taken = [
        (2 * crossed - level * squares) @ level,
        (squares / mass).sum(),
        ((2 * noisy - squares * noise / mass) / mass).sum(),
    ]
    ones = np.ones(count)
    return UnitSums(Matrix.of(means), within, inner, total, mass, noise, ones, owners, ones), taken


def _extent(chunk: _Chunk, strata: int) -> tuple[np.ndarray, ...]:
    units = chunk.units
    parts = np.array([np.ones(len(units)), units.residual, units.weight, units.leverage])
    by_stratum = Matrix.of(parts).sums_by(units.strata, strata, units.repeats).T
    sizes = np.array([len(units), len(units.inner), 1, len(units.inner) or len(units.means.dense)])
    return by_stratum, chunk.moments, chunk.replicated, sizes


@dataclass(frozen=True)
class Working:
    """The working model. It holds no units, so that it can be sent to them."""

    design: Design
    own: float  # φ
    shared: float  # τ²
    are_precisions: bool
    stratum_residuals: np.ndarray  # Zero where a stratum's units are not centred.
    stratum_weights: np.ndarray  # Infinite there.

    def noise(self, units: UnitSums) -> np.ndarray:
        return self.own * (units.weight if self.are_precisions else units.noise)

    def variances(self, units: UnitSums) -> np.ndarray:
        return self.noise(units) + self.shared * units.weight**2

    def deviations(self, units: UnitSums) -> tuple[np.ndarray, np.ndarray]:
        """Each R less its share of its stratum's, and the part of its variance that this keeps."""
        if not self.design.is_stratified:
            return units.residual, np.ones(len(units))
        share = units.weight / self.stratum_weights[units.strata]
        return units.residual - share * self.stratum_residuals[units.strata], 1 - share


def _intercept_moments(units: UnitSums, working: Working) -> np.ndarray:
    """Of the estimating equation for τ², in which each unit is weighted by its information."""
    deviations, kept = working.deviations(units)
    kept = kept * (1 - units.leverage)
    weights = units.repeats * (units.weight / working.variances(units)) ** 2
    excess = deviations**2 - kept * working.noise(units)
    return np.array(
        [weights @ excess, weights @ (kept * units.weight**2), weights @ units.weight**2]
    )


def _between(units: UnitSums, working: Working) -> tuple[np.ndarray, np.ndarray]:
    gram = units.means.gram
    return gram(units.repeats * units.weight), gram(units.repeats * working.variances(units))


def _enlarged(units: UnitSums, design: Design) -> tuple[np.ndarray, np.ndarray]:
    rest = np.maximum(1 - units.leverage, 0.05)
    return units.stratum_sums(units.scores(units.residual / np.sqrt(rest)), design)


def _within_squares(units: UnitSums, inverse: np.ndarray) -> float:
    own = slice(len(units.within))
    return float(
        np.einsum("ij,ij->j", inverse[own, own] @ units.within, units.within) @ units.repeats
    )


class UnitModel:
    """At a fit; or to first order after a `move` to one with some parameters `held` at 0."""

    def __init__(
        self, fit: Fit, move: np.ndarray | None = None, held: np.ndarray | None = None
    ) -> None:
        design, likelihood = fit.dependence.design, fit.likelihood
        assert design is not None
        self.fit, self.design = fit, design
        self.inverse = fit.inverse
        if held is not None:
            directions = np.hstack([fit.diverging, np.eye(held.size)[:, held]])
            self.inverse = bounded_inverse(fit.information + np.diag(fit.penalty), directions)
        shift = None if move is None else likelihood.coefficients(move)
        arguments = fit.coefficients, shift, self.in_columns(self.inverse), fit.dependence.is_series
        rows = likelihood.linearised(fit.coefficients)
        chunks = rows.derive(_summed, fit.family, *arguments).kept()
        by_stratum, moments, self.replicated, (units, is_grouped, chunk_count, dense) = (
            chunks.total(_extent, design.sizes.size)
        )
        self.chunks: Chunks[UnitSums] = chunks.derive(_units)
        self.dense = int(dense // chunk_count) - fit.family.estimated
        self.dense = min(self.dense, len(fit.terms.names))
        if units <= _FEW_UNITS:
            self.chunks = Chunks([UnitSums.joined(list(chunks.map(_units)))])
        counts, residuals, weights, leverages = by_stratum
        self.count, self.total_weight = float(counts.sum()), float(weights.sum())
        if self.count < 2:
            raise DataError("The rows are all in one group or PSU, and a variance needs two.")
        is_centred = (design.centring > 0) & (counts > 1)
        strata = max(is_centred.sum(), 1)
        self.df = min(max(self.count - strata, 1.0), design.replicate_df)
        self.between_df = max(self.count - strata - max(leverages.sum() - 1, 0.0), 1.0)
        # Single outcomes vary as their family says. Far smaller residuals come from separation.
        is_single = fit.family.can_separate and (fit.known == 1 or bool(fit.family.levels))
        self.is_separated = is_single and not moments[0] > _SEPARATED * min(moments[1:3])
        own, are_precisions, self.kish = 1.0, False, (moments[2] + 1e-290) / (moments[1] + 1e-290)
        if not self.is_separated:
            own, are_precisions, self.kish = self._row_noise(moments, leverages.sum(), is_grouped)
        working = Working(
            design, own, 0.0, are_precisions, residuals, np.where(is_centred, weights, np.inf)
        )
        for _ in range(_ROUNDS if is_grouped else 0):
            excess, information, most = self.chunks.total(_intercept_moments, working)
            working = replace(working, shared=max(excess / (information + 1e-4 * most), 0.0))
        self.working = working

    def _row_noise(
        self, moments: np.ndarray, leverage: float, is_grouped: bool
    ) -> tuple[float, bool, float]:
        """φ, whether the weights act as precisions, and ΣN / ΣW."""
        fit, (squares, weight, noise, plain, by_weight, by_square, *taken) = self.fit, moments
        # As precisions, weights would make the ratio below Σω Σ(ω/w) / (Σωw Σ(ω/w²)), and not 1.
        are_precisions = bool(plain) and squares / noise * by_weight / plain < np.sqrt(
            weight / noise * by_weight / by_square
        )
        expected, df = weight if are_precisions else noise, fit.observations - self.count
        fitted = float(np.einsum("ij,ij->", self.inverse, fit.information))
        own = squares / expected * fit.observations / max(fit.observations - fitted, 1.0)
        if is_grouped and df - fitted + leverage > 0.2 * fit.observations:
            inside = (squares - taken[0]) / (expected - taken[1 if are_precisions else 2])
            own = max(inside * df / (df - fitted + leverage), 1e-8 * own)
        least = fit.least_variance if fit.family.has_scale else 1e-8
        return max(float(own), least), bool(are_precisions), float(expected / weight)

    def in_columns(self, covariance: np.ndarray) -> np.ndarray:
        """From the parameters to the columns of the units' scores."""
        square, extras = self.fit.likelihood.in_coefficients(covariance), self.fit.family.estimated
        return np.roll(square, (extras, extras), (0, 1)) if extras else square

    def in_parameters(self, sums: np.ndarray) -> np.ndarray:
        extras = self.fit.family.estimated
        return self.fit.likelihood.in_parameters(
            np.roll(sums, (-extras, -extras), (0, 1)) if extras else sums
        )

    def directions(self, contrasts: np.ndarray) -> np.ndarray:
        """Combinations of the parameters' scores, in rows, as those of the units' columns."""
        columns = self.fit.likelihood.coefficients(contrasts.T).T
        return np.roll(columns, self.fit.family.estimated, axis=1)

    @property
    def row_scale(self) -> float:
        """The modelled variance of a score that varies only within units, over its information."""
        return self.working.own * self.kish

    @cached_property
    def _parts(self) -> tuple[np.ndarray, np.ndarray]:
        information, variance = map(self.in_parameters, self.chunks.total(_between, self.working))
        return self.row_scale * (self.fit.information - information), variance

    @property
    def modelled(self) -> np.ndarray:
        """The variance of the score: from within the units, and from their means."""
        return self._parts[0] + self._parts[1]

    @cached_property
    def noise(self) -> Noise:
        """Of the population's curve, so with no correction for its being finite."""
        if self.design.scales is not None:
            observed = self.replicated.T * self.design.scales @ self.replicated
        else:
            design = Design(self.design.sizes, np.ones(self.design.sizes.size))
            observed = centred(*self.chunks.total(_enlarged, design), design)
        # Rows that nearly repeat each other add more from within their unit than the model has.
        expected = np.vdot(self.inverse, self._parts[0])
        excess = self.chunks.total(_within_squares, self.in_columns(self.inverse)) - expected
        excess = max(excess, 0.0) / (abs(expected) + 1e-3 * self.row_scale)
        # Random slopes pass for noise in the rows, and many units can show that a bend has less.
        least = self._parts[1] + self._parts[0] * _PRIOR_UNITS / (_PRIOR_UNITS + self.df)
        return Noise(self.modelled + excess * self._parts[0], self.in_parameters(observed), least)


def _units(chunk: _Chunk) -> UnitSums:
    return chunk.units


def unit_model(fit: Fit) -> UnitModel:
    """The one that came with the fit, unless the fit has changed since."""
    names = "likelihood", "parameters", "penalty"
    if not fit.units or any(
        getattr(fit, each) is not getattr(fit.units.fit, each) for each in names
    ):
        return UnitModel(fit)
    model = copy(fit.units)
    model.fit = fit
    return model
