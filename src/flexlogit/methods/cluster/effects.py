"""One pass over groups that have random effects within their clusters.

Given its cluster, a group is a level of a mixed model, with a score s and an information H. With
w its chance of that cluster, Louis' identity gives the mixture's information as

    Σ w H − (Σ w s s′ − s̄ s̄′),    s̄ = Σ w s
"""

from typing import Literal

import numpy as np

from flexlogit.fitting.mixed.quadrature import Posterior, integrate
from flexlogit.fitting.sample import Grouping
from flexlogit.methods.cluster.layout import Layout
from flexlogit.methods.cluster.units import Units


class Groups:
    def __init__(self, units: Units, layout: Layout) -> None:
        self.units, self.layout = units, layout
        self.effects = np.array(layout.spread.effects)
        names = np.arange(len(units))
        self.grouping = Grouping(units.per_row(names), names, self.effects @ units.x)

    def posterior(
        self, own: np.ndarray, wanted: Literal["by level", "loglik"] = "by level"
    ) -> Posterior:
        """Within one cluster. It starts afresh, so that no result depends on an earlier call."""
        layout, outcome = self.layout, self.units.outcome
        eta = own[: layout.columns] @ self.units.x + outcome.offset
        family, root = layout.family.with_extras(own[layout.extras]), layout.root(own)
        self.grouping.memory.clear()
        return integrate(family, eta, outcome, self.grouping, root, layout.triangle, 1.0, wanted)

    def _summed(self, values: np.ndarray) -> np.ndarray:
        """Of shape (..., columns, units), from values for each row."""
        return np.add.reduceat(values[..., None, :] * self.units.x, self.units.starts[:-1], axis=-1)

    def scores(self, found: Posterior) -> np.ndarray:
        return np.vstack([self._summed(found.residual), found.score.T])

    def information(self, found: Posterior, shares: np.ndarray) -> np.ndarray:
        x, columns = self.units.x, self.layout.columns
        weighted, square = x * self.units.per_row(shares), np.empty((self.layout.lead,) * 2)
        square[:columns, :columns] = weighted * found.weight @ x.T
        square[:columns, columns:] = weighted @ found.across.T
        square[columns:, :columns] = square[:columns, columns:].T
        square[columns:, columns:] = found.corner.T @ shares
        lost = np.concatenate([self._summed(found.loadings), found.projections.mT], axis=1)
        return square - (lost * shares @ lost.mT).sum(axis=0)

    def metric(self, information: np.ndarray, rows: float) -> np.ndarray:
        """Positive. An entry of L is damped like the coefficient that it perturbs."""
        layout, metric = self.layout, np.zeros(information.shape)
        own = metric[: layout.columns, : layout.columns]
        own[:] = information[: layout.columns, : layout.columns]
        sizes = np.abs(np.einsum("ij,ij->i", self.effects @ own, self.effects))
        places = np.arange(layout.columns, layout.lead)
        metric[places, places] = np.append(
            np.full(layout.family.extra_count, 2 * rows), 2 * sizes[np.nonzero(layout.triangle)[0]]
        )
        return metric


def log_joints(units: Units, layout: Layout, points: np.ndarray, out: np.ndarray) -> None:
    groups, tables = Groups(units, layout), layout.unpack(points)
    out[:] = tables[..., layout.lead :] @ units.z[: layout.membership]
    for run, cluster in np.ndindex(out.shape[:2]):
        out[run, cluster] += groups.posterior(tables[run, cluster], "loglik").loglik


def add_pass(units: Units, layout: Layout, points: np.ndarray, *sums: np.ndarray) -> None:
    """Add to the value, the gradient, and the complete and missing information."""
    groups, z, size = Groups(units, layout), units.z[: layout.membership], layout.size
    for run, table in enumerate(layout.unpack(points)):
        found = [groups.posterior(own) for own in table]
        joints = np.array([each.loglik for each in found]) + table[:, layout.lead :] @ z
        if not np.isfinite(joints).all():
            sums[0][run] = -np.inf
            continue
        totals = np.logaddexp.reduce(joints)
        mean = np.zeros((size + 1, len(units)))  # The last place takes fixed parameters.
        observed, metric = np.zeros((2, size + 1, size + 1))
        for each, slots, chances in zip(found, layout.slots, np.exp(joints - totals), strict=True):
            scores, shares = np.vstack([groups.scores(each), z]), chances * units.counts
            information, own = groups.information(each, shares), slots[: layout.lead]
            mean[slots] += chances * scores
            observed[slots[:, None], slots] -= scores * shares @ scores.T
            observed[own[:, None], own] += information
            metric[own[:, None], own] += groups.metric(information, shares @ units.sizes)
        observed += mean * units.counts @ mean.T
        observed, metric = observed[:-1, :-1], metric[:-1, :-1]
        parts = totals @ units.counts, mean[:-1] @ units.counts, metric, metric - observed
        for total, part in zip(sums, parts, strict=True):
            total[run] += part
