"""`smooth`, from checked data to result."""

from dataclasses import replace

import numpy as np

from flexlogit import limits
from flexlogit.analyses.job import (
    Job,
    dispersion_note,
    known_dispersion,
    separation_note,
    training_rows,
)
from flexlogit.design.dataset import Dataset
from flexlogit.design.encoding import Curve, Encoding
from flexlogit.design.formula import Formula, Input, SmoothRequest
from flexlogit.design.frame import Frame
from flexlogit.design.splines import Sketch, Spline
from flexlogit.engine.families import gaussian_loglik
from flexlogit.errors import DataError, FormulaError, LimitError, OptionError, check_choice
from flexlogit.methods.smooth import resolution
from flexlogit.methods.smooth.fitting import Fit, Fitter
from flexlogit.methods.smooth.inference import COV_TYPES, infer
from flexlogit.methods.smooth.terms import SmoothTerm
from flexlogit.results.base import About
from flexlogit.results.estimates import Estimates
from flexlogit.results.smooth import SmoothModel, SmoothSummary


def analyse(job: Job, firth: bool = False, cov_type: str | None = None, dispersion: float | None = None) -> SmoothModel:
    settings = {"firth": firth or None, "cov_type": cov_type, "dispersion": dispersion}
    groups = job.request.groups
    cov_type = cov_type or ("model" if groups is None else "cluster")
    check_choice("cov_type", cov_type, COV_TYPES)
    if (cov_type == "cluster") != (groups is not None):
        raise OptionError("cov_type='cluster' and groups=, the column that names the clusters, go together.")
    if firth and job.request.family == "gaussian":
        raise OptionError("firth is for the binomial and poisson families; gaussian fits cannot separate.")
    with job.loaded() as dataset:
        return smooth_model(job.about("smooth", dataset, settings), dataset, firth, cov_type, dispersion)


def smooth_model(
    about: About, dataset: Dataset, firth: bool = False, cov_type: str = "model", dispersion: float | None = None
) -> SmoothModel:
    known = known_dispersion(dataset, dispersion)
    encoding, fitter, fit, notes = _fit_growing(dataset, known, firth)
    likelihood, totals = fitter.likelihood, dataset.totals
    loglik, deviance = likelihood.full(fit.parameters)
    saturated = likelihood.at(fit.parameters).saturated_rows
    found = infer(fitter, fit, cov_type)
    if dataset.family.name == "gaussian":
        loglik = float(gaussian_loglik(deviance, totals.observations))
    summaries = [
        SmoothSummary(t.edf, t.p_value, t.p_nonlinear, t.charge, float(np.sqrt(fit.penalty[span.stop - 1] / (2 * totals.trials))))
        for t, span in zip(found.tests, fitter.spans, strict=True)
    ]
    estimates = Estimates(
        likelihood.coefficients(fit.parameters),
        likelihood.in_coefficients(found.covariance),
        likelihood.coefficients(found.diverging),
        found.spare,
    )
    model = SmoothModel(
        about=about,
        notes=[*dataset.notes, *notes, *dispersion_note(dataset, fit.scale, known)],
        response=dataset.response,
        encoding=encoding,
        estimates=estimates,
        loglik=loglik,
        training=training_rows(dataset),
        summaries=tuple(summaries),
        band_covariance=likelihood.in_coefficients(found.band_covariance),
        deviance=deviance,
        edf=float(fit.freedom.sum()),
        dispersion=float(fit.scale),
        cov_type=cov_type,
        firth=bool(firth),
    )
    model.notes.extend(_cautions(model, saturated))
    return model


def _cautions(model: SmoothModel, saturated: int) -> list[str]:
    notes = []
    if model.estimates.diverging.size:
        linear = model.coefficients.index[np.isinf(model.coefficients["estimate"])]
        curves = model.smooths.index[model.smooths["p_value"].isna()]
        notes += separation_note([*linear, *curves], " firth=True gives finite estimates.")
    elif saturated:
        notes.append(
            f"{saturated:,} rows are fitted at a {model.family.mean_name} of practically 0"
            f"{' or 1' * (model.family.name == 'binomial')}. The data say little about the fit there."
        )
    if model.cov_type == "cluster" and model.estimates.spare < 29:
        notes.append(f"There are only {model.estimates.spare + 1:.0f} groups; cluster-robust intervals tend to be too narrow below 30.")
    return notes


def _sketch(frame: Frame, source: Input) -> Sketch:
    return Sketch.of(frame.numbers(source))


