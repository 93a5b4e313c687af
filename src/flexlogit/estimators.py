"""The three models as scikit-learn estimators. They need the extra `sklearn`.

`X` is numeric. Columns are named as in the frame, or x0, x1, ... for an array. The fitted
flexlogit result, with its tables and plots, is `result_`. Whole numbers in `sample_weight` are
repeats, as scikit-learn expects, and any others are `weights`.
"""

import datetime
from collections.abc import Sequence
from dataclasses import field, fields, make_dataclass
from typing import Any, ClassVar, Self

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from scipy import special

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils.multiclass import check_classification_targets, type_of_target
    from sklearn.utils.validation import check_array, check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        'flexlogit.estimators needs the extra sklearn: pip install "scikit-learn>=1.7"'
    ) from error

from flexlogit import api
from flexlogit.design.syntax import quote
from flexlogit.errors import DataError, OptionError, quoted, suggestion
from flexlogit.options import ClusterOptions, Options, SmoothOptions, ThresholdOptions
from flexlogit.results.model import Model

_OUTCOME, _WEIGHTS, _GROUPS = "(outcome)", "(weight)", "(group)"
_FEWEST_CURVED_VALUES = 10

Column = int | str


def _timed_columns(x: Any) -> list[str]:
    if isinstance(x, pd.DataFrame):
        dtypes = [getattr(dtype, "categories", np.empty(0)).dtype for dtype in x.dtypes]
        kinds = zip(x.columns, x.dtypes, dtypes, strict=True)
        return [str(name) for name, own, levels in kinds if {own.kind, levels.kind} & {"m", "M"}]
    if isinstance(frame := nw.from_native(x, pass_through=True, eager_only=True), nw.DataFrame):
        return [name for name, dtype in frame.schema.items() if dtype.is_temporal()]
    # Lists and arrays of objects have no type of their own, so the first row must tell.
    first = x[0] if isinstance(x, np.ndarray | list | tuple) and np.ndim(x) == 2 and len(x) else ()
    timed = np.datetime64 | np.timedelta64 | datetime.date | datetime.timedelta
    return [f"x{place}" for place, cell in enumerate(first) if isinstance(cell, timed)]


class _Estimator(BaseEstimator):
    _passed: ClassVar[tuple[str, ...]]  # The parameters that are the verb's own options.

    def _validated(self, x: Any, **checks: Any) -> Any:
        """scikit-learn would count time in ticks, whose length differs from table to table."""
        if timed := _timed_columns(x):
            raise DataError(
                f"X has dates or durations in {quoted(timed)}. Turn them into numbers such as days."
            )
        return validate_data(self, x, dtype=np.float64, **checks)

    def _fit(self, x: np.ndarray, y: np.ndarray, sample_weight: Any, groups: Any) -> Self:
        table = self._table(x).assign(**{_OUTCOME: y})
        options = {name: getattr(self, name) for name in self._passed}
        options["seed"] = getattr(self, "random_state", None) or 0
        extras = [("freq_weights", _WEIGHTS, sample_weight), ("groups", _GROUPS, groups)]
        for option, name, values in extras:
            if values is not None:
                values = check_array(values, ensure_2d=False, dtype=None, input_name=option)
                if values.shape != y.shape:
                    raise DataError(f"{option} must have one value for each row of X.")
                table[name], options[option] = values, name
        if sample_weight is not None:
            if not np.any(table[_WEIGHTS]):
                raise DataError("Every sample weight is zero.")
            table = table[table[_WEIGHTS] != 0]
            if (table[_WEIGHTS] % 1).any():
                options["weights"] = options.pop("freq_weights")
        if table[_OUTCOME].nunique() < 2:
            raise DataError("y has only one class or value, so there is nothing to model.")
        self.result_ = self._analyse(table, self._independent(table), options)
        return self

    def _analyse(self, table: pd.DataFrame, columns: list[str], options: dict[str, Any]) -> Model:
        raise NotImplementedError

    def _table(self, x: np.ndarray) -> pd.DataFrame:
        names = getattr(self, "feature_names_in_", [f"x{place}" for place in range(x.shape[1])])
        return pd.DataFrame(x, columns=list(names), copy=False)

    def _independent(self, table: pd.DataFrame) -> list[str]:
        """Pipelines hand on constant and redundant columns, such as a full one-hot coding."""
        features = table.iloc[:, : self.n_features_in_]
        centred = features.to_numpy() - features.to_numpy()[0]
        centred -= centred.mean(axis=0)
        rest = centred.T @ centred
        sizes, kept = np.diag(rest).copy(), []
        for place, name in enumerate(features.columns):
            if rest[place, place] > 1e-9 * sizes[place]:
                kept.append(name)
                rest = rest - np.outer(rest[place], rest[place]) / rest[place, place]
        self.dropped_features_ = [name for name in features.columns if name not in kept]
        return kept

    def _named(self, table: pd.DataFrame, column: Column) -> str:
        names = list(table.columns[: self.n_features_in_])
        if isinstance(column, int | np.integer) and -len(names) <= column < len(names):
            return names[column]
        if column not in names:
            raise OptionError(f"X has no column {column!r}. {suggestion(str(column), names)}")
        return str(column)

    def _predicted(self, x: Any, scale: str) -> np.ndarray:
        check_is_fitted(self)
        table = self._table(self._validated(x, reset=False))
        return self.result_.predict(table, scale=scale).to_numpy(copy=True)


