"""Size, power and coverage for `change_test`, `threshold` and `change_power`."""

import numpy as np
import pandas as pd

import flexlogit as fl
from studies import outcomes
from studies.bounds import AT_MOST_SIZE, COVERAGE, SIZE, UNBOUNDED, Bound, at_most
from studies.figures import Estimate, Percentage
from studies.tables import Table

LOCATION = 0.6
DRAWS = 199  # Fewer than the default, which affects the power a little and the size not at all.
CHANGES = {
    "step": lambda z: 1.0 * (z > LOCATION),
    "segmented": lambda z: 4 * np.maximum(z - LOCATION, 0),
    "hinge": lambda z: 4 * np.maximum(z - LOCATION, 0),
    "plateau": lambda z: 4 * np.minimum(z - LOCATION, 0) + 1,
    "step_slope": lambda z: (z > LOCATION) + 2 * np.maximum(z - LOCATION, 0),
}
DIFFERENCES = {"step": 1, "segmented": 4, "hinge": 4, "plateau": -4, "step_slope": 2}


def sample(rng, outcome, n, covariates=False, shape="step", size=0.0, tied=False):
    """Data with some events, and the arguments that analyse them."""
    while True:
        z = rng.uniform(size=n)
        z = np.round(z * 7) / 7 if tied else z
        x, w = rng.normal(size=n) + z - 0.5, rng.binomial(1, 0.5, n)
        signal = size * CHANGES[shape](z) + covariates * (0.5 * x - 0.4 * (w - 0.5))
        columns, options = outcomes.draw(rng, outcome, signal, z)
        if np.ptp(columns["y"]):
            data = pd.DataFrame({"z": z, "x": x, "w": w, **columns})
            formula = "y ~ x + w" if covariates else "y ~ 1"
            seed = int(rng.integers(2**31))
            return {
                "formula": formula,
                "data": data,
                "at": "z",
                "shape": shape,
                "n_jobs": 1,
                "seed": seed,
                "draws": DRAWS,
                **options,
            }


def rejects(arguments, **options):
    try:
        return fl.change_test(**arguments, **options).p_value <= 0.05
    except fl.FitError:  # A few events, fitted perfectly by the covariates.
        return False


def step_size(rng, outcome, n, z="distinct"):
    plain, adjusted = (sample(rng, outcome, n, each, tied=z == "tied") for each in (False, True))
    return {
        "published": rejects(plain, method="asymptotic"),
        "default": rejects(plain),
        "default, with covariates": rejects(adjusted),
    }


def shape_size(rng, outcome, n):
    shapes = ("segmented", "hinge", "step_slope")
    return {shape: rejects(sample(rng, outcome, n, True, shape)) for shape in shapes}


def power(rng, outcome, n, step):
    arguments = sample(rng, outcome, n, size=step)
    found = {"published": rejects(arguments, method="asymptotic"), "default": rejects(arguments)}
    return found | {"cell": (outcome, n, step)}


def beside_formula(runs):
    outcome, n, step = runs["cell"][0]
    if outcome == "0/1 common":
        below, above = 1 / (1 + np.exp(-outcomes.LEVELS[outcome] - np.array([0, step])))
        predicted = fl.change_power(above - below, n, rate=below, fraction=LOCATION)
    else:
        predicted = fl.change_power(step, n, fraction=LOCATION)
    found = {name: Percentage.of(runs[name]) for name in ("published", "default")}
    error = 100 * np.sqrt(predicted * (1 - predicted) / len(runs))
    return found | {
        "change_power": Estimate(100 * predicted, 0),
        "default less predicted": Estimate(found["default"].value - 100 * predicted, error),
    }


def coverage(rng, shape, outcome, n, size):
    model = fl.threshold(**sample(rng, outcome, n, True, shape, size) | {"draws": 99}, breaks=1)
    low, high = model.interval
    effects, difference = model.effects, size * DIFFERENCES[shape]
    below, above = (-difference, 0) if shape == "plateau" else (0, difference)
    found = {"location": low <= LOCATION <= high}
    for name, truth in (("below", below), ("above", above), ("difference", difference)):
        is_fixed = (shape, name) in (("hinge", "below"), ("plateau", "above"))
        is_level = shape == "step" and name != "difference"
        covered = effects.loc[name, "ci_low"] <= truth <= effects.loc[name, "ci_high"]
        found[name] = np.nan if is_fixed or is_level else covered
    return found | {"interval's length": high - low}


