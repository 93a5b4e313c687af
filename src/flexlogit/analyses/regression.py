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
from flexlogit.design.formula import SHAPES, Formula, Input, SmoothRequest
from flexlogit.design.frame import Frame
from flexlogit.engine import parallel
from flexlogit.engine.chunks import CHUNK_ROWS, Chunks
from flexlogit.engine.splines import Sketch, Spline
from flexlogit.errors import DataError, FormulaError, LimitError, OptionError, quoted
from flexlogit.fitting import knots, monotone
from flexlogit.fitting.estimation import fit
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.rows import Rows
from flexlogit.fitting.terms import Penalty, Smooth
from flexlogit.inference.curves import summarise_curves
from flexlogit.inference.variance import Variance


def _sketches(frame: Frame, sources: list[tuple[Input, float | None]]) -> list[Sketch]:
    """Each within any period, where values that differ by rounding alone are one."""
    columns = [
        period * np.mod(np.round(np.mod(frame.numbers(source) / period, 1), 11), 1)
        if period
        else frame.numbers(source)
        for source, period in sources
    ]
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
        has_line = by is None and smooth.order > 1 and not smooth.period and not smooth.partner
        if has_line and not (keeps_lines or interacts):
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
        is_selected = dataset.shrink or (dataset.select and not request.df)
        is_nested, sign = request.by is not None, SHAPES.get(request.shape or "", 0)
        centred = centred and not request.partner
        smooths.append(
            Smooth(label, curve.basis, centred, penalty, is_nested, request.df, sign, is_selected)
        )
    known = known_dispersion(dataset, dispersion)
    return fit(
        rows, dataset.family, encoding.names, smooths, observations=dataset.totals.observations,
        dispersion=known, coarser=coarser, dependence=replace(dataset.dependence, dispersion=known),
        ridges=_ridges(encoding) if dataset.shrink else None,
    )  # fmt: skip


def _ridges(encoding: Encoding) -> tuple[Penalty, ...]:
    return tuple(
        Penalty(slice(own[0], own[-1] + 1), "product" if len(block.variables) > 1 else "line")
        for block in encoding.blocks[1:]
        for own in [encoding.term_columns[block.term]]
    )


