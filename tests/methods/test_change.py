import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import flexlogit as fl
from flexlogit.methods.change.bridge import Bridge, bridge_times
from tests import samples

SHAPES = ["step", "segmented", "hinge", "plateau", "step_slope"]


@pytest.mark.parametrize("case", samples.cases("threshold"), ids=lambda case: case["name"])
def test_reference_cases(case):
    arguments = samples.case_arguments(case) | {"at": case["at"]}
    model, expected = (
        fl.threshold(**arguments, shape=case["shape"], trim=0.1, breaks=1),
        case.get("refined", case),
    )
    assert model.location == pytest.approx(expected["location"], abs=1e-4)
    assert (model.loglik, model.loglik_null) == pytest.approx(
        (expected["loglik"], case["loglik_null"]), abs=1e-5
    )
    np.testing.assert_allclose(
        model.coefficients["estimate"], list(expected["coef"].values()), rtol=1e-4
    )
    assert model.interval[0] <= model.location < model.interval[1]
    if "sup_u" in case:
        test = fl.change_test(**arguments, method="multiplier")
        assert (test.statistic, test.location) == pytest.approx(
            (case["sup_u"], case["sup_u_location"]), abs=1e-5
        )
        assert len(test.process) == case["n_candidates"]
        assert test.p_value > 0
        assert test.p_value == pytest.approx(case["p_values"]["sup_u_gaussian"], rel=0.3, abs=1e-3)


def plain_fit(x, y, family, offset):
    if family == "gaussian":
        errors = y - offset - x @ np.linalg.lstsq(x, y - offset)[0]
        return stats.norm.logpdf(errors, scale=np.sqrt(np.mean(errors**2))).sum()

    def loglik(b):
        eta = x @ b + offset
        return (
            y @ eta
            - (
                np.logaddexp(0, eta)
                if family == "binomial"
                else np.exp(np.minimum(eta, 99)) + special.gammaln(y + 1)
            ).sum()
        )

    b = np.zeros(x.shape[1])
    for _ in range(80):
        mean = special.expit(x @ b + offset) if family == "binomial" else np.exp(x @ b + offset)
        weight = mean * (1 - mean) if family == "binomial" else mean
        step = np.linalg.lstsq(x.T * weight @ x, x.T @ (y - mean), rcond=1e-14)[0]
        if step @ x.T @ (y - mean) < 1e-9:
            break
        while loglik(b + step) < loglik(b) - 1e-12:
            step /= 2
        b += step
    return loglik(b)


def brute_force(data, shape, family, adjusted):
    z = data.z.to_numpy()

    def at(c):
        hinge = np.maximum(z - c, 0)
        own = {
            "step": [z > c],
            "segmented": [z, hinge],
            "hinge": [hinge],
            "plateau": [np.minimum(z - c, 0)],
            "step_slope": [z, z > c, hinge],
        }
        x = np.column_stack([np.ones(z.size), *own[shape], *[data.x] * adjusted])
        return plain_fit(x, data.y.to_numpy(), family, data.o.to_numpy() * adjusted)

    candidates = [c for c in np.unique(z) if 0.1 - 1e-9 <= np.mean(z <= c) <= 0.9 + 1e-9]
    best = max(map(at, candidates))
    if "step" not in shape:
        for gap in itertools.pairwise(candidates):
            best = max(
                best,
                -optimize.minimize_scalar(
                    lambda c: -at(c), bounds=gap, method="bounded", options={"xatol": 1e-4}
                ).fun,
            )
    return best, at


def random_problem(seed, shape, family, n):
    rng = np.random.default_rng([seed, SHAPES.index(shape)])
    z, x = np.round(rng.gamma(4, size=n) * rng.choice([1, 4])), rng.normal(size=n)
    eta = 0.5 * x + rng.choice([0, 1.5]) * np.sin(3 * z / z.std())
    y = {
        "binomial": rng.binomial(1, special.expit(eta)),
        "poisson": rng.poisson(np.exp(eta)),
        "gaussian": rng.normal(eta),
    }
    return pd.DataFrame({"z": z, "x": x, "y": y[family], "o": rng.normal(scale=0.2, size=n)})


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("family", ["binomial", "poisson", "gaussian"])
def test_location_is_the_global_maximum(shape, family):
    for seed in range(6):
        data, adjusted = random_problem(seed, shape, family, 30 + 25 * seed), seed % 2
        model = fl.threshold(
            "y ~ x" if adjusted else "y ~ 1",
            data,
            at="z",
            shape=shape,
            family=family,
            offset="o" if adjusted else None,
            draws=99,
            trim=0.1,
            breaks=1,
        )
        best, at = brute_force(data, shape, family, adjusted)
        assert model.loglik == pytest.approx(best, abs=1e-4)
        assert at(model.location) == pytest.approx(model.loglik, abs=1e-4)
        for location, loglik in model.profile.to_numpy()[::25]:
            assert loglik == pytest.approx(at(location), abs=0.1 + 0.05 * (best - loglik))


