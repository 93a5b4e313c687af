"""The default covariance, where the family's own variance is wrong."""

import numpy as np
import pandas as pd
from scipy.special import expit

import flexlogit as fl
from studies.bounds import AT_MOST_SIZE, UNBOUNDED, Bound, Known, at_most
from studies.tables import Table

SIZE = (3.5, 7.0)


def sample(rng, case, n):
    """The outcome is straight in u on the link scale, and the flag g has no effect."""
    u, g = rng.normal(size=n), 1 * (np.arange(n) < 0.15 * n)
    data, family = pd.DataFrame({"u": u, "g": g}), "gaussian"
    if case == "unequal trials":
        trials, p = (1e4 * rng.lognormal(0, 1.3, n)).astype(int) + 2, expit(0.2 * u - 2)
        y = rng.binomial(trials, rng.beta(100 * p, 100 * (1 - p)))
        return {"data": data.assign(y=y, m=trials), "trials": "m"}
    if case == "unequal exposures":
        size = 100 * rng.lognormal(0, 1.3, n)
        y = rng.poisson(size * np.exp(0.2 * u) * rng.gamma(20, 1 / 20, n))
        return {"data": data.assign(y=y, m=size), "family": "poisson", "offset": "log(m)"}
    if case == "poisson on 0/1":
        u = rng.uniform(-1, 1, n)
        y, family = rng.binomial(1, np.exp(0.4 * u - 0.6)), "poisson"
    elif case == "skewed errors and covariate":
        u = np.exp(u)
        y = 0.2 * u + rng.lognormal(size=n)
    else:
        sd = {"equal": 1, "noisy group": 1 + 2 * g, "noisy tail": np.exp(u / 2)}[case]
        y = rng.normal(u, sd)
    return {"data": data.assign(u=u, y=y), "family": family}


def rejections(rng, case, n):
    given = sample(rng, case, n) | {"n_jobs": 1}
    straight, curved = (fl.smooth(f"y ~ g + {term}", **given) for term in ("u", "s(u)"))
    plain = {"cov_type": "model", "dispersion": None if given.get("family") == "gaussian" else 1}
    p_nonlinear = curved.smooths["p_nonlinear"].iloc[0]
    return {
        "g": straight.coefficients.loc["g", "p_value"] <= 0.05,
        "g beside s(u)": curved.coefficients.loc["g", "p_value"] <= 0.05,
        "non-linear": p_nonlinear <= 0.05,
        "at 0.1%": p_nonlinear <= 0.001,
        "g, by the family": fl.smooth("y ~ g + u", **given, **plain).coefficients.p_value["g"]
        <= 0.05,
    }


def skewed_covariate(rng, outcome, weighted, n):
    u, e = rng.lognormal(size=n), rng.normal(size=n)
    y, family = {
        "SD √u": (e * u**0.5, "gaussian"),
        "SD u": (e * u, "gaussian"),
        "counts": (rng.poisson(10 * rng.gamma(10 / u, u / 10)), "poisson"),
        "0/1": (e > 0, "binomial"),
        "rare 0/1": (e > 1.3, "binomial"),
    }[outcome]
    model = fl.smooth(
        "y ~ s(u)", pd.DataFrame({"y": 1.0 * y, "u": u, "w": rng.lognormal(0, 0.5, n)}),
        family=family, weights="w" if weighted else None, n_jobs=1,
    )  # fmt: skip
    term, curve = model.smooths.iloc[0], model.curve("u", scale="link")
    return {
        "any effect": term.p_value <= 0.05,
        "non-linear": term.p_nonlinear <= 0.05,
        "band leaves 0": curve.band_low.max() > 0 or curve.band_high.min() < 0,
    }


def heavy_rows(rng, shape):
    trials = (30 * rng.lognormal(0, 0.5, 300)).astype(int) + 2
    y = np.rint(trials * expit(rng.normal(size=300) * (trials / 80) ** 2))
    data = pd.DataFrame({"y": y, "m": trials, "z": rng.uniform(size=300)})
    test = fl.change_test("y ~ 1", data, "z", trials="m", shape=shape, draws=199, n_jobs=1)
    return {"rejected": test.p_value <= 0.05}


CASES = (
    "equal",
    "noisy group",
    "noisy tail",
    "unequal trials",
    "unequal exposures",
    "poisson on 0/1",
    "skewed errors and covariate",
)
TITLE = "Study: variances"
TABLES = [
    Table(
        "True nulls under the default",
        "Rejections (%) at 5%: of a flag g on 15% of the rows, and of a line in u; and of the line "
        "at 0.1%. The noisy group, g, has three times the SD, and the noisy tail an SD of "
        "exp(u/2) for a normal u. Unequal trials and exposures are lognormal, and over-dispersed. "
        "The last column trusts the family's variance.",
        rejections,
        [{"case": case, "n": n} for case in CASES for n in (40, 200, 2_000)],
        1_000,
        bounds=[
            Bound(("g", "g beside s(u)", "non-linear"), SIZE),
            Bound("at 0.1%", at_most(0.3)),
            Bound("g, by the family", UNBOUNDED),
        ],
        known=[
            Known("g", 9.0, {"case": "noisy group", "n": 40}),
            Known("g beside s(u)", 9.8, {"case": "noisy group", "n": 40}),
            Known("non-linear", 12.6, {"case": "noisy tail", "n": 40}),
            Known("g", 1.4, {"case": "skewed errors and covariate", "n": 40}),
            Known("g beside s(u)", 1.5, {"case": "skewed errors and covariate", "n": 40}),
        ],
        quick=[{"case": ("noisy group", "unequal trials"), "n": 200}],
        quick_runs=200,
    ),
    Table(
        "Curves in a skewed covariate",
        "Rejections (%) at 5%, where a lognormal u has no effect on the mean. A measurement's SD "
        "grows with u, as does a count's. Any sampling weights are lognormal, and unrelated to "
        "the rest.",
        skewed_covariate,
        [
            {"outcome": outcome, "weighted": weighted, "n": n}
            for outcome, weighted in (
                ("SD √u", False),
                ("SD u", False),
                ("counts", False),
                ("SD √u", True),
                ("0/1", True),
                ("rare 0/1", True),
            )
            for n in (80, 300, 3_000)
        ],
        300,
        bounds=[Bound(("any effect", "non-linear", "band leaves 0"), AT_MOST_SIZE)],
        known=[
            Known("band leaves 0", 12.2, {"outcome": "SD √u", "n": 80}),
            Known("band leaves 0", 14.0, {"outcome": "SD u", "n": 80}),
            Known("band leaves 0", 12.0, {"outcome": "SD u", "n": 300}),
            Known("non-linear", 12.0, {"outcome": "SD u", "n": 80}),
            Known("any effect", 17.0, {"outcome": "counts", "n": 80}),
        ],
    ),
    Table(
        "Counts whose largest rows vary most",
        "Rejections (%) at 5% by `change_test`, in 300 rows with no change. The SD of a row's log "
        "odds grows with the square of its trials, which are lognormal.",
        heavy_rows,
        [{"shape": "step"}, {"shape": "segmented"}],
        600,
        bounds=[Bound("rejected", AT_MOST_SIZE)],
    ),
]
