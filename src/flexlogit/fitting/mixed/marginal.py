"""The likelihood with the random effects integrated out."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from flexlogit.engine.basis import Basis
from flexlogit.engine.chunks import Chunks
from flexlogit.engine.matrix import Matrix
from flexlogit.families import Family, Outcome
from flexlogit.fitting.likelihood import Likelihood, Sweep
from flexlogit.fitting.mixed.crossed import Crossing, Laplace
from flexlogit.fitting.mixed.quadrature import Posterior, integrate
from flexlogit.fitting.rows import SATURATED_WEIGHT, Rows
from flexlogit.fitting.sample import RandomTerm

_LONGEST_MOVE = 2.0  # In eta, of a step in the further factors' effects.
_MOST_STEPS = 40


@dataclass(frozen=True, eq=False)
class Components:
    """θ holds log σ if the family has a scale, and then each factor's Cholesky entries."""

    terms: tuple[RandomTerm, ...]
    theta: np.ndarray
    units: np.ndarray  # For each entry, a size below which it hardly matters, in units of σ.
    fewest_levels: float
    least_squares: float  # Added to the deviance, so that an exact fit leaves σ above 0.
    precision: float = 1.0  # Of over-dispersed counts.
    covariance: np.ndarray | None = None  # Of θ, once it is estimated.

    @cached_property
    def slices(self) -> list[slice]:
        sizes = [int(term.mask.sum()) for term in self.terms]
        ends = self.theta.size - sum(sizes) + np.cumsum(sizes)
        return [slice(end - size, end) for end, size in zip(ends, sizes, strict=True)]

    @cached_property
    def roots(self) -> list[np.ndarray]:
        roots = [np.zeros(term.mask.shape) for term in self.terms]
        for root, term, part in zip(roots, self.terms, self.slices, strict=True):
            root[term.mask] = self.theta[part]
        return roots

    @property
    def scale(self) -> float:
        return float(np.exp(2 * self.theta[0])) if self.slices[0].start else 1.0

    @cached_property
    def sizes(self) -> np.ndarray:
        """Of each entry: the move over which the likelihood changes its shape."""
        sizes = self.units.copy()
        for root, term, part in zip(self.roots, self.terms, self.slices, strict=True):
            sizes[part] = np.hypot(
                sizes[part] * np.sqrt(self.scale),
                np.linalg.norm(root, axis=1)[term.mask.nonzero()[0]],
            )
        return sizes

    def moved(self, change: np.ndarray) -> Self:
        return replace(self, theta=self.theta + change)

    def family(self, family: Family, coefficients: np.ndarray) -> Family:
        return family.with_extras(self.theta[:1]) if family.has_scale else family.at(coefficients)


class Joint(NamedTuple):
    """In the coefficients and then θ, with the further factors' effects at their mode."""

    loglik: float
    gradient: np.ndarray
    information: np.ndarray
    saturated_rows: int
    moments: np.ndarray
    log_det: float = 0.0  # Of S.
    drift: np.ndarray | float = 0.0  # The slope of half of that, through the rows' weights.


def _crossing(rows: Rows) -> Crossing | None:
    first, *others = rows.sample.groupings
    if others and "crossing" not in first.memory:
        first.memory["crossing"] = Crossing(first, others)
    return first.memory.get("crossing")


def _posterior(rows: Rows, family: Family, eta: np.ndarray, parts: Components) -> Posterior:
    """Of the first factor's effects, given the others' as they stand."""
    crossing, first = _crossing(rows), rows.sample.groupings[0]
    eta = eta if crossing is None else eta + crossing.offsets()
    key, last = (family, parts.roots[0].tobytes(), parts.precision), first.memory.get("posterior")
    if last is None or last[0] != key or not np.array_equal(last[1], eta):
        arguments = parts.roots[0], parts.terms[0].mask, parts.precision
        last = key, eta, integrate(family, eta, rows.outcome, first, *arguments)
        first.memory["posterior"] = last
    return last[2]


def _louis(rows: Rows, matrix: Matrix, found: Posterior) -> tuple[Joint, np.ndarray]:
    """In the matrix's coefficients and α. Also each level's Cov(score, h_j)."""
    first, across = rows.sample.groupings[0], found.across
    edge = np.array([matrix.sums(each) for each in across])
    information = np.block([[matrix.gram(found.weight), edge.T], [edge, found.corner]])
    by_level = [matrix.sums_by(first.codes, len(first.names), each) for each in found.loadings]
    shifts = np.concatenate([by_level, found.projections], axis=2)
    flat = shifts.reshape(-1, shifts.shape[2])
    gradient = np.append(matrix.sums(found.residual), found.score)
    saturated = int(np.count_nonzero(found.weight < SATURATED_WEIGHT))
    moments = np.array([found.residual @ found.residual, found.weight.sum()])
    return Joint(found.loglik, gradient, information - flat.T @ flat, saturated, moments), shifts


