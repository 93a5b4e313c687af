"""Continuous extra variation: the rivals that clusters must beat.

A mixture can imitate any smooth spread with a few points, so beating the plain model is no
evidence of distinct groups.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from flexlogit.engine import newton
from flexlogit.engine.chunks import Chunks
from flexlogit.engine.matrix import Matrix
from flexlogit.families import Family
from flexlogit.fitting.likelihood import Likelihood
from flexlogit.fitting.rows import Rows
from flexlogit.methods.cluster.starts import Proposer
from flexlogit.methods.cluster.units import Units

_NODES, _NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(9)
_DIFFERENCE = 1e-4

# From parameters to each unit's full log-likelihood and scores, the latter as (parameters, units).
Scorer = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Spread:
    name: str
    loglik: float
    extra: int  # Parameters beyond the plain model's.
    sd: float  # Typically, of the extra variation on the link scale.


def spreads(units: Units, proposer: Proposer) -> list[Spread]:
    """The fit of each kind of continuous variation that the family allows."""
    layout, scale = proposer.layout, proposer.spread
    family, varying, pooled = layout.family, layout.varying, proposer.pooled[: layout.lead]
    found = []
    if units.is_grouped or not family.has_scale:
        found.append(_normal(units, family, pooled, np.ones((1, len(units))), scale))
    if family.has_scale:
        shapes = (units.x[varying], _sinh_arcsinh), (units.x[varying], _skewed_t)
        for spread, standard in (*shapes, (np.ones((1, units.rows)), _skewed_t)):
            found.append(_flexible(units, family, pooled, spread, standard))
    elif family.distribution.means[1] > 1 or units.outcome.trials.max() > 1:
        if family.distribution.overdispersed:
            found.append(_overdispersed(units, family, pooled))
        if not units.is_grouped and varying.size > 1:
            # For a single row, independent random slopes add up to one effect of varying size.
            x = units.x[varying[1:]]
            centred = x - np.average(x, axis=1, weights=units.counts, keepdims=True)
            shapes_of_slopes = np.vstack([np.ones(len(units)), centred**2])
            found.append(_normal(units, family, pooled, shapes_of_slopes, scale))
    return found


def _maximise(scorer: Scorer, counts: np.ndarray, start: np.ndarray) -> tuple[np.ndarray, float]:
    """With the outer product of the scores for the information (Berndt, Hall, Hall and Hausman)."""

    def objective(points: np.ndarray, _starts: np.ndarray) -> newton.Evaluation:
        with np.errstate(all="ignore"):
            logliks, scores = scorer(points[0])
            outer = (scores * counts) @ scores.T
            value = logliks @ counts if np.isfinite(outer).all() else -np.inf
            return newton.Evaluation(
                np.array([value]), (scores @ counts)[None], outer[None], outer[None]
            )

    ascent = newton.maximize(objective, start[None], tolerance=1e-2, max_steps=60, damping=0.5)
    return ascent.points[0], float(np.nan_to_num(ascent.reached.value[0], nan=-np.inf))


def _by_unit(units: Units, values: np.ndarray) -> np.ndarray:
    if not units.is_grouped:
        return values
    return np.add.reduceat(values * units.outcome.counts, units.starts[:-1], axis=-1)


def _normal(
    units: Units, family: Family, pooled: np.ndarray, shapes: np.ndarray, scale: float
) -> Spread:
    """A normal effect per unit, of variance sum(parameter**2 * shape), by adaptive quadrature."""
    columns, outcome = len(units.x), units.outcome
    mode = np.zeros(len(units))

    def scorer(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        eta, sizes = point[:columns] @ units.x + outcome.offset, point[pooled.size :]
        variance = sizes**2 @ shapes + 1e-12 * scale**2
        here = family.with_extras(point[columns : pooled.size])

        def rows(effect: np.ndarray) -> tuple[np.ndarray, ...]:
            return here.rows(eta + units.per_row(effect), outcome)

        mode[~(np.abs(mode) < 50 * scale)] = 0.0
        for _ in range(60):  # Each unit's own peak, from where it last was.
            _, residual, weight = rows(mode)
            curvature = _by_unit(units, weight) + 1 / variance
            step = (_by_unit(units, residual) - mode / variance) / curvature
            mode[:] += step if family.is_least_squares else np.clip(step, -scale, scale)
            if not np.abs(step * np.sqrt(curvature)).max() > 0.02:
                break
        effects = mode + _NODES[:, None] / np.sqrt(curvature)
        logliks, residuals, _ = np.stack([rows(each) for each in effects], axis=1)
        logs = _by_unit(units, logliks) - effects**2 / (2 * variance)
        logs += (np.log(_NODE_WEIGHTS) + _NODES**2 / 2)[:, None]
        total = special.logsumexp(logs, axis=0)
        chances = np.exp(logs - total)
        row_chances = units.per_row(chances)
        scores = [_by_unit(units, units.x * (row_chances * residuals).sum(axis=0))]
        if family.extra_count:
            at_nodes = (eta + units.per_row(each) for each in effects)
            extra = np.array([here.extra_rows(at, outcome, outcome.counts)[0] for at in at_nodes])
            scores.append(_by_unit(units, (row_chances[:, None] * extra).sum(axis=0)))
        scores.append(
            sizes[:, None] * shapes * ((chances * effects**2).sum(axis=0) / variance - 1) / variance
        )
        return total - 0.5 * np.log(2 * np.pi * variance * curvature), np.vstack(scores)

    start = 0.5 * scale / np.sqrt(len(shapes) * shapes.mean(axis=1))
    point, value = _maximise(scorer, units.counts, np.append(pooled, start))
    spread = np.sqrt(np.average(point[pooled.size :] ** 2 @ shapes, weights=units.counts))
    name = "a normal random intercept" if len(shapes) == 1 else "normal random slopes"
    return Spread(
        name, value + family.distribution.constant(units.all_rows), len(shapes), float(spread)
    )


def _by_differences(
    units: Units, density: Callable[..., np.ndarray], designs: list[np.ndarray], start: np.ndarray
) -> tuple[np.ndarray, float]:
    """For independent rows, whose log `density` takes one linear predictor for each design."""
    edges = np.cumsum([len(design) for design in designs])[:-1]

    def scorer(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        channels = np.array(
            [part @ design for part, design in zip(np.split(point, edges), designs, strict=True)]
        )
        nudges = _DIFFERENCE * np.eye(len(designs))[:, :, None]
        slopes = [
            (density(*(channels + each)) - density(*(channels - each))) / (2 * _DIFFERENCE)
            for each in nudges
        ]
        return density(*channels), np.vstack(
            [design * slope for design, slope in zip(designs, slopes, strict=True)]
        )

    return _maximise(scorer, units.all_rows.counts, start)


def _overdispersed(units: Units, plain: Family, pooled: np.ndarray) -> Spread:
    family = Family.of(str(plain.distribution.overdispersed), plain.link_name)
    likelihood = Likelihood(Chunks([Rows(Matrix.of(units.x), units.all_rows)]), family)
    start = np.append(pooled, 0.3)
    ascent = likelihood.climb(start, np.zeros(start.size), tolerance=1e-3)
    point = ascent.points[0]
    size = family.distribution.shown(point[-1])
    mean = family.mean(np.median(point[:-1] @ units.x + units.outcome.offset))
    # The variance of a gamma's logarithm, or of a beta's logit, is a sum of trigammas.
    shapes = [size * mean, size * (1 - mean)] if family.distribution.needs_trials else [size]
    loglik = float(ascent.reached.value[0]) + family.distribution.constant(units.all_rows)
    sd = float(np.sqrt(special.polygamma(1, shapes).sum()))
    return Spread(f"{family.title} counts", loglik, 1, sd)


def _sinh_arcsinh(z: np.ndarray, skew: np.ndarray, log_tail: np.ndarray) -> np.ndarray:
    """Jones and Pewsey's (2009) density. Lighter tails than allowed here would give two peaks."""
    tail = np.exp(np.minimum(log_tail, 0.3))
    normal = np.sinh(tail * np.arcsinh(z) - skew)
    stretch = np.log(tail) + 0.5 * (np.log1p(normal**2) - np.log1p(z**2))
    return stretch - 0.5 * (normal**2 + np.log(2 * np.pi))


