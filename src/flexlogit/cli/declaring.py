"""A verb's command, made from its declared options."""

import inspect
import re
from collections.abc import Callable
from dataclasses import MISSING, Field, fields
from typing import Annotated, Any

from cyclopts import Group, Parameter

from flexlogit.cli.outputs import Outputs
from flexlogit.errors import OptionError
from flexlogit.options import OUTCOME, PAPER, READING, RUNNING, SAMPLE, Options, StudyOptions
lazy from flexlogit.cli.running import run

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
