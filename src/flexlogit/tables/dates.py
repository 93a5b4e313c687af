"""Dates as days since 1970, and dates as people write them."""

import re
import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd

from flexlogit.errors import DataError

_TIME = r"(?:[T ,]+\d{1,2}:\d\d.*)?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR_FIRST = re.compile(rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?{_TIME}|\d{{4}}-(?:0\d|1[012])")
_YEAR_LAST = re.compile(rf"(\d\d?)[-/.](\d\d?)[-/.](\d{{4}}|\d\d)({_TIME})")
_NAMED_MONTH = re.compile(
    rf"(?:[a-z]+,? )?(?:\d\d?(?:st|nd|rd|th|\.)?[ -]?{_MONTH}|{_MONTH} \d\d?(?:st|nd|rd|th)?)"
    rf",?[ -]?(?:\d{{4}}|\d\d){_TIME}|{_MONTH}[ -]\d{{4}}",
    re.IGNORECASE,
)
_ZONE = re.compile(r"(\d:\d\d(?::[\d.]+)?) ?(?:Z|UTC|[+-]\d\d(?::?\d\d)?)$")
# With seconds, since 1:10 may be a ratio, and 12:30 minutes and seconds.
DURATION = re.compile(r"-?(?:\d{1,5} days?,? \+?)?\d{1,6}:[0-5]\d:[0-5]\d(?:\.\d+)?")
_MICROSECONDS = 86_400e6


def to_days(moments: pd.Series | pd.DatetimeIndex) -> np.ndarray:
    """Dates with a time zone are taken as the clock there showed them."""
    index = pd.DatetimeIndex(moments).tz_localize(None).as_unit("us")
    return np.where(index.isna(), np.nan, index.asi8 / _MICROSECONDS)


def from_days(days: np.ndarray) -> pd.DatetimeIndex:
    return pd.DatetimeIndex(np.round(np.asarray(days) * 86_400e3).astype("datetime64[ms]"))


def looks_like_date(text: str) -> bool:
    return any(form.fullmatch(text) for form in (_YEAR_FIRST, _YEAR_LAST, _NAMED_MONTH))


def parse_dates(texts: list[str], dayfirst: bool | None, cell: Callable[[int], str]) -> np.ndarray:
    """Days for each text. `cell` describes a text's place, for messages."""
    numeric = {i: found for i, text in enumerate(texts) if (found := _YEAR_LAST.fullmatch(text))}
    if dayfirst is None:
        dayfirst = _day_comes_first(numeric, cell)
    spelled = [_ZONE.sub(r"\1", text) for text in texts]  # The local clock, as for frames.
    for i, found in numeric.items():
        first, second, year, time = found.groups()
        day, month = (first, second) if dayfirst else (second, first)
        if int(month) > 12:  # The parser would quietly swap them.
            raise DataError(
                f"{cell(i)}, whose month is past 12 if the {'day' if dayfirst else 'month'} comes "
                "first. Check dayfirst, or write dates as 2024-12-31."
            )
        spelled[i] = f"{month}/{day}/{year}" + _ZONE.sub(r"\1", time)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        days = to_days(pd.to_datetime(spelled, format="mixed", errors="coerce", utc=True))
    today = to_days(pd.DatetimeIndex([pd.Timestamp.now()]))[0]
    for i in np.flatnonzero(~(days <= today)).tolist():
        if np.isnan(days[i]):
            raise DataError(f"{cell(i)}, which is not a date. Correct it, or leave it empty.")
        if not re.search(r"\d{4}", texts[i]):
            raise DataError(f"{cell(i)}, whose century is unclear. Write years with four digits.")
    return days


def _day_comes_first(numeric: dict[int, re.Match[str]], cell: Callable[[int], str]) -> bool:
    if any(int(found[1]) > 12 for found in numeric.values()):
        return True
    if any(int(found[2]) > 12 for found in numeric.values()):
        return False
    for i, found in numeric.items():
        if int(found[1]) != int(found[2]):
            raise DataError(
                f"{cell(i)}, which could have the day or the month first. Say which with "
                "dayfirst=True or dayfirst=False (--dayfirst or --no-dayfirst)."
            )
    return False
