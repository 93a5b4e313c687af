"""Coverage, size and rate of convergence for `smooth`."""

import numpy as np
import pandas as pd

import flexlogit as fl
from studies import outcomes
from studies.bounds import AT_MOST_SIZE, COVERAGE, SIZE, UNBOUNDED, Bound, Known, at_least, at_most
from studies.figures import Estimate
from studies.tables import Table

BETA = 0.5
CURVES = {
    "flat": lambda u: 0 * u,
    "line": lambda u: u - 0.5,
    "bend": lambda u: 2 * (u - 0.5) ** 2 + 0.5 * u - 0.4,
    "wave": lambda u: 0.8 * np.sin(2 * np.pi * u),
}


def fit(rng, outcome, n, curve, term="s(u)", **options):
    u = rng.uniform(size=n)
    z = 0.8 * rng.normal(size=n) + 0.6 * np.sqrt(12) * (u - 0.5)
    columns, family = outcomes.draw(rng, outcome, BETA * z + CURVES[curve](u), u)
    data = pd.DataFrame({"u": u, "z": z, **columns})
    return fl.smooth(f"y ~ z + {term}", data, n_jobs=1, **family, **options), data


def covers(row, truth):
    return row["ci_low"] <= truth <= row["ci_high"]


def band_covers(model, data, curve):
    """The centred curve, at 100 points."""
    table = model.curve(scale="link", points=100)
    truth = CURVES[curve](table["u"]) - np.average(CURVES[curve](data.u), weights=data.get("m"))
    whole = ((table["band_low"] <= truth) & (truth <= table["band_high"])).all()
    return whole, ((table["ci_low"] <= truth) & (truth <= table["ci_high"])).mean()


def error_rates(rng, outcome, n, **options):
    flat, line = (fit(rng, outcome, n, curve, **options)[0] for curve in ("flat", "line"))
    wave, data = fit(rng, outcome, n, "wave", **options)
    whole, pointwise = band_covers(wave, data, "wave")
    middle = data.u.mean()
    predicted = wave.predict(pd.DataFrame({"u": [middle], "z": [0.0]}), "link", interval=True)
    level = outcomes.LEVELS.get(outcome, 0.0)
    return {
        "β covered": covers(wave.coefficients.loc["z"], BETA),
        "any effect": flat.smooths["p_value"].iloc[0] <= 0.05,
        "non-linear": line.smooths["p_nonlinear"].iloc[0] <= 0.05,
        "band, wave": whole,
        "band, bend": band_covers(*fit(rng, outcome, n, "bend", **options), "bend")[0],
        "pointwise": pointwise,
        "prediction": covers(predicted.iloc[0], level + CURVES["wave"](middle)),
        "power, wave": wave.smooths["p_nonlinear"].iloc[0] <= 0.05,
    }


