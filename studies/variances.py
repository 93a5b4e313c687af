"""The default covariance, where the family's own variance is wrong."""

import numpy as np
import pandas as pd
from scipy import signal
from scipy.special import expit

import flexlogit as fl
from studies.bounds import AT_MOST_SIZE, COVERAGE, UNBOUNDED, Bound, Known, at_most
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


def noisy_tail(rng, design):
    n, options, more = 300, {"family": "gaussian", "n_jobs": 1}, ""
    g, (z, e, b) = np.arange(n) // 10, rng.normal(size=(3, n))
    if "series" in design:
        z, e = (signal.lfilter([0.8], [1, -0.6], each) for each in (z, e))
        g, options["serial"] = np.arange(n) // 75, "t"
    u = np.exp(0.9 * (z[g] if design == "noisy levels" else z))
    y = e + u * b[g] if design == "noisy levels" else u * e + b[g] * (design != "series")
    if "counts" in design:
        sd, options["family"] = 0.3 * np.sqrt(u), "poisson"
        y = rng.poisson(20 * np.exp(sd * e - sd**2 / 2 + 0.4 * b[g] * ("mixed" in design)))
    if design in ("groups", "four series"):
        options["groups"] = "g"
    elif design in ("mixed", "mixed counts", "noisy levels"):
        more = " + (1 | g)"
    data = pd.DataFrame({"y": y, "u": u, "g": g, "t": np.arange(n)})
    curved, straight = (fl.smooth(f"y ~ {term}{more}", data, **options) for term in ("s(u)", "u"))
    kink = fl.change_test(f"y ~ u{more}", data, "u", shape="segmented", draws=199, **options)
    term, curve = curved.smooths.iloc[0], curved.curve("u", scale="link")
    return {
        "line": straight.coefficients.p_value["u"] <= 0.05,
        "any effect": term.p_value <= 0.05,
        "non-linear": term.p_nonlinear <= 0.05,
        "band leaves 0": curve.band_low.max() > 0 or curve.band_high.min() < 0,
        "kink": kink.p_value <= 0.05,
    }


def quiet_wave(rng, n):
    u = rng.lognormal(size=n)
    data = pd.DataFrame({"y": np.sin(3 * np.log1p(u)) + u * rng.normal(size=n), "u": u})
    curve = fl.smooth("y ~ s(u)", data, family="gaussian", n_jobs=1).curve("u", scale="response")
    return {"band": np.sin(3 * np.log1p(curve.u)).between(curve.band_low, curve.band_high).all()}


def dominant_rows(rng, outcome, n):
    y = {
        "gamma, shape 2": rng.gamma(2, size=n),
        "lognormal, SD 2": rng.lognormal(0, 2, n),
        "lognormal, SD 3": rng.lognormal(0, 3, n),
        "counts, theta 0.04": rng.negative_binomial(0.04, 0.04 / 3.04, n),
    }[outcome]
    data = pd.DataFrame({"y": y, "x": rng.normal(size=n), "u": rng.lognormal(size=n)})
    family = "negative_binomial" if "counts" in outcome else "gamma"
    table = fl.smooth("y ~ x + u", data, family=family, n_jobs=1).coefficients
    return {name: table.p_value[name] <= 0.05 for name in ("x", "u")}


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
            Known("any effect", 17.0, {"outcome": "counts", "n": 80}),
        ],
    ),
    Table(
        "A noisy tail in other designs",
        "The same rejections (%) in 300 rows, with those of a line and a kink. The errors' SD is "
        "a lognormal u; for counts it is 0.3√u on the log scale. Groups and mixed models have 30 "
        "levels, and with noisy levels it is their effects whose SD is u. Series have ρ = 0.6.",
        noisy_tail,
        [
            {"design": each}
            for each in (
                "series",
                "four series",
                "groups",
                "mixed",
                "noisy levels",
                "counts",
                "mixed counts",
            )
        ],
        200,
        bounds=[Bound(("line", "any effect", "non-linear", "band leaves 0", "kink"), AT_MOST_SIZE)],
        known=[
            Known("line", 12.5, {"design": ("noisy levels", "mixed counts")}),
            Known("band leaves 0", 13.0, {"design": "noisy levels"}),
        ],
    ),
    Table(
        "A wave beside a noisy tail",
        "How often (%) a 95% band holds sin(3 log(1 + u)), where the SD is a lognormal u.",
        quiet_wave,
        [{"n": 300}, {"n": 3_000}],
        200,
        bounds=[Bound("band", COVERAGE)],
        known=[Known("band", 87.5, {})],
    ),
    Table(
        "Outcomes that a few values dominate",
        "Rejections (%) at 5% for a normal x and a lognormal u, in a gamma or negative binomial "
        "model with a log link.",
        dominant_rows,
        [
            {"outcome": "gamma, shape 2", "n": 100},
            {"outcome": "lognormal, SD 2", "n": 100},
            {"outcome": "lognormal, SD 3", "n": 100},
            {"outcome": "lognormal, SD 3", "n": 1_000},
            {"outcome": "counts, theta 0.04", "n": 300},
        ],
        600,
        bounds=[Bound(("x", "u"), AT_MOST_SIZE)],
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
