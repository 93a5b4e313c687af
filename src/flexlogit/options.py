"""Every option, declared once for the function, the command and the estimator.

Nothing numerical is imported here, which keeps `flexlogit --help` quick.
"""

import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, MISSING, Field, dataclass, field, fields
from itertools import islice
from typing import Any

from flexlogit import limits
from flexlogit.errors import OptionError, check_between, check_choice, check_flag, check_whole

OUTCOME, SAMPLE = "Outcome", "Groups, surveys and series"
READING, RUNNING, PAPER = "Reading the file", "Running", "For a paper"
COV_TYPES = ("moderated", "model", "robust", "cluster", "linearized", "HC0", "HC1", "HC3")
REPLICATE_TYPES = ("jackknife", "brr", "bootstrap")
USUAL_BREAKS = 10
CRITERIA = ("bic", "aic", "icl", "bootstrap", "lgc")


def option(
    default: Any, text: str, group: str = "", *, typed: Any = None, estimator: bool = True
) -> Any:
    """`typed` is its type on the command line, if that differs. An `estimator` has no formula or
    file, so it leaves out the options that refer to one.
    """
    described = {"help": text, "group": group, "typed": typed, "estimator": estimator}
    return field(default=default, metadata=described)


def _column(text: str, group: str = OUTCOME) -> Any:
    return option(None, text, group, estimator=False)


@dataclass(frozen=True)
class _Declared:
    @classmethod
    def check_names(cls, given: Iterable[str]) -> None:
        known = [each.name for each in fields(cls)]
        for name in (each for each in given if each not in known):
            near = difflib.get_close_matches(name, known, 1, 0.75)
            if "weight" in name and "freq" not in name:  # Sampling weights are not repeats.
                near = ["weights"]
            hint = f"Did you mean {near[0]!r}?" if near else "See help() for the options."
            raise OptionError(f"There is no option {name!r} here. {hint}")


