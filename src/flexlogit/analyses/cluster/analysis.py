"""`cluster`, from checked data to result."""

from typing import Any

import numpy as np

from flexlogit.analyses.cluster.choosing import by_mixture, by_partition
from flexlogit.analyses.cluster.options import ClusterOptions, read_terms, shared_terms
from flexlogit.analyses.cluster.problem import Problem
from flexlogit.analyses.job import Job, separation_note, training_rows
from flexlogit.errors import (
    FormulaError,
)
from flexlogit.methods.cluster import selection
from flexlogit.results.cluster import ClusterModel


def analyse(job: Job, options: ClusterOptions) -> ClusterModel:
    options = options.checked()
    membership, shared = read_terms(options.membership, "membership"), shared_terms(options.shared)
    if () not in membership.terms:
        raise FormulaError("membership needs its intercept. Remove the 0 or -1.")
    if options.criterion in ("lgc", "bootstrap"):
        job.refuse_partitions(f"criterion={options.criterion!r}")
    with job.loaded([*membership.inputs, *(each for term in shared for each in term)]) as dataset:
        problem = Problem(dataset, membership, shared)
        ks: Any = options.k
        mixtures = problem.mixtures(job.seed, options.effort, max(ks or [2]))
        chooser = by_partition if options.criterion == "lgc" else by_mixture
        fields, notes = chooser(problem, mixtures, options)
        tried = [int(k) for k in fields["selection_columns"]["k"]]
        model = ClusterModel(
            about=job.about("cluster", dataset, options.settings()),
            notes=[*dataset.notes, *notes],
            response=dataset.response,
            encoding=problem.encoding,
            training=training_rows(dataset),
            mixture_k=selection.by_criterion(mixtures, "bic", tried)[1],
            criterion=options.criterion,
            shared=problem.layout.shared,
            membership_encoding=problem.membership,
            groups=dataset.groups,
            **fields,
        )
    model.notes.extend(_cautions(model))
    return model


def _cautions(model: ClusterModel) -> list[str]:
    notes: list[str] = []
    if not model.estimates.diverging.size:
        return notes
    for table, what in (
        (model.coefficients, "cluster"),
        (model.membership, "the membership of cluster"),
    ):
        infinite = table.index[np.isinf(table["estimate"])]
        for cluster in infinite.get_level_values(0).unique():
            notes += separation_note(
                [term for c, term in infinite if c == cluster], where=f" in {what} {cluster}"
            )
    return notes
