"""Each family and link, in each verb."""

import numpy as np
import pandas as pd
from scipy import special

import flexlogit as fl
from studies.bounds import AT_MOST_SIZE, COVERAGE, SIZE, UNBOUNDED, Bound, Known, at_least
from studies.tables import Table

# For each model: the mean's inverse link, the intercept, and the size of a unit of signal.
MODELS = {
    "binomial, logit": (special.expit, -0.3, 1.0),
    "binomial, probit": (special.ndtr, -0.2, 0.6),
    "binomial, cloglog": (lambda eta: -np.expm1(-np.exp(eta)), -0.6, 0.6),
    "binomial, log": (np.exp, -1.2, 0.4),
    "binomial, identity": (np.positive, 0.45, 0.15),
    "poisson, identity": (np.positive, 6.0, 1.5),
    "negative_binomial, log": (np.exp, 1.5, 0.6),
    "beta_binomial, logit": (special.expit, -0.5, 0.6),
    "gamma, log": (np.exp, 0.0, 0.5),
    "gaussian, log": (np.exp, 1.5, 0.2),
    "ordinal, logit": (np.positive, 0.0, 1.0),
    "ordinal, probit": (np.positive, 0.0, 0.6),
}


def sample(rng, model, signal, **columns):
    """The data and the options. Signals within ±2.9 keep every mean in range."""
    (family, link), (inverse, intercept, unit) = model.split(", "), MODELS[model]
    mean, n, options = inverse(intercept + unit * signal), len(signal), {}
    if family == "beta_binomial":
        columns["m"], options["trials"] = rng.integers(5, 41, n), "m"
        y = rng.binomial(columns["m"], rng.beta(14 * mean, 14 * (1 - mean)))
    elif family == "ordinal":
        error = rng.logistic(size=n) if link == "logit" else rng.normal(size=n)
        y = np.digitize(mean + error, unit * np.array([-1.5, 0.0, 1.0]))
    else:
        y = {
            "binomial": lambda: rng.binomial(1, mean),
            "poisson": lambda: rng.poisson(mean),
            "negative_binomial": lambda: rng.poisson(rng.gamma(4, mean / 4)),
            "gamma": lambda: rng.gamma(3, mean / 3),
            "gaussian": lambda: rng.normal(mean),
        }[family]()
    options |= {"family": family, "link": link, "n_jobs": 1, "seed": int(rng.integers(2**31))}
    return {"data": pd.DataFrame({"y": y, **columns}), **options}


def covers(row, truth):
    return row["ci_low"] <= truth <= row["ci_high"]


def in_smooth(rng, model):
    x, u, v = rng.uniform(-1, 1, (3, 500))
    fitted = fl.smooth(
        "y ~ x + s(u) + s(v)", **sample(rng, model, x + np.sin(3 * u), x=x, u=u, v=v)
    )
    unit, band = MODELS[model][2], fitted.curve("u", 0.0, scale="link", points=40)
    truth = unit * np.sin(3 * band["u"])
    return {
        "β covered": covers(fitted.coefficients.loc["x"], unit),
        "band": ((band["band_low"] <= truth) & (truth <= band["band_high"])).all(),
        "any effect": fitted.smooths.loc["s(v)", "p_value"] <= 0.05,
        "non-linear": fitted.smooths.loc["s(v)", "p_nonlinear"] <= 0.05,
    }


def in_thresholds(rng, model):
    u, z = rng.uniform(-1, 1, (2, 500))
    z = 0.8 * z + 0.2 * u
    given = {"at": "z", "draws": 199}
    null = sample(rng, model, np.sin(3 * u), u=u, z=z) | given
    stepped = sample(rng, model, np.sin(3 * u) + 2.0 * (z > 0.2) - 1, u=u, z=z) | given
    fitted = fl.threshold("y ~ s(u)", shape="step", **stepped)
    return {
        "step": fl.change_test("y ~ s(u)", **null).p_value <= 0.05,
        "kink": fl.change_test("y ~ s(u)", shape="segmented", **null).p_value <= 0.05,
        "location covered": fitted.interval[0] <= 0.2 <= fitted.interval[1],
        "step covered": covers(fitted.effects.loc["difference"], 2 * MODELS[model][2]),
    }


