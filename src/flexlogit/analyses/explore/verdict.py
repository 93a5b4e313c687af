"""Weighing what the examinations found, and fitting the model that comes out on top."""

import math
from dataclasses import replace

import numpy as np

from flexlogit import limits, progress
from flexlogit.analyses import change
from flexlogit.analyses.cluster import analysis as cluster
from flexlogit.analyses.cluster.options import ClusterOptions
from flexlogit.analyses.explore import hidden, shapes
from flexlogit.analyses.explore.hidden import Variation
from flexlogit.analyses.explore.shapes import Examination, Explanation
from flexlogit.analyses.job import Job
from flexlogit.analyses.smooth import analysis as smooth
from flexlogit.design.dataset import Dataset
from flexlogit.design.formula import Input
from flexlogit.errors import FormulaError, check_between
from flexlogit.results.exploration import Examined, Exploration, Finding
from flexlogit.results.model import Model
from flexlogit.results.smooth import SmoothModel
from flexlogit.tables.files import open_table

_HIDDEN_SHARE = 0.25  # Of the error rate; the covariates' tests share the rest equally.
_TOO_CLOSE = 4.0  # In evidence: a Bayes factor of about 7.


def analyse(job: Job, alpha: float) -> Exploration:
    check_between("alpha", alpha, 1e-4, 0.5)
    job.refuse_partitions("explore")
    job = replace(job, data=open_table(job.data, job.request.wanted(), job.reading))
    with job.loaded() as dataset:
        if dataset.formula.smooths or () not in dataset.formula.terms:
            raise FormulaError(
                "explore starts from the plain model: give it an intercept, and no s() terms."
            )
        search = _Search(job, dataset, alpha)
        findings = search.findings()
    return Exploration(
        about=job.about("explore", dataset, {"alpha": None if alpha == 0.05 else alpha}),
        notes=search.notes,
        alpha=alpha,
        found=tuple(findings),
        tests=tuple(search.tests),
        best=_best(job, dataset, findings, search),
    )


