"""Every term and family reaches every verb."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import flexlogit as fl
from tests import samples

every_family = pytest.mark.parametrize(
    ("outcome", "options"), samples.FAMILIES.values(), ids=samples.FAMILIES
)


@every_family
@pytest.mark.parametrize("shape", ["step", "hinge"])
def test_a_threshold_is_the_best_of_the_plain_fits(outcome, options, shape):
    data = samples.outcomes(200).assign(u=lambda d: d.u.round(1))
    model = fl.threshold(f"{outcome} ~ x", data, at="u", shape=shape, **options)

    def loglik(location):
        change = data.u > location if shape == "step" else np.maximum(data.u - location, 0)
        return fl.smooth(f"{outcome} ~ x + c", data.assign(c=change * 1.0), **options).loglik

    assert model.loglik == pytest.approx(loglik(model.location), abs=1e-5)
    assert model.loglik >= max(map(loglik, np.arange(1, 9) / 10)) - 1e-5
    test = fl.change_test(f"{outcome} ~ x", data, at="u", shape=shape, **options)
    assert (test.location, test.p_value) == pytest.approx((model.location, model.p_value))


@every_family
@pytest.mark.parametrize("verb", ["smooth", "threshold", "cluster"])
def test_curves_are_saved_and_agree_with_predict(outcome, options, verb, tmp_path):
    data = samples.outcomes(600).assign(band=lambda d: (4 * d.x).round().clip(-4, 4))
    more = {"smooth": {}, "threshold": {"at": "x"}, "cluster": {"k": 2, "groups": "band"}}[verb]
    fitted = getattr(fl, verb)(f"{outcome} ~ s(u)", data, **options, **more)
    fitted.save(tmp_path / "m.json")
    model, part = fl.load(tmp_path / "m.json"), {"cluster": 1} if verb == "cluster" else {}
    assert model.summary() == fitted.summary()
    rows = pd.DataFrame({"u": [0.2, 0.8], "x": data.x.mean()})
    curve = model.curve("u", scale="response", at=rows.u, **part)
    predicted = fitted.predict(rows, interval=True, **part)
    np.testing.assert_allclose(curve[predicted.columns], predicted, rtol=1e-8, equal_nan=False)


@every_family
def test_explore_finds_the_bend_and_keeps_the_family(outcome, options):
    outcome = outcome.replace("split", "successes")
    result = fl.explore(f"{outcome} ~ x + u", samples.outcomes(3000), **options)
    assert "u" in list(result.findings["term"])
    assert all(f"{name}={value!r}" in result.call for name, value in options.items())


def test_a_step_is_found_beside_a_curve_that_would_hide_it():
    rng = np.random.default_rng(0)
    t = rng.uniform(size=1500)
    u = t + 0.1 * rng.normal(size=t.size)
    data = pd.DataFrame({"t": t, "u": u, "y": rng.normal(2 * np.sin(7 * u) + 0.5 * (t > 0.7), 0.5)})
    model = fl.threshold("y ~ s(u)", data, at="t", shape="step", family="gaussian")
    assert model.location == pytest.approx(0.7, abs=0.01)
    assert model.effects.loc["difference", "estimate"] == pytest.approx(0.5, abs=0.1)
    straight = fl.threshold("y ~ u", data, at="t", shape="step", family="gaussian")
    assert abs(straight.effects.loc["difference", "estimate"] - 0.5) > 0.5


@pytest.mark.parametrize("shared", [False, True])
def test_clusters_have_their_own_curves_or_share_one(shared):
    rng = np.random.default_rng(0)
    u, second = rng.uniform(size=1500), rng.random(1500) < 0.35
    mean = np.where(second, 4 + (np.sin(6 * u) if shared else 2 * u), np.sin(6 * u))
    data = pd.DataFrame({"u": u, "y": rng.normal(mean, 0.4)})
    model = fl.cluster("y ~ s(u)", data, family="gaussian", shared="s(u)" if shared else None)
    assert model.k == 2
    for cluster, rows in enumerate((~second, second)):
        assert np.abs(model.predict(cluster=cluster) - mean)[rows].max() < 0.25
    assert (model.smooths["p_value"] < 1e-6).all()
    assert list(model.smooths["p_nonlinear"] < 0.01) == [True, shared]


@pytest.mark.parametrize("family", ["negative_binomial", "gamma"])
def test_a_mixture_is_the_maximum_of_its_written_out_likelihood(family):
    rng = np.random.default_rng(0)
    x, second = rng.normal(size=600), rng.random(600) < 0.4
    y = rng.gamma(8, np.exp(np.where(second, 4 - 0.5 * x, 2 + 0.5 * x)) / 8)
    y = y if family == "gamma" else rng.poisson(y)
    model = fl.cluster("y ~ x", pd.DataFrame({"x": x, "y": y}), family=family, k=2)

    def loss(point):
        mean, size = np.exp(point[[0, 2], None] + point[[1, 3], None] * x), np.exp(point[4:6, None])
        if family == "gamma":
            density = stats.gamma.pdf(y, size, scale=mean / size)
        else:
            density = stats.nbinom.pmf(y, size, size / (size + mean))
        return -np.log(special.expit([-point[6], point[6]]) @ density).sum()

    best = optimize.minimize(loss, [2, 0.5, 4, -0.5, 2, 2, 0])
    assert model.loglik == pytest.approx(-best.fun, abs=1e-5)
    np.testing.assert_allclose(model.coefficients["estimate"], best.x[:4], atol=1e-4)
    steps = 1e-4 * np.eye(7)
    hessian = [
        [sum(s * t * loss(best.x + s * a + t * b) for s in (1, -1) for t in (1, -1)) for a in steps]
        for b in steps
    ]
    errors = np.sqrt(np.diag(np.linalg.inv(np.array(hessian) / 4e-8)))
    np.testing.assert_allclose(model.coefficients["std_error"], errors[:4], rtol=1e-3)


def test_an_ordinal_outcomes_probabilities_give_its_likelihood():
    data = samples.outcomes()
    model = fl.smooth("grade ~ x + s(u)", data, family="ordinal")
    chances = model.predict(scale="probabilities").to_numpy()
    assert np.log(chances[data.index, data.grade]).sum() == pytest.approx(model.loglik)
    np.testing.assert_allclose(chances @ np.arange(4), model.predict())


def test_an_ordinal_outcome_is_never_put_in_alphabetical_order():
    data, names = samples.outcomes(), ["none", "low", "medium", "high"]
    words = pd.Series(np.take(names, data.grade))
    for column in (words, words.astype("category")):
        with pytest.raises(fl.DataError, match="order of the levels"):
            fl.smooth("grade ~ x", data.assign(grade=column), family="ordinal")
    expected = fl.smooth("grade ~ x", data, family="ordinal").coefficients
    letters = pd.Categorical.from_codes(data.grade, list("ABCD"), ordered=True)
    for column in (pd.Categorical(words, names), letters):
        found = fl.smooth("grade ~ x", data.assign(grade=column), family="ordinal")
        samples.assert_same_table(found.coefficients, expected)
