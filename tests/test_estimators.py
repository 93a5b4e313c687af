import numpy as np
import pytest
from sklearn.compose import make_column_transformer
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


@pytest.mark.parametrize("columns", [["u"], ["u", "x"]])
@pytest.mark.parametrize("kind", ["datetime64[D]", "timedelta64[D]"])
def test_dates_are_refused_by_name(data, columns, kind):
    timed = data.assign(u=np.arange(len(data)).astype(kind))[columns]
    with pytest.raises(fl.DataError, match="dates or durations in 'u'"):
        estimators.SmoothClassifier().fit(timed, data.y)
    with pytest.raises(fl.DataError, match="dates or durations in 'u'"):
        estimators.SmoothRegressor().fit(data[columns], data.level).predict(timed)


def test_estimators_are_the_functions(data):
    x = data[["u", "x"]]
    for estimator, model in (
        (estimators.SmoothClassifier(smooth=["u"]), fl.smooth("y ~ x + s(u)", data)),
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
