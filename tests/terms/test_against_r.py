"""mgcv's surfaces and cyclic curves, and scam's monotone ones, on real data."""

import json

import numpy as np
import pandas as pd
import pytest

import flexlogit as fl
from tests.samples import REFERENCE


@pytest.mark.parametrize(
    "case", json.loads((REFERENCE / "terms.json").read_text()), ids=lambda case: case["formula"]
)
def test_within_one_standard_error(case):
    data = pd.read_csv(REFERENCE / "data" / f"{case['data']}.csv")
    model = fl.smooth(case["formula"], data, family=case["family"])
    gaps = np.abs(model.predict(scale="link") - case["link"]) / case["std_error"]
    assert gaps.quantile(0.95) < 1
