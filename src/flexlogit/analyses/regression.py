"""From a formula to a fit whose curves have enough knots. Every verb starts here."""

import itertools
import math
from dataclasses import replace
from typing import Any

from flexlogit.analyses.bases import spline_count, starting_bases
from flexlogit.analyses.notes import fit_notes, shown_dispersion, untested_note
from flexlogit.analyses.sampling import random_fields
from flexlogit.design.dataset import Dataset
from flexlogit.design.encoding import Encoding
from flexlogit.design.formula import SHAPES, Formula
from flexlogit.engine.chunks import Chunks
from flexlogit.errors import DataError, FormulaError, OptionError, quoted
from flexlogit.fitting import knots, monotone
from flexlogit.fitting.estimation import fit
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.rows import Rows
from flexlogit.fitting.terms import Penalty, Smooth
from flexlogit.inference.curves import summarise_curves
from flexlogit.inference.variance import Variance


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


def fixed_encoding(dataset: Dataset, formula: Formula, most: int, centered: bool) -> Encoding:
    """With at most so many knots a curve, unless the formula gives their number."""
    linear = dataset.encoding(formula, centered)
    terms = starting_bases(dataset, formula, linear, most)
    return replace(linear, curves=tuple(term.curve(linear) for term in terms))


def fit_regression(
    dataset: Dataset, formula: Formula, dispersion: float | None
) -> tuple[Encoding, Fit, list[str]]:
    """Fit, and fit again with more knots for any curve that has too few."""
    formula, notes = completed(dataset, formula)
    linear, copies = (
        dataset.encoding(formula),
        [spline_count(dataset, each) for each in formula.smooths],
    )
    terms, found = starting_bases(dataset, formula, linear, knots.MOST_KNOTS), None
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
    variance: Variance,
    encoding: Encoding,
    dataset: Dataset,
    notes: list[str],
    level: float,
    has_changes: bool = False,
    tests_curves: bool = True,
) -> dict[str, Any]:
    """Those that a single regression's result takes from its fit."""
    found = variance.fit
    summaries, smoothing_variance, correction = summarise_curves(
        variance, dataset.totals.trials, tests_curves
    )
    held, freedom = monotone.constrained(found)
    for place, span in enumerate(found.terms.spans if held is not found else ()):
        if span.smooth.sign:  # What the constraint leaves straight is not curved.
            edf, own = max(float(freedom[span.whole].sum()), 0.0), summaries[place]
            summaries[place] = replace(
                own, edf=edf, p_nonlinear=own.p_nonlinear if edf > 1.05 else 1.0
            )
    if against := monotone.contradicted(found, held):
        said = f"The data plainly run against the shape of {quoted(against)}"
        if has_changes:
            raise DataError(f"{said}, so a threshold would only make up for it. Leave out shape.")
        notes = [*notes, f"{said}. The fit obeys it, but its intervals and tests do not hold."]
    untested = [
        span.smooth.label
        for span, each in zip(found.terms.spans, summaries, strict=True)
        if math.isnan(each.p_value + each.p_nonlinear) and not found.diverging.size
    ]
    notes = notes if dataset.shrink else [*notes, *untested_note(untested)]
    return {
        "notes": [*notes, *fit_notes(variance, encoding)],
        "encoding": encoding,
        "loglik": held.loglik_and_deviance[0],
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
        **({} if has_changes else {"deviance": held.loglik_and_deviance[1]}),
    }
