"""`explore`, from checked data to its findings and the model that comes out on top."""

from dataclasses import replace

from flexlogit.analyses import smooth
from flexlogit.analyses.change import fitting as threshold
from flexlogit.analyses.cluster import analysis as cluster
from flexlogit.analyses.explore import shapes
from flexlogit.analyses.explore.search import Explorer
from flexlogit.analyses.job import about, loaded, refuse_partitions, request_of
from flexlogit.design.dataset import Dataset
from flexlogit.errors import FormulaError
from flexlogit.options import ClusterOptions, ExploreOptions, SmoothOptions, ThresholdOptions
from flexlogit.results.exploration import Exploration, Finding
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
        explorer = Explorer(options, dataset)
        findings = explorer.findings()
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
        best=_best(options, dataset, findings, explorer),
    )


def _best(
    options: ExploreOptions, dataset: Dataset, findings: list[Finding], explorer: Explorer
) -> Model:
    """Fitted through the same door as a user's own call, so that the call shown repeats it."""
    kind = findings[0].kind if findings else "plain"
    if kind == "clusters":
        firth = False if options.firth is False else None
        return cluster.analyse(
            options.turned(ClusterOptions, k=explorer.k, firth=firth, serial=None)
        )
    if explorer.dataset.time:  # A plain model would not look for it.
        options = replace(options, serial=explorer.dataset.time[0].label)
    if kind == "threshold":
        best = explorer.bends[0].best
        return threshold.analyse(
            options.turned(ThresholdOptions, at=best.source.label, shape=best.shape)
        )
    if explorer.bends:
        curved = shapes.with_curves(dataset.formula, explorer.bent_sources())
        options = replace(options, formula=str(curved))
    return smooth.analyse(options.turned(SmoothOptions))
