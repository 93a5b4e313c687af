"""`threshold`, from checked data to result."""

import numpy as np
import pandas as pd

from flexlogit.analyses.change.options import ChangeOptions
from flexlogit.analyses.change.problem import Problem, loaded_problem
from flexlogit.analyses.job import Job, dispersion_note, separation_note, training_rows
from flexlogit.methods.change import estimation
from flexlogit.methods.change.locating import Profile
from flexlogit.methods.change.resampling import Verdict
from flexlogit.results.axes import thinned
from flexlogit.results.estimates import COLUMNS, wald_table
from flexlogit.results.threshold import Rival, ThresholdModel

_PROFILE_POINTS = 1_000


def fit(job: Job, options: ChangeOptions) -> ThresholdModel:
    with loaded_problem(job, options, "threshold") as problem:
        return threshold_model(job, problem, problem.default_test())


def threshold_model(job: Job, problem: Problem, verdict: Verdict) -> ThresholdModel:
    series, dataset = problem.series, problem.dataset
    profile = Profile(problem.null, problem.shape)
    found = estimation.fit_threshold(profile, problem.dispersion, job.level)
    stops, values = profile.drawn(thinned(profile.stops.size, _PROFILE_POINTS), found.interval)
    low, high = series.in_units(np.array(found.interval))[problem.rising].tolist()
    partial_logliks = np.append(values, [profile.value, problem.null.loglik])
    logliks = estimation.full_loglik(series, partial_logliks)
    notes = [
        *problem.notes,
        *problem.cautions(verdict, found.location),
        *dispersion_note(dataset, found.scale, problem.dispersion),
    ]
    model = ThresholdModel(
        about=job.about("threshold", dataset, problem.options.settings()),
        notes=notes,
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
        stops=series.in_units(stops)[problem.rising],
        heights=logliks[:-2][problem.rising],
        rivals=tuple(Rival(fall, other) for fall, other in found.rivals),
        line=_single_line(problem, job.level),
        on_edge=problem.is_on_edge(found.location),
    )
    was_tested = verdict.method != "none"
    if was_tested and not model.on_edge and any(map(problem.is_on_edge, found.interval)):
        model.notes.append(
            "The interval reaches the edge of the searched range, so the data "
            "do not bound the threshold on that side."
        )
    if found.best.diverging.size:
        sides = model.effects.index[:2][np.isinf(model.effects["estimate"][:2])]
        names = [*model.coefficients.index[np.isinf(model.coefficients["estimate"])], *sides]
        comfort = " The test of a change is still valid." if was_tested else ""
        model.notes.extend(separation_note(names, comfort))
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
