"""A curve's two hypotheses when the rows are not independent."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from flexlogit.fitting.fit import Fit
from flexlogit.fitting.mixed import variances
from flexlogit.fitting.mixed.marginal import Marginal
from flexlogit.fitting.mixed.spread import excess_meat
from flexlogit.fitting.serial import Linearised
from flexlogit.fitting.terms import Span
from flexlogit.fitting.units import UnitModel
from flexlogit.inference import mixed, rlrt
from flexlogit.inference.evening import evened
from flexlogit.inference.hypotheses import Hypotheses
from flexlogit.inference.rlrt import Directions, Smoothings
from flexlogit.inference.serial import RatioTest
from flexlogit.inference.units import UnitVariance, as_normal
from flexlogit.inference.variance import Variance
from flexlogit.inference.widening import widening

_MANY_UNITS = 5_000  # With more, the null's residuals tell nothing that the fit's do not.


def hypotheses(variance: Variance) -> Hypotheses:
    fit = variance.fit
    if fit.dependence.random:
        return _Mixed(variance)
    if fit.serial is not None:
        return _InSeries(variance)
    return _ByUnit(variance) if variance.is_by_unit else Hypotheses(variance)


def _left_out(fit: Fit, span: Span, assumed: np.ndarray) -> np.ndarray:
    """The parameters that the null holds at zero."""
    held = np.zeros(fit.parameters.size, dtype=bool)
    held[span.whole] = (np.arange(len(assumed)) >= span.free) | ~assumed.any(axis=1)
    return held


class _ByUnit(Hypotheses):
    """The scores are made independent under the working model, and each is studentised by the
    units' residuals at the null.
    """

    @cached_property
    def _is_uneven(self) -> bool:
        return self.fit.spread_among(self.variance.unit_model.count) is not None

    def tested(self, place: int, assumed: np.ndarray, tested: np.ndarray) -> float:
        fit, span, working = self.fit, self.fit.terms.spans[place], self.working[place]
        if fit.family.is_bounded and not fit.family.is_null:
            at_null = replace(self.variance, fit=self._null_fit(span, assumed).as_null)
            return _ByUnit(at_null).tested(place, assumed, tested)
        model = self.variance.unit_model
        noise = self.score_variance(span, working, model.modelled)
        directions = Directions.of(working.information, assumed, tested, span.free, noise)
        if not len(directions.contrasts):
            return np.nan
        contrasts, scores = directions.contrasts, directions.contrasts @ working.scores
        if model.count > _MANY_UNITS and model.design.scales is None:
            variance = (
                contrasts
                @ self.score_variance(span, working, self.variance.units.meat)
                @ contrasts.T
            )
            df, alone = np.full(scores.size, model.df), np.zeros((scores.size, 0))
        else:
            move, held = self.way_to_null(span, working, assumed), _left_out(fit, span, assumed)
            null = UnitVariance(UnitModel(fit, move, held))
            loadings = contrasts @ working.adjust
            variance, df, alone = null.added(loadings, scores)
            # Where some are noisier, a unit's own residual or its rows' spread is the best guide.
            floors = [null.meat] if self._is_uneven else []
            if self.variance.within_units is not None:
                floors.append(model.modelled + self.variance.within_units)
            least = [np.einsum("ij,ij->i", loadings @ each, loadings) for each in floors]
            np.fill_diagonal(variance, np.max([np.diag(variance), *least], axis=0))
            roughness = self.score_variance(span, working, 0 * fit.information)
            variance = variance + contrasts @ roughness @ contrasts.T
        sd = np.sqrt(np.maximum(np.diag(variance), 1e-290))
        t = scores / sd
        shrinkage = np.divide(as_normal(t, df), t, out=np.ones(t.size), where=t != 0)
        table, trust = (
            np.column_stack([scores, alone]) * shrinkage[:, None],
            model.df / (model.df + 10 * t.size),
        )
        smoothings = Smoothings(directions)
        # A few units in a thin tail can make the correlations anything, and whitening by those
        # inflates every score. So the evidence must also stand with the working model's.
        found = (smoothings.evidence(rlrt.standardised(table, variance, t)) for t in (trust, 0.0))
        return smoothings.p_value(np.minimum(*found).max())


class _InSeries(Hypotheses):
    @cached_property
    def _model(self) -> Linearised:
        assert self.fit.serial is not None
        return Linearised.of(self.fit, self.fit.serial.times, self.fit.serial.variances)

    @cached_property
    def _independent(self) -> Hypotheses:
        return hypotheses(
            replace(self.variance, fit=replace(self.fit, serial=None, design_effects={}))
        )

    def tested(self, place: int, assumed: np.ndarray, tested: np.ndarray) -> float:
        fit, span, count = self.fit, self.fit.terms.spans[place], tested.shape[1]
        assert fit.serial is not None
        base, scale = fit.serial.centre[0], fit.serial.restricted_scale
        model, move = self._model, self.way_to_null(span, self.working[place], assumed)
        model = replace(model, residual=model.residual - model.columns @ move)
        smoothest = Directions.of(self.working[place].information, *span.hypotheses[0], span.free)
        if len(smoothest.contrasts):
            along = smoothest.contrasts[:2] @ model.columns[:, span.whole].T / model.slope
            if span.smooth.is_nested:  # Its multiplier, or its level, may be what is noisy.
                along = np.vstack([along, np.linalg.norm(along, axis=0)])
            model = evened(model, fit, along)
        own, centre = model.columns[:, span.whole], fit.parameters + move
        is_other = np.ones(fit.parameters.size, dtype=bool)
        is_other[span.whole] = False
        null = replace(
            model,
            columns=np.hstack([model.columns[:, is_other], own @ assumed]),
            residual=model.residual + own @ centre[span.whole],
        )
        penalty = scale * fit.penalty**2 / np.maximum(fit.roughness, 1e-290)
        penalty, centre = (
            np.pad(each[is_other], (0, assumed.shape[1])) for each in (penalty, centre)
        )
        added = np.hstack([own @ tested, own[:, span.free :]])
        free = np.eye(added.shape[1])[:, :count]

        # The costs are REML's own. A cheap rough curve would take the correlation's place.
        def directions(information: np.ndarray) -> Directions:
            return Directions.of(information, free[:, :0], free, count)

        def alternatives(
            information: np.ndarray, scores: np.ndarray
        ) -> tuple[np.ndarray, np.ndarray]:
            found = directions(information)
            smoothings = Smoothings(found, is_capped=False)
            return smoothings.weights @ (found.contrasts @ scores) ** 2, smoothings.costs[:, None]

        ratio = RatioTest(null, base, penalty, centre).run(added, alternatives)
        found = directions(ratio.information)
        if not len(found.contrasts):
            return np.nan
        p_value = Smoothings(found, is_capped=False).p_value(ratio.statistic)
        if model.times.starts.size > 1:
            return p_value
        return ratio.guarded(p_value, lambda: self._independent.tested(place, assumed, tested))


class _Mixed(Hypotheses):
    """A score test at the null fit, since a curve that chases the levels hides their variance."""

    def tested(self, place: int, assumed: np.ndarray, tested: np.ndarray) -> float:
        fit, span = self.fit, self.fit.terms.spans[place]
        held = _left_out(fit, span, assumed)
        penalty = np.where(held, 1e10 * np.diag(fit.information).max(), fit.penalty)
        start = fit.flat  # Rows fitted at 0 or 1 leave no parabola to show the way.
        if not self.is_saturated:
            start = fit.parameters + self.way_to_null(span, self.working[place], assumed)
        null = variances.maximum(replace(fit, parameters=start * ~held, penalty=penalty), 1e-3)
        working = Hypotheses(replace(self.variance, fit=null)).working[place]
        directions = Directions.of(working.information, assumed, tested, span.free)
        if not len(directions.contrasts):
            return np.nan
        loadings = directions.contrasts @ working.adjust

        def inverse_variances(at: Marginal) -> np.ndarray:
            information = at.at(null.parameters).information
            return at.parts.scale / np.einsum("ij,ij->i", loadings @ information, loadings)

        variance = np.full(len(loadings), null.scale)
        if self.variance.cov_type == "moderated":
            if (excess := excess_meat(null)) is not None:
                variance += np.einsum("ij,ij->i", loadings @ excess, loadings)
            variance = np.maximum(
                variance, null.scale * widening(null, loadings, null.inverse).factors
            )
        sd = np.sqrt(variance)
        alone = mixed.lone_scores(null, loadings / sd[:, None])
        z = directions.contrasts @ working.scores / sd
        normal, smoothings = (
            mixed.doubt(null, inverse_variances).as_normal(z),
            Smoothings(directions),
        )
        alone = alone * np.divide(normal, z, out=np.ones(z.size), where=z != 0)[:, None]
        return smoothings.p_value(smoothings.evidence(np.column_stack([normal, alone])).max())
