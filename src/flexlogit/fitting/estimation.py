"""From rows to a `Fit`: its start, its smoothing, and any weighting for over-dispersion."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from scipy import linalg

from flexlogit.engine.chunks import Chunks
from flexlogit.engine.splines import Spline
from flexlogit.errors import DataError, FitError
from flexlogit.families import Family
from flexlogit.fitting import dependent
from flexlogit.fitting.conditional.cox import Cox
from flexlogit.fitting.conditional.matched import Matched
from flexlogit.fitting.dispersion import Dispersion
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.likelihood import Likelihood
from flexlogit.fitting.mixed import variances
from flexlogit.fitting.rows import Rows
from flexlogit.fitting.sample import Dependence
from flexlogit.fitting.smoothing import Smoother
from flexlogit.fitting.terms import Penalty, Smooth, Terms

_LEAST_EFFICIENCY = 2 / 3  # Below it, over-dispersed rows are weighted by their fitted variance.
_MUCH_FITTED = 0.2  # Of the rows' noise. Past it, the fit may be hiding their over-dispersion.
LIKELIHOODS = {None: Likelihood, "times": Cox, "sets": Matched}


def _flat_sums(rows: Rows, family: Family) -> tuple[np.ndarray, np.ndarray]:
    outcome = rows.outcome.as_repeats
    offset = outcome.offset if family.link.means != (0, np.inf) else outcome.offset[:0]
    parts = outcome.y, family.sizes(outcome), offset, np.broadcast_to(1.0, len(rows))
    sums = [
        (part * outcome.counts if outcome.has_counts else part).sum() if part.size else 0.0
        for part in parts
    ]
    tallies = family.distribution.tallies(outcome, len(family.levels))
    return np.array([*sums, outcome.has_offset]), tallies


def _column_totals(rows: Rows) -> np.ndarray:
    """Of the splines, times the square of any column that multiplies them."""
    matrix = rows.matrix
    return replace(matrix, factors=matrix.factors**2).sums(
        rows.outcome.shares * rows.outcome.trials
    )


def _flat_start(
    chunks: Chunks[Rows], family: Family, names: Sequence[str], width: int
) -> tuple[np.ndarray, bool]:
    """Zeros, but for the intercept and the extra parameters; and whether all rows share an eta."""
    if family.is_relative:
        return np.zeros(width), False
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
    dependence: Dependence = Dependence(),  # noqa: B008
    ridges: tuple[Penalty, ...] | None = None,
) -> Fit:
    """The maximum likelihood, with the smoothing chosen by REML.

    `names` are those of the linear columns, and `dispersion` fixes the scale. `coarser` is the
    same model with fewer knots, to start from.
    """
    if coarser is not None:
        return refit(_refined(coarser, chunks, smooths))
    width, extras = len(names) + sum(each.spline.size for each in smooths), family.estimated
    flat, is_level = _flat_start(chunks, family, names, width)
    kind = LIKELIHOODS[family.distribution.compared]
    first = kind(chunks, family.expected).sweep(flat)
    # At a level start all trials have the same weight, so the first pass gives X′X for nothing.
    if not smooths or (is_level and family.distribution.has_expected_weights):
        totals = _block_totals(first.information, len(names), smooths)
    else:
        totals = chunks.total(_column_totals)
    terms = Terms.of(names, smooths, extras, totals, ridges=ridges)
    information = terms.basis.congruent(first.information) if terms.basis else first.information
    powers = terms.identified_powers(information, first.information)
    if powers != [span.powers for span in terms.spans]:
        terms = Terms.of(names, smooths, extras, totals, powers)
        assert terms.basis is not None
        information = terms.basis.congruent(first.information)
    if (
        family.has_scale
        and dispersion is None
        and ridges is None
        and observations <= len(names) + sum(span.free for span in terms.spans)
    ):
        raise FitError("There are no more rows than coefficients. Use fewer terms.")
    flat = np.append(flat[: terms.size - extras], flat[width:])
    likelihood = kind(chunks, family, terms.basis)
    likelihood.remember(flat, first, information)
    penalty = terms.moderate_penalty(information)
    # Splines only approach an exact relation, so what they leave of one is not noise to be fitted.
    least = 1e-8 * -2 * first.loglik / observations if smooths and family.has_scale else 0.0
    start = Fit(likelihood, terms, flat, penalty, observations, dispersion, flat, least)
    return refit(replace(start, dependence=dependence), is_level)


def refit(start: Fit, is_level: bool = False) -> Fit:
    """From `start`, whose rows are not weighted for over-dispersion, on to the maximum."""
    dependence = start.dependence
    if not dependence.random and (
        dependence.design or (dependence.is_series and start.terms.adaptive)
    ):
        return dependent.settled(start)
    found = variances.settled(start) if dependence.random else _independent(start, is_level)
    if dependent.chased_noise(found) is not None:
        return dependent.settled(found)
    return (
        dependent.with_noise(found)[0] if dependence.is_series and not dependence.random else found
    )


def _independent(start: Fit, is_level: bool) -> Fit:
    family, terms, chunks = start.family, start.terms, start.likelihood.chunks

    def settled(fit: Fit, scale: float | None) -> Fit:
        smoother = Smoother(fit.likelihood, terms, fit.observations, scale, fit.least_scale)
        is_first = fit is start and is_level
        parameters, penalty = smoother.settle(fit.parameters, fit.penalty, is_first)
        return replace(fit, parameters=parameters, penalty=penalty, design_effects={})

    def weighted(fit: Fit, dispersion: Dispersion) -> Fit:
        likelihood = Likelihood(chunks.derive(dispersion.reweighted, family), family, terms.basis)
        penalty = fit.penalty * _adaptive(terms, 1 if fit.weighting else 1 / dispersion.average)
        changed = replace(fit, likelihood=likelihood, penalty=penalty, weighting=dispersion)
        return settled(replace(changed, unweighted=fit.unweighted or fit), None)

    is_tested = family.distribution.variance == "tested" and not start.known
    found = settled(start, start.known or (None if family.has_scale or is_tested else 1.0))
    if start.known and terms.adaptive and found.departs:
        return settled(found, found.scale)
    if is_tested and terms.adaptive and found.fitted_share > _MUCH_FITTED:
        # A curve through the largest counts hides their excess variance, and so earns more bends.
        pilot = _under(found, terms.moderate_penalty(found.information, 1e5))  # Straight lines.
        if (first := pilot.dispersion) is not None and first.efficiency < _LEAST_EFFICIENCY:
            pilot = weighted(pilot, first)
            if pilot.residual_df > found.residual_df + 1:
                last = pilot.dispersion or first
                pilot = weighted(pilot, last)
                plain = _under(found, pilot.penalty * _adaptive(terms, last.average))
                return replace(pilot, unweighted=plain)
        else:
            found = _smoothest(pilot, found, settled)
    if found.dispersion is not None and found.dispersion.efficiency < _LEAST_EFFICIENCY:
        return weighted(found, found.dispersion)
    if found.dispersion is not None and not found.departs and terms.adaptive:
        return replace(settled(found, 1.0), passed=True)
    return found


def _under(fit: Fit, penalty: np.ndarray) -> Fit:
    return replace(fit, parameters=fit.likelihood.maximum(fit.flat, penalty), penalty=penalty)


def _smoothest(pilot: Fit, found: Fit, settled: Callable[[Fit, float], Fit]) -> Fit:
    """Smoothing and dispersion can have several fixed points. This is the first from `pilot`."""
    scale = np.inf
    while pilot.departs and pilot.residual_df > found.residual_df + 1:
        if pilot.scale > 0.9 * scale:
            return pilot
        scale = pilot.scale
        pilot = settled(pilot, scale)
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
    terms = Terms.of(
        old.names, smooths, old.extras, chunks.total(_column_totals), powers, old.ridges
    )
    parameters, flat, penalty = np.zeros((3, terms.size))
    for values, source in zip(
        (parameters, flat, penalty),
        (coarser.parameters, coarser.flat, coarser.penalty),
        strict=True,
    ):
        values[: len(old.names)] = source[: len(old.names)]
        values[terms.size - old.extras :] = source[old.size - old.extras :]
    for before, span in zip(old.spans, terms.spans, strict=True):
        coarse, fine = before.smooth.spline, span.smooth.spline
        own = coarser.parameters[before.whole]
        if not (isinstance(coarse, Spline) and isinstance(fine, Spline)):
            own = own if coarse is fine else np.zeros(span.block.shape[1])
        elif coarse is not fine:
            grid = fine.grid(3)
            curve = coarse.basis(grid) @ (before.block @ own)
            own = linalg.lstsq(fine.basis(grid) @ span.block, curve, lapack_driver="gelsy")[0]
        parameters[span.whole], penalty[span.whole] = own, coarser.penalty[before.start]
        penalty[span.penalised] = coarser.penalty[before.stop - 1]
    likelihood = coarser.likelihood.on(chunks, family, terms.basis)
    return replace(
        coarser, likelihood=likelihood, terms=terms, parameters=parameters, penalty=penalty,
        flat=flat,
    )  # fmt: skip
