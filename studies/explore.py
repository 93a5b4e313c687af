"""Truth against verdict for `explore`."""

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr

import flexlogit as fl
from studies import outcomes
from studies.bounds import AT_MOST_SIZE, UNBOUNDED, Bound, Known, at_least
from studies.tables import Table

VERDICTS = ("plain", "curve", "threshold", "clusters", "overdispersed")


def generate(rng, truth, outcome, n, covariates, strength=1.0):
    """Covariates correlate 0.3 with each other. Any shape is in the first."""
    x = np.sqrt(0.7) * rng.normal(size=(n, covariates)) + np.sqrt(0.3) * rng.normal(size=(n, 1))
    first, unit = x[:, 0], np.arange(n) // (10 if outcome == "0/1 in groups" else 1)
    side = rng.choice([-1, 1], n)[unit]
    added = {
        "plain": 0,
        "curve": np.sin(2 * first),
        "parabola": 0.5 * first**2 - 0.5,
        "step": 1.6 * (first > 0.3) - 0.6,
        "kink": 1.5 * np.abs(first - 0.3) - 1.2,
        "clusters": side * (1 + 0.7 * x[:, 1]),
        "overdispersed": 0.7 * rng.normal(size=n)[unit],
        "beta-binomial": 0,
    }[truth]
    eta = -0.3 + x @ np.resize([0.4, -0.4, 0.2, 0], covariates) + strength * added
    chance = expit(eta)
    if truth == "beta-binomial":
        chance = rng.beta(9 * chance, 9 * (1 - chance))
    data = pd.DataFrame(x, columns=[f"x{j + 1}" for j in range(covariates)])
    formula, trials = "y ~ " + " + ".join(data.columns), 20 if outcome == "20 trials" else 1
    if outcome in outcomes.GAUSSIAN:
        columns, options = outcomes.draw(rng, outcome, 2 * eta, ndtr(first))
        return formula, data.assign(**columns), options
    options = {"20 trials": {"trials": "m"}, "0/1 in groups": {"groups": "unit"}}.get(outcome, {})
    return formula, data.assign(y=rng.binomial(trials, chance), m=trials, unit=unit), options


def verdict(rng, **cell):
    formula, data, options = generate(rng, **cell)
    result = fl.explore(formula, data, n_jobs=1, seed=int(rng.integers(2**31)), **options)
    in_doubt = bool(result.findings["rival"][:1].notna().any())
    return {name: result.verdict == name for name in VERDICTS} | {"names a rival": in_doubt}


def cells(rows):
    return [
        dict(zip(("truth", "outcome", "n", "covariates", "strength"), row, strict=False))
        for row in rows
    ]


SMALL, WIDE, LARGE = (
    ("20 trials", 300, 2, 1.0),
    ("20 trials", 300, 8, 1.0),
    ("20 trials", 5_000, 2, 1.0),
)
FEW, MANY = ("0/1", 300, 2, 2.0), ("0/1", 5_000, 2, 1.0)
CLEAR = [
    *(("plain", *rest) for rest in (FEW, ("0/1", 1_000, 8, 1.0), MANY, SMALL, WIDE, LARGE)),
    *((truth, *rest) for truth in ("curve", "step", "kink") for rest in (FEW, MANY, WIDE)),
    ("parabola", *FEW),
    ("clusters", *WIDE),
    *(("overdispersed", *rest) for rest in (WIDE, LARGE)),
    ("beta-binomial", *SMALL),
    *((truth, "0/1 in groups", 2_000, 2, 1.0) for truth in ("plain", "clusters", "overdispersed")),
    *(("plain", errors, 300, 2, 1.0) for errors in ("normal", "heavy tails")),
]
RIGHT = {
    "curve": ("curve", "parabola"),
    "threshold": ("step", "kink"),
    "clusters": "clusters",
    "overdispersed": ("overdispersed", "beta-binomial"),
}
REPORTED = Bound((*VERDICTS, "names a rival"), UNBOUNDED)
ALIKE = "few rows hardly tell a kink from a bend"
TITLE = "Study: explore"
TABLES = [
    Table(
        "Clear effects",
        "The share (%) of each verdict. At strength 1 the curve is sin(2x), the step 1.6, the "
        "change of slope 3, the two clusters 2 ± 1.4x apart, and the random effect's SD 0.7, all "
        "in log odds; for continuous outcomes, twice that in error SDs.",
        verdict,
        cells(CLEAR),
        lambda cell: 250 if cell["truth"] == "plain" else 80,
        bounds=[
            REPORTED,
            Bound("plain", at_least(93.5), {"truth": "plain"}, "false findings are held to 5%"),
            *(Bound(name, at_least(90), {"truth": truth}) for name, truth in RIGHT.items()),
            Bound("threshold", at_least(55), {"truth": "kink", "outcome": "0/1", "n": 300}, ALIKE),
            Bound("curve", at_least(80), {"truth": "parabola"}, ALIKE),
        ],
        known=[Known("clusters", 60.0, {"truth": "clusters", "outcome": "0/1 in groups"})],
        quick=[
            {"truth": ("plain", "curve", "step"), "outcome": "0/1", "n": 300},
        ],
        quick_runs=20,
    ),
    Table(
        "Fading effects",
        "The same, as the effects weaken.",
        verdict,
        cells(
            (truth, "20 trials", 300, 2, strength)
            for truth in ("curve", "step", "clusters", "overdispersed")
            for strength in (0.3, 0.15)
        ),
        80,
        bounds=[
            REPORTED,
            Bound(("clusters", "overdispersed"), AT_MOST_SIZE, {"truth": ("curve", "step")}),
            Bound(("curve", "threshold"), AT_MOST_SIZE, {"truth": ("clusters", "overdispersed")}),
            Bound("clusters", AT_MOST_SIZE, {"truth": "overdispersed"}),
            Bound("curve", at_least(90), {"truth": "curve", "strength": 0.3}),
            Bound("threshold", at_least(80), {"truth": "step", "strength": 0.3}),
            Bound("clusters", at_least(55), {"truth": "clusters", "strength": 0.3}),
        ],
        known=[Known("clusters", 0.0, {"truth": "clusters", "strength": 0.3})],
    ),
]
