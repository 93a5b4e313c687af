"""A formula and its data as a series along `at`, with no change in it yet."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from flexlogit.analyses.job import loaded, refuse_partitions
from flexlogit.analyses.regression import completed, fit_regression, fit_rows, known_dispersion
from flexlogit.design.dataset import Dataset
from flexlogit.design.formula import Formula, Input, term_label
from flexlogit.design.syntax import Name
from flexlogit.engine.matrix import Matrix
from flexlogit.errors import DataError, OptionError, check_choice
from flexlogit.methods.change.dependent import default_test
from flexlogit.methods.change.null import Null
from flexlogit.methods.change.resampling import Sampling, Verdict
from flexlogit.methods.change.series import SHAPES, Series
from flexlogit.options import ChangeOptions
from flexlogit.report.document import listed
from flexlogit.results.change import Calibration

_NO_LOCATION = "The outcome is fitted perfectly without a change, so the location means nothing."


class ChangeProblem:
    """The null model along `at`, ready to be tested or to have its threshold fitted."""

    def __init__(self, dataset: Dataset, options: ChangeOptions) -> None:
        self.dataset = dataset
        self.options = options
        self.shape = SHAPES[options.shape]
        self.sampling = Sampling(options.seed, options.draws)
        self.dispersion = known_dispersion(dataset, options.dispersion)
        self.notes = list(dataset.notes)
        self._source = Input.of(Name(options.at))
        self.variable = dataset.variables[self._source]
        self._check_variable()
        curved = [each.covariate for each in dataset.formula.smooths]
        self.dataset = dataset = dataset.along([self._source, *curved])
        self.formula, added = completed(dataset, self._null_formula())
        self.notes += added
        if self.formula.smooths:  # The null model settles their knots.
            self.encoding = fit_regression(dataset, self.formula, self.dispersion)[0]
        else:
            self.encoding = dataset.encoding(self.formula)
        self.series = self._series()
        self._check_size()

    def _check_variable(self) -> None:
        at, variable = self.options.at, self.variable
        if self._source.source == self.dataset.response.outcome.source:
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

    def _null_formula(self) -> Formula:
        formula, trend = self.dataset.formula, (self._source,)
        if self.shape.has_trend:
            lone = [term[0] for term in formula.terms if len(term) == 1]
            lines = [each for each in lone if each.treatment in ("center", "scale", "poly")]
            has_line = any(each.source == self._source.source for each in lines)
            return formula if has_line else formula.with_term(trend)
        if self.shape.bends and trend in formula.terms:
            self.notes.append(
                f"A {self.options.shape} is flat on one side, "
                f"so the linear term {self.options.at!r} was left out."
            )
            return formula.without_term(trend)
        return formula

    def _series(self) -> Series:
        frame = self.dataset.frames.items[0]
        values = self.encoding.read(frame)
        outcome = self.dataset.response.read(frame)
        along = frame.numbers(self._source)

        def encode(rows: np.ndarray) -> Matrix:
            return self.encoding.matrix(values, rows, len(frame))

        family, trim = self.dataset.family, self.options.trim
        sample = (
            self.dataset.sample(frame) if self.dataset.dependence or self.dataset.time else None
        )
        return Series.of(family, along, outcome, encode, trim, self.shape.mirrored, sample)

    def _check_size(self) -> None:
        if not self.series.ends.size:
            raise DataError(
                f"No candidate is left after trimming: no value of {self.options.at!r} has at "
                f"least {self.options.trim:.0%} of the rows on each side. Lower trim."
            )
        parameters = len(self.encoding.names) + self.shape.changes + (self.dispersion is None)
        if self.dataset.totals.observations <= parameters:
            raise DataError("There are too few rows for the terms and a change. Use fewer terms.")

    @property
    def rising(self) -> slice:
        """Puts the candidates in rising order of `at`, undoing a mirrored shape's reversal."""
        return slice(None, None, -1 if self.shape.mirrored else 1)

    @cached_property
    def null(self) -> Null:
        rows = self.series.chunks
        fit = fit_rows(self.dataset, self.formula, self.encoding, rows, self.dispersion)
        return Null.of(self.series, fit)

    def default_test(self) -> Verdict:
        return default_test(self.null, self.shape, self.sampling)

    def calibration(self, verdict: Verdict) -> Calibration:
        at = (self.variable.source,)
        others = [term_label(term) for term in self.formula.terms if term and term != at]
        effect = "a straight line in" if at in self.formula.terms else "no effect of"
        for smooth in self.formula.smooths:
            if smooth.covariate.source == at[0].source and smooth.by is None:
                effect = "a smooth curve in"
            else:
                others.append(smooth.label)
        null_model = f"{effect} {self.options.at}"
        if others:
            terms = listed(others) if len(others) < 9 else f"{len(others)} terms"
            null_model += f", adjusted for {terms}"
        statistic, p_value = float(verdict.statistic), float(verdict.p_value)
        return Calibration(verdict.method, statistic, p_value, verdict.draws, null_model)

    def cautions(self, verdict: Verdict, location: float) -> list[str]:
        if verdict.method == "none":
            note = _NO_LOCATION
            if self.shape.has_trend:
                note += " If it switches at one value, use shape='step'."
            return [note]
        at = self.options.at
        notes = []
        has_trend = any(self.options.at in each.columns for each in self.formula.inputs)
        if verdict.p_value <= 0.05 and not has_trend:
            cure = f"add {at} to the formula" if self.shape.jumps else "use shape='segmented'"
            notes.append(
                f"A steady trend in {at} would also reject this null model. "
                f"To test against a trend, {cure}."
            )
        if self.is_on_edge(location):
            notes.append(
                "The location is on the edge of the searched range; the change may lie beyond "
                f"it. Try a smaller trim than {self.options.trim:g}."
            )
        is_count = self.dataset.family.distribution.variance == "tested" and self.dispersion is None
        if is_count and self.series.observations < 15:
            notes.append(
                "So few rows give a weak test when over-dispersion is allowed for. If the "
                "counts cannot be over-dispersed, pass dispersion=1."
            )
        return notes

    def is_on_edge(self, location: float) -> bool:
        return bool(location <= self.series.stops[0] or location >= self.series.stops[-1])


@contextmanager
def loaded_problem(options: ChangeOptions, verb: str) -> Iterator[ChangeProblem]:
    check_choice("shape", options.shape, SHAPES)
    refuse_partitions(options, verb)
    with loaded(options, [Input.of(Name(options.at))]) as dataset:
        yield ChangeProblem(dataset, options)
