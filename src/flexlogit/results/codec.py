"""Records to plain JSON values and back, led by their type annotations.

Only the classes that the annotations name are ever built, so a file cannot choose what runs.
"""

import math
import types
from dataclasses import fields, is_dataclass
from typing import Any, get_args, get_origin

import numpy as np

UNSAVED = {"saved": False}


def _saved_fields(record: type) -> dict[str, Any]:
    return {f.name: f.type for f in fields(record) if f.metadata.get("saved", True)}


def encode(value: Any) -> Any:
    if is_dataclass(value):
        return {name: encode(getattr(value, name)) for name in _saved_fields(type(value))}
    if isinstance(value, np.ndarray):
        flat = value.astype(float).ravel().tolist()
        values = flat if np.isfinite(value).all() else encode(flat)
        return {"shape": list(value.shape), "values": values}
    if isinstance(value, dict):
        return {name: encode(each) for name, each in value.items()}
    if isinstance(value, tuple | list):
        return [encode(each) for each in value]
    if isinstance(value, np.generic):
        value = value.item()
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def decode(kind: Any, value: Any) -> Any:
    """Raises ValueError if the value does not fit."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is types.UnionType:
        return None if value is None else decode(parts[0], value)
    if isinstance(kind, type) and is_dataclass(kind):
        expected = _saved_fields(kind)
        if not isinstance(value, dict) or value.keys() != expected.keys():
            raise ValueError(f"a record of {kind.__name__} has the wrong fields")
        return kind(**{name: decode(each, value[name]) for name, each in expected.items()})
    if kind is np.ndarray and isinstance(value, dict) and value.keys() == {"shape", "values"}:
        shape, flat = decode(list[int], value["shape"]), decode(list[float], value["values"])
        if len(shape) > 2 or not all(0 <= each <= 10**7 for each in shape):
            raise ValueError("an array has an impossible shape")
        return np.array(flat, dtype=float).reshape(shape)
    if origin is dict and isinstance(value, dict):
        return {name: decode(parts[1], each) for name, each in value.items()}
    if origin in (tuple, list) and isinstance(value, list):
        if parts[0] is float and set(map(type, value)) <= {float} and origin is list:
            return value
        kinds = parts if origin is tuple and parts[-1] is not ... else parts[:1] * len(value)
        return origin(decode(each, item) for each, item in zip(kinds, value, strict=True))
    if kind is float and (type(value) in (int, float) or value in ("nan", "inf", "-inf")):
        return float(value)
    if type(value) is kind:
        return value
    name = getattr(kind, "__name__", kind)
    raise ValueError(f"found {type(value).__name__} where {name} belongs")
