"""marginaleffects, car, anova, survey, rms, MASS and mice, on real data."""

import json

import numpy as np
import pandas as pd
import pytest

import flexlogit as fl
from tests.samples import REFERENCE

EXPECTED = json.loads((REFERENCE / "reporting.json").read_text())
DESIGN = {"weights": "weight", "strata": "stratum", "psu": "psu", "cov_type": "linearized"}


def read(name):
    return pd.read_csv(REFERENCE / "data" / f"{name}.csv")


@pytest.fixture(scope="module")
def model():
    return fl.smooth("diabetes ~ bmi * sex + age + age^2 + race", "example:nhanes")


@pytest.mark.parametrize(
    ("name", "column", "options"),
    [
        ("race", "race", {}),
        ("age", "age", {}),
        ("iqr", "age", {"per": "iqr"}),
        ("sd", "bmi", {"per": "sd"}),
        ("ratio", "sex", {"scale": "ratio"}),
        ("odds_ratio", "bmi", {"scale": "odds_ratio", "values": [25, 30]}),
        ("by", "bmi", {"per": 5, "by": "sex"}),
    ],
)
def test_averaged_effects(model, name, column, options):
    expected = pd.DataFrame(EXPECTED["effects"][name])
    np.testing.assert_allclose(model.effect(column, **options)[expected.columns], expected, 1e-4)


def test_terms_and_nested_models(model):
    found = model.tests["statistic"]
    np.testing.assert_allclose(
        found[list(EXPECTED["type2"])], list(EXPECTED["type2"].values()), 1e-4
    )
    smaller = fl.smooth("diabetes ~ bmi + sex + age + age^2", "example:nhanes")
    row = fl.compare([smaller, model]).iloc[1]
    np.testing.assert_allclose([row["statistic"], row["p_value"]], EXPECTED["ratio"], 1e-6)
    fits = [
        fl.smooth(
            f"days ~ ethnicity + sex{more}", read("quine"), family="gaussian", cov_type="model"
        )
        for more in ("", " + age + learner")
    ]
    row = fl.compare(fits).iloc[1]
    np.testing.assert_allclose([row["statistic"] / row["df"], row["p_value"]], EXPECTED["f"], 1e-8)


def test_a_survey():
    model = fl.smooth("diabetes ~ bmi + age + sex + race", "example:nhanes", **DESIGN)
    expected, row = EXPECTED["survey"], model.tests.loc["race"]
    np.testing.assert_allclose([row["statistic"] / 4, row["p_value"]], expected["race"], 1e-3)
    effect, theirs = model.effect("sex").iloc[0], pd.DataFrame(expected["effect"]).iloc[0]
    error = (theirs["ci_high"] - theirs["estimate"]) / 1.959964
    np.testing.assert_allclose(effect.iloc[:2], [theirs["estimate"], error], 1e-4)
    found = model.subgroups("race")["p_interaction"].iloc[-1]
    assert found == pytest.approx(expected["interaction"], rel=1e-3)


def test_validation_and_the_ld50():
    pima = read("pima")
    found = fl.smooth("diabetes ~ glu + bmi + age", pima[:200]).validate(pima[200:])
    ours = [found.auc, found.brier, found.calibration_slope]
    np.testing.assert_allclose(ours, list(EXPECTED["validated"].values()), 1e-4)
    dose = fl.smooth("dead ~ log_dose", read("trypanosome")).value_at(0.5).iloc[0]
    np.testing.assert_allclose(dose.iloc[:2], EXPECTED["dose"], 1e-4)


def test_pooling():
    pooled = fl.pool(
        fl.smooth("bmi ~ poverty + sex + race", part, family="gaussian", cov_type="model")
        for _, part in read("imputed").groupby(".imp")
    )
    found = pooled.coefficients[["estimate", "std_error", "p_value"]]
    np.testing.assert_allclose(found, pd.DataFrame(EXPECTED["pooled"]), 1e-6, 1e-12)
    row = pooled.tests.loc["race"]
    assert row["statistic"] / 4 == pytest.approx(EXPECTED["d1"][0], rel=1e-6)
    assert row["p_value"] == pytest.approx(EXPECTED["d1"][1], rel=0.02)  # mice has Reiter's df.
