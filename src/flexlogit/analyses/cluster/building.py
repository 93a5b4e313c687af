"""From a chosen fit to a `ClusterModel`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from flexlogit.analyses.cluster import surveys
from flexlogit.analyses.cluster.choosing import Choice, estimates_of
from flexlogit.analyses.cluster.problem import MixtureProblem, frame_units
from flexlogit.analyses.notes import separation_note, untested_note
from flexlogit.design.formula import Input
from flexlogit.design.frame import Frame
from flexlogit.engine.algebra import symmetric
from flexlogit.fitting.sample import Design
from flexlogit.inference.bands import Correction
from flexlogit.inference.curves import CurveSummary
from flexlogit.inference.estimates import Estimates
from flexlogit.methods.cluster import mixture, smoothing
from flexlogit.methods.cluster.inference import Appraisal, unestimated
from flexlogit.methods.cluster.layout import Spread
from flexlogit.methods.cluster.selection import Mixtures
from flexlogit.methods.cluster.separation import borrowed, with_firth
from flexlogit.options import ClusterOptions
from flexlogit.report.document import listed
from flexlogit.results.cluster import ClusterModel


def built(
    fields: dict[str, Any],
    problem: MixtureProblem,
    mixtures: Mixtures,
    choice: Choice,
    design: Design | None,
    options: ClusterOptions,
) -> ClusterModel:
    appraisal, chunks, errors = choice.appraisal, mixtures.search.chunks, choice.proportion_errors
    layout = appraisal.layout if appraisal else problem.layout.with_k(choice.k)
    is_identified = not np.isnan(choice.estimates.covariance).all()

    def estimated(at: Appraisal) -> Estimates:
        plain = estimates_of(at, is_identified)
        return plain if design is None else surveys.linearised(problem, design, at, plain)

    estimates, unknown = choice.estimates, np.zeros((layout.size, 0))
    if appraisal is not None:
        if (unknown := unestimated(chunks, appraisal)).size:
            appraisal = borrowed(appraisal, unknown, problem.encoding.has_intercept)
        estimates = estimated(appraisal)
        errors = estimates.std_errors(appraisal.proportion_slopes)
    correction = Correction()
    if problem.encoding.curves and appraisal is not None:
        shrinkage = appraisal.covariance * appraisal.layout.penalty
        bias = shrinkage @ appraisal.covariance
        own = Correction.of(estimates.values, estimates.covariance, shrinkage, bias)
        moved = replace(estimates, values=own.shift, covariance=own.variance)
        moved = problem.in_coefficients(moved, layout)
        correction = Correction(moved.values, symmetric(moved.covariance))
    plain = ClusterModel(
        **fields,
        encoding=problem.encoding,
        estimates=problem.in_coefficients(estimates, layout),
        loglik=choice.loglik,
        summaries=_curve_summaries(problem, choice),
        smoothing_variance=np.zeros((0, 0)),
        correction=correction,
        k=choice.k,
        mixture_k=choice.mixture_k,
        criterion=options.criterion,
        shared=tuple(problem.shared),
        membership_encoding=problem.membership,
        groups=problem.dataset.groups,
        within=problem.encoded(layout.spread),
        slopes=tuple(_slopes(problem, layout.spread)),
        censoring=problem.family.limits,
        unestimated=problem.in_coefficients(
            replace(estimates, diverging=unknown), layout
        ).diverging,
        extents=_extents(problem, appraisal),
        selection_columns=choice.selection_columns,
        selection_spreads=tuple(spread_name(problem, each) for each in choice.spreads),
        proportions=choice.proportions,
        proportion_errors=errors,
        entropy=choice.entropy,
        partition=choice.partition,
    )
    plain.notes.extend(plain.gaps())
    plain.notes.extend(untested_note(_untested_curves(problem, appraisal, plain.summaries)))
    if not plain.estimates.diverging.size:
        return plain
    can_separate = layout.family.can_separate or bool(layout.family.limits)
    has_firth = options.firth is None and appraisal is not None and can_separate
    plain.notes.extend(_separation_notes(plain, _separated_curves(problem, appraisal), has_firth))
    if appraisal is None or not has_firth:
        return plain
    finite = with_firth(
        chunks, appraisal, unknown, float(np.clip(mixtures.search.pooled[0], -5, 5))
    )
    return replace(plain, estimates=problem.in_coefficients(estimated(finite), layout))


def _slopes(problem: MixtureProblem, spread: Spread) -> list[int]:
    """For each random effect, the place of its variable; or −1 for the intercept."""
    return [problem.slopes.get(each.index(1.0), -1) for each in spread.effects]


def slope_sources(problem: MixtureProblem, spread: Spread) -> list[Input]:
    return [problem.encoding.inputs[each] for each in _slopes(problem, spread) if each >= 0]


def spread_name(problem: MixtureProblem, spread: Spread) -> str:
    slopes = [each.label for each in slope_sources(problem, spread)]
    parts = ["a random intercept"] * (len(slopes) < len(spread.effects))
    if slopes:
        parts.append(f"{'random slopes' if slopes[1:] else 'a random slope'} in {listed(slopes)}")
    if spread.errors:
        has_scale = problem.family.has_scale
        parts.append("skewed or heavy-tailed errors" if has_scale else "over-dispersion")
    return listed(parts) or "none"


def _own_extents(frame: Frame, reading: Any, appraisal: Appraisal) -> np.ndarray:
    units, owners = frame_units(frame, *reading)
    labels = mixture.posterior(units, appraisal.layout, appraisal.point).argmax(axis=0)[owners]
    values = np.array(reading[0].read(frame), dtype=float)
    both = np.vstack([-values, values])
    return np.array(
        [both[:, labels == c].max(axis=1, initial=-np.inf) for c in range(appraisal.layout.k)]
    )


def _extents(problem: MixtureProblem, appraisal: Appraisal | None) -> np.ndarray:
    """For each cluster, the lowest value of each variable among its rows, and then the highest."""
    count = len(problem.encoding.variables)
    if appraisal is None or appraisal.layout.k == 1 or not count:
        return np.zeros((0, 0))
    found = np.max(
        list(problem.dataset.frames.map(_own_extents, problem.reading, appraisal)), axis=0
    )
    return np.where(np.isfinite(found), found * np.repeat([-1, 1], count), np.nan)


def _curve_summaries(problem: MixtureProblem, choice: Choice) -> tuple[CurveSummary, ...]:
    """For each cluster in turn."""
    appraisal = choice.appraisal
    if problem.curved is None or appraisal is None:
        return ()
    layout, found = appraisal.layout, []
    for slots, family in zip(layout.slots, layout.families(appraisal.point), strict=True):
        scale = np.exp(2 * family.extras[0]) if family.has_scale else 1.0
        for span in problem.curved.terms.spans:
            freedom, penalty = appraisal.freedom[slots], layout.penalty[slots[span.stop - 1]]
            lam = float(np.sqrt(scale * penalty / (2 * problem.dataset.totals.trials)))
            p_values = smoothing.p_values(appraisal, slots, span)
            found.append(CurveSummary(float(freedom[span.whole].sum()), *p_values, np.nan, lam))
    return tuple(found)


def _untested_curves(
    problem: MixtureProblem, appraisal: Appraisal | None, summaries: Sequence[CurveSummary]
) -> list[str]:
    """A separated curve has a note of its own."""
    spans, separated = (
        problem.curved.terms.spans if problem.curved else (),
        _separated_curves(problem, appraisal),
    )
    labels = [span.smooth.label for span in spans if span.is_void]
    for place, each in enumerate(summaries):
        cluster, label = place // len(spans), spans[place % len(spans)].smooth.label
        if np.isnan(each.p_value + each.p_nonlinear) and (cluster, label) not in separated:
            labels.append(label)
    return list(dict.fromkeys(labels))


def _separated_curves(
    problem: MixtureProblem, appraisal: Appraisal | None
) -> list[tuple[int, str]]:
    if problem.curved is None or appraisal is None:
        return []
    return [
        (cluster, span.smooth.label)
        for cluster, slots in enumerate(appraisal.layout.slots)
        for span in problem.curved.terms.spans
        if appraisal.diverging[slots[span.whole]].any()
    ]


def _separation_notes(
    model: ClusterModel, curves: list[tuple[int, str]], has_firth: bool
) -> list[str]:
    notes: list[str] = []
    tables = {"cluster": model.coefficients, "the membership of cluster": model.membership}
    for what, table in tables.items():
        infinite = [*table.index[np.isinf(table["estimate"])], *curves * (what == "cluster")]
        for cluster in dict.fromkeys(owner for owner, _ in infinite):
            terms = [term for owner, term in infinite if owner == cluster]
            notes += separation_note(
                terms, has_firth and what == "cluster", f" in {what} {cluster}"
            )
    return notes
