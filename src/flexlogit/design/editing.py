"""A formula's variants, for the models that a table or a subgroup needs beside the user's."""

from dataclasses import replace

from flexlogit.design.formula import Formula, Input, SmoothRequest, Term
from flexlogit.design.syntax import Name


def columns_of(term: Term | SmoothRequest) -> set[str]:
    inputs = term.inputs if isinstance(term, SmoothRequest) else term
    return {name for each in inputs for name in each.columns}


def alone(formula: Formula, column: str) -> Formula:
    """The crude model. It keeps any offset and random intercepts, which describe the sample."""
    terms = [each for each in formula.terms if each and columns_of(each) == {column}]
    smooths = tuple(each for each in formula.smooths if columns_of(each) == {column})
    if not terms and not smooths:
        terms = [(Input.of(Name(column)),)]
    factors = dict.fromkeys(each.factors for each in formula.random)
    random = tuple(replace(formula.random[0], factors=each, terms=((),)) for each in factors)
    return replace(formula, terms=((), *terms), smooths=smooths, random=random)


def plain(formula: Formula, column: str, other: str | None = None) -> Formula:
    """With the column itself, or an `other`, in place of every curve and transform of it."""
    own = Input.of(Name(other or column))

    def changed(term: Term) -> Term:
        return tuple(dict.fromkeys(own if set(each.columns) == {column} else each for each in term))

    curves = [s for s in formula.smooths if any(set(c.columns) == {column} for c in s.covariates)]
    terms = [*map(changed, formula.terms), *(changed(each.inputs) for each in curves), (own,)]
    found = replace(formula, terms=(), smooths=tuple(s for s in formula.smooths if s not in curves))
    for term in terms:
        found = found.with_term(term)
    return found


def crossed(formula: Formula, column: str, factor: Input) -> Formula:
    """With each of the column's own terms free to differ between the factor's levels."""
    found = formula.with_term((factor,))
    for term in formula.terms:
        if term and columns_of(term) == {column}:
            found = found.with_term((*term, factor))
    smooths = (
        replace(each, by=factor) if columns_of(each) == {column} else each
        for each in formula.smooths
    )
    return replace(found, smooths=tuple({each.label: each for each in smooths}.values()))
