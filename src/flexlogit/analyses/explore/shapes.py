"""Examining covariates for a curve, a step or a kink."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from flexlogit.analyses.change.fitting import threshold_model
from flexlogit.analyses.change.problem import ChangeProblem
from flexlogit.analyses.smooth import smooth_model
from flexlogit.design.dataset import Dataset
from flexlogit.design.formula import Formula, Input, SmoothRequest
from flexlogit.errors import DataError, FitError
from flexlogit.methods.change.evidence import location_cost
from flexlogit.methods.change.intervals import ratio_cutoff
from flexlogit.options import ExploreOptions, SmoothOptions, ThresholdOptions
from flexlogit.report.document import number
from flexlogit.results import axes
from flexlogit.results.model import Model
from flexlogit.results.smooth import SmoothModel
from flexlogit.results.threshold import ThresholdModel

_FEWEST_VALUES, _FEWEST_CUT = 3, 5  # For a curve, and for a threshold.
KINDS = {"curve": "curve", "step": "threshold", "segmented": "threshold"}


@dataclass(frozen=True)
class Explanation:
    source: Input
    shape: str
    model: Model
    complexity: float  # Of its flexibility and its search, in twice the log-likelihood.
    evidence: float  # Twice the log Bayes factor against the plain model.

    @property
    def description(self) -> str:
        model = self.model
        if isinstance(model, SmoothModel):
            return f"a curve in {self.source.label} (edf {model.smooths['edf'].iloc[0]:.1f})"
        assert isinstance(model, ThresholdModel)
        kind = "step" if self.shape == "step" else "change of slope"
        size = model.effects.loc["difference", "estimate"]
        where = axes.spelled_location(model.strongest.location, model.variable, self.shape)
        return f"a {kind} of {number(size)} {where}"

    @property
    def term(self) -> str:
        """As a formula writes it beside the straight line, with a threshold's location fixed."""
        model, name = self.model, self.source.spelling
        if not isinstance(model, ThresholdModel) or model.variable.is_date:
            return f"s({name})"
        at = f"{model.strongest.location:.12g}"
        return (
            f"I({name} > {at})" if self.shape == "step" else f"I(({name} - {at}) * ({name} > {at}))"
        )


def examinable(dataset: Dataset) -> list[Input]:
    frame = dataset.frames.items[0]
    alone = [term[0] for term in dataset.formula.terms if len(term) == 1]
    numeric = [
        each for each in alone if each.treatment == "plain" and not dataset.variables[each].levels
    ]
    return [each for each in numeric if np.unique(frame.numbers(each)).size >= _FEWEST_VALUES]


def shapes_of(dataset: Dataset, source: Input) -> list[str]:
    """A threshold lies in a column, not an expression."""
    distinct = np.unique(dataset.frames.items[0].numbers(source)).size
    return list(KINDS) if source.column == source.label and distinct >= _FEWEST_CUT else ["curve"]


def row_counts(dataset: Dataset) -> np.ndarray:
    return dataset.response.read(dataset.frames.items[0]).shares


def with_curves(formula: Formula, sources: list[Input]) -> Formula:
    return replace(formula, smooths=tuple(map(SmoothRequest, sources)))


def curves(options: ExploreOptions, dataset: Dataset, sources: list[Input]) -> SmoothModel:
    changed = replace(dataset, formula=with_curves(dataset.formula, sources))
    return smooth_model(options.turned(SmoothOptions), changed)


class Examination:
    """One covariate's three tests and, if asked for, its three fits."""

    def __init__(
        self, options: ExploreOptions, dataset: Dataset, source: Input, draws: int
    ) -> None:
        self.options, self.dataset, self.source = options, dataset, source
        self.p_values: dict[str, float] = {}
        self._problems: dict[str, ChangeProblem] = {}
        for shape in shapes_of(dataset, source):
            try:
                if shape == "curve":
                    self.p_values[shape] = float(self._curve.smooths["p_nonlinear"].iloc[0])
                else:
                    problem = ChangeProblem(dataset, self._options(shape, draws))
                    self.p_values[shape], self._problems[shape] = problem.verdict.p_value, problem
            except DataError, FitError:  # Too tied, or already fitted by other terms.
                continue
        self.p_values = {shape: p for shape, p in self.p_values.items() if not math.isnan(p)}

    @cached_property
    def _curve(self) -> SmoothModel:
        return curves(self.options, self.dataset, [self.source])

    def _options(self, shape: str, draws: int | None = None) -> ThresholdOptions:
        at = self.source.label
        return self.options.turned(ThresholdOptions, at=at, shape=shape, draws=draws, breaks=1)

    def _threshold(self, shape: str) -> ThresholdModel:
        return threshold_model(self._options(shape), self._problems[shape])

    def explanations(self, plain: SmoothModel) -> list[Explanation]:
        """The best first. Each likelihood is averaged over what was searched, not maximised."""
        models: dict[str, Model] = {shape: self._threshold(shape) for shape in self._problems}
        scale = 1.0
        if "curve" in self.p_values:
            models["curve"] = self._curve
            scale = 1.0 if plain.family.has_scale else self._curve.dispersion
            if self.dataset.dependence and not self.dataset.random:
                scale = self._curve.summaries[0].design_effect
                step = models.get("step")  # What a curve misses of a step passes for dependence.
                if isinstance(step, ThresholdModel) and step.loglik > self._curve.loglik:
                    usual = ratio_cutoff(True, self.options.level, math.inf)
                    scale = min(scale, 2 * step.strongest.cutoff / usual)
        found = []
        for shape, model in models.items():
            gain = 2 * (model.loglik - plain.loglik) / scale
            if isinstance(model, ThresholdModel):
                complexity = self._location_complexity(model, scale) + math.log(max(gain, 1.0))
            else:
                complexity = self._curve.summaries[0].complexity
            found.append(Explanation(self.source, shape, model, complexity, gain - complexity))
        return sorted(found, key=lambda each: -each.evidence)

    def _location_complexity(self, model: ThresholdModel, scale: float) -> float:
        values = self.dataset.frames.items[0].numbers(self.source)
        stops, ratios = model.strongest.stops, 2 * (model.loglik - model.strongest.heights) / scale
        counts = np.bincount(stops.searchsorted(values), row_counts(self.dataset), stops.size + 1)
        return location_cost(stops, np.cumsum(counts)[:-1], ratios, model.shape == "step")
