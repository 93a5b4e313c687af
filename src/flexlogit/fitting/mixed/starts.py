"""Whether the data can identify their random effects, and where to start looking for them."""

from itertools import combinations

import numpy as np

from flexlogit.engine.matrix import Matrix
from flexlogit.errors import DataError
from flexlogit.families import Family
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.mixed.marginal import Components
from flexlogit.fitting.rows import Rows
from flexlogit.fitting.sample import RandomTerm, varies_within


def _moments(rows: Rows, family: Family, coefficients: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each term of each factor, sums over the levels of its score R and information W."""
    _, residual, weight = rows.terms(family.expected, coefficients)
    outcome, found = rows.outcome, []
    for each in rows.sample.groupings:
        levels, sums = len(each.names), np.zeros((len(each.z), 7))
        for own, z in zip(sums, each.z, strict=True):
            parts = Matrix.of(np.array([z * residual, z * z * weight, (z * residual) ** 2]))
            score, mass, squares = parts.sums_by(each.codes, levels, outcome.counts).T
            is_mixed = varies_within(each.codes, outcome.y / outcome.trials)
            own[:5] = levels, score @ score - squares.sum(), mass @ mass, mass.sum(), is_mixed
            own[5:] = (
                varies_within(each.codes, z),
                ((outcome.y > 0) & (outcome.y < outcome.trials)).any(),
            )
        found.append(sums)
    return tuple(found)


def _check(term: RandomTerm, sums: np.ndarray, fit: Fit) -> None:
    levels, family, name = sums[0, 0], fit.family, term.label
    is_mixed, is_inside = sums[0, [4, 6]]
    constant = [each for each, varies in zip(term.names, sums[:, 5], strict=True) if not varies]
    if levels < 2:
        problem = "it has only one level"
    elif family.distribution.variance != "tested" and fit.observations <= levels * len(sums):
        effects = levels * len(sums)
        problem = f"{fit.observations:,.0f} rows leave nothing beside its {effects:,.0f} effects"
    elif (
        not is_mixed
        and family.distribution.support != "counts"
        and (family.has_scale or family.levels or not is_inside)
    ):
        problem = "the outcome never varies within a level"
    elif len(constant) > 1 and term.mask[1:, 0].any():
        problem = f"{constant[-1]!r} never varies within a level, so it can have no slope there"
    else:
        return
    raise DataError(f"The data cannot identify a random effect of {name!r}: {problem}.")


def _check_distinct(rows: Rows, terms: tuple[RandomTerm, ...]) -> None:
    for (one, first), (other, second) in combinations(
        zip(terms, rows.sample.groupings, strict=True), 2
    ):
        is_same = len(first.names) == len(second.names) and not varies_within(
            first.codes, second.codes
        )
        if is_same and set(one.names) & set(other.names):
            raise DataError(
                f"{one.label!r} and {other.label!r} group the rows in the same way, so the data "
                "cannot identify a random effect of each. Keep one."
            )


def starting_components(fit: Fit) -> tuple[Components, float]:
    """By moments, from a fit without them; and the attenuation of that fit's coefficients."""
    family, terms, chunks = fit.family, fit.dependence.random, fit.likelihood.chunks
    found = chunks.total(_moments, family, fit.coefficients)
    for term, sums in zip(terms, found, strict=True):
        _check(term, sums, fit)
    if len(terms) > 1:
        _check_distinct(chunks.items[0], terms)
    if fit.is_exact:
        raise DataError("The fixed terms fit the rows exactly, and leave no random effect.")
    scale = fit.scale if family.has_scale else 1.0
    theta, units, total = [], [], 0.0
    for term, sums in zip(terms, found, strict=True):
        levels, excess, squares, mass = sums.T[:4]
        error = scale * levels / np.maximum(mass, 1e-100)  # A level's sampling variance.
        variances = np.clip(excess / (squares + 1e-200), 0.1 * np.minimum(error, scale), 4 * scale)
        theta.append(np.diag(np.sqrt(variances))[term.mask])
        units.append(np.sqrt(np.minimum(error / scale, 1.0))[term.mask.nonzero()[0]] / 2)
        total += variances[0]
    # Averaging over effects of variance v shrinks eta, and so its variance, by 1 + attenuation × v.
    stretch = 1 / np.sqrt(1 - min(family.link.attenuation * total, 0.6))
    theta = [each * stretch for each in theta]
    if family.has_scale:
        theta.insert(0, np.array([np.log(max(scale - total, 0.1 * scale)) / 2]))
        units.insert(0, np.ones(1))
    fewest = min(sums[0, 0] for sums in found)
    least = fit.observations * max(fit.least_scale, 1e-10 * scale) * family.has_scale
    return Components(terms, np.hstack(theta), np.hstack(units), fewest, least), float(stretch)
