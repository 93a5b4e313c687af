"""Data that several test files use."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import flexlogit as fl

REFERENCE = Path(__file__).parent / "reference"
_OPTIONS = "family", "link", "trials", "offset", "freq_weights"


def cases(kind, file="expected.json"):
    return [each for each in json.loads((REFERENCE / file).read_text()) if each["kind"] == kind]


def case_arguments(case):
    data = pd.read_csv(REFERENCE / "data" / case["data"])
    return {
        "formula": case["formula"],
        "data": data,
    } | {name: case[name] for name in _OPTIONS if isinstance(case.get(name), str)}


def mixed(n=400, seed=0):
    """Covariates of every kind, and an outcome for each family with a bend in u."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "x": rng.normal(size=n),
            "u": rng.uniform(size=n),
            "g": rng.choice(["a", "b", "c"], n),
            "site": [f"s{each:02}" for each in rng.integers(12, size=n)],
            "m": rng.integers(10, 30, n),
            "w": rng.integers(1, 4, n),
            "o": rng.normal(scale=0.3, size=n),
            "hidden": rng.integers(2, size=n),
        }
    )
    eta = 0.6 * table.x + 4 * np.maximum(table.u - 0.5, 0) - 0.6 + 0.4 * (table.g == "b")
    return table.assign(
        y=rng.binomial(1, expit(eta)),
        successes=rng.binomial(table.m, expit(eta)),
        count=rng.poisson(np.exp(0.6 * eta + table.o)),
        level=eta + rng.normal(scale=0.5, size=n),
        split=rng.binomial(table.m, expit(np.where(table.hidden, 1.5 - table.x, table.x - 1.5))),
    )


# For each family and link: the outcome in `outcomes`, and the options.
FAMILIES = {
    "probit": ("y", {"link": "probit"}),
    "cloglog": ("y", {"link": "cloglog"}),
    "risk ratio": ("y", {"link": "log"}),
    "risk difference": ("y", {"link": "identity"}),
    "negative binomial": ("spread", {"family": "negative_binomial"}),
    "beta-binomial": ("split", {"family": "beta_binomial", "trials": "m"}),
    "gamma": ("amount", {"family": "gamma"}),
    "ordinal": ("grade", {"family": "ordinal"}),
}


def outcomes(n=400, seed=0):
    """`mixed`, with outcomes for the other families."""
    table, rng = mixed(n, seed), np.random.default_rng([seed, 1])
    return table.assign(
        spread=rng.poisson(np.exp(1 + table.level)),
        amount=np.exp(table.level),
        grade=np.digitize(table.level + rng.logistic(size=n), [-1, 0, 1.5]),
    )


def models():
    data = mixed()
    return {
        "cluster": fl.cluster(
            "split ~ x + g", data, trials="m", k=[1, 2], membership="u", shared="g"
        ),
        "smooth": fl.smooth(
            "count ~ x + site + s(u, k=6, by=g)", data, family="poisson", offset="o"
        ),
        "threshold": fl.threshold("y ~ x + g", data, at="u", shape="step_slope"),
        "mixed": fl.smooth("y ~ u + (1 + x | site) + (1 | m)", data),
    }


def assert_same_table(found, expected, tolerance=1e-6):
    pd.testing.assert_frame_equal(
        found, expected, check_exact=False, rtol=tolerance, atol=tolerance
    )