class _Search:
    def __init__(self, job: Job, dataset: Dataset, alpha: float) -> None:
        self.job, self.dataset, self.alpha = job, dataset, alpha
        self.plain = shapes.curves(job, dataset, [])
        self.notes = [note for note in self.plain.notes if "over-dispersed" not in note]
        self.tests: list[Examined] = []
        self.sources = shapes.examinable(dataset)
        self.looks_for_hidden = hidden.is_identified(dataset)
        self.hidden_share = (_HIDDEN_SHARE if self.sources else 1.0) * self.looks_for_hidden
        # Bonferroni's correction, which holds however the tests depend on each other.
        self.shape_factor = len(shapes.KINDS) * len(self.sources) / (1 - self.hidden_share or 1)
        self.shaped: list[tuple[float, list[Explanation]]] = []
        self.k = 0

    def findings(self) -> list[Finding]:
        self._examine_covariates()
        variation = self._examine_rows() if self.looks_for_hidden else []
        if not self.looks_for_hidden:
            self.notes.append(
                "Clusters and over-dispersion were not examined, since single 0/1 outcomes cannot "
                "show them. If rows share a person or a site, name it in groups=."
            )
        found = [self._shape_finding(p_value, each) for p_value, each in self.shaped]
        return sorted(found + variation, key=lambda each: -each.evidence)

    def _examine_covariates(self) -> None:
        draws = min(max(1_999, math.ceil(5 * self.shape_factor / self.alpha)), limits.DRAWS)
        for done, source in enumerate(self.sources):
            progress.report(f"Examining {source.label}", done, len(self.sources) + 1)
            with progress.listening(None):
                examination = Examination(self.job, self.dataset, source, draws)
                corrected = {
                    shape: min(p * self.shape_factor, 1.0)
                    for shape, p in examination.p_values.items()
                }
                self.tests += [
                    Examined(source.label, shape, examination.p_values[shape], p)
                    for shape, p in corrected.items()
                ]
                if min(corrected.values(), default=1.0) <= self.alpha:
                    self.shaped.append(
                        (min(corrected.values()), examination.explanations(self.plain))
                    )
        self.shaped.sort(key=lambda each: -each[1][0].evidence)
        if (
            len(self.shaped) > 1
        ):  # A bend in one covariate echoes in any that is correlated with it.
            together = self._joint().smooths["p_nonlinear"].to_numpy()
            echoes = [
                place for place in range(1, len(together)) if not together[place] <= self.alpha
            ]
            self._drop(echoes, "the other curves and thresholds")

    def shaped_sources(self) -> list[Input]:
        return [explanations[0].source for _, explanations in self.shaped]

    def _joint(self) -> SmoothModel:
        return shapes.curves(self.job, self.dataset, self.shaped_sources())

    def _drop(self, places: list[int], cause: str) -> None:
        for place in places:
            self.notes.append(
                "An apparent bend in "
                f"{self.shaped[place][1][0].source.label} is explained by {cause}."
            )
        self.shaped = [each for place, each in enumerate(self.shaped) if place not in places]

    def _departure(self, model: Model) -> np.ndarray:
        """What a model adds to the plain one's linear predictor, within the range that matters."""
        link, plain = (
            each.predict(scale="link").dropna().to_numpy() for each in (model, self.plain)
        )
        if self.dataset.family.name != "gaussian":
            link, plain = np.clip(link, -25, 25), np.clip(plain, -25, 25)
        return link - plain

    def _examine_rows(self) -> list[Finding]:
        progress.report("Examining the rows", len(self.sources), len(self.sources) + 1)
        with progress.listening(None):
            shape = None
            if self.shaped:
                shape = self._departure(
                    self.shaped[0][1][0].model if len(self.shaped) == 1 else self._joint()
                )
            variations = hidden.examine(
                self.dataset,
                self.job.seed,
                shape if shape is not None and shape.std() > 1e-9 else None,
            )
            if self.shaped and self._holds(variations[0]):
                # Hidden variation bends the average curve. A shape must pay its way beside it.
                without = hidden.examine(self.dataset, self.job.seed)
                charge = sum(explanations[0].charge for _, explanations in self.shaped)
                same = [each for each in without if each.kind == variations[0].kind]
                if (
                    same
                    and 2 * (variations[0].loglik - same[0].loglik) < charge + _TOO_CLOSE
                    and self._holds(without[0])
                ):
                    self._drop(list(range(len(self.shaped))), "the variation between rows")
                    variations = without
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
        if not self._holds(best):
            return []
        self.k = best.k
        close = [
            each.description
            for each in variations[1:]
            if best.evidence - each.evidence < _TOO_CLOSE
        ]
        return [
            Finding(
                best.kind,
                "(rows)",
                best.description,
                self._corrected(best),
                best.evidence,
                best.effect,
                close[0] if close else None,
            )
        ]

    def _corrected(self, variation: Variation) -> float:
        return min(variation.p_value * 2 / self.hidden_share, 1.0)

    def _holds(self, variation: Variation) -> bool:
        is_chosen = variation.kind == "overdispersed" or (
            variation.kind == "clusters" and variation.evidence > 0
        )
        return is_chosen and self._corrected(variation) <= self.alpha

    def _shape_finding(self, p_value: float, explanations: list[Explanation]) -> Finding:
        best = explanations[0]
        close = [
            each.description
            for each in explanations[1:]
            if best.evidence - each.evidence < _TOO_CLOSE
        ]
        departure, counts = self._departure(best.model), shapes.row_counts(self.dataset)
        effect = math.sqrt(np.cov(departure, aweights=counts, ddof=0))
        return Finding(
            shapes.KINDS[best.shape],
            best.source.label,
            best.description,
            p_value,
            best.evidence,
            effect,
            close[0] if close else None,
        )


def _best(job: Job, dataset: Dataset, findings: list[Finding], search: _Search) -> Model:
    """Fitted through the same door as a user's own call, so that the call shown repeats it."""
    kind = findings[0].kind if findings else "plain"
    if job.request.groups:  # Where groups is left out, a dot would take that column for a term.
        job = replace(job, request=replace(job.request, formula=str(dataset.formula)))
    if kind == "clusters":
        return cluster.analyse(job, ClusterOptions(k=search.k))
    if kind == "threshold":
        best = search.shaped[0][1][0]
        alone = replace(job, request=replace(job.request, groups=None))
        return change.fit(alone, change.ChangeOptions(best.source.label, best.shape))
    request = job.request
    if search.shaped:
        request = replace(
            request, formula=str(shapes.with_curves(dataset.formula, search.shaped_sources()))
        )
    if not any(each.term == "(rows)" for each in findings):
        request = replace(request, groups=None)
    return smooth.analyse(replace(job, request=request))
