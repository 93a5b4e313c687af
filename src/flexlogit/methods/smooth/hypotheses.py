"""A term's two hypotheses, and the fit at which each is tested."""

import numpy as np

from flexlogit.engine import separation
from flexlogit.engine.glm import invert
from flexlogit.methods.smooth.fitting import Fit, Fitter
from flexlogit.methods.smooth.reml import profile_out
from flexlogit.methods.smooth.terms import Span
from flexlogit.methods.smooth.testing import Working, term_p_value
from flexlogit.methods.smooth.variance import score_variance

_TOWARD_NULL = 0.5
_RESIDUALS_TOWARD_NULL = 0.75  # All the way, few groups could never show even a strong effect.


class Hypotheses:
    def __init__(
        self, fitter: Fitter, fit: Fit, cov_type: str, meat: np.ndarray, residual_df: float
    ) -> None:
        self.fitter, self.fit, self.cov_type = fitter, fit, cov_type
        self.meat, self.residual_df = meat, residual_df
        sweep = fitter.likelihood.at(fit.parameters)
        self.scores = sweep.gradient + fit.information @ fit.parameters
        self.diverging = separation.diverging(fitter.likelihood, fit.parameters, fit.penalty == 0)
        # A few rows behind a separated linear term are simply out of play, and harm no test.
        harmless = 0.2 * fitter.observations if self.diverging.size else 0
        self.is_saturated = sweep.saturated_rows > harmless

    def is_bounded(self, span: Span) -> bool:
        if not self.diverging.size:
            return True
        return not separation.unbounded(np.eye(self.scores.size)[span.whole], self.diverging).any()

    def p_values(self, span: Span) -> tuple[float, float]:
        """For no effect, and for a straight line."""
        at_fit = self._working(span, self.fit.information, self.scores)
        free, level = np.eye(span.stop - span.start)[:, : span.free], int(span.has_level)
        line = np.column_stack([free[:, :level], span.line])
        return (
            self._p_value(span, at_fit, free[:, :0], free),
            self._p_value(span, at_fit, line, free[:, level + 1 :]),
        )

    def _p_value(
        self, span: Span, working: Working, assumed: np.ndarray, tested: np.ndarray
    ) -> float:
        """`assumed` are the directions under the null, and `tested` the other unpenalised ones."""
        fitter, fit = self.fitter, self.fit
        meat, floor = self.meat, None
        if self.cov_type != "model":
            # Where rows or events are few, residuals can be small by chance.
            floor = self._variance(span, working, fit.scale * fit.information)
            if self.cov_type == "cluster":
                # A curve that chases a few groups hides their residuals; HC3 mends that for rows.
                move = _RESIDUALS_TOWARD_NULL * self._way_to_null(span, working, assumed)
                meat = score_variance(fitter, fit, self.cov_type, move)[0]
        elif fitter.weights_matter and fit.dispersion is None:
            point = self._nearer_null(span, working, assumed)
            _, gradient, information, _ = fitter.likelihood.at(point)
            working = self._working(span, information, gradient + information @ point)
            meat = fit.scale * information
        variance, rough = self._variance(span, working, meat), slice(span.free, None)
        return term_p_value(working, variance, floor, assumed, tested, rough, self.residual_df)

    def _working(self, span: Span, information: np.ndarray, scores: np.ndarray) -> Working:
        adjust = profile_out(information, span.whole, self.fit.penalty)
        return Working(adjust, adjust @ information[:, span.whole], adjust @ scores, span.heights)

    def _variance(self, span: Span, working: Working, meat: np.ndarray) -> np.ndarray:
        """Other terms' penalties stand for their unknown roughness, which is noise here."""
        prior = self.fit.scale * self.fit.penalty
        prior[span.whole] = 0.0
        return (working.adjust @ meat + working.adjust * prior) @ working.adjust.T

    def _way_to_null(self, span: Span, working: Working, assumed: np.ndarray) -> np.ndarray:
        move = -self.fit.parameters[span.whole]
        if assumed.size:
            inverse = invert(assumed.T @ working.information @ assumed)
            move = move + assumed @ inverse @ assumed.T @ working.scores
        return move @ working.adjust

    def _nearer_null(self, span: Span, working: Working, assumed: np.ndarray) -> np.ndarray:
        """Part of the way to the null fit, where the statistic is near the likelihood ratio.

        At the fit it is Wald's, which with few events rejects too seldom. Rows fitted at 0 or 1
        make it meaningless, and then the test is the score test, at the null fit itself.
        """
        fitter, fit = self.fitter, self.fit
        if not self.is_saturated:
            return fit.parameters + _TOWARD_NULL * self._way_to_null(span, working, assumed)
        held = fit.penalty.copy()
        is_tested = (np.arange(span.stop - span.start) >= span.free) | ~assumed.any(axis=1)
        held[span.whole][is_tested] = 1e12 * fitter.observations
        firth = fit.without_firth is not None
        return fitter.likelihood.climb(fitter.start, held, firth=firth).points[0]
