"""Screening for curves and interactions that the formula lacks, and that would pass for clusters.

Each candidate's columns get a score test within the clusters of a classical fit. That only says
which are worth fitting.
"""

from dataclasses import dataclass, replace
from itertools import combinations, pairwise, product, starmap
from typing import Any

import numpy as np

from flexlogit.analyses.cluster.problem import MixtureProblem, frame_units
from flexlogit.design.encoding import Variable
from flexlogit.design.formula import Formula, SmoothRequest
from flexlogit.design.frame import Frame
from flexlogit.engine.chunks import spans
from flexlogit.engine.splines import Sketch
from flexlogit.methods.cluster import mixture
from flexlogit.methods.cluster.inference import Appraisal

_KNOTS = 6
_MOST_COLUMNS = 200  # Of all candidates together.
_MOST_TERMS = 4  # From one screening.


@dataclass(frozen=True)
class Omitted:
    """A curve in one variable, or the interaction of two."""

    variables: tuple[Variable, ...]
    knots: tuple[float, ...] = ()
    is_shared: bool = True

    @property
    def description(self) -> str:
        first, *second = (each.source.label for each in self.variables)
        return f"an interaction of {first} and {second[0]}" if second else f"a curve in {first}"

    @property
    def width(self) -> int:
        return len(self.knots) or int(np.prod([each.width(False) for each in self.variables]))

    def columns(self, values: dict[Variable, np.ndarray], rows: slice) -> list[np.ndarray]:
        if self.knots:
            own, spread = values[self.variables[0]][rows], np.ptp(self.variables[0].extent)
            return [np.abs(own - knot) / spread for knot in self.knots]
        parts = (_centred(each, values[each][rows]) for each in self.variables)
        return [first * second for first, second in product(*parts)]

    def added(self, formula: Formula, shared: Formula) -> tuple[Formula, Formula]:
        """To a mixture's own terms or its shared ones."""
        term = tuple(each.source for each in self.variables)
        if not self.knots:
            return formula, shared.with_term(term)
        target = shared if self.is_shared else formula
        target = replace(target, smooths=(*target.smooths, SmoothRequest(term[0])))
        return (formula, target) if self.is_shared else (target, shared)


def _centred(variable: Variable, values: np.ndarray) -> list[np.ndarray]:
    if variable.levels or variable.source.degree > 1:
        return [1.0 * each for each in variable.columns(values, False)]
    return [(values - variable.typical) / (np.ptp(variable.extent) or 1.0)]


def _sketches(frame: Frame, variables: list[Variable]) -> list[Sketch]:
    return [Sketch.of(each.read(frame)) for each in variables]


def candidates(problem: MixtureProblem) -> list[Omitted]:
    """Curves first, and then the interactions that have fewest columns."""
    formula, known = problem.formula, problem.dataset.variables
    mains = [known[term[0]] for term in formula.terms if len(term) == 1]
    bent = {each.covariate.source for each in formula.smooths}
    straight = [
        each
        for each in mains
        if not each.levels and each.source.degree == 1 and each.source.source not in bent
    ] * (() in formula.terms)
    parts = zip(*problem.dataset.frames.map(_sketches, straight), strict=True)
    knots = (Sketch.merged(each).knots(_KNOTS, False)[1:-1].tolist() for each in parts)
    found = [Omitted((each,), tuple(at)) for each, at in zip(straight, knots, strict=True) if at]
    found = list({tuple(each.variables[0].source.columns): each for each in found[::-1]}.values())
    present = set(map(frozenset, formula.terms))
    pairs = [
        Omitted(pair)
        for pair in combinations(mains, 2)
        if frozenset(each.source for each in pair) not in present
        and set(pair[0].source.columns).isdisjoint(pair[1].source.columns)
    ]
    found += sorted(pairs, key=lambda each: each.width)
    widths = np.cumsum([each.width for each in found])
    return found[: np.searchsorted(widths, _MOST_COLUMNS, side="right")]


