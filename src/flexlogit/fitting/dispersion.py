"""How the variance of counts departs from their family's.

A row's variance is its family's times 1 + a + b × size, where the size is the trials beyond the
first, or the mean count. That covers a constant factor, the beta-binomial and the negative
binomial. A single trial cannot depart from its family, and keeps the factor 1.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from flexlogit.engine.chunks import Chunks
from flexlogit.families import Family, Outcome
from flexlogit.fitting.rows import SATURATED_WEIGHT, Residuals, Rows

_ROUNDS = 3
_LEAST_FACTOR = 0.01


@dataclass(frozen=True)
class Dispersion:
    slopes: np.ndarray  # a and b. Only a may be negative, and then b is 0.
    average: float  # The factor, averaged by information.
    evidence: np.ndarray  # For each slope, a z statistic against the family's variance.
    rate: float  # The mean count for each unit of exposure.
    # What the ordinary estimates keep of the information, if rows differed only in size.
    efficiency: float = 1.0
    is_binary: bool = False  # Counts of only 0 and 1, with no exposure, vary less than Poisson's.

    @property
    def is_evident(self) -> bool:
        """Too little variance only makes intervals cautious, so it must be plainer."""
        return self.is_binary or bool(self.evidence.max() > 1.645 or self.evidence[0] < -3)

    def factors(self, family: Family, outcome: Outcome, eta: np.ndarray) -> np.ndarray:
        """Of the rows' variances over their weights."""
        return outcome.weights * (1 + self.slopes @ _shapes(family, outcome, family.mean(eta)))

    def precisions(self, family: Family, outcome: Outcome) -> np.ndarray:
        """Williams' (1982) weights, which depend on the trials or the exposure alone."""
        return 1 / (1 + self.slopes @ _shapes(family, outcome, self.rate * family.sizes(outcome)))

    def reweighted(self, rows: Rows, family: Family) -> Rows:
        weights = self.precisions(family, rows.outcome)
        return replace(rows, outcome=replace(rows.outcome, weights=weights))


def modelled_variances(at: Residuals, family: Family, dispersion: Dispersion | None) -> np.ndarray:
    """Of the rows' scores, up to a constant factor."""
    modelled = at.weight
    if not family.distribution.has_expected_weights:  # An observed one is no row's variance.
        modelled = replace(family, is_expected=True).rows(at.eta, at.rows.outcome).weight
    modelled = np.maximum(modelled, 1e-200)
    if dispersion is not None:
        modelled = modelled * dispersion.factors(family, at.rows.outcome, at.eta)
    return modelled


class Modelled(NamedTuple):
    at: Residuals
    variances: np.ndarray  # Of the rows' scores.


def _unscaled(at: Residuals, family: Family, dispersion: Dispersion | None) -> Modelled:
    return Modelled(at, modelled_variances(at, family, dispersion))


def _scaled(rows: Modelled, scale: float) -> Modelled:
    return Modelled(rows.at, scale * rows.variances)


def _squares(rows: Modelled) -> tuple[float, float]:
    at, variances = rows
    return at.total(at.residual**2), at.total(variances * (1 - at.leverage))


def scaled_to_residuals(rows: Chunks[Modelled], about: float = 1.0) -> Chunks[Modelled]:
    squares, expected = rows.total(_squares)
    return rows.derive(_scaled, max(squares / expected, 1e-4 * about))


def modelled_rows(
    residuals: Chunks[Residuals], family: Family, dispersion: Dispersion | None, scale: float
) -> Chunks[Modelled]:
    """Scaled to the residuals, as least squares' own `scale` already is."""
    rows = residuals.derive(_unscaled, family, dispersion)
    return (
        rows.derive(_scaled, scale) if family.is_least_squares else scaled_to_residuals(rows, scale)
    )


def _shapes(family: Family, outcome: Outcome, mean: np.ndarray) -> np.ndarray:
    if family.distribution.support == "counts":
        return np.array([np.ones(mean.size), mean])
    return np.array([outcome.trials > 1, outcome.trials - 1])


