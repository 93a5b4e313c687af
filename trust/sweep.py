"""Choosing a tier's jobs, and running them in a pool of processes."""

import faulthandler
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from fnmatch import fnmatch
from itertools import islice

from threadpoolctl import threadpool_limits

from trust import jobs, problems
from trust.jobs import Job, Outcome

# These take many fits each, so that each gets every third problem.
_TURNS = {"cluster": 0, "explore": 1}
_HUNG_SECONDS = 900


@dataclass(frozen=True)
class Tier:
    seconds: float  # Of processor time, for one call.
    problems: dict[str, int]
    most_rows: int | None = None
    most_draws: int | None = None


FULL = Tier(4, problems.COUNTS)
# A part of the full tier, so that the same marks serve. Its limit only ends a call that hangs.
QUICK = Tier(
    120, {"independent": 60, "panel": 20, "series": 12, "risk": 8}, most_rows=250, most_draws=2
)


@dataclass(frozen=True)
class Sweep:
    seed: int
    tier: Tier
    only: list[str] = field(default_factory=list)

    def selects(self, row: str) -> bool:
        """Each word of some pattern must match a part of the row's name."""
        parts = row.split("/")
        return not self.only or any(
            all(any(fnmatch(part, word) for part in parts) for word in pattern.split("/"))
            for pattern in self.only
        )

    def wanted(self, job: Job) -> set[str]:
        return {check for check in job.checks if self.selects(job.row(check))}

    def batches(self) -> list[list[Job]]:
        """The jobs of one problem stay together, since they share its data."""
        batches = []
        for kind, count in self.tier.problems.items():
            for index in range(count):
                tasks = [t for t in jobs.TASKS if _TURNS.get(t, index % 3) == index % 3]
                if kind == "risk":  # The other checks rest on a mean for each row.
                    tasks = [each for each in tasks if each.startswith("placebo")]
                batch = [Job(self.seed, kind, index, task) for task in tasks]
                batches.append(list(filter(self.wanted, batch)))
        return list(filter(None, batches))

    def run_batch(self, batch: list[Job]) -> list[Outcome]:
        problem, outcomes = batch[0].problem, []
        if self.tier.most_rows and len(problem.data) > self.tier.most_rows:
            return []
        for job in batch:
            calls = islice(job.calls(), self.tier.most_draws)
            outcomes.append(jobs.run(job, calls, self.wanted(job), self.tier.seconds))
            outcomes[-1].source = problem.source
        return outcomes

    def run(self, processes: int) -> list[Outcome]:
        pending, outcomes = self.batches(), []
        while pending:
            done = self._pooled(pending, processes)
            outcomes += [each for batch in done for each in batch]
            pending = pending[len(done) :]
            # A process died. Only running these jobs apart can tell which of them killed it.
            for job in pending.pop(0) if pending else []:
                died = Outcome(job, misses={"ends": "the process crashed or hung"})
                outcomes += next(iter(self._pooled([[job]], 1)), [died])
        return outcomes

    def _pooled(self, batches: list[list[Job]], processes: int) -> list[list[Outcome]]:
        """In order, as far as the first that a dead process left unfinished."""
        done = []
        with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
            try:
                for outcomes in pool.map(self._guarded, batches):
                    done.append(outcomes)
            except BrokenProcessPool:
                pass
        return done

    def _guarded(self, batch: list[Job]) -> list[Outcome]:
        # The time limit is a signal, which cannot interrupt a loop in compiled code.
        faulthandler.dump_traceback_later(_HUNG_SECONDS, exit=True)
        try:
            with threadpool_limits(1):
                return self.run_batch(batch)
        finally:
            faulthandler.cancel_dump_traceback_later()
