import itertools
import math

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats
from statsmodels.tools.numdiff import approx_hess

import flexlogit as fl
from flexlogit.methods.cluster import selection
from studies import designs
from tests import samples


@pytest.mark.parametrize("case", samples.cases("mixture"), ids=lambda case: case["name"])
def test_reference_cases_from_ten_streams_of_starts(case, monkeypatch):
    direct, k = case["direct"], case.get("k_bic_by_groups", case["k_bic"])
    for stream in range(10):
        monkeypatch.setattr(selection, "STREAM", stream)
        model = fl.cluster(
            **samples.case_arguments(case),
            groups=case.get("groups"),
            k=range(1, case["k_max"] + 1),
            spread=False,
        )
        assert (
            model.selection["loglik"].to_numpy() >= np.array(list(direct["loglik"].values())) - 0.01
        ).all()
        assert list(model.selection["df"]) == list(case["df"].values())
        assert model.k == k
        for cluster, component in enumerate(direct["components"][str(k)]):
            assert model.proportions[cluster] == pytest.approx(component["weight"], abs=0.01)
            found, expected = (
                model.coefficients.loc[cluster],
                np.array(list(component["coef"].values())),
            )
            if (case["name"], cluster) == ("trypanosome_mixture", 1):
                assert np.isfinite(found).all(axis=None)
                assert "Separation in cluster 1" in model.summary()
            else:
                assert (
                    np.abs(found["estimate"] - expected) <= 0.02 + 0.01 * np.abs(expected)
                ).all()


@pytest.mark.parametrize("family", ["binomial", "poisson", "gaussian"])
def test_likelihood_and_errors_against_a_plain_implementation(family):
    rng, person = np.random.default_rng(1), np.arange(450) // 3
    age, (x, v, offset) = rng.normal(size=150), rng.normal(size=(3, 450)) * [[1], [1], [0.2]]
    eta = (
        np.where((rng.random(150) < special.expit(age - 1))[person], 1.5 - 0.5 * x, 0.5 * x - 0.5)
        + 0.3 * v
        + offset
    )
    y = {
        "binomial": rng.binomial(8, special.expit(eta)),
        "poisson": rng.poisson(np.exp(eta)),
        "gaussian": rng.normal(eta),
    }[family]
    data = pd.DataFrame(
        {
            "y": y,
            "x": x,
            "v": v,
            "o": offset,
            "m": 8,
            "person": person,
            "age": age[person],
            "w": rng.integers(1, 3, 450),
        }
    )
    model = fl.cluster(
        "y ~ x", data, k=2, family=family, trials="m" if family == "binomial" else None,
        groups="person", membership="~ age", shared="v", offset="o", freq_weights="w",
    )  # fmt: skip

    def joint(point):
        logs = []
        for c in range(2):
            link = point[2 * c] + point[2 * c + 1] * x + point[4] * v + offset
            if family == "gaussian":
                rows = stats.norm.logpdf(y, link, np.exp(point[7 + c]))
            else:
                rows = (
                    stats.poisson.logpmf(y, np.exp(link))
                    if family == "poisson"
                    else stats.binom.logpmf(y, 8, special.expit(link))
                )
            logs.append(
                np.bincount(person, rows * data.w)
                + special.log_expit((2 * c - 1) * (point[5] + point[6] * age))
            )
        return np.array(logs)

    table = pd.concat([model.coefficients.iloc[[0, 1, 3, 4, 2]], model.membership])
    point = np.append(table["estimate"], np.log(model.sigma) if family == "gaussian" else [])
    assert model.loglik == pytest.approx(special.logsumexp(joint(point), axis=0).sum(), abs=1e-8)
    hessian = approx_hess(point, lambda p: special.logsumexp(joint(p), axis=0).sum())
    np.testing.assert_allclose(
        table["std_error"], np.sqrt(np.diag(np.linalg.inv(-hessian)))[:7], rtol=1e-4
    )
    np.testing.assert_allclose(
        model.posterior, special.softmax(joint(point), axis=0).T[person], atol=1e-9
    )
    np.testing.assert_allclose(model.assign(data).iloc[:, 1:], model.posterior)
    np.testing.assert_allclose(
        model.assign(data.drop(columns="y"))["posterior_1"],
        special.expit(point[5] + point[6] * data.age),
    )
    assert model.selection.loc[2, "bic"] == pytest.approx(
        -2 * model.loglik + point.size * math.log(150)
    )