class _Knots:
    """One smooth term's knots, and how many it is to have: a surface's, along each margin."""

    def __init__(
        self,
        dataset: Dataset,
        request: SmoothRequest,
        sketches: list[Sketch],
        room: int,
        curves: int,
    ) -> None:
        self.request, self.sketches, self.room = request, sketches, room
        self._curve: Curve | None = None
        self._edf = -np.inf  # With the last, fewer knots.
        self.distinct = distinct = max(each.distinct for each in sketches)
        self._check()
        if dataset.dependence and distinct <= 2 * room and not request.df:
            # A curve with a knot for each group could take the place of their variance.
            groups = max(map(dataset.groups_holding, request.covariates))
            groups = math.sqrt(2 * groups) if request.partner else groups
            self.room = room = int(min(room, max(groups / 2, 5)))
        trials = dataset.totals.trials / _copies(dataset, request)
        usual = max(min(knots.starting_knots(request.order, trials, curves), room), 5)
        if request.partner:
            self.room = min(room, limits.SURFACE_KNOTS // 2)
            usual = min(knots.SURFACE_KNOTS, max(room, 3))
        self.count = distinct if request.all_knots else request.k or usual

    def _check(self) -> None:
        request = self.request
        for source, sketch in zip(request.covariates, self.sketches, strict=True):
            if sketch.distinct <= (
                1 if request.shape and request.order == 1 else max(request.order, 2)
            ):
                raise DataError(
                    f"{source.label!r} has only {sketch.distinct} distinct values, too few for "
                    f"{request.label} of order {request.order}. Use it as a linear term or as a "
                    f"factor, C({source.label})."
                )
        if request.all_knots and self.distinct > limits.KNOTS:
            raise LimitError(
                f'knots="all" allows {limits.KNOTS:,} distinct values, and '
                f"{request.covariate.label!r} has {self.distinct:,}. Leave it out: the default "
                "basis grows as the data need."
            )
        most = math.prod(min(each.distinct, request.k or self.room) - 1 for each in self.sketches)
        least = 1 if request.period else (request.order - 1) ** len(self.sketches)
        if request.df and not least <= request.df <= most:
            raise DataError(
                f"{request.label} can have from {least} to {most} df, not {request.df:g}."
            )

    def _spline(self, sketch: Sketch) -> Spline:
        request = self.request
        is_generous = request.k is None and 2 * self.count < self.room and not request.partner
        at = sketch.knots(self.count, is_generous)
        at = np.append(at, at[0] + request.period) if request.period else at
        return Spline(at, request.order, bool(request.period))

    def curve(self, linear: Encoding) -> Curve:
        if self._curve is None:
            request, (spline, *across) = self.request, map(self._spline, self.sketches)
            by, partner = (
                linear.inputs.index(each) if each else None
                for each in (request.by, request.partner)
            )
            own = linear.inputs.index(request.covariate)
            self._curve = Curve(own, by, spline, partner, *across)
        return self._curve

    def grow(self, spline: Spline, edf: float, misfits: bool) -> bool:
        """Whether it needed more knots, and could have them."""
        # A misfit that more knots did nothing for is not in this curve.
        needed = knots.needed_knots(spline, edf, misfits and edf > 1.2 * self._edf)
        margin = 2.5 if edf > 0.6 * self.count else 1.3  # Too few knots hold the edf down.
        has = spline.knots.size
        if self.request.partner:
            needed, margin, has = knots.needed_surface_knots(edf), 1.0, self.count + 1
        if self.request.k is None and self.count < min(self.room, self.distinct) and needed > has:
            self.count = min(round(max(margin * needed, 1.5 * self.count)), self.room)
            self._curve, self._edf = None, edf
            return True
        return False

    def is_full(self, edf: float) -> bool:
        size = self.count ** len(self.sketches)
        return 0.7 * size < edf and self.count < self.distinct and not self.request.df


def _copies(dataset: Dataset, request: SmoothRequest) -> int:
    return dataset.variables[request.by].width(True) if request.by else 1


def _starting_knots(
    dataset: Dataset, formula: Formula, linear: Encoding, most: int
) -> list[_Knots]:
    curves = sum(_copies(dataset, each) for each in formula.smooths)
    surfaces = [(each.k or knots.SURFACE_KNOTS) + 2 for each in formula.smooths if each.partner]
    taken = len(linear.names) + sum(each**2 for each in surfaces)
    room = min((limits.COEFFICIENTS - taken) // max(curves, 1) - 4, most)
    wanted = [[(c, each.period) for c in each.covariates] for each in formula.smooths]
    sources = list(dict.fromkeys(itertools.chain(*wanted)))
    parts = zip(*(dataset.frames.map(_sketches, sources) if sources else []), strict=True)
    sketches = dict(zip(sources, map(Sketch.merged, parts), strict=True))
    return [
        _Knots(
            dataset,
            each,
            [sketches[key] for key in own],
            room if not each.partner else min(room, most // 2),
            curves,
        )
        for each, own in zip(formula.smooths, wanted, strict=True)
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
        misfits = knots.misfits(found, encoding.curve_bands)
        grown = [
            term.grow(curve.spline, edf, misfit)
            for term, curve, edf, misfit in zip(terms, encoding.curves, edfs, misfits, strict=True)
        ]
        if not any(grown):
            break
    notes += [
        f"{term.request.label} uses most of its {term.count} knots, and may be too stiff. Raise k."
        for term, edf in zip(terms, edfs, strict=True)
        if term.is_full(edf) and not dataset.shrink
    ]
    assert found is not None
    return encoding, found, notes


def regression_fields(
    variance: Variance, encoding: Encoding, dataset: Dataset, notes: list[str], level: float
) -> dict[str, Any]:
    """Those that a single regression's result takes from its fit."""
    found = variance.fit
    summaries, smoothing_variance, correction = summarise_curves(variance, dataset.totals.trials)
    held, freedom = monotone.constrained(found)
    for place, span in enumerate(found.terms.spans if held is not found else ()):
        if span.smooth.sign:  # What the constraint leaves straight is not curved.
            edf, own = max(float(freedom[span.whole].sum()), 0.0), summaries[place]
            summaries[place] = replace(
                own, edf=edf, p_nonlinear=own.p_nonlinear if edf > 1.05 else 1.0
            )
    if against := monotone.contradicted(found, held):
        said = f"The data plainly run against the shape of {quoted(against)}"
        if len(found.terms.names) > len(encoding.names):  # With the columns of changes.
            raise DataError(f"{said}, so a threshold would only make up for it. Leave out shape.")
        notes = [*notes, f"{said}. The fit obeys it, but its intervals and tests do not hold."]
    untested = [
        span.smooth.label
        for span, each in zip(found.terms.spans, summaries, strict=True)
        if math.isnan(each.p_value + each.p_nonlinear) and not found.diverging.size
    ]
    if untested and not dataset.shrink:
        notes = [*notes, f"Too few distinct values are left to test {quoted(untested)} in full."]
    return {
        "notes": [*notes, *fit_notes(variance, encoding)],
        "encoding": encoding,
        "loglik": held.loglik_and_deviance[0],
        "deviance": held.loglik_and_deviance[1],
        "estimates": replace(variance.estimates, values=held.coefficients),
        "edf": float(freedom.sum())
        - found.family.is_relative
        + sum(int(each.mask.sum()) for each in found.dependence.random),
        "summaries": tuple(summaries),
        "smoothing_variance": smoothing_variance,
        "correction": correction,
        "dispersion": shown_dispersion(found),
        "cov_type": variance.cov_type,
        "firth": found.without_firth is not None,
        **random_fields(dataset, held, level),
    }