def options_hold(rng, case, n):
    """The other covariances, orders and kinds of term, with no effect of u but a line."""
    u, z, site = rng.uniform(size=n), rng.normal(size=n), np.arange(n) // 10
    noise = rng.normal(size=n // 10)[site] if case == "cluster-robust" else 0
    z = z + (rng.normal(size=n // 10)[site] if case == "cluster-robust" else 0)
    outcome = {"robust": "unequal variance", "cluster-robust": "normal", "firth": "0/1 rare"}.get(
        case, "0/1 common"
    )
    columns, options = outcomes.draw(rng, outcome, BETA * z + u - 0.5 + noise, u)
    options |= {
        "robust": {"cov_type": "robust"},
        "cluster-robust": {"groups": "site"},
        "firth": {"firth": True},
    }.get(case, {})
    terms = {
        "order 1": "s(u, order=1)",
        "order 3": "s(u, order=3)",
        "by factor": "s(u, by=g)",
        "by number": "s(u) + s(u, by=w)",
        "two smooths": "s(w) + s(u)",
    }
    data = pd.DataFrame(
        {
            "u": u,
            "z": z,
            "site": site,
            "w": rng.normal(size=n),
            "g": rng.choice(["a", "b"], n),
            **columns,
        }
    )
    model = fl.smooth(f"y ~ z + {terms.get(case, 's(u)')}", data, n_jobs=1, **options)
    return {
        "β covered": covers(model.coefficients.loc["z"], BETA),
        "non-linear": model.smooths["p_nonlinear"].iloc[-1] <= 0.05,
    }


def thin_tail(rng, outcome, covariance):
    """A lognormal u, so that a few rows decide the curve over most of its range."""
    u, site = rng.lognormal(size=400), np.arange(400) % 40
    columns, options = outcomes.draw(rng, outcome, u - 1, u / u.max())
    options |= {
        "model": {},
        "firth": {"firth": True},
        "robust": {"cov_type": "robust"},
        "cluster-robust": {"groups": "site"},
    }[covariance]
    data = pd.DataFrame({"u": u, "site": site, "unrelated": rng.permutation(u), **columns})
    tests = fl.smooth("y ~ s(u) + s(unrelated)", data, n_jobs=1, **options).smooths
    return {
        "any effect": tests.loc["s(unrelated)", "p_value"] <= 0.05,
        "non-linear": tests.loc["s(u)", "p_nonlinear"] <= 0.05,
    }


RIPPLES = {
    "ripple": lambda u: 1.2 * np.sin(9 * u),
    "bend": lambda u: 0.25 * u**2,
    "line": lambda u: 0 * u,
}


def far_tail(rng, outcome, curve):
    u = rng.normal(size=400)
    signal = (2 * u + RIPPLES[curve](u)) * (1 if outcome.startswith("0/1") else 0.3)
    columns, options = outcomes.draw(rng, outcome, signal)
    model = fl.smooth("y ~ s(u)", pd.DataFrame({"u": u, **columns}), n_jobs=1, **options)
    p_value = model.smooths["p_nonlinear"].iloc[0]
    return {f"at {100 * level:g}%": p_value <= level for level in (0.05, 0.01, 0.002)}


SIZES = (250, 1_000, 4_000, 16_000)


def squared_errors(rng, order):
    errors = {}
    for n in SIZES:
        model, _ = fit(rng, "0/1 common", n, "wave", f"s(u, order={order})")
        low, high = model.curve(points=2)["u"].iloc[[0, -1]]
        u = rng.uniform(low, high, 500)
        z = 0.8 * rng.normal(size=500) + 0.6 * np.sqrt(12) * (u - 0.5)
        truth = BETA * z + CURVES["wave"](u) + outcomes.LEVELS["0/1 common"]
        errors[n] = np.mean((model.predict(pd.DataFrame({"u": u, "z": z}), "link") - truth) ** 2)
    return errors


def rate(runs):
    squares = runs[list(SIZES)]
    errors, relative = np.sqrt(squares.mean()), squares.sem() / squares.mean() / 2
    weights = np.polyfit(np.log(SIZES), np.eye(len(SIZES)), 1)[0]
    slope = Estimate(weights @ np.log(errors), np.linalg.norm(weights * relative), 3)
    shown = {f"n = {n:,}": Estimate(errors[n], errors[n] * relative[n], 4) for n in SIZES}
    return shown | {"slope": slope}


CAUTIOUS = "robust tests err on the cautious side"
TITLE = "Study: curves"
TABLES = [
    Table(
        "Intervals, tests and bands",
        "Percentages, for `y ~ z + s(u)` with z correlated 0.6 with u. Intervals and bands are "
        "at 95%. The two tests are at 5%, each under its own null: a flat curve, and a line. The "
        "wave is 0.8 sin(2πu); the bend is a mild parabola that REML often flattens. Rare events "
        "have a rate near 6%.",
        error_rates,
        [
            {"outcome": outcome, "n": n}
            for outcome in ("0/1 common", "0/1 rare", "beta-binomial", "negative binomial")
            for n in (200, 1_000, 5_000)
        ]
        + [{"outcome": outcome, "n": 200} for outcome in ("binomial", "poisson", "normal")],
        500,
        bounds=[
            Bound(("β covered", "band, wave", "band, bend", "pointwise", "prediction"), COVERAGE),
            Bound(("any effect", "non-linear"), SIZE),
            Bound("power, wave", at_least(95)),
            Bound("power, wave", at_least(30), {"outcome": "0/1 common", "n": 200}, "few events"),
            Bound("power, wave", at_least(30), {"outcome": "0/1 rare", "n": 1_000}, "few events"),
            Bound("power, wave", at_least(5), {"outcome": "0/1 rare", "n": 200}, "very few events"),
        ],
        quick=[{"outcome": "0/1 common", "n": 1_000}, {"outcome": "negative binomial", "n": 200}],
        quick_runs=200,
    ),
    Table(
        "Other options",
        "Percentages, where the effect of u is a line.",
        options_hold,
        [
            {"case": case, "n": 500}
            for case in (
                "robust",
                "cluster-robust",
                "firth",
                "order 1",
                "order 3",
                "by factor",
                "by number",
                "two smooths",
            )
        ],
        1_000,
        bounds=[
            Bound("β covered", COVERAGE),
            Bound("non-linear", SIZE),
            Bound("non-linear", AT_MOST_SIZE, {"case": "cluster-robust"}, CAUTIOUS),
        ],
        quick=[{"case": ("robust", "cluster-robust")}],
        quick_runs=200,
    ),
    Table(
        "Skewed covariates",
        "Rejections (%) of true nulls in 400 rows. Both covariates are lognormal, and the line is "
        "steep enough to fit the highest 0/1 rows at 1. There are 40 groups.",
        thin_tail,
        [{"outcome": "0/1 common", "covariance": each} for each in ("model", "firth")]
        + [
            {"outcome": outcome, "covariance": each}
            for outcome in ("0/1 common", "normal")
            for each in ("robust", "cluster-robust")
        ],
        1_000,
        bounds=[
            Bound(("any effect", "non-linear"), SIZE),
            Bound(
                ("any effect", "non-linear"),
                AT_MOST_SIZE,
                {"covariance": ("robust", "cluster-robust")},
                CAUTIOUS,
            ),
        ],
        known=[Known("non-linear", 3.0, {"covariance": "model"})],
    ),
    Table(
        "Ripples and small p-values",
        "Rejections (%) of a line in 400 rows, with u normal. The truth is 2u, alone or with the "
        "ripple 1.2 sin 9u or the bend u²/4; for Poisson and normal outcomes, 0.3 times that.",
        far_tail,
        [
            {"outcome": outcome, "curve": curve}
            for curve in reversed(RIPPLES)
            for outcome in ("0/1 common", "0/1 rare", "poisson", "normal")
        ],
        lambda cell: 2_000 if cell["curve"] == "line" else 400,
        bounds=[
            Bound(
                ("at 5%", "at 1%", "at 0.2%"), UNBOUNDED, why="power, unless the truth is a line"
            ),
            Bound("at 5%", SIZE, {"curve": "line"}),
            Bound("at 1%", at_most(1.5), {"curve": "line"}),
            Bound("at 0.2%", at_most(0.4), {"curve": "line"}),
            Bound("at 5%", at_least(90), {"curve": ("bend", "ripple"), "outcome": "poisson"}),
            Bound("at 5%", at_least(65), {"curve": "ripple", "outcome": "0/1 common"}),
        ],
    ),
    Table(
        "Rate of convergence",
        "The root mean squared error of the linear predictor, and its slope against n on "
        "log scales. Theorem 15.1 promises a slope of -m/(2m + 1) for order m.",
        squared_errors,
        [{"order": order} for order in (1, 2, 3)],
        100,
        bounds=[
            Bound(tuple(f"n = {n:,}" for n in SIZES), UNBOUNDED),
            *(Bound("slope", at_most(-m / (2 * m + 1)), {"order": m}) for m in (1, 2, 3)),
        ],
        summarise=rate,
    ),
]
