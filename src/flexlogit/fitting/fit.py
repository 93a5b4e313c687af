"""A regression at its maximum: what every verb fits, and what all inference starts from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from flexlogit.engine.algebra import first_dependent, invert
from flexlogit.engine.chunks import Chunks
from flexlogit.errors import DataError, FitError
from flexlogit.families import Family
from flexlogit.fitting import separation
from flexlogit.fitting.dispersion import Dispersion, estimate_dispersion
from flexlogit.fitting.likelihood import Likelihood, Sweep
from flexlogit.fitting.rows import Residuals, Rows
from flexlogit.fitting.smoothing import Smoother
from flexlogit.fitting.terms import Smooth, Terms

_LEAST_EFFICIENCY = 2 / 3  # Below it, over-dispersed rows are weighted by their fitted variance.


@dataclass(frozen=True, eq=False)
class Fit:
    likelihood: Likelihood
    terms: Terms
    parameters: np.ndarray
    penalty: np.ndarray  # On each parameter, in the units of the information.
    observations: float
    known: float | None  # The dispersion, unless it is estimated.
    flat: np.ndarray  # The parameters of a fit with no effects.
    least_scale: float = 0.0
    weighting: Dispersion | None = None  # What the rows are weighted by, if anything.
    passed: bool = False  # Whether the family's variance has already passed its test.
    unweighted: "Fit | None" = None
    without_firth: "Fit | None" = None

    @property
    def family(self) -> Family:
        return self.likelihood.family

    @cached_property
    def loglik_and_deviance(self) -> tuple[float, float]:
        """Those of the ordinary maximum, before any weighting or Firth's penalty."""
        ordinary = self.unweighted or self.without_firth or self
        return ordinary.likelihood.full(ordinary.parameters, self.observations)

    @cached_property
    def coefficients(self) -> np.ndarray:
        return self.likelihood.coefficients(self.parameters)

    @cached_property
    def sweep(self) -> Sweep:
        return self.likelihood.expected(self.parameters)

    @property
    def information(self) -> np.ndarray:
        return self.sweep.information

    @cached_property
    def diverging(self) -> np.ndarray:
        """The directions, in columns, that have no finite estimate."""
        is_free = self.penalty == 0
        if self.without_firth or not separation.is_possible(self.family, self.sweep, is_free):
            return np.zeros((self.parameters.size, 0))
        return separation.diverging(self.likelihood, self.parameters, is_free)

    @cached_property
    def inverse(self) -> np.ndarray:
        """Of the information plus the penalty, with diverging directions held still."""
        return separation.bounded_inverse(self.information + np.diag(self.penalty), self.diverging)

    @cached_property
    def freedom(self) -> np.ndarray:
        """Each parameter's effective degrees of freedom."""
        return np.clip(1 - np.diag(self.inverse) * self.penalty, 0.0, 1.0)

    @property
    def residual_df(self) -> float:
        return self.observations - float(self.freedom.sum())

    @cached_property
    def residuals(self) -> Chunks[Residuals]:
        inverse = self.likelihood.in_coefficients(self.inverse)
        return self.likelihood.chunks.derive(Residuals.of, self.family, self.coefficients, inverse)

    @cached_property
    def dispersion(self) -> Dispersion | None:
        """Of counts whose family's variance is in doubt."""
        is_tested = self.family.distribution.variance == "tested" and not self.passed
        if self.known or not is_tested or self.residual_df < 1:
            return None
        return estimate_dispersion(self.residuals, self.family)

    @property
    def departs(self) -> bool:
        """Whether the variance is taken from the residuals, and not from the family alone."""
        if self.dispersion is not None:
            return self.dispersion.is_evident or self.weighting is not None
        return self.known is None and self.family.distribution.variance == "estimated"

    @cached_property
    def scale(self) -> float:
        """The variance of the rows' scores, over their weights."""
        if not self.departs:
            return self.known or 1.0
        if not self.family.has_scale:
            squares, weight = self.residuals.total(_moments)
            return max(squares / weight, 1e-4)
        if self.residual_df < 1:  # By REML, since a curve through every row leaves 0/0.
            contrasts = self.observations - np.count_nonzero(self.penalty == 0)
            found = (self.penalty @ self.parameters**2 - 2 * self.sweep.loglik) / contrasts
        elif self.family.is_least_squares:
            found = -2 * self.sweep.loglik / self.residual_df
        else:
            found = self.residuals.total(_pearson) / self.residual_df
        return max(float(found), self.least_variance)

    @property
    def is_exact(self) -> bool:
        """Whether a fit to measurements leaves next to nothing but rounding error."""
        variance = -2 * self.sweep.loglik / self.observations
        return self.family.has_scale and variance < self.least_variance

    @property
    def least_variance(self) -> float:
        return max(self.likelihood.rounding(self.parameters) / self.observations, self.least_scale)

    def without_rows(self) -> Self:
        """Only a start for another fit."""
        likelihood = Likelihood(Chunks([]), self.family)
        return replace(self, likelihood=likelihood, weighting=None, unweighted=None, passed=False)

    def finite(self, firth: bool | None) -> Self:
        """With Firth's penalty if that is asked for, or by default if the fit is separated.

        The smoothing stays as it is. Firth's term rewards bending a thin tail toward the middle,
        and REML would take that for a curve.
        """
        if not firth and (firth is not None or not self.diverging.size):
            return self
        start, away, penalty = self.parameters, self.diverging, self.penalty.copy()
        if away.size:
            metric, is_free = self.likelihood.expected(self.flat).information, penalty == 0
            is_free[is_free.size - self.terms.extras :] = False
            if first_dependent(metric[np.ix_(is_free, is_free)]) is not None:
                return self  # As for a kink at the lowest value. No penalty identifies that.
            # Back from infinity, to where the rows are nearest the flat fit.
            toward = invert(away.T @ metric @ away) @ away.T @ metric
            start = start - away @ toward @ (start - self.flat)
            moderate = self.terms.moderate_penalty(metric)
            for span in self.terms.adaptive:  # Rows with no weight made any penalty look large.
                if span.is_flattened(self.freedom):
                    penalty[span.penalised] = np.maximum(penalty, 1e8 * moderate)[span.penalised]
            heights = [
                self.likelihood.climb(each, penalty, firth=True, max_steps=0).reached.value[0]
                for each in (start, self.flat)
            ]
            start = start if heights[0] > heights[1] else self.flat
        parameters = self.likelihood.maximum(start, penalty, firth=True)
        return replace(self, parameters=parameters, penalty=penalty, without_firth=self)