KINDS = (
    *outcomes.GAUSSIAN,
    "0/1 common",
    "0/1 rare",
    "poisson",
    "negative binomial",
    "beta-binomial",
)
LARGE = ("normal", "skewed and unequal", "0/1 common", "0/1 rare", "negative binomial")
DEFAULTS = ("default", "default, with covariates")
EVEN = tuple(kind for kind in KINDS if "unequal" not in kind)
TITLE = "Study: thresholds"
TABLES = [
    Table(
        "Size of the step test",
        "Rejections (%) at a nominal 5% with no change. Heavy tails are t with 3 degrees of "
        "freedom, skewed errors lognormal, and unequal variance triples the SD in the top fifth "
        "of z. Rare events have a rate near 5%. Tied z has 8 values. The published test is "
        "calibrated by its limit.",
        step_size,
        [
            {"outcome": outcome, "n": n, "z": "distinct"}
            for outcome in KINDS
            for n in (30, 100, 1_000)
        ]
        + [{"outcome": outcome, "n": 5_000, "z": "distinct"} for outcome in LARGE]
        + [
            {"outcome": outcome, "n": n, "z": "tied"}
            for outcome in ("normal", "0/1 common")
            for n in (30, 1_000)
        ]
        + [{"outcome": "0/1 rare", "n": 2_000, "z": "distinct"}]
        + [{"outcome": "sparse poisson", "n": 200, "z": "distinct"}]
        + [
            {"outcome": outcome, "n": 12_000, "z": "distinct"}
            for outcome in ("skewed", "unequal variance")
        ],
        1_000,
        bounds=[
            Bound(DEFAULTS, SIZE),
            Bound(
                "default",
                AT_MOST_SIZE,
                {"outcome": ("0/1 common", "0/1 rare"), "n": 30},
                "an exact test of few events is conservative",
            ),
            Bound(DEFAULTS, (3, 7), {"outcome": "skewed and unequal", "n": (30, 100)}),
            Bound("published", UNBOUNDED, why="its limit needs many rows and equal variances"),
            Bound("published", SIZE, {"outcome": EVEN, "n": (1_000, 2_000, 5_000, 12_000)}),
        ],
        quick=[{"outcome": ("unequal variance", "0/1 common", "negative binomial"), "n": 100}],
        quick_runs=300,
    ),
    Table(
        "Size for the other shapes",
        "Rejections (%) with covariates and no change. A plateau is a hinge reversed.",
        shape_size,
        [
            {"outcome": outcome, "n": n}
            for outcome in (
                "normal",
                "unequal variance",
                "skewed and unequal",
                "0/1 common",
                "0/1 rare",
                "negative binomial",
            )
            for n in ((50, 500) if outcome in ("normal", "0/1 common") else (50,))
        ],
        1_000,
        bounds=[
            Bound(("segmented", "hinge", "step_slope"), SIZE),
            Bound(("segmented", "hinge", "step_slope"), (3, 7), {"outcome": "skewed and unequal"}),
        ],
        quick=[{"outcome": "0/1 common", "n": 500}],
        quick_runs=200,
    ),
    Table(
        "Power",
        "Rejections (%) of a step with 60% of the rows below it, "
        "beside what `change_power` predicts.",
        power,
        [
            {"outcome": "normal", "n": n, "step": step}
            for n, step in ((30, 1.2), (100, 0.6), (1_000, 0.1), (1_000, 0.2), (1_000, 0.25))
        ]
        + [{"outcome": "0/1 common", "n": 1_000, "step": 0.4}],
        1_000,
        bounds=[
            Bound(("published", "default", "change_power"), UNBOUNDED),
            Bound("default less predicted", (-5, 5)),
        ],
        quick=[{"n": 100}],
        quick_runs=200,
        summarise=beside_formula,
    ),
    Table(
        "Coverage",
        "How often (%) 95% intervals cover, with covariates and z "
        "uniform on [0, 1]. Size 1 is a step of 1, "
        "or a change of slope of 4. The length of the location's interval is in % of z's range.",
        coverage,
        [
            {"shape": shape, "outcome": outcome, "n": n, "size": size}
            for shape in CHANGES
            for outcome, n, size in (
                ("normal", 100, 1.0),
                ("0/1 common", 1_000, 1.5),
                ("unequal variance", 300, 2.0),
                ("negative binomial", 300, 1.0),
            )
            if outcome != "negative binomial" or shape in ("step", "segmented")
        ],
        1_000,
        bounds=[
            Bound(("location", "below", "above", "difference"), COVERAGE),
            Bound(("below", "above"), UNBOUNDED, {"shape": "step"}, "levels, not slopes"),
            Bound("below", UNBOUNDED, {"shape": "hinge"}, "fixed at 0"),
            Bound("above", UNBOUNDED, {"shape": "plateau"}, "fixed at 0"),
            Bound("interval's length", at_most(80), why="the whole range, 100, always covers"),
        ],
        quick=[{"shape": ("step", "segmented"), "outcome": "0/1 common"}],
        quick_runs=200,
    ),
]
