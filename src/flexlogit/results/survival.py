"""What a model of risk sets adds: its concordance; and with times, risks and their checks."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any, Self

import numpy as np
import pandas as pd

from flexlogit import limits
from flexlogit.design.encoding import Variable
from flexlogit.design.frame import Frame
from flexlogit.design.grouping import group_codes
from flexlogit.design.scenario import Scenario
from flexlogit.design.strata import stratum_codes, with_risk_sets
from flexlogit.engine.chunks import Chunks
from flexlogit.engine.matrix import Matrix
from flexlogit.errors import LimitError, OptionError, check_between, require
from flexlogit.families import Family
from flexlogit.fitting.conditional.cox import Cox
from flexlogit.fitting.rows import Rows
from flexlogit.inference import concordance, hazards
from flexlogit.inference.derived import Derived
from flexlogit.inference.hazards import Baseline
from flexlogit.report.document import Layer, Panel, Section, listed, p_phrase, section
from flexlogit.results import axes
from flexlogit.results.baselines import with_intercepts
from flexlogit.results.mixed import MixedModel
from flexlogit.results.paper.effects import Contrast
from flexlogit.tables.columns import label_of
from flexlogit.tables.levels import Census, learn_levels

_MOST_TIMES, _MOST_DRAWN_ROWS, _MOST_DRAWN_LEVELS = 100, 5_000, 6
_WHOLE = "(all terms)"


@dataclass(frozen=True)
class Hazards:
    baseline: Baseline
    factors: tuple[Variable, ...]  # Of the strata.
    combinations: tuple[int, ...]  # Each stratum's place among all those of the factors' levels.
    follow_up: tuple[float, float]
    checks: dict[str, tuple[float, ...]]

    def __post_init__(self) -> None:
        count = prod(len(each.levels) for each in self.factors)
        require(all(0 <= each < count for each in self.combinations), "a stratum is unknown")


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class SurvivalModel(MixedModel):
    # Each has one entry once it has been found from the rows, which saving does.
    known_hazards: list[Hazards] = field(default_factory=list)
    known_concordance: list[tuple[float, ...]] = field(default_factory=list)

    def complete(self) -> None:
        super().complete()
        if self.family.is_relative:
            self._survival_fields()

    @property
    def concordance(self) -> pd.Series:
        """Harrell's, within any strata or sets, on the rows of the fit. See `validate` too."""
        if not self.family.is_relative:
            raise OptionError("This is for Surv() and strata(). For the AUC, use validate().")
        if not self.known_concordance:
            frame, response = self._frame(None, (), {}), self.response
            outcome, codes = response.read(frame), stratum_codes(frame, response)
            times = [frame.numbers(each) for each in response.times]
            found = concordance.in_risk_sets(outcome, self.link_at(frame), times, codes)
            keys = self.sampling[0].units if self.sampling else []
            units = group_codes(frame, *keys) if keys else None if times else codes
            cells = concordance.with_interval(*found, outcome.counts, units, self.about.level)
            self.known_concordance.append(tuple(map(float, cells)))
        return pd.Series(self.known_concordance[0], ["estimate", "std_error", "ci_low", "ci_high"])

    @property
    def _has_hazards(self) -> bool:
        return self.family.distribution.compared == "times"

    @property
    def _hazards(self) -> Hazards:
        if not self._has_hazards:
            raise OptionError("This is for a model of a time to event: Surv(time, event) ~ terms.")
        if not self.known_hazards:
            self.known_hazards.append(self._found_hazards(self._frame(None, (), {})))
        return self.known_hazards[0]

    def _found_hazards(self, frame: Frame) -> Hazards:
        assert self.sampling is not None
        (plan, design), response, values = self.sampling, self.response, self.estimates.values
        times = np.array([frame.numbers(each) for each in response.times])
        matrix = self._matrix([each.read(frame) for each in self._variables], len(frame))
        rows = Rows(
            matrix, response.read(frame), with_risk_sets(plan.sample(frame), frame, response), times
        )
        baseline = Baseline.of(Cox(Chunks([rows]), self.family), values, design)
        factors = []
        for each in response.strata:
            levels = learn_levels(each.label, [Census.of(frame.labels(each))])[0]
            own = Variable(each, levels, 0.0, (0.0, len(levels) - 1.0))
            factors.append(replace(own, typical=float(np.bincount(own.read(frame)).argmax())))
        codes, joint = stratum_codes(frame, response), np.zeros(len(frame), dtype=np.int64)
        for factor in factors:
            joint = joint * len(factor.levels) + factor.read(frame)
        combinations = joint[np.unique(codes, return_index=True)[1]]
        span = float(times[0].min()) if len(times) > 1 else 0.0, float(times[-1].max())
        checks = self._checked(rows)
        return Hazards(baseline, tuple(factors), tuple(combinations.tolist()), span, checks)

    def _checked(self, rows: Rows) -> dict[str, tuple[float, ...]]:
        """A curve, or a threshold's changes, is checked as one column: its part of the fit."""
        assert self.sampling is not None
        values, places = self.estimates.values, self._places(0)
        directions, owners, units = [], [], np.eye(values.size)
        for place, block in zip(places[1:], self.encoding.column_blocks[1:], strict=False):
            directions.append(units[place])
            owners.append(block.term)
        parts = [(term.label, places[term.columns]) for term in self._terms]
        for label, own in [*parts, *((each, np.arange(places[0])) for each in self._own_tests())]:
            directions.append(values[own] @ units[own])
            owners.append(label)
        if not owners:
            return {}
        columns = rows.matrix.products(np.array(directions))
        columns = (columns.T - columns.mean(axis=1)).T / (columns.std(axis=1)[:, None] + 1e-100)
        outcome = replace(rows.outcome, offset=rows.eta(values))
        cox = Cox(Chunks([replace(rows, matrix=Matrix.of(columns), outcome=outcome)]), self.family)
        names = list(dict.fromkeys(owners))
        terms = [
            *(np.flatnonzero(np.equal(owners, each)) for each in names),
            np.arange(len(owners)),
        ]
        found = hazards.proportionality(cox, np.zeros(len(owners)), terms, self.sampling[1])
        return dict(zip([*names, _WHOLE], map(tuple, found.tolist()), strict=True))

    @cached_property
    def proportional_hazards(self) -> pd.DataFrame:
        """For each term and for all, a score test against its hazard ratio changing with time."""
        checks = self._hazards.checks
        cells = np.reshape(list(checks.values()), (-1, 3))
        return pd.DataFrame(
            cells, pd.Index(list(checks), name="term"), ["statistic", "df", "p_value"]
        )

    def at_horizon(self, horizon: float) -> Self:
        """The same model, as one of the risk of the event by this time.

        Its `predict`, `curve`, `effect`, `subgroups` and `validate` are then about that risk. With
        late entry, it is the risk for someone who is followed from the earliest start.
        """
        found, check = self._hazards, check_between("horizon", horizon, -np.inf, np.inf)
        if not found.follow_up[0] <= check <= found.follow_up[1]:
            ends = " to ".join(f"{each:g}" for each in found.follow_up)
            raise OptionError(f"horizon must lie within the follow-up, which runs from {ends}.")
        count = prod(len(each.levels) for each in found.factors)
        if count > limits.LEVELS:
            raise LimitError(f"Risks can be given for {limits.LEVELS:,} strata, and not {count:,}.")
        # A combination of levels that no row has is given no risk, with an interval of 0 to 1.
        values, slopes, variances = (
            np.full(count, -20.0),
            np.zeros((count, self.estimates.values.size)),
            np.full(count, 400.0),
        )
        places = list(found.combinations)
        values[places], slopes[places], variances[places] = found.baseline.bounded_at(check)
        response = replace(self.response, family=Family.of("binomial", "cloglog"), horizon=check)
        model = with_intercepts(self, found.factors, values, slopes, variances, response)
        origin = self.origin and replace(self.origin, horizon=check)
        found_anew: dict[str, Any] = {"known_hazards": [], "known_concordance": []}
        return replace(model, origin=origin, term_moments=dict(self.term_moments), **found_anew)

    def survival(
        self,
        by: str | None = None,
        values: Any = None,
        times: Any = None,
        data: Any = None,
        level: float | None = None,
    ) -> pd.DataFrame:
        """Adjusted survival: the mean of every row's predicted curve, with pointwise intervals.

        Parameters
        ----------
        by, values
            Set this column to each of its levels in turn, or to these values. A column of numbers
            is by default set to its quartiles.
        times
            By default those of the events, or a hundred among them.
        data
            The rows to average over; by default those of the fit.
        """
        found, level = self._hazards, self._level(level)
        if times is None:
            times = np.unique(found.baseline.table[1][found.baseline.table[2] > 0])
            times = times[axes.thinned(times.size, _MOST_TIMES)]
        times = np.atleast_1d(times).tolist()
        last = self.at_horizon(found.follow_up[1])
        frame, shares = data if isinstance(data, tuple) else last._weighted_frame(data)
        names, scenarios = ["All"], [Scenario.of(last._variables, self.raw, frame)]
        if by is not None:
            contrast = Contrast.of(last, by, frame, values)
            contrast = Contrast.of(last, by, frame, per="iqr") if contrast.is_step else contrast
            names, scenarios = contrast.user_values, contrast.scenarios(last, frame)
        offset, whole = self.response.offset(frame), (np.zeros(len(frame), dtype=np.int64), 1)
        offset, cells = np.zeros(len(frame)) if offset is None else offset, []
        for model in map(self.at_horizon, times):
            sums = (model._sums(each, offset, shares, whole, None, False) for each in scenarios)
            risks, gradients = map(np.concatenate, zip(*sums, strict=True))
            found_risks = Derived.of(model.estimates, gradients, np.clip(risks, 1e-100, 1 - 1e-15))
            logs = -np.log1p(-found_risks.values)  # The interval is on the scale of log(−log S).
            factors = np.exp(np.minimum(found_risks.margins(level) / logs / np.exp(-logs), 300))
            cells.append(
                [1 - risks, found_risks.std_errors, *np.exp([-logs * factors, -logs / factors])]
            )
        index = pd.MultiIndex.from_product([names, times], names=[by or "group", "time"])
        table = np.transpose(cells, (2, 0, 1)).reshape(-1, 4)
        return pd.DataFrame(table, index, ["estimate", "std_error", "ci_low", "ci_high"])

    def _hazard_caveats(self) -> list[str]:
        if not self._has_hazards or self.proportional_hazards.empty:
            return []
        p_values = self.proportional_hazards["p_value"]
        if not p_values[_WHOLE] < 0.05:
            return []
        names = list(p_values.drop(_WHOLE).loc[lambda p: p <= max(p.min(), 0.01)].index)
        return [
            f"The hazards are not proportional ({p_phrase(p_values[_WHOLE])}), most plainly for "
            f"{listed(names)}. Its hazard ratio is an average over the follow-up."
        ]

    def _survival_sections(self) -> list[Section]:
        if not self._has_hazards or self.proportional_hazards.empty:
            return []
        table = self.proportional_hazards.astype({"df": int})
        return [section("Tests of proportional hazards", table)]

    def _survival_fields(self) -> dict[str, Any]:
        names = ["concordance"] * self.family.is_relative + [
            "proportional_hazards"
        ] * self._has_hazards
        return self._attributes(*names)

    def _survival_plots(self) -> dict[str, Callable[..., list[Panel]]]:
        def panels(by: str | None = None, values: Any = None) -> list[Panel]:
            few = (
                v
                for v in self._variables
                if v.source.column
                and (0 < len(v.levels) <= _MOST_DRAWN_LEVELS or v.extent == (0, 1))
            )
            by = by or next((each.source.column for each in few), None)
            frame, shares = self._weighted_frame(None)
            rows = axes.thinned(len(frame), _MOST_DRAWN_ROWS)
            table = self.survival(
                by, values, data=(frame.take(rows), shares[rows] / shares[rows].sum())
            )
            layers, start = [], self._hazards.follow_up[0]
            for color, (name, own) in enumerate(table.groupby(level=0, sort=False)):
                x = np.append(start, own.index.get_level_values("time"))
                y = np.vstack([np.ones(4), own.to_numpy()]).T
                label = by and f"{by} = {label_of(name)}"
                ends = np.repeat(x, 2)[1:], np.repeat(y[2:], 2, axis=1)[:, :-1]
                layers += [Layer("band", *ends, color=color), Layer("step", x, y[0], label, color)]
            return [Panel("Adjusted survival", self.response.times[-1].label, "Survival", layers)]

        is_possible = self._has_hazards and self.training is not None
        if is_possible and prod(len(each.levels) for each in self._hazards.factors) <= _MOST_TIMES:
            return {"survival": panels}
        return {}
