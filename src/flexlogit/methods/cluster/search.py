"""Searching for the highest likelihood with k clusters, given the best fits with k - 1.

Many starts are raced on a sample of the data; the leaders go on to larger samples, where fresh
splits join them, and last to all of it.
"""

from copy import copy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import special

from flexlogit import progress
from flexlogit.engine.chunks import Chunks
from flexlogit.engine.newton import Ascent
from flexlogit.methods.cluster import mixture
from flexlogit.methods.cluster.layout import Layout
from flexlogit.methods.cluster.starts import Proposer
from flexlogit.methods.cluster.subsamples import MOST_SAMPLED_ROWS, fetched, nested_subsamples
from flexlogit.methods.cluster.units import Units

SAME_FIT = 0.01  # Log-likelihoods this close count as the same maximum.
_FIRST_SAMPLE_ROWS = 1_500
_CLEAR_GAP = 50.0  # In a sample's log-likelihood: five standard deviations of such a gap.
_ROUND_WORK = 70_000  # Starts times rows times clusters in one round.
_LAP = 12  # Steps between two looks at a race.
_EVIDENCE_ROWS, _EVIDENCE_UNITS = 20_000, 300


@dataclass(frozen=True)
class Pool:
    """Local maxima from many starts, the highest first."""

    points: np.ndarray
    values: np.ndarray
    starts: int
    chance: float = -np.inf  # The highest maximum set aside as a chance alignment of a few rows.

    def joined(self, other: Self) -> Self:
        values = np.append(self.values, other.values)
        order = np.argsort(-np.round(values, 6), kind="stable")
        points = np.concatenate([self.points, other.points])
        chance = max(self.chance, other.chance)
        return type(self)(points[order], values[order], self.starts + other.starts, chance)

    @property
    def best(self) -> float:
        return float(self.values.max(initial=-np.inf))

    @property
    def at_best(self) -> int:
        return int((self.values > self.best - SAME_FIT).sum())

    def leaders(self, count: int, within: float = np.inf) -> np.ndarray:
        """The best points that are different maxima, and no further than `within` behind."""
        is_new = np.diff(self.values, prepend=np.inf) < -SAME_FIT
        return self.points[is_new & (self.values >= self.best - within)][:count]

    @classmethod
    def empty(cls, layout: Layout) -> Self:
        return cls(np.zeros((0, layout.size)), np.zeros(0), 0)


@dataclass(frozen=True)
class Found:
    layout: Layout
    pool: Pool  # On all the data.

    @property
    def point(self) -> np.ndarray:
        return self.pool.points[0]

    @property
    def own(self) -> np.ndarray:
        return self.layout.unpack(self.point)


def _extent(units: Units) -> np.ndarray:
    return np.array([units.rows, len(units), units.counts.sum(), units.counts @ units.sizes])