@pytest.mark.parametrize("shape", SHAPES)
def test_effects_and_prediction_agree(data, shape):
    model = fl.threshold("y ~ x", data, at="u", shape=shape, breaks=1)
    link = model.predict(
        pd.DataFrame({"u": model.location + np.array([-1, 0, 1, 2]), "x": data.x.mean()}), "link"
    )
    below, above = (link[1], link[2]) if shape == "step" else (link[1] - link[0], link[3] - link[2])
    np.testing.assert_allclose(model.effects["estimate"], [below, above, above - below], atol=1e-9)
    assert model.p_value == fl.change_test("y ~ x", data, at="u", shape=shape).p_value
    assert stats.bernoulli.logpmf(data.y, model.predict(data)).sum() == pytest.approx(model.loglik)
    np.testing.assert_allclose(
        model.single_line, fl.smooth("y ~ x + u", data).coefficients.loc["u"], rtol=1e-6
    )


@pytest.mark.parametrize("ties", ["none", "few values", "heaped"])
def test_recursion_agrees_with_the_bootstrap(ties):
    rng = np.random.default_rng(0)
    z = rng.random(1500)
    z = {
        "none": z,
        "few values": np.round(8 * z),
        "heaped": np.where(rng.random(1500) < 0.5, np.round(z, 1), z),
    }[ties]
    data = pd.DataFrame({"z": z, "y": rng.normal(size=1500) + 0.12 * (z > np.median(z))})
    simulated = fl.change_test(
        "y ~ 1", data, at="z", family="gaussian", method="multiplier", draws=60_000
    )
    computed = fl.change_test("y ~ 1", data, at="z", family="gaussian", method="asymptotic")
    assert computed.p_value == pytest.approx(
        simulated.p_value, abs=4 * np.sqrt(simulated.p_value / 60_000)
    )
    np.testing.assert_allclose(computed.critical_values, simulated.critical_values, atol=0.04)


def test_recursion_on_two_points_is_the_bivariate_normal():
    bridge, correlation = (
        Bridge.on(bridge_times(np.array([0.3, 0.6]))),
        np.sqrt(0.3 * 0.4 / (0.6 * 0.7)),
    )
    inside = stats.multivariate_normal(cov=[[1, correlation], [correlation, 1]]).cdf(
        [2, 2], lower_limit=[-2, -2]
    )
    assert bridge.escape(2.0) == pytest.approx(1 - inside, rel=1e-3)
    assert bridge.escape(12.0) == pytest.approx(4 * stats.norm.sf(12), rel=1e-3, abs=0)


@pytest.mark.parametrize("seed", range(5))
def test_exact_p_value_equals_enumeration(seed):
    rng = np.random.default_rng(seed)
    z, events = np.sort(rng.integers(9, size=14)), 3 + 2 * seed
    every = (
        np.array(
            [np.isin(np.arange(14), chosen) for chosen in itertools.combinations(range(14), events)]
        )
        * 1
    )
    cuts = np.array([c for c in range(2, 13) if z[c - 1] != z[c]])
    left = every.cumsum(axis=1)[:, cuts - 1]
    ratios = stats.binom.logpmf(left, cuts, left / cuts) - np.log(special.comb(cuts, left))
    right, rest = events - left, 14 - cuts
    ratios = (
        ratios + stats.binom.logpmf(right, rest, right / rest) - np.log(special.comb(rest, right))
    ).max(axis=1)
    for chosen in rng.integers(len(every), size=4):
        test = fl.change_test("y ~ 1", pd.DataFrame({"z": z, "y": every[chosen]}), at="z")
        assert test.method == "exact"
        assert test.p_value == pytest.approx(np.mean(ratios >= ratios[chosen] - 1e-9), rel=1e-9)


def test_permutation_p_value_equals_enumeration():
    y = np.array([0.1, -0.4, 0.5, 1.9, 0.8, 1.4, 2.2])
    errors, shares = np.array(list(itertools.permutations(y - y.mean()))), np.arange(1, 7) / 7
    squares = (errors**2).cumsum(axis=1)
    maxima = (
        errors.cumsum(axis=1)[:, :-1] ** 2
        / ((1 - shares) ** 2 * squares[:, :-1] + shares**2 * (squares[:, -1:] - squares[:, :-1]))
    ).max(axis=1)
    test = fl.change_test("y ~ 1", pd.DataFrame({"y": y, "z": range(7)}), at="z", family="gaussian")
    assert test.statistic**2 == pytest.approx(maxima[0])
    assert test.p_value == pytest.approx(np.mean(maxima >= maxima[0] - 1e-9), rel=0.2)


