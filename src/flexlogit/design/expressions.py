"""Evaluating an expression on a table, from a fixed list of functions."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from flexlogit import limits
from flexlogit.design.syntax import COMPARISONS, Call, Chain, Literal, Name, Node, label, walk
from flexlogit.errors import DataError, FormulaError, quoted
from flexlogit.tables import dates
from flexlogit.tables.columns import (
    Column,
    Labels,
    Numbers,
    as_labels,
    label_of,
    labels_from,
    read_column,
)
from flexlogit.tables.levels import places
from flexlogit.tables.table import Table

_FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "I": np.positive,
    "abs": np.abs,
    "cos": np.cos,
    "exp": np.exp,
    "log": np.log,
    "log10": np.log10,
    "log1p": np.log1p,
    "log2": np.log2,
    "sin": np.sin,
    "sqrt": np.sqrt,
}
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "^": np.power,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
    "&": np.logical_and,
    "|": np.logical_or,
    "||": np.logical_or,
}
_MIRRORED = str.maketrans("<>", "><")
WHOLE_TERMS = ("C", "factor", "center", "scale", "poly", "offset", "s", "te", "strata", "Surv")


def check_expression(node: Node) -> None:
    """Refuse anything but arithmetic, before any data are read."""
    for part in walk(node):
        if isinstance(part, Call) and part.function:
            name = part.function.removeprefix("np.")
            if name in WHOLE_TERMS:
                raise FormulaError(f"{name}() cannot be used inside {node}. Give it its own term.")
            if name == "cbind":
                raise FormulaError("Write the successes left of ~, and name the totals in trials=.")
            if name == "clip":
                if len(part.arguments) != 3 or part.keywords:
                    raise FormulaError(f"Write clip(x, lowest, highest), not {part}.")
                continue
            if name not in _FUNCTIONS:
                raise FormulaError(
                    f"{name!r} is not a function that formulas allow; they never run code. "
                    f"Choose from {quoted([*_FUNCTIONS, 'clip', *WHOLE_TERMS], 30)}."
                )
            if len(part.arguments) != 1 or part.keywords:
                raise FormulaError(f"{name}() takes exactly one argument, unlike {part}.")
        elif isinstance(part, Chain) and any(operator == ":" for operator, _ in part.rest):
            raise FormulaError(f"Write * for a product inside {node}; : joins whole terms.")
        elif not isinstance(part, Name | Literal | Call | Chain):
            raise FormulaError(f"The dot stands for whole terms and cannot be used in {node}.")
    if not any(isinstance(part, Name) for part in walk(node)):
        raise FormulaError(f"{node} names no column. Put `backticks` around unusual names.")


def evaluate(node: Node, table: Table, kind: str = "any") -> Column:
    """`kind` is "labels", "numbers", or "any" to let the data decide.

    It is "exposure" for numbers among which log(0) is allowed.
    """
    if isinstance(node, Name):
        if kind == "labels":
            return as_labels(table, node.name)
        column = read_column(table, node.name, numeric=kind != "any")
        if isinstance(column, Numbers):
            _check_finite(column.values, None, node, table, kind)
        return column
    missing = np.zeros(len(table), dtype=bool)
    with np.errstate(all="ignore"):
        values = np.array(_compute(node, table, missing), dtype=float)
    values[missing] = np.nan
    _check_finite(values, missing, node, table, kind)
    return labels_from(values, label(node)) if kind == "labels" else Numbers(values)


def _check_finite(
    values: np.ndarray, missing: np.ndarray | None, node: Node, table: Table, kind: str
) -> None:
    """A value that a function makes undefined is an error, never a quietly dropped row."""
    if not values.size or -limits.MAGNITUDE < values.min() <= values.max() < limits.MAGNITUDE:
        return
    bad = np.abs(values) >= limits.MAGNITUDE
    if kind == "exposure":
        bad &= ~np.isneginf(values)
    if missing is not None:
        bad |= np.isnan(values) & ~missing
    if bad.any():
        row = int(np.argmax(bad))
        value = values[row]
        fault = "undefined" if np.isnan(value) else "infinite" if np.isinf(value) else "too large"
        raise DataError(
            f"{label(node)!r} is {fault} ({value:g}) in {table.where(row)}. "
            "Correct the value, leave it empty, or use a transform that allows it."
        )


def _compute(node: Node, table: Table, missing: np.ndarray) -> Any:
    match node:
        case Literal(float(number)):
            return np.float64(number)
        case Name():
            column = evaluate(node, table, "numbers")
            assert isinstance(column, Numbers)
            missing |= column.missing()
            return column.values
        case Call(_, (_, _, _) as arguments):
            return np.clip(*(_compute(each, table, missing) for each in arguments))
        case Call(function, (argument,)):
            return _FUNCTIONS[function.removeprefix("np.") or "I"](
                _compute(argument, table, missing)
            )
        case Chain(Literal(text=str()) as literal, ((relation, Name() as other),)) if (
            relation in COMPARISONS
        ):
            mirrored = Chain(other, ((relation.translate(_MIRRORED), literal),))
            return _compute(mirrored, table, missing)
        case Chain(Name(name), ((relation, Literal(str(text))),)) if (
            relation in COMPARISONS and (days := _dates(table, name, relation, text)) is not None
        ):
            missing |= np.isnan(days)
            return _OPERATORS[relation](days, day_of(text)).astype(float)
        case Chain(
            Name(name), (("==" | "!=" as relation, Literal(text=str(level)) as literal),)
        ) if isinstance(literal.value, str) or table.series(name).dtype.kind != "f":
            labels = as_labels(table, name)
            missing |= labels.missing()
            return (_has_level(labels, level) == (relation == "==")).astype(float)
        case Chain(first, rest):
            value = 0.0 if first is None else _compute(first, table, missing)
            for operator, operand in rest:
                other = _compute(operand, table, missing)
                result = np.asarray(_OPERATORS[operator](value, other), dtype=float)
                value = np.where(np.isnan(value) | np.isnan(other), np.nan, result)
            return value
    raise FormulaError(
        f"The text {node} can only be compared with a column: by == or !=, as in I(g == 'a'), or "
        "with a column of dates, as in I(day >= '2024-12-31')."
    )


def _dates(table: Table, name: str, relation: str, text: str) -> np.ndarray | None:
    """The column in days, if both it and the text are dates."""
    if not dates.looks_like_date(text):
        return None
    if relation in ("==", "!=") and table.series(name).dtype.kind != "M":
        # Codes such as 1.2.10, and seasons such as 2011-12, only look like dates.
        is_plain_date = re.match(r"\d{4}-\d\d-\d\d", text)
        if not is_plain_date or text in as_labels(table, name).levels:
            return None
    column = read_column(table, name, numeric=relation not in ("==", "!="))
    if isinstance(column, Numbers) and (column.is_date or column.missing().all()):
        return column.values
    return None


def day_of(text: str) -> float:
    """No option of reading applies, or the formula would mean another day for another file."""
    try:
        return dates.parse_dates([text], None, lambda _: text)[0]
    except DataError:
        raise FormulaError(f"The date {text!r} is unclear. Write it as '2024-12-31'.") from None


def _has_level(labels: Labels, level: str) -> np.ndarray:
    level = label_of(level)
    if labels.declared and level in labels.levels:  # The user's own categories stay apart.
        return labels.codes == labels.levels.index(level)
    return np.append(places(labels.levels, [level]) == 0, False)[labels.codes]
