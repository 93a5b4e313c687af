"""The few pairwise interactions that an additive fit's residuals ask for.

As in Lou, Caruana, Gehrke and Hooker (2013), every pair is screened on a coarse grid of cells. Here
the measure is REML's evidence for a random walk over the cells, beyond the two columns' own
effects.
"""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from flexlogit.analyses.prediction.features import Feature
from flexlogit.engine.algebra import eliminate
from flexlogit.fitting.reml import Spectrum

MOST_LEVELS = 8  # Of a factor in an interaction.
_MOST_COLUMNS = 16  # The most important, among which pairs are sought.
_RESCREENED = 40
# For the kth of m pairs, a false discovery rate calls for 2 log(m/k) (Abramovich and others, 2006).
# More is asked, since the evidence is taken at its best variance.
_CHARGE = 3.0
Pair = tuple[Feature, Feature]


def _contrasts(each: Feature) -> np.ndarray:
    """Bins by independent steps between them; or levels by their own deviations."""
    size = int(each.bins.max()) + 1
    steps = np.eye(size) if each.is_factor else np.tri(size, size - 1, -1)
    return steps - steps.mean(axis=0)


def _screened(pair: Pair, residual: np.ndarray, weight: np.ndarray) -> tuple[float, np.ndarray]:
    """Twice the log of the Bayes factor, and what the interaction would add in each cell."""
    first, second = map(_contrasts, pair)
    cells, count = pair[0].bins * len(second) + pair[1].bins, len(first) * len(second)
    scores, weights = (np.bincount(cells, each, count) for each in (residual, weight))
    own = [np.kron(np.eye(len(first)), np.ones((len(second), 1))), np.tile(second, (len(first), 1))]
    columns = np.hstack([*own, product := np.kron(first, second)])
    is_product = np.arange(columns.shape[1]) >= columns.shape[1] - product.shape[1]
    information = columns.T * weights @ columns
    ridge = np.full(is_product.size, 1e-6 * weights.sum())
    kept, adjust = eliminate(information, np.eye(is_product.size), is_product, ridge)
    spectrum = Spectrum.of(kept, 1e6 * information.trace())
    if not spectrum.values.size:
        return 0.0, np.zeros(count)
    z = adjust @ (scores @ columns) @ spectrum.vectors
    # A few rows of next to no weight promise any gain at all, so the prior's variance is capped.
    grid = np.linspace(np.log(spectrum.values[0] + 1) + 2, 0.0, 24)
    evidence = spectrum.evidence(z**2, grid)
    shares = spectrum.values / (spectrum.values + np.exp(grid[np.argmax(evidence)]))
    return float(evidence.max()), columns @ (spectrum.vectors @ (shares * z) @ adjust)


def helpful_pairs(
    ranked: Sequence[Feature], residual: np.ndarray, weight: np.ndarray, most: int
) -> list[Pair]:
    """In turn, each beside those before it. `residual` and `weight` are the rows' scores and
    their variances.
    """
    usable = [each for each in ranked if not each.is_factor or each.distinct <= MOST_LEVELS]
    pairs = list(combinations([each for each in usable if each.bins.any()][:_MOST_COLUMNS], 2))
    count, chosen = len(pairs), list[Pair]()
    while pairs and len(chosen) < most:
        needed = _CHARGE * np.log(count / (len(chosen) + 1))
        found = [(*_screened(each, residual, weight), each) for each in pairs]
        (evidence, shifts, best), *others = sorted(found, key=lambda each: -round(each[0], 6))
        if evidence <= needed:
            break
        chosen.append(best)
        residual = (
            residual - weight * shifts[best[0].bins * (best[1].bins.max() + 1) + best[1].bins]
        )
        pairs = [pair for own, _, pair in others[:_RESCREENED] if own > needed / 2]
    return chosen
