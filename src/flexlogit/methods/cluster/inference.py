"""What a fitted mixture determines: its identification, sizes and covariance."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg, special

from flexlogit.engine import separation
from flexlogit.engine.chunks import Chunks
from flexlogit.methods.cluster import mixture
from flexlogit.methods.cluster.mixture import Layout
from flexlogit.methods.cluster.units import Units, mixed

# Mixtures creep toward separation more slowly than single fits do, so this is looser than theirs.
_NEGLIGIBLE = 1e-6


@dataclass(frozen=True)
class Appraisal:
    """Clusters are in order of falling size."""

    point: np.ndarray
    proportions: np.ndarray
    proportion_slopes: np.ndarray  # Their derivatives in the parameters.
    entropy: float  # Of the posterior probabilities, summed over the units.
    covariance: np.ndarray
    diverging: np.ndarray  # Directions, in columns, without a finite estimate.
    is_regular: bool  # Whether the observed information has full rank apart from those.


def capacity(units: Units, layout: Layout) -> float:
    """How many parameters the data could determine.

    Single rows of m trials tell only m probabilities at each distinct setting of the covariates.
    """
    if layout.family.name != "binomial" or units.is_grouped:
        return np.inf
    patterns = np.unique(mixed([*units.x, units.outcome.offset, *units.z]), return_inverse=True)[1]
    most = np.zeros(patterns.max() + 1)
    np.maximum.at(most, patterns, units.outcome.trials)
    return float(most.sum())


def _shares(units: Units, layout: Layout, point: np.ndarray) -> tuple[np.ndarray, float]:
    chances = mixture.posterior(units, layout, point)
    return chances @ units.counts, float(special.entr(chances).sum(axis=0) @ units.counts)


def constraints(
    units: Units, layout: Layout, point: np.ndarray, labels: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The Gram matrix of what the unsaturated rows pin down, and the slopes of the sizes."""
    own, slots, lead = layout.unpack(point), layout.slots, layout.lead
    gram = np.zeros((layout.size + 1, layout.size + 1))  # The last place takes fixed parameters.
    chances = units.per_row(
        mixture.posterior(units, layout, point) if labels is None else np.eye(layout.k)[:, labels]
    )
    for cluster, places in enumerate(slots):
        if layout.has_sigma:
            gram[places[:lead], places[:lead]] = 1.0
            continue
        eta = own[cluster, :lead] @ units.x + units.outcome.offset
        telling = layout.family.rows(eta, units.outcome).pull * chances[cluster] > _NEGLIGIBLE
        gram[np.ix_(places[:lead], places[:lead])] += (units.x * telling) @ units.x.T
    z, counts = units.patterns
    prior = mixture.prior(z, layout, point)
    slopes = np.zeros((layout.k, layout.size + 1))
    for a in range(layout.k):
        is_own = (np.arange(layout.k) == a)[:, None]
        slopes[:, slots[a, lead:]] = (prior * counts * (is_own - prior[a])) @ z.T
        for b in range(a):
            both = (z * (prior[a] * prior[b] > 1e-3 * _NEGLIGIBLE)) @ z.T
            places = np.append(slots[a, lead:], slots[b, lead:])
            gram[np.ix_(places, places)] += np.kron([[1, -1], [-1, 1]], both)
    return gram[:-1, :-1], slopes[:, :-1]


def appraise(chunks: Chunks[Units], layout: Layout, point: np.ndarray) -> Appraisal:
    sizes, entropy = chunks.total(_shares, layout, point)
    order = np.argsort(-sizes, kind="stable")
    point = layout.pack(layout.unpack(point)[order])
    reached = mixture.climb(chunks, layout, point[None], max_steps=0).reached
    gram, slopes = chunks.total(constraints, layout, point)
    diverging = separation.free_directions(gram)
    basis = separation.bounded_part(diverging)
    observed, complete = (
        basis.T @ each[0] @ basis for each in (reached.information, reached.metric)
    )
    try:  # The smallest share of the information that survives not knowing the clusters.
        is_regular = bool(linalg.eigh(observed, complete, eigvals_only=True).min(initial=1) > 1e-8)
    except linalg.LinAlgError:
        is_regular = False
    covariance = np.full((layout.size,) * 2, np.nan)
    if is_regular or layout.k == 1:
        covariance = separation.bounded_inverse(reached.information[0], diverging)
    total = sizes.sum()
    return Appraisal(
        point, sizes[order] / total, slopes / total, entropy, covariance, diverging, is_regular
    )
