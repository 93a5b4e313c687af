"""What a fitted mixture determines: its identification, sizes and covariance."""

from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
from scipy import linalg, special

from flexlogit.engine.algebra import first_dependent
from flexlogit.engine.chunks import Chunks
from flexlogit.fitting import separation
from flexlogit.methods.cluster import mixture
from flexlogit.methods.cluster.layout import Layout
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


def _sums(units: Units, layout: Layout, point: np.ndarray) -> tuple[float, np.ndarray]:
    """The entropy, and the slopes of the clusters' sizes."""
    entropy = special.entr(mixture.posterior(units, layout, point)).sum(axis=0) @ units.counts
    z, counts = units.patterns
    prior, slopes = mixture.prior(z, layout, point), np.zeros((layout.k, layout.size + 1))
    for own, places, chances in zip(np.eye(layout.k), layout.membership_slots, prior, strict=True):
        slopes[:, places] = (prior * counts * (own[:, None] - chances)) @ z.T
    return entropy, slopes[:, :-1]


def _sizes(units: Units, layout: Layout, point: np.ndarray) -> np.ndarray:
    """At a maximum, these are the posterior's sums too."""
    z, counts = units.patterns
    return mixture.prior(z, layout, point) @ counts


def _held_rows(units: Units, layout: Layout, telling: np.ndarray) -> np.ndarray:
    """The Gram matrix of the rows that tell of each cluster. Its last place takes fixed ones."""
    gram, columns = np.zeros((layout.size + 1,) * 2), layout.columns
    for places, rows in zip(layout.slots, telling, strict=True):
        gram[places[columns : layout.lead], places[columns : layout.lead]] = 1.0
        gram[places[:columns, None], places[:columns]] += (units.x * rows) @ units.x.T
    return gram


def _members(units: Units, layout: Layout, point: np.ndarray) -> np.ndarray:
    chances = units.per_row(mixture.posterior(units, layout, point))
    return _held_rows(units, layout, chances > _NEGLIGIBLE)[:-1, :-1]


def unestimated(chunks: Chunks[Units], appraisal: Appraisal) -> np.ndarray:
    """Of the diverging directions, those along which a cluster simply has no rows."""
    layout = appraisal.layout
    if not appraisal.diverging.size:
        return appraisal.diverging
    gram = chunks.total(_members, layout, appraisal.point)
    places = layout.membership_slots[1:].ravel()
    gram[places, places] = 1.0
    return _free_directions(layout, gram)


def constraints(
    units: Units, layout: Layout, point: np.ndarray, labels: np.ndarray | None = None
) -> np.ndarray:
    """The Gram matrix of what each cluster's own unsaturated rows pin down."""
    chances = (
        mixture.posterior(units, layout, point) if labels is None else np.eye(layout.k)[:, labels]
    )
    slots, lead, pulls = layout.slots, layout.lead, units.per_row(chances)
    if layout.family.can_separate or layout.family.limits:
        etas = layout.unpack(point)[:, : layout.columns] @ units.x + units.outcome.offset
        for own, eta, family in zip(pulls, etas, layout.families(point), strict=True):
            pull = family.rows(eta, units.outcome).pull
            own *= pull / pull.max(initial=1e-300) if family.has_scale else pull
    gram = _held_rows(units, layout, pulls > _NEGLIGIBLE)
    z = units.patterns[0]
    prior = mixture.prior(z, layout, point)
    for a, b in combinations(range(layout.k), 2):
        both = (z * (prior[a] * prior[b] > 1e-3 * _NEGLIGIBLE)) @ z.T
        places = np.append(slots[a, lead:], slots[b, lead:])
        gram[np.ix_(places, places)] += np.kron([[1, -1], [-1, 1]], both)
    return gram[:-1, :-1]


def _may_diverge(layout: Layout, point: np.ndarray, complete: np.ndarray) -> bool:
    """A quick look. Columns are scaled to about 1, so a free direction has no information."""
    units = np.ones(layout.size)
    if layout.family.has_scale:
        units[layout.slots[:, : layout.columns]] = np.exp(
            layout.unpack(point)[:, layout.columns, None]
        )
    return not np.linalg.eigvalsh(np.nan_to_num(complete * units * units[:, None]))[0] > 0.01


def appraise(chunks: Chunks[Units], layout: Layout, point: np.ndarray) -> Appraisal:
    sizes = chunks.total(_sizes, layout, point)
    order = np.argsort(-sizes, kind="stable")
    point = layout.pack(layout.unpack(point)[order])
    if len(layout.penalties) > 1:
        layout = replace(layout, penalties=tuple(layout.penalties[each] for each in order))
    reached = mixture.climb(chunks, layout, point[None], max_steps=0).reached
    entropy, slopes = chunks.total(_sums, layout, point)
    diverging = np.zeros((layout.size, 0))
    if _may_diverge(layout, point, reached.metric[0]):
        diverging = _free_directions(layout, chunks.total(constraints, layout, point))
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
            unwalled = replace(layout, plain_family=layout.plain_family.expected)
            other = mixture.climb(chunks, unwalled, point[None], max_steps=0).reached.information[0]
            information = other if first_dependent(basis.T @ other @ basis) is None else information
        covariance = separation.bounded_inverse(information, diverging)
    total, penalty = sizes.sum(), layout.penalty
    freedom = np.clip(1 - np.nan_to_num(np.diag(covariance)) * penalty, 0.0, 1.0)
    freedom[layout.slots[0, layout.spreading]] = 1.0
    value = float(reached.value[0] + 0.5 * penalty @ point**2)
    return Appraisal(
        layout, point, freedom, value, sizes[order] / total, slopes / total, float(entropy),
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