def _completed(dataset: Dataset) -> tuple[Formula, list[str]]:
    """A curve per level needs a level for each curve."""
    formula, notes = dataset.formula, []
    for smooth in formula.smooths:
        by = smooth.by
        if by is not None and by.treatment not in ("plain", "labels"):
            raise FormulaError(f"by= takes a column or arithmetic on columns, not {by.label}.")
        if by is not None and dataset.variables[by].levels and (by,) not in formula.terms:
            formula = formula.with_term((by,))
            notes.append(f"{by.label!r} was added as a term, to give each of its curves a level.")
        own = [(each,) for each in formula.inputs if each.source == smooth.covariate.source and each.treatment == "plain"]
        if by is None and smooth.order > 1 and set(own) & set(formula.terms):
            raise FormulaError(
                f"{smooth.covariate.label!r} is both a linear term and in {smooth.label}, which already "
                "includes a straight line. Remove the linear term; p_nonlinear tests for curvature."
            )
    has_level = any(all(dataset.variables[each].levels for each in term) for term in formula.terms)
    if formula.smooths and not has_level:
        raise FormulaError("Curves are centred, so the formula needs its intercept. Remove the 0 or -1.")
    return formula, notes


def _first_knots(request: SmoothRequest, sketch: Sketch, trials: float, room: int) -> int:
    name = request.covariate.label
    if sketch.distinct <= max(request.order, 2):
        raise DataError(
            f"{name!r} has only {sketch.distinct} distinct values, too few for {request.label} of order "
            f"{request.order}. Use it as a linear term or as a factor, C({name})."
        )
    if request.all_knots and sketch.distinct > limits.KNOTS:
        raise LimitError(
            f'knots="all" allows {limits.KNOTS:,} distinct values, and {name!r} has {sketch.distinct:,}. '
            "Leave it out: the default basis grows as the data need."
        )
    if request.all_knots:
        return sketch.distinct
    return request.k or max(min(resolution.starting_knots(request.order, trials), room), 5)


def _fit_growing(dataset: Dataset, dispersion: float | None, firth: bool) -> tuple[Encoding, Fitter, Fit, list[str]]:
    """Fit, and fit again with more knots for any curve that has too few."""
    formula, notes = _completed(dataset)
    linear, requests = dataset.encoding(formula), formula.smooths
    sketches = [Sketch.merged(dataset.frames.map(_sketch, each.covariate)) for each in requests]
    copies = [len(dataset.variables[each.by].levels) or 1 if each.by else 1 for each in requests]
    room = min(resolution.MOST_KNOTS, (limits.COEFFICIENTS - len(linear.names)) // max(sum(copies), 1) - 4)
    counts = [
        _first_knots(request, sketch, dataset.totals.trials / copy, room)
        for request, sketch, copy in zip(requests, sketches, copies, strict=True)
    ]
    for attempt in range(8):
        place = linear.inputs.index
        curves = [
            Curve(place(each.covariate), place(each.by) if each.by else None, Spline(sketch.knots(count, each.k is None and 2 * count < room), each.order))
            for each, sketch, count in zip(requests, sketches, counts, strict=True)
        ]
        encoding = replace(linear, curves=tuple(curves))
        fitter = _fitter(dataset, encoding, formula, firth)
        fit = fitter.fit(dispersion)
        edfs = np.split([fit.freedom[span.whole].sum() for span in fitter.spans], np.cumsum(copies))
        misfits = resolution.misfits(fitter.likelihood, fit, len(curves))
        needs = [resolution.needed_knots(c.spline, e.max(), m and attempt < 3) for c, e, m in zip(curves, edfs, misfits, strict=False)]
        short = [i for i, need in enumerate(needs) if need > curves[i].spline.knots.size < sketches[i].distinct]
        growing = [i for i in short if requests[i].k is None and counts[i] < min(room, sketches[i].distinct)]
        if not growing:
            break
        for i in growing:
            counts[i] = min(max(round(1.3 * needs[i]), round(1.5 * counts[i])), room)
        del fitter  # Or two encodings of the rows would be in memory at once.
    notes += [
        f"{requests[i].label} uses most of its {counts[i]} knots, and may be too stiff. Raise k."
        for i in short
        if edfs[i].max() > 0.7 * counts[i]
    ]
    return encoding, fitter, fit, notes


def _fitter(dataset: Dataset, encoding: Encoding, formula: Formula, firth: bool) -> Fitter:
    requests = dict(zip(map(id, encoding.curves), formula.smooths, strict=True))
    # A varying coefficient keeps its level, unless an earlier term already supplies that.
    levelled = {term[0] for term in formula.terms if len(term) == 1}
    terms = []
    for curve, level, label, columns in encoding.splines():
        request = requests[id(curve)]
        centred = request.by is None or level is not None or request.by in levelled
        levelled.update(filter(None, [request.by]))
        penalty = None if request.lam is None else 2 * dataset.totals.trials * request.lam**2
        terms.append(SmoothTerm(label, curve.spline, columns, centred, penalty))
    return Fitter(dataset.rows(encoding).kept(), dataset.family, encoding.names, terms, dataset.totals.observations, firth)
