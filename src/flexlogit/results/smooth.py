"""The result of `smooth`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from flexlogit.report.document import Panel, Section, listed, number, p_phrase
from flexlogit.results.regression import Regression


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class SmoothModel(Regression):
    """A regression, which may be partly linear or additive."""

    deviance: float

    @property
    def title(self) -> str:
        if self.response.times or self.response.strata:
            return "Cox regression" if self.response.times else "Conditional logistic regression"
        if self._terms:
            return "Smooth regression"
        family = self.family
        name = {"logit": "logistic", "probit": "probit"}.get(family.link_name, "")
        if family.is_least_squares or (name and family.distribution.variance == "tested"):
            return f"{name or 'linear'} regression".capitalize()
        return " ".join(filter(None, [family.title, name, "regression"])).capitalize()

    def _finding(self) -> list[str]:
        if self.is_shrunk:
            ranked = list(self.importance.index[:5]) if self._has_moments else []
            return [
                "Every term is shrunk, for prediction. So there are no p-values, and intervals "
                "are credible ones.",
                *[f"Predictions vary most with {listed(ranked)}."] * bool(ranked),
            ]
        if not self._terms:
            kind = "mixed model" if self.random else "regression"
            return [f"With no s() term, this is the ordinary {kind}.", *self._hazard_caveats()]
        sentences, outcome = (
            [],
            "The hazard" if self.response.times else self.response.outcome.label,
        )
        for term, each in zip(self._terms, self.summaries, strict=True):
            name = term.covariate.source.label
            if term.by and term.level is not None:
                name += f" where {term.by.source.label} is {term.by.levels[term.level]}"
            elif term.by:
                name = f"{term.by.source.label} along {name}"
            if term.partner:
                name += f" and {term.partner.source.label}"
            if np.isnan(each.p_value):
                sentences.append(f"The association with {name} cannot be tested: see the notes.")
            elif term.partner:
                words = "interact" if each.p_value < 0.05 else "show no clear interaction"
                sentences.append(f"{name} {words} ({p_phrase(each.p_value)}).")
            elif term.is_cyclic and each.p_value < 0.05:
                sentences.append(f"{outcome} has a cycle in {name} ({p_phrase(each.p_value)}).")
            elif each.p_nonlinear < 0.05:
                sentences.append(
                    f"The association with {name} is curved "
                    f"({p_phrase(each.p_nonlinear)} against a straight line)"
                    f"{', in detail that the chosen smoothing leaves out' * (each.edf < 1.5)}."
                )
            elif each.p_value < 0.05 and np.isnan(each.p_nonlinear):
                sentences.append(f"{outcome} is associated with {name} ({p_phrase(each.p_value)}).")
            elif each.p_value < 0.05:
                sentences.append(
                    f"{outcome} is associated with {name} ({p_phrase(each.p_value)}), and a "
                    f"straight line may be enough for it ({p_phrase(each.p_nonlinear)})."
                )
            else:
                sentences.append(
                    f"There is no clear association with {name} ({p_phrase(each.p_value)})."
                )
        return sentences + self._curve_caveats() + self._hazard_caveats()

    def _sections(self) -> list[Section]:
        closing = self._fit_section(deviance=number(self.deviance, 5))
        fixed = [*self._curve_sections(), *self._coefficient_sections(), *self._test_sections()]
        return [*fixed, *self._random_sections(), *self._survival_sections(), closing]

    def _method(self) -> str:
        return f"We fitted {self._described()}.{self._estimation()}"

    def _fields(self) -> dict[str, Any]:
        return self._attributes("deviance", "tests") | self._fit_fields()

    def _plots(self) -> dict[str, Callable[..., list[Panel]]]:
        return (
            self._curve_plots()
            | self._random_plots()
            | self._survival_plots()
            | self._checks()
            | self._forest_plots()
        )
