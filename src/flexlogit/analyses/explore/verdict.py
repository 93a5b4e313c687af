"""`explore`, from checked data to its findings and the model that comes out on top."""

from contextlib import suppress
from dataclasses import replace

from flexlogit.analyses import smooth
from flexlogit.analyses.change import fitting as threshold
from flexlogit.analyses.explore import rows
from flexlogit.analyses.explore.search import Explorer
from flexlogit.analyses.job import about, loaded, refuse_partitions, request_of
from flexlogit.design.formula import Formula
from flexlogit.errors import DataError, FitError, FormulaError
from flexlogit.options import ExploreOptions, SmoothOptions, ThresholdOptions
from flexlogit.results.exploration import Exploration
from flexlogit.results.model import Model
from flexlogit.tables.files import open_table


def analyse(options: ExploreOptions) -> Exploration:
    refuse_partitions(options, "explore")
    table = open_table(options.data, request_of(options).wanted(), options.reading)
    options = replace(options, data=table)
    with loaded(options) as dataset:
        if dataset.formula.smooths or () not in dataset.formula.terms:
            raise FormulaError(
                "explore starts from the plain model: give it an intercept, and no s() terms."
            )
        explorer, logarithm = Explorer(options, dataset), None
        if not explorer.is_exact and rows.wants_log(options, explorer.usual_rows, explorer.formula):
            outcome = dataset.response.outcome
            formula = f"log({outcome.spelling}){replace(dataset.formula, response=None)}"
            with loaded(changed := replace(options, formula=formula)) as logged:
                other = Explorer(changed, logged)
                findings = other.findings()
            # A small cluster above a large one is a skew too, but then it shows on both scales.
            raw = explorer.findings() if other.hidden and other.hidden.model.k > 1 else []
            if _are_better_clusters(explorer, other, rows.log_jacobian(dataset)):
                findings = raw
            else:
                explorer, logarithm = other, outcome.label
        else:
            findings = explorer.findings()
        best = _best(explorer)
    return Exploration(
        about=replace(
            about("explore", options, dataset),
            sample=explorer.plain.about.sample,
            correlation=explorer.plain.about.correlation,
        ),
        notes=explorer.notes,
        alpha=options.alpha,
        found=tuple(findings),
        tests=tuple(explorer.tests),
        logarithm=logarithm,
        best=best,
    )


def _are_better_clusters(raw: Explorer, logged: Explorer, jacobian: float) -> bool:
    if not (raw.hidden and logged.hidden and min(raw.hidden.model.k, logged.hidden.model.k) > 1):
        return False
    return raw.hidden.solution.bic < logged.hidden.solution.bic + 2 * jacobian


def _best(explorer: Explorer) -> Model:
    """With every finding. It is fitted through the same door as a user's own call, so that the call
    shown repeats it.
    """
    options, dataset, variation = explorer.options, explorer.dataset, explorer.variation
    if variation and explorer.hidden and variation.kind == "clusters":
        return explorer.hidden.model
    if dataset.time:  # A plain model would not look for it.
        options = replace(options, serial=dataset.time[0].label)
    elif variation and variation.random and not dataset.plan.required:
        with suppress(DataError, FitError):
            mixed = _regression(
                explorer, options, replace(dataset.formula, random=(variation.random,))
            )
            if not mixed.estimates.diverging.size:
                return mixed
        explorer.notes.append(
            "The random effects cannot be estimated, so the model has groups= alone."
        )
    return _regression(explorer, options, dataset.formula)


def _regression(explorer: Explorer, options: ExploreOptions, formula: Formula) -> Model:
    # A model searches for one threshold. Any others stay where they were found.
    searched = next((each for each in explorer.bends if each.best.shape != "curve"), None)
    terms = explorer.terms(leaving_out=searched)
    for bend in explorer.bends:
        interacts = any(bend.best.source in each.term for each in explorer.interactions)
        if bend is not searched and bend.best.term.startswith("s(") and not interacts:
            formula = formula.without_term((bend.best.source,))
    if terms or formula != explorer.dataset.formula:
        text = " + ".join([str(formula), *terms]).replace(" ~ 1 + ", " ~ ")
        options = replace(options, formula=text)
    if searched is None:
        return smooth.analyse(options.turned(SmoothOptions))
    at, shape = searched.best.source.label, searched.best.shape
    return threshold.analyse(options.turned(ThresholdOptions, at=at, shape=shape, breaks=1))
