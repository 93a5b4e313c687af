"""The log-likelihood of rows in chunks, and its maximum under a given penalty."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from flexlogit.engine import newton
from flexlogit.engine.algebra import invert
from flexlogit.engine.basis import Basis
from flexlogit.engine.chunks import Chunks
from flexlogit.engine.jit import kernel
from flexlogit.engine.rowmath import BLOCK, dot, packed
from flexlogit.errors import FitError
from flexlogit.families import Family, Outcome
from flexlogit.fitting.rows import SATURATED_WEIGHT, Rows, first_wall

_DIFFERENCE = 1e-3  # In eta.
_MOST_STEPS, _MOST_REFINEMENTS = 500, 20
_MOST_LAGGED = 5
_FEW_WALLS, _SOFT_WALLS = 20, (1e1, 1e3, 1e5, 1e7)
_LONGEST_STEP = 20.0
_NONE = np.zeros(0)


class Sweep(NamedTuple):
    """One pass over the rows, at unit dispersion."""

    loglik: float  # Without constants.
    gradient: np.ndarray
    information: np.ndarray
    saturated_rows: int
    moments: np.ndarray  # The sums of the squared residuals and of the weights.


def _sweep(rows: Rows, family: Family, coefficients: np.ndarray, has_gram: bool = True) -> Sweep:
    eta, here = rows.eta(coefficients), family.at(coefficients)
    terms = here.rows(eta, rows.outcome)
    counts, totals = packed(rows.outcome.counts) if rows.outcome.has_counts else _NONE, np.zeros(4)
    _count(*terms, counts, totals)
    gram = rows.matrix.gram(terms.weight) if has_gram else _NONE
    gradient = rows.matrix.sums(terms.residual)
    if family.estimated:
        scores, across, corner = here.extra_rows(eta, rows.outcome, rows.outcome.counts)
        gram = rows.bordered(gram, across, corner)
        gradient = np.append(gradient, rows.counted(scores).sum(axis=1))
    return Sweep(totals.item(0), gradient, gram, int(totals[1]) * family.can_separate, totals[2:])


@kernel
def _count(
    loglik: np.ndarray,
    residual: np.ndarray,
    weight: np.ndarray,
    counts: np.ndarray,
    out: np.ndarray,
) -> None:
    """Multiply the terms by any `counts`, and add up what `Sweep` holds of them."""
    saturated, ones = 0, np.empty(BLOCK)
    for i in range(weight.size):
        saturated += weight[i] < SATURATED_WEIGHT
    for i in range(BLOCK):
        ones[i] = 1.0
    for first in range(0, weight.size, BLOCK):  # Short sums round less.
        size, times = min(BLOCK, weight.size - first), counts[first:] if counts.size else ones
        score, bend = residual[first:], weight[first:]
        out[0] += dot(loglik[first:], times, size)
        out[3] += dot(bend, times, size)
        if not counts.size:
            out[2] += dot(score, score, size)
        for i in range(size if counts.size else 0):
            out[2] += score[i] * score[i] * times[i]
            score[i], bend[i] = score[i] * times[i], bend[i] * times[i]
    out[1] = saturated


def _constants(rows: Rows, family: Family) -> tuple[float, float]:
    return family.distribution.constant(rows.outcome.as_repeats), family.ceiling(rows.outcome)


def _jeffreys_weights(family: Family, eta: np.ndarray, outcome: Outcome) -> np.ndarray:
    """The information in each row. Near a bound it is infinite, so μ′ stands in for it there.

    An ordinal outcome has a row for each cut point: the information in being above or below it.
    """
    if family.levels:
        below, above, slope, _ = family.inverse(family.to_cuts(eta))
        weights = slope / below * slope / above * outcome.weights
        return weights if family.estimated else weights.sum(axis=0, keepdims=True)
    if family.is_bounded:
        return (outcome.trials * outcome.weights * family.inverse(eta)[2])[None]
    expected = family if family.is_canonical else replace(family, is_expected=True)
    return expected.rows(eta, outcome).weight[None]


def _jeffreys_gram(rows: Rows, family: Family, coefficients: np.ndarray) -> np.ndarray:
    weights = _jeffreys_weights(family.at(coefficients), rows.eta(coefficients), rows.outcome)
    return rows.split_gram(weights, family.estimated)


def _log_det_slope(
    rows: Rows, family: Family, coefficients: np.ndarray, inverse: np.ndarray, is_jeffreys: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Of ½ log det: the gradient ½ Σ h (log w)′ x, and the part −½ Σ h (log w)″ x x′ of its
    curvature that is due to the rows one by one. h is a row's leverage, and w its weight.
    """
    eta, here, outcome = rows.eta(coefficients), family.at(coefficients), rows.outcome
    weights = [
        _jeffreys_weights(here, at, outcome) if is_jeffreys else here.rows(at, outcome).weight[None]
        for at in (eta - _DIFFERENCE, eta, eta + _DIFFERENCE)
    ]
    low, middle, high = np.log(np.maximum(weights, 1e-300))
    variances = np.tile(rows.matrix.variances(inverse), (len(middle), 1))
    for cut in range(1 - len(middle), 0):
        variances[cut] += inverse[cut, cut] - 2 * rows.matrix.times(inverse[cut])
    half = 0.5 * weights[1] * variances
    pulls = rows.counted(half * (high - low) / (2 * _DIFFERENCE))
    by_extra = -pulls[1:].sum(axis=1) if len(pulls) > 1 else np.zeros(family.estimated)
    slope = np.append(rows.matrix.sums(pulls.sum(axis=0)), by_extra)
    if not is_jeffreys:
        return slope, np.zeros(0)
    bend = half * np.maximum(2 * middle - low - high, 0.0) / _DIFFERENCE**2
    return slope, rows.split_gram(bend, family.estimated)


