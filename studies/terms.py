"""Size and coverage for surfaces, and for cyclic, monotone, fixed and selected curves."""

import numpy as np
import pandas as pd

import flexlogit as fl
from studies.bounds import COVERAGE, SIZE, Bound
from studies.tables import Table


def fitted(rng, family, n, terms, signal, **options):
    data = pd.DataFrame({"u": rng.uniform(size=n), "v": rng.uniform(size=n)})
    data["v"] = (data.u + 2 * data.v) / 3
    data["eta"] = eta = signal(data.u, data.v)
    data["y"] = eta + rng.normal(size=n) if family == "gaussian" else rng.logistic(size=n) < eta
    return fl.smooth(f"y ~ {terms}", data, family=family, n_jobs=1, **options), data


def under_nulls(rng, family, n):
    def p_value(terms, signal=lambda u, v: v, **options):
        return fitted(rng, family, n, terms, signal, **options)[0].smooths["p_value"].iloc[-1]

    found = {
        "interaction": p_value("te(u, v)", lambda u, v: np.sin(5 * u) + 2 * (v - 0.5) ** 2),
        "cyclic": p_value("v + s(u, period=1)"),
        "monotone": p_value("v + s(u, shape='increasing')"),
        "df=4": p_value("v + s(u, df=4)"),
        "selected": p_value("v + s(u)", select=True),
    }
    return {name: each <= 0.05 for name, each in found.items()}


def intervals(rng, family, n):
    def covered(terms, signal, **options):
        model, data = fitted(rng, family, n, terms, signal, **options)
        found = model.predict(scale="link", interval=True).iloc[0]
        return found["ci_low"] <= data.eta[0] <= found["ci_high"]

    return {
        "surface": covered("te(u, v)", lambda u, v: 1.5 * np.sin(5 * u) * np.cos(4 * v)),
        "cyclic": covered("v + s(u, period=1)", lambda u, v: np.sin(2 * np.pi * u)),
        "monotone": covered("v + s(u, shape='increasing')", lambda u, v: np.tanh(8 * u - 4)),
        "df=4": covered("v + s(u, df=4)", lambda u, v: np.sin(4 * u)),
        "selected": covered("s(v) + s(u)", lambda u, v: np.sin(4 * u), select=True),
        "shrunk": covered("s(v) + s(u)", lambda u, v: np.sin(4 * u), shrink=True),
    }


_CELLS = [{"family": "gaussian", "n": 200}, {"family": "binomial", "n": 1_000}]
TITLE = "Study: surfaces, and cyclic, monotone and selected curves"
TABLES = [
    Table(
        "Tests",
        "Rejections (%) of true nulls at 5%. The two covariates have a correlation of 0.45, and "
        "for the interaction both have curves.",
        under_nulls,
        _CELLS,
        800,
        bounds=[Bound(("interaction", "cyclic", "monotone", "df=4", "selected"), SIZE)],
    ),
    Table(
        "Intervals",
        "Coverage (%) of a random row's linear predictor by its 95% interval. The monotone curve "
        "is level at both ends.",
        intervals,
        _CELLS,
        600,
        bounds=[Bound(("surface", "cyclic", "monotone", "df=4", "selected", "shrunk"), COVERAGE)],
    ),
]
