"""The model with no change, against which everything is measured."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from flexlogit.engine import glm, separation
from flexlogit.engine.families import RowTerms
from flexlogit.methods.change.series import Series


@dataclass(frozen=True)
class Null:
    series: Series
    names: tuple[str, ...]  # Of its columns.
    coefficients: np.ndarray
    loglik: float  # Without constants; minus half the sum of squares if gaussian.
    inverse: np.ndarray  # Of the information, with separated directions held still.
    is_constant: bool  # Whether every row has the same mean per trial.
    is_perfect: bool  # Whether it is separated, or leaves no residuals.

    @classmethod
    def of(cls, series: Series, names: Sequence[str], has_offset: bool) -> Self:
        likelihood, coefficients = glm.fit_linear(series.chunks, series.family, names)
        sweep = likelihood.at(coefficients)
        diverging = separation.diverging(likelihood, coefficients, np.ones(len(names), dtype=bool))
        inverse = separation.bounded_inverse(sweep.information, diverging)
        is_constant = list(names) == ["Intercept"] and not has_offset
        is_perfect = bool(diverging.size)
        if series.family.name == "gaussian":
            is_perfect = likelihood.is_exact(coefficients, series.observations)
        return cls(
            series, tuple(names), coefficients, sweep.loglik, inverse, is_constant, is_perfect
        )

    @cached_property
    def eta(self) -> np.ndarray:
        return self.series.eta(self.coefficients)

    @cached_property
    def terms(self) -> RowTerms:
        return self.series.family.rows(self.eta, self.series.outcome)

    @cached_property
    def residual(self) -> np.ndarray:
        family, outcome = self.series.family, self.series.outcome
        if self.is_constant:
            return outcome.y - outcome.trials * family.mean(self.coefficients[0])
        return self.terms.residual

    @cached_property
    def two_means_gain(self) -> np.ndarray:
        """For a constant null: what a step at each candidate adds to `loglik`."""
        series = self.series
        family, outcome = series.family, series.outcome
        if family.name == "gaussian":
            below, total = series.below, series.observations
            return series.cumulative(self.residual) ** 2 * (0.5 * total) / (below * (total - below))
        events = float(np.sum(outcome.counts * outcome.y))
        trials = float(np.sum(outcome.counts * outcome.trials))
        y, size = series.cumulative(outcome.y), series.cumulative(outcome.trials)
        split = family.saturated(y, size) + family.saturated(events - y, trials - size)
        return np.maximum(split - family.saturated(np.array(events), np.array(trials)), 0.0)
