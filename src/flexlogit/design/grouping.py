"""Columns that say which rows belong together."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flexlogit import limits
from flexlogit.design.encoding import Encoding
from flexlogit.design.formula import Input
from flexlogit.design.frame import Frame
from flexlogit.engine.chunks import spans
from flexlogit.errors import DataError, LimitError
from flexlogit.fitting.sample import Grouping, sorting
from flexlogit.tables.columns import Labels
from flexlogit.tables.table import Table


def consecutive(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct keys, and each row's place among them."""
    if keys.max(initial=0) > 4 * keys.size:
        return np.unique(keys, return_inverse=True)
    is_used = np.bincount(keys) > 0
    return np.flatnonzero(is_used), keys if is_used.all() else (np.cumsum(is_used) - 1).take(keys)


def joint_levels(columns: Sequence[Labels]) -> tuple[np.ndarray, np.ndarray]:
    """Consecutive codes for the combinations that occur, in order of name; and their names."""
    codes, names = np.zeros(0, dtype=np.int64), np.zeros(0, dtype=object)
    for place, labels in enumerate(columns):
        own, ranks = np.unique(np.array(labels.levels, dtype=object), return_inverse=True)
        used, codes = consecutive(ranks.take(labels.codes) + (codes * own.size if place else 0))
        names = names[used // own.size] + ":" + own[used % own.size] if place else own[used]
    return codes, names


def group_codes(frame: Frame, *factors: Input) -> np.ndarray:
    return joint_levels([frame.labels(each) for each in factors])[0]


def whole_groups(codes: np.ndarray) -> list[np.ndarray]:
    """Chunks of row numbers, sorted by group, with no group divided."""
    order = sorting(codes)
    starts = np.append(0, np.cumsum(np.bincount(codes)))
    cuts = np.unique([starts[codes[order[each.start]]] for each in spans(len(codes))[1:]])
    return np.split(order, cuts[cuts > 0].astype(np.int64))


def check_identifiers(table: Table, name: str) -> None:
    values = table.series(name)
    if values.dtype.kind != "f":
        return
    if (values.abs() >= 2.0 ** (53 if values.dtype.itemsize > 4 else 24)).any():
        raise DataError(
            f"{name!r} holds identifiers too long for floating-point numbers, so some may have "
            "merged. Read that column from its source as text, or as integers (Int64)."
        )


@dataclass(frozen=True)
class RandomColumns:
    """All the terms that vary with one factor, or with one combination of factors."""

    factors: tuple[Input, ...]
    encoding: Encoding

    def __post_init__(self) -> None:
        self.encoding.check_scaling()
        if self.encoding.width > limits.RANDOM_TERMS:
            raise LimitError(
                f"{self.encoding.width} terms vary with {self.label!r}, and at most "
                f"{limits.RANDOM_TERMS} can. For a factor f, write (1 | {self.label}:f)."
            )

    @property
    def label(self) -> str:
        return ":".join(each.label for each in self.factors)

    def read(self, frame: Frame) -> Grouping:
        codes, names = joint_levels([frame.labels(each) for each in self.factors])
        return Grouping(codes, names, self.encoding.encode(frame).to_dense())
