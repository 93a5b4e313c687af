import math

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import linalg, special

import flexlogit as fl
from flexlogit.inference.rlrt import _costs, _tail
from tests import samples


@pytest.mark.parametrize("case", samples.cases("smooth"), ids=lambda case: case["name"])
def test_reference_cases(case):
    arguments = samples.case_arguments(case)
    model = fl.smooth(**arguments, cov_type="model")
    for term, expected in case["coef"].items():
        assert model.coefficients.loc[term, "estimate"] == pytest.approx(
            expected, abs=0.05 * case["se"][term]
        )
        assert model.coefficients.loc[term, "std_error"] == pytest.approx(
            case["se"][term], rel=0.02
        )
    assert model.smooths["edf"].iloc[0] == pytest.approx(case["edf"], abs=0.5)
    assert model.deviance == pytest.approx(case["deviance"], rel=0.005)
    link = model.predict(arguments["data"][:25], "link", interval=True)
    assert (np.abs(link["estimate"] - case["link"]) <= 0.25 * np.array(case["link_se"])).all()
    np.testing.assert_allclose(link["std_error"], case["link_se"], rtol=0.05)


@pytest.mark.parametrize(
    ("outcome", "family"), [("y", "Binomial"), ("count", "Poisson"), ("level", "Gaussian")]
)
@pytest.mark.parametrize("cov_type", ["model", "HC0", "cluster"])
def test_without_a_smooth_it_is_the_glm(data, outcome, family, cov_type):
    formula, is_grouped = f"{outcome} ~ x * g + u + I(u**2) + site", cov_type == "cluster"
    data["ward"] = data.index // 5
    ours = fl.smooth(
        formula,
        data,
        family=family.lower(),
        offset="o",
        cov_type=cov_type,
        groups="ward" if is_grouped else None,
        dispersion=1 if family == "Poisson" else None,
    )
    theirs = smf.glm(formula, data, family=getattr(sm.families, family)(), offset=data.o).fit(
        tol=1e-14,
        cov_type=cov_type.replace("model", "nonrobust"),
        cov_kwds={"groups": data.ward} if is_grouped else None,
    )
    table = ours.coefficients.rename(lambda name: name.replace("u^2", "u ** 2")).loc[
        theirs.params.index
    ]
    np.testing.assert_allclose(table["estimate"], theirs.params, atol=1e-8, rtol=0)
    np.testing.assert_allclose(table["std_error"], theirs.bse, atol=1e-8, rtol=0)
    assert (ours.loglik, ours.deviance) == pytest.approx((theirs.llf, theirs.deviance), abs=1e-8)


def dense_solution(y, z, u, order, lam):
    """The source's objective, maximised in the reproducing kernel of its Sobolev space."""
    t = (u - u.min()) / np.ptp(u)
    nodes, weights = np.polynomial.legendre.leggauss(order + 1)
    top = np.minimum.outer(t, t)[..., None]
    s = top * (nodes + 1) / 2
    kernel = (
        (((t[:, None, None] - s) * (t[:, None] - s)) ** (order - 1) * top / 2)
        @ weights
        / math.factorial(order - 1) ** 2
    )
    values, vectors = np.linalg.eigh(kernel)
    x = np.column_stack([z, np.vander(t, order), vectors * np.sqrt(np.maximum(values, 0))])
    penalty = np.diag(np.r_[np.zeros(order + 1), np.full(t.size, 2 * t.size * lam**2)])
    b = np.zeros(x.shape[1])
    for _ in range(30):
        p = special.expit(x @ b)
        b += linalg.solve(
            x.T * p * (1 - p) @ x + penalty, x.T @ (y - p) - penalty @ b, assume_a="pos"
        )
    return b[0], x @ b


@pytest.mark.parametrize(("order", "lam"), [(1, 0.02), (2, 0.002), (3, 0.0002)])
def test_all_knots_is_the_exact_maximiser(order, lam):
    data = samples.mixed(250)
    slope, link = dense_solution(
        data.y.to_numpy(), data.x.to_numpy(), data.u.to_numpy(), order, lam
    )
    model = fl.smooth(f"y ~ x + s(u, order={order}, lam={lam}, knots='all')", data)
    assert model.coefficients.loc["x", "estimate"] == pytest.approx(slope, abs=1e-8)
    np.testing.assert_allclose(model.predict(data, "link"), link, atol=1e-6)
    assert model.smooths["lam"].iloc[0] == pytest.approx(lam)


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("waves", [1, 4])
def test_default_basis_stands_in_for_all_knots(order, waves):
    rng = np.random.default_rng(waves)
    u = rng.gamma(3, size=500)
    data = pd.DataFrame({"u": u, "y": rng.binomial(1, special.expit(2 * np.sin(waves * u)))})
    exact, default = (
        fl.smooth(f"y ~ s(u, order={order}{more})", data).predict(data, "link", interval=True)
        for more in (", knots='all'", "")
    )
    assert (np.abs(default["estimate"] - exact["estimate"]) < 0.1 * exact["std_error"]).all()


