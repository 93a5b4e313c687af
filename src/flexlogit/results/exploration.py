"""The result of `explore`."""

from collections.abc import Callable
from dataclasses import astuple, dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from flexlogit.report.document import Layer, Panel, Section, p_phrase, section
from flexlogit.results.base import Result
from flexlogit.results.model import Model

_TEST_NAMES = {
    "curve": "Curve",
    "step": "Step",
    "segmented": "Kink",
    "interaction": "Interaction",
    "clusters": "Clusters",
    "overdispersed": "Over-dispersion",
}
_SMALLEST_DRAWN = 1e-4
_MOST_PAIRS_SHOWN = 3


@dataclass(frozen=True)
class Finding:
    kind: str
    term: str
    description: str
    p_value: float  # Corrected for the whole search.
    evidence: float  # Twice the log Bayes factor, roughly.
    effect: float  # The standard deviation of what it adds to the linear predictor.
    rival: str | None  # Another explanation that the data cannot tell from this one.


@dataclass(frozen=True)
class Examined:
    term: str
    test: str
    p_alone: float
    p_value: float


def _frame(records: tuple[Any, ...], kind: type) -> pd.DataFrame:
    return pd.DataFrame(map(astuple, records), columns=[each.name for each in fields(kind)])


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Exploration(Result):
    """What the plain regression misses, if anything."""

    alpha: float
    found: tuple[Finding, ...]
    tests: tuple[Examined, ...]
    logarithm: str | None  # The outcome, if its logarithm was explored instead.
    best: Model

    @property
    def verdict(self) -> str:
        """The kind of the strongest finding, or "plain"."""
        return self.found[0].kind if self.found else "plain"

    @cached_property
    def findings(self) -> pd.DataFrame:
        """The strongest first."""
        return _frame(self.found, Finding)

    @cached_property
    def examined(self) -> pd.DataFrame:
        """Every test, with its p-value alone and corrected for the whole search."""
        return _frame(self.tests, Examined)

    @property
    def call(self) -> str:
        """Python that refits `best`."""
        return self.best.about.call

    @property
    def title(self) -> str:
        return "Exploring"

    def _finding(self) -> list[str]:
        if self.found:
            sentences = [f"Verdict: {self.verdict}. One straight regression is not enough."]
        else:
            looked = "There was nothing to test."
            if self.tests:
                looked = f"None of {len(self.tests)} tests finds anything that it misses."
            enough = "One straight regression is enough as far as these data show."
            sentences = [f"Verdict: plain. {enough} {looked}"]
        if self.logarithm:
            sentences[0] += (
                f" That is for log({self.logarithm}): {self.logarithm} is skewed, and a log fits "
                "it far better."
            )
        for place, each in enumerate(self.found):
            doubt = f" The data cannot tell this from {each.rival}." if each.rival else ""
            opening = "They also show" if place else "The data show"
            evidence = f"{p_phrase(each.p_value)} after the whole search"
            sentences.append(f"{opening} {each.description}; {evidence}.{doubt}")
        return [*sentences, "To fit this model:", self.call]

    def _sections(self) -> list[Section]:
        sections = []
        if self.found:
            table = self.findings.set_index(["kind", "term"])[["p_value", "evidence", "effect"]]
            sections.append(section("Findings, strongest first", table))
        if self.tests:
            table = self.examined
            pairs = table[table["test"] == "interaction"].sort_values("p_value", kind="stable")
            table = table.drop(pairs.index[_MOST_PAIRS_SHOWN:])
            wide = table.pivot(index="term", columns="test", values="p_value")
            tests = [each for each in _TEST_NAMES if each in wide]
            wide = wide.loc[table["term"].unique(), tests]
            title = "Tests: p-values corrected for the whole search"
            if len(pairs) > _MOST_PAIRS_SHOWN:
                title += f", for the strongest of {len(pairs)} pairs"
            shown = section(title, wide.add_prefix("p_"))
            headings = ["term", *(_TEST_NAMES[each].lower() for each in wide.columns)]
            sections.append(Section(shown.title, headings, shown.rows))
        return sections

    def _method(self) -> str:
        return (
            "From the plain regression, we tested each numeric covariate for a curve, a step and "
            "a change of slope, pairs of covariates for an interaction, and where possible the "
            "rows for clusters and for continuous extra variation. Bonferroni's correction held "
            "the chance of any false finding at "
            f"{100 * self.alpha:g}%. Surviving explanations were ranked by approximate Bayes "
            "factors."
        )

    def _fields(self) -> dict[str, Any]:
        own = {"verdict": self.verdict, "findings": self.findings, "examined": self.examined}
        return own | {"logarithm": self.logarithm, "call": self.call, "best": self.best.to_dict()}

    def _plots(self) -> dict[str, Callable[..., list[Panel]]]:
        return {"overview": self._overview}

    def _overview(self) -> list[Panel]:
        tests = [
            replace(each, term="(pairs)") if each.test == "interaction" else each
            for each in self.tests
        ]
        terms = list(dict.fromkeys(each.term for each in tests))
        layers = []
        for color, (test, name) in enumerate(_TEST_NAMES.items()):
            chosen = [each for each in tests if each.test == test]
            if not chosen:
                continue
            nudge = 0.16 * (color - 1 if color < 3 else 0 if color == 3 else color - 4.5)
            x = np.array([terms.index(each.term) + nudge for each in chosen])
            y = np.array([max(each.p_value, _SMALLEST_DRAWN) for each in chosen])
            layers.append(Layer("points", x, y, name, color))
        alpha = np.array([self.alpha])
        layers.append(Layer("level", np.zeros(1), alpha, f"p = {self.alpha:g}", None))
        panel = Panel(
            "What the plain model misses",
            "",
            "Corrected p-value",
            layers,
            log_y=True,
            falling_y=True,
            x_names=tuple(terms),
        )
        own = next(iter(self.best._plots().values()), list)
        return [panel, *own()[:3]]
