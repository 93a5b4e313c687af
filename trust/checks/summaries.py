"""The printed summary and `to_dict` show the figures of the tables, and of `predict`."""

import json
import re
from decimal import Decimal

import numpy as np

from trust.calls import Call
from trust.checks.figures import either_side

_NUMBER = re.compile(r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?")
_SURELY_PRINTED = 40  # A long table is cut short.


def is_printed(value: float, text: str, slack: float = 0.0) -> bool:
    """Whether some number in the text is this one, rounded to no fewer than two digits."""
    for word in _NUMBER.findall(text):
        rounding = min(0.51 * 10.0 ** min(Decimal(word).as_tuple().exponent, 300), abs(value) / 19)
        if abs(float(word) - value) <= rounding + slack:
            return True
    return False


def tables(call: Call, model):
    lines, estimates = model.summary().splitlines(), model.coefficients["estimate"]
    for index, value in estimates[:_SURELY_PRINTED].items():
        term = index[-1] if isinstance(index, tuple) else index
        if np.isfinite(value) and term.isprintable():
            beside = " ".join(line.partition(term)[2] for line in lines)
            if not is_printed(value, beside):
                yield f"the summary does not show {term} as {value:.6g}"
    saved = json.loads(json.dumps(model.to_dict(), allow_nan=False))
    values = np.array([row["estimate"] for row in saved["coefficients"]], dtype=float)
    if not np.array_equal(values, estimates.where(np.isfinite(estimates)), equal_nan=True):
        yield "to_dict() has other coefficients than the table"


def threshold_headline(call: Call, model):
    is_step = call.options["shape"] == "step"
    if model.verdict != "threshold" and not model.locations:
        if "interval" in model.to_dict()["finding"][0]:
            yield "the headline locates a threshold that is not there"
        return
    if model.breaks > 1 or not np.isfinite(model.effects["estimate"]).all():
        return
    if is_step and not call.family.has_mean:
        return
    values, slack = either_side(call, model, "response" if is_step else "link")
    if call.family.ratios and not is_step:
        if np.abs(values).max() > 500:
            return
        values = np.exp(values)
        slack *= values.max()
    headline = " ".join(model.to_dict()["finding"])
    for value in values:
        if not is_printed(value, headline, slack + 1e-5 * abs(value)):
            yield f"predict gives {value:.6g} beside the threshold, but: {headline[:200]}"
