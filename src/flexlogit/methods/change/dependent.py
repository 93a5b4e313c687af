"""The largest score test when the rows are not independent."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
from scipy import special

from flexlogit.engine.algebra import eliminate
from flexlogit.engine.chunks import Chunks
from flexlogit.engine.matrix import Matrix
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.mixed.marginal import Marginal
from flexlogit.fitting.sample import sorting
from flexlogit.fitting.serial import Linearised
from flexlogit.fitting.units import UnitModel, unit_model
from flexlogit.inference import mixed
from flexlogit.inference.evening import evened
from flexlogit.inference.moderated import bounded
from flexlogit.inference.serial import MOST_SIMULATED, Ratio, RatioTest
from flexlogit.inference.units import Assessed, Loadings, UnitVariance, as_normal
from flexlogit.inference.widening import widening
from flexlogit.methods.change.bridge import SMALLEST_P
from flexlogit.methods.change.cells import above
from flexlogit.methods.change.contrasts import MOST_KINKS
from flexlogit.methods.change.mixed import adjusted, with_candidates
from flexlogit.methods.change.null import Null
from flexlogit.methods.change.resampling import LEVELS, Sampling, Verdict
from flexlogit.methods.change.scores import ScoreTest, independent_test
from flexlogit.methods.change.shapes import Change, Shape

_BLOCK_UNITS = 4_096
_SHARE_OF_LEVEL = 0.1


def _each_alone(information: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, float]:
    sizes = np.diag(information)
    return scores**2 / np.where(sizes > 1e-9, sizes, np.inf)[:, None], 0.0


def ratio_test(fit: Fit, model: Linearised) -> RatioTest:
    assert fit.serial is not None
    penalty = fit.serial.restricted_scale * fit.penalty**2 / np.maximum(fit.roughness, 1e-290)
    return RatioTest(model, fit.serial.centre[0], penalty, fit.parameters)


def score_test(null: Null, shape: Shape, sampling: Sampling) -> Verdict:
    """For one more threshold, at any of the null's candidates."""
    fit = null.fit.as_null
    null = null if fit is null.fit else replace(null, fit=fit)
    if not null.is_tied and fit.dependence.design is None and fit.serial is None:
        return independent_test(null, shape, sampling)
    test = _DependentTest(null, shape, sampling, None if fit.serial else MOST_KINKS)
    if not test.is_possible:
        return test.untestable()
    if fit.family.is_relative:
        return test.in_risk_sets()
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
        contrasts, fit, scores = self.contrasts, self.null.fit, self.contrasts.scores()
        covariance, df, alone = self._in_blocks() if self.series.whole else self._on_workers()
        covariance = covariance + contrasts.projection * fit.roughness @ contrasts.projection.T
        sd = np.sqrt(np.diag(covariance))
        t = bounded(scores / sd, alone / sd[:, None])
        return self._from_normal_scores("units", as_normal(t, df), covariance)

    def _on_workers(self) -> Assessed:
        """The columns are written out there, and tested as a curve's are."""
        contrasts, count = self.contrasts, self.contrasts.a.size
        fit = with_candidates(self.null, contrasts.shape, contrasts.stops, contrasts.shape)
        units = UnitVariance(UnitModel(fit, None, np.arange(fit.parameters.size) < count))
        return units.added(np.hstack([np.eye(count), -contrasts.projection]), contrasts.scores())

    def _in_blocks(self) -> Assessed:
        contrasts, fit, (rows,) = self.contrasts, self.null.fit, self.series.chunks.items
        model = unit_model(fit)
        variance, scores = UnitVariance(model), contrasts.scores()
        (units,), nuisance = variance.chunks.items, model.directions(contrasts.projection)
        is_by_row = fit.dependence.is_series or rows.sample.units is None
        codes = np.arange(len(rows)) if is_by_row else np.asarray(rows.sample.units)
        order, z, (_, residual, weight) = sorting(codes), self.series.z, self.null.terms
        cells, lines = contrasts.stops.searchsorted(z), np.array([self.series.m, self.series.m * z])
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
                np.vstack([lines[:, own] * each[own] for each in (weight, residual)])
            )
            sums = values.sums_by(labels, (contrasts.stops.size + 1) * count, counts[own])
            sums = np.moveaxis(above(sums.reshape(-1, count, 4))[1:], 2, 0)
            between = contrasts.in_columns(*sums[:2]) / some.sums.weight
            within = contrasts.in_columns(*sums[2:]) - between * some.sums.residual
            return Loadings(some, between - taken.between, within - taken.within)

        replicated = None
        if rows.sample.replicates is not None:
            changes = Matrix.of((rows.sample.replicates - 1) * rows.counted(residual))
            sums = [
                above(changes.sums_by(cells, contrasts.stops.size + 1, each))[1:] for each in lines
            ]
            replicated = contrasts.in_columns(*sums).T - model.replicated @ nuisance.T
        parts = Chunks(range(starts.size - 1)).passing(loadings)
        return variance.assess(parts, contrasts.information, scores, replicated)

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
        model = evened(model, fit, np.hstack([z, np.abs(z - np.median(z))]).T)
        is_above = z > contrasts.stops[contrasts.stop_of[picks]]
        slope = (model.slope * self.series.m[serial.times.order])[:, None]
        added = (contrasts.a[picks] + contrasts.b[picks] * z) * is_above * slope

        def alternatives(information: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, float]:
            if is_long:
                return (scores * (np.linalg.pinv(information) @ scores)).sum(axis=0)[None], 0.0
            return self.standardised(scores.T, *self.moments(information)).T ** 2, 0.0

        test = ratio_test(fit, model)
        ratio = test.run(added, alternatives)
        scores, covariance = (
            (contrasts.scores(), contrasts.information)
            if is_long
            else (ratio.scores, ratio.information)
        )
        largest = np.abs(self.observed(scores, covariance).process).max()
        observed = self.observed(scores * np.sqrt(ratio.statistic) / (largest + 1e-290), covariance)
        verdict = replace(self.normal(observed), method="serial")
        is_weak = is_long and serial.centre[0].rho < 0.3
        if is_weak or not contrasts.shape.jumps or picks.size >= self.series.ends.size * self.kinds:
            return verdict, ratio
        # Under a strong correlation a jump shows at its own row only, which a grid may miss.
        # Bonferroni's bound over all rows gets a small share of the level.
        jump = test.run((z > self._likeliest_jumps()) * slope, _each_alone, False)
        factor = self.series.ends.size / _SHARE_OF_LEVEL
        bound = factor * special.chdtrc(1, jump.statistic)
        if bound >= verdict.p_value:
            return verdict, ratio
        critical = np.sqrt(special.chdtri(1, np.divide(LEVELS, factor))).tolist
        return replace(
            verdict, statistic=jump.statistic**0.5, p_value=max(bound, SMALLEST_P), draws=0,
            critical_values=critical,
        ), jump  # fmt: skip

    def _likeliest_jumps(self) -> np.ndarray:
        """Where the residuals' means differ most, and where two neighbours do."""
        series, residual = self.series, self.null.residual * self.series.m
        sizes = series.below * (series.observations - series.below)
        heights = series.cumulative(residual) ** 2 / sizes, np.diff(residual)[series.ends - 1] ** 2
        return series.candidates.stops[np.argmax(heights, axis=1)]

    def in_risk_sets(self) -> Verdict:
        """Few events on one side make a score skewed. So the largest is scaled to the root of its
        likelihood ratio, which is far nearer normal.
        """
        contrasts, null, count = self.contrasts, self.null, self.contrasts.a.size
        fit = with_candidates(null, contrasts.shape, contrasts.stops, contrasts.shape)
        _, scores, information = adjusted(fit, fit.likelihood, count)
        is_added = np.arange(fit.parameters.size) < count
        contrasts.informative &= (
            np.diag(information) > 1e-9 * np.diag(fit.information)[:count] + 1e-7
        )
        if not contrasts.informative.any():
            return self.untestable()
        if fit.dependence.design is not None:
            loadings = eliminate(fit.information, np.eye(is_added.size), is_added, fit.penalty)[1]
            units = UnitVariance(UnitModel(fit, None, is_added))
            covariance, df, alone = units.added(loadings, scores)
            covariance = covariance + loadings * fit.roughness @ loadings.T
            sd = np.sqrt(np.diag(covariance))
            t = bounded(scores / sd, alone / sd[:, None])
            return self._from_normal_scores("units", as_normal(t, df), covariance)
        process = np.abs(self.observed(scores, information).process)
        change = Change(float(contrasts.stops[np.argmax(process)]), contrasts.grid.group)
        ratio = 2 * max(null.fit_at(contrasts.shape, [change]).value - null.loglik, 0.0)
        factor = np.sqrt(ratio) / (process.max() + 1e-290)
        return self.normal(self.observed(scores * factor, information))

    def beside_random_effects(self) -> Verdict:
        """With the variances of the null."""
        contrasts = self.contrasts
        fit = with_candidates(self.null, contrasts.shape, contrasts.stops, contrasts.shape)
        count = contrasts.a.size
        _, scores, information = adjusted(fit, fit.likelihood, count)

        def variances(at: Marginal) -> np.ndarray:
            return at.parts.scale / np.maximum(np.diag(adjusted(fit, at, count)[2]), 1e-290)

        sd, is_added = (
            np.sqrt(fit.scale * np.maximum(np.diag(information), 1e-290)),
            np.arange(fit.parameters.size) < count,
        )
        loadings = eliminate(fit.information, np.eye(is_added.size), is_added, fit.penalty)[1]
        sd *= np.sqrt(widening(fit, loadings, np.pad(self.null.fit.inverse, (count, 0))).factors)
        z = bounded(
            scores / sd,
            mixed.lone_scores(fit, loadings * contrasts.informative[:, None] / sd[:, None]),
        )
        z = mixed.doubt(fit, variances, is_added).as_normal(z)
        return self._from_normal_scores("gaussian-process", z, information)
