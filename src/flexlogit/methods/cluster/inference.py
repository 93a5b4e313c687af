"""What a fitted mixture determines: its identification, sizes and covariance."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg, special

from flexlogit.engine.algebra import first_dependent
from flexlogit.engine.chunks import Chunks
from flexlogit.fitting import separation
from flexlogit.methods.cluster import mixture
from flexlogit.methods.cluster.mixture import Layout
from flexlogit.methods.cluster.units import Units, mixed

# Mixtures creep toward separation more slowly than single fits do, so this is looser than theirs.
_NEGLIGIBLE = 1e-6


@dataclass(frozen=True)
class Appraisal:
    """Clusters are in order of falling size."""

    layout: Layout
    point: np.ndarray
    freedom: np.ndarray  # Each parameter's effective degrees of freedom.
    value: float  # The log-likelihood without its constants, or any penalty.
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
    if layout.family.distribution.means[1] > 1 or units.is_grouped:
        return np.inf
    patterns = np.unique(mixed([*units.x, units.outcome.offset, *units.z]), return_inverse=True)[1]
    most = np.zeros(patterns.max() + 1)
    np.maximum.at(most, patterns, units.outcome.trials)
    return float(most.sum()) * max(len(layout.family.levels) - 1, 1)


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
    columns = layout.columns if layout.family.can_separate else 0
    for cluster, (places, family) in enumerate(zip(slots, layout.families(point), strict=True)):
        gram[places[columns:lead], places[columns:lead]] = 1.0
        if columns:
            eta = own[cluster, :columns] @ units.x + units.outcome.offset
            telling = family.rows(eta, units.outcome).pull * chances[cluster] > _NEGLIGIBLE
            gram[np.ix_(places[:columns], places[:columns])] += (units.x * telling) @ units.x.T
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
    if len(layout.penalties) > 1:
        layout = replace(layout, penalties=tuple(layout.penalties[each] for each in order))
    reached = mixture.climb(chunks, layout, point[None], max_steps=0).reached
    gram, slopes = chunks.total(constraints, layout, point)
    diverging = _free_directions(layout, gram)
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
        information = reached.information[0]
        if layout.family.is_bounded:  # The wall at a bound would pass for information.
            unwalled = replace(layout, family=layout.family.expected)
            other = mixture.climb(chunks, unwalled, point[None], max_steps=0).reached.information[0]
            information = other if first_dependent(basis.T @ other @ basis) is None else information
        covariance = separation.bounded_inverse(information, diverging)
    total, penalty = sizes.sum(), layout.penalty
    freedom = np.clip(1 - np.nan_to_num(np.diag(covariance)) * penalty, 0.0, 1.0)
    value = float(reached.value[0] + 0.5 * penalty @ point**2)
    return Appraisal(
        layout, point, freedom, value, sizes[order] / total, slopes / total, entropy,
        covariance, diverging, is_regular,
    )  # fmt: skip


def _free_directions(layout: Layout, gram: np.ndarray) -> np.ndarray:
    """Each moves either the regressions or the membership model, and nothing that is penalised."""
    is_membership = np.isin(np.arange(layout.size), layout.membership_slots)
    parts = []
    for part in (~is_membership & (layout.penalty == 0), is_membership):
        found = separation.free_directions(gram[np.ix_(part, part)])
        parts.append(np.eye(layout.size)[:, part] @ found)
    return np.hstack(parts)
