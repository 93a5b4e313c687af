"""Examining the rows for variation that no covariate explains: clusters, or a continuous spread.

The answer is `cluster`'s own, so the two cannot disagree.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from flexlogit.analyses.cluster import analysis, building
from flexlogit.analyses.cluster.solving import Solution
from flexlogit.design.dataset import Dataset
from flexlogit.design.formula import RandomRequest
from flexlogit.methods.cluster.selection import Candidate
from flexlogit.options import ClusterOptions
from flexlogit.report.document import listed, percentage
from flexlogit.results.cluster import ClusterModel


@dataclass(frozen=True)
class Variation:
    kind: str  # "clusters" or "overdispersed".
    description: str
    p_value: float
    evidence: float  # The fall in BIC.
    effect: float
    random: RandomRequest | None = None


def is_identified(dataset: Dataset) -> bool:
    """A single 0/1 or ordinal outcome varies just as much whatever lies behind it."""
    is_single = dataset.response.event is not None or dataset.family.levels
    return not dataset.random and (not is_single or dataset.groups is not None)


class Hidden:
    def __init__(self, options: ClusterOptions) -> None:
        model, solution = analysis.analysed(options)
        assert solution is not None
        self.model: ClusterModel = model
        self.solution: Solution = solution
        self.clusters, self.spread = self._clusters(), self._spread()

    def _clusters(self) -> Variation | None:
        """Against the best single population."""
        contest, k = self.solution.contest, self.solution.k
        if k == 1 and (len(self.solution.tried) == 1 or not contest[2].identified):
            return None
        best, single = contest[max(k, 2)], contest[1]
        layout, shares = best.appraisal.layout, best.appraisal.proportions
        units = contest.classical.search.proposer.units
        etas = layout.unpack(best.appraisal.point)[:, : layout.columns] @ units.x
        if layout.family.can_separate:  # A separated cluster's is unbounded.
            etas = np.clip(etas, -10, 10)
        variances = shares @ (etas - shares @ etas) ** 2
        # Doubling the degrees of freedom (Wolfe, 1971) makes up for the search.
        extra = layout.size - layout.with_k(1).size
        p_value = special.chdtrc(2 * extra, max(2 * (best.loglik - single.loglik), 0.0))
        return Variation(
            kind="clusters",
            description=f"{best.k} clusters, holding {listed(list(map(percentage, shares)))}",
            p_value=float(p_value) if k > 1 or not contest.score(2) < contest.score(1) else 1.0,
            evidence=single.scores["bic"] - best.scores["bic"],
            effect=float(np.sqrt(np.average(variances, weights=units.all_rows.counts))),
        )

    def _spread(self) -> Variation | None:
        """The best kind that adds a variance. Errors of another shape do not."""
        problem, (plain, *others) = (
            self.solution.problem,
            self.solution.contest.entrants(1).values(),
        )
        others = [
            each
            for each in others
            if each.found.layout.spread.effects or not problem.family.has_scale
        ]
        if not others:
            return None
        best = min(others, key=lambda each: (not each.identified, each.scores["bic"]))
        spread, groups, random = best.found.layout.spread, problem.dataset.groups, None
        if spread.effects and groups:
            slopes = ((each,) for each in building.slope_sources(problem, spread))
            random = RandomRequest((groups,), ((), *slopes))
        gain, extra = (
            2 * (best.loglik - plain.loglik),
            best.found.layout.size - plain.found.layout.size,
        )
        p_value = special.chdtrc(extra, max(gain, 0.0)) / (2 if extra == 1 else 1)
        owner = f" for each {groups.label}" if random and groups else ""
        return Variation(
            kind="overdispersed",
            description=f"continuous variation: {building.spread_name(problem, spread)}{owner}",
            p_value=min(len(others) * float(p_value), 1.0),
            evidence=plain.scores["bic"] - best.scores["bic"],
            effect=self._sd(best),
            random=random,
        )

    def _sd(self, fit: Candidate) -> float:
        """Typically, of the extra variation on the link scale."""
        layout, units = fit.found.layout, self.solution.contest.classical.search.proposer.units
        own, family, variance = fit.found.own[0], layout.family, 0.0
        if layout.spread.effects:
            loads = layout.root(own).T @ np.array(layout.spread.effects) @ units.x
            variance += np.average((loads**2).sum(axis=0), weights=units.all_rows.counts)
        if layout.spread.errors:
            # The variance of a gamma's logarithm, or of a beta's logit, is a sum of trigammas.
            size = family.distribution.shown(own[layout.columns])
            mean = family.mean(np.median(own[: layout.columns] @ units.x + units.outcome.offset))
            parts = [mean, 1 - mean] if family.distribution.needs_trials else [1.0]
            variance += special.polygamma(1, size * np.array(parts)).sum()
        return float(np.sqrt(variance))
