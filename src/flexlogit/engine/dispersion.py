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
    shapes = [np.ones(weight.size), outcome.trials - 1, weight * (1 - 1 / outcome.trials)]
    return np.array(shapes) * several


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
    slopes = _nonnegative_fit(gram.tolist(), moments.tolist())
    return Dispersion(slopes, float(1 + slopes @ totals[:3] / totals[3]), evidence)


def _nonnegative_fit(gram: list[list[float]], moments: list[float]) -> np.ndarray:
    """Least squares with one or two positive slopes. Later subsets must earn their place."""
    candidates = [{i: moments[i] / gram[i][i]} for i in range(3) if gram[i][i] > 0]
    for i, j in combinations(range(3), 2):
        determinant = gram[i][i] * gram[j][j] - gram[i][j] * gram[i][j]
        if determinant > 1e-9 * gram[i][i] * gram[j][j]:
            first = gram[j][j] * moments[i] - gram[i][j] * moments[j]
            second = gram[i][i] * moments[j] - gram[i][j] * moments[i]
            candidates.append({i: first / determinant, j: second / determinant})
    best: dict[int, float] = {}
    most = 0.0
    for slopes in candidates:
        explained = sum(slope * moments[i] for i, slope in slopes.items())
        if min(slopes.values()) > 0 and explained > most * (1 + 1e-9):
            best, most = slopes, explained
    return np.array([best.get(i, 0.0) for i in range(3)])
