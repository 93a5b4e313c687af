"""What all verbs share: their common options, their data, and the record of how they were run."""

import difflib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields
from typing import Any

from flexlogit.design.dataset import Dataset, Request, prepare
from flexlogit.design.formula import Input
from flexlogit.design.frame import Frame
from flexlogit.engine import parallel
from flexlogit.engine.chunks import Chunks
from flexlogit.errors import OptionError, check_between, check_whole, quoted
from flexlogit.results.base import About
from flexlogit.tables.files import is_partitioned, open_table
from flexlogit.tables.table import ReadOptions, Table
from flexlogit.version import __version__


@dataclass(frozen=True)
class Job:
    request: Request
    data: Any
    seed: int = 0
    n_jobs: int | None = None
    level: float = 0.95
    client: Any = None
    reading: ReadOptions = field(default_factory=lambda: ReadOptions())

    def __post_init__(self) -> None:
        for name in self.reading.keys() - ReadOptions.__optional_keys__:
            known = [each.name for each in (*fields(self.request), *fields(self))]
            known = [each for each in known if each not in ("request", "reading", name)]
            near = difflib.get_close_matches(name, [*known, *ReadOptions.__optional_keys__], 1, 0.7)
            hint = f"Did you mean {near[0]!r}?" if near else "See help() for the options."
            raise OptionError(f"There is no option {name!r} here. {hint}")
        check_whole("seed", self.seed, 0, 2**64 - 1)
        check_between("level", self.level, 0, 1)
        if self.n_jobs not in (None, -1):
            check_whole("n_jobs", self.n_jobs, 1, 1024)

    @property
    def is_partitioned(self) -> bool:
        return is_partitioned(self.data)

    @contextmanager
    def loaded(self, extra: Sequence[Input] = ()) -> Iterator[Dataset]:
        """The checked data, with threads or workers standing by for as long as it is in use."""
        wanted = self.request.wanted(extra)
        with ExitStack() as stack:
            client = remote = None
            if self.client is not None or self.is_partitioned:
                workers = _workers()
                client = stack.enter_context(workers.connected(self.client))
                remote = workers.executor(client)
            stack.enter_context(parallel.using(None if self.n_jobs == -1 else self.n_jobs, remote))
            tables: Chunks[Table]
            if self.is_partitioned:
                first, tables = workers.tables(
                    self.data, wanted, self.reading, self.request.groups, client
                )
            else:
                first = open_table(self.data, wanted, self.reading)
                tables = Chunks([first])
            yield prepare(self.request, first, tables, extra)

    def refuse_partitions(self, what: str) -> None:
        if self.is_partitioned:
            raise OptionError(
                f"{what} needs all rows in one machine's memory, so it cannot run on a Dask frame "
                "or a folder. Load the columns, or a sample of the rows, into a table and pass "
                "that."
            )

    def about(self, verb: str, dataset: Dataset, settings: dict[str, Any]) -> About:
        """`settings` are the verb's own options, with None for those left at their defaults."""
        request = self.request
        given = changed_options(request) | settings
        del given["formula"]
        given["seed"] = self.seed or None
        given["level"] = None if self.level == 0.95 else self.level
        given |= dict(self.reading)
        spelled = {name: repr(value) for name, value in given.items() if value is not None}
        return About(
            verb=verb,
            formula=request.formula,
            family=request.family,
            settings=spelled,
            seed=int(self.seed),
            level=float(self.level),
            version=__version__,
            outcome=dataset.response.description,
            reading=dataset.reading,
            rows=round(dataset.totals.observations),
            dropped=dataset.dropped,
        )


def changed_options(options: Any) -> dict[str, Any]:
    """The fields of a dataclass that are not at their defaults."""
    return {
        each.name: getattr(options, each.name)
        for each in fields(options)
        if getattr(options, each.name) != each.default
    }


def _workers() -> Any:
    try:
        from flexlogit.analyses import workers
    except ImportError:
        raise OptionError(
            'This needs the extra dask: pip install "dask[dataframe,distributed]"'
        ) from None
    return workers


def training_rows(dataset: Dataset) -> Frame | None:
    return dataset.frames.items[0] if dataset.frames.is_local else None


def known_dispersion(dataset: Dataset, given: float | None) -> float | None:
    """The dispersion, unless it is to be estimated. Single trials cannot vary more than they do."""
    if given is not None:
        return check_between("dispersion", given, 0, float("inf"))
    return 1.0 if dataset.family.name == "binomial" and not dataset.totals.counted else None


def separation_note(names: Sequence[str], cure: str = "", where: str = "") -> list[str]:
    if not names:
        return []
    return [
        f"Separation{where}: some rows are predicted perfectly, so there is no finite estimate, "
        f"standard error or p-value for {quoted(names)}.{cure}"
    ]


def dispersion_note(dataset: Dataset, scale: float, known: float | None) -> list[str]:
    if dataset.family.name == "gaussian" or known is not None or scale == 1:
        return []
    return [
        f"The counts are over-dispersed, varying {scale:.2f} times as much as the "
        f"{dataset.family.name} family allows. Intervals and p-values allow for that."
    ]
