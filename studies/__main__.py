"""Run the simulation studies and write their pages. The exit status is 1 if any figure misses."""

import argparse
import re
import sys
import time
from itertools import groupby
from pathlib import Path

from studies import (
    breaks,
    change,
    cluster,
    dependence,
    explore,
    families,
    reporting,
    smooth,
    spread,
    survival,
    terms,
    variances,
)
from studies.page import page, shown, tally
from studies.runner import simulate, workers

PAGES = Path(__file__).parents[1] / "docs" / "studies"
STUDIES = {
    "cluster": cluster,
    "spread": spread,
    "smooth": smooth,
    "change": change,
    "breaks": breaks,
    "explore": explore,
    "families": families,
    "variances": variances,
    "dependence": dependence,
    "reporting": reporting,
    "survival": survival,
    "terms": terms,
}


def _options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m studies", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(STUDIES)}; by default all")
    parser.add_argument("--quick", action="store_true", help="a few cells; writes no page")
    parser.add_argument("--runs", type=int, help="runs a cell; writes no page")
    parser.add_argument("--only", help="a pattern for the tables or cells to run; writes no page")
    parser.add_argument("--jobs", type=int, help="worker processes; by default one a core")
    parser.add_argument("--scheduler", help="the address of a Dask scheduler")
    options = parser.parse_args(arguments)
    if unknown := set(options.names) - set(STUDIES):
        parser.error(f"there is no study {min(unknown)!r}")
    if options.runs is not None and options.runs < 1:
        parser.error("--runs must be at least 1")
    return options


def main(arguments: list[str] | None = None) -> int:
    options, started = _options(arguments), time.monotonic()
    plan = [
        (name, table, cell, options.runs or runs)
        for name in dict.fromkeys(options.names or STUDIES)
        for table in STUDIES[name].TABLES
        for cell in table.cells
        if (runs := table.runs_for(cell, options.quick))
        and re.search(options.only or "", f"{table.title} {cell}")
    ]
    if not plan:
        sys.exit(f"No cell matches {options.only!r}.")
    every, failures = [], []
    with workers(options.jobs, options.scheduler) as executor:
        rows = simulate(executor, [each[1:] for each in plan])
        for name, cells in groupby(plan, lambda each: each[0]):
            results = []
            for _, table, cell, _ in cells:
                row = next(rows)
                if not results or results[-1][0] is not table:
                    results.append((table, []))
                    print(f"{name}: {table.title}", file=sys.stderr)
                results[-1][1].append(row)
                every.append(row)
                failures += [f"{name}: {table.title}: {cell}: {each}" for each in row.failures]
                elapsed = f"[{time.monotonic() - started:4.0f} s]"
                print(elapsed, " | ".join(shown(row).values()), file=sys.stderr)
            text = page(name, STUDIES[name].TITLE, results)
            if not (options.quick or options.runs or options.only):
                (PAGES / f"{name}.md").write_text(text, encoding="utf-8")
            elif not options.quick:
                print(text)
    print(*failures, tally(every), sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
