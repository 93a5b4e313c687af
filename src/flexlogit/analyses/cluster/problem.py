"""A formula and its data as a mixture's layout and units."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np

from flexlogit.analyses.regression import completed, fit_rows, fixed_encoding
from flexlogit.design.dataset import Dataset
from flexlogit.design.encoding import Encoding
from flexlogit.design.formula import Formula, Input, has_dot, read_formula, term_label
from flexlogit.design.frame import Frame
from flexlogit.design.response import Response
from flexlogit.engine.algebra import first_dependent, symmetric
from flexlogit.engine.chunks import Chunks
from flexlogit.engine.matrix import Matrix
from flexlogit.errors import FormulaError, LimitError, OptionError
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.rows import Rows
from flexlogit.fitting.sample import Dependence
from flexlogit.fitting.terms import collinear
from flexlogit.inference.estimates import Estimates
from flexlogit.limits import PARTITIONED_ROWS
from flexlogit.methods.cluster import selection, smoothing
from flexlogit.methods.cluster.layout import Layout, Spread
from flexlogit.methods.cluster.selection import Mixtures
from flexlogit.methods.cluster.units import Units
from flexlogit.results.units import as_units

_KNOTS = 10  # Every cluster has its own copy of them, in every start of the search.


def read_terms(text: str | Sequence[str] | None, option: str) -> Formula:
    """A formula with no outcome, or a list of terms."""
    if isinstance(text, list | tuple):
        text = " + ".join(map(str, text))
    formula = read_formula(text or "1")  # type: ignore[arg-type]
    if text and has_dot(str(text)):
        raise FormulaError(f"{option} cannot use the dot. Name its terms.")
    if formula.response or formula.offsets:
        raise FormulaError(f"{option} takes only terms, as in '~ age + sex'.")
    return formula


def shared_terms(given: str | Sequence[str] | None) -> Formula:
    """The intercept is shared only if it is named, as Intercept."""
    formula = read_terms(given, "shared")
    terms = (() if term_label(term) == "Intercept" else term for term in formula.terms if term)
    return replace(formula, terms=tuple(terms))


def frame_units(
    frame: Frame,
    encoding: Encoding,
    basis: np.ndarray | None,
    membership: Encoding,
    response: Response,
    groups: Input | None,
) -> tuple[Units, np.ndarray | slice]:
    x, z = encoding.encode(frame).to_dense(), membership.encode(frame).to_dense()
    return as_units(frame, x if basis is None else basis.T @ x, z, response, groups)


def _collapsed(units: Units) -> list[Units]:
    return units.collapsed().chunked()


def _as_rows(units: Units) -> Rows:
    return Rows(Matrix.of(units.x), units.all_rows)


def _membership_gram(units: Units) -> np.ndarray:
    return units.z @ units.z.T


class MixtureProblem:
    """A mixture's columns are the single regression's parameters, in which penalties are sums of
    squares. Without curves, those are the encoding's own columns.
    """

    def __init__(
        self, dataset: Dataset, membership: Formula, shared: Formula, limits: tuple[float, ...] = ()
    ) -> None:
        """`limits` are the floor and ceiling at which measurements are censored."""
        self.dataset, formula = (
            replace(dataset, dependence=Dependence(), time=None),
            dataset.formula,
        )
        self.given, family = (membership, shared, limits), dataset.family
        self.family = replace(family, name="censored", limits=limits) if limits else family
        for term in shared.terms:
            formula = formula.with_term(term)
        curves = {each.label: each for each in (*shared.smooths, *formula.smooths)}
        # Beside a shared curve, a linear term leaves each cluster a slope of its own.
        formula = replace(formula, smooths=tuple(curves.values()))
        self.formula, self.notes = completed(dataset, formula, keeps_lines=True)
        # Centring would move the point at which a shared intercept ties the clusters together.
        self.encoding = fixed_encoding(
            dataset, self.formula, _KNOTS, centered=() not in shared.terms
        )
        self.membership = dataset.encoding(membership)
        sets = set(map(frozenset, shared.terms))
        common = {term_label(term) for term in self.formula.terms if frozenset(term) in sets}
        self.shared = [block.term in common for block in self.encoding.column_blocks]
        labels = dict(zip(map(id, self.encoding.curves), curves, strict=True))
        for curve, *_ in self.encoding.splines():
            is_shared = any(each.label == labels[id(curve)] for each in shared.smooths)
            self.shared += [is_shared] * curve.basis.size
        if all(self.shared):
            raise OptionError(
                "Every term is shared, so clusters could not differ. Leave one out of shared."
            )

    def on(self, dataset: Dataset) -> MixtureProblem:
        """The same model, for some of the rows."""
        other = copy.copy(self)
        other.dataset = dataset
        return other

    def _fit(self, rows: Chunks[Rows]) -> Fit:
        """A mixture explains over-dispersion for itself."""
        dispersion = None if self.dataset.family.has_scale else 1.0
        return fit_rows(self.dataset, self.formula, self.encoding, rows, dispersion)

    @cached_property
    def curved(self) -> Fit | None:
        """The single regression, if it has curves."""
        return self._fit(self.dataset.rows(self.encoding).kept()) if self.encoding.curves else None

    @cached_property
    def basis(self) -> np.ndarray | None:
        """From the mixture's columns to the encoding's."""
        if self.curved is None or (basis := self.curved.terms.basis) is None:
            return None
        return basis.matrix[: self.encoding.width, : basis.shape[1] - self.curved.terms.extras]

    @cached_property
    def layout(self) -> Layout:
        layout = Layout(self.family, tuple(self.shared), self.membership.width)
        if self.curved is None or self.basis is None:
            return layout
        shared = tuple((self.basis[self.shared] != 0).any(axis=0).tolist())
        return replace(
            layout, shared=shared, penalties=(smoothing.search_penalty(self.curved, len(shared)),)
        )

    @cached_property
    def slopes(self) -> dict[int, int]:
        """The columns that are a straight line in one variable, with that variable's place."""
        encoding, found = self.encoding, dict[int, int]()
        for column, block in enumerate(encoding.column_blocks):
            variables = [encoding.variables[each] for each in block.variables]
            if len(variables) == 1 and len(variables[0].levels) < 3 and not block.full[0]:
                found.setdefault(block.variables[0], column)
        spans = self.curved.terms.spans if self.curved else ()
        for (curve, *_), span in zip(encoding.splines(), spans, strict=True):
            if curve.by is None and span.powers[:1] == (1,):
                found.setdefault(curve.covariate, span.start)
        return {column: place for place, column in found.items()}

    def encoded(self, spread: Spread) -> Spread:
        """For the encoding's columns."""
        if self.basis is None or not spread.effects:
            return spread
        return replace(spread, effects=tuple(map(tuple, (spread.effects @ self.basis.T).tolist())))

    def in_coefficients(self, estimates: Estimates, fitted: Layout) -> Estimates:
        """Laid out for the encoding's columns."""
        if self.basis is None:
            return estimates
        whole = replace(fitted, shared=tuple(self.shared), penalties=())
        change = np.zeros((whole.size + 1, fitted.size + 1))
        for target, source in zip(whole.slots, fitted.slots, strict=True):
            change[np.ix_(target[: whole.columns], source[: fitted.columns])] = self.basis
            change[target[whole.columns :], source[fitted.columns :]] = 1.0
        change = change[:-1, :-1]
        covariance = symmetric(change @ estimates.covariance @ change.T)
        values, diverging = change @ estimates.values, change @ estimates.diverging
        return Estimates(values, covariance, diverging, estimates.residual_df)

    @property
    def reading(self) -> tuple[Any, ...]:
        """What `frame_units` needs."""
        return (
            self.encoding,
            self.basis,
            self.membership,
            self.dataset.response,
            self.dataset.groups,
        )

    def units(self) -> Chunks[Units]:
        return self.dataset.frames.derive(frame_units, *self.reading).derive(itemgetter(0))

    def in_memory(self, what: str) -> Units:
        if self.dataset.totals.observations > PARTITIONED_ROWS:
            raise LimitError(
                f"{what} handles at most {PARTITIONED_ROWS:,} rows, counting repeats. Use BIC."
            )
        return self.units().items[0]

    def mixtures(self, effort: float, largest: int) -> Mixtures:
        selection.check_size(self.layout.with_k(largest))
        chunks = self.units().kept(_collapsed)
        gram = chunks.total(_membership_gram)
        if (column := first_dependent(gram)) is not None:
            raise collinear(gram, self.membership.names, column)
        single = self.curved or self._fit(chunks.derive(_as_rows))
        pooled = single.parameters
        if single.family.has_scale:
            deviance = max(-2 * single.sweep.loglik, single.least_variance * single.observations)
            best = single.family.distribution.best_scale(np.array(deviance), single.observations)
            pooled = np.append(pooled, best[0])
        pooled = np.append(pooled, np.zeros(self.layout.membership))
        return Mixtures(chunks, self.layout, pooled, effort, single.is_exact, single.terms.adaptive)
