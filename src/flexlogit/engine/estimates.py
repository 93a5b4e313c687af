"""Estimates with their covariance."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from flexlogit.engine import separation
from flexlogit.engine.matrix import Matrix
from flexlogit.errors import require


@dataclass(frozen=True)
class Estimates:
    values: np.ndarray
    covariance: np.ndarray
    diverging: np.ndarray  # Directions, in columns, that have no finite estimate.
    residual_df: float = np.inf  # Degrees of freedom of the t distribution.

    def __post_init__(self) -> None:
        size = self.values.size
        fitting = self.values.ndim == 1 and self.covariance.shape == (size, size)
        require(
            fitting and self.diverging.ndim == 2 and len(self.diverging) == size,
            "arrays differ in size",
        )
        require(
            self.diverging.shape[1] <= size and self.residual_df > 0,
            "impossible degrees of freedom",
        )

    def multiplier(self, level: float) -> float:
        tail = (1 + level) / 2
        return float(
            special.ndtri(tail)
            if np.isinf(self.residual_df)
            else special.stdtrit(self.residual_df, tail)
        )

    def two_sided(self, z: np.ndarray) -> np.ndarray:
        df = self.residual_df
        return 2 * (special.ndtr(-np.abs(z)) if np.isinf(df) else special.stdtr(df, -np.abs(z)))

    def is_unbounded(self, contrasts: np.ndarray) -> np.ndarray:
        return separation.unbounded(contrasts, self.diverging)

    def std_errors(self, contrasts: np.ndarray) -> np.ndarray:
        variances = np.einsum("ij,ij->i", contrasts @ self.covariance, contrasts)
        return np.where(self.is_unbounded(contrasts), np.nan, np.sqrt(np.maximum(variances, 0.0)))

    def row_errors(self, matrix: Matrix) -> np.ndarray:
        """The same for the rows of a model matrix, without writing it out."""
        errors = np.sqrt(matrix.variances(self.covariance))
        for direction in self.diverging.T:
            errors[np.abs(matrix.times(direction)) > 1e-6 * np.abs(direction).max()] = np.nan
        return errors
