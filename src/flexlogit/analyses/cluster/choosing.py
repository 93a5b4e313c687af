"""Choosing k by the mixture's likelihood."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flexlogit.analyses.cluster.problem import MixtureProblem
from flexlogit.engine.algebra import symmetric
from flexlogit.errors import FitError
from flexlogit.inference.estimates import Estimates
from flexlogit.methods.cluster import selection
from flexlogit.methods.cluster.inference import Appraisal
from flexlogit.methods.cluster.selection import Mixtures
from flexlogit.options import ClusterOptions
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
    appraisal: Appraisal | None = None


def estimates_of(appraisal: Appraisal, is_identified: bool) -> Estimates:
    covariance = symmetric(appraisal.covariance) * (1.0 if is_identified else np.nan)
    return Estimates(appraisal.point, covariance, appraisal.diverging)


def by_mixture(problem: MixtureProblem, mixtures: Mixtures, options: ClusterOptions) -> Choice:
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
    estimates = estimates_of(appraisal, chosen.identified)
    greatest_entropy = mixtures.search.units * np.log(k)
    return Choice(
        k=k,
        mixture_k=selection.by_criterion(mixtures, "bic", tried)[1],
        estimates=estimates,
        loglik=float(chosen.loglik),
        selection_columns=mixture_columns(mixtures, tried),
        proportions=appraisal.proportions,
        proportion_errors=estimates.std_errors(appraisal.proportion_slopes),
        entropy=1.0 if k == 1 else float(1 - appraisal.entropy / greatest_entropy),
        notes=notes,
        appraisal=appraisal,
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
        exact = ", or some would fit their rows exactly" if mixtures.layout.family.has_scale else ""
        verb = "is" if len(unidentified) == 1 else "are"
        if mixtures[k].identified:
            consequence = "That cannot be chosen."
        else:
            consequence = "The estimates are arbitrary and have no standard errors; lower k."
        notes.append(
            f"k = {listed(unidentified)} {verb} not identified: "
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


def mixture_columns(mixtures: Mixtures, tried: list[int]) -> Columns:
    candidates = [mixtures[k] for k in tried]
    scores = dict.fromkeys(name for each in candidates for name in each.scores)
    columns: dict[str, Sequence[float]] = {
        "k": tried,
        "loglik": [each.loglik for each in candidates],
        "df": [each.appraisal.freedom.sum() for each in candidates],
        **{name: [each.scores.get(name, np.nan) for each in candidates] for name in scores},
        "identified": [each.identified for each in candidates],
        "starts": [each.found.starts for each in candidates],
        "starts_at_best": [each.found.at_best for each in candidates],
    }
    return {name: tuple(map(float, values)) for name, values in columns.items()}
