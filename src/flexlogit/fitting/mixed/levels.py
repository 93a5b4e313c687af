"""The compiled loop of quadrature.py, which takes one level at a time.

`own` has the level's eta, y, trials and counts. In `work` its rows lie node after node: the first
three of those, each row's log-likelihood, residual and weight, and room for one value more.
"""

import numpy as np

from flexlogit.engine.jit import helper, kernel, summing
from flexlogit.engine.rowmath import (
    EXTRA_ROWS,
    add_multiple,
    copy,
    dot,
    exp,
    family_rows,
    fill,
    multiply,
)
from flexlogit.engine.simd import LANES, add_scaled, call


@helper
def _find_mode(
    family: np.ndarray,
    size: int,
    own: np.ndarray,
    loaded: np.ndarray,
    work: np.ndarray,
    mode: np.ndarray,
    step: np.ndarray,
    lower: np.ndarray,
) -> None:
    """Newton's method with step halving. `lower` gets the Cholesky factor of the curvature."""
    terms, last = mode.size, -np.inf
    eta, loglik, score, weight = work[0], work[3], work[4], work[5]
    for a in range(terms):
        mode[a], step[a] = mode[a] if abs(mode[a]) < 8.0 else 0.0, 0.0
    for _ in range(100):
        copy(eta, own[0], size)
        for a in range(terms):
            add_multiple(eta, mode[a], loaded[a], size)
        family_rows(family, eta, own[1, :size], own[2], loglik, score, weight)
        value = dot(loglik, own[3], size) - 0.5 * dot(mode, mode, terms)
        if not value >= last:
            for a in range(terms):
                step[a] *= 0.5
                mode[a] -= step[a]
            continue
        last = value
        for i in range(size):
            score[i] *= own[3, i]
        for a in range(terms):
            for i in range(size):
                loglik[i] = weight[i] * own[3, i] * loaded[a, i]
            for b in range(a + 1):
                entry = dot(loglik, loaded[b], size) - dot(lower[a], lower[b], b)
                lower[a, b] = entry / lower[b, b] if b < a else np.sqrt(1.0 + max(entry, 0.0))
            step[a] = (dot(score, loaded[a], size) - mode[a] - dot(lower[a], step, a)) / lower[a, a]
        length = dot(step, step, terms)
        for a in range(terms - 1, -1, -1):
            for b in range(a + 1, terms):
                step[a] -= lower[b, a] * step[b]
            step[a] /= lower[a, a]
            mode[a] += step[a]
        if not length > 0.003:
            return


@summing
def _over_rows(
    out: np.ndarray, values: np.ndarray, weights: np.ndarray, count: int, size: int
) -> None:
    """For each node, the weighted sum of its rows' values."""
    for k in range(count):
        total = 0.0
        for i in range(size):
            total += values[np.uint64(k * size + i)] * weights[i]
        out[k] = total


@helper
def _over_nodes(
    out: np.ndarray, values: np.ndarray, factors: np.ndarray, count: int, size: int
) -> None:
    """For each row, the sum of its nodes' values times each row of `factors`.

    It works on whole vectors, so `out` and `values` need room for LANES more.
    """
    for j in range(len(factors)):
        fill(out[j], 0.0, size)
    for k in range(count):
        for j in range(len(factors)):
            for i in range(0, size, LANES):
                add_scaled(out, j * out.shape[1] + i, factors[j, k], values, k * size + i)


@helper
def _place_nodes(
    u: np.ndarray, nodes: np.ndarray, at: int, count: int, mode: np.ndarray, lower: np.ndarray
) -> None:
    """u = mode + C′⁻¹ node, where CC′ is the curvature at the mode."""
    for a in range(mode.size - 1, -1, -1):
        fill(u[a], mode[a], count)
        add_multiple(u[a], 1.0 / lower[a, a], nodes[a, at:], count)
        for b in range(a + 1, mode.size):
            slope = lower[b, a] / lower[a, a]
            for k in range(count):
                u[a, k] -= slope * (u[b, k] - mode[b])


