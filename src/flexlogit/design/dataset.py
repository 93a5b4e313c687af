"""From a formula and a table to checked rows: the start of every analysis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from flexlogit.design import learning, missing, strata, timing
from flexlogit.design.encoding import Encoding, Variable
from flexlogit.design.formula import (
    Formula,
    Input,
    RandomRequest,
    raw_inputs,
    term_label,
)
from flexlogit.design.frame import Frame
from flexlogit.design.grouping import RandomColumns, check_identifiers, group_codes, whole_groups
from flexlogit.design.request import Request, named_input, names_of_pi
from flexlogit.design.response import NEW_LEVEL, Response
from flexlogit.design.summaries import dropping_notes, summary
from flexlogit.design.survey import Plan, learn_design
from flexlogit.design.syntax import Name, parse_expression
from flexlogit.engine import parallel
from flexlogit.engine.algebra import first_dependent
from flexlogit.engine.chunks import Chunks, spans
from flexlogit.errors import DataError, FormulaError, OptionError
from flexlogit.families import Family
from flexlogit.fitting.rows import Rows
from flexlogit.fitting.sample import Dependence, RandomTerm, Sample, sorting, varies_within
from flexlogit.tables.columns import as_labels, label_of
from flexlogit.tables.levels import Census, learn_levels
from flexlogit.tables.table import Table, Wanted


class Totals(NamedTuple):
    rows: int
    observations: float  # Rows, counting repeats.
    trials: float
    counted: float  # Observations with several trials.
    events: float = 0.0  # The outcome's sum.


Carry = Callable[[Frame], np.ndarray]  # What each row is to carry beside its columns.
_MANY_REPEATS = 500
_ROWS_IN_SETS = 2**16
_FEW_SERIES = 10  # With more, their own scores show any correlation within them.


@dataclass(frozen=True)
class Dataset:
    formula: Formula
    response: Response
    plan: Plan
    frames: Chunks[Frame]
    variables: dict[Input, Variable]
    raw: tuple[Variable, ...]  # The columns that terms read only through expressions.
    totals: Totals
    dropped: int
    reading: str | None
    notes: tuple[str, ...]
    dependence: Dependence
    serial: Input | bool  # The column named as time; or whether to look for one.
    named: dict[str, Input]  # What the request's further names turned out to mean.
    random: tuple[RandomColumns, ...] = ()
    time: tuple[Input, float] | None = None  # Of the series, with its step.
    constant: frozenset[Input] = frozenset()  # Within every stratum or matched set.
    wanted: Wanted = Wanted(())  # noqa: RUF009
    fills: tuple[missing.Fill, ...] = ()
    select: bool = False
    shrink: bool = False

    @property
    def family(self) -> Family:
        return self.response.family

    @property
    def groups(self) -> Input | None:
        return self.plan.groups

    @property
    def is_single(self) -> bool:
        """Whether each row is one draw of a 0/1 or ordered outcome, which cannot vary in excess."""
        is_binary = self.family.distribution.support == "successes" and not self.totals.counted
        return is_binary or bool(self.family.levels) or self.family.is_relative

    def along(self, candidates: Sequence[Input]) -> Self:
        """As a series along the column named as time, or the first candidate that forms one."""
        if self.time or not self.serial or (self.serial is True and not candidates):
            return self
        frame, is_named = self.frames.items[0], isinstance(self.serial, Input)
        units = group_codes(frame, self.groups) if self.groups else None
        is_few = units is None or units.max() + 1 < _FEW_SERIES
        found = None
        if isinstance(self.serial, Input):
            found = self.serial, timing.named_step(frame, self.serial, units)
        elif is_few and not self.is_single:
            steps = (
                (each, timing.regular_step(frame.numbers(each), units))
                for each in candidates
                if each.column
            )
            found = next(((each, step) for each, step in steps if step), None)
        if found is None or not is_few:
            return replace(self, time=found if is_named else None)
        design = self.dependence.design if self.plan.weights else None
        dependence = replace(self.dependence, design=design, is_series=True)
        return replace(self, time=found, dependence=dependence)

    def groups_holding(self, source: Input) -> float:
        """The fewest groups, PSUs or levels within each of which a covariate is constant."""
        keys = [] if self.dependence.is_series else [self.plan.units]
        keys += [list(each.factors) for each in self.random]
        found = [self.frames.total(_constancy, source, each) for each in keys if each]
        return min((count for count, varying in found if not varying), default=np.inf)

    def sample(self, frame: Frame) -> Sample:
        return _sample(frame, self.response, self.plan, self.random, self.time)

    def encoding(self, formula: Formula, centered: bool = True) -> Encoding:
        variables = [self.variables[each] for each in formula.inputs]
        return learning.learn_encoding(
            self.frames, variables, formula.terms, centered, self.constant, self.shrink
        )

    def rows(self, encoding: Encoding, carry: Carry | None = None) -> Chunks[Rows]:
        sampling = self.plan, self.random, self.time
        return self.frames.split(_encode, encoding, self.response, sampling, carry)


def prepare(
    request: Request, first: Table, tables: Chunks[Table], extra: Sequence[Input] = ()
) -> Dataset:
    """`first` shows the columns of all `tables`. Rows must be complete in `extra` too."""
    formula, response = request.resolve(first)
    plan, serial = request.plan.resolve(first), request.time
    if serial and not tables.is_local:
        raise OptionError(
            "serial needs the rows in one machine's memory. For many series, groups= is enough."
        )
    if response.family.is_relative and not tables.is_local:
        raise OptionError("Surv() and strata() need the rows in one machine's memory, not on Dask.")
    extra = [each.with_pi(names_of_pi(first)) for each in extra]
    named = {text: named_input(text, first) for text in request.named}
    fills, kept = dict[missing.Fill, int](), list[str]()
    if request.keeps_missing:
        spared = [*response.inputs, *named.values(), *formula.random_factors, *plan.required]
        spared += filter(None, [plan.groups, plan.subset, serial])
        fills = missing.learn_fills(first, tables, [*formula.inputs, *extra], spared)
        formula, kept = missing.with_indicators(formula, fills)
        fills |= missing.unnamed_levels(formula.random_factors)
        tables = tables.derive(missing.filled, list(fills))
        first = tables.items[0] if tables.is_local else missing.filled(first, list(fills))
    terms = list(dict.fromkeys([*formula.inputs, *extra, *named.values()]))
    raw = raw_inputs(terms)
    factors = [*formula.random_factors, *filter(None, [plan.groups])]
    inputs = [*response.inputs, *terms, *raw, *factors, *filter(None, [serial])]
    inputs += [each.indicator for each, gaps in fills.items() if gaps]
    if not tables.is_local:  # A partition has only the columns that were found, so ask here.
        for each in (*inputs, *plan.required, *filter(None, [plan.subset])):
            for column in each.columns:
                first.position(column)
    identifiers = [
        each.column for each in (*factors, *formula.strata, plan.psu) if each and each.column
    ]
    frames = tables.derive(_complete_rows, inputs, response, plan, identifiers)
    parts = list(frames.map(summary, response, terms + raw))
    notes, dropped = dropping_notes(parts, plan)
    parts = [part for part in parts if part.rows]

    if plan.weights:
        weight, count = np.sum([part.weight for part in parts], axis=0)
        response = replace(response, mean_weight=float(weight / count))
    censuses = [part.outcome for part in parts if isinstance(part.outcome, Census)]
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
        response = replace(response, is_proportion=any(part.outcome for part in parts))
    variables = {}
    for place, source in enumerate(terms):
        variables[source], joined = learning.learn_variable(
            source, [s.terms[place] for s in parts], response.mean_weight
        )
        notes += joined
        if request.shrink and (levels := variables[source].levels):
            known = [each for each in levels if each != NEW_LEVEL]
            usual = levels[int(variables[source].typical)]
            levels = (*known, NEW_LEVEL)
            variables[source] = replace(
                variables[source], levels=levels, typical=float(levels.index(usual))
            )
    described = tuple(
        learning.learn_raw(source, [s.terms[place] for s in parts])
        for place, source in enumerate(raw, len(terms))
    )
    totals = _check_outcome(frames, response)
    if response.counts and totals.observations > _MANY_REPEATS * totals.rows:
        notes.append(
            f"Each row stands for {totals.observations / totals.rows:,.0f} identical observations "
            f"on average. If {response.counts.label!r} holds sampling weights, these results are "
            "wrong: name it in weights= instead."
        )
    plan, design, joined = learn_design(plan, frames)
    frame, constant = frames.items[0] if frames.is_local else None, frozenset[Input]()
    if request.may_condition and not serial:
        formula, response, more = strata.absorbing(
            formula, response, plan, variables, frame, totals.trials
        )
        joined += more
    if frame is not None:
        constant, more = strata.examined(frame, formula, response, plan, variables)
        joined += more
    may_be_series = not (formula.random or plan.is_survey) and tables.is_local
    is_sought = request.serial is None and may_be_series and totals.observations == totals.rows
    if serial and totals.observations > totals.rows:
        raise DataError(f"freq_weights repeat the times in {serial.label!r}. A series cannot.")
    dataset = Dataset(
        formula, response, plan, frames, variables, described, totals, dropped, first.reading,
        (*notes, *kept, *joined), Dependence(design, is_weighted=bool(plan.weights)),
        serial or is_sought, named, constant=constant, fills=tuple(fills), select=request.select,
    )  # fmt: skip
    dataset = _with_random_effects(dataset) if formula.random else dataset
    if request.shrink:
        return replace(dataset, shrink=True)
    return _without_idle_indicators(dataset) if fills else dataset


def _gram(rows: Rows) -> np.ndarray:
    return rows.gram(np.ones(len(rows)))


def _without_idle_indicators(dataset: Dataset) -> Dataset:
    """Columns are often missing together, or just where a factor has some level."""
    formula = dataset.formula
    own = {each.indicator.label: (each.indicator,) for each in dataset.fills}
    if not set(own.values()) & set(formula.terms):
        return dataset
    encoding = dataset.encoding(formula)
    gram, names = dataset.rows(encoding).total(_gram), encoding.names
    order = sorted(range(len(names)), key=lambda column: names[column] in own)
    while (found := first_dependent(gram[np.ix_(order, order)])) is not None:
        if (name := names[order.pop(found)]) in own:
            formula = formula.without_term(own[name])
    return replace(dataset, formula=formula)


def _with_random_effects(dataset: Dataset) -> Dataset:
    by_factors: dict[frozenset[Input], list[RandomRequest]] = {}
    for request in dataset.formula.random:
        by_factors.setdefault(frozenset(request.factors), []).append(request)
    found = [_random_columns(dataset, requests) for requests in by_factors.values()]
    if len(found) > 1:
        frame = dataset.frames.items[0]
        found.sort(key=lambda each: -group_codes(frame, *each[0].factors).max())
    columns, terms = zip(*found, strict=True)
    return replace(dataset, random=columns, dependence=Dependence(random=terms))


def _random_columns(
    dataset: Dataset, requests: list[RandomRequest]
) -> tuple[RandomColumns, RandomTerm]:
    """Terms are correlated only if they share a single bar."""
    owners = {
        term_label(term): (place, 0 if request.is_correlated else number)
        for place, request in enumerate(requests)
        for number, term in enumerate(request.terms)
    }
    formula = Formula(None, ())
    for term in (term for request in requests for term in request.terms):
        formula = formula.with_term(term)
    # Centring a slope would change which effects are uncorrelated.
    encoding = dataset.encoding(formula, centered=len(set(owners.values())) == 1)
    columns = RandomColumns(requests[0].factors, encoding)
    blocks = [owners[block.term] for block in encoding.column_blocks]
    mask = np.tril([[first == second for first in blocks] for second in blocks])
    if (
        any(
            len(term) == 1
            and [term[0].source] == [each.source for each in columns.factors]
            and dataset.variables[term[0]].levels
            for term in dataset.formula.terms
        )
        and encoding.has_intercept
    ):
        raise FormulaError(
            f"{columns.label!r} is a fixed term too, which leaves nothing to identify its random "
            "intercept. Keep one of the two."
        )
    return columns, RandomTerm(columns.label, tuple(encoding.names), mask)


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


def _complete_rows(
    table: Table, inputs: list[Input], response: Response, plan: Plan, identifiers: list[str]
) -> Frame:
    for name in identifiers:
        check_identifiers(table, name)
    inside = plan.inside(table)
    part = table if inside is None else table.take(inside)
    frame = response.informative(Frame.of(part, inputs, exposures=response.exposures))
    return plan.attach(frame if inside is None else frame.within(table, inside), table)


def _outcome_extent(frame: Frame, response: Response) -> tuple[float, float, Totals]:
    outcome = response.read(frame)
    counts, trials = outcome.counts, outcome.trials
    observations = float(counts.sum()) if response.counts else float(len(frame))
    totals = Totals(
        len(frame),
        observations,
        observations,
        0.0,
        float(counts @ outcome.y if response.counts else outcome.y.sum()),
    )
    means = outcome.y
    if response.trials:
        means = outcome.y / trials
        totals = totals._replace(trials=counts @ trials, counted=counts @ (trials > 1))
    return means.min(initial=np.inf), means.max(initial=-np.inf), totals


def _check_outcome(frames: Chunks[Frame], response: Response) -> Totals:
    lows, highs, parts = zip(*frames.map(_outcome_extent, response), strict=True)
    low, high = min(lows), max(highs)
    if response.times and not high:
        raise DataError(f"There are no events: {response.outcome.label!r} is 0 in every row.")
    # An equal count over unequal exposures, or an equal proportion, still says something.
    informative = (response.offsets and response.family.distribution.means[1] > 1 and low) or (
        response.trials and 0 < low < 1
    )
    if low == high and not (informative or response.times):
        raise DataError(
            f"The outcome {response.outcome.label!r} never varies (it is always {low:g}"
            f"{' of the trials' if response.trials else ''}), so there is nothing to model."
        )
    return Totals(*(sum(column) for column in zip(*parts, strict=True)))


def _constancy(frame: Frame, source: Input, factors: list[Input]) -> tuple[int, int]:
    codes = group_codes(frame, *factors)
    return int(codes.max(initial=-1)) + 1, int(varies_within(codes, frame.numbers(source)))


def _sample(
    frame: Frame,
    response: Response,
    plan: Plan,
    random: Sequence[RandomColumns],
    time: tuple[Input, float] | None,
) -> Sample:
    if response.family.is_relative:
        return strata.with_risk_sets(plan.sample(frame), frame, response)
    return replace(
        plan.sample(frame),
        time=time and frame.numbers(time[0]) / time[1],
        groupings=tuple(each.read(frame) for each in random),
    )


def _encode(
    frame: Frame, encoding: Encoding, response: Response, sampling: Any, carry: Carry | None
) -> list[Rows]:
    values, outcome = encoding.read(frame), response.read(frame)
    sample = _sample(frame, response, *sampling)
    parts: Sequence[slice | np.ndarray] = spans(len(frame))
    carried = carry(frame) if carry else None
    if sample.sets is not None:
        parts = [slice(None)]
        if response.times and not sampling[0].required and sample.units is None:
            order = sorting(sample.sets.exits)  # So that each chunk adds to few cells.
            parts = [order[each] for each in spans(len(frame), _ROWS_IN_SETS)]
    elif sample.time is not None or len(sample.groupings) > 1:
        parts = [slice(None)]
    elif (codes := sample.groupings[0].codes if sample.groupings else sample.units) is not None:
        parts = whole_groups(codes)

    def encode(rows: slice | np.ndarray) -> Rows:
        found = Rows(
            encoding.matrix(values, rows, len(frame)), outcome.take(rows), sample.take(rows)
        )
        return found if carried is None else replace(found, carried=carried[:, rows])

    return list(parallel.in_order(encode, parts))
