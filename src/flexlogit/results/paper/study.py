"""A model with what a paper reports beside it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import pandas as pd

from flexlogit.design import editing
from flexlogit.errors import OptionError
from flexlogit.options import StudyOptions
from flexlogit.report.document import Document, Panel, Section, section
from flexlogit.report.tables import flattened
from flexlogit.results import axes
from flexlogit.results.base import Result
from flexlogit.results.panels import forest
from flexlogit.results.paper import comparison, effects, tabulation
from flexlogit.results.paper.subgroups import exposure_of

_TURNING = 0.9  # The probability at which a curve is said to turn.


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Study(Result):
    """`parts` has each table by its name, and the results `threshold` and `validation`."""

    model: Any
    options: StudyOptions
    exposure: str
    parts: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Any, options: StudyOptions) -> Self:
        lead = model._lead
        exposure = exposure_of(lead, options.exposure)
        study = cls(
            about=model.about,
            notes=list(model.notes),
            model=model,
            options=options,
            exposure=exposure,
        )
        study._gather()
        return study

    def _refitted(self, change: Callable[[Any], Any]) -> Any:
        return self.model._remade(
            [change(each.refittable("study")) for each in self.model._members]
        )

    def _gather(self) -> None:
        model, options, exposure, parts = self.model, self.options, self.exposure, self.parts
        lead, models = model._lead, {"Adjusted": model}
        if options.compare:
            others = [options.compare] if isinstance(options.compare, str) else options.compare
            fits = [self._refitted(lambda o, text=text: o.refit(text)) for text in others]  # type: ignore[misc]
            models = comparison.named([*fits, model])
            parts["comparison"] = comparison.compare(models)
        parts["table"] = tabulation.table(
            models, options.exposure, quantiles=options.quantiles and {exposure: options.quantiles},
            per={exposure: options.per} if options.per else None, crude=True, labels=options.labels,
        )  # fmt: skip
        self.notes.extend(parts["table"].attrs["notes"])
        contrast = effects.Contrast.usual(lead, exposure, per=options.per)
        given = {"per": options.per} if contrast.is_step else {"values": contrast.user_values}
        scales = ["difference", *["ratio"] * (lead.family.distribution.means[0] == 0)]
        risks = model
        if options.horizon is not None:
            if not lead.response.times:
                raise OptionError("horizon is for a model of a time to event.")
            risks = model._remade([each.at_horizon(options.horizon) for each in model._members])
        scales = ["model"] if risks._lead.family.is_relative else scales
        parts["effects"] = pd.concat(
            {
                effects.scale_name(risks._lead, s): risks.effect(exposure, s, **given)
                for s in scales
            },
            names=["scale"],
        )
        own = [t for t in lead.curve_terms() if t.covariate.source.columns == [exposure]]
        if len(own) == 1 and lead._parts == 1:
            for name in ("nadir", "peak"):
                if (found := getattr(model, name)(exposure))["inside"] >= _TURNING:
                    parts[name] = found
        if options.value_at is not None:
            parts["value_at"] = risks.value_at(options.value_at, exposure)
        if options.threshold:
            if self.about.verb != "smooth":
                raise OptionError("threshold is for a model fitted by smooth.")
            parts["threshold"] = self._refitted(
                lambda o: o.refit(editing.plain(o.formula, exposure), verb="threshold", at=exposure)
            )
        if options.subgroups:
            parts["subgroups"] = model.subgroups(
                options.subgroup_columns, exposure, per=options.per
            )
        if options.validate or options.validation_data is not None:
            parts["validation"] = risks.validate(options.validation_data)
            self.notes.extend(parts["validation"].notes)

    @property
    def title(self) -> str:
        return str(self.model.title)

    @property
    def _results(self) -> list[Result]:
        return [each for each in self.parts.values() if isinstance(each, Result)]

    def _document(self) -> Document:
        return super()._document().relabelled(self.options.labels)

    def _finding(self) -> list[str]:
        sentences = self.model._finding()
        variable = self.model._lead.variable_named(self.exposure)
        for name, word in (("nadir", "lowest"), ("peak", "highest")):
            if name in self.parts:
                values = axes.from_user(list(self.parts[name].iloc[:3]), variable, name)
                place, low, high = (axes.spelled(each, variable.is_date, 3) for each in values)
                sentences.append(
                    f"The curve is {word} at {self.exposure} = {place} "
                    f"({100 * self.about.level:g}% interval {low} to {high})."
                )
        return sentences + [line for each in self._results for line in each._finding()]

    def _sections(self) -> list[Section]:
        parts, level, flat = self.parts, self.about.level, flattened(self.parts["table"])
        when = "" if self.options.horizon is None else f": risk by {self.options.horizon:g}"
        sections = [
            Section("Crude and adjusted", list(flat.columns), flat.to_numpy().tolist(), labels=2),
            section(f"Averaged over the rows{when}", parts["effects"], level),
        ]
        if "value_at" in parts:
            found = parts["value_at"]
            sections.append(section(f"Where {self.options.value_at:g} is reached", found, level))
        if "subgroups" in parts:
            table = parts["subgroups"].drop(columns="std_error")
            is_repeated = table.index.get_level_values(0).duplicated()
            table["p_interaction"] = table["p_interaction"].mask(is_repeated)
            sections.append(section(f"Subgroups: {self._words[0]}", table, level))
        if "comparison" in parts:
            sections.append(section("Each model against the one before", parts["comparison"]))
        if "threshold" in parts:
            found = parts["threshold"]._sections()
            sections += [replace(s, title=f"Threshold model. {s.title}") for s in found[:2]]
        if "validation" in parts:
            sections += parts["validation"]._sections()
        return sections + self.model._sections()

    @property
    def _words(self) -> tuple[str, bool]:
        lead = self.model._lead
        return effects.scale_name(lead, "model"), effects.is_logarithmic(lead, "model")

    def _method(self) -> str:
        parts = self.parts
        sentences = [
            self.model._method(),
            "Averaged effects are by marginal standardisation, with delta-method intervals.",
        ]
        if self.options.quantiles:
            sentences.append("The test for trend scored each group by its median.")
        if parts.keys() & {"nadir", "peak"}:
            sentences.append(
                "A turning point's interval is from the curve's posterior distribution."
            )
        if "threshold" in parts:
            sentences.append(
                "Under the same adjustment, we also fitted a segmented regression, with a test "
                "that allows for the search and a profile-likelihood interval (Hansen, 2000)."
            )
        if "subgroups" in parts:
            sentences.append(
                "Each set of subgroups came from a model with its interaction with the exposure, "
                "and their estimates were compared by a Wald test."
            )
        if "validation" in parts:
            sentences.append(parts["validation"]._method())
        return " ".join(sentences)

    def _fields(self) -> dict[str, Any]:
        parts = {k: v.to_dict() if isinstance(v, Result) else v for k, v in self.parts.items()}
        return self.model._fields() | {"exposure": self.exposure, "study": parts}

    def _plots(self) -> dict[str, Callable[..., list[Panel]]]:
        plots, parts, reference = self.model._plots(), self.parts, self.options.reference
        if reference is not None:
            draw = plots.get("curve")
            references = reference if isinstance(reference, dict) else {self.exposure: reference}
            plots |= {"curve": partial(draw, reference=references)} if draw else {}
        own: dict[str, Callable[..., list[Panel]]] = {}
        if "threshold" in parts:
            own["threshold"] = next(iter(parts["threshold"]._plots().values()))
        if "subgroups" in parts:
            arguments = parts["subgroups"], *self._words, self.about.level
            own["subgroups"] = lambda: forest.subgroups(*arguments)
        if "validation" in parts and parts["validation"].plot_kinds:
            own["validation"] = parts["validation"]._calibration
        first = {kind: plots[kind] for kind in plots if kind in ("curve", "fit", "clusters")}
        return first | own | {kind: each for kind, each in plots.items() if kind not in first}

    def _panels(self) -> list[Panel]:
        plots = self._plots()
        panels = (panel for kind in plots if kind != "forest" for panel in plots[kind]())
        return [each.relabelled(self.options.labels) for each in panels]
