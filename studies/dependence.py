"""Groups, surveys, series and random effects: every test's size, and every interval's cover."""

import numpy as np
import pandas as pd
from scipy import signal
from scipy.special import expit, logit

import flexlogit as fl
from studies.bounds import AT_MOST_SIZE, COVERAGE, UNBOUNDED, Bound, Known, at_most
from studies.figures import Estimate, Percentage
from studies.tables import Table

SIZE = (3.0, 7.0)
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(30)


def _outcome(rng, family, mean, effects, sd):
    """`mean` is on the link scale. Over `effects` of this SD, the population's mean follows it."""
    if family == "gaussian":
        return mean + effects + rng.normal(size=mean.size)
    if family == "poisson":
        return rng.poisson(np.exp(mean + effects - sd**2 / 2))
    grid = np.linspace(-9, 9, 400)
    averaged = logit(expit(grid[:, None] + sd * _NODES) @ _WEIGHTS / _WEIGHTS.sum())
    return rng.binomial(1, expit(np.interp(mean, averaged, grid) + effects))


class Rows:
    """t and u belong to the groups, and x and v to the rows. Only u and v have an effect."""

    def __init__(self, rng, design, family, groups):
        self.rng, self.family, self.design = rng, family, design
        sizes = np.full(groups, 20 if groups < 100 else 8)
        if design == "unequal":
            sizes = 2 + (0.6 * sizes * rng.lognormal(0, 1, groups)).astype(int)
            sizes = np.minimum(sizes, sizes.sum() // 2)  # Or trimming leaves no threshold.
        elif design == "survey":
            sizes = rng.integers(80, 240, groups)
        self.g = g = np.repeat(np.arange(groups), sizes)
        own = {"t": rng.permutation(groups) < groups / 3, "u": rng.uniform(-1, 1, groups)}
        self.data = pd.DataFrame({name: 1.0 * each[g] for name, each in own.items()}).assign(
            g=g, x=rng.normal(size=g.size), v=rng.uniform(-1, 1, g.size), stratum=g // 2
        )
        self.options = {"family": family, "n_jobs": 1, "groups": "g"}
        if design == "survey":
            self.options |= {"groups": None, "weights": "w", "strata": "stratum", "psu": "g"}

    def drawn(self, mean):
        rng, data, g, sd = self.rng, self.data, self.g, 0.3 if self.design == "survey" else 0.7
        effects = sd * rng.normal(size=g[-1] + 1)[g]
        if self.family == "gaussian":
            effects += 0.4 * sd * rng.normal(size=g[-1] + 1)[g] * data.x
        data = data.assign(y=_outcome(rng, self.family, np.asarray(mean), effects, sd))
        if self.design != "survey":
            return data
        # Rows are sampled by their outcome, and the more so where x is high.
        chance = expit(-0.7 + 0.8 * np.tanh(data.y) * (1 + 0.5 * data.x))
        chance *= rng.uniform(0.4, 1, g[-1] + 1)[g]
        return data.assign(w=1 / chance)[rng.random(g.size) < chance]


def _covers(low, high, truth):
    return bool(np.all((low <= truth + 1e-9) & (truth - 1e-9 <= high)))


def _band_covers(model, name, truth):
    curve = model.curve(name, model.typical[name].item(), scale="link")
    return _covers(
        curve.band_low, curve.band_high, truth(curve[name]) - truth(model.typical[name].item())
    )


def _sizes(data, options, more=""):
    model = fl.smooth(f"y ~ t + x + s(u) + s(v){more}", data, **options)
    p_values = {
        "t": model.coefficients.p_value["t"],
        "x": model.coefficients.p_value["x"],
        "curve in u": model.smooths.p_nonlinear["s(u)"],
        "curve in v": model.smooths.p_nonlinear["s(v)"],
    }
    for name, shape, at in (("step in u", "step", "u"), ("kink in v", "segmented", "v")):
        test = fl.change_test(f"y ~ t + u + v{more}", data, at, shape=shape, **options)
        p_values[name] = test.p_value
    return {name: p <= 0.05 for name, p in p_values.items()}


def unit_sizes(rng, design, family, groups):
    rows = Rows(rng, design, family, groups)
    return _sizes(rows.drawn(0.3 * (rows.data.u + rows.data.v) - 0.3), rows.options)


def unit_coverage(rng, design, family, groups):
    rows = Rows(rng, design, family, groups)
    u, v, options = rows.data.u, rows.data.v, rows.options
    curved = fl.smooth("y ~ t + s(u) + s(v)", rows.drawn(u**2 + np.sin(3 * v) - 0.5), **options)
    step = fl.threshold("y ~ t", rows.drawn(1.5 * (u > 0) - 0.7), "u", shape="step", **options)
    kink = fl.threshold("y ~ t + v", rows.drawn(3 * np.abs(v) - 1.5), "v", **options)
    return {
        "band in u": _band_covers(curved, "u", np.square),
        "band in v": _band_covers(curved, "v", lambda v: np.sin(3 * v)),
        "step in u": _covers(*step.interval, 0.0),
        "kink in v": _covers(*kink.interval, 0.0),
    }


def _autoregression(rng, rho, n):
    shocks = rng.normal(size=n) * np.append(1.0, np.full(n - 1, np.sqrt(1 - rho**2)))
    return signal.lfilter([1.0], [1.0, -rho], shocks)


def _series(rng, case, rho, n, mean):
    """`mean` is a function of time, from −1 to 1, in units of the errors' SD."""
    count = 4 if case == "four series" else 1
    length = n // count if case != "gaps" else round(n / 0.8)
    data = pd.DataFrame(
        {"g": np.repeat(range(count), length), "t": np.tile(np.linspace(-1, 1, length), count)}
    )
    x, errors = (
        np.concatenate([_autoregression(rng, each, length) for _ in range(count)])
        for each in (0.5, rho)
    )
    data, options = data.assign(x=x, y=mean(data.t) + errors), {"family": "gaussian", "n_jobs": 1}
    if case == "counts":
        data["y"], options["family"] = rng.poisson(20 * np.exp(0.3 * data.y)), "poisson"
    elif case == "rates":
        data["m"] = rng.integers(500, 1500, n)
        data["y"] = rng.binomial(data.m, expit(0.2 * data.y - 2))
        options |= {"family": "binomial", "trials": "m"}
    elif case == "four series":
        data["y"], options["groups"] = data.y + rng.normal(size=count)[data.g], "g"
    return data.sample(n, random_state=rng) if case == "gaps" else data, options


def series_sizes(rng, case, rho, n):
    data, options = _series(rng, case, rho, n, lambda t: 0 * t)
    line = fl.smooth("y ~ t + x", data, serial="t", **options).coefficients.p_value
    curve = fl.smooth("y ~ s(t)", data, **options).smooths.iloc[0]
    p_values = {
        "trend": line["t"],
        "x": line["x"],
        "effect": curve.p_value,
        "curve": curve.p_nonlinear,
    }
    for name, shape in (("step", "step"), ("kink", "segmented")):
        p_values[name] = fl.change_test("y ~ 1", data, "t", shape=shape, **options).p_value
    return {name: p <= 0.05 for name, p in p_values.items()}


def series_coverage(rng, case, rho, n):
    def fitted(verb, formula, mean, *at, **more):
        data, options = _series(rng, case, rho, n, mean)
        return verb(formula, data, *at, **options, **more)

    unit = {"counts": 0.3, "rates": 0.2}.get(case, 1.0)
    curved = fitted(fl.smooth, "y ~ s(t)", lambda t: 2 * np.sin(3 * t))
    step = fitted(fl.threshold, "y ~ 1", lambda t: 3.0 * (t > 0), "t", shape="step")
    kink = fitted(fl.threshold, "y ~ t", lambda t: 6 * np.abs(t) - 3, "t")
    change = step.effects.loc["difference"]
    return {
        "band": _band_covers(curved, "t", lambda t: 2 * unit * np.sin(3 * t)),
        "step": _covers(*step.interval, 0.0),
        "its size": _covers(change.ci_low, change.ci_high, 3 * unit),
        "kink": _covers(*kink.interval, 0.0),
    }


def lost_power(rng, design, n):
    """Each effect has about 60% power for independent rows."""
    t, size = np.linspace(-1, 1, n), n**-0.5
    given = {"series": {"serial": "t"}, "groups": {"groups": "g"}, "weights": {"weights": "w"}}[
        design
    ]
    data = pd.DataFrame({"t": t, "g": rng.permutation(n) % 50, "w": 1.0, "e": rng.normal(size=n)})
    found = {}
    for name, mean, p_value in (
        ("term", 3.9 * t, lambda d, o: fl.smooth("y ~ t", d, **o).coefficients.p_value["t"]),
        ("curve", 8 * t**2, lambda d, o: fl.smooth("y ~ s(t)", d, **o).smooths.p_nonlinear.item()),
        ("step", 5.4 * (t > 0), lambda d, o: fl.change_test("y ~ 1", d, "t", **o).p_value),
    ):
        rows, usual = data.assign(y=data.e + size * mean), {"family": "gaussian", "n_jobs": 1}
        found[name] = p_value(rows, usual | {"serial": False}) <= 0.05
        found[f"{name}, protected"] = p_value(rows, usual | {"serial": False} | given) <= 0.05
    return found


def _losses(runs):
    figures = {}
    for name in ("term", "curve", "step"):
        lost = 100 * (1.0 * runs[name] - runs[f"{name}, protected"])
        figures[f"{name}: power"] = Percentage.of(runs[name])
        figures[f"{name}: lost"] = Estimate(lost.mean(), lost.sem())
    return figures


def _mixed(rng, family, groups, size, sd):
    g = np.repeat(np.arange(groups), size)
    own = {"t": rng.permutation(groups) < groups / 2, "u": rng.uniform(-1, 1, groups)}
    data = pd.DataFrame({name: 1.0 * each[g] for name, each in own.items()})
    data = data.assign(g=g, x=rng.normal(size=g.size), v=rng.uniform(-1, 1, g.size))
    eta = 0.5 * (data.u + data.v) + sd * rng.normal(size=groups)[g]
    y = {
        "gaussian": rng.normal(eta),
        "binomial": rng.binomial(1, expit(eta)),
        "poisson": rng.poisson(np.exp(eta)),
    }
    return data.assign(y=y[family]), {"family": family, "n_jobs": 1}


def unequal_spread(rng, noisy, groups, size):
    data, options = _mixed(rng, "gaussian", groups, size, 0.7)
    data["x"] = 1.0 * (rng.uniform(size=len(data)) < 0.2)
    data["y"] += np.sqrt(8) * rng.normal(size=len(data)) * data.eval(noisy)
    wavy = data.assign(y=data.y - 0.5 * data.v + np.sin(3 * data.v))
    curved = fl.smooth("y ~ u + s(v) + (1 | g)", wavy, **options)
    band = _band_covers(curved, "v", lambda v: np.sin(3 * v))
    return _sizes(data, options, " + (1 | g)") | {"band in v": band}


def random_effects(rng, family, groups, size, sd):
    data, options = _mixed(rng, family, groups, size, sd)
    model = fl.smooth("y ~ u + v + (1 | g)", data, **options)
    spread, slope = model.variances.iloc[0], model.coefficients.loc["v"]
    return _sizes(data, options, " + (1 | g)") | {
        "SD covered": _covers(spread.ci_low, spread.ci_high, sd),
        "v covered": _covers(slope.ci_low, slope.ci_high, 0.5),
    }


_UNITS = [
    {"design": design, "family": family, "groups": groups}
    for groups in (12, 40, 200)
    for design in ("equal", "unequal")
    for family in ("gaussian", "binomial")
] + [{"design": "survey", "family": family, "groups": 30} for family in ("gaussian", "binomial")]
_SERIES = [{"case": "normal", "rho": rho, "n": n} for n in (40, 100, 300) for rho in (0, 0.4, 0.8)]
_SERIES += [
    {"case": each, "rho": 0.6, "n": 100} for each in ("gaps", "counts", "rates", "four series")
]
_TESTS = "t", "x", "curve in u", "curve in v", "step in u", "kink in v"

TITLE = "Study: dependent rows"
TABLES = [
    Table(
        "Groups and surveys: true nulls",
        "Rejections (%) at 5%. A flag t and a number u belong to the groups, and x and v to the "
        "rows. Groups have a random intercept and, if gaussian, a random slope in x. They hold 20 "
        "rows, or 8 if there are 200; unequal sizes are lognormal. A survey has 15 strata of two "
        "PSUs, and samples rows by their outcome.",
        unit_sizes,
        _UNITS,
        600,
        bounds=[Bound(_TESTS, SIZE)],
        known=[
            Known("curve in u", 0.5, {"design": "unequal", "family": "gaussian", "groups": 12}),
            Known("step in u", 1.3, {"design": "unequal", "family": "binomial", "groups": 12}),
        ],
        quick=[{"design": ("unequal", "survey"), "family": "binomial", "groups": (30, 40)}],
        quick_runs=100,
    ),
    Table(
        "Groups and surveys: cover",
        "How often (%) a 95% band holds the whole curve, and an interval the threshold.",
        unit_coverage,
        _UNITS,
        200,
        bounds=[Bound(("band in u", "band in v", "step in u", "kink in v"), COVERAGE)],
    ),
    Table(
        "Series: true nulls",
        "Rejections (%) at 5%, with AR(1) errors: of a trend, of a covariate x that is itself "
        "autocorrelated, of any effect of time, of a line, and of a threshold. Counts and rates "
        "have the autoregression on the link scale. Gaps take a fifth of the rows, and each of "
        "four series has a level of its own.",
        series_sizes,
        _SERIES,
        600,
        bounds=[Bound(("trend", "x", "effect", "curve", "step", "kink"), SIZE)],
        known=[Known("effect", 11.2, {"case": "normal", "rho": 0.8, "n": 40})],
        quick=[{"case": "normal", "rho": 0.8, "n": 100}],
        quick_runs=100,
    ),
    Table(
        "Series: cover",
        "How often (%) a 95% band or interval holds the truth. The step is of 3 SD.",
        series_coverage,
        _SERIES,
        200,
        bounds=[Bound(("band", "step", "its size", "kink"), COVERAGE)],
        known=[Known("kink", 92.5, {"case": "normal", "rho": 0.8, "n": 40})],
    ),
    Table(
        "What the protection costs",
        "On independent rows: the power (%) of the ordinary test, and the points that are lost by "
        "allowing for a series, for 50 groups, or for weights that are in fact equal.",
        lost_power,
        [{"design": each, "n": n} for each in ("series", "groups", "weights") for n in (100, 300)],
        600,
        bounds=[
            Bound(("term: power", "curve: power", "step: power"), UNBOUNDED),
            Bound(("term: lost", "curve: lost", "step: lost"), at_most(5)),
        ],
        known=[Known("step: lost", 9.0, {"design": "groups", "n": 100})],
        summarise=_losses,
    ),
    Table(
        "Random effects",
        "Rejections (%) of the first table's true nulls, beside a random intercept of this SD; "
        "and the cover (%) of that SD and of a slope.",
        random_effects,
        [
            {"family": "gaussian", "groups": 12, "size": 20, "sd": 0.7},
            {"family": "gaussian", "groups": 100, "size": 4, "sd": 0.7},
            {"family": "binomial", "groups": 12, "size": 40, "sd": 0.7},
            {"family": "binomial", "groups": 200, "size": 3, "sd": 2.0},
            {"family": "poisson", "groups": 40, "size": 10, "sd": 0.5},
        ],
        400,
        bounds=[Bound(_TESTS, SIZE), Bound(("SD covered", "v covered"), COVERAGE)],
        quick=[{"groups": 200}],
        quick_runs=60,
    ),
    Table(
        "Random effects, with unequal spread",
        "The same rejections (%) for a gaussian outcome whose errors have three times the SD in a "
        "fifth of the rows, and the coverage of a band. Here x flags a fifth of the rows.",
        unequal_spread,
        [
            {"noisy": noisy, "groups": groups, "size": size}
            for noisy in ("x > 0", "v > 0.6")
            for groups, size in ((20, 20), (100, 4))
        ],
        300,
        bounds=[Bound(_TESTS, AT_MOST_SIZE), Bound("band in v", COVERAGE)],
    ),
]