def test_basis_grows_for_detail_that_it_could_not_see():
    rng = np.random.default_rng(0)
    u = rng.uniform(size=4000)
    truth = np.sin(60 * np.pi * u)
    model = fl.smooth("y ~ s(u)", pd.DataFrame({"u": u, "y": rng.normal(truth)}), family="gaussian")
    assert np.std(model.predict() - truth) < 0.25


def test_basis_does_not_grow_for_a_noisy_stretch():
    rng = np.random.default_rng(9)
    u = rng.normal(size=2000)
    data = pd.DataFrame({"u": u, "y": rng.normal(u, np.exp(u / 2))})
    assert fl.smooth("y ~ s(u)", data, family="gaussian").smooths["knots"].iloc[0] < 40


def test_basis_does_not_grow_for_rounding_error():
    u = np.random.default_rng(0).uniform(size=500)
    model = fl.smooth("y ~ s(u)", pd.DataFrame({"u": u, "y": 2 * u}), family="gaussian")
    assert model.smooths["edf"].iloc[0] == pytest.approx(1, abs=0.01)


def test_aggregated_rows_equal_expanded_ones(data):
    expanded = data.loc[data.index.repeat(data.m)]
    expanded = expanded.assign(y=(expanded.groupby(level=0).cumcount() < expanded.successes) * 1)
    counted = fl.smooth("successes ~ x + s(u)", data, trials="m", dispersion=1)
    single = fl.smooth("y ~ x + s(u)", expanded)
    samples.assert_same_table(counted.coefficients, single.coefficients)
    samples.assert_same_table(counted.smooths, single.smooths, 1e-4)


def test_by_a_factor_fits_each_level_alone(data):
    both = fl.smooth("y ~ s(u, by=g, k=400, lam=0.002)", data.assign(u=data.u.round(1)))
    rows = data.assign(u=data.u.round(1)).query("g == 'b'")
    alone = fl.smooth(
        f"y ~ s(u, knots='all', lam={0.002 * math.sqrt(len(data) / len(rows))})", rows
    )
    np.testing.assert_allclose(both.predict(rows), alone.predict(rows), atol=1e-8)
    assert list(both.smooths.index) == ["s(u):g[a]", "s(u):g[b]", "s(u):g[c]"]


@pytest.mark.parametrize("linear", ["1", "x"])
def test_varying_coefficient(linear):
    rng = np.random.default_rng(0)
    u, x = rng.uniform(size=2000), rng.normal(size=2000)
    data = pd.DataFrame({"u": u, "x": x, "y": rng.normal(x * (1 + np.sin(6 * u)), 0.3)})
    curve = fl.smooth(f"y ~ {linear} + s(u, by=x)", data, family="gaussian").curve()
    np.testing.assert_allclose(curve["estimate"], 1 + np.sin(6 * curve["u"]), atol=0.15)


def test_curves_agree_with_prediction(data):
    model = fl.smooth("y ~ x + g + s(u)", data)
    curve, grid = (
        model.curve("s(u)", reference=0.3, at=[0.3, 0.8]),
        pd.DataFrame({"u": [0.3, 0.8, 0.8 + 1e-6], "x": 0, "g": "a"}),
    )
    link = model.predict(grid, "link")
    assert list(curve.iloc[0, 1:]) == [1, 0, 1, 1, 1, 1]
    assert curve["estimate"][1] == pytest.approx(np.exp(link[1] - link[0]))
    assert (
        curve["band_low"][1]
        < curve["ci_low"][1]
        < curve["estimate"][1]
        < curve["ci_high"][1]
        < curve["band_high"][1]
    )
    assert model.curve(derivative=True, at=[0.8])["estimate"][0] == pytest.approx(
        (link[2] - link[1]) / 1e-6, rel=1e-4
    )
    averaged = model.curve(scale="response", at=[0.8], data=data)["estimate"][0]
    assert averaged == pytest.approx(model.predict(data.assign(u=0.8)).mean())
    typical = pd.DataFrame({"u": [0.8], "x": data.x.mean(), "g": data.g.mode()})
    assert model.curve(scale="response", at=[0.8])["estimate"][0] == pytest.approx(
        model.predict(typical)[0]
    )


def test_extrapolation_is_straight_widening_and_announced(data):
    with pytest.warns(fl.FlexlogitWarning, match="3 of the rows have 'u' beyond"):
        link = fl.smooth("y ~ s(u)", data).predict(
            pd.DataFrame({"u": [1.5, 2, 2.5]}), "link", interval=True
        )
    assert np.diff(link["estimate"], 2)[0] == pytest.approx(0, abs=1e-9)
    assert (np.diff(link["std_error"]) > 0).all()