@dataclass(frozen=True)
class Options(_Declared):
    formula: str = option(MISSING, 'The model, as "y ~ age + dose".', estimator=False)
    data: Any = option(
        MISSING, 'A pandas, polars or pyarrow table; a path; or "example:NAME".', estimator=False
    )
    _: KW_ONLY
    family: str = option(
        "binomial",
        "The outcome's distribution, such as binomial, gaussian, poisson, negative_binomial, "
        "beta_binomial, gamma or ordinal.",
        OUTCOME,
    )
    link: str | None = option(
        None, "Such as logit, probit, cloglog, log or identity; by default the family's.", OUTCOME
    )
    trials: str | None = _column(
        "Column of binomial totals. The outcome is then a count, or a proportion."
    )
    freq_weights: str | None = _column("Column that says how many times each row occurs.")
    offset: str | None = _column(
        'Column added to the linear predictor, or an expression such as "log(exposure)".'
    )
    std_errors: str | None = _column(
        "Column of a gaussian outcome's known standard errors, or an expression such as \"se / "
        'rate". Rows count by their precision.'
    )
    event: Any = option(
        None,
        "The level of a two-level outcome whose probability is modelled.",
        OUTCOME,
        typed=str | None,
        estimator=False,
    )
    groups: str | None = _column(
        "Column whose rows belong together, such as a person or a site, and so are not "
        "independent. In a mixture they also share a cluster.",
        SAMPLE,
    )
    weights: str | None = _column(
        "Column of sampling, inverse-probability, precision or class weights, in any units.", SAMPLE
    )
    strata: str | None = _column("Column of a survey's strata.", SAMPLE)
    psu: str | None = _column("Column of its primary sampling units, within the strata.", SAMPLE)
    fpc: str | None = _column(
        "Column of the number of units in each stratum's population, or of the share sampled.",
        SAMPLE,
    )
    replicates: str | Sequence[str] | None = option(
        None,
        'Columns of replicate weights: a list, names with commas between, or a pattern as "rep*".',
        SAMPLE,
        typed=str | None,
        estimator=False,
    )
    replicate_type: str | float | None = option(
        None,
        "jackknife, brr or bootstrap; or the number that multiplies their sum of squares. By "
        "default that is worked out from the weights.",
        SAMPLE,
        typed=float | str | None,
        estimator=False,
    )
    fay: float = option(0.0, "Fay's factor, for brr.", SAMPLE, estimator=False)
    subset: str | None = _column(
        'The rows to analyse, as "age >= 20". The others stay in the survey\'s design.', SAMPLE
    )
    serial: str | bool | None = option(
        None,
        "Column of the time along which errors are correlated. By default it is found from the "
        "data; False turns that off.",
        SAMPLE,
        typed=str | None,
    )
    missing: str = option(
        "drop",
        "What becomes of a row that lacks a covariate: drop; or indicator, to keep it and "
        "estimate what being missing adds.",
        estimator=False,
    )
    select: bool = option(
        False,
        "Penalise each curve's straight line too, so that a useless curve shrinks to nothing.",
    )
    seed: int = option(
        0,
        "The same seed gives the same answer, on any number of threads.",
        RUNNING,
        estimator=False,
    )
    n_jobs: int | None = option(None, "Threads to use; all cores by default.", RUNNING)
    sheet: str | int | None = option(
        None, "A workbook's sheet, by name or number.", READING, typed=str | None, estimator=False
    )
    decimal: str | None = _column("The decimal mark, if the numbers leave it in doubt.", READING)
    dayfirst: bool | None = _column(
        "Whether 01/02/2024 is the first of February, if the dates leave it in doubt.", READING
    )
    encoding: str | None = _column(
        "The text encoding, if it is not UTF-8, UTF-16 or Windows-1252.", READING
    )

    def __post_init__(self) -> None:
        """Each subclass checks its own options, and calls on."""
        check_choice("missing", self.missing, ("drop", "indicator"))
        check_flag("select", self.select)
        check_whole("seed", self.seed, 0, 2**64 - 1)
        if self.n_jobs not in (None, -1):
            check_whole("n_jobs", self.n_jobs, 1, 1024)
        check_between("fay", self.fay, 0, 1, or_low=True)
        if isinstance(self.replicate_type, str):
            check_choice("replicate_type", self.replicate_type, REPLICATE_TYPES)
        elif self.replicate_type is not None:
            check_between("replicate_type", self.replicate_type, 0, float("inf"))
        if self.fay and self.replicate_type not in (None, "brr"):
            raise OptionError("fay is for replicate_type='brr'.")
        if self.replicates is None and (self.fay or self.replicate_type):
            raise OptionError("fay and replicate_type describe the columns in replicates=.")

    @property
    def reading(self) -> Any:
        return {each.name: getattr(self, each.name) for each in self.changed(READING)}

    def changed(self, group: str | None = None) -> list[Field[Any]]:
        """The options that are not at their defaults."""
        return [
            each
            for each in fields(self)[2:]
            if group in (None, each.metadata["group"])
            and not _is_default(getattr(self, each.name), each.default)
        ]

    def turned[T: Options](self, verb: type[T], **changes: Any) -> T:
        """Another verb's options, with those that the two share."""
        names = {each.name for each in fields(verb)} & {each.name for each in fields(self)}
        return verb(**{name: getattr(self, name) for name in names} | changes)