@dataclass(frozen=True)
class _Excess:
    outcome: Outcome
    shapes: np.ndarray
    values: np.ndarray  # Each is an unbiased estimate of its row's factor less 1.
    weight: np.ndarray  # Without any precision weights.
    mean: np.ndarray


def _excess(at: Residuals, family: Family) -> _Excess:
    outcome, mean = at.rows.outcome, family.mean(at.eta)
    residual, weight = at.residual / outcome.weights, at.weight / outcome.weights
    is_telling = weight >= (SATURATED_WEIGHT if family.can_separate else 1e-300)
    # Taking out the part that is linear in the residual (Farrington, 1996) leaves a variance
    # near 2 even for sparse counts, where Pearson's statistic is mostly noise.
    squares = residual**2 / (1 - np.minimum(at.leverage, 0.95)) - family.skew(at.eta) * residual
    values = squares / np.where(is_telling, weight, 1.0) - 1
    return _Excess(outcome, _shapes(family, outcome, mean) * is_telling, values, weight, mean)


def _normal_equations(excess: _Excess, slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A squared residual's variance grows with the square of its factor."""
    weighted = excess.shapes * (excess.outcome.counts / (1 + slopes @ excess.shapes) ** 2)
    return weighted @ excess.shapes.T, weighted @ excess.values


def _null_sums(excess: _Excess, family: Family) -> tuple[np.ndarray, ...]:
    outcome, shapes = excess.outcome, excess.shapes
    counts = outcome.counts
    spread = 2 - 2 / outcome.trials if family.distribution.support == "successes" else 2.0
    weight = counts * excess.weight
    is_counted = (
        outcome.has_offset or outcome.y.max(initial=0) > 1 or outcome.trials.max(initial=0) > 1
    )
    totals = np.array(
        [weight.sum(), counts @ excess.mean, counts @ family.sizes(outcome), is_counted]
    )
    equations = _normal_equations(excess, np.zeros(2))
    return *equations, shapes**2 @ (counts * spread), shapes @ weight, totals


def _efficiency_sums(excess: _Excess, family: Family, dispersion: Dispersion) -> np.ndarray:
    outcome = excess.outcome
    size = outcome.counts * family.sizes(outcome)
    precision = dispersion.precisions(family, outcome)
    return np.array([size.sum(), size @ precision, size @ (1 / precision)])


def estimate_dispersion(residuals: Chunks[Residuals], family: Family) -> Dispersion:
    excess = residuals.derive(_excess, family)
    gram, moments, null_variance, by_weight, totals = excess.total(_null_sums, family)
    weight, mean, size, is_counted = totals
    evidence = moments / np.sqrt(np.maximum(null_variance, 1e-300))
    found = Dispersion(
        _constrained(gram, moments), 1.0, evidence, mean / size, is_binary=not is_counted
    )
    slopes = found.slopes
    for _ in range(_ROUNDS if found.is_evident else 0):
        slopes = _constrained(*excess.total(_normal_equations, slopes))
    found = replace(found, slopes=slopes, average=float(1 + slopes @ by_weight / weight))
    if found.is_evident and slopes[1]:
        size, precise, noisy = excess.total(_efficiency_sums, family, found)
        found = replace(found, efficiency=float(size**2 / (precise * noisy)))
    return found


def _constrained(gram: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Least squares with both slopes positive, or else with the better one alone."""
    if not gram[0, 0] > 0:
        return np.zeros(2)
    if np.linalg.det(gram) > 1e-9 * gram[0, 0] * gram[1, 1]:
        both = np.linalg.solve(gram, moments)
        if both.min() > 0:
            return both
        if both[1] > 0 and moments[1] > 0 and moments[0] > 0:
            return np.array([0.0, moments[1] / gram[1, 1]])
    return np.array([max(moments[0] / gram[0, 0], _LEAST_FACTOR - 1), 0.0])
