"""The default variance of scores that are summed by sampling unit.

Each unit's summed residual is treated as a row's is in `moderated`: enlarged for its leverage
(Bell and McCaffrey, 2002), and averaged with the working model's variance where few units decide.
The part from within the units is the residuals' own. Degrees of freedom follow from the model.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
from scipy import special

from flexlogit.engine.chunks import Chunks
from flexlogit.engine.matrix import Matrix
from flexlogit.families import Outcome
from flexlogit.fitting.rows import Residuals, Rows
from flexlogit.fitting.units import UnitModel, UnitSums, Working, centred
from flexlogit.inference import moderated
from flexlogit.inference.moderated import Standardised, Variances

# Of the modelled variance within units. Rows that expect m events and have none then get z² = 2m,
# their likelihood ratio, whatever their small residuals say.
_LEAST_SHARE = 0.5
MOST_OUTLIERS = 100
_MATCHED_SQUARE = 6.0  # c, about the square of a critical value.


@dataclass(frozen=True)
class _Standardised(Standardised):
    sums: UnitSums
    rest: np.ndarray  # The share of a unit's variance that its residual keeps.


@dataclass(frozen=True)
class Moderated:
    sums: UnitSums
    rest: np.ndarray
    modelled: np.ndarray
    trust: np.ndarray  # B
    borrowed: np.ndarray  # What is added to B R²/rest.
    deviations: np.ndarray  # R, centred in its stratum.

    def take(self, units: np.ndarray) -> Moderated:
        arrays = self.rest, self.modelled, self.trust, self.borrowed, self.deviations
        return Moderated(self.sums.take(units), *(each[units] for each in arrays))


def _standardise(sums: UnitSums, working: Working, covariance: np.ndarray) -> _Standardised:
    """Var(residual) = v (1 − 2h) + W² Var(fit), which unequal units take far from v (1 − h)."""
    modelled, (deviations, kept) = working.variances(sums), working.deviations(sums)
    moved = sums.weight**2 * sums.means.variances(covariance) / modelled
    rest = np.maximum(1 - 2 * sums.leverage + moved, (1 - sums.leverage) ** 2)
    residual = deviations * np.sqrt((1 - sums.leverage) / np.maximum(rest * kept, 1e-12))
    rows = Rows(sums.means, Outcome.of(residual, counts=sums.repeats))
    plain = Standardised.of(
        Residuals(rows, residual, residual, sums.weight, sums.leverage), modelled
    )
    return _Standardised(plain.at, modelled, plain.distance, sums, rest)


def _completed(found: Variances, working: Working) -> Moderated:
    source = found.source
    assert isinstance(source, _Standardised)
    own = found.trust * found.at.residual**2 / (1 - found.at.leverage)
    deviations = working.deviations(source.sums)[0]
    borrowed = np.maximum(found.values - own, 0.0)
    return Moderated(source.sums, source.rest, found.modelled, found.trust, borrowed, deviations)


def _meat(units: Moderated, working: Working, weight: float) -> tuple[np.ndarray, np.ndarray]:
    sums, design = units.sums, working.design
    between = sums.residual * np.sqrt(units.trust / units.rest)
    scores = sums.scores(between, 1 / np.sqrt(np.maximum(1 - sums.weight / weight, 0.05)))
    squares, totals = sums.stratum_sums(scores, design)
    borrowed = sums.repeats * design.unsampled[sums.strata] * units.borrowed
    return squares + sums.means.gram(borrowed), totals


class Loadings(NamedTuple):
    """Some combinations of the scores, unit by unit: each array is (combinations, units)."""

    units: Moderated
    between: np.ndarray  # What multiplies R.
    within: np.ndarray
    inner: np.ndarray | None = None  # Shares of the information within units; by default by weight.

    @classmethod
    def of(cls, units: Moderated, directions: np.ndarray) -> Loadings:
        within = units.sums.within
        return cls(
            units, units.sums.means.products(directions), directions[:, : len(within)] @ within
        )


class Assessed(NamedTuple):
    covariance: np.ndarray
    df: np.ndarray
    alone: np.ndarray  # In columns, the scores of units that could make a finding by themselves.


class _Known(NamedTuple):
    """Of each combination, in a column."""

    working: Working
    weight: float
    inside: np.ndarray  # The modelled variance from within units.
    modelled: np.ndarray  # In all.
    inner: np.ndarray  # The sum of any `Loadings.inner`.
    scores: np.ndarray | None
    prior_units: float
    stratum_means: np.ndarray  # Of Cov(R, combination), for each unit of weight.


def _first_sums(part: Loadings, strata: int) -> tuple[np.ndarray, ...]:
    sums, modelled = part.units.sums, part.units.modelled
    between, weighted = part.between, part.between * sums.repeats
    inner = np.zeros(len(between)) if part.inner is None else part.inner.sum(axis=1)
    by_stratum = Matrix.of(weighted).sums_by(sums.strata, strata, modelled).T
    return weighted * sums.weight @ between.T, weighted * modelled @ between.T, inner, by_stratum


class _Shares(NamedTuple):
    """Each unit's part in each combination's variance, by the working model."""

    between: np.ndarray
    inner: np.ndarray  # Its share of the part from within units.
    rest: np.ndarray
    trust: np.ndarray

    @classmethod
    def of(cls, part: Loadings, known: _Known) -> _Shares:
        units, between = part.units, part.between**2 * part.units.modelled
        inner = np.broadcast_to(units.sums.weight / known.weight, between.shape)
        if part.inner is not None:
            inner = np.where(known.inner > 0, part.inner / (known.inner + 1e-290), inner)
        if known.scores is None:
            return cls(between, inner, units.rest, units.trust)
        leverage = between / known.modelled
        rest = np.maximum(units.rest - leverage, 1e-6)
        return cls(
            between,
            inner,
            rest,
            units.trust / (1 + units.trust * known.prior_units * leverage / rest),
        )


def _second_sums(part: Loadings, known: _Known) -> tuple[Any, ...]:
    """If the combinations have `scores`, each unit's share of those is first taken from it.

    What is left is then independent of the scores, as the residuals of a fit with them would be.
    """
    units, sums, design, b = part.units, part.units.sums, known.working.design, part.between
    between, inner, rest, trust = _Shares.of(part, known)
    residual, deviations, within = sums.residual, units.deviations, part.within
    inside, alone = known.inside * inner, np.zeros((len(b), 0))
    if known.scores is not None:
        whole = b * deviations + within
        surprise = (whole**2 / known.modelled).sum(axis=0)
        alone = whole[
            :, np.argsort(-surprise)[: min(np.count_nonzero(surprise > 1), MOST_OUTLIERS)]
        ]
        level = known.scores / known.modelled
        taken = b * units.modelled * level
        residual, within = residual - taken, within - inside * level
        deviations = deviations - taken + known.stratum_means[:, sums.strata] * sums.weight * level
    within = within / np.sqrt(np.maximum(1 - inside / known.modelled, 0.05))
    scores = b * residual * np.sqrt(trust / rest) + within
    kept, precisions = sums.repeats * design.unsampled[sums.strata], sums.repeats / units.modelled
    moments = np.broadcast_arrays(
        (between * (1 - trust)) @ kept,
        b**2 @ (kept * np.maximum(units.borrowed - (1 - units.trust) * units.modelled, 0.0)),
        inside @ kept,
        (trust * between) @ sums.repeats,
        deviations**2 @ precisions,
        units.deviations**2 @ precisions,
        known.working.noise(sums) @ precisions,
        inner**2 @ sums.repeats,
    )
    whole_sums, inner_sums = (
        sums.stratum_sums(Matrix.of(each), design) for each in (scores, within)
    )
    return *whole_sums, *inner_sums, np.array(moments), [alone]


def _log_det_sums(part: Loadings, known: _Known, mix: np.ndarray) -> tuple[np.ndarray, ...]:
    """An estimated variance is Σ λ χ², less the means that were taken out. These sums give the log
    determinant in its Laplace transform. `mix` holds what makes up λ.
    """
    sums, design, (between, inner, _, trust) = (
        part.units.sums,
        known.working.design,
        _Shares.of(part, known),
    )
    shares = mix[0] * trust * between + mix[1] + mix[2] * inner + mix[3] * inner**2
    centring = design.centring[sums.strata] if design.is_stratified else np.minimum(shares, 0.95)
    scaled = _MATCHED_SQUARE * shares / (1 - centring)
    lost = Matrix.of(centring * scaled / (1 + scaled)).sums_by(
        sums.strata, design.sizes.size, sums.repeats
    )
    return np.log1p(scaled) @ sums.repeats, lost


def _matched_df(log_det: np.ndarray) -> np.ndarray:
    """The ν at which χ²/ν has the same Laplace transform: ν log(1 + c/ν) = log det.

    That decides the tail of t near √c. Satterthwaite's moments make it far too heavy at few df.
    """
    inverses = np.append(0.0, np.geomspace(1e-6, 1.0, 100))
    heights = np.append(_MATCHED_SQUARE, np.log1p(_MATCHED_SQUARE * inverses[1:]) / inverses[1:])
    return 1 / (np.interp(-log_det, -heights, inverses) + 1e-100)


class UnitVariance:
    def __init__(self, model: UnitModel) -> None:
        self.model, self.design, working = model, model.design, model.working
        covariance = model.inverse @ (model.modelled + np.diag(model.fit.roughness)) @ model.inverse
        units = model.chunks.derive(_standardise, working, model.in_columns(covariance))
        spread = model.fit.spread if model.count == model.fit.observations else None
        found, skew = moderated.moderated(
            cast(Chunks[Standardised], units),
            model.count,
            model.in_columns(model.inverse),
            1.0,
            spread,
        )
        self.chunks, self.prior_units = (
            found.derive(_completed, working),
            moderated.prior_rows(skew),
        )

    @cached_property
    def meat(self) -> np.ndarray:
        model = self.model
        if model.is_separated:
            return model.modelled
        sums = self.chunks.total(_meat, model.working, model.total_weight)
        return model.in_parameters(centred(*sums, self.design))

    def coefficients(self) -> tuple[np.ndarray, np.ndarray]:
        """The variance and the degrees of freedom of each leading linear coefficient."""
        model, fit = self.model, self.model.fit
        contrasts = fit.inverse[: model.dense]
        parts = self.chunks.derive(
            _of_coefficients, model.directions(contrasts), fit.family.estimated
        )
        found = self.assess(parts, contrasts @ fit.information @ contrasts.T, None)
        return np.diag(found.covariance), found.df

    def added(self, contrasts: np.ndarray, scores: np.ndarray) -> Assessed:
        """For combinations of the parameters' scores, in rows, that the model does not fit."""
        model, directions = self.model, self.model.directions(contrasts)
        parts = self.chunks.derive(Loadings.of, directions)
        replicated = model.replicated @ directions.T if model.replicated.size else None
        return self.assess(
            parts, contrasts @ model.fit.information @ contrasts.T, scores, replicated
        )

    def assess(
        self,
        parts: Chunks[Loadings],
        information: np.ndarray,
        scores: np.ndarray | None,
        replicated: np.ndarray | None = None,
    ) -> Assessed:
        """The correlations are the residuals' as far as there are units enough to show them."""
        model, design, size = self.model, self.design, len(information)
        shared, between, inner, by_stratum = parts.total(_first_sums, design.sizes.size)
        modelled = model.row_scale * (information - shared) + between
        total = np.maximum(np.diag(modelled), np.diag(between)) + 1e-290
        if replicated is not None:
            seen, df = replicated.T * design.scales @ replicated, np.full(size, model.df)
            variance, alone = np.maximum(np.diag(seen), _LEAST_SHARE * total), [np.zeros((size, 0))]
        else:
            known = _Known(
                model.working, model.total_weight, (total - np.diag(between))[:, None],
                total[:, None], inner[:, None], None if scores is None else scores[:, None],
                self.prior_units, by_stratum / model.working.stratum_weights,
            )  # fmt: skip
            *sums, moments, alone = parts.total(_second_sums, known)
            seen, inside = (
                centred(sums[0], sums[1], design),
                np.diag(centred(sums[2], sums[3], design)),
            )
            variance, df = self._finished(parts, known, np.diag(seen), inside, moments)
        variance = np.maximum(variance, total * model.is_separated)
        sd, trust = np.sqrt(variance + 1e-290), model.df / (model.df + size)
        shape = trust * _correlation(seen) + (1 - trust) * _correlation(modelled)
        return Assessed(shape * sd * sd[:, None], df, np.hstack(alone))

    def _finished(
        self,
        parts: Chunks[Loadings],
        known: _Known,
        seen: np.ndarray,
        inside: np.ndarray,
        moments: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        borrowed, floor, expected, trusted, left, before, least, spread = moments
        model, modelled = self.model, known.modelled[:, 0]
        between = modelled - known.inside[:, 0]
        pooled_df = np.maximum(
            model.between_df - (known.scores is not None) * between / modelled, 1.0
        )
        # The working model's own variance, as a fit with the combination would have found it.
        refitted = np.maximum(
            left / (before + 1e-290) * model.between_df / pooled_df, least / model.count
        )
        variance = (
            seen + refitted * borrowed + floor + np.maximum(_LEAST_SHARE * expected - inside, 0.0)
        )
        # Variance beyond the model's is put down to random slopes, which grow with a unit's share.
        plain, slopes = known.inside[:, 0], np.maximum(inside - expected, 0.0)
        total = between + plain + slopes
        mix = (
            np.array(
                [np.ones(total.size), (between - trusted) / model.count, plain, slopes / spread]
            )
            / total
        )
        log_det, lost = parts.total(_log_det_sums, known, mix[..., None])
        df = _matched_df(log_det + np.log1p(-np.minimum(lost, 1 - 1e-9)).sum(axis=0))
        df *= 1 - between / total * (1 - pooled_df / model.df)
        return variance, np.clip(df, 1.0, model.df)


def _of_coefficients(units: Moderated, directions: np.ndarray, extras: int) -> Loadings:
    inner = units.sums.inner[extras:][: len(directions)]
    return Loadings.of(units, directions)._replace(inner=inner if len(inner) else None)


def _correlation(covariance: np.ndarray) -> np.ndarray:
    sd = np.sqrt(np.maximum(np.diag(covariance), 1e-290))
    bound = sd * sd[:, None]
    correlation = np.clip(covariance, -bound, bound) / bound
    np.fill_diagonal(correlation, 1.0)
    return correlation


def as_normal(t: np.ndarray, df: np.ndarray) -> np.ndarray:
    """The normal scores that have the same tails."""
    tail = special.stdtr(df, -np.abs(t))
    far = np.sqrt(df * np.log1p(t * t / df))
    return np.sign(t) * np.where(tail > 1e-290, -special.ndtri(np.maximum(tail, 1e-290)), far)
