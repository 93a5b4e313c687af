"""Size and coverage for times to an event, and for matched sets."""

import numpy as np
import pandas as pd
from scipy.special import ndtr

import flexlogit as fl
from studies.bounds import COVERAGE, SIZE, Bound
from studies.tables import Table

BETA, HORIZON = 0.5, 0.3
_CENSORING = {"light": 6.0, "heavy": 0.55}  # About 17% and 78% of the rows are censored.
SURVEY = {"weights": "w", "strata": "stratum", "psu": "site"}


def sample(rng, design, censoring, n, signal):
    """The rows, and a function that fits them."""
    data = pd.DataFrame(
        {"x": rng.normal(size=n), "u": rng.uniform(size=n), "site": np.arange(n) % 40}
    )
    data["g"], data["stratum"] = rng.choice(list("abc"), n), data.site // 2
    data["w"], eta = rng.lognormal(0, 0.5, n), BETA * data.x + signal(data.u)
    left, more, options = "Surv(time, y)", "", SURVEY if design == "survey" else {}
    if design.startswith("sets"):
        size = int(design.split()[-1])
        data["set"] = np.arange(n) // size
        data["y"] = 1 * (rng.logistic(size=n) < eta + rng.normal(size=n)[data["set"]] - 0.5)
        left, more = "y", " + strata(set)"
    else:
        time, lost = rng.exponential(np.exp(-eta)), rng.uniform(0, _CENSORING[censoring], n)
        if design == "survey":  # A site's times are correlated, and each keeps its distribution.
            normal = 0.4 * rng.normal(size=40)[data.site] + np.sqrt(0.84) * rng.normal(size=n)
            time = -np.log(ndtr(normal)) * np.exp(-eta)
        if design == "ties, strata, late entry":
            start = np.floor(20 * rng.uniform(0, 0.3, n) * (rng.random(n) < 0.5)) / 20
            time, lost = (start + np.ceil(40 * each) / 40 for each in (time, lost))
            data["start"], left, more = start, "Surv(start, time, y)", " + strata(stratum > 9)"
        data["time"], data["y"] = np.minimum(time, lost), 1 * (time <= lost)

    def fit(terms, verb=fl.smooth, **given):
        return verb(f"{left} ~ {terms}{more}", data, n_jobs=1, **options, **given)

    return data, fit


def covers(row, truth):
    return row["ci_low"] <= truth <= row["ci_high"]


def under_nulls(rng, design, censoring, n):
    _, fit = sample(rng, design, censoring, n, lambda u: 0 * u)
    model = fit("x + g + s(u)")
    return {
        "factor": model.tests.loc["g", "p_value"] <= 0.05,
        "any effect": model.smooths["p_value"].item() <= 0.05,
        "non-linear": fit("s(x)").smooths["p_nonlinear"].item() <= 0.05,
        "step": fit("x", fl.change_test, at="u", draws=999).p_value <= 0.05,
        "kink": fit("1", fl.change_test, at="x", shape="segmented", draws=999).p_value <= 0.05,
        "β covered": covers(model.coefficients.loc["x"], BETA),
    }


def intervals(rng, design, censoring, n):
    table = sample(rng, design, censoring, n, lambda u: 0.8 * np.sin(2 * np.pi * u))[1](
        "x + s(u)"
    ).curve(scale="link", reference=0.5, points=60)
    truth = 0.8 * np.sin(2 * np.pi * table["u"])
    found = {
        "band": ((table["band_low"] <= truth + 1e-9) & (truth - 1e-9 <= table["band_high"])).all()
    }
    for shape, signal in (
        ("step", lambda u: u > 0.6),
        ("segmented", lambda u: 5 * np.abs(u - 0.6) - 1.3),
    ):
        fit = sample(rng, design, censoring, n, signal)[1]
        model = fit("x", fl.threshold, at="u", shape=shape, breaks=1, draws=99)
        found[f"{shape}: location"] = model.interval[0] <= 0.6 <= model.interval[1]
        found[f"{shape}: change"] = covers(
            model.effects.loc["difference"], 1 if shape == "step" else 10
        )
    return found


def risks(rng, design, censoring, n):
    data, fit = sample(rng, design, censoring, n, lambda u: 0 * u)
    model, shares = fit("x + g"), data.w if design == "survey" else None
    later = model.at_horizon(HORIZON)

    def risk(x):
        return -np.expm1(-HORIZON * np.exp(BETA * x))

    x, other = rng.normal(size=(2, 20_000))
    # A pair is compared if its first event comes before either is lost.
    rate, end = np.exp(BETA * x) + np.exp(BETA * other), _CENSORING[censoring]
    seen = 1 - 2 / (rate * end) + 2 * -np.expm1(-rate * end) / (rate * end) ** 2
    agreement = np.average(np.exp(BETA * np.maximum(x, other)) / rate, weights=seen)
    return {
        "proportional hazards": model.proportional_hazards["p_value"].iloc[-1] <= 0.05,
        "risk": covers(later.predict({"x": 1.0, "g": "a"}, interval=True).iloc[0], risk(1.0)),
        "survival": covers(
            model.survival(times=HORIZON).iloc[0], 1 - np.average(risk(data.x), weights=shares)
        ),
        "risk difference": covers(
            later.effect("x").iloc[0], np.average(risk(data.x + 1) - risk(data.x), weights=shares)
        ),
        "concordance": covers(fit("x").concordance, agreement),
    }


def _cells(designs, n):
    return [
        {"design": each, "censoring": share, "n": n} for each in designs for share in _CENSORING
    ]


_TIMED = "independent", "ties, strata, late entry", "survey"
_SETS = [{"design": f"sets of {size}", "censoring": "", "n": 400} for size in (2, 4, 20)]
TITLE = "Study: times to an event, and matched sets"
TABLES = [
    Table(
        "Tests",
        "Rejections (%) of true nulls at 5%, and coverage of a coefficient's 95% interval. Light "
        "censoring takes about 17% of the rows, and heavy censoring 78%. The survey has 40 PSUs "
        "within which times are correlated. A set has any number of cases.",
        under_nulls,
        _cells(_TIMED, 400) + _SETS,
        600,
        bounds=[
            Bound(("factor", "any effect", "non-linear", "step", "kink"), SIZE),
            Bound("β covered", COVERAGE),
        ],
        quick=[{"design": "independent", "censoring": "heavy"}],
        quick_runs=60,
    ),
    Table(
        "Curves and thresholds",
        "Coverage (%) of a wave by its band; and of a step of 1 and a kink of 10 in the log ratio.",
        intervals,
        _cells(("independent", "survey"), 800) + [each | {"n": 1_600} for each in _SETS[1:2]],
        300,
        bounds=[
            Bound(("band", "step: location", "step: change"), COVERAGE),
            Bound(("segmented: location", "segmented: change"), COVERAGE),
        ],
    ),
    Table(
        "Risks and checks",
        "Rejections (%) by the test of proportional hazards, and coverage of 95% intervals.",
        risks,
        _cells(("independent", "survey"), 400),
        600,
        bounds=[
            Bound("proportional hazards", SIZE),
            Bound(("risk", "survival", "risk difference", "concordance"), COVERAGE),
        ],
    ),
]