def _at_mode(
    rows: Rows, family: Family, eta: np.ndarray, parts: Components, steps: int = _MOST_STEPS
) -> tuple[Laplace, np.ndarray, np.ndarray]:
    """Near enough for one more step to be taken on trust. With v, and its gradient."""
    crossing, roots = _crossing(rows), parts.roots[1:]
    assert crossing is not None
    inverses = [np.linalg.pinv(each) for each in roots]
    v = crossing.transformed(crossing.ahead if steps else crossing.effects, inverses)
    if not np.abs(v).max() < 30:  # A wild trial left it there.
        v = np.zeros(v.size)
    for left in range(steps, -1, -1):
        if steps:
            crossing.effects = crossing.transformed(v, roots)
        laplace = Laplace(crossing, _posterior(rows, family, eta, parts), roots)
        gradient = crossing.sums(laplace.entries, laplace.found.residual[None])[:, 0] - v
        step = laplace.solve(gradient)
        if not (left and 1e-6 * min(v.size, 1000) ** 2 < step @ gradient < np.inf):
            break
        move = 0.0 if family.has_scale else np.abs(crossing.transformed(step, roots)).max()
        v = v + step * _LONGEST_MOVE / max(move, _LONGEST_MOVE)
    return laplace, v, gradient


def _joint(
    rows: Rows, family: Family, coefficients: np.ndarray, parts: Components, steps: int
) -> Joint:
    eta, here, crossing = (
        rows.eta(coefficients),
        parts.family(family, coefficients),
        _crossing(rows),
    )
    if crossing is None:
        return _louis(rows, rows.matrix, _posterior(rows, here, eta, parts))[0]
    laplace, v, left = _at_mode(rows, here, eta, parts, steps)
    found, first = laplace.found, crossing.first
    # Entry (a, b) of a further factor's root is the coefficient of the column z_a v_b.
    starts = np.cumsum([0, *map(len, parts.roots[1:])])
    pairs = np.vstack(
        [np.argwhere(t.mask) + at for t, at in zip(parts.terms[1:], starts, strict=False)]
    )
    matrix = rows.matrix.prepended([crossing.z[a] * v[crossing.columns[b]] for a, b in pairs])
    joint, shifts = _louis(rows, matrix, found)
    per_row = np.vstack([matrix.to_dense() * found.weight, found.across])
    for loading, shift in zip(found.loadings, shifts, strict=True):
        per_row -= shift.T.take(first.codes, axis=1) * loading
    across = crossing.sums(laplace.entries, per_row)
    for place, (a, b) in enumerate(pairs):
        across[:, place] -= np.bincount(crossing.columns[b], found.residual * crossing.z[a], v.size)
    tangent, step, drift = laplace.solve(across), laplace.solve(left), np.zeros(len(per_row))
    if steps and not family.is_least_squares:
        eta = eta + crossing.offsets() + (first.z * found.means[first.codes].T).sum(axis=0)
        low, high = (here.rows(eta + each, rows.outcome).weight for each in (-1e-3, 1e-3))
        tilt = laplace.tilt(parts.precision * rows.counted(high - low) / 2e-3)
        drift[: matrix.pieces.width] = matrix.sums(tilt)
        drift -= crossing.sums(laplace.entries, tilt[None])[:, 0] @ tangent
    if steps:
        crossing.ahead = crossing.transformed(v + step, parts.roots[1:])
    back = -len(pairs)
    return joint._replace(
        loglik=joint.loglik + 0.5 * (left @ step - v @ v),
        gradient=np.roll(joint.gradient - left @ tangent, back),
        information=np.roll(joint.information - across.T @ tangent, (back, back), (0, 1)),
        log_det=laplace.log_det,
        drift=np.roll(drift, back),
    )


def _log_det(rows: Rows, family: Family, coefficients: np.ndarray, parts: Components) -> float:
    crossing = _crossing(rows)
    assert crossing is not None
    found = _posterior(rows, parts.family(family, coefficients), rows.eta(coefficients), parts)
    return Laplace(crossing, found, parts.roots[1:]).log_det


class Predicted(NamedTuple):
    """A factor's levels in one chunk."""

    names: np.ndarray
    means: np.ndarray
    covariances: np.ndarray
    information: np.ndarray  # Σ z z′ weight, over all of them.


