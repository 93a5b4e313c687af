"""The weighted, penalised fit of an exponential family, over rows in chunks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import linalg

from flexlogit.engine import newton
from flexlogit.engine.basis import Basis
from flexlogit.engine.chunks import Chunks
from flexlogit.engine.families import Family, Outcome, RowTerms
from flexlogit.engine.matrix import Matrix
from flexlogit.errors import DataError, FitError, quoted

# A row with less weight than this is fitted at 0 or 1, and tells nothing more.
SATURATED_WEIGHT = 1e-7


@dataclass(frozen=True)
class Rows:
    matrix: Matrix
    outcome: Outcome
    groups: np.ndarray | None = None  # Sorted codes from 0; a group never spans two chunks.

    def __len__(self) -> int:
        return len(self.outcome)

    def eta(self, coefficients: np.ndarray) -> np.ndarray:
        eta = self.matrix.times(coefficients)
        return eta + self.outcome.offset if self.outcome.has_offset else eta

    def terms(self, family: Family, coefficients: np.ndarray) -> RowTerms:
        return family.rows(self.eta(coefficients), self.outcome)

    def counted(self, values: np.ndarray) -> np.ndarray:
        """Per-row values, times how often each row occurs."""
        return values * self.outcome.counts if self.outcome.has_counts else values


class Sweep(NamedTuple):
    """One pass over the rows, at unit dispersion."""

    loglik: float  # Without constants.
    gradient: np.ndarray
    information: np.ndarray
    saturated_rows: int


def _sweep(rows: Rows, family: Family, coefficients: np.ndarray) -> Sweep:
    terms = rows.terms(family, coefficients)
    gram, gradient = rows.matrix.cross(rows.counted(terms.weight), rows.counted(terms.residual))
    saturated = int(np.count_nonzero(terms.weight < SATURATED_WEIGHT))
    return Sweep(float(rows.counted(terms.loglik).sum()), gradient, gram, saturated)


def _constants(rows: Rows, family: Family) -> tuple[float, float]:
    return family.constant(rows.outcome), family.ceiling(rows.outcome)


def _volume_slope(
    rows: Rows, family: Family, coefficients: np.ndarray, inverse: np.ndarray
) -> np.ndarray:
    eta = rows.eta(coefficients)
    leverage = rows.counted(family.rows(eta, rows.outcome).weight) * rows.matrix.variances(inverse)
    return rows.matrix.cross(leverage, 0.5 * leverage * family.skew(eta))[1]


class Likelihood:
    """A likelihood in parameters that `basis` takes to the matrix's coefficients."""

    def __init__(self, chunks: Chunks[Rows], family: Family, basis: Basis | None = None) -> None:
        self.chunks, self.family, self.basis = chunks, family, basis
        self._last: tuple[bytes, Sweep] | None = None

    def coefficients(self, parameters: np.ndarray) -> np.ndarray:
        return parameters if self.basis is None else self.basis.matrix @ parameters

    def in_parameters(self, gram: np.ndarray) -> np.ndarray:
        return gram if self.basis is None else self.basis.congruent(gram)

    def in_coefficients(self, covariance: np.ndarray) -> np.ndarray:
        if self.basis is None:
            return covariance
        return self.basis.congruent(covariance, transposed=True)

    def at(self, parameters: np.ndarray) -> Sweep:
        """The latest pass is remembered, since a solver starts where the last one stopped."""
        key = parameters.tobytes()
        if self._last is None or self._last[0] != key:
            self.remember(parameters, self.sweep(self.coefficients(parameters)))
        assert self._last is not None
        return self._last[1]

    def sweep(self, coefficients: np.ndarray) -> Sweep:
        return Sweep(*self.chunks.total(_sweep, self.family, coefficients))

    def remember(self, parameters: np.ndarray, sweep: Sweep) -> None:
        """Take a pass, in the matrix's own coefficients, as the one at `parameters`."""
        if self.basis is not None:
            loglik, gradient, information, saturated = sweep
            gradient, information = gradient @ self.basis.matrix, self.in_parameters(information)
            sweep = Sweep(loglik, gradient, information, saturated)
        self._last = parameters.tobytes(), sweep

    def rounding_variance(self, parameters: np.ndarray, observations: float) -> float:
        """A gaussian fit with no more residual variance than this is exact."""
        fitted_squares = parameters @ self.at(parameters).information @ parameters
        return float(1e-25 * fitted_squares / observations) + 1e-250

    def is_exact(self, parameters: np.ndarray, observations: float) -> bool:
        """Whether a gaussian fit leaves only rounding error."""
        variance = -2 * self.at(parameters).loglik / observations
        return variance < self.rounding_variance(parameters, observations)

    def full(self, parameters: np.ndarray) -> tuple[float, float]:
        """The log-likelihood with its constants (at unit variance), and the deviance."""
        constant, ceiling = self.chunks.total(_constants, self.family)
        loglik = self.at(parameters).loglik
        return loglik + constant, max(2 * (ceiling - loglik), 0.0)

    def volume_slope(self, parameters: np.ndarray, inverse: np.ndarray) -> np.ndarray:
        """The gradient of half the log determinant of the information that has this `inverse`."""
        coefficients, inverse = self.coefficients(parameters), self.in_coefficients(inverse)
        slope = self.chunks.total(_volume_slope, self.family, coefficients, inverse)
        return slope if self.basis is None else slope @ self.basis.matrix

    def climb(
        self,
        start: np.ndarray,
        penalty: np.ndarray | None = None,
        *,
        firth: bool = False,
        tolerance: float = 1e-9,
        max_steps: int = 200,
        scale: float | None = None,
    ) -> newton.Ascent:
        """Maximise loglik - sum(penalty * parameters**2) / 2. `scale` is any known dispersion.

        `firth` adds half the log determinant of the information in the unpenalised parameters.
        """

        def objective(points: np.ndarray, _starts: np.ndarray) -> newton.Evaluation:
            point = points[0]
            value, gradient, information, _ = self.at(point)
            information = information.copy()
            if penalty is not None:
                value, gradient = value - 0.5 * penalty @ point**2, gradient - penalty * point
                information.flat[:: start.size + 1] += penalty
            if firth:
                is_free = np.ones(start.size, dtype=bool) if penalty is None else penalty == 0
                free, inverse = np.ix_(is_free, is_free), np.zeros_like(information)
                inverse[free] = invert(information[free])
                value += 0.5 * np.linalg.slogdet(information[free])[1]
                gradient = gradient + self.volume_slope(point, inverse)
            return newton.Evaluation(np.array([value]), gradient[None], *[information[None]] * 2)

        if scale is not None:
            tolerance *= scale
        elif self.family.name == "gaussian":  # The objective is in the outcome's units, squared.
            tolerance *= 1e-9 * abs(self.at(start).loglik) + 1e-290
        return newton.maximize(objective, start[None], tolerance=tolerance, max_steps=max_steps)

    def maximum(
        self, start: np.ndarray, penalty: np.ndarray | None = None, *, firth: bool = False
    ) -> np.ndarray:
        """The maximiser, to full precision."""
        # The steps leave out the curvature of Firth's term, and so close in only linearly.
        tolerance, steps = (1e-14, 1_000) if firth else (1e-9, 200)
        ascent = self.climb(start, penalty, firth=firth, tolerance=tolerance, max_steps=steps)
        if not ascent.converged[0] and not ascent.steps[0] @ ascent.reached.gradient[0] < 1e-6:
            raise FitError(
                "The fit did not converge. Look for extreme values in the outcome, the offset "
                "and the covariates."
            )
        point, step = ascent.points[0], ascent.steps[0]
        # The pending step doubles the correct digits, unless it is a step toward infinity.
        return point + step if 1e-10 < np.abs(step).max() < 1e-2 else point


