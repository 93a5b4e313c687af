"""The three models as scikit-learn estimators. They need the extra `sklearn`.

`X` is a pandas or polars frame as it comes, or an array, whose columns are named x0, x1, ... The
fitted flexlogit result, with its tables and plots, is `result_`. Whole numbers in `sample_weight`
are repeats, as scikit-learn expects, and any others are `weights`.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import field, fields, make_dataclass, replace
from typing import Any, ClassVar, Self, cast

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from scipy import special

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils.class_weight import compute_class_weight
    from sklearn.utils.multiclass import check_classification_targets, type_of_target
    from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data
except ImportError as error:
    raise ImportError(
        'flexlogit.estimators needs the extra sklearn: pip install "scikit-learn>=1.10"'
    ) from error

from flexlogit import api, limits
from flexlogit.analyses.prediction.additive import Additive
from flexlogit.analyses.prediction.columns import pooled, raw_column, usable
from flexlogit.analyses.prediction.features import feature
from flexlogit.design.formula import SHAPES
from flexlogit.design.missing import Fill, filled
from flexlogit.design.syntax import quote
from flexlogit.errors import DataError, FitError, OptionError, check_choice, check_whole, suggestion
from flexlogit.families import Family
from flexlogit.options import ClusterOptions, Options, SmoothOptions, ThresholdOptions
from flexlogit.results.model import Model
from flexlogit.results.smooth import SmoothModel
from flexlogit.results.threshold import ThresholdModel
from flexlogit.tables.columns import Labels, Numbers, as_labels
from flexlogit.tables.files import open_table
from flexlogit.tables.levels import places
from flexlogit.tables.table import Table, Wanted

_OUTCOME, _WEIGHTS, _GROUPS, _EXPOSURE = "(outcome)", "(weight)", "(group)", "(exposure)"

Column = int | str


def _per_row(values: Any, name: str, count: int, dtype: Any = np.float64) -> np.ndarray:
    values = check_array(values, ensure_2d=False, dtype=dtype, input_name=name)
    if values.shape != (count,):
        raise DataError(f"{name} must have one value for each row of X.")
    return values


class _Estimator(BaseEstimator):
    _passed: ClassVar[tuple[str, ...]]  # The parameters that are the verb's own options.

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _table(self, x: Any, reset: bool) -> Table:
        if not isinstance(nw.from_native(x, pass_through=True, eager_only=True), nw.DataFrame):
            cells = validate_data(self, x, reset=reset, dtype=None, ensure_all_finite="allow-nan")
            x = pd.DataFrame(cells, copy=False).infer_objects()
        else:
            validate_data(self, x, reset=reset, skip_check_array=True)
        if isinstance(x, pd.DataFrame):
            x = x.set_axis(self._names, axis=1)
        return open_table(x, Wanted(()), {})

    @property
    def _names(self) -> list[str]:
        return list(
            getattr(self, "feature_names_in_", [f"x{i}" for i in range(self.n_features_in_)])
        )

    def _target(self, x: Any, y: Any, dtype: Any) -> tuple[Table, np.ndarray]:
        if y is None:
            raise DataError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        table = self._table(x, reset=True)
        if len(table) < 2:
            raise DataError(f"X has {len(table)} sample, and a fit needs more.")
        return table, _per_row(column_or_1d(y, warn=True), "y", len(table), dtype)

    def _fit(self, table: Table, y: np.ndarray, weights: Any, groups: Any, exposure: Any) -> Self:
        table = table.with_column(_OUTCOME, y)
        options = {name: getattr(self, name) for name in self._passed} | {"missing": "indicator"}
        options["seed"] = getattr(self, "random_state", None) or 0
        if groups is not None:
            options["groups"] = _GROUPS
            table = table.with_column(_GROUPS, _per_row(groups, "groups", y.size, None))
        is_kept = np.ones(y.size, dtype=bool)
        if exposure is not None:
            options["offset"] = f"log({quote(_EXPOSURE)})"
            exposure = _per_row(exposure, "exposure", y.size)
            table, is_kept = table.with_column(_EXPOSURE, exposure), (exposure != 0) | (y != 0)
        if weights is not None:
            weights = _per_row(weights, "sample_weight", y.size)
            if not weights.any() or weights.min() < 0:
                raise DataError("The sample weights are all zero, or some are negative.")
            # A class's weight stands for no further rows, even if it is whole.
            is_real = (weights % 1).any() or getattr(self, "class_weight", None) is not None
            options["weights" if is_real else "freq_weights"] = _WEIGHTS
            table, is_kept = table.with_column(_WEIGHTS, weights), is_kept & (weights != 0)
        if np.unique(y[is_kept]).size < 2:
            raise DataError("y has only one class or value, so there is nothing to model.")
        table = table if is_kept.all() else table.take(np.flatnonzero(is_kept))
        weights = np.ones(len(table)) if weights is None else weights[is_kept]
        columns = {name: raw_column(table, name) for name in self._names}
        columns = usable(columns, bool(options.get("shrink")))
        self.dropped_features_ = [name for name in self._names if name not in columns]
        self.result_ = self._analyse(table, columns, weights, options)
        return self

    def _analyse(
        self,
        table: Table,
        columns: dict[str, Labels | Numbers],
        weights: np.ndarray,
        options: dict[str, Any],
    ) -> Model:
        raise NotImplementedError

    def _named(self, column: Column) -> str:
        names = self._names
        if isinstance(column, int | np.integer) and -len(names) <= column < len(names):
            return names[column]
        if column not in names:
            raise OptionError(f"X has no column {column!r}. {suggestion(str(column), names)}")
        return str(column)

    def _completed(self, table: Table) -> Table:
        return table

    def _predicted(self, x: Any, scale: str, exposure: Any = None) -> Any:
        check_is_fitted(self)
        table, model = self._table(x, reset=False), self.result_
        if model.response.offsets:
            given = np.ones(len(table)) if exposure is None else exposure
            table = table.with_column(_EXPOSURE, _per_row(given, "exposure", len(table)))
        elif exposure is not None:
            raise OptionError("The model was fitted without an exposure.")
        for each in model.encoding.variables if not model.is_shrunk else ():
            if each.levels and (name := each.source.column):  # A new level counts as missing.
                own = as_labels(table, name)
                codes = np.append(places(own.levels, each.levels), -1)[own.codes]
                table = table.with_column(name, pd.Categorical.from_codes(codes, each.levels))
        found = model.predict(self._completed(table), scale=scale)
        return found if scale == "terms" else found.to_numpy(copy=True)


class _Classifier(ClassifierMixin, _Estimator):
    class_weight: Any

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        table, y = self._target(X, y, None)
        check_classification_targets(y)
        if type_of_target(y) != "binary":
            raise DataError("Only binary classification is supported. y has more than two classes.")
        self.classes_, codes = np.unique(y, return_inverse=True)
        if self.class_weight is not None:
            own = (
                np.ones(y.size)
                if sample_weight is None
                else _per_row(sample_weight, "sample_weight", y.size)
            )
            by_class = compute_class_weight(
                self.class_weight, classes=self.classes_, y=y, sample_weight=own
            )
            sample_weight = own * by_class[codes]
        return self._fit(table, codes, sample_weight, groups, None)

    def decision_function(self, X: Any) -> np.ndarray:
        """The log odds of the second class."""
        check_is_fitted(self)
        if self.result_.family.link_name == "logit":
            return self._predicted(X, "link")
        return special.logit(np.clip(self._predicted(X, "response"), 1e-300, 1 - 1e-16))

    def predict_proba(self, X: Any) -> np.ndarray:
        second = np.minimum(self._predicted(X, "response"), 1.0)  # An average may round past it.
        return np.column_stack([1 - second, second])

    def predict(self, X: Any) -> np.ndarray:
        is_second = self.decision_function(X) > 0
        return self.classes_[is_second.astype(int)]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags


class _Regressor(RegressorMixin, _Estimator):
    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, exposure: Any = None
    ) -> Self:
        """`exposure` multiplies the mean of a family with the log link, as time does a count's."""
        if exposure is not None and Family.of(self.family, self.link).link_name != "log":
            raise OptionError("exposure is for a family with the log link, such as poisson.")
        return self._fit(*self._target(X, y, np.float64), sample_weight, groups, exposure)

    def predict(self, X: Any, exposure: Any = None) -> np.ndarray:
        """For one unit of any exposure, unless that is given."""
        return self._predicted(X, "response", exposure)


