"""From smooth terms to a fit whose curves have enough knots."""

import itertools
from dataclasses import replace

from flexlogit import limits
from flexlogit.design.dataset import Dataset
from flexlogit.design.encoding import Curve, Encoding
from flexlogit.design.formula import Formula, Input, SmoothRequest
from flexlogit.design.frame import Frame
from flexlogit.design.splines import Sketch, Spline
from flexlogit.engine import parallel
from flexlogit.engine.chunks import CHUNK_ROWS
from flexlogit.errors import DataError, FormulaError, LimitError
from flexlogit.methods.smooth import resolution
from flexlogit.methods.smooth.fitting import Fit, Fitter
from flexlogit.methods.smooth.terms import SmoothTerm

_MOST_DOUBLINGS = 3  # For misfit alone, which more knots may never cure.


def _sketches(frame: Frame, sources: list[Input]) -> list[Sketch]:
    columns = [frame.numbers(source) for source in sources]
    if len(frame) > CHUNK_ROWS:
        return list(parallel.in_order(Sketch.of, columns))
    return [Sketch.of(column) for column in columns]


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
        own = [
            (each,)
            for each in formula.inputs
            if each.source == smooth.covariate.source and each.treatment == "plain"
        ]
        if by is None and smooth.order > 1 and set(own) & set(formula.terms):
            raise FormulaError(
                f"{smooth.covariate.label!r} is both a linear term and "
                f"in {smooth.label}, which already "
                "includes a straight line. Remove the linear term; p_nonlinear tests for curvature."
            )
    has_level = any(all(dataset.variables[each].levels for each in term) for term in formula.terms)
    if formula.smooths and not has_level:
        raise FormulaError(
            "Curves are centred, so the formula needs its intercept. Remove the 0 or -1."
        )
    return formula, notes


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
        extent = dataset.variables[request.by].extent if request.by and level is None else (1.0,)
        reach = max(map(abs, extent))
        terms.append(SmoothTerm(label, curve.spline, columns, centred, penalty, reach))
    return Fitter(
        dataset.rows(encoding).kept(),
        dataset.family,
        encoding.names,
        terms,
        dataset.totals.observations,
        firth,
    )


class _Knots:
    """One smooth term's knots, and how many it is to have."""

    def __init__(self, dataset: Dataset, request: SmoothRequest, sketch: Sketch, room: int) -> None:
        self.request, self.sketch, self.room = request, sketch, room
        name, distinct = request.covariate.label, self.sketch.distinct
        if distinct <= max(request.order, 2):
            raise DataError(
                f"{name!r} has only {distinct} distinct values, too few for {request.label} of "
                f"order {request.order}. Use it as a linear term or as a factor, C({name})."
            )
        if request.all_knots and distinct > limits.KNOTS:
            raise LimitError(
                f'knots="all" allows {limits.KNOTS:,} distinct values, and {name!r} has '
                f"{distinct:,}. Leave it out: the default basis grows as the data need."
            )
        trials = dataset.totals.trials / _copies(dataset, request)
        usual = max(min(resolution.starting_knots(request.order, trials), room), 5)
        self.count = distinct if request.all_knots else request.k or usual

    def curve(self, linear: Encoding) -> Curve:
        request, place = self.request, linear.inputs.index
        knots = self.sketch.knots(self.count, request.k is None and 2 * self.count < self.room)
        by = place(request.by) if request.by else None
        return Curve(place(request.covariate), by, Spline(knots, request.order))

    def grow(self, spline: Spline, edf: float, misfits: bool) -> bool:
        """Whether it needed more knots, and could have them."""
        needed = resolution.needed_knots(spline, edf, misfits)
        is_free = self.request.k is None and self.count < min(self.room, self.sketch.distinct)
        if is_free and needed > spline.knots.size:
            self.count = min(round(max(1.3 * needed, 1.5 * self.count)), self.room)
            return True
        return False


def _copies(dataset: Dataset, request: SmoothRequest) -> int:
    return dataset.variables[request.by].width(True) if request.by else 1


def fit_growing(
    dataset: Dataset, dispersion: float | None, firth: bool
) -> tuple[Encoding, Fitter, Fit, list[str]]:
    """Fit, and fit again with more knots for any curve that has too few."""
    formula, notes = _completed(dataset)
    linear, copies = dataset.encoding(formula), [_copies(dataset, each) for each in formula.smooths]
    room = (limits.COEFFICIENTS - len(linear.names)) // max(sum(copies), 1) - 4
    covariates = [each.covariate for each in formula.smooths]
    sketches = dataset.frames.map(_sketches, covariates) if covariates else []
    terms = [
        _Knots(dataset, each, Sketch.merged(parts), min(room, resolution.MOST_KNOTS))
        for each, parts in zip(formula.smooths, zip(*sketches, strict=True), strict=True)
    ]
    for attempt in itertools.count():
        fitter = None  # Or two encodings of the rows would be in memory at once.
        encoding = replace(linear, curves=tuple(term.curve(linear) for term in terms))
        fitter = _fitter(dataset, encoding, formula, firth)
        fit = fitter.fit(dispersion)
        by_spline = iter([fit.freedom[span.whole].sum() for span in fitter.spans])
        edfs = [max(itertools.islice(by_spline, count)) for count in copies]
        misfits = resolution.misfits(fitter.likelihood, fit, fitter.observations, len(terms))
        grown = [
            term.grow(curve.spline, edf, misfit and attempt < _MOST_DOUBLINGS)
            for term, curve, edf, misfit in zip(terms, encoding.curves, edfs, misfits, strict=True)
        ]
        if not any(grown):
            break
    notes += [
        f"{term.request.label} uses most of its {term.count} knots, and may be too stiff. Raise k."
        for term, edf in zip(terms, edfs, strict=True)
        if 0.7 * term.count < edf and term.count < term.sketch.distinct
    ]
    assert fitter is not None
    return encoding, fitter, fit, notes
