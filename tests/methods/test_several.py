"""Several thresholds: the joint maximum against brute force and R, and their number."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special

import flexlogit as fl
from tests.methods.test_change import SHAPES, plain_fit

TRIM = 0.12


def small_problem(seed, shape, family, values=14, n=70):
    rng = np.random.default_rng([seed, SHAPES.index(shape)])
    z, x = rng.choice(np.cumsum(rng.uniform(0.5, 1.5, values)), n), rng.normal(size=n)
    eta = 0.5 * x + rng.choice([0, 1.2]) * np.sin(rng.uniform(2, 4) * z / z.std())
    y = {
        "binomial": rng.binomial(1, special.expit(eta)),
        "poisson": rng.poisson(np.exp(eta + 1)),
        "gaussian": rng.normal(eta),
    }
    return pd.DataFrame({"z": z, "x": x, "y": y[family]})


def brute_force(data, shape, family, count, trim=TRIM):
    """The best log-likelihood over every allowed set, and the function that gives any set's.

    A kink may lie at a value, or at either end of the gap above it, or inside that (Hudson, 1966).
    """
    sign = -1 if shape == "plateau" else 1
    z, bends, jumps = sign * data.z.to_numpy(), shape != "step", shape.startswith("step")
    values, fixed = np.unique(z), [np.ones(z.size), data.x, *[z] * (shape in ("segmented", "step_slope"))]

    def design(places, free=()):
        steps = [z > each for each in (places if jumps else free)]
        return np.column_stack([*fixed, *[np.maximum(z - c, 0) for c in places if bends], *steps])

    def at(places):
        return plain_fit(design(places), data.y.to_numpy(), family, 0.0)

    below = np.array([np.mean(data.z <= sign * each) for each in values])
    allowed = np.flatnonzero((below > trim - 1e-9) & (below < 1 - trim + 1e-9) & (values < z.max()))
    best = -np.inf
    for picks in itertools.combinations(allowed, count):
        shares = [np.mean((z > values[a]) & (z <= values[b])) for a, b in itertools.pairwise(picks)]
        if min(shares) < trim - 1e-9 or (bends and np.diff(picks).min() < 2):
            continue
        low = values[list(picks)]
        high = values[np.minimum(np.add(picks, 1), allowed[-1])]
        if jumps:
            best = max(best, at(low))
        elif plain_fit(design(low, low), data.y.to_numpy(), family, 0.0) > best:  # A bound.
            start, bounds = (low + high) / 2, list(zip(low, high, strict=True))
            found = optimize.minimize(lambda places: -at(places), start, bounds=bounds)
            best = max(best, -found.fun, *map(at, itertools.product(*bounds)))
    return best, lambda places: at(sign * np.array(places))


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("family", ["binomial", "poisson", "gaussian"])
def test_the_joint_maximum_equals_brute_force(family, shape, count):
    data = small_problem(count, shape, family)
    options = {"shape": shape, "family": family, "trim": TRIM, "draws": 99, "firth": None}
    model = fl.threshold("y ~ x", data, "z", breaks=count, **options)
    best, at = brute_force(data, shape, family, count)
    assert model.loglik == pytest.approx(best, abs=1e-3)
    assert at(model.locations) == pytest.approx(model.loglik, abs=1e-4)
