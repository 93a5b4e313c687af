"""Choosing k, by the mixture's likelihood or by LG-C's hard partition."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flexlogit.analyses.cluster.options import ClusterOptions
from flexlogit.analyses.cluster.problem import Problem
from flexlogit.design.dataset import Dataset, group_codes
from flexlogit.engine import separation
from flexlogit.engine.estimates import Estimates
from flexlogit.errors import FitError
from flexlogit.methods.cluster import inference, selection
from flexlogit.methods.cluster.mixture import Layout
from flexlogit.methods.cluster.partition import Partition, published_penalty
from flexlogit.methods.cluster.selection import Mixtures, Partitions
from flexlogit.methods.cluster.units import Units
from flexlogit.report.document import listed

Columns = dict[str, tuple[float, ...]]


@dataclass(frozen=True, kw_only=True)
class Choice:
    """The chosen fit. The fields mean what they do in `ClusterModel`."""

    k: int
    mixture_k: int
    estimates: Estimates
    loglik: float
    selection_columns: Columns
    proportions: np.ndarray
    proportion_errors: np.ndarray
    entropy: float
    notes: list[str]
    partition: np.ndarray | None = None


def by_mixture(problem: Problem, mixtures: Mixtures, options: ClusterOptions) -> Choice:
    ks = options.ks
    if ks:
        _check_feasible(mixtures, ks)
    if options.criterion == "bootstrap":
        units = problem.in_memory("The bootstrap").collapsed()
        tried, k = selection.by_bootstrap(mixtures, units, ks, options.draws)
    else:
        tried, k = selection.by_criterion(mixtures, options.criterion, ks)
    by_chance = mixtures.set_aside_chance([each for each in tried if each > k])
    notes = _identification_notes(mixtures, tried, k, by_chance)
    notes += _search_notes(mixtures, ks, tried, k)
    if problem.dataset.response.event is not None and problem.dataset.groups is None:
        notes.append(
            "Single 0/1 outcomes say little about clusters. "
            "If rows share a person or a site, name it in groups=."
        )

    chosen = mixtures[k]
    appraisal = chosen.appraisal
    covariance = appraisal.covariance
    if not chosen.identified:
        covariance = np.full_like(covariance, np.nan)
    estimates = Estimates(appraisal.point, covariance, appraisal.diverging)
    greatest_entropy = mixtures.search.units * np.log(k)
    return Choice(
        k=k,
        mixture_k=selection.by_criterion(mixtures, "bic", tried)[1],
        estimates=estimates,
        loglik=float(chosen.loglik),
        selection_columns=_mixture_columns(mixtures, tried),
        proportions=appraisal.proportions,
        proportion_errors=estimates.std_errors(appraisal.proportion_slopes),
        entropy=1.0 if k == 1 else float(1 - appraisal.entropy / greatest_entropy),
        notes=notes,
    )


def _check_feasible(mixtures: Mixtures, ks: list[int]) -> None:
    if obstacle := mixtures.obstacle(max(ks)):
        raise obstacle
    fewest = min(ks)
    size = mixtures.layout.with_k(fewest).size
    if fewest > 1 and size > mixtures.capacity:
        raise FitError(
            f"k={fewest} is not identified: it has {size} parameters, "
            f"and these rows can determine only {mixtures.capacity:.0f}. "
            "Lower k, or name the rows that share a cluster with groups=."
        )


def _identification_notes(
    mixtures: Mixtures, tried: list[int], k: int, by_chance: list[int]
) -> list[str]:
    notes = [
        f"The best fit with k = {each} rests on a few rows that line up by chance, "
        "so it cannot be chosen."
        for each in by_chance
    ]
    unidentified = [
        str(each) for each in tried if not mixtures[each].identified and each not in by_chance
    ]
    if unidentified:
        exact = ", or some would fit their rows exactly" if mixtures.layout.has_sigma else ""
        if mixtures[k].identified:
            consequence = "That cannot be chosen."
        else:
            consequence = "The estimates are arbitrary and have no standard errors; lower k."
        notes.append(
            f"k = {listed(unidentified)} is not identified: "
            f"the data cannot tell so many clusters apart{exact}. {consequence}"
        )
    return notes


def _search_notes(mixtures: Mixtures, ks: list[int] | None, tried: list[int], k: int) -> list[str]:
    """Where a wider or longer search might have found something better."""
    notes = []
    if not ks and k == tried[-1]:
        notes.append(f"No larger k could be tried. {mixtures.obstacle(k + 1)}")
    if ks and len(ks) > 1 and k == max(ks):
        notes.append(
            f"The chosen k is the largest that was tried; more than {k} clusters may fit better."
        )
    found = mixtures[k].found
    if k > 1 and found.at_best < 3 and mixtures[k].identified:
        notes.append(
            f"Only {max(found.at_best, 1)} of {found.starts} starts reached the best fit. "
            "Check it with effort=5."
        )
    return notes


def _mixture_columns(mixtures: Mixtures, tried: list[int]) -> Columns:
    candidates = [mixtures[k] for k in tried]
    scores = dict.fromkeys(name for each in candidates for name in each.scores)
    columns: dict[str, Sequence[float]] = {
        "k": tried,
        "loglik": [each.loglik for each in candidates],
        "df": [each.found.layout.size for each in candidates],
        **{name: [each.scores.get(name, np.nan) for each in candidates] for name in scores},
        "identified": [each.identified for each in candidates],
        "starts": [each.found.starts for each in candidates],
        "starts_at_best": [each.found.at_best for each in candidates],
    }
    return {name: tuple(map(float, values)) for name, values in columns.items()}


def by_partition(problem: Problem, mixtures: Mixtures, options: ClusterOptions) -> Choice:
    dataset, layout = problem.dataset, problem.layout
    is_binary = dataset.family.name == "binomial" and not dataset.totals.counted
    if is_binary and mixtures.search.units == dataset.totals.observations:
        raise FitError(
            "LG-C cannot cluster single 0/1 rows: its best partition just sorts them by outcome. "
            "Name the rows that share a cluster with groups=, or use the default criterion."
        )
    given = problem.in_memory("LG-C")
    order = given.canonical_order()
    units = given.take(order).repeated()
    n, p = len(units), layout.columns
    min_size = options.min_size or layout.varying.size + 1 + layout.has_sigma

    def penalty(k: int) -> float:
        if callable(options.penalty):
            return float(options.penalty(k, n, p))
        return published_penalty(k, n, p, options.lam, options.penalty)

    partitions = Partitions(mixtures, units, min_size, penalty)
    tried, k = _choose_partition(partitions, options.ks, min_size)
    labels, sizes, own = _largest_first(partitions[k], k)
    mixture_k = selection.by_criterion(mixtures, "bic", tried)[1]
    return Choice(
        k=k,
        mixture_k=mixture_k,
        estimates=_partition_estimates(units, layout.with_k(k), own, labels),
        loglik=partitions[k].value + mixtures.constant,
        selection_columns=_partition_columns(partitions, tried),
        proportions=sizes / n,
        proportion_errors=np.full(k, np.nan),
        entropy=1.0,
        notes=_partition_notes(k, mixture_k, min_size),
        partition=_row_labels(dataset, given, order, labels),
    )


def _choose_partition(
    partitions: Partitions, ks: list[int] | None, min_size: int
) -> tuple[list[int], int]:
    """The numbers tried, and the one chosen."""
    if ks and not partitions.has_room(max(ks)):
        raise FitError(
            f"k={max(ks)} is too large for these data, "
            f"with at least {min_size} rows in a cluster. Lower k."
        )
    tried, k = selection.choose(partitions.criterion, partitions.has_room, ks)
    if not np.isfinite(partitions[k].value):
        raise FitError(
            f"No partition into {k} clusters has {min_size} or more rows in each. Lower k."
        )
    return tried, k


def _largest_first(partition: Partition, k: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """With the clusters renumbered by size: the units' labels, the sizes and the parameters."""
    sizes = np.bincount(partition.labels, minlength=k)
    by_size = np.argsort(-sizes, kind="stable")
    labels = np.argsort(by_size)[partition.labels]
    own = np.column_stack([partition.own[by_size], np.log(sizes[by_size])])
    return labels, sizes[by_size], own


