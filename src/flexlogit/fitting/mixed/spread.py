"""In a mixed model, the errors' variance among the rows that a score rests on.

With V the working outcomes' covariance and w a row's weight, a column x has the score
x′V⁻¹(y − Xβ), and so a row's own score has the loading a = V⁻¹x/w. If that has the variance wρ,
the column's gains Σ a² w (ρ − 1).
"""

import numpy as np

from flexlogit.engine.matrix import Matrix
from flexlogit.families import Family
from flexlogit.fitting.mixed.marginal import Components, posteriors
from flexlogit.fitting.rows import Rows

_VALUES = 2**22  # Held at once.


def spread_sums(
    rows: Rows, family: Family, coefficients: np.ndarray, parts: Components, columns: np.ndarray
) -> np.ndarray:
    """With r a row's conditional score, and h its leverage: Σ a²w, Σ a²r², Σ a²w (1 − h) and
    Σ (a²w (1 − h))², all times any σ². Each row of `columns` combines the model's into an x. The
    first entries are for a = 1, and h is that of the factor with most levels.
    """
    (found, laplace), first = (
        posteriors(rows, family, coefficients, parts),
        rows.sample.groupings[0],
    )
    loadings, counts, scale = found.loadings[: len(first.z)], rows.outcome.counts, parts.scale
    weight = np.maximum(found.weight / counts, 1e-100)
    rest = np.maximum(weight - ((loadings / counts) ** 2).sum(axis=0), 0.0)
    terms = scale * np.array([weight, (found.residual / counts) ** 2, rest, scale * rest**2])

    def given_others(x: np.ndarray) -> np.ndarray:
        """V⁻¹x, if further factors' effects were known."""
        product = x * found.weight
        for each in loadings:
            product -= (
                Matrix.of(x).sums_by(first.codes, len(first.names), each)[first.codes].T * each
            )
        return product

    terms *= counts
    sums = [terms.sum(axis=1)[None]]
    for some in np.array_split(columns, min(len(columns) * len(rows) // _VALUES + 1, len(columns))):
        a = given_others(rows.matrix.products(some))
        if laplace is not None:
            moves = laplace.solve(laplace.crossing.sums(laplace.entries, a)).T
            a -= given_others((moves[:, laplace.crossing.columns] * laplace.entries).sum(axis=1))
        a = (a / (weight * counts)) ** 2
        sums.append(np.column_stack([a @ terms[:3].T, a**2 @ terms[3]]))
    return np.vstack(sums).T
