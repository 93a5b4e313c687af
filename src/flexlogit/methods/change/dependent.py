"""The largest score test when the rows are not independent."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
from scipy import special

from flexlogit.engine.algebra import eliminate
from flexlogit.engine.chunks import Chunks
from flexlogit.engine.matrix import Matrix
from flexlogit.fitting.mixed.marginal import Marginal
from flexlogit.fitting.sample import sorting
from flexlogit.fitting.serial import Linearised
from flexlogit.fitting.units import unit_model
from flexlogit.inference import mixed
from flexlogit.inference.moderated import bounded
from flexlogit.inference.serial import MOST_SIMULATED, Ratio, RatioTest
from flexlogit.inference.units import Loadings, UnitVariance, as_normal
from flexlogit.methods.change.bridge import SMALLEST_P
from flexlogit.methods.change.contrasts import MOST_KINKS
from flexlogit.methods.change.mixed import adjusted, with_candidates
from flexlogit.methods.change.null import Null
from flexlogit.methods.change.resampling import Sampling, Verdict
from flexlogit.methods.change.scores import ScoreTest, independent_test
from flexlogit.methods.change.series import Shape

_BLOCK_UNITS = 4_096
_SHARE_OF_LEVEL = 0.1


def _each_alone(information: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, float]:
    sizes = np.diag(information)
    return scores**2 / np.where(sizes > 1e-9, sizes, np.inf)[:, None], 0.0


def default_test(null: Null, shape: Shape, sampling: Sampling) -> Verdict:
    fit = null.fit
    if not fit.dependence.random and fit.dependence.design is None and fit.serial is None:
        return independent_test(null, shape, sampling)
    test = _DependentTest(null, shape, sampling, None if fit.serial else MOST_KINKS)
    if not test.is_possible:
        return test.untestable()
    if fit.dependence.random:
        return test.beside_random_effects()
    if fit.serial is None:
        return test.by_unit()
    verdict, ratio = test.in_series()
    if fit.serial.times.starts.size > 1:
        return verdict
    plain = cache(
        test.by_unit if fit.dependence.design else partial(independent_test, null, shape, sampling)
    )
    p_value = ratio.guarded(verdict.p_value, lambda: plain().p_value)
    return verdict if p_value == verdict.p_value else plain()


class _DependentTest(ScoreTest):
    def _from_normal_scores(self, method: str, z: np.ndarray, covariance: np.ndarray) -> Verdict:
        scores = z * np.sqrt(np.maximum(np.diag(covariance), 0.0))
        return replace(self.normal(self.observed(scores, covariance)), method=method)

    def by_unit(self) -> Verdict:
        """Each score is studentised by the sampling units' residuals."""
        contrasts, fit, (rows,) = self.contrasts, self.null.fit, self.series.chunks.items
        model = unit_model(fit)
        variance, scores = UnitVariance(model), contrasts.scores()
        (units,), nuisance = variance.chunks.items, model.directions(contrasts.projection)
        is_by_row = fit.dependence.is_series or rows.sample.units is None
        codes = np.arange(len(rows)) if is_by_row else np.asarray(rows.sample.units)
        order, z, (_, residual, weight) = sorting(codes), self.series.z, self.null.terms
        cells = np.searchsorted(contrasts.ends, np.arange(len(rows)), side="right")
        counts = np.ones(len(rows)) if is_by_row else rows.outcome.counts
        starts = np.searchsorted(
            codes[order], np.arange(0, len(units.sums) + _BLOCK_UNITS, _BLOCK_UNITS)
        )

        def loadings(block: int) -> Loadings:
            first, own = block * _BLOCK_UNITS, order[starts[block] : starts[block + 1]]
            some = units.take(np.arange(first, min(first + _BLOCK_UNITS, len(units.sums))))
            taken, count = Loadings.of(some, nuisance), len(some.sums)
            labels = cells[own] * count + codes[own] - first
            values = Matrix.of(
                np.array([weight[own], weight[own] * z[own], residual[own], residual[own] * z[own]])
            )
            sums = values.sums_by(labels, (contrasts.ends.size + 1) * count, counts[own])
            sums = contrasts.above(sums.reshape(-1, count, 4))
            a, b = contrasts.a[:, None], contrasts.b[:, None]
            between = (a * sums[..., 0] + b * sums[..., 1]) / some.sums.weight
            within = a * sums[..., 2] + b * sums[..., 3] - between * some.sums.residual
            return Loadings(some, between - taken.between, within - taken.within)

        replicated = None
        if rows.sample.replicates is not None:
            raw = [contrasts.raw_scores((each - 1) * residual) for each in rows.sample.replicates]
            replicated = np.array(raw) - model.replicated @ nuisance.T
        parts = Chunks(range(starts.size - 1)).passing(loadings)
        covariance, df, alone = variance.assess(parts, contrasts.information, scores, replicated)
        covariance = covariance + contrasts.projection * fit.roughness @ contrasts.projection.T
        sd = np.sqrt(np.diag(covariance))
        t = bounded(scores / sd, alone / sd[:, None])
        return self._from_normal_scores("units", as_normal(t, df), covariance)

    def in_series(self) -> tuple[Verdict, Ratio]:
        """In a long series the ratio is taken only where the ordinary score is largest."""
        contrasts, fit, serial = self.contrasts, self.null.fit, self.null.fit.serial
        assert serial is not None
        model, picks = (
            Linearised.of(fit, serial.times, serial.variances),
            np.arange(contrasts.a.size),
        )
        is_long = len(serial.times) > MOST_SIMULATED
        if is_long:
            plain = self.observed(contrasts.scores(), contrasts.information)
            picks = np.flatnonzero(contrasts.stop_of == np.argmax(np.abs(plain.process)))
        z = self.series.z[serial.times.order, None]
        is_above = z > contrasts.stops[contrasts.stop_of[picks]]
        added = (contrasts.a[picks] + contrasts.b[picks] * z) * is_above * model.slope[:, None]

        def alternatives(information: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, float]:
            if is_long:
                return (scores * (np.linalg.pinv(information) @ scores)).sum(axis=0)[None], 0.0
            return self.standardised(scores.T, *self.moments(information)).T ** 2, 0.0

        base, scale = serial.centre[0], serial.restricted_scale
        penalty = scale * fit.penalty**2 / np.maximum(fit.roughness, 1e-290)
        test = RatioTest(model, base, penalty, fit.parameters)
        ratio = test.run(added, alternatives)
        scores, covariance = (
            (contrasts.scores(), contrasts.information)
            if is_long
            else (ratio.scores, ratio.information)
        )
        largest = np.abs(self.observed(scores, covariance).process).max()
        observed = self.observed(scores * np.sqrt(ratio.statistic) / (largest + 1e-290), covariance)
        verdict = replace(self.normal(observed), method="serial")
        if not contrasts.shape.jumps or picks.size >= self.series.ends.size * self.kinds:
            return verdict, ratio
        # Under a strong correlation a jump shows at its own row only, which a grid may miss.
        # Bonferroni's bound over all rows gets a small share of the level.
        jump = test.run((z > self._likeliest_jumps()) * model.slope[:, None], _each_alone, False)
        bound = self.series.ends.size * special.chdtrc(1, jump.statistic) / _SHARE_OF_LEVEL
        if bound >= verdict.p_value:
            return verdict, ratio
        found = {"statistic": jump.statistic**0.5, "p_value": max(bound, SMALLEST_P), "draws": 0}
        return replace(verdict, **found), jump

    def _likeliest_jumps(self) -> np.ndarray:
        """Where the residuals' means differ most, and where two neighbours do."""
        series, residual = self.series, self.null.residual
        sizes = series.below * (series.observations - series.below)
        heights = series.cumulative(residual) ** 2 / sizes, np.diff(residual)[series.ends - 1] ** 2
        return series.stops[np.argmax(heights, axis=1)]

    def beside_random_effects(self) -> Verdict:
        """With the variances of the null."""
        contrasts = self.contrasts
        fit, count = with_candidates(self.null, contrasts.shape, contrasts.stops), contrasts.a.size
        _, scores, information = adjusted(fit, fit.likelihood, count)

        def variances(at: Marginal) -> np.ndarray:
            return at.parts.scale / np.maximum(np.diag(adjusted(fit, at, count)[2]), 1e-290)

        sd, is_added = (
            np.sqrt(fit.scale * np.maximum(np.diag(information), 1e-290)),
            np.arange(fit.parameters.size) < count,
        )
        loadings = eliminate(fit.information, np.eye(is_added.size), is_added, fit.penalty)[1]
        z = bounded(
            scores / sd,
            mixed.lone_scores(fit, loadings * contrasts.informative[:, None] / sd[:, None]),
        )
        z = mixed.doubt(fit, variances, is_added).as_normal(z)
        return self._from_normal_scores("gaussian-process", z, information)
