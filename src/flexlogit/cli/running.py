"""What every command does around its verb: guard the files, show progress, write the outputs."""

import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd

from flexlogit import api
from flexlogit.analyses.job import request_of
from flexlogit.cli.outputs import Outputs
from flexlogit.cli.terminal import progress_bar, say
from flexlogit.design.formula import Input
from flexlogit.design.syntax import Name
from flexlogit.errors import OptionError
from flexlogit.options import VERBS
from flexlogit.report.files import replacing, write_rows
from flexlogit.report.tables import check_table_path, write_table
from flexlogit.results.change import ChangeTest
from flexlogit.results.cluster import ClusterModel
from flexlogit.results.exploration import Exploration
from flexlogit.results.mixed import MixedModel
from flexlogit.results.model import Model
from flexlogit.results.scoring import ScoringModel
from flexlogit.results.survival import SurvivalModel
from flexlogit.saving.storage import load
from flexlogit.tables.blocks import blocks
from flexlogit.tables.columns import as_labels
from flexlogit.tables.files import PARQUET, Piped, example_path, is_partitioned, open_table
from flexlogit.tables.table import ReadOptions
lazy from flexlogit.report.plots import document


def run(
    verb: str,
    data: str,
    formula: str,
    outputs: Outputs,
    given: dict[str, Any],
    paper: dict[str, Any],
) -> None:
    curves = outputs.curves
    options = cast(
        ReadOptions, {name: given[name] for name in given.keys() & ReadOptions.__optional_keys__}
    )
    if "~" in data and "~" not in formula:
        raise OptionError("The data come first, and then the formula. Swap the two.")
    if (outputs.save or curves or outputs.table or outputs.imputation) and verb == "change_test":
        raise OptionError(
            "A test has no model or curves to save. Use the threshold command, which fits one."
        )
    if outputs.output and is_partitioned(data):
        raise OptionError(
            "--output would load the whole folder. Use --save, then predict file by file."
        )
    if outputs.report and outputs.report.suffix.lower() in (".pdf", ".doc", ".docx", ".md", ".txt"):
        raise OptionError(f"A report is HTML. Name the file {outputs.report.stem + '.html'!r}.")
    _check_tables(outputs.output, curves)
    if outputs.imputation and (outputs.save or outputs.output or verb == "explore"):
        raise OptionError(
            "--imputation pools several fits, so it cannot explore, --save or --output."
        )
    if outputs.table:
        check_table_path(outputs.table)
    if outputs.figure and outputs.figure.suffix.lower() not in (".pdf", ".svg", ".png"):
        raise OptionError("A figure's file must end in .pdf, .svg or .png.")
    inputs = [data, *filter(None, [paper.get("validation_data")])]
    targets = [outputs.report, outputs.save, outputs.output, curves, outputs.table, outputs.sql]
    _check_targets(inputs, [*targets, outputs.figure])
    source = _source(data)
    with _stopping_at_once(), progress_bar():
        if outputs.imputation:
            result = _pooled(verb, formula, source, outputs.imputation, given, options)
        else:
            result = getattr(api, verb)(formula, source, **given)
        model: Any = result.best if isinstance(result, Exploration) else result
        shown = model.study(**paper) if paper or outputs.table else result
        page = shown.report() if outputs.report else ""
        figures = _figures(shown, outputs.figure, paper.get("labels")) if outputs.figure else {}
        if outputs.sql and not isinstance(model, ScoringModel):
            raise OptionError("--sql is for one regression: not a mixture, a test or a pool.")
        query, tables = model.to_sql(outputs.dialect) if outputs.sql else "", {}
        if outputs.output:
            scored = model.at_horizon(paper["horizon"]) if "horizon" in paper else result
            tables[outputs.output] = _output_table(scored, source, options)
        if curves:
            tables[curves] = model.curves(
                paper.get("reference") and {shown.exposure: paper["reference"]}
            )
    _check_targets(inputs, [*targets, *figures])
    if outputs.save:
        model.save(outputs.save)
    if outputs.report:
        with replacing(outputs.report) as stream:
            stream.write(page)
    if outputs.table:
        write_table(shown.parts["table"], outputs.table)
    for path, content in figures.items():
        with replacing(path) as stream:
            stream.buffer.write(content)
    for path, table in tables.items():
        _write([table], path)
    if outputs.sql:
        with replacing(outputs.sql) as stream:
            stream.write(query + "\n")
    print(shown.to_json() if outputs.json else shown.summary())


def _pooled(
    verb: str, formula: str, source: Any, column: str, given: dict[str, Any], reading: ReadOptions
) -> Any:
    """mice numbers the incomplete rows 0, so those are left out."""
    wanted = request_of(VERBS[verb](formula, source, **given)).wanted([Input.of(Name(column))])
    table = open_table(source, replace(wanted, everything=True), reading)
    labels = as_labels(table, column)
    codes = [code for code, name in enumerate(labels.levels) if name != "0"]
    parts = (table.take(np.flatnonzero(labels.codes == code)) for code in codes)
    return api.pool([getattr(api, verb)(formula, each, **given) for each in parts])


