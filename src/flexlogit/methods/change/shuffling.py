"""Freedman and Lane's shuffle of the null residuals, each kept at its row's own spread.

A column of a change is a line above its stop, less a combination of the null's columns. So its
score and variance follow from a few running sums, and no column is written out.
"""

import numpy as np

from flexlogit.engine.families import packed
from flexlogit.engine.jit import kernel
from flexlogit.engine.simd import scaled_adder
from flexlogit.methods.change.contrasts import Contrasts, Moments, Scores
from flexlogit.methods.change.resampling import spelled_out
from flexlogit.methods.change.spread import spreads

# This many shuffles lie side by side in a deck, and each reordering of the deck's rows gives as
# many new ones. Any three of those are independent, so p-values are as precise as usual.
_DECK = 32
_add_row = scaled_adder(_DECK)


class Shuffling:
    batch = 8 * _DECK

    def __init__(
        self,
        contrasts: Contrasts,
        rng: np.random.Generator,
        model: tuple[np.ndarray, Moments] | None,
    ) -> None:
        """`model` holds the rows' variances, and the scores' that follow from them.

        Without one, each score is studentised by the residuals themselves.
        """
        null, series = contrasts.null, contrasts.series
        rows = spelled_out(series, null.residual, null.eta, null.terms.weight)
        x, residual = contrasts.null_columns(rows), null.residual[rows]
        self.contrasts, self.cuts = contrasts, contrasts.below.astype(np.int64)
        self.x, self.z = packed(x.T), series.z[rows]
        self.fitted = packed((null.inverse @ x * null.terms.weight[rows]).T)
        if model is None:
            self.spread = spreads(residual, self.cuts)
            self.above, self.overall, features = _studentising(contrasts, x, self.z)
            self.observed_scale = 1.0
        else:  # The model's moments, times each draw's own mean square.
            self.spread = np.sqrt(model[0][rows])
            self.overall = np.concatenate([each for each in model[1] if each is not None])[:, None]
            self.above = np.zeros((len(self.overall) // self.cuts.size, self.cuts.size, 0))
            features = 1 / (rows.size * self.spread[None] ** 2)
            self.observed_scale = max(float(np.sqrt(features[0] @ residual**2)), 1e-300)
        self.features = packed(features.T)
        standard = residual / self.spread
        standard = np.broadcast_to(standard - standard.mean(), (_DECK, rows.size))
        self.deck = packed(rng.permuted(standard, axis=1).T)

    def scores(self, rng: np.random.Generator, count: int) -> Scores:
        contrasts, rounds, stops = self.contrasts, -(-count // _DECK), self.cuts.size
        orders = np.array([rng.permutation(self.z.size) for _ in range(rounds)])
        lines = np.empty((2, stops, rounds * _DECK))
        moments = np.zeros((len(self.above), stops, rounds * _DECK))
        totals = np.empty((self.features.shape[1], rounds * _DECK))
        _shuffled_sums(
            self.deck, orders, self.spread, self.x, self.fitted, self.z, self.features,
            self.cuts, self.above, lines, moments, totals,
        )  # fmt: skip
        level, slope = lines[:, contrasts.stop_of, :count]
        scores = contrasts.a[:, None] * level + contrasts.b[:, None] * slope
        overall = self.overall @ totals[self.above.shape[2] :, :count]
        moments = moments.reshape(len(overall), -1)[:, :count] + overall
        # The two parts nearly cancel where a column has no residuals to see.
        variances = np.maximum(moments, 1e-12 * overall)[: len(scores)]
        pairs = moments[len(scores) :].T if contrasts.shape.changes == 2 else None
        return scores.T, variances.T, pairs


def _studentising(
    contrasts: Contrasts, x: np.ndarray, z: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Products of columns, as multiples of features above the stop and of others over all rows."""
    count, stops = contrasts.a.size, contrasts.ends.size
    left = right = np.arange(count)
    if contrasts.shape.changes == 2:
        left, right = np.append(left, left[:stops]), np.append(right, right[stops:])
    a, b, p = contrasts.a[left, None], contrasts.b[left, None], contrasts.projection[left]
    c, d, q = contrasts.a[right, None], contrasts.b[right, None], contrasts.projection[right]
    above = np.hstack([a * c, a * d + b * c, b * d, -a * q - c * p, -b * q - d * p])
    features = [np.ones(z.size), z, z * z, x, x * z]
    i, j = np.triu_indices(len(x))
    if i.size < left.size:  # Whichever of two equal ways takes fewer features.
        overall = p[:, i] * q[:, j] + p[:, j] * q[:, i] * (i != j)
        features.append(x[i] * x[j])
    else:
        overall = np.eye(left.size)
        features.append((p @ x) * (q @ x))
    return packed(above.reshape(-1, stops, above.shape[1])), overall, np.vstack(features)


@kernel
def _shuffled_sums(
    deck: np.ndarray,
    orders: np.ndarray,
    spread: np.ndarray,
    x: np.ndarray,
    fitted: np.ndarray,
    z: np.ndarray,
    features: np.ndarray,
    cuts: np.ndarray,
    above: np.ndarray,
    lines: np.ndarray,
    moments: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Shuffle, refit the null, and sum what is left. Draws run along the outputs' last axis.

    `lines` gets the sums above each cut of the errors, and of them times z. Squared errors times
    `features` are summed too: `moments` gets the sums above each cut, combined by `above`, and
    `totals` those over all rows.
    """
    rows, width = x.shape
    for number in range(orders.shape[0]):
        order, first, cut = orders[number], number * _DECK, cuts.size - 1
        slopes, errors = np.zeros((width, _DECK)), np.zeros(_DECK)
        line, squares = np.zeros((2, _DECK)), np.zeros((features.shape[1], _DECK))
        for i in range(rows):
            for column in range(width):
                _add_row(slopes, column * _DECK, x[i, column] * spread[i], deck, order[i] * _DECK)
        for i in range(rows - 1, -1, -1):
            for lane in range(_DECK):
                errors[lane] = 0.0
            _add_row(errors, 0, spread[i], deck, order[i] * _DECK)
            for column in range(width):
                _add_row(errors, 0, -fitted[i, column], slopes, column * _DECK)
            _add_row(line, 0, 1.0, errors, 0)
            _add_row(line, _DECK, z[i], errors, 0)
            for lane in range(_DECK):
                errors[lane] *= errors[lane]
            for feature in range(features.shape[1]):
                _add_row(squares, feature * _DECK, features[i, feature], errors, 0)
            if cut >= 0 and cuts[cut] == i:
                for lane in range(_DECK):
                    lines[0, cut, first + lane] = line[0, lane]
                    lines[1, cut, first + lane] = line[1, lane]
                for kind in range(above.shape[0]):
                    at = (kind * cuts.size + cut) * moments.shape[2] + first
                    for feature in range(above.shape[2]):
                        _add_row(moments, at, above[kind, cut, feature], squares, feature * _DECK)
                cut -= 1
        for feature in range(features.shape[1]):
            for lane in range(_DECK):
                totals[feature, first + lane] = squares[feature, lane]
