"""What a result says of its rows' dependence."""

from dataclasses import replace
from typing import Any

import numpy as np

from flexlogit.design.dataset import Dataset
from flexlogit.design.formula import Input
from flexlogit.design.frame import Frame
from flexlogit.design.grouping import group_codes
from flexlogit.fitting.correlation import Times
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.units import unit_model
from flexlogit.inference.components import components
from flexlogit.results.base import About
from flexlogit.results.random import RandomFactor


def _correlation(fit: Fit) -> float:
    if fit.serial is not None:
        return fit.serial.centre[0].rho * fit.serial.centre[0].share
    (at,) = fit.residuals.items
    times = Times.of(at.rows.sample)
    errors = (at.residual / np.sqrt(at.weight + 1e-200))[times.order]
    pairs = np.isfinite(times.lags[1:]) & (times.lags[1:] < 1.5)
    return float(np.mean((errors[1:] * errors[:-1])[pairs]) / (np.mean(errors**2) + 1e-290))


def _group_count(frame: Frame, groups: Input) -> int:
    return int(group_codes(frame, groups).max(initial=-1)) + 1


def described(about: About, dataset: Dataset, fit: Fit | None = None) -> About:
    plan, design, sentences, correlation = dataset.plan, dataset.dependence.design, [], None
    if plan.weights:
        sentences.append(f"Rows are weighted by {plan.weights.label}.")
    if design is not None and plan.is_survey:
        if design.scales is not None:
            parts = f"{design.scales.size} replicate weights"
        else:
            parts = (
                f"{design.sizes.sum():,.0f} PSUs"
                + f" in {design.sizes.size:,} strata" * design.is_stratified
            )
            parts += ", with a finite population correction" * bool(plan.fpc)
        df = f", on {unit_model(fit).df:,.0f} degrees of freedom" if fit else ""
        sentences.append(f"Variances allow for the survey's {parts}{df}.")
    elif plan.groups and fit and not dataset.dependence.is_series:
        count = unit_model(fit).count
        sentences.append(
            f"Variances allow for any dependence within {count:,.0f} groups of {plan.groups.label}."
        )
    elif plan.groups and not dataset.time:
        count = dataset.frames.total(_group_count, plan.groups)
        sentences.append(f"The rows are in {count:,} groups of {plan.groups.label}.")
    if dataset.time and fit and not fit.is_exact:
        correlation = _correlation(fit)
        series = f"a series for each {plan.groups.label}" if plan.groups else "a series"
        sentences.append(
            f"The rows form {series} along {dataset.time[0].label}. Errors one step apart have a "
            f"serial correlation of {correlation:.2f}, which is allowed for."
        )
    return replace(about, sample=" ".join(sentences) or None, correlation=correlation)


def random_fields(dataset: Dataset, fit: Fit, level: float) -> dict[str, Any]:
    """The factors are in the formula's order."""
    if not dataset.random:
        return {}
    found, row_sd = components(
        fit, [each.encoding.to_user_units() for each in dataset.random], level
    )
    order = [each.factors for each in dataset.formula.random]
    factors = sorted(
        map(RandomFactor, dataset.random, found, strict=True),
        key=lambda each: order.index(each.columns.factors),
    )
    return {"random": tuple(factors), "row_sd": row_sd}
