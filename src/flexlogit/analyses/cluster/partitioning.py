"""Choosing k by LG-C's hard partition."""

import numpy as np

from flexlogit.analyses.cluster.choosing import Choice, Columns, mixture_columns
from flexlogit.analyses.cluster.problem import MixtureProblem
from flexlogit.design.dataset import Dataset, group_codes
from flexlogit.errors import FitError
from flexlogit.fitting import separation
from flexlogit.inference.estimates import Estimates
from flexlogit.methods.cluster import inference, selection
from flexlogit.methods.cluster.layout import Layout
from flexlogit.methods.cluster.partition import BestPartitions, Partition, published_penalty
from flexlogit.methods.cluster.selection import Mixtures
from flexlogit.methods.cluster.units import Units
from flexlogit.options import ClusterOptions


def by_partition(problem: MixtureProblem, mixtures: Mixtures, options: ClusterOptions) -> Choice:
    dataset, layout = problem.dataset, problem.layout
    is_binary = dataset.family.distribution.means[1] == 1 and not dataset.totals.counted
    if is_binary and mixtures.search.units == dataset.totals.observations:
        raise FitError(
            "LG-C cannot cluster single 0/1 rows: its best partition just sorts them by outcome. "
            "Name the rows that share a cluster with groups=, or use the default criterion."
        )
    given = problem.in_memory("LG-C")
    order = given.canonical_order()
    units = given.take(order).repeated()
    n, p = len(units), layout.columns
    min_size = options.min_size or layout.varying.size + 1 + layout.family.extra_count

    def penalty(k: int) -> float:
        if callable(options.penalty):
            return float(options.penalty(k, n, p))
        return published_penalty(k, n, p, options.lam, options.penalty)

    partitions = BestPartitions(mixtures, units, min_size, penalty)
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
    partitions: BestPartitions, ks: list[int] | None, min_size: int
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
    gram = inference.constraints(units, layout, point, labels)
    diverging = separation.free_directions(gram)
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


def _partition_columns(partitions: BestPartitions, tried: list[int]) -> Columns:
    mixtures = partitions.mixtures
    columns = mixture_columns([mixtures[each] for each in tried])
    return columns | {
        "loglik": tuple(partitions[each].value + mixtures.constant for each in tried),
        "lgc": tuple(map(partitions.criterion, tried)),
        "mixture_loglik": columns["loglik"],
        "starts": tuple(float(partitions[each].starts) for each in tried),
        "starts_at_best": tuple(float(partitions[each].at_best) for each in tried),
        "settled": tuple(float(each == 1 or partitions[each].at_best >= 3) for each in tried),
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
