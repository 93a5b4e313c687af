"""Thresholds by group, in an effect, at a known place, and in rates."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import special

import flexlogit as fl
from tests import samples
from tests.methods.test_change import SHAPES

GAUSSIAN = {"family": "gaussian", "draws": 199}


@pytest.fixture(scope="module")
def trial():
    rng = np.random.default_rng(0)
    z, x = rng.random(900), rng.normal(size=900)
    arm, sex = rng.choice(["drug", "placebo"], 900), rng.integers(2, size=900)
    noise = x + rng.normal(0, 0.5, 900)
    return pd.DataFrame(
        {"z": z, "x": x, "arm": arm, "sex": sex, "site": rng.integers(30, size=900)}
        | {"apart": noise + 8 * np.maximum(z - np.where(sex, 0.7, 0.3), 0)}
        | {"alike": noise + (8 + 4 * sex) * np.maximum(z - 0.5, 0)}
        | {"benefit": noise + np.sin(3 * z) + 1.5 * (arm == "drug") * (z > 0.6)}
        | {"prognosis": noise + 3 * (z > 0.6) + 0.5 * (arm == "drug")}
    )


def test_each_group_has_its_own_threshold(trial):
    model = fl.threshold("apart ~ x", trial, "z", by="sex", **GAUSSIAN)
    assert model.locations == pytest.approx([0.3, 0.7], abs=0.04)
    assert list(model.thresholds.index.get_level_values("group")) == ["0", "1"]
    kinks = [
        f"I(np.maximum(z - {each}, 0) * (sex == {i}))" for i, each in enumerate(model.locations)
    ]
    theirs = smf.ols(f"apart ~ x + z * sex + {' + '.join(kinks)}", trial).fit()
    assert model.loglik == pytest.approx(theirs.llf)
    np.testing.assert_allclose(model.segments["estimate"], [0, 8, 0, 8], atol=1.5)
    assert (
        model.p_differ
        < 0.01
        < 0.05
        < fl.threshold("alike ~ x", trial, "z", by="sex", **GAUSSIAN).p_differ
    )
    assert (
        fl.change_test("apart ~ x", trial, "z", by="sex", shape="segmented", **GAUSSIAN).p_value
        == model.p_value
    )


def test_a_threshold_in_a_treatments_effect(trial):
    options = {"effect_of": "arm", "shape": "step", **GAUSSIAN}
    model = fl.threshold("benefit ~ x", trial, "z", **options)
    assert model.locations == pytest.approx([0.6], abs=0.02)
    np.testing.assert_allclose(model.effects["estimate"], [0, -1.5, -1.5], atol=0.15)
    rows = pd.DataFrame({"z": 0.9, "x": 0.0, "arm": ["drug", "placebo"]})
    assert np.diff(model.predict(rows))[0] == pytest.approx(model.effects.loc["above", "estimate"])
    assert model.curve(at=[0.9])["estimate"][0] == pytest.approx(np.diff(model.predict(rows))[0])
    assert fl.threshold("prognosis ~ x + z", trial, "z", **options).verdict == "plain"
    coded = fl.threshold(
        "benefit ~ x", trial.assign(arm=10 * (trial.arm == "placebo")), "z", **options
    )
    np.testing.assert_allclose(10 * coded.effects["estimate"], model.effects["estimate"], atol=1e-6)


def test_a_known_location_is_an_ordinary_regression(trial):
    model = fl.threshold(
        "benefit ~ x", trial, "z", shape="step_slope", location=0.6, cov_type="model", **GAUSSIAN
    )
    theirs = smf.ols("benefit ~ x + z + I(1.0 * (z > 0.6)) + np.maximum(z - 0.6, 0)", trial).fit()
    table = model.coefficients
    np.testing.assert_allclose(
        table[["estimate", "std_error", "p_value"]].T,
        [theirs.params, theirs.bse, theirs.pvalues],
        rtol=1e-6,
    )
    assert model.p_value == pytest.approx(float(theirs.f_test(np.eye(5)[3:]).pvalue))
    assert (model.locations, model.intervals, model.edf) == ([0.6], [(0.6, 0.6)], 5)


def test_at_may_be_an_expression(trial):
    data = trial.assign(dose=np.exp(trial.z), **{"dose (mg)": trial.z})
    plain = fl.threshold("alike ~ x", data, "z", **GAUSSIAN)
    for at in ("log(dose)", "dose (mg)"):
        model = fl.threshold("alike ~ x", data, at, **GAUSSIAN)
        assert model.location == pytest.approx(plain.location)
        np.testing.assert_allclose(model.predict(data), plain.predict(data), atol=1e-5)


def test_annual_percent_change_of_rates_with_known_errors():
    years = np.arange(1980, 2020)
    truth = 50 * np.exp(np.cumsum(np.where(years <= 1995, np.log(1.02), np.log(0.97))))
    se = truth * np.linspace(0.03, 0.005, 40)
    data = pd.DataFrame(
        {"year": years, "rate": np.random.default_rng(0).normal(truth, se), "se": se}
    )
    options = {"family": "gaussian", "serial": False}
    logged = fl.threshold("log(rate) ~ year", data, "year", std_errors="se / rate", **options)
    linked = fl.threshold("rate ~ year", data, "year", std_errors="se", link="log", **options)
    data["day"] = pd.to_datetime(data.year.astype(str), format="%Y")
    dated = fl.threshold("log(rate) ~ 1", data, "day", std_errors="se / rate", **options)
    for model in (logged, linked, dated):
        np.testing.assert_allclose(model.segments["percent_change"], [2, -3], atol=0.3)
        average = model.average_slope.iloc[0]
        assert (
            average.percent_low
            < 100 * ((truth[-1] / truth[0]) ** (1 / 39) - 1)
            < average.percent_high
        )
    formula = f"np.log(rate) ~ year + np.maximum(year - {logged.location}, 0)"
    theirs = smf.wls(formula, data, weights=(data.rate / data.se) ** 2).fit()
    np.testing.assert_allclose(logged.coefficients["estimate"], theirs.params, rtol=1e-6)
    known = fl.smooth("log(rate) ~ year", data, std_errors="se / rate", dispersion=1, **options)
    line = smf.wls("np.log(rate) ~ year", data, weights=(data.rate / data.se) ** 2).fit()
    np.testing.assert_allclose(known.coefficients["std_error"], line.bse / np.sqrt(line.scale))
    assert fl.smooth(
        "log(rate) ~ year", data, std_errors="se / rate", **options
    ).loglik == pytest.approx(line.llf)


KINDS = {
    "several": {"breaks": 2},
    "by": {"by": "hidden"},
    "effect": {"effect_of": "hidden", "breaks": 2},
    "known": {"location": [0.3, 0.6]},
}
DESIGNS = {
    "0/1": ("y ~ x", {}),
    "curve": ("level ~ s(x)", {"family": "gaussian"}),
    "groups": ("count ~ x", {"family": "poisson", "groups": "site", "weights": "w"}),
    "random": ("level ~ x + (1 | site)", {"family": "gaussian"}),
    "series": ("level ~ x", {"family": "gaussian", "serial": "o"}),
    "ordinal": ("grade ~ x", {"family": "ordinal"}),
    "negative binomial": ("spread ~ x", {"family": "negative_binomial"}),
}


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_option_goes_with_every_design(kind, design, tmp_path):
    """Segments' figures are those of the predictions, in a model that has been saved."""
    shape = SHAPES[(list(KINDS).index(kind) + list(DESIGNS).index(design)) % 5]
    data, (formula, options) = samples.outcomes(), DESIGNS[design]
    fitted = fl.threshold(formula, data, "u", shape=shape, draws=99, **options, **KINDS[kind])
    fitted.save(tmp_path / "m.json")
    model = fl.load(tmp_path / "m.json")
    assert model.to_json() == fitted.to_json() and len(model.curves())
    assert all(make() for make in fitted._plots().values())

    def link(u, hidden):
        rows = pd.DataFrame({"u": [u], "x": model.typical.x[0], "hidden": hidden})
        return model.predict(rows, "link").iloc[0]

    for key, row in model.segments.iterrows():
        middle, step = (row.start + row.end) / 2, 1e-4 * (row.end - row.start)
        signs = {0: -1, 1: 1} if kind == "effect" else {int(key[0]) if kind == "by" else 0: 1}
        low, high = (
            sum(sign * link(u, level) for level, sign in signs.items())
            for u in (middle - step, middle + step)
        )
        assert row.estimate == pytest.approx(
            low if shape == "step" else (high - low) / 2 / step, abs=1e-4
        )
        if row.std_error:
            assert (row.p_value < 0.05) == (row.ci_low * row.ci_high > 0)