def _formula(terms: Sequence[str]) -> str:
    return f"{quote(_OUTCOME)} ~ {' + '.join(terms) or '1'}"


def _plain(columns: Mapping[str, Labels | Numbers]) -> str:
    return _formula(
        [quote(n) if isinstance(c, Numbers) else f"C({quote(n)})" for n, c in columns.items()]
    )


class _Clusters(_Estimator):
    def _analyse(self, table: Table, columns: Any, weights: np.ndarray, options: Any) -> Model:
        return api.cluster(_plain(columns), table, **options)


class _Thresholds(_Estimator):
    def _analyse(self, table: Table, columns: Any, weights: np.ndarray, options: Any) -> Model:
        columns.pop(at := self._named(options["at"]), None)
        return api.threshold(_plain(columns), table, **options | {"at": at})

    def _completed(self, table: Table) -> Table:
        """A row without the threshold's own column is scored at that column's mean."""
        own = cast(ThresholdModel, self.result_).variable
        return filled(table, [Fill(own.source.label, own.typical, is_date=own.is_date)])


class _Smooths(_Estimator):
    smooth: Sequence[Column] | None
    monotone: Mapping[Column, str] | None
    interactions: int
    shrink: bool

    def predict_terms(self, X: Any) -> pd.DataFrame:
        """Each term's share of each row's linear predictor, against an average row's."""
        return self._predicted(X, "terms")

    def _analyse(self, table: Table, columns: Any, weights: np.ndarray, options: Any) -> Model:
        features = [feature(name, each, weights, self.shrink) for name, each in columns.items()]
        shapes = {self._named(name): each for name, each in (self.monotone or {}).items()}
        curved = [each.name for each in features if each.is_curved]
        if self.smooth is not None:
            curved = [self._named(each) for each in self.smooth]
        for name, shape in shapes.items():
            check_choice(f"monotone[{name!r}]", shape, SHAPES)
            if isinstance(columns.get(name), Labels):
                raise OptionError(f"{name!r} is a factor. To be monotone, it must hold numbers.")
        given = {name: getattr(self, name) for name in ("k", "order", "lam")}
        rows = weights.sum() if "freq_weights" in options else weights.size
        if self.shrink and self.k is None and max(rows / 150, 24) < len(curved):
            given["k"] = 5  # So many curves on so few rows can each bend but little.
        settings = "".join(f", {k}={each}" for k, each in given.items() if each != _DEFAULTS[k])
        additive = Additive(features, [*curved, *shapes], settings, shapes)
        most = check_whole("interactions", self.interactions, 0, limits.TERMS) * self.shrink

        def fit(terms: list[str]) -> SmoothModel:
            return api.smooth(_formula(terms), table, **options)

        if any(each.is_random for each in features) and not {"weights", "groups"} & options.keys():
            with suppress(DataError, FitError):  # The rows may not identify a random effect.
                return additive.fitted(fit, most)
        for name, column in columns.items():
            table = pooled(table, name, column, weights)
        return replace(additive, allows_random=False).fitted(fit, most)


