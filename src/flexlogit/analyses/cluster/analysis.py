"""`cluster`, from checked data to result."""

import numpy as np

from flexlogit.analyses.cluster.choosing import by_mixture
from flexlogit.analyses.cluster.options import ClusterOptions, read_terms, shared_terms
from flexlogit.analyses.cluster.partitioning import by_partition
from flexlogit.analyses.cluster.problem import Problem
from flexlogit.analyses.cluster.strays import check_strays
from flexlogit.analyses.job import Job, separation_note, training_rows
from flexlogit.errors import FormulaError
from flexlogit.results.cluster import ClusterModel


def analyse(job: Job, options: ClusterOptions) -> ClusterModel:
    options = options.checked()
    membership = read_terms(options.membership, "membership")
    shared = shared_terms(options.shared)
    if () not in membership.terms:
        raise FormulaError("membership needs its intercept. Remove the 0 or -1.")
    if options.criterion in ("lgc", "bootstrap"):
        job.refuse_partitions(f"criterion={options.criterion!r}")
    with job.loaded([*membership.inputs, *(each for term in shared for each in term)]) as dataset:
        problem = Problem(dataset, membership, shared)
        mixtures = problem.mixtures(job.seed, options.effort, max(options.ks or [2]))
        chooser = by_partition if options.criterion == "lgc" else by_mixture
        choice = chooser(problem, mixtures, options)
        strays = check_strays(problem, mixtures, options.ks, choice.mixture_k)
        model = ClusterModel(
            about=job.about("cluster", dataset, options.settings()),
            notes=[*dataset.notes, *strays, *choice.notes],
            response=dataset.response,
            encoding=problem.encoding,
            estimates=choice.estimates,
            loglik=choice.loglik,
            training=training_rows(dataset),
            k=choice.k,
            mixture_k=choice.mixture_k,
            criterion=options.criterion,
            shared=problem.layout.shared,
            membership_encoding=problem.membership,
            groups=dataset.groups,
            selection_columns=choice.selection_columns,
            proportions=choice.proportions,
            proportion_errors=choice.proportion_errors,
            entropy=choice.entropy,
            partition=choice.partition,
        )
    model.notes.extend(_separation_notes(model))
    return model


def _separation_notes(model: ClusterModel) -> list[str]:
    notes: list[str] = []
    if not model.estimates.diverging.size:
        return notes
    tables = {"cluster": model.coefficients, "the membership of cluster": model.membership}
    for what, table in tables.items():
        infinite = table.index[np.isinf(table["estimate"])]
        for cluster in infinite.get_level_values(0).unique():
            terms = [term for owner, term in infinite if owner == cluster]
            notes += separation_note(terms, where=f" in {what} {cluster}")
    return notes
