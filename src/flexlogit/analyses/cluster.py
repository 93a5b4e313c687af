"""`cluster`, from checked data to result."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from flexlogit import limits
from flexlogit.analyses.job import Job, separation_note, training_rows
from flexlogit.design.dataset import Dataset, group_codes
from flexlogit.design.encoding import Encoding
from flexlogit.design.formula import Formula, Term, read_formula, term_label
from flexlogit.design.frame import Frame
from flexlogit.engine import glm, separation
from flexlogit.engine.chunks import Chunks
from flexlogit.engine.glm import Rows
from flexlogit.engine.matrix import Matrix
from flexlogit.errors import (
    DataError,
    FitError,
    FormulaError,
    LimitError,
    OptionError,
    check_between,
    check_choice,
    check_whole,
)
from flexlogit.methods.cluster import inference, selection
from flexlogit.methods.cluster.mixture import Layout
from flexlogit.methods.cluster.partition import published_penalty
from flexlogit.methods.cluster.selection import CRITERIA, Mixtures, Partitions
from flexlogit.methods.cluster.units import Units
from flexlogit.report.document import listed
from flexlogit.results.cluster import ClusterModel
from flexlogit.results.estimates import Estimates


@dataclass(frozen=True)
class ClusterOptions:
    k: int | Iterable[int] | None = None
    criterion: str = "bic"
    membership: str | None = None
    shared: str | Sequence[str] | None = None
    effort: float = 1.0
    draws: int = 199
    lam: float = 2.0
    penalty: float | Callable[[int, float, int], float] | None = None
    min_size: int | None = None

    def checked(self) -> "ClusterOptions":
        """With k as a sorted list."""
        check_choice("criterion", self.criterion, CRITERIA)
        check_between("effort", self.effort, 0, 1000)
        check_between("lam", self.lam, 0, 100)
        check_whole("draws", self.draws, 19, limits.DRAWS)
        if self.criterion != "lgc" and (self.lam != 2 or self.penalty is not None or self.min_size):
            raise OptionError("lam, penalty and min_size belong to criterion='lgc'.")
        if self.criterion == "lgc" and self.membership:
            raise OptionError("LG-C has no model of membership. Leave it out, or use another criterion.")
        if self.min_size is not None:
            check_whole("min_size", self.min_size, 1, 10**12)
        if self.penalty is not None and not callable(self.penalty):
            check_between("penalty", self.penalty, -1e-300, float("inf"))
        if self.k is None:
            return self
        given = list(islice(self.k, 1000)) if isinstance(self.k, Iterable) else [self.k]
        return replace(self, k=sorted({check_whole("k", each, 1, limits.CLUSTERS) for each in given or [0]}))

    def settings(self) -> dict[str, Any]:
        given = {name: value for name, value in vars(self).items() if value != getattr(ClusterOptions, name)}
        if isinstance(self.k, list) and len(self.k) == 1:
            given["k"] = self.k[0]
        return given


def _side(text: str | Sequence[str] | None, option: str) -> Formula:
    """A formula with no outcome, or a list of terms."""
    if isinstance(text, list | tuple):
        text = " + ".join(map(str, text))
    formula = read_formula(text or "1")  # type: ignore[arg-type]
    if formula.response or formula.smooths or formula.offsets:
        raise FormulaError(f"{option} takes only linear terms, as in '~ age + sex'.")
    return formula


def _shared_terms(given: str | Sequence[str] | None) -> list[Term]:
    """The intercept is shared only if it is named, as Intercept."""
    terms = [term for term in _side(given, "shared").terms if term]
    return [() if term_label(term) == "Intercept" else term for term in terms]


def analyse(job: Job, options: ClusterOptions) -> ClusterModel:
    options = options.checked()
    membership, shared = _side(options.membership, "membership"), _shared_terms(options.shared)
    if () not in membership.terms:
        raise FormulaError("membership needs its intercept. Remove the 0 or -1.")
    if options.criterion in ("lgc", "bootstrap"):
        job.refuse_partitions(f"criterion={options.criterion!r}")
    with job.loaded([*membership.inputs, *(each for term in shared for each in term)]) as dataset:
        problem = Problem(dataset, membership, shared)
        ks: Any = options.k
        mixtures = problem.mixtures(job.seed, options.effort, max(ks or [1]))
        chooser = _by_partition if options.criterion == "lgc" else _by_mixture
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


def _units(frame: Frame, problem: tuple[Any, ...]) -> Units:
    encoding, membership, response, groups = problem
    x, z, outcome = encoding.encode(frame).to_dense(), membership.encode(frame).to_dense(), response.read(frame)
    if groups is None:
        return Units.of(x, z, outcome)
    codes = group_codes(frame, groups)
    order = np.argsort(codes, kind="stable")
    units = Units.of(x[:, order], z[:, order], outcome.take(order), codes[order])
    differs = (units.per_row(units.z) != z[:, order]).any(axis=0)
    if differs.any():
        raise DataError(
            f"A group has one cluster, so membership terms must be constant within {groups.label!r}. "
            f"They change at {frame.where(order[np.argmax(differs)])}."
        )
    return units


def _collapsed(units: Units) -> list[Units]:
    return units.collapsed().chunked()


def _as_rows(units: Units) -> Rows:
    return Rows(Matrix.of(units.x), units.all_rows)


def _membership_gram(units: Units) -> np.ndarray:
    return units.z @ units.z.T


class Problem:
    def __init__(self, dataset: Dataset, membership: Formula, shared: list[Term]) -> None:
        self.dataset, formula = dataset, dataset.formula
        if formula.smooths:
            raise FormulaError(f"Clusters take no {formula.smooths[0].label}. For a curve, use poly().")
        for term in shared:
            formula = formula.with_term(term)
        common = {term_label(term) for term in formula.terms if frozenset(term) in map(frozenset, shared)}
        # Centring would move the point at which a shared intercept ties the clusters together.
        self.encoding: Encoding = dataset.encoding(formula, centered=() not in shared)
        self.membership = dataset.encoding(membership)
        is_shared = tuple(block.term in common for block in self.encoding.column_blocks)
        if all(is_shared):
            raise OptionError("Every term is shared, so clusters could not differ. Leave one out of shared.")
        self.layout = Layout(dataset.family, is_shared, self.membership.width)

    def units(self) -> Chunks[Units]:
        dataset = self.dataset
        return dataset.frames.derive(_units, (self.encoding, self.membership, dataset.response, dataset.groups))

    def in_memory(self, what: str) -> Units:
        if self.dataset.totals.observations > limits.PARTITIONED_ROWS:
            raise LimitError(f"{what} handles at most {limits.PARTITIONED_ROWS:,} rows, counting repeats. Use BIC.")
        return self.units().items[0]

    def mixtures(self, seed: int, effort: float, largest: int) -> Mixtures:
        selection.check_size(self.layout.with_k(largest))
        chunks = self.units().split(_collapsed).kept()
        glm.check_rank(chunks.total(_membership_gram), self.membership.names)
        likelihood, pooled = glm.fit_linear(chunks.derive(_as_rows), self.dataset.family, self.encoding.names)
        is_exact, observations = False, self.dataset.totals.observations
        if self.layout.has_sigma:
            variance, floor = -2 * likelihood.at(pooled).loglik / observations, likelihood.rounding_variance(pooled, observations)
            pooled, is_exact = np.append(pooled, 0.5 * np.log(max(variance, floor))), variance < 100 * floor
        return Mixtures(chunks, self.layout, np.append(pooled, np.zeros(self.layout.membership)), seed, effort, is_exact)


def _mixture_columns(mixtures: Mixtures, tried: list[int]) -> dict[str, tuple[float, ...]]:
    candidates = [mixtures[k] for k in tried]
    scores = dict.fromkeys(name for each in candidates for name in each.scores)
    columns = {
        "k": tried,
        "loglik": [each.loglik for each in candidates],
        "df": [each.found.layout.size for each in candidates],
        **{name: [each.scores.get(name, np.nan) for each in candidates] for name in scores},
        "identified": [each.identified for each in candidates],
        "starts": [each.found.starts for each in candidates],
        "starts_at_best": [each.found.at_best for each in candidates],
    }
    return {name: tuple(map(float, values)) for name, values in columns.items()}


def _by_mixture(problem: Problem, mixtures: Mixtures, options: ClusterOptions) -> tuple[dict[str, Any], list[str]]:
    ks: Any = options.k
    if ks and (obstacle := mixtures.obstacle(max(ks))):
        raise obstacle
    if ks and (size := problem.layout.with_k(min(ks)).size) > mixtures.capacity and min(ks) > 1:
        raise FitError(
            f"k={min(ks)} is not identified: it has {size} parameters, and these rows can determine only "
            f"{mixtures.capacity:.0f}. Lower k, or name the rows that share a cluster with groups=."
        )
    if options.criterion == "bootstrap":
        units = problem.in_memory("The bootstrap").collapsed()
        tried, k = selection.by_bootstrap(mixtures, units, ks, options.draws)
    else:
        tried, k = selection.by_criterion(mixtures, options.criterion, ks)
    by_chance = mixtures.set_aside_chance([each for each in tried if each > k])
    chosen = mixtures[k]
    appraisal = chosen.appraisal
    covariance = appraisal.covariance if chosen.identified else np.full_like(appraisal.covariance, np.nan)
    estimates = Estimates(appraisal.point, covariance, appraisal.diverging)
    unidentified = [str(each) for each in tried if not mixtures[each].identified and each not in by_chance]
    notes = [f"The best fit with k = {each} rests on a few rows that line up by chance, so it cannot be chosen." for each in by_chance]
    if unidentified:
        consequence = "That cannot be chosen." if chosen.identified else "The estimates are arbitrary and have no standard errors; lower k."
        notes.append(f"k = {listed(unidentified)} is not identified: the data cannot tell so many clusters apart. {consequence}")
    if ks and len(ks) > 1 and k == max(ks):
        notes.append(f"The chosen k is the largest that was tried; more than {k} clusters may fit better.")
    if k > 1 and chosen.found.at_best < 3 and chosen.identified:
        notes.append(f"Only {max(chosen.found.at_best, 1)} of {chosen.found.starts} starts reached the best fit. Check it with effort=5.")
    if problem.dataset.response.event is not None and problem.dataset.groups is None:
        notes.append("Single 0/1 outcomes say little about clusters. If rows share a person or a site, name it in groups=.")
    fields = {
        "k": k,
        "estimates": estimates,
        "loglik": float(chosen.loglik),
        "selection_columns": _mixture_columns(mixtures, tried),
        "proportions": appraisal.proportions,
        "proportion_errors": estimates.std_errors(appraisal.proportion_slopes),
        "entropy": 1.0 if k == 1 else float(1 - appraisal.entropy / (mixtures.search.units * np.log(k))),
    }
    return fields, notes


def _by_partition(problem: Problem, mixtures: Mixtures, options: ClusterOptions) -> tuple[dict[str, Any], list[str]]:
    dataset, layout = problem.dataset, problem.layout
    if dataset.family.name == "binomial" and not dataset.totals.counted and mixtures.search.units == dataset.totals.observations:
        raise FitError(
            "LG-C cannot cluster single 0/1 rows: its best partition just sorts them by outcome. "
            "Name the rows that share a cluster with groups=, or use the default criterion."
        )
    given = problem.in_memory("LG-C")
    order = given.canonical_order()
    units = given.take(order).repeated()
    n, p = len(units), layout.columns
    min_size = options.min_size or layout.varying.size + 1 + layout.has_sigma

    def penalty(k: int) -> float:
        if callable(options.penalty):
            return float(options.penalty(k, n, p))
        return published_penalty(k, n, p, options.lam, options.penalty)

    partitions = Partitions(mixtures, units, min_size, penalty)
    ks: Any = options.k
    if ks and not partitions.has_room(max(ks)):
        raise FitError(f"k={max(ks)} is too large for these data, with at least {min_size} rows in a cluster. Lower k.")
    tried, k = selection.choose(partitions.criterion, partitions.has_room, ks)
    if not np.isfinite(partitions[k].value):
        raise FitError(f"No partition into {k} clusters has {min_size} or more rows in each. Lower k.")
    sizes = np.bincount(partitions[k].labels, minlength=k)
    by_size = np.argsort(-sizes, kind="stable")
    labels = np.argsort(by_size)[partitions[k].labels]
    own = np.column_stack([partitions[k].own[by_size], np.log(sizes[by_size])])
    layout = layout.with_k(k)
    point = layout.pack(own)
    diverging = separation.free_directions(inference.constraints(units, layout, point, labels)[0])

    columns = _mixture_columns(mixtures, tried)
    columns |= {
        "loglik": tuple(partitions[each].value + mixtures.constant for each in tried),
        "lgc": tuple(map(partitions.criterion, tried)),
        "mixture_loglik": columns["loglik"],
        "starts": tuple(float(partitions[each].starts) for each in tried),
        "starts_at_best": tuple(float(partitions[each].at_best) for each in tried),
    }
    of_unit = np.empty(len(given), dtype=np.int64)
    of_unit[order] = labels[np.cumsum(given.counts[order]).astype(np.int64) - 1]
    frame = dataset.frames.items[0]
    fields = {
        "k": k,
        "estimates": Estimates(point, np.full((point.size,) * 2, np.nan), diverging),
        "loglik": partitions[k].value + mixtures.constant,
        "selection_columns": columns,
        "proportions": sizes[by_size] / n,
        "proportion_errors": np.full(k, np.nan),
        "entropy": 1.0,
        "partition": of_unit if dataset.groups is None else of_unit[group_codes(frame, dataset.groups)],
    }
    notes = [
        f"Each cluster has at least {min_size} rows. The partition was chosen to fit the outcome, so "
        "standard errors within it would not be valid, and none are given."
    ]
    if k > selection.by_criterion(mixtures, "bic", tried)[1]:
        notes.append("LG-C finds more clusters than the mixture does. It tends to over-split large samples.")
    return fields, notes


def _cautions(model: ClusterModel) -> list[str]:
    notes: list[str] = []
    if not model.estimates.diverging.size:
        return notes
    for table, what in ((model.coefficients, "cluster"), (model.membership, "the membership of cluster")):
        infinite = table.index[np.isinf(table["estimate"])]
        for cluster in infinite.get_level_values(0).unique():
            notes += separation_note([term for c, term in infinite if c == cluster], where=f" in {what} {cluster}")
    return notes
