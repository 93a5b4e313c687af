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

from flexlogit.cli.declaring import Data, command, reading_options, with_options
from flexlogit.cli.outputs import Flag
from flexlogit.cli.terminal import say
from flexlogit.errors import FlexlogitError, FlexlogitWarning
from flexlogit.options import VERBS
from flexlogit.version import __version__
lazy from flexlogit import api, datasets
lazy from flexlogit.cli import running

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


for _place, (_verb, _options) in enumerate(VERBS.items()):
    app.command(command(_verb, _options), sort_key=_place)


def predict(
    model: Path,
    data: Data,
    /,
    *,
    scale: Literal["response", "link", "terms"] = "response",
    level: float | None = None,
    population: Flag = False,
    horizon: float | None = None,
    output: Path | None = None,
    json: Flag = False,
    **reading: Any,
) -> None:
    """Score new rows with a saved model.

    Parameters
    ----------
    model
        A file written by --save.
    scale
        Probabilities, counts or means; the linear predictor; or each term's share of that.
    level
        Of the confidence intervals; by default the model's.
    population
        Average over any random effects, even for levels that the model knows.
    horizon
        For a time to event: the risk by this time, instead of the relative hazard.
    output
        Write the rows and their predictions to this CSV or Parquet file, not to standard output.
    json
        Print the predictions alone, as JSON.
    """
    running.predict(
        model, data, output, json, reading, population, horizon, scale=scale, level=level
    )


app.command(with_options(predict, reading_options()), sort_key=5)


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
    print(round(api.change_power(**given), 4))


@app.command(sort_key=7)
def examples() -> None:
    """List the data sets that example:NAME can name, with their sources."""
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
        function, bound, _ = app.parse_args(arguments, exit_on_error=False, print_error=False)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", FlexlogitWarning)
            function(*bound.args, **bound.kwargs)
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
