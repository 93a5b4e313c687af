"""The verbs. Each takes a formula and data, and returns a result.

Options that mean the same in every verb:

data
    A pandas, polars or pyarrow table; a path; or "example:NAME".
family
    "binomial", "gaussian" or "poisson".
trials
    Column of binomial totals. The outcome is then a count, or a proportion if it has fractions.
freq_weights
    Column of whole numbers. Every result equals that of repeating the rows.
offset
    Column added to the linear predictor, or an expression such as "log(exposure)".
event
    The level of a two-level outcome whose probability is modelled.
level
    Of all confidence intervals, in the verbs that give any.
seed, n_jobs
    The same seed gives the same answer, however many threads `n_jobs` allows (default: all cores).
sheet, decimal, dayfirst, encoding
    Settle a file that could be read in more than one way.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Unpack

from flexlogit.analyses import change as _change
from flexlogit.analyses.cluster import analysis as _cluster
from flexlogit.analyses.cluster.options import ClusterOptions
from flexlogit.analyses.explore import verdict as _explore
from flexlogit.analyses.job import Job
from flexlogit.analyses.smooth import analysis as _smooth
from flexlogit.design.dataset import Request
from flexlogit.errors import OptionError, check_between, check_whole
from flexlogit.methods.change import power as _power
from flexlogit.results.change import ChangeTest
from flexlogit.results.cluster import ClusterModel
from flexlogit.results.exploration import Exploration
from flexlogit.results.smooth import SmoothModel
from flexlogit.results.threshold import ThresholdModel
from flexlogit.tables.table import ReadOptions


def cluster(
    formula: str,
    data: Any,
    *,
    k: int | Iterable[int] | None = None,
    criterion: str = "bic",
    groups: str | None = None,
    membership: str | None = None,
    shared: str | Sequence[str] | None = None,
    effort: float = 1.0,
    draws: int = 199,
    lam: float = 2.0,
    penalty: float | Callable[[int, float, int], float] | None = None,
    min_size: int | None = None,
    family: str = "binomial",
    trials: str | None = None,
    freq_weights: str | None = None,
    offset: str | None = None,
    event: Any = None,
    level: float = 0.95,
    seed: int = 0,
    n_jobs: int | None = None,
    client: Any = None,
    **reading: Unpack[ReadOptions],
) -> ClusterModel:
    """Find hidden groups, each with a regression of its own, and how many there are.

    `help(flexlogit.api)` describes the options that all verbs share.

    Parameters
    ----------
    k
        A number of clusters, or several to choose from. By default, upward from 1 until the
        criterion stops improving.
    criterion
        "bic", "aic", "icl" or "bootstrap" for a mixture; "lgc" for Criterion LG-C's hard partition.
    groups
        Column whose rows share a cluster, such as a person or a site.
    membership
        Terms that predict who falls in which cluster, as in "~ age + sex".
    shared
        Terms with one coefficient across all clusters.
    effort
        Multiplies the number of starting points.
    draws
        The most data sets that the bootstrap simulates for each test.
    lam, penalty, min_size
        For LG-C: the exponent in A_n; a number for A_n itself, or a function of (k, n, p) for the
        whole penalty; and the fewest rows in a cluster.
    client
        A Dask client or a scheduler's address. `data` may then be a Dask frame or a Parquet folder.
    """
    request = Request(formula, family, trials, freq_weights, offset, event, groups)
    options = ClusterOptions(
        k, criterion, membership, shared, effort, draws, lam, penalty, min_size
    )
    return _cluster.analyse(Job(request, data, seed, n_jobs, level, client, reading), options)


def smooth(
    formula: str,
    data: Any,
    *,
    firth: bool = False,
    cov_type: str | None = None,
    groups: str | None = None,
    dispersion: float | None = None,
    family: str = "binomial",
    trials: str | None = None,
    freq_weights: str | None = None,
    offset: str | None = None,
    event: Any = None,
    level: float = 0.95,
    seed: int = 0,
    n_jobs: int | None = None,
    client: Any = None,
    **reading: Unpack[ReadOptions],
) -> SmoothModel:
    """Fit a regression in which terms written as s(u, k=, order=, by=, lam=, knots=) are curves.

    `help(flexlogit.api)` describes the options that all verbs share.

    Parameters
    ----------
    firth
        Add Firth's penalty, which keeps estimates finite under separation.
    cov_type
        "model", "robust" (that is, "HC3"), "HC0", "HC1", or "cluster". The default is "model",
        or "robust" for gaussian curves whose variance is not constant.
    groups
        Column that names the clusters of a cluster-robust covariance, which it implies.
    dispersion
        Fix the variance's multiple of the family's. By default it is estimated: always if
        gaussian, and for counts if they are over-dispersed.
    client
        A Dask client or a scheduler's address. `data` may then be a Dask frame or a Parquet folder.
    """
    request = Request(formula, family, trials, freq_weights, offset, event, groups)
    return _smooth.analyse(
        Job(request, data, seed, n_jobs, level, client, reading), firth, cov_type, dispersion
    )


def change_test(
    formula: str,
    data: Any,
    at: str,
    *,
    shape: str = "step",
    trim: float = 0.1,
    method: str = "auto",
    draws: int | None = None,
    dispersion: float | None = None,
    family: str = "binomial",
    trials: str | None = None,
    freq_weights: str | None = None,
    offset: str | None = None,
    event: Any = None,
    seed: int = 0,
    n_jobs: int | None = None,
    **reading: Unpack[ReadOptions],
) -> ChangeTest:
    """Test whether the outcome changes at some unknown value of `at`.

    The formula is the null model. `help(flexlogit.api)` describes the shared options.

    Parameters
    ----------
    at
        Column of numbers or dates.
    shape
        "step", "segmented", "hinge" (flat before), "plateau" (flat after) or "step_slope".
    trim
        The share of rows at each end in which no change is sought.
    method
        "auto" picks a calibration that holds its size for these data. "multiplier" is the
        published bootstrap test, and "asymptotic" its limit, computed without simulation.
    draws
        The most draws for a simulated p-value.
    dispersion
        Fix the variance's multiple of the family's, instead of allowing for any.
    """
    request = Request(formula, family, trials, freq_weights, offset, event)
    options = _change.ChangeOptions(at, shape, trim, method, draws, dispersion)
    return _change.test(Job(request, data, seed, n_jobs, reading=reading), options)


def threshold(
    formula: str,
    data: Any,
    at: str,
    *,
    shape: str = "segmented",
    trim: float = 0.1,
    draws: int | None = None,
    dispersion: float | None = None,
    family: str = "binomial",
    trials: str | None = None,
    freq_weights: str | None = None,
    offset: str | None = None,
    event: Any = None,
    level: float = 0.95,
    seed: int = 0,
    n_jobs: int | None = None,
    **reading: Unpack[ReadOptions],
) -> ThresholdModel:
    """Fit a change at the best value of `at`, with its interval and a p-value for the search.

    The options are those of `change_test`.
    """
    request = Request(formula, family, trials, freq_weights, offset, event)
    options = _change.ChangeOptions(at, shape, trim, "auto", draws, dispersion)
    return _change.fit(Job(request, data, seed, n_jobs, level, reading=reading), options)


def change_power(
    effect: float,
    n: int | None = None,
    *,
    power: float | None = None,
    sigma: float | None = None,
    rate: float | None = None,
    fraction: float = 0.5,
    trim: float = 0.1,
    alpha: float = 0.05,
) -> float | int:
    """The power of the step test with `n` rows, or the rows needed for a given `power`.

    Parameters
    ----------
    effect
        The mean above the change less the mean below it.
    sigma
        The outcome's standard deviation on either side; 1 by default.
    rate
        For a 0/1 outcome, instead of `sigma`: the probability below the change.
    fraction
        The share of rows below the change.
    alpha
        The test's level.
    """
    if (n is None) == (power is None):
        raise OptionError("Give n to get the power, or power to get n, but not both.")
    check_between("effect", effect, -float("inf"), float("inf"))
    design = (
        check_between("fraction", fraction, 0, 1),
        check_between("trim", trim, 0, 0.5),
        check_between("alpha", alpha, 1e-12, 0.5),
    )
    if rate is not None:
        if sigma is not None:
            raise OptionError("Give sigma or rate, not both.")
        check_between("rate + effect", check_between("rate", rate, 0, 1) + effect, 0, 1)
        overall = rate + (1 - fraction) * effect
        sigma = (overall * (1 - overall)) ** 0.5
    jump = effect / (1.0 if sigma is None else check_between("sigma", sigma, 0, float("inf")))
    if n is not None:
        return _power.power(check_whole("n", n, 5, 10**12), jump, *design)
    return _power.sample_size(check_between("power", power, alpha, 1), jump, *design)


def explore(
    formula: str,
    data: Any,
    *,
    groups: str | None = None,
    alpha: float = 0.05,
    family: str = "binomial",
    trials: str | None = None,
    freq_weights: str | None = None,
    offset: str | None = None,
    event: Any = None,
    level: float = 0.95,
    seed: int = 0,
    n_jobs: int | None = None,
    **reading: Unpack[ReadOptions],
) -> Exploration:
    """Ask whether the plain regression is enough, or hides a curve, a threshold or clusters.

    `help(flexlogit.api)` describes the options that all verbs share.

    Parameters
    ----------
    groups
        Column whose rows would share a cluster.
    alpha
        The chance of any false finding across the whole search.
    """
    request = Request(formula, family, trials, freq_weights, offset, event, groups)
    return _explore.analyse(Job(request, data, seed, n_jobs, level, reading=reading), alpha)
