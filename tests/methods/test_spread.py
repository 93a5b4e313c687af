"""Clusters with continuous variation within them, spikes, omitted terms and trajectories."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, optimize, special, stats
from statsmodels.tools.numdiff import approx_hess

import flexlogit as fl
from flexlogit.families import Family, Outcome
from flexlogit.methods.cluster import selection, unimodal
from studies.spread import generate
from tests import samples

GAUSSIAN = {"family": "gaussian"}


def fitted(*design, seed=0, **more):
    formula, data, options = generate(np.random.default_rng(seed), *design)
    return fl.cluster(formula, data, **options | more), data


def two_lines(n=500, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=n)
    mean = np.where(rng.random(n) < 0.6, 3 + 2 * x, 9 - x)
    return pd.DataFrame({"x": x, "y": rng.normal(mean, 0.4)})


def growth(seed=0, count=120):
    rng, (person, t) = np.random.default_rng(seed), np.divmod(np.arange(6 * count), 6)
    second, own = rng.random(count) < 0.35, rng.normal(size=count)
    mean = own[person] + np.where(second[person], 5 - t, 1 + 0.5 * t)
    return pd.DataFrame(
        {"id": person, "t": t, "second": second[person], "y": rng.normal(mean, 0.7)}
    )


@pytest.mark.parametrize(
    ("outcome", "shape", "spread"),
    [
        ("errors", "t3", "skewed or heavy-tailed errors"),
        ("errors", "lognormal", "skewed or heavy-tailed errors"),
        ("counts", "normal", "over-dispersion"),
        ("20 trials", "normal", "over-dispersion"),
        ("0/1 groups", "normal", "a random intercept"),
        ("growth", "normal", "a random intercept and a random slope in x"),
    ],
)
def test_a_spread_is_no_clusters_and_two_spreads_are_two(outcome, shape, spread, tmp_path):
    assert fitted(outcome, shape, 2_000, spread=False)[0].k > 1
    for k in (1, 2):
        model, data = fitted(outcome, shape, 2_000, 6.0, k)
        assert (model.k, model.spread, model.settled) == (k, spread, True)
        assert spread in " ".join(model.summary().split())
    assert model.predict().mean() == pytest.approx(
        data.y.mean() / (20 if "20" in outcome else 1), abs=0.1, rel=0.05
    )
    model.save(tmp_path / "m.json")
    twin = fl.load(tmp_path / "m.json")
    assert twin.summary() == model.summary()
    samples.assert_same_table(twin.assign(data), model.assign(), 1e-12)


@pytest.mark.parametrize(("outcome", "shape"), [("errors", "uniform"), ("counts", "t3")])
def test_a_spread_of_another_shape_fits_as_clusters_that_are_not_distinct(outcome, shape):
    model, _ = fitted(outcome, shape, 8_000)
    assert model.k == 1 < model.selection["bic"].idxmin()
    assert "not distinct" in model.summary()


def test_evenly_spaced_clusters_are_not_taken_for_one_spread():
    assert fitted("counts", "none", 3_000, 5.0, 4)[0].k == 4


@pytest.mark.parametrize(
    ("missing", "named"), [("parabola", "a curve in x"), ("product", "an interaction of x and v")]
)
@pytest.mark.parametrize("k", [1, 2])
def test_an_omitted_term_is_named_and_makes_no_cluster(missing, named, k):
    model, data = fitted("errors", "normal", 1_500, 6.0, k, missing)
    assert (model.k, model.added) == (k, (named,))
    assert f"lacked {named}" in model.summary()
    assert "x" in model.coefficients.loc[0].index
    assert eval(model.about.call, {"fl": fl, "data": data}).loglik == model.loglik


def test_a_faint_curve_is_not_added():
    model = fl.cluster("gas ~ temperature", fl.datasets.load("heating"), **GAUSSIAN)
    assert (model.k, model.added) == (2, ())


@pytest.mark.parametrize("extras", [(0.0, 0.0, 0.0), (0.3, 0.5, 0.4), (-1.0, -0.7, 0.05)])
def test_the_skewed_t_is_a_density_with_the_stated_mean(extras):
    family, y = Family("skewed_t", "identity", extras=extras), np.sinh(np.linspace(-9, 9, 40_001))

    def rows(eta):
        return family.rows(np.full(y.size, eta), Outcome.of(y))

    density = np.exp(rows(0.7).loglik) / np.sqrt(2 * np.pi)
    assert integrate.trapezoid([density, y * density], y) == pytest.approx([1, 0.7], abs=1e-5)
    low, high, middle = rows(0.7 - 1e-6), rows(0.7 + 1e-6), slice(15_000, 25_000)
    assert np.allclose(
        ((high.loglik - low.loglik) / 2e-6)[middle], rows(0.7).residual[middle], atol=1e-5
    )


def test_a_mixture_of_mixed_models_against_its_written_out_likelihood():
    data = growth()
    model = fl.cluster("y ~ t", data, groups="id", **GAUSSIAN)
    y, t = data.y.to_numpy().reshape(-1, 6), np.arange(6)

    def loglik(p):
        logs = [
            stats.multivariate_normal(
                p[2 * c] + p[2 * c + 1] * t, p[4] ** 2 + p[5 + c] ** 2 * np.eye(6)
            ).logpdf(y)
            for c in range(2)
        ]
        return special.logsumexp(logs, b=[[p[7]], [1 - p[7]]], axis=0).sum()

    point = np.r_[
        model.coefficients.estimate, model.variances.sd, model.sigma, model.proportions[0]
    ]
    assert model.loglik == pytest.approx(loglik(point), abs=1e-6)
    errors = np.sqrt(np.diag(np.linalg.inv(-approx_hess(point, loglik))))
    np.testing.assert_allclose(model.coefficients.std_error, errors[:4], rtol=1e-3)
    assert -optimize.minimize(lambda p: -loglik(p), point).fun < model.loglik + 1e-3

    # Given the first three rows, by the normal's conditional mean.
    means, chances = [], []
    for c in range(2):
        line, covariance = (
            point[2 * c] + point[2 * c + 1] * t,
            point[4] ** 2 + point[5 + c] ** 2 * np.eye(3),
        )
        chances.append(
            model.proportions[c] * stats.multivariate_normal(line[:3], covariance).pdf(y[:, :3])
        )
        means.append(
            line[5] + (y[:, :3] - line[:3]) @ np.linalg.solve(covariance, np.full(3, point[4] ** 2))
        )
    last = data[data.t == 5].drop(columns="y")
    expected = np.average(means, weights=chances, axis=0)
    np.testing.assert_allclose(model.predict(last, given=data[data.t < 3]), expected, atol=1e-6)
    stranger = last[:1].assign(id=-1)
    assert model.predict(stranger, given=data).item() == pytest.approx(
        model.predict(stranger).item()
    )


def test_one_cluster_with_random_slopes_is_the_mixed_model():
    data = pd.read_csv(samples.REFERENCE / "data" / "sleepstudy.csv")
    model = fl.cluster("Reaction ~ Days", data, groups="Subject", **GAUSSIAN)
    assert (model.k, round(model.loglik, 2)) == (1, -875.97)  # lmer, with REML = FALSE.
    np.testing.assert_allclose(model.variances.sd, [23.78, 5.717], rtol=1e-3)


def test_the_unimodal_fit_against_direct_maximisation():
    rng, grid = np.random.default_rng(0), np.linspace(-4, 4, 9)
    ratios = stats.norm.pdf(rng.normal(rng.choice([-2, 2], 200)) - grid[:, None])
    bases, best = [unimodal._uniforms(9, mode) for mode in range(9)], -np.inf
    for columns in (basis.T @ ratios for basis in bases):
        found = optimize.minimize(
            lambda w, c=columns: -np.log(special.softmax(w) @ c).sum(), np.zeros(9)
        )
        best = max(best, -found.fun)
    assert unimodal.best_unimodal(ratios, np.ones(200), [2, 6], best + 1) == pytest.approx(
        best, abs=0.05
    )


@pytest.mark.parametrize("share", [0.02, 0.1, 0.6])
@pytest.mark.parametrize("value", [0.0, 6.0])
def test_a_spike_leaves_the_clusters_as_they_are_without_it(share, value):
    data, count = two_lines(), round(500 * share)
    rest = fl.cluster("y ~ x", data[count:], **GAUSSIAN)
    data.loc[: count - 1, "y"] = value
    model = fl.cluster("y ~ x", data, **GAUSSIAN)
    samples.assert_same_table(model.coefficients, rest.coefficients, 1e-4)
    assert model.labels.isna().equals(data.y == value)
    assert model.predict().mean() == pytest.approx(data.y.mean(), abs=0.1)
    assert f"spike at {value:g}" in model.summary()


@pytest.mark.parametrize("sign", [1, -1])
def test_a_floor_or_ceiling_is_censoring(sign):
    data = two_lines(1_000).assign(y=lambda d: sign * np.maximum(d.y, 4.0))
    model = fl.cluster("y ~ x", data, **GAUSSIAN)
    table = model.coefficients
    assert (np.abs(sign * table.estimate - [3, 2, 9, -1]) < 3 * table.std_error).all()
    np.testing.assert_allclose(model.sigma, 0.4, atol=0.05)
    assert model.predict().mean() == pytest.approx(data.y.mean(), abs=0.03)


def test_a_level_that_one_cluster_lacks_is_marked_alone():
    data = growth().assign(g=lambda d: np.where(d.id % 2, "a", "b"))
    data.loc[data.id.isin(data.id[~data.second].unique()[:2]), "g"] = "rare"
    model = fl.cluster("y ~ t + g", data, groups="id", **GAUSSIAN)
    assert list(model.coefficients.index[model.coefficients.estimate.isna()]) == [(1, "g[T.rare]")]
    assert "no rows from which to estimate 'g[T.rare]'" in model.notes[-1]
    rare, usual = model.predict({"t": [0, 0], "g": ["rare", "a"]}, cluster=1)
    assert rare - usual == pytest.approx(model.coefficients.estimate[0, "g[T.rare]"])


def test_a_cluster_is_not_silently_used_beyond_its_rows():
    data = growth().query("not second or t < 3")
    model = fl.cluster("y ~ t", data, groups="id", **GAUSSIAN)
    with pytest.warns(fl.FlexlogitWarning, match="Cluster 1 has rows only where 't' is 0 to 2"):
        model.predict({"t": 5})
    drawn = [line.get_xdata() for line in model.plot().lines if len(line.get_xdata()) == 100]
    assert [each.max() for each in drawn] == [5, 2]


def test_people_are_labelled_and_clusters_compared():
    data = growth().assign(kind=lambda d: np.where(d.second, "b", "a"))
    model = fl.cluster("y ~ t", data, groups="id", **GAUSSIAN)
    people = model.assign(by_group=True)
    assert people.cluster.tolist() == data.groupby("id").second.first().astype(int).tolist()
    np.testing.assert_allclose(model.compare("kind", data).estimate["b"], [0, 1], atol=1e-3)
    with pytest.raises(fl.DataError, match="'t' must be constant"):
        model.compare("t", data)


def test_comparing_undoes_the_blur_of_uncertain_labels():
    rng = np.random.default_rng(0)
    second = rng.random(20_000) < 0.4
    data = pd.DataFrame({"y": rng.normal(2.5 * second), "trait": rng.normal(1.0 * second)})
    model = fl.cluster("y ~ 1", data, k=2, **GAUSSIAN)
    assert np.ptp(data.trait.groupby(model.labels).mean()) < 0.85
    assert np.ptp(model.compare("trait", data).estimate) == pytest.approx(1, abs=0.06)


def test_the_seed_changes_nothing_and_the_diagnostic_tells_of_other_starts(monkeypatch):
    data = pd.read_csv(samples.REFERENCE / "data" / "quine.csv")

    def fit(k, **more):
        return fl.cluster("days ~ ethnicity + sex + age", data, family="poisson", k=k, **more)

    assert fit(4, seed=1).loglik == fit(4, seed=2).loglik
    found = []
    for stream in range(2):
        monkeypatch.setattr(selection, "STREAM", stream)
        found.append([fit(2), fit(7)])
    easy, hard = zip(*found, strict=True)
    assert all(each.settled for each in easy)
    assert np.ptp([each.loglik for each in easy]) < 0.01
    assert not any(each.settled for each in hard)
    assert "The search is not settled" in hard[0].summary()


def test_a_small_share_is_not_shown_as_none():
    data = two_lines(20_000).assign(y=lambda d: d.x + np.random.default_rng(1).normal(size=len(d)))
    data.loc[:59, "y"] += 30
    assert "99.7% and 0.3%" in fl.cluster("y ~ x", data, k=2, **GAUSSIAN).summary()


def test_a_curve_that_is_flat_does_not_hide_distinct_clusters():
    rng, person = np.random.default_rng(0), np.arange(1200) // 20
    data = pd.DataFrame(rng.uniform(-1, 1, (1200, 2)), columns=["x", "u"]).assign(id=person)
    data["y"] = rng.binomial(1, 0.45 + 0.15 * data.x + 0.225 * (-1.0) ** person)
    found = [
        fl.cluster(formula, data, k=[1, 2], groups="id", link="log").k
        for formula in ("y ~ x", "y ~ x + s(u)")
    ]
    assert found == [2, 2]


@pytest.mark.parametrize("unit", [1e-4, 1.0, 1e5])
def test_a_level_that_is_all_censored_gets_firths_estimate(unit):
    rng = np.random.default_rng(0)
    x, is_odd = rng.normal(size=300), np.arange(300) < 8
    y = np.maximum(0.5 + x + rng.normal(size=300), 0) * ~is_odd
    data = pd.DataFrame({"x": x, "odd": 1.0 * is_odd, "y": unit * y})
    model = fl.cluster("y ~ x + odd", data, family="gaussian")
    intercept, slope, found = model.coefficients["estimate"] / unit

    def tobit(intercept, slope, sigma):
        seen = stats.norm.logpdf(y, intercept + slope * x, sigma)
        return np.where(y > 0, seen, stats.norm.logcdf(0, intercept + slope * x, sigma))[8:].sum()

    sigma = optimize.fminbound(lambda each: -tobit(intercept, slope, each), 0.5, 2)
    grid = np.linspace(-6, 0, 6001)
    z = -(intercept + slope * x[is_odd] + grid[:, None]) / sigma
    ratio = stats.norm.pdf(z) / stats.norm.cdf(z)
    heights = stats.norm.logcdf(z).sum(axis=1) + np.log((ratio * (ratio + z)).sum(axis=1)) / 2
    assert found == pytest.approx(grid[heights.argmax()], abs=0.002)
    plain = fl.cluster("y ~ x + odd", data, family="gaussian", firth=False)
    assert plain.coefficients["estimate"].iloc[-1] == -np.inf
