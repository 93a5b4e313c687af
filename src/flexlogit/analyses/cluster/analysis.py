"""`cluster`, from checked data to result."""

from dataclasses import replace

import numpy as np

from flexlogit.analyses.cluster import surveys
from flexlogit.analyses.cluster.choosing import Choice, by_mixture, estimates_of
from flexlogit.analyses.cluster.outliers import check_outliers
from flexlogit.analyses.cluster.partitioning import by_partition
from flexlogit.analyses.cluster.problem import MixtureProblem, read_terms, shared_terms
from flexlogit.analyses.job import loaded, model_fields, refuse_partitions
from flexlogit.analyses.notes import separation_note
from flexlogit.design.dataset import Dataset
from flexlogit.design.formula import Formula
from flexlogit.errors import FormulaError, OptionError
from flexlogit.inference.curves import CurveSummary
from flexlogit.inference.estimates import Estimates
from flexlogit.methods.cluster import smoothing
from flexlogit.methods.cluster.inference import Appraisal
from flexlogit.methods.cluster.separation import with_firth
from flexlogit.options import ClusterOptions
from flexlogit.results.cluster import ClusterModel


def analyse(options: ClusterOptions) -> ClusterModel:
    membership, shared = read_terms(options.membership, "membership"), shared_terms(options.shared)
    if () not in membership.terms:
        raise FormulaError("membership needs its intercept. Remove the 0 or -1.")
    if membership.smooths or membership.random:
        raise FormulaError("membership takes only linear terms. For a curve, use poly().")
    if options.criterion in ("lgc", "bootstrap"):
        refuse_partitions(options, f"criterion={options.criterion!r}")
    with loaded(options, [*membership.inputs, *shared.inputs]) as dataset:
        _check_dependence(options, dataset, shared)
        scaled = surveys.effective(dataset, membership, shared, options.seed)
        problem = MixtureProblem(scaled, membership, shared)
        if options.criterion == "lgc" and problem.encoding.curves:
            raise FormulaError(
                "LG-C's penalty is for linear terms. Use poly(), or another criterion."
            )
        mixtures = problem.mixtures(options.seed, options.effort, max(options.ks or [2]))
        chooser = by_partition if options.criterion == "lgc" else by_mixture
        choice = chooser(problem, mixtures, options)
        design = dataset.dependence.design if surveys.has_design(dataset) else None

        def under_design(estimates: Estimates, appraisal: Appraisal | None) -> Estimates:
            if design is None or appraisal is None:
                return estimates
            return surveys.linearised(problem, design, appraisal, estimates)

        estimates, errors = (
            under_design(choice.estimates, choice.appraisal),
            choice.proportion_errors,
        )
        notes = []
        if design is not None and choice.appraisal is not None:
            errors = estimates.std_errors(choice.appraisal.proportion_slopes)
            notes.append(
                f"The design leaves an effective sample of {scaled.totals.observations:,.0f} rows. "
                "Log-likelihoods and criteria are on that scale."
            )
        outliers = check_outliers(problem, mixtures, options.ks, choice.mixture_k)
        plain = ClusterModel(
            **model_fields("cluster", options, dataset),
            notes=[*dataset.notes, *problem.notes, *notes, *outliers, *choice.notes],
            encoding=problem.encoding,
            estimates=problem.in_coefficients(estimates, choice.k),
            loglik=choice.loglik,
            summaries=_curve_summaries(problem, choice),
            smoothing_variance=np.zeros((0, 0)),
            k=choice.k,
            mixture_k=choice.mixture_k,
            criterion=options.criterion,
            shared=tuple(problem.shared),
            membership_encoding=problem.membership,
            groups=dataset.groups,
            selection_columns=choice.selection_columns,
            proportions=choice.proportions,
            proportion_errors=errors,
            entropy=choice.entropy,
            partition=choice.partition,
        )
        if not plain.estimates.diverging.size:
            return plain
        has_firth = options.firth is None and choice.partition is None
        plain.notes.extend(_separation_notes(plain, has_firth))
        if not has_firth:
            return plain
        level = float(np.clip(mixtures.search.pooled[0], -5, 5))
        finite = with_firth(mixtures.search.chunks, mixtures[choice.k].appraisal, level)
        return replace(
            plain,
            estimates=problem.in_coefficients(
                under_design(estimates_of(finite, mixtures[choice.k].identified), finite), choice.k
            ),
        )


def _check_dependence(options: ClusterOptions, dataset: Dataset, shared: Formula) -> None:
    if dataset.random or shared.random:
        raise FormulaError(
            "A mixture takes no random effects. For rows that share a cluster, use groups=."
        )
    if isinstance(options.serial, str):
        raise OptionError("A mixture has no model of serial correlation. Leave out serial.")
    if surveys.has_design(dataset) and options.criterion in ("lgc", "bootstrap"):
        raise OptionError(
            f"criterion={options.criterion!r} is for a simple random sample. With weights or a "
            "design, use bic, aic or icl."
        )


def _curve_summaries(problem: MixtureProblem, choice: Choice) -> tuple[CurveSummary, ...]:
    """For each cluster in turn."""
    appraisal = choice.appraisal
    if problem.curved is None or appraisal is None:
        return ()
    layout, found = appraisal.layout, []
    for slots, family in zip(layout.slots, layout.families(appraisal.point), strict=True):
        scale = np.exp(2 * family.extras[0]) if family.has_scale else 1.0
        for span in problem.curved.terms.spans:
            freedom, penalty = appraisal.freedom[slots], layout.penalty[slots[span.stop - 1]]
            lam = float(np.sqrt(scale * penalty / (2 * problem.dataset.totals.trials)))
            p_values = smoothing.p_values(appraisal, slots, span)
            found.append(CurveSummary(float(freedom[span.whole].sum()), *p_values, np.nan, lam))
    return tuple(found)


def _separation_notes(model: ClusterModel, has_firth: bool) -> list[str]:
    notes: list[str] = []
    tables = {"cluster": model.coefficients, "the membership of cluster": model.membership}
    for what, table in tables.items():
        infinite = table.index[np.isinf(table["estimate"])]
        for cluster in infinite.get_level_values(0).unique():
            terms = [term for owner, term in infinite if owner == cluster]
            notes += separation_note(
                terms, has_firth and what == "cluster", f" in {what} {cluster}"
            )
    return notes
