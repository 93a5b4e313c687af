"""A formula and its data as a mixture's layout and units."""

import copy

import numpy as np

from flexlogit import limits
from flexlogit.design.dataset import Dataset
from flexlogit.design.encoding import Encoding
from flexlogit.design.formula import Formula, Input, Term, term_label
from flexlogit.design.frame import Frame
from flexlogit.design.response import Response
from flexlogit.engine import glm
from flexlogit.engine.chunks import Chunks
from flexlogit.engine.glm import Rows
from flexlogit.engine.matrix import Matrix
from flexlogit.errors import FormulaError, LimitError, OptionError
from flexlogit.methods.cluster import selection
from flexlogit.methods.cluster.mixture import Layout
from flexlogit.methods.cluster.selection import Mixtures
from flexlogit.methods.cluster.units import Units
from flexlogit.results.units import as_units


def _units(
    frame: Frame, encoding: Encoding, membership: Encoding, response: Response, groups: Input | None
) -> Units:
    x, z = encoding.encode(frame).to_dense(), membership.encode(frame).to_dense()
    return as_units(frame, x, z, response, groups)[0]


def _collapsed(units: Units) -> list[Units]:
    return units.collapsed().chunked()


def _as_rows(units: Units) -> Rows:
    return Rows(Matrix.of(units.x), units.all_rows)


def _membership_gram(units: Units) -> np.ndarray:
    return units.z @ units.z.T


class Problem:
    def __init__(self, dataset: Dataset, membership: Formula, shared: list[Term]) -> None:
        self.dataset, formula = dataset, dataset.formula
        if formula.smooths:
            raise FormulaError(
                f"Clusters take no {formula.smooths[0].label}. For a curve, use poly()."
            )
        for term in shared:
            formula = formula.with_term(term)
        common = {
            term_label(term) for term in formula.terms if frozenset(term) in map(frozenset, shared)
        }
        # Centring would move the point at which a shared intercept ties the clusters together.
        self.encoding: Encoding = dataset.encoding(formula, centered=() not in shared)
        self.membership = dataset.encoding(membership)
        is_shared = tuple(block.term in common for block in self.encoding.column_blocks)
        if all(is_shared):
            raise OptionError(
                "Every term is shared, so clusters could not differ. Leave one out of shared."
            )
        self.layout = Layout(dataset.family, is_shared, self.membership.width)

    def on(self, dataset: Dataset) -> "Problem":
        """The same model, for some of the rows."""
        other = copy.copy(self)
        other.dataset = dataset
        return other

    def units(self) -> Chunks[Units]:
        dataset = self.dataset
        return dataset.frames.derive(
            _units, self.encoding, self.membership, dataset.response, dataset.groups
        )

    def in_memory(self, what: str) -> Units:
        if self.dataset.totals.observations > limits.PARTITIONED_ROWS:
            raise LimitError(
                f"{what} handles at most {limits.PARTITIONED_ROWS:,} "
                "rows, counting repeats. Use BIC."
            )
        return self.units().items[0]

    def mixtures(self, seed: int, effort: float, largest: int) -> Mixtures:
        selection.check_size(self.layout.with_k(largest))
        chunks = self.units().kept(_collapsed)
        glm.check_rank(chunks.total(_membership_gram), self.membership.names)
        likelihood, pooled = glm.fit_linear(
            chunks.derive(_as_rows), self.dataset.family, self.encoding.names
        )
        is_exact, observations = False, self.dataset.totals.observations
        if self.layout.has_sigma:
            variance = -2 * likelihood.at(pooled).loglik / observations
            floor = likelihood.rounding_variance(pooled, observations)
            is_exact = likelihood.is_exact(pooled, observations)
            pooled = np.append(pooled, 0.5 * np.log(max(variance, floor)))
        pooled = np.append(pooled, np.zeros(self.layout.membership))
        return Mixtures(chunks, self.layout, pooled, seed, effort, is_exact)
