"""The largest score test, for any shape and any null model, and the choice of its calibration."""

from collections.abc import Callable

import numpy as np
from scipy import special

from flexlogit.engine.dispersion import estimate_dispersion
from flexlogit.errors import FitError
from flexlogit.methods.change import redrawing, two_means
from flexlogit.methods.change.contrasts import Contrasts
from flexlogit.methods.change.null import Null
from flexlogit.methods.change.resampling import LEVELS, Sampling, Verdict, spelled_out
from flexlogit.methods.change.series import Shape
from flexlogit.methods.change.spread import spreads

_MOST_PERMUTED = {"gaussian": 5_000, "binomial": 1_000, "poisson": 1_000}

Sampler = Callable[[np.random.Generator, int], np.ndarray]


class ScoreTest:
    def __init__(self, null: Null, shape: Shape, sampling: Sampling) -> None:
        self.null, self.series, self.sampling = null, null.series, sampling
        self.contrasts = Contrasts(null, shape)
        self.kinds = shape.changes

    def run(self, dispersion: float | None) -> Verdict:
        """`dispersion` is the outcome's, if it is known."""
        null, series, name = self.null, self.series, self.series.family.name
        if not self.contrasts.informative.any() or (null.is_perfect and name == "gaussian"):
            if not null.is_perfect:
                raise FitError(
                    "The formula's own terms already fit any change of this shape. Remove those that "
                    "code the threshold variable."
                )
            ends = self.contrasts.ends
            return Verdict("none", 0.0, 1.0, lambda: [np.nan] * len(LEVELS), ends, np.zeros(ends.size))
        weight = null.terms.weight
        is_sparse = self.contrasts.is_sparse
        if dispersion is not None:
            variance = weight if dispersion == 1 else dispersion * weight
            return self._drawn() if is_sparse and dispersion == 1 else self._normal(variance)
        is_small = series.observations <= _MOST_PERMUTED["gaussian" if is_sparse else name]
        if name == "gaussian":
            return self._permuted(None) if is_small else self._normal(null.residual**2)
        excess = estimate_dispersion(series.chunks, series.family, null.coefficients, null.inverse)
        if not excess.is_evident:
            if is_sparse:  # Too few events to tell their spread from the family's own.
                return self._drawn()
            variance = weight
        else:
            variance = weight * excess.factors(series.family, series.outcome, weight)
        if is_small:
            return self._permuted(variance)
        return self._normal(variance if excess.is_evident else weight * excess.average)

    def _standardised(self, scores: np.ndarray, variances: np.ndarray, across: np.ndarray | None) -> np.ndarray:
        """Along the last axis. With two kinds of column, the length of the standardised pair."""
        usable = self.contrasts.informative
        sd = np.where(usable, np.sqrt(np.maximum(variances, 1e-300)), np.inf)
        z = scores / sd
        if across is None:
            return z
        (first, second), (sd_first, sd_second) = np.split(z, 2, axis=-1), np.split(sd, 2, axis=-1)
        correlation = across / sd_first / sd_second
        rest = 1 - correlation**2
        return np.sqrt(first**2 + (second - correlation * first) ** 2 / np.where(rest > 1e-8, rest, np.inf))

    def _moments(self, covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        return np.diag(covariance), np.diag(covariance, len(covariance) // 2) if self.kinds == 2 else None

    def _row_moments(self, columns: np.ndarray) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray | None]]:
        """From rows' variances to the scores' variances, and the covariances within pairs."""
        squares = (columns**2).T
        pairs = np.multiply(*np.split(columns, 2)).T if self.kinds == 2 else None
        return lambda variance: (variance @ squares, None if pairs is None else variance @ pairs)

    def _verdict(self, method: str, process: np.ndarray, sample: Sampler, rows: int, draws: int) -> Verdict:
        statistic = float(np.abs(process).max())
        p_value, critical, made = self.sampling.run(sample, statistic, rows, draws)
        sign = -1 if self.kinds == 1 else 1  # Positive where the lower side is higher, as U_n is.
        return Verdict(method, statistic, p_value, critical, self.contrasts.ends, sign * process, made)

    def _normal(self, variance: np.ndarray) -> Verdict:
        """The scores as the Gaussian process that they tend to."""
        covariance = self.contrasts.covariance(variance)
        moments = self._moments(covariance)
        process = self._standardised(self.contrasts.scores(), *moments)
        sd = np.sqrt(np.maximum(moments[0], 1e-300)) * self.contrasts.informative
        scale = np.divide(1, sd, out=np.zeros_like(sd), where=sd > 0)
        # Unlike eigenvectors, a Cholesky factor has no signs for rounding to flip.
        correlation = covariance * scale * scale[:, None]
        root = np.linalg.cholesky(correlation + 1e-6 * np.eye(len(sd))).T * sd

        def sample(rng: np.random.Generator, count: int) -> np.ndarray:
            return np.abs(self._standardised(rng.standard_normal((count, len(sd))) @ root, *moments)).max(axis=1)

        statistic = float(np.abs(process).max())
        bound = max(process.size * float(special.chdtrc(self.kinds, statistic**2)), 1e-300)
        if bound > 1 / (1 + (self.sampling.draws or 9_999)):
            return self._verdict("gaussian-process", process, sample, len(sd), 9_999)
        # Beyond what sampling could show, Bonferroni's bound says more, and costs nothing.
        sampled = lambda: self._verdict("", process, sample, len(sd), 1_999).critical_values()  # noqa: E731
        sign = -1 if self.kinds == 1 else 1
        return Verdict("gaussian-process", statistic, bound, sampled, self.contrasts.ends, sign * process)

    def _permuted(self, variance: np.ndarray | None) -> Verdict:
        """Freedman and Lane's shuffle of the null residuals, each kept at its row's own spread.

        Without a model of the `variance`, each score is studentised by the residuals themselves.
        """
        null = self.null
        rows = spelled_out(self.series, null.residual, null.eta, null.terms.weight)
        x = self.contrasts.null_columns(rows)
        columns = self.contrasts.raw_columns(rows) - self.contrasts.projection @ x
        residual, moments = null.residual[rows], self._row_moments(columns)
        fitted = null.inverse @ x * null.terms.weight[rows]
        if variance is None:
            spread = spreads(residual, self.contrasts.below.astype(np.int64))
        else:
            spread = np.sqrt(variance[rows])
            modelled = moments(spread**2)
        standard = residual / spread - np.mean(residual / spread)

        def process(errors: np.ndarray) -> np.ndarray:
            if variance is None:
                return self._standardised(errors @ columns.T, *moments(errors**2))
            scale = np.sqrt(np.mean((errors / spread) ** 2, axis=-1, keepdims=True))
            return self._standardised(errors @ columns.T, *modelled) / np.maximum(scale, 1e-300)

        def sample(rng: np.random.Generator, count: int) -> np.ndarray:
            errors = rng.permuted(np.broadcast_to(standard, (count, rows.size)), axis=1) * spread
            errors -= errors @ x.T @ fitted
            return np.abs(process(errors)).max(axis=1)

        return self._verdict("permutation", process(residual), sample, rows.size, 1_999)

    def _drawn(self) -> Verdict:
        weight = self.null.terms.weight
        if not redrawing.is_affordable(self.contrasts):
            return self._normal(weight)
        drawn = redrawing.Redrawing(self.contrasts)

        def sample(rng: np.random.Generator, count: int) -> np.ndarray:
            return np.abs(self._standardised(*drawn.scores(rng, count))).max(axis=1)

        process = self._standardised(self.contrasts.scores(), *self._moments(self.contrasts.covariance(weight)))
        return self._verdict("bootstrap", process, sample, 4 * len(drawn), 1_999)


def default_test(null: Null, shape: Shape, sampling: Sampling, dispersion: float | None) -> Verdict:
    series = null.series
    if null.is_constant and not shape.bends:
        if series.family.name == "gaussian" and dispersion is None:
            return two_means.continuous(null, sampling)
        if series.family.name == "binomial" and dispersion == 1 and (series.outcome.trials == 1).all():
            return two_means.binary(null)
    return ScoreTest(null, shape, sampling).run(dispersion)