def test_a_steps_curve_and_diagnostics_show_what_is_not_known():
    rng = np.random.default_rng(0)
    z = rng.random(3000)
    data = pd.DataFrame(
        {"z": z, "y": rng.binomial(1, special.expit(np.where(z > 0.5, 6 * z - 3.5, -1)))}
    )
    model = fl.threshold("y ~ 1", data, "z", shape="step", breaks=1)
    curve = model.curve(reference=0.1)
    ratio = model.effects.loc["difference", "ratio"]
    assert sorted(set(curve["estimate"].round(9))) == pytest.approx([1, ratio])
    doubted = model.curve(reference=0.1, at=np.linspace(*model.interval, 5)[1:-1])
    assert (doubted["ci_low"] <= 1).all() and (doubted["ci_high"] > ratio).all()
    band, _, points = model._plots()["residuals"]()[0].layers
    assert np.mean(np.abs(points.y) > band.y[1]) > 0.2
    assert model._plots()["calibration"]()[0].layers[1].x.size > 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"breaks": 0}, "use smooth"),
        ({"breaks": [1, 3]}, "no gaps"),
        ({"breaks": 31}, "breaks"),
        ({"breaks": 4, "trim": 0.25}, "no room"),
        ({"breaks": 2, "by": "sex"}, "each group has one"),
        ({"by": "x"}, "effect_of"),
        ({"by": "z"}, "own column"),
        ({"effect_of": "three"}, "not two"),
        ({"location": 2}, "rows on each side"),
        ({"location": [0.5, 0.5 + 1e-12], "shape": "step"}, "cannot be estimated"),
        ({"location": "soon"}, "finite numbers"),
        ({"location": 0.5, "breaks": 1}, "nothing is sought"),
        ({"std_errors": "x"}, "above 0"),
    ],
)
def test_refusals(trial, options, message):
    data = trial.assign(three=np.array(list("abc"))[trial.site % 3])
    with pytest.raises(fl.FlexlogitError, match=message):
        fl.threshold("alike ~ 1", data, "z", **GAUSSIAN, **options)
