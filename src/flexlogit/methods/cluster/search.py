"""Searching for the highest likelihood with k clusters, given the best fits with k - 1.

Many starts are raced on a sample of the data; the leaders go on to larger samples, where fresh
splits join them, and last to all of it.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from flexlogit import progress
from flexlogit.engine.chunks import Chunks
from flexlogit.engine.newton import Ascent
from flexlogit.methods.cluster import mixture
from flexlogit.methods.cluster.mixture import Layout
from flexlogit.methods.cluster.starts import Proposer
from flexlogit.methods.cluster.subsamples import MOST_SAMPLED_ROWS, nested_subsamples
from flexlogit.methods.cluster.units import Units

SAME_FIT = 0.01  # Log-likelihoods this close count as the same maximum.
_FIRST_SAMPLE_ROWS = 1_500
_CLEAR_GAP = 50.0  # In a sample's log-likelihood: five standard deviations of such a gap.
_ROUND_WORK = 70_000  # Starts times rows times clusters in one round.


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
    starts: int
    at_best: int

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
        self.rows, units, self.units, self.observations = chunks.total(_extent)
        # A sample needs enough rows for the columns, and enough units for the clusters.
        wanted = max(_FIRST_SAMPLE_ROWS, 100 * layout.varying.size, 15 * layout.columns)
        wanted = max(wanted, 150 * self.rows / units)
        self.subsamples, sample = nested_subsamples(chunks, self.rows, wanted)
        self.proposer = Proposer(sample, layout, pooled)

    def single(self) -> Found:
        start = self.layout.pack(self.pooled[None, None])
        ascent = mixture.climb(self.chunks, self.layout, start)
        return Found(self.layout, Pool(ascent.points, ascent.reached.value, 1), 1, 1)

    def grow(self, smaller: Found, rng: np.random.Generator, effort: float = 1.0) -> Found:
        """The best fits with one more cluster. `effort` scales the number of starts."""
        layout = smaller.layout.with_k(smaller.layout.k + 1)
        first = self._explore(smaller, layout, rng, effort)
        pool, at_best = first, first.at_best
        for stage in range(1, len(self.subsamples)):
            progress.report(f"Refining {layout.k} clusters", stage, len(self.subsamples))
            starts, long = self._carried_on(pool, smaller, stage, rng), 15 if self._is_large else 60
            pool = self._race(
                self.subsamples[stage].chunks, layout, starts, short=4, kept=2, long=long
            )
        # Failing all else, a cluster and its copy fit as well as the smaller model did.
        if pool.best < smaller.pool.best:
            copied = np.concatenate([smaller.own, smaller.own[:1]])
            copied[[0, -1], layout.lead] -= np.log(2)
            pool = pool.joined(Pool(layout.pack(copied[None]), smaller.pool.values[:1], 0))
        return Found(layout, pool, first.starts, at_best)

    @property
    def _is_large(self) -> bool:
        return bool(self.rows > MOST_SAMPLED_ROWS)

    def polish(self, found: Found, tolerance: float, has_prospects: bool = True) -> Found:
        """A surplus cluster creeps along a ridge, which on many rows is not worth following far."""
        steps = 200 if has_prospects or not self._is_large else 10
        ascent = mixture.climb(
            self.chunks, found.layout, found.point[None], tolerance=tolerance, max_steps=steps
        )
        if not self._judged(found.layout, ascent)[1][0]:
            return found
        pool = Pool(ascent.points, ascent.reached.value, 0).joined(found.pool)
        return Found(found.layout, pool, found.starts, found.at_best)

    def _carried_on(
        self, pool: Pool, smaller: Found, stage: int, rng: np.random.Generator
    ) -> np.ndarray:
        """The starts for a stage, from the fits on the one below."""
        layout = smaller.layout.with_k(smaller.layout.k + 1)
        if stage == 1:
            leaders, is_settled = pool.leaders(4), False
        else:
            below = self.subsamples[stage - 1]
            clear = _CLEAR_GAP * self.observations / below.rows  # A sampled row counts for many.
            before = mixture.climb(below.chunks, smaller.layout, smaller.point[None], max_steps=0)
            leaders = pool.leaders(2, within=clear)
            is_settled = pool.best > before.reached.value[0] + clear * (2 + layout.size / 10)
        if is_settled:
            return leaders
        # Clusters too close to show in a sample appear as splits of a larger one's fit.
        splits = self.proposer.split(rng, smaller.own, np.arange(layout.k - 1))
        return np.concatenate([leaders, layout.pack(splits)])

    def _explore(
        self, smaller: Found, layout: Layout, rng: np.random.Generator, effort: float
    ) -> Pool:
        """Rounds of starts, until several in a row bring nothing better."""
        proposer, k = self.proposer, layout.k
        affordable = _ROUND_WORK / (proposer.units.rows * k)
        usual = np.clip(affordable, 12 if layout.size <= 100 else 8, 48)
        count = int(min(effort * usual, mixture.largest_batch(layout)))
        patience = int(np.clip(affordable / 24, 1, 4) * min(effort, 2))  # 0 means a single round.
        quarter = max(1, count // 4)
        pool, idle = Pool.empty(layout), -1
        bases = smaller.layout.unpack(smaller.pool.leaders(2))
        for number in range(4 * patience + 1):
            progress.report(f"Searching for {k} clusters", number)
            starts = [proposer.fresh(rng, k, quarter)]
            if number and len(pool.points):
                leaders = layout.unpack(pool.leaders(3))
                leader = leaders[(number - 1) % len(leaders) if idle else 0]
                starts.append(proposer.exchange(rng, leader, quarter))
                bases = np.array([np.delete(leader, c, axis=0) for c in rng.permutation(k)[:2]])
            else:
                starts.append(proposer.split(rng, bases[0], np.arange(quarter) % (k - 1)))
            starts.append(proposer.insert(rng, bases[0], quarter))
            starts.append(proposer.split(rng, bases[-1], (k - 2 - np.arange(quarter)) % (k - 1)))
            points = layout.pack(np.concatenate(starts))
            raced = self._race(self.subsamples[0].chunks, layout, points, short=8, kept=quarter + 1)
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
        """A few steps from every start, and many more from the best."""
        sprint = mixture.climb(chunks, layout, starts, tolerance=1e-4, max_steps=short, damping=0.3)
        values, credible = self._judged(layout, sprint)
        promise = values + 0.5 * np.minimum((sprint.steps * sprint.reached.gradient).sum(axis=1), 4)
        running = np.flatnonzero(~sprint.converged & np.isfinite(promise))
        chosen = running[np.lexsort((-np.round(promise[running], 6), ~credible[running]))[:kept]]
        points, finished = sprint.points, sprint.converged
        if chosen.size:
            rest = mixture.climb(
                chunks, layout, points[chosen], tolerance=1e-4, max_steps=long, damping=0.02
            )
            points[chosen], finished[chosen] = rest.points, True
            values[chosen], credible[chosen] = self._judged(layout, rest)
        chance = float(values[finished & ~credible].max(initial=-np.inf))
        finished &= credible
        return Pool.empty(layout).joined(
            Pool(points[finished], values[finished], len(starts), chance)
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
        collapsed = log_sigma < self.pooled[layout.columns] + np.log(1e-6)
        values = np.where(((sizes < columns + 3.5) | collapsed).any(axis=1), -np.inf, values)
        narrowness = (sizes * log_sigma).sum(axis=1, keepdims=True) / self.observations - log_sigma
        credible = (sizes >= (columns + 1) * (1 + 1.5 * narrowness)).all(axis=1)
        return values, credible & np.isfinite(values)
