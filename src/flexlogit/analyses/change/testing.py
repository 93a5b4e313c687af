"""`change_test`, from checked data to result."""

import numpy as np

from flexlogit.analyses.change.problem import ChangeProblem, loaded_problem
from flexlogit.analyses.job import about
from flexlogit.errors import OptionError
from flexlogit.families import Family
from flexlogit.fitting.rows import Rows
from flexlogit.methods.change import two_means
from flexlogit.methods.change.counting import LEVEL
from flexlogit.methods.change.resampling import Verdict
from flexlogit.options import ChangeTestOptions
from flexlogit.results.change import ChangeTest


def analyse(options: ChangeTestOptions) -> ChangeTest:
    with loaded_problem(options) as problem:
        null, located, group = problem.null, None, 0
        is_two_means = null.is_constant and options.shape == "step"
        if options.method == "auto":
            verdict, located = problem.verdict, problem.likeliest
            group = [each.process is verdict.process for each in problem.tests].index(True)
            location = located.changes[group].location
        elif problem.dataset.dependence or problem.series.whole is None:
            raise OptionError(
                f"method={options.method!r} is the published test, for independent rows of equal "
                "weight, and not for Dask. Use method='auto'."
            )
        elif is_two_means:
            verdict, location = _published_test(problem, options.method)
            problem.notes.append(
                "The published test assumes equal variances and a large sample. "
                "method='auto' does not."
            )
        else:
            raise OptionError(
                f"method={options.method!r} is the published test, for a step with no covariates "
                "or offset. Use method='auto', which adjusts for them and takes every shape."
            )
        alpha = beta = None
        if null.is_level and options.shape == "step":
            sums = problem.series.chunks.total(_side_sums, problem.dataset.family, location)
            alpha, beta = (sums[0] / sums[1]).tolist()
        notes, stops = (
            problem.notes + problem.cautions(verdict, located),
            problem.groups[group].stops,
        )
        if verdict.method != "none":
            notes += _trend_notes(problem, verdict)
            notes += [problem.edge_note()] * (not stops[0] < location < stops[-1])
        fit = (
            located.fit
            if located and (problem.dataset.dependence or problem.dataset.time)
            else None
        )
        return ChangeTest(
            about=about("change_test", options, problem.dataset, fit),
            notes=notes,
            axis=problem.axis,
            group=problem.groups[group].group,
            shape=options.shape,
            calibration=problem.calibration(verdict),
            best=problem.in_units(location, group),
            critical=verdict.critical_values,
            stops=problem.sign * verdict.values[:: problem.sign],
            heights=verdict.process[:: problem.sign],
            alpha=alpha,
            beta=beta,
        )


def _side_sums(rows: Rows, family: Family, location: float) -> np.ndarray:
    """Of the outcomes and of the trials, at or below the location and above it."""
    outcome, is_above = rows.outcome, rows.carried[0] > location
    parts = (outcome.shares * each for each in (family.observed(outcome), outcome.trials))
    return np.array([[each[~is_above].sum(), each[is_above].sum()] for each in parts])


def _trend_notes(problem: ChangeProblem, verdict: Verdict) -> list[str]:
    at, columns = problem.options.at, set(problem.variable.source.columns)
    if verdict.p_value > LEVEL or any(
        columns & set(each.columns) for each in problem.formula.inputs
    ):
        return []
    cure = f"add {at} to the formula" if problem.shape.jumps else "use shape='segmented'"
    return [
        f"A steady trend in {at} would also reject this null model. "
        f"To test against a trend, {cure}."
    ]


def _published_test(problem: ChangeProblem, method: str) -> tuple[Verdict, float]:
    """The verdict, and the location of the step."""
    process, location = two_means.least_squares(problem.series)
    if method == "multiplier":
        return two_means.multiplier(problem.series, process, problem.sampling), location
    return two_means.asymptotic(problem.series, process), location
