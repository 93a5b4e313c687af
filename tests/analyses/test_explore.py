import re

import numpy as np
import pandas as pd
import pytest
from scipy import special

import flexlogit as fl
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


def linear(n=300, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(n, 3)), columns=["a", "b", "e"])
    return data.assign(g=rng.choice(list("pqr"), n), dose=rng.integers(3, size=n))


def test_best_holds_every_finding_and_its_call_repeats_it():
    data = linear(1_500).assign(c=lambda d: np.roll(d.a, 1), d=lambda d: np.roll(d.b, 1))
    data["y"] = (
        data.e + np.sin(2 * data.a) + 2 * (data.c > 0) - (data.d > 0.5) + data.b * (data.g == "q")
    )
    result = fl.explore("y ~ a + b + c + d + g", data, family="gaussian", level=0.9)
    kinds = dict(zip(result.findings.term, result.findings.kind, strict=True))
    assert kinds == {"a": "curve", "c": "threshold", "d": "threshold", "b:g": "interaction"}
    assert np.std(data.y - result.best.predict()) < 1.02 * data.e.std()
    assert "level=0.9" in result.call
    assert eval(result.call, {"fl": fl, "data": data}).to_json() == result.best.to_json()


def test_three_values_can_show_a_curve():
    data = linear().assign(y=lambda d: d.e + (d.dose > 0) * 2.0)
    result = fl.explore("y ~ dose + a", data, family="gaussian")
    assert (result.verdict, list(result.findings.term)) == ("curve", ["dose"])


def test_random_effects_are_not_clusters():
    data = pd.read_csv(samples.REFERENCE / "data" / "sleepstudy.csv")
    result = fl.explore("Reaction ~ Days", data, family="gaussian", groups="Subject")
    assert result.verdict == "overdispersed"
    assert "(Days | Subject)" in result.call
    assert "groups='Subject'" in result.call


def test_a_row_that_alone_makes_a_finding_is_named():
    data = linear(100).assign(y=lambda d: 3 * d.a + d.e)
    data.loc[12, ["a", "y"]] = -12, 25
    result = fl.explore("y ~ a + b", data, family="gaussian")
    assert result.verdict == "plain"
    assert any("row 12 (y = 25)" in note for note in result.notes)


def test_a_skewed_outcome_is_explored_as_its_log():
    data = linear().assign(y=lambda d: np.exp(0.5 * d.a + d.e))
    result = fl.explore("y ~ a + b", data, family="gaussian")
    assert (result.verdict, result.logarithm) == ("plain", "y")
    assert result.call.startswith("fl.smooth('log(y) ~ a + b'")


def test_random_effects_that_cannot_be_estimated_leave_the_groups():
    data = linear(200).assign(id=lambda d: d.index // 5, y=lambda d: 1 * (d.id % 3 == 0))
    result = fl.explore("y ~ a", data, groups="id")
    assert result.verdict != "plain"
    assert "groups='id'" in result.call