def _figures(result: Any, path: Path, labels: Any) -> dict[Path, bytes]:
    found = {}
    for kind, make in result._plots().items():
        with suppress(OptionError):  # A model of curves alone has no coefficients for a forest.
            panels = [each.relabelled(labels) for each in make()]
            found[path.with_stem(f"{path.stem}-{kind}")] = document(panels, path.suffix[1:].lower())
    return found


def predict(
    model_path: Path,
    data: str,
    output: Path | None,
    as_json: bool,
    reading: Any,
    population: bool,
    horizon: float | None,
    **options: Any,
) -> None:
    _check_targets([str(model_path), data], [output])
    _check_tables(output)
    model, counts = load(model_path), np.zeros(2, dtype=int)
    if horizon is not None:
        if not isinstance(model, SurvivalModel):
            raise OptionError("--horizon is for a model of a time to event.")
        model = model.at_horizon(horizon)
    options |= {"population": True} if population and isinstance(model, MixedModel) else {}

    def scored() -> Iterator[pd.DataFrame]:
        opening = "["
        for own, whole in blocks(data, model.wanted(), reading):
            with _stopping_at_once() if output is None else nullcontext():
                added = _scores(model, own, {}, **options)
            counts[:] += added.iloc[:, -1].isna().sum(), len(added)
            if as_json and len(added):
                print(
                    opening,
                    added.to_json(orient="records", double_precision=15)[1:-1],
                    sep="",
                    end="",
                )
                opening = ","
            yield _beside(whole.frame, added)
        if as_json:
            print("[]" if opening == "[" else "]")

    if output is not None:
        _write(scored(), output)
    elif as_json:
        deque(scored(), maxlen=0)
    else:
        write_rows(scored(), sys.stdout)
    if unscored := counts[0]:
        were = "was" if unscored == 1 else "were"
        say(f"{unscored:,} of {counts[1]:,} rows {were} left unscored, for a missing value.")


def _write(parts: Iterable[pd.DataFrame], path: Path) -> None:
    with replacing(path) as stream:
        write_rows(parts, stream, path.suffix.lower() in PARQUET)


def _source(data: str) -> Any:
    return Piped(sys.stdin.buffer.read()) if data == "-" else data


def _scores(model: Model, source: Any, reading: ReadOptions, **options: Any) -> pd.DataFrame:
    if options.get("scale") == "terms":
        return model.predict(source, **options, **reading).add_prefix("term_")
    scores = model.predict(source, interval=True, **options, **reading)
    if model.family.levels:
        options["scale"] = "probabilities"
        chances = model.predict(source, **options, **reading)
        scores = pd.concat([scores, chances.add_prefix("probability_")], axis=1)
    if isinstance(model, ClusterModel):
        return pd.concat([model.assign(source, **reading), scores], axis=1)
    return scores


def _beside(table: pd.DataFrame, added: pd.DataFrame) -> pd.DataFrame:
    """No column of the user's is replaced: a new one that would clash gets a prefix."""
    while set(added.columns) & set(table.columns):
        added = added.rename(columns=lambda name: f"new_{name}" if name in table.columns else name)
    return pd.concat([table, added], axis=1)


def _output_table(result: Any, source: Any, reading: ReadOptions) -> pd.DataFrame:
    if isinstance(result, ChangeTest):
        return result.process
    if isinstance(result, Exploration):
        return result.findings
    table = open_table(source, result.wanted(everything=True), reading, verbatim=True)
    return _beside(table.frame, _scores(result, None, {}))


def _check_tables(*paths: Path | None) -> None:
    for path in filter(None, paths):
        if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".dta", ".sav", ".tsv"):
            raise OptionError(
                f"Tables are written as CSV or Parquet. Name the file {path.stem + '.csv'!r}."
            )


def _input_path(given: str) -> Path:
    if given.startswith("example:"):
        return example_path(given.removeprefix("example:"))
    return Path("/dev/stdin" if given == "-" else given).expanduser()


def _check_targets(inputs: Sequence[str], targets: Sequence[Path | None]) -> None:
    """Before any work is done, so that none is lost."""
    taken = [_input_path(each) for each in inputs]
    for target in (each.expanduser() for each in targets if each is not None):
        if target.exists() and not target.is_file() and not target.is_dir():
            continue  # A pipe or a terminal has no contents to lose.
        for other in taken:
            is_same = target.exists() and other.exists() and target.samefile(other)
            if is_same or other.resolve() in (target.resolve(), *target.resolve().parents):
                raise OptionError(
                    f"{str(target)!r} is an input or another output of this command. "
                    "Choose another name."
                )
        if target.is_dir() or not os.access(target.resolve().parent, os.W_OK):
            raise OptionError(
                f"Cannot write {str(target)!r}. Name a file in a folder that exists and is "
                "writable."
            )
        taken.append(target)


@contextmanager
def _stopping_at_once() -> Iterator[None]:
    """Python sees Ctrl-C only between compiled calls. While no file is open, the system may act."""
    is_usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not is_usual or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
