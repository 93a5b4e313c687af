"""Several thresholds: their number and intervals, the verdict, and the tests between groups."""

import numpy as np
import pandas as pd
from scipy import signal

import flexlogit as fl
from studies import outcomes
from studies.bounds import AT_MOST_SIZE, COVERAGE, SIZE, UNBOUNDED, Bound, Known, at_least, at_most
from studies.figures import Percentage
from studies.tables import Table

DRAWS = 199
ROWS = {
    "0/1 common": 2_000,
    "negative binomial": 800,
    "groups": 600,
    "weights": 600,
    "random effects": 400,
}
# Of a clear step. A clear change of slope is 12 times as large, with z in [0, 1].
CLEAR = {"0/1 common": 1.5, "negative binomial": 1.5, "unequal variance": 4.0, "series": 4.0}


def analysis(rng, design, shape, mean, n=None, spread=np.ones_like):
    """The arguments for rows whose linear predictor is mean(rows), with a covariate besides."""
    n = n or ROWS.get(design, 300)
    z = (np.arange(n) + 0.5) / n if design == "series" else rng.uniform(size=n)
    data = pd.DataFrame({"z": z, "x": rng.normal(size=n), "g": rng.integers(40, size=n)})
    data["arm"] = rng.permutation(n) % 2
    eta, options = np.asarray(mean(data) + 0.5 * data.x), {"family": "gaussian"}
    errors, formula = rng.normal(size=n) * spread(z), "y ~ x"
    if design in ("groups", "random effects"):
        errors += 0.7 * rng.normal(size=40)[data.g]
    if design == "groups":  # Each has a trend of its own as well.
        errors, options["groups"] = errors + rng.normal(size=40)[data.g] * (z - 0.5), "g"
    elif design == "random effects":
        formula += " + (1 | g)"
    elif design == "weights":
        data["w"], options["weights"] = rng.lognormal(0, 0.7, n), "w"
    elif design == "series":
        errors = signal.lfilter([np.sqrt(0.75)], [1, -0.5], rng.normal(size=n + 30))[30:]
        errors *= spread(z)
    columns = {"y": eta + errors}
    if design not in ("groups", "random effects", "weights", "series", "independent"):
        columns, options = outcomes.draw(rng, design, eta - eta.mean(), z)
    given = {"formula": formula, "data": data.assign(**columns), "at": "z", "shape": shape}
    return given | {"n_jobs": 1, "seed": int(rng.integers(2**31)), "draws": DRAWS} | options


def zigzag(z, design, shape, places):
    """Changes that alternate in sign, and their sizes."""
    sizes = CLEAR.get(design, 2.0) * (-1.0) ** np.arange(len(places))
    beyond = np.asarray(z)[:, None] - np.array(places)
    if shape == "step":
        return (beyond > 0) @ sizes, np.cumsum([0, *sizes])
    slopes = 12 * (np.cumsum([0, *sizes]) - sizes[:1].sum() / 2)
    return slopes[0] * z + np.maximum(beyond, 0) @ (12 * sizes), slopes


def covers(row, truth, low="ci_low", high="ci_high"):
    return row[low] <= truth <= row[high]


def number(rng, design, shape, thresholds):
    places = np.linspace(0, 1, thresholds + 2)[1:-1] + 0.03
    model = fl.threshold(
        **analysis(rng, design, shape, lambda d: zigzag(d.z, design, shape, places)[0])
    )
    found = {"too many": model.choice.count > thresholds, "right": model.breaks == thresholds}
    if model.breaks == thresholds > 0:
        inside = [
            low <= each <= high for each, (low, high) in zip(places, model.intervals, strict=True)
        ]
        found |= {f"location {number}": each for number, each in enumerate(inside)}
        truths = zigzag(np.zeros(0), design, shape, places)[1]
        if shape == "step":
            rows = model.coefficients.filter(like="change", axis=0).iterrows()
            truths = np.diff(truths)
        else:
            rows = model.segments.iterrows()
        hits = [covers(row, truth) for (_, row), truth in zip(rows, truths, strict=True)]
        found |= {f"effect {number}": each for number, each in enumerate(hits)}
    return found


