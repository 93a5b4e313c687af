"""A regression as a score: each term's share of it, and the whole of it in SQL."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from flexlogit.design.frame import Frame
from flexlogit.design.scenario import Scenario
from flexlogit.engine.chunks import spans
from flexlogit.errors import DataError, OptionError, check_choice
from flexlogit.results import sql
from flexlogit.results.survival import SurvivalModel


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ScoringModel(SurvivalModel):
    @property
    def importance(self) -> pd.Series:
        """The standard deviation of each term's share of the linear predictor, largest first."""
        if not self._has_moments:
            raise DataError("A ranking needs the model's own rows. Fit it on a table in memory.")
        spreads = {name: sd for name, (_, sd) in self._moments().items()}
        found = pd.Series(spreads, dtype=float, name="sd").rename_axis("term")
        return found.sort_values(ascending=False, kind="stable")

    def to_sql(self, dialect: str = "duckdb", scale: str = "response") -> str:
        """One expression in the data's columns that equals `predict`, for "duckdb" or "sqlite".

        It is NULL for a row that `predict` would leave unscored, or refuse for a new level.
        """
        check_choice("scale", scale, ("response", "link"))
        writer = sql.Writer(dialect, self)
        parts = writer.terms() + self._own_sql(writer)
        return writer.predicted(parts, scale)

    def complete(self) -> None:
        super().complete()
        self._moments()

    def _own_sql(self, writer: sql.Writer) -> list[str]:
        return []

    def _own_columns(self) -> dict[str, list[int]]:
        """Of terms that the encoding does not have."""
        return {}

    @property
    def _has_moments(self) -> bool:
        return self.training is not None or bool(self.term_moments)

    def _shares(self, frame: Frame) -> Iterator[tuple[slice, dict[str, np.ndarray]]]:
        values, first = [each.read(frame) for each in self._variables], self._places(0)[0]
        columns = {name: first + np.array(own) for name, own in self.encoding.term_columns.items()}
        columns |= {name: np.array(own) for name, own in self._own_columns().items()}
        columns.pop("Intercept", None)
        for rows in spans(len(frame)):
            matrix = self._matrix([each[rows] for each in values], rows.stop - rows.start)
            found = {}
            for name, own in columns.items():
                masked = np.zeros(self.estimates.values.size)
                masked[own] = self.estimates.values[own]
                found[name] = matrix.times(masked)
            yield rows, found

    def _with_random(self, frame: Frame) -> Iterator[tuple[slice, dict[str, np.ndarray]]]:
        if not self.random:
            yield from self._shares(frame)
            return
        scenario = Scenario.of(self._variables, (), frame)
        effects = {
            f"({each.columns.label})": each.at(scenario, each.places(frame))[0]
            for each in self.random
        }
        for rows, found in self._shares(frame):
            yield rows, found | {name: each[rows] for name, each in effects.items()}

    def _moments(self) -> dict[str, tuple[float, float]]:
        if (frame := self.training) is not None and not self.term_moments:
            weights = self.response.shares(frame)
            weights = np.ones(len(frame)) if weights is None else weights
            weights, sums = weights / weights.sum(), dict[str, np.ndarray]()
            for rows, found in self._with_random(frame):
                for name, each in found.items():
                    sums[name] = sums.get(name, 0.0) + np.array([each, each**2]) @ weights[rows]
            for name, (mean, square) in sums.items():
                self.term_moments[name] = float(mean), float(np.sqrt(max(square - mean**2, 0.0)))
        return self.term_moments

    def _predicted(
        self, frame: Frame, scale: str, interval: bool, level: float | None, part: int | None = None
    ) -> pd.Series | pd.DataFrame:
        if scale != "terms":
            return super()._predicted(frame, scale, interval, level, part)
        if interval:
            raise OptionError("Intervals are for scale='response' or 'link'.")
        means = {name: mean for name, (mean, _) in self._moments().items()}
        table = pd.concat(
            pd.DataFrame(found, range(rows.stop - rows.start))
            for rows, found in self._with_random(frame)
        )
        table -= np.array([means.get(name, 0.0) for name in table.columns])
        level_eta = self.estimates.values[self._places(0)[0]] * self.encoding.has_intercept
        table.insert(0, "Intercept", level_eta + sum(means.values()))
        if (offset := self.response.offset(frame)) is not None:
            table["(offset)"] = offset
        return pd.DataFrame(frame.spread(table.to_numpy()), frame.index, table.columns)
