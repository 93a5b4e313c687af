"""Size and coverage of what a paper reports: tests, effects, landmarks, validation and pooling."""

import numpy as np
import pandas as pd
from scipy.special import expit
from scipy.stats import norm

import flexlogit as fl
from studies.bounds import COVERAGE, SIZE, Bound
from studies.tables import Table

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(15)
_SITE_SD = 0.6
DESIGNS = {
    "0/1": {},
    "unequal variances": {"family": "gaussian"},
    "over-dispersed": {"family": "poisson"},
    "ordinal": {"family": "ordinal"},
    "groups": {"groups": "site"},
    "survey": {"weights": "w", "strata": "stratum", "psu": "site"},
    "random effects": {},
}
_SHARED = "groups", "survey", "random effects"


def sample(rng, design, n, signal):
    """The rows, a function that fits them, and the true mean as a function of rows."""
    site = np.arange(n) % 40
    data = pd.DataFrame({"x": rng.normal(size=n), "u": rng.uniform(size=n), "site": site})
    data["t"] = 1 * (rng.random(n) < expit(0.5 * data.x))
    data["g"], data["h"] = (
        rng.choice(list("abcd"), n, p=[0.4, 0.3, 0.2, 0.1]),
        rng.choice(["p", "q"], n),
    )
    data["region"] = np.array(list("ABC"))[site // 2 % 3]
    data["stratum"], data["w"] = site // 2, rng.lognormal(0, 0.5, n)
    eta = signal(data) + _SITE_SD * rng.normal(size=40)[site] * (design in _SHARED)
    if design == "unequal variances":
        data["y"] = eta + rng.normal(size=n) * np.where(data.g == "d", 2, 1) * (1 + data.t / 2)
    elif design == "over-dispersed":
        data["y"] = rng.poisson(np.exp(eta + 0.5) * rng.gamma(2, 0.5, n))
    elif design == "ordinal":
        data["y"] = np.searchsorted([-1, 0, 1.5], eta + rng.logistic(size=n))
    else:
        data["y"] = 1 * (rng.random(n) < expit(eta))

    def mean(rows):
        eta = signal(rows).to_numpy()
        if design in _SHARED:
            return expit(eta[:, None] + _SITE_SD * _NODES) @ _WEIGHTS / _WEIGHTS.sum()
        return {
            "unequal variances": eta,
            "over-dispersed": np.exp(eta + 0.5),
            "ordinal": expit(eta[:, None] - [-1, 0, 1.5]).sum(axis=1),
        }.get(design, expit(eta))

    def fit(terms, verb=fl.smooth, **options):
        random = " + (1 | site)" * (design == "random effects")
        return verb(f"y ~ {terms}{random}", data, n_jobs=1, **DESIGNS[design], **options)

    return data, fit, mean


def covers(row, truth):
    return row["ci_low"] <= truth <= row["ci_high"]


def terms_and_effects(rng, design, n):
    data, fit, mean = sample(rng, design, n, lambda d: 0.5 * d.x + 0.6 * d.t - 0.8)
    model, shares = fit("t + x"), data.w if design == "survey" else None
    low, high = (np.average(mean(data.assign(t=each)), weights=shares) for each in (0, 1))
    tests = fit("t + x * g + region").tests["p_value"]
    quartiles = fl.table(fit("u + t + x"), "u", quantiles=4, crude=False, formatted=False)
    found = {
        "factor": tests["g"] <= 0.05,
        "interaction": tests["x:g"] <= 0.05,
        "factor of sites": tests["region"] <= 0.05,
        "compare": fl.compare([model, fit("t + x + g")])["p_value"].iloc[1] <= 0.05,
        "subgroups": model.subgroups("g")["p_interaction"].iloc[-1] <= 0.05,
        "trend": quartiles["p_value"].iloc[-1] <= 0.05,
        "difference": covers(model.effect("t").iloc[0], high - low),
    }
    if design != "unequal variances":
        found["ratio"] = covers(model.effect("t", "ratio").iloc[0], high / low)
    else:
        found["ratio"] = covers(fit("t * x").effect("t").iloc[0], high - low)
    return found


def _valley(u):
    """Lowest at 0.35, and steeper on the left."""
    return 2.2 * (np.exp(-3 * (u - 0.35)) / 3 + u - 0.35) * 2


def curves(rng, design, n):
    data, fit, mean = sample(rng, design, n, lambda d: 0.3 * d.x + _valley(d.u) - 2.2)
    model, by = fit("x + s(u)"), fit("x + h + s(u, by=h)")
    gap, shares = by.curve_difference(points=50), data.w if design == "survey" else None
    low, high = (np.average(mean(data.assign(u=each)), weights=shares) for each in (0.35, 0.85))
    rows = model.typical.loc[[0] * 3].assign(u=[0.8, 0.7 - 1e-5, 0.7 + 1e-5])
    target, below, above = mean(rows)
    slope = model.curve(scale="response", derivative=True, at=[0.7]).iloc[0]
    try:
        reached = covers(model.value_at(target, "u").loc[["rising"]].iloc[-1], 0.8)
    except fl.OptionError, KeyError:  # The fitted curve never reaches it.
        reached = np.nan
    null = float(by.family.ratio_name is not None)
    return {
        "same curve": gap["p_value"].iloc[0] <= 0.05,
        "parallel": gap["p_interaction"].iloc[0] <= 0.05,
        "subgroups": model.subgroups("h", "u")["p_interaction"].iloc[-1] <= 0.05,
        "added curve and factor": fl.compare([model, fit("g + s(x) + s(u)")])["p_value"].iloc[1]
        <= 0.05,
        "band of difference": ((gap["band_low"] <= null) & (null <= gap["band_high"])).all(),
        "nadir": covers(model.nadir("u"), 0.35),
        "value at": reached,
        "slope": covers(slope, (above - below) / 2e-5),
        "effect": covers(model.effect("u", values=[0.35, 0.85]).iloc[0], high - low),
    }


SHAPES = {
    "wave": lambda u: 0.8 * np.sin(2 * np.pi * u),
    "valley": lambda u: _valley(u) - 2,
    "bump": lambda u: 1.5 * np.exp(-40 * (u - 0.4) ** 2),
    "saturating": lambda u: 2 * (1 - np.exp(-5 * u)) - 1.5,
}


def bands(rng, design, n):
    found = {}
    for name, shape in SHAPES.items():
        _, fit, _ = sample(rng, design, n, lambda d, shape=shape: 0.3 * d.x + shape(d.u) - 0.5)
        table = fit("x + s(u)").curve(scale="link", reference=0.5, points=100)
        truth = shape(table["u"]) - shape(0.5)
        found[name] = ((table["band_low"] <= truth) & (truth <= table["band_high"])).all()
    return found


TURNS = {
    "lopsided V": (lambda u: 6 * np.maximum(0.25 - u, 0) + 1.5 * np.maximum(u - 0.25, 0), 0.25),
    "parabola": (lambda u: 4 * (u - 0.5) ** 2, 0.5),
    "valley": (lambda u: _valley(u) - 1.2, 0.35),
}


def nadirs(rng, n):
    found = {}
    for name, (shape, truth) in TURNS.items():
        _, fit, _ = sample(rng, "0/1", n, lambda d, shape=shape: shape(d.u) - 1)
        found[name] = covers(fit("s(u)").nadir(), truth)
    return found


def other_verbs(rng, n):
    data, fit, mean = sample(
        rng, "0/1", n, lambda d: 0.6 * d.t + 8 * np.maximum(d.u - 0.5, 0) - 2 * d.u
    )
    model = fit("t + g", fl.threshold, at="u", breaks=1)
    effects = [mean(data.assign(u=each)).mean() for each in (0.3, 0.8)]
    hidden = rng.random(n) < 0.4
    data["level"] = np.where(hidden, 4 - data.x, data.x) + 0.5 * data.t + rng.normal(0, 0.7, n)
    mixture = fl.cluster("level ~ x + t + g", data, family="gaussian", k=2, n_jobs=1)
    data["count"] = rng.poisson(np.exp(0.3 * data.x))
    counts = [
        fl.smooth("count ~ x", data, family=each) for each in ("poisson", "negative_binomial")
    ]
    return {
        "threshold: factor": model.tests.loc["g", "p_value"] <= 0.05,
        "threshold: subgroups": model.subgroups("h")["p_interaction"].iloc[-1] <= 0.05,
        "mixture: factor": mixture.tests.loc[(0, "g"), "p_value"] <= 0.05,
        "random intercept": fl.compare([fit("t"), fit("t + (1 | site)")])["p_value"].iloc[1]
        <= 0.05,
        "over-dispersion": fl.compare(counts)["p_value"].iloc[1] <= 0.05,
        "threshold: effect": covers(
            model.effect("u", values=[0.3, 0.8]).iloc[0], effects[1] - effects[0]
        ),
        "threshold: nadir": covers(model.nadir(), 0.5),
        "mixture: effect": covers(mixture.effect("x").iloc[0], 0.2),
    }


def validation(rng, design, n):
    """The truth is the fitted model's own performance on the population."""

    def rows(size):
        site = np.arange(size) // (10 if design == "groups" else 1)
        x, noise = 0.8 * rng.normal(size=(2, size)) + 0.6 * rng.normal(size=(2, size))[:, site]
        return pd.DataFrame({"x": x, "site": site, "y": 1 * (x - 0.7 > noise)})

    model = fl.smooth("y ~ x", rows(n), link="probit", n_jobs=1, **DESIGNS[design])
    x = norm.ppf((np.arange(2000) + 0.5) / 2000)
    risk, predicted = norm.cdf(x - 0.7), model.predict({"x": x}).to_numpy()
    auc = risk @ (np.cumsum(1 - risk) - (1 - risk) / 2) / risk.sum() / (1 - risk).sum()
    brier = np.mean(risk * (1 - predicted) ** 2 + (1 - risk) * predicted**2)
    new, crossed = model.validate(rows(n)).metrics, model.validate(folds=5).metrics
    return {
        "AUC": covers(new.loc["auc"], auc),
        "Brier score": covers(new.loc["brier"], brier),
        "slope": covers(new.loc["calibration_slope"], 1 / model.coefficients.loc["x", "estimate"]),
        "AUC, cross-validated": covers(crossed.loc["auc"], auc),
        "Brier score, cross-validated": covers(crossed.loc["brier"], brier),
    }


def pooling(rng, share, imputations):
    """x is missing at random, and is imputed from its Bayesian regression on everything else."""
    n = 400
    data = pd.DataFrame(rng.normal(size=(n, 3)), columns=["x", "u", "v"])
    data["g"] = rng.choice(list("abc"), n)
    data["x"] += 0.5 * data.v
    data["y"] = 0.5 * data.x + 0.4 * data.u + rng.normal(size=n)
    is_lost = rng.random(n) < share * 2 * expit(data.u)
    powers = data[["u", "v"]].to_numpy()[:, :, None] ** np.arange(1, 5)
    known = np.column_stack(
        [np.ones(n), data.y, data.g == "b", data.g == "c", *powers.T.reshape(8, n)]
    )
    seen, x = known[~is_lost], data.x[~is_lost]
    centre, (squares,) = np.linalg.lstsq(seen, x)[:2]
    root, models = np.linalg.cholesky(np.linalg.inv(seen.T @ seen)), []
    for _ in range(imputations):
        sd = np.sqrt(squares / rng.chisquare(len(x) - 12))
        drawn = known @ (centre + sd * root @ rng.normal(size=12)) + sd * rng.normal(size=n)
        completed = data.assign(x=data.x.mask(is_lost, drawn))
        models.append(fl.smooth("y ~ x + g + s(u) + s(v)", completed, family="gaussian", n_jobs=1))
    pooled = fl.pool(models)
    table = pooled.curve("u", reference=0, range=(-2, 2), points=41)
    truth = 0.4 * table["u"]
    return {
        "factor": pooled.tests.loc["g", "p_value"] <= 0.05,
        "any effect": pooled.smooths.loc["s(v)", "p_value"] <= 0.05,
        "non-linear": pooled.smooths.loc["s(u)", "p_nonlinear"] <= 0.05,
        "coefficient": covers(pooled.coefficients.loc["x"], 0.5),
        "pointwise": ((table["ci_low"] <= truth) & (truth <= table["ci_high"])).mean(),
        "band": ((table["band_low"] <= truth) & (truth <= table["band_high"])).all(),
    }


TITLE = "Study: tests, effects and validation"
TABLES = [
    Table(
        "Whole terms and averaged effects",
        "Rejections (%) of true nulls at 5%, and coverage of 95% intervals. The factor has four "
        "levels of 10 to 40% of the rows. There are 40 sites, which in the survey are two PSUs in "
        "each of 20 strata; the factor of sites has three levels. With unequal variances, which "
        "have no ratio, that column has the difference in a model with an interaction.",
        terms_and_effects,
        [{"design": each, "n": n} for each in DESIGNS for n in (300, 1_500)],
        600,
        bounds=[
            Bound(
                ("factor", "interaction", "factor of sites", "compare", "subgroups", "trend"), SIZE
            ),
            Bound(("difference", "ratio"), COVERAGE),
        ],
        quick=[{"design": "survey", "n": 300}],
        quick_runs=60,
    ),
    Table(
        "Curves",
        "The same, for a lopsided valley that two groups share.",
        curves,
        [
            {"design": each, "n": 1_500}
            for each in ("0/1", "unequal variances", "over-dispersed", "survey")
        ],
        400,
        bounds=[
            Bound(("same curve", "parallel", "subgroups", "added curve and factor"), SIZE),
            Bound(("band of difference", "nadir", "value at", "slope", "effect"), COVERAGE),
        ],
    ),
    Table(
        "Bands",
        "Coverage (%) of the whole curve by its 95% band, against a reference in the middle.",
        bands,
        [{"design": "0/1", "n": n} for n in (2_000, 10_000)]
        + [{"design": each, "n": 1_000} for each in ("unequal variances", "over-dispersed")],
        400,
        bounds=[Bound(tuple(SHAPES), (93, 98))],
    ),
    Table(
        "Nadirs",
        "Coverage (%) for a 0/1 outcome. The V, whose sides have the slopes −6 and 1.5, is not "
        "smooth.",
        nadirs,
        [{"n": 1_500}, {"n": 10_000}],
        300,
        bounds=[Bound(tuple(TURNS), COVERAGE)],
    ),
    Table(
        "Thresholds, mixtures and variances",
        "The threshold is a clear kink in a 0/1 outcome, and the mixture has two gaussian "
        "clusters.",
        other_verbs,
        [{"n": 1_500}],
        400,
        bounds=[
            Bound(("threshold: factor", "threshold: subgroups", "mixture: factor"), SIZE),
            Bound(("random intercept", "over-dispersion"), SIZE),
            Bound(("threshold: effect", "threshold: nadir", "mixture: effect"), COVERAGE),
        ],
    ),
    Table(
        "Validation",
        "Coverage (%) of the fitted model's true performance: on as many new rows, and by five "
        "folds.",
        validation,
        [{"design": each, "n": 600} for each in ("0/1", "groups")],
        400,
        bounds=[
            Bound(("AUC", "Brier score", "slope"), COVERAGE),
            Bound(("AUC, cross-validated", "Brier score, cross-validated"), COVERAGE),
        ],
    ),
    Table(
        "Multiple imputation",
        "A share of one covariate is missing at random in 400 rows, beside two curves.",
        pooling,
        [{"share": 0.2, "imputations": 5}, {"share": 0.4, "imputations": 10}],
        400,
        bounds=[
            Bound(("factor", "any effect", "non-linear"), SIZE),
            Bound(("coefficient", "pointwise", "band"), COVERAGE),
        ],
    ),
]