def in_cluster(rng, model):
    (x, u), person = rng.uniform(-1, 1, (2, 1200)), np.arange(1200) // 20
    side, columns = rng.choice([-1.0, 1.0], 60)[person], {"x": x, "u": u, "person": person}
    one = fl.cluster("y ~ x", k=[1, 2], groups="person", **sample(rng, model, x, **columns))
    given = sample(rng, model, x + 1.5 * side, **columns)
    two = fl.cluster("y ~ x + s(u)", k=[1, 2, 3], groups="person", **given)
    found = {"one of one": one.k == 1, "two of two": two.k == 2}
    if two.k == 2:
        slopes = two.coefficients.xs("x", level="term")
        found["slopes covered"] = np.mean([covers(slopes.loc[c], MODELS[model][2]) for c in (0, 1)])
        found["any effect"] = (two.smooths["p_value"] <= 0.05).mean()
        found["non-linear"] = (two.smooths["p_nonlinear"] <= 0.05).mean()
    return found


def in_explore(rng, model):
    x, u = rng.uniform(-1, 1, (2, 500))
    plain, stepped = (
        fl.explore("y ~ x + u", **sample(rng, model, x + size * np.sign(u - 0.2), x=x, u=u))
        for size in (0.0, 1.8)
    )
    return {
        "false finding": plain.verdict != "plain",
        "bend found": "u" in {*stepped.findings.term},
    }


def near_a_bound(rng, link, low, high):
    x, z = rng.uniform(0, 1, (2, 800))
    risk = low + (high - low) * x if link == "identity" else low * (high / low) ** x
    given = {"data": pd.DataFrame({"y": rng.binomial(1, risk), "x": x, "z": z}), "link": link}
    tests = {
        name: fl.change_test("y ~ x", at="z", shape=shape, draws=199, n_jobs=1, **given).p_value
        for name, shape in (("step", "step"), ("kink", "segmented"))
    }
    tests["curve"] = fl.smooth("y ~ x + s(z)", n_jobs=1, **given).smooths["p_value"].item()
    return {name: p <= 0.05 for name, p in tests.items()}


def wrong_link(rng, link, n):
    x, u = rng.lognormal(0, 0.7, n), rng.uniform(size=n)
    data = pd.DataFrame({"y": 1 * (4 * np.log(x) + rng.logistic(size=n) > 0), "x": x, "u": u})
    options = {"data": data, "link": link, "n_jobs": 1}
    found = {
        "line": fl.smooth("y ~ x + u", **options).coefficients.p_value["u"],
        "curve": fl.smooth("y ~ x + s(u)", **options).smooths.p_value.iloc[0],
        "step": fl.change_test("y ~ x", at="u", seed=0, draws=199, **options).p_value,
    }
    return {name: each <= 0.05 for name, each in found.items()}


def few_events(rng, design, link):
    n = 1_000
    x, flag = rng.normal(size=n), 1 * (np.arange(n) < (2 if design == "rare events" else 20))
    y = rng.uniform(size=n) < 0.004 if design == "rare events" else x > 0
    data = pd.DataFrame({"y": 1 * (y | (np.arange(n) == n - 1) & ~y.any()), "x": x, "flag": flag})
    return {
        name: fl.smooth("y ~ x + flag", data, link=link, cov_type=kind).coefficients.p_value["flag"]
        <= 0.05
        for name, kind in (("default", None), ("Wald alone", "model"))
    }


def few_ordinal_rows(rng, n, levels):
    x, z = rng.normal(size=n), rng.lognormal(size=n)
    y = np.argsort(np.argsort(2 * x + rng.logistic(size=n))) * levels // n
    data = pd.DataFrame({"y": y, "x": x, "z": z})
    curve = fl.smooth("y ~ x + s(z)", data, family="ordinal", n_jobs=1).smooths.iloc[0]
    return {"any effect": curve.p_value <= 0.05, "non-linear": curve.p_nonlinear <= 0.05}


