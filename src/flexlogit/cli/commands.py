"""The commands, which mirror the verbs."""

import atexit
import gc
import io
import os
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from cyclopts import App, CycloptsError, UnusedCliTokensError

from flexlogit.cli.options import Common, Data, Flag, Outputs, Reading, Shape, cluster_counts
from flexlogit.cli.terminal import say
from flexlogit.errors import FlexlogitError, FlexlogitWarning
from flexlogit.version import __version__

_PYTHON_OPTION = re.compile(r"\b(trials|event|family|groups|offset|shared)=(?=[ .,;]|$)")

app = App(
    name="flexlogit",
    version=__version__,
    help_format="plaintext",
    help=(
        "Hidden groups, curves and thresholds, for when one logistic regression is not enough.\n\n"
        "DATA is a CSV, TSV, Excel, Parquet, Stata, SPSS or SAS file, - for standard input, or "
        "example:NAME. Try:\n\n"
        '  flexlogit explore example:wesdr "ret ~ gly + bmi + dur"'
    ),
)


def _run(verb: str, given: dict[str, Any]) -> None:
    from flexlogit.cli.running import run

    if "scheduler" in given:
        given["client"] = given.pop("scheduler")
    run(verb, **given)


@app.command(sort_key=0)
def explore(
    data: Data,
    formula: str,
    /,
    *,
    groups: str | None = None,
    alpha: float = 0.05,
    level: float = 0.95,
    common: Common | None = None,
    reading: Reading | None = None,
    outputs: Outputs | None = None,
) -> None:
    """Ask whether one straight regression is enough, and if not, what is there.

    Parameters
    ----------
    data
        A file, - for standard input, or example:NAME.
    formula
        The plain model, as "y ~ age + dose".
    groups
        Column whose rows would share a cluster.
    alpha
        The chance of any false finding across the whole search.
    level
        Of the confidence intervals.
    """
    _run("explore", locals())


@app.command(sort_key=1)
def cluster(
    data: Data,
    formula: str,
    /,
    *,
    k: str | None = None,
    criterion: Literal["bic", "aic", "icl", "bootstrap", "lgc"] = "bic",
    groups: str | None = None,
    membership: str | None = None,
    shared: str | None = None,
    effort: float = 1.0,
    draws: int = 199,
    lam: float = 2.0,
    penalty: float | None = None,
    min_size: int | None = None,
    level: float = 0.95,
    scheduler: str | None = None,
    common: Common | None = None,
    reading: Reading | None = None,
    outputs: Outputs | None = None,
) -> None:
    """Find hidden groups, each with a regression of its own, and how many there are.

    Parameters
    ----------
    data
        A file, a folder of Parquet files, - for standard input, or example:NAME.
    formula
        Each cluster's regression, as "deaths ~ treated".
    k
        The number of clusters, or those to choose from: 3, 1-5 or 2,4. By default, upward from 1.
    criterion
        How to choose k; lgc is Criterion LG-C's hard partition.
    groups
        Column whose rows share a cluster.
    membership
        Terms that predict who falls in which cluster, as "age + sex".
    shared
        Terms with one coefficient across all clusters.
    effort
        Multiplies the number of starting points.
    draws
        The most data sets that the bootstrap simulates for each test.
    lam
        LG-C: the exponent in A_n.
    penalty
        LG-C: your own A_n.
    min_size
        LG-C: the fewest rows in a cluster.
    level
        Of the confidence intervals.
    scheduler
        The address of a Dask scheduler.
    """
    _run("cluster", locals() | {"k": cluster_counts(k)})


@app.command(sort_key=2)
def smooth(
    data: Data,
    formula: str,
    /,
    *,
    firth: Flag = False,
    cov_type: Literal["model", "robust", "cluster", "HC0", "HC1", "HC3"] | None = None,
    groups: str | None = None,
    dispersion: float | None = None,
    curves: Path | None = None,
    level: float = 0.95,
    scheduler: str | None = None,
    common: Common | None = None,
    reading: Reading | None = None,
    outputs: Outputs | None = None,
) -> None:
    """Fit a regression in which some effects are curves.

    Parameters
    ----------
    data
        A file, a folder of Parquet files, - for standard input, or example:NAME.
    formula
        With s() around each curved term, as "ret ~ gly + s(dur)".
    firth
        Add Firth's penalty, which keeps estimates finite under separation.
    cov_type
        The covariance; by default model, or robust if a gaussian variance is not constant.
    groups
        Column that names the clusters of a cluster-robust covariance.
    dispersion
        Fix the variance's multiple of the family's.
    curves
        Write the odds-ratio curves, with their bands, as CSV.
    level
        Of the confidence intervals.
    scheduler
        The address of a Dask scheduler.
    """
    _run("smooth", locals())


