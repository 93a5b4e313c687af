"""Running the examinations under one error rate, and weighing what they find."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flexlogit import limits, progress
from flexlogit.analyses.explore import hidden, shapes
from flexlogit.analyses.explore.hidden import Variation
from flexlogit.analyses.explore.shapes import Examination, Explanation
from flexlogit.design.dataset import Dataset
from flexlogit.design.formula import Input
from flexlogit.options import ExploreOptions
from flexlogit.results.exploration import Examined, Finding
from flexlogit.results.model import Model
from flexlogit.results.smooth import SmoothModel

_HIDDEN_SHARE = 0.25  # Of the error rate; the covariates' tests share the rest equally.
_TOO_CLOSE = 4.0  # In evidence: a Bayes factor of about 7.


@dataclass(frozen=True)
class Bend:
    """A covariate whose effect is not straight, and its explanations in order of evidence."""

    p_value: float  # Corrected for the whole search.
    best: Explanation
    others: list[Explanation]


class Explorer:
    def __init__(self, options: ExploreOptions, dataset: Dataset) -> None:
        self.sources = shapes.examinable(dataset)
        self.dataset = dataset = dataset.along(self.sources)
        self.options, self.alpha = options, options.alpha
        self.plain = shapes.curves(options, dataset, [])
        self.notes = [note for note in self.plain.notes if "-dispersed" not in note]
        self.tests: list[Examined] = []
        self.looks_for_hidden = hidden.is_identified(dataset)
        self.hidden_share = (_HIDDEN_SHARE if self.sources else 1.0) * self.looks_for_hidden
        # Bonferroni's correction, which holds however the tests depend on each other.
        self.shape_factor = len(shapes.KINDS) * len(self.sources) / (1 - self.hidden_share or 1)
        self.bends: list[Bend] = []  # The strongest first.
        self.k = 0

    def findings(self) -> list[Finding]:
        self._examine_covariates()
        variation = []
        if self.looks_for_hidden:
            variation = self._examine_rows()
        elif self.dataset.random:
            self.notes.append("Clusters were not examined, since the model has random effects.")
        else:
            self.notes.append(
                "Clusters and over-dispersion were not examined, since such single outcomes cannot "
                "show them. If rows share a person or a site, name it in groups=."
            )
        found = [self._bend_finding(bend) for bend in self.bends]
        return sorted(found + variation, key=lambda each: -each.evidence)

    def _examine_covariates(self) -> None:
        draws = min(max(1_999, math.ceil(5 * self.shape_factor / self.alpha)), limits.DRAWS)
        for done, source in enumerate(self.sources):
            progress.report(f"Examining {source.label}", done, len(self.sources) + 1)
            with progress.listening(None):
                examination = Examination(self.options, self.dataset, source, draws)
                self._record(examination)
        self.bends.sort(key=lambda bend: -bend.best.evidence)
        # A bend in one covariate echoes in any that is correlated with it.
        if len(self.bends) > 1:
            together = self._joint().smooths["p_nonlinear"].to_numpy()
            echoes = [
                place for place in range(1, len(together)) if not together[place] <= self.alpha
            ]
            self._drop(echoes, "the other curves and thresholds")

    def _record(self, examination: Examination) -> None:
        tests = [
            Examined(examination.source.label, shape, p, min(p * self.shape_factor, 1.0))
            for shape, p in examination.p_values.items()
        ]
        self.tests += tests
        p_value = min((each.p_value for each in tests), default=1.0)
        if p_value <= self.alpha:
            best, *others = examination.explanations(self.plain)
            self.bends.append(Bend(p_value, best, others))

    def bent_sources(self) -> list[Input]:
        return [bend.best.source for bend in self.bends]

    def _joint(self) -> SmoothModel:
        return shapes.curves(self.options, self.dataset, self.bent_sources())

    def _drop(self, places: list[int], cause: str) -> None:
        for place in places:
            label = self.bends[place].best.source.label
            self.notes.append(f"An apparent bend in {label} is explained by {cause}.")
        self.bends = [bend for place, bend in enumerate(self.bends) if place not in places]

    def _departure(self, model: Model) -> np.ndarray:
        """What a model adds to the plain one's linear predictor, within the range that matters."""
        link = model.predict(scale="link").dropna().to_numpy()
        plain = self.plain.predict(scale="link").dropna().to_numpy()
        if self.dataset.family.can_separate:
            link, plain = np.clip(link, -25, 25), np.clip(plain, -25, 25)
        return link - plain

    def _examine_rows(self) -> list[Finding]:
        progress.report("Examining the rows", len(self.sources), len(self.sources) + 1)
        with progress.listening(None):
            variations = self._variations()
        self.tests += [
            Examined("(rows)", each.kind, each.p_value, self._corrected(each))
            for each in variations
            if each.kind != "errors"
        ]
        best = variations[0]
        if best.kind == "errors" and best.evidence > 0:
            self.notes.append(
                "The errors are skewed, heavy-tailed or unequal in spread, "
                "which explains them better than clusters do."
            )
        if best.kind == "errors":
            variations = [each for each in variations if each.kind == "overdispersed"] or variations
            best = variations[0]
        if not self._holds(best):
            return []
        self.k = best.k
        finding = Finding(
            kind=best.kind,
            term="(rows)",
            description=best.description,
            p_value=self._corrected(best),
            evidence=best.evidence,
            effect=best.effect,
            rival=_close_rival(best, variations[1:]),
        )
        return [finding]

    def _variations(self) -> list[Variation]:
        """Adjusted for the bends, unless the variation explains them away."""
        adjusted = hidden.examine(self.dataset, self.options.seed, self._fitted_bends())
        if not self.bends or not self._holds(adjusted[0]):
            return adjusted
        # Hidden variation bends the average curve. A shape must pay its way beside it.
        without = hidden.examine(self.dataset, self.options.seed)
        complexity = sum(bend.best.complexity for bend in self.bends)
        same = [each for each in without if each.kind == adjusted[0].kind]
        gains_little = same and 2 * (adjusted[0].loglik - same[0].loglik) < complexity + _TOO_CLOSE
        if gains_little and self._holds(without[0]):
            self._drop(list(range(len(self.bends))), "the variation between rows")
            return without
        return adjusted

    def _fitted_bends(self) -> np.ndarray | None:
        if not self.bends:
            return None
        model = self.bends[0].best.model if len(self.bends) == 1 else self._joint()
        departure = self._departure(model)
        return departure if departure.std() > 1e-9 else None

    def _corrected(self, variation: Variation) -> float:
        return min(variation.p_value * 2 / self.hidden_share, 1.0)

    def _holds(self, variation: Variation) -> bool:
        are_clusters = variation.kind == "clusters" and variation.evidence > 0
        is_chosen = are_clusters or variation.kind == "overdispersed"
        return is_chosen and self._corrected(variation) <= self.alpha

    def _bend_finding(self, bend: Bend) -> Finding:
        best = bend.best
        departure = self._departure(best.model)
        variance = np.cov(departure, aweights=shapes.row_counts(self.dataset), ddof=0)
        return Finding(
            kind=shapes.KINDS[best.shape],
            term=best.source.label,
            description=best.description,
            p_value=bend.p_value,
            evidence=best.evidence,
            effect=math.sqrt(variance),
            rival=_close_rival(best, bend.others),
        )


def _close_rival(
    best: Explanation | Variation, others: Sequence[Explanation | Variation]
) -> str | None:
    """The runner-up, if the data cannot tell it from the best."""
    close = (each for each in others if best.evidence - each.evidence < _TOO_CLOSE)
    return next((each.description for each in close), None)
