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
from flexlogit.engine.rowmath import packed
from flexlogit.families import Family, Outcome
from flexlogit.fitting.mixed.levels import integrate_levels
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
    """The nodes, in columns; log weights over the normal density; where each rule starts."""
    nodes, logs = [], []
    for count in (3,) * 6 if is_normal else _NODES.get(terms, (3,) * 6):
        x = np.linspace(-_REACH, _REACH, count)
        weights = np.exp(-(x**2) / 2)
        if count <= _MOST_HERMITE:
            x, weights = np.polynomial.hermite_e.hermegauss(count)
        grid = np.indices((count,) * terms).reshape(terms, -1).T
        nodes.append(x[grid])
        logs.append((np.log(weights / weights.sum()) + x**2 / 2)[grid].sum(axis=1))
    return packed(np.vstack(nodes).T), np.hstack(logs), np.cumsum([0, *map(len, logs)])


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
        integrate_levels(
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
