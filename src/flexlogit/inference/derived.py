"""Figures that are functions of a model's estimates, with their variance by the delta method."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from flexlogit.engine.algebra import first_dependent
from flexlogit.inference.estimates import Estimates

_MOST_DF = 1e10  # Where t is normal to ten digits.


class JointTest(NamedTuple):
    statistic: float  # Wald's chi-square.
    df: float
    df_residual: float
    p_value: float


@dataclass(frozen=True)
class Derived:
    """The covariance is Σ G V G′ over the `parts`, and is written out only for a few figures."""

    values: np.ndarray
    parts: tuple[tuple[np.ndarray, np.ndarray], ...]
    sources: tuple[Estimates, ...]  # One, or one for each imputation. Their spread is a last part.

    @classmethod
    def of(
        cls, estimates: Estimates, gradients: np.ndarray, values: np.ndarray | None = None
    ) -> Self:
        values = gradients @ estimates.values if values is None else values
        return cls(values, ((gradients, estimates.covariance),), (estimates,))

    @classmethod
    def pooled(cls, each: Sequence[Self]) -> Self:
        """Rubin's rules: the mean, with the variance W + (1 + 1/m) B."""
        if (count := len(each)) == 1:
            return each[0]
        values = np.array([one.values for one in each])
        mean = values.mean(axis=0)
        within = [(one.parts[0][0], one.parts[0][1] / count) for one in each]
        between = (values - mean).T, np.eye(count) * (1 + 1 / count) / (count - 1)
        return cls(mean, (*within, between), tuple(one.sources[0] for one in each))

    def __getitem__(self, rows: slice | np.ndarray | list[int]) -> Self:
        parts = tuple((gradients[rows], own) for gradients, own in self.parts)
        return replace(self, values=self.values[rows], parts=parts)

    def mapped(self, contrasts: np.ndarray) -> Self:
        parts = tuple((contrasts @ gradients, own) for gradients, own in self.parts)
        return replace(self, values=contrasts @ self.values, parts=parts)

    def products(self, rows: slice = slice(None), others: slice = slice(None)) -> np.ndarray:
        """For each part, the covariance of each of the `rows` with its like among the `others`."""
        return np.array([np.einsum("ij,ij->i", g[rows] @ v, g[others]) for g, v in self.parts])

    @cached_property
    def _variances(self) -> np.ndarray:
        return np.maximum(self.products(), 0.0)

    @cached_property
    def covariance(self) -> np.ndarray:
        return np.sum([g @ v @ g.T for g, v in self.parts], axis=0)

    @cached_property
    def is_unbounded(self) -> np.ndarray:
        pairs = zip(self.sources, self.parts, strict=False)
        return np.any([source.is_unbounded(part[0]) for source, part in pairs], axis=0)

    @cached_property
    def std_errors(self) -> np.ndarray:
        return np.where(self.is_unbounded, np.nan, np.sqrt(self._variances.sum(axis=0)))

    @cached_property
    def _complete_df(self) -> np.ndarray:
        pairs = zip(self.sources, self.parts, strict=False)
        each = [np.broadcast_to(source.df(part[0]), self.values.shape) for source, part in pairs]
        return np.minimum(np.mean(each, axis=0), _MOST_DF)

    @cached_property
    def df(self) -> np.ndarray:
        if len(self.sources) == 1:
            return self._complete_df
        missing = self._variances[-1] / (self._variances.sum(axis=0) + 1e-300)
        return _barnard_rubin(self._complete_df, missing, len(self.sources) - 1)

    def margins(self, level: float) -> np.ndarray:
        return special.stdtrit(self.df, (1 + level) / 2) * self.std_errors

    @property
    def p_values(self) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):
            return 2 * special.stdtr(self.df, -np.abs(self.values / self.std_errors))

    def joint_test(self, is_sandwich: bool, beside: JointTest | None = None) -> JointTest:
        """That all are zero. A sandwich's correlations rest on its R residual df, and so as in
        Hotelling's T², F and its denominator's df are both multiplied by (R − q + 1)/R.

        If these figures were adjusted for others, `beside` is those others' test (Rao, 1946).
        """
        size, count, covariance = self.values.size, len(self.sources), self.covariance
        is_usable = np.isfinite(covariance).all() and not self.is_unbounded.any()
        if not is_usable or first_dependent(covariance) is not None:
            return JointTest(np.nan, size, np.nan, np.nan)
        df = float(size / np.sum(1 / self._complete_df))
        units = min(self.sources[0].residual_df, _MOST_DF)
        square, more = beside[:2] if beside else (0.0, 0)
        kept = (units - size - more + 1) / units if is_sandwich else 1.0
        if not kept > 0:
            return JointTest(np.nan, size, np.nan, np.nan)
        df, kept = df * kept, kept / (1 + square / units if is_sandwich else 1.0)
        if (
            count > 1
        ):  # D1 of Li, Raghunathan and Rubin (1991): few imputations cannot show B whole.
            deviations, factor = self.parts[-1]
            between = deviations @ factor @ deviations.T
            increase = np.trace(np.linalg.solve(covariance - between, between)) / size
            covariance = (1 + increase) * (covariance - between)
            df = float(_barnard_rubin(df, increase / (1 + increase), size * (count - 1)))
        statistic = float(self.values @ np.linalg.solve(covariance, self.values))
        p_value = float(special.fdtrc(size, df, kept * statistic / size))
        return JointTest(statistic, size, df if df < _MOST_DF / 10 else np.inf, p_value)


def _barnard_rubin(
    complete: np.ndarray | float, missing: np.ndarray | float, between_df: int
) -> np.ndarray:
    """Their (1999) degrees of freedom. `missing` is the share of variance due to imputation."""
    observed = (complete + 1) / (complete + 3) * complete * np.maximum(1 - missing, 1e-6)
    return np.asarray(1 / (missing**2 / between_df + 1 / observed))
