"""The largest score test, for any shape and any null model, and the choice of its calibration."""

from collections.abc import Callable

import numpy as np
from scipy import special

from flexlogit.engine.dispersion import estimate_dispersion
from flexlogit.errors import FitError
from flexlogit.methods.change import redrawing, two_means
from flexlogit.methods.change.bridge import SMALLEST_P
from flexlogit.methods.change.contrasts import Contrasts
from flexlogit.methods.change.null import Null
from flexlogit.methods.change.resampling import LEVELS, Sampling, Verdict, spelled_out
from flexlogit.methods.change.series import Shape
from flexlogit.methods.change.spread import spreads

_MOST_PERMUTED = {"gaussian": 5_000, "binomial": 1_000, "poisson": 1_000}
# On this many rows, a normal p-value this small needs no shuffling to be believed.
_FEWEST_TRUSTED, _BEYOND_DOUBT = 500, 1e-6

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
                    "The formula's own terms already fit any change of this shape. Remove those "
                    "that code the threshold variable."
                )
            ends = self.contrasts.ends
            return Verdict(
                "none", 0.0, 1.0, lambda: [np.nan] * len(LEVELS), ends, np.zeros(ends.size)
            )
        weight = null.terms.weight
        is_sparse = self.contrasts.is_sparse
        if dispersion is not None:
            variance = weight if dispersion == 1 else dispersion * weight
            return self._drawn() if is_sparse and dispersion == 1 else self._normal(variance)
        is_small = series.observations <= _MOST_PERMUTED["gaussian" if is_sparse else name]
        variance = null.residual**2
        if name != "gaussian":
            excess = estimate_dispersion(
                series.chunks, series.family, null.coefficients, null.inverse
            )
            if is_sparse and not excess.is_evident:  # Too few events to tell any excess.
                return self._drawn()
            factors = (
                excess.factors(series.family, series.outcome, weight)
                if excess.is_evident
                else excess.average
            )
            variance = weight * factors
        if not is_small:
            return self._normal(variance)
        if (
            series.observations >= _FEWEST_TRUSTED
            and not is_sparse
            and self._bound(variance)[1] < _BEYOND_DOUBT
        ):
            return self._normal(variance)
        return self._permuted(None if name == "gaussian" else variance)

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

    def _moments(self, covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        return np.diag(covariance), np.diag(
            covariance, len(covariance) // 2
        ) if self.kinds == 2 else None

    def _row_moments(
        self, columns: np.ndarray
    ) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray | None]]:
        """From rows' variances to the scores' variances, and the covariances within pairs."""
        squares = (columns**2).T
        pairs = np.multiply(*np.split(columns, 2)).T if self.kinds == 2 else None
        return lambda variance: (variance @ squares, None if pairs is None else variance @ pairs)

    def _verdict(
        self, method: str, process: np.ndarray, sample: Sampler, rows: int, draws: int
    ) -> Verdict:
        statistic = float(np.abs(process).max())
        p_value, critical, made = self.sampling.run(sample, statistic, rows, draws)
        return Verdict(
            method, statistic, p_value, critical, self.contrasts.ends, self._signed(process), made
        )

    def _bound(self, variance: np.ndarray) -> tuple[np.ndarray, float, np.ndarray]:
        """The process, Bonferroni's bound on its p-value if it is Gaussian, and its covariance."""
        covariance = self.contrasts.covariance(variance)
        process = self._standardised(self.contrasts.scores(), *self._moments(covariance))
        tail = float(special.chdtrc(self.kinds, np.abs(process).max() ** 2))
        return process, max(process.size * tail, SMALLEST_P), covariance

    def _normal(self, variance: np.ndarray) -> Verdict:
        """The scores as the Gaussian process that they tend to."""
        process, bound, covariance = self._bound(variance)
        moments = self._moments(covariance)
        sd = np.sqrt(np.maximum(moments[0], 1e-300)) * self.contrasts.informative
        scale = np.divide(1, sd, out=np.zeros_like(sd), where=sd > 0)
        # Unlike eigenvectors, a Cholesky factor has no signs for rounding to flip.
        root = (
            np.linalg.cholesky(covariance * scale * scale[:, None] + 1e-6 * np.eye(len(sd))).T * sd
        )

        def sample(rng: np.random.Generator, count: int) -> np.ndarray:
            return np.abs(
                self._standardised(rng.standard_normal((count, len(sd))) @ root, *moments)
            ).max(axis=1)

        def sampled(draws: int) -> Verdict:
            return self._verdict("gaussian-process", process, sample, len(sd), draws)

        if bound > 1 / (1 + (self.sampling.draws or 9_999)):
            return sampled(9_999)
        # Beyond what sampling could show, the bound says more, and costs nothing.
        statistic, ends = float(np.abs(process).max()), self.contrasts.ends
        return Verdict(
            "gaussian-process",
            statistic,
            bound,
            lambda: sampled(1_999).critical_values(),
            ends,
            self._signed(process),
        )

    def _signed(self, process: np.ndarray) -> np.ndarray:
        """Positive where the lower side is higher, as U_n is."""
        return -process if self.kinds == 1 else process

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

        process = self._bound(weight)[0]
        return self._verdict("bootstrap", process, sample, 4 * len(drawn), 1_999)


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
