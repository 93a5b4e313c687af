"""Learning an encoding from summaries of the data's parts."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from flexlogit import limits
from flexlogit.design.encoding import Block, Encoding, Variable
from flexlogit.design.formula import Input, Term, term_label
from flexlogit.design.frame import Frame
from flexlogit.engine.chunks import Chunks
from flexlogit.errors import DataError, FormulaError, LimitError, OptionError, quoted
from flexlogit.tables.columns import Labels
from flexlogit.tables.levels import Census, learn_levels, places

_SAMPLED_ROWS = 256

# Whether it is a date, then its count, mean, and sum of squares about the mean.
Moments = tuple[bool, float, float, float]


def summarise(frame: Frame, source: Input, counts: Input | None) -> Census | Moments:
    column = frame.columns[source]
    if isinstance(column, Labels):
        return Census.of(column)
    if source.treatment not in ("center", "scale", "poly"):
        return column.is_date, 1.0, 0.0, 0.0
    weights = frame.numbers(counts) if counts else np.ones(len(frame))
    mean = float(np.average(column.values, weights=weights))
    return column.is_date, weights.sum(), mean, float(weights @ (column.values - mean) ** 2)


def learn_variable(source: Input, parts: Sequence[Census | Moments]) -> tuple[Variable, list[str]]:
    """The variable, and notes on it."""
    censuses = [part for part in parts if isinstance(part, Census)]
    if censuses:
        distinct = max(len(census.counts) for census in censuses)
        levels, notes = learn_levels(source.label, censuses) if distinct <= 3 * limits.LEVELS else ((), [])
        if not 0 < len(levels) <= limits.LEVELS:
            raise LimitError(
                f"{source.label!r} has {len(levels) or distinct:,} levels, and a factor can have "
                f"{limits.LEVELS:,}. If it identifies rows, leave it out of the formula."
            )
        return Variable(source, _reference_first(source, levels)), notes
    is_date, counts, means, squares = np.array(parts).T
    variable = Variable(source, is_date=bool(is_date.any()))
    if source.treatment not in ("center", "scale", "poly"):
        return variable, []
    mean = float(np.average(means, weights=counts))
    sd = math.sqrt((squares.sum() + counts @ (means - mean) ** 2) / max(counts.sum() - 1, 1))
    return replace(variable, shift=mean, unit=1.0 if source.treatment == "center" else sd or 1.0), []


def _reference_first(source: Input, levels: tuple[str, ...]) -> tuple[str, ...]:
    if source.reference is None:
        return levels
    first = places([source.reference], levels)[0]
    if first < 0:
        raise OptionError(f"{source.label} has no level {source.reference!r}: only {quoted(levels)}.")
    return (levels[first], *levels[:first], *levels[first + 1 :])


def learn_encoding(
    frames: Chunks[Frame],
    variables: Sequence[Variable],
    terms: Sequence[Term],
    centered: bool = True,
) -> Encoding:
    """The linear part. Columns are centred only if an intercept can absorb the shift."""
    for variable in variables:
        if len(variable.levels) == 1:
            raise DataError(
                f"{variable.source.label!r} is always {variable.levels[0]!r} in the complete rows. "
                "Leave it out of the formula."
            )
    nothing = np.zeros(0)
    encoding = Encoding(tuple(variables), _blocks(variables, terms), (), nothing, nothing)
    check_width(sum(map(encoding.block_width, encoding.blocks)))
    if not encoding.blocks:
        raise FormulaError("The formula has no terms. For an intercept alone, write ~ 1.")
    if len(set(encoding.names)) < len(encoding.names):
        raise FormulaError("Two terms give columns of the same name. Keep one, or rename a column.")
    sample = np.sort(np.hstack(list(frames.map(_sample, encoding))), axis=1)
    # Medians leave indicator columns sparse, and are not dragged off by an outlier.
    center = sample[:, sample.shape[1] // 2] * (centered and encoding.has_intercept)
    center[:1] = 0.0
    distances = np.sort(np.abs(sample - center[:, None]), axis=1)
    typical = distances[:, 3 * sample.shape[1] // 4]
    typical = np.where(typical > 0, typical, distances[:, -1])
    return replace(encoding, center=center, scale=np.where(typical > 0, typical, 1.0))


def check_width(columns: int) -> None:
    if columns > limits.COEFFICIENTS:
        raise LimitError(
            f"The model has {columns:,} coefficients, and can have {limits.COEFFICIENTS:,}. "
            "Use fewer terms, levels or knots."
        )


def _sample(frame: Frame, encoding: Encoding) -> np.ndarray:
    step = len(frame) // _SAMPLED_ROWS + 1
    sample = frame.take(np.arange(0, len(frame), step))
    columns = list(encoding.dense_columns(encoding.read(sample), len(sample)))
    return np.array(columns, dtype=float).reshape(len(columns), len(sample))


def _blocks(variables: Sequence[Variable], terms: Sequence[Term]) -> tuple[Block, ...]:
    """Code each term so that it adds just the directions that earlier terms do not span."""
    place = {variable.source: i for i, variable in enumerate(variables)}
    spanned: set[frozenset[int]] = set()
    blocks = []
    for term in terms:
        members = [place[each] for each in term]
        factors = [i for i in members if variables[i].levels]
        check_width(math.prod(len(variables[i].levels) for i in factors))
        numeric = frozenset(members) - set(factors)
        codings: list[dict[int, bool]] = []
        for size in range(len(factors) + 1):
            for subset in combinations(factors, size):
                if numeric | set(subset) not in spanned:
                    spanned.add(numeric | set(subset))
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
