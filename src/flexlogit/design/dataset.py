"""From a formula and a table to checked rows: the start of every analysis."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from flexlogit.design import learning
from flexlogit.design.encoding import Encoding, Variable
from flexlogit.design.formula import (
    Formula,
    Input,
    has_dot,
    raw_inputs,
    read_formula,
    wanted_columns,
)
from flexlogit.design.frame import Frame
from flexlogit.design.response import Response, has_fractions
from flexlogit.design.syntax import Name, parse_expression
from flexlogit.engine import parallel
from flexlogit.engine.chunks import Chunks, spans
from flexlogit.errors import DataError, FormulaError, OptionError
from flexlogit.families import Family
from flexlogit.fitting.rows import Rows
from flexlogit.tables.columns import Labels, as_labels, label_of
from flexlogit.tables.levels import Census, learn_levels
from flexlogit.tables.table import Table, Wanted


@dataclass(frozen=True)
class Request:
    """A formula, and the options that say how to read the outcome."""

    formula: str
    family: Family
    trials: str | None = None
    freq_weights: str | None = None
    offset: str | None = None
    event: Any = None
    groups: str | None = None

    def __post_init__(self) -> None:
        distribution = self.family.distribution
        for option in ("trials", "freq_weights", "offset", "groups"):
            if not isinstance(getattr(self, option), str | None):
                raise OptionError(f"{option} must be the name of a column. Add it to the table.")
        if distribution.support != "successes" and (self.trials or self.event is not None):
            raise OptionError(
                "trials and event are for the binomial family. For exposure, use offset."
            )
        if distribution.needs_trials and not self.trials:
            raise OptionError(
                f"The {self.family.title} family needs the totals. Name them in trials=."
            )
        if self.trials and self.event is not None:
            raise OptionError("With trials the outcome is a count, so leave out event.")
        if read_formula(self.formula).response is None:
            raise FormulaError(
                f"{self.formula[:60]!r} has no outcome. Write it as 'outcome ~ terms'."
            )

    @property
    def _outcome_treatment(self) -> str:
        support = self.family.distribution.support
        if support == "levels" or self.event is not None:
            return "labels"
        return "plain" if support == "successes" and not self.trials else "numbers"

    def wanted(self, extra: Sequence[Input] = ()) -> Wanted:
        formula = read_formula(self.formula)
        outcome = formula.response
        if outcome is not None and self._outcome_treatment == "labels":
            outcome = replace(outcome, treatment="labels")
        roles = [
            column_input(name, "numbers") for name in (self.trials, self.freq_weights, self.offset)
        ]
        if self.offset and "(" in self.offset:
            with suppress(FormulaError):  # Then it can only be a column's name.
                roles.append(Input.of(parse_expression(self.offset)))
        inputs = [
            outcome,
            *formula.inputs,
            *formula.offsets,
            *extra,
            *roles,
            column_input(self.groups, "labels"),
        ]
        return wanted_columns(list(filter(None, inputs)), everything=has_dot(self.formula))

    def resolve(self, table: Table) -> tuple[Formula, Response]:
        """The formula with its dot written out, and the outcome's columns."""
        pi = _names_of_pi(table) if "pi" in f"{self.formula} {self.offset}" else []
        formula = read_formula(self.formula)
        formula = formula.with_pi(pi) if pi else formula
        assert formula.response is not None
        offsets = formula.offsets
        if self.offset:  # A column, or else an expression such as log(exposure).
            is_column = self.offset in table.names or "(" not in self.offset
            node = Name(self.offset) if is_column else parse_expression(self.offset)
            offset = Input.of(node, "numbers").with_pi(pi)
            if any(each.source == offset.source for each in offsets):
                raise OptionError(
                    f"The offset {offset.label!r} is in the formula too, and would count twice. "
                    "Give it once."
                )
            offsets += (offset,)
        outcome = replace(formula.response, treatment=self._outcome_treatment)
        trials, counts = (
            column_input(name, "numbers") for name in (self.trials, self.freq_weights)
        )
        response = Response(self.family, outcome, trials, counts, offsets)
        if has_dot(self.formula):
            taken = [column for each in response.inputs for column in each.columns]
            taken += [c for smooth in formula.smooths for c in smooth.covariate.columns]
            places = {table.position(name) for name in [*taken, *filter(None, [self.groups])]}
            others = [name for i, name in enumerate(table.names) if name and i not in places]
            formula = read_formula(self.formula, others).with_pi(pi)
        if any(each.source == outcome.source for each in formula.inputs):
            raise FormulaError(f"{outcome.label!r} is on both sides of the formula. Remove one.")
        return formula, response


