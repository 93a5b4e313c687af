"""`change_test` and `threshold`, from checked data to result."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from flexlogit import limits
from flexlogit.analyses.job import (
    Job,
    dispersion_note,
    known_dispersion,
    separation_note,
    training_rows,
)
from flexlogit.design.dataset import Dataset
from flexlogit.design.formula import Input, term_label
from flexlogit.design.syntax import Name
from flexlogit.engine.matrix import Matrix
from flexlogit.errors import (
    DataError,
    FormulaError,
    OptionError,
    check_between,
    check_choice,
    check_whole,
)
from flexlogit.methods.change import estimation, two_means
from flexlogit.methods.change.locating import Profile
from flexlogit.methods.change.null import Null
from flexlogit.methods.change.resampling import Sampling, Verdict
from flexlogit.methods.change.scores import default_test
from flexlogit.methods.change.series import SHAPES, Series
from flexlogit.report.document import listed
from flexlogit.results.axes import thinned
from flexlogit.results.change import Calibration, ChangeTest
from flexlogit.results.estimates import COLUMNS, wald_table
from flexlogit.results.threshold import Rival, ThresholdModel

METHODS = ("auto", "multiplier", "asymptotic")
_PROFILE_POINTS = 1_000


@dataclass(frozen=True)
class ChangeOptions:
    at: str
    shape: str
    trim: float = 0.1
    method: str = "auto"
    draws: int | None = None
    dispersion: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.at, str):
            raise OptionError("at must name the column in which the threshold lies.")
        check_choice("shape", self.shape, SHAPES)
        check_choice("method", self.method, METHODS)
        check_between("trim", self.trim, 0, 0.5, or_low=True)
        if self.draws is not None:
            check_whole("draws", self.draws, 99, limits.DRAWS)

    def settings(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if value != getattr(ChangeOptions, name, None)
        }


class Problem:
    """The null model along `at`, ready to be tested or to have its threshold fitted."""

    def __init__(self, dataset: Dataset, options: ChangeOptions, seed: int) -> None:
        self.dataset, self.options, self.shape = dataset, options, SHAPES[options.shape]
        self.sampling, self.dispersion = (
            Sampling(seed, options.draws),
            known_dispersion(dataset, options.dispersion),
        )
        source, formula, self.notes = (
            Input.of(Name(options.at)),
            dataset.formula,
            list(dataset.notes),
        )
        self.variable = variable = dataset.variables[source]
        if formula.smooths:
            raise FormulaError(
                "A change is not fitted beside "
                f"{formula.smooths[0].label}. For a curve, use poly()."
            )
        if source.source == dataset.response.outcome.source:
            raise OptionError(
                f"at={options.at!r} is the outcome. Name the "
                "covariate in which to look for a change."
            )
        if variable.levels:
            raise DataError(
                f"at={options.at!r} holds text, such as "
                f"{variable.levels[0]!r}. It must hold numbers or dates."
            )
        if variable.extent[0] == variable.extent[1]:
            raise DataError(
                f"at={options.at!r} is constant, so there is nowhere for a change to be."
            )
        if self.shape.has_trend:
            formula = formula.with_term((source,))
        elif self.shape.bends and (source,) in formula.terms:
            formula = formula.without_term((source,))
            self.notes.append(
                f"A {options.shape} is flat on one side, so the linear "
                f"term {options.at!r} was left out."
            )
        self.formula, self.encoding = formula, dataset.encoding(formula)
        frame = dataset.frames.items[0]
        values, outcome = self.encoding.read(frame), dataset.response.read(frame)

        def encode(rows: np.ndarray) -> Matrix:
            return self.encoding.matrix(values, rows, len(frame))

        self.series = Series.of(
            dataset.family,
            frame.numbers(source),
            outcome,
            encode,
            options.trim,
            self.shape.mirrored,
        )
        if not self.series.ends.size:
            raise DataError(
                f"No candidate is left after trimming: no value of {options.at!r} has at least "
                f"{options.trim:.0%} of the rows on each side. Lower trim."
            )
        if dataset.totals.observations <= self.encoding.width + self.shape.changes + (
            self.dispersion is None
        ):
            raise DataError("There are too few rows for the terms and a change. Use fewer terms.")

    @cached_property
    def null(self) -> Null:
        return Null.of(self.series, self.encoding.names, bool(self.dataset.response.offsets))

    def default_test(self) -> Verdict:
        return default_test(self.null, self.shape, self.sampling, self.dispersion)

    def calibration(self, verdict: Verdict) -> Calibration:
        at = (self.variable.source,)
        others = [term_label(term) for term in self.formula.terms if term and term != at]
        null_model = (
            f"a straight line in {self.options.at}"
            if at in self.formula.terms
            else f"no effect of {self.options.at}"
        )
        if others:
            null_model += (
                f", adjusted for {listed(others) if len(others) < 9 else f'{len(others)} terms'}"
            )
        return Calibration(
            verdict.method,
            float(verdict.statistic),
            float(verdict.p_value),
            verdict.draws,
            null_model,
        )

    def cautions(self, verdict: Verdict, location: float) -> list[str]:
        notes, at = [], self.options.at
        if verdict.method == "none":
            cure = " If it switches at one value, use shape='step'." * self.shape.has_trend
            return [
                "The outcome is fitted perfectly without a change, so "
                f"the location means nothing.{cure}"
            ]
        if verdict.p_value <= 0.05 and (self.variable.source,) not in self.formula.terms:
            cure = f"add {at} to the formula" if self.shape.jumps else "use shape='segmented'"
            notes.append(
                f"A steady trend in {at} would also reject this null "
                f"model. To test against a trend, {cure}."
            )
        if self.is_on_edge(location):
            notes.append(
                "The location is on the edge of the searched range; the change may lie beyond "
                f"it. Try a smaller trim than {self.options.trim:g}."
            )
        is_count = self.dataset.family.name != "gaussian" and self.dispersion is None
        if is_count and self.series.observations < 15:
            notes.append(
                "So few rows give a weak test when over-dispersion is allowed for. If the "
                "counts cannot be over-dispersed, pass dispersion=1."
            )
        return notes

    def is_on_edge(self, location: float) -> bool:
        return bool(location <= self.series.stops[0] or location >= self.series.stops[-1])


@contextmanager
def _problem(job: Job, options: ChangeOptions, verb: str) -> Iterator[Problem]:
    job.refuse_partitions(verb)
    with job.loaded([Input.of(Name(options.at))]) as dataset:
        yield Problem(dataset, options, job.seed)


def test(job: Job, options: ChangeOptions) -> ChangeTest:
    with _problem(job, options, "change_test") as problem:
        series = problem.series
        means: Sequence[float | None] = None, None
        is_two_means = problem.null.is_constant and options.shape == "step"
        if options.method == "auto":
            verdict, location = (
                problem.default_test(),
                Profile(problem.null, problem.shape).location,
            )
            if is_two_means:
                means = series.means_around(location)
        elif not is_two_means:
            raise OptionError(
                f"method={options.method!r} is the published test, for a step with no covariates "
                "or offset. Use method='auto', which adjusts for them and takes every shape."
            )
        else:
            process, location = two_means.least_squares(series)
            means = series.means_around(location)
            if options.method == "multiplier":
                verdict = two_means.multiplier(series, process, problem.sampling)
            else:
                verdict = two_means.asymptotic(series, process)
            problem.notes.append(
                "The published test assumes equal variances and a "
                "large sample. method='auto' does not."
            )
        order = slice(None, None, -1 if problem.shape.mirrored else 1)
        return ChangeTest(
            about=job.about("change_test", problem.dataset, options.settings()),
            notes=problem.notes + problem.cautions(verdict, location),
            variable=problem.variable,
            shape=options.shape,
            calibration=problem.calibration(verdict),
            best=float(series.in_units(location)),
            critical=verdict.critical_values,
            stops=series.values[verdict.ends - 1][order],
            heights=verdict.process[order],
            alpha=means[0],
            beta=means[1],
        )


def fit(job: Job, options: ChangeOptions) -> ThresholdModel:
    with _problem(job, options, "threshold") as problem:
        return threshold_model(job, problem, problem.default_test())


def threshold_model(job: Job, problem: Problem, verdict: Verdict) -> ThresholdModel:
    series, dataset = problem.series, problem.dataset
    profile = Profile(problem.null, problem.shape)
    found = estimation.fit_threshold(profile, problem.dispersion, job.level)
    stops, values = profile.drawn(thinned(profile.stops.size, _PROFILE_POINTS), found.interval)
    order = slice(None, None, -1 if problem.shape.mirrored else 1)
    low, high = series.in_units(np.array(found.interval))[order].tolist()
    logliks = estimation.full_loglik(
        series, np.append(values, [profile.value, problem.null.loglik])
    )
    model = ThresholdModel(
        about=job.about("threshold", dataset, problem.options.settings()),
        notes=problem.notes
        + problem.cautions(verdict, found.location)
        + dispersion_note(dataset, found.scale, problem.dispersion),
        response=dataset.response,
        encoding=problem.encoding,
        estimates=found.best,
        loglik=float(logliks[-2]),
        training=training_rows(dataset),
        variable=problem.variable,
        shape=problem.options.shape,
        unit=series.unit,
        best=float(series.in_units(found.location)),
        ends=(low, high),
        calibration=problem.calibration(verdict),
        loglik_null=float(logliks[-1]),
        cutoff=found.cutoff,
        stops=series.in_units(stops)[order],
        heights=logliks[:-2][order],
        rivals=tuple(Rival(fall, other) for fall, other in found.rivals),
        line=_single_line(problem, job.level),
        on_edge=problem.is_on_edge(found.location),
    )
    if (
        not model.on_edge
        and verdict.method != "none"
        and (problem.is_on_edge(found.interval[0]) or problem.is_on_edge(found.interval[1]))
    ):
        model.notes.append(
            "The interval reaches the edge of the searched range, so the data "
            "do not bound the threshold on that side."
        )
    if found.best.diverging.size:
        sides = model.effects.index[:2][np.isinf(model.effects["estimate"][:2])]
        names = [*model.coefficients.index[np.isinf(model.coefficients["estimate"])], *sides]
        model.notes.extend(
            separation_note(
                names, " The test of a change is still valid." * (verdict.method != "none")
            )
        )
    return model


def _single_line(problem: Problem, level: float) -> tuple[float, ...]:
    """A row of the coefficient table: the slope of `at` with no threshold."""
    names, at = problem.encoding.names, problem.options.at
    place = names.index(at) if at in names else None
    line = estimation.single_line(problem.null, place is not None, problem.dispersion)
    if line is None:
        return (np.nan,) * len(COLUMNS)
    unit = problem.series.unit if place is None else problem.encoding.scale[place]
    contrast = np.eye(line.values.size)[[place or 0]] / unit
    return tuple(wald_table(line, contrast, pd.RangeIndex(1), level).to_numpy()[0].tolist())
