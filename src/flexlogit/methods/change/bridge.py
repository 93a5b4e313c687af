"""The chance that a standardised Brownian bridge, seen on a grid, leaves a band.

In the time t = logit(F) / 2 the process is Ornstein-Uhlenbeck, with correlation exp(-|t - s|).
It is Markov, so the density of the paths still inside can be carried from point to point.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
from scipy import special

from flexlogit.engine.jit import kernel
from flexlogit.engine.rowmath import exp

_SHORTEST_STEP = 0.005
_OVERSHOOT = 0.5826  # -zeta(1/2) / sqrt(2 pi), Siegmund's correction for watching at intervals.
_FAR = 6.5  # Beyond this the chance is below 10⁻⁸, and the recursion would need many nodes.
SMALLEST_P = 1e-300


def bridge_times(fractions: np.ndarray) -> np.ndarray:
    return 0.5 * np.log(fractions / (1 - fractions))


@dataclass(frozen=True)
class Bridge:
    """A thinned grid. Lowering the band at each kept point makes up for the points between."""

    times: np.ndarray
    lowering: np.ndarray

    @classmethod
    def on(cls, times: np.ndarray) -> Self:
        kept = [0]
        while (following := int(times.searchsorted(times[kept[-1]] + _SHORTEST_STEP))) < times.size:
            kept.append(following)
        if len(kept) == 1:
            return cls(times[:1], np.array([_OVERSHOOT * math.sqrt(2 * (times[-1] - times[0]))]))
        kept[-1] = times.size - 1
        coarse = np.diff(times[kept])
        steps = np.diff(times)
        steps *= np.sqrt(2 * steps)
        fine = np.add.reduceat(steps, kept[:-1]) / coarse
        half = _OVERSHOOT * (np.sqrt(2 * coarse) - fine) / 2
        lowering = np.append(half, half[-1]) + np.append(half[0], half)
        return cls(times[kept], lowering)

    def escape(self, limit: float, drift: np.ndarray | float = 0.0) -> float:
        """P(|process + drift| > limit at some point)."""
        if not limit < 37:
            return SMALLEST_P
        band = limit - self.lowering
        if band.min() <= 0:
            return 1.0
        if limit > _FAR and not np.any(drift):
            return max(self._far_tail(band), SMALLEST_P)
        narrowest = math.sqrt(-math.expm1(-2 * np.diff(self.times).min(initial=1.0)))
        nodes, weights = _quadrature(16 * math.ceil((math.pi * limit / narrowest + 8) / 16))
        found = _escape(self.times, band, drift + np.zeros(band.size), nodes, weights)
        return float(min(max(found, SMALLEST_P), 1.0))

    def _far_tail(self, band: np.ndarray) -> float:
        """Excursions come singly: each step Δ adds 2 b φ(b) Δ ν(b √(2Δ)) (Siegmund, 1985)."""
        steps, b = np.diff(self.times), band[1:]
        half = b * np.sqrt(steps / 2)
        below = special.ndtr(half)
        nu = (below - 0.5) / half / (half * below + np.exp(-(half**2) / 2) / math.sqrt(2 * math.pi))
        tails = 2 * special.ndtr(-band)
        added = 2 * b * np.exp(-b * b / 2) / math.sqrt(2 * math.pi) * steps * nu
        return float(tails[0] + np.minimum(added, tails[1:]).sum())

    def critical(self, level: float) -> float:
        """By the secant method, on a scale on which the tail is nearly a straight line."""
        target = -special.ndtri(level / 2)
        limits = [target, target + 0.8]
        misses = [-special.ndtri(self.escape(each) / 2) - target for each in limits]
        while abs(misses[-1]) > 1e-4 and len(limits) < 12:
            limits.append(
                limits[-1] - misses[-1] * (limits[-1] - limits[-2]) / (misses[-1] - misses[-2])
            )
            misses.append(-special.ndtri(self.escape(limits[-1]) / 2) - target)
        return float(limits[-1])


@cache
def _quadrature(count: int) -> tuple[np.ndarray, np.ndarray]:
    nodes, weights = special.roots_legendre(count)
    return nodes, weights


@kernel
def _escape(
    times: np.ndarray, band: np.ndarray, drift: np.ndarray, nodes: np.ndarray, weights: np.ndarray
) -> float:
    """Sums the chances of leaving, since one minus the chance of staying loses small p-values."""
    count = nodes.size
    places, mass, density = np.zeros(count), np.zeros(count), np.zeros(count)
    mass[0], left = 1.0, 0.0
    for point in range(times.size):
        correlation = math.exp(times[point - 1] - times[point]) if point else 0.0
        sd = math.sqrt(1.0 - correlation * correlation)
        half, middle = band[point], -drift[point]
        low = high = 0
        for j in range(count):
            density[j] = 0.0
        for i in range(count if point else 1):
            mean = correlation * places[i] - middle
            for distance in ((half - mean) / sd, (half + mean) / sd):
                if distance < 8.0 + half:
                    left += mass[i] * 0.5 * math.erfc(distance / math.sqrt(2.0))
            # Far in the tail, paths to the edge come from one side, so the window is generous.
            window = (7.0 + half * sd) * sd
            while low < count and half * nodes[low] < mean - window:
                low += 1
            while high < count and half * nodes[high] < mean + window:
                high += 1
            targets, sources = density[low:high], nodes[low:high]
            for j in range(targets.size):
                gap = (half * sources[j] - mean) * (1.0 / sd)
                root = exp(-0.25 * gap * gap)
                targets[j] += mass[i] * root * root
        for j in range(count):
            places[j] = middle + half * nodes[j]
            mass[j] = density[j] * weights[j] * half / (sd * math.sqrt(2.0 * math.pi))
    return left
