"""The errors that bad input raises. Each message names the cause and the cure."""

import difflib
from collections.abc import Collection, Iterable
from numbers import Integral, Real


class FlexlogitError(ValueError):
    """Base of every error that flexlogit raises for bad input."""


class FormulaError(FlexlogitError):
    """The formula cannot be read."""


class DataError(FlexlogitError):
    """A file, column or value cannot be used."""


class OptionError(FlexlogitError):
    """An option has a value that it cannot take."""


class FitError(FlexlogitError):
    """The data cannot support the model asked for."""


class LimitError(FlexlogitError):
    """The input is past one of the stated limits."""


class ModelFileError(FlexlogitError):
    """A saved model is damaged, or was written by a newer version."""


class FlexlogitWarning(UserWarning):
    """A result that can be used, with a caveat."""


def quoted(names: Iterable[object], most: int = 8) -> str:
    """Names as a short list for a message."""
    shown = [repr(str(name)[:120]) for name in names]
    rest = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence with the nearest known name, or else with all of them."""
    by_folded = {str(each).casefold(): str(each) for each in known}
    nearest = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    if nearest:
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    return f"Choose from {quoted(by_folded.values(), 12)}."


def check_choice(option: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise OptionError(f"{option} cannot be {value!r}. Choose from {quoted(choices)}.")


def check_flag(option: str, value: object) -> None:
    if value not in (True, False):
        raise OptionError(f"{option} must be True or False, not {value!r}.")


def check_whole(option: str, value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise OptionError(f"{option} must be a whole number from {low} to {high:,}, not {value!r}.")
    return int(value)


def check_between(
    option: str, value: object, low: float, high: float, or_low: bool = False
) -> float:
    """A number strictly between the two bounds, unless it may equal the lower."""
    if or_low and isinstance(value, Real) and value == low:
        return low
    if isinstance(value, bool) or not isinstance(value, Real) or not low < float(value) < high:
        raise OptionError(f"{option} must be a number between {low:g} and {high:g}, not {value!r}.")
    return float(value)


def require(condition: object, what: str) -> None:
    """For a record's own checks, which guard the kernels against a damaged file."""
    if not condition:
        raise ValueError(what)
