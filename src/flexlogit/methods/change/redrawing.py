"""The parametric bootstrap for scores: outcomes drawn from the null fit, and the null refitted."""

import numpy as np

from flexlogit.engine.families import Outcome, packed
from flexlogit.engine.glm import Likelihood, flat_start
from flexlogit.engine.newton import Evaluation, maximize
from flexlogit.methods.change.contrasts import Contrasts, Scores
from flexlogit.methods.change.resampling import batch_size, spelled_out

_MOST_ROWS = 1_500
_STAND_INS = 320
_CLOSE = 0.02  # A squared step, in standard errors.
_MOST_WORK = 2e6  # Rows times columns squared, in one Newton step of one draw.


def is_affordable(contrasts: Contrasts) -> bool:
    series = contrasts.series
    return min(series.observations, _MOST_ROWS) * series.width**2 <= _MOST_WORK


class Redrawing:
    def __init__(self, contrasts: Contrasts) -> None:
        null, series = contrasts.null, contrasts.series
        self.contrasts, self.family, self.start = contrasts, series.family, null.coefficients
        if not null.is_constant:
            # With few events the maximum overfits, and draws from it are too predictable.
            likelihood = Likelihood(series.chunks, series.family)
            flat = flat_start(series.chunks, series.family, null.names, series.width)
            self.start = likelihood.climb(flat, firth=True, tolerance=1e-12).points[0]
        weight = null.terms.weight
        if series.observations <= _MOST_ROWS:
            rows, copies = spelled_out(series, null.eta, weight), np.ones(1)
        else:  # Events are rare, so a few rows can each stand for many.
            order = np.lexsort((np.round(null.eta, 9), series.z))
            cumulative = np.cumsum((weight * series.outcome.counts)[order])
            share = cumulative[-1] / _STAND_INS
            rows = order[np.searchsorted(cumulative, (np.arange(_STAND_INS) + 0.5) * share)]
            copies = np.maximum(np.round(share / weight[rows]), 1)
        is_poisson = self.family.name == "poisson"
        self.trials = series.outcome.trials[rows] * (1 if is_poisson else copies)
        self.offset = series.outcome.offset[rows] + (np.log(copies) if is_poisson else 0)
        self.x, self.raw = contrasts.null_columns(rows), contrasts.raw_columns(rows)
        self.batch = batch_size(4 * rows.size)
        self._products = _all_products(self.x, self.x)
        self._across = _all_products(self.x, self.raw)
        self._own = (self.raw**2).T
        self._pairs = None
        if contrasts.shape.changes == 2:
            self._pairs = np.multiply(*np.split(self.raw, 2)).T
        self._tiled_trials = np.tile(self.trials, self.batch)

    def scores(self, rng: np.random.Generator, count: int) -> Scores:
        """Those of each draw, at its own fit of the null."""
        y, x, width = self._outcomes(rng, count), self.x, len(self.x)

        def rows(points: np.ndarray, outcomes: np.ndarray) -> list[np.ndarray]:
            eta = points @ x
            eta += self.offset
            outcome = Outcome.of(outcomes.ravel(), trials=self._tiled_trials[: eta.size])
            return [each.reshape(eta.shape) for each in self.family.rows(eta.ravel(), outcome)]

        def summed(loglik: np.ndarray, residual: np.ndarray, weight: np.ndarray) -> Evaluation:
            information = (weight @ self._products).reshape(-1, width, width)
            return Evaluation(loglik.sum(axis=1), residual @ x.T, information, information)

        def objective(points: np.ndarray, runs: np.ndarray) -> Evaluation:
            return summed(*rows(points, y if runs.size == count else y[runs]))

        starts = np.tile(self.start, (count, 1))
        ascent = maximize(objective, starts, tolerance=_CLOSE, max_steps=25)
        # The pending step squares the remaining error, and `left` takes out most of that.
        loglik, residual, weight = rows(ascent.points + ascent.steps * ascent.converged[:, None], y)
        _, gradient, information, _ = summed(loglik, residual, weight)
        ridge = np.eye(width) * (1e-9 + 1e-11 * information)
        whitening = np.linalg.inv(np.linalg.cholesky(information + ridge))
        across = whitening @ (weight @ self._across).reshape(count, width, -1)
        variances = weight @ self._own - _summed_products(across, across)
        variances[variances < 1e-7] = np.inf
        left = (np.swapaxes(whitening @ gradient[..., None], 1, 2) @ across)[:, 0]
        pairs = None
        if self._pairs is not None:
            pairs = weight @ self._pairs - _summed_products(*np.split(across, 2, axis=2))
        return residual @ self.raw.T - left, variances, pairs

    def _outcomes(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """With the observed number of events, on which the test is best made conditional."""
        series, eta = self.contrasts.series, self.start @ self.x + self.offset
        events = round(float(np.sum(series.outcome.counts * series.outcome.y)))
        mean = self.family.mean(eta)
        if self.family.name == "poisson":
            return rng.multinomial(events, mean / mean.sum(), count).astype(float)
        if (self.trials == 1).all() and eta.size == series.observations:
            # Pareto sampling (Rosén, 1997): the rows of highest latent score have the events.
            latent = eta + rng.logistic(size=(count, eta.size))
            return (latent >= np.partition(latent, -events, axis=1)[:, -events, None]).astype(float)
        # Row by row, since the generator sets itself up anew whenever the parameters change.
        trials = self.trials.astype(np.int64)[:, None]
        return packed(rng.binomial(trials, mean[:, None], (eta.size, count)).T)


def _all_products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Of shape (rows, pairs of columns)."""
    return (left[:, None] * right).reshape(-1, left.shape[1]).T


def _summed_products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("dck,dck->dk", left, right)
