"""From a formula to a fit whose curves have enough knots. Every verb starts here."""

import itertools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from flexlogit import limits
from flexlogit.analyses.notes import fit_notes, shown_dispersion
from flexlogit.analyses.sampling import random_fields
from flexlogit.design.dataset import Dataset
from flexlogit.design.encoding import Curve, Encoding
from flexlogit.design.formula import Formula, Input, SmoothRequest
from flexlogit.design.frame import Frame
from flexlogit.engine import parallel
from flexlogit.engine.chunks import CHUNK_ROWS, Chunks
from flexlogit.engine.splines import Sketch, Spline
from flexlogit.errors import DataError, FormulaError, LimitError, OptionError, quoted
from flexlogit.fitting import knots
from flexlogit.fitting.estimation import fit
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.rows import Rows
from flexlogit.fitting.terms import Smooth
from flexlogit.inference.curves import summarise_curves
from flexlogit.inference.variance import Variance


def _sketches(frame: Frame, sources: list[Input]) -> list[Sketch]:
    columns = [frame.numbers(source) for source in sources]
    if len(frame) > CHUNK_ROWS:
        return list(parallel.in_order(Sketch.of, columns))
    return [Sketch.of(column) for column in columns]


def completed(
    dataset: Dataset, formula: Formula, keeps_lines: bool = False
) -> tuple[Formula, list[str]]:
    """A curve per level needs a level for each curve. A curve takes the place of its covariate's
    linear term, unless the formula `keeps_lines`.
    """
    notes = []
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
        # An interaction is coded against its main effect.
        interacts = any(len(term) > 1 and (each,) in own for term in formula.terms for each in term)
        if by is None and smooth.order > 1 and not (keeps_lines or interacts):
            formula = replace(
                formula, terms=tuple(each for each in formula.terms if each not in own)
            )
    has_level = any(all(dataset.variables[each].levels for each in term) for term in formula.terms)
    if formula.smooths and not has_level:
        raise FormulaError(
            "Curves are centred, so the formula needs its intercept. Remove the 0 or -1."
        )
    return formula, notes


def known_dispersion(dataset: Dataset, given: float | None) -> float | None:
    """The dispersion, unless it is to be estimated. Single trials cannot vary more than they do."""
    if given and dataset.random and dataset.family.has_scale:
        raise OptionError("With random effects the errors' variance is estimated. Drop dispersion.")
    is_binary = dataset.is_single and not dataset.family.levels
    return 1.0 if given is None and is_binary else given


def fit_rows(
    dataset: Dataset,
    formula: Formula,
    encoding: Encoding,
    rows: Chunks[Rows],
    dispersion: float | None,
    coarser: Fit | None = None,
) -> Fit:
    """With the knots that `encoding` has."""
    requests = dict(zip(map(id, encoding.curves), formula.smooths, strict=True))
    # A varying coefficient keeps its level, unless a linear term already supplies that.
    linear, smooths = {term[0] for term in formula.terms if len(term) == 1}, []
    for curve, level, label, _ in encoding.splines():
        request = requests[id(curve)]
        centred = request.by is None or level is not None or request.by in linear
        penalty = None if request.lam is None else 2 * dataset.totals.trials * request.lam**2
        smooths.append(Smooth(label, curve.spline, centred, penalty, request.by is not None))
    known = known_dispersion(dataset, dispersion)
    return fit(
        rows, dataset.family, encoding.names, smooths, observations=dataset.totals.observations,
        dispersion=known, coarser=coarser, dependence=replace(dataset.dependence, dispersion=known),
    )  # fmt: skip


class _Knots:
    """One smooth term's knots, and how many it is to have."""

    def __init__(
        self, dataset: Dataset, request: SmoothRequest, sketch: Sketch, room: int, curves: int
    ) -> None:
        self.request, self.sketch, self.room = request, sketch, room
        self._curve: Curve | None = None
        self._edf = -np.inf  # With the last, fewer knots.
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
        if dataset.dependence and distinct <= 2 * room:
            # A curve with a knot for each group could take the place of their variance.
            self.room = room = int(min(room, max(dataset.groups_holding(request.covariate) / 2, 5)))
        trials = dataset.totals.trials / _copies(dataset, request)
        usual = max(min(knots.starting_knots(request.order, trials, curves), room), 5)
        self.count = distinct if request.all_knots else request.k or usual

    def curve(self, linear: Encoding) -> Curve:
        request, place = self.request, linear.inputs.index
        if self._curve is None:
            at = self.sketch.knots(self.count, request.k is None and 2 * self.count < self.room)
            by = place(request.by) if request.by else None
            self._curve = Curve(place(request.covariate), by, Spline(at, request.order))
        return self._curve

    def grow(self, spline: Spline, edf: float, misfits: bool) -> bool:
        """Whether it needed more knots, and could have them."""
        # A misfit that more knots did nothing for is not in this curve.
        needed = knots.needed_knots(spline, edf, misfits and edf > 1.2 * self._edf)
        is_free = self.request.k is None and self.count < min(self.room, self.sketch.distinct)
        if is_free and needed > spline.knots.size:
            margin = 2.5 if edf > 0.6 * self.count else 1.3  # Too few knots hold the edf down.
            self.count = min(round(max(margin * needed, 1.5 * self.count)), self.room)
            self._curve, self._edf = None, edf
            return True
        return False


