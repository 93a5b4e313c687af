"""The log-likelihood as a quadratic in every change that some candidates allow.

With the null model's terms profiled out, changes with columns S reach value + ½ t_S′ I_SS⁻¹ t_S.
That is exact for least squares, and otherwise one Newton step from the fit at which it is taken.
Each stop has a step's column and a kink's, and I = (their own products) − left′ right.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from flexlogit.engine.algebra import whitening
from flexlogit.engine.rowmath import packed
from flexlogit.families import Family
from flexlogit.fitting.rows import Rows
from flexlogit.methods.change import mixed
from flexlogit.methods.change.cells import Above, cell_sums, products
from flexlogit.methods.change.null import Anchor, Null
from flexlogit.methods.change.series import Columns
from flexlogit.methods.change.shapes import BOTH, STEP, Shape


@dataclass(frozen=True)
class Quadratic:
    """Stops run along the last axis. The first has the step's column, and then any kink's."""

    stops: np.ndarray
    value: float
    scores: np.ndarray  # t
    powers: np.ndarray  # Σ w m² (1, z, z²) above each stop.
    left: np.ndarray
    right: np.ndarray
    totals: np.ndarray  # The powers of all rows; zeros if the rows are tied together.
    floor: np.ndarray  # A column with no more information than this is spanned by the others.

    @classmethod
    def at(
        cls, null: Null, shape: Shape, stops: np.ndarray, anchor: Anchor | None, bends: bool = False
    ) -> Self:
        """Kinks' columns are there if the shape or `bends` asks for them."""
        kinds, fit, group = 1 + (shape.bends or bends), null.fit, null.series.candidates.group
        if null.is_tied:
            return cls._marginal(null, shape, stops, anchor, kinds)
        changes = anchor.changes if anchor else ()
        size, likelihood = len(changes) * shape.changes, fit.likelihood
        own, rest = np.split((anchor.fit if anchor else fit).parameters, [size])
        arguments = likelihood.coefficients(rest), partial(shape.columns, changes=changes), own
        value, gradient, information, *cells = null.series.chunks.total(
            _working_sums, fit.family.expected, *arguments, stops, group
        )
        sums = Above.of(cells[0], cells[1], likelihood)
        information = likelihood.in_parameters(information) + np.diag(fit.penalty)
        root = whitening(information, 1e-7 * fit.family.can_separate)
        gradient = (likelihood.in_parameters(gradient) - fit.penalty * rest) @ root
        value += 0.5 * (gradient @ gradient - fit.penalty @ rest**2)
        across, scores = (
            (sums.across[:kinds, 1:] @ root).transpose(0, 2, 1),
            sums.scores[:kinds, 1:],
        )
        across[1:] -= stops * across[0]
        scores[1:] -= stops * scores[0]
        powers, across = sums.powers[:, 1:], packed(across)
        sizes = np.array([10 * powers[0], powers[2] + stops**2 * powers[0]])
        floor = 1e-11 * sizes[:kinds] + 1e-200 + 1e-9 * fit.family.can_separate
        scores = scores - gradient @ across
        return cls(stops, float(value), scores, powers, across, across, sums.powers[:, 0], floor)

    @classmethod
    def _marginal(
        cls, null: Null, shape: Shape, stops: np.ndarray, anchor: Anchor | None, kinds: int
    ) -> Self:
        """The rows are tied together, so the columns are written out."""
        fit = mixed.with_candidates(null, BOTH if kinds == 2 else STEP, stops, shape, anchor)
        count, dropped = kinds * stops.size, len(anchor.changes) * shape.changes if anchor else 0
        value, scores, information = mixed.adjusted(fit, fit.likelihood, count, dropped)
        left, right = (
            packed(each.reshape(count, kinds, -1).transpose(1, 0, 2))
            for each in (-information, np.eye(count))
        )
        floor = 1e-9 * np.diag(fit.information)[:count].reshape(kinds, -1) + 1e-200
        powers = np.zeros((3, stops.size))
        return cls(stops, value, scores.reshape(kinds, -1), powers, left, right, np.zeros(3), floor)

    def take(self, picks: np.ndarray) -> Self:
        names = "stops", "scores", "powers", "left", "right", "floor"
        return replace(self, **{name: getattr(self, name).take(picks, axis=-1) for name in names})

    @cached_property
    def diagonal(self) -> np.ndarray:
        """Each stop's step with itself; and if there are kinks, with its kink, and that itself."""
        (w, wz, wzz), c = self.powers, self.stops
        own = [(0, 0, w), (0, 1, wz - c * w), (1, 1, wzz - c * (2 * wz - c * w))]
        return np.array(
            [
                each - np.einsum("ij,ij->j", self.left[a], self.right[b])
                for a, b, each in own[: 2 * len(self.scores) - 1]
            ]
        )

    def information(self, *kinds: int) -> np.ndarray:
        """Among the steps' columns (0), the kinks' (1), or both in turn."""
        count = self.stops.size
        a = np.concatenate([-self.stops if kind else np.ones(count) for kind in kinds])
        places, b = np.tile(np.arange(count), len(kinds)), np.repeat(kinds, count).astype(float)
        left, right = (
            np.hstack([each[kind] for kind in kinds]) for each in (self.left, self.right)
        )
        return products(self.powers, places, a, b) - left.T @ right


def _working_sums(
    rows: Rows,
    family: Family,
    coefficients: np.ndarray,
    columns: Columns,
    own: np.ndarray,
    stops: np.ndarray,
    group: int | None,
) -> tuple[np.ndarray, ...]:
    """With d the anchor's changes in eta, the working residual of a fit without them is r + w d."""
    moved = sum(map(np.multiply, own, columns(rows.carried), strict=True), 0.0)
    loglik, residual, weight = map(
        rows.counted, family.rows(rows.eta(coefficients) + moved, rows.outcome)
    )
    value = loglik.sum()
    if own.size:
        pulled = weight * moved
        value -= (residual + 0.5 * pulled) @ moved
        residual = residual + pulled
    information, gradient = rows.matrix.cross(weight, residual)
    return value, gradient, information, *cell_sums(rows, stops, group, weight, residual)
