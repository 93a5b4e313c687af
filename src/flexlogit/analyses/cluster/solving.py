"""From checked rows to the mixture that explains them best: its k, spread, spikes and terms."""

from contextlib import suppress
from dataclasses import dataclass, replace
from math import log
from typing import Self

from flexlogit.analyses.cluster import omitted, spikes
from flexlogit.analyses.cluster.omitted import Omitted
from flexlogit.analyses.cluster.problem import MixtureProblem
from flexlogit.analyses.cluster.spikes import Treatment
from flexlogit.design.dataset import Dataset
from flexlogit.design.formula import Formula
from flexlogit.errors import DataError, FitError, FormulaError, LimitError
from flexlogit.methods.cluster import spreads
from flexlogit.methods.cluster.contest import Contest
from flexlogit.methods.cluster.selection import Candidate, Mixtures
from flexlogit.options import ClusterOptions

_ROUNDS = 3
_STRONG = 6.0  # What each term must lower BIC by (Kass and Raftery, 1995), since it was sought.
_CLOSE = 20.0  # In BIC: about what a longer search might gain.
_WORTH_FITTING = 0.25  # Of what the clusters gain, a single regression's terms must promise this.


@dataclass(frozen=True)
class Solution:
    problem: MixtureProblem
    contest: Contest
    tried: list[int]
    k: int
    treatment: Treatment
    added: tuple[Omitted, ...] = ()

    @classmethod
    def of(cls, problem: MixtureProblem, treatment: Treatment, options: ClusterOptions) -> Self:
        ks = options.ks
        mixtures = problem.mixtures(options.effort, max(ks or [2]))
        check_feasible(mixtures, ks)
        is_free = not options.is_classical and not mixtures.is_exact
        kinds = spreads.kinds(mixtures.search.proposer, list(problem.slopes)) if is_free else []
        contest = Contest(mixtures, kinds, options.criterion, is_free)
        return cls(problem, contest, *contest.run(ks, settles=False), treatment)

    @property
    def chosen(self) -> Candidate:
        return self.contest[self.k]

    @property
    def bic(self) -> float:
        """Of all the rows."""
        return self.chosen.scores["bic"] + self.treatment.bic

    def settled(self, options: ClusterOptions) -> Self:
        tried, k = self.contest.run(options.ks)
        return replace(self, tried=tried, k=k)


def check_feasible(mixtures: Mixtures, ks: list[int] | None) -> None:
    if not ks:
        return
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


def solve(
    dataset: Dataset, membership: Formula, shared: Formula, options: ClusterOptions
) -> Solution:
    whole = MixtureProblem(dataset, membership, shared)
    is_untreated = options.spread is False or options.k == 1
    found = []
    for way in [] if is_untreated else spikes.treatments(dataset):
        if way.aside or way.limits:
            # The other rows may not determine every term.
            with suppress(DataError, FitError):
                problem = MixtureProblem(way.dataset, membership, shared, way.limits)
                found.append(Solution.of(problem, way, options))
    best = min(found or [Solution.of(whole, Treatment(dataset), options)], key=lambda s: s.bic)
    for _ in range(0 if options.is_classical else _ROUNDS):
        if (better := _with_omitted_terms(best, options)) is None:
            break
        best = better
    return best.settled(options)


def _with_omitted_terms(solution: Solution, options: ClusterOptions) -> Solution | None:
    """Terms are sought in one regression, and within the clusters. None if they do not help."""
    problem, classical = solution.problem, solution.contest.classical
    dataset = problem.dataset
    terms = [] if classical.is_exact else omitted.candidates(problem)
    to_explain = classical[1].scores["bic"] - solution.chosen.scores["bic"]
    for k in dict.fromkeys([1, solution.k] if terms else []):
        found, gain = omitted.screen(problem, terms, classical[k].appraisal)
        if not found or (k < solution.k and gain < _WORTH_FITTING * to_explain):
            continue
        (membership, shared, limits), formula = problem.given, dataset.formula
        for each in found:
            formula, shared = each.added(formula, shared)
        with suppress(DataError, FitError, FormulaError, LimitError):
            wider = MixtureProblem(replace(dataset, formula=formula), membership, shared, limits)
            other = Solution.of(wider, solution.treatment, options)
            if abs(other.bic - solution.bic) < _CLOSE:
                other, solution = other.settled(options), solution.settled(options)
            # A curve's smoothing is one more parameter, which its edf leaves out.
            smoothing = sum(bool(each.knots) for each in found) * log(dataset.totals.observations)
            if other.bic + smoothing < solution.bic - _STRONG * len(found):
                return replace(other, added=(*solution.added, *found))
    return None
