"""The model with no change, against which everything is measured, and fits that add to it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from flexlogit.engine.chunks import Chunks
from flexlogit.families import Family, RowTerms
from flexlogit.fitting.estimation import refit
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.rows import Rows
from flexlogit.methods.change.candidates import Candidates
from flexlogit.methods.change.series import Columns, Series
from flexlogit.methods.change.shapes import Change, Shape


@dataclass(frozen=True)
class Anchor:
    """An exact fit with the thresholds held. The changes' coefficients come first."""

    changes: tuple[Change, ...]
    value: float
    fit: Fit

    @property
    def locations(self) -> tuple[float, ...]:
        return tuple(each.location for each in self.changes)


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
    def slack(self) -> float:
        """Differences in value that are mere rounding."""
        return 1e-13 * abs(self.loglik) + (0 if self.family.has_scale else 1e-8)

    def searching(self, candidates: Candidates) -> Self:
        if candidates is self.unweighted.candidates:
            return self
        return replace(self, unweighted=replace(self.unweighted, candidates=candidates))

    def widened(self, columns: Columns) -> Fit:
        """With more columns in front, at coefficients of zero."""
        return widened(self.fit, self.series, columns)

    def fit_at(self, shape: Shape, changes: Sequence[Change], near: Anchor | None = None) -> Anchor:
        fit = self.widened(partial(shape.columns, changes=changes))
        likelihood, start = fit.likelihood, fit.parameters
        # Another fit is a good start only if it is not separated, and does fit better here.
        if (
            near is not None
            and len(near.changes) == len(changes)
            and not fit.family.is_least_squares
        ):
            there = near.fit.parameters
            is_finite = np.abs(there - start)[fit.penalty == 0].max() < 12
            if (
                is_finite
                and likelihood.at(there).loglik - 0.5 * fit.penalty @ there**2 > self.loglik
            ):
                start = there
        ascent = likelihood.climb(start, fit.penalty)
        fit = replace(fit, parameters=ascent.points[0])
        return Anchor(tuple(changes), float(ascent.reached.value[0]), fit)

    def released(self, fit: Fit, columns: Columns, weighted: bool = False) -> Fit:
        """`fit` is the null's with more `columns`. Here its extra parameters are free again."""
        source = self.source
        extras, is_same_rows = source.terms.extras, weighted or source.weighting is None
        if not extras and is_same_rows:
            return fit
        series, terms = self.series if weighted else self.unweighted, fit.terms.widened((), extras)
        parameters, penalty, flat = (
            np.append(getattr(fit, name), getattr(source, name)[source.terms.size - extras :])
            for name in ("parameters", "penalty", "flat")
        )
        likelihood = fit.likelihood.on(series.with_columns(columns), source.family, terms.basis)
        return replace(
            fit, likelihood=likelihood, terms=terms, parameters=parameters, penalty=penalty,
            flat=flat, weighting=source.weighting if weighted else None,
        )  # fmt: skip

    def refitted(self, shape: Shape, anchor: Anchor) -> Fit:
        """With all that the search holds estimated again."""
        return refit(self.released(anchor.fit, partial(shape.columns, changes=anchor.changes)))

    def beside(self, shape: Shape, changes: Sequence[Change]) -> Self:
        """With these changes among its terms."""
        if not changes:
            return self
        series = self.unweighted.widened(partial(shape.columns, changes=changes))
        return type(self)(series, self.source, self.fit_at(shape, changes).fit)

    @cached_property
    def is_level(self) -> bool:
        """Whether every row has the same mean per trial."""
        has_terms = self.fit.terms.names != ("Intercept",) or self.fit.terms.spans
        return not (has_terms or self.family.is_relative) and not self.series.chunks.total(
            _has_offset
        )

    @property
    def is_constant(self) -> bool:
        """The same, for rows that can be seen whole."""
        return self.series.whole is not None and self.is_level

    @property
    def has_two_means(self) -> bool:
        """Whether the fit of a step is just the outcome's mean on either side."""
        family = self.family
        is_tested = family.distribution.variance == "tested"
        if not self.is_constant or self.fit.dependence.random:
            return False
        return is_tested or (family.is_least_squares and not self.series.outcome.has_weights)

    @property
    def is_tied(self) -> bool:
        """Whether random effects or risk sets tie the rows together, which defeats running sums."""
        return not self.fit.likelihood.is_by_row

    @property
    def is_perfect(self) -> bool:
        """Whether it is separated, or leaves no residuals."""
        return bool(self.fit.diverging.size) or self.fit.is_exact

    @cached_property
    def eta(self) -> np.ndarray:
        return np.concatenate(list(self.series.chunks.map(Rows.eta, self.fit.coefficients)))

    @cached_property
    def by_chunk(self) -> Chunks[tuple[Rows, RowTerms]]:
        rows = self.fit.rows if self.family.is_relative else self.series.chunks
        return rows.derive(_with_terms, self.family.expected, self.fit.coefficients)

    @cached_property
    def terms(self) -> RowTerms:
        parts = (terms for _, terms in self.by_chunk.items)
        return RowTerms(*map(np.concatenate, zip(*parts, strict=True)))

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


def _has_offset(rows: Rows) -> int:
    return rows.outcome.has_offset


def _with_terms(rows: Rows, family: Family, coefficients: np.ndarray) -> tuple[Rows, RowTerms]:
    return rows, rows.terms(family, coefficients)


def widened(fit: Fit, series: Series, columns: Columns, count: int | None = None) -> Fit:
    """On the series' rows with these columns in front, of which the first `count` are new."""
    count = len(columns(np.zeros((2, 0)))) if count is None else count
    terms = fit.terms.widened(["change"] * count, fit.terms.extras)
    likelihood = fit.likelihood.on(series.with_columns(columns), fit.family, terms.basis)
    parameters, penalty, flat = (
        np.concatenate([np.zeros(count), each]) for each in (fit.parameters, fit.penalty, fit.flat)
    )
    return replace(
        fit, likelihood=likelihood, terms=terms, parameters=parameters, penalty=penalty, flat=flat,
        unweighted=None, passed=False, units=None,
    )  # fmt: skip
