"""The random effects' variances with their intervals, and each level's predicted effect."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from flexlogit.engine.algebra import symmetric
from flexlogit.errors import require
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.mixed.marginal import Components, Marginal, Predicted, predicted


@dataclass(frozen=True)
class Component:
    """Of one factor, in the units of its own columns."""

    covariance: np.ndarray
    intervals: np.ndarray  # (terms, 2), of the standard deviations in the user's units.
    names: tuple[str, ...]
    means: np.ndarray  # (levels, terms)
    doubts: np.ndarray  # (levels, terms²): each level's posterior covariance.

    def __post_init__(self) -> None:
        levels, terms = len(self.names), len(self.covariance)
        shapes = self.intervals.shape, self.means.shape, self.doubts.shape
        require(
            shapes == ((terms, 2), (levels, terms), (levels, terms**2)), "arrays differ in size"
        )


def _interval(
    variance: np.ndarray, doubt: np.ndarray, error: np.ndarray, df: float, level: float
) -> np.ndarray:
    """Of the standard deviations. In a balanced design, a variance plus a level's sampling `error`
    is estimated as a multiple of χ² on `df`. The multiple here gives the estimate its `doubt`.
    """
    total = np.maximum(np.sqrt(np.maximum(doubt, 0.0) * df / 2), variance + error)
    quantiles = special.chdtri(df, np.array([1 - level, 1 + level]) / 2)
    return np.sqrt(np.maximum(variance[:, None] + total[:, None] * (df / quantiles - 1), 0.0))


def _component(
    parts: Components, place: int, chunks: list[Predicted], change: np.ndarray, level: float
) -> Component:
    """`change` takes the effects to the user's units."""
    assert parts.covariance is not None
    root, own, (rows, columns) = (
        parts.roots[place],
        parts.slices[place],
        parts.terms[place].mask.nonzero(),
    )
    names, means, doubts = (np.concatenate(each) for each in list(zip(*chunks, strict=True))[:3])
    order, loaded = np.argsort(names), change @ root
    slopes = 2 * change[:, rows] * loaded[:, columns]
    doubt = np.einsum("ij,ij->i", slopes @ parts.covariance[own, own], slopes)
    information = sum(each.information for each in chunks) / names.size
    error = np.diag(change @ np.linalg.pinv(information) @ change.T)
    intervals = _interval((loaded**2).sum(axis=1), doubt, error, names.size - 1, level)
    doubts = doubts.reshape(names.size, -1)[order]
    return Component(symmetric(root @ root.T), intervals, tuple(names[order]), means[order], doubts)


def components(
    fit: Fit, changes: list[np.ndarray], level: float
) -> tuple[list[Component], tuple[float, ...]]:
    """And the rows' own standard deviation on the link scale, with any interval.

    For a count that is the lognormal approximation of Nakagawa and Schielzeth (2010).
    """
    likelihood, family = fit.likelihood, fit.family
    assert isinstance(likelihood, Marginal) and likelihood.parts.covariance is not None
    parts, doubt = likelihood.parts, likelihood.parts.covariance[0, 0]
    chunks = list(likelihood.chunks.map(predicted, family, fit.coefficients, parts))
    found = [
        _component(parts, place, [each[place] for each in chunks], change, level)
        for place, change in enumerate(changes)
    ]
    if family.is_least_squares:
        ends = _interval(
            np.array([fit.scale]), np.zeros(1), np.zeros(1), max(0.5 / doubt, 1), level
        )
        return found, (float(np.sqrt(fit.scale)), *ends[0].tolist())
    own = fit.scale * fit.observations / fit.sweep.moments[1]
    own = family.link.latent_variance or (np.log1p(own) if family.link.means[0] == 0 else own)
    return found, (float(np.sqrt(own)),)
