"""A verb's command, made from its declared options."""

import inspect
import re
from collections.abc import Callable
from dataclasses import MISSING, Field, dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Group, Parameter

from flexlogit.errors import OptionError
from flexlogit.options import OUTCOME, PAPER, READING, RUNNING, SAMPLE, Options, StudyOptions
lazy from flexlogit.cli.running import run

Flag = Annotated[bool, Parameter(negative="", show_default=False)]
Data = Annotated[
    str,
    Parameter(
        allow_leading_hyphen=True,
        help="A file, a folder of Parquet files, - for standard input, or example:NAME.",
    ),
]
_GROUPS = {
    name: Group(name, sort_key=place)
    for place, name in enumerate(("Model", OUTCOME, SAMPLE, PAPER, READING, RUNNING))
}
_SPELLINGS = {"client": "--scheduler"}


@Parameter(name="*", group=Group("Output", sort_key=6))
@dataclass(kw_only=True)
class Outputs:
    json: Flag = False
    """Print the result as JSON instead of a summary."""
    report: Path | None = None
    """Write a self-contained HTML report."""
    save: Path | None = None
    """Save the fitted model as JSON, for `flexlogit predict`."""
    output: Path | None = None
    """Write CSV: the rows with their fit; for change-test the process; for explore the findings."""
    curves: Path | None = None
    """Write each curve, with its band, as CSV."""
    table: Path | None = None
    """Write the crude and adjusted table, as .docx, .tex, .md or .csv."""
    figure: Path | None = None
    """Write the figures, as .pdf, .svg or .png. Each kind's name is added to the file's."""
    sql: Path | None = None
    """Write the model's prediction as one SQL expression."""
    dialect: Literal["duckdb", "sqlite"] = "duckdb"
    """Of that SQL."""
    imputation: str | None = None
    """Column that numbers stacked imputations. Each is fitted, and the results are pooled."""


def _parameter(option: Field[Any]) -> inspect.Parameter:
    described, kind = option.metadata, option.metadata["typed"] or option.type
    settings = Parameter(
        name=_SPELLINGS.get(option.name),
        help=described["help"],
        group=_GROUPS[described["group"] or "Model"],
    )
    return inspect.Parameter(
        option.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if option.default is MISSING else option.default,
        annotation=Annotated[kind, settings],
    )


def with_options(function: Callable[..., None], options: list[Field[Any]]) -> Callable[..., None]:
    """With these in place of its ** parameter."""
    signature = inspect.signature(function)
    parameters = [*list(signature.parameters.values())[:-1], *map(_parameter, options)]
    function.__dict__["__signature__"] = signature.replace(parameters=parameters)
    function.__annotations__ = {each.name: each.annotation for each in parameters}
    return function


def reading_options() -> list[Field[Any]]:
    return [each for each in fields(Options) if each.metadata["group"] == READING]


def command(verb: str, options: type[Options]) -> Callable[..., None]:
    formula_help = fields(options)[0].metadata["help"]
    study = fields(StudyOptions) if verb != "change_test" else ()

    def run_verb(
        data: Data,
        formula: Annotated[str, Parameter(help=formula_help)],
        /,
        *,
        outputs: Outputs | None = None,
        **given: Any,
    ) -> None:
        for name in given.keys() & {"k", "breaks"}:
            given[name] = _counts(name, given[name])
        if "location" in given:
            given["location"] = given["location"].split(",")
        if str(given.get("serial")).casefold() == "false":
            given["serial"] = False
        paper = {each.name: given.pop(each.name) for each in study if each.name in given}
        if "labels" in paper:
            paper["labels"] = dict(each.partition("=")[::2] for each in paper["labels"])
        run(verb, data, formula, outputs or Outputs(), given, paper)

    run_verb.__name__, run_verb.__doc__ = verb, options.__doc__
    return with_options(run_verb, [*fields(options)[2:], *study])


def _counts(name: str, text: str) -> list[int]:
    """From 3, 1-5 or 2,4,6."""
    counts: list[int] = []
    for part in text.split(","):
        found = re.fullmatch(r"\s*(\d{1,4})\s*(?:(?:-|\.\.|:)\s*(\d{1,4})\s*)?", part)
        if found is None:
            raise OptionError(
                f"--{name} cannot be {text!r}. Write a number, a range as 1-5, or a list as 2,3."
            )
        counts += range(int(found[1]), int(found[2] or found[1]) + 1)
    return counts
