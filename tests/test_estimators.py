import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import flexlogit as fl
from flexlogit import estimators

ESTIMATORS = [
    getattr(estimators, model + task)()
    for model in ("Cluster", "Smooth", "Threshold")
    for task in ("Classifier", "Regressor")
]


@pytest.mark.filterwarnings("ignore::flexlogit.FlexlogitWarning")
@parametrize_with_checks(ESTIMATORS)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kind", ["datetime64", "timedelta64"])
def test_times_mean_the_same_in_any_unit(data, kind):
    days = data.assign(u=(1_000 * data.u).astype(int).to_numpy().astype(f"{kind}[D]"))[["u", "x"]]
    model = estimators.SmoothClassifier().fit(days.astype({"u": f"{kind}[s]"}), data.y)
    expected = model.predict_proba(days.astype({"u": f"{kind}[s]"}))
    assert np.ptp(expected[:, 1]) > 0.3
    np.testing.assert_allclose(model.predict_proba(days.astype({"u": f"{kind}[ns]"})), expected)


@pytest.fixture(scope="module")
def loans():
    rows = fl.datasets.load("credit").iloc[::3]
    return rows[["home", "job", "records", "income", "seniority", "amount"]], rows["status"]


@pytest.mark.parametrize(
    "estimator",
    [
        estimators.SmoothClassifier(),
        estimators.ThresholdClassifier(at="seniority", breaks=1),
        estimators.ClusterClassifier(k=1),
    ],
)
def test_a_raw_frame_with_gaps_and_new_levels(loans, estimator):
    x, y = loans
    expected = estimator.fit(x, y).predict_proba(x)
    assert estimator.result_.n_rows == len(x) and roc_auc_score(y, expected[:, 1]) > 0.78
    other = clone(estimator).fit(pl.from_pandas(x), pl.from_pandas(y))
    np.testing.assert_allclose(other.predict_proba(pl.from_pandas(x)), expected)
    new = x.head(20).assign(home="houseboat", amount=np.nan)
    assert np.isfinite(estimator.predict_proba(new)).all()


def test_a_wild_value_is_scored_as_the_edge_of_the_data(loans):
    x, y = loans
    model = estimators.SmoothClassifier().fit(x, y)
    far, edge = (model.predict_proba(x.assign(income=each)) for each in (1e12, x.income.max()))
    np.testing.assert_allclose(far, edge)


def test_an_interaction_is_found_and_the_formula_refits():
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.normal(size=(1_500, 4)), columns=list("abcd"))
    y = rng.logistic(size=len(x)) < 2 * (x.a > 0) * (x.b > 0) + x.c - 1
    model = estimators.SmoothClassifier().fit(x, y)
    found = model.result_
    (surface,) = (term for term in found.smooths.index if term.startswith("te("))
    assert "clip(a" in surface and "clip(b" in surface
    again = fl.smooth(found.about.formula, x.assign(**{"(outcome)": y}), shrink=True)
    np.testing.assert_allclose(again.predict(x), found.predict(x))
    np.testing.assert_allclose(model.predict_terms(x).sum(axis=1), model.decision_function(x))


@pytest.mark.parametrize("weighted", [False, True])
def test_thousands_of_levels(weighted):
    rng = np.random.default_rng(0)
    codes = (2_000 * rng.random(8_000) ** 3).astype(int)
    x = pd.DataFrame({"shop": [f"s{each}" for each in codes], "x": rng.normal(size=codes.size)})
    x["shop"], x["flag"] = x.shop.mask(codes == 3), rng.integers(2, size=codes.size)
    y = rng.logistic(size=len(x)) < rng.normal(size=2_000)[codes] + x.x
    weights = rng.uniform(0.5, 1.5, 6_000) if weighted else None
    fits = (
        estimators.SmoothClassifier().fit(own[:6_000], y[:6_000], weights) for own in (x, x[["x"]])
    )
    losses = [log_loss(y[6_000:], m.predict_proba(x[6_000:][m.feature_names_in_])) for m in fits]
    assert losses[0] < losses[1] - 0.02


def test_class_weights_balance_the_classes(loans):
    x, y = loans
    chances = estimators.SmoothClassifier(class_weight="balanced").fit(x, y).predict_proba(x)[:, 1]
    assert pd.Series(chances).groupby(y.to_numpy()).mean().mean() == pytest.approx(0.5, abs=1e-3)