def worst_of(runs):
    found = {name: Percentage.of(runs[name]) for name in ("too many", "right")}
    for name in ("location", "effect"):
        each = [
            Percentage.of(column.dropna()) for _, column in runs.filter(regex=f"^{name} ").items()
        ]
        if each:
            found[f"worst {name}"] = min(each, key=lambda figure: figure.value)
    return found


def late(rng, design, shape, n):
    size = 2 * CLEAR.get(design, 2.0) * (1 if shape == "step" else 80)

    def mean(rows):
        return size * ((rows.z > 0.975) if shape == "step" else np.maximum(rows.z - 0.975, 0))

    model = fl.threshold(**analysis(rng, design, shape, mean, n))
    low, high = model.interval
    return {"found": model.verdict == "threshold", "covered": low <= 0.975 <= high}


TRUTHS = {
    "parabola": ("segmented", "curve", lambda z: 5 * (z - 0.3) ** 2),
    "sine": ("segmented", "curve", lambda z: 0.9 * np.sin(5 * z)),
    "kink": ("segmented", "threshold", lambda z: 4 * np.maximum(z - 0.6, 0) - z),
    "trend": ("step", "plain", lambda z: z),
    "step": ("step", "threshold", lambda z: 0.5 * (z > 0.6)),
}


def verdict(rng, truth, design, n):
    shape, right, mean = TRUTHS[truth]
    model = fl.threshold(**analysis(rng, design, shape, lambda rows: 2 * mean(rows.z), n))
    is_right = model.verdict == right
    return {"right": is_right, "wrong, and sure": not is_right and model.rival is None}


def new_tests(rng, design, shape):
    def alike(rows):
        return zigzag(rows.z, design, shape, [0.55])[0] * (0.4 + 0.2 * rows.arm)

    def prognostic(rows):
        return np.sin(4 * rows.z) + (rows.z > 0.5) + 0.5 * rows.arm

    flat = analysis(rng, design, shape, lambda rows: 0.5 * rows.arm)
    known = flat | {"formula": flat["formula"] + " + arm"}
    found = {
        "in any group": fl.change_test(**flat, by="arm").p_value,
        "they differ": fl.threshold(
            **analysis(rng, design, shape, alike), by="arm", breaks=1
        ).p_differ,
        "in an effect": fl.change_test(
            **analysis(rng, design, shape, prognostic), effect_of="arm"
        ).p_value,
        "at a known place": fl.threshold(**known, location=0.7).p_value,
    }
    return {name: each <= 0.05 for name, each in found.items()}


def noisy_beside(rng, design, shape):
    def mean(rows):
        return -zigzag(rows.z, design, shape, [0.55])[0] / 2

    def spread(z):
        return np.where(np.abs(z - 0.55) < 0.1, 1.2, 0.3)

    given = analysis(rng, design, shape, mean, 600, spread) | {"breaks": 1}
    low, high = fl.threshold(**given).interval
    differ = np.nan if design == "series" else fl.threshold(**given, by="arm").p_differ <= 0.05
    return {"location": low <= 0.55 <= high, "they differ": differ}


