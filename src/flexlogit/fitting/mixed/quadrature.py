"""Adaptive Gauss–Hermite quadrature over each level's random effects b = L u, with u ~ N(0, I).

The marginal score is the posterior mean of the conditional one, and by Louis' (1982) identity

    information = E[conditional information] − Var[conditional score]

That variance is taken from the score's regression on a few orthonormal functions h_j(u): u itself,
and the level's scores in b and in L. It is exact for any column that is constant within a level or
has a random slope, and for least squares. So a row needs only its numbers Cov(residual, h_j).
"""

from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

from flexlogit.engine import parallel
from flexlogit.engine.chunks import CHUNK_ROWS, add_up, spans
from flexlogit.engine.jit import helper, kernel
from flexlogit.engine.rowmath import EXTRA_ROWS, dot, family_rows, packed
from flexlogit.engine.simd import call
from flexlogit.families import Family, Outcome
from flexlogit.fitting.sample import Grouping

# A level gets more nodes the wider its posterior is in eta, since it is then less like a normal.
_WIDTHS = np.array([0.55, 0.9, 1.4, 2.8, 6.0])
_LOGISTIC = np.pi**2 / 3  # The latent variance that those are for. A probit's edge is sharper.
_NODES = {1: (5, 9, 15, 61, 141, 321), 2: (5, 7, 9, 15, 31, 41), 3: (4, 5, 6, 7, 9, 11)}
_NODES |= {4: (3, 4, 4, 5, 6, 6)}
# The widest have a sharp edge and a long tail, for which the trapezoid rule does better.
_MOST_HERMITE, _REACH = 41, 10.0


class Posterior(NamedTuple):
    """α is the family's extra parameters, and then the entries of L.

    `loglik`, `score` and `corner` are sums, or else have a first axis for the levels.
    """

    loglik: Any
    residual: np.ndarray  # Each row's posterior mean.
    weight: np.ndarray
    loadings: np.ndarray  # (functions, rows): Cov(residual, h_j)
    across: np.ndarray  # (α, rows): E[−∂²l/∂α∂η]
    score: np.ndarray  # In α.
    corner: np.ndarray  # E[−∂²l/∂α∂α′]
    projections: np.ndarray  # (functions, levels, α): Cov(score in α, h_j)
    means: np.ndarray  # (levels, terms), of b.
    roots: np.ndarray  # (levels, terms, terms), of its covariance: Cov(b, h_j) for the first h.