def _names_of_pi(table: Table) -> list[str]:
    return [name for name in ("pi", "np.pi") if not table.has(name)]


def column_input(name: str | None, treatment: str) -> Input | None:
    return None if name is None else Input.of(Name(name), treatment)


class Totals(NamedTuple):
    rows: int
    observations: float  # Rows, counting repeats.
    trials: float
    counted: float  # Observations with several trials.


@dataclass(frozen=True)
class Dataset:
    formula: Formula
    response: Response
    groups: Input | None
    frames: Chunks[Frame]
    variables: dict[Input, Variable]
    raw: tuple[Variable, ...]  # The columns that terms read only through expressions.
    totals: Totals
    dropped: int
    reading: str | None
    notes: tuple[str, ...]

    @property
    def family(self) -> Family:
        return self.response.family

    def encoding(self, formula: Formula, centered: bool = True) -> Encoding:
        variables = [self.variables[each] for each in formula.inputs]
        return learning.learn_encoding(self.frames, variables, formula.terms, centered)

    def rows(self, encoding: Encoding) -> Chunks[Rows]:
        return self.frames.split(_encode, encoding, self.response, self.groups)


def prepare(
    request: Request, first: Table, tables: Chunks[Table], extra: Sequence[Input] = ()
) -> Dataset:
    """`first` shows the columns of all `tables`. Rows must be complete in `extra` too."""
    formula, response = request.resolve(first)
    groups = column_input(request.groups, "labels")
    extra = [each.with_pi(_names_of_pi(first)) for each in extra]
    terms = list(dict.fromkeys([*formula.inputs, *extra]))
    raw = raw_inputs(terms)
    inputs = [*response.inputs, *terms, *raw, *filter(None, [groups])]
    if not tables.is_local:  # A partition has only the columns that were found, so ask here.
        for column in (column for each in inputs for column in each.columns):
            first.position(column)
    if groups is not None:
        tables = tables.derive(_with_exact_identifiers, groups.label)
    frames = tables.derive(_complete_rows, inputs, response)
    surveys = list(frames.map(_survey, response, terms + raw))
    notes, dropped = _dropping_notes(surveys)
    surveys = [survey for survey in surveys if survey.rows]

    censuses = [survey.outcome for survey in surveys if isinstance(survey.outcome, Census)]
    if censuses:
        levels, joined = learn_levels(response.outcome.label, censuses)
        if response.family.distribution.support == "levels" and len(levels) > 1:
            # pandas sorts categories by itself, so that order counts only if it is called one.
            name = response.outcome.column
            is_ordered = name and getattr(first.series(name).dtype, "ordered", False)
            is_meant = bool(is_ordered) or list(levels) != sorted(levels)
            response = response.with_order(
                levels, is_meant and all(each.declared for each in censuses)
            )
        else:
            response = response.with_levels(levels, _event(first, response.outcome, request.event))
        notes += joined
    else:
        response = replace(response, is_proportion=any(survey.outcome for survey in surveys))
    variables = {}
    for place, source in enumerate(terms):
        variables[source], joined = learning.learn_variable(
            source, [s.terms[place] for s in surveys]
        )
        notes += joined
    described = tuple(
        learning.learn_raw(source, [s.terms[place] for s in surveys])
        for place, source in enumerate(raw, len(terms))
    )
    totals = _check_outcome(frames, response)
    return Dataset(
        formula,
        response,
        groups,
        frames,
        variables,
        described,
        totals,
        dropped,
        first.reading,
        tuple(notes),
    )


def _event(table: Table, outcome: Input, event: object) -> object:
    """With value labels, the label of the code that is meant: by default the 1 of 0 and 1."""
    node = parse_expression(outcome.source)
    if not isinstance(node, Name) or (codes := table.codes_of(node.name)) is None:
        return event
    labels, firsts = as_labels(table, node.name), codes.dropna().drop_duplicates()
    by_code = {label_of(code): labels.levels[labels.codes[row]] for row, code in firsts.items()}
    if event is None:
        return by_code["1"] if by_code.keys() == {"0", "1"} else None
    return event if event in labels.levels else by_code.get(label_of(event), event)


def _with_exact_identifiers(table: Table, groups: str) -> Table:
    names = table.series(groups)
    if (
        names.dtype.kind == "f"
        and (names.abs() >= 2.0 ** (53 if names.dtype.itemsize > 4 else 24)).any()
    ):
        raise DataError(
            f"{groups!r} holds identifiers too long for floating-point numbers, so some may have "
            "merged. Read that column from its source as text, or as integers (Int64)."
        )
    return table


