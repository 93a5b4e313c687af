"""Every reported figure is the model's own prediction on raw columns."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import flexlogit as fl


@pytest.mark.parametrize("terms", ["x * u", "g * u", "log(u + 1)", "poly(u, 2)", "s(u, by=x)"])
@pytest.mark.parametrize("shape", ["segmented", "hinge"])
def test_a_thresholds_slopes_are_at_typical_values(data, terms, shape):
    data["x"] += 50
    model = fl.threshold(f"level ~ {terms}", data, at="u", shape=shape, family="gaussian", breaks=1)
    u = model.location + 1e-6 * np.array([-1, 0, 1])
    predicted = model.predict(pd.DataFrame({"u": u, "x": data.x.mean(), "g": data.g.mode()[0]}))
    np.testing.assert_allclose(model.effects["estimate"][:2], np.diff(predicted) / 1e-6, atol=1e-3)
    is_held = "typical values" in " ".join(model.summary().split())
    assert is_held == (terms not in ("log(u + 1)", "poly(u, 2)"))


@pytest.mark.parametrize("terms", ["x + x:u + s(u)", "s(u) + I(u^2):g", "log(u) + s(sqrt(u))"])
def test_a_curve_moves_every_term_that_reads_its_column(data, terms):
    data["x"] += 5
    model = fl.smooth(f"y ~ {terms}", data, freq_weights="w")
    u = np.array([0.1, 0.9])
    typical = model.typical.loc[[0, 0]].assign(u=u)
    np.testing.assert_allclose(
        model.curve(scale="response", at=u)["estimate"], model.predict(typical)
    )
    averages = [np.average(model.predict(data.assign(u=each)), weights=data.w) for each in u]
    np.testing.assert_allclose(model.curve(scale="response", at=u, data=data)["estimate"], averages)


def test_typical_values_count_frequency_weights(data):
    data["w"] = np.where(data.g == "c", 9, 1) * (1 + (data.x > 0))
    typical = fl.smooth("y ~ I(x^2) + g", data, freq_weights="w").typical.iloc[0]
    assert (typical["x"], typical["g"]) == (pytest.approx(np.average(data.x, weights=data.w)), "c")


def test_a_quadratic_is_plotted_as_one(data):
    model, ax = fl.cluster("split ~ x + x^2", data, trials="m", k=2), Figure().subplots()
    model.plot(ax=ax)
    for cluster, line in enumerate(ax.lines[:2]):
        x, y = line.get_xydata().T
        np.testing.assert_allclose(y, model.predict(pd.DataFrame({"x": x}), cluster=cluster))


@pytest.mark.parametrize("shape", ["step", "segmented", "step_slope"])
def test_a_change_is_claimed_only_if_the_search_finds_one(data, shape):
    for seed in range(8):
        data["noise"] = np.random.default_rng([1, seed]).normal(size=len(data))
        model = fl.threshold("y ~ x", data, at="noise", shape=shape)
        row = model.effects.loc["difference"]
        assert row["p_value"] >= model.p_value
        assert (row["ci_low"] <= 0 <= row["ci_high"]) == (row["p_value"] >= 0.05)
