"""coxph, clogit, svycoxph and mgcv's cox.ph, on real data."""

import json

import numpy as np
import pandas as pd
import pytest

import flexlogit as fl
from tests.samples import REFERENCE

EXPECTED = json.loads((REFERENCE / "survival.json").read_text())


def fitted(case):
    data = pd.read_csv(REFERENCE / "data" / f"{case['data']}.csv")
    return fl.smooth(case["formula"], data, **case.get("options") or {}), data


@pytest.mark.parametrize("case", EXPECTED["fits"], ids=lambda case: case["formula"])
def test_fits(case):
    model, data = fitted(case)
    found = model.coefficients
    np.testing.assert_allclose(found["estimate"], case["estimate"], 1e-5)
    np.testing.assert_allclose(found["std_error"], case["std_error"], 1e-4)
    if case["loglik"]:
        assert model.loglik == pytest.approx(case["loglik"], abs=1e-6)
    if "zph" in case:
        np.testing.assert_allclose(model.proportional_hazards["statistic"], case["zph"], 1e-4)
        assert model.concordance["estimate"] == pytest.approx(case["concordance"][0])
        assert model.concordance["std_error"] == pytest.approx(case["concordance"][1], rel=0.01)
        row = data.iloc[[case["row"]]]
        np.testing.assert_allclose(
            model.survival(times=case["horizon"], data=row).iloc[0], case["survival"], 1e-3
        )
        risk = model.at_horizon(case["horizon"]).predict(row, interval=True).iloc[0]
        np.testing.assert_allclose(
            1 - risk.iloc[[0, 3, 2]], np.take(case["survival"], [0, 2, 3]), 1e-3
        )


@pytest.mark.parametrize("case", EXPECTED["curves"], ids=lambda case: case["formula"])
def test_curves(case):
    model, _ = fitted(case)
    found = model.curve(reference="median", scale="link", at=case["at"])
    assert (abs(found["estimate"] - case["link"]) / case["std_error"]).max() < 0.25
    assert model.smooths["edf"].item() == pytest.approx(case["edf"], abs=0.5)
    row = model.coefficients.iloc[0]
    assert abs(row["estimate"] - case["estimate"][0]) < 0.05 * row["std_error"]
