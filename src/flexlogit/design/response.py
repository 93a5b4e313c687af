"""The outcome and what comes with it: trials, weights and offsets."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from flexlogit import limits
from flexlogit.design.formula import Input
from flexlogit.design.frame import Frame
from flexlogit.errors import DataError, LimitError, OptionError, quoted
from flexlogit.families import Family, Outcome
from flexlogit.tables.columns import Labels, label_of
from flexlogit.tables.levels import places

NEW_LEVEL = "(new level)"  # A shrunk factor's last, which stands for any that it has not seen.
_EVENT_WORDS = {
    *("1", "true", "t", "yes", "y", "ja", "oui", "si", "sí", "positive", "pos", "present"),
    *("case", "event", "success", "dead", "died", "death", "disease", "default"),
}
_CENSORED_WORDS = {"0", "false", "no", "censored", "censor", "alive", "living"}


@dataclass(frozen=True)
class Response:
    family: Family
    outcome: Input
    trials: Input | None
    counts: Input | None
    offsets: tuple[Input, ...]
    levels: tuple[str, ...] = ()  # Of an ordinal outcome; or the other level, then the event.
    is_proportion: bool = False
    weights: Input | None = None
    mean_weight: float = 1.0
    errors: Input | None = None  # Known standard errors, which make precisions the weights.
    times: tuple[Input, ...] = ()  # Any start, and the stop.
    strata: tuple[Input, ...] = ()
    horizon: float | None = None  # If the outcome is an event by this time.

    @property
    def inputs(self) -> list[Input]:
        """Those that a row needs to be complete. A missing weight is an error instead."""
        given = self.outcome, self.trials, self.counts, self.errors, *self.offsets
        given += *self.times, *self.strata
        return [each for each in given if each]

    @property
    def exposures(self) -> tuple[Input, ...]:
        """The offsets of counts, where log(0) means that no event could occur."""
        return self.offsets if self._support == "counts" and self.family.link_name == "log" else ()

    @property
    def _support(self) -> str:
        return self.family.distribution.support

    @property
    def event(self) -> str | None:
        """What counts as a success, if the outcome has two levels."""
        if self._support != "successes" or self.trials:
            return None
        return self.levels[1] if self.levels else "1"

    @property
    def has_events(self) -> bool:
        return self._support in ("successes", "counts")

    @property
    def label(self) -> str:
        """What the mean of the outcome is, for an axis."""
        name = self.outcome.label
        if self.family.is_relative or self.horizon is not None:
            is_ratio = self.horizon is None
            return f"Relative {self.family.mean_name}" if is_ratio else f"Risk by {self.horizon:g}"
        if self._support != "successes":
            return (
                f"Mean level of {name}" if self.levels else name + " (rate)" * bool(self.exposures)
            )
        return f"Probability of {name}" + (f" = {self.event}" if self.levels else "")

    @property
    def description(self) -> str:
        name, family = self.outcome.label, self.family
        is_usual = family.link_name == family.distribution.default_link
        title = family.title.capitalize()
        ending = "." if is_usual else f"; {family.link_name} link."
        if self.strata:
            names = ", ".join(each.label for each in self.strata)
            ending = f"; {'strata' if self.times else 'sets'} of {names}."
        if self.times:
            span = " to ".join(each.label for each in self.times)
            event = name if self.outcome.column is None else f"{name} = {self.event}"
            return f"Time to event, in {span}; the event is {event}{ending}"
        if self.trials:
            return f"{title}: {name} out of {self.trials.label}{ending}"
        if family.levels:
            return f"{title} outcome {name}: {' < '.join(self.levels)}{ending}"
        if self.errors:
            return f"{title} outcome {name}, with the standard errors {self.errors.label}{ending}"
        if self.event is None:
            return f"{title} outcome {name}{ending}"
        return f"Binary outcome; the event is {name} = {self.event}{ending}"

    def with_order(self, levels: tuple[str, ...], is_declared: bool) -> Self:
        """Levels that are numbers count for themselves in the mean, and others for 1, 2, 3..."""
        name = self.outcome.label
        if len(levels) > limits.ORDINAL_LEVELS:
            raise LimitError(
                f"The outcome {name!r} has {len(levels):,} levels, and an ordinal one can have "
                f"{limits.ORDINAL_LEVELS}. Join some, or use family='gaussian'."
            )
        try:
            scores = np.array(levels, dtype=float)
        except ValueError:
            if not is_declared:
                raise DataError(
                    f"The order of the levels of {name!r} is unknown: {quoted(levels)}. Code them "
                    "as numbers, or make the column an ordered categorical."
                ) from None
            scores = np.zeros(len(levels))
        if not (np.isfinite(scores).all() and (np.diff(scores) > 0).all()):
            scores = np.arange(1.0, len(levels) + 1)
        family = replace(self.family, levels=tuple(scores.tolist()))
        return replace(self, family=family, levels=levels)

    def with_levels(self, levels: tuple[str, ...], event: object) -> Self:
        name = self.outcome.label
        if self.times and len(levels) < 3:
            return self._with_statuses(levels, event)
        if len(levels) == 1:
            raise DataError(
                f"The outcome {name!r} is always {levels[0]!r}, so there is nothing to model."
            )
        if len(levels) > 2:
            example = levels[-1] if event is None else label_of(event)
            raise DataError(
                f"The outcome {name!r} has {len(levels):,} levels ({quoted(levels)}), not two. "
                f"Correct them, or name the event in the formula: I({self.outcome.source} == "
                f"{example[:60]!r})."
            )
        if event is None:
            first, second = (level.casefold() in _EVENT_WORDS for level in levels)
            negated = levels[1].casefold().startswith(("no ", "not ", "non"))
            position = 0 if (first and not second) or negated else 1
        else:
            position = places([label_of(event)], levels)[0]
            if position < 0:
                raise OptionError(f"event {event!r} is not a level of {name!r}: {quoted(levels)}.")
        return replace(self, levels=(levels[1 - position], levels[position]))

    def _with_statuses(self, levels: tuple[str, ...], event: object) -> Self:
        """Reading them the wrong way round would give plausible nonsense, so nothing is guessed."""
        words = [each.casefold() for each in levels]
        found = {place for place, each in enumerate(words) if each in _EVENT_WORDS - {"1"}}
        found |= {1 - place for place, each in enumerate(words) if each in _CENSORED_WORDS}
        if event is not None:
            found = {int(places([label_of(event)], levels)[0])}
        if len(found) != 1:
            raise DataError(
                f"{self.outcome.label!r} has the codes {quoted(levels)}, and either could be the "
                "event. Name it in event=."
            )
        if (place := found.pop()) not in range(len(levels)):
            raise DataError(
                f"There are no events: {self.outcome.label!r} is only {quoted(levels)}."
            )
        return replace(self, levels=((*levels, "")[1 - place], levels[place]))

    def informative(self, frame: Frame) -> Frame:
        """Without rows that occur no times, or have no trials or no exposure."""
        keep = np.ones(len(frame), dtype=bool)
        for source in filter(None, (self.trials, self.counts)):
            values = frame.numbers(source)
            problem = "but must be a whole number, 0 or more."
            if source is self.counts:
                problem += " Do not round sampling or survey weights: name them in weights=."
            frame.require(_is_count(values), source, problem)
            keep &= values > 0.5
        if self.trials:
            some = (frame.numbers(self.trials) > 0.5) | (frame.numbers(self.outcome) == 0)
            frame.require(some, self.outcome, f"where {self.trials.label!r} is 0. Correct either.")
        if self.times:
            self._check_times(frame)
        for source in self.exposures:
            exposed = frame.numbers(source) > -np.inf
            possible = exposed | ~keep | (frame.numbers(self.outcome) == 0)
            problem = f"where the exposure in {source.label!r} is 0. Correct either."
            frame.require(possible, self.outcome, problem)
            keep &= exposed
        return frame if keep.all() else frame.take(np.flatnonzero(keep))

    def _check_times(self, frame: Frame) -> None:
        *starts, stop = self.times
        are_dates = {getattr(frame.columns[each], "is_date", False) for each in self.times}
        if are_dates != {False} and (not starts or len(are_dates) > 1) and len(frame):
            raise DataError("A date is no length of time. Write Surv(stop - start, event).")
        for each in self.times if are_dates == {False} else ():
            frame.require(frame.numbers(each) >= 0, each, "but a time cannot be negative.")
        for each in starts:
            problem = f"which is not after its start in {each.label!r}. Correct either."
            frame.require(frame.numbers(stop) > frame.numbers(each), stop, problem)

    def offset(self, frame: Frame) -> np.ndarray | None:
        return (
            np.sum([frame.numbers(each) for each in self.offsets], axis=0) if self.offsets else None
        )

    def read(self, frame: Frame) -> Outcome:
        trials = np.rint(frame.numbers(self.trials)) if self.trials else None
        counts = np.rint(frame.numbers(self.counts)) if self.counts else None
        weights = None
        if self.weights and self.weights in frame.columns:
            weights = frame.numbers(self.weights) / self.mean_weight
        if self.errors and self.errors in frame.columns:
            errors = frame.numbers(self.errors)
            frame.require(errors > 1e-50, self.errors, "but a standard error must be above 0.")
            weights = errors**-2.0
        y, offset = self._y(frame, trials), self.offset(frame)
        if self.horizon is not None:
            y = y * (frame.numbers(self.times[-1]) <= self.horizon)
        return Outcome.of(y, trials=trials, counts=counts, offset=offset, weights=weights)

    def shares(self, frame: Frame) -> np.ndarray | None:
        """What each row counts for in an average; None if all count alike."""
        given = [each for each in (self.counts, self.weights) if each and each in frame.columns]
        return np.prod([frame.numbers(each) for each in given], axis=0) if given else None

    def _y(self, frame: Frame, trials: np.ndarray | None) -> np.ndarray:
        if self.levels:
            return level_codes(frame, self.outcome, self.levels).astype(float)
        y = frame.numbers(self.outcome)
        if self._support == "measurements":
            low = self.family.distribution.means[0]
            if np.isfinite(low):
                problem = f"but a {self.family.title} outcome must be above {low:g}."
                frame.require(y > low, self.outcome, problem)
            return y
        if self._support == "counts":
            problem = (
                "but counts are whole numbers, 0 or more. For a rate, use the count and offset=."
            )
            frame.require(_is_count(y), self.outcome, problem)
            return np.rint(y)
        if self.times:
            problem = (
                "but an event is 1, and censoring 0. Other codes could be read in two ways, so "
                f"name the event, as in Surv(..., {self.outcome.spelling} == 2)."
            )
            frame.require((y == 0) | (y == 1), self.outcome, problem)
            return y
        if trials is None:
            frame.require(
                (y == 0) | (y == 1),
                self.outcome,
                "but a binary outcome is 0 or 1. For counts out of a total, name the totals in "
                "trials=; for two other codes, name the event in event=; otherwise set family=.",
            )
            return y
        assert self.trials is not None
        frame.require(y >= 0, self.outcome, "but successes cannot be negative.")
        if self.is_proportion:
            frame.require(
                y <= 1, self.outcome, "but a column with fractions must hold proportions."
            )
            # Proportions are often saved to two decimals.
            whole = np.abs(y * trials - np.rint(y * trials)) <= 0.00501 * trials
            problem = f"which is no whole number of successes out of {self.trials.label!r}."
            frame.require(whole, self.outcome, problem)
            return np.rint(y * trials)
        problem = f"more than the trials in {self.trials.label!r}. Correct one of the two."
        frame.require(np.rint(y) <= trials, self.outcome, problem)
        return np.rint(y)


def has_fractions(values: np.ndarray) -> bool:
    return not _is_count(np.abs(values)).all()


def _is_count(values: np.ndarray) -> np.ndarray:
    return (values >= 0) & (np.abs(values - np.rint(values)) < 1e-9)


def level_codes(frame: Frame, source: Input, levels: tuple[str, ...]) -> np.ndarray:
    """Each row's place among the levels that the model knows."""
    labels: Labels = frame.labels(source)
    codes = places(labels.levels, levels)[labels.codes]
    if levels[-1] == NEW_LEVEL:
        return np.where(codes < 0, np.int32(len(levels) - 1), codes)
    if (codes < 0).any():
        row = int(np.argmin(codes))
        raise DataError(
            f"{source.label!r} is {labels.levels[labels.codes[row]]!r} in {frame.where(row)}, a "
            f"level that the model has not seen. Recode it as one of {quoted(levels)}, or refit."
        )
    return codes
