"""`threshold`, from checked data to result."""

import numpy as np
import pandas as pd

from flexlogit.analyses.change.problem import ChangeProblem, loaded_problem
from flexlogit.analyses.job import model_fields
from flexlogit.analyses.regression import regression_fields
from flexlogit.design.scenario import Scenario
from flexlogit.inference.variance import Variance
from flexlogit.methods.change import estimation
from flexlogit.methods.change.resampling import Verdict
from flexlogit.options import ThresholdOptions
from flexlogit.results.axes import thinned
from flexlogit.results.estimates import COLUMNS, wald_table
from flexlogit.results.threshold import ThresholdModel, slope_of

_PROFILE_POINTS = 1_000


def analyse(options: ThresholdOptions) -> ThresholdModel:
    with loaded_problem(options, "threshold") as problem:
        return threshold_model(options, problem, problem.default_test())


def threshold_model(
    options: ThresholdOptions, problem: ChangeProblem, verdict: Verdict
) -> ThresholdModel:
    series, dataset, null = problem.series, problem.dataset, problem.null
    found = estimation.fit_threshold(
        null, problem.shape, options.level, options.firth, options.cov_type
    )
    profile, fit = found.profile, found.variance.fit
    stops, values = profile.drawn(thinned(profile.stops.size, _PROFILE_POINTS), found.interval)
    low, high = series.in_units(np.array(found.interval))[problem.rising].tolist()
    logliks = found.logliks(np.append(values, profile.value - found.cutoff))
    notes = [*problem.notes, *problem.cautions(verdict, profile.location)]
    on_edge = problem.is_on_edge(profile.location)
    if verdict.method != "none" and not on_edge and any(map(problem.is_on_edge, found.interval)):
        notes.append(
            "The interval reaches the edge of the searched range, so the data "
            "do not bound the threshold on that side."
        )
    fields = regression_fields(found.variance, problem.encoding, dataset, notes, options.level)
    return ThresholdModel(
        **model_fields("threshold", options, dataset, fit),
        **fields | {"edf": fields["edf"] + 1},  # With the location.
        estimates=found.estimates,
        variable=problem.variable,
        shape=options.shape,
        unit=series.unit,
        best=float(series.in_units(profile.location)),
        ends=(low, high),
        calibration=problem.calibration(verdict),
        loglik_null=null.source.loglik_and_deviance[0],
        cutoff=fit.loglik_and_deviance[0] - float(logliks[-1]),
        stops=series.in_units(stops)[problem.rising],
        heights=logliks[:-1][problem.rising],
        rivals=tuple(found.rivals),
        line=_single_line(options, problem),
        on_edge=on_edge,
    )


def _single_line(options: ThresholdOptions, problem: ChangeProblem) -> tuple[float, ...]:
    """A row of the coefficient table: the slope of `at` with no threshold, at typical values."""
    encoding, variable = problem.encoding, problem.variable
    typical = Scenario.typical((*encoding.variables, variable), problem.dataset.raw, 2)
    slope = slope_of(encoding, typical, variable, variable.typical)
    has_slope = bool(slope.any())
    line = estimation.single_line(problem.null, has_slope)
    if line is None:
        return (np.nan,) * len(COLUMNS)
    estimates = Variance.of(line.finite(options.firth), options.cov_type).estimates
    contrast = np.zeros((1, estimates.values.size))
    contrast[0, : slope.size if has_slope else 1] = slope if has_slope else 1 / problem.series.unit
    return tuple(
        wald_table(estimates, contrast, pd.RangeIndex(1), options.level).to_numpy()[0].tolist()
    )