@helper
def _weigh_nodes(
    family: np.ndarray,
    size: int,
    own: np.ndarray,
    loaded: np.ndarray,
    work: np.ndarray,
    u: np.ndarray,
    log_weights: np.ndarray,
    chances: np.ndarray,
) -> float:
    """Each node's posterior chance. Returns the log of their sum before it is made 1."""
    count, top, total = log_weights.size, -np.inf, 0.0
    for k in range(count):
        for j in range(3):
            copy(work[j, k * size :], own[j], size)
        for a in range(len(u)):
            add_multiple(work[0, k * size :], u[a, k], loaded[a], size)
    family_rows(family, work[0], work[1, : count * size], work[2], work[3], work[4], work[5])
    _over_rows(chances, work[3], own[3], count, size)
    for k in range(count):
        chances[k] += log_weights[k]
        for a in range(len(u)):
            chances[k] -= 0.5 * u[a, k] * u[a, k]
        top = max(top, chances[k])
    for k in range(count):
        chances[k] = 0.0 if chances[k] < top - 300.0 else exp(chances[k] - top)
    for k in range(count):
        total += chances[k]
    for k in range(count):
        chances[k] /= total
    return top + np.log(total)


@helper
def _orthonormal(
    h: np.ndarray, nodes: np.ndarray, at: int, count: int, scores: np.ndarray, chances: np.ndarray
) -> None:
    """The functions h, times the chances. h₀ is 1, and the others come by Gram and Schmidt."""
    terms, j = len(nodes), len(nodes) + 1
    is_normal = 2 * len(h) == (terms + 1) * (terms + 2)
    for k in range(count):
        h[0, k] = np.sqrt(chances[k])
    for a in range(terms):  # In least squares the scores are linear in u, and add nothing.
        multiply(h[a + 1], h[0], nodes[a, at:], count)
        for b in range(a + 1):
            multiply(h[j + b], h[b + 1], nodes[a, at:] if is_normal else scores[a], count)
        j += a + 1
        if not is_normal:
            multiply(h[j], h[0], scores[a], count)
            j += 1
    for j in range(1, len(h)):
        least = 1e-16 * dot(h[j], h[j], count) + 1e-200
        for other in range(j):
            add_multiple(h[j], -dot(h[j], h[other], count), h[other], count)
        square = dot(h[j], h[j], count)
        factor = 1.0 / np.sqrt(square) if square > least else 0.0
        for k in range(count):
            h[j, k] *= factor
    for j in range(len(h) - 1, -1, -1):
        multiply(h[j], h[j], h[0], count)


@helper
def _powers(powers: np.ndarray, u: np.ndarray, count: int) -> None:
    """The first row has the chances. The others get those times each u_b, and then each u_b u_c."""
    for b in range(len(u)):
        multiply(powers[1 + b], powers[0], u[b], count)
        for c in range(b + 1):
            multiply(powers[_pair(len(u), b, c)], powers[1 + b], u[c], count)


@helper
def _pair(terms: int, b: int, c: int) -> int:
    return 1 + terms + max(b, c) * (max(b, c) + 1) // 2 + min(b, c)


@helper
def _gather(
    own: np.ndarray,
    plain: np.ndarray,
    counted: np.ndarray,
    loaded: np.ndarray,
    given: tuple[np.ndarray, ...],
    z: np.ndarray,
    places: np.ndarray,
    root: np.ndarray,
) -> None:
    """The level's z goes in `plain`, z times the counts in `counted`, and L′z in `loaded`."""
    for i in range(places.size):
        row = np.uint64(places[i])
        for j in range(4):
            own[j, i] = given[j][row]
        for a in range(len(z)):
            plain[a, i], counted[a, i], loaded[a, i] = z[a, row], z[a, row] * own[3, i], 0.0
    for a in range(len(z)):
        for b in range(a + 1):
            add_multiple(loaded[b], root[a, b], plain[a], places.size)


@helper
def _scatter(into: np.ndarray, places: np.ndarray, values: np.ndarray, times: np.ndarray) -> None:
    for i in range(places.size):
        into[np.uint64(places[i])] = values[i] * times[i]


