"""A threshold's confidence set: the locations whose likelihood ratio is within a cut-off."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from flexlogit.methods.change.candidates import Candidates
from flexlogit.methods.change.profile import Profile

KINK_MARGIN = 1.2  # The chi-square limit alone covers weak kinks a little too seldom.
_SEPARATE = 0.25  # Of the hull. A narrower break in the set is only a rough profile's.
_DRAWN = 1_000


def ratio_cutoff(jumps: bool, level: float, residual_df: float) -> float:
    """Hansen's (2000) limit for a jump, which the usual chi-square badly undercuts."""
    if jumps:
        ratio = -2 * math.log1p(-math.sqrt(level))
    else:
        ratio = KINK_MARGIN * float(special.chdtri(1, 1 - level))
    if math.isinf(residual_df):
        return ratio
    return residual_df * math.expm1(ratio / max(residual_df - 0.5, 1.0))


@dataclass(frozen=True)
class ConfidenceSet:
    """In the candidates' own values. The profile is drawn at `values`."""

    location: float
    regions: np.ndarray  # A row of two ends for each, in rising order.
    is_open: tuple[bool, bool]  # Whether it reaches either end of the search.
    on_edge: bool  # Whether the estimate does.
    cutoff: float
    values: np.ndarray
    falls: np.ndarray

    @classmethod
    def of(
        cls,
        profile: Profile,
        searched: Candidates,
        jumps: bool,
        cutoff: float,
        neighbours: tuple[float, float],
    ) -> ConfidenceSet:
        profile.sharpen(cutoff)
        location, stops = profile.grid.snapped(profile.location), profile.grid.stops
        own = slice(stops.searchsorted(neighbours[0], "right"), stops.searchsorted(neighbours[1]))
        grid, falls = profile.grid.take(own), profile.falls[own]
        value, place = float(grid.in_units(location)), int(grid.stops.searchsorted(location))
        values = grid.values
        if place == len(grid) or grid.stops[place] != location:
            values, falls = np.insert(values, place, value), np.insert(falls, place, 0.0)
        falls[place] = 0.0
        inside = np.flatnonzero(falls <= cutoff)
        firsts, lasts = (
            inside[np.diff(inside, prepend=-2) > 1],
            inside[np.diff(inside, append=-2) != 1],
        )
        if jumps:  # A step may lie anywhere up to the next value, and in a cell that is not tried.
            lows = np.where(
                firsts > 0, np.minimum(grid.following[firsts - 1], values[firsts]), values[0]
            )
            nexts = np.append(values[1:], grid.following[-1])
            highs = np.where(grid.is_whole, grid.following, nexts)[lasts]
        else:
            roots = np.sqrt(falls / cutoff)
            lows, highs = _crossings(values, roots, firsts, -1), _crossings(values, roots, lasts, 1)
        is_apart = lows[1:] - highs[:-1] > _SEPARATE * (highs[-1] - lows[0])
        regions = np.column_stack(
            [lows[np.append(True, is_apart)], highs[np.append(is_apart, True)]]
        )
        first, last = searched.values[[0, -1]]
        is_open = bool(values[inside[0]] <= first), bool(values[inside[-1]] >= last)
        close = np.linspace(max(inside[0] - 1, 0), min(inside[-1] + 1, values.size - 1), 200)
        wide = np.linspace(0, values.size - 1, min(values.size, _DRAWN))
        picks = np.unique(np.rint(np.concatenate([close, wide, [place]])).astype(np.int64))
        on_edge = not first < value < last
        return cls(value, regions, is_open, on_edge, cutoff, values[picks], falls[picks])


def _crossings(values: np.ndarray, roots: np.ndarray, lasts: np.ndarray, way: int) -> np.ndarray:
    """Where the root of the fall, which is nearly straight, passes 1 beyond each of `lasts`."""
    beyond = np.clip(lasts + way, 0, values.size - 1)
    shares = (1 - roots[lasts]) / np.maximum(roots[beyond] - roots[lasts], 1e-300)
    return values[lasts] + np.minimum(shares, 1.0) * (values[beyond] - values[lasts])
