"""Each family and link on real data, against R. See tests/reference/README.md."""

import numpy as np
import pandas as pd
import pytest

import flexlogit as fl
from tests import samples


def each(kind):
    cases = samples.cases(kind, "families.json")
    return pytest.mark.parametrize("case", cases, ids=lambda case: case["name"])


def fitted(case):
    is_tested = case["family"] in ("binomial", "poisson")
    arguments = samples.case_arguments(case)
    return fl.smooth(**arguments, cov_type="model", dispersion=1 if is_tested else None)


def assert_near(table, expected, errors, tolerance):
    expected, errors = pd.Series(expected), pd.Series(errors)
    assert (abs(table.loc[expected.index, "estimate"] - expected) < tolerance * errors).all()


@each("interior")
def test_maximum(case):
    model = fitted(case)
    assert_near(model.coefficients, case["coef"], case["se"], 0.005)
    assert model.loglik == pytest.approx(case["loglik"], abs=1e-3)
    errors = pd.Series(case.get("se_pearson", case["se"]))
    slack = 0.03 if "phi" in case else 1e-4  # glmmTMB does not take φ to be orthogonal.
    np.testing.assert_allclose(model.coefficients.loc[errors.index, "std_error"], errors, slack)
    for name in case.keys() & {"theta", "phi"}:
        assert model.family_parameters[name] == pytest.approx(case[name], rel=1e-4)
    if "cut_points" in case:
        assert_near(
            model.cut_points.reset_index(), case["cut_points"], case["cut_points_se"], 0.005
        )
        np.testing.assert_allclose(model.cut_points["std_error"], case["cut_points_se"], rtol=1e-4)


@each("interior")
def test_one_cluster_is_the_same_maximum(case):
    model = fl.cluster(**samples.case_arguments(case), k=1)
    assert_near(model.coefficients.loc[0], case["coef"], case["se"], 0.005)
    assert model.loglik == pytest.approx(case["loglik"], abs=1e-3)


@each("boundary")
def test_maximum_on_the_boundary(case):
    model = fitted(case)
    assert_near(model.coefficients, case["coef"], case["se_held"], 0.005)
    assert model.loglik == pytest.approx(case["loglik"], abs=1e-3)
    chances = model.predict()
    assert chances.between(0, 1).all()
    assert np.flatnonzero(abs(chances - 0.5) > 0.5 - 1e-6).tolist() == case["boundary_rows"]
    assert "on the boundary: 2 of the rows" in model.notes[-1]


@each("smooth")
def test_curve(case):
    model = fitted(case)
    assert_near(model.coefficients, case["coef"], case["se"], 0.05)
    errors = pd.Series(case["se"])
    slack = 0.03 if "theta" in case else 0.02  # mgcv's θ is REML's, and ours the maximum's.
    np.testing.assert_allclose(model.coefficients.loc[errors.index, "std_error"], errors, slack)
    assert model.smooths["edf"].iloc[0] == pytest.approx(case["edf"], abs=0.5)
    if "theta" not in case:
        assert model.deviance == pytest.approx(case["deviance"], rel=0.005)
    link = model.predict(scale="link")[:25]
    assert (abs(link - case["eta"]) <= 0.25 * np.array(case["eta_se"])).all()
