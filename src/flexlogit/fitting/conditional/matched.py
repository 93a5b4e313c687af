"""The exact conditional likelihood of matched sets, for any number of cases in each.

Give a set any intercept, and its rows independent chances p. Given its m cases, the likelihood is
Π p^y (1 − p)^(1 − y) / P(m). That chance is the mean over t = 2πk/N of e^(−imt) Π(1 − p + p e^it),
exactly so once N is beyond the count's range. With the intercept that makes m the mean count, a few
dozen terms reach full precision however large the set. With ω their shares of the sum, and
q = p e^it/(1 − p + p e^it):

    E y = Σ ω q = π        Var y = diag(Σ ω q (1 − q)) + Σ ω q q′ − π π′
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from flexlogit.fitting.conditional.likelihood import Conditioned
from flexlogit.fitting.likelihood import Sweep
from flexlogit.fitting.rows import SATURATED_WEIGHT, Rows

_NEGLIGIBLE = 38.0  # Minus the log of a term's size.


def intercepts(
    eta: np.ndarray, sizes: np.ndarray, sets: np.ndarray, cases: np.ndarray
) -> np.ndarray:
    """At which each set expects so many cases, by Newton's method within a shrinking bracket."""
    totals = np.bincount(sets, sizes, cases.size)
    low, high = np.full(cases.size, np.inf), np.full(cases.size, -np.inf)
    np.minimum.at(low, sets, -eta)
    np.maximum.at(high, sets, -eta)
    even = special.logit(cases / totals)
    low, high, found = low + even, high + even, even - np.bincount(sets, sizes * eta) / totals
    for _ in range(100):
        chances = special.expit(eta + found[sets])
        gap = cases - np.bincount(sets, sizes * chances)
        if not np.abs(gap).max(initial=0.0) > 1e-6:
            break
        low, high = np.where(gap > 0, found, low), np.where(gap < 0, found, high)
        ahead = found + gap / (np.bincount(sets, sizes * chances * (1 - chances)) + 1e-100)
        found = np.where((low <= ahead) & (ahead <= high), ahead, (low + high) / 2)
    return found


class _Sets(NamedTuple):
    """Those with both a case and a control, which alone say anything."""

    rows: Rows
    places: np.ndarray  # Among all the rows.
    codes: np.ndarray
    sizes: np.ndarray  # Of the rows.
    cases: np.ndarray  # Of the sets, as the rest are.
    totals: np.ndarray
    weights: np.ndarray


class _Moments(NamedTuple):
    loglik: float
    chances: np.ndarray  # π
    variances: np.ndarray  # Σ ω q (1 − q)
    terms: list[tuple[np.ndarray, np.ndarray]]  # ω, with its conjugate's, and q.


class Matched(Conditioned):
    @cached_property
    def _sets(self) -> _Sets:
        (rows,) = self.chunks.items
        assert rows.sample.sets is not None
        codes, outcome = rows.sample.sets.exits, rows.outcome
        sizes = outcome.counts * outcome.trials
        cases, totals = (np.bincount(codes, each) for each in (outcome.counts * outcome.y, sizes))
        is_used = (cases > 0) & (cases < totals)
        places = np.flatnonzero(is_used[codes])
        weights = np.bincount(codes, sizes * outcome.weights)[is_used] / totals[is_used]
        own, codes = rows.take(places), (np.cumsum(is_used) - 1)[codes[places]]
        return _Sets(own, places, codes, sizes[places], cases[is_used], totals[is_used], weights)

    def _terms(
        self, chances: np.ndarray, rest: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        sets = self._sets
        variance = np.bincount(sets.codes, sets.sizes * chances * rest)
        nodes = np.minimum(np.maximum(sets.cases, sets.totals - sets.cases), 9 * variance**0.5 + 30)
        nodes = 2 * np.ceil(nodes / 2) + 1  # Odd, since at t = π a factor can vanish.
        for k in range(int(nodes.max()) // 2 + 1):
            angle = 2 * np.pi * k / nodes
            is_live = (2 * k < nodes) & (variance * (1 - np.cos(angle)) < _NEGLIGIBLE)
            if not is_live.any():
                return
            turned = chances * np.exp(1j * angle * is_live)[sets.codes]
            factors = rest + turned
            size, phase = (
                np.bincount(sets.codes, sets.sizes * each)
                for each in (np.log(np.abs(factors)), np.angle(factors))
            )
            term = np.exp(size + 1j * (phase - sets.cases * angle)) * is_live
            yield term * (2 if k else 1) / nodes, turned / factors

    def _moments(self, coefficients: np.ndarray) -> _Moments:
        sets = self._sets
        outcome, eta = sets.rows.outcome, np.clip(sets.rows.eta(coefficients), -300, 300)
        eta += intercepts(eta, sets.sizes, sets.codes, sets.cases)[sets.codes]
        terms = list(self._terms(special.expit(eta), special.expit(-eta)))
        chance = sum(term.real for term, _ in terms)
        terms = [(term / chance, q) for term, q in terms]
        own = outcome.counts * outcome.y * eta - sets.sizes * np.logaddexp(0.0, eta)
        loglik = sets.weights @ (np.bincount(sets.codes, own) - np.log(chance))
        first, second = (
            sum((term[sets.codes] * q**power).real for term, q in terms) for power in (1, 2)
        )
        return _Moments(float(loglik), np.asarray(first), np.asarray(first - second), terms)

    def partial(self, coefficients: np.ndarray, has_gram: bool) -> Sweep:
        sets, (loglik, chances, variances, terms) = self._sets, self._moments(coefficients)
        matrix, outcome, weights = sets.rows.matrix, sets.rows.outcome, sets.weights[sets.codes]
        expected, information = weights * sets.sizes * chances, np.zeros(0)
        residual = weights * outcome.counts * outcome.y - expected

        def summed(values: np.ndarray) -> np.ndarray:
            return matrix.sums_by(sets.codes, sets.cases.size, sets.sizes * values)

        if has_gram:
            information = matrix.gram(weights * sets.sizes * variances)
            for term, q in terms:
                gaps = summed(q.real - chances) + 1j * summed(q.imag)
                information += (gaps.T * (sets.weights * term) @ gaps).real
        moments = np.array([residual**2 @ (1 / outcome.counts), expected.sum()])
        saturated = int(np.count_nonzero(np.minimum(chances, 1 - chances) < SATURATED_WEIGHT))
        return Sweep(loglik, matrix.sums(residual), information, saturated, moments)

    def expectations(self, coefficients: np.ndarray) -> list[np.ndarray]:
        sets, (rows,) = self._sets, self.chunks.items
        expected = rows.outcome.y.copy()  # A set with no contrast could not have been otherwise.
        expected[sets.places] = self._moments(coefficients).chances * sets.rows.outcome.trials
        return [expected]

    def centres(self, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        sets, (rows,) = self._sets, self.chunks.items
        shares = sets.sizes * self._moments(coefficients).chances / sets.cases[sets.codes]
        centres = rows.matrix.to_dense().copy()
        means = sets.rows.matrix.sums_by(sets.codes, sets.cases.size, shares)
        centres[:, sets.places] = means[sets.codes].T
        return centres, None
