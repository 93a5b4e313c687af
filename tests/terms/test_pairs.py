"""Interactions that an estimator finds."""

import numpy as np
import pandas as pd
import pytest

from flexlogit.estimators import SmoothRegressor


@pytest.mark.parametrize("curved", [["z"], ["w"]])
def test_a_straight_column_interacts_as_a_number(curved):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.uniform(-1, 1, (3000, 3)), columns=["x", "z", "w"])
    truth = 2 * data.x * data.z
    model = SmoothRegressor(curved).fit(data, truth + rng.normal(size=3000))
    assert np.std(model.predict(data) - truth) < 0.15
