"""What Cox's likelihood and the conditional one share.

Neither depends on the intercept. The term −½ D (m′θ)², for D events whose mean row is m, gives it
a value and the information that a Poisson model's has, and changes nothing else. So the rest of
the library sees an ordinary model.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import linalg

from flexlogit.engine.algebra import whitening
from flexlogit.engine.basis import Basis
from flexlogit.engine.chunks import Chunks
from flexlogit.engine.matrix import Matrix
from flexlogit.families import Family, Outcome
from flexlogit.fitting.likelihood import Likelihood, Sweep
from flexlogit.fitting.rows import Rows
from flexlogit.fitting.sample import Sample

_LOST = 1e-7  # The share of its information that a separated direction keeps.
_DIFFERENCE = 1e-3  # In eta.
LEAST_EXPECTED = 1e-60


def _same(rows: Rows) -> Rows:
    """Chunks that are made in passing are kept, since a pass here has two stages."""
    return rows


def _joined(parts: list[Rows]) -> Rows:
    """Of independent rows, which alone may come in several chunks."""
    sets: Any = [each.sample.sets for each in parts]
    entries = None if sets[0].entries is None else np.concatenate([each.entries for each in sets])
    whole = replace(sets[0], exits=np.concatenate([each.exits for each in sets]), entries=entries)
    matrix = Matrix.joined([each.matrix for each in parts])
    return Rows(matrix, Outcome.joined([each.outcome for each in parts]), Sample(sets=whole))


def _event_sums(rows: Rows) -> tuple[float, np.ndarray]:
    events = rows.outcome.shares * rows.outcome.y
    return float(events.sum()), rows.matrix.sums(events)


class Conditioned(Likelihood):
    is_by_row = False

    def on(self, chunks: Chunks[Rows], family: Family, basis: Basis | None) -> Self:
        return type(self)(Chunks(chunks.map(_same)), family, basis)

    def partial(self, coefficients: np.ndarray, has_gram: bool) -> Sweep:
        """Without the term that holds the intercept."""
        raise NotImplementedError

    def expectations(self, coefficients: np.ndarray) -> list[np.ndarray]:
        """For each chunk, its rows' expected events."""
        raise NotImplementedError

    def centres(self, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """For rows in one chunk: the mean columns of those that each is compared with, and any
        `Rows.rest`.
        """
        raise NotImplementedError

    @cached_property
    def _anchor(self) -> tuple[float, np.ndarray]:
        events, sums = self.chunks.total(_event_sums)
        return events, sums / events

    def sweep(self, coefficients: np.ndarray, has_gram: bool = True) -> Sweep:
        found, (events, mean) = self.partial(coefficients, has_gram), self._anchor
        level = float(mean @ coefficients)
        return found._replace(
            loglik=found.loglik - 0.5 * events * level**2,
            gradient=found.gradient - events * level * mean,
            information=found.information + events * np.outer(mean, mean)
            if has_gram
            else found.information,
        )

    def full(self, parameters: np.ndarray, observations: float) -> tuple[float, float]:
        loglik = self.at(parameters).loglik
        return loglik, -2 * loglik

    def conditional(self, coefficients: np.ndarray) -> Chunks[Rows]:
        """As Poisson rows, with the baseline in their offsets."""

        def shifted(part: tuple[Rows, np.ndarray]) -> Rows:
            rows, expected = part
            offset = np.log(np.maximum(expected, LEAST_EXPECTED)) - rows.matrix.times(coefficients)
            trials = np.broadcast_to(1.0, len(rows))
            return replace(rows, outcome=replace(rows.outcome, offset=offset, trials=trials))

        parts = zip(self.chunks.items, self.expectations(coefficients), strict=True)
        return Chunks(parts).derive(shifted)

    def linearised(self, coefficients: np.ndarray) -> Chunks[Rows]:
        if len(self.chunks.items) > 1:
            return self.on(Chunks([_joined(self.chunks.items)]), self.family, None).linearised(
                coefficients
            )
        (rows,), (centres, rest) = self.conditional(coefficients).items, self.centres(coefficients)
        centres -= self._anchor[1][:, None]
        outcome = replace(rows.outcome, offset=rows.outcome.offset + coefficients @ centres)
        matrix = Matrix.of(rows.matrix.to_dense() - centres)
        return Chunks([replace(rows, matrix=matrix, outcome=outcome, rest=rest)])

    def diverging(self, parameters: np.ndarray, unpenalised: np.ndarray) -> np.ndarray:
        """Those along which the information has all but vanished."""
        free, own = np.ix_(unpenalised, unpenalised), self.at(parameters).information
        root = whitening(
            self.in_parameters(self.sweep(self.coefficients(0 * parameters)).information)[free]
        )
        shares, vectors = linalg.eigh(root.T @ own[free] @ root)
        found = root @ vectors[:, shares < _LOST]
        directions = np.zeros((parameters.size, found.shape[1]))
        if found.size:  # In echelon form, what is left of the other coefficients is plainly noise.
            pivots = linalg.qr(found.T, pivoting=True)[2][: found.shape[1]]
            found = found @ np.linalg.inv(found[pivots])
            directions[unpenalised] = found * (np.abs(found) > 1e-4)
        return directions

    def jeffreys(
        self, parameters: np.ndarray, is_free: np.ndarray
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """Firth's penalty, as in Heinze and Schemper (2001). With I⁻¹ = Σ r r′, the gradient of
        ½ log det I is minus half the sum of the score's second derivatives along each r.
        """
        _, gradient, information, *_ = self.at(parameters)
        own, slope = information[np.ix_(is_free, is_free)], np.zeros(parameters.size)
        if not np.isfinite(own).all():
            return -np.inf, slope, np.zeros_like(information)
        for column in whitening(own).T:
            direction = np.zeros(parameters.size)
            direction[is_free] = column
            step = _DIFFERENCE / np.abs(direction).max()
            ends = (self.coefficients(parameters + side * step * direction) for side in (-1, 1))
            both = self.in_parameters(np.add(*(self.sweep(each, False).gradient for each in ends)))
            slope -= (both - 2 * gradient) / (2 * step**2)
        return 0.5 * np.linalg.slogdet(own)[1], slope, np.zeros_like(information)
