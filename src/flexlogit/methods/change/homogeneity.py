"""Whether groups' thresholds differ: the likelihood ratio against one common location.

It is chi-square only for well-determined kinks. So its distribution is simulated, from the normal
scores of each group's quadratic model with the change at the best common location.
"""

import numpy as np

from flexlogit.methods.change.inflation import Inflation
from flexlogit.methods.change.intervals import ConfidenceSet
from flexlogit.methods.change.quadratic import Quadratic
from flexlogit.methods.change.resampling import Sampling, batch_size
from flexlogit.methods.change.search import Maximum
from flexlogit.methods.change.shapes import Shape

_STOPS, _WRITTEN_STOPS = 120, 40


class _Group:
    def __init__(self, model: Quadratic, shape: Shape, scale: float) -> None:
        kinds, count = [0] * shape.jumps + [1] * shape.bends, model.stops.size
        self.scores = model.scores[kinds].ravel() / scale
        self.information = model.information(*kinds) / scale
        self.places = np.arange(len(kinds) * count).reshape(len(kinds), count).T
        blocks = self.information[self.places[:, :, None], self.places[:, None]]
        floor = 1e3 * model.floor[kinds].T[..., None] * np.eye(len(kinds)) / scale
        self.inverses = np.linalg.inv(blocks + floor)
        self.inverses[np.einsum("ijj->i", blocks - floor) <= 0] = 0.0
        values, vectors = np.linalg.eigh(self.information)
        self.root = vectors * np.sqrt(np.maximum(values, 0.0)) @ vectors.T

    def ratios(self, scores: np.ndarray) -> np.ndarray:
        own = scores[..., self.places]
        return np.einsum("...ij,ijk,...ik->...i", own, self.inverses, own)

    def draw(self, rng: np.random.Generator, count: int, common: int) -> np.ndarray:
        own = self.places[common]
        mean = self.information[:, own] @ self.inverses[common] @ self.scores[own]
        return self.ratios(mean + rng.standard_normal((count, mean.size)) @ self.root)


def _statistic(ratios: list[np.ndarray]) -> np.ndarray:
    return np.max(ratios, axis=-1).sum(axis=0) - np.sum(ratios, axis=0).max(axis=-1)


def p_differ(
    maxima: tuple[Maximum, ...],
    sets: list[ConfidenceSet],
    inflations: list[Inflation],
    shape: Shape,
    sampling: Sampling,
) -> float:
    """The grid covers every group's interval, and as much again."""
    null = maxima[0].null
    low, high = min(each.regions[0, 0] for each in sets), max(each.regions[-1, 1] for each in sets)
    bounds = np.array([[low], [high]]) + np.array([[-0.5], [0.5]]) * (high - low + 1e-9)
    most = _WRITTEN_STOPS if null.is_tied else _STOPS
    grids = [
        each.null.series.candidates.between(bounds[0], bounds[1], most).stops for each in maxima
    ]
    stops = np.unique(np.concatenate([*grids, *(each.anchor.locations for each in maxima)]))
    if shape.is_continuous:
        stops = np.linspace(stops[0], stops[-1], most // 2)
    stops = stops[np.unique(np.linspace(0, stops.size - 1, most).round().astype(np.int64))]
    groups = []
    for each, plausible, inflation in zip(maxima, sets, inflations, strict=True):
        candidates = each.null.series.candidates
        share = np.ptp(np.interp(plausible.regions, candidates.stops, candidates.shares))
        model = Quadratic.at(each.null, shape, stops, each.anchor)
        groups.append(_Group(model, shape, inflation.over(float(share))))
    observed = [each.ratios(each.scores) for each in groups]
    common = int(np.argmax(np.sum(observed, axis=0)))

    def sample(rng: np.random.Generator, count: int) -> np.ndarray:
        return _statistic([each.draw(rng, count, common) for each in groups]) + 1e-9

    return sampling.run(sample, float(_statistic(observed)), batch_size(stops.size), 1_999)[0]