def _copies(dataset: Dataset, request: SmoothRequest) -> int:
    return dataset.variables[request.by].width(True) if request.by else 1


def _starting_knots(
    dataset: Dataset, formula: Formula, linear: Encoding, most: int
) -> list[_Knots]:
    curves = sum(_copies(dataset, each) for each in formula.smooths)
    room = min((limits.COEFFICIENTS - len(linear.names)) // max(curves, 1) - 4, most)
    covariates = [each.covariate for each in formula.smooths]
    sketches = dataset.frames.map(_sketches, covariates) if covariates else []
    return [
        _Knots(dataset, each, Sketch.merged(parts), room, curves)
        for each, parts in zip(formula.smooths, zip(*sketches, strict=True), strict=True)
    ]


def fixed_encoding(dataset: Dataset, formula: Formula, most: int, centered: bool) -> Encoding:
    """With at most so many knots a curve, unless the formula gives their number."""
    linear = dataset.encoding(formula, centered)
    terms = _starting_knots(dataset, formula, linear, most)
    return replace(linear, curves=tuple(term.curve(linear) for term in terms))


def fit_regression(
    dataset: Dataset, formula: Formula, dispersion: float | None
) -> tuple[Encoding, Fit, list[str]]:
    """Fit, and fit again with more knots for any curve that has too few."""
    formula, notes = completed(dataset, formula)
    linear, copies = dataset.encoding(formula), [_copies(dataset, each) for each in formula.smooths]
    terms, found = _starting_knots(dataset, formula, linear, knots.MOST_KNOTS), None
    while True:
        encoding = replace(linear, curves=tuple(term.curve(linear) for term in terms))
        coarser = found and found.without_rows()  # Or two encodings would be in memory at once.
        del found
        found = fit_rows(
            dataset, formula, encoding, dataset.rows(encoding).kept(), dispersion, coarser
        )
        by_spline = iter([found.freedom[span.whole].sum() for span in found.terms.spans])
        edfs = [max(itertools.islice(by_spline, count)) for count in copies]
        misfits = knots.misfits(found, len(terms))
        grown = [
            term.grow(curve.spline, edf, misfit)
            for term, curve, edf, misfit in zip(terms, encoding.curves, edfs, misfits, strict=True)
        ]
        if not any(grown):
            break
    notes += [
        f"{term.request.label} uses most of its {term.count} knots, and may be too stiff. Raise k."
        for term, edf in zip(terms, edfs, strict=True)
        if 0.7 * term.count < edf and term.count < term.sketch.distinct
    ]
    assert found is not None
    return encoding, found, notes


def regression_fields(
    variance: Variance, encoding: Encoding, dataset: Dataset, notes: list[str], level: float
) -> dict[str, Any]:
    """Those that a single regression's result takes from its fit."""
    found = variance.fit
    summaries, smoothing_variance, correction = summarise_curves(variance, dataset.totals.trials)
    untested = [
        span.smooth.label
        for span, each in zip(found.terms.spans, summaries, strict=True)
        if math.isnan(each.p_value + each.p_nonlinear) and not found.diverging.size
    ]
    if untested:
        notes = [*notes, f"Too few distinct values are left to test {quoted(untested)} in full."]
    return {
        "notes": [*notes, *fit_notes(variance, encoding)],
        "encoding": encoding,
        "loglik": found.loglik_and_deviance[0],
        "edf": float(found.freedom.sum())
        - found.family.is_relative
        + sum(int(each.mask.sum()) for each in found.dependence.random),
        "summaries": tuple(summaries),
        "smoothing_variance": smoothing_variance,
        "correction": correction,
        "dispersion": shown_dispersion(found),
        "cov_type": variance.cov_type,
        "firth": found.without_firth is not None,
        **random_fields(dataset, found, level),
    }
