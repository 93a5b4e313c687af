"""A study's tables: what is simulated, how often, and within what bounds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pandas as pd

from studies.bounds import Bound, Known, Status, as_tuple, judge, matches
from studies.figures import Figure, percentages


@dataclass(frozen=True)
class Row:
    cell: dict
    runs: int
    figures: dict[str, Figure]
    statuses: dict[str, Status]
    errors: list[str]  # One for each run that raised.

    @property
    def failures(self) -> list[str]:
        found = [
            f"{column} = {str(self.figures[column]) or 'no figure'} ({status.value})"
            for column, status in self.statuses.items()
            if status.fails
        ]
        if self.errors:
            found.append(f"{len(self.errors)} of the runs raised, first {self.errors[0]}")
        return found


@dataclass(frozen=True)
class Table:
    """`run(rng, **cell)` gives one run's scores, and `summarise` turns all runs' into figures.

    Every column needs a bound, if only UNBOUNDED; of those that match a cell, the last holds.
    The quick tier runs the cells that match any of `quick`, `quick_runs` times each.
    """

    title: str
    explanation: str
    run: Callable[..., dict]
    cells: list[dict]
    runs: int | Callable[[dict], int]
    bounds: Sequence[Bound]
    known: Sequence[Known] = ()
    quick: Sequence[dict] = ()
    quick_runs: int = 0
    summarise: Callable[[pd.DataFrame], dict[str, Figure]] = percentages

    def __post_init__(self) -> None:
        for where in (*(each.where for each in (*self.bounds, *self.known)), *self.quick):
            if not any(matches(where, cell) for cell in self.cells):
                raise ValueError(f"{self.title}: no cell matches {where}.")

    def runs_for(self, cell: dict, quick: bool) -> int:
        if quick:
            return self.quick_runs if any(matches(where, cell) for where in self.quick) else 0
        return self.runs(cell) if callable(self.runs) else self.runs

    def judged(self, cell: dict, scores: list[dict], errors: list[str]) -> Row:
        limits = {
            column: bound.limits
            for bound in self.bounds
            if matches(bound.where, cell)
            for column in as_tuple(bound.columns)
        }
        known = {each.column: each.value for each in self.known if matches(each.where, cell)}
        figures = self.summarise(pd.DataFrame(scores)) if scores else {}
        if undeclared := (figures.keys() | known.keys()) - limits.keys():
            raise ValueError(f"{self.title}: {sorted(undeclared)} have no bound in {cell}.")
        # A column that no run filled is judged too, so that it cannot pass by being absent.
        figures |= percentages(pd.DataFrame(columns=[c for c in limits if c not in figures]))
        statuses = {c: judge(figure, limits[c], known.get(c)) for c, figure in figures.items()}
        return Row(cell, len(scores) + len(errors), figures, statuses, errors)
