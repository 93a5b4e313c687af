"""What every result can do."""

import inspect
import json
import math
import os
from annotationlib import Format
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from flexlogit.errors import OptionError, check_choice, quoted
from flexlogit.report.document import Document, Panel, Section
from flexlogit.report.files import replacing
from flexlogit.report.text import render_text
from flexlogit.tables.delimited import DECIMAL_COMMAS
lazy from flexlogit.report.html import render_fragment, render_page
lazy from flexlogit.report.plots import draw


@dataclass(frozen=True)
class About:
    """How a result came about."""

    verb: str
    formula: str
    family: str
    settings: dict[str, str]  # Options that were given, as Python would spell them.
    seed: int
    level: float
    version: str
    outcome: str  # A sentence on what was modelled.
    reading: str | None
    rows: int
    dropped: int
    sample: str | None = None  # Sentences on any groups, weights, design or series.
    correlation: float | None = None
    events: int | None = None

    @property
    def had_decimal_commas(self) -> bool:
        return self.settings.get("decimal") == repr(",") or DECIMAL_COMMAS in (self.reading or "")

    @property
    def call(self) -> str:
        options = "".join(f", {name}={value}" for name, value in self.settings.items())
        return f"fl.{self.verb}({self.formula!r}, data{options})"


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Result:
    about: About
    notes: list[str]

    @property
    def title(self) -> str:
        raise NotImplementedError

    @property
    def n_rows(self) -> int:
        """Rows used, counting each as often as its frequency weight says."""
        return self.about.rows

    @property
    def n_dropped(self) -> int:
        return self.about.dropped

    @property
    def n_events(self) -> int | None:
        """The successes, or the sum of the counts; None for other outcomes."""
        return self.about.events

    @property
    def serial_correlation(self) -> float | None:
        """Of errors one step apart, if the rows form a series."""
        return self.about.correlation

    def summary(self) -> str:
        return render_text(self._document())

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        return render_fragment(self._document())

    def to_dict(self) -> dict[str, Any]:
        """As JSON values. Tables are lists of rows, and numbers that are not finite are None."""
        about = self.about
        shared = {"formula": about.formula, "family": about.family, "call": about.call}
        rows: dict[str, Any] = {"n_rows": self.n_rows, "n_dropped": self.n_dropped}
        rows |= {
            "n_events": self.n_events,
            "sample": about.sample,
            "serial_correlation": about.correlation,
        }
        closing = {"finding": self._finding(), "notes": self.notes, "reading": about.reading}
        origin = {"seed": about.seed, "version": about.version}
        return _plain(shared | rows | self._fields() | closing | origin)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, allow_nan=False)

    def plot(
        self,
        kind: str | None = None,
        ax: Any = None,
        labels: Mapping[str, str] | None = None,
        **options: Any,
    ) -> Any:
        """Draw one of `plot_kinds`, by default the first, and return its axes.

        `ax` is a matplotlib Axes, or several for a plot of several panels. `labels` gives the words
        to print for columns' names. A "curve" takes the options `term`, `reference`, `scale`,
        `range`, `band` and `p_values`; a "forest" takes `subgroups`; and "clusters" takes `x`.
        """
        plots = self._plots()
        if not plots:
            raise OptionError("This result has nothing to plot.")
        kind = kind or next(iter(plots))
        check_choice("kind", kind, plots)
        known = inspect.signature(plots[kind], annotation_format=Format.STRING).parameters
        for name in options.keys() - known.keys():
            raise OptionError(
                f"The plot {kind!r} has no option {name!r}. It has {quoted(known) or 'none'}."
            )
        return draw([each.relabelled(labels) for each in plots[kind](**options)], ax)

    @property
    def plot_kinds(self) -> list[str]:
        return list(self._plots())

    def report(self, path: str | os.PathLike[str] | None = None) -> str:
        """One self-contained HTML page, which is also written to `path` if one is given."""
        page = render_page(self._document(), self._panels())
        if path is not None:
            with replacing(path) as stream:
                stream.write(page)
        return page

    def _panels(self) -> list[Panel]:
        """Those of the report."""
        return [panel for make in self._plots().values() for panel in make()]

    def _document(self) -> Document:
        about = self.about
        events = "" if about.events is None else f" and {about.events:,} events"
        facts = [
            f"{about.rows:,} rows{events}. {about.outcome}",
            *filter(None, [about.sample, about.reading]),
        ]
        method = (
            f"{' '.join(filter(None, [self._method(), about.sample]))} The analysis used flexlogit "
            f"{about.version} with seed {about.seed}, through the call {about.call}."
        )
        title = f"{self.title}: {about.formula}"
        return Document(title, facts, self._finding(), self._sections(), self.notes, method)

    def _finding(self) -> list[str]:
        raise NotImplementedError

    def _sections(self) -> list[Section]:
        raise NotImplementedError

    def _method(self) -> str:
        raise NotImplementedError

    def _fields(self) -> dict[str, Any]:
        raise NotImplementedError

    def _attributes(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}

    def _plots(self) -> dict[str, Callable[..., list[Panel]]]:
        raise NotImplementedError


def _plain(value: Any) -> Any:
    if isinstance(value, pd.DataFrame):
        return _plain(value.reset_index(drop=not any(value.index.names)).to_dict("records"))
    if isinstance(value, dict | pd.Series):
        return {str(name): _plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [_plain(each) for each in value]
    if value is pd.NA or value is pd.NaT:
        return None
    if isinstance(value, pd.Timestamp):
        return value.isoformat()
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
