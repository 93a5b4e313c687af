"""Bands that hold along a whole curve: their centre, their variance and their multiplier."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from scipy import special

from flexlogit.inference.derived import Derived


@dataclass(frozen=True)
class Correction:
    """What removing the smoothing's bias adds to the estimates, and to their covariance."""

    shift: np.ndarray = field(default_factory=lambda: np.zeros(0))
    variance: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))

    @classmethod
    def of(
        cls, point: np.ndarray, covariance: np.ndarray, shrinkage: np.ndarray, bias: np.ndarray
    ) -> Self:
        """The penalty S pulls θ by −Aθ, with the `shrinkage` A = (H + S)⁻¹ S. Adding back A times
        the estimate is Tukey's twicing. `bias` is the part of the covariance that allowed for it.
        """
        twice = np.eye(point.size) + shrinkage
        return cls(shrinkage @ point, twice @ (covariance - bias) @ twice.T - covariance)


def simultaneous_multiplier(path: Derived, level: float) -> float:
    """For a curve's values on a fine grid, by the volume-of-tubes formula.

    The standardised error traces a path on the unit sphere. Its length bounds the chance of
    leaving the band, and at the usual levels the bound is nearly exact (Sun and Loader, 1994).
    """
    sd = np.sqrt(np.maximum(path.products().sum(axis=0), 0.0))
    kept = sd > 1e-9 * sd.max()
    path, sd = path[kept], sd[kept]
    cosines = path.products(slice(1, None), slice(-1)).sum(axis=0) / (sd[1:] * sd[:-1])
    # The band is two-sided, so the change of sign at a reference value adds no length.
    length = np.arccos(np.minimum(np.abs(cosines), 1.0)).sum()
    freedom = min(path.sources[0].residual_df, 1e9)
    if len(path.sources) > 1 and kept.any():
        freedom = float(np.median(path.df))
    trial = np.geomspace(0.01, 1000, 4000)
    escape = 2 * special.stdtr(freedom, -trial) + length / np.pi * np.exp(
        -freedom / 2 * np.log1p(trial**2 / freedom)
    )
    return float(np.interp(-np.log(1 - level), -np.log(np.maximum(escape, 1e-300)), trial))
