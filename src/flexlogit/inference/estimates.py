"""Estimates with their covariance."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from flexlogit.engine.algebra import symmetric
from flexlogit.engine.matrix import Matrix
from flexlogit.errors import require
from flexlogit.fitting import separation


@dataclass(frozen=True)
class Estimates:
    values: np.ndarray
    covariance: np.ndarray
    diverging: np.ndarray  # Directions, in columns, that have no finite estimate.
    residual_df: float = np.inf  # Degrees of freedom of the t distribution.
    own_df: np.ndarray | None = None  # Each value's, if few rows decide the variance of some.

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
        if self.own_df is not None:
            require(self.own_df.shape == (size,), "arrays differ in size")
            require((self.own_df > 0).all(), "impossible degrees of freedom")

    def mapped(self, change: np.ndarray, shift: np.ndarray, variance: np.ndarray) -> Estimates:
        """Of change @ values + shift, with an independent `variance` added."""
        own_df = self.own_df
        if own_df is not None:
            own_df = np.minimum(self.df(change), max(self.residual_df, own_df.max()))
        covariance = symmetric(change @ self.covariance @ change.T + variance)
        values, diverging = change @ self.values + shift, change @ self.diverging
        return Estimates(values, covariance, diverging, self.residual_df, own_df)

    def df(self, contrasts: np.ndarray) -> np.ndarray | float:
        """Of each contrast: the harmonic mean of its values' own, by their share of variance."""
        if self.own_df is None:
            return self.residual_df
        shares = contrasts**2 * np.diag(self.covariance) + 1e-300
        return shares.sum(axis=1) / (shares @ (1 / self.own_df))

    def multiplier(self, level: float, contrasts: np.ndarray | None = None) -> Any:
        df, tail = self.residual_df if contrasts is None else self.df(contrasts), (1 + level) / 2
        return special.ndtri(tail) if np.isinf(self.residual_df) else special.stdtrit(df, tail)

    def quantile(self, p_values: np.ndarray, contrasts: np.ndarray) -> np.ndarray:
        """The size of z that has each two-sided p-value."""
        if np.isinf(self.residual_df):
            return -special.ndtri(p_values / 2)
        return -special.stdtrit(self.df(contrasts), p_values / 2)

    def two_sided(self, z: np.ndarray, contrasts: np.ndarray) -> np.ndarray:
        if np.isinf(self.residual_df):
            return 2 * special.ndtr(-np.abs(z))
        return 2 * special.stdtr(self.df(contrasts), -np.abs(z))

    def is_unbounded(self, contrasts: np.ndarray) -> np.ndarray:
        return separation.unbounded(contrasts, self.diverging)

    def std_errors(self, contrasts: np.ndarray) -> np.ndarray:
        variances = np.einsum("ij,ij->i", contrasts @ self.covariance, contrasts)
        return np.where(self.is_unbounded(contrasts), np.nan, np.sqrt(np.maximum(variances, 0.0)))

    def row_errors(self, matrix: Matrix, extra: np.ndarray) -> np.ndarray:
        """The same for the rows of a model matrix, without writing it out.

        `extra` holds any further columns, for the last of the values.
        """
        variances = matrix.variances(self.covariance)
        for own, covariances in zip(extra, self.covariance[-len(extra) :], strict=False):
            variances += own * (2 * matrix.times(covariances) + covariances[-len(extra) :] @ extra)
        errors = np.sqrt(np.maximum(variances, 0.0))
        for direction in self.diverging.T:
            errors[np.abs(matrix.times(direction)) > 1e-6 * np.abs(direction).max()] = np.nan
        return errors
