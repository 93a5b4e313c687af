"""A formula and its data as a series along `at`, with no change in it yet."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import numpy as np

from flexlogit import limits
from flexlogit.analyses.change.arranging import arranged
from flexlogit.analyses.job import loaded
from flexlogit.analyses.regression import completed, fit_regression, fit_rows, known_dispersion
from flexlogit.design.dataset import Dataset
from flexlogit.design.encoding import Variable
from flexlogit.design.formula import Formula, Input, SmoothRequest, column_input, term_label
from flexlogit.design.frame import Frame
from flexlogit.design.response import Response
from flexlogit.design.syntax import Name
from flexlogit.errors import DataError, LimitError, OptionError, check_choice, quoted
from flexlogit.methods.change.counting import first_test
from flexlogit.methods.change.locating import Located, locate
from flexlogit.methods.change.null import Null
from flexlogit.methods.change.resampling import Sampling, Verdict
from flexlogit.methods.change.shapes import SHAPES
from flexlogit.options import ChangeOptions
from flexlogit.report.document import listed
from flexlogit.results import axes
from flexlogit.results.breaks import Axis
from flexlogit.results.change import Calibration

_NO_LOCATION = "The outcome is fitted perfectly without a change, so the location means nothing."
_FEWEST_CURVED = 10  # Distinct values.


class ChangeProblem:
    """The null model along `at`, ready to be tested or to have its thresholds fitted."""

    def __init__(self, dataset: Dataset, options: ChangeOptions) -> None:
        self.dataset, self.options, self.shape = dataset, options, SHAPES[options.shape]
        self.sampling = Sampling(options.seed, options.draws)
        self.dispersion = known_dispersion(dataset, options.dispersion)
        self.notes = list(dataset.notes)
        self.variable = dataset.variables[
            dataset.named.get(options.at) or Input.of(Name(options.at))
        ]
        self._check_variable()
        self.axis = self._axis()
        self.dataset = dataset = self._as_series()
        self.formula, added = completed(dataset, self._null_formula())
        self.notes += added
        if self.formula.smooths:  # The null model settles their knots.
            self.encoding = fit_regression(dataset, self.formula, self.dispersion)[0]
        else:
            self.encoding = dataset.encoding(self.formula)
        self.series, self.groups = arranged(
            dataset, self.encoding, self.axis, self.shape, options.trim
        )
        self._check_size()

    def _check_variable(self) -> None:
        at, variable = self.options.at, self.variable
        if variable.source.source == self.dataset.response.outcome.source:
            raise OptionError(
                f"at={at!r} is the outcome. Name the covariate in which to look for a change."
            )
        if variable.levels:
            raise DataError(
                f"at={at!r} holds text, such as {variable.levels[0]!r}. "
                "It must hold numbers, or dates such as 2024-12-31 or 2024-12."
            )
        if variable.extent[0] == variable.extent[1]:
            raise DataError(f"at={at!r} is constant, so there is nowhere for a change to be.")

    def _axis(self) -> Axis:
        dataset, options = self.dataset, self.options
        name = options.by or options.effect_of
        if name is None:
            return Axis(self.variable)
        partner = dataset.variables[dataset.named.get(name) or Input.of(Name(name), "labels")]
        source, count = partner.source.source, len(partner.levels)
        if source in (self.variable.source.source, dataset.response.outcome.source):
            raise OptionError(
                f"{name!r} is the outcome or the threshold's own column. Name another."
            )
        # A factor that the formula has already keeps its own coding.
        written = [dataset.variables[term[0]] for term in dataset.formula.terms if len(term) == 1]
        partner = next(
            (
                each
                for each in written
                if each.source.source == source and len(each.levels) >= max(count, 1)
            ),
            partner,
        )
        count = len(partner.levels)
        if count == 1 or partner.extent[0] == partner.extent[1]:
            raise DataError(f"{name!r} is the same in every complete row.")
        if options.by:
            if count > limits.THRESHOLD_GROUPS:
                raise LimitError(
                    f"by={name!r} has {count:,} levels, and can have {limits.THRESHOLD_GROUPS}. "
                    "For a threshold in the effect of a number, use effect_of=."
                )
            return Axis(self.variable, by=partner)
        if count > 2:
            raise DataError(
                f"effect_of={name!r} has {count} levels ({quoted(partner.levels)}), not two. "
                "Compare two with subset=, or give each its own threshold with by=."
            )
        total, size = dataset.frames.total(_weighted_total, partner, dataset.response)
        return Axis(self.variable, effect_of=partner, centre=float(total / size))

    def _as_series(self) -> Dataset:
        """Each of `by`'s groups may be a series of its own."""
        dataset, by = self.dataset, self.axis.by
        candidates = [self.variable.source, *(each.covariate for each in dataset.formula.smooths)]
        if by and not dataset.dependence and dataset.frames.is_local:
            grouped = replace(dataset, plan=replace(dataset.plan, groups=by.source))
            if (grouped := grouped.along(candidates)).dependence.is_series:
                return grouped
        return dataset.along(candidates)

    def _null_formula(self) -> Formula:
        formula, at = self.dataset.formula, self.variable.source
        for partner in (each.source for each in self.axis.partners):
            lone = [
                term
                for term in formula.terms
                if len(term) == 1 and term[0].source == partner.source
            ]
            if self.axis.by or not lone:
                formula = replace(
                    formula, terms=tuple(each for each in formula.terms if each not in lone)
                )
                formula = formula.with_term((partner,))
            is_crossed = any(
                sorted(each.source for each in term) == sorted([at.source, partner.source])
                for term in formula.terms
            )
            if self.shape.has_trend and not is_crossed:
                formula = formula.with_term((at, partner))
        if self.axis.effect_of:
            return self._with_prognosis(formula)
        if self.shape.has_trend:
            return self._with_line(formula)
        if self.shape.bends and (at,) in formula.terms:
            self.notes.append(
                f"A {self.options.shape} is flat on one side, "
                f"so the linear term {self.options.at!r} was left out."
            )
            return formula.without_term((at,))
        return formula

    def _with_line(self, formula: Formula) -> Formula:
        at, lone = self.variable.source, [term[0] for term in formula.terms if len(term) == 1]
        lines = [each for each in lone if each.treatment in ("center", "scale", "poly")]
        has_line = any(each.source == at.source for each in lines)
        return formula if has_line else formula.with_term((at,))

    def _with_prognosis(self, formula: Formula) -> Formula:
        """What `at` does by itself must not pass for a change in the other's effect."""
        at, given = self.variable.source, self.dataset.formula
        if any(set(at.columns) & set(each.columns) for each in given.inputs):
            return self._with_line(formula) if self.shape.has_trend else formula
        distinct = np.unique(np.concatenate(list(self.dataset.frames.map(_some_values, at))))
        if distinct.size < _FEWEST_CURVED:
            self.notes.append(f"{at.label!r} was added as a term, for its own effect.")
            return self._with_line(formula)
        self.notes.append(f"s({at.label}) was added as a term, for its own effect.")
        formula = replace(formula, smooths=(*formula.smooths, SmoothRequest(at)))
        return self._with_line(formula) if self.shape.has_trend else formula

    def _check_size(self) -> None:
        at, trim = self.options.at, self.options.trim
        for each in (each for each in self.groups if not len(each)):
            by = self.axis.by
            where = f" where {by.source.label} is {by.levels[each.group or 0]!r}" if by else ""
            cure = (
                "Lower trim." if trim else "A slope needs two distinct values." * self.shape.bends
            )
            raise DataError(
                f"No candidate is left{where}: no value of {at!r} has "
                f"{f'at least {trim:.0%} of the' if trim else 'enough'} rows on each side. {cure}"
            )
        self.check_room(len(self.groups))

    def check_room(self, count: int) -> None:
        parameters = len(self.encoding.names) + count * self.shape.changes
        if self.dataset.totals.observations <= parameters + (self.dispersion is None):
            what = "a change" if count == 1 else f"{count} changes"
            raise DataError(f"There are too few rows for the terms and {what}. Use fewer.")

    @property
    def sign(self) -> int:
        """Takes the candidates' values to the user's."""
        return -1 if self.shape.mirrored else 1

    def in_units(self, z: float, group: int | None = None) -> float:
        return self.sign * float(self.groups[group or 0].in_units(z))

    def as_z(self, values: np.ndarray) -> np.ndarray:
        """In rising order."""
        candidates = self.groups[0]
        return np.sort(self.sign * values - candidates.origin) / candidates.unit

    @cached_property
    def null(self) -> Null:
        rows = self.series.chunks
        fit = fit_rows(self.dataset, self.formula, self.encoding, rows, self.dispersion)
        return Null.of(self.series, fit)

    @cached_property
    def tests(self) -> list[Verdict]:
        """Of no change, in each group."""
        arguments = self.shape, self.sampling, self.options.trim is None
        return [first_test(self.null.searching(each), *arguments) for each in self.groups]

    @property
    def verdict(self) -> Verdict:
        """The groups' smallest p-value, with Šidák's correction."""
        best = min(self.tests, key=lambda each: (each.p_value, -each.statistic))
        if len(self.tests) == 1 or best.p_value == 1:
            return best
        return replace(best, p_value=-math.expm1(len(self.tests) * math.log1p(-best.p_value)))

    @cached_property
    def likeliest(self) -> Located:
        """One threshold, or one in each group."""
        return locate(self.null, self.shape, self.groups, 1)

    @property
    def candidate(self) -> Located:
        """The same, where there is no sign of one. Near an end it would only fit noise."""
        cores = [each.core if self.options.trim is None else each for each in self.groups]
        return locate(self.null.searching(cores[0]), self.shape, cores, 1)

    def calibration(self, verdict: Verdict) -> Calibration:
        at = (self.variable.source,)
        others = [term_label(term) for term in self.formula.terms if term and term != at]
        effect = "a straight line in" if at in self.formula.terms else "no effect of"
        for smooth in self.formula.smooths:
            if smooth.covariate.source == at[0].source and len(smooth.inputs) == 1:
                effect = "a smooth curve in"
            else:
                others.append(smooth.label)
        null_model = f"{effect} {self.options.at}"
        if others:
            terms = listed(others) if len(others) < 9 else f"{len(others)} terms"
            null_model += f", adjusted for {terms}"
        statistic, p_value = float(verdict.statistic), float(verdict.p_value)
        return Calibration(verdict.method, statistic, p_value, verdict.draws, null_model)

    def cautions(self, verdict: Verdict, located: Located | None) -> list[str]:
        if verdict.method == "none":
            note = _NO_LOCATION
            if self.shape.has_trend:
                note += " If it switches at one value, use shape='step'."
            return [note]
        notes = []
        if located and located.wild:
            places = [
                axes.spelled(self.in_units(each), self.variable.is_date) for each in located.wild
            ]
            notes.append(
                f"Wild values at {self.options.at} = {quoted(places, 5).replace("'", '')} would "
                "have moved the location, so it was sought without them. Check them: they are in "
                "every other figure."
            )
        is_count = self.dataset.family.distribution.variance == "tested" and self.dispersion is None
        if is_count and self.dataset.totals.observations < 15:
            notes.append(
                "So few rows give a weak test when over-dispersion is allowed for. If the "
                "counts cannot be over-dispersed, pass dispersion=1."
            )
        return notes

    def edge_note(self) -> str:
        trim = self.options.trim
        return (
            "The location is on the edge of the searched range; the change may lie beyond it."
            + (f" Try a smaller trim than {trim:g}." if trim else "")
        )


def _weighted_total(frame: Frame, variable: Variable, response: Response) -> np.ndarray:
    outcome = response.read(frame)
    sizes = outcome.shares * outcome.trials
    return np.array([sizes @ variable.read(frame), sizes.sum()])


def _some_values(frame: Frame, source: Input) -> np.ndarray:
    return np.unique(frame.numbers(source))[:_FEWEST_CURVED]


@contextmanager
def loaded_problem(options: ChangeOptions) -> Iterator[ChangeProblem]:
    check_choice("shape", options.shape, SHAPES)
    with loaded(options, list(filter(None, [column_input(options.by, "labels")]))) as dataset:
        yield ChangeProblem(dataset, options)
