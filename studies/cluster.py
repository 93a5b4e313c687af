"""Choosing k, and the coverage of a mixture's intervals."""

import numpy as np
import pandas as pd

import flexlogit as fl
from studies import designs, outcomes
from studies.bounds import COVERAGE, SIZE, UNBOUNDED, Bound, at_least
from studies.figures import Percentage
from studies.tables import Table

LAMBDAS = (1.5, 1.8, 2.0, 2.3)


def fit(rng, design, n, trials, **options):
    data = designs.generate(design, n, trials, rng)
    return fl.cluster(designs.formula(design), data, trials="m", n_jobs=1, **options)


def published(rng, design, n, trials):
    """The partitions do not depend on λ, so one search serves all four."""
    true_k, p = np.shape(designs.COEFFICIENTS[design])
    model = fit(rng, design, n, trials, criterion="lgc", k=range(1, true_k + 2), penalty=0)
    loss = model.selection["lgc"]
    q = 3 * loss.index.to_numpy() * (p + 3)
    chosen = {f"λ = {lam}": (loss + q * (np.log(n) ** lam / lam - 1)).idxmin() for lam in LAMBDAS}
    return chosen | {"default": model.mixture_k, "truth": true_k}


def right_and_mean(runs):
    truth = runs.pop("truth")
    return {name: Percentage.of(ks == truth, f"({ks.mean():.1f})") for name, ks in runs.items()}


def default(rng, design, n, trials):
    model, truth = fit(rng, design, n, trials), np.array(designs.COEFFICIENTS[design])
    if model.k != len(truth):
        return {"true k": False}
    table = model.coefficients
    estimates = table["estimate"].to_numpy().reshape(truth.shape)
    matched = truth[np.abs(estimates[:, None] - truth).sum(axis=2).argmin(axis=1)].ravel()
    shares = np.abs(model.proportions - 1 / model.k) <= 1.96 * model.proportion_errors
    covered = (table["ci_low"] <= matched) & (matched <= table["ci_high"])
    return {
        "true k": True,
        "coefficients covered": covered.mean(),
        "shares covered": shares.mean() if model.k > 1 else np.nan,
    }


def other_families(rng, outcome, n, clusters):
    x, hidden = rng.normal(size=n), rng.integers(clusters, size=n)
    gap = 4 if outcome == "normal" else 1.5
    columns, options = outcomes.draw(rng, outcome, 0.4 * x + gap * hidden)
    model = fl.cluster("y ~ x", pd.DataFrame({"x": x, **columns}), n_jobs=1, **options)
    slopes = model.coefficients.xs("x", level="term")
    covered = ((slopes["ci_low"] <= 0.4) & (slopes["ci_high"] >= 0.4)).mean()
    return {
        "true k": model.k == clusters,
        "slopes covered": covered if model.k == clusters else np.nan,
    }


def structured(rng, people):
    """Eight 0/1 rows a person, a shared term, and membership that depends on age."""
    person, age = np.arange(8 * people) // 8, rng.normal(size=people)
    second = (rng.random(people) < 1 / (1 + np.exp(1 - age)))[person]
    x, w = rng.normal(size=(2, person.size))
    columns, _ = outcomes.draw(rng, "0/1 common", np.where(second, 2 - x, x - 1.5) + 0.5 * w)
    data = pd.DataFrame({"person": person, "age": age[person], "x": x, "w": w, **columns})
    model = fl.cluster("y ~ x + w", data, groups="person", shared="w", membership="age", n_jobs=1)
    if model.k != 2:
        return {"true k": False}
    shared, slope = model.coefficients.loc[0, "w"], model.membership.loc[1, "age"]
    return {
        "true k": True,
        "shared covered": shared.ci_low <= 0.5 <= shared.ci_high,
        "membership covered": slope.ci_low <= 1 <= slope.ci_high,
    }


def bootstrap(rng, design, n, trials):
    true_k = len(designs.COEFFICIENTS[design])
    seed = int(rng.integers(2**31))
    model = fit(
        rng, design, n, trials, criterion="bootstrap", k=[true_k, true_k + 1], draws=19, seed=seed
    )
    return {"too many": model.k > true_k}


def cells(*rows):
    return [dict(zip(("design", "n", "trials"), row, strict=True)) for row in rows]


SEPARATED = ("two", "three", "three, 2 covariates")
TITLE = "Study: clusters"
TABLES = [
    Table(
        "Criterion LG-C beside the default",
        "How often (%) the true k is chosen, with the mean k in brackets, among 1 to the true k "
        "plus one. The designs are in `studies/designs.py`.",
        published,
        cells(
            *((design, 120, 30) for design in (*SEPARATED, "one")),
            ("three", 120, 5),
            ("one", 1_000, 30),
            ("one", 5_000, 30),
            ("two", 5_000, 30),
        ),
        100,
        bounds=[
            Bound(tuple(f"λ = {lam}" for lam in LAMBDAS), UNBOUNDED, why="no λ suits every n"),
            Bound("λ = 1.5", at_least(90), {"n": 120, "trials": 30}),
            Bound("default", at_least(95)),
            Bound("default", at_least(50), {"trials": 5}, "five trials hardly tell three apart"),
        ],
        summarise=right_and_mean,
    ),
    Table(
        "The default",
        "How often (%) BIC chooses the true k, and how often the 95% intervals then cover.",
        default,
        cells(
            *((design, n, 20) for design in SEPARATED for n in (150, 1_000)),
            ("three, 2 covariates", 20_000, 20),
            *(("one", n, trials) for trials in (20, 1) for n in (150, 1_000, 20_000)),
        ),
        200,
        bounds=[
            Bound("true k", at_least(95)),
            Bound(("coefficients covered", "shares covered"), COVERAGE),
            Bound("shares covered", UNBOUNDED, {"design": "one"}, "one cluster has no shares"),
        ],
        quick=[{"design": ("one", "two"), "n": 150, "trials": 20}],
        quick_runs=80,
    ),
    Table(
        "Other families",
        "The same, for clusters that differ in their intercepts.",
        other_families,
        [
            {"outcome": outcome, "n": n, "clusters": clusters}
            for outcome in ("normal", "poisson")
            for n, clusters in ((60, 1), (300, 1), (300, 2))
        ],
        200,
        bounds=[Bound("true k", at_least(95)), Bound("slopes covered", COVERAGE)],
        quick=[{"outcome": "poisson", "clusters": 2}],
        quick_runs=40,
    ),
    Table(
        "Groups, shared terms and membership",
        "The same, for two clusters of people with eight 0/1 rows each.",
        structured,
        [{"people": 200}],
        500,
        bounds=[
            Bound("true k", at_least(95)),
            Bound(("shared covered", "membership covered"), COVERAGE),
        ],
    ),
    Table(
        "The bootstrap test",
        "How often (%) the true k is rejected at 5%, with 19 draws a test.",
        bootstrap,
        cells(("one", 150, 20), ("two", 150, 20)),
        500,
        bounds=[Bound("too many", SIZE)],
    ),
]