def _partition_estimates(
    units: Units, layout: Layout, own: np.ndarray, labels: np.ndarray
) -> Estimates:
    point = layout.pack(own)
    diverging = separation.free_directions(inference.constraints(units, layout, point, labels)[0])
    return Estimates(point, np.full((point.size, point.size), np.nan), diverging)


def _row_labels(
    dataset: Dataset, given: Units, order: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """`labels` belong to the given units once they are put in `order` and repeated."""
    last_repeats = np.cumsum(given.counts[order]).astype(np.int64) - 1
    of_unit = np.empty(len(given), dtype=np.int64)
    of_unit[order] = labels[last_repeats]
    if dataset.groups is None:
        return of_unit
    return of_unit[group_codes(dataset.frames.items[0], dataset.groups)]


def _partition_columns(partitions: Partitions, tried: list[int]) -> Columns:
    mixtures = partitions.mixtures
    columns = _mixture_columns(mixtures, tried)
    return columns | {
        "loglik": tuple(partitions[each].value + mixtures.constant for each in tried),
        "lgc": tuple(map(partitions.criterion, tried)),
        "mixture_loglik": columns["loglik"],
        "starts": tuple(float(partitions[each].starts) for each in tried),
        "starts_at_best": tuple(float(partitions[each].at_best) for each in tried),
    }


def _partition_notes(k: int, mixture_k: int, min_size: int) -> list[str]:
    notes = [
        f"Each cluster has at least {min_size} rows. The partition was chosen to fit the outcome, "
        "so standard errors within it would not be valid, and none are given."
    ]
    if k > mixture_k:
        notes.append(
            "LG-C finds more clusters than the mixture does. It tends to over-split large samples."
        )
    return notes