def test_sampling_stops_once_the_answer_is_clear(data):
    test = fl.change_test("o ~ 1", data, at="x", family="gaussian")
    assert test.p_value > 0.1
    assert 0 < test.calibration.draws < 3000


def test_dates_come_back_as_dates():
    nile = fl.datasets.load("nile")
    nile["day"] = pd.to_datetime(nile.year.astype(str) + "-07-01")
    model = fl.threshold("flow ~ 1", nile, at="day", shape="step", family="gaussian")
    assert model.location == pd.Timestamp("1898-07-01")
    assert model.interval[0] < model.location < model.interval[1]
    assert model.profile["location"].dtype.kind == "M"
    assert model.predict(nile[27:29]).round().tolist() == [1098, 850]


def test_a_side_with_no_events(data):
    data["y"] *= data.u > 0.5
    default = fl.threshold("y ~ x", data, at="u", shape="step")
    assert np.isfinite(default.effects).all(axis=None)
    assert default.effects.loc["difference", "ci_low"] > 0
    model = fl.threshold("y ~ x", data, at="u", shape="step", firth=False)
    assert model.location == default.location
    assert model.p_value < 0.001
    assert model.location == pytest.approx(0.5, abs=0.03)
    assert list(np.isfinite(model.effects["estimate"])) == [False, True, False]
    assert any("Separation" in note for note in model.notes)


@pytest.mark.parametrize(("place", "is_beyond"), [(0.85, True), (0.15, True), (0.5, False)])
def test_a_step_beyond_the_trimmed_range_is_flagged(data, place, is_beyond):
    stepped = data.assign(o=data.o + 9 * (data.u > place))
    model = fl.threshold(
        "o ~ 1", stepped, at="u", shape="step", family="gaussian", trim=0.2, breaks=1
    )
    assert model.on_edge == is_beyond
    assert any("location is on the edge" in note for note in model.notes) == is_beyond


def test_a_kink_on_the_edge_is_flagged(data):
    assert fl.threshold(
        "I(exp(30*u)) ~ 1", data, at="u", family="gaussian", trim=0.1, breaks=1
    ).on_edge


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ 1", {"at": "lopsided", "trim": 0.1}, "No candidate is left"),
        ("y ~ 1", {"at": "one"}, "is constant"),
        ("y ~ 1", {"at": "g"}, "holds text"),
        ("one ~ 1", {"at": "u"}, "never varies"),
        ("y ~ x", {"at": "u", "method": "multiplier"}, "published test"),
        ("y ~ C(w)", {"at": "w"}, "already fit"),
    ],
)
def test_refusals(data, formula, options, message):
    with pytest.raises(fl.FlexlogitError, match=message):
        fl.change_test(formula, data.assign(one=1, lopsided=data.u > 0.97), **options)


def test_power_against_simulation():
    y = np.random.default_rng(0).normal(size=(4000, 1000)) + 0.2 * (np.arange(1000) >= 600)
    cuts = np.arange(100, 901)
    process = (y - y.mean(axis=1, keepdims=True)).cumsum(axis=1)[:, cuts - 1] / np.sqrt(
        cuts * (1 - cuts / 1000)
    )
    critical = Bridge.on(bridge_times(cuts / 1000)).critical(0.05)
    assert fl.change_power(0.2, 1000, fraction=0.6) == pytest.approx(
        np.mean(np.abs(process).max(axis=1) > critical), abs=0.025
    )
    assert fl.change_power(0, 1000) == pytest.approx(0.05, abs=1e-4)
    n = fl.change_power(0.3, power=0.8)
    assert fl.change_power(0.3, n - 1) < 0.8 <= fl.change_power(0.3, n)


def test_effects_on_a_little_noise_are_sane_and_agree_with_their_intervals():
    significant = 0
    for seed in range(40):
        data = pd.DataFrame({"z": range(20), "y": np.random.default_rng(seed).normal(size=20)})
        sides = fl.threshold("y ~ z", data, at="z", family="gaussian", draws=99).effects[:2]
        assert sides["std_error"].between(0.01, 5).all()
        excludes_zero = sides["ci_low"] * sides["ci_high"] > 0
        assert ((sides["p_value"] < 0.05) == excludes_zero).all()
        assert sides[["p_value", "ci_low", "ci_high"]].notna().all(axis=None)
        significant += excludes_zero.sum()
    assert significant, "no interval excluded zero, so only one side of the rule was tried"
