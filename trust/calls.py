"""One call of a verb, and the raw rows at which its figures are compared with `predict`."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

import flexlogit as fl
from trust.features import Family


@dataclass(frozen=True)
class Call:
    verb: str
    formula: str
    data: pd.DataFrame
    options: dict[str, Any]
    family: Family
    focus: str

    def __str__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"fl.{self.verb}({self.formula!r}, data{options})"

    def run(self) -> Any:
        return getattr(fl, self.verb)(self.formula, self.data, n_jobs=1, **self.options)

    def but(self, **options: Any) -> Call:
        """With these options changed. None takes one away."""
        merged = self.options | options
        return replace(self, options={k: v for k, v in merged.items() if v is not None})

    @property
    def alpha(self) -> float:
        return 1 - self.options.get("level", 0.95)

    @cached_property
    def rows(self) -> pd.DataFrame:
        """The complete rows of the columns in use."""
        words = re.findall(r"\w+", " ".join([self.formula, *map(str, self.options.values())]))
        return self.data[[name for name in self.data if name in words]].dropna()

    @cached_property
    def weights(self) -> np.ndarray:
        names = filter(None, map(self.options.get, ("freq_weights", "weights")))
        return self.rows[list(names)].prod(axis=1).to_numpy(float)

    @cached_property
    def typical(self) -> dict[str, Any]:
        """The mean of each number, and the commonest level of each factor: the first, if tied."""
        values = {}
        for name, column in self.rows.drop(columns="group", errors="ignore").items():
            if column.dtype == "category":
                totals = np.bincount(column.cat.codes, self.weights)
                values[name] = column.cat.categories[totals.argmax()]
            else:
                values[name] = np.average(column, weights=self.weights)
        # A figure for a model with an offset is a rate.
        return values | ({"exposure": 1.0} if "exposure" in values else {})

    def predict(self, model: Any, given: dict[str, Any], scale: str = "link", **options: Any):
        """At the values `given`, with every other column at its typical value."""
        size = max(np.size(each) for each in given.values())
        rows = pd.DataFrame(self.typical | given, index=range(size))
        return model.predict(rows, scale=scale, **options).to_numpy()
