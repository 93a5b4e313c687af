"""The most likely mixture of given densities on a grid: of any shape, or with a single peak."""

from collections.abc import Iterable
from functools import cache

import numpy as np
lazy from scipy.optimize import nnls

_MOST_STEPS = 25
_SHARES = np.array([0.999, 0.9, 0.5, 0.1, 0.0])[:, None]  # Of a step.
_NEAR = 10.0  # In log-likelihood: about the most that a neighbouring mode could gain.


@cache
def _uniforms(size: int, mode: int) -> np.ndarray:
    """In columns, the uniform distributions from each point of the grid to the mode."""
    places = np.arange(size)
    inside = (places[:, None] - places) * (places[:, None] - mode) <= 0
    return inside / inside.sum(axis=0)


def best_unimodal(
    ratios: np.ndarray, counts: np.ndarray, peaks: Iterable[int], bar: float
) -> float:
    """A unimodal distribution is a mixture of uniform ones that all end at its mode (Khintchine's
    theorem). The mode is tried where the units are densest and at `peaks`, and then moved.
    """
    size, values = len(ratios), dict[int, float]()
    modes = list(dict.fromkeys([int(np.argmax(ratios @ (counts / ratios.sum(axis=0)))), *peaks]))
    while modes:
        mode = modes.pop(0)
        values[mode] = best_mixture(_uniforms(size, mode).T @ ratios, counts, bar)
        best = max(values, key=values.__getitem__)
        if values[best] > bar:
            break
        if not modes and values[best] > bar - _NEAR:
            modes = [
                each for each in (best - 1, best + 1) if 0 <= each < size and each not in values
            ]
    return values[best]


def best_mixture(ratios: np.ndarray, counts: np.ndarray, bar: float | None = None) -> float:
    """The highest Σ count × log(mass′ ratio). It stops once it is above any `bar`, or far below.

    With r a unit's density over its present one, log r is about ½ − (r − 2)²/2, so Newton's step is
    non-negative least squares (Wang, 2007). EM's step between two keeps outliers in reach. The
    largest gradient bounds what is left to gain (Lindsay, 1983).
    """
    size, total = len(ratios), counts.sum()
    mass, target, value = np.full(size, 1 / size), np.eye(size + 1)[-1], -np.inf
    for _ in range(_MOST_STEPS):
        mass = mass * (ratios @ (counts / (mass @ ratios))) / total
        density = mass @ ratios
        last, value, slopes = value, float(np.log(density) @ counts), ratios / density
        bound = value + total * np.log((slopes @ counts).max() / total)
        if value < last + 0.005 or (bar is not None and not value < bar < bound + _NEAR / 2):
            break
        slopes -= 2
        values, vectors = np.linalg.eigh(slopes * (counts / total) @ slopes.T)
        root = np.vstack([(vectors * np.sqrt(values.clip(0))).T, np.ones(size)])
        newton = nnls(root, target, maxiter=999)[0]
        trials = mass + _SHARES * (newton / (newton.sum() + 1e-300) - mass)
        mass = trials[np.argmax(np.log(trials @ ratios) @ counts)]
    return value
