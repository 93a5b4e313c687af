"""Numbers as people write them: decimal commas, thousands marks, currency and percent."""

import re
from collections.abc import Iterable

_DECORATED = re.compile(
    r"([+-]?)\s*[$€£¥]?\s*([+-]?)([\d.,' ]*\d[.,]?(?:[eE][+-]?\d+)?)\s*([%$€£¥]?)"
)
_SPELLINGS = {
    mark: re.compile(
        rf"(?:\d*|[1-9]\d{{0,2}}(?:[{other}' ]\d{{3}})+|[1-9]\d?(?:[{other}]\d\d)+[{other}]\d{{3}})"
        rf"(?:[{mark}]\d*)?(?:[eE][+-]?\d+)?"
    )
    for mark, other in ((".", ","), (",", "."))
}
_TYPOGRAPHY = str.maketrans({"−": "-", "–": "-", "\xa0": " ", "\u202f": " ", "’": "'"})
_INFINITIES = {"inf", "+inf", "-inf", "infinity", "+infinity", "-infinity"}


def readings(text: str) -> dict[str, float]:
    """The value of `text` under each decimal mark with which it is a number."""
    text = text.translate(_TYPOGRAPHY).strip()
    if text.casefold() in _INFINITIES:
        return dict.fromkeys(".,", float(text))
    if text.startswith("(") and text.endswith(")"):
        text = "-" + text[1:-1]
    parts = _DECORATED.fullmatch(text) if len(text) < 400 else None
    if parts is None:
        return {}
    before, after, digits, suffix = parts.groups()
    sign = -1.0 if "-" in (before, after) else 1.0
    found = {}
    for mark, spelling in _SPELLINGS.items():
        if spelling.fullmatch(digits):
            plain = re.sub(rf"[^\deE+\-{mark}]", "", digits).replace(mark, ".")
            found[mark] = sign * float(plain) / (100 if suffix == "%" else 1)
    return found


def evident_mark(all_readings: Iterable[dict[str, float]]) -> str | None:
    """The decimal mark that most of the telling values use, if any tell."""
    votes = [next(iter(each)) for each in all_readings if len(each) == 1]
    return max(".,", key=votes.count) if votes else None
