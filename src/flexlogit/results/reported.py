"""What is asked of any fitted model for a paper, and of models pooled over imputations."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import pandas as pd

from flexlogit.errors import OptionError
from flexlogit.options import StudyOptions
from flexlogit.report.document import Panel, Section, section
from flexlogit.results import surfaces
from flexlogit.results.base import Result
from flexlogit.results.curves import CurvedModel
from flexlogit.results.estimates import exponentiated
from flexlogit.results.panels import forest, smooth
from flexlogit.results.paper import differences, effects, landmarks, subgroups, terms, validation
from flexlogit.results.paper.study import Study
from flexlogit.results.paper.traces import Trace


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Reported(Result):
    @property
    def _members(self) -> effects.Members:
        return [cast(CurvedModel, self)]

    def _remade(self, members: effects.Members) -> Any:
        return members[0]

    @property
    def _lead(self) -> CurvedModel:
        return self._members[0]

    @cached_property
    def tests(self) -> pd.DataFrame:
        """A row for each term, with a factor's or an interaction's coefficients tested jointly.

        `statistic` is Wald's chi-square on `df`, and is referred to F if `df_residual` is finite. A
        curve or a threshold has its own test, and the chi-square that has its p-value.
        """
        return terms.tests(self._members)

    def effect(
        self,
        column: str,
        scale: str | None = None,
        values: Any = None,
        by: str | None = None,
        data: Any = None,
        *,
        per: float | str | None = None,
        level: float | None = None,
        cluster: int | None = None,
    ) -> pd.DataFrame:
        """How the prediction changes with a column, averaged over the rows by their weights.

        By default each level is set against the baseline, the higher of two values against the
        lower, and otherwise one unit more than each row has against what it has.

        Parameters
        ----------
        scale
            The "difference", "ratio" or "odds_ratio" of the two averages. "model" gives the model's
            own adjusted ratio or difference, as in its coefficients. The default is the difference,
            if the model has risks or means.
        values
            Values or levels, each to be set against the first.
        by
            A column or an expression, in each of whose groups to average.
        data
            The rows to average over; by default those of the fit.
        per
            A number of units; "sd", across one SD about the mean; or "iqr", across the quartiles.
        cluster
            In a mixture, the cluster whose effect it is; by default the whole population's.
        """
        level = self._lead._level(level)
        scale = scale or ("model" if self._lead.family.is_relative else "difference")
        return effects.effect(self._members, column, scale, values, per, by, data, level, cluster)

    def subgroups(
        self,
        columns: str | Sequence[str],
        exposure: str | None = None,
        scale: str = "model",
        values: Any = None,
        *,
        per: float | str | None = None,
        level: float | None = None,
    ) -> pd.DataFrame:
        """The exposure's `effect` in each group, with `p_interaction` against their being equal.

        Each column gets a fit in which it interacts with the exposure. That is by default the
        formula's first column, or a threshold's; a curve is taken across its quartiles. A column
        may be an expression such as "age >= 60", and a measurement is split at its median.
        """
        level = self._lead._level(level)
        return subgroups.subgroups(self._members, columns, exposure, scale, values, per, level)

    def validate(
        self, data: Any = None, *, folds: int = 10, level: float | None = None
    ) -> validation.Validation:
        """The AUC, the Brier score, and the calibration's slope, intercept and curve.

        Without new `data` they are cross-validated: the whole fit is repeated without each of the
        `folds`, and groups, PSUs or stretches of a series stay together.
        """
        if len(self._members) > 1:
            raise OptionError("Validate each imputation's model, in `models`.")
        return validation.validate(self, data, folds, self._lead._level(level))

    def curve(
        self,
        term: str | None = None,
        reference: Any = None,
        *,
        scale: str = "ratio",
        at: Any = None,
        points: int = 200,
        range: Any = None,
        derivative: bool = False,
        data: Any = None,
        level: float | None = None,
        cluster: int | None = None,
    ) -> pd.DataFrame:
        """The model along a column, with a pointwise interval and a simultaneous band.

        Every term that reads the column moves with it, and other columns are `typical`.

        Parameters
        ----------
        term
            As in `smooths`, or any column of numbers. Not needed if there is only one curve, or
            for a threshold's own variable.
        reference
            The value that others are compared with, in the column's own units; "median", "mean",
            "nadir" or "peak"; or a dict of those by column. For ratios it defaults to the median.
        scale
            "ratio": odds, risk or rate ratios (differences if the link has none). "link": their
            logarithms, centred over the data unless there is a reference. "response": adjusted
            probabilities or means.
        at, points
            The column's values; by default, `points` of them spread over the `range`.
        range
            The lowest and highest values, over which the band holds; by default the data's.
        derivative
            The slope instead: of the response on that scale, and otherwise of the link.
        data
            With the response scale: average over these rows, instead of using typical values.
        cluster
            In a mixture, the cluster whose curve it is.
        """
        trace = Trace(self._members, term, scale, cluster, is_slope=derivative, data=data)
        level = self._lead._level(level)
        return trace.against(reference).table(at, points, trace.ends(range), level)

    def curves(self, reference: Any = None) -> pd.DataFrame:
        """Every default `curve` in one long table, with its covariate's values in `at`."""
        lead, tables = self._lead, []
        index = lead._curve_index()
        if lead._own_terms:
            index = pd.Index([*(each.label for each in lead._own_terms), *index], name="term")
        labels = [each.label for each in lead.curve_terms()]
        index = index[index.get_level_values(-1).isin(labels)]
        if index.empty:
            raise OptionError("The model has no s() term, so it has no curve.")
        for key in index:
            cluster, label = key if isinstance(key, tuple) else (None, key)
            table = self.curve(label, reference, cluster=cluster)
            tables.append(table.set_axis(["at", *table.columns[1:]], axis=1))
        joined = pd.concat(tables, keys=index, names=index.names)
        return joined.reset_index(index.names).reset_index(drop=True)

    def surface(
        self,
        term: str | None = None,
        *,
        scale: str = "response",
        points: int = 50,
        level: float | None = None,
        cluster: int | None = None,
    ) -> pd.DataFrame:
        """Predictions on a grid of `points` by `points` over the bulk of a te() term's two columns,
        with the others `typical`. The scale is "response" or "link".
        """
        lead = self._lead
        first, *others = surfaces.surface_terms(lead, term)
        if others or len(self._members) > 1:
            raise OptionError(
                f"Name one surface, as in {first.label!r}."
                if others
                else "Each of `models` has its own surface."
            )
        return surfaces.table(lead, first, scale, points, lead._level(level), lead._part(cluster))

    def curve_difference(
        self,
        column: str | None = None,
        by: str | None = None,
        levels: Any = None,
        *,
        scale: str = "ratio",
        at: Any = None,
        points: int = 200,
        range: Any = None,
        data: Any = None,
        level: float | None = None,
        cluster: int | None = None,
    ) -> pd.DataFrame:
        """One of two `levels` of a factor against the first, along a column, as in `curve`.

        `p_value` tests that their curves are the same, and `p_interaction` that they are parallel
        on the link scale. Both need the model's own data, and are blank for curves in a mixture.
        """
        trace = differences.traced(
            self._members, column, by, levels, scale=scale, cluster=cluster, data=data
        )
        table = trace.table(at, points, trace.ends(range), self._lead._level(level))
        return table.assign(**differences.p_values(trace))

    def nadir(
        self, term: str | None = None, *, level: float | None = None, cluster: int | None = None
    ) -> pd.Series:
        """Where a curve is lowest, thin tails aside, with its interval.

        `inside` is the posterior probability that this is a turning point, and not just an end.
        """
        trace = Trace(self._members, term, cluster=cluster)
        return landmarks.extreme(trace, 1, self._lead._level(level))

    def peak(
        self, term: str | None = None, *, level: float | None = None, cluster: int | None = None
    ) -> pd.Series:
        """Where a curve is highest. See `nadir`."""
        trace = Trace(self._members, term, cluster=cluster)
        return landmarks.extreme(trace, -1, self._lead._level(level))

    def value_at(
        self,
        response: float,
        term: str | None = None,
        *,
        data: Any = None,
        level: float | None = None,
        cluster: int | None = None,
    ) -> pd.DataFrame:
        """Each value of a column at which this risk or mean is reached: 0.5 gives the LD50.

        Other columns are typical, or averaged over `data`. An end that lies beyond the data is
        infinite.
        """
        trace = Trace(self._members, term, "response", cluster, data=data)
        return landmarks.crossings(trace, response, self._lead._level(level))

    def study(self, **options: Any) -> Study:
        """The model with the tables and figures of a paper. See `options.StudyOptions`."""
        StudyOptions.check_names(options)
        return Study.of(self, StudyOptions(**options))

    def report(self, path: str | os.PathLike[str] | None = None, **options: Any) -> str:
        """One self-contained HTML page, which is also written to `path` if one is given.

        With any of the options of `study`, it is that study's report.
        """
        return Result.report(self.study(**options) if options else self, path)

    def _test_sections(self) -> list[Section]:
        """Only if some term has several coefficients, and so no p-value of its own."""
        blocks = [each.term for each in self._lead.encoding.column_blocks]
        if len(set(blocks)) == len(blocks) or self._lead.is_shrunk:
            return []
        table = self.tests.assign(df=self.tests["df"].map("{:.3g}".format))
        return [section("Tests of whole terms", table.drop(columns="df_residual"))]

    def _curve_p_values(self, label: str, cluster: int | None) -> dict[str, float]:
        labels = [each.label for each in self._lead._terms]
        if label not in labels:
            return {"threshold": self.tests["p_value"].iloc[-1]} if self._lead._own_tests() else {}
        row = cast(Any, self).smooths.iloc[(cluster or 0) * len(labels) + labels.index(label)]
        return {"overall": row["p_value"], "non-linear": row["p_nonlinear"]}

    def _curve_plots(self) -> dict[str, Callable[..., list[Panel]]]:
        lead = self._lead
        clusters = range(lead._parts) if lead.about.verb == "cluster" else [None]

        def curve(
            term: str | None = None,
            reference: Any = None,
            scale: str = "ratio",
            range: Any = None,
            band: Any = "both",
            p_values: bool = True,
        ) -> list[Panel]:
            panels = []
            for name in [term] if term else [each.label for each in lead.curve_terms()]:
                for cluster in clusters:
                    trace = Trace(self._members, name, scale, cluster).against(reference)
                    ends = trace.shown(range)
                    anchor = None if trace.anchor is None else trace.user(trace.anchor)
                    table = self.curve(name, anchor, scale=scale, range=ends, cluster=cluster)
                    tests = self._curve_p_values(trace.terms[0].label, cluster) if p_values else {}
                    panels.append(smooth.curve(trace, table, band, tests))
            return panels

        def difference(
            scale: str = "ratio", range: Any = None, band: Any = "both", p_values: bool = True
        ) -> list[Panel]:
            panels = []
            for column, by in differences.pairs(lead):
                first, *others = lead.variable_named(by).levels
                for other in others:
                    trace = differences.traced(
                        self._members, column, by, (first, other), scale=scale
                    )
                    table = trace.table(None, 200, trace.ends(trace.shown(range)), lead.about.level)
                    found = differences.p_values(trace).values() if p_values else ()
                    tests = dict(zip(("any difference", "in shape"), found, strict=False))
                    panels.append(smooth.curve(trace, table, band, tests))
            return panels

        plots: dict[str, Callable[..., list[Panel]]] = (
            {"curve": curve} if lead.curve_terms() else {}
        )

        def surface(term: str | None = None, scale: str = "response") -> list[Panel]:
            own = surfaces.surface_terms(lead, term)
            return [
                surfaces.panel(lead, each, scale, part or 0) for each in own for part in clusters
            ]

        if any(each.partner for each in lead._terms) and len(self._members) == 1:
            plots["surface"] = surface
        return (
            plots | {"difference": difference}
            if differences.pairs(lead) and lead._parts == 1
            else plots
        )

    def _forest_plots(self) -> dict[str, Callable[..., list[Panel]]]:
        lead, table = self._lead, cast(Any, self).coefficients
        table = lead._in_readable_units(table[table.index.get_level_values(-1) != "Intercept"])

        def panels(
            subgroups: str | Sequence[str] | None = None,
            exposure: str | None = None,
            scale: str = "model",
        ) -> list[Panel]:
            words = effects.scale_name(lead, scale), effects.is_logarithmic(lead, scale)
            if subgroups is not None:
                found = self.subgroups(subgroups, exposure, scale)
                return forest.subgroups(found, *words, lead.about.level)
            if exposure or scale != "model" or table.empty:
                raise OptionError("This forest plot needs subgroups.")
            shown = exponentiated(table) if words[1] else table
            return forest.estimates(shown, *words, lead.about.level)

        return {"forest": panels} if lead._variables else {}

    def _panels(self) -> list[Panel]:
        """The tables have the coefficients, and a difference for each level could fill pages."""
        plots = self._plots()
        levels = sum(each.by is not None for each in self._lead.curve_terms())
        kinds = [
            kind for kind in plots if kind != "forest" and (kind != "difference" or levels < 5)
        ]
        return [panel for kind in kinds for panel in plots[kind]()]
