"""Freedman and Lane's shuffle of the null residuals, each kept at its row's own spread.

A column of a change is a line above its stop, less a combination of the null's columns. So its
score and variance follow from a few running sums, and no column is written out.
"""

import numpy as np

from flexlogit.engine.algebra import invert
from flexlogit.engine.jit import kernel
from flexlogit.engine.rowmath import packed, scratch
from flexlogit.engine.simd import WIDE, add_rows
from flexlogit.methods.change.contrasts import Contrasts, ScoreMoments, Scores
from flexlogit.methods.change.permutations import random_orders
from flexlogit.methods.change.resampling import spelled_out
from flexlogit.methods.change.spread import spreads

# This many shuffles lie side by side in a deck, and each reordering of the deck's rows gives as
# many new ones. Any three of those are independent, so p-values are as precise as usual.
_DECK = WIDE
_TILE = 64  # Rows whose errors stay in the fastest cache.


class FreedmanLane:
    batch = 16 * _DECK

    def __init__(
        self,
        contrasts: Contrasts,
        rng: np.random.Generator,
        model: tuple[np.ndarray, ScoreMoments] | None,
    ) -> None:
        """`model` holds the rows' variances, and the scores' that follow from them.

        Without one, each score is studentised by the residuals themselves.
        """
        null, series = contrasts.null, contrasts.series
        rows = spelled_out(series, null.residual, null.eta, null.terms.weight)
        x, residual = contrasts.null_columns(rows), null.residual[rows]
        self.contrasts, self.cuts = contrasts, contrasts.below.astype(np.int64)
        self.x = x
        self.powers = np.array([np.ones(rows.size), series.z[rows]]) * series.m[rows]
        self.unfit = packed((-null.fit.inverse @ x * null.terms.weight[rows]).T)
        if model is None:
            root = np.sqrt(np.maximum(null.terms.weight[rows], 1e-200))
            root = root if null.family.distribution.has_expected_weights else np.ones(rows.size)
            self.root, self.pearson = root, residual / root
            self.spread = root * spreads(self.pearson, self.cuts)
            self.above, self.overall, features = _studentising(contrasts, x, self.powers)
            self.observed_scale = 1.0
        else:  # The model's moments, times each draw's own Σr² over its expected value.
            self.spread = np.sqrt(np.maximum(model[0][rows], 1e-200))
            self.overall = np.concatenate([each for each in model[1] if each is not None])[:, None]
            self.above = np.zeros((len(self.overall) // self.cuts.size, self.cuts.size, 0))
            features = np.full((1, rows.size), 1 / (self.spread @ self.spread))
            self.observed_scale = max(float(np.sqrt(features[0] @ residual**2)), 1e-300)
        self.features = packed(features)
        standard = residual / self.spread
        self.deck = scratch(rows.size, _DECK)
        self.deck[:] = (standard - standard.mean())[random_orders(rng, _DECK, rows.size)].T

    def at(self, stop: int) -> tuple[np.ndarray, np.ndarray, list[int]]:
        """For `allowing_for_skew`. A slope also rests on the outer fifth at either end."""
        contrasts, cut, count = self.contrasts, int(self.cuts[stop]), self.pearson.size
        if not contrasts.shape.bends and len(contrasts.series.carried) == 1:
            return self.pearson, (np.arange(count) < cut)[None] - cut / count, [cut]  # Two means.
        own = np.flatnonzero(contrasts.stop_of == stop)
        lines = np.column_stack([contrasts.a[own], contrasts.b[own]]) @ self.powers
        columns = lines * (np.arange(count) >= cut) - contrasts.projection[own] @ self.x
        outer = [count // 5, count - count // 5] * contrasts.shape.bends
        return self.pearson, columns * self.root, [cut, *outer]

    def scores(self, rng: np.random.Generator, count: int) -> Scores:
        contrasts, rounds, stops = self.contrasts, -(-count // _DECK), self.cuts.size
        orders = random_orders(rng, rounds, len(self.deck))
        lines = np.empty((2, stops, rounds * _DECK))
        moments = np.zeros((len(self.above), stops, rounds * _DECK))
        totals = np.empty((len(self.features), rounds * _DECK))
        _shuffled_sums(
            self.deck, orders, self.spread, self.x, self.unfit, self.powers, self.features,
            self.cuts, self.above, lines, moments, totals,
        )  # fmt: skip
        level, slope = lines[..., :count]
        bends = slope - contrasts.stops[:, None] * level
        scores = np.concatenate([level] * contrasts.shape.jumps + [bends] * contrasts.shape.bends)
        overall = self.overall @ totals[-self.overall.shape[1] :, :count]
        moments = moments.reshape(len(overall), -1)[:, :count] + overall
        # The two parts nearly cancel where a column has no residuals to see.
        variances = np.maximum(moments, 1e-12 * overall)[: len(scores)]
        pairs = moments[len(scores) :].T if contrasts.shape.changes == 2 else None
        return scores.T, variances.T, pairs


def _studentising(
    contrasts: Contrasts, x: np.ndarray, powers: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Products of columns, as sums of multiples of some features of the rows.

    Gives the multiples above the stop, those of the last features over all rows, and the features.
    """
    stops = contrasts.stops.size
    left = right = np.arange(contrasts.a.size)
    if contrasts.shape.changes == 2:
        left, right = np.append(left, left[:stops]), np.append(right, right[stops:])
    # In this basis a column is `line - taken` above its stop, and `-taken` below.
    within = powers @ x.T @ invert(x @ x.T)
    is_new = np.abs(powers - within @ x).max(axis=1) > 1e-11
    basis = np.vstack([powers[is_new], x])
    placed = np.hstack([np.eye(2)[:, is_new], within * ~is_new[:, None]])
    line = np.column_stack([contrasts.a, contrasts.b]) @ placed
    taken = np.hstack([np.zeros((len(line), is_new.sum())), contrasts.projection])
    i, j = np.triu_indices(len(basis))

    def products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        first, second = first[left], second[right]
        return first[:, i] * second[:, j] + first[:, j] * second[:, i] * (i != j)

    if i.size < left.size:
        above = products(line, line - taken) - products(taken, line)
        overall, features = products(taken, taken), basis[i] * basis[j]
    else:  # With many columns, writing out what is taken needs fewer features.
        a, b = contrasts.a[:, None], contrasts.b[:, None]
        above = np.hstack(
            [c[left] * (line - taken)[right] - c[right] * taken[left] for c in (a, b)]
        )
        written = taken @ basis
        overall = np.eye(left.size)
        features = np.vstack([basis * powers[0], basis * powers[1], written[left] * written[right]])
    return packed(above.reshape(-1, stops, above.shape[1])), overall, features


@kernel
def _shuffled_sums(
    deck: np.ndarray,
    orders: np.ndarray,
    spread: np.ndarray,
    x: np.ndarray,
    unfit: np.ndarray,
    powers: np.ndarray,
    features: np.ndarray,
    cuts: np.ndarray,
    above: np.ndarray,
    lines: np.ndarray,
    moments: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Shuffle, refit the null, and sum what is left. Draws run along the outputs' last axis.

    Adding `unfit` times x'errors takes the null's fit out. `lines` gets the sums above each cut of
    the errors times `powers`. Squared errors times `features` are summed too: `moments` gets
    the sums above each cut, combined by `above`, and `totals` those over all rows.
    """
    (width, rows), rounds, kinds = x.shape, orders.shape[0], above.shape[0]
    errors, moved = scratch(_TILE, _DECK), np.empty(rows)
    flat = errors.reshape(-1)
    for number in range(rounds):
        order = orders[number]
        slopes, line = scratch(width, _DECK), scratch(2, _DECK)
        squares, end = scratch(features.shape[0], _DECK), rows
        for column in range(width):
            for i in range(rows):
                moved[np.uint64(order[i])] = x[column, i] * spread[i]
            add_rows(slopes, column, moved, 0, deck, 0, rows)
        for cut in range(cuts.size - 1, -2, -1):
            start = cuts[cut] if cut >= 0 else 0
            for first in range(start, end, _TILE):
                count = min(_TILE, end - first)
                for i in range(count * _DECK):
                    flat[i] = 0.0
                for i in range(first, first + count):
                    add_rows(errors, i - first, spread, i, deck, order[i], 1)
                    add_rows(errors, i - first, unfit, i * width, slopes, 0, width)
                for power in range(2):
                    add_rows(line, power, powers, power * rows + first, errors, 0, count)
                for i in range(count * _DECK):
                    flat[i] *= flat[i]
                for each in range(features.shape[0]):
                    add_rows(squares, each, features, each * rows + first, errors, 0, count)
            if cut < 0:
                break
            for power in range(2):
                for lane in range(_DECK):
                    lines[power, cut, number * _DECK + lane] = line[power, lane]
            for kind in range(kinds):
                at, count = kind * cuts.size + cut, above.shape[2]
                add_rows(moments, at * rounds + number, above, at * count, squares, 0, count)
            end = start
        for each in range(features.shape[0]):
            for lane in range(_DECK):
                totals[each, number * _DECK + lane] = squares[each, lane]
