"""Each older format's JSON as the next one's."""

from typing import Any

import numpy as np

from flexlogit.saving.codec import MATRIX, SYMMETRIC

_CANONICAL_LINKS = {"binomial": "logit", "gaussian": "identity", "poisson": "log"}
_RENAMED = {
    "summaries": "curves",
    "best": "location",
    "ends": "interval",
    "calibration": "test",
    "stops": "profile_locations",
    "heights": "profile_logliks",
    "line": "single_line",
    "selection_columns": "selection",
}


def _array(saved: Any) -> np.ndarray:
    return np.array(saved["values"], dtype=float).reshape(saved["shape"])


def _converted(value: Any, key: str = "") -> Any:
    """Format 1 wrote every array as its shape and a flat list."""
    if isinstance(value, list):
        return [_converted(each) for each in value]
    if not isinstance(value, dict) or key == "settings":
        return value
    if key in ("covariance", "diverging"):
        return (SYMMETRIC if key == "covariance" else MATRIX).encode(_array(value))
    if value.keys() == {"shape", "values"}:
        return value["values"]
    converted = {name: _converted(each, name) for name, each in value.items()}
    return converted | {"own_df": None} if key == "estimates" else converted


def _from_format_1(kind: str, old: Any) -> Any:
    """It had no raw columns, so an expression is held at its own mean unless its column is a term.

    Its threshold models recorded neither their dispersion nor their kind of covariance.
    """
    added = np.zeros((0, 0))
    if kind == "smooth":
        added = _array(old.pop("band_covariance")) - _array(old["estimates"]["covariance"])
    model = {_RENAMED.get(key, key): value for key, value in _converted(old).items()}
    family = model["response"]["family"]
    model["response"]["family"] = {"name": family, "link": _CANONICAL_LINKS[family], "scores": []}
    model |= {"raw_columns": [], "smoothing_variance": SYMMETRIC.encode(added)}
    model |= {"correction": {"shift": [], "variance": ""}, "percentiles": {}}
    for curve in model.setdefault("curves", []):
        curve |= {"complexity": curve.pop("charge"), "design_effect": 1.0}
    for curve in model["encoding"]["curves"]:
        curve |= {"partner": None, "across": None, "spline": curve["spline"] | {"is_cyclic": False}}
    model |= {"fills": [], "term_moments": {}}
    model["about"] |= {"events": None, "sample": None, "serial_correlation": None}
    model["response"] |= {"weights": None, "mean_weight": 1.0, "std_errors": None}
    model["response"] |= {"times": [], "strata": [], "horizon": None}
    if kind != "cluster":
        model |= {"random_effects": [], "row_sd": [], "hazards": [], "concordance": []}
    else:  # Its starts were not independent, so they do not show that its search had settled.
        model["selection"]["settled"] = [float(k == 1) for k in model["selection"]["k"]]
        model |= {
            name: []
            for name in ("selection_spreads", "random_slopes", "censoring", "spikes", "added")
        }
        model |= dict.fromkeys(("unestimated", "extents"), MATRIX.encode(np.zeros((0, 0))))
        model["spread"] = {"errors": False, "effects": []}
    if kind == "threshold":
        edf = len(model["estimates"]["values"]) + 1
        model |= {"edf": edf, "dispersion": "nan", "cov_type": "", "firth": False}
        model |= _one_threshold(model)
    return model


def _one_threshold(model: Any) -> Any:
    """Takes its fields out of `model`. It was not compared with a curve."""
    names = "location", "on_edge", "cutoff", "profile_locations", "profile_logliks"
    p_value, own = model["test"]["p_value"], {name: model.pop(name) for name in names}
    own |= {"regions": [model.pop("interval")], "is_open": [False, False], "group": None}
    axis = {"variable": model.pop("variable"), "by": None, "effect_of": None, "centre": 0.0}
    choice = {"count": 1, "p_values": [p_value], "is_given": True, "evidence": None}
    return {
        "axis": axis,
        "thresholds": [own | {"p_value": p_value}],
        "moving_kinks": [],
        "choice": choice | {"p_differ": "nan"},
    }


MIGRATIONS = {1: _from_format_1}
