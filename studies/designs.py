"""The three simulation designs of Qian, Rao, Wu and Shao, and one with a single cluster.

The covariates are the paper's. Our copy lacks its tables, so the coefficients are our own, and
nothing here reproduces its numbers.
"""

import numpy as np
import pandas as pd
from scipy.special import expit

COEFFICIENTS = {
    "one": [[0.3, 0.8]],
    "two": [[-1.5, 1.0], [1.5, -1.0]],
    "three": [[-2.0, 1.0], [0.0, -1.5], [2.0, 1.0]],
    "three, 2 covariates": [[-2.0, 1.0, 1.0], [0.0, -1.5, 1.0], [2.0, 1.0, -1.0]],
}


def generate(design, n, trials=30, seed=0):
    """y successes in m trials, the covariates x1 and perhaps x2, and each row's true cluster."""
    rng, coefficients = np.random.default_rng(seed), np.array(COEFFICIENTS[design])
    x = rng.multivariate_normal([0, 0], [[1, 0.3], [0.3, 1]], n)[:, : coefficients.shape[1] - 1]
    cluster = rng.integers(len(coefficients), size=n)
    eta = coefficients[cluster, 0] + (x * coefficients[cluster, 1:]).sum(axis=1)
    table = pd.DataFrame(x, columns=["x1", "x2"][: x.shape[1]])
    return table.assign(m=trials, y=rng.binomial(trials, expit(eta)), cluster=cluster)


def formula(design):
    return "y ~ x1 + x2" if len(COEFFICIENTS[design][0]) == 3 else "y ~ x1"
