"""Which labels are the same level, and in what order levels stand."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from flexlogit.errors import quoted
from flexlogit.tables.columns import Labels

_NARROWED = {wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)}  # Full-width forms of ASCII.
_TYPED_ABBREVIATIONS = {"no", "y", "n", "m", "f", "t"}


def spelling_key(label: str) -> str:
    """Equal for Yes, yes. and YES, but not for the genotypes AA, Aa and aa."""
    label = label.translate(_NARROWED)
    if label.endswith(".") and label[-4:-1].isalpha():
        label = label[:-1]
    lower = label.casefold()
    typed = label in (label.lower(), label.upper(), label.title(), label.capitalize())
    return lower if typed and (len(label) > 2 or lower in _TYPED_ABBREVIATIONS) else label


@dataclass(frozen=True)
class Census:
    """How often each label occurs in part of the data."""

    counts: dict[str, float]
    declared: tuple[str, ...] | None

    @classmethod
    def of(cls, labels: Labels, weights: np.ndarray | None = None) -> Self:
        counts = np.bincount(labels.codes, weights, len(labels.levels)).tolist()
        seen = {level: count for level, count in zip(labels.levels, counts, strict=True) if count}
        return cls(seen, labels.levels if labels.declared else None)


def learn_levels(name: str, parts: Iterable[Census]) -> tuple[tuple[str, ...], list[str]]:
    """The levels in order, and a note if spellings were joined."""
    counts: Counter[str] = Counter()
    orders = []
    for part in parts:
        counts.update(part.counts)
        orders.append(part.declared)
    if None not in orders:
        return tuple(each for each in merged(filter(None, orders)) if each in counts), []
    spellings: dict[str, list[str]] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        spellings.setdefault(spelling_key(label), []).append(label)
    notes = [
        f"In {name!r}, {quoted(same)} were taken as one level."
        for same in spellings.values()
        if len(same) > 1
    ]
    return in_order([same[0] for same in spellings.values()]), notes[:3]


def merged(parts: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    """An order of levels that agrees with the order in each part of the data, if one does."""
    orders = sorted(dict.fromkeys(parts), key=len, reverse=True)
    met = tuple(dict.fromkeys(level for order in orders for level in order))
    for whole in (in_order(met), tuple(sorted(met)), met):
        if all(tuple(filter(set(order).__contains__, whole)) == order for order in orders):
            return whole
    return in_order(met)


def in_order(labels: Collection[str]) -> tuple[str, ...]:
    try:
        return tuple(sorted(labels, key=lambda label: (float(label), label)))
    except ValueError:
        return tuple(sorted(labels, key=lambda label: (label.casefold(), label)))


def places(labels: Sequence[str], levels: Sequence[str]) -> np.ndarray:
    """The position of each label among the levels, or -1."""
    known = {level: i for i, level in enumerate(levels)}
    if not all(label in known for label in labels):
        known = {spelling_key(level): i for i, level in enumerate(levels)} | known
    found = [known[each] if each in known else known.get(spelling_key(each), -1) for each in labels]
    return np.array(found, dtype=np.int32)
