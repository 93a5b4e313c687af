"""A result agrees with itself, and with the same call under another seed."""

import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

import flexlogit as fl
from trust.calls import Call

# Two simulated p-values near 0.05 may fall on either side of it, if they are as close as this.
_SIMULATION_ERROR = 0.03
_KEPT_OPTIONS = {"groups", "trials", "freq_weights", "offset", "link", "weights", "strata", "psu"}


def intervals(call: Call, model):
    for name in ("coefficients", "effects", "membership"):
        table = getattr(model, name, None)
        if table is None:
            continue
        for row in table.dropna(subset=["ci_low", "ci_high", "p_value"]).itertuples():
            excludes = row.ci_low > 0 or row.ci_high < 0
            if excludes != (row.p_value < call.alpha) and abs(row.p_value - call.alpha) > 1e-6:
                yield (
                    f"{row.Index} in {name} has the interval {row.ci_low:.4g} to "
                    f"{row.ci_high:.4g}, and p = {row.p_value:.3g}"
                )


def _disagree(first: float, second: float) -> bool:
    return (first <= 0.05) != (second <= 0.05) and abs(first - second) > _SIMULATION_ERROR


def smooth_verdict(call: Call, model):
    for row in model.smooths.itertuples():
        # A curve whose line another term supplies is flat at an edf of 0.
        if row.p_nonlinear < 0.001 and min(row.edf, abs(row.edf - 1)) < 0.05:
            yield f"{row.Index} is curved (p = {row.p_nonlinear:.2g}), with edf {row.edf:.2f}"


def threshold_verdict(call: Call, model):
    test = replace(call, verb="change_test").but(level=None, breaks=None).run()
    # Several changes together may be plain where no single one is.
    if _disagree(model.p_value, test.p_value) and not (
        model.choice.count > 1 or model.method == "bound"
    ):
        yield f"p = {model.p_value:.3g}, but change_test gives {test.p_value:.3g}"
    is_free = "shape=" not in call.formula  # The profile is that of unconstrained curves.
    if is_free and (highest := model.profile["loglik"].max()) > model.loglik + 0.01:
        yield f"loglik is {model.loglik:.2f}, but the profile reaches {highest:.2f}"


def change_verdict(call: Call, test):
    test.summary()
    statistic, critical = abs(test.statistic), test.critical_values[0.05]
    # A discrete statistic may equal its critical value, and then lies on neither side.
    is_clear = abs(test.p_value - 0.05) > _SIMULATION_ERROR and not np.isclose(statistic, critical)
    if is_clear and (statistic > critical) != (test.p_value <= 0.05):
        yield f"p = {test.p_value:.3g}, with a statistic of {statistic:.4g} against {critical:.4g}"


def cluster_verdict(call: Call, model):
    table = model.selection
    is_allowed = table["identified"] & (
        table["distinct"].fillna(True) if "distinct" in table else True
    )
    bic = table.loc[is_allowed, "bic"]
    if len(bic) and not bic.get(model.k, np.inf) <= bic.min() + 1e-6:
        yield f"k = {model.k}, but BIC is lowest at {bic.idxmin()}"
    if len(model.proportions) != model.k or re.search(r"\b0%", model.summary()):
        yield f"k = {model.k}, with the shares {np.round(model.proportions, 3).tolist()}"


def explore_verdict(call: Call, result):
    best, verdict = result.best, result.verdict
    holds = {
        "curve": not best.smooths.empty,
        "threshold": hasattr(best, "location") or "I(" in result.call,
        "clusters": getattr(best, "k", 1) > 1,
    }
    if (verdict == "plain") != result.findings.empty:
        yield f"the verdict is {verdict}, with {len(result.findings)} findings"
    elif not holds.get(verdict, True) or (
        verdict == "plain" and (holds["curve"] or holds["clusters"] or hasattr(best, "location"))
    ):
        yield f"the verdict is {verdict}, but the model is {result.call}"
    elif verdict == "clusters" and not (result.logarithm or best.spikes):
        one = replace(call, verb="cluster").but(k=1, serial=None).run()
        loss = best.selection.loc[best.k, "bic"] - one.selection.loc[1, "bic"]
        if loss > 0:
            yield f"the verdict is {best.k} clusters, whose BIC is {loss:.1f} worse than one's"


def explore_call(call: Call, result):
    for name in call.options.keys() & _KEPT_OPTIONS:
        if f"{name}=" not in result.call:
            yield f"{result.call} has lost {name}"

    def on_one_thread(verb: str):
        return lambda *given, **options: getattr(fl, verb)(*given, **options | {"n_jobs": 1})

    verbs = {verb: on_one_thread(verb) for verb in ("smooth", "threshold", "cluster")}
    again = eval(result.call, {"fl": SimpleNamespace(**verbs), "data": call.data})
    if abs(again.loglik - result.best.loglik) > 0.01:
        yield f"{result.call} has loglik {again.loglik:.2f}, and best {result.best.loglik:.2f}"


def smooth_seed(call: Call, model):
    other = call.but(seed=1).run()
    if abs(other.loglik - model.loglik) > 0.01:
        yield f"loglik is {model.loglik:.2f}, and {other.loglik:.2f} with seed=1"
    for name in ("p_value", "p_nonlinear"):
        if any(map(_disagree, model.smooths[name], other.smooths[name], strict=True)):
            yield f"a curve's {name} crosses 0.05 with seed=1"


def search_seed(call: Call, result):
    other = call.but(seed=1).run()
    if _disagree(result.p_value, other.p_value):
        yield f"p = {result.p_value:.3g}, and {other.p_value:.3g} with seed=1"
    places = result.location, other.location
    counts = {each.choice.count if hasattr(each, "choice") else 1 for each in (result, other)}
    # A p-value near 0.05 may change the number of thresholds, and with it the strongest.
    if (
        len(counts) == 1
        and None not in places
        and abs(places[0] - places[1]) > 1e-6 * np.ptp(call.rows[call.focus])
    ):
        yield f"the location is {places[0]:g}, and {places[1]:g} with seed=1"


def cluster_seed(call: Call, model):
    other = call.but(seed=1).run()
    if other.k != model.k or abs(other.loglik - model.loglik) > 0.1:
        yield (
            f"k = {model.k} with loglik {model.loglik:.1f}, "
            f"and k = {other.k} with {other.loglik:.1f} with seed=1"
        )


def explore_seed(call: Call, result):
    both = result, call.but(seed=1).run()
    said = [f"{each.verdict} (k = {getattr(each.best, 'k', 1)})" for each in both]
    # Correcting for the search multiplies a p-value's simulation error too.
    is_marginal = any((each.findings["p_value"][:1] > 0.01).any() for each in both)
    if said[0] != said[1] and not is_marginal:
        yield f"the verdict is {said[0]}, and {said[1]} with seed=1"
