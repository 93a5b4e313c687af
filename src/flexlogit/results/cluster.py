"""The result of `cluster`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from flexlogit.report.document import Panel, Section, listed, percentage, section
from flexlogit.results.cluster_tables import ClusterTables
from flexlogit.results.panels import cluster as panels

_CRITERIA = {
    "bic": "BIC",
    "aic": "AIC",
    "icl": "ICL",
    "bootstrap": "a bootstrap test",
    "lgc": "LG-C",
}


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ClusterModel(ClusterTables):
    """A mixture of regressions, or with criterion "lgc" a hard partition. Clusters count from 0."""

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
