"""How much more variable counts are than their family allows.

A row's variance is its family's times 1 + a + b * (trials - 1) + c * (family's variance). The
three terms are those of a constant factor, of the beta-binomial, and of the negative binomial or
a random effect on the link scale. A 0/1 row cannot be over-dispersed and keeps the factor 1.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from flexlogit.engine.chunks import Chunks
from flexlogit.engine.families import Family, Outcome
from flexlogit.engine.glm import SATURATED_WEIGHT, Rows


@dataclass(frozen=True)
class Dispersion:
    slopes: np.ndarray  # a, b and c; none negative.
    average: float  # The factor, averaged by information.
    evidence: float  # The largest of three z statistics against there being no excess.

    @property
    def is_evident(self) -> bool:
        return self.evidence > 1.645

    def factors(self, family: Family, outcome: Outcome, weight: np.ndarray) -> np.ndarray:
        return 1 + self.slopes @ _shapes(family, outcome, weight)


def _shapes(family: Family, outcome: Outcome, weight: np.ndarray) -> np.ndarray:
    if family.name == "poisson":
        return np.array([weight >= SATURATED_WEIGHT, np.zeros(weight.size), weight])
    several = (outcome.trials > 1) & (weight >= SATURATED_WEIGHT)
    return (
        np.array([np.ones(weight.size), outcome.trials - 1, weight * (1 - 1 / outcome.trials)])
        * several
    )


def _sums(
    rows: Rows, family: Family, coefficients: np.ndarray, inverse: np.ndarray
) -> tuple[np.ndarray, ...]:
    eta = rows.eta(coefficients)
    _, residual, weight = family.rows(eta, rows.outcome)
    leverage = np.minimum(weight * rows.matrix.variances(inverse), 0.95)
    # Taking out the part that is linear in the residual (Farrington, 1996) leaves a variance
    # near 2 even for sparse counts, where Pearson's statistic is mostly noise.
    excess = (residual**2 / (1 - leverage) - family.skew(eta) * residual) / weight - 1
    shapes = _shapes(family, rows.outcome, weight)
    counted = rows.counted(shapes)
    spread = 2 - 2 / rows.outcome.trials if family.name == "binomial" else 2.0
    tested = (counted * shapes * spread).sum(axis=1)
    totals = np.append(counted @ weight, rows.counted(weight).sum())
    return counted @ shapes.T, counted @ excess, tested, totals


def estimate_dispersion(
    chunks: Chunks[Rows], family: Family, coefficients: np.ndarray, inverse: np.ndarray
) -> Dispersion:
    """`inverse` is the fit's inverse information, from which leverages follow."""
    gram, moments, tested, totals = chunks.total(_sums, family, coefficients, inverse)
    evidence = float(np.max(moments / np.sqrt(np.maximum(tested, 1e-300))))
    slopes, best = np.zeros(3), 0.0
    # Least squares with no negative slope, by trying each subset. Later ones must earn a place.
    for subset in (list(each) for size in (1, 2) for each in combinations(range(3), size)):
        part = gram[np.ix_(subset, subset)]
        if np.linalg.det(part) > 1e-9 * np.prod(np.diag(part)):
            solution = np.linalg.solve(part, moments[subset])
            if (solution > 0).all() and solution @ moments[subset] > best * (1 + 1e-9):
                slopes, best = np.zeros(3), solution @ moments[subset]
                slopes[subset] = solution
    return Dispersion(slopes, float(1 + slopes @ totals[:3] / totals[3]), evidence)