def test_separation_is_named_and_firth_is_finite(data):
    data["y"] = data.y.mask(data.g == "c", 0)
    model = fl.smooth("y ~ x + g + s(u)", data, firth=False)
    assert list(model.coefficients.index[model.coefficients["std_error"].isna()]) == ["g[T.c]"]
    assert "g[T.c]" in model.notes[0]
    default = fl.smooth("y ~ x + g + s(u)", data)
    assert np.isfinite(default.coefficients).all(axis=None)
    assert "g[T.c]" in default.notes[0] and "Firth" in default.notes[0]
    # With a saturated factor, Firth's estimate adds a half to each cell.
    cells = pd.crosstab(data.g, data.y) + 0.5
    odds = np.log(cells[1] / cells[0])
    assert fl.smooth("y ~ g", data).coefficients.loc["g[T.c]", "estimate"] == pytest.approx(
        odds["c"] - odds["a"], abs=1e-6
    )


def test_an_outlier_fitted_at_one_is_not_separation(data):
    data.loc[0, ["x", "y"]] = 1e7, 1
    assert np.isfinite(fl.smooth("y ~ x", data).coefficients).all(axis=None)


def test_overdispersion_widens_intervals_by_default(data):
    data["count"] = 4 * data["count"]
    default, trusting = (
        fl.smooth("count ~ x + s(u)", data, family="poisson", offset="o", dispersion=each)
        for each in (None, 1)
    )
    ratio = default.coefficients.loc["x", "std_error"] / trusting.coefficients.loc["x", "std_error"]
    assert ratio == pytest.approx(2, rel=0.2)
    assert "over-dispersed" in default.notes[0]


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize(
    "case", ["three values", "mostly zeros", "outlier", "huge units", "saturated", "many columns"]
)
def test_awkward_covariates_give_the_right_curve(case, order):
    rng, n = np.random.default_rng(0), 6000
    t = {
        "three values": rng.integers(3, size=n) / 2,
        "mostly zeros": rng.random(n) * (rng.random(n) > 0.9),
    }.get(case, rng.random(n))
    x = rng.normal(size=(n, 60 if case == "many columns" else 1))
    truth = np.sin(5 * t) + x[:, 0] * (25 if case == "saturated" else 0.5)
    u = {"outlier": np.append(1e6, t[1:]), "huge units": 1e9 * t + 1e12}.get(case, t)
    data = pd.DataFrame(x).add_prefix("x").assign(u=u, y=rng.binomial(1, special.expit(truth)))
    if (case, order) == ("three values", 3):
        with pytest.raises(fl.DataError, match="only 3 distinct values"):
            fl.smooth("y ~ . + s(u, order=3)", data)
        return
    model = fl.smooth(f"y ~ . + s(u, order={order})", data)
    link = model.predict(data[1:], "link", interval=True)
    assert np.mean(np.abs(link["estimate"] - truth[1:]) < 3 * link["std_error"]) > 0.97
    assert model.smooths["p_nonlinear"].iloc[0] < 0.01


def test_rare_events_in_a_million_rows():
    rng = np.random.default_rng(0)
    u = rng.random(1_000_000)
    data = pd.DataFrame({"u": u, "y": rng.random(u.size) < special.expit(np.sin(6 * u) - 6)})
    curve = fl.smooth("y ~ s(u)", data).curve(scale="response")
    truth = special.expit(np.sin(6 * curve["u"]) - 6)
    assert ((curve["band_low"] < truth) & (truth < curve["band_high"])).all()
    assert (curve["band_high"] / curve["band_low"]).median() < 2


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x + I(2*x) + s(u)", "collinear"),
        ("y ~ s(hidden)", "2 distinct"),
        ("y ~ s(g)", "not a number"),
        ("y ~ s(u, k=400, by=site)", "coefficients"),
    ],
)
def test_refusals(data, formula, message):
    with pytest.raises(fl.FlexlogitError, match=message):
        fl.smooth(formula, data)


@pytest.mark.parametrize("tested", [0, 1, 2])
def test_importance_sampling_agrees_with_plain_simulation(tested):
    rng = np.random.default_rng(0)
    ratios = np.exp(np.linspace(-2, 12, 14))[:, None] / np.arange(1, 21) ** 4
    shares = ratios / (1 + ratios)
    costs = _costs(shares)
    evidence = rng.chisquare(1, (300_000, 20)) @ shares.T - costs
    statistics = np.maximum(evidence.max(axis=1), 0) + rng.chisquare(1, (300_000, tested)).sum(
        axis=1
    )
    for level in (0.25, 0.05, 0.002):
        statistic = np.quantile(statistics, 1 - level)
        assert _tail(statistic, tested, shares, costs) == pytest.approx(level, rel=0.2)


