"""The largest score test, for any shape and any null model, and the choice of its calibration."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from flexlogit.engine import parallel
from flexlogit.engine.dispersion import estimate_dispersion
from flexlogit.errors import FitError
from flexlogit.methods.change import redrawing, two_means
from flexlogit.methods.change.bridge import SMALLEST_P
from flexlogit.methods.change.contrasts import Contrasts, Moments
from flexlogit.methods.change.null import Null
from flexlogit.methods.change.resampling import LEVELS, Sampling, Verdict, batch_size
from flexlogit.methods.change.series import Shape
from flexlogit.methods.change.shuffling import Shuffling

_MOST_PERMUTED = {"gaussian": 5_000, "binomial": 1_000, "poisson": 1_000}
# On this many rows, a normal p-value this small needs no shuffling to be believed.
_FEWEST_TRUSTED, _BEYOND_DOUBT = 500, 1e-6
_WORTH_THREADS = 400  # On fewer rows, threads mostly wait for the interpreter.


class _Observed(NamedTuple):
    process: np.ndarray
    covariance: np.ndarray  # Of the scores.
    moments: Moments
    bound: float  # Bonferroni's, on the p-value of a Gaussian process.


class ScoreTest:
    def __init__(self, null: Null, shape: Shape, sampling: Sampling) -> None:
        self.null, self.series, self.sampling = null, null.series, sampling
        self.contrasts = Contrasts(null, shape)
        self.kinds = shape.changes

    def run(self, dispersion: float | None) -> Verdict:
        """`dispersion` is the outcome's, if it is known."""
        null, series, name = self.null, self.series, self.series.family.name
        if not self.contrasts.informative.any() or (null.is_perfect and name == "gaussian"):
            return self._untestable()
        weight, is_sparse = null.terms.weight, self.contrasts.is_sparse
        if dispersion == 1:
            return self._drawn() if is_sparse else self._normal(self._observed(weight))
        if dispersion is not None:
            return self._normal(self._observed(dispersion * weight))
        if name == "gaussian":
            variance = null.residual**2
        else:
            family = series.family
            excess = estimate_dispersion(series.chunks, family, null.coefficients, null.inverse)
            if excess.is_evident:
                variance = weight * excess.factors(family, series.outcome, weight)
            elif is_sparse:  # Too few events to tell any excess.
                return self._drawn()
            else:
                variance = weight * excess.average
        observed, rows = self._observed(variance), series.observations
        is_large = rows > _MOST_PERMUTED["gaussian" if is_sparse else name]
        is_plain = rows >= _FEWEST_TRUSTED and not is_sparse and observed.bound < _BEYOND_DOUBT
        if is_large or is_plain:
            return self._normal(observed)
        model = None if name == "gaussian" else (variance, observed.moments)
        shuffling = Shuffling(self.contrasts, parallel.generator(self.sampling.seed, 0, 1), model)
        process = observed.process / shuffling.observed_scale
        return self._resampled("permutation", process, shuffling)

    def _untestable(self) -> Verdict:
        if not self.null.is_perfect:
            raise FitError(
                "The formula's own terms already fit any change of this shape. Remove those "
                "that code the threshold variable."
            )
        ends = self.contrasts.ends
        return Verdict("none", 0.0, 1.0, lambda: [np.nan] * len(LEVELS), ends, np.zeros(ends.size))

    def _standardised(
        self, scores: np.ndarray, variances: np.ndarray, across: np.ndarray | None
    ) -> np.ndarray:
        """Along the last axis. With two kinds of column, the length of the standardised pair."""
        usable = self.contrasts.informative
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

    def _observed(self, variance: np.ndarray) -> _Observed:
        covariance = self.contrasts.covariance(variance)
        pairs = np.diag(covariance, len(covariance) // 2) if self.kinds == 2 else None
        moments = np.diag(covariance), pairs
        process = self._standardised(self.contrasts.scores(), *moments)
        tail = float(special.chdtrc(self.kinds, np.abs(process).max() ** 2))
        return _Observed(process, covariance, moments, max(process.size * tail, SMALLEST_P))

    def _normal(self, observed: _Observed) -> Verdict:
        """The scores as the Gaussian process that they tend to."""
        process, covariance, moments, bound = observed
        statistic = float(np.abs(process).max())

        def sampled(draws: int) -> tuple[float, Callable[[], list[float]], int]:
            sd = np.sqrt(np.maximum(moments[0], 1e-300)) * self.contrasts.informative
            scale = np.divide(1, sd, out=np.zeros_like(sd), where=sd > 0)
            correlation = covariance * scale * scale[:, None] + 1e-6 * np.eye(len(sd))
            # Unlike eigenvectors, a Cholesky factor has no signs for rounding to flip.
            root = np.linalg.cholesky(correlation).T * sd

            def sample(rng: np.random.Generator, count: int) -> np.ndarray:
                scores = rng.standard_normal((count, len(sd))) @ root
                return np.abs(self._standardised(scores, *moments)).max(axis=1)

            return self.sampling.run(sample, statistic, batch_size(len(sd)), draws)

        if bound > 1 / (1 + (self.sampling.draws or 9_999)):
            return self._verdict("gaussian-process", process, *sampled(9_999))
        # Beyond what sampling could show, the bound says more, and costs nothing.
        return self._verdict("gaussian-process", process, bound, lambda: sampled(1_999)[1](), 0)

    def _drawn(self) -> Verdict:
        observed = self._observed(self.null.terms.weight)
        if not redrawing.is_affordable(self.contrasts):
            return self._normal(observed)
        return self._resampled("bootstrap", observed.process, redrawing.Redrawing(self.contrasts))

    def _resampled(
        self, method: str, process: np.ndarray, source: Shuffling | redrawing.Redrawing
    ) -> Verdict:
        def sample(rng: np.random.Generator, count: int) -> np.ndarray:
            return np.abs(self._standardised(*source.scores(rng, count))).max(axis=1)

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
        return Verdict(method, statistic, p_value, critical, self.contrasts.ends, signed, draws)


def default_test(null: Null, shape: Shape, sampling: Sampling, dispersion: float | None) -> Verdict:
    series = null.series
    if null.is_constant and not shape.bends:
        if series.family.name == "gaussian" and dispersion is None:
            return two_means.continuous(null, sampling)
        if (
            series.family.name == "binomial"
            and dispersion == 1
            and (series.outcome.trials == 1).all()
        ):
            return two_means.binary(null)
    return ScoreTest(null, shape, sampling).run(dispersion)
