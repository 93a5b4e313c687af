"""Clusters against continuous variation, and what is reported of a person or a cluster."""

import numpy as np
import pandas as pd
from scipy.special import expit

import flexlogit as fl
from studies.bounds import COVERAGE, SIZE, UNBOUNDED, Bound, at_least
from studies.tables import Table

# Each has a variance of about 1.
SHAPES = {
    "normal": lambda rng, n: rng.normal(size=n),
    "t3": lambda rng, n: rng.standard_t(3, n) / 1.5,
    "lognormal": lambda rng, n: (rng.lognormal(0, 0.7, n) - 1.28) / 1.02,
    "exponential": lambda rng, n: rng.exponential(size=n) - 1,
    "uniform": lambda rng, n: rng.uniform(-1.73, 1.73, n),
    "log-gamma": lambda rng, n: (np.log(rng.gamma(2, size=n)) - 0.42) / 0.8,
    "none": lambda rng, n: np.zeros(n),
}
# The SD of the spread on the link scale, and a unit's own noise there.
SCALES = {
    "errors": (1.0, 0.0),
    "counts": (0.5, 0.25),
    "20 trials": (0.5, 0.5),
    "gaussian groups": (1.0, 0.35),
    "0/1 groups": (0.7, 0.55),
    "growth": (1.0, 0.35),
}


