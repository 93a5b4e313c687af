"""The kinds of value that a schema is made of. Each goes to plain JSON and back.

Only the classes that the schema names are ever built, so a file cannot choose what runs.
Decoding raises ValueError if a value does not fit.
"""

import base64
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from flexlogit.errors import require


class Kind(NamedTuple):
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


def _checked(kind: type, value: Any) -> Any:
    require(type(value) is kind, f"found {type(value).__name__} where {kind.__name__} belongs")
    return value


def _exactly(kind: type) -> Kind:
    return Kind(kind, lambda value: _checked(kind, value))


def _decode_number(value: Any) -> float:
    require(type(value) in (int, float) or value in ("nan", "inf", "-inf"), "a number is missing")
    return float(value)


TEXT, WHOLE, FLAG = map(_exactly, (str, int, bool))
NUMBER = Kind(lambda x: float(x) if math.isfinite(x) else str(float(x)), _decode_number)


def optional(kind: Kind) -> Kind:
    return Kind(
        lambda value: None if value is None else kind.encode(value),
        lambda value: None if value is None else kind.decode(value),
    )


def many(kind: Kind, build: Callable[[Any], Any] = tuple, count: int | None = None) -> Kind:
    def decode(values: Any) -> Any:
        require(count in (None, len(_checked(list, values))), "a list has the wrong length")
        return build(list(map(kind.decode, values)))

    return Kind(lambda values: list(map(kind.encode, values)), decode)


def mapping(kind: Kind) -> Kind:
    return Kind(
        lambda values: {name: kind.encode(each) for name, each in values.items()},
        lambda values: {name: kind.decode(each) for name, each in _checked(dict, values).items()},
    )


def record(build: Callable[..., Any], **fields: Kind | tuple[str, Kind]) -> Kind:
    """Each key in the file has a kind, after the attribute's name if that is not the key's."""
    named = {key: (key, each) if isinstance(each, Kind) else each for key, each in fields.items()}

    def decode(value: Any) -> Any:
        require(_checked(dict, value).keys() == named.keys(), "a record has the wrong fields")
        return build(**{name: kind.decode(value[key]) for key, (name, kind) in named.items()})

    return Kind(
        lambda value: {
            key: kind.encode(getattr(value, name)) for key, (name, kind) in named.items()
        },
        decode,
    )


def _to_base64(values: np.ndarray) -> str:
    return base64.b64encode(values.astype("<f8").tobytes()).decode()


def _from_base64(text: Any) -> np.ndarray:
    return np.frombuffer(base64.b64decode(_checked(str, text), validate=True), "<f8").astype(float)


def _decode_symmetric(text: Any) -> np.ndarray:
    triangle = _from_base64(text)
    size = math.isqrt(2 * triangle.size)
    square, (rows, columns) = np.empty((size, size)), np.tril_indices(size)
    require(rows.size == triangle.size, "a matrix is not whole")
    square[rows, columns] = square[columns, rows] = triangle
    return square


def _decode_matrix(value: Any) -> np.ndarray:
    rows, text = _checked(list, value)
    values = _from_base64(text)
    require(0 <= _checked(int, rows) <= max(10**6, values.size), "a matrix has an impossible shape")
    return values.reshape(rows, values.size // max(rows, 1))


VECTOR = many(NUMBER, lambda values: np.array(values, dtype=float))
# Matrices are little-endian doubles in base 64, row by row: a symmetric one's lower triangle alone.
SYMMETRIC = Kind(lambda square: _to_base64(square[np.tril_indices(len(square))]), _decode_symmetric)
MATRIX = Kind(lambda matrix: [len(matrix), _to_base64(matrix)], _decode_matrix)
