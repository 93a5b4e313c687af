"""The best mixture for each number of clusters, under one kind of spread or none."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from flexlogit import limits
from flexlogit.engine import parallel
from flexlogit.engine.chunks import Chunks
from flexlogit.errors import FitError, LimitError
from flexlogit.fitting.terms import Penalty
from flexlogit.methods.cluster import bootstrap, inference, smoothing
from flexlogit.methods.cluster.inference import Appraisal
from flexlogit.methods.cluster.layout import Layout
from flexlogit.methods.cluster.search import Found, Search
from flexlogit.methods.cluster.spreads import Kind
from flexlogit.methods.cluster.units import Units

# Of the starts. It is not the user's seed, since no search can promise the highest maximum, and a
# result should not hang on an arbitrary number. `is_settled` says whether other starts would agree.
STREAM = 0
_AGREEMENT = 0.05  # Searches whose log-likelihoods are this close found the same fit.
_SECOND_LOOK = 3  # Searches.
_SETTLING_WORK = 1_500_000  # Searches times rows times parameters.


@dataclass
class Candidate:
    """The best mixture with one number of clusters."""

    found: Found
    appraisal: Appraisal
    loglik: float
    identified: bool
    scores: dict[str, float]
    searches: list[float]  # The maximum at which each independent search ended.
    looks: int  # 1 after one search, 2 after a few, and 3 after all that it will get.

    @property
    def agreeing(self) -> int:
        return sum(each > max(self.searches) - _AGREEMENT for each in self.searches)

    @property
    def is_settled(self) -> bool:
        """The more often searches end elsewhere, the more must agree on the best."""
        others = len(self.searches) - self.agreeing
        return self.k == 1 or self.agreeing >= 3 + min(others, 3)

    @property
    def rests_on_chance(self) -> bool:
        """Whether its highest maximum is one that is not credible."""
        return self.found.pool.chance > self.found.pool.best + _AGREEMENT

    def at_chance(self) -> Self:
        """With the figures of that maximum, marked."""
        rise = self.found.pool.chance - self.appraisal.value
        scores = {
            name: each - 2 * rise * (name != "bootstrap") for name, each in self.scores.items()
        }
        return replace(self, loglik=self.loglik + rise, identified=False, scores=scores)

    @property
    def df(self) -> float:
        return float(self.appraisal.freedom.sum())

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
        effort: float,
        is_exact: bool,
        curves: Sequence[Penalty] = (),
    ) -> None:
        """`curves` are the spans of columns whose penalties are to be chosen."""
        self.is_exact, self.curves = is_exact, curves
        self.search, self.effort = Search(chunks, layout, pooled), effort
        self.layout = layout
        self.constant = chunks.total(_constant, layout)
        self.capacity = inference.capacity(self.search.proposer.units, layout)
        self._candidates: list[Candidate] = []
        self._classical: Mixtures | None = None

    def with_spread(self, kind: Kind) -> Self:
        """Its searches also start from the classical mixtures."""
        other, layout = copy(self), replace(self.layout, spread=kind.spread)
        start = layout.with_spread(self[1].found.own[0], kind.start)
        other.layout, other.search = layout, self.search.with_spread(layout, start)
        other._candidates, other._classical = [], self
        # A spread of zero is a stationary point, from which no start would move.
        own = other[1].found.own[0]
        is_faint = np.abs(own[layout.spreading]) < 0.5 * kind.start
        own[layout.spreading] = np.where(is_faint, kind.start, own[layout.spreading])
        other.search = self.search.with_spread(layout, own)
        return other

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
        return self.fit(k)

    def fit(self, k: int, guide: Candidate | None = None) -> Candidate:
        """With a `guide`, which has k clusters and another spread, nothing more is searched for."""
        while (count := len(self._candidates)) < k:
            if count:
                found = self._search(count + 1, 0, guide if count + 1 == k else None)
            else:
                found = self.search.polish(self.search.single(), 1e-12)
            self._candidates.append(self._candidate(found, [found.pool.best]))
        return self._candidates[k - 1]

    def _search(self, k: int, number: int, guide: Candidate | None = None) -> Found:
        """Every other repeat starts from nothing, so that one wrong turn cannot lead them all."""
        smaller, rng = self[k - 1], parallel.generator(STREAM, k, 4, number)
        effort, hints = 0.0 if guide else self.effort * (0.5 if number else 1.0), None
        if (classical := self._classical) is not None:
            other = classical._search(k, number) if number else (guide or classical[k]).found
            tables = other.layout.unpack(other.pool.leaders(1 if guide else 2))
            hints = self.layout.with_spread(tables, self.search.pooled[self.layout.spreading] / 2)
        found = self.search.grow(smaller.found, rng, effort, hints, is_afresh=bool(number % 2))
        rise = found.pool.best - smaller.found.pool.best
        extra = found.layout.size - smaller.found.layout.size
        # The smoothing that follows would move a finer maximum anyway.
        tolerance = 1e-3 if self.curves else 1e-9 if rise > extra else 1e-5
        return self.search.polish(found, tolerance, has_prospects=rise > extra)

    def settle(self, k: int, is_chosen: bool = True) -> None:
        """Search again until enough searches agree, or the work allowed is done. A fit that is not
        chosen gets only a second look.
        """
        first = candidate = self[k]
        affordable = _SETTLING_WORK / (self.search.work * first.found.layout.size)
        most = (np.clip(affordable, 6, 18) if is_chosen else _SECOND_LOOK) * self.effort
        while not candidate.is_settled and len(candidate.searches) < most:
            found = self._search(k, len(candidate.searches))
            searches = [*candidate.searches, found.pool.best]
            found = replace(found, pool=candidate.found.pool.joined(found.pool))
            candidate = replace(candidate, found=found, searches=searches)
        if candidate.found.pool.best > first.found.pool.best + 1e-6:
            candidate = self._candidate(candidate.found, candidate.searches)
        if candidate.loglik > first.loglik + _AGREEMENT:  # Larger fits grew from a poorer one.
            del self._candidates[k:]
        self._candidates[k - 1] = replace(candidate, looks=2 + is_chosen)

    def score(self, k: int, criterion: str) -> float:
        return self[k].scores[criterion] if self[k].identified else np.inf

    def _candidate(self, found: Found, searches: list[float]) -> Candidate:
        layout, chunks = found.layout, self.search.chunks
        gains = layout.k == 1 or found.pool.best > self[layout.k - 1].found.pool.best + 1e-3
        appraisal = inference.appraise(
            chunks, *smoothing.smoothed(chunks, layout, found.point, self.curves)
        )
        if self.curves and layout.family.has_scale:  # With less smoothing a curve may hug its rows.
            gains = gains and self.search.is_credible(appraisal.layout, appraisal.point)
        identified = (layout.k == 1 and not layout.spread) or (
            gains and layout.size <= self.capacity and appraisal.is_regular
        )
        loglik, df = appraisal.value + self.constant, appraisal.freedom.sum()
        bic = -2 * loglik + df * np.log(self.search.units)
        scores = {
            "bic": bic,
            "aic": -2 * loglik + 2 * df,
            "icl": bic + 2 * appraisal.entropy,
        }
        return Candidate(
            found, appraisal, loglik, identified, scores, searches, 3 if layout.k == 1 else 1
        )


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
    mixtures: Mixtures, units: Units, ks: Sequence[int] | None, draws: int, seed: int
) -> tuple[list[int], int]:
    """Move up while k is rejected in favour of k + 1."""
    order = list(ks or range(1, limits.CLUSTERS + 1))
    tried, chosen = order[:1], order[0]
    for larger in order[1:]:
        if mixtures.obstacle(larger):
            break
        tried.append(larger)
        mixtures.settle(chosen)
        if not mixtures[larger].identified:
            break
        null = mixtures[chosen]
        null.scores["bootstrap"] = p_value = bootstrap.bootstrap_p_value(
            units, null.found, mixtures.search.pooled, seed, draws
        )
        if p_value > bootstrap.LEVEL:
            break
        chosen = larger
    return order if ks else tried, chosen
