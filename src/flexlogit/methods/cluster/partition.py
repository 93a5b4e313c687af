"""Criterion LG-C (Qian, Rao, Wu and Shao): hard partitions with a regression in each part."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from flexlogit import limits, progress
from flexlogit.engine import parallel
from flexlogit.engine.chunks import Chunks
from flexlogit.methods.cluster import mixture, selection
from flexlogit.methods.cluster.selection import Mixtures
from flexlogit.methods.cluster.starts import Proposer
from flexlogit.methods.cluster.units import Units

_ROUND_WORK = 60_000  # Partitions times rows in one batch.
_BETTER = 1e-6


def published_penalty(k: int, n: float, p: int, lam: float, a_n: float | None) -> float:
    """q(k) A_n, with A_n as printed in the paper unless it is given."""
    return 3 * k * (p + 3) * (math.log(n) ** lam / lam - 1 if a_n is None else a_n)


@dataclass(frozen=True)
class Partition:
    labels: np.ndarray
    own: np.ndarray  # Each part's parameters.
    value: float  # Minus the summed loss: the log-likelihood without its constants.
    starts: int = 1
    at_best: int = 1


class PartitionSearch:
    """Alternates fitting and reassigning from varied starts, then tries exchanges of units."""

    def __init__(self, units: Units, proposer: Proposer, min_size: int) -> None:
        self.units, self.proposer, self.min_size = units, proposer, min_size
        self.layout = replace(proposer.layout, membership=0)
        self.pooled = proposer.pooled[: self.layout.lead]

    def single(self) -> Partition:
        return self._best(np.zeros((1, len(self.units)), dtype=np.int8), self.pooled[None, None])

    def grow(self, smaller: Partition, hint: np.ndarray, rng: np.random.Generator) -> Partition:
        """The best partition with one more part. `hint` is the mixture's solution."""
        k, lead = len(smaller.own) + 1, self.layout.lead
        affordable = _ROUND_WORK / self.units.rows
        count = int(np.clip(affordable / 4, 2, 24))
        patience = int(np.clip(affordable / 200, 1, 4))
        best, base, idle = None, smaller.own, 0
        values: list[float] = []
        while idle < patience:
            progress.report(f"Searching partitions into {k}", len(values))
            starts = [self.proposer.fresh(rng, k, count)[..., :lead]]
            if best is None:
                starts.append(hint[None, :, :lead])
            else:  # Merge a part into the others, to split or add one elsewhere.
                base = np.delete(best.own, rng.integers(k), axis=0)
                starts.append(
                    self.proposer.exchange(rng, self._padded(best.own), count)[..., :lead]
                )
            starts.append(
                self.proposer.split(rng, self._padded(base), np.arange(count) % (k - 1))[..., :lead]
            )
            starts.append(self.proposer.insert(rng, self._padded(base), count)[..., :lead])
            labels, own, reached = self._alternate(np.concatenate(starts))
            values += list(reached)
            distinct = np.unique(np.round(-reached, 5), return_index=True)[1]
            idle += 1
            for run in distinct[: int(np.clip(affordable / 500, 1, 8))]:
                found = self._exchange(Partition(labels[run], own[run], reached[run]))
                if best is None or found.value > best.value + _BETTER:
                    best, idle = found, 0
            if affordable < 10:
                break
        assert best is not None
        at_best = max(1, int(np.sum(np.array(values) > best.value - 0.01)))
        return replace(best, starts=len(values), at_best=at_best)

    def _padded(self, own: np.ndarray) -> np.ndarray:
        return np.pad(own, ((0, 0), (0, self.proposer.layout.membership)))

    def _sizes(self, labels: np.ndarray, k: int) -> np.ndarray:
        return np.stack([(labels == part) @ self.units.sizes for part in range(k)], axis=-1)

    def _fit(
        self, labels: np.ndarray, own: np.ndarray, steps: int = 100
    ) -> tuple[np.ndarray, np.ndarray]:
        layout = self.layout.with_k(own.shape[1])
        if layout.family.can_separate:  # A separated part's fit is a hopeless start for other rows.
            is_far = np.abs(own - self.pooled).max(axis=2, keepdims=True) > 12
            own = np.where(is_far, self.pooled, own)
        chunks = Chunks([self.units])
        ascent = mixture.climb(
            chunks, layout, layout.pack(own), labels=labels, tolerance=1e-9, max_steps=steps
        )
        own = layout.unpack(ascent.points)
        allowed = (self._sizes(labels, layout.k) >= self.min_size).all(axis=1)
        if layout.family.has_scale:
            allowed &= (own[..., -1] > self.pooled[-1] + np.log(1e-6)).all(axis=1)
        return own, np.where(allowed, ascent.reached.value, -np.inf)

    def _best(self, labels: np.ndarray, own: np.ndarray) -> Partition:
        own, values = self._fit(labels, own)
        run = int(np.argmax(values))
        return Partition(labels[run], own[run], float(values[run]))

    def _logliks(self, own: np.ndarray) -> np.ndarray:
        layout = self.layout.with_k(own.shape[1])
        return mixture.log_joints(self.units, layout, layout.pack(own))

    def _assign(self, own: np.ndarray) -> np.ndarray:
        """Each unit to the part that fits it best; parts left too small take the cheapest ones."""
        logliks, k = self._logliks(own), own.shape[1]
        labels = logliks.argmax(axis=1).astype(np.int8)
        all_sizes = self._sizes(labels, k)
        for run, part in zip(*np.nonzero(all_sizes < self.min_size), strict=True):
            sizes, current = all_sizes[run], labels[run]
            for unit in np.argsort(logliks[run].max(axis=0) - logliks[run, part], kind="stable"):
                size = self.units.sizes[unit]
                if current[unit] != part and sizes[current[unit]] - size >= self.min_size:
                    sizes[current[unit]] -= size
                    sizes[part] += size
                    current[unit] = part
                if sizes[part] >= self.min_size:
                    break
        return labels

    def _alternate(self, own: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        labels = self._assign(own)
        values, moving = np.full(len(own), -np.inf), np.arange(len(own))
        for number in range(200):
            own[moving], reached = self._fit(labels[moving], own[moving], steps=3)
            rising = reached > values[moving] + _BETTER
            values[moving] = reached
            if number >= 6:  # Only the leaders earn a long run.
                rising &= reached >= np.sort(values)[-max(2, len(own) // 4)]
            moving = moving[rising]
            if not moving.size:
                break
            labels[moving] = self._assign(own[moving])
        own, values = self._fit(labels, own)
        return labels, own, values

    def _exchange(self, best: Partition) -> Partition:
        """Refit exactly after each of the most promising moves and swaps, while any helps."""
        count = int(np.clip(_ROUND_WORK / self.units.rows, 4, 300))
        units = np.arange(len(self.units))
        for _ in range(100):
            logliks = self._logliks(best.own[None])[0]
            losses = logliks[best.labels, units] - logliks
            losses[best.labels, units] = np.inf
            possible = losses.size - units.size
            cheapest = np.argsort(losses, axis=None, kind="stable")[: min(count, possible)]
            moves = list(zip(*np.unravel_index(cheapest, losses.shape), strict=True))
            pairs = [
                (a, b) for a, b in combinations(moves[:30], 2) if a[1] != b[1] and a[0] != b[0]
            ]
            pairs.sort(key=lambda pair: losses[pair[0]] + losses[pair[1]])
            changes = [(move,) for move in moves] + pairs[:count]
            labels = np.tile(best.labels, (len(changes) + 1, 1))
            for row, change in zip(labels, changes, strict=False):
                for part, unit in change:
                    row[unit] = part
            labels[-1] = self._assign(best.own[None])[0]
            found = self._best(labels, np.tile(best.own, (len(labels), 1, 1)))
            if not found.value > best.value + _BETTER:
                break
            best = found
        return best


class BestPartitions:
    """The best hard partition for each k, and its criterion D_n."""

    def __init__(
        self, mixtures: Mixtures, units: Units, min_size: int, penalty: Callable[[int], float]
    ) -> None:
        self.mixtures, self.penalty = mixtures, penalty
        self.search = PartitionSearch(units, mixtures.search.proposer, min_size)
        self._partitions = [self.search.single()]

    def has_room(self, k: int) -> bool:
        units = self.search.units
        return (
            k <= min(len(units), limits.CLUSTERS) and k * self.search.min_size <= units.sizes.sum()
        )

    def __getitem__(self, k: int) -> Partition:
        while (size := len(self._partitions)) < k:
            rng = parallel.generator(selection.STREAM, size + 1, 3)
            hint = self.mixtures[size + 1].found.own
            self._partitions.append(self.search.grow(self._partitions[-1], hint, rng))
        return self._partitions[k - 1]

    def criterion(self, k: int) -> float:
        return self.penalty(k) - self[k].value
