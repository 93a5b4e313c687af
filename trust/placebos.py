"""Columns of noise added to real data. They have no effect, whatever else is true of the data."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import signal

from trust import features
from trust.calls import Call
from trust.formulas import call_on
from trust.problems import Problem, pick

# How often each event may happen, by the last word of its row's name.
BOUNDS = {"5%": (0.03, 0.065), "0.1%": (0.0, 0.003), "band": (0.0, 0.065), "edf": (0.0, 0.065)}
_WIGGLY_EDF = 3
_TINY_P = 1e-7  # Sound tests give one such in a few hundred sweeps.
_MOST_ROWS = 1_200  # Many draws are needed, and error rates go wrong on few rows first.


def thinned(problem: Problem, rng: np.random.Generator) -> Problem:
    """A panel keeps whole groups. A series keeps all of its rows."""
    if problem.kind == "series":
        return problem
    unit = _units(problem)
    rank = rng.permutation(unit.max() + 1)
    return replace(problem, data=problem.data[rank[unit] < rank.size * _MOST_ROWS / unit.size])


def _units(problem: Problem) -> np.ndarray:
    if problem.kind == "panel":
        return np.unique(problem.data["group"], return_inverse=True)[1]
    return np.arange(len(problem.data))


def noise(problem: Problem, rng: np.random.Generator, may_be_flag: bool) -> np.ndarray:
    size = len(problem.data)
    if problem.kind == "series":
        rho = pick(rng, [0.3, 0.6, 0.8])
        shocks = rng.normal(size=size)
        shocks[0] /= np.sqrt(1 - rho**2)  # A stationary start.
        return signal.lfilter([1.0], [1.0, -rho], shocks)
    unit = _units(problem)
    units = unit.max() + 1
    shape = pick(rng, ["normal", "skewed", *["flag"] * may_be_flag])
    if shape == "flag":
        return (rng.permutation(units) < max(5, 0.03 * units)).astype(float)[unit]
    return (rng.normal(size=units) if shape == "normal" else rng.lognormal(size=units))[unit]


def draw(problem: Problem, test: str, rng: np.random.Generator) -> Call:
    data = problem.data.assign(placebo=noise(problem, rng, may_be_flag=test == "linear"))
    terms, options = [problem.focus, *problem.numbers, *problem.factors], {}
    if test in ("linear", "curve"):
        terms.append("placebo" if test == "linear" else "s(placebo)")
    else:
        options = {"at": "placebo", "shape": pick(rng, features.SHAPES)}
    call = call_on(replace(problem, data=data), TESTS[test].verb, terms, **options)
    # The copies of a row would share its noise, and so would not be independent.
    return call.but(freq_weights=None)


def tiny_p(call: Call, result: Any):
    """A fault that is confined to one data set would be lost in a rate."""
    if "at" in call.options:
        p_values = [result.p_value]
    elif "s(placebo)" in call.formula:
        p_values = result.smooths.loc["s(placebo)", ["p_value", "p_nonlinear"]]
    else:
        p_values = [result.coefficients.loc["placebo", "p_value"]]
    yield from (f"noise has p = {each:.2g}" for each in p_values if each < _TINY_P)


def _rejections(name: str, p_value: float) -> dict[str, bool]:
    if np.isnan(p_value):  # No test was made. The check `sensible` judges that.
        return {}
    return {f"placebo-{name}-5%": p_value <= 0.05, f"placebo-{name}-0.1%": p_value <= 0.001}


def _linear(model: Any) -> dict[str, bool]:
    return _rejections("linear", model.coefficients.loc["placebo", "p_value"])


def _curve(model: Any) -> dict[str, bool]:
    term = model.smooths.loc["s(placebo)"]
    table = model.curve("s(placebo)", scale="link", points=50)
    return {
        **_rejections("curve", term["p_value"]),
        **_rejections("nonlinear", term["p_nonlinear"]),
        "placebo-flat-band": table["band_low"].max() > 0 or table["band_high"].min() < 0,
        "placebo-flat-edf": term["edf"] > _WIGGLY_EDF,
    }


def _search(result: Any) -> dict[str, bool]:
    return _rejections("search", result.p_value)


@dataclass(frozen=True)
class Placebo:
    verb: str
    events: Callable[[Any], dict[str, bool]]
    checks: tuple[str, ...]
    draws: int  # In all, for each kind of data.


def _rows(*names: str) -> tuple[str, ...]:
    return tuple(f"placebo-{name}-{level}" for name in names for level in ("5%", "0.1%"))


_FLAT = "placebo-flat-band", "placebo-flat-edf"
TESTS = {
    "linear": Placebo("smooth", _linear, _rows("linear"), 6_000),
    "curve": Placebo("smooth", _curve, _rows("curve", "nonlinear") + _FLAT, 3_000),
    "change_test": Placebo("change_test", _search, _rows("search"), 3_000),
    "threshold": Placebo("threshold", _search, _rows("search"), 2_000),
}
