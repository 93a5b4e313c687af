"""A fitted mixture's assignments and predictions."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Unpack

import numpy as np
import pandas as pd

from flexlogit import limits
from flexlogit.design.encoding import Encoding, Variable
from flexlogit.design.formula import Input
from flexlogit.design.frame import Frame
from flexlogit.design.grouping import joint_levels
from flexlogit.design.response import Response
from flexlogit.design.scenario import Scenario
from flexlogit.engine.matrix import Matrix
from flexlogit.errors import FlexlogitWarning, OptionError, check_whole, require
from flexlogit.families import Family
from flexlogit.methods.cluster import mixture
from flexlogit.methods.cluster.layout import Layout, Spread
from flexlogit.methods.cluster.units import Units
from flexlogit.results import axes
from flexlogit.results.curves import CurvedModel
from flexlogit.results.model import Gradient, Linear
from flexlogit.results.random import Averaged, RandomPart
from flexlogit.results.reported import Reported
from flexlogit.results.units import as_units
from flexlogit.tables.files import open_table
from flexlogit.tables.levels import in_order
from flexlogit.tables.table import ReadOptions, Table

_FAR = 0.5  # Beyond a cluster's own range, in widths of that range.


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class MixtureModel(Reported, CurvedModel):
    k: int
    criterion: str
    shared: tuple[bool, ...]
    membership_encoding: Encoding
    groups: Input | None
    within: Spread
    censoring: tuple[float, ...]  # The floor and the ceiling, if there is either.
    spikes: tuple[tuple[float, float], ...] = ()  # Values that are set aside, with their shares.
    # A row for each cluster: each variable's lowest value among its own rows, and then the highest.
    extents: np.ndarray
    partition: np.ndarray | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.membership_encoding.check_scaling()
        family, width, effects = self.family, self.encoding.width, self.within.effects
        require(1 <= self.k <= limits.CLUSTERS and len(self.shared) == width, "sizes differ")
        require(len(effects) <= 3 and all(len(each) == width for each in effects), "sizes differ")
        require(len(self.censoring) in (0, 2 * family.is_least_squares), "impossible limits")
        has_form = self._plain_family.distribution.overdispersed
        require(bool(has_form) or not self.within.errors, "the family has no such spread")
        require(self.estimates.values.size == self._layout.size, "arrays differ in size")
        shapes = (0, 0), (self.k, 2 * len(self.encoding.variables))
        require(self.extents.shape in shapes, "arrays differ in size")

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

    def assign(
        self, data: Any = None, by_group: bool = False, **reading: Unpack[ReadOptions]
    ) -> pd.DataFrame:
        """Each row's likeliest `cluster`, and the probability of each as `posterior_0` and so on.

        If `data` lacks the outcome, these rest on the membership model alone. `by_group` gives a
        row for each of the `groups`.
        """
        table = None
        if data is not None:
            table = open_table(data, self.wanted(self._observed(self.response)), reading)
        chances = self.posterior if table is None else self._chances(table)
        if by_group:
            frame = self._frame(table, [self._grouping("by_group")], {})
            codes, names = joint_levels([frame.labels(self._grouping("by_group"))])
            own = chances.iloc[slice(None) if frame.kept is None else frame.kept]
            chances = own.groupby(names[codes]).first().loc[list(in_order(names))]
            chances = chances.rename_axis(self._grouping("by_group").label)
        return pd.concat([_likeliest(chances), chances.add_prefix("posterior_")], axis=1)

    def own_range(self, cluster: int, variable: Variable) -> tuple[float, float]:
        """Of a variable, among the rows that most likely belong to the cluster."""
        if self.extents.size and variable in self.encoding.variables:
            ends = self.extents[cluster].reshape(2, -1)[:, self.encoding.variables.index(variable)]
            if ends[0] < ends[1] and not variable.levels:
                return float(ends[0]), float(ends[1])
        return variable.extent

    def _grouping(self, option: str) -> Input:
        if self.groups is None:
            raise OptionError(f"{option} needs a model that was fitted with groups=.")
        return self.groups

    def _beyond(self, cluster: int, variable: Variable, values: np.ndarray) -> str | None:
        """Words for the cluster's range, if some values lie far outside it."""
        low, high = ends = self.own_range(cluster, variable)
        if (
            ends == variable.extent
            or (abs(values - (low + high) / 2) <= (0.5 + _FAR) * (high - low)).all()
        ):
            return None
        span = " to ".join(axes.spelled(each, variable.is_date) for each in ends)
        return f"Cluster {cluster} has rows only where {variable.source.label!r} is {span}"

    def _warn_of_gaps(self, frame: Frame, cluster: int | None) -> None:
        clusters = range(self.k) if cluster is None else [cluster]
        for part in clusters if self.extents.size else ():
            for variable in self.encoding.variables:
                if words := self._beyond(part, variable, variable.read(frame)):
                    message = f"{words}. Its regression is extrapolated far beyond that."
                    warnings.warn(message, FlexlogitWarning, stacklevel=3)

    @property
    def _plain_family(self) -> Family:
        censored = replace(self.family, name="censored", limits=self.censoring)
        return censored if self.censoring else self.family

    @cached_property
    def _layout(self) -> Layout:
        width = self.membership_encoding.width
        return Layout(self._plain_family, self.shared, width, self.k, spread=self.within)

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

    def _response_in(self, table: Table) -> Response:
        """New rows need have no weights."""
        given = {"counts": self.response.counts, "weights": self.response.weights}
        absent = (name for name, each in given.items() if each and not table.has(each.label))
        return replace(self.response, **dict.fromkeys(absent))  # type: ignore[arg-type]

    def _chances(self, table: Table) -> pd.DataFrame:
        response = self._response_in(table)
        if all(table.has(name) for name in response.outcome.columns):
            frame = response.informative(self._frame(table, self._observed(response), {}))
            chances = self._posterior(frame, response)
        else:
            frame = self._frame(table, (), {})
            chances = self._posterior(frame, None)
        return pd.DataFrame(frame.spread(chances), frame.index)

    def _units(self, frame: Frame, response: Response) -> tuple[Units, np.ndarray | slice]:
        """A row in a spike says nothing of its group's cluster."""
        x, z = self._columns([each.read(frame) for each in self._variables], len(frame))
        if self.criterion == "lgc":  # A partition assigns by fit alone, whatever the parts' sizes.
            z = np.zeros_like(z)
        units, rows = as_units(frame, x, z, response, self.groups)
        if self.spikes:
            counts = units.outcome.counts * ~np.isin(units.outcome.y, np.array(self.spikes)[:, 0])
            units = replace(units, outcome=replace(units.outcome, counts=counts))
        return units, rows

    def _posterior(self, frame: Frame, response: Response | None) -> np.ndarray:
        """With no response to go by, this is the prior. A unit that is all in spikes has none."""
        layout, point = self._layout, self.estimates.values
        if response is None or not len(frame):
            z = self._columns([each.read(frame) for each in self._variables], len(frame))[1]
            return mixture.prior(z, layout, point).T
        units, rows = self._units(frame, response)
        chances = np.where(units.sizes > 0, mixture.posterior(units, layout, point), np.nan).T[rows]
        return np.eye(self.k)[chances.argmax(axis=1)] if self.criterion == "lgc" else chances

    def _level_chances(self, frame: Frame, part: int | None) -> np.ndarray:
        if part is not None:
            return super()._level_chances(frame, part)
        shares = self._posterior(frame, None).T
        return np.sum([shares[c] * self._level_chances(frame, c) for c in range(self.k)], axis=0)

    def _is_averaged(self, part: int | None) -> bool:
        """Whether the linear predictor is the link of a mean over several parts."""
        return part is None and (self.k > 1 or bool(self.spikes))

    def fitted_family(self, part: int | None = None) -> Family:
        family = self._layout.families(self.estimates.values)[part or 0]
        return replace(family, limits=()) if self._is_averaged(part) else family

    def _mean_within(self, own: np.ndarray, x: np.ndarray) -> Family | Averaged:
        """What takes a cluster's linear predictor to its mean."""
        layout = self._layout
        family = layout.family.with_extras(own[layout.extras])
        if not self.within.effects:
            return family
        spread = layout.root(own).T @ np.array(self.within.effects) @ x
        return Averaged(family, np.linalg.norm(spread, axis=0))

    def _random_part(
        self, rows: Scenario | Frame, levels: list[np.ndarray | None] | None, part: int | None
    ) -> RandomPart:
        if self._is_averaged(part) or not self.within.effects:
            return super()._random_part(rows, levels, part)
        rows = Scenario.of(self._variables, (), rows) if isinstance(rows, Frame) else rows
        own = self._layout.unpack(self.estimates.values)[part or 0]
        return RandomPart(
            0.0, 0.0, self._mean_within(own, self._columns(rows.values, rows.size)[0])
        )

    def _mean_gradient(self, own: np.ndarray, x: np.ndarray, eta: np.ndarray) -> np.ndarray:
        """Of a cluster's mean, in its coefficients and then in the parameters of its spread."""
        layout, family = self._layout, self._mean_within(own, x)
        slopes = family.mean_slopes(eta)
        gradient = np.zeros((layout.lead, eta.size))
        gradient[: layout.columns] = slopes[0] * x
        gradient[layout.columns : layout.columns + len(slopes) - 1] = slopes[1:]
        is_curved = self.censoring or (self.within.effects and not self.family.is_least_squares)
        first = layout.columns if self.censoring else layout.extras.stop
        for place in range(first, layout.lead) if is_curved else ():
            step = 1e-5 * (abs(own[place]) + 1e-3) * (np.arange(own.size) == place)
            low, high = (self._mean_within(own + side * step, x).mean(eta) for side in (-1, 1))
            gradient[place] = (high - low) / (2 * step[place])
        return gradient

    def _with_spikes(self, mean: np.ndarray) -> np.ndarray:
        return mean + sum(share * (value - mean) for value, share in self.spikes)

    def _link_of(self, mean: np.ndarray) -> np.ndarray:
        is_chance = self.family.link.means[1] == 1 and not self.family.levels
        return self.fitted_family().eta(np.clip(mean, 1e-300, 1 - 1e-16) if is_chance else mean)

    def _linear(
        self, values: list[np.ndarray], offset: np.ndarray, errors: str | None, part: int | None
    ) -> Linear:
        eta, gradient, variance = self._linearised(values, offset, errors, part)
        if errors is None:
            return eta, None
        return eta, np.sqrt(self.estimates.std_errors(gradient.T) ** 2 + variance)

    def _gradients(
        self, rows: Scenario, offset: np.ndarray, part: int | None, on_link: bool
    ) -> tuple[np.ndarray, list[Gradient]]:
        scale, offset = ("link", 0 * offset) if on_link else ("response", offset)
        eta, gradient, _ = self._linearised(rows.values, offset, scale, part)
        places, matrix = np.arange(len(gradient)), Matrix.of(gradient)
        if on_link:
            return eta, [(places, matrix, 1.0)]
        family = self._random_part(rows, None, part).family
        return family.mean(eta), [(places, matrix, family.mean_slopes(eta)[0])]

    def _linearised(
        self, values: list[np.ndarray], offset: np.ndarray, errors: str | None, part: int | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | float]:
        """eta, its gradient, and any variance from spikes.

        With no part, eta links to the mean Σ π μ, of gradient Σ π ∂μ + Σ (μ − mean) ∂π.
        """
        layout, (x, z) = self._layout, self._columns(values, len(offset))
        table = layout.unpack(self.estimates.values)
        etas = table[:, : layout.columns] @ x + offset
        gradient = np.zeros((layout.size + 1, len(offset) * bool(errors)))
        if not self._is_averaged(part):
            own, eta, slots = table[part or 0], etas[part or 0], layout.slots[part or 0]
            if errors == "response":
                slope = np.maximum(self._mean_within(own, x).mean_slopes(eta)[0], 1e-300)
                gradient[slots[: layout.lead]] = self._mean_gradient(own, x, eta) / slope
            if errors:
                gradient[slots[: layout.columns]] = x
            return eta, gradient[:-1], 0.0
        chances = mixture.prior(z, layout, self.estimates.values)
        means = np.array(
            [self._mean_within(own, x).mean(at) for own, at in zip(table, etas, strict=True)]
        )
        mean = (chances * means).sum(axis=0)
        eta = self._link_of(whole := self._with_spikes(mean))
        if errors is None:
            return eta, gradient[:-1], 0.0
        for place, slots in enumerate(layout.slots):
            own = self._mean_gradient(table[place], x, etas[place])
            gradient[slots[: layout.lead]] += chances[place] * own
            gradient[slots[layout.lead :]] += chances[place] * (means[place] - mean) * z
        rest = 1 - sum(share for _, share in self.spikes)
        slope, variance = np.maximum(self.fitted_family().mean_slopes(eta)[0], 1e-150), 0.0
        if self.spikes:  # Their shares are multinomial.
            apart = sum(share * (value - whole) ** 2 for value, share in self.spikes)
            variance = (apart + rest * (mean - whole) ** 2) / self.about.rows
        return eta, rest * gradient[:-1] / slope, variance / slope**2

    @property
    def choices(self) -> dict[str, Any]:
        return {"k": self.k, "spread": bool(self.within or self.spikes or self.censoring)}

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
        return layout.slots[part, layout.extras if every or self.family.levels else slice(0)]

    def _index(self, names: list[str]) -> pd.Index:
        return pd.MultiIndex.from_product([range(self.k), names], names=["cluster", "term"])

    def _curve_index(self) -> pd.Index:
        return self._index([term.label for term in self._terms])


def _likeliest(chances: pd.DataFrame) -> pd.Series:
    values = chances.to_numpy()
    labels = pd.Series(np.nan_to_num(values).argmax(axis=1), chances.index, name="cluster")
    missing = np.isnan(values[:, 0])
    return labels.astype("Int64").mask(missing) if missing.any() else labels
