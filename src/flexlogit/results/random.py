"""A fitted model's random effects: their tables, and what they add to a prediction."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from flexlogit.design.frame import Frame
from flexlogit.design.grouping import RandomColumns, joint_levels
from flexlogit.design.scenario import Scenario
from flexlogit.errors import require
from flexlogit.families import Family
from flexlogit.inference.components import Component
from flexlogit.report.document import Layer, Panel
from flexlogit.results.axes import thinned
from flexlogit.tables.columns import Labels
from flexlogit.tables.levels import in_order

# The trapezoid rule, which unlike Gauss–Hermite's stays accurate for a wide spread.
NODES = np.linspace(-8, 8, 65)
WEIGHTS = special.softmax(-(NODES**2) / 2)
_MOST_NAMED, _MOST_DRAWN = 12, 400


@dataclass(frozen=True)
class Averaged:
    """A family's mean over normal effects, whose standard deviation is given for each row."""

    family: Family
    sd: np.ndarray

    def _over(self, function: Callable[[np.ndarray], np.ndarray], eta: np.ndarray) -> np.ndarray:
        if not self.sd.any() or self.family.is_least_squares:
            return function(eta)
        pairs = zip(NODES, WEIGHTS, strict=True)
        return np.asarray(sum(weight * function(eta + node * self.sd) for node, weight in pairs))

    def mean(self, eta: np.ndarray) -> np.ndarray:
        return self._over(self.family.mean, eta)

    def mean_slopes(self, eta: np.ndarray) -> np.ndarray:
        return self._over(self.family.mean_slopes, eta)

    def chances(self, eta: np.ndarray) -> np.ndarray:
        return self._over(self.family.chances, eta)


class RandomPart(NamedTuple):
    """Of some rows' predictions."""

    shift: np.ndarray | float  # What their known levels add to eta.
    doubt: np.ndarray | float  # The variance of that.
    family: Family | Averaged  # Which averages over the others.


@dataclass(frozen=True)
class RandomFactor:
    columns: RandomColumns
    fitted: Component

    def __post_init__(self) -> None:
        require(self.columns.encoding.width == len(self.fitted.covariance), "arrays differ in size")

    @cached_property
    def _index(self) -> pd.Index:
        return pd.Index(self.fitted.names, dtype=object)

    @cached_property
    def _covariance(self) -> np.ndarray:
        change = self.columns.encoding.to_user_units()
        return change @ self.fitted.covariance @ change.T

    def variances(self) -> pd.DataFrame:
        cells = np.column_stack([np.sqrt(np.diag(self._covariance)), self.fitted.intervals])
        return pd.DataFrame(cells, self.columns.encoding.names, ["sd", "ci_low", "ci_high"])

    def correlations(self) -> dict[tuple[str, ...], float]:
        names, sd = self.columns.encoding.names, np.sqrt(np.diag(self._covariance)) + 1e-150
        return {
            (self.columns.label, names[a], names[b]): self._covariance[a, b] / sd[a] / sd[b]
            for a, b in combinations(range(len(names)), 2)
            if self._covariance[a, b]
        }

    def effects(self, level: float) -> pd.DataFrame:
        encoding, fitted, names = self.columns.encoding, self.fitted, in_order(self.fitted.names)
        change, order = encoding.to_user_units(), self._index.get_indexer(list(names))
        estimate = (change @ fitted.means[order].T).ravel()
        squares = np.einsum("ia,ib->iab", change, change).reshape(len(change), -1)
        error = np.sqrt(np.maximum(squares @ fitted.doubts[order].T, 0.0)).ravel()
        margin = special.ndtri((1 + level) / 2) * error
        cells = {"estimate": estimate, "std_error": error}
        cells |= {"ci_low": estimate - margin, "ci_high": estimate + margin}
        return pd.DataFrame(cells, pd.MultiIndex.from_product([encoding.names, names]))

    def places(self, frame: Frame) -> np.ndarray:
        """Of each row's level; −1 if the model does not know it, or the frame does not say."""
        columns, places = map(frame.columns.get, self.columns.factors), np.full(len(frame), -1)
        labels = [each for each in columns if isinstance(each, Labels)]
        if len(labels) == len(self.columns.factors):
            rows = np.flatnonzero(~np.any([each.missing() for each in labels], axis=0))
            codes, names = joint_levels([each.take(rows) for each in labels])
            places[rows] = self._index.get_indexer(names)[codes]
        return places

    def at(self, rows: Scenario, places: np.ndarray | None = None) -> np.ndarray:
        """For a known level, its part of eta and the doubt in that; for others, its variance."""
        encoding, fitted = self.columns.encoding, self.fitted
        places = np.full(rows.size, -1) if places is None else places
        values = [rows.values[rows.variables.index(each)] for each in encoding.variables]
        z = encoding.matrix(values, slice(None), rows.size)
        x, is_known = z.to_dense(), places >= 0
        doubts = fitted.doubts[places].reshape(rows.size, len(x), len(x))
        own = (
            np.einsum("ai,ia->i", x, fitted.means[places]),
            np.einsum("ai,iab,bi->i", x, doubts, x),
        )
        return np.array(
            [*(is_known * each for each in own), ~is_known * z.variances(fitted.covariance)]
        )

    def panels(self, level: float, scale_name: str) -> list[Panel]:
        """The levels in order of their effects."""
        panels, table, label = [], self.effects(level), self.columns.label
        for term in self.columns.encoding.names:
            own = table.loc[term].sort_values("estimate")
            shown = thinned(len(own), _MOST_DRAWN)
            x, own = shown.astype(float), own.iloc[shown]
            layers = [
                Layer(
                    "bars", x, own[["ci_low", "ci_high"]].to_numpy().T, f"{100 * level:g}% interval"
                ),
                Layer(
                    "points", x, own["estimate"].to_numpy(), "Predicted effect", faint=len(x) > 60
                ),
                Layer("level", x, np.zeros(1), color=None, faint=True),
            ]
            names = tuple(own.index) if len(own) <= _MOST_NAMED else ()
            axis = label if names else f"Levels of {label}, by rank"
            what = scale_name if term == "Intercept" else f"{scale_name} per unit"
            title = f"{term} by {label}"
            panels.append(
                Panel(title, axis, f"Difference in {what}", layers, x_names=names, whole_x=True)
            )
        return panels
