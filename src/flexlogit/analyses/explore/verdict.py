"""`explore`, from checked data to its findings and the model that comes out on top."""

from dataclasses import replace

from flexlogit.analyses import change
from flexlogit.analyses.cluster import analysis as cluster
from flexlogit.analyses.cluster.options import ClusterOptions
from flexlogit.analyses.explore import shapes
from flexlogit.analyses.explore.search import Search
from flexlogit.analyses.job import Job
from flexlogit.analyses.smooth import analysis as smooth
from flexlogit.design.dataset import Dataset
from flexlogit.errors import FormulaError, check_between
from flexlogit.results.exploration import Exploration, Finding
from flexlogit.results.model import Model
from flexlogit.tables.files import open_table


def analyse(job: Job, alpha: float) -> Exploration:
    check_between("alpha", alpha, 1e-4, 0.5)
    job.refuse_partitions("explore")
    job = replace(job, data=open_table(job.data, job.request.wanted(), job.reading))
    with job.loaded() as dataset:
        if dataset.formula.smooths or () not in dataset.formula.terms:
            raise FormulaError(
                "explore starts from the plain model: give it an intercept, and no s() terms."
            )
        search = Search(job, dataset, alpha)
        findings = search.findings()
    return Exploration(
        about=job.about("explore", dataset, {"alpha": None if alpha == 0.05 else alpha}),
        notes=search.notes,
        alpha=alpha,
        found=tuple(findings),
        tests=tuple(search.tests),
        best=_best(job, dataset, findings, search),
    )


def _best(job: Job, dataset: Dataset, findings: list[Finding], search: Search) -> Model:
    """Fitted through the same door as a user's own call, so that the call shown repeats it."""
    kind = findings[0].kind if findings else "plain"
    if job.request.groups:  # Where groups is left out, a dot would take that column for a term.
        job = replace(job, request=replace(job.request, formula=str(dataset.formula)))
    if kind == "clusters":
        return cluster.analyse(job, ClusterOptions(k=search.k))
    if kind == "threshold":
        best = search.bends[0].best
        alone = replace(job, request=replace(job.request, groups=None))
        return change.fit(alone, change.ChangeOptions(best.source.label, best.shape))
    request = job.request
    if search.bends:
        curved = shapes.with_curves(dataset.formula, search.bent_sources())
        request = replace(request, formula=str(curved))
    if not any(each.term == "(rows)" for each in findings):
        request = replace(request, groups=None)
    return smooth.analyse(replace(job, request=request))