def predicted(
    rows: Rows, family: Family, coefficients: np.ndarray, parts: Components
) -> list[Predicted]:
    (found, laplace), groupings = (
        posteriors(rows, family, coefficients, parts),
        rows.sample.groupings,
    )
    if laplace is None:
        moments = [(found.means, found.roots @ found.roots.mT)]
    else:
        crossing = laplace.crossing
        doubt = np.eye(len(parts.roots[0])) + laplace.first_doubt()
        moments = [(found.means, found.roots @ doubt @ found.roots.mT)]
        for block, root in zip(crossing.blocks, parts.roots[1:], strict=True):
            moments.append(
                (crossing.effects[block], root / laplace.diagonal[block][:, None] @ root.T)
            )
    return [
        Predicted(each.names, *own, each.z * found.weight @ each.z.T)
        for each, own in zip(groupings, moments, strict=True)
    ]


def posteriors(
    rows: Rows, family: Family, coefficients: np.ndarray, parts: Components
) -> tuple[Posterior, Laplace | None]:
    """Of the first factor's effects, and of any others'."""
    eta, here = rows.eta(coefficients), parts.family(family, coefficients)
    if _crossing(rows) is None:
        return _posterior(rows, here, eta, parts), None
    laplace = _at_mode(rows, here, eta, parts)[0]
    laplace.crossing.ahead = laplace.crossing.effects
    return laplace.found, laplace


def _conditional(rows: Rows, family: Family, coefficients: np.ndarray, parts: Components) -> Rows:
    offset = rows.outcome.offset
    for each, own in zip(
        rows.sample.groupings, predicted(rows, family, coefficients, parts), strict=True
    ):
        offset = offset + (each.z * own.means[each.codes].T).sum(axis=0)
    return replace(rows, outcome=replace(rows.outcome, offset=offset))


def _constant(rows: Rows, family: Family) -> tuple[float, float]:
    return family.distribution.constant(rows.outcome), float(rows.outcome.counts.sum())


class Marginal(Likelihood):
    """With θ held. Like any other, its sweeps are in the units of the deviance."""

    is_by_row = False

    def __init__(
        self, chunks: Chunks[Rows], family: Family, basis: Basis | None, parts: Components
    ) -> None:
        super().__init__(chunks, family, basis)
        self.parts, self.slack = parts, 0.02 * parts.scale
        self._joint: tuple[bytes, Joint] | None = None

    def on(self, chunks: Chunks[Rows], family: Family, basis: Basis | None) -> Marginal:
        return Marginal(chunks, family, basis, self.parts)

    def under(self, parts: Components) -> Marginal:
        return Marginal(self.chunks, self.family, self.basis, parts)

    def conditional(self, coefficients: np.ndarray) -> Chunks[Rows]:
        return self.chunks.derive(_conditional, self.family, coefficients, self.parts)

    def joint(self, coefficients: np.ndarray, moves_modes: bool = True) -> Joint:
        """In the log-likelihood's own units."""
        if self._joint is None or self._joint[0] != coefficients.tobytes():
            arguments = self.family, coefficients, self.parts, _MOST_STEPS * moves_modes
            self._joint = coefficients.tobytes(), Joint(*self.chunks.total(_joint, *arguments))
        return self._joint[1]

    def log_det(self, coefficients: np.ndarray) -> float:
        """Of S alone, with the further factors' effects where they stand."""
        return self.chunks.total(_log_det, self.family, coefficients, self.parts)

    def sweep(self, coefficients: np.ndarray, has_gram: bool = True) -> Sweep:
        joint, scale, size = self.joint(coefficients), self.parts.scale, coefficients.size
        loglik = joint.loglik
        if self.family.has_scale:  # Less its value at a perfect fit.
            family, one = self.parts.family(self.family, coefficients), np.ones(1)
            loglik -= self._constants[1] * family.rows(family.eta(one), Outcome.of(one)).loglik[0]
        return Sweep(
            scale * loglik,
            scale * joint.gradient[:size],
            scale * joint.information[:size, :size],
            joint.saturated_rows * self.family.can_separate,
            joint.moments * [scale**2, scale],
        )

    @cached_property
    def _constants(self) -> tuple[float, float]:
        return self.chunks.total(_constant, self.family)

    def full(self, parameters: np.ndarray, observations: float) -> tuple[float, float]:
        """The deviance is that at the predicted effects."""
        coefficients = self.coefficients(parameters)
        likelihood = (
            self if self.parts.precision == 1 else self.under(replace(self.parts, precision=1.0))
        )
        joint = likelihood.joint(coefficients)
        given = Likelihood(self.conditional(coefficients), self.family, self.basis)
        loglik = joint.loglik - joint.log_det / 2 + self._constants[0]
        return loglik, given.full(parameters, observations)[1]
