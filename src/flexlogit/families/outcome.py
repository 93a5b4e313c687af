"""The response of some rows, and what comes with it."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import numpy as np

from flexlogit.engine.rowmath import BLOCK, packed

_DEFAULTS = {"trials": 1.0, "offset": 0.0, "counts": 1.0, "weights": 1.0}


@dataclass(frozen=True)
class Outcome:
    """Every array has one value per row."""

    y: np.ndarray
    trials: np.ndarray
    offset: np.ndarray
    counts: np.ndarray  # How many times each row occurs.
    weights: np.ndarray  # Multiply a row's log-likelihood, but leave it one row.

    def __len__(self) -> int:
        return len(self.y)

    @cached_property
    def has_offset(self) -> bool:
        return bool(_stored(self.offset).any())

    @cached_property
    def has_counts(self) -> bool:
        return bool((_stored(self.counts) != 1).any())

    @cached_property
    def has_weights(self) -> bool:
        return bool((_stored(self.weights) != 1).any())

    @property
    def shares(self) -> np.ndarray:
        """What each row counts for in a sum."""
        return self.counts * self.weights if self.has_weights else self.counts

    @property
    def as_repeats(self) -> Self:
        """With the weights in the counts, which is all the same to a log-likelihood."""
        if not self.has_weights:
            return self
        return replace(self, counts=self.shares, weights=np.broadcast_to(1.0, len(self)))

    @cached_property
    def for_kernels(self) -> tuple[np.ndarray, np.ndarray]:
        """The outcome and the trials, as kernels take them. A constant fills only one block."""
        is_constant = self.trials.strides == (0,)
        return packed(self.y), packed(self.trials[:BLOCK] if is_constant else self.trials)

    def take(self, rows: np.ndarray | slice) -> Self:
        return type(self)(*(_take(getattr(self, field.name), rows) for field in fields(self)))

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        columns = {each.name: [getattr(part, each.name) for part in parts] for each in fields(cls)}
        varying = {
            name: np.concatenate(arrays)
            for name, arrays in columns.items()
            if any((_stored(each) != _DEFAULTS.get(name)).any() for each in arrays)
        }
        return cls.of(**varying)

    @classmethod
    def of(cls, y: np.ndarray, **given: np.ndarray | None) -> Self:
        """Fill what is not given with constants, which take no memory."""
        filled = {}
        for name, default in _DEFAULTS.items():
            value = given.get(name)
            filled[name] = np.broadcast_to(default, len(y)) if value is None else value
        return cls(y, **filled)


def _stored(values: np.ndarray) -> np.ndarray:
    """A constant's one value. Only a short cut, since pickling writes constants out in full."""
    return values[:1] if values.strides == (0,) else values


def _take(values: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
    if isinstance(rows, slice) or rows.dtype == bool:
        return values[rows]
    return np.broadcast_to(values[:1], len(rows)) if values.strides == (0,) else values.take(rows)
