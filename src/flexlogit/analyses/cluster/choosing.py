"""The table of a choice among mixtures, and what must be said of it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flexlogit.analyses.cluster.problem import MixtureProblem
from flexlogit.analyses.cluster.solving import check_feasible
from flexlogit.engine.algebra import symmetric
from flexlogit.inference.estimates import Estimates
from flexlogit.methods.cluster import selection
from flexlogit.methods.cluster.contest import Contest
from flexlogit.methods.cluster.inference import Appraisal
from flexlogit.methods.cluster.layout import Spread
from flexlogit.methods.cluster.selection import Candidate, Mixtures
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
    spreads: tuple[Spread, ...] = ()  # Of each k that was tried.


def estimates_of(appraisal: Appraisal, is_identified: bool) -> Estimates:
    covariance = symmetric(appraisal.covariance) * (1.0 if is_identified else np.nan)
    return Estimates(appraisal.point, covariance, appraisal.diverging)


def by_bootstrap(problem: MixtureProblem, mixtures: Mixtures, options: ClusterOptions) -> Choice:
    check_feasible(mixtures, options.ks)
    units = problem.in_memory("The bootstrap").collapsed()
    tried, k = selection.by_bootstrap(mixtures, units, options.ks, options.draws, options.seed)
    return described(problem, Contest(mixtures, (), "bic", False), tried, k, options)


def described(
    problem: MixtureProblem, contest: Contest, tried: list[int], k: int, options: ClusterOptions
) -> Choice:
    candidates, chosen = {each: contest[each] for each in tried}, contest[k]
    by_chance = [
        each
        for each in tried
        if each > k and candidates[each].rests_on_chance and not contest.is_sceptical
    ]
    candidates |= {each: candidates[each].at_chance() for each in by_chance}
    notes = _identification_notes(candidates, k, by_chance)
    notes += _search_notes(contest.classical, options.ks, tried, chosen)
    if problem.dataset.response.event is not None and problem.dataset.groups is None:
        notes.append(
            "Single 0/1 outcomes say little about clusters. "
            "If rows share a person or a site, name it in groups=."
        )
    columns, appraisal = mixture_columns(list(candidates.values())), chosen.appraisal
    allowed = [each for each in tried if candidates[each].identified] or [k]
    if contest.is_sceptical and len(tried) > 1:
        columns["distinct"] = tuple(
            float(contest.is_distinct(each)) if contest.score(each) <= contest.score(k) else np.nan
            for each in tried
        )
    estimates = estimates_of(appraisal, chosen.identified)
    greatest_entropy = contest.classical.search.units * np.log(k)
    return Choice(
        k=k,
        mixture_k=min(allowed, key=lambda each: candidates[each].scores["bic"]),
        estimates=estimates,
        loglik=float(chosen.loglik),
        selection_columns=columns,
        proportions=appraisal.proportions,
        proportion_errors=estimates.std_errors(appraisal.proportion_slopes),
        entropy=1.0 if k == 1 else float(1 - appraisal.entropy / greatest_entropy),
        notes=notes,
        appraisal=appraisal,
        spreads=tuple(each.found.layout.spread for each in candidates.values()),
    )


def _identification_notes(
    candidates: dict[int, Candidate], k: int, by_chance: list[int]
) -> list[str]:
    notes = [
        f"The best fit with k = {each} rests on a few rows that line up by chance, "
        "so it cannot be chosen."
        for each in by_chance
    ]
    unidentified = [
        str(each)
        for each, fit in candidates.items()
        if not fit.identified and each not in by_chance
    ]
    if unidentified:
        has_scale = candidates[k].found.layout.family.has_scale
        exact = ", or some would fit their rows exactly" if has_scale else ""
        verb = "is" if len(unidentified) == 1 else "are"
        if candidates[k].identified:
            consequence = "That cannot be chosen."
        else:
            consequence = "The estimates are arbitrary and have no standard errors; lower k."
        notes.append(
            f"k = {listed(unidentified)} {verb} not identified: "
            f"the data cannot tell so many clusters apart{exact}. {consequence}"
        )
    return notes


def _search_notes(
    mixtures: Mixtures, ks: list[int] | None, tried: list[int], chosen: Candidate
) -> list[str]:
    """Where a wider or longer search might have found something better."""
    notes, k = [], chosen.k
    if not ks and k == tried[-1]:
        notes.append(f"No larger k could be tried. {mixtures.obstacle(k + 1)}")
    if ks and len(ks) > 1 and k == max(ks):
        notes.append(
            f"The chosen k is the largest that was tried; more than {k} clusters may fit better."
        )
    if chosen.identified and not chosen.is_settled:
        notes.append(
            f"The search is not settled: {chosen.agreeing} of {len(chosen.searches)} independent "
            "searches reached this fit, so there may be a better one. Raise effort, or lower k."
        )
    return notes


def mixture_columns(candidates: list[Candidate]) -> Columns:
    scores = dict.fromkeys(name for each in candidates for name in each.scores)
    columns: dict[str, Sequence[float]] = {
        "k": [each.k for each in candidates],
        "loglik": [each.loglik for each in candidates],
        "df": [each.df for each in candidates],
        **{name: [each.scores.get(name, np.nan) for each in candidates] for name in scores},
        "identified": [each.identified for each in candidates],
        "starts": [len(each.searches) for each in candidates],
        "starts_at_best": [each.agreeing for each in candidates],
        "settled": [each.is_settled for each in candidates],
    }
    return {name: tuple(map(float, values)) for name, values in columns.items()}
