"""A call ends in a finite, sensible fit, or in a refusal that names its cause."""

import re
from dataclasses import replace

import numpy as np

import flexlogit as fl
from trust.calls import Call


def is_refusal(error: Exception) -> bool:
    """Failing to converge is the method's fault, not the input's."""
    return isinstance(error, fl.FlexlogitError) and "converge" not in str(error)


def refusal(call: Call, error: Exception):
    message = str(error)
    if isinstance(error, fl.OptionError | fl.FormulaError):
        yield f"a valid call is refused: {message}"
    elif not {*call.rows, "rows", "groups", "threshold"} & set(re.findall(r"\w+", message)):
        yield f"the refusal names no column, nor the rows: {message}"
    elif (call.verb == "explore" or "collinear" in message) and _fits(_straightened(call)):
        yield f"refused, although the model fits with straight lines: {message}"


def _straightened(call: Call) -> Call:
    formula = re.sub(r"\bs\((\w+), by=(\w+)\)", r"\1*\2", call.formula)
    formula = re.sub(r"\bs\((\w+)\)", r"\1", formula)
    return replace(call, formula=formula, verb="smooth" if call.verb == "explore" else call.verb)


def _fits(call: Call) -> bool:
    try:
        call.run()
    except fl.FlexlogitError:
        return False
    return True


def sensible(call: Call, result):
    if hasattr(result, "best") and hasattr(result, "findings"):
        result.summary()
        result = result.best
    yield from finite(call, result)
    if hasattr(result, "predict"):
        predicted = result.predict(call.rows, scale="link").to_numpy()
        if not np.isfinite(predicted).all():
            yield f"{np.sum(~np.isfinite(predicted))} predictions of its own rows are not finite"


def finite(call: Call, result):
    """A figure may be missing if a note says why. None may be infinite."""
    notes = " ".join(result.notes)
    is_exact = re.search("exact|perfect", notes)
    for name in ("coefficients", "smooths"):
        table = getattr(result, name, None)
        if table is None or not len(table):
            continue
        shown = table.filter(regex="^(estimate|std_error|edf|p_.*)$")
        values, terms = shown.to_numpy(float), shown.index.get_level_values(-1)
        if (infinite := np.isinf(values).any(axis=1)).any():
            yield f"{infinite.sum()} of {len(table)} {name} are infinite, as {terms[infinite][0]}"
        for term in terms[np.isnan(values).any(axis=1) & ~infinite]:
            if not is_exact and term not in notes:
                yield f"{term} has a missing figure, and no note names it"
        p_values = values[:, shown.columns.str.startswith("p_")]
        if ((p_values < 0) | (p_values > 1)).any():
            yield f"a p-value in {name} is outside 0 to 1"
        if "edf" in table and not table["edf"].between(-1e-6, len(call.rows)).all():
            yield f"edf is {table['edf'].tolist()}"
    if not is_exact and not np.isfinite(getattr(result, "loglik", 0.0)):
        yield f"loglik is {result.loglik}"
    if not is_exact and not 0 <= getattr(result, "p_value", 0.0) <= 1:
        yield f"p_value is {result.p_value}"
    if "at" in call.options and result.location is not None:
        column = call.rows[call.options["at"]]
        slack = 1e-9 * np.ptp(column)
        low, high = getattr(result, "interval", (-np.inf, np.inf))
        if not max(low, column.min()) - slack <= result.location <= min(high, column.max()) + slack:
            yield f"the location {result.location:g} is outside the data, or its own interval"
