"""Learning an encoding from summaries of the data's parts."""

import math
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from flexlogit import limits
from flexlogit.design.encoding import Block, Encoding, Variable, too_wide
from flexlogit.design.formula import Input, Term, term_label
from flexlogit.design.frame import Frame
from flexlogit.engine.chunks import Chunks
from flexlogit.errors import DataError, FormulaError, LimitError, OptionError, quoted
from flexlogit.tables.columns import Labels
from flexlogit.tables.levels import Census, learn_levels, places

_SAMPLED_ROWS = 1_000


class Moments(NamedTuple):
    is_date: bool
    size: float
    mean: float
    squares: float  # About the mean; only for inputs that are to be scaled.
    low: float
    high: float


def summarise(frame: Frame, source: Input, weights: np.ndarray | None) -> Census | Moments:
    column = frame.columns[source]
    if isinstance(column, Labels):
        return Census.of(column, weights)
    values = column.values
    size = len(frame) if weights is None else weights.sum()
    mean = (values.sum() if weights is None else weights @ values) / size
    is_scaled = source.treatment in ("scale", "poly")
    squares = size * np.average((values - mean) ** 2, weights=weights) if is_scaled else 0.0
    return Moments(column.is_date, size, mean, squares, values.min(), values.max())


def learn_variable(
    source: Input, parts: Sequence[Census | Moments], one_row: float = 1.0
) -> tuple[Variable, list[str]]:
    """The variable, and notes on it. `one_row` is the mean weight."""
    censuses = [part for part in parts if isinstance(part, Census)]
    if censuses:
        return _learn_factor(source, censuses)
    is_date, sizes, means, squares, lows, highs = np.array(parts).T
    mean, shift, unit = float(sizes @ means / sizes.sum()), 0.0, 1.0
    if source.treatment in ("center", "scale", "poly"):
        shift = mean
    if source.treatment in ("scale", "poly"):
        variance = (squares.sum() + sizes @ (means - mean) ** 2) / max(
            sizes.sum() - one_row, one_row
        )
        unit = math.sqrt(variance) or 1.0
    extent = float(lows.min()), float(highs.max())
    return Variable(source, (), mean, extent, shift, unit, bool(is_date.any())), []


def learn_raw(source: Input, parts: Sequence[Census | Moments]) -> Variable:
    """Of a column that is no term itself. Only its commonest level is kept."""
    counts = sum(
        (Counter(part.counts) for part in parts if isinstance(part, Census)), Counter[str]()
    )
    if not counts:
        return learn_variable(source, parts)[0]
    return Variable(source, (max(sorted(counts), key=counts.__getitem__),), 0.0, (0.0, 0.0))


def _learn_factor(source: Input, censuses: list[Census]) -> tuple[Variable, list[str]]:
    distinct = max(len(census.counts) for census in censuses)
    if distinct <= 3 * limits.LEVELS:  # Some may be other spellings of the same level.
        levels, notes = learn_levels(source.label, censuses)
        distinct = len(levels)
    if distinct > limits.LEVELS:
        raise LimitError(
            f"{source.label!r} has {distinct:,} levels, and a factor can have {limits.LEVELS:,}. "
            f"If it names groups of rows, make it a random effect, (1 | {source.source})."
        )
    levels = _reference_first(source, levels)
    counts = np.zeros(len(levels))
    for census in censuses:
        np.add.at(counts, places(list(census.counts), levels), list(census.counts.values()))
    return Variable(source, levels, float(np.argmax(counts)), (0.0, len(levels) - 1.0)), notes


def _reference_first(source: Input, levels: tuple[str, ...]) -> tuple[str, ...]:
    if source.reference is None:
        return levels
    first = places([source.reference], levels)[0]
    if first < 0:
        raise OptionError(
            f"{source.label} has no level {source.reference!r}: only {quoted(levels)}."
        )
    return (levels[first], *levels[:first], *levels[first + 1 :])