def new_intervals(rng, design, shape):
    def apart(rows):
        own = [zigzag(rows.z, design, shape, [each])[0] for each in (0.4, 0.65)]
        return np.where(rows.arm, own[1], own[0])

    def benefit(rows):
        return np.sin(2 * rows.z) + (rows.arm - 0.5) * zigzag(rows.z, design, shape, [0.6])[0]

    groups = fl.threshold(**analysis(rng, design, shape, apart), by="arm", breaks=1)
    effect = fl.threshold(**analysis(rng, design, shape, benefit), effect_of="arm", breaks=1)
    below, above = zigzag(np.zeros(0), design, shape, [0.6])[1]
    one = fl.threshold(
        **analysis(rng, design, shape, lambda d: zigzag(d.z, design, shape, [0.6])[0]), breaks=1
    )
    curve = one.curve(reference=0.2, scale="link", at=np.linspace(0.05, 0.95, 46))
    heights = zigzag(np.append(curve["z"], 0.2), design, shape, [0.6])[0]
    inside = (curve["band_low"] - 1e-9 <= heights[:-1] - heights[-1]) & (
        heights[:-1] - heights[-1] <= curve["band_high"] + 1e-9
    )
    return {
        "a group's location": covers(groups.thresholds.iloc[1], 0.65),
        "an effect's location": effect.interval[0] <= 0.6 <= effect.interval[1],
        "effect below": covers(effect.effects.loc["below"], below),
        "effect above": covers(effect.effects.loc["above"], above),
        "curve's band": inside.all(),
    }


def rates(rng, years, extra):
    t = np.arange(float(years))
    logs = np.log(1.02) * t + np.log(0.97 / 1.02) * np.maximum(t - 0.55 * years, 0)
    errors = np.linspace(0.03, 0.01, years)
    data = pd.DataFrame({"t": t, "se": errors, "y": rng.normal(logs, errors * extra)})
    model = fl.threshold(
        "y ~ t", data, "t", family="gaussian", std_errors="se", n_jobs=1, draws=DRAWS
    )
    found = {"too many": model.choice.count > 1}
    if len(model.found) == 1:
        found |= {
            "location": model.interval[0] <= 0.55 * years <= model.interval[1],
            "last slope": covers(model.segments.iloc[-1], np.log(0.97)),
            "average": covers(model.average_slope.iloc[0], logs[-1] / t[-1]),
        }
    return found


def interrupted(rng, n, rho, shape):
    errors = signal.lfilter([np.sqrt(1 - rho**2)], [1, -rho], rng.normal(size=n + 60))[60:]
    data = pd.DataFrame({"t": np.arange(n), "y": errors + np.arange(n) / n})
    options = {"family": "gaussian", "shape": shape, "location": 0.6 * n, "n_jobs": 1}
    return {"rejects": fl.threshold("y ~ t", data, "t", **options).p_value <= 0.05}


