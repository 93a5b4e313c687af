"""A link other than the logit, with rows far on its wrong side."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import flexlogit as fl


def rows(wrong, count=3_000):
    rng = np.random.default_rng(0)
    x, u = rng.normal(size=(2, count))
    y = 1 * (rng.uniform(size=count) < -np.expm1(-np.exp(2 * x)))
    y[np.argsort(-x)[:wrong]] = 0
    return pd.DataFrame({"y": y, "x": x, "u": u})


def by_hand(y, columns):
    """The estimates, and each row's score and expected weight."""

    def terms(beta):
        rate = np.exp(columns @ beta)
        odds = np.exp(-rate) / -np.expm1(-rate)
        return np.where(y, rate * odds, -rate), rate**2 * odds

    beta = optimize.root(lambda beta: terms(beta)[0] @ columns, np.zeros(columns.shape[1])).x
    return beta, *terms(beta)


@pytest.mark.parametrize("wrong", [0, 3])
@pytest.mark.parametrize("cov_type", [None, "model"])
def test_the_errors_are_the_sandwichs_only_if_the_link_misfits(wrong, cov_type):
    data = rows(wrong)
    columns = np.column_stack([np.ones(len(data)), data.x, data.u])
    beta, scores, weights = by_hand(data.y, columns)
    plain = np.linalg.inv(columns.T * weights @ columns)
    robust = plain @ (columns.T * scores**2 @ columns) @ plain
    assert (robust[1, 1] > 2 * plain[1, 1]) == bool(wrong)
    is_robust = bool(wrong) and cov_type is None
    model = fl.smooth("y ~ x + u", data, link="cloglog", cov_type=cov_type)
    np.testing.assert_allclose(model.coefficients.estimate, beta, atol=1e-6)
    expected = np.sqrt(np.diag(robust if is_robust else plain))
    ratios = model.coefficients.std_error / expected
    assert ratios.min() > 0.9999  # The moderation of such skewed scores is cautious.
    assert ratios.max() < (1.7 if is_robust else 1.0001)
    assert any("wrong side" in each for each in model.notes) == is_robust


def test_a_steps_statistic_is_studentised_by_the_same_residuals():
    data = rows(3)
    test = fl.change_test("y ~ x", data, at="u", link="cloglog", trim=0.1, seed=0)
    columns = np.column_stack([np.ones(len(data)), data.x])
    _, scores, weights = by_hand(data.y, columns)
    steps = data.u.to_numpy()[:, None] > np.quantile(data.u, np.linspace(0.1, 0.9, 2_401))
    weighted = columns.T * weights
    left = steps - columns @ np.linalg.solve(weighted @ columns, weighted @ steps)
    largest = np.max(np.abs(scores @ left) / np.sqrt(scores**2 @ left**2))
    assert largest / 1.7 < test.statistic < largest