class _Classifier(ClassifierMixin, _Estimator):
    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        x, y = self._validated(X, y=y, ensure_min_samples=2)
        check_classification_targets(y)
        if type_of_target(y) != "binary":
            raise DataError("Only binary classification is supported. y has more than two classes.")
        self.classes_, codes = np.unique(y, return_inverse=True)
        return self._fit(x, codes, sample_weight, groups)

    def decision_function(self, X: Any) -> np.ndarray:
        """The log odds of the second class."""
        check_is_fitted(self)
        if self.result_.family.link_name == "logit":
            return self._predicted(X, "link")
        return special.logit(np.clip(self._predicted(X, "response"), 1e-300, 1 - 1e-16))

    def predict_proba(self, X: Any) -> np.ndarray:
        second = self._predicted(X, "response")
        return np.column_stack([1 - second, second])

    def predict(self, X: Any) -> np.ndarray:
        is_second = self.decision_function(X) > 0
        return self.classes_[is_second.astype(int)]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags


class _Regressor(RegressorMixin, _Estimator):
    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        x, y = self._validated(X, y=y, y_numeric=True, ensure_min_samples=2)
        return self._fit(x, y, sample_weight, groups)

    def predict(self, X: Any) -> np.ndarray:
        return self._predicted(X, "response")


def _formula(linear: Sequence[str], curves: Sequence[str] = ()) -> str:
    return f"{quote(_OUTCOME)} ~ {' + '.join(['1', *map(quote, linear), *curves])}"


class _Clusters(_Estimator):
    def _analyse(self, table: pd.DataFrame, columns: list[str], options: dict[str, Any]) -> Model:
        return api.cluster(_formula(columns), table, **options)


class _Smooths(_Estimator):
    smooth: Sequence[Column] | None
    k: int | None
    order: int
    lam: float | None

    def _analyse(self, table: pd.DataFrame, columns: list[str], options: dict[str, Any]) -> Model:
        if self.smooth is None:
            curved = [name for name in columns if table[name].nunique() >= _FEWEST_CURVED_VALUES]
        else:
            curved = [self._named(table, each) for each in self.smooth]
        given = {"k": self.k, "order": self.order, "lam": self.lam}
        settings = "".join(f", {key}={value}" for key, value in given.items() if value is not None)
        linear = [name for name in columns if name not in curved]
        formula = _formula(linear, [f"s({quote(name)}{settings})" for name in curved])
        return api.smooth(formula, table, **options)


class _Thresholds(_Estimator):
    def _analyse(self, table: pd.DataFrame, columns: list[str], options: dict[str, Any]) -> Model:
        at = options["at"] = self._named(table, options["at"])
        return api.threshold(_formula([name for name in columns if name != at]), table, **options)


# The parameters that no verb has, and those whose default differs from the verb's.
_DEFAULTS = {"smooth": None, "k": None, "order": 2, "lam": None, "random_state": 0}
_CHANGED = {"at": 0, "family": "gaussian"}


def _estimator(
    name: str, bases: tuple[type, type], options: type[Options], positional: str, text: str
) -> Any:
    """Its parameters are the `positional` ones and then, by keyword, the verb's other options."""
    declared = {each.name: each.default for each in fields(options) if each.metadata["estimator"]}
    if bases[1] is _Classifier:
        del declared["family"]
    defaults = _DEFAULTS | {name: _CHANGED.get(name, each) for name, each in declared.items()}
    first = positional.split()
    parameters = [
        (each, Any, field(default=defaults[each], kw_only=each not in first))
        for each in dict.fromkeys([*first, *declared])
    ]
    own = {"_passed": tuple(declared), "__doc__": text}
    return make_dataclass(
        name, parameters, bases=bases, namespace=own, eq=False, repr=False, module=__name__
    )


ClusterClassifier = _estimator(
    "ClusterClassifier",
    (_Clusters, _Classifier),
    ClusterOptions,
    "k criterion random_state",
    "A mixture of binary regressions. Pass `groups` to `fit` if rows share a cluster.",
)
ClusterRegressor = _estimator(
    "ClusterRegressor",
    (_Clusters, _Regressor),
    ClusterOptions,
    "k criterion family random_state",
    "A mixture of regressions for measurements, counts or ordered numbers.",
)
SmoothClassifier = _estimator(
    "SmoothClassifier",
    (_Smooths, _Classifier),
    SmoothOptions,
    "smooth k order lam firth",
    "Additive binary regression. `smooth` lists the curved columns: by default, all with 10 "
    "distinct values or more.",
)
SmoothRegressor = _estimator(
    "SmoothRegressor",
    (_Smooths, _Regressor),
    SmoothOptions,
    "smooth k order lam family",
    "Additive regression for measurements, counts or ordered numbers.",
)
ThresholdClassifier = _estimator(
    "ThresholdClassifier",
    (_Thresholds, _Classifier),
    ThresholdOptions,
    "at shape trim random_state",
    "Binary regression with a threshold in the column `at`.",
)
ThresholdRegressor = _estimator(
    "ThresholdRegressor",
    (_Thresholds, _Regressor),
    ThresholdOptions,
    "at shape trim family random_state",
    "Regression for measurements, counts or ordered numbers, with a threshold in the column `at`.",
)