# The parameters that no verb has, and those whose default differs from the verb's.
_DEFAULTS: dict[str, Any] = {"smooth": None, "k": None, "order": 2, "lam": None, "random_state": 0}
_DEFAULTS |= {"monotone": None, "interactions": 12, "class_weight": None}
_CHANGED = {"at": 0, "family": "gaussian", "shrink": True}


def _estimator(
    name: str, bases: tuple[type, type], options: type[Options], positional: str, text: str
) -> Any:
    """Its parameters are the `positional` ones and then, by keyword, the verb's other options."""
    declared = {each.name: each.default for each in fields(options) if each.metadata["estimator"]}
    if bases[1] is _Classifier:
        del declared["family"]
    defaults = _DEFAULTS | {name: _CHANGED.get(name, each) for name, each in declared.items()}
    first, more = positional.split(), ["class_weight"] * (bases[1] is _Classifier)
    more += ["monotone", "interactions"] * (bases[0] is _Smooths)
    parameters = [
        (each, Any, field(default=defaults[each], kw_only=each not in first))
        for each in dict.fromkeys([*first, *more, *declared])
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
    "Additive binary regression, shrunk, with at most so many pairwise `interactions`. `smooth` "
    "lists the curved columns, and `monotone` maps some to 'increasing' or 'decreasing'.",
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
