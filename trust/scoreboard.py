"""The rows of the scoreboard, and the rule by which each passes or fails."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from scipy import stats

from trust.jobs import Outcome
from trust.known import Mark
from trust.placebos import BOUNDS
from trust.problems import KINDS

# One-sided confidence that a rate is out of bounds, and that it is within them. No true rate is
# likely to give both, so a mark does not come and go with the seed.
_TO_FAIL, _TO_PASS = 0.999, 0.8
# With this many misses before, a run with none is luck less than once in 100.
_EXPECTED_MISSES = 7


@dataclass
class Row:
    name: str
    counts: list[tuple[int, int]] = field(default_factory=list)  # Misses and trials, by job.
    cases: list[tuple[Outcome, str]] = field(default_factory=list)

    @property
    def misses(self) -> int:
        return sum(misses for misses, _ in self.counts)

    @property
    def trials(self) -> int:
        return sum(trials for _, trials in self.counts)

    @property
    def bounds(self) -> tuple[float, float] | None:
        """A placebo's events must come at a rate between these. Other misses must not come."""
        if "/placebo-" not in self.name:
            return None
        least, most = BOUNDS[self.name.rsplit("-", 1)[1]]
        return least * (self.name.split("/")[0] in KINDS), most

    def limits(self, confidence: float) -> tuple[float, float]:
        """Clopper and Pearson's, at the effective size: draws on one problem are alike."""
        misses, trials = np.transpose(self.counts)
        rate = self.misses / self.trials
        binomial = self.trials * rate * (1 - rate)
        design_effect = max(np.sum((misses - rate * trials) ** 2) / binomial, 1) if binomial else 1
        x, n = self.misses / design_effect, self.trials / design_effect
        low = stats.beta.ppf(1 - confidence, x, n - x + 1) if rate > 0 else 0.0
        return low, stats.beta.ppf(confidence, x + 1, n - x) if rate < 1 else 1.0

    @property
    def result(self) -> str:
        if not self.bounds:
            return "fail" if self.misses else "pass"
        least, most = self.bounds
        low, high = self.limits(_TO_FAIL)
        if low > most or high < least:
            return "fail"
        low, high = self.limits(_TO_PASS)
        return "pass" if least <= low and high <= most else "unclear"

    def clears(self, mark: Mark, seed: int) -> bool:
        """Whether the row has passed by more than the luck of missing a rare fault."""
        if self.result != "pass":
            return False
        is_repeat = seed == mark.seed and not self.name.endswith("/time")
        expected = self.trials * mark.misses / mark.trials
        return bool(self.bounds) or is_repeat or expected >= _EXPECTED_MISSES

    def __str__(self) -> str:
        if self.bounds:
            return f"{100 * self.misses / self.trials:.2f}% of {self.trials:,}"
        return f"{self.misses} of {self.trials:,}"


def tally(outcomes: list[Outcome], selects: Callable[[str], bool]) -> dict[str, Row]:
    rows: dict[str, Row] = {}

    def add(name: str, outcome: Outcome, misses: int, trials: int, message: str | None) -> None:
        if selects(name):
            row = rows.setdefault(name, Row(name))
            row.counts.append((misses, trials))
            if misses:
                row.cases.append((outcome, message))

    for outcome in outcomes:
        for check, miss in outcome.misses.items():
            add(outcome.job.row(check), outcome, bool(miss), 1, miss)
        for check, events in outcome.events.items():
            counted = sum(events), len(events), f"in {sum(events)} of {len(events)} draws"
            add(outcome.job.row(check), outcome, *counted)
            # One family's fault would be lost among the others.
            if check.endswith("-5%") and outcome.job.kind != "risk":
                add(f"{outcome.family}/{outcome.job.verb}/{check}", outcome, *counted)
    # The problems with the most events come first, as the likeliest to show a cause.
    for name, row in rows.items():
        if row.bounds:
            check = name.rsplit("/", 1)[1]
            row.cases.sort(key=lambda case: -sum(case[0].events[check]))
    return dict(sorted(rows.items()))


def standing(row: Row, mark: Mark | None, seed: int, may_clear: bool) -> str:
    """In capitals if it fails the run."""
    if mark is None:
        return "MISS" if row.result == "fail" else row.result
    return "UNMARK" if may_clear and row.clears(mark, seed) else "known"
