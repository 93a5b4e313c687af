"""Estimates with their covariance, and the tables made from them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from flexlogit.engine import separation
from flexlogit.engine.families import Family
from flexlogit.engine.matrix import Matrix
from flexlogit.results.codec import require

COLUMNS = ["estimate", "std_error", "ci_low", "ci_high", "p_value"]
_HEADER = pd.Index(COLUMNS)  # Building an index of text costs as much as a small table's numbers.


@dataclass(frozen=True)
class Estimates:
    values: np.ndarray
    covariance: np.ndarray
    diverging: np.ndarray  # Directions, in columns, that have no finite estimate.
    spare: float = np.inf  # Degrees of freedom of the t distribution.

    def __post_init__(self) -> None:
        size = self.values.size
        fitting = self.values.ndim == 1 and self.covariance.shape == (size, size)
        require(
            fitting and self.diverging.ndim == 2 and len(self.diverging) == size,
            "arrays differ in size",
        )
        require(self.diverging.shape[1] <= size and self.spare > 0, "impossible degrees of freedom")

    def multiplier(self, level: float) -> float:
        tail = (1 + level) / 2
        return float(
            special.ndtri(tail) if np.isinf(self.spare) else special.stdtrit(self.spare, tail)
        )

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

    def table(self, contrasts: np.ndarray, index: pd.Index, level: float) -> pd.DataFrame:
        """A separated contrast is infinite, and gets no Wald figures."""
        estimate, error = contrasts @ self.values, self.std_errors(contrasts)
        estimate = np.where(self.is_unbounded(contrasts), np.copysign(np.inf, estimate), estimate)
        with np.errstate(divide="ignore", invalid="ignore"):
            z = -np.abs(estimate / error)
        p_value = 2 * (special.ndtr(z) if np.isinf(self.spare) else special.stdtr(self.spare, z))
        margin = self.multiplier(level) * error
        cells = np.column_stack([estimate, error, estimate - margin, estimate + margin, p_value])
        return pd.DataFrame(cells, index, _HEADER.view(), copy=False)


def as_ratios(table: pd.DataFrame) -> pd.DataFrame:
    ratios = table.drop(columns="std_error")
    with np.errstate(over="ignore"):
        ratios[["estimate", "ci_low", "ci_high"]] = np.exp(
            ratios[["estimate", "ci_low", "ci_high"]]
        )
    return ratios


def for_display(table: pd.DataFrame, family: Family, is_level: np.ndarray) -> pd.DataFrame:
    """Ratios with their intervals, for families that have them. A level has no ratio."""
    if family.ratio_name is None:
        return table
    ratios = (
        as_ratios(table).drop(columns="p_value").rename(columns={"estimate": family.ratio_name})
    )
    ratios.loc[is_level | ~np.isfinite(table["estimate"].to_numpy())] = np.nan
    return pd.concat([table[["estimate", "std_error"]], ratios, table["p_value"]], axis=1)


def interval_columns(
    eta: np.ndarray, error: np.ndarray, multiplier: float, family: Family | None
) -> dict[str, np.ndarray]:
    """On the link scale, or given a family on the response's."""
    low, high = eta - multiplier * error, eta + multiplier * error
    if family is not None:
        eta, low, high = family.mean(eta), family.mean(low), family.mean(high)
        error = error * family.unit_variance(eta)
    return dict(zip(COLUMNS, (eta, error, low, high), strict=False))
