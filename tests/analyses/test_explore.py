import re

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import flexlogit as fl
from flexlogit.families import Family, Outcome
from flexlogit.methods.cluster import continuous
from flexlogit.methods.cluster.mixture import Layout
from flexlogit.methods.cluster.starts import Proposer
from flexlogit.methods.cluster.units import Units
from studies.explore import generate
from tests import samples


@pytest.mark.parametrize(
    ("truth", "outcome", "verdict"),
    [
        ("plain", "20 trials", "plain"),
        ("plain", "0/1", "plain"),
        ("curve", "20 trials", "curve"),
        ("step", "0/1", "threshold"),
        ("kink", "20 trials", "threshold"),
        ("clusters", "20 trials", "clusters"),
        ("clusters", "0/1 in groups", "clusters"),
        ("overdispersed", "20 trials", "overdispersed"),
        ("beta-binomial", "20 trials", "overdispersed"),
    ],
)
def test_verdict_and_the_call_that_refits(truth, outcome, verdict):
    formula, data, options = generate(np.random.default_rng(0), truth, outcome, 2000, 3)
    result = fl.explore(formula, data, **options)
    assert result.verdict == verdict
    assert len(result.findings) == (verdict != "plain")
    assert eval(result.call, {"fl": fl, "data": data}).to_json() == result.best.to_json()


def test_several_findings_hold_at_once():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3, 2000))
    eta = np.sin(2 * x[0]) + (x[1] > 0) + rng.normal(scale=0.5, size=2000)
    data = pd.DataFrame(
        {
            "a": x[0],
            "b": x[1],
            "echo": x[0] + 0.3 * x[2],
            "m": 20,
            "y": rng.binomial(20, special.expit(eta)),
        }
    )
    findings = fl.explore("y ~ a + b + echo", data, trials="m").findings
    assert dict(zip(findings["term"], findings["kind"], strict=True)) == {
        "a": "curve",
        "b": "threshold",
        "(rows)": "overdispersed",
    }
    assert findings["evidence"].is_monotonic_decreasing


@pytest.mark.parametrize("errors", ["skewed", "heavy", "fanning"])
def test_errors_that_are_not_normal_are_not_clusters(errors):
    rng = np.random.default_rng(0)
    x = rng.uniform(size=800)
    noise = {
        "skewed": rng.gamma(3, size=800),
        "heavy": rng.standard_t(4, 800),
        "fanning": rng.normal(size=800) * (0.3 + x),
    }
    assert (
        fl.explore(
            "y ~ x", pd.DataFrame({"x": x, "y": x + noise[errors]}), family="gaussian"
        ).verdict
        == "plain"
    )


def test_continuous_spreads_against_direct_maximisation():
    rng = np.random.default_rng(0)
    y = rng.poisson(np.exp(1 + 0.7 * rng.normal(size=300))).astype(float)
    units = Units.of(np.ones((1, 300)), np.ones((1, 300)), Outcome.of(y))
    layout, pooled = Layout(Family.of("poisson"), (False,), 1), np.log([y.mean(), 1])
    normal, conjugate = continuous.spreads(units, Proposer(units, layout, pooled))
    nodes = stats.norm.ppf((np.arange(4000) + 0.5) / 4000)[:, None]
    values, counts = np.unique(y, return_counts=True)
    grid = [(a, s) for a in np.linspace(0.85, 1.15, 16) for s in np.linspace(0.6, 0.8, 11)]
    best = max(
        counts @ np.log(stats.poisson.pmf(values, np.exp(a + s * nodes)).mean(axis=0))
        for a, s in grid
    )
    assert normal.loglik == pytest.approx(best, abs=0.1)
    best = max(
        stats.nbinom.logpmf(y, size, size / (size + y.mean())).sum()
        for size in np.linspace(1, 4, 100)
    )
    assert conjugate.loglik == pytest.approx(best, abs=0.02)


BENDS, MIXES = {"curve", "threshold"}, {"clusters", "overdispersed"}
# Two verdicts are allowed where R's answers support both, or the data hardly tell them apart.
EXPECTED = {
    "betablocker": {"overdispersed"},
    "tribolium": MIXES,
    "trypanosome": BENDS,  # Single 0/1 rows: R's two clusters can show only as a bend in dose.
    "tonedata": {"clusters"},
    "wesdr": BENDS,
    "pima": BENDS,
    "nile": {"threshold"},
    "down": {"curve"},
    # No shape in these stands out from a straight line once the whole search is allowed for.
    "kyphosis": {"plain"},
    "airquality": {"plain"},
    "coal": {"plain"},
    "birthwt": {"plain"},
}


@pytest.mark.parametrize(
    "case",
    [each for kind in ("mixture", "smooth", "threshold") for each in samples.cases(kind)],
    ids=lambda case: case["name"],
)
def test_real_data(case):
    formula = re.sub(r"s\((\w+)\)", r"\1", case["formula"]) + (
        f" + {case['at']}" if "at" in case else ""
    )
    result = fl.explore(
        **samples.case_arguments(case) | {"formula": formula}, groups=case.get("groups")
    )
    assert result.verdict in EXPECTED[case["data"].removesuffix(".csv")]
    assert result.findings.empty == (result.verdict == "plain")
    assert (result.findings["p_value"] <= 0.05).all()
    assert f"Verdict: {result.verdict}" in result.summary()


def test_a_dot_never_takes_the_groups(data):
    best = fl.explore("o ~ .", data[["o", "x", "site"]], family="gaussian", groups="site").best
    assert list(best.coefficients.index) == ["Intercept", "x"]


def test_frequency_weights_equal_repeated_rows(data):
    found, expected = (
        fl.explore("y ~ x + u", table, freq_weights=weights).findings
        for table, weights in ((data, "w"), (data.loc[data.index.repeat(data.w)], None))
    )
    assert list(expected["term"]) == ["u"]
    samples.assert_same_table(found, expected, 1e-4)


def test_an_exact_fit_is_plain(data):
    result = fl.explore("I(x + 3 * u) ~ x + u", data, family="gaussian")
    assert result.verdict == "plain"
    assert [note[:16] for note in result.notes] == ["The fit is exact"]
