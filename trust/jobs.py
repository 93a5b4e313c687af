"""A job is one verb, or one placebo test, on one problem. Running it gives its misses."""

import traceback
import warnings
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

import flexlogit as fl
from trust import formulas, placebos, problems
from trust.calls import Call
from trust.checks import CHECKS, soundness
from trust.limit import TimeLimit, limited

TASKS = [*CHECKS, *(f"placebo-{test}" for test in placebos.TESTS)]
_OF_EVERY_CALL = "ends", "refusal", "time", "warnings"


@dataclass(frozen=True)
class Job:
    seed: int
    kind: str
    index: int
    task: str

    def __str__(self) -> str:
        return f"{self.seed}/{self.kind}/{self.index}/{self.task}"

    @classmethod
    def named(cls, name: str) -> Job:
        seed, kind, index, task = name.split("/")
        if kind not in problems.KINDS or task not in TASKS:
            raise ValueError(name)
        return cls(int(seed), kind, int(index), task)

    @property
    def problem(self) -> problems.Problem:
        return problems.draw(self.seed, self.kind, self.index)

    @property
    def placebo(self) -> placebos.Placebo | None:
        return None if self.task in CHECKS else placebos.TESTS[self.task.removeprefix("placebo-")]

    @property
    def verb(self) -> str:
        return self.placebo.verb if self.placebo else self.task

    @property
    def checks(self) -> list[str]:
        own = ["sensible", "tiny-p", *self.placebo.checks] if self.placebo else CHECKS[self.task]
        return [*_OF_EVERY_CALL, *own]

    def row(self, check: str) -> str:
        return f"{self.kind}/{self.verb}/{check}"

    def calls(self) -> Iterator[Call]:
        rng = np.random.default_rng(zlib.crc32(str(self).encode()))
        if not self.placebo:
            yield formulas.draw(self.problem, self.verb, rng)
            return
        problem = placebos.thinned(self.problem, rng)
        for _ in range(-(-self.placebo.draws // problems.COUNTS[self.kind])):
            yield placebos.draw(problem, self.task.removeprefix("placebo-"), rng)


@dataclass
class Outcome:
    """What came of a job. A check that was made has an entry, which is None if it passed."""

    job: Job
    source: str = ""
    family: str = ""
    misses: dict[str, str | None] = field(default_factory=dict)
    events: dict[str, list[bool]] = field(default_factory=dict)  # A placebo's, by draw.
    refused: bool = False
    slowest: tuple[float, str] = (0.0, "")
    tracebacks: list[str] = field(default_factory=list)

    def record(self, check: str, miss: str | None) -> None:
        self.misses[check] = self.misses.get(check) or miss


def run(job: Job, calls: Iterator[Call], wanted: set[str], seconds: float) -> Outcome:
    outcome = Outcome(job)
    for draw, call in enumerate(calls):
        outcome.family = call.family.label
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            before = dict(outcome.misses)
            _examine(outcome, call, wanted, seconds)
        stray = [each for each in caught if not issubclass(each.category, fl.FlexlogitWarning)]
        said = [f"{each.message} ({each.filename.split('/')[-1]}:{each.lineno})" for each in stray]
        outcome.record("warnings", next(iter(said), None))
        for check, miss in outcome.misses.items():
            if job.placebo and miss and not before.get(check):
                outcome.misses[check] = f"draw {draw}: {miss}"
        if outcome.misses.get("time"):  # The other draws would be as slow.
            break
    return outcome


def _examine(outcome: Outcome, call: Call, wanted: set[str], seconds: float) -> None:
    result = error = None
    try:
        with limited(seconds) as used:
            result = call.run()
    except TimeLimit:
        outcome.record("time", f"stopped after {seconds:g} s")
    except Exception as raised:
        error = raised
        outcome.tracebacks.append(traceback.format_exc())
    outcome.slowest = max(outcome.slowest, (used.seconds, str(call)))
    outcome.record("time", None)
    check = partial(_check, outcome, wanted, seconds)
    if error and soundness.is_refusal(error):
        outcome.refused = True
        outcome.record("ends", None)
        check("refusal", soundness.refusal, call, error)
    elif error:
        outcome.record("ends", f"{type(error).__name__}: {error}")
    elif result is not None:
        outcome.record("ends", None)
        if outcome.job.placebo:
            check("sensible", soundness.finite, call, result)
            check("tiny-p", placebos.tiny_p, call, result)
            check("ends", partial(_count_events, outcome), call, result)
        else:
            for name, function in CHECKS[call.verb].items():
                check(name, function, call, result)


def _count_events(outcome: Outcome, call: Call, result: Any) -> list[str]:
    for name, happened in outcome.job.placebo.events(result).items():
        outcome.events.setdefault(name, []).append(bool(happened))
    return []


def _check(
    outcome: Outcome, wanted: set[str], seconds: float, name: str, check: Callable, *given: Any
) -> None:
    if name not in wanted and name != "ends":
        return
    try:
        with limited(2 * seconds):  # A check may fit again.
            outcome.record(name, next(iter(check(*given)), None))
    except TimeLimit:
        outcome.record("time", f"the check {name!r} was stopped after {2 * seconds:g} s")
    except Exception as error:
        outcome.tracebacks.append(traceback.format_exc())
        outcome.record(name, f"{type(error).__name__}: {error}")