def _short_of_infinity(parameters: np.ndarray, step: np.ndarray) -> float:
    """The share of a step to take. Where a few rows have no curvature, Newton's leaps so far that
    no digits are left to find the way back.
    """
    return min(max(_LONGEST_STEP, np.abs(parameters).max()) / (np.abs(step).max() + 1e-290), 1.0)


class Likelihood:
    """A likelihood in parameters that `basis` takes to the rows' coefficients."""

    is_by_row = True  # Whether it is a sum over the rows, and exact.
    slack = 0.0  # The error in a difference of its values.

    def __init__(self, chunks: Chunks[Rows], family: Family, basis: Basis | None = None) -> None:
        self.chunks, self.family, self.basis = chunks, family, basis
        self._last: tuple[bytes, Sweep] | None = None
        self._lag, self._informed_at, self._age = 0.0, np.zeros(0), 0

    def on(self, chunks: Chunks[Rows], family: Family, basis: Basis | None) -> Likelihood:
        """One of the same kind, for other columns."""
        return Likelihood(chunks, family, basis)

    def conditional(self, coefficients: np.ndarray) -> Chunks[Rows]:
        """The rows, with any random effects in their offsets."""
        return self.chunks

    def linearised(self, coefficients: np.ndarray) -> Chunks[Rows]:
        """Rows whose own terms sum to the score, and may be taken to be independent."""
        return self.chunks

    def coefficients(self, parameters: np.ndarray) -> np.ndarray:
        return parameters if self.basis is None else self.basis.matrix @ parameters

    def in_parameters(self, sums: np.ndarray) -> np.ndarray:
        """A gradient, or an information matrix."""
        if self.basis is None:
            return sums
        return sums @ self.basis.matrix if sums.ndim == 1 else self.basis.congruent(sums)

    def in_coefficients(self, covariance: np.ndarray) -> np.ndarray:
        if self.basis is None:
            return covariance
        return self.basis.congruent(covariance, transposed=True)

    def at(self, parameters: np.ndarray) -> Sweep:
        """The latest pass is remembered, since a solver starts where the last one stopped."""
        key, last = parameters.tobytes(), self._last
        if last is not None and last[0] == key:
            return last[1]
        known = last[1].information if last and self._keeps_information(parameters) else None
        sweep = self.sweep(self.coefficients(parameters), has_gram=known is None)
        return self.remember(parameters, sweep, known)

    def _keeps_information(self, parameters: np.ndarray) -> bool:
        if not self._lag or self._last is None or self.family.is_least_squares:
            return self.family.is_least_squares
        move, information = parameters - self._informed_at, self._last[1].information
        self._age += 1  # A few far rows can make it wrong, while eta as a whole stands still.
        return self._age <= _MOST_LAGGED and bool(
            move @ information @ move < self._lag**2 * information[0, 0]
        )

    @contextmanager
    def lagging(self, distance: float) -> Iterator[None]:
        """Meanwhile, the information is kept until eta has moved so far in root mean square.

        The gradient stays exact, and so does the maximum (Shamanskii's method).
        """
        self._lag = distance if not self.family.estimated else 0.0
        yield
        if self._lag and self._last and self._last[0] != self._informed_at.tobytes():
            self._last = self._last if self.family.is_least_squares else None
        self._lag = 0.0

    def sweep(self, coefficients: np.ndarray, has_gram: bool = True) -> Sweep:
        """In the rows' own coefficients."""
        return Sweep(*self.chunks.total(_sweep, self.family, coefficients, has_gram))

    def remember(
        self, parameters: np.ndarray, sweep: Sweep, information: np.ndarray | None = None
    ) -> Sweep:
        if sweep.information.size:
            self._informed_at, self._age = parameters.copy(), 0
        if self.basis is None:
            self._last = (
                parameters.tobytes(),
                sweep if information is None else sweep._replace(information=information),
            )
            return self._last[1]
        if information is None:
            information = self.in_parameters(sweep.information)
        sweep = Sweep(sweep.loglik, self.in_parameters(sweep.gradient), information, *sweep[3:])
        self._last = parameters.tobytes(), sweep
        return sweep

    def expected(self, parameters: np.ndarray) -> Sweep:
        """With the information that covariances use.

        Over-dispersion is taken to be orthogonal to the mean. As observed it is not, and would make
        the residuals themselves look like the best-determined direction of a flexible curve.
        """
        family, source = self.family, self
        if family.expected is not family and self.is_by_row:
            source = Likelihood(self.chunks, family.expected, self.basis)
        sweep = source.at(parameters)
        if family.levels or not family.estimated:
            return sweep
        information = np.pad(sweep.information[:-1, :-1], (0, 1))
        information[-1, -1] = max(sweep.information[-1, -1], 1e-6)
        return sweep._replace(information=information)

    def rounding(self, parameters: np.ndarray) -> float:
        """A fit to measurements with no more deviance than this is exact."""
        family, sweep = self.family, self.at(parameters)
        is_additive = family.link.means[0] < 0  # Otherwise eta is relative already.
        size = parameters @ sweep.information @ parameters if is_additive else sweep.moments[1]
        # Other deviances are differences, and lose the last digits.
        return float((1e-25 if family.is_least_squares else 1e-14) * size) + 1e-250

    def full(self, parameters: np.ndarray, observations: float) -> tuple[float, float]:
        """The log-likelihood with its constants, and the deviance."""
        family = self.family.at(parameters)
        constant, ceiling = self.chunks.total(_constants, family)
        loglik = self.at(parameters).loglik
        deviance = max(2 * (ceiling - loglik), 0.0)
        if family.has_scale:
            loglik = float(family.distribution.best_scale(np.array(deviance), observations)[1])
        return loglik + constant, deviance

    def log_det_slope(
        self, parameters: np.ndarray, inverse: np.ndarray, is_jeffreys: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """For the information that has this `inverse`. The curvature is for Jeffreys' alone."""
        arguments = self.coefficients(parameters), self.in_coefficients(inverse), is_jeffreys
        slope, bend = self.chunks.total(_log_det_slope, self.family, *arguments)
        return self.in_parameters(slope), self.in_parameters(bend) if is_jeffreys else bend

    def climb(
        self,
        start: np.ndarray,
        penalty: np.ndarray,
        *,
        firth: bool = False,
        tolerance: float = 1e-9,
        max_steps: int = _MOST_STEPS,
        scale: float | None = None,
    ) -> newton.Ascent:
        """Maximise loglik − ½ Σ penalty × parameter². `scale` is any known dispersion.

        `firth` adds Jeffreys' prior: half the log determinant of the information in the
        unpenalised coefficients.
        """
        extras = self.family.estimated
        is_penalised = np.count_nonzero(penalty) > 0
        secant = newton.Secant(start.size * firth)

        def objective(points: np.ndarray, _starts: np.ndarray) -> newton.Evaluation:
            point = points[0]
            value, gradient, information, _, _ = self.at(point)
            if is_penalised:
                value, gradient = value - 0.5 * penalty @ point**2, gradient - penalty * point
                information = information.copy()
                information.flat[:: start.size + 1] += penalty
            if firth:
                prior, slope, bend = self.jeffreys(point, penalty == 0)
                value, gradient = value + prior, gradient + slope
                information = information + bend
            metric = information
            if extras:  # The likelihood need not be concave in these.
                metric, own = information.copy(), np.arange(-extras, 0)
                metric[own], metric[:, own] = 0.0, 0.0
                metric[own, own] = np.abs(information[own, own]) + 1.0
            if firth:
                secant.update(point, gradient, information)
                information = information + secant.missing
            return newton.Evaluation(
                np.array([value]), gradient[None], information[None], metric[None]
            )

        if self.family.has_scale:  # The objective is then in the units of the deviance.
            tolerance *= 1e-9 * abs(self.at(start).loglik) if scale is None else scale
            tolerance += self.rounding(start) / (1e4 if self.family.is_least_squares else 1)
        elif scale is not None:
            tolerance *= scale
        tolerance = max(tolerance, 1e-5 * self.slack)
        if self.family.is_least_squares and self.is_by_row:  # Later steps only refine the first.
            max_steps = min(max_steps, _MOST_REFINEMENTS)
        has_walls = self.family.is_bounded and self.is_by_row and self.family.wall > _SOFT_WALLS[-1]
        may_leap = firth or (self.family.can_separate and not self.family.is_canonical)
        run = partial(
            newton.maximize, objective, tolerance=tolerance, slack=self.slack,
            reach=self._reach if has_walls else _short_of_infinity if may_leap else None,
        )  # fmt: skip
        with np.errstate(over="ignore", invalid="ignore"):  # A wild trial step is simply refused.
            ascent = run(
                start[None], max_steps=min(max_steps, _FEW_WALLS) if has_walls else max_steps
            )
            if has_walls and max_steps > _FEW_WALLS and not ascent.converged[0]:
                near = self._through_walls(ascent.points[0], penalty, firth)
                again = run(near[None], max_steps=max_steps)
                return again if again.reached.value[0] >= ascent.reached.value[0] else ascent
        return ascent

    def _through_walls(self, point: np.ndarray, penalty: np.ndarray, firth: bool) -> np.ndarray:
        """Newton's steps meet the rows' bounds one at a time. Where these are many, walls that
        stiffen by stages find them together (the quadratic penalty method).
        """
        for wall in _SOFT_WALLS:
            soft = self.on(self.chunks, replace(self.family, wall=wall), self.basis)
            point = soft.climb(point, penalty, firth=firth, tolerance=1e-4, max_steps=40).points[0]
        return point

    def _reach(self, parameters: np.ndarray, step: np.ndarray) -> float:
        arguments = self.family, self.coefficients(parameters), self.coefficients(step)
        return min(self.chunks.map(first_wall, *arguments))

    def maximum(self, start: np.ndarray, penalty: np.ndarray, *, firth: bool = False) -> np.ndarray:
        """The maximiser, to full precision."""
        ascent = self.climb(start, penalty, firth=firth, tolerance=1e-11 if firth else 1e-9)
        point, step = ascent.points[0], ascent.steps[0]
        unit = max(abs(ascent.reached.value[0]), 1e-290) if self.family.has_scale else 1e3
        if not ascent.converged[0] and not step @ ascent.reached.gradient[0] < 1e-6 * unit:
            raise FitError(
                "The fit did not converge. Look for extreme values in the outcome, the offset "
                "and the covariates."
            )
        # The pending step doubles the correct digits, unless it is a step toward infinity.
        is_useful = 1e-10 < np.abs(step).max() < 1e-2 and not self.family.is_bounded
        return point + step if is_useful else point

    def jeffreys(
        self, parameters: np.ndarray, is_free: np.ndarray
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """The log of the prior, its gradient, and minus its curvature."""
        is_free[is_free.size - self.family.estimated :] = bool(self.family.levels)
        gram = self.chunks.total(_jeffreys_gram, self.family, self.coefficients(parameters))
        gram, free = self.in_parameters(gram), np.ix_(is_free, is_free)
        inverse = np.zeros_like(gram)
        if not np.isfinite(gram).all():
            return -np.inf, np.zeros(parameters.size), inverse
        inverse[free] = invert(own := gram[free])
        value = 0.5 * np.linalg.slogdet(own)[1]
        return value, *self.log_det_slope(parameters, inverse, is_jeffreys=True)