@app.command(sort_key=3)
def change_test(
    data: Data,
    formula: str,
    /,
    *,
    at: str,
    shape: Shape = "step",
    trim: float = 0.1,
    method: Literal["auto", "multiplier", "asymptotic"] = "auto",
    draws: int | None = None,
    dispersion: float | None = None,
    common: Common | None = None,
    reading: Reading | None = None,
    outputs: Outputs | None = None,
) -> None:
    """Test whether the outcome changes at some unknown value of a covariate.

    Parameters
    ----------
    data
        A file, - for standard input, or example:NAME.
    formula
        The model with no change, as "flow ~ 1".
    at
        Column of numbers or dates in which to look.
    shape
        What may change. A hinge is flat before its threshold, and a plateau after.
    trim
        The share of rows at each end in which no change is sought.
    method
        auto holds its size for the data at hand; the others are the published test.
    draws
        The most draws for a simulated p-value.
    dispersion
        Fix the variance's multiple of the family's.
    """
    _run("change_test", locals())


@app.command(sort_key=4)
def threshold(
    data: Data,
    formula: str,
    /,
    *,
    at: str,
    shape: Shape = "segmented",
    trim: float = 0.1,
    draws: int | None = None,
    dispersion: float | None = None,
    level: float = 0.95,
    common: Common | None = None,
    reading: Reading | None = None,
    outputs: Outputs | None = None,
) -> None:
    """Fit a threshold, with its interval and the effects on either side.

    Parameters
    ----------
    data
        A file, - for standard input, or example:NAME.
    formula
        The model with no change, as "cases ~ age".
    at
        Column of numbers or dates in which the threshold lies.
    shape
        What changes. A hinge is flat before its threshold, and a plateau after.
    trim
        The share of rows at each end in which no threshold is sought.
    draws
        The most draws for a simulated p-value.
    dispersion
        Fix the variance's multiple of the family's.
    level
        Of the confidence intervals.
    """
    _run("threshold", locals())


@app.command(sort_key=5)
def predict(
    model: Path,
    data: Data,
    /,
    *,
    scale: Literal["response", "link"] = "response",
    level: float | None = None,
    output: Path | None = None,
    json: Flag = False,
    reading: Reading | None = None,
) -> None:
    """Score new rows with a saved model.

    Parameters
    ----------
    model
        A file written by --save.
    data
        A file, - for standard input, or example:NAME.
    scale
        Probabilities, counts or means; or the linear predictor.
    level
        Of the confidence intervals; by default the model's.
    output
        Write the rows and their predictions here, instead of to standard output.
    json
        Print the predictions alone, as JSON.
    """
    from flexlogit.cli import running

    running.predict(model, data, output, json, reading, scale=scale, level=level)


@app.command(sort_key=6)
def change_power(
    *,
    effect: float,
    n: int | None = None,
    power: float | None = None,
    sigma: float | None = None,
    rate: float | None = None,
    fraction: float = 0.5,
    trim: float = 0.1,
    alpha: float = 0.05,
) -> None:
    """Print the step test's power with N rows, or the rows needed for a given power.

    Parameters
    ----------
    effect
        The mean above the change less the mean below it.
    n
        The number of rows.
    power
        The power wanted, instead of --n.
    sigma
        The outcome's standard deviation; 1 by default.
    rate
        For a 0/1 outcome: the probability below the change.
    fraction
        The share of rows below the change.
    trim
        The share of rows at each end in which no change is sought.
    alpha
        The test's level.
    """
    given = dict(locals())
    from flexlogit import api

    print(round(api.change_power(**given), 4))


@app.command(sort_key=7)
def examples() -> None:
    """List the data sets that example:NAME can name, with their sources."""
    from flexlogit import datasets

    for name in datasets.names():
        print(f"{name} ({', '.join(datasets.load(name).columns)})\n  {datasets.credit(name)}")


def main(arguments: Sequence[str] | None = None) -> None:
    """Bad input exits with 2, and no traceback."""
    if arguments is None:
        # The libraries' imports make so many lasting objects that collecting among them, as they
        # load and again at exit, would take a third of a short run.
        gc.set_threshold(500_000)
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file or pipe gets UTF-8, as --output does: a code page would rewrite the user's text.
        encoding = None if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    try:
        command, bound, _ = app.parse_args(arguments, exit_on_error=False, print_error=False)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", FlexlogitWarning)
            command(*bound.args, **bound.kwargs)
        for warning in caught:
            say(f"warning: {warning.message}")
        sys.stdout.flush()
    except (FlexlogitError, CycloptsError) as error:
        hint = " Put quotes around the formula." * isinstance(error, UnusedCliTokensError)
        say("error: " + _PYTHON_OPTION.sub(r"--\1", str(error)) + hint)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    except OSError as error:
        try:
            sys.stdout.flush()
        except OSError:  # Python would try once more on exit, and print that failure too.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):  # The reader has seen enough, as `head` does.
            sys.exit(141)
        place = f" ({error.filename})" if error.filename else ""
        say(f"error: Cannot finish reading or writing{place}: {error.strerror or error}.")
        sys.exit(2)
