"""The exact conditional likelihood of matched sets, for any number of cases in each.

Give a set any intercept, and its rows independent chances p. Given its m cases, the likelihood is
Π p^y (1 − p)^(1 − y) / P(m). That chance is the mean over t = 2πk/N of e^(−imt) Π(1 − p + p e^it),
exactly so once N is beyond the count's range. With the intercept that makes m the mean count, a few
dozen terms reach full precision however large the set. With ω their shares of the sum, and
q = p e^it/(1 − p + p e^it):

    E y = Σ ω q = π        Var y = diag(Σ ω q (1 − q)) + Σ ω q q′ − π π′
"""

from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import special

from flexlogit.engine.jit import kernel
from flexlogit.fitting.conditional.likelihood import Conditioned
from flexlogit.fitting.likelihood import Sweep
from flexlogit.fitting.rows import SATURATED_WEIGHT, Rows

_NEGLIGIBLE = 38.0  # Minus the log of a term's size.
_BLOCK = 100_000  # Of the sets' sums, which stay in the cache until they are multiplied.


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
    """Those with both a case and a control, which alone say anything. Rows are in their order."""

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
    shares: np.ndarray  # (sets, terms): ω, with its conjugate's.
    turned: np.ndarray  # (rows, terms): q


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
        places = places[np.argsort(codes[places], kind="stable")]
        weights = np.bincount(codes, sizes * outcome.weights)[is_used] / totals[is_used]
        own, codes = rows.take(places), (np.cumsum(is_used) - 1)[codes[places]]
        return _Sets(own, places, codes, sizes[places], cases[is_used], totals[is_used], weights)

    def _nodes(self, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each set and term: e^it, and what multiplies the product over its rows."""
        cases, totals = self._sets.cases[:, None], self._sets.totals[:, None]
        nodes = np.minimum(np.maximum(cases, totals - cases), 9 * variance**0.5 + 30)
        nodes = 2 * np.ceil(nodes / 2) + 1  # Odd, since at t = π a factor can vanish.
        widest = np.arccos(np.maximum(1 - _NEGLIGIBLE / (variance + 1e-200), -1.0))
        last = np.floor(widest * nodes / (2 * np.pi))
        k = np.arange(last.max() + 1)
        angles = 2 * np.pi * k / nodes * (k <= last)
        counts = (k <= last) * (1 + (k > 0))  # A term stands for its conjugate too.
        return np.exp(1j * angles), np.exp(-1j * cases * angles) * (counts / nodes)

    def _moments(self, coefficients: np.ndarray) -> _Moments:
        sets = self._sets
        outcome, eta = sets.rows.outcome, np.clip(sets.rows.eta(coefficients), -300, 300)
        eta += intercepts(eta, sets.sizes, sets.codes, sets.cases)[sets.codes]
        chances, rest = special.expit(eta), special.expit(-eta)
        turns, shares = self._nodes(np.bincount(sets.codes, sets.sizes * chances * rest)[:, None])
        turned = np.empty((eta.size, turns.shape[1]), dtype=complex)
        _multiply(chances, rest, sets.sizes, sets.codes, turns, shares, turned)
        chance = shares.real.sum(axis=1)
        shares /= chance[:, None]
        own = outcome.counts * outcome.y * eta - sets.sizes * np.logaddexp(0.0, eta)
        loglik = sets.weights @ (np.bincount(sets.codes, own) - np.log(chance))
        _averages(sets.codes, shares, turned, chances, rest)
        return _Moments(float(loglik), chances, rest, shares, turned)

    def _between_rows(self, moments: _Moments) -> np.ndarray:
        """Σ ω g g′ over the sets and terms, where g = Σ (q − π) x over a set's rows."""
        sets, width, terms = (
            self._sets,
            self._sets.rows.matrix.pieces.width,
            moments.shares.shape[1],
        )
        firsts = np.append(
            np.arange(0, sets.cases.size, _BLOCK // (width * terms) + 1), sets.cases.size
        )
        shares, total = sets.weights[:, None] * moments.shares, np.zeros((width, width))
        for first, last in pairwise(firsts.tolist()):
            own = np.arange(*sets.codes.searchsorted([first, last]))
            gaps = (moments.turned[own] - moments.chances[own, None]) * sets.sizes[own, None]
            sums = np.zeros((width, last - first, terms), dtype=complex)
            entries = sets.rows.matrix.take(own).entries()
            _add_by_set(*entries, sets.codes[own] - first, gaps.view(float), sums.view(float))
            sides = sums, (sums * shares[first:last]).conj()
            left, right = (each.view(float).reshape(width, -1) for each in sides)
            total += left @ right.T
        return total

    def partial(self, coefficients: np.ndarray, has_gram: bool) -> Sweep:
        sets, found = self._sets, self._moments(coefficients)
        loglik, chances, variances, *_ = found
        matrix, outcome, weights = sets.rows.matrix, sets.rows.outcome, sets.weights[sets.codes]
        expected, information = weights * sets.sizes * chances, np.zeros(0)
        residual = weights * outcome.counts * outcome.y - expected
        if has_gram:
            information = matrix.gram(weights * sets.sizes * variances) + self._between_rows(found)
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


@kernel
def _multiply(
    chances: np.ndarray,
    rest: np.ndarray,
    sizes: np.ndarray,
    codes: np.ndarray,
    turns: np.ndarray,
    products: np.ndarray,
    turned: np.ndarray,
) -> None:
    """Each set's products take (1 − p + p e^it)^size from each row, whose q goes to `turned`."""
    for i in range(chances.size):
        for k in range(turns.shape[1]):
            part = chances[i] * turns[codes[i], k]
            factor = rest[i] + part
            turned[i, k] = part * factor.conjugate() * (1 / (factor.real**2 + factor.imag**2))
            products[codes[i], k] *= factor if sizes[i] == 1 else factor ** sizes[i]


@kernel
def _averages(
    codes: np.ndarray,
    shares: np.ndarray,
    turned: np.ndarray,
    means: np.ndarray,
    variances: np.ndarray,
) -> None:
    """Σ ω q, and Σ ω q (1 − q)."""
    for i in range(codes.size):
        mean = variance = 0.0
        for k in range(turned.shape[1]):
            term = shares[codes[i], k] * turned[i, k]
            mean, variance = mean + term.real, variance + (term * (1 - turned[i, k])).real
        means[i], variances[i] = mean, variance


@kernel
def _add_by_set(
    columns: np.ndarray,
    values: np.ndarray,
    codes: np.ndarray,
    weights: np.ndarray,
    sums: np.ndarray,
) -> None:
    for i in range(codes.size):
        for entry in range(columns.shape[1]):
            column, value = columns[i, entry], values[i, entry]
            if value != 0.0:
                for k in range(weights.shape[1]):
                    sums[column, codes[i], k] += value * weights[i, k]