def _moments(at: Residuals) -> np.ndarray:
    return np.array([at.total(at.residual**2), at.total(at.weight * (1 - at.leverage))])


def _pearson(at: Residuals) -> float:
    return at.total(at.residual**2 / at.weight)


def _flat_sums(rows: Rows, family: Family) -> tuple[np.ndarray, np.ndarray]:
    outcome = rows.outcome
    offset = outcome.offset if family.link.means != (0, np.inf) else outcome.offset[:0]
    parts = outcome.y, family.sizes(outcome), offset, np.broadcast_to(1.0, len(rows))
    sums = [rows.counted(part).sum() if part.size else 0.0 for part in parts]
    tallies = family.distribution.tallies(outcome, len(family.levels))
    return np.array([*sums, outcome.has_offset]), tallies


def _column_totals(rows: Rows) -> np.ndarray:
    """Of the splines, times the square of any column that multiplies them."""
    matrix = rows.matrix
    return replace(matrix, factors=matrix.factors**2).sums(rows.counted(rows.outcome.trials))


def _flat_start(
    chunks: Chunks[Rows], family: Family, names: Sequence[str], width: int
) -> tuple[np.ndarray, bool]:
    """Zeros, but for the intercept and the extra parameters; and whether all rows share an eta."""
    (y, size, offset, count, has_offset), tallies = chunks.total(_flat_sums, family)
    low, high = family.link.means
    if not family.levels and not low < y / size < high:
        raise DataError(
            f"The outcome averages {y / size:g}, which a {family.link_name} link cannot fit."
        )
    intercept, extras = family.distribution.start(family.link, y / size, tallies)
    start = np.append(np.zeros(width), extras[: family.estimated])
    if names[0] == "Intercept":
        start[0] = intercept - offset / count
    return start, names[0] == "Intercept" and not has_offset


def fit(
    chunks: Chunks[Rows],
    family: Family,
    names: Sequence[str],
    smooths: Sequence[Smooth] = (),
    *,
    observations: float,
    dispersion: float | None = None,
    coarser: Fit | None = None,
) -> Fit:
    """The maximum likelihood, with the smoothing chosen by REML.

    `names` are those of the linear columns, and `dispersion` fixes the scale. `coarser` is the
    same model with fewer knots, to start from.
    """
    if coarser is not None:
        return refit(_refined(coarser, chunks, smooths))
    width, extras = len(names) + sum(each.spline.size for each in smooths), family.estimated
    flat, is_level = _flat_start(chunks, family, names, width)
    first = Likelihood(chunks, family.expected).sweep(flat)
    # At a level start all trials have the same weight, so the first pass gives X′X for nothing.
    if not smooths or (is_level and family.distribution.has_expected_weights):
        totals = _block_totals(first.information, len(names), smooths)
    else:
        totals = chunks.total(_column_totals)
    terms = Terms.of(names, smooths, extras, totals)
    information = terms.basis.congruent(first.information) if terms.basis else first.information
    powers = terms.identified_powers(information, first.information)
    if powers != [span.powers for span in terms.spans]:
        terms = Terms.of(names, smooths, extras, totals, powers)
        assert terms.basis is not None
        information = terms.basis.congruent(first.information)
    if (
        family.has_scale
        and dispersion is None
        and observations <= len(names) + sum(span.free for span in terms.spans)
    ):
        raise FitError("There are no more rows than coefficients. Use fewer terms.")
    flat = np.append(flat[: terms.size - extras], flat[width:])
    likelihood = Likelihood(chunks, family, terms.basis)
    likelihood.remember(flat, first, information)
    penalty = terms.moderate_penalty(information)
    # Splines only approach an exact relation, so what they leave of one is not noise to be fitted.
    least = 1e-8 * -2 * first.loglik / observations if smooths and family.has_scale else 0.0
    start = Fit(likelihood, terms, flat, penalty, observations, dispersion, flat, least)
    return refit(start, is_level)


