"""One model fitted to each of several imputations, and combined by Rubin's rules."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from flexlogit.errors import DataError, OptionError
from flexlogit.inference.derived import Derived
from flexlogit.inference.estimates import Estimates
from flexlogit.report.document import Panel, Section, p_phrase, section
from flexlogit.results import axes
from flexlogit.results.estimates import as_ratios, derived_table, for_display
from flexlogit.results.paper import terms
from flexlogit.results.paper.effects import Members
from flexlogit.results.reported import Reported


def pool(models: Iterable[Any]) -> Pooled:
    """Combine the same model's fits to several imputed data sets, by Rubin's rules.

    The result has coefficients, tests, effects, curves and subgroups, as one model does.
    """
    members = tuple(models) if isinstance(models, Iterable) else ()
    if len(members) < 2 or not all(
        isinstance(each, Reported) and len(each._members) == 1 for each in members
    ):
        raise OptionError(
            "pool takes a list of two or more fitted models, one for each imputation."
        )
    lead = members[0]
    if any(each._parts > 1 for each in members):
        raise OptionError(
            "Clusters need not be the same ones in each imputation, so mixtures cannot be pooled."
        )

    def form(model: Any) -> tuple[Any, ...]:
        labels = [each.label for each in model.curve_terms()]
        return model.about.verb, model.family, model.response.outcome, model.event, labels

    for each in members:
        if form(each) != form(lead) or not each.coefficients.index.equals(lead.coefficients.index):
            raise DataError(
                "These models differ in their outcome, terms or levels. Fit the same call to each "
                "imputation; for thresholds, fix their number with breaks=."
            )
    counts = [each.n_events for each in members]
    events = None if None in counts else round(np.mean(counts))
    notes = list(dict.fromkeys(note for each in members for note in each.notes))
    return Pooled(about=replace(lead.about, events=events), notes=notes[:12], models=members)


def _independent(estimates: np.ndarray, errors: np.ndarray, df: float) -> Derived:
    """Of figures whose covariances are not needed."""
    nothing = np.zeros((estimates.size, 0))
    return Derived.of(Estimates(estimates, np.diag(errors**2), nothing, df), np.eye(estimates.size))


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Pooled(Reported):
    models: tuple[Any, ...]

    @property
    def _members(self) -> Members:
        return self.models

    def _remade(self, members: Members) -> Pooled:
        return pool(members)

    @cached_property
    def coefficients(self) -> pd.DataFrame:
        """With `missing`, the share of each one's variance that is due to the imputation."""
        found, index = terms.coefficients(self.models), self._lead.coefficients.index
        table = derived_table(found, index, self.about.level, False)
        return table.assign(missing=found.products()[-1] / found.std_errors**2)

    def ratios(self) -> pd.DataFrame:
        self._lead.ratios()
        return as_ratios(self.coefficients.drop(columns="missing"))

    @cached_property
    def smooths(self) -> pd.DataFrame:
        """Each curve's mean edf, and its tests combined."""
        cells = np.array([each.smooths.to_numpy()[:, :3] for each in self.models])
        rows = [
            (
                edf.mean(),
                terms.pooled_test(edf, p).p_value,
                terms.pooled_test(edf - 1, bent).p_value,
            )
            for edf, p, bent in cells.transpose(1, 2, 0)
        ]
        return pd.DataFrame(rows, self._lead.smooths.index, ["edf", "p_value", "p_nonlinear"])

    @cached_property
    def thresholds(self) -> pd.DataFrame:
        """Each location, pooled with the standard error that its interval implies."""
        lead: Any = self._lead
        if not lead._own_tests():
            raise OptionError("The model has no threshold.")
        z, found = special.ndtri((1 + self.about.level) / 2), []
        for model in self.models:
            own = np.array(model.bends(model.variable))[model._order]
            found.append(
                _independent(own[:, 0], np.abs(own[:, 1:] - own[:, :1]).max(axis=1) / z, np.inf)
            )
        index = pd.Index([each or "1" for each in lead._labels()], name="threshold")
        table = derived_table(Derived.pooled(found), index, self.about.level, False)
        table = table[["estimate", "ci_low", "ci_high"]].clip(*lead.variable.extent)
        table = table.apply(lambda each: axes.on_axis(each.to_numpy(), lead.variable.is_date))
        return table.rename(columns={"estimate": "location"})

    def predict(self, data: Any, scale: str = "response", **options: Any) -> Any:
        """The mean of the models' predictions."""
        if options.get("interval"):
            raise OptionError("Pooled intervals come from curve() and effect().")
        return sum(each.predict(data, scale, **options) for each in self.models) / len(self.models)

    @property
    def title(self) -> str:
        return f"{self._lead.title}, pooled"

    def _finding(self) -> list[str]:
        sentences = [f"{len(self.models)} imputations were pooled by Rubin's rules."]
        for label, row in self.smooths.iterrows():
            sentences.append(
                f"For {label}, {p_phrase(row['p_value'])} for any association, and "
                f"{p_phrase(row['p_nonlinear'])} against a straight line."
            )
        return sentences

    def _sections(self) -> list[Section]:
        lead, level = self._lead, self.about.level
        table = lead._in_readable_units(self.coefficients)
        shown = for_display(table.drop(columns="missing"), lead.family, table.index == "Intercept")
        sections = [section("Thresholds", self.thresholds, level)] if lead._own_tests() else []
        sections += [section("Curves (edf 1 is a straight line)", self.smooths)] * bool(lead._terms)
        shown = shown.assign(due_to_imputation=table["missing"])
        return [*sections, section("Coefficients", shown, level), *self._test_sections()]

    def _method(self) -> str:
        return (
            f"{self._lead._method()} Estimates and curves from {len(self.models)} imputations were "
            "pooled by Rubin's (1987) rules, with Barnard and Rubin's (1999) degrees of freedom. "
            "Tests were combined by the D1 rule, or for curves and thresholds D2 (Li, Meng, "
            "Raghunathan and Rubin, 1991)."
        )

    def _fields(self) -> dict[str, Any]:
        names = ["coefficients", "tests", "smooths"] + ["thresholds"] * bool(
            self._lead._own_tests()
        )
        return {"imputations": len(self.models)} | self._attributes(*names)

    def _plots(self) -> dict[str, Callable[..., list[Panel]]]:
        return self._curve_plots() | self._forest_plots()
