"""A simulation's figures, each of which knows its own simulation error."""

from dataclasses import dataclass

import pandas as pd
from scipy import special


@dataclass(frozen=True)
class Percentage:
    """Of `runs` that gave a figure. A run may score a fraction, which only lessens the error."""

    hits: float
    runs: int
    remark: str = ""

    @classmethod
    def of(cls, scores: pd.Series, remark: str = "") -> Percentage:
        scores = scores.astype(float).dropna()
        return cls(scores.sum(), len(scores), remark)

    @property
    def value(self) -> float:
        return 100 * self.hits / self.runs if self.runs else float("nan")

    def p_above(self, truth: float) -> float:
        """The chance of a figure this high or higher: the binomial tail, as a beta integral."""
        if not self.hits:
            return 1.0
        return special.betainc(self.hits, self.runs - self.hits + 1, min(max(truth / 100, 0), 1))

    def p_below(self, truth: float) -> float:
        return Percentage(self.runs - self.hits, self.runs).p_above(100 - truth)

    def __str__(self) -> str:
        return f"{self.value:.1f} {self.remark}".strip() if self.runs else ""


@dataclass(frozen=True)
class Estimate:
    """A figure whose simulation error is about normal."""

    value: float
    std_error: float
    decimals: int = 1

    def p_above(self, truth: float) -> float:
        return special.ndtr((truth - self.value) / max(self.std_error, 1e-12))

    def p_below(self, truth: float) -> float:
        return special.ndtr((self.value - truth) / max(self.std_error, 1e-12))

    def __str__(self) -> str:
        return f"{self.value:.{self.decimals}f}"


Figure = Percentage | Estimate


def percentages(runs: pd.DataFrame) -> dict[str, Figure]:
    return {name: Percentage.of(scores) for name, scores in runs.items()}
