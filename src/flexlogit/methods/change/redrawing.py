"""The parametric bootstrap for scores: outcomes drawn from the null fit, and the null refitted."""

import numpy as np

from flexlogit.engine import newton
from flexlogit.engine.families import Outcome
from flexlogit.engine.glm import Likelihood
from flexlogit.methods.change.contrasts import Contrasts
from flexlogit.methods.change.resampling import spelled_out

_MOST_ROWS = 1_500
_STAND_INS = 320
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
            self.start = likelihood.climb(null.flat, firth=True, tolerance=1e-12).points[0]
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
        self.products = (self.x[:, None] * self.x).reshape(-1, rows.size).T

    def __len__(self) -> int:
        return self.x.shape[1]

    def scores(
        self, rng: np.random.Generator, count: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """For each draw: the scores, their variances, and the covariances within pairs."""
        y, x, width = self._outcomes(rng, count), self.x, len(self.x)

        def rows(points: np.ndarray, runs: np.ndarray) -> list[np.ndarray]:
            eta = points @ x + self.offset
            outcome = Outcome.of(y[runs].ravel(), trials=np.tile(self.trials, len(runs)))
            return [each.reshape(eta.shape) for each in self.family.rows(eta.ravel(), outcome)]

        def objective(points: np.ndarray, runs: np.ndarray) -> newton.Evaluation:
            loglik, residual, weight = rows(points, runs)
            information = (weight @ self.products).reshape(-1, width, width)
            return newton.Evaluation(loglik.sum(axis=1), residual @ x.T, information, information)

        ascent = newton.maximize(
            objective, np.tile(self.start, (count, 1)), tolerance=1e-4, max_steps=25
        )
        _, residual, weight = rows(ascent.points, np.arange(count))
        information = ascent.reached.information
        ridge = np.eye(width) * (1e-9 + 1e-11 * information)
        whitening = np.linalg.inv(np.linalg.cholesky(information + ridge))
        across = whitening @ (weight @ (x[:, None] * self.raw).reshape(-1, len(self)).T).reshape(
            count, width, -1
        )
        variances = weight @ (self.raw**2).T - (across**2).sum(axis=1)
        variances[variances < 1e-7] = np.inf
        left = (whitening @ ascent.reached.gradient[..., None] * across).sum(axis=1)
        pairs = None
        if self.contrasts.shape.changes == 2:
            pairs = weight @ np.multiply(*np.split(self.raw, 2)).T - np.multiply(
                *np.split(across, 2, axis=2)
            ).sum(axis=1)
        return residual @ self.raw.T - left, variances, pairs

    def _outcomes(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """With the observed number of events, on which the test is best made conditional."""
        eta, outcome = self.start @ self.x + self.offset, self.contrasts.series.outcome
        events = round(float(np.sum(outcome.counts * outcome.y)))
        if self.family.name == "poisson":
            mean = self.family.mean(eta)
            return rng.multinomial(events, mean / mean.sum(), count).astype(float)
        if (self.trials == 1).all() and len(self) == self.contrasts.series.observations:
            # Pareto sampling (Rosén, 1997): the rows of highest latent score have the events.
            latent = eta + rng.logistic(size=(count, len(self)))
            return (latent >= np.partition(latent, -events, axis=1)[:, -events, None]).astype(float)
        return self.family.draw(rng, np.broadcast_to(eta, (count, len(self))), self.trials, eta)
