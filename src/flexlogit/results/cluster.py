"""The result of `cluster`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Unpack

import numpy as np
import pandas as pd

from flexlogit import limits
from flexlogit.design.encoding import Encoding, Variable
from flexlogit.design.formula import Input
from flexlogit.design.frame import Frame
from flexlogit.design.response import Response
from flexlogit.errors import OptionError, check_whole, require
from flexlogit.methods.cluster import mixture
from flexlogit.methods.cluster.mixture import Layout
from flexlogit.report.document import Panel, Section, listed, section
from flexlogit.results.curves import CurvedModel
from flexlogit.results.model import Linear
from flexlogit.results.panels import cluster as panels
from flexlogit.results.units import as_units
from flexlogit.tables.files import open_table
from flexlogit.tables.table import ReadOptions, Table

_CRITERIA = {
    "bic": "BIC",
    "aic": "AIC",
    "icl": "ICL",
    "bootstrap": "a bootstrap test",
    "lgc": "LG-C",
}
_COUNTED = {"k": int, "identified": bool, "starts": int, "starts_at_best": int}


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ClusterModel(CurvedModel):
    """A mixture of regressions, or with criterion "lgc" a hard partition. Clusters count from 0."""

    k: int
    mixture_k: int  # What the mixture's BIC chooses among the numbers tried.
    criterion: str
    shared: tuple[bool, ...]
    membership_encoding: Encoding
    groups: Input | None
    selection_columns: dict[str, tuple[float, ...]]
    proportions: np.ndarray  # Falling.
    proportion_errors: np.ndarray
    entropy: float  # From 0, if posteriors say nothing, to 1, if every unit's cluster is certain.
    partition: np.ndarray | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.membership_encoding.check_scaling()
        require(1 <= self.k <= limits.CLUSTERS, "sizes differ")
        require(len(self.shared) == self.encoding.width, "sizes differ")
        require(self.estimates.values.size == self._layout.size, "arrays differ in size")
        shapes = {self.proportions.shape, self.proportion_errors.shape}
        require(shapes == {(self.k,)}, "arrays differ in size")

    @cached_property
    def selection(self) -> pd.DataFrame:
        """A row for each k tried. Lower criteria are better; `bootstrap` is a p-value."""
        counted = _COUNTED if self._terms else _COUNTED | {"df": int}
        return pd.DataFrame(self.selection_columns).astype(counted).set_index("k")

    @property
    def aic(self) -> float:
        return float(self.selection.loc[self.k, "aic"])

    @property
    def bic(self) -> float:
        return float(self.selection.loc[self.k, "bic"])

    @property
    def starts_at_best(self) -> int:
        """How many starts reached the reported fit. `selection` has how many were tried."""
        return int(self.selection.loc[self.k, "starts_at_best"])

    @property
    def sigma(self) -> np.ndarray | None:
        """Each cluster's residual standard deviation, if the family is gaussian."""
        return (
            self.family_parameters["sigma"].to_numpy()
            if "sigma" in self.family_parameters
            else None
        )

    @cached_property
    def family_parameters(self) -> pd.DataFrame:
        """Each cluster's `sigma`, `shape`, `theta` or `phi`, as its family has."""
        distribution, index = self.family.distribution, pd.RangeIndex(self.k, name="cluster")
        if distribution.extra_name is None:
            return pd.DataFrame(index=index)
        extras = self.estimates.values[self._layout.slots[:, self._layout.columns]]
        return pd.DataFrame({distribution.extra_name: distribution.shown(extras)}, index)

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

    @cached_property
    def posterior(self) -> pd.DataFrame:
        """For each row of the data, the probability of each cluster; NaN for dropped rows."""
        frame = self._frame(None, (), {})
        if self.partition is None:
            chances = self._posterior(frame, self.response)
        else:
            chances = np.eye(self.k)[self.partition]
        clusters = pd.RangeIndex(self.k, name="cluster")
        return pd.DataFrame(frame.spread(chances), frame.index, clusters)

    @cached_property
    def labels(self) -> pd.Series:
        """For each row of the data, the likeliest cluster; missing for dropped rows."""
        return _likeliest(self.posterior)

    def assign(self, data: Any = None, **reading: Unpack[ReadOptions]) -> pd.DataFrame:
        """Each row's likeliest `cluster`, and the probability of each as `posterior_0` and so on.

        If `data` lacks the outcome, these rest on the membership model alone.
        """
        if data is None:
            chances = self.posterior
        else:
            wanted = self.wanted(self._observed(self.response))
            chances = self._chances(open_table(data, wanted, reading))
        return pd.concat([_likeliest(chances), chances.add_prefix("posterior_")], axis=1)

    def predict(
        self,
        data: Any = None,
        scale: str = "response",
        interval: bool = False,
        level: float | None = None,
        cluster: int | None = None,
        **reading: Unpack[ReadOptions],
    ) -> pd.Series | pd.DataFrame:
        """The mean over the clusters, weighted by their chances; or the mean within `cluster`.

        The outcome is not used. See `Model.predict` for the other options.
        """
        if cluster is not None:
            check_whole("cluster", cluster, 0, self.k - 1)
        frame = self._frame(data, self.response.offsets, reading)
        return self._predicted(frame, scale, interval, level, cluster)

    @cached_property
    def _layout(self) -> Layout:
        return Layout(self.family, self.shared, self.membership_encoding.width, self.k)

    @property
    def _variables(self) -> tuple[Variable, ...]:
        return self.encoding.variables + self.membership_encoding.variables

    @property
    def _factors(self) -> set[Input]:
        return super()._factors | set(filter(None, [self.groups]))

    def _columns(self, values: list[np.ndarray], count: int) -> tuple[np.ndarray, np.ndarray]:
        own = len(self.encoding.variables)
        z = self.membership_encoding.matrix(values[own:], slice(None), count)
        return self._matrix(values, count).to_dense(), z.to_dense()

    def _observed(self, response: Response) -> list[Input]:
        """What a posterior rests on, besides the covariates."""
        return [*response.inputs, *filter(None, [self.groups])]

    def _chances(self, table: Table) -> pd.DataFrame:
        """New rows need have neither the outcome nor the frequency weights."""
        response = self.response
        if response.counts and not table.has(response.counts.label):
            response = replace(response, counts=None)
        if all(table.has(name) for name in response.outcome.columns):
            frame = response.informative(self._frame(table, self._observed(response), {}))
            chances = self._posterior(frame, response)
        else:
            frame = self._frame(table, (), {})
            chances = self._posterior(frame, None)
        return pd.DataFrame(frame.spread(chances), frame.index)

    def _posterior(self, frame: Frame, response: Response | None) -> np.ndarray:
        """With no response to go by, this is the prior."""
        x, z = self._columns([each.read(frame) for each in self._variables], len(frame))
        layout, point = self._layout, self.estimates.values
        if response is None or not len(frame):
            return mixture.prior(z, layout, point).T
        if self.criterion == "lgc":  # A partition assigns by fit alone, whatever the parts' sizes.
            z = np.zeros_like(z)
        units, rows = as_units(frame, x, z, response, self.groups)
        chances = mixture.posterior(units, layout, point).T[rows]
        return np.eye(self.k)[chances.argmax(axis=1)] if self.criterion == "lgc" else chances

    def _level_chances(self, frame: Frame, part: int | None) -> np.ndarray:
        if part is not None:
            return super()._level_chances(frame, part)
        shares = self._posterior(frame, None).T
        return np.sum([shares[c] * self._level_chances(frame, c) for c in range(self.k)], axis=0)

    def _linear(
        self, values: list[np.ndarray], offset: np.ndarray, errors: str | None, part: int | None
    ) -> Linear:
        """With no part, eta links to the mean Σ π μ, of gradient Σ π ∂μ + Σ (μ − mean) ∂π."""
        layout, point = self._layout, self.estimates.values
        x, z = self._columns(values, len(offset))
        etas = layout.unpack(point)[:, : layout.columns] @ x + offset
        chances, families = mixture.prior(z, layout, point), layout.families(point)
        if part is not None or self.k == 1:
            eta, by_own = etas[part or 0], np.eye(self.k)[part or 0, :, None]
            by_membership = 0 * chances
        else:
            means = np.array([each.mean(at) for each, at in zip(families, etas, strict=True)])
            mean = (chances * means).sum(axis=0)
            is_chance = self.family.link.means[1] == 1 and not self.family.levels
            eta = families[0].eta(np.clip(mean, 1e-300, 1 - 1e-16) if is_chance else mean)
        if errors is None:
            return eta, None
        if part is None and self.k > 1:
            slope = np.maximum(families[0].mean_slopes(eta)[0], 1e-300)
            slopes = np.array(
                [each.mean_slopes(at)[0] for each, at in zip(families, etas, strict=True)]
            )
            by_own, by_membership = chances * slopes / slope, chances * (means - mean) / slope
        gradient = np.zeros((layout.size + 1, len(offset)))
        for place, slots in enumerate(layout.slots):
            gradient[slots[: layout.columns]] += by_own[place] * x
            gradient[slots[layout.lead :]] += by_membership[place] * z
            if errors == "response":
                gradient[self._extra_places(place)] += by_own[place] * self._through_extras(
                    etas[place], place
                )
        return eta, self.estimates.std_errors(gradient[:-1].T)

    @property
    def _parts(self) -> int:
        return self.k

    def _part(self, cluster: int | None) -> int:
        if cluster is None and self.k > 1:
            raise OptionError(
                f"Each cluster has its own curve. Name one from 0 to {self.k - 1} in cluster=."
            )
        return check_whole("cluster", cluster or 0, 0, self.k - 1)

    def _matrix_places(self, part: int) -> np.ndarray:
        return self._layout.slots[part, : self._layout.columns]

    def _extra_places(self, part: int, every: bool = False) -> np.ndarray:
        layout = self._layout
        return layout.slots[
            part, layout.columns : layout.lead if every or self.family.levels else 0
        ]

    def _index(self, names: list[str]) -> pd.Index:
        return pd.MultiIndex.from_product([range(self.k), names], names=["cluster", "term"])

    def _curve_index(self) -> pd.Index:
        return self._index([term.label for term in self._terms])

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
            shares = listed([f"{share:.0%}" for share in self.proportions])
            first = f"The {units} fall into {self.k} clusters ({basis}), holding {shares} of them."
        sentences = [first]
        if self.criterion == "lgc":
            sentences.append(f"The mixture likelihood, by BIC, chooses k = {self.mixture_k}.")
        elif self.k > 1:
            clarity = _clarity(self.entropy)
            sentences.append(
                f"Who belongs where is {clarity} (entropy {self.entropy:.2f}, where 1 is certain)."
            )
        return sentences

    def _sections(self) -> list[Section]:
        sizes = pd.DataFrame({"share": self.proportions, "std_error": self.proportion_errors}).join(
            self.family_parameters
        )
        sizes = sizes.dropna(axis=1, how="all").rename_axis("cluster")
        selection = self.selection.drop(columns=["starts", "starts_at_best", "aic", "icl"])
        if self.criterion in ("aic", "icl"):
            selection.insert(2, self.criterion, self.selection[self.criterion])
        selection["starts at best"] = [
            f"{row.starts_at_best} of {row.starts}" for row in self.selection.itertuples()
        ]
        selection[""] = np.where(selection.index == self.k, "<- chosen", "")
        sections = [
            section("Number of clusters", selection),
            *self._curve_sections(),
            *self._coefficient_sections("Each cluster's regression"),
        ]
        if self.k > 1:
            sections.insert(1, section("Sizes", sizes))
            if self.membership_encoding.width > 1:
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
        if self._terms:
            chosen += " Smooth terms were penalised B-splines, smoothed in each cluster by REML."
        return (
            f"We fitted mixtures of {self.family.title} regressions with the "
            f"{self.family.link_name} link by maximum likelihood, from many starting points."
            f"{chosen} Standard errors come from the mixture's observed information, given that "
            "number."
        )

    def _fields(self) -> dict[str, Any]:
        choice = self._attributes("k", "criterion", "mixture_k")
        fit = self._attributes("loglik", "aic", "bic", "proportions", "sigma", "entropy")
        tables = self._attributes("selection", "membership", "family_parameters", "smooths")
        return choice | fit | tables | self._model_fields()

    def _plots(self) -> dict[str, Callable[..., list[Panel]]]:
        return {
            "clusters": partial(panels.clusters, self),
            "selection": partial(panels.selection, self),
            **self._curve_plots(),
            **self._checks(),
        }


def _clarity(entropy: float) -> str:
    if entropy >= 0.8:
        return "clear"
    return "fairly clear" if entropy >= 0.6 else "uncertain"


def _likeliest(chances: pd.DataFrame) -> pd.Series:
    values = chances.to_numpy()
    labels = pd.Series(np.nan_to_num(values).argmax(axis=1), chances.index, name="cluster")
    missing = np.isnan(values[:, 0])
    return labels.astype("Int64").mask(missing) if missing.any() else labels
