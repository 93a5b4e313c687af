"""Restricted maximum likelihood for one term's smoothing, the others being held.

With everything else profiled out, the working model of a term is a set of independent scores
z_i with variance 1 + mu_i / lambda. The criterion is then cheap enough to search globally.
"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

_GRID_STEP = 0.5  # In log lambda.
_STRAIGHT = 16.0  # This far past the largest eigenvalue, in logs, the penalised part is gone.
_ROUGHEST = 40.0
_NEARBY = np.linspace(-_GRID_STEP, _GRID_STEP, 33)


@dataclass(frozen=True)
class Spectrum:
    values: np.ndarray  # mu, falling.
    vectors: np.ndarray  # In columns, scaled to turn adjusted scores into z.

    @classmethod
    def of(cls, information: np.ndarray, reference: float) -> Spectrum:
        """Directions far weaker than `reference` are rounding error, and are left out."""
        values, vectors = linalg.lapack.dsyevd(information, lower=True)[:2]
        kept = values > max(1e-15 * values[-1], 1e-16 * reference, 1e-250)
        falling = slice(None, -1 - np.count_nonzero(kept), -1)
        return cls(values[falling], vectors[:, falling] / np.sqrt(values[falling]))

    def whitened(self, variance: np.ndarray) -> Spectrum:
        """For scores that have this variance, and not the information's.

        With D the variance of z, this solves diag(mu) v = mu' D v, so the new z are independent.
        """
        noise = self.vectors.T @ variance @ self.vectors
        noise.flat[:: len(noise) + 1] = np.abs(np.diag(noise)) + 1e-6 * np.median(np.diag(noise))
        values, vectors = np.linalg.eigh(noise)
        root = vectors / np.sqrt(np.maximum(values, 1e-10 * values[-1] + 1e-290))
        turned, values, _ = np.linalg.svd(root.T * np.sqrt(self.values))
        return Spectrum(np.maximum(values, 1e-9 * values[0]) ** 2, self.vectors @ root @ turned)

    def design_effect(self, variance: np.ndarray, penalty: float) -> float:
        """The variance of z, averaged over the directions that the penalty half shrinks."""
        shares = self.values / (self.values + penalty)
        weights = shares * (penalty / (self.values + penalty)) + 1e-300
        variances = np.einsum("ij,ij->j", variance @ self.vectors, self.vectors)
        # Rounding can leave a faint direction's variance negative, and is then a guide to its size.
        return max(float(weights @ np.abs(variances) / weights.sum()), 1e-290)

    def grid(self, step: float = _GRID_STEP) -> np.ndarray:
        """Values of log lambda from a straight line to nearly no smoothing."""
        top = np.log(self.values[0])
        return np.arange(top + _STRAIGHT, max(np.log(self.values[-1]) - 14, top - _ROUGHEST), -step)

    def evidence(self, squares: np.ndarray, log_penalties: np.ndarray) -> np.ndarray:
        """Twice the restricted log-likelihood, over its value with no penalised part."""
        ratios = np.exp(-log_penalties)[:, None] * self.values
        return (ratios / (1 + ratios)) @ squares - np.log1p(ratios).sum(axis=1)

    def freedom(self, log_penalties: np.ndarray) -> np.ndarray:
        return (1 / (1 + np.exp(log_penalties)[:, None] / self.values)).sum(axis=1)

    def leaving(self, df: float) -> float:
        """The log lambda that leaves so many degrees of freedom, or as near as can be."""
        grid, wanted = self.grid(), np.log(max(df, 1e-300))
        best = np.interp(wanted, np.log(self.freedom(grid)), grid)
        grid = best - _NEARBY
        return float(np.interp(wanted, np.log(self.freedom(grid)), grid)) if df > 1e-6 else best

    def best(self, squares: np.ndarray) -> float:
        """The log lambda of most evidence."""
        grid = self.grid()
        best = grid[np.argmax(self.evidence(squares, grid))]
        if best > np.log(self.values[0]) + _STRAIGHT - 2:
            return float(best)
        heights = self.evidence(squares, best + _NEARBY)
        top = min(max(int(np.argmax(heights)), 1), _NEARBY.size - 2)
        before, peak, after = heights[top - 1 : top + 2]
        bend = 2 * peak - before - after
        vertex = min(max((after - before) / (2 * bend), -1), 1) if bend > 0 else 0.0
        return float(best + _NEARBY[top] + vertex * (_NEARBY[1] - _NEARBY[0]))
