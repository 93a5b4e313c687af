"""Choosing k, and the fields and notes of the result that follow from the choice."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from flexlogit.analyses.cluster.options import ClusterOptions
from flexlogit.analyses.cluster.problem import Problem
from flexlogit.design.dataset import group_codes
from flexlogit.engine import separation
from flexlogit.engine.estimates import Estimates
from flexlogit.errors import (
    FitError,
)
from flexlogit.methods.cluster import inference, selection
from flexlogit.methods.cluster.partition import published_penalty
from flexlogit.methods.cluster.selection import Mixtures, Partitions
from flexlogit.report.document import listed


def _mixture_columns(mixtures: Mixtures, tried: list[int]) -> dict[str, tuple[float, ...]]:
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


def by_mixture(
    problem: Problem, mixtures: Mixtures, options: ClusterOptions
) -> tuple[dict[str, Any], list[str]]:
    ks: Any = options.k
    if ks and (obstacle := mixtures.obstacle(max(ks))):
        raise obstacle
    if ks and (size := problem.layout.with_k(min(ks)).size) > mixtures.capacity and min(ks) > 1:
        raise FitError(
            f"k={min(ks)} is not identified: it has {size} "
            "parameters, and these rows can determine only "
            f"{mixtures.capacity:.0f}. Lower k, or name the rows that share a cluster with groups=."
        )
    if options.criterion == "bootstrap":
        units = problem.in_memory("The bootstrap").collapsed()
        tried, k = selection.by_bootstrap(mixtures, units, ks, options.draws)
    else:
        tried, k = selection.by_criterion(mixtures, options.criterion, ks)
    by_chance = mixtures.set_aside_chance([each for each in tried if each > k])
    chosen = mixtures[k]
    appraisal = chosen.appraisal
    covariance = (
        appraisal.covariance if chosen.identified else np.full_like(appraisal.covariance, np.nan)
    )
    estimates = Estimates(appraisal.point, covariance, appraisal.diverging)
    unidentified = [
        str(each) for each in tried if not mixtures[each].identified and each not in by_chance
    ]
    notes = [
        f"The best fit with k = {each} rests on a few rows that line "
        "up by chance, so it cannot be chosen."
        for each in by_chance
    ]
    if unidentified:
        exact = ", or some would fit their rows exactly" * problem.layout.has_sigma
        consequence = (
            "That cannot be chosen."
            if chosen.identified
            else "The estimates are arbitrary and have no standard errors; lower k."
        )
        notes.append(
            f"k = {listed(unidentified)} is not identified: the data cannot "
            f"tell so many clusters apart{exact}. {consequence}"
        )
    if not ks and k == tried[-1]:
        notes.append(f"No larger k could be tried. {mixtures.obstacle(k + 1)}")
    if ks and len(ks) > 1 and k == max(ks):
        notes.append(
            f"The chosen k is the largest that was tried; more than {k} clusters may fit better."
        )
    if k > 1 and chosen.found.at_best < 3 and chosen.identified:
        notes.append(
            f"Only {max(chosen.found.at_best, 1)} of {chosen.found.starts} starts "
            "reached the best fit. Check it with effort=5."
        )
    if problem.dataset.response.event is not None and problem.dataset.groups is None:
        notes.append(
            "Single 0/1 outcomes say little about clusters. If rows share "
            "a person or a site, name it in groups=."
        )
    fields = {
        "k": k,
        "estimates": estimates,
        "loglik": float(chosen.loglik),
        "selection_columns": _mixture_columns(mixtures, tried),
        "proportions": appraisal.proportions,
        "proportion_errors": estimates.std_errors(appraisal.proportion_slopes),
        "entropy": 1.0
        if k == 1
        else float(1 - appraisal.entropy / (mixtures.search.units * np.log(k))),
    }
    return fields, notes


def by_partition(
    problem: Problem, mixtures: Mixtures, options: ClusterOptions
) -> tuple[dict[str, Any], list[str]]:
    dataset, layout = problem.dataset, problem.layout
    if (
        dataset.family.name == "binomial"
        and not dataset.totals.counted
        and mixtures.search.units == dataset.totals.observations
    ):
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
    ks: Any = options.k
    if ks and not partitions.has_room(max(ks)):
        raise FitError(
            f"k={max(ks)} is too large for these data, with at least "
            f"{min_size} rows in a cluster. Lower k."
        )
    tried, k = selection.choose(partitions.criterion, partitions.has_room, ks)
    if not np.isfinite(partitions[k].value):
        raise FitError(
            f"No partition into {k} clusters has {min_size} or more rows in each. Lower k."
        )
    sizes = np.bincount(partitions[k].labels, minlength=k)
    by_size = np.argsort(-sizes, kind="stable")
    labels = np.argsort(by_size)[partitions[k].labels]
    own = np.column_stack([partitions[k].own[by_size], np.log(sizes[by_size])])
    layout = layout.with_k(k)
    point = layout.pack(own)
    diverging = separation.free_directions(inference.constraints(units, layout, point, labels)[0])

    columns = _mixture_columns(mixtures, tried)
    columns |= {
        "loglik": tuple(partitions[each].value + mixtures.constant for each in tried),
        "lgc": tuple(map(partitions.criterion, tried)),
        "mixture_loglik": columns["loglik"],
        "starts": tuple(float(partitions[each].starts) for each in tried),
        "starts_at_best": tuple(float(partitions[each].at_best) for each in tried),
    }
    of_unit = np.empty(len(given), dtype=np.int64)
    of_unit[order] = labels[np.cumsum(given.counts[order]).astype(np.int64) - 1]
    frame = dataset.frames.items[0]
    fields = {
        "k": k,
        "estimates": Estimates(point, np.full((point.size,) * 2, np.nan), diverging),
        "loglik": partitions[k].value + mixtures.constant,
        "selection_columns": columns,
        "proportions": sizes[by_size] / n,
        "proportion_errors": np.full(k, np.nan),
        "entropy": 1.0,
        "partition": of_unit
        if dataset.groups is None
        else of_unit[group_codes(frame, dataset.groups)],
    }
    notes = [
        f"Each cluster has at least {min_size} rows. The partition was chosen to fit the outcome, "
        "so standard errors within it would not be valid, and none are given."
    ]
    if k > selection.by_criterion(mixtures, "bic", tried)[1]:
        notes.append(
            "LG-C finds more clusters than the mixture does. It tends to over-split large samples."
        )
    return fields, notes
