"""What each part of the data holds, and why rows were left out."""

from collections import Counter
from typing import NamedTuple

from flexlogit.design import learning
from flexlogit.design.formula import (
    Input,
)
from flexlogit.design.frame import Frame
from flexlogit.design.response import Response, has_fractions
from flexlogit.design.survey import Plan
from flexlogit.errors import DataError
from flexlogit.tables.columns import Labels
from flexlogit.tables.levels import Census


class Summary(NamedTuple):
    rows: int
    left_out: int
    incomplete: int
    missing: dict[str, int]
    notes: tuple[str, ...]
    outcome: Census | bool  # Its levels, or whether it has fractions.
    terms: list[Census | learning.Moments]
    outside: int
    weight: tuple[float, float]  # In all, and the observations that have it.


def summary(frame: Frame, response: Response, terms: list[Input]) -> Summary:
    column = frame.columns[response.outcome]
    outcome: Census | bool
    if isinstance(column, Labels):
        outcome = Census.of(column)
    else:
        outcome = bool(response.trials) and has_fractions(column.values)
    shares = response.shares(frame)
    parts = [learning.summarise(frame, each, shares) for each in terms if len(frame)]
    count = frame.numbers(response.counts).sum() if response.counts else len(frame)
    return Summary(
        len(frame), len(frame.index) - len(frame) - frame.outside, frame.incomplete, frame.missing,
        frame.notes, outcome, parts, frame.outside,
        (count if shares is None else shares.sum(), count),
    )  # fmt: skip


def dropping_notes(parts: list[Summary], plan: Plan) -> tuple[list[str], int]:
    kept, dropped = sum(s.rows for s in parts), sum(s.left_out for s in parts)
    missing = sum((Counter(part.missing) for part in parts), Counter[str]())
    reasons = [f"{name!r} is missing in {count:,}" for name, count in missing.most_common(6)]
    if empty := dropped - sum(part.incomplete for part in parts):
        reasons.append(f"the weight, the trials or the exposure are 0 in {empty:,}")
    outside = sum(part.outside for part in parts)
    if plan.subset and outside and not kept + dropped:
        raise DataError(f"No row is in the subset {plan.subset.label!r}.")
    if plan.weights and empty and not kept:
        raise DataError(f"The weights in {plan.weights.label!r} are 0 in every complete row.")
    if not kept:
        raise DataError(
            f"No row is complete: {', '.join(reasons)}. Leave out the columns that are empty."
            if dropped
            else "The table has no rows."
        )
    notes = list(dict.fromkeys(note for part in parts for note in part.notes))
    if dropped:
        were = "was" if dropped == 1 else "were"
        notes.insert(
            0, f"{dropped:,} of {kept + dropped:,} rows {were} dropped: {', '.join(reasons)}."
        )
    if plan.subset:
        stay = ", but stay in the design" * plan.is_survey
        notes.insert(0, f"{outside:,} rows are outside the subset {plan.subset.label}{stay}.")
    return notes, dropped
