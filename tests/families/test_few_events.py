"""Wald tests that would claim more than the likelihood does."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import flexlogit as fl


def two_arms(events, sizes):
    y = np.concatenate([np.arange(n) < k for k, n in zip(events, sizes, strict=True)])
    return pd.DataFrame({"y": 1 * y, "exposed": np.repeat([0, 1], sizes)})


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_no_events_among_a_few_exposed_is_no_sign_of_harm(family):
    data = two_arms([20, 0], [20_000, 5])
    default, plain = (
        fl.smooth("y ~ exposed", data, family=family, cov_type=each) for each in (None, "model")
    )
    assert plain.coefficients.ci_low["exposed"] > 0  # By Firth's penalty alone.
    assert default.coefficients.p_value["exposed"] > 0.3
    assert default.coefficients.estimate.equals(plain.coefficients.estimate)
    assert any("Too few events decide 'exposed'" in each for each in default.notes)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_a_flag_beside_a_separating_covariate_is_not_significant(link):
    x = np.linspace(-3, 3, 400)
    data = pd.DataFrame(
        {"y": 1 * (x > 0), "x": x, "flag": 1 * np.isin(np.arange(400), [5, 20, 40])}
    )
    default, plain = (
        fl.smooth("y ~ x + flag", data, link=link, cov_type=each).coefficients.p_value
        for each in (None, "model")
    )
    assert plain["flag"] < 0.05
    assert default["flag"] > 0.3


def test_one_event_gets_the_likelihood_ratios_p_value():
    data = two_arms([50, 1], [10_000, 1])
    pooled = 51 / 10_001
    ratio = 2 * (50 * np.log(0.005 / pooled) + np.log(1 / pooled))
    found = fl.smooth("y ~ exposed", data, family="poisson", dispersion=1).coefficients
    assert stats.chi2.isf(found.p_value["exposed"], 1) == pytest.approx(ratio, rel=0.02)


@pytest.mark.parametrize(("events", "sizes"), [([100, 2], [1_000, 5]), ([10, 900], [1_000, 1_000])])
def test_ordinary_tables_keep_woolfs_standard_error(events, sizes):
    model = fl.smooth("y ~ exposed", two_arms(events, sizes))
    cells = np.append(events, np.subtract(sizes, events))
    assert model.coefficients.std_error["exposed"] == pytest.approx(np.sqrt((1 / cells).sum()))


@pytest.mark.parametrize("link", ["log", "identity"])
def test_the_row_on_a_bound_cannot_make_noise_significant(link):
    rng = np.random.default_rng(0)
    x, u = rng.normal(size=(2, 2_000))
    u[x > 2.5], u[x < -2.5] = 2.0, -2.0
    data = pd.DataFrame({"y": 1 * (rng.logistic(size=2_000) < 2 * x), "x": x, "u": u})
    default, plain = (
        fl.smooth("y ~ x + u", data, link=link, cov_type=each).coefficients.p_value
        for each in (None, "model")
    )
    assert plain["u"] < 0.05
    assert default["u"] > 0.1
    assert default["x"] < 1e-6