def refit(start: Fit, is_level: bool = False) -> Fit:
    """From `start`, whose rows are unweighted, on to the maximum."""
    family, terms, chunks = start.family, start.terms, start.likelihood.chunks

    def settled(fit: Fit, scale: float | None) -> Fit:
        smoother = Smoother(fit.likelihood, terms, fit.observations, scale, fit.least_scale)
        is_first = fit is start and is_level
        parameters, penalty = smoother.settle(fit.parameters, fit.penalty, is_first)
        return replace(fit, parameters=parameters, penalty=penalty)

    def weighted(fit: Fit, dispersion: Dispersion) -> Fit:
        likelihood = Likelihood(chunks.derive(dispersion.reweighted, family), family, terms.basis)
        penalty = fit.penalty * _adaptive(terms, 1 if fit.weighting else 1 / dispersion.average)
        changed = replace(fit, likelihood=likelihood, penalty=penalty, weighting=dispersion)
        return settled(replace(changed, unweighted=fit.unweighted or fit), None)

    is_tested = family.distribution.variance == "tested" and not start.known
    found = settled(start, start.known or (None if family.has_scale or is_tested else 1.0))
    if is_tested and terms.adaptive and found.residual_df < 0.8 * found.observations:
        # A curve through the largest rows hides their excess variance, which a stiffer one shows.
        penalty = terms.moderate_penalty(found.information)
        stiff = replace(
            found, parameters=found.likelihood.maximum(start.flat, penalty), penalty=penalty
        )
        if stiff.dispersion is not None and stiff.dispersion.is_evident:
            pilot = weighted(stiff, stiff.dispersion)
            if pilot.residual_df > found.residual_df + 0.1 * found.observations:
                return weighted(pilot, pilot.dispersion or stiff.dispersion)
    if found.dispersion is not None and found.dispersion.efficiency < _LEAST_EFFICIENCY:
        return weighted(found, found.dispersion)
    if found.dispersion is not None and not found.departs and terms.adaptive:
        return replace(settled(found, 1.0), passed=True)
    return found


def _adaptive(terms: Terms, factor: float) -> np.ndarray:
    """A multiplier for the penalties that REML chooses."""
    factors = np.ones(terms.size)
    for span in terms.adaptive:
        factors[span.penalised] = factor
    return factors


def _block_totals(gram: np.ndarray, linear: int, smooths: Sequence[Smooth]) -> np.ndarray:
    """A spline's columns sum to one, so its block of X′X sums to their totals."""
    totals, start = np.zeros(len(gram)), linear
    for smooth in smooths:
        columns = slice(start, start + smooth.spline.size)
        totals[columns], start = gram[columns, columns].sum(axis=0), columns.stop
    return totals


def _refined(coarser: Fit, chunks: Chunks[Rows], smooths: Sequence[Smooth]) -> Fit:
    """The same curves and smoothing, on other knots."""
    old, family = coarser.terms, coarser.family
    powers = [None if span.is_void else span.powers for span in old.spans]
    terms = Terms.of(old.names, smooths, old.extras, chunks.total(_column_totals), powers)
    parameters, flat, penalty = np.zeros((3, terms.size))
    for values, source in ((parameters, coarser.parameters), (flat, coarser.flat)):
        values[: len(old.names)] = source[: len(old.names)]
        values[terms.size - old.extras :] = source[old.size - old.extras :]
    for before, span in zip(old.spans, terms.spans, strict=True):
        coarse, fine = before.smooth.spline, span.smooth.spline
        own = coarser.parameters[before.whole]
        if coarse is not fine:
            grid = np.interp(
                np.arange(3 * fine.knots.size - 2) / 3, range(fine.knots.size), fine.knots
            )
            own = np.linalg.lstsq(
                fine.basis(grid) @ span.block, coarse.basis(grid) @ before.block @ own
            )[0]
        parameters[span.whole], penalty[span.penalised] = own, coarser.penalty[before.stop - 1]
    likelihood = Likelihood(chunks, family, terms.basis)
    return replace(
        coarser, likelihood=likelihood, terms=terms, parameters=parameters, penalty=penalty,
        flat=flat,
    )  # fmt: skip
