"""By how much twice a profile exceeds a likelihood ratio, when rows are not as their family says.

Moving a kink adds a step, whose design effect gives the factor (Kent, 1982). Moving a jump passes
only the rows beside it, so their variance does (Hansen, 2000).
"""

from typing import NamedTuple

import numpy as np

from flexlogit.fitting.fit import Fit
from flexlogit.fitting.rows import Residuals
from flexlogit.inference.estimates import Estimates
from flexlogit.inference.variance import Variance
from flexlogit.methods.change.candidates import Candidates
from flexlogit.methods.change.shapes import Change


class Step(NamedTuple):
    """The column of a fit that a threshold's move adds."""

    fit: Fit
    estimates: Estimates
    column: int

    @property
    def design_effect(self) -> float:
        own = self.column, self.column
        return float(self.estimates.covariance[own] / (self.fit.inverse[own] + 1e-290))


class Inflation(NamedTuple):
    far: float  # Against another shape, or a distant location.
    near: float  # Against a location close by.
    df: float

    @property
    def largest(self) -> float:
        return max(self.far, self.near)

    def over(self, share: float) -> float:
        """Against a location that may be this share of the rows away."""
        return self.near + share * (self.largest - self.near)


def inflation(
    variance: Variance,
    change: Change,
    neighbours: tuple[float, float],
    jumps: bool,
    candidates: Candidates,
    step: Step,
) -> Inflation:
    fit, df = variance.fit, variance.residual_df
    dependence, far = fit.dependence, variance.scale
    if dependence:
        df = float(np.min(step.estimates.df(np.eye(1, step.estimates.values.size, step.column))))
    if dependence.random:  # Its covariance is the model's, and so shows no design effect.
        far, is_even = fit.scale, not fit.family.has_scale
    elif dependence:
        squares, weight = fit.sweep.moments
        pearson = squares / weight * fit.observations / max(fit.residual_df, 1.0)
        far, is_even = max(step.design_effect, pearson), not jumps
    else:
        is_even = variance.is_family
    if is_even:
        return Inflation(far, far, df)
    # The nearest n^⅔ rows: that rate balances a local variance's bias against its noise.
    (low,), (high,) = around(candidates, [change.location], 0.5 * fit.observations ** (-1 / 3))
    edges = np.array(
        [[neighbours[0], change.location, low], [change.location, neighbours[1], high]]
    )
    *sides, nearest = relative_variances(fit, edges[0], edges[1], change.group).tolist()
    widest = max(*sides, nearest) or 1.0
    if dependence:
        return Inflation(far, far * widest, df)
    far *= max(sides) or 1.0
    near = variance.scale * widest if jumps else step.design_effect
    return Inflation(far, near if near > 0 else far, df)


def around(
    candidates: Candidates, locations: list[float], reach: float
) -> tuple[np.ndarray, np.ndarray]:
    """The ends of windows with this share of the rows on either side of each location."""
    middles = np.clip(candidates.shares[candidates.places(locations)], reach, 1 - reach)
    lows, highs = (
        np.interp(middles + each, candidates.shares, candidates.stops, -np.inf, np.inf)
        for each in (-reach, reach)
    )
    return lows, highs


def relative_variances(
    fit: Fit, lows: np.ndarray, highs: np.ndarray, group: int | None
) -> np.ndarray:
    """The variance of the rows above each low and up to its high, over that of all rows."""
    squares, weights = fit.residuals.total(
        _window_sums, np.append(-np.inf, lows), np.append(np.inf, highs), group
    )
    variances = squares / np.maximum(weights, 1e-290)
    return variances[1:] / (variances[0] + 1e-290)


def _window_sums(
    at: Residuals, lows: np.ndarray, highs: np.ndarray, group: int | None
) -> np.ndarray:
    z, parts = (
        at.rows.carried[0],
        at.rows.counted(np.array([at.residual**2, at.weight * (1 - at.leverage)])),
    )
    is_inside = (z > lows[:, None]) & (z <= highs[:, None])
    if group is not None:
        is_inside[1:] &= at.rows.carried[1] == group
    return parts @ is_inside.T
