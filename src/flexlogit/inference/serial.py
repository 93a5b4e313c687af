"""The likelihood ratio against added columns in a series, with ρ free under both hypotheses.

Estimating ρ inflates the ratio in a short series. So, as in Bartlett's correction, it is divided by
a factor: that by which it exceeds the statistic for a known ρ, in series drawn from the null fit.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from flexlogit.engine.algebra import invert
from flexlogit.fitting import serial
from flexlogit.fitting.correlation import Correlation
from flexlogit.fitting.serial import Linearised

MOST_SIMULATED = 2_000  # Rows.
_PLAIN_CORRELATION = 2.0
_OUTLIER = 5.0  # Times log n. The largest of n normal squares is about 2 log n.
_TAIL = 0.15  # The share of the draws, from the top, whose means are compared.

# From the added columns' information, and their scores in a column for each data set: the sum of
# squares that each alternative explains, and what each must pay for its flexibility.
Alternatives = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray | float]]


class Ratio(NamedTuple):
    statistic: float
    information: np.ndarray  # Of the added columns, at the null's correlation.
    scores: np.ndarray  # At the best alternative's, in units of the errors' scale.
    evidence: float  # That correlation, in standard errors of independent rows.
    is_uneven: bool  # Whether the rows were weighted by their spread, or one is an outlier.

    def guarded(self, serial_p: float, independent_p: Callable[[], float]) -> float:
        """The test for independent rows copes with unequal spread, outliers and few events. So it
        decides if the alternative shows no correlation, and must agree if that shows little
        or the rows are uneven.
        """
        if self.evidence > _PLAIN_CORRELATION and not self.is_uneven:
            return serial_p
        return max(serial_p * (self.evidence > 0), independent_p())


class _Adjusted(NamedTuple):
    deviance: np.ndarray
    squares: np.ndarray
    information: np.ndarray
    scores: np.ndarray


class RatioTest:
    def __init__(
        self, model: Linearised, base: Correlation, penalty: np.ndarray, centre: np.ndarray
    ) -> None:
        """`model` has the null's columns, whose penalty pulls toward −`centre`."""
        self.model, self.base, self.root = model, base, np.sqrt(penalty)
        self.df = max(len(model.times) - int((penalty == 0).sum()), 2)
        self.ridge = penalty + 1e-10 * (model.columns**2).sum(axis=0) + 1e-200
        self.observed = model.residual[:, None], -(self.root * centre)[:, None]
        self.low = serial.LOWEST * model.times.is_whole

    def _at(self, place: float) -> Correlation:
        return replace(self.base, rho=float(np.tanh(place)))

    def _adjusted(self, place: float, table: np.ndarray, priors: np.ndarray) -> _Adjusted:
        """`table` has the null's columns, any added ones, and the outcomes. A penalty counts as
        rows of its own, whose outcomes are `priors`.
        """
        own, both = self.model.columns.shape[1], table.shape[1] - priors.shape[1]
        gram, total, log_det = self._at(place).whitened(self.model.times, table, both)
        gram[:own, both:] += self.root[:, None] * priors
        information = gram[:own, :own] + np.diag(self.ridge)
        solved = invert(information) @ gram[:own, own:] if own else gram[:0, own:]
        left = gram[own:, own:] - gram[:own, own:both].T @ solved
        total = total[both:] + (priors**2).sum(axis=0)
        squares = total - np.einsum("ij,ij->j", gram[:own, both:], solved[:, both - own :])
        squares = np.maximum(squares, 1e-12 * total + 1e-290)
        deviance = self.df * np.log(squares) + log_det + np.linalg.slogdet(information)[1]
        return _Adjusted(deviance, squares, left[:, : both - own], left[:, both - own :])

    def run(self, added: np.ndarray, alternatives: Alternatives, corrected: bool = True) -> Ratio:
        """Draws come from a fixed stream, so that the result needs no seed."""
        times, (outcomes, priors) = self.model.times, self.observed
        table = np.hstack([self.model.columns, outcomes])
        best, sd = serial.minimum(
            lambda place: self._adjusted(place, table, priors).deviance[0], self.low, serial.HIGHEST
        )
        near = np.unique(np.clip(best + sd * np.arange(-4, 3), self.low, serial.HIGHEST))
        # A strong effect passes for correlation, so its own fit may have far less.
        lower = np.linspace(max(self.low, -0.3), near[0], 5)[:-1] if near[0] > -0.3 else near[:0]
        draws = (600 if len(times) <= 200 else 200) * (corrected and len(times) <= MOST_SIMULATED)
        rng = np.random.default_rng(0)
        table = np.hstack(
            [self.model.columns, added, outcomes, self._at(best).draw(times, rng, draws)]
        )
        priors = np.hstack(
            [priors, rng.standard_normal((len(priors), draws)) * (self.root > 0)[:, None]]
        )
        nulls, fits, known = np.full((3, 1 + draws), np.inf)
        for place in (*near, *lower):
            found = self._adjusted(place, table, priors)
            explained, costs = alternatives(found.information, found.scores)
            shares = np.minimum(explained / found.squares, 1 - 1e-12)
            fitted = found.deviance + (self.df * np.log1p(-shares) + costs).min(axis=0)
            if not fitted[0] >= fits[0]:
                scores = found.scores[:, 0] / np.sqrt(found.squares[0] / self.df)
                sizes, evidence = (
                    np.diag(found.information),
                    place * self.base.share * np.sqrt(self.df),
                )
            nulls, fits = np.fmin(nulls, found.deviance), np.fmin(fits, fitted)
            if place == best:
                information, known = found.information, (explained - costs).max(axis=0)
        ratios, factor, top = np.maximum(nulls - fits, 0.0), 1.0, round(_TAIL * draws)
        if draws:
            free, fixed = (np.sort(each[1:])[-top:].mean() for each in (ratios, known))
            factor = free / fixed if min(free, fixed) > 0 else 1.0
        sizes = np.where(sizes > 0, sizes, np.inf)  # Else all rounding.
        rescaled = scores * np.sqrt(np.maximum(np.diag(information), 0) / sizes)
        surprises = self._at(best).surprises(times, self.model.residual) ** 2
        has_outlier = bool(surprises.max() > _OUTLIER * surprises.mean() * np.log(len(times)))
        is_uneven = has_outlier or self.model.is_evened
        return Ratio(float(ratios[0] / factor), information, rescaled, evidence, is_uneven)
