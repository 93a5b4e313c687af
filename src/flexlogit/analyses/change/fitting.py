"""`threshold`, from checked data to result."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import special

from flexlogit import limits
from flexlogit.analyses.baseline import with_baseline
from flexlogit.analyses.change.problem import ChangeProblem, loaded_problem
from flexlogit.analyses.job import model_fields
from flexlogit.analyses.regression import regression_fields
from flexlogit.design.scenario import Scenario
from flexlogit.errors import DataError, OptionError
from flexlogit.inference.bands import Correction
from flexlogit.inference.variance import Variance
from flexlogit.methods.change import estimation
from flexlogit.methods.change.counting import LEVEL, Counted, count_thresholds
from flexlogit.methods.change.estimation import ThresholdFit, joint_p_value
from flexlogit.methods.change.evidence import CLEAR, Evidence, weigh
from flexlogit.methods.change.homogeneity import p_differ
from flexlogit.methods.change.locating import Located
from flexlogit.methods.change.resampling import Verdict
from flexlogit.methods.change.shapes import Change
from flexlogit.options import ThresholdOptions
from flexlogit.results import axes
from flexlogit.results.breaks import Break, Choice
from flexlogit.results.estimates import COLUMNS, wald_table
from flexlogit.results.segments import slope_of
from flexlogit.results.threshold import ThresholdModel


def analyse(options: ThresholdOptions) -> ThresholdModel:
    with loaded_problem(options) as problem:
        if options.location is not None:
            return _known(options, problem)
        return threshold_model(options, problem)


def _fitted(options: ThresholdOptions, problem: ChangeProblem, located: Located) -> ThresholdFit:
    arguments = problem.shape, options.level, options.firth, options.cov_type
    return estimation.fit_thresholds(located, *arguments)


def threshold_model(options: ThresholdOptions, problem: ChangeProblem) -> ThresholdModel:
    """Where there is no threshold, and none was asked for, it has the best single candidate."""
    verdict, shape, counts = problem.verdict, problem.shape, options.counts
    problem.check_room(counts[0])
    if problem.axis.by:
        counted = Counted(None, max(counts[0], int(verdict.p_value <= LEVEL)), (verdict.p_value,))
    else:
        counted = count_thresholds(
            problem.null, shape, problem.sampling, lambda: problem.likeliest, verdict.p_value,
            counts, options.trim is None,
        )  # fmt: skip
    if counted.p_values[0] < verdict.p_value:
        verdict = replace(verdict, method="bound", p_value=counted.p_values[0], draws=0)
    located = counted.located or (problem.likeliest if counted.count else problem.candidate)
    found, evidence, differ = _fitted(options, problem, located), None, np.nan
    searched = found.located.tamed or found.located
    if verdict.p_value <= LEVEL:
        evidence = _evidence(problem, searched, [each.far for each in found.inflations])
        if any(each.on_edge for each in found.sets):  # One beyond the edge cannot be ruled out.
            evidence = evidence._replace(
                threshold=max(evidence.threshold, max(evidence) - CLEAR / 2)
            )
    choice = Choice(counted.count, counted.p_values, counts[0] > 0, evidence)
    if problem.axis.by:
        differ = p_differ(searched.maxima, found.sets, found.inflations, shape, problem.sampling)
    elif not choice.may_have_thresholds and counted.count > 1:
        found = _fitted(options, problem, problem.likeliest)
    notes = problem.cautions(verdict, found.located)
    if verdict.method != "none" and (choice.has_thresholds or evidence):
        notes += [problem.edge_note()] * any(each.on_edge for each in found.sets)
    if choice.may_have_thresholds:
        if counted.count > 1 and options.breaks is None:
            notes.append(
                "In a program, location, interval and effects are those of the strongest of the "
                f"{counted.count} changes, and segments has them all."
            )
        if 1 < counted.count == counts[-1] > counts[0]:
            notes.append(f"No more than {counts[-1]} thresholds were sought. Raise breaks.")
    p_values = _own_p_values(problem, found, choice)
    breaks = [_break(problem, found, place, each) for place, each in enumerate(p_values)]
    return _model(options, problem, found, verdict, breaks, replace(choice, p_differ=differ), notes)


def _evidence(problem: ChangeProblem, located: Located, scales: list[float]) -> Evidence:
    """Of the groups, only those that show a change have a say."""
    extent, shape = problem.as_z(np.array(problem.variable.extent)), problem.shape
    if not problem.axis.by:
        return weigh(located.maxima[0], shape, scales, extent)
    parts = zip(located.maxima, scales, problem.tests, strict=True)
    found = [
        weigh(each, shape, [scale], extent) for each, scale, test in parts if test.p_value <= LEVEL
    ]
    return Evidence(*np.sum(found, axis=0).tolist())


def _wald(problem: ChangeProblem, found: ThresholdFit, places: list[int]) -> float:
    size = problem.shape.changes
    columns = len(found.moved) + np.add.outer(np.multiply(places, size), range(size)).ravel()
    return joint_p_value(found.estimates, columns)


def _own_p_values(problem: ChangeProblem, found: ThresholdFit, choice: Choice) -> list[float]:
    """Of each threshold beside the others, allowing for the search."""
    count, shape = len(found.sets), problem.shape
    if problem.axis.by:
        return [each.p_value for each in problem.tests]
    if count == 1:
        return [choice.p_values[0]]
    tails = [_wald(problem, found, [place]) for place in range(count)]
    squares = special.chdtri(shape.changes, np.maximum(tails, 1e-300))
    factors = [problem.groups[0].multiplicity(shape, each) for each in squares]
    # The test that called for the last of them speaks for the weakest.
    most = choice.p_values[count - 1] if len(choice.p_values) >= count else 1.0
    return np.fmin(np.minimum(np.multiply(tails, factors), 1.0), most).tolist()


def _break(problem: ChangeProblem, found: ThresholdFit, place: int, p_value: float) -> Break:
    own, sign, fit = found.sets[place], problem.sign, found.variance.fit
    regions, is_open = sign * own.regions[::sign, ::sign], own.is_open[::sign]
    for side in (side for side in (0, -1) if is_open[side]):
        regions[side, side] = problem.variable.extent[side]
    logliks = found.logliks(np.append(own.falls, own.cutoff))
    return Break(
        location=sign * own.location,
        group=found.located.changes[place].group,
        regions=tuple(map(tuple, regions.tolist())),
        is_open=(is_open[0], is_open[1]),
        on_edge=own.on_edge,
        p_value=p_value,
        cutoff=fit.loglik_and_deviance[0] - float(logliks[-1]),
        stops=sign * own.values[::sign],
        heights=logliks[:-1][::sign],
    )


def _known(options: ThresholdOptions, problem: ChangeProblem) -> ThresholdModel:
    variable, (low, high) = problem.variable, problem.variable.extent
    values = np.unique(axes.from_user(options.location, variable, "location"))
    if values.size > limits.BREAKS:
        raise OptionError(f"location can have at most {limits.BREAKS} places.")
    if values[0] < low or values[-1] >= high:
        ends = " to ".join(axes.spelled(each, variable.is_date) for each in variable.extent)
        raise OptionError(
            f"location must leave rows on each side: {options.at!r} runs from {ends}."
        )
    changes = [Change(z, each.group) for each in problem.groups for z in problem.as_z(values)]
    problem.check_room(len(changes))
    if not estimation.is_identified(problem.null, problem.shape, changes):
        raise DataError(
            "A change at this location cannot be estimated: a segment has too few distinct values "
            f"of {options.at!r}, or the formula's own terms fit it already."
        )
    found = _fitted(options, problem, Located(problem.null, problem.shape, tuple(changes)))
    p_value = _wald(problem, found, list(range(len(changes))))
    statistic = special.chdtri(len(changes) * problem.shape.changes, max(p_value, 1e-300)) ** 0.5
    verdict = Verdict("wald", statistic, p_value, list, values[:0], values[:0])
    loglik, breaks = np.array(found.variance.fit.loglik_and_deviance[:1]), []
    for place, value in enumerate(np.tile(values[:: problem.sign], len(problem.groups)).tolist()):
        own = changes[place].group, ((value, value),), (False, False), False
        p_own = _wald(problem, found, [place])
        breaks.append(Break(value, *own, p_own, 0.0, np.array([value]), loglik))
    choice = Choice(values.size, (p_value,), True, None)
    return _model(options, problem, found, verdict, breaks, choice, [])


def _model(
    options: ThresholdOptions,
    problem: ChangeProblem,
    found: ThresholdFit,
    verdict: Verdict,
    breaks: list[Break],
    choice: Choice,
    notes: list[str],
) -> ThresholdModel:
    dataset, fit, steps = problem.dataset, found.variance.fit, len(found.moved)
    notes = [*problem.notes, *notes]
    arguments = problem.encoding, dataset, notes, options.level
    fields = regression_fields(found.variance, *arguments, has_changes=True)
    fields["edf"] += len(found.sets)  # The locations.
    held = np.pad(fields["estimates"].values - fit.coefficients, (steps, 0))  # By monotone curves.
    fields["estimates"] = replace(found.estimates, values=found.estimates.values + held)
    if fit.terms.spans:
        own = fields["correction"]
        parts = fields["smoothing_variance"], own.shift, own.variance
        fields["smoothing_variance"], *padded = (np.pad(each, (steps, 0)) for each in parts)
        fields["correction"] = Correction(*padded)
    model = ThresholdModel(
        **model_fields("threshold", options, dataset, fit),
        **fields,
        axis=problem.axis,
        shape=options.shape,
        unit=problem.sign * problem.groups[0].unit,
        found=tuple(breaks),
        moved=tuple(found.moved),
        choice=choice,
        calibration=problem.calibration(verdict),
        loglik_null=problem.null.source.loglik_and_deviance[0],
        rivals=tuple(found.rivals),
        line=_single_line(options, problem),
    )
    return with_baseline(model, dataset)


def _single_line(options: ThresholdOptions, problem: ChangeProblem) -> tuple[float, ...]:
    """A row of the coefficient table: the slope with no threshold, at typical values."""
    encoding, axis = problem.encoding, problem.axis
    typical = Scenario.typical(axis.after(encoding.variables), problem.dataset.raw, 2)
    slope = axis.of_effect(
        typical, lambda rows: slope_of(encoding, rows, axis.variable, axis.variable.typical)
    )
    has_slope = bool(np.abs(slope).max() * np.ptp(axis.variable.extent) > 1e-7)
    line = estimation.single_line(problem.null, has_slope)
    if line is None:
        return (np.nan,) * len(COLUMNS)
    estimates = Variance.of(line.finite(options.firth), options.cov_type).estimates
    contrast = np.zeros((1, estimates.values.size))
    per_unit = problem.sign / problem.groups[0].unit / axis.spread
    contrast[0, : slope.size if has_slope else 1] = slope if has_slope else per_unit
    return tuple(
        wald_table(estimates, contrast, pd.RangeIndex(1), options.level).to_numpy()[0].tolist()
    )
