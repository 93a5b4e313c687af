"""Running a study's cells on all cores, or on a Dask cluster, and writing its page."""

import argparse
import re
import sys
import time
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

PAGES = Path(__file__).parents[1] / "docs" / "studies"
_BATCH = 25


@dataclass(frozen=True)
class Table:
    """`run(rng, **cell)` gives one run's figures, and `summarise` turns all runs into a row."""

    title: str
    explanation: str
    run: Callable[..., dict]
    cells: list[dict]
    runs: int
    summarise: Callable[[pd.DataFrame], dict] | None = None


def percentages(runs: pd.DataFrame) -> dict:
    means = runs.astype(float).mean()
    return {name: "" if np.isnan(mean) else f"{100 * mean:.1f}" for name, mean in means.items()}


def markdown(rows: Iterable[dict]) -> str:
    table = pd.DataFrame(list(rows), dtype=object).fillna("")
    lines = [table.columns, ["---"] * table.shape[1], *table.to_numpy()]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def _batch(run: Callable[..., dict], cell: dict, numbers: range) -> list[dict]:
    """Each run's seed depends on its cell and number alone."""
    key = zlib.crc32(repr(sorted(cell.items())).encode())
    return [run(np.random.default_rng([key, number]), **cell) for number in numbers]


def _row(executor: Executor, table: Table, cell: dict, runs: int) -> dict:
    batches = [range(start, min(start + _BATCH, runs)) for start in range(0, runs, _BATCH)]
    futures = [executor.submit(_batch, table.run, cell, numbers) for numbers in batches]
    results = pd.DataFrame([each for future in futures for each in future.result()])
    shown = {name: f"{value:,}" if type(value) is int else value for name, value in cell.items()}
    return shown | (table.summarise or percentages)(results)


def main(name: str, title: str, tables: list[Table]) -> None:
    parser = argparse.ArgumentParser(description=title)
    parser.add_argument("--runs", type=int, help="runs a cell, for a quick look; writes no page")
    parser.add_argument("--only", help="a pattern for the tables or cells to run; writes no page")
    parser.add_argument("--scheduler", help="the address of a Dask scheduler")
    options = parser.parse_args()
    if options.scheduler:
        from distributed import Client

        executor = Client(options.scheduler).get_executor(pure=False)
    else:
        executor = ProcessPoolExecutor()
    parts = [f"# {title}", f"Written by `python -m studies.{name}`. Every run has a fixed seed."]
    for table in tables:
        rows, runs = [], options.runs or table.runs
        for cell in table.cells:
            if re.search(options.only or "", f"{table.title} {cell}"):
                started = time.monotonic()
                rows.append(_row(executor, table, cell, runs))
                print(
                    *rows[-1].values(),
                    f"({time.monotonic() - started:.0f} s)",
                    sep=" | ",
                    file=sys.stderr,
                )
        if rows:
            parts += [
                f"## {table.title}",
                f"{table.explanation} {runs:,} runs a row.",
                markdown(rows),
            ]
    page = "\n\n".join(parts) + "\n"
    if options.runs or options.only:
        print(page)
    else:
        PAGES.mkdir(exist_ok=True)
        (PAGES / f"{name}.md").write_text(page, encoding="utf-8")
