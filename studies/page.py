"""A study's page."""

import math
from collections import Counter
from collections.abc import Iterable

import pandas as pd
from scipy import stats

from studies.bounds import ALPHA, COVERAGE, KNOWN_MARGIN, SIZE, UNBOUNDED, Status, as_tuple
from studies.tables import Row, Table


def markdown(rows: Iterable[dict]) -> str:
    table = pd.DataFrame(list(rows), dtype=object).fillna("")
    lines = [table.columns, ["---"] * table.shape[1], *table.to_numpy()]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def _value(value) -> str:
    return f"{value:,}" if type(value) is int else str(value)


def _limits(limits: tuple[float, float]) -> str:
    low, high = limits
    if limits == UNBOUNDED:
        return "none"
    if math.isinf(low):
        return f"at most {high:.3g}"
    return f"at least {low:.3g}" if math.isinf(high) else f"{low:.3g} to {high:.3g}"


def _where(where: dict) -> str:
    parts = (f"{name}: {' or '.join(map(_value, as_tuple(v)))}" for name, v in where.items())
    return "; ".join(parts) or "all"


def shown(row: Row) -> dict:
    figures = {
        column: str(figure) if status is Status.PASS else f"**{figure}** ({status.value})".strip()
        for column, figure in row.figures.items()
        for status in [row.statuses[column]]
    }
    runs = f"{row.runs:,}" + (f" (**{len(row.errors)} raised**)" if row.errors else "")
    return {name: _value(value) for name, value in row.cell.items()} | {"runs": runs} | figures


def _allowance(counts: set[int]) -> str:
    def passing(runs: int, low: float, high: float) -> tuple[float, float]:
        least = 100 * stats.binom.ppf(ALPHA, runs, low / 100) / runs
        if math.isinf(high):
            return least, high
        return least, 100 * stats.binom.isf(ALPHA, runs, high / 100) / runs

    examples = [
        {
            "runs": f"{runs:,}",
            f"a size of {_limits(SIZE)} passes at": _limits(passing(runs, *SIZE)),
            f"coverage of {_limits(COVERAGE)} passes at": _limits(passing(runs, *COVERAGE)),
        }
        for runs in sorted(counts)
    ]
    return (
        "## Allowance for simulation error\n\n"
        f"A figure misses if a one-sided test at {ALPHA:.0%} puts it beyond its bound. The test is "
        "binomial for percentages, and normal otherwise. A run that raises an error fails its row. "
        f"A known failure is held to within {KNOWN_MARGIN} points of the value recorded for it, by "
        "the same test. It must be unmarked once it is within bounds and that test tells it from "
        "the recorded value. Where several bounds match a row, the last holds.\n\n"
        + markdown(examples)
    )


def _section(table: Table, rows: list[Row]) -> str:
    bounds = [
        {
            "columns": "; ".join(as_tuple(bound.columns)),
            "rows": _where(bound.where),
            "bounds": _limits(bound.limits),
        }
        | ({"why": bound.why} if bound.why else {})
        for bound in table.bounds
    ]
    parts = [f"## {table.title}", table.explanation, markdown(map(shown, rows)), markdown(bounds)]
    return "\n\n".join(parts)


def tally(rows: list[Row]) -> str:
    known = Counter(status for row in rows for status in row.statuses.values())[Status.KNOWN]
    misses = sum(len(row.failures) for row in rows)
    return f"Rows: {len(rows)}. Misses: {misses}. Known failures: {known}."


def page(name: str, title: str, results: list[tuple[Table, list[Row]]]) -> str:
    every = [row for _, rows in results for row in rows]
    parts = [
        f"# {title}",
        f"Written by `python -m studies {name}`. Every run has a fixed seed. {tally(every)}",
        *(_section(table, rows) for table, rows in results),
        _allowance({row.runs for row in every}),
    ]
    return "\n\n".join(parts) + "\n"
