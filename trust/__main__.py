"""Run the sweep over real data, and fail on a miss. See docs/trust.md."""

import argparse
import os
import sys
import time
from dataclasses import replace

from trust import jobs, known, page, scoreboard
from trust.jobs import Job
from trust.scoreboard import Row
from trust.sweep import FULL, QUICK, Sweep

_RATE_CASES = 5  # A placebo's events are expected, so only the worst problems are of interest.


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m trust", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0, help="another seed gives other problems")
    add("--only", nargs="+", default=[], metavar="ROWS", help="as in: panel smooth/curve")
    add("--problem", type=Job.named, metavar="ID", help="run one problem, and show everything")
    add("--quick", action="store_true", help="a small part, with no verdict on time")
    add("--mark", action="store_true", help="bring trust/known.txt up to date")
    add("--page", action="store_true", help="write the scoreboard to docs/trust.md")
    add("--seconds", type=float, help="the limit on one call's processor time")
    add("--processes", type=int, default=os.cpu_count())
    return parser


def show_problem(job: Job, sweep: Sweep) -> int:
    print(f"{job.problem.source}, {len(job.problem.data):,} rows. In Python:")
    print(f"  from trust.jobs import Job; call = list(Job.named('{job}').calls())[0]")
    print("  data, result = call.data, call.run()\n")
    failed = False
    for draw, call in enumerate(job.calls()):
        outcome = jobs.run(job, [call], sweep.wanted(job), sweep.tier.seconds)
        print(f"[{draw}] {call}  # {outcome.slowest[0]:.2f} s")
        print(*outcome.tracebacks, sep="", end="")
        for check, events in outcome.events.items():
            if any(events):
                print(f"    {check}")
        for check, miss in outcome.misses.items():
            if miss or not job.placebo:
                print(f"    {check}: {miss or 'ok'}")
        failed |= any(outcome.misses.values())
    return int(failed)


def _show_misses(row: Row, standing: str) -> None:
    print(f"{standing} {row.name}: {row}")
    for outcome, message in row.cases[: _RATE_CASES if row.bounds else None]:
        said = " ".join(message.split())[:240]
        print(f"  python -m trust --problem {outcome.job}  # {outcome.source}: {said}")


def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if (options.quick and options.mark) or (options.page and (options.quick or options.only)):
        parser.error("--mark needs the full tier, and --page all of its rows")
    tier = QUICK if options.quick else FULL
    sweep = Sweep(
        options.seed, replace(tier, seconds=options.seconds or tier.seconds), options.only
    )
    if options.problem:
        return show_problem(options.problem, sweep)

    marks, started = known.read(), time.monotonic()
    outcomes = sweep.run(options.processes)
    rows = scoreboard.tally(outcomes, sweep.selects)
    if not rows:
        parser.error("--only matches no row")

    def judged() -> dict[str, str]:
        return {
            name: scoreboard.standing(row, marks.get(name), sweep.seed, not options.quick)
            for name, row in rows.items()
        }

    if options.mark:
        for name, standing in judged().items():
            if standing == "MISS" or (
                rows[name].result == "fail" and marks[name].seed == sweep.seed
            ):
                marks[name] = known.Mark(rows[name].misses, rows[name].trials, sweep.seed)
            elif standing == "UNMARK":
                del marks[name]
        known.write(marks)
    standings = judged()
    for name, row in rows.items():
        if standings[name] == "MISS" or (row.result == "fail" and not options.quick):
            _show_misses(row, standings[name])
    board = page.scoreboard(rows, standings, outcomes)
    used = os.times()
    timing = (
        f"The run took {time.monotonic() - started:.0f} s with {options.processes} processes, "
        f"and {used.children_user + used.children_system:.0f} s of processor time."
    )
    print(board, page.slowest(outcomes), timing, sep="\n\n")
    if options.page:
        page.write(board, outcomes, sweep.seed, timing)
    wrong = {name: standing for name, standing in standings.items() if standing.isupper()}
    for name, standing in wrong.items():
        advice = "fails" if standing == "MISS" else "now passes: remove it from trust/known.txt"
        print(f"{name} {advice}")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