def test_prediction_averages_the_clusters(data):
    model = fl.cluster("split ~ x", data, trials="m", k=2)
    each = np.column_stack([model.predict(data, cluster=c) for c in range(2)])
    np.testing.assert_allclose(model.predict(data), each @ model.proportions, atol=1e-6)
    origin = model.predict(pd.DataFrame({"x": [0.0]}), "link", interval=True, cluster=1).iloc[0]
    np.testing.assert_allclose(origin, model.coefficients.loc[1, "Intercept"][:4])


def least_loss(data):
    x = np.column_stack([np.ones(len(data)), data.x1])
    y, m = data.y.to_numpy(), data.m.to_numpy()

    def loss(b):
        return m @ np.logaddexp(0, x @ b) - y @ x @ b, (m * special.expit(x @ b) - y) @ x

    return optimize.minimize(loss, np.zeros(2), jac=True, method="BFGS", options={"gtol": 1e-8}).fun


@pytest.mark.parametrize(
    ("design", "n", "k", "seed"),
    [(d, 9, 2, s) for d in ("one", "two") for s in range(4)]
    + [("three", 10, 3, s) for s in range(4)],
)
def test_lgc_equals_enumeration(design, n, k, seed):
    data = designs.generate(design, n, 12, seed)
    subsets = (
        s for size in range(3, n - 3 * (k - 1) + 1) for s in itertools.combinations(range(n), size)
    )
    losses = {rows: least_loss(data.iloc[list(rows)]) for rows in subsets}

    def parts(labels):
        return [tuple(i for i in range(n) if labels[i] == c) for c in range(k)]

    best = min(
        sum(losses.get(rows, np.inf) for rows in parts((0, *rest)))
        for rest in itertools.product(range(k), repeat=n - 1)
    )
    model = fl.cluster("y ~ x1", data, trials="m", criterion="lgc", k=k, lam=1.8, seed=seed)
    assert sum(losses[rows] for rows in parts(list(model.labels))) == pytest.approx(best, abs=1e-4)
    assert model.selection.loc[k, "lgc"] == pytest.approx(
        best + 3 * k * 5 * (math.log(n) ** 1.8 / 1.8 - 1), abs=1e-4
    )


def test_lgc_takes_a_penalty_and_gives_no_errors():
    data = designs.generate("two", 120)
    model = fl.cluster("y ~ x1", data, trials="m", criterion="lgc")
    assert (model.k, model.mixture_k) == (2, 2)
    assert model.coefficients["std_error"].isna().all()
    assert (
        fl.cluster(
            "y ~ x1", data, trials="m", criterion="lgc", penalty=lambda k, n, p: k * n * p * 9
        ).k
        == 1
    )


@pytest.mark.parametrize("criterion", ["bic", "aic", "icl", "bootstrap"])
def test_each_criterion_finds_clear_clusters(criterion):
    data = designs.generate("three, 2 covariates", 300)
    model = fl.cluster("y ~ x1 + x2", data, trials="m", criterion=criterion, draws=39)
    assert model.k == 3
    assert criterion in model.selection
    assert pd.crosstab(model.labels, data.cluster).max(axis=1).sum() > 0.85 * len(data)


def test_a_small_cluster_in_many_rows():
    data = designs.generate("one", 30_000, 20)
    data.loc[:149, "y"] = np.random.default_rng(0).binomial(20, special.expit(-1 - data.x1[:150]))
    model = fl.cluster("y ~ x1", data, trials="m")
    assert model.k == 2
    assert model.proportions[1] == pytest.approx(0.005, abs=0.002)


