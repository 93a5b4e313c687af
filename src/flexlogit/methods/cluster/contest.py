"""Choosing the number of clusters and their spread together."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from flexlogit.methods.cluster import distinct
from flexlogit.methods.cluster.layout import Spread
from flexlogit.methods.cluster.selection import Candidate, Mixtures
from flexlogit.methods.cluster.spreads import Kind
from flexlogit.methods.cluster.units import Units

_FEWEST_UNITS = 2.5  # Fewer are outliers, and no cluster.
_FEW_ROWS = 1_000
_WIDE = 2.5  # An SD on the link scale.
_CLOSE = 10.0  # In the criterion.


class Contest:
    """Each k is represented by its best kind of spread. If the contest `is_sceptical`, a k can be
    chosen only if its clusters are distinct.
    """

    def __init__(
        self, classical: Mixtures, kinds: Sequence[Kind], criterion: str, is_sceptical: bool
    ) -> None:
        self.classical, self.kinds = classical, kinds
        self.criterion, self.is_sceptical = criterion, is_sceptical
        self._mixtures = {Spread(): classical}
        self._entrants: dict[int, dict[Spread, Candidate]] = {}
        self._verdicts: dict[tuple[Callable[..., bool], int, float], bool] = {}

    def entrants(self, k: int) -> dict[Spread, Candidate]:
        if k not in self._entrants:
            self._entrants[k] = self._singles if k == 1 else self._grown(k)
        return self._entrants[k]

    @cached_property
    def _singles(self) -> dict[Spread, Candidate]:
        found = {Spread(): self.classical[1]}
        for kind in self.kinds:
            if all(not each or self._can_grow(each, found) for each in kind.simpler):
                self._mixtures[kind.spread] = self.classical.with_spread(kind)
                found[kind.spread] = self._mixtures[kind.spread][1]
        return found

    def _grown(self, k: int) -> dict[Spread, Candidate]:
        """The kind that was best with one cluster fewer is searched, and guides the others."""
        before, found = self.entrants(k - 1), {Spread(): self.classical[k]}
        for place, spread in enumerate(sorted(before, key=lambda each: self._score(before[each]))):
            if spread and self._improves(spread, before):
                is_guided = place or not self._can_grow(spread, before)
                guide = min(found.values(), key=self._score) if is_guided else None
                found[spread] = self._mixtures[spread].fit(k, guide)
        return found

    def _can_grow(self, spread: Spread, fits: dict[Spread, Candidate]) -> bool:
        """A very wide effect needs too many nodes for a search, or for a second effect."""
        if not self._improves(spread, fits):
            return False
        found = fits[spread].found
        widest = np.abs(found.layout.root(found.own[0])).max(initial=0.0)
        return found.layout.family.is_least_squares or bool(widest < _WIDE)

    def _improves(self, spread: Spread, fits: dict[Spread, Candidate]) -> bool:
        """By AIC. More clusters would leave less of any variance, but perhaps more of a skew."""
        (kind,) = (each for each in self.kinds if each.spread == spread)
        simpler = (fits[each].scores["aic"] for each in kind.simpler if each in fits)
        return spread in fits and fits[spread].scores["aic"] < min(simpler, default=np.inf)

    def _score(self, candidate: Candidate) -> float:
        return candidate.scores[self.criterion] if candidate.identified else np.inf

    def __getitem__(self, k: int) -> Candidate:
        return min(self.entrants(k).values(), key=self._score)

    def score(self, k: int) -> float:
        return self._score(self[k])

    @cached_property
    def _evidence(self) -> Units:
        return self.classical.search.evidence()

    def _verdict(self, test: Callable[..., bool], k: int) -> bool:
        appraisal = self[k].appraisal
        if (key := (test, k, appraisal.value)) not in self._verdicts:
            self._verdicts[key] = test(self._evidence, appraisal)
        return self._verdicts[key]

    def is_distinct(self, k: int) -> bool:
        fewest = self[k].appraisal.proportions.min() * self.classical.search.units
        is_large = self[k].identified and fewest > _FEWEST_UNITS
        return k == 1 or (is_large and self._verdict(distinct.are_distinct, k))

    def _choice(self, tried: Sequence[int]) -> int:
        ranked = sorted(tried, key=self.score)
        is_free = not self.is_sceptical or len(tried) == 1
        return next((k for k in ranked if is_free or self.is_distinct(k)), ranked[0])

    def run(self, ks: Sequence[int] | None, settles: bool = True) -> tuple[list[int], int]:
        """The numbers tried, and the one chosen. To settle that, close fits are searched again."""
        while True:
            tried = list(ks or self._upward())
            chosen = self[self._choice(tried)]
            close = (each for k in tried for each in self._contenders(k, chosen))
            candidate = next((each for each in close if each.looks < 2 + (each is chosen)), None)
            if candidate is None or not settles:
                return tried, chosen.k
            self._mixtures[candidate.found.layout.spread].settle(candidate.k, candidate is chosen)
            self._entrants.clear()

    def _upward(self) -> list[int]:
        tried = [1]
        while self.classical.obstacle(tried[-1] + 1) is None and self._goes_on(tried):
            tried.append(tried[-1] + 1)
        return tried

    def _goes_on(self, tried: list[int]) -> bool:
        """Evenly spaced clusters pass for one spread until nearly all of them are fitted."""
        k, chosen = tried[-1], self._choice(tried)
        if k == chosen or not self.is_sceptical:
            return k == chosen
        last, own = (self.classical.score(each, self.criterion) for each in (k - 1, k))
        improves = own < last or self.score(k) < self.score(k - 1)
        if not improves:
            return False
        if k == chosen + 1:  # Random effects in many rows are worth fitting only on some sign.
            is_cheap = (
                not self[k].found.layout.spread.effects or self.classical.search.rows < _FEW_ROWS
            )
            if (
                is_cheap
                or self.classical.score(k + 1, self.criterion) < self.score(chosen) + _CLOSE
            ):
                return True
        return self[k].identified and self._verdict(distinct.are_bumpy, k)

    def _contenders(self, k: int, chosen: Candidate) -> list[Candidate]:
        """Those that a better search could put first. A larger one needs half of its penalty."""
        rivals, bar = self.entrants(k).values(), self._score(chosen)
        if k == chosen.k:
            return [
                each
                for each in rivals
                if each is chosen or (self._score(each) < bar + _CLOSE and each.df < chosen.df)
            ]
        best = min(rivals, key=lambda each: each.scores[self.criterion])
        price = np.log(self.classical.search.units) * max(best.df - chosen.df, 0) / 2
        is_close = best.scores[self.criterion] < bar + (_CLOSE if k < chosen.k else price)
        if self.is_sceptical and (
            k > chosen.k + 1 or (best.found.layout.spread.effects and not self.is_distinct(k))
        ):
            return []
        return [best] * bool(is_close)
