"""The model with no change, against which everything is measured."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from flexlogit.families import Family, RowTerms
from flexlogit.fitting.fit import Fit
from flexlogit.methods.change.series import Series


@dataclass(frozen=True)
class Null:
    """While a change is sought, the smoothing, the rows' weights and the family's extra parameters
    are held: at their values in `source`, which may be a fit with a change or without.
    """

    unweighted: Series
    source: Fit
    fit: Fit

    @classmethod
    def of(cls, series: Series, fit: Fit, source: Fit | None = None) -> Self:
        """`fit` is the null model's own."""
        source = source or fit
        if source is fit and not fit.family.estimated:
            return cls(series, source, fit)
        size, terms = fit.terms.size - fit.terms.extras, fit.terms.widened((), 0)
        rows = series.weighted(source.weighting).chunks
        family = source.family.held(source.parameters)
        likelihood = source.likelihood.on(rows, family, terms.basis)
        penalty = source.penalty[: source.terms.size - source.terms.extras][-size:]
        parameters = likelihood.maximum(fit.parameters[:size], penalty)
        held = replace(
            fit, likelihood=likelihood, terms=terms, parameters=parameters, penalty=penalty,
            flat=fit.flat[:size], weighting=source.weighting, known=source.known,
        )  # fmt: skip
        return cls(series, source, held)

    @cached_property
    def series(self) -> Series:
        return self.unweighted.weighted(self.source.weighting)

    @property
    def family(self) -> Family:
        return self.fit.family

    @cached_property
    def loglik(self) -> float:
        """Less the penalty, and without constants; minus half the deviance for measurements."""
        fit = self.fit
        return fit.sweep.loglik - 0.5 * float(fit.penalty @ fit.parameters**2)

    @property
    def is_constant(self) -> bool:
        """Whether every row has the same mean per trial."""
        has_terms = self.fit.terms.names != ("Intercept",) or self.fit.terms.spans
        return not has_terms and not self.series.outcome.has_offset

    @property
    def has_two_means(self) -> bool:
        """Whether the fit of a step is just the outcome's mean on either side."""
        family = self.family
        is_tested = family.distribution.variance == "tested"
        is_plain = family.is_least_squares and not self.series.outcome.has_weights
        return self.is_constant and (is_plain or is_tested) and not self.fit.dependence.random

    @property
    def is_perfect(self) -> bool:
        """Whether it is separated, or leaves no residuals."""
        return bool(self.fit.diverging.size) or self.fit.is_exact

    @cached_property
    def eta(self) -> np.ndarray:
        return self.series.eta(self.fit.coefficients)

    @cached_property
    def terms(self) -> RowTerms:
        return self.family.expected.rows(self.eta, self.series.outcome)

    @cached_property
    def residual(self) -> np.ndarray:
        outcome = self.series.outcome
        if self.has_two_means and self.family.is_least_squares:  # With no pass over the rows.
            return outcome.y - self.fit.parameters[0]
        return self.terms.residual

    @cached_property
    def two_means_gain(self) -> np.ndarray:
        """If it `has_two_means`: what a step at each candidate adds to `loglik`."""
        series, outcome = self.series, self.series.outcome
        if self.family.is_least_squares:
            below, total = series.below, series.observations
            return series.cumulative(self.residual) ** 2 * (0.5 * total) / (below * (total - below))

        def pooled(y: np.ndarray, size: np.ndarray) -> np.ndarray:
            return size * self.family.saturated(y / size, np.ones(size.size))

        parts = [outcome.y, outcome.trials]
        if outcome.has_weights:
            parts = [each * outcome.weights for each in parts]
        y, size = map(series.cumulative, parts)
        events, trials = (np.sum(outcome.counts * each, keepdims=True) for each in parts)
        split = pooled(y, size) + pooled(np.maximum(events - y, 0.0), trials - size)
        return np.maximum(split - pooled(events, trials), 0.0)