@kernel
def integrate_levels(
    family: np.ndarray,
    eta: np.ndarray,
    y: np.ndarray,
    trials: np.ndarray,
    counts: np.ndarray,
    z: np.ndarray,
    order: np.ndarray,
    starts: np.ndarray,
    first_level: int,
    end_level: int,
    root: np.ndarray,
    entries: np.ndarray,
    nodes: np.ndarray,
    log_weights: np.ndarray,
    rules: np.ndarray,
    widths: np.ndarray,
    modes: np.ndarray,
    rows: np.ndarray,
    projections: np.ndarray,
    all_totals: np.ndarray,
    corners: np.ndarray,
    means: np.ndarray,
    roots: np.ndarray,
    value_only: bool,
) -> None:
    """A level's totals are its score in α, and then its log-likelihood."""
    terms, degree, extras = len(root), len(projections), corners.shape[1] - len(entries)
    room, most_nodes = 1, rules[-1] - rules[-2]
    for level in range(first_level, end_level):
        room = max(room, starts[level + 1] - starts[level] + LANES)
    own, work, by_extra = np.empty((4, room)), np.empty((7, room)), np.empty((2, extras * room))
    plain, counted = np.empty((terms, room)), np.empty((terms, room))
    loaded, lower = np.empty((terms, room)), np.ones((terms, terms))
    step, bend = np.empty(terms), np.zeros((extras, extras))
    u, scores = np.empty((terms, most_nodes)), np.empty((terms + 1, most_nodes))
    h, powers = np.empty((degree + 1, most_nodes)), np.empty((_pair(terms, terms, 0), most_nodes))
    sums = np.zeros((max(len(h), len(powers)), room))
    chances, score, first_powers = powers[0], scores[terms], powers[: terms + 1]
    for level in range(first_level, end_level):
        places, mode = order[starts[level] : starts[level + 1]], modes[level]
        size, place = places.size, level % len(corners)
        _gather(own, plain, counted, loaded, (eta, y, trials, counts), z, places, root)
        _find_mode(family, size, own, loaded, work, mode, step, lower)
        variance, rule = 0.0, 0
        for a in range(terms):
            variance += dot(loaded[a], loaded[a], size) / (size * lower[a, a] ** 2)
            all_totals[place, -1] -= np.log(lower[a, a])
        while rule < widths.size and variance > widths[rule] ** 2:
            rule += 1
        at, count = rules[rule], rules[rule + 1] - rules[rule]
        span = count * size
        if span > work.shape[1]:
            work, by_extra = np.zeros((7, span)), np.zeros((2, extras * span + LANES))
        _place_nodes(u, nodes, at, count, mode, lower)
        all_totals[place, -1] += _weigh_nodes(
            family, size, own, loaded, work, u, log_weights[at : at + count], chances
        )
        if value_only:
            continue

        for a in range(terms):
            _over_rows(scores[a], work[4], counted[a], count, size)
        _orthonormal(h, nodes, at, count, scores, chances)
        for a in range(terms):
            fill(score, 0.0, count)
            for b in range(a + 1):
                add_multiple(score, root[a, b], u[b], count)
            means[level, a] = dot(chances, score, count)
            for j in range(terms):
                roots[level, a, j] = dot(h[j + 1], score, count)
        _over_nodes(sums, work[4], h, count, size)
        for j in range(degree + 1):
            _scatter(rows[j + min(j, 1)], places, sums[j], own[3])

        _powers(powers, u, count)
        if extras:
            for k in range(count):
                for i in range(size):
                    work[6, k * size + i] = chances[k] * own[3, i]
            given = (span, family, work[0], work[1], work[2], span)
            call(family[EXTRA_ROWS], (*given, by_extra[0], by_extra[1], work[6], bend))
            for a in range(extras):
                for b in range(extras):
                    corners[place, a, b], bend[a, b] = corners[place, a, b] + bend[a, b], 0.0
        for p in range(corners.shape[1]):
            if p < extras:
                _over_rows(score, by_extra[0, p * span :], own[3], count, size)
                _over_nodes(sums, by_extra[1, p * span :], first_powers, count, size)
                _scatter(rows[2 + degree + p], places, sums[0], own[3])
            else:  # Entry (a, b) of L is the coefficient of the column z_a u_b.
                if p == extras:
                    _over_nodes(sums, work[5], powers, count, size)
                    _scatter(rows[1], places, sums[0], own[3])
                a, b = entries[p - extras, 0], entries[p - extras, 1]
                multiply(score, scores[a], u[b], count)
                _scatter(rows[2 + degree + p], places, sums[1 + b], counted[a])
            all_totals[place, p] += dot(chances, score, count)
            for j in range(degree):
                projections[j, level, p] = dot(h[j + 1], score, count)
            for other in range(max(p, extras), corners.shape[1]):
                c, d = entries[other - extras, 0], entries[other - extras, 1]
                if p < extras:
                    copy(work[6], sums[1 + d], size)
                else:
                    multiply(work[6], sums[_pair(terms, b, d)], plain[a], size)
                corners[place, other, p] += dot(work[6], counted[c], size)
