"""Where a mixture's parameters lie in the vector that the solver moves."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from flexlogit.engine.rowmath import packed
from flexlogit.families import Family

# The precision of a normal prior on the errors' skew and tails, which could otherwise run off.
_SHAPE_PENALTY = 0.5


@dataclass(frozen=True)
class Spread:
    """Continuous variation within clusters. Its parameters are the same in all of them."""

    errors: bool = False  # Whether the family gives way to its over-dispersed or heavy-tailed form.
    # For each random effect of a group, the combination of the columns of x that it multiplies.
    effects: tuple[tuple[float, ...], ...] = ()

    def __bool__(self) -> bool:
        return self.errors or bool(self.effects)


@dataclass(frozen=True)
class Layout:
    """Own parameters are a table with a row for each cluster: the coefficients, the family's extra
    parameters, the Cholesky factor of any random effects, and the membership coefficients.
    """

    plain_family: Family
    shared: tuple[bool, ...]  # For each column of x.
    membership: int  # Columns of z; none for a hard partition.
    k: int = 1
    # On each column's coefficient: one row for all clusters, or a row for each.
    penalties: tuple[tuple[float, ...], ...] = ()
    spread: Spread = Spread()

    @cached_property
    def family(self) -> Family:
        plain = self.plain_family
        name = str(plain.distribution.overdispersed)
        return replace(plain, name=name) if self.spread.errors else plain

    @property
    def columns(self) -> int:
        return len(self.shared)

    @cached_property
    def extras(self) -> slice:
        return slice(self.columns, self.columns + self.family.extra_count)

    @cached_property
    def lead(self) -> int:
        """Own parameters before the membership coefficients."""
        terms = len(self.spread.effects)
        return self.extras.stop + terms * (terms + 1) // 2

    @cached_property
    def spreading(self) -> slice:
        """The spread's own parameters. At zero, the mixture is the classical one."""
        return slice(self.columns + self.plain_family.extra_count, self.lead)

    @cached_property
    def varying(self) -> np.ndarray:
        return np.flatnonzero(~np.array(self.shared))

    @cached_property
    def slots(self) -> np.ndarray:
        names = np.arange(self.k * (self.lead + self.membership)).reshape(self.k, -1)
        names[:, np.flatnonzero(self.shared)] = np.flatnonzero(self.shared)
        names[:, self.spreading] = names[0, self.spreading]
        names[0, self.lead :] = -1
        slots = np.unique(names, return_inverse=True)[1].reshape(names.shape)
        return slots - (self.membership > 0)

    @cached_property
    def membership_slots(self) -> np.ndarray:
        return np.ascontiguousarray(self.slots[:, self.lead :])

    def slots_of(self, columns: np.ndarray) -> np.ndarray:
        """Without the coefficients of the other columns of x."""
        if columns.size == self.columns:
            return self.slots
        return np.hstack([self.slots.take(columns, axis=1), self.slots[:, self.columns :]])

    @cached_property
    def size(self) -> int:
        common = sum(self.shared) + self.lead - self.spreading.start
        return common + self.k * (self.lead - common) + (self.k - 1) * self.membership

    @cached_property
    def penalty(self) -> np.ndarray:
        """On each parameter."""
        found = np.zeros(self.size)
        if self.penalties:
            found[self.slots[:, : self.columns]] = self.penalties
        if self.spread.errors and self.family.has_scale:
            found[self.slots[0, self.spreading.start : self.extras.stop]] = _SHAPE_PENALTY
        return found

    def families(self, point: np.ndarray) -> list[Family]:
        """Each cluster's."""
        return list(map(self.family.with_extras, self.unpack(point)[:, self.extras]))

    def root(self, own: np.ndarray) -> np.ndarray:
        """L, where the random effects have the covariance LL′, from one cluster's parameters."""
        root = np.zeros((len(self.spread.effects),) * 2)
        root[self.triangle] = own[self.extras.stop : self.lead]
        return root

    @cached_property
    def triangle(self) -> np.ndarray:
        return np.tri(len(self.spread.effects), dtype=bool)

    def with_k(self, k: int) -> Self:
        return self if k == self.k else replace(self, k=k)

    def with_spread(self, own: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Own parameters under another spread or none, with these values for this one."""
        given = np.broadcast_to(values, (*own.shape[:-1], values.shape[-1]))
        membership = own[..., own.shape[-1] - self.membership :]
        return np.concatenate([own[..., : self.spreading.start], given, membership], axis=-1)

    def unpack(self, points: np.ndarray) -> np.ndarray:
        return np.where(self.slots >= 0, points[..., self.slots], 0.0)

    def pack(self, own: np.ndarray) -> np.ndarray:
        own = own.copy()
        own[..., self.lead :] -= own[..., :1, self.lead :].copy()
        points = np.zeros((*own.shape[:-2], self.size + 1))
        points[..., self.slots] = own
        return packed(points[..., :-1])