CELLS = [{"model": model} for model in MODELS]
TITLE = "Study: families and links"
TABLES = [
    Table(
        "smooth",
        "Percentages, for `y ~ x + s(u) + s(v)` in 500 rows. The effect of u is a wave, and v has "
        "none. Intervals and bands are at 95%, and tests at 5%.",
        in_smooth,
        CELLS,
        600,
        bounds=[Bound(("β covered", "band"), COVERAGE), Bound(("any effect", "non-linear"), SIZE)],
        quick=[{"model": ("binomial, log", "ordinal, logit")}],
        quick_runs=100,
    ),
    Table(
        "change_test and threshold",
        "Percentages, in 500 rows, beside a curve in a covariate that is correlated with the "
        "threshold's: rejections with no change, and coverage when there is a step.",
        in_thresholds,
        CELLS,
        300,
        bounds=[
            Bound(("step", "kink"), SIZE),
            Bound(("location covered", "step covered"), COVERAGE),
        ],
    ),
    Table(
        "Near a link's bound",
        "Rejections (%) of true nulls in 800 rows, where another covariate takes the risk from "
        "`low` to `high`.",
        near_a_bound,
        [
            {"link": link, "low": low, "high": high}
            for link, low, high in (
                ("identity", 0.02, 0.12),
                ("identity", 0.001, 0.5),
                ("log", 0.85, 0.97),
            )
        ],
        200,
        bounds=[Bound(("step", "kink", "curve"), AT_MOST_SIZE)],
    ),
    Table(
        "A wrong link",
        "Rejections (%) for a covariate that has no effect. The logit of a 0/1 outcome is linear "
        "in the log of another, but the model has that covariate itself, and another link.",
        wrong_link,
        [
            {"link": link, "n": n}
            for link in ("cloglog", "probit", "log", "identity")
            for n in (200, 1_000)
        ],
        400,
        bounds=[Bound(("line", "curve", "step"), AT_MOST_SIZE)],
        known=[Known("step", 10.5, {"link": "identity", "n": 200})],
    ),
    Table(
        "Few events",
        "Rejections (%) for a flag that has no effect, in 1,000 rows. It marks two rows where 0.4% "
        "have events, or twenty where another covariate separates the outcomes.",
        few_events,
        [
            {"design": design, "link": link}
            for design in ("rare events", "separated")
            for link in ("logit", "cloglog")
        ],
        300,
        bounds=[Bound("default", AT_MOST_SIZE), Bound("Wald alone", UNBOUNDED)],
    ),
    Table(
        "Few ordinal rows",
        "Rejections (%) of a curve in a skewed covariate that has no effect, beside a strong one.",
        few_ordinal_rows,
        [{"n": n, "levels": levels} for n in (40, 100) for levels in (3, 8)],
        600,
        bounds=[Bound(("any effect", "non-linear"), AT_MOST_SIZE)],
    ),
    Table(
        "cluster",
        "Percentages, for 60 people with 20 rows each. With two clusters, each has a curve in a "
        "covariate that has no effect. Under the binomial's log link they are under four standard "
        "deviations apart.",
        in_cluster,
        CELLS,
        100,
        bounds=[
            Bound(("one of one", "two of two"), at_least(95)),
            Bound("slopes covered", COVERAGE),
            Bound(("any effect", "non-linear"), SIZE),
        ],
        known=[Known("two of two", 69.0, {"model": "binomial, log"})],
    ),
    Table(
        "explore",
        "Percentages, in 500 rows: findings when the plain model is true, and under a clear step.",
        in_explore,
        CELLS,
        60,
        bounds=[Bound("false finding", AT_MOST_SIZE), Bound("bend found", at_least(90))],
    ),
]