def _complete_rows(table: Table, inputs: list[Input], response: Response) -> Frame:
    return response.informative(Frame.of(table, inputs, exposures=response.exposures))


class _Survey(NamedTuple):
    rows: int
    left_out: int
    incomplete: int
    missing: dict[str, int]
    notes: tuple[str, ...]
    outcome: Census | bool  # Its levels, or whether it has fractions.
    terms: list[Census | learning.Moments]


def _survey(frame: Frame, response: Response, terms: list[Input]) -> _Survey:
    column = frame.columns[response.outcome]
    outcome: Census | bool
    if isinstance(column, Labels):
        outcome = Census.of(column)
    else:
        outcome = bool(response.trials) and has_fractions(column.values)
    parts = [learning.summarise(frame, each, response.counts) for each in terms if len(frame)]
    left_out = len(frame.index) - len(frame)
    return _Survey(
        len(frame), left_out, frame.incomplete, frame.missing, frame.notes, outcome, parts
    )


def _dropping_notes(surveys: list[_Survey]) -> tuple[list[str], int]:
    kept, dropped = sum(s.rows for s in surveys), sum(s.left_out for s in surveys)
    missing = sum((Counter(survey.missing) for survey in surveys), Counter[str]())
    reasons = [f"{name!r} is missing in {count:,}" for name, count in missing.most_common(6)]
    if empty := dropped - sum(survey.incomplete for survey in surveys):
        reasons.append(f"the frequency weight, the trials or the exposure are 0 in {empty:,}")
    if not kept:
        raise DataError(
            f"No row is complete: {', '.join(reasons)}. Leave out the columns that are empty."
            if dropped
            else "The table has no rows."
        )
    notes = list(dict.fromkeys(note for survey in surveys for note in survey.notes))
    if dropped:
        were = "was" if dropped == 1 else "were"
        notes.insert(
            0, f"{dropped:,} of {kept + dropped:,} rows {were} dropped: {', '.join(reasons)}."
        )
    return notes, dropped


def _outcome_extent(frame: Frame, response: Response) -> tuple[float, float, Totals]:
    outcome = response.read(frame)
    counts, trials = outcome.counts, outcome.trials
    observations = float(counts.sum()) if response.counts else float(len(frame))
    totals = Totals(len(frame), observations, observations, 0.0)
    means = outcome.y
    if response.trials:
        means = outcome.y / trials
        totals = totals._replace(trials=counts @ trials, counted=counts @ (trials > 1))
    return means.min(initial=np.inf), means.max(initial=-np.inf), totals


def _check_outcome(frames: Chunks[Frame], response: Response) -> Totals:
    lows, highs, parts = zip(*frames.map(_outcome_extent, response), strict=True)
    low, high = min(lows), max(highs)
    # An equal count over unequal exposures, or an equal proportion, still says something.
    informative = (response.offsets and response.family.distribution.means[1] > 1 and low) or (
        response.trials and 0 < low < 1
    )
    if low == high and not informative:
        raise DataError(
            f"The outcome {response.outcome.label!r} never varies (it is always {low:g}"
            f"{' of the trials' if response.trials else ''}), so there is nothing to model."
        )
    return Totals(*(sum(column) for column in zip(*parts, strict=True)))


def group_codes(frame: Frame, groups: Input) -> np.ndarray:
    """Consecutive codes, in the order of the groups' names."""
    labels = frame.labels(groups)
    ranks = np.unique(np.array(labels.levels, dtype=object), return_inverse=True)[1]
    used = np.zeros(len(ranks), dtype=bool)
    used[ranks[labels.codes]] = True
    return (np.cumsum(used) - 1)[ranks][labels.codes]


def _encode(
    frame: Frame, encoding: Encoding, response: Response, groups: Input | None
) -> list[Rows]:
    values, outcome = encoding.read(frame), response.read(frame)
    codes = None if groups is None else group_codes(frame, groups)
    parts = spans(len(frame)) if codes is None else whole_groups(codes)

    def encode(rows: slice | np.ndarray) -> Rows:
        matrix = encoding.matrix(values, rows, len(frame))
        within = None if codes is None or not len(matrix) else codes[rows] - codes[rows][0]
        return Rows(matrix, outcome.take(rows), within)

    return list(parallel.in_order(encode, parts))


def whole_groups(codes: np.ndarray) -> list[np.ndarray]:
    """Chunks of row numbers, sorted by group, with no group divided."""
    order = np.argsort(codes, kind="stable")
    ordered = codes[order]
    cuts = np.unique([np.searchsorted(ordered, ordered[s.start]) for s in spans(len(codes))[1:]])
    return np.split(order, cuts[cuts > 0].astype(np.int64))