def test_exposure_and_monotone_columns():
    rng = np.random.default_rng(0)
    x, years = pd.DataFrame({"age": rng.uniform(18, 80, 2_000)}), rng.uniform(0, 2, 2_000)
    claims = rng.poisson(years * np.exp(np.abs(x.age - 60) / 30))
    model = estimators.SmoothRegressor(family="poisson", monotone={"age": "decreasing"})
    fitted = model.fit(x, claims, exposure=years).predict(x, exposure=years)
    assert fitted.sum() == pytest.approx(claims.sum(), rel=1e-4)
    assert np.diff(model.predict(x.sort_values("age"))).max() < 1e-9


def test_estimators_are_the_functions(data):
    x = data[["u", "x"]]
    for estimator, model in (
        (estimators.SmoothClassifier(smooth=["u"], shrink=False), fl.smooth("y ~ x + s(u)", data)),
        (estimators.ThresholdClassifier(at="u"), fl.threshold("y ~ x", data, at="u")),
    ):
        np.testing.assert_allclose(
            estimator.fit(x, np.where(data.y, "b", "a")).predict_proba(x)[:, 1], model.predict(data)
        )


def test_the_cluster_estimators_are_the_mixture(data):
    # Single 0/1 rows would give one cluster, and so test only the plain regression.
    data = data.assign(
        unit=data.index // 20 * 2 + data.hidden,
        y=np.random.default_rng(0).binomial(1, data.split / data.m),
    )
    x = data[["u", "x"]]
    model = fl.cluster("y ~ u + x", data, groups="unit")
    classifier = estimators.ClusterClassifier().fit(x, data.y, groups=data.unit)
    assert classifier.result_.k == model.k == 2
    np.testing.assert_allclose(classifier.predict_proba(x)[:, 1], model.predict(data))

    data["level"] = data.o + np.where(data.hidden, 1.5 - data.x, data.x - 1.5)
    model = fl.cluster("level ~ u + x", data, family="gaussian")
    regressor = estimators.ClusterRegressor().fit(x, data.level)
    assert regressor.result_.k == model.k == 2
    np.testing.assert_allclose(regressor.predict(x), model.predict(data))


@pytest.mark.filterwarnings("ignore::flexlogit.FlexlogitWarning")
@pytest.mark.parametrize(
    ("estimator", "grid"),
    [
        (estimators.SmoothRegressor(), {"order": [1, 2]}),
        (estimators.ThresholdRegressor(), {"shape": ["step", "hinge"]}),
        (estimators.ClusterRegressor(), {"k": [1, 2]}),
    ],
)
def test_pipeline_and_grid_search(data, estimator, grid):
    columns = make_column_transformer(
        (StandardScaler(), ["u", "x"]), (OneHotEncoder(sparse_output=False), ["g"])
    )
    pipeline = make_pipeline(columns, estimator)
    search = GridSearchCV(
        pipeline,
        {f"{pipeline.steps[-1][0]}__{name}": values for name, values in grid.items()},
        cv=3,
        error_score="raise",
    )
    assert search.fit(data, data.level).best_score_ > 0.6
    assert search.best_estimator_[-1].dropped_features_ == ["x4"]


def test_a_flag_can_be_monotone(data):
    x = data[["x"]].assign(flag=1 * (data.u > 0.5))
    gaps = []
    for shape in ("increasing", "decreasing"):
        model = estimators.SmoothClassifier(monotone={"flag": shape}).fit(x, data.u > 0.4)
        gaps.append(np.diff(model.decision_function(pd.DataFrame({"x": 0.0, "flag": [0, 1]})))[0])
    assert gaps[0] > 1 and abs(gaps[1]) < 1e-9


def test_codes_are_a_factor_but_a_stray_cell_is_an_error(data):
    tickets = (data.index % 9).astype(str).where(data.index % 4 > 0, "PC 17")
    model = estimators.SmoothClassifier().fit(data[["x"]].assign(ticket=tickets), data.y)
    assert "C(ticket)[PC 17]" in model.result_.coefficients.index
    with pytest.raises(fl.DataError, match="'<5'"):
        model.fit(data[["x"]].assign(dose=data.u.astype(str).mask(data.index == 3, "<5")), data.y)


def test_many_flags_beside_names():
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.integers(2, size=(600, 10))).add_prefix("flag")
    y = rng.logistic(size=600) < 2 * x.flag0 - 1
    x = x.assign(name=[f"n{i}" for i in range(600)], twins=[f"t{i // 4}{y[i]}" for i in range(600)])
    model = estimators.SmoothClassifier().fit(x, y)
    assert model.dropped_features_ == ["name"] and model.score(x, y) > 0.7
