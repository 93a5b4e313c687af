"""The figures and tables of `cluster`'s result, from which its words and plots are made."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Unpack

import numpy as np
import pandas as pd

from flexlogit.errors import OptionError, check_choice, check_whole, quoted, require
from flexlogit.fitting.separation import unbounded
from flexlogit.report.document import percentage
from flexlogit.results import distal, histories
from flexlogit.results.mixture import MixtureModel
from flexlogit.tables.files import open_table
from flexlogit.tables.table import ReadOptions

_KINDS = {
    "k": int,
    "identified": bool,
    "starts": int,
    "starts_at_best": int,
    "settled": bool,
    "distinct": "boolean",
}


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ClusterTables(MixtureModel):
    mixture_k: int  # What the mixture's BIC chooses among the numbers tried.
    selection_columns: dict[str, tuple[float, ...]]
    selection_spreads: tuple[str, ...]
    proportions: np.ndarray  # Falling.
    proportion_errors: np.ndarray
    entropy: float  # From 0, if posteriors say nothing, to 1, if every unit's cluster is certain.
    slopes: tuple[int, ...]  # For each random effect, its variable's place; −1 for the intercept.
    unestimated: np.ndarray  # Directions, in columns, along which some cluster has no rows.
    added: tuple[str, ...] = ()  # Words for the terms that were added to the formula.

    def __post_init__(self) -> None:
        super().__post_init__()
        shapes = {self.proportions.shape, self.proportion_errors.shape}
        require(shapes == {(self.k,)}, "arrays differ in size")
        require(len(self.slopes) == len(self.within.effects), "arrays differ in size")
        require(
            not self.unestimated.size or len(self.unestimated) == self._layout.size,
            "arrays differ in size",
        )

    @cached_property
    def selection(self) -> pd.DataFrame:
        """A row for each k tried, with its best spread. Lower criteria are better, and `bootstrap`
        is a p-value. `distinct` is examined only where it could decide the choice.
        """
        table = pd.DataFrame(self.selection_columns)
        kinds = _KINDS if self._terms else _KINDS | {"df": int}
        table = table.astype({name: kind for name, kind in kinds.items() if name in table})
        if "distinct" in table or set(self.selection_spreads) - {"none"}:
            table["spread"] = self.selection_spreads
        return table.set_index("k")

    @property
    def spread(self) -> str | None:
        """The continuous variation within clusters, in words."""
        return str(self.selection.loc[self.k, "spread"]) if self.within else None

    @cached_property
    def variances(self) -> pd.DataFrame:
        """The standard deviation of each random effect within a cluster, with its interval."""
        if not self.within.effects:
            raise OptionError("These clusters have no random effects within them.")
        layout, names = self._layout, []
        # Each effect's column is a + b × its variable, and the intercept is that at 0.
        change = np.eye(len(self.slopes))
        for row, place in enumerate(self.slopes):
            names.append(
                "Intercept" if place < 0 else self.encoding.variables[place].names(False)[0]
            )
            if place >= 0:
                variable = self.encoding.variables[place]
                ends = np.array((0.0, 1.0) if variable.levels else variable.extent)
                x = self._columns(self._typical(2).where(variable, ends).values, 2)[0]
                low, high = np.array(self.within.effects[row]) @ x
                change[row, row] = (high - low) / np.ptp(ends)
                change[0, row] += (low - ends[0] * change[row, row]) * (self.slopes[0] < 0)
        loadings = change @ layout.root(layout.unpack(self.estimates.values)[0])
        sd, gradient = np.linalg.norm(loadings, axis=1), np.zeros((len(names), layout.size))
        slopes = change[:, :, None] * loadings[:, None] / (sd[:, None, None] ** 2 + 1e-300)
        gradient[:, layout.slots[0, layout.extras.stop : layout.lead]] = slopes[:, layout.triangle]
        margin = self.estimates.multiplier(self.about.level) * self.estimates.std_errors(gradient)
        factor = np.exp(np.minimum(margin, 300))
        index = pd.MultiIndex.from_product(
            [[self._grouping("variances").label], names], names=["group", "term"]
        )
        return pd.DataFrame({"sd": sd, "ci_low": sd / factor, "ci_high": sd * factor}, index)

    @property
    def aic(self) -> float:
        return float(self.selection.loc[self.k, "aic"])

    @property
    def bic(self) -> float:
        return float(self.selection.loc[self.k, "bic"])

    @property
    def starts_at_best(self) -> int:
        """How many independent searches reached the reported fit, of `starts` in `selection`."""
        return int(self.selection.loc[self.k, "starts_at_best"])

    @property
    def settled(self) -> bool:
        """Whether so many searches agree that more are unlikely to find a better fit."""
        return bool(self.selection.loc[self.k, "settled"])

    @property
    def sigma(self) -> np.ndarray | None:
        """If the family is gaussian: each cluster's residual standard deviation, or the scale of
        its errors if they are skewed or heavy-tailed.
        """
        return (
            self.family_parameters["sigma"].to_numpy()
            if "sigma" in self.family_parameters
            else None
        )

    @cached_property
    def family_parameters(self) -> pd.DataFrame:
        """Each cluster's `sigma`, `shape`, `theta` or `phi`, and the errors' `skew` and `df`."""
        layout = self._layout
        extras = layout.unpack(self.estimates.values)[:, layout.extras]
        columns = layout.family.distribution.described(extras)
        return pd.DataFrame(columns, pd.RangeIndex(self.k, name="cluster"))

    @cached_property
    def membership(self) -> pd.DataFrame:
        """Log odds of belonging to each cluster rather than to cluster 0."""
        layout, encoding = self._layout, self.membership_encoding
        order = encoding.display_order
        contrasts = np.zeros((self.k, order.size, layout.size + 1))
        for own, places in zip(contrasts, layout.membership_slots, strict=True):
            own[:, places] = encoding.to_user_units()[order]
        index = self._index([encoding.names[i] for i in order])
        return self._table(np.concatenate(contrasts)[order.size :, :-1], index[order.size :])

    def predict(
        self,
        data: Any = None,
        scale: str = "response",
        interval: bool = False,
        level: float | None = None,
        cluster: int | None = None,
        given: Any = None,
        **reading: Unpack[ReadOptions],
    ) -> pd.Series | pd.DataFrame:
        """The mean over the clusters, weighted by their chances; or the mean within `cluster`.

        The outcome is not used. But `given` may hold earlier rows of the same `groups`, with their
        outcomes, which then decide each one's chances and random effects. See `Model.predict` for
        the other options.
        """
        if cluster is not None:
            check_whole("cluster", cluster, 0, self.k - 1)
        more = [] if given is None else [self._grouping("given")]
        frame = self._frame(data, [*self.response.offsets, *more], reading)
        if data is not None:
            self._warn_of_gaps(frame, cluster)
        if given is None:
            return self._predicted(frame, scale, interval, level, cluster)
        check_choice("With given=, scale", scale, ("response",))
        table = open_table(given, self.wanted(self._observed(self.response)), reading)
        response = self._response_in(table)
        history = response.informative(self._frame(table, self._observed(response), {}))
        level = self._level(level) if interval else None
        columns = histories.predicted(self, frame, history, response, cluster, level)
        found = pd.DataFrame(
            {name: frame.spread(each) for name, each in columns.items()}, frame.index
        )
        return found if interval else found["estimate"]

    def compare(self, column: str, data: Any, **reading: Unpack[ReadOptions]) -> pd.DataFrame:
        """Each cluster's mean of another column, or its share of each level, allowing for the doubt
        in who belongs where. `p_value` tests that the clusters are alike in it.

        `data` holds the model's columns too. With `groups`, the column is a property of each group.
        """
        if (
            self.k == 1
            or self.criterion == "lgc"
            or {"psu", "replicates"} & self.about.settings.keys()
        ):
            raise OptionError(
                "compare is for a mixture of several clusters, in a sample with no PSUs."
            )
        if not isinstance(column, str):
            raise OptionError("column must be the name of a column. Add it to the table.")
        return distal.by_cluster(self, column, data, reading)

    def gaps(self) -> list[str]:
        """Sentences on what the coefficients do not tell, as where a cluster has no rows."""
        found = [
            f"{words}. Far beyond that, its regression is an extrapolation."
            for cluster in range(self.k)
            for each in self.encoding.variables
            if (words := self._beyond(cluster, each, np.array(each.extent)))
        ]
        lines = {block.term for block in self.encoding.blocks}
        bent = dict.fromkeys(term.covariate.source.label for term in self._terms if not term.by)
        found += [
            f"The coefficient of {name!r} is only part of its effect; the curve has the rest. "
            "For the whole, use curve()."
            for name in bent
            if name in lines
        ]
        if not self.unestimated.size:
            return found
        contrasts, index = self._coefficient_contrasts()
        unknown = index[unbounded(contrasts, self.unestimated)]
        for cluster in unknown.get_level_values(0).unique():
            terms = quoted([term for owner, term in unknown if owner == cluster], 6)
            found.append(
                f"Cluster {cluster} has no rows from which to estimate {terms}. Its predictions "
                "there take the other clusters' effects, and have no intervals."
            )
        return found

    def piles(self, is_fitted: bool = True) -> list[str]:
        """Sentences on the values at which the outcome piles up."""
        outcome = self.response.outcome.label
        found = [
            f"{outcome} has a spike at {value:g}, which holds {percentage(share)} of all rows."
            + " Those are set aside, and the clusters describe the others." * is_fitted
            for value, share in self.spikes
        ]
        return found + [
            f"{outcome} has a {name} at {limit:g}."
            + " Rows there count as censored, and coefficients describe the value behind."
            * is_fitted
            for name, limit in zip(("floor", "ceiling"), self.censoring, strict=False)
            if np.isfinite(limit)
        ]

    def _table(self, contrasts: np.ndarray, index: pd.Index) -> pd.DataFrame:
        table = super()._table(contrasts, index)
        if self.unestimated.size:
            table.loc[unbounded(contrasts, self.unestimated)] = np.nan
        return table
