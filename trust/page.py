"""The scoreboard, written into docs/trust.md below the page's own account of the checks."""

from collections import Counter
from pathlib import Path

import flexlogit as fl
from trust.checks import CHECKS
from trust.jobs import Outcome
from trust.problems import KINDS
from trust.scoreboard import Row

PATH = Path(__file__).parents[1] / "docs" / "trust.md"
_HEADING = "## Scoreboard\n"
_SLOWEST = 8


def scoreboard(rows: dict[str, Row], standings: dict[str, str], outcomes: list[Outcome]) -> str:
    sources = Counter(kind for kind, _ in {(each.job.kind, each.source) for each in outcomes})
    results = Counter(row.result for row in rows.values())
    fits = [each for each in outcomes if not each.job.placebo]
    lines = [
        f"**{results['fail']} of {len(rows)} rows fail**, {results['unclear']} are unclear and "
        f"{results['pass']} pass, on {sources['independent']} data sets, {sources['panel']} "
        f"panels and {sources['series']} series. Placebos apart, there were {len(fits):,} calls, "
        f"of which {sum(each.refused for each in fits)} were refused.",
        "",
        f"| verb | check | {' | '.join(KINDS)} |",
        "|---" * (2 + len(KINDS)) + "|",
    ]
    pairs = {tuple(name.split("/")[1:]) for name in rows}
    for verb, check in sorted(pairs, key=lambda pair: (list(CHECKS).index(pair[0]), pair[1])):
        names = [f"{kind}/{verb}/{check}" for kind in KINDS]
        cells = [_cell(rows[name], standings[name]) if name in rows else "" for name in names]
        lines.append(f"| {verb} | {check} | {' | '.join(cells)} |")
    by_family = [name.split("/", 1) for name in rows if name.split("/")[0] not in KINDS]
    tests = sorted({test for _, test in by_family})
    heads = [test.replace("/placebo-", ": ").removesuffix("-5%") for test in tests]
    if tests:
        lines += ["", f"| family | {' | '.join(heads)} |", "|---" * (1 + len(tests)) + "|"]
    for family in sorted({family for family, _ in by_family}):
        names = [f"{family}/{test}" for test in tests]
        cells = [_cell(rows[name], standings[name]) if name in rows else "" for name in names]
        lines.append(f"| {family} | {' | '.join(cells)} |")
    return "\n".join(lines)


def _cell(row: Row, standing: str) -> str:
    text = {"fail": f"**{row}**", "unclear": f"{row} ?", "pass": str(row)}[row.result]
    return text if standing in ("pass", "unclear") else f"{text} {standing}"


def slowest(outcomes: list[Outcome]) -> str:
    lines = ["| Seconds | Problem | Data | Call |", "|---|---|---|---|"]
    for each in sorted(outcomes, key=lambda each: -each.slowest[0])[:_SLOWEST]:
        seconds, call = each.slowest
        lines.append(f"| {seconds:.1f} | {each.job} | {each.source} | `{call}` |")
    return "\n".join(lines)


def write(board: str, outcomes: list[Outcome], seed: int, timing: str) -> None:
    account = PATH.read_text().partition(_HEADING)[0]
    PATH.write_text(
        f"{account}{_HEADING}\nflexlogit {fl.__version__}, seed {seed}. {timing}\n\n{board}\n\n"
        f"## Slowest calls\n\n{slowest(outcomes)}\n"
    )