class Search:
    def __init__(self, chunks: Chunks[Units], layout: Layout, pooled: np.ndarray) -> None:
        """`pooled` holds the own parameters of the single regression."""
        self.chunks, self.layout, self.pooled = chunks, layout, pooled
        self.rows, self.distinct, self.units, self.observations = chunks.total(_extent)
        # A sample needs enough rows for the columns, and enough units for the clusters.
        wanted = max(_FIRST_SAMPLE_ROWS, 100 * layout.varying.size, 15 * layout.columns)
        wanted = max(wanted, 150 * self.rows / self.distinct)
        self.subsamples, sample = nested_subsamples(chunks, self.rows, wanted)
        self.proposer = Proposer(sample, layout, pooled)
        if layout.family.has_scale:
            # Rounding alone leaves an SD of 0.29 steps. A narrower cluster is a heap of ties.
            y = np.unique(sample.outcome.y)
            step = np.diff(np.log(y) if layout.family.distribution.means[0] == 0 else y)
            self.narrowest = max(
                np.log(0.25 * step.min(initial=np.inf)), pooled[layout.columns] + np.log(1e-6)
            )

    def with_spread(self, layout: Layout, pooled: np.ndarray) -> Self:
        """On the same samples."""
        other = copy(self)
        other.layout, other.pooled = layout, pooled
        other.proposer = Proposer(self.proposer.units, layout, pooled)
        return other

    def evidence(self) -> Units:
        """All the units, or enough of them to show the shape of their distribution."""
        return fetched(
            self.chunks, max(_EVIDENCE_ROWS / self.rows, _EVIDENCE_UNITS / self.distinct)
        )

    @property
    def work(self) -> float:
        """Of one pass over the first sample for one cluster, in rows of a classical mixture."""
        layout, rows = self.layout, self.proposer.units.rows
        spread, family = layout.spread, layout.family
        if spread.effects:
            return (rows + 1_000) * 10 * 3 ** (len(spread.effects) + spread.errors)
        return (
            rows
            * (12 if spread.errors else 1 if family.is_canonical else 4)
            * max(layout.columns / 6, 1)
        )

    def single(self) -> Found:
        points, is_plain = self.layout.pack(self.pooled[None, None]), not self.layout.spread
        options: dict[str, Any] = {} if is_plain else {"damping": 0.1, "max_steps": 25}
        for sample in self.subsamples[-1:] if is_plain else self.subsamples:
            ascent = mixture.climb(sample.chunks, self.layout, points, **options)
            points = ascent.points
        return Found(self.layout, Pool(points, ascent.reached.value, 1))

    def grow(
        self,
        smaller: Found,
        rng: np.random.Generator,
        effort: float = 1.0,
        hints: np.ndarray | None = None,
        is_afresh: bool = False,
    ) -> Found:
        """The best fits with one more cluster. `effort` scales the number of starts, and `hints`
        are further ones. A search that `is_afresh` does not build on the smaller fit.
        """
        layout = smaller.layout.with_k(smaller.layout.k + 1)
        pool = self._explore(None if is_afresh else smaller, layout, rng, effort, hints)
        for stage in range(1, len(self.subsamples)):
            progress.report(f"Refining {layout.k} clusters", stage, len(self.subsamples))
            starts = self._carried_on(pool, smaller, stage, rng)
            long = 15 if self._is_large else 24 if layout.spread else 60
            pool = self._race(
                self.subsamples[stage].chunks, layout, starts, short=4, kept=2, long=long
            )
        # Failing all else, a cluster and its copy fit as well as the smaller model did.
        if pool.best < smaller.pool.best:
            copied = np.concatenate([smaller.own, smaller.own[:1]])
            copied[[0, -1], layout.lead] -= np.log(2)
            pool = pool.joined(Pool(layout.pack(copied[None]), smaller.pool.values[:1], 0))
        return Found(layout, pool)

    @property
    def _is_large(self) -> bool:
        return bool(self.rows > MOST_SAMPLED_ROWS)

    def polish(self, found: Found, tolerance: float, has_prospects: bool = True) -> Found:
        """A surplus cluster creeps along a ridge, which on many rows is not worth following far."""
        steps = 200 if has_prospects else 10 if self._is_large else 60
        steps = min(steps, 25) if found.layout.spread or found.layout.penalties else steps
        ascent = mixture.climb(
            self.chunks, found.layout, found.point[None], tolerance=tolerance, max_steps=steps
        )
        if not self._judged(found.layout, ascent)[1][0]:
            return found
        pool = Pool(ascent.points, ascent.reached.value, 0).joined(found.pool)
        return Found(found.layout, pool)

    def _carried_on(
        self, pool: Pool, smaller: Found, stage: int, rng: np.random.Generator
    ) -> np.ndarray:
        """The starts for a stage, from the fits on the one below."""
        layout = smaller.layout.with_k(smaller.layout.k + 1)
        if stage == 1:
            leaders, is_settled = pool.leaders(1 if layout.spread else 4), False
        else:
            below = self.subsamples[stage - 1]
            clear = _CLEAR_GAP * self.observations / below.rows  # A sampled row counts for many.
            before = mixture.climb(below.chunks, smaller.layout, smaller.point[None], max_steps=0)
            leaders = pool.leaders(2, within=clear)
            is_settled = pool.best > before.reached.value[0] + clear * (2 + layout.size / 10)
        if is_settled or (layout.spread and len(leaders)):
            return leaders
        # Clusters too close to show in a sample appear as splits of a larger one's fit.
        splits = self.proposer.split(rng, smaller.own, np.arange(layout.k - 1))
        return np.concatenate([leaders, layout.pack(splits)])

    def _explore(
        self,
        smaller: Found | None,
        layout: Layout,
        rng: np.random.Generator,
        effort: float,
        hints: np.ndarray | None,
    ) -> Pool:
        """Rounds of starts, until several in a row bring nothing better."""
        proposer, k, chunks = self.proposer, layout.k, self.subsamples[0].chunks
        # Few rows have many maxima, and many rows make starts on a sample cheap beside the rest.
        affordable = (
            _ROUND_WORK / (self.work * k) * min(max(250 / self.rows, self.rows / 20_000), 1)
        )
        usual = np.clip(affordable, 4 if layout.spread else 8, 48)
        count = int(min(effort * usual, mixture.largest_batch(layout)))
        patience = int(
            np.clip(affordable / 24, not layout.spread and affordable > 12, 4) * min(effort, 2)
        )
        quarter, pool, idle = max(int(effort > 0), count // 4), Pool.empty(layout), 0
        bases = None if smaller is None else smaller.layout.unpack(smaller.pool.leaders(2))
        for number in range(4 * patience + 1):  # With no patience, a single round.
            progress.report(f"Searching for {k} clusters", number)
            starts = [] if number or hints is None else [hints]
            leader = None
            if len(pool.points):
                leaders = layout.unpack(pool.leaders(3))
                leader = leaders[(number - 1) % len(leaders) if idle else 0]
                bases = np.array([np.delete(leader, c, axis=0) for c in rng.permutation(k)[:2]])
            if quarter:
                starts.append(proposer.varied(rng, k, quarter, bases, leader))
            points = layout.pack(np.concatenate(starts))
            raced = self._race(chunks, layout, points, short=8, kept=quarter + 1)
            idle = 0 if raced.best > pool.best + SAME_FIT or not number else idle + 1
            pool = pool.joined(raced)
            if idle >= patience or (patience < 2 and pool.at_best >= 0.75 * pool.starts):
                break
        return pool

    def _race(
        self,
        chunks: Chunks[Units],
        layout: Layout,
        starts: np.ndarray,
        short: int,
        kept: int,
        long: int = 60,
    ) -> Pool:
        """A few steps from every start, and more from the best for as long as they could win."""
        points, values = starts.copy(), np.full(len(starts), -np.inf)
        finished, credible = np.zeros((2, len(starts)), dtype=bool)
        running, left = np.arange(len(starts)), long
        while running.size:
            is_first, steps = bool(short), short or min(left, _LAP)
            ascent = mixture.climb(
                chunks, layout, points[running], tolerance=1e-4, max_steps=steps,
                damping=0.3 if is_first else 0.02,
            )  # fmt: skip
            rise = 0.0 if is_first else ascent.reached.value - values[running]
            points[running], left, short = ascent.points, left - steps * (not is_first), 0
            values[running], credible[running] = self._judged(layout, ascent)
            finished[running] = ascent.converged | (not is_first)
            going = ~ascent.converged & np.isfinite(values[running])
            if is_first:
                promise = 0.5 * np.minimum((ascent.steps * ascent.reached.gradient).sum(axis=1), 4)
                order = np.lexsort((-np.round(values + promise, 6), ~credible))
                running = order[going[order]][:kept]
            else:
                leader = values[credible].max(initial=-np.inf)
                going &= (values[running] + 3 * rise > leader) & (rise > SAME_FIT / 10)
                running = running[going & (left > 0)]
        chance = float(values[finished & ~credible].max(initial=-np.inf))
        finished &= credible
        return Pool.empty(layout).joined(
            Pool(points[finished], values[finished], len(starts), chance)
        )

    def is_credible(self, layout: Layout, point: np.ndarray) -> bool:
        return bool(
            self._judged(layout, mixture.climb(self.chunks, layout, point[None], max_steps=0))[1][0]
        )

    def _judged(self, layout: Layout, ascent: Ascent) -> tuple[np.ndarray, np.ndarray]:
        """Each point's value, or -inf if it is degenerate; and whether it is credible.

        Measurements that a cluster hugs make the likelihood as high as one likes. Short
        of that, some rows always line up by chance, and the narrower a cluster the more rows it
        needs to be believed.
        """
        values = ascent.reached.value
        if not layout.family.has_scale or layout.k == 1:
            return values, np.isfinite(values)
        slots, columns = layout.slots[:, layout.columns], layout.varying.size
        log_sigma, sizes = ascent.points[:, slots], ascent.reached.metric[:, slots, slots] / 2
        collapsed = log_sigma < self.narrowest
        values = np.where(((sizes < columns + 3.5) | collapsed).any(axis=1), -np.inf, values)
        narrowness = (sizes * log_sigma).sum(axis=1, keepdims=True) / self.observations - log_sigma
        # A narrow cluster also bends the shared terms toward its own rows.
        sway = special.softmax(np.log(sizes + 1e-9) - 2 * log_sigma, axis=1)
        decided = columns + (layout.columns - columns) * sway * (narrowness > 0)
        copies = self.observations / self.rows  # Of a row. They line up for nothing.
        credible = (sizes >= (decided + 1) * (1 + 1.5 * narrowness * min(max(copies, 1), 3))).all(
            axis=1
        )
        return values, credible & np.isfinite(values)
