"""The parametric bootstrap test of k clusters against k + 1."""

from dataclasses import replace

import numpy as np

from flexlogit import progress
from flexlogit.engine import parallel
from flexlogit.engine.chunks import Chunks
from flexlogit.methods.cluster import mixture
from flexlogit.methods.cluster.layout import Layout
from flexlogit.methods.cluster.search import Found, Pool, Search
from flexlogit.methods.cluster.units import Units

LEVEL = 0.05
_EFFORT = 0.4


def bootstrap_p_value(
    units: Units, null: Found, pooled: np.ndarray, seed: int, draws: int
) -> float:
    """Sampling stops once enough draws exceed the statistic to rule out rejection."""
    layout = null.layout
    # The data get the same light search as each draw: a harder one would favour rejection.
    observed = _gain(units, layout, null.point, pooled, parallel.generator(seed, layout.k, 0, 1))
    enough, exceeded = max(int(LEVEL * (draws + 1)), 1), 0
    gains = parallel.replicates(
        _simulated_gain, range(draws), _spelled_out(units), layout, null.point, pooled, seed
    )
    for done, gain in enumerate(gains, 1):
        progress.report(f"Testing {layout.k} against {layout.k + 1} clusters", done, draws)
        exceeded += gain >= observed - 1e-3
        if exceeded >= enough:  # Besag and Clifford (1991), kept above the level that it missed.
            return max(exceeded / done, (exceeded + 1) / (draws + 1))
    return (exceeded + 1) / (draws + 1)


def _spelled_out(units: Units) -> Units:
    """Every copy of a row on its own, since each gets an outcome of its own."""
    units = units.repeated()
    rows = np.repeat(np.arange(units.rows), units.outcome.counts.astype(np.int64))
    unit = units.per_row(np.arange(len(units)))[rows]
    outcome = replace(units.outcome.take(rows), counts=np.ones(rows.size))
    return Units.of(units.x[:, rows], units.z[:, unit], outcome, unit)


def _simulated_gain(
    draw: int, units: Units, layout: Layout, point: np.ndarray, pooled: np.ndarray, seed: int
) -> float:
    rng = parallel.generator(seed, layout.k, draw, 2)
    cumulative = np.cumsum(mixture.prior(units.z, layout, point), axis=0)
    clusters = (rng.random(len(units)) > cumulative[:-1]).sum(axis=0)
    own = layout.unpack(point)[units.per_row(clusters)]
    eta = np.einsum("ij,ji->i", own[:, : layout.columns], units.x) + units.outcome.offset
    y = np.empty(units.rows)
    for cluster, family in enumerate(layout.families(point)):
        rows = units.per_row(clusters) == cluster
        y[rows] = family.draw(rng, eta[rows], units.outcome.trials[rows])
    drawn = replace(units, outcome=replace(units.outcome, y=y))
    with progress.listening(None):
        return _gain(drawn.collapsed(), layout, point, pooled, rng)


def _gain(
    units: Units, layout: Layout, point: np.ndarray, pooled: np.ndarray, rng: np.random.Generator
) -> float:
    search = Search(Chunks(units.chunked()), layout.with_k(1), pooled)
    ascent = mixture.climb(search.chunks, layout, point[None], damping=0.1, tolerance=1e-4)
    null = Found(layout, Pool(ascent.points, ascent.reached.value, 1))
    return search.grow(null, rng, _EFFORT).pool.best - null.pool.best
