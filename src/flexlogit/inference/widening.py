"""Widening a mixed model's variances where the residuals behind a term are larger than the rest.

The loadings of rows and levels are those of fitting/mixed/spread.py.
"""

from typing import NamedTuple, Self

import numpy as np

from flexlogit.engine.matrix import Matrix
from flexlogit.families import Family
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.mixed.marginal import Components, Marginal, posteriors
from flexlogit.fitting.mixed.spread import Levels, has_free_variance
from flexlogit.fitting.rows import MOST_LEVERAGE, Rows

_VALUES = 2**22  # Held at once.
_EVIDENT = 1.5  # In standard errors. An excess counts from there, and in full from one more.


class Sums(NamedTuple):
    """Over rows or levels. Each has a part b of a score's variance, a standardised residual e that
    keeps the share k of its own, and a bounded size s. The first entries are for b = 1.
    """

    parts: np.ndarray  # Σ b
    seen: np.ndarray  # Σ b e²/(1 − h), for the leverage h in the coefficients.
    left_out: np.ndarray  # Σ b e²/(1 − h)²
    expected: np.ndarray  # Σ b k
    fourth: np.ndarray  # Σ (b k)²
    roots: np.ndarray  # Σ √b
    sizes: np.ndarray  # Σ √b s
    squared_sizes: np.ndarray  # Σ b s²

    @property
    def ratio(self) -> float:
        return float(self.seen[0] / (self.expected[0] + 1e-290)) + 1e-290


def _sums(
    parts: np.ndarray,
    squares: np.ndarray,
    kept: np.ndarray,
    counts: np.ndarray,
    leverages: np.ndarray,
) -> np.ndarray:
    rest = 1 - np.clip(leverages / np.maximum(kept, 1e-6), 0.0, MOST_LEVERAGE)
    size = np.sqrt(squares / np.maximum(kept * rest, 1e-6))
    size, roots = size / (size + 0.5), np.sqrt(parts)
    pairs = (
        (parts, 1.0), (parts, squares / rest), (parts, squares / rest**2), (parts, kept),
        (parts**2, kept**2), (roots, 1.0), (roots, size), (parts, size**2),
    )  # fmt: skip
    return np.array([left @ (counts * right) for left, right in pairs])


def _level_sums(
    rows: Rows, family: Family, coefficients: np.ndarray, parts: Components, columns: np.ndarray,
    covariance: np.ndarray,
) -> np.ndarray:  # fmt: skip
    """`Sums`, times any σ². Each row of `columns` combines the model's into an x."""
    levels = Levels.of(rows, family, coefficients, parts)
    ones = np.ones(levels.residual.size)
    own = np.vstack([ones, parts.scale * (columns[:, : levels.u.shape[1]] @ levels.u.T) ** 2])
    return _sums(own, levels.residual**2, ones, ones, levels.leverages(covariance))


def _row_sums(
    rows: Rows, family: Family, coefficients: np.ndarray, parts: Components, columns: np.ndarray,
    covariance: np.ndarray,
) -> np.ndarray:  # fmt: skip
    """The same for the rows' conditional residuals."""
    (found, laplace), first = (
        posteriors(rows, family, coefficients, parts),
        rows.sample.groupings[0],
    )
    loadings, counts, scale = found.loadings[: len(first.z)], rows.outcome.counts, parts.scale
    weight = np.maximum(found.weight / counts, 1e-100)
    kept = np.maximum(1 - ((loadings / counts) ** 2).sum(axis=0) / weight, 0.0)
    leverages = Levels.of(rows, family, coefficients, parts).row_leverages(covariance)
    residuals = (found.residual / counts) ** 2 / weight, kept, counts, leverages

    def given_others(x: np.ndarray) -> np.ndarray:
        """V⁻¹x, if further factors' effects were known."""
        product = x * found.weight
        for each in loadings:
            product -= (
                Matrix.of(x).sums_by(first.codes, len(first.names), each)[first.codes].T * each
            )
        return product

    # Their sizes are compared with the mean, and their squares with that by information.
    even, informed = _sums(np.array([np.ones(len(rows)), weight]), *residuals).T
    even[1:4] = informed[1:4]
    sums = [even[:, None]]
    blocks = min(len(columns) * len(rows) // _VALUES + 1, len(columns))
    for some in np.array_split(columns, blocks):
        a = given_others(rows.matrix.products(some))
        if laplace is not None:
            moves = laplace.solve(laplace.crossing.sums(laplace.entries, a)).T
            a -= given_others((moves[:, laplace.crossing.columns] * laplace.entries).sum(axis=1))
        sums.append(_sums((a / counts) ** 2 * (scale / weight), *residuals))
    return np.hstack(sums)


class Widening(NamedTuple):
    factors: np.ndarray  # Of the variances.
    noise: np.ndarray  # Half the variance of their logs, which adds to 1/df.

    @classmethod
    def of(cls, sums: Sums, whole: np.ndarray, usual: float) -> Self:
        """The evidence is the excess itself, or that residuals grow with their loadings. It is
        measured from the `usual` ratio of the squares to their expected values.
        """
        parts, seen, left_out, expected, fourth, roots, sizes, _ = (each[1:] for each in sums)
        count, mean = sums.parts[0], sums.sizes[0] / sums.parts[0]
        seen, left_out = seen / usual, left_out / usual
        variance = max(sums.squared_sizes[0] / count - mean**2, 1e-12)
        spread = np.maximum(parts - roots**2 / count, 1e-6 * parts + 1e-290)
        trend = (sizes - mean * roots) / np.sqrt(variance * spread)
        z = np.maximum((seen - expected) / np.sqrt(2 * fourth + 1e-290), trend)
        share = np.clip(z - _EVIDENT, 0.0, 1.0) * np.minimum(parts / whole, 1.0)
        ratio = np.maximum(left_out / (expected + 1e-290), 1.0)
        factors = 1 + share * (ratio - 1)
        return cls(factors, (share * ratio / factors) ** 2 * fourth / (expected**2 + 1e-290))


def widening(fit: Fit, loadings: np.ndarray, inverse: np.ndarray) -> Widening:
    """For `loadings` @ the parameters' scores, where the rows or the levels that they rest on vary
    more than the others, or a link misfits. `inverse` is that of the terms that were fitted.
    """
    likelihood = fit.likelihood
    assert isinstance(likelihood, Marginal)
    if fit.is_exact or not len(loadings):
        return Widening(np.ones(len(loadings)), np.zeros(len(loadings)))
    whole = np.maximum(np.einsum("ij,ij->i", loadings @ fit.information, loadings), 1e-290)
    columns = likelihood.coefficients(loadings.T).T
    covariance = likelihood.in_coefficients(fit.scale * inverse)
    arguments = fit.family, fit.coefficients, likelihood.parts, columns, covariance
    sums = Sums(*likelihood.chunks.total(_level_sums, *arguments))
    found = Widening.of(sums, whole, max(sums.ratio, 1.0))
    if not (has_free_variance(fit) or fit.may_misfit):
        return found
    sums = Sums(*likelihood.chunks.total(_row_sums, *arguments))
    usual = 1.0 if fit.may_misfit else sums.ratio
    return Widening(*np.maximum(found, Widening.of(sums, whole, usual)))
