"""Running the examinations under one error rate, and weighing what they find."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from flexlogit import limits, progress
from flexlogit.analyses.explore import hidden, interactions, rows, shapes
from flexlogit.analyses.explore.hidden import Hidden, Variation
from flexlogit.analyses.explore.interactions import Interaction
from flexlogit.analyses.explore.shapes import Examination, Explanation
from flexlogit.analyses.smooth import smooth_model
from flexlogit.design.dataset import Dataset
from flexlogit.design.formula import Formula, Input, Term, term_label
from flexlogit.errors import DataError, FitError, LimitError
from flexlogit.options import ClusterOptions, ExploreOptions, SmoothOptions
from flexlogit.report.document import listed, number
from flexlogit.results.exploration import Examined, Finding
from flexlogit.results.model import Model
from flexlogit.results.smooth import SmoothModel

# Of the error rate. The covariates' tests for a shape share the rest equally.
_HIDDEN_SHARE = _INTERACTION_SHARE = 0.25
_TOO_CLOSE = 4.0  # In evidence: a Bayes factor of about 7.


@dataclass(frozen=True)
class Bend:
    """A covariate whose effect is not straight, and its explanations in order of evidence."""

    p_value: float  # Corrected for the whole search.
    best: Explanation
    others: list[Explanation]


class Explorer:
    def __init__(self, options: ExploreOptions, dataset: Dataset) -> None:
        self.sources, self.pairs = shapes.examinable(dataset), interactions.pairs(dataset)
        self.dataset = self.usual_rows = dataset = dataset.along(self.sources)
        self.options, self.alpha = options, options.alpha
        self.plain = shapes.curves(options, dataset, [])
        self.notes = [note for note in self.plain.notes if "-dispersed" not in note]
        self.is_exact = any(note.startswith("The fit is exact") for note in self.notes)
        if len(self.pairs) > interactions.MOST_PAIRS:
            self.pairs = self.pairs[: interactions.MOST_PAIRS]
            self.notes.append("Interactions were sought only among the formula's first terms.")
        # Bonferroni's correction, which holds however the tests depend on each other.
        count = sum(len(shapes.shapes_of(dataset, each)) for each in self.sources)
        self.looks_for_hidden = hidden.is_identified(dataset) and not (
            self.is_exact or options.std_errors or dataset.family.is_relative
        )
        shares = [_HIDDEN_SHARE * self.looks_for_hidden, _INTERACTION_SHARE * bool(self.pairs)]
        total = 1.0 if count else sum(shares) or 1.0
        self.hidden_factor, self.pair_factor = (
            2 * total / _HIDDEN_SHARE,
            len(self.pairs) * total / _INTERACTION_SHARE,
        )
        self.shape_factor = count / (1 - sum(shares))
        self.tests: list[Examined] = []
        self.bends: list[Bend] = []  # The strongest first.
        self.interactions: list[Interaction] = []
        self.hidden: Hidden | None = None
        self.variation: Variation | None = None  # What it found, if anything.
        self._examine_terms()

    def _examine_terms(self) -> None:
        self._examine_covariates()
        if not self.is_exact:
            self._examine_pairs()
        if not self.is_exact and (far := rows.influential(self.plain, self.dataset)):
            self.usual_rows = rows.without(self.dataset, far[0])
            self.notes.append(
                f"One row moves the plain fit far by itself: {rows.named(self.dataset, far[0])}, "
                f"whose Cook's distance is {number(far[1], 2)}. Check it."
            )

    def findings(self) -> list[Finding]:
        """Once the rows too have been examined."""
        if self.looks_for_hidden:
            self._examine_rows()
        elif self.dataset.family.is_relative:
            self.notes.append("Clusters were not examined, since rows are compared in risk sets.")
        elif self.dataset.random:
            self.notes.append("Clusters were not examined, since the model has random effects.")
        elif self.options.std_errors:
            self.notes.append("Clusters were not examined, since the rows have known errors.")
        elif not self.is_exact:
            self.notes.append(
                "Clusters and over-dispersion were not examined, since such single outcomes cannot "
                "show them. If rows share a person or a site, name it in groups=."
            )
        found = [*map(self._bend_finding, self.bends), *map(self._pair_finding, self.interactions)]
        if self.variation and self.hidden:
            rivals = (self.hidden.spread, self.hidden.clusters)
            found.append(self._row_finding(self.variation, list(filter(None, rivals))))
        return sorted(found, key=lambda each: -each.evidence)

    @property
    def formula(self) -> Formula:
        """With a curve for each bend, and the interactions."""
        formula = shapes.with_curves(
            self.dataset.formula, [each.best.source for each in self.bends]
        )
        for each in self.interactions:
            formula = formula.with_term(each.term)
        return formula

    def _joint(self) -> SmoothModel:
        if not self.bends and not self.interactions:
            return self.plain
        return smooth_model(
            self.options.turned(SmoothOptions), replace(self.dataset, formula=self.formula)
        )

    def _examine_covariates(self) -> None:
        draws = min(max(1_999, math.ceil(5 * self.shape_factor / self.alpha)), limits.DRAWS)
        for done, source in enumerate(self.sources):
            progress.report(f"Examining {source.label}", done, len(self.sources) + 2)
            with progress.listening(None):
                self._examine(source, draws)
        self.bends.sort(key=lambda bend: -bend.best.evidence)
        if len(self.bends) > 1:
            self._drop_echoes(1, "the other curves and thresholds")

    def _examine(self, source: Input, draws: int) -> None:
        examination = Examination(self.options, self.dataset, source, draws)
        tests = [
            Examined(source.label, shape, p, min(p * self.shape_factor, 1.0))
            for shape, p in examination.p_values.items()
        ]
        self.tests += tests
        p_value = min((each.p_value for each in tests), default=1.0)
        if p_value > self.alpha:
            return
        best, *others = examination.explanations(self.plain)

        def again(dataset: Dataset) -> float:
            return min(
                Examination(self.options, dataset, source, draws).p_values.values(), default=1.0
            )

        if not self._rests_on_a_row(f"bend in {source.label}", best.model, self.plain, again):
            self.bends.append(Bend(p_value, best, others))

    def _rests_on_a_row(
        self, what: str, model: Model, base: Model, p_value: Callable[[Dataset], float]
    ) -> bool:
        """Whether the evidence falls to less than an ordinary test would ask, without one row."""
        row = rows.suspect(model, base, self.dataset)
        if row is None or p_value(rows.without(self.dataset, row)) <= self.alpha / 5:
            return False
        self.notes.append(
            f"An apparent {what} rests on {rows.named(self.dataset, row)} alone, and is not "
            "counted as a finding."
        )
        return True

    def _drop_echoes(self, first: int, cause: str) -> None:
        """A bend echoes in correlated covariates, and so does their product."""
        together = self._joint().smooths["p_nonlinear"].to_numpy()
        places = [place for place in range(first, len(together)) if together[place] > self.alpha]
        for place in places:
            label = self.bends[place].best.source.label
            self.notes.append(f"An apparent bend in {label} is explained by {cause}.")
        self.bends = [bend for place, bend in enumerate(self.bends) if place not in places]

    def _examine_pairs(self) -> None:
        """Beside the bends. Each after the strongest must also hold beside those before it."""
        progress.report("Examining pairs", len(self.sources), len(self.sources) + 2)

        def tested(term: Term, dataset: Dataset = self.dataset) -> Interaction | None:
            with progress.listening(None):
                return interactions.examine(self.options, dataset, self.formula, base, term)

        def holds(found: Interaction) -> bool:
            return found.p_value * self.pair_factor <= self.alpha and found.evidence > 0

        def again(term: Term, dataset: Dataset) -> float:
            return found.p_value if (found := tested(term, dataset)) else 1.0

        base = self._joint() if self.pairs else self.plain
        examined = list(filter(None, map(tested, self.pairs)))
        self.tests += [
            Examined(
                term_label(each.term),
                "interaction",
                each.p_value,
                min(each.p_value * self.pair_factor, 1.0),
            )
            for each in examined
        ]
        for first in sorted(filter(holds, examined), key=lambda each: -each.evidence):
            found = tested(first.term) if self.interactions else first
            what, retest = first.description.removeprefix("an "), partial(again, first.term)
            if found and holds(found) and not self._rests_on_a_row(what, found.model, base, retest):
                self.interactions.append(replace(found, p_value=first.p_value))
                base = found.model
        if self.bends and self.interactions:
            self._drop_echoes(0, "the interactions")

    def _clustered(self, terms: list[str]) -> Hidden:
        firth = False if self.options.firth is False else None
        changes = {"firth": firth, "serial": None, "shared": " + ".join(terms) or None}
        with progress.listening(None):
            return Hidden(self.options.turned(ClusterOptions, **changes))

    def terms(self, leaving_out: Bend | None = None) -> list[str]:
        """Of the bends and interactions, as a formula writes them."""
        found = [each.best.term for each in self.bends if each is not leaving_out]
        return found + [":".join(part.spelling for part in each.term) for each in self.interactions]

    def _examine_rows(self) -> None:
        """Beside the other findings, unless clusters explain those away."""
        progress.report("Examining the rows", len(self.sources) + 1, len(self.sources) + 2)
        try:
            found = self._clustered(self.terms())
            if found.model.k > 1 and self.terms():
                bare = self._clustered([])
                if (
                    bare.model.k > 1
                    and not bare.model.added
                    and bare.solution.bic < found.solution.bic + _TOO_CLOSE
                ):
                    labels = [each.best.source.label for each in self.bends]
                    labels += [term_label(each.term) for each in self.interactions]
                    self.notes.append(
                        f"The clusters explain an apparent effect of {listed(labels)}."
                    )
                    found, self.bends, self.interactions = bare, [], []
        except (DataError, FitError, LimitError) as error:
            self.notes.append(f"Clusters were not examined. {error}")
            return
        self.hidden, model = found, found.model
        variations = list(filter(None, [found.clusters, found.spread]))
        self.tests += [
            Examined("(rows)", each.kind, each.p_value, self._corrected(each))
            for each in variations
        ]
        holding = (each for each in variations if self._corrected(each) <= self.alpha)
        self.variation = next(
            (each for each in holding if model.k > 1 or each is found.spread), None
        )
        if model.k == 1 and model.within.errors and model.family.has_scale:
            self.notes.append(
                "The errors are skewed or heavy-tailed, and that explains more than clusters do."
            )
        if model.k == 1:
            self.notes += model.piles(is_fitted=False)

    def _corrected(self, variation: Variation) -> float:
        return min(variation.p_value * self.hidden_factor, 1.0)

    def _row_finding(self, best: Variation, rivals: list[Variation]) -> Finding:
        """Clusters are measured against the spread already."""
        clusters = next((each for each in rivals if each.kind == "clusters"), None)
        is_close = clusters and abs(clusters.evidence) < _TOO_CLOSE and clusters.p_value < 1
        others = (each for each in rivals if each is not best and each.evidence > -_TOO_CLOSE)
        rival = next((each.description for each in others if is_close), None)
        evidence = best.evidence
        if best is clusters:
            evidence += max([0.0, *(each.evidence for each in rivals if each is not best)])
        return Finding(
            best.kind,
            "(rows)",
            best.description,
            self._corrected(best),
            evidence,
            best.effect,
            rival,
        )

    def _effect(self, model: Model, base: Model) -> float:
        departure = rows.link(model, self.dataset) - rows.link(base, self.dataset)
        return math.sqrt(np.cov(departure, aweights=shapes.row_counts(self.dataset), ddof=0))

    def _pair_finding(self, found: Interaction) -> Finding:
        p_value, effect = found.p_value * self.pair_factor, self._effect(found.model, found.base)
        label = term_label(found.term)
        return Finding(
            "interaction", label, found.description, p_value, found.evidence, effect, None
        )

    def _bend_finding(self, bend: Bend) -> Finding:
        best = bend.best
        close = (each for each in bend.others if best.evidence - each.evidence < _TOO_CLOSE)
        return Finding(
            kind=shapes.KINDS[best.shape],
            term=best.source.label,
            description=best.description,
            p_value=bend.p_value,
            evidence=best.evidence,
            effect=self._effect(best.model, self.plain),
            rival=next((each.description for each in close), None),
        )
