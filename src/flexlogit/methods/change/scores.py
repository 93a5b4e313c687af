"""The largest score test, for any shape and any null model, and the choice of its calibration."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from flexlogit.engine import parallel
from flexlogit.engine.algebra import square_root
from flexlogit.errors import FitError
from flexlogit.families import RowTerms
from flexlogit.fitting.rows import Rows
from flexlogit.inference import moderated
from flexlogit.methods.change import bootstrap, two_means
from flexlogit.methods.change.bridge import SMALLEST_P
from flexlogit.methods.change.contrasts import Contrasts, ScoreMoments, Variances
from flexlogit.methods.change.freedman_lane import FreedmanLane
from flexlogit.methods.change.null import Null
from flexlogit.methods.change.resampling import (
    LEVELS,
    Sampling,
    Verdict,
    batch_size,
    is_beyond_doubt,
)
from flexlogit.methods.change.shapes import Shape
from flexlogit.methods.change.spread import MOST_SKEWED_ROWS, allowing_for_skew

_MOST_PERMUTED, _MOST_COUNTS_PERMUTED = 5_000, 1_000
_WORTH_THREADS = 400  # On fewer rows, threads mostly wait for the interpreter.


class _Observed(NamedTuple):
    process: np.ndarray
    covariance: np.ndarray  # Of the scores.
    moments: ScoreMoments
    bound: float  # Bonferroni's, on the p-value of a Gaussian process.


class ScoreTest:
    def __init__(
        self, null: Null, shape: Shape, sampling: Sampling, most: int | None = None
    ) -> None:
        self.null, self.series, self.sampling = null, null.series, sampling
        self.contrasts = Contrasts(null, shape, most)
        self.kinds = shape.changes

    @property
    def is_possible(self) -> bool:
        return bool(self.contrasts.informative.any()) and not self.null.fit.is_exact

    def run(self) -> Verdict:
        null, fit = self.null, self.null.fit
        if not self.is_possible:
            return self.untestable()
        is_sparse = self.contrasts.is_sparse
        if null.family.distribution.variance != "tested" and fit.known is None:
            squares = null.by_chunk.derive(_squared_residuals)
            return self._permuted(self._under(squares), None, _MOST_PERMUTED)
        is_dispersed = fit.departs and (fit.weighting is not None or fit.scale > 1)
        weights = null.by_chunk.derive(_weights)
        if is_sparse and not is_dispersed and fit.known in (None, 1):
            observed = self._under(1.0)
            if bootstrap.is_possible(self.contrasts):
                source = bootstrap.ScoreBootstrap(self.contrasts)
                return self._resampled("bootstrap", observed.process, source)
            return self._permuted(observed, weights, _MOST_PERMUTED)
        if fit.known is not None and not fit.departs:
            return self.normal(self._under(fit.known))
        most = _MOST_PERMUTED if is_sparse else _MOST_COUNTS_PERMUTED
        if not fit.departs:
            return self._permuted(self._under(1.0), weights, most)
        rows = moderated.moderated_variances(fit)
        # A 0/1 residual on the wrong side belongs to its own row, and cannot be permuted.
        if fit.observations > most or not rows.is_local or fit.known:
            return self.normal(self._under(rows.derive(_moderated)))
        modelled = rows.derive(_modelled)
        observed = self._under(modelled)
        if not is_sparse:  # The model's variances can miss a noisy stretch.
            own = np.abs(self._under(rows.derive(_moderated)).process)
            observed = observed._replace(process=np.clip(observed.process, -own, own))
        return self._permuted(observed, modelled, most)

    def _permuted(self, observed: _Observed, modelled: Variances | None, most: int) -> Verdict:
        """Without the rows' `modelled` variances, scores are studentised by the residuals."""
        rows, is_sparse = self.null.fit.observations, self.contrasts.is_sparse
        is_plain = not is_sparse and is_beyond_doubt(rows, observed.bound)
        if rows > most or is_plain or self.series.whole is None:
            return self.normal(self._as_roots(observed) if is_sparse else observed)
        model = None
        if modelled is not None:
            model = np.concatenate([each for _, each in modelled.items]), observed.moments
        source = FreedmanLane(self.contrasts, parallel.generator(self.sampling.seed, 0, 1), model)
        process = observed.process / source.observed_scale
        if model is None and self.series.family.has_scale and rows <= MOST_SKEWED_ROWS:
            process = allowing_for_skew(process, *source.at(int(np.argmax(np.abs(process)))))
        return self._resampled("permutation", process, source)

    def _as_roots(self, observed: _Observed) -> _Observed:
        """With few events a score's tail is at worst Poisson's, for which u events beyond the m
        expected have the likelihood ratio 2 ((m + u) log(1 + u/m) − u).
        """
        contrasts, weights = self.contrasts, self.contrasts.sums.powers[0]
        m = np.maximum(np.minimum(weights[1:], weights[0] - weights[1:]), 1e-6)
        m /= 1 + contrasts.shape.bends  # A kink rests on the outer part of its side.
        size = np.abs(observed.process) + 1e-9
        u = size * np.sqrt(m)
        shrinkage = np.sqrt(2 * np.maximum((m + u) * np.log1p(u / m) - u, 0.0)) / size
        return self.observed(contrasts.scores() * shrinkage[contrasts.stop_of], observed.covariance)

    def untestable(self) -> Verdict:
        if not self.null.is_perfect:
            raise FitError(
                "The formula's own terms already fit any change of this shape. Remove those "
                "that code the threshold variable."
            )
        values = self.contrasts.grid.values
        return Verdict("none", 0.0, 1.0, lambda: [np.nan] * len(LEVELS), values, 0 * values)

    def standardised(
        self, scores: np.ndarray, variances: np.ndarray, across: np.ndarray | None
    ) -> np.ndarray:
        """Along the last axis. With two kinds of column, the length of the standardised pair."""
        usable = self.contrasts.informative & (variances > 0)
        sd = np.where(usable, np.sqrt(np.maximum(variances, 1e-300)), np.inf)
        z = scores / sd
        if across is None:
            return z
        (first, second), (sd_first, sd_second) = np.split(z, 2, axis=-1), np.split(sd, 2, axis=-1)
        correlation = across / sd_first / sd_second
        rest = 1 - correlation**2
        return np.sqrt(
            first**2 + (second - correlation * first) ** 2 / np.where(rest > 1e-8, rest, np.inf)
        )

    def moments(self, covariance: np.ndarray) -> ScoreMoments:
        pairs = np.diag(covariance, len(covariance) // 2) if self.kinds == 2 else None
        return np.diag(covariance), pairs

    def _under(self, variance: Variances | float) -> _Observed:
        """For independent rows of these variances."""
        return self.observed(self.contrasts.scores(), self.contrasts.covariance(variance))

    def observed(self, scores: np.ndarray, covariance: np.ndarray) -> _Observed:
        moments = self.moments(covariance)
        process = self.standardised(scores, *moments)
        tail = float(special.chdtrc(self.kinds, np.abs(process).max() ** 2))
        return _Observed(process, covariance, moments, max(process.size * tail, SMALLEST_P))

    def normal(self, observed: _Observed) -> Verdict:
        """The scores as the Gaussian process that they tend to."""
        process, covariance, moments, bound = observed
        statistic = float(np.abs(process).max())

        def sampled(draws: int) -> tuple[float, Callable[[], list[float]], int]:
            sd = np.sqrt(np.maximum(moments[0], 1e-300)) * self.contrasts.informative
            scale = np.divide(1, sd, out=np.zeros_like(sd), where=sd > 0)
            correlation = covariance * scale * scale[:, None] + 1e-6 * np.eye(len(sd))
            root = square_root(correlation) * sd

            def sample(rng: np.random.Generator, count: int) -> np.ndarray:
                scores = rng.standard_normal((count, len(sd))) @ root
                return np.abs(self.standardised(scores, *moments)).max(axis=1)

            return self.sampling.run(sample, statistic, batch_size(len(sd)), draws)

        if bound > 1 / (1 + (self.sampling.draws or 9_999)):
            return self._verdict("gaussian-process", process, *sampled(9_999))
        # Beyond what sampling could show, the bound says more, and costs nothing.
        return self._verdict("gaussian-process", process, bound, lambda: sampled(1_999)[1](), 0)

    def _resampled(
        self, method: str, process: np.ndarray, source: FreedmanLane | bootstrap.ScoreBootstrap
    ) -> Verdict:
        def sample(rng: np.random.Generator, count: int) -> np.ndarray:
            return np.abs(self.standardised(*source.scores(rng, count))).max(axis=1)

        with parallel.using(1 if self.series.observations < _WORTH_THREADS else None):
            found = self.sampling.run(sample, float(np.abs(process).max()), source.batch, 1_999)
        return self._verdict(method, process, *found)

    def _verdict(
        self,
        method: str,
        process: np.ndarray,
        p_value: float,
        critical: Callable[[], list[float]],
        draws: int,
    ) -> Verdict:
        signed = -process if self.kinds == 1 else process  # As U_n: positive if higher below.
        statistic = float(np.abs(process).max())
        return Verdict(
            method, statistic, p_value, critical, self.contrasts.grid.values, signed, draws
        )


def _squared_residuals(part: tuple[Rows, RowTerms]) -> tuple[Rows, np.ndarray]:
    return part[0], part[1].residual ** 2


def _weights(part: tuple[Rows, RowTerms]) -> tuple[Rows, np.ndarray]:
    return part[0], part[1].weight


def _moderated(rows: moderated.Variances) -> tuple[Rows, np.ndarray]:
    return rows.at.rows, rows.values


def _modelled(rows: moderated.Variances) -> tuple[Rows, np.ndarray]:
    return rows.at.rows, rows.modelled


def independent_test(null: Null, shape: Shape, sampling: Sampling) -> Verdict:
    if null.has_two_means and not shape.bends:
        if null.family.is_least_squares and null.fit.known is None:
            return two_means.continuous(null, sampling)
        is_binary = null.family.distribution.support == "successes" and null.fit.known == 1
        if is_binary and (null.series.outcome.trials == 1).all():
            return two_means.binary(null)
    return ScoreTest(null, shape, sampling).run()
