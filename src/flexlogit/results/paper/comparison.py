"""Models compared on the same rows, each with the one before it."""

from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, special

from flexlogit.errors import DataError, OptionError
from flexlogit.inference.derived import Derived
from flexlogit.results.paper.terms import pooled_test

_SAMPLE = "weights", "freq_weights", "groups", "strata", "psu", "fpc", "replicates", "std_errors"
_WIDER = {("poisson", "negative_binomial"), ("binomial", "beta_binomial")}


class Test(NamedTuple):
    test: str
    statistic: float = np.nan
    df: float = np.nan
    p_value: float = np.nan


def named(models: Any) -> dict[str, Any]:
    """An exploration stands for its best model."""
    if not isinstance(models, Mapping):
        listed = list(models) if isinstance(models, Sequence) else [models]
        models = {
            f"Model {n}" if len(listed) > 1 else "Adjusted": m for n, m in enumerate(listed, 1)
        }
    found = {str(name): getattr(each, "best", each) for name, each in models.items()}
    if not found or not all(hasattr(each, "_members") for each in found.values()):
        raise OptionError("Give fitted models: one, a list, or a dict from their names.")
    return found


def _sample(model: Any) -> tuple[Any, ...]:
    response, settings = model.response, model.about.settings
    sets = response.times, [each.source for each in response.strata]
    return (
        response.outcome.source,
        response.trials,
        response.event,
        sets,
        *map(settings.get, _SAMPLE),
    )


def _share_data(first: Any, second: Any) -> bool:
    """Whether they are of one outcome, in one table, and meant for the same part of it."""
    one, other = first.training, second.training
    if one is None or other is None or not one.index.equals(other.index):
        return False
    subsets = [each.about.settings.get("subset") for each in (first, second)]
    _, here, there = np.intersect1d(first.positions, second.positions, True, True)
    if _sample(first) != _sample(second) or subsets[0] != subsets[1] or not here.size:
        return False
    return np.array_equal(first.response.read(one).y[here], second.response.read(other).y[there])


