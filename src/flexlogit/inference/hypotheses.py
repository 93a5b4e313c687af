"""A curve's two hypotheses, and the fit at which each is tested."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from flexlogit.engine.algebra import each_part, eliminate, invert
from flexlogit.families import Family
from flexlogit.fitting import separation
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.rows import Residuals, Rows, ordinal_information
from flexlogit.fitting.smoothing import MUCH_INFORMATION
from flexlogit.fitting.terms import Span
from flexlogit.inference.moderated import FEW_ROWS, ONE_ROW, Variances
from flexlogit.inference.rlrt import Working, term_p_value
from flexlogit.inference.variance import Variance

_TOWARD_NULL = 0.6  # Of the way, for residuals. At the null, a few rows could show nothing.
_MOST_INFLUENTIAL = 300


class _Influential(NamedTuple):
    """The few rows that could make a finding by themselves. Each array has one entry per row."""

    influence: np.ndarray
    counts: np.ndarray
    columns: np.ndarray
    residual: np.ndarray
    weight: np.ndarray
    moderation: np.ndarray  # B, the modelled variance and the moderated one, if there are any.

    @classmethod
    def among(cls, at: Residuals, influence: np.ndarray, *moderation: np.ndarray) -> list[Self]:
        rows = np.flatnonzero(influence)
        rows = rows[np.argsort(-influence[rows])[:_MOST_INFLUENTIAL]]
        columns = np.vstack([at.rows.matrix.take(rows).to_dense(), at.cuts[:, rows]]).T
        counts = at.rows.outcome.counts[rows]
        more = np.reshape([each[rows] for each in moderation], (len(moderation), rows.size)).T
        return [cls(influence[rows], counts, columns, at.residual[rows], at.weight[rows], more)]


def _outliers(at: Residuals, scale: float) -> list[_Influential]:
    squares = (at.residual / (1 - at.leverage)) ** 2 / (scale * np.maximum(at.weight, 1e-200))
    return _Influential.among(at, squares * at.leverage * (squares > ONE_ROW))


def _levers(rows: Variances) -> list[_Influential]:
    leverage = rows.at.leverage * (rows.at.leverage > 1 / FEW_ROWS)
    return _Influential.among(rows.at, leverage, rows.trust, rows.modelled, rows.values)


def _surprising(rows: Rows, family: Family, coefficients: np.ndarray, scale: float) -> Rows:
    """Picking these first spares the others the cost of a leverage."""
    _, residual, weight = rows.terms(family, coefficients)
    return rows.take(np.flatnonzero(residual**2 > ONE_ROW * scale * weight))


def _excess(rows: Rows, family: Family, coefficients: np.ndarray) -> np.ndarray:
    return rows.gram(rows.terms(family, coefficients).residual)


class Hypotheses:
    def __init__(self, variance: Variance) -> None:
        self.variance, self.fit = variance, variance.fit
        fit = self.fit
        self.scores = fit.sweep.gradient + fit.information @ fit.parameters
        # A few rows behind a separated linear term are simply out of play, and harm no test.
        harmless = 0.2 * fit.observations if fit.diverging.size else 0
        self.is_saturated = fit.sweep.saturated_rows > harmless
        is_small = fit.information[0, 0] < MUCH_INFORMATION
        self.weights_matter = is_small and variance.is_family and fit.family.can_separate

    def is_bounded(self, span: Span) -> bool:
        if not self.fit.diverging.size:
            return True
        return not separation.unbounded(
            np.eye(self.scores.size)[span.whole], self.fit.diverging
        ).any()

    @cached_property
    def working(self) -> list[Working]:
        """For each span, at the fit."""
        fit, parts = self.fit, [span.whole for span in self.fit.terms.spans]
        found = each_part(fit.information, np.eye(self.scores.size), fit.penalty, parts)
        return [Working(adjust, own, adjust @ self.scores) for own, adjust in found]

    @cached_property
    def _influential(self) -> _Influential:
        """With columns for the parameters, and a repeated row once for each time."""
        fit = self.fit
        if self.variance.cov_type == "moderated":
            parts = self.variance.rows.total(_levers)
        elif fit.departs or fit.residual_df < 0.9 * fit.observations:
            # A row that the curve has absorbed shows only when it is left out.
            parts = fit.residuals.total(_outliers, fit.scale)
        else:
            arguments = fit.family.expected, fit.coefficients
            inverse = fit.likelihood.in_coefficients(fit.inverse)
            surprising = fit.centred.derive(_surprising, *arguments, fit.scale)
            parts = surprising.derive(Residuals.of, *arguments, inverse).total(_outliers, fit.scale)
        rows = _Influential(*map(np.concatenate, zip(*parts, strict=True)))
        top = np.argsort(-rows.influence)[:_MOST_INFLUENTIAL]
        top = np.repeat(top, np.minimum(rows.counts[top], _MOST_INFLUENTIAL).astype(int))
        rows = _Influential(*(each[top[:_MOST_INFLUENTIAL]] for each in rows))
        assert fit.terms.basis is not None
        return rows._replace(columns=rows.columns @ fit.terms.basis.matrix[: rows.columns.shape[1]])

    @cached_property
    def _spreads(self) -> np.ndarray:
        columns = self._influential.columns
        return np.einsum("ij,ij->i", columns @ self.fit.inverse, columns)

    @cached_property
    def _toward_events(self) -> np.ndarray:
        """A few early events have next to no expected number Λ, and (d − Λ)²/Λ has no variance.
        Over (d + 2Λ)/3 it is their deviance, to the third order.
        """
        fit = self.fit
        return (
            fit.likelihood.in_parameters(fit.centred.total(_excess, fit.family, fit.coefficients))
            / 3
        )

    def p_values(self, place: int) -> tuple[float, float]:
        """For no effect, and for a straight line."""
        effect, line = (
            self.tested(place, *each) for each in self.fit.terms.spans[place].hypotheses
        )
        return effect, line

    def tested(self, place: int, assumed: np.ndarray, tested: np.ndarray) -> float:
        fit, span = self.fit, self.fit.terms.spans[place]
        # Toward a wild value, a bound or 0 and 1, the likelihood is no parabola. Then detail that
        # REML leaves out is not believed, and the test is a score test.
        has_spread = fit.family.distribution.extra_name and not fit.family.is_least_squares
        is_skewed = bool(has_spread or fit.family.is_bounded)
        is_flattened = span.is_flattened(fit.freedom) and (is_skewed or self.is_saturated)
        if is_flattened and not tested.size and not span.is_void:
            return 1.0  # The ratio is zero.
        if is_skewed and not is_flattened:
            at_null = Hypotheses(replace(self.variance, fit=self._null_fit(span, assumed).as_null))
            return at_null._p_value(place, assumed, tested, False)
        is_steep = self.weights_matter and self.is_saturated and not fit.family.is_canonical
        # A curve can reach the rows that show the link's misfit, and so hide it.
        if is_steep and not fit.departs and (null := self._null_fit(span, assumed)).departs:
            return Hypotheses(Variance.of(null, None))._p_value(
                place, assumed, tested, is_flattened
            )
        return self._p_value(place, assumed, tested, is_flattened)

    def _p_value(
        self, place: int, assumed: np.ndarray, tested: np.ndarray, is_flattened: bool
    ) -> float:
        span, working = self.fit.terms.spans[place], self.working[place]
        fit, variance = self.fit, self.variance
        meat, floor, to_null = variance.meat, None, self.way_to_null(span, working, assumed)
        is_line = is_flattened and fit.without_firth is None  # Whose Wald test is sound as it is.
        if variance.is_empirical:
            # Where rows or events are few, residuals can be small by chance.
            floor = self.score_variance(span, working, fit.scale * fit.information)
        elif variance.is_family and fit.family.distribution.compared == "times":
            meat = meat + self._toward_events
        elif self.weights_matter and not (is_line and self.is_saturated):
            point = self._nearer_null(span, assumed, to_null)
            likelihood = fit.likelihood
            _, gradient, information, *_ = likelihood.expected(point)
            if fit.family.levels and fit.family.estimated:
                arguments = ordinal_information, fit.family, likelihood.coefficients(point)
                information = likelihood.in_parameters(likelihood.chunks.total(*arguments))
            is_own = (np.arange(point.size) >= span.start) & (np.arange(point.size) < span.stop)
            own, adjust = eliminate(information, np.eye(point.size), is_own, fit.penalty)
            working = Working(adjust, own, adjust @ (gradient + information @ point))
            # Cut points set the errors' scale, which maximum likelihood understates by (n − p)/n.
            bias = max(fit.residual_df / fit.observations, 0.5) if fit.family.levels else 1.0
            meat = variance.scale * information / bias
        rows, own = self._influential, self.score_variance(span, working, meat)
        shift = rows.weight * (rows.columns @ to_null)
        rest = 1 - self._null_leverages(place, assumed)
        left_out = (rows.residual - shift) / rest
        adjusted = working.adjust @ rows.columns.T
        if variance.cov_type == "moderated":
            # A curve that chases noisy rows hides their residuals, so these lean toward the null's.
            trust, modelled, at_fit = rows.moderation.T
            toward = _TOWARD_NULL if fit.spread is None else 1.0
            squares = (rows.residual - toward * shift) ** 2 / rest
            at_null = trust * squares + (1 - trust) * modelled
            own += adjusted * (np.maximum(at_null, left_out**2 / ONE_ROW) - at_fit) @ adjusted.T
            adjusted, left_out = adjusted[:, :0], left_out[:0]
        return term_p_value(
            working, own, floor, adjusted * left_out,
            assumed, tested, span.free, variance.residual_df, is_flattened,
        )  # fmt: skip

    def _null_leverages(self, place: int, assumed: np.ndarray) -> np.ndarray:
        """Of the influential rows: those at the fit, less the part that the null does not allow."""
        working, own = self.working[place], self.fit.terms.spans[place].whole
        if not self._influential.weight.size:
            return np.zeros(0)
        flexible = self.fit.inverse[own, own].copy()
        if assumed.size:
            flexible -= assumed @ invert(assumed.T @ working.information @ assumed) @ assumed.T
        adjusted = self._influential.columns @ working.adjust.T
        spreads = self._spreads - np.einsum("ij,ij->i", adjusted @ flexible, adjusted)
        return np.clip(self._influential.weight * spreads, 0.0, 0.999)

    def score_variance(self, span: Span, working: Working, meat: np.ndarray) -> np.ndarray:
        """Other terms' penalties stand for their unknown roughness, which is noise here."""
        prior = self.fit.roughness * (self.variance.scale / self.fit.scale)
        prior[span.whole] = 0.0
        return (working.adjust @ meat + working.adjust * prior) @ working.adjust.T

    def way_to_null(self, span: Span, working: Working, assumed: np.ndarray) -> np.ndarray:
        move = -self.fit.parameters[span.whole]
        if assumed.size:
            inverse = invert(assumed.T @ working.information @ assumed)
            move = move + assumed @ inverse @ assumed.T @ working.scores
        return move @ working.adjust

    def _nearer_null(self, span: Span, assumed: np.ndarray, to_null: np.ndarray) -> np.ndarray:
        """Halfway to the null, where by the midpoint rule the statistic is the likelihood ratio.

        At the fit it is Wald's, which with few events rejects too seldom. Rows fitted at 0 or 1
        make it meaningless, and then the test is the score test, at the null fit itself.
        """
        fit = self.fit
        if not self.is_saturated:
            return fit.parameters + to_null / 2
        return self._null_fit(span, assumed).parameters

    def _null_fit(self, span: Span, assumed: np.ndarray) -> Fit:
        fit, held = self.fit, self.fit.penalty.copy()
        is_tested = (np.arange(span.stop - span.start) >= span.free) | ~assumed.any(axis=1)
        held[span.whole][is_tested] = 1e12 * max(fit.observations, fit.information[0, 0])
        firth = fit.without_firth is not None
        point = fit.likelihood.climb(fit.flat, held, firth=firth, tolerance=1e-3).points[0]
        return replace(fit, parameters=point, penalty=held)
