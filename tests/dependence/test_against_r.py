"""lme4's and survey's answers on real data. tests/reference/dependence.R made them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import flexlogit as fl

REFERENCE = Path(__file__).parents[1] / "reference"
ANSWERS = json.loads((REFERENCE / "dependence.json").read_text())


def cases(kind):
    return pytest.mark.parametrize("case", ANSWERS[kind], ids=lambda case: case["formula"])


def fitted(case, data=None, **options):
    name = case["data"]
    if data is None:
        data = name if ":" in name else REFERENCE / "data" / f"{name}.csv"
    return fl.smooth(case["formula"], data, **case["options"], **options)


def assert_agrees(model, case, estimates, errors):
    table, expected = model.coefficients, np.array(case["std_error"])
    assert np.abs((table["estimate"] - case["estimate"]) / expected).max() < estimates
    np.testing.assert_allclose(table["std_error"], expected, rtol=errors)


@cases("random")
def test_random_effects(case):
    model = fitted(case)
    is_exact = case["options"]["family"] == "gaussian"
    assert_agrees(model, case, *((1e-3, 1e-3) if is_exact else (0.15, 0.06)))
    np.testing.assert_allclose(
        np.sort(model.variances["sd"]), case["sd"], 2e-3 if is_exact else 0.06
    )


@cases("surveys")
def test_linearised_surveys(case):
    assert_agrees(fitted(case, cov_type="linearized"), case, 0.005, 1e-3)


def test_a_stratum_with_one_psu():
    data = fl.datasets.load("nhanes").query("stratum != 75 or psu == 1")
    model = fitted(ANSWERS["single"], data, cov_type="linearized")
    assert_agrees(model, ANSWERS["single"], 0.005, 1e-3)
    assert any("'75'" in note and "one PSU" in note for note in model.notes)


def with_replicates(case):
    multipliers = pd.DataFrame(case["multipliers"]).add_prefix("rep")
    units = pd.DataFrame(case["units"], columns=["stratum", "psu"]).join(multipliers)
    data = fl.datasets.load("nhanes").merge(units)
    return data.assign(**{name: data[name] * data["weight"] for name in multipliers})


@cases("replicates")
def test_replicate_weights(case):
    data, design = with_replicates(case), {"weights": "weight", "replicates": "rep*"}
    assert_agrees(fitted(case, data, **design), case, 0.005, 2e-3)
    untold = fl.smooth(case["formula"], data, **design)
    assert_agrees(untold, case, 0.005, 0.05)