def learn_encoding(
    frames: Chunks[Frame],
    variables: Sequence[Variable],
    terms: Sequence[Term],
    centered: bool = True,
    constant: Container[Input] = (),
    is_shrunk: bool = False,
) -> Encoding:
    """The linear part. Columns are centred only if an intercept can absorb the shift, and those
    made only of inputs that are `constant` in every stratum are left out. A factor that
    `is_shrunk` has a column for every level, so that no level is its baseline.
    """
    for variable in variables:
        if len(variable.levels) == 1:
            raise DataError(
                f"{variable.source.label!r} is always {variable.levels[0]!r} in the complete rows. "
                "Leave it out of the formula."
            )
    nothing = np.zeros(0)
    blocks = _full_blocks(variables, terms) if is_shrunk else _blocks(variables, terms, constant)
    encoding = Encoding(tuple(variables), blocks, (), nothing, nothing)
    if not encoding.blocks:
        raise FormulaError("The formula has no terms. For an intercept alone, write ~ 1.")
    if len(set(encoding.names)) < len(encoding.names):
        raise FormulaError("Two terms give columns of the same name. Keep one, or rename a column.")
    sample = np.sort(np.hstack(list(frames.map(_sample, encoding))), axis=1)
    # Medians leave indicator columns sparse, and are not dragged off by an outlier.
    # The median of the distinct values, which repeating a row does not move.
    ranks = np.cumsum(np.diff(sample, axis=1, prepend=sample[:, :1]) > 0, axis=1)
    middle = np.argmax(ranks >= ranks[:, -1:] // 2, axis=1)
    center = sample[np.arange(len(sample)), middle] * (centered and encoding.has_intercept)
    center[:1] = 0.0
    distances = np.sort(np.abs(sample - center[:, None]), axis=1)
    typical = distances[:, 3 * sample.shape[1] // 4]
    typical = np.where(typical > 0, typical, distances[:, -1])
    return replace(encoding, center=center, scale=np.where(typical > 0, typical, 1.0))


def _sample(frame: Frame, encoding: Encoding) -> np.ndarray:
    step = len(frame) // _SAMPLED_ROWS + 1
    values, count = [each[::step] for each in encoding.read(frame)], len(range(0, len(frame), step))
    columns = list(encoding.dense_columns(values, count))
    return np.array(columns, dtype=float).reshape(len(columns), count)


def _full_blocks(variables: Sequence[Variable], terms: Sequence[Term]) -> tuple[Block, ...]:
    sources = [each.source for each in variables]
    members = [tuple(map(sources.index, term)) for term in terms]
    return tuple(
        Block(term_label(term), own, tuple(bool(variables[i].levels) for i in own))
        for term, own in zip(terms, members, strict=True)
    )


def _blocks(
    variables: Sequence[Variable], terms: Sequence[Term], constant: Container[Input]
) -> tuple[Block, ...]:
    """Code each term so that it adds just the directions that earlier terms do not span."""
    place = {variable.source: i for i, variable in enumerate(variables)}
    spanned: set[frozenset[int]] = set()
    blocks = []
    for term in terms:
        members = [place[each] for each in term]
        factors = [i for i in members if variables[i].levels]
        cells = math.prod(len(variables[i].levels) for i in factors)
        if cells > limits.COEFFICIENTS:
            raise too_wide(cells)
        numeric = frozenset(members) - set(factors)
        codings: list[dict[int, bool]] = []
        for size in range(len(factors) + 1):
            for subset in combinations(factors, size):
                own = numeric | set(subset)
                is_absorbed = own and all(variables[i].source in constant for i in own)
                if own not in spanned and not is_absorbed:
                    spanned.add(own)
                    _absorb(codings, dict.fromkeys(subset, False))
        for coding in codings:
            used = tuple(i for i in members if i in numeric or i in coding)
            blocks.append(Block(term_label(term), used, tuple(coding.get(i, False) for i in used)))
    return tuple(blocks)


def _absorb(codings: list[dict[int, bool]], coding: dict[int, bool]) -> None:
    """A block, and that block times a factor's contrasts, are that block times all its levels."""
    for factor in [each for each, full in coding.items() if not full]:
        rest = {each: full for each, full in coding.items() if each != factor}
        if rest in codings:
            codings.remove(rest)
            return _absorb(codings, coding | {factor: True})
    return codings.append(coding)