SHAPES = ("step", "segmented")
INDEPENDENT = ("normal", "unequal variance", "heavy tails", "0/1 common", "negative binomial")
DEPENDENT = ("groups", "weights", "series")
TITLE = "Study: several thresholds"
TABLES = [
    Table(
        "The number of thresholds",
        "Runs (%) in which the tests chose too many, and in which the model reported the right "
        "number. Among the latter, the lowest cover of any one location's 95% interval, and of any "
        "one jump's or slope's. Changes alternate in sign. There are 300 rows, or 2,000 of 0/1 "
        "outcomes, 800 of counts, 600 with groups or weights, "
        "and 400 with random effects. A series has ρ = 0.5.",
        number,
        [
            {"design": design, "shape": shape, "thresholds": count}
            for design in (*INDEPENDENT, *DEPENDENT, "random effects")
            for shape in SHAPES
            for count in ((0, 1, 2, 3) if design in ("normal", "0/1 common") else (0, 2))
        ],
        200,
        bounds=[
            Bound("too many", at_most(7)),
            Bound("right", at_least(90)),
            Bound(("worst location", "worst effect"), COVERAGE),
            Bound(
                ("worst location", "worst effect"), UNBOUNDED, {"thresholds": 0}, "there is none"
            ),
        ],
        quick=[{"design": "normal", "thresholds": 2}],
        quick_runs=60,
        known=[Known("right", 83.5, {"design": "series", "shape": "segmented", "thresholds": 2})],
        summarise=worst_of,
    ),
    Table(
        "A change in the last 3% of the rows",
        "It lies at 97.5%. Runs (%) with the verdict of a threshold, and whose interval covers it.",
        late,
        [
            {"design": design, "shape": shape, "n": n}
            for design, n in (
                ("normal", 400),
                ("normal", 5_000),
                ("0/1 common", 5_000),
                ("series", 400),
            )
            for shape in SHAPES
        ],
        200,
        bounds=[Bound("found", UNBOUNDED), Bound("covered", COVERAGE)],
    ),
    Table(
        "The verdict",
        "Runs (%) in which it is right, and in which it is wrong and names no rival. A trend and a "
        "step are analysed as steps, and the others as changes of slope.",
        verdict,
        [
            {"truth": truth, "design": design, "n": n}
            for truth in TRUTHS
            for design, n in (("normal", 1_000), ("0/1 common", 8_000))
        ],
        200,
        bounds=[Bound("right", at_least(90)), Bound("wrong, and sure", at_most(5))],
        quick=[{"truth": ("parabola", "kink"), "design": "normal"}],
        quick_runs=60,
    ),
    Table(
        "Size of the other tests",
        "Rejections (%) at a nominal 5%. The two groups' changes lie at one place, and differ in "
        "size. A treatment's effect is constant, while the outcome itself bends and jumps along z.",
        new_tests,
        [
            {"design": design, "shape": shape}
            for design in ("normal", "0/1 common", "negative binomial", "groups")
            for shape in SHAPES
        ],
        400,
        bounds=[Bound(("in any group", "they differ", "in an effect", "at a known place"), SIZE)],
        quick=[{"design": "normal", "shape": "segmented"}],
        quick_runs=60,
    ),
    Table(
        "Noise beside a change",
        "The errors' SD is four times as large in the fifth of 600 rows around the change. Counts "
        "vary most at their peak. How often (%) the location's 95% interval covers, and two "
        "groups' "
        "equal locations are said to differ at 5%.",
        noisy_beside,
        [
            {"design": design, "shape": shape}
            for design in ("independent", "negative binomial", *DEPENDENT, "random effects")
            for shape in SHAPES
        ],
        200,
        bounds=[
            Bound("location", COVERAGE),
            Bound("they differ", AT_MOST_SIZE),
            Bound("they differ", UNBOUNDED, {"design": "series"}, "it is one series"),
        ],
        quick=[{"design": "independent", "shape": "step"}],
        quick_runs=60,
    ),
    Table(
        "An interrupted time series",
        "Rejections (%) at a nominal 5% of no change at a known time, beside a trend.",
        interrupted,
        [
            {"n": n, "rho": rho, "shape": shape}
            for n in (40, 150)
            for rho in (0, 0.5, 0.8)
            for shape in SHAPES
        ],
        400,
        bounds=[Bound("rejects", SIZE)],
    ),
    Table(
        "Cover of the other intervals",
        "How often (%) 95% intervals cover, with `by` and `effect_of`; and the band of `curve`.",
        new_intervals,
        [
            {"design": design, "shape": shape}
            for design in ("normal", "0/1 common")
            for shape in SHAPES
        ],
        200,
        bounds=[
            Bound(
                (
                    "a group's location",
                    "an effect's location",
                    "effect below",
                    "effect above",
                    "curve's band",
                ),
                COVERAGE,
            )
        ],
    ),
    Table(
        "Rates with known standard errors",
        "A rate rises by 2% a year, and then falls by 3%. Its errors are `extra` times the stated "
        "ones. Runs (%) with too many thresholds, and the cover of 95% intervals in the others.",
        rates,
        [{"years": years, "extra": extra} for years in (18, 40) for extra in (1, 2)],
        400,
        bounds=[
            Bound("too many", at_most(7)),
            Bound(("location", "last slope", "average"), COVERAGE),
        ],
    ),
]