def generate(rng, outcome, shape, n, gap=0.0, k=1, missing=None):
    """Clusters lie `gap` apart, in SDs of a unit's spread and noise together."""
    size = {"gaussian groups": 8, "growth": 8, "0/1 groups": 20}.get(outcome, 1)
    n = max(n, 60 * size)
    unit, (sd, noise), x, v = np.arange(n) // size, SCALES[outcome], *rng.normal(size=(2, n))
    side = (rng.permutation(n // size) % k - (k - 1) / 2)[unit]
    gap *= np.hypot(sd * (shape != "none"), noise)
    eta = 0.3 * x + gap * side + sd * SHAPES[shape](rng, n // size)[unit]
    data = pd.DataFrame({"x": x, "v": 1 * (v > 0), "g": unit, "m": 20})
    eta += {None: 0, "parabola": 0.7 * x**2, "wave": 2 * np.sin(2 * x), "product": 2 * x * data.v}[
        missing
    ] * max(sd, noise)
    options = {"n_jobs": 1, "family": "gaussian", "groups": "g" if size > 1 else None}
    if outcome == "counts":
        y, options["family"] = rng.poisson(np.exp(np.minimum(2.8 + eta, 12))), "poisson"
    elif outcome in ("20 trials", "0/1 groups"):
        y, options["family"] = rng.binomial(1 if size > 1 else 20, expit(eta)), "binomial"
        options["trials"] = None if size > 1 else "m"
    else:
        y = eta + (size > 1) * rng.normal(size=n)
        y += (outcome == "growth") * 0.5 * rng.normal(size=n // size)[unit] * x
    return "y ~ x + v" if missing == "product" else "y ~ x", data.assign(y=y), options


def one_population(rng, outcome, shape, missing, n):
    if shape == "fanning":
        formula, data, options = generate(rng, outcome, "normal", n)
        data["y"] *= np.exp(0.4 * data.x)
    else:
        formula, data, options = generate(rng, outcome, shape, n, missing=missing)
    model = fl.cluster(formula, data, **options)
    word = "interaction of x and v" if missing == "product" else "curve in x"
    return {"k = 1": model.k == 1, "term named": any(word in each for each in model.added)}


def separated(rng, outcome, shape, k, missing, n):
    formula, data, options = generate(rng, outcome, shape, n, 6.0 if k == 2 else 5.0, k, missing)
    model = fl.cluster(formula, data, **options)
    slopes = model.coefficients.xs("x", level="term")
    covered = ((slopes.ci_low <= 0.3) & (slopes.ci_high >= 0.3)).mean()
    return {"true k": model.k == k, "slopes covered": covered if model.k == k else np.nan}


def closer(rng, outcome, shape, n):
    found = {}
    for gap in (2, 3, 4):
        formula, data, options = generate(rng, outcome, shape, n, gap, 2)
        found[f"{gap} SD"] = fl.cluster(formula, data, **options).k == 2
        found[f"{gap} SD, classical"] = fl.cluster(formula, data, spread=False, **options).k == 2
    return found


def people(rng, count, gap):
    """Two trajectories, a random intercept, and two traits that the model does not see."""
    person, t = np.divmod(np.arange(6 * count), 6)
    second, own = rng.random(count) < 0.35, 0.8 * rng.normal(size=count)
    mean = own[person] + np.where(second[person], 1 + gap * t, 0.0)
    traits = {"alike": rng.normal(size=count), "apart": rng.normal(second)}
    data = pd.DataFrame({"id": person, "t": t, "y": rng.normal(mean)})
    data = data.assign(**{name: each[person] for name, each in traits.items()})
    model = fl.cluster("y ~ t", data, family="gaussian", groups="id", k=2, spread=True, n_jobs=1)
    place = model.coefficients.estimate.xs("t", level="term").argmax()
    last = model.predict(data[t == 5], interval=True, given=data[t < 3])
    apart = model.compare("apart", data).loc[place]
    sd = model.variances.iloc[0] if model.within.effects else None
    return {
        "person covered": ((last.ci_low <= mean[t == 5]) & (mean[t == 5] <= last.ci_high)).mean(),
        "SD covered": sd is not None and sd.ci_low <= 0.8 <= sd.ci_high,
        "trait covered": apart.ci_low <= 1 <= apart.ci_high,
        "alike rejected": model.compare("alike", data).p_value[0] <= 0.05,
    }


def _cells(names, rows, sizes=(200, 2_000, 20_000)):
    return [dict(zip(names, row, strict=True)) | {"n": n} for row in rows for n in sizes]


def _runs(cell):
    return {200: 100, 2_000: 30, 20_000: 10}[cell["n"]]


_SINGLE = [
    *(("errors", each, None) for each in ("t3", "lognormal", "exponential", "uniform", "fanning")),
    *(("counts", each, None) for each in ("log-gamma", "normal", "t3")),
    *(("20 trials", each, None) for each in ("normal", "uniform")),
    *(("gaussian groups", each, None) for each in ("normal", "lognormal", "uniform")),
    *(("0/1 groups", each, None) for each in ("normal", "exponential", "uniform")),
    ("growth", "normal", None),
    *(("errors", "normal", each) for each in ("parabola", "wave", "product")),
    ("20 trials", "none", "wave"),
]
_SEPARATED = [
    *((each, "none", 2, None) for each in ("counts", "20 trials", "0/1 groups")),
    *(("errors", each, 2, None) for each in ("normal", "t3", "lognormal")),
    *((each, "normal", 2, None) for each in ("counts", "20 trials", "gaussian groups", "growth")),
    ("errors", "normal", 3, None),
    ("errors", "normal", 2, "parabola"),
]

TITLE = "Study: clusters or a spread"
TABLES = [
    Table(
        "One population",
        "How often (%) the default finds one cluster, and names a term as missing. The shape is "
        "that of the errors, or of the effect of a row or a group on the link scale. Gaussian "
        "groups have 8 rows, 0/1 groups have 20, and there are at least 60. "
        "Growth adds a normal random slope.",
        one_population,
        _cells(("outcome", "shape", "missing"), _SINGLE),
        _runs,
        bounds=[
            Bound("k = 1", at_least(93)),
            Bound("term named", UNBOUNDED),
            Bound(
                "term named",
                at_least(90),
                {"missing": ("parabola", "wave", "product"), "n": (2_000, 20_000)},
            ),
        ],
        quick=[{"n": 200, "shape": ("t3", "log-gamma")}, {"n": 200, "missing": "product"}],
        quick_runs=20,
    ),
    Table(
        "Separated clusters",
        "How often (%) the true k is chosen, and the slopes' 95% intervals then cover. Two "
        "clusters lie 6 SDs apart and three 5, in SDs of a unit's spread and noise together.",
        separated,
        _cells(("outcome", "shape", "k", "missing"), _SEPARATED),
        _runs,
        bounds=[
            Bound("true k", at_least(90)),
            Bound("slopes covered", COVERAGE),
            Bound("slopes covered", UNBOUNDED, {"missing": "parabola"}, "the curve takes a part"),
            Bound(
                "slopes covered",
                UNBOUNDED,
                {"outcome": "20 trials", "shape": "normal"},
                "the mean's slope is flatter",
            ),
        ],
        quick=[{"n": 200, "outcome": "counts"}],
        quick_runs=20,
    ),
    Table(
        "What the protection costs",
        "How often (%) two clusters are found as they come closer, by default and with "
        "`spread=False`. At 2 SDs or less, their mixture has a single peak.",
        closer,
        _cells(("outcome", "shape"), [("errors", "normal"), ("20 trials", "none")]),
        _runs,
        bounds=[
            Bound(
                tuple(f"{gap} SD{end}" for gap in (2, 3, 4) for end in ("", ", classical")),
                UNBOUNDED,
            )
        ],
    ),
    Table(
        "Trajectories",
        "Two clusters of people with six rows each, whose slopes differ by the gap. The cover (%) "
        "of a person's last mean given their first three rows, of the random intercept's SD, and "
        "of a cluster's mean in another trait; and how often clusters that are alike in a trait "
        "are said to differ.",
        people,
        [{"count": 100, "gap": 1.0}, {"count": 300, "gap": 0.5}],
        400,
        bounds=[
            Bound(("person covered", "SD covered", "trait covered"), COVERAGE),
            Bound("alike rejected", SIZE),
        ],
    ),
]
