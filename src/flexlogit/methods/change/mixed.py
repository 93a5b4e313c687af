"""A threshold beside random effects, which tie the rows together and so defeat running sums.

One pass gives the marginal score and information of many candidates' columns at once.
"""

from dataclasses import replace

import numpy as np

from flexlogit import progress
from flexlogit.engine.algebra import eliminate
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.likelihood import Likelihood
from flexlogit.methods.change.locating import Anchor, Profile, candidates, widened
from flexlogit.methods.change.null import Null
from flexlogit.methods.change.series import Shape

_COARSE, _FINE = 48, 24  # Candidates in a pass: over the whole range, and in each close view.
_PLAUSIBLE = 8.0  # A fall in the log-likelihood.
_MOST_ROUNDS = 10


def with_candidates(
    null: Null, shape: Shape, stops: np.ndarray, anchor: Anchor | None = None
) -> Fit:
    """Their columns come first, kind by kind, at coefficients of zero; then any anchor's own."""

    def columns(z: np.ndarray) -> list[np.ndarray]:
        kinds = zip(*(shape.columns(z, each) for each in stops), strict=True)
        own = shape.columns(z, anchor.location) if anchor else []
        return [*(column for kind in kinds for column in kind), *own]

    fit = widened(null, columns)
    if anchor is None:
        return fit
    return replace(
        fit, parameters=np.append(np.zeros(stops.size * shape.changes), anchor.fit.parameters)
    )


def adjusted(
    fit: Fit, likelihood: Likelihood, count: int, dropped: int = 0
) -> tuple[float, np.ndarray, np.ndarray]:
    """In the quadratic model, with the `dropped` columns after the first `count` taken out and the
    others profiled out: the value without those first columns, their scores and their information.
    """
    value, gradient, information, *_ = likelihood.at(fit.parameters)
    value, gradient = (
        value - 0.5 * fit.penalty @ fit.parameters**2,
        gradient - fit.penalty * fit.parameters,
    )
    move, places = np.zeros(gradient.size), np.arange(gradient.size)
    move[count : count + dropped] = -fit.parameters[count : count + dropped]
    value += move @ gradient - 0.5 * move @ information @ move
    gradient, kept = gradient - information @ move, (places < count) | (places >= count + dropped)
    # Bordered by the gradient, the Schur complement also holds what the others gain.
    table = np.block(
        [
            [np.zeros((1, 1)), gradient[None, kept]],
            [gradient[kept, None], information[np.ix_(kept, kept)]],
        ]
    )
    penalty = np.append(0.0, fit.penalty[kept] + 1e-7 * fit.family.can_separate)
    left = eliminate(table, table[:, :0], np.arange(len(table)) <= count, penalty)[0]
    return value - left[0, 0] / 2, left[1:, 0], left[1:, 1:]


class MixedProfile(Profile):
    """Exact at its maximum. Elsewhere it is one Newton step from there, on ever finer grids."""

    def __init__(self, null: Null, shape: Shape) -> None:
        self.null, self.shape, self.series, self.anchors = null, shape, null.series, []
        stops, ends = candidates(self.series, shape)
        picks = coarse = _spread(0, stops.size - 1, _COARSE)
        best: Anchor | None = None
        for number in range(_MOST_ROUNDS):
            progress.report("Locating the threshold", number)
            values = self._estimates(stops[picks], best)
            self.stops, self.ends, self.values = stops[picks], ends[picks], values
            top = int(np.argmax(values))
            anchor = self.fit(float(stops[picks[top]]))
            self.anchors.append(anchor)
            is_better = best is None or anchor.value > best.value + 1e-6 * null.fit.scale
            best = anchor if best is None or is_better else best
            place = int(np.searchsorted(self.stops, best.location))
            inside = np.flatnonzero(values > values[top] - _PLAUSIBLE * null.fit.scale)
            views = [(inside[0] - 1, inside[-1] + 1), (place - 1, place + 1)]
            close = [_spread(a, b, _FINE) for a, b in picks[np.clip(views, 0, picks.size - 1)]]
            if not is_better and np.isin(close[1], picks).all():
                break
            picks = np.unique(np.concatenate([coarse, *close, picks[[place]]]))
        assert best is not None
        self.location, self.value = best.location, best.value
        self.values = np.minimum(self.values, self.value)

    def _estimates(self, stops: np.ndarray, anchor: Anchor | None) -> np.ndarray:
        fit, kinds = with_candidates(self.null, self.shape, stops, anchor), self.shape.changes
        dropped = kinds if anchor else 0
        value, scores, information = adjusted(fit, fit.likelihood, stops.size * kinds, dropped)
        places = np.arange(scores.size).reshape(kinds, -1).T
        blocks = information[places[:, :, None], places[:, None]]
        ridge = 1e-9 * np.diag(fit.information)[places] + 1e-200
        steps = np.linalg.solve(
            blocks + ridge[..., None] * np.eye(kinds), scores[places][..., None]
        )
        return value + 0.5 * (steps[..., 0] * scores[places]).sum(axis=1)

    def sharpen(self, drop: float) -> None:
        """The last grid is already fine wherever the profile is plausible."""


def _spread(first: int, last: int, count: int) -> np.ndarray:
    return np.unique(np.linspace(first, last, count).round().astype(np.int64))
