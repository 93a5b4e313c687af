"""Fitting each number of clusters in turn, and choosing among them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from flexlogit import limits
from flexlogit.engine import parallel
from flexlogit.engine.chunks import Chunks
from flexlogit.errors import FitError, LimitError
from flexlogit.methods.cluster import bootstrap, inference, smoothing
from flexlogit.methods.cluster.inference import Appraisal
from flexlogit.methods.cluster.mixture import Layout
from flexlogit.methods.cluster.search import SAME_FIT, Found, Search
from flexlogit.methods.cluster.units import Units


@dataclass
class Candidate:
    """The best mixture with one number of clusters."""

    found: Found
    appraisal: Appraisal
    loglik: float
    identified: bool
    scores: dict[str, float] = field(default_factory=dict)

    @property
    def k(self) -> int:
        return self.found.layout.k


def _constant(units: Units, layout: Layout) -> float:
    return layout.family.distribution.constant(units.all_rows)


def check_size(layout: Layout) -> None:
    if layout.k > limits.CLUSTERS or layout.size > limits.MIXTURE_PARAMETERS:
        raise LimitError(
            f"k={layout.k} needs {layout.size:,} parameters. The "
            f"limits are {limits.CLUSTERS} clusters and "
            f"{limits.MIXTURE_PARAMETERS:,} parameters: lower k, or list terms in shared=."
        )


class Mixtures:
    """The best mixture for each k, found when first asked for."""

    def __init__(
        self,
        chunks: Chunks[Units],
        layout: Layout,
        pooled: np.ndarray,
        seed: int,
        effort: float,
        is_exact: bool,
        curves: Sequence[slice] = (),
    ) -> None:
        """`curves` are the spans of columns whose penalties are to be chosen."""
        self.is_exact, self.curves = is_exact, curves
        self.search, self.seed, self.effort = Search(chunks, layout, pooled), seed, effort
        self.layout = layout
        self.constant = chunks.total(_constant, layout)
        self.capacity = inference.capacity(self.search.proposer.units, layout)
        self._candidates: list[Candidate] = []

    @property
    def log_sigma(self) -> float:
        """Of the single regression, for measurements."""
        return float(self.search.pooled[self.layout.columns])

    def obstacle(self, k: int) -> FitError | LimitError | None:
        """Why k clusters cannot even be tried."""
        size, search = self.layout.with_k(k).size, self.search
        try:
            check_size(self.layout.with_k(k))
        except LimitError as error:
            return error
        if k > 1 and self.is_exact:
            return FitError(
                "One regression fits the outcome exactly, so there are no clusters to find."
            )
        if k > 1 and (k > search.units or size >= search.observations):
            within = f" in {search.units:,.0f} groups" if search.units < search.observations else ""
            return FitError(
                f"k={k} is too large for these data: it needs {size} parameters, from "
                f"{search.observations:,.0f} rows{within}. Lower k."
            )
        return None

    def __getitem__(self, k: int) -> Candidate:
        while len(self._candidates) < k:
            if self._candidates:
                smaller = self._candidates[-1]
                rng = parallel.generator(self.seed, smaller.k + 1)
                found = self.search.grow(smaller.found, rng, self.effort)
                rise = found.pool.best - smaller.found.pool.best
                extra = found.layout.size - smaller.found.layout.size
                found = self.search.polish(found, 1e-9, has_prospects=rise > extra)
                gains = found.pool.best > smaller.found.pool.best + 1e-3
            else:
                found, gains = self.search.polish(self.search.single(), 1e-12), True
            self._candidates.append(self._candidate(found, gains))
        return self._candidates[k - 1]

    def score(self, k: int, criterion: str) -> float:
        return self[k].scores[criterion] if self[k].identified else np.inf

    def set_aside_chance(self, ks: Sequence[int]) -> list[int]:
        """Those of `ks` whose highest maximum is not credible. They then report it, marked."""
        found = [k for k in ks if self[k].found.pool.chance > self[k].found.pool.best + SAME_FIT]
        for candidate in map(self.__getitem__, found):
            rise = candidate.found.pool.chance + self.constant - candidate.loglik
            candidate.loglik, candidate.identified = candidate.loglik + rise, False
            for name in ("bic", "aic", "icl"):
                candidate.scores[name] -= 2 * rise
        return found

    def _candidate(self, found: Found, gains: bool) -> Candidate:
        layout = found.layout
        chunks = self.search.chunks
        appraisal = inference.appraise(
            chunks, *smoothing.smoothed(chunks, layout, found.point, self.curves)
        )
        identified = layout.k == 1 or (
            gains and layout.size <= self.capacity and appraisal.is_regular
        )
        loglik, df = appraisal.value + self.constant, appraisal.freedom.sum()
        bic = -2 * loglik + df * np.log(self.search.units)
        scores = {
            "bic": bic,
            "aic": -2 * loglik + 2 * df,
            "icl": bic + 2 * appraisal.entropy,
        }
        return Candidate(found, appraisal, loglik, identified, scores)


def choose(
    score: Callable[[int], float], allowed: Callable[[int], bool], ks: Sequence[int] | None
) -> tuple[list[int], int]:
    """The numbers tried and the one of lowest score. Without `ks`, go up until it stops falling."""
    if ks is None:
        ks = [1]
        while allowed(ks[-1] + 1) and (len(ks) == 1 or score(ks[-1]) < score(ks[-2])):
            ks.append(ks[-1] + 1)
    return list(ks), min(ks, key=score)


def by_criterion(
    mixtures: Mixtures, criterion: str, ks: Sequence[int] | None
) -> tuple[list[int], int]:
    return choose(
        lambda k: mixtures.score(k, criterion), lambda k: mixtures.obstacle(k) is None, ks
    )


def by_bootstrap(
    mixtures: Mixtures, units: Units, ks: Sequence[int] | None, draws: int
) -> tuple[list[int], int]:
    """Move up while k is rejected in favour of k + 1."""
    order = list(ks or range(1, limits.CLUSTERS + 1))
    tried, chosen = order[:1], order[0]
    for larger in order[1:]:
        if mixtures.obstacle(larger):
            break
        tried.append(larger)
        if not mixtures[larger].identified:
            break
        null = mixtures[chosen]
        null.scores["bootstrap"] = p_value = bootstrap.bootstrap_p_value(
            units, null.found, mixtures.search.pooled, mixtures.seed, draws
        )
        if p_value > bootstrap.LEVEL:
            break
        chosen = larger
    return order if ks else tried, chosen