@cache
def _rules(terms: int, is_normal: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """All nodes, their log weights over the normal density, and where each rule starts."""
    nodes, logs = [], []
    for count in (3,) * 6 if is_normal else _NODES.get(terms, (3,) * 6):
        x = np.linspace(-_REACH, _REACH, count)
        weights = np.exp(-(x**2) / 2)
        if count <= _MOST_HERMITE:
            x, weights = np.polynomial.hermite_e.hermegauss(count)
        grid = np.indices((count,) * terms).reshape(terms, -1).T
        nodes.append(x[grid])
        logs.append((np.log(weights / weights.sum()) + x**2 / 2)[grid].sum(axis=1))
    return packed(np.vstack(nodes)), np.hstack(logs), np.cumsum([0, *map(len, logs)])


@cache
def _lower(size: int) -> np.ndarray:
    return np.tri(size, dtype=bool)


def integrate(
    family: Family,
    eta: np.ndarray,
    outcome: Outcome,
    grouping: Grouping,
    root: np.ndarray,
    mask: np.ndarray,
    precision: float,
    wanted: Literal["sums", "by level", "loglik"] = "sums",
) -> Posterior:
    """`root` is L. `precision` multiplies each row's log-likelihood.

    With "loglik", nothing but each level's log-likelihood is filled in.
    """
    terms, levels, entries = len(root), len(grouping.names), np.array(mask.nonzero()).T.copy()
    extras = family.extra_count if family.has_scale else family.estimated
    size, degree = extras + len(entries), terms * (terms + 5 - 2 * family.is_least_squares) // 2
    modes = np.array(grouping.memory.get("modes", np.zeros((levels, terms))))
    rows, projections = np.empty((2 + degree + size, eta.size)), np.zeros((degree, levels, size))
    means, roots = np.empty((levels, terms)), np.empty((levels, terms, terms))
    counts, rules = outcome.counts * precision, _rules(terms, family.is_least_squares)
    widths = _WIDTHS * np.sqrt((family.link.latent_variance or _LOGISTIC) / _LOGISTIC)
    given = (
        *map(packed, (eta, outcome.y, outcome.trials, counts, grouping.z)),
        grouping.order.copy(),
    )

    def some(part: slice) -> tuple[np.ndarray, np.ndarray]:
        first, last = np.searchsorted(grouping.starts, [part.start, part.stop])
        count = 1 if wanted == "sums" else levels
        totals, corner = np.zeros((count, size + 1)), np.zeros((count, size, size))
        _integrate(
            family.compiled.copy(), *given, grouping.starts.copy(), first, last, packed(root),
            entries, *rules, widths, modes, rows, projections, totals, corner, means, roots,
            wanted == "loglik",
        )  # fmt: skip
        return totals, corner

    score, corner = add_up(parallel.in_order(some, spans(eta.size, 2 * CHUNK_ROWS)))
    grouping.memory["modes"] = modes
    if wanted == "sums":
        score, corner = score[0], corner[0]
    return Posterior(
        score.T[-1], rows[0], rows[1], rows[2 : 2 + degree], rows[2 + degree :], score[..., :-1],
        np.where(_lower(size), corner, corner.mT), projections, means, roots,
    )  # fmt: skip


@helper
def _back_solve(lower: np.ndarray, values: np.ndarray) -> None:
    for a in range(values.size - 1, -1, -1):
        for b in range(a + 1, values.size):
            values[a] -= lower[b, a] * values[b]
        values[a] /= lower[a, a]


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
        for i in range(size):
            eta[i] = own[0, i]
        for a in range(terms):
            for i in range(size):
                eta[i] += loaded[a, i] * mode[a]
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
        _back_solve(lower, step)
        for a in range(terms):
            mode[a] += step[a]
        if not length > 0.003:
            return


@helper
def _orthonormalise(chances: np.ndarray, count: int, h: np.ndarray) -> None:
    """Under the chances, by Gram and Schmidt; and in the end times the chances."""
    for j in range(1, len(h)):
        least = 1e-200
        for k in range(count):
            least += 1e-16 * chances[k] * h[j, k] * h[j, k]
        for other in range(j + 1):
            product = 0.0
            for k in range(count):
                product += chances[k] * h[j, k] * h[other, k]
            if other == j:
                product = 1.0 / np.sqrt(product) if product > least else 0.0
            for k in range(count):
                h[j, k] = h[j, k] * product if other == j else h[j, k] - product * h[other, k]
    for j in range(len(h)):
        for k in range(count):
            h[j, k] *= chances[k]


@helper
def _add_multiple(target: np.ndarray, factor: float, source: np.ndarray, size: int) -> None:
    for i in range(size):
        target[i] += factor * source[i]


@kernel
def _integrate(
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
    """A level's rows lie node after node in `work`. Its totals are its score and value."""
    terms, degree, extras = len(root), len(projections), corners.shape[1] - len(entries)
    most_rows, most_nodes = 1, rules[-1] - rules[-2]
    for level in range(first_level, end_level):
        most_rows = max(most_rows, starts[level + 1] - starts[level])
    own, found = np.empty((4, most_rows)), np.empty((len(rows), most_rows))
    plain, loaded = np.empty((terms, most_rows)), np.empty((terms, most_rows))
    weighted, work = np.empty(most_rows), np.empty((7, most_rows))
    step, lower, u = np.empty(terms), np.ones((terms, terms)), np.empty((most_nodes, terms))
    chances, h = np.empty(most_nodes), np.empty((degree + 1, most_nodes))
    scores, is_normal = np.empty((most_nodes, terms)), 2 * degree == terms * (terms + 3)
    by_extra, bend = np.empty((2, extras * most_rows)), np.zeros((extras, extras))
    for level in range(first_level, end_level):
        first, size, mode = starts[level], starts[level + 1] - starts[level], modes[level]
        totals, corner = all_totals[level % len(corners)], corners[level % len(corners)]
        for i in range(size):
            row = np.uint64(order[first + i])
            own[0, i], own[1, i], own[2, i], own[3, i] = eta[row], y[row], trials[row], counts[row]
            for a in range(terms):
                plain[a, i], loaded[a, i] = z[a, row], 0.0
            for j in range(len(rows)):
                found[j, i] = 0.0
        for a in range(terms):
            for b in range(a + 1):
                _add_multiple(loaded[b], root[a, b], plain[a], size)
        _find_mode(family, size, own, loaded, work, mode, step, lower)

        variance, rule = 0.0, 0
        for a in range(terms):
            variance += dot(loaded[a], loaded[a], size) / (size * lower[a, a] ** 2)
            totals[-1] -= np.log(lower[a, a])
        while rule < widths.size and variance > widths[rule] ** 2:
            rule += 1
        at, count = rules[rule], rules[rule + 1] - rules[rule]
        span = count * size
        if span > work.shape[1]:
            work, by_extra = np.empty((7, span)), np.empty((2, extras * span))
        for k in range(count):
            for a in range(terms):
                u[k, a] = nodes[at + k, a]
            _back_solve(lower, u[k])
            etas, ys, sizes = work[0, k * size :], work[1, k * size :], work[2, k * size :]
            for i in range(size):
                etas[i], ys[i], sizes[i] = own[0, i], own[1, i], own[2, i]
            for a in range(terms):
                u[k, a] += mode[a]
                _add_multiple(etas, u[k, a], loaded[a], size)
        family_rows(family, work[0], work[1, :span], work[2], work[3], work[4], work[5])

        top, total = -np.inf, 0.0
        for k in range(count):
            chances[k] = dot(work[3, k * size :], own[3], size) - 0.5 * dot(u[k], u[k], terms)
            chances[k] += log_weights[at + k]
            top = max(top, chances[k])
        for k in range(count):
            chances[k] = np.exp(chances[k] - top)
            total += chances[k]
        for k in range(count):
            chances[k] /= total
        totals[-1] += top + np.log(total)
        if value_only:
            continue
        for k in range(count):
            residual, weight, j = work[4, k * size :], work[5, k * size :], terms + 1
            for i in range(size):
                residual[i] *= own[3, i]
                weight[i] *= own[3, i]
            h[0, k] = 1.0
            for a in range(terms):
                scores[k, a] = dot(residual, plain[a], size)
                h[a + 1, k] = nodes[at + k, a]
            for a in range(terms):  # In least squares the scores are linear in u, and add nothing.
                source = h[a + 1, k] if is_normal else scores[k, a]
                for b in range(a + 1):
                    h[j, k], j = source * nodes[at + k, b], j + 1
                if not is_normal:
                    h[j, k], j = source, j + 1
        _orthonormalise(chances, count, h)
        for a in range(terms):
            for j in range(terms + 1):
                moment = 0.0
                for k in range(count):
                    moment += h[j, k] * dot(root[a], u[k], terms)
                if j:
                    roots[level, a, j - 1] = moment
                else:
                    means[level, a] = moment

        if extras:
            for k in range(count):
                for i in range(size):
                    work[6, k * size + i] = chances[k] * own[3, i]
            given = (span, family, work[0], work[1], work[2], span)
            call(family[EXTRA_ROWS], (*given, by_extra[0], by_extra[1], work[6], bend))
            for a in range(extras):
                for b in range(extras):
                    corner[a, b], bend[a, b] = corner[a, b] + bend[a, b], 0.0
        for k in range(count):
            residual, weight, chance = work[4, k * size :], work[5, k * size :], chances[k]
            for i in range(size):
                found[0, i] += chance * residual[i]
                found[1, i] += chance * weight[i]
            for j in range(degree):
                _add_multiple(found[2 + j], h[j + 1, k], residual, size)
            for p in range(len(corner)):
                if p < extras:
                    score = dot(by_extra[0, p * span + k * size :], own[3], size)
                    for i in range(size):
                        weighted[i] = by_extra[1, p * span + k * size + i] * own[3, i]
                else:  # Entry (a, b) of L is the coefficient of the column z_a u_b.
                    column, factor = plain[entries[p - extras, 0]], u[k, entries[p - extras, 1]]
                    score = factor * scores[k, entries[p - extras, 0]]
                    for i in range(size):
                        weighted[i] = factor * weight[i] * column[i]
                _add_multiple(found[2 + degree + p], chance, weighted, size)
                totals[p] += chance * score
                for j in range(degree):
                    projections[j, level, p] += h[j + 1, k] * score
                for other in range(max(p, extras), len(corner)):
                    a, b = entries[other - extras, 0], entries[other - extras, 1]
                    corner[other, p] += chance * u[k, b] * dot(weighted, plain[a], size)
        for j in range(len(rows)):
            for i in range(size):
                rows[j, np.uint64(order[first + i])] = found[j, i]
