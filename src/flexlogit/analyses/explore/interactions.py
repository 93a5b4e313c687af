"""Examining pairs of covariates for an interaction."""

from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from flexlogit.analyses.smooth import smooth_model
from flexlogit.design.dataset import Dataset
from flexlogit.design.formula import Formula, Term, term_label
from flexlogit.errors import DataError, FitError, LimitError
from flexlogit.options import ExploreOptions, SmoothOptions
from flexlogit.results.smooth import SmoothModel

MOST_PAIRS = 66  # Those of twelve terms.
_MOST_COLUMNS = 12


@dataclass(frozen=True)
class Interaction:
    term: Term
    model: SmoothModel
    base: SmoothModel  # Without it.
    p_value: float
    evidence: float

    @property
    def description(self) -> str:
        return f"an interaction of {self.term[0].label} and {self.term[1].label}"


def pairs(dataset: Dataset) -> list[Term]:
    """Of main effects, with the formula's first terms first."""
    mains = [term[0] for term in dataset.formula.terms if len(term) == 1]
    present, known = set(map(frozenset, dataset.formula.terms)), dataset.variables
    return [
        (first, second)
        for second, first in sorted(
            combinations(mains[::-1], 2), key=lambda pair: mains.index(pair[0])
        )
        if frozenset((first, second)) not in present
        and set(first.columns).isdisjoint(second.columns)
        and known[first].width(False) * known[second].width(False) <= _MOST_COLUMNS
    ]


def examine(
    options: ExploreOptions, dataset: Dataset, formula: Formula, base: SmoothModel, term: Term
) -> Interaction | None:
    """Its columns are tested one by one, with Bonferroni's correction, since each has degrees of
    freedom of its own. None if the rows do not determine it.
    """
    try:
        changed = replace(dataset, formula=formula.with_term(term))
        model = smooth_model(options.turned(SmoothOptions), changed, tests_curves=False)
    except DataError, FitError, LimitError:
        return None
    encoding, label = model.encoding, term_label(term)
    names = [
        n
        for n, block in zip(encoding.names, encoding.column_blocks, strict=True)
        if block.term == label
    ]
    table = model.coefficients.loc[names].dropna()
    if table.empty:
        return None
    gain = 2 * (model.loglik - base.loglik) / (1.0 if base.family.has_scale else model.dispersion)
    if dataset.dependence:
        gain = float(((table["estimate"] / table["std_error"]) ** 2).sum())
    evidence = gain - len(names) * np.log(dataset.totals.observations)
    return Interaction(term, model, base, min(len(table) * table["p_value"].min(), 1.0), evidence)