def _is_default(value: Any, default: Any) -> bool:
    return value is default or (isinstance(value, str | int | float) and value == default)


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    level: float = option(0.95, "Of the confidence intervals.")
    firth: bool | None = option(
        None,
        "Firth's penalty, which keeps estimates finite. By default it is used under separation.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_between("level", self.level, 0, 1)
        if self.firth not in (None, True, False):
            raise OptionError(f"firth must be True, False or None, not {self.firth!r}.")


@dataclass(frozen=True, kw_only=True)
class _Dispersion(Options):
    dispersion: float | None = option(
        None, "Fix the variance's multiple of the family's, instead of estimating it."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dispersion is not None:
            check_between("dispersion", self.dispersion, 0, float("inf"))


@dataclass(frozen=True, kw_only=True)
class RegressionOptions(ModelOptions, _Dispersion):
    cov_type: str | None = option(
        None,
        "model, robust (that is, HC3), HC0, HC1, cluster or linearized. The default, moderated, "
        "allows for unequal variances, and for few or unequal groups.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cov_type is not None:
            check_choice("cov_type", self.cov_type, COV_TYPES)
        has_units = self.groups or self.psu
        if self.cov_type == "cluster" and not has_units:
            raise OptionError("cov_type='cluster' needs groups=, the column that names them.")
        if self.cov_type in ("model", "robust", "HC0", "HC1", "HC3"):
            for name in ("groups", "psu", "strata", "fpc", "replicates", "serial"):
                if getattr(self, name) not in (None, False):
                    raise OptionError(
                        f"cov_type={self.cov_type!r} takes the rows to be independent, which "
                        f"{name}= says they are not. Leave out one of the two; "
                        f"cov_type='linearized' is the textbook sandwich for groups and surveys."
                    )
        if self.cov_type in ("cluster", "linearized") and isinstance(self.serial, str):
            raise OptionError(f"cov_type={self.cov_type!r} has no use for serial=. Leave it out.")


@dataclass(frozen=True, kw_only=True)
class _Distributed(Options):
    client: Any = option(
        None,
        "A Dask client, or a scheduler's address. The data may then be a Dask frame or a folder "
        "of Parquet files.",
        RUNNING,
        typed=str | None,
        estimator=False,
    )


@dataclass(frozen=True, kw_only=True)
class SmoothOptions(_Distributed, RegressionOptions):
    """Fit a regression in which terms written as s(u) are curves, and te(u, v) surfaces."""

    shrink: bool = option(
        False,
        "For prediction: shrink every term, as far as all of them together suggest. Collinear "
        "terms and new levels are then allowed, and there are no p-values.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flag("shrink", self.shrink)


@dataclass(frozen=True)
class ChangeOptions(_Distributed, _Dispersion):
    at: str = option(
        MISSING,
        "Column of numbers or dates in which to look for the change, or an expression such as "
        '"log(dose)".',
    )
    _: KW_ONLY
    shape: str = option(
        "step", "step, segmented, hinge (flat before), plateau (flat after) or step_slope."
    )
    trim: float | None = option(
        None,
        "The least share of the rows at each end, and between thresholds. By default the search "
        "goes as far as the information allows; 0.1 gives the published test.",
    )
    draws: int | None = option(None, "The most draws for a simulated p-value.")
    by: str | None = _column("Column of groups, each of which has a threshold of its own.", "")
    effect_of: str | None = _column(
        "Column of numbers or of two levels, such as a treatment, whose effect is what changes.", ""
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.at, str):
            raise OptionError("at must name the column in which the threshold lies.")
        if self.trim is not None:
            check_between("trim", self.trim, 0, 0.5, or_low=True)
        for name in ("by", "effect_of"):
            if not isinstance(getattr(self, name), str | None):
                raise OptionError(f"{name} must be the name of a column.")
        if self.by and self.effect_of:
            raise OptionError("Give by or effect_of, not both. For one group, use subset=.")
        if self.draws is not None:
            check_whole("draws", self.draws, 99, limits.DRAWS)


def _same(kind: type, name: str, default: Any) -> Any:
    """An inherited option with another default."""
    (found,) = (each for each in fields(kind) if each.name == name)
    return field(default=default, metadata=found.metadata)


@dataclass(frozen=True, kw_only=True)
class ChangeTestOptions(ChangeOptions):
    """Test whether the outcome changes at some unknown value of a covariate.

    The formula is the model with no change.
    """

    method: str = option(
        "auto",
        "auto holds its size for the data at hand. multiplier is the published bootstrap test, "
        "and asymptotic its limit.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("method", self.method, ("auto", "multiplier", "asymptotic"))
        if self.method != "auto" and self.trim is None:
            object.__setattr__(self, "trim", 0.1)


@dataclass(frozen=True, kw_only=True)
class ThresholdOptions(RegressionOptions, ChangeOptions):
    """Find thresholds: how many, where, with what effects, and whether a curve does better.

    The formula is the model with no change.
    """

    shape: str = _same(ChangeOptions, "shape", "segmented")
    breaks: int | Iterable[int] | None = option(
        None,
        "The number of thresholds, or a range to choose from (on the command line 2 or 0-4). By "
        f"default up to {USUAL_BREAKS}, chosen so that there are too many in about 5% of samples.",
        typed=str | None,
    )
    location: Any = option(
        None,
        "A known place for the threshold, or a list of them (on the command line with commas). "
        "For a step, the last value before the change.",
        typed=str | None,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.location is not None and (self.breaks, self.trim) != (None, None):
            raise OptionError("With a known location nothing is sought. Leave out breaks and trim.")
        if self.breaks is None:
            return
        counts = _whole_numbers("breaks", self.breaks, 0, limits.BREAKS)
        if len(counts) <= counts[-1] - counts[0]:
            raise OptionError(f"breaks can have no gaps. Give all of {counts[0]} to {counts[-1]}.")
        if not counts[-1]:
            raise OptionError("For a model with no threshold, use smooth.")
        if self.by and counts[-1] > 1:
            raise OptionError(
                "With by, each group has one threshold. For more, fit each group with subset=."
            )
        object.__setattr__(self, "breaks", counts if len(counts) > 1 else counts[0])

    @property
    def counts(self) -> list[int]:
        """The numbers of thresholds to choose from."""
        if self.breaks is None:
            return list(range(2 if self.by else USUAL_BREAKS + 1))
        return [self.breaks] if isinstance(self.breaks, int) else list(self.breaks)


def _whole_numbers(name: str, given: int | Iterable[int], low: int, high: int) -> list[int]:
    listed = list(islice(given, 1000)) if isinstance(given, Iterable) else [given]
    return sorted({check_whole(name, each, low, high) for each in listed or [low - 1]})


@dataclass(frozen=True, kw_only=True)
class ClusterOptions(_Distributed, ModelOptions):
    """Find hidden groups, each with a regression of its own, and how many there are."""

    k: int | Iterable[int] | None = option(
        None,
        "The number of clusters, or several to choose from (on the command line 3, 1-5 or 2,4). "
        "By default, upward from 1 until the criterion stops improving.",
        typed=str | None,
    )
    criterion: str = option(
        "bic", "bic, aic, icl or bootstrap for a mixture; lgc for Criterion LG-C's hard partition."
    )
    spread: bool | None = option(
        None,
        "Allow continuous variation within clusters, and look for curves and interactions that "
        "would pass for clusters. By default that is done when k is chosen. False gives the "
        "classical mixture.",
    )
    membership: str | None = _column(
        'Terms that predict who falls in which cluster, as "age + sex".', ""
    )
    shared: str | Sequence[str] | None = option(
        None, "Terms that are the same in all clusters.", typed=str | None, estimator=False
    )
    effort: float = option(1.0, "Multiplies the number of starting points.")
    draws: int = option(199, "The most data sets that the bootstrap simulates for each test.")
    lam: float = option(2.0, "LG-C: the exponent in A_n.")
    penalty: float | Callable[[int, float, int], float] | None = option(
        None,
        "LG-C: a number for A_n itself, or a function of (k, n, p) for the whole penalty.",
        typed=float | None,
    )
    min_size: int | None = option(None, "LG-C: the fewest rows in a cluster.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("criterion", self.criterion, CRITERIA)
        check_between("effort", self.effort, 0, 1000)
        check_between("lam", self.lam, 0, 100)
        check_whole("draws", self.draws, 19, limits.DRAWS)
        if self.criterion != "lgc" and (self.lam != 2 or self.penalty is not None or self.min_size):
            raise OptionError("lam, penalty and min_size belong to criterion='lgc'.")
        if self.spread not in (None, True, False):
            raise OptionError(f"spread must be True, False or None, not {self.spread!r}.")
        if self.spread and self.criterion in ("lgc", "bootstrap"):
            raise OptionError(
                f"criterion={self.criterion!r} is for clusters with no spread. Use bic, aic or icl."
            )
        if self.criterion == "lgc" and self.membership:
            raise OptionError(
                "LG-C has no model of membership. Leave it out, or use another criterion."
            )
        if self.std_errors:
            raise OptionError("A mixture estimates each cluster's variance. Leave out std_errors.")
        if self.firth:
            raise OptionError(
                "A mixture has Firth's penalty only where a cluster is separated, which is the "
                "default. Leave out firth, or turn it off."
            )
        if self.min_size is not None:
            check_whole("min_size", self.min_size, 1, 10**12)
        if self.penalty is not None and not callable(self.penalty):
            check_between("penalty", self.penalty, 0, float("inf"), or_low=True)
        if self.k is not None:
            ks = _whole_numbers("k", self.k, 1, limits.CLUSTERS)
            if self.criterion == "bootstrap" and len(ks) <= ks[-1] - ks[0]:
                raise OptionError(
                    "The bootstrap tests each k against the next, so k can have no gaps. "
                    f"Give all of {ks[0]} to {ks[-1]}."
                )
            object.__setattr__(self, "k", ks if len(ks) > 1 else ks[0])

    @property
    def ks(self) -> list[int] | None:
        """The numbers of clusters to choose from; None to search upward."""
        return [self.k] if isinstance(self.k, int) else list(self.k or ()) or None

    @property
    def is_classical(self) -> bool:
        if self.spread is None:
            return isinstance(self.k, int) or self.criterion in ("lgc", "bootstrap")
        return not self.spread


@dataclass(frozen=True, kw_only=True)
class ExploreOptions(ModelOptions):
    """Ask whether the plain regression is enough, or hides a shape, an interaction or clusters."""

    alpha: float = option(0.05, "The chance of any false finding across the whole search.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_between("alpha", self.alpha, 1e-4, 0.5)


@dataclass(frozen=True, kw_only=True)
class StudyOptions(_Declared):
    """What a paper reports beside a model."""

    exposure: str | None = option(
        None, "The column of interest; by default the formula's first, or a threshold's.", PAPER
    )
    reference: Any = option(
        None,
        "The reference of its curve: a value, median, mean, nadir or peak.",
        PAPER,
        typed=str | None,
    )
    quantiles: int | None = option(None, "Tabulate it in so many groups, with p for trend.", PAPER)
    per: float | str | None = option(None, "Its unit: a number, sd or iqr.", PAPER)
    horizon: float | None = option(None, "For a time to event: give risks by this time.", PAPER)
    value_at: float | None = option(None, "Find where this risk or mean is reached.", PAPER)
    threshold: bool = option(False, "Look for a threshold in it, under the same adjustment.", PAPER)
    subgroups: str | Sequence[str] | None = option(
        None, 'Columns or expressions, as "sex, age >= 60".', PAPER, typed=str | None
    )
    compare: str | Sequence[str] | None = option(
        None,
        "Formulas of simpler models, to be tested and tabulated.",
        PAPER,
        typed=list[str] | None,
    )
    validate: bool = option(False, "Cross-validate the whole fit.", PAPER)
    validation_data: Any = option(None, "Validate it on these rows.", PAPER, typed=str | None)
    labels: Mapping[str, str] | None = option(
        None,
        'Words to print for a column, as "bmi=Body mass index".',
        PAPER,
        typed=list[str] | None,
    )

    @property
    def subgroup_columns(self) -> Sequence[str]:
        given = self.subgroups or ()
        return [each.strip() for each in given.split(",")] if isinstance(given, str) else given


VERBS: Mapping[str, type[Options]] = {
    "explore": ExploreOptions,
    "cluster": ClusterOptions,
    "smooth": SmoothOptions,
    "change_test": ChangeTestOptions,
    "threshold": ThresholdOptions,
}