def _grams(frame: Frame, reading: Any, terms: list[Omitted], fit: Appraisal) -> np.ndarray:
    """For each cluster: of the model's columns, the candidates' and the working residual."""
    (encoding, basis, _, response, _), layout = reading, fit.layout
    units, owners = frame_units(frame, *reading)
    chances = mixture.posterior(units, layout, fit.point)[:, owners]
    values, outcome = encoding.read(frame), response.read(frame).as_repeats
    by_variable = dict(zip(encoding.variables, values, strict=True))
    size = layout.columns + sum(each.width for each in terms) + 1
    grams, own = np.zeros((layout.k, size, size)), layout.unpack(fit.point)
    for rows in spans(len(frame), 8_192):
        x, some = encoding.matrix(values, rows, len(frame)).to_dense(), outcome.take(rows)
        x = x if basis is None else basis.T @ x
        added = (column for each in terms for column in each.columns(by_variable, rows))
        table = np.vstack([x, *added, some.y])
        for cluster, family in enumerate(layout.families(fit.point)):
            eta = own[cluster, : layout.columns] @ x + some.offset
            _, residual, weight = family.expected.rows(eta, some)
            weight = np.maximum(weight, 1e-6 * weight.max(initial=0.0) + 1e-200)
            table[-1] = residual / weight
            grams[cluster] += table * (chances[cluster, rows] * some.counts * weight) @ table.T
    return grams


def _explained(gram: np.ndarray, part: slice, floor: np.ndarray) -> tuple[np.ndarray, int]:
    """Rows whose Gram matrix is what the columns in `part` explain; and their rank."""
    scale = 1 / np.sqrt(floor[part] + 1e-290)
    values, vectors = np.linalg.eigh(gram[part, part] * scale * scale[:, None])
    whitening = vectors[:, values > 1e-7] * scale[:, None] / np.sqrt(values[values > 1e-7])
    return whitening.T @ gram[part], whitening.shape[1]


def screen(
    problem: MixtureProblem, terms: list[Omitted], fit: Appraisal
) -> tuple[list[Omitted], float]:
    """Forward selection by the extended BIC (Chen and Chen, 2008); and about what that gains."""
    grams = problem.dataset.frames.total(_grams, problem.reading, terms, fit)
    rows, family = problem.dataset.totals.observations, fit.layout.family
    floor = np.diag(grams.sum(axis=0)).copy()

    def remove(part: slice) -> None:
        for gram in grams:
            root = _explained(gram, part, floor)[0]
            gram -= root.T @ root

    remove(slice(fit.layout.columns))
    edges = np.cumsum([fit.layout.columns, *(each.width for each in terms)])
    parts = dict(zip(terms, starmap(slice, pairwise(edges)), strict=True))
    found, total = list[Omitted](), 0.0
    while parts and len(found) < _MOST_TERMS:
        pooled, options = grams.sum(axis=0), list[tuple[float, float, Omitted, bool]]()
        for term, part in parts.items():
            for is_shared in (True, False)[: 1 + (fit.layout.k > 1 and bool(term.knots))]:
                fits = [
                    _explained(each, part, floor) for each in ([pooled] if is_shared else grams)
                ]
                gain, df = (
                    sum(root[:, -1] @ root[:, -1] for root, _ in fits),
                    sum(n for _, n in fits),
                )
                left = max(pooled[-1, -1] - gain, 1e-9 * floor[-1]) / rows
                scale = (
                    left if family.has_scale else 1.0 if problem.dataset.is_single else max(left, 1)
                )
                # A curve's smoothing spends about half of its columns.
                price = (df + 1) // (1 + bool(term.knots)) * np.log(rows) + 2 * np.log(len(terms))
                raw = gain / left if family.has_scale else gain
                if not is_shared and options[-1][1] > raw / 2:  # One curve does most of it.
                    continue
                options.append((gain / scale - price, raw, term, is_shared))
        evidence, gain, term, is_shared = max(options, key=lambda each: each[0])
        if not evidence > 0:
            break
        remove(parts.pop(term))
        found, total = [*found, replace(term, is_shared=is_shared)], total + gain
    return found, total
