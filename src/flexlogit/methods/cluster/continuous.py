"""Continuous extra variation: the rivals that clusters must beat.

A mixture can imitate any smooth spread with a few points, so beating the plain model is no
evidence of distinct groups.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from flexlogit.engine import newton
from flexlogit.engine.families import Family
from flexlogit.methods.cluster.units import Units

_NODES, _NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(9)
_DIFFERENCE = 1e-4
_LARGEST_LOG_SIZE = 14.0  # Past this, differences of log gammas are rounding error.

# From parameters to each unit's full log-likelihood and scores, the latter as (parameters, units).
Scorer = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Rival:
    name: str
    loglik: float
    extra: int  # Parameters beyond the plain model's.
    spread: float  # The typical standard deviation of the extra variation, on the link scale.


def rivals(units: Units, family: Family, pooled: np.ndarray, varying: np.ndarray) -> list[Rival]:
    """`pooled` is the plain fit, with its log standard deviation last if it has one."""
    found = []
    is_gaussian = family.name == "gaussian"
    if units.is_grouped or not is_gaussian:
        found.append(_normal(units, family, pooled, np.ones((1, len(units)))))
    if is_gaussian:
        found += [_flexible(units, pooled, units.x[varying], d) for d in (_sinh_arcsinh, _skewed_t)]
        found.append(_flexible(units, pooled, np.ones((1, units.rows)), _skewed_t))
    elif family.name == "poisson" or units.outcome.trials.max() > 1:
        found.append(_conjugate(units, family, pooled))
        if not units.is_grouped and varying.size > 1:
            # For a single row, independent random slopes add up to one effect of varying size.
            x = units.x[varying[1:]]
            centred = x - np.average(x, axis=1, weights=units.counts, keepdims=True)
            found.append(
                _normal(units, family, pooled, np.vstack([np.ones(len(units)), centred**2]))
            )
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


def _normal(units: Units, family: Family, pooled: np.ndarray, shapes: np.ndarray) -> Rival:
    """A normal effect per unit, of variance sum(parameter**2 * shape), by adaptive quadrature."""
    columns, outcome, is_gaussian = len(units.x), units.outcome, family.name == "gaussian"
    mode = np.zeros(len(units))

    def scorer(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        eta, sizes = point[:columns] @ units.x + outcome.offset, point[pooled.size :]
        variance = sizes**2 @ shapes + 1e-12 * scale**2
        log_sigma = point[columns] if is_gaussian else 0.0

        def rows(effect: np.ndarray) -> tuple[np.ndarray, ...]:
            return family.rows(eta + units.per_row(effect), outcome, np.exp(2 * log_sigma))

        mode[~(np.abs(mode) < 50 * scale)] = 0.0
        for _ in range(60):  # Each unit's own peak, from where it last was.
            _, residual, weight = rows(mode)
            curvature = _by_unit(units, weight) + 1 / variance
            step = (_by_unit(units, residual) - mode / variance) / curvature
            mode[:] += step if is_gaussian else np.clip(step, -1, 1)
            if not np.abs(step * np.sqrt(curvature)).max() > 0.02:
                break
        effects = mode + _NODES[:, None] / np.sqrt(curvature)
        logliks, residuals, _ = np.stack([rows(each) for each in effects], axis=1)
        logs = _by_unit(units, logliks - log_sigma) - effects**2 / (2 * variance)
        logs += (np.log(_NODE_WEIGHTS) + _NODES**2 / 2)[:, None]
        total = special.logsumexp(logs, axis=0)
        chances = np.exp(logs - total)
        row_chances = units.per_row(chances)
        scores = [_by_unit(units, units.x * (row_chances * residuals).sum(axis=0))]
        if is_gaussian:
            scores.append(_by_unit(units, -2 * (row_chances * logliks).sum(axis=0) - 1)[None])
        scores.append(
            sizes[:, None] * shapes * ((chances * effects**2).sum(axis=0) / variance - 1) / variance
        )
        return total - 0.5 * np.log(2 * np.pi * variance * curvature), np.vstack(scores)

    scale = float(np.exp(pooled[columns])) if is_gaussian else 1.0
    start = 0.5 * scale / np.sqrt(len(shapes) * shapes.mean(axis=1))
    point, value = _maximise(scorer, units.counts, np.append(pooled, start))
    spread = np.sqrt(np.average(point[pooled.size :] ** 2 @ shapes, weights=units.counts))
    name = "a normal random intercept" if len(shapes) == 1 else "normal random slopes"
    return Rival(name, value + family.constant(units.all_rows), len(shapes), float(spread))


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


def _conjugate(units: Units, family: Family, pooled: np.ndarray) -> Rival:
    outcome = units.outcome
    y, trials = outcome.y, outcome.trials

    def density(eta: np.ndarray, log_size: np.ndarray) -> np.ndarray:
        eta, size = eta + outcome.offset, np.exp(np.minimum(log_size, _LARGEST_LOG_SIZE))
        if family.name == "poisson":
            ways = special.gammaln(y + size) - special.gammaln(size)
            return ways + y * eta - y * np.log(size) - (y + size) * np.log1p(np.exp(eta) / size)
        a, b = size * special.expit(eta), size * special.expit(-eta)
        return special.betaln(a + y, b + trials - y) - special.betaln(a, b)

    point, value = _by_differences(
        units, density, [units.x, np.ones((1, units.rows))], np.append(pooled, 2.5)
    )
    size = np.exp(min(point[-1], _LARGEST_LOG_SIZE))
    mean = family.mean(np.median(point[:-1] @ units.x + outcome.offset))
    shapes = [size] if family.name == "poisson" else [size * mean, size * (1 - mean)]
    name = "negative binomial counts" if family.name == "poisson" else "beta-binomial counts"
    return Rival(
        name,
        value + family.constant(units.all_rows),
        1,
        float(np.sqrt(special.polygamma(1, shapes).sum())),
    )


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
    units: Units, pooled: np.ndarray, spread: np.ndarray, standard: Callable[..., np.ndarray]
) -> Rival:
    """Errors with one peak, but with any skew and tails, whose log SD is linear in `spread`."""
    sigma, ones = np.exp(pooled[-1]), np.ones((1, units.rows))
    errors = (units.outcome.y - units.outcome.offset - pooled[:-1] @ units.x) / sigma

    def density(shift: np.ndarray, log_scale: np.ndarray, *shape: np.ndarray) -> np.ndarray:
        return standard((errors - shift) * np.exp(-log_scale), *shape) - log_scale - pooled[-1]

    designs = [units.x, spread, ones, ones]
    _, value = _by_differences(units, density, designs, np.zeros(sum(map(len, designs))))
    return Rival("skewed, heavy-tailed or unequal errors", value, len(spread) + 1, 0.0)