def on_common_rows(models: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Unchanged unless they all share their data. With any note on it."""
    leads = [each._members[0] for each in models.values()]
    if not all(_share_data(leads[0], each) for each in leads[1:]) or len(leads) == 1:
        return models, []
    rows = reduce(np.intersect1d, (each.positions for each in leads))
    if all(each.positions.size == rows.size for each in leads):
        return models, []
    found = {
        name: model
        if lead.positions.size == rows.size
        else model._remade([m.refittable("This").refit(rows=rows) for m in model._members])
        for (name, model), lead in zip(models.items(), leads, strict=True)
    }
    return found, [f"All models were fitted to the {rows.size:,} rows that each of them can use."]


def compare(models: Any) -> pd.DataFrame:
    """Each model's criteria, and its test against the one before it.

    Models that dropped different rows are fitted again on those that they share. `test` names the
    test that is valid for the pair, or says why there is none. A criterion is blank where it would
    mislead. With weights or groups, `aic` is Lumley and Scott's (2015).

    Parameters
    ----------
    models
        A list of models, or a dict from their names.
    """
    given = named(models)
    leads = [each._members[0] for each in given.values()]
    if len(leads) < 2:
        raise OptionError("compare needs two models or more. For one model's terms, see its tests.")
    for each in leads:
        each._frame(None, (), {})
    if not all(_share_data(leads[0], each) for each in leads):
        raise DataError(
            "These models cannot be compared. Fit them to the same table, with the same outcome, "
            "subset, weights and design."
        )
    given, notes = on_common_rows(given)
    fits = [each._members for each in given.values()]
    tests = [Test(""), *starmap(_tested, pairwise(fits))]
    rows = [_criteria(each) | test._asdict() for each, test in zip(fits, tests, strict=True)]
    table = pd.DataFrame(rows, pd.Index(list(given), name="model"))
    table = table[[*table.columns.drop("test"), "test"]]
    if len({each[0].family.has_scale for each in fits}) > 1:  # A density is not a probability.
        table[["aic", "bic"]] = np.nan
    table.attrs["notes"] = notes
    return table


def _is_independent(model: Any) -> bool:
    is_sampled = set(_SAMPLE[:1] + _SAMPLE[2:-1]) & model.about.settings.keys()
    is_grouped_by_design = model.about.verb == "cluster" or model.random
    return bool(is_grouped_by_design or not is_sampled) and model.serial_correlation is None


def _criteria(members: Sequence[Any]) -> dict[str, float]:
    model = members[0]
    used = model.aic / 2 + model.loglik
    found = {"n": model.n_rows, "parameters": used, "loglik": model.loglik}
    is_sampled = model.sampling is not None and not _is_independent(model)
    if len(members) > 1 or model.serial_correlation is not None or is_sampled:
        return found | {"loglik": np.nan, "aic": np.nan, "bic": np.nan}
    is_quasi = not model.family.has_scale and getattr(model, "dispersion", 1) != 1
    if _is_independent(model) and not is_quasi:
        return found | {"aic": model.aic, "bic": model.bic}
    # The penalty is tr(I V): the parameters' design effects, summed.
    frame, family = model.training, model.fitted_family().expected
    outcome, places = model.response.read(frame), model._matrix_places(0)
    weight = family.rows(model.link_at(frame), outcome).weight * outcome.counts
    matrix = model._matrix([each.read(frame) for each in model._variables], len(frame))
    effective = np.vdot(matrix.gram(weight), model.estimates.covariance[np.ix_(places, places)])
    effective /= model.dispersion if family.has_scale else 1.0
    aic = 2 * (effective - model.loglik) if not (is_quasi or model.random) else np.nan
    return found | {"aic": float(aic), "bic": np.nan}


def _tested(first: Sequence[Any], second: Sequence[Any]) -> Test:
    if len(first) != len(second):
        return Test("none: their imputations differ")
    found = _nested(first, second) or _nested(second, first)
    return found or Test("none: neither model contains the other")


def _nested(smaller: Sequence[Any], larger: Sequence[Any]) -> Test | None:
    """None unless the first is a special case of the second."""
    small, large = smaller[0], larger[0]
    if small.is_shrunk or large.is_shrunk:
        return Test("none: shrunk models have no test; compare them by validate")
    if "cluster" in (small.about.verb, large.about.verb):
        if small._parts != large._parts or small.about.verb != large.about.verb:
            return Test("none: no chi-square holds for the number of clusters; use the bootstrap")
        return Test("none: two mixtures' clusters need not be the same; see the larger one's tests")
    if (small.family.link_name, small.response.offsets) != (
        large.family.link_name,
        large.response.offsets,
    ):
        return None
    curves = [{term.label: term for term in each._terms} for each in (small, large)]
    if not curves[0].keys() <= curves[1].keys() or not _keeps_thresholds(small, large):
        return None
    added = [i for i, label in enumerate(curves[1]) if label not in curves[0]]
    lines = [large._terms[i].covariate for i in added if large._terms[i].has_line]
    found = [_constraints(one, other, lines) for one, other in zip(smaller, larger, strict=True)]
    if any(each is None for each in found):
        return None
    constraints: Any = found
    parts = []
    for place in added:
        term = large._terms[place]
        has_line = term.has_line and any(
            each.is_like(term.covariate) for each in small.encoding.variables
        )
        own = [each.summaries[place] for each in larger]
        tests = [(e.edf - has_line, e.p_nonlinear if has_line else e.p_value) for e in own]
        parts.append(_as_test("restricted likelihood ratio", tests))
    if large._own_tests() and not small._own_tests():
        tests = [next(iter(each._own_tests().values())) for each in larger]
        parts.append(_as_test("for a threshold, allowing for the search", tests))
    spread = _spread_test(small, large, bool(parts or len(constraints[0]) or len(smaller) > 1))
    if spread is not None:
        return spread
    if len(constraints[0]):
        parts.append(_linear_test(smaller, larger, constraints, bool(parts)))
    if len(parts) < 2:
        return parts[0] if parts else Test("none: the models are the same")
    ordered = np.sort([each.p_value for each in parts])
    p_value = float(np.min(ordered * len(parts) / np.arange(1, len(parts) + 1)))
    return Test("Simes's, over the added terms", np.nan, sum(each.df for each in parts), p_value)


def _as_test(name: str, tests: list[tuple[float, float]]) -> Test:
    found = pooled_test(*np.array(tests).T)
    return Test(name, found.statistic, found.df, found.p_value)


def _keeps_thresholds(small: Any, large: Any) -> bool:
    if not small._own_tests():
        return True
    return (
        bool(large._own_tests())
        and all(getattr(small, name) == getattr(large, name) for name in ("shape", "_groups"))
        and (small.variable.is_like(large.variable) and len(small.found) == len(large.found))
    )


def _constraints(small: Any, large: Any, lines: list[Any]) -> np.ndarray | None:
    """The combinations of the larger model's estimates that the smaller holds at zero; or None if
    its linear columns are not among the larger's, with the `lines` that added curves contain.
    """
    inner, outer = (
        each.encoding.encode(each.training).to_dense()[: len(each.encoding.names)].T
        for each in (small, large)
    )
    values = [each.read(large.training) for each in lines]
    whole = np.column_stack([outer, *((each - each.mean()) / each.std() for each in values)])
    loadings = linalg.lstsq(whole, inner, cond=1e-10, lapack_driver="gelsy")[0]
    if (np.abs(whole @ loadings - inner).max(axis=0) > 1e-7 * np.abs(inner).max(axis=0)).any():
        return None
    held = linalg.null_space(loadings[: outer.shape[1]].T, rcond=1e-9).T
    contrasts = np.zeros((len(held), large.estimates.values.size))
    contrasts[:, large._places(0)[: outer.shape[1]]] = held
    return contrasts


def _linear_test(
    smaller: Sequence[Any], larger: Sequence[Any], constraints: list[np.ndarray], has_more: bool
) -> Test:
    small, large, size = smaller[0], larger[0], len(constraints[0])
    is_plain = not (has_more or large._terms or large._own_tests() or len(larger) > 1)
    is_plain &= not (large.random or large.family.has_scale) and _is_independent(large)
    if is_plain and large.dispersion == 1 and large.cov_type == "model":
        ratio = max(2 * (large.loglik - small.loglik), 0.0)
        return Test("likelihood ratio", ratio, size, float(special.chdtrc(size, ratio)))
    if len(larger) > 1:  # Each imputation scales its columns in its own way.
        user = [each.encoding.to_user_units() for each in larger]
        places = large._places(0)[: len(user[0])]
        held = constraints[0][:, places] @ np.linalg.inv(user[0])
        for own, change in zip(constraints, user, strict=True):
            own[:, places] = held @ change
    found = [Derived.of(m.estimates, each) for m, each in zip(larger, constraints, strict=True)]
    test = Derived.pooled(found).joint_test(large.is_sandwich)
    return Test(
        "Wald" if np.isinf(test.df_residual) else "Wald F", test.statistic, size, test.p_value
    )


def _spread_test(small: Any, large: Any, has_more: bool) -> Test | None:
    """For one more variance, whose null is on the boundary: an even mixture of two chi-squares
    (Self and Liang, 1987). None if the models have the same spread.
    """
    effects = [set(each.variances.index) if each.random else set() for each in (small, large)]
    effects = [{key for key in each if key[1]} for each in effects]
    names = small.family.name, large.family.name
    if effects[0] == effects[1] and names[0] == names[1]:
        return None
    is_wider = names in _WIDER and effects[0] == effects[1]
    is_added = (
        names[0] == names[1] and effects[0] < effects[1] and len(effects[1] - effects[0]) == 1
    )
    if not (is_wider or is_added):
        is_reversed = names[::-1] in _WIDER or effects[1] < effects[0]
        return (
            _spread_test(large, small, has_more)
            if is_reversed
            else Test("none: their distributions differ")
        )
    if has_more or large._terms or not _is_independent(large):
        return Test("none: a variance is tested alone, between models with no curves or design")
    size = round(large.edf - small.edf)
    ratio = max(2 * (large.loglik - small.loglik), 0.0)
    fewer = special.chdtrc(size - 1, ratio) if size > 1 else float(ratio < 1e-6)
    p_value = float(special.chdtrc(size, ratio) + fewer) / 2
    return Test("likelihood ratio, on the boundary", ratio, size, p_value)