def _skewed_t(z: np.ndarray, skew: np.ndarray, log_tail: np.ndarray) -> np.ndarray:
    """The same skewing, of Student's t."""
    t, freedom = np.sinh(np.arcsinh(z) - skew), 6 * np.exp(np.minimum(log_tail[:1], 8.0))
    student = (
        -(freedom + 1) / 2 * np.log1p(t**2 / freedom)
        - special.betaln(0.5, freedom / 2)
        - np.log(freedom) / 2
    )
    return student + 0.5 * (np.log1p(t**2) - np.log1p(z**2))


def _flexible(
    units: Units,
    family: Family,
    pooled: np.ndarray,
    spread: np.ndarray,
    standard: Callable[..., np.ndarray],
) -> Spread:
    """Errors with one peak, but with any skew and tails, whose log SD is linear in `spread`.

    For a positive distribution they are errors in the outcome's logarithm.
    """
    outcome, ones = units.all_rows, np.ones((1, units.rows))
    mean, _, slope, _ = family.inverse(pooled[:-1] @ units.x + outcome.offset)
    errors, jacobian = outcome.y - mean, 0.0
    if family.distribution.means[0] == 0:
        errors, slope = np.log(outcome.y / mean), slope / mean
        jacobian = -float(outcome.counts @ np.log(outcome.y))
    sigma = np.sqrt(np.average(errors**2, weights=outcome.counts))

    def density(shift: np.ndarray, log_scale: np.ndarray, *shape: np.ndarray) -> np.ndarray:
        z = (errors / sigma - shift) * np.exp(-log_scale)
        return standard(z, *shape) - log_scale - np.log(sigma)

    designs = [units.x * (slope / slope.mean()), spread, ones, ones]
    _, value = _by_differences(units, density, designs, np.zeros(sum(map(len, designs))))
    return Spread("skewed, heavy-tailed or unequal errors", value + jacobian, len(spread) + 1, 0.0)
