"""The result of `cluster`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Unpack

import numpy as np
import pandas as pd

from flexlogit.errors import OptionError, check_choice, check_whole, quoted, require
from flexlogit.fitting.separation import unbounded
from flexlogit.report.document import Panel, Section, listed, percentage, section
from flexlogit.results import distal, histories
from flexlogit.results.mixture import MixtureModel
from flexlogit.results.panels import cluster as panels
from flexlogit.tables.files import open_table
from flexlogit.tables.table import ReadOptions

_CRITERIA = {
    "bic": "BIC",
    "aic": "AIC",
    "icl": "ICL",
    "bootstrap": "a bootstrap test",
    "lgc": "LG-C",
}
_KINDS = {
    "k": int,
    "identified": bool,
    "starts": int,
    "starts_at_best": int,
    "settled": bool,
    "distinct": "boolean",
}


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ClusterModel(MixtureModel):
    """A mixture of regressions, or with criterion "lgc" a hard partition. Clusters count from 0."""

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

    @property
    def title(self) -> str:
        return "Clusters"

    def _finding(self) -> list[str]:
        units = "rows" if self.groups is None else f"{self.groups.label} groups"
        tried = [str(k) for k in self.selection.index]
        basis = "as asked"
        if len(tried) > 1:
            basis = f"by {_CRITERIA[self.criterion]}, from k = {listed(tried)}"
        if self.k == 1 and len(tried) == 1:
            first = "One regression was fitted to all rows."
        elif self.k == 1:
            first = f"One regression describes all {units}: no clusters were found ({basis})."
        else:
            shares = listed([percentage(share) for share in self.proportions])
            first = f"The {units} fall into {self.k} clusters ({basis}), holding {shares} of them."
        sentences = [first, *self._explanations()]
        if self.criterion == "lgc":
            sentences.append(f"The mixture likelihood, by BIC, chooses k = {self.mixture_k}.")
        elif self.k > 1:
            clarity = _clarity(self.entropy)
            sentences.append(
                f"Who belongs where is {clarity} (entropy {self.entropy:.2f}, where 1 is certain)."
            )
        return sentences

    def _explanations(self) -> list[str]:
        """What is there besides the clusters, or instead of them."""
        found = []
        if self.added:
            found.append(
                f"The formula lacked {listed(list(self.added))}. That explains the data better "
                f"than {'further ' * (self.k > 1)}clusters do, and was added."
            )
        if self.spread:
            where = "about it" if self.k == 1 else "within each cluster"
            found.append(f"There is a continuous spread {where}: {self.spread}.")
        found += self.piles()
        verdicts = zip(
            self.selection.index, self.selection_columns.get("distinct", ()), strict=False
        )
        if blurred := [str(k) for k, is_distinct in verdicts if is_distinct == 0]:
            found.append(
                f"With k = {listed(blurred)} some clusters are not distinct: they are a few "
                "outliers, or a spread with one peak fits as well."
            )
        return found

    def _sections(self) -> list[Section]:
        sizes = pd.DataFrame({"share": self.proportions, "std_error": self.proportion_errors}).join(
            self.family_parameters
        )
        sizes = sizes.dropna(axis=1, how="all").rename_axis("cluster")
        selection = self.selection.drop(
            columns=["starts", "starts_at_best", "settled", "aic", "icl"]
        )
        if self.criterion in ("aic", "icl"):
            selection.insert(2, self.criterion, self.selection[self.criterion])
        if "distinct" in selection:
            selection["distinct"] = [
                {1.0: "yes", 0.0: "no"}.get(each, "") for each in self.selection_columns["distinct"]
            ]
        selection["searches at best"] = [
            f"{row.starts_at_best} of {row.starts}" for row in self.selection.itertuples()
        ]
        selection[""] = np.where(selection.index == self.k, "<- chosen", "")
        sections = [
            section("Number of clusters", selection),
            *self._curve_sections(),
            *self._coefficient_sections("Each cluster's regression"),
        ]
        if self.within.effects:
            sections.append(section("Random effects", self.variances, self.about.level))
        if self.k > 1 or self.within.errors:
            sections.insert(1, section("Sizes", sizes))
        if self.k > 1 and self.membership_encoding.width > 1:
            title = "Membership: log odds against cluster 0"
            sections.append(section(title, self.membership, self.about.level))
        return sections

    def _method(self) -> str:
        if self.criterion == "lgc":
            return (
                f"We partitioned the data into {self.family.title} regressions by Criterion LG-C "
                "(Qian, Rao, Wu and Shao), searching from many starts with splits, merges and "
                "exchanges."
            )
        chosen = ""
        if len(self.selection) > 1:
            chosen = f" The number of clusters was chosen by {_CRITERIA[self.criterion]}."
        if "distinct" in self.selection:
            chosen += (
                " Clusters could have continuous variation within them, and had to fit better "
                "than any unimodal distribution between them."
            )
        if self.spread:
            chosen += f" The chosen model has {self.spread}."
        if self._terms:
            chosen += " Smooth terms were penalised B-splines, smoothed in each cluster by REML."
        return (
            f"We fitted finite mixtures (McLachlan and Peel, 2000) of {self.family.title} "
            f"regressions with the {self.family.link_name} link by maximum likelihood, from many "
            "starting points."
            f"{chosen} Standard errors come from the mixture's observed information, given that "
            "number."
        )

    def _fields(self) -> dict[str, Any]:
        choice = self._attributes("k", "criterion", "mixture_k", "spread", "settled", "added")
        fit = self._attributes("loglik", "aic", "bic", "proportions", "sigma", "entropy")
        tables = self._attributes(
            "selection", "membership", "family_parameters", "smooths", "tests"
        )
        tables |= self._attributes("variances") if self.within.effects else {}
        return choice | fit | tables | self._model_fields()

    def _plots(self) -> dict[str, Callable[..., list[Panel]]]:
        return {
            "clusters": partial(panels.clusters, self),
            "selection": partial(panels.selection, self),
            **self._curve_plots(),
            **self._forest_plots(),
            **self._checks(),
        }


def _clarity(entropy: float) -> str:
    if entropy >= 0.8:
        return "clear"
    return "fairly clear" if entropy >= 0.6 else "uncertain"