def test_unidentified_k_is_marked_and_never_chosen():
    data = pd.read_csv(samples.REFERENCE / "data" / "birthwt.csv")
    model = fl.cluster("low ~ smoke", data, criterion="aic", k=[1, 2])
    assert (model.k, list(model.selection["identified"])) == (1, [True, False])
    with pytest.raises(fl.FitError, match="k=2 is not identified"):
        fl.cluster("low ~ smoke", data, k=2)


def test_a_cluster_too_many_is_kept_and_named():
    data = pd.DataFrame({"y": [9, 10, 11] * 10, "m": 20})
    model = fl.cluster("y ~ 1", data, trials="m", k=2)
    assert model.proportions.size == 2
    assert "k = 2 is not identified" in model.notes[0]


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("split ~ x", {"k": 9, "trials": "m"}, "too large for these data"),
        ("split ~ x", {"k": 10**9, "trials": "m"}, "k must be a whole number"),
        ("y ~ x", {"criterion": "lgc"}, "sorts them by outcome"),
        ("y ~ x", {"groups": "g", "membership": "u"}, "constant within 'g'"),
        ("split ~ s(x)", {"criterion": "lgc", "trials": "m"}, "poly"),
    ],
)
def test_refusals(data, formula, options, message):
    with pytest.raises(fl.FlexlogitError, match=message):
        fl.cluster(formula, data[:20], **options)


@pytest.mark.parametrize(("rows", "value", "words"), [(1, 999, "far from"), (340, 0, "spike")])
def test_stray_outcomes_never_pass_for_an_absence_of_clusters(rows, value, words):
    rng = np.random.default_rng(0)
    x, hidden = rng.normal(size=600), rng.integers(3, size=600)
    data = pd.DataFrame(
        {"x": x, "y": rng.normal(np.choose(hidden, [x - 1, 1 - x / 2, 3 + x]), 0.3)}
    )
    assert fl.cluster("y ~ x", data, family="gaussian").k == 3
    data.loc[: rows - 1, "y"] = value
    with pytest.raises(fl.DataError, match=f"is {value} in row 0, .*{words}.*k = 3 without"):
        fl.cluster("y ~ x", data, family="gaussian", spread=False)
    assert fl.cluster("y ~ x", data, family="gaussian").k == 3


def test_a_far_outcome_that_the_regression_explains_is_no_stray(data):
    data.loc[0, "x"] = 500
    model = fl.cluster("y ~ x", data.assign(y=data.x + data.o), family="gaussian")
    assert not any("far from" in note for note in model.notes)


def test_the_bootstrap_takes_no_gaps_in_k(data):
    with pytest.raises(fl.OptionError, match="no gaps"):
        fl.cluster("split ~ x", data, trials="m", k=[1, 3], criterion="bootstrap")


@pytest.mark.parametrize("options", [{}, {"groups": "pair"}])
def test_a_large_shared_factor_has_the_written_out_likelihood(options):
    data = samples.mixed(1500)
    data = data.assign(
        f=(data.index // 50).map("f{:02}".format), pair=data.index // 2 * 2 + data.hidden
    )
    model = fl.cluster("split ~ x", data, trials="m", shared="f", k=2, **options)
    units = data[options["groups"]] if options else data.index
    logs = [
        pd.Series(stats.binom.logpmf(data.split, data.m, model.predict(cluster=c)))
        .groupby(units)
        .sum()
        for c in range(2)
    ]
    expected = special.logsumexp(logs, b=model.proportions[:, None], axis=0).sum()
    assert model.loglik == pytest.approx(expected, abs=1e-5)
    assert model.coefficients.xs("x", level="term")["estimate"].abs().tolist() == pytest.approx(
        [1, 1], abs=0.08
    )
