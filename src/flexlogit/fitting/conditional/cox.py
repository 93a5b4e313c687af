"""Cox's partial likelihood, with Efron's rule for ties.

At a time with d events of mean weight w̄, let S and E be the sums of w e^η over those at risk and
over the events, and S₁ and E₁ the same sums times x. With f = j/d for j = 0 … d − 1:

    log-likelihood   Σ w y η − w̄ Σ log(S − f E)
    hazard           w̄ Σ 1/(S − f E), of which an event is spared w̄ Σ f/(S − f E)
    information      Σ w μ x x′ − w̄ Σ (S₁ − f E₁)(S₁ − f E₁)′/(S − f E)²

μ is a row's expected events, e^η times the hazard that it has been through. Rows are summed by the
cell in which they leave, in any order, and running sums over the cells do the rest.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from flexlogit.engine.chunks import Chunks
from flexlogit.engine.jit import kernel
from flexlogit.engine.rowmath import exp, packed
from flexlogit.fitting.conditional.likelihood import LEAST_EXPECTED, Conditioned
from flexlogit.fitting.likelihood import Sweep
from flexlogit.fitting.rows import SATURATED_WEIGHT, Rows
from flexlogit.fitting.sample import RiskSets, sorting

_BLOCK_VALUES = 1_000_000  # Sums by cell are held for no more cells at once than fill this.
_FEWEST_CELLS = 100
HAZARD, SPARED, SQUARES, CROSSED, SPARED_SQUARES, LOGS = range(6)
_NONE = np.zeros(0)


@dataclass(frozen=True, eq=False)
class _Chunk:
    rows: Rows
    sets: RiskSets
    labels: np.ndarray  # Twice the cell of exit, plus one for an event.
    shares: np.ndarray  # Empty if all are 1.

    @classmethod
    def of(cls, rows: Rows) -> _Chunk:
        sets, outcome = rows.sample.sets, rows.outcome
        assert sets is not None
        is_even = not (outcome.has_counts or outcome.has_weights)
        labels = 2 * sets.exits + (outcome.y > 0)
        return cls(rows, sets, labels, _NONE if is_even else packed(outcome.shares))

    @property
    def entries(self) -> np.ndarray:
        return self.labels[:0] if self.sets.entries is None else self.sets.entries

    @cached_property
    def _ranges(self) -> list[tuple[int, int]]:
        return [
            (each.min(initial=2**62), each.max(initial=0) + 1)
            for each in (self.labels, self.entries)
        ]

    @cached_property
    def _orders(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return [(order := sorting(each), each[order]) for each in (self.labels, self.entries)]

    def sums(self, risks: np.ndarray, side: int, low: int, high: int) -> tuple[int, np.ndarray]:
        """Of w e^η x, by those of these labels (side 0) or cells of entry (side 1) that it has;
        after the first one's place among them.
        """
        matrix, labels = self.rows.matrix, self.entries if side else self.labels
        first, end = np.clip(self._ranges[side], low, high).tolist()
        if first >= end:
            return 0, np.zeros((0, matrix.pieces.width))
        if (first, end) != self._ranges[side]:
            order, ordered = self._orders[side]
            rows = order[slice(*ordered.searchsorted([first, end]))]
            matrix, labels, risks = matrix.take(rows), labels[rows], risks[rows]
        return first - low, matrix.sums_by(labels - first, end - first, risks)


class Hazard(NamedTuple):
    """At some coefficients."""

    parts: Chunks[tuple[_Chunk, np.ndarray]]  # With each row's w e^η.
    table: np.ndarray  # By cell, in the rows HAZARD to LOGS.
    linear: float  # Σ w y η


def running(values: np.ndarray, owners: np.ndarray, is_backward: bool = False) -> np.ndarray:
    """Sums along the first axis, within each stratum."""
    sums = np.array(values, order="C").reshape(len(values), -1)
    _accumulate(sums, owners, is_backward)
    return sums.reshape(values.shape)


class Cox(Conditioned):
    @cached_property
    def _chunks(self) -> Chunks[_Chunk]:
        return self.chunks.derive(_Chunk.of)

    @property
    def _owners(self) -> np.ndarray:
        return self._chunks.items[0].sets.owners

    @cached_property
    def events(self) -> np.ndarray:
        """In each cell: their number, and their weight."""

        def tally(chunk: _Chunk) -> np.ndarray:
            rows = np.flatnonzero(chunk.labels & 1)
            outcome, cells = chunk.rows.outcome.take(rows), chunk.sets.exits[rows]
            parts = outcome.counts * (outcome.weights > 0), outcome.shares
            return np.array([np.bincount(cells, each, self._owners.size) for each in parts])

        return self._chunks.total(tally)

    def hazard(self, coefficients: np.ndarray) -> Hazard:
        owners = self._owners

        def risks(chunk: _Chunk) -> tuple[np.ndarray, np.ndarray, float]:
            values, sums = chunk.rows.eta(coefficients), np.zeros((owners.size, 2))
            return values, sums, _risks(values, chunk.shares, chunk.labels, chunk.entries, sums)

        values, sums, linear = zip(*self._chunks.map(risks), strict=True)
        others, events = np.sum(sums, axis=0).T
        table = np.zeros((6, owners.size))
        _efron(running(others + events, owners, True), packed(events), self.events, table)
        return Hazard(Chunks(zip(self._chunks.items, values, strict=True)), table, sum(linear))

    def blocks(self, hazard: Hazard) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Some cells, with their S₁ and E₁; the latest first."""
        owners, width = self._owners, self._chunks.items[0].rows.matrix.pieces.width
        size, later = max(_BLOCK_VALUES // width, _FEWEST_CELLS), np.zeros(width)

        def summed(side: int, low: int, high: int) -> np.ndarray:
            sums = np.zeros((high - low, width))
            for first, own in hazard.parts.map(lambda part: part[0].sums(part[1], side, low, high)):
                sums[first : first + len(own)] += own
            return sums

        for high in range(owners.size, 0, -size):
            low = max(high - size, 0)
            sums = summed(0, 2 * low, 2 * high)
            at_risk = sums[::2] + sums[1::2]
            if self._chunks.items[0].entries.size:
                at_risk -= summed(1, low, high)
            at_risk[-1] += later * (high < owners.size and owners[high] == owners[high - 1])
            _accumulate(at_risk, owners[low:high], True)
            later = at_risk[0]
            yield slice(low, high), at_risk, sums[1::2]

    def partial(
        self, coefficients: np.ndarray, has_gram: bool, scales: np.ndarray | None = None
    ) -> Sweep:
        """`scales` multiply each cell's part of the score and of the information."""
        hazard = self.hazard(coefficients)
        table = hazard.table if scales is None else hazard.table * scales
        passed = running(table[HAZARD], self._owners)
        arguments = passed, table[SPARED], _NONE if scales is None else scales, has_gram
        gradient, information, totals = hazard.parts.total(_sweep, *arguments)
        for cells, at_risk, events in self.blocks(hazard) if has_gram else ():
            squares, crossed, spared = table[SQUARES:LOGS, cells, None]
            information -= at_risk.T @ (squares * at_risk)
            if (tied := np.flatnonzero(crossed)).size:
                half = events[tied].T @ (crossed * at_risk - 0.5 * spared * events)[tied]
                information += half + half.T
        loglik = hazard.linear - float(hazard.table[LOGS].sum())
        return Sweep(loglik, gradient, information, int(totals[2]), totals[:2])

    def expectations(self, coefficients: np.ndarray) -> list[np.ndarray]:
        table = self.hazard(coefficients).table
        passed = running(table[HAZARD], self._owners)

        def expected(chunk: _Chunk) -> np.ndarray:
            relative = np.exp(np.clip(chunk.rows.eta(coefficients), -200, 200))
            return relative * over_follow_up(passed, table[SPARED], chunk.sets, chunk.labels & 1)

        return list(self._chunks.map(expected))

    def scores(self, coefficients: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For rows in one chunk, in their rows: e^η ∫ x̄ dΛ, and x̄ at any event."""
        hazard, (chunk,) = self.hazard(coefficients), self._chunks.items
        table, width = hazard.table * scales, chunk.rows.matrix.pieces.width
        steps, spared, means = np.zeros((3, self._owners.size, width))
        for cells, at_risk, events in self.blocks(hazard):
            own = table[:, cells, None]
            steps[cells] = own[SQUARES] * at_risk - own[CROSSED] * events
            spared[cells] = own[CROSSED] * at_risk - own[SPARED_SQUARES] * events
            means[cells] = own[HAZARD] * at_risk - own[SPARED] * events
        means /= np.maximum(self.events[1, :, None], 1e-300)
        is_event = chunk.labels[:, None] & 1
        passed = over_follow_up(running(steps, self._owners), spared, chunk.sets, is_event)
        relative = np.exp(np.clip(chunk.rows.eta(coefficients), -200, 200))
        return relative[:, None] * passed, is_event * means[chunk.sets.exits]

    def centres(self, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """A row's score is w [y (x − x̄) − e^η ∫ (x − x̄) dΛ] (Lin and Wei, 1989)."""
        passed, at_event = self.scores(coefficients, np.ones(self._owners.size))
        (expected,), (rows,) = self.expectations(coefficients), self.chunks.items
        centres = passed.T / np.maximum(expected, LEAST_EXPECTED)
        return centres, rows.outcome.weights * (rows.outcome.y * centres - at_event.T)


def over_follow_up(
    passed: np.ndarray, spared: np.ndarray, sets: RiskSets, is_event: np.ndarray
) -> np.ndarray:
    """What running sums by cell gain between each row's entry and its exit."""
    found = passed[sets.exits] - is_event * spared[sets.exits]
    return found if sets.entries is None else found - passed[sets.entries]


def _sweep(
    part: tuple[_Chunk, np.ndarray],
    passed: np.ndarray,
    spared: np.ndarray,
    scales: np.ndarray,
    has_gram: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    (chunk, risks), totals = part, np.zeros(3)
    terms, matrix = np.empty((2, risks.size)), chunk.rows.matrix
    _residuals(
        risks, chunk.shares, chunk.labels, chunk.entries, passed, spared, scales, terms, totals
    )
    if chunk.rows.outcome.has_counts:
        totals[0] = terms[0] ** 2 @ (1 / chunk.rows.outcome.counts)
    return matrix.sums(terms[0]), matrix.gram(terms[1]) if has_gram else _NONE, totals


@kernel
def _risks(
    values: np.ndarray,
    shares: np.ndarray,
    labels: np.ndarray,
    entries: np.ndarray,
    sums: np.ndarray,
) -> float:
    """Turns η into w e^η, and adds that up by label, less those who enter. Returns Σ w y η."""
    linear, flat = 0.0, sums.reshape(-1)
    for i in range(values.size):
        values[i] = -200.0 if values[i] < -200.0 else 200.0 if values[i] > 200.0 else values[i]
        linear += (labels[i] & 1) * values[i] * (shares[i] if shares.size else 1.0)
    for i in range(values.size):
        values[i] = exp(values[i])
    for i in range(shares.size):
        values[i] *= shares[i]
    for i in range(values.size):
        flat[np.uint64(labels[i])] += values[i]
    for i in range(entries.size):
        flat[np.uint64(2 * entries[i])] -= values[i]
    return linear


@kernel
def _accumulate(sums: np.ndarray, owners: np.ndarray, is_backward: bool) -> None:
    for step in range(1, owners.size):
        cell = owners.size - 1 - step if is_backward else step
        last = cell + 1 if is_backward else cell - 1
        if owners[cell] == owners[last]:
            for column in range(sums.shape[1]):
                sums[cell, column] += sums[last, column]


@kernel
def _efron(at_risk: np.ndarray, failing: np.ndarray, events: np.ndarray, out: np.ndarray) -> None:
    for cell in range(at_risk.size):
        count = int(events[0, cell] + 0.5)
        whole = max(at_risk[cell], failing[cell])  # Late entries are subtracted, with rounding.
        for j in range(count):
            share, mean = j / count, events[1, cell] / count
            inverse = 1.0 / (whole - share * failing[cell])
            out[HAZARD, cell] += mean * inverse
            out[SPARED, cell] += mean * inverse * share
            out[SQUARES, cell] += mean * inverse * inverse
            out[CROSSED, cell] += mean * inverse * inverse * share
            out[SPARED_SQUARES, cell] += mean * inverse * inverse * share * share
            out[LOGS, cell] -= mean * np.log(inverse)


@kernel
def _residuals(
    risks: np.ndarray,
    shares: np.ndarray,
    labels: np.ndarray,
    entries: np.ndarray,
    passed: np.ndarray,
    spared: np.ndarray,
    scales: np.ndarray,
    out: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Each row's w (y − μ) and w μ; and in all the first's square, the second, and the rows that
    were at risk and yet expect next to nothing.
    """
    squares, weight, saturated = 0.0, 0.0, 0.0
    for i in range(risks.size):
        cell, event = np.uint64(labels[i] >> 1), float(labels[i] & 1)
        hazard = passed[cell] - event * spared[cell]
        if entries.size:
            hazard -= passed[np.uint64(entries[i])]
        event *= (shares[i] if shares.size else 1.0) * (scales[cell] if scales.size else 1.0)
        out[0, i], out[1, i] = event - risks[i] * hazard, risks[i] * hazard
        squares, weight = squares + out[0, i] * out[0, i], weight + out[1, i]
        saturated += (out[1, i] > 0.0) & (out[1, i] < SATURATED_WEIGHT)
    totals[0], totals[1], totals[2] = squares, weight, saturated
