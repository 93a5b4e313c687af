"""`cluster`, from checked data to result."""

from flexlogit.analyses.cluster import surveys
from flexlogit.analyses.cluster.building import built
from flexlogit.analyses.cluster.choosing import by_bootstrap, described
from flexlogit.analyses.cluster.outliers import check_outliers
from flexlogit.analyses.cluster.partitioning import by_partition
from flexlogit.analyses.cluster.problem import MixtureProblem, read_terms, shared_terms
from flexlogit.analyses.cluster.solving import Solution, solve
from flexlogit.analyses.job import loaded, model_fields, refuse_partitions
from flexlogit.design.dataset import Dataset
from flexlogit.design.formula import Formula
from flexlogit.errors import FormulaError, OptionError
from flexlogit.options import ClusterOptions
from flexlogit.results.cluster import ClusterModel


def analyse(options: ClusterOptions) -> ClusterModel:
    return analysed(options)[0]


def analysed(options: ClusterOptions) -> tuple[ClusterModel, Solution | None]:
    """With the fits that it was chosen from, unless that was by LG-C or the bootstrap."""
    membership, shared = read_terms(options.membership, "membership"), shared_terms(options.shared)
    if () not in membership.terms:
        raise FormulaError("membership needs its intercept. Remove the 0 or -1.")
    if membership.smooths or membership.random:
        raise FormulaError("membership takes only linear terms. For a curve, use poly().")
    is_by_criterion = options.criterion not in ("lgc", "bootstrap")
    if not is_by_criterion:
        refuse_partitions(options, f"criterion={options.criterion!r}")
    with loaded(options, [*membership.inputs, *shared.inputs]) as dataset:
        _check_dependence(options, dataset, shared)
        scaled, solution = surveys.effective(dataset, membership, shared), None
        if is_by_criterion:
            solution = solve(scaled, membership, shared, options)
            problem, mixtures = solution.problem, solution.contest.classical
            choice = described(problem, solution.contest, solution.tried, solution.k, options)
        else:
            problem = MixtureProblem(scaled, membership, shared)
            if options.criterion == "lgc" and problem.encoding.curves:
                raise FormulaError(
                    "LG-C's penalty is for linear terms. Use poly(), or another criterion."
                )
            mixtures = problem.mixtures(options.effort, max(options.ks or [2]))
            chooser = by_partition if options.criterion == "lgc" else by_bootstrap
            choice = chooser(problem, mixtures, options)
        found = choice.mixture_k if options.is_classical else choice.k
        notes = [*dataset.notes, *problem.notes, *check_outliers(problem, mixtures, options, found)]
        if surveys.has_design(dataset):
            notes.append(
                f"The design leaves an effective sample of {scaled.totals.observations:,.0f} rows. "
                "Log-likelihoods and criteria are on that scale."
            )
        fields = model_fields("cluster", options, dataset) | {"notes": notes + choice.notes}
        if solution is not None:
            added = tuple(each.description for each in solution.added)
            fields |= {"spikes": solution.treatment.aside, "added": added}
        design = dataset.dependence.design if surveys.has_design(dataset) else None
        return built(fields, problem, mixtures, choice, design, options), solution


def _check_dependence(options: ClusterOptions, dataset: Dataset, shared: Formula) -> None:
    if dataset.random or shared.random:
        raise FormulaError("A mixture finds its own random effects. Move their factor to groups=.")
    if isinstance(options.serial, str):
        raise OptionError("A mixture has no model of serial correlation. Leave out serial.")
    if surveys.has_design(dataset) and options.criterion in ("lgc", "bootstrap"):
        raise OptionError(
            f"criterion={options.criterion!r} is for a simple random sample. With weights or a "
            "design, use bic, aic or icl."
        )
