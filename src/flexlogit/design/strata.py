"""Rows in strata or matched sets, and the factors that have to be treated as such."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from flexlogit.design.encoding import Variable
from flexlogit.design.formula import Formula, Input
from flexlogit.design.frame import Frame
from flexlogit.design.grouping import group_codes
from flexlogit.design.response import Response
from flexlogit.design.survey import Plan
from flexlogit.errors import DataError, FormulaError, quoted
from flexlogit.families import Family
from flexlogit.fitting.sample import RiskSets, Sample, varies_within

# A level of m rows inflates the other coefficients by about 1/m of themselves.
_MANY_LEVELS, _SMALL_LEVEL, _TINY_LEVEL = 20, 50, 10


def stratum_codes(frame: Frame, response: Response) -> np.ndarray:
    return group_codes(frame, *response.strata) if response.strata else np.zeros(len(frame), int)


def with_risk_sets(sample: Sample, frame: Frame, response: Response) -> Sample:
    codes = stratum_codes(frame, response)
    if response.times:
        times = [frame.numbers(each) for each in response.times]
        return replace(sample, sets=RiskSets.timed(times, response.read(frame).y > 0, codes))
    # A set is sampled whole.
    units = codes if sample.units is None and response.weights else sample.units
    return replace(sample, sets=RiskSets.matched(codes), units=units)


def _split_sets(frame: Frame, plan: Plan, codes: np.ndarray) -> str | None:
    """What differs within a matched set, and must not."""
    for each in filter(None, (plan.weights, *plan.replicates)):
        if varies_within(codes, frame.numbers(each)):
            return each.label
    if plan.units and varies_within(codes, group_codes(frame, *plan.units)):
        return plan.units[-1].label
    return "the sampling unit" if plan.is_survey and not (plan.units or plan.replicates) else None


def absorbing(
    formula: Formula,
    response: Response,
    plan: Plan,
    variables: Mapping[Input, Variable],
    frame: Frame | None,
    trials: float,
) -> tuple[Formula, Response, list[str]]:
    """With a factor of many small levels as the strata. Fitting an intercept for each would bias
    the other estimates however many levels there were (Neyman and Scott, 1948).
    """
    family = response.family
    is_discrete = family.distribution.support in ("successes", "levels") and not family.is_bounded
    lone = [term[0] for term in formula.terms if len(term) == 1]
    factor = max(lone, key=lambda each: len(variables[each].levels), default=None)
    count = len(variables[factor].levels) if factor else 0
    is_alone = len(formula.terms) < 3 and not formula.smooths and len(variables) < 2
    if (
        not (factor and is_discrete)
        or count < _MANY_LEVELS
        or trials >= _SMALL_LEVEL * count
        or is_alone
    ):
        return formula, response, []
    what = f"{factor.label!r} has {count:,} levels of about {trials / count:.0f} rows"
    others = formula.without_term((factor,))
    is_plain = (
        not (formula.random or response.strata or factor in others.inputs) and () in formula.terms
    )
    if frame is not None and is_plain and (response.times or family == Family.of("binomial")):
        changed = replace(response, strata=(factor,))
        if response.times or not _split_sets(frame, plan, stratum_codes(frame, changed)):
            if not response.times:
                changed = replace(changed, family=Family("conditional_logistic", "log"))
            note = f"{what}, too small to fit one by one, so the fit is conditional on it."
            return replace(others, absorbed=(factor,)), changed, [note]
    cure = f"Use strata({factor.source}) with the logit link, (1 | {factor.source}), or groups=."
    if trials < _TINY_LEVEL * count:
        raise FormulaError(f"{what}, which would bias the other estimates badly. {cure}")
    return (
        formula,
        response,
        [f"{what}, which may inflate the other estimates by {count / trials:.0%}. {cure}"],
    )


def examined(
    frame: Frame,
    formula: Formula,
    response: Response,
    plan: Plan,
    variables: Mapping[Input, Variable],
) -> tuple[frozenset[Input], list[str]]:
    """The inputs that are constant in every stratum, and notes on what says nothing."""
    if not response.strata:
        return frozenset(), []
    codes, outcome, notes = stratum_codes(frame, response), response.read(frame), []
    cases, sizes = (np.bincount(codes, each) for each in (outcome.y, outcome.trials))
    is_idle = (cases == 0) | ((cases == sizes) & (not response.times))
    words = ("strata", "no event") if response.times else ("sets", "only cases or only controls")
    if is_idle.all():
        raise DataError(f"All {words[0]} have {words[1]}, so there is nothing to compare.")
    if is_idle.any():
        notes.append(
            f"{is_idle.sum():,} of the {is_idle.size:,} {words[0]} ({is_idle[codes].sum():,} rows) "
            f"have {words[1]}, and so add nothing."
        )
    if not response.times and (split := _split_sets(frame, plan, codes)):
        raise DataError(f"A matched set counts as a whole, but {split} differs within one.")
    rows = np.flatnonzero(~is_idle[codes])
    constant = frozenset(
        source
        for source, each in variables.items()
        if not varies_within(codes[rows], each.read(frame)[rows])
    )
    for smooth in formula.smooths:
        if constant.issuperset(smooth.inputs):
            raise DataError(f"{smooth.label} is the same within all {words[0]}. Leave it out.")
    if lost := [term[0].label for term in formula.terms if len(term) == 1 and term[0] in constant]:
        notes.append(
            f"The {words[0]} take up all of {quoted(lost)}, which is constant within them."
        )
    return constant, notes