def ripple(seed):
    rng = np.random.default_rng([400, seed])
    u = rng.normal(size=400)
    return pd.DataFrame({"u": u, "y": rng.binomial(1, special.expit(2 * u + 1.2 * np.sin(9 * u)))})


def test_a_ripple_that_the_fit_shows_is_not_called_a_line():
    tables = pd.concat(fl.smooth("y ~ s(u)", ripple(seed)).smooths for seed in range(60))
    wiggly = tables[tables["edf"] > 8]
    assert len(wiggly) > 10
    assert (wiggly["p_nonlinear"] < 0.05).mean() > 0.9


def test_a_ripple_that_the_fit_leaves_out_is_said_to_be():
    models = [fl.smooth("y ~ s(u)", ripple(seed)) for seed in range(60)]
    found = [each for each in models if each.smooths.eval("edf < 1.5 and p_nonlinear < 0.05").all()]
    assert found
    assert all("smoothing leaves out" in " ".join(str(each).split()) for each in found)


def test_one_stray_row_in_a_saturated_tail_is_no_ripple():
    p_values = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        u = np.sort(rng.normal(size=400))
        y = rng.binomial(1, special.expit(3 * u))
        y[-8] = 0
        p_values += [*fl.smooth("y ~ s(u)", pd.DataFrame({"u": u, "y": y})).smooths["p_nonlinear"]]
    assert np.median(p_values) > 0.05


def test_a_varying_coefficients_tests_ignore_its_units():
    data = ripple(1).assign(w=np.random.default_rng(0).uniform(0.8, 1.2, 400))
    first, second = (
        fl.smooth("y ~ s(u, by=w)", data.assign(w=data.w * unit)).smooths for unit in (1, 1000)
    )
    np.testing.assert_allclose(
        first["p_nonlinear"], second["p_nonlinear"], rtol=1e-3, equal_nan=False
    )


@pytest.mark.parametrize("rule", ["u > 0.5", "abs(u - 0.5) > 0.2"])
def test_a_perfect_predictor_inside_a_curve_is_separation(rule):
    for seed in range(12):
        model = fl.smooth(f"I({rule}) ~ x + s(u)", samples.mixed(200, seed))
        assert any("Separation" in note and "s(u)" in note for note in model.notes)
    assert "<img" in model.report()


@pytest.mark.parametrize("rule", ["u > 0.5", "abs(u - 0.5) > 0.2"])
def test_a_perfect_predictor_inside_a_curve_is_significant(rule):
    for seed in range(12):
        model = fl.smooth(f"I({rule}) ~ x + s(u)", samples.mixed(200, seed))
        assert model.smooths["p_value"].iloc[0] < 0.001


@pytest.mark.parametrize("options", [{"firth": True}, {"groups": "id"}, {"cov_type": "robust"}])
def test_a_thin_saturated_tail_is_no_curve(options):
    rng = np.random.default_rng(0)
    u = rng.lognormal(0, 1.5, 400)
    data = pd.DataFrame({"u": u, "y": rng.binomial(1, special.expit(u)), "id": np.arange(400) % 40})
    model = fl.smooth("y ~ s(u)", data, **options)
    assert model.smooths["p_value"].iloc[0] < 1e-3
    assert model.smooths["p_nonlinear"].iloc[0] > 0.2
    assert model.predict()[u.argmax()] > 0.999


@pytest.mark.parametrize(
    ("options", "rows"),
    [({"cov_type": "robust"}, 1), ({"groups": "id", "cov_type": "cluster"}, 10)],
)
def test_a_term_that_one_unit_decides_keeps_the_models_error(data, options, rows):
    data = data.assign(id=data.index // 10, alone=1 * (data.index < rows))
    plain = fl.smooth("level ~ alone + s(u)", data, family="gaussian")
    robust = fl.smooth("level ~ alone + s(u)", data, family="gaussian", **options)
    assert robust.coefficients.loc["alone", "std_error"] == pytest.approx(
        plain.coefficients.loc["alone", "std_error"], rel=0.1
    )
    assert "decide 'alone' for" in robust.notes[0]


def test_very_rare_events_are_not_separation():
    data = pd.DataFrame({"y": [1, 0, 1, 0], "x": [0, 0, 1, 1], "w": [20, 3e8, 40, 3e8]})
    slope = fl.smooth("y ~ x", data, freq_weights="w").coefficients.loc["x"]
    assert (slope["estimate"], slope["std_error"]) == pytest.approx(
        (np.log(2), np.sqrt(1 / 20 + 1 / 40)), rel=1e-5
    )