def invert(information: np.ndarray) -> np.ndarray:
    """The inverse of a positive semi-definite matrix; huge where it is flat."""
    scale = 1 / np.sqrt(np.maximum(np.abs(np.diag(information)), 1e-100))
    scaled = information * scale * scale[:, None]
    factor, failed = linalg.lapack.dpotrf(scaled, lower=True)
    if failed:
        values, vectors = np.linalg.eigh(scaled)
        inverse = (vectors / np.maximum(values, 1e-15)) @ vectors.T
    else:
        root = linalg.lapack.dtrtri(factor, lower=True)[0]
        inverse = root.T @ root
    return inverse * scale * scale[:, None]


def _level_sums(rows: Rows, family: Family) -> np.ndarray:
    outcome = rows.outcome
    exposure = (
        np.exp(np.clip(outcome.offset, -300, 300)) if family.name == "poisson" else outcome.trials
    )
    parts = outcome.y, exposure, outcome.offset, np.broadcast_to(1.0, len(rows))
    return np.array([rows.counted(part).sum() for part in parts])


def flat_start(chunks: Chunks[Rows], family: Family, names: Sequence[str], size: int) -> np.ndarray:
    """Zeros, but for an intercept near the one that fits best alone."""
    start = np.zeros(size)
    if names[0] == "Intercept":
        y, exposure, offset, count = chunks.total(_level_sums, family)
        start[0] = family.link(np.array(y / exposure)) - (
            0 if family.name == "poisson" else offset / count
        )
    return start


def check_rank(information: np.ndarray, names: Sequence[str]) -> None:
    """Name the first column that the earlier ones already span."""
    diagonal = np.diag(information)
    for flat in np.flatnonzero(diagonal <= 0).tolist():
        raise DataError(
            f"{names[flat]!r} is constant in the complete rows, so its effect cannot be estimated. "
            "Leave it out, or join sparse levels."
        )
    scaled = information / np.sqrt(diagonal) / np.sqrt(diagonal)[:, None]
    factor, failed = linalg.lapack.dpotrf(scaled, lower=True)
    pivots = np.diag(factor)[: failed - 1 if failed else None]
    weak = np.flatnonzero(pivots < 1e-6)
    if weak.size or failed:
        column = weak[0] if weak.size else failed - 1
        loadings = np.abs(np.linalg.solve(scaled[:column, :column], scaled[:column, column]))
        partners = dict.fromkeys(names[i] for i in np.flatnonzero(loadings > 1e-4).tolist())
        if len(partners) > 1:  # The intercept joins in only because columns are centred.
            partners.pop("Intercept", None)
        raise DataError(
            f"{names[column]!r} is collinear with {quoted(partners)}, so their effects cannot be "
            "told apart. Remove one of these terms."
        )


def fit_linear(
    chunks: Chunks[Rows], family: Family, names: Sequence[str]
) -> tuple[Likelihood, np.ndarray]:
    """The ordinary regression, with its columns checked."""
    likelihood = Likelihood(chunks, family)
    start = flat_start(chunks, family, names, len(names))
    check_rank(likelihood.at(start).information, names)
    return likelihood, likelihood.maximum(start)
