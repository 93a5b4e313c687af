"""Options that several commands share."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Group, Parameter

from flexlogit.errors import OptionError

Flag = Annotated[bool, Parameter(negative="", show_default=False)]
Data = Annotated[str, Parameter(allow_leading_hyphen=True)]
Shape = Literal["step", "segmented", "hinge", "plateau", "step_slope"]


@Parameter(name="*", group=Group("Outcome", sort_key=1))
@dataclass(kw_only=True)
class Common:
    family: Literal["binomial", "gaussian", "poisson"] = "binomial"
    """The outcome's distribution."""
    trials: str | None = None
    """Column of binomial totals."""
    freq_weights: str | None = None
    """Column that says how many times each row occurs."""
    offset: str | None = None
    """Column added to the linear predictor, or an expression such as "log(exposure)"."""
    event: str | None = None
    """The level of a two-level outcome whose probability is modelled."""
    seed: int = 0
    """The same seed gives the same answer."""
    n_jobs: int | None = None
    """Threads to use; all cores by default."""


@Parameter(name="*", group=Group("Reading the file", sort_key=2))
@dataclass(kw_only=True)
class Reading:
    sheet: str | None = None
    """A workbook's sheet, by name or number."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, if the numbers leave it in doubt."""
    dayfirst: bool | None = None
    """Whether 01/02/2024 is the first of February, if the dates leave it in doubt."""
    encoding: str | None = None
    """The text encoding, if it is not UTF-8, UTF-16 or Windows-1252."""


@Parameter(name="*", group=Group("Output", sort_key=3))
@dataclass(kw_only=True)
class Outputs:
    json: Flag = False
    """Print the result as JSON instead of a summary."""
    report: Path | None = None
    """Write a self-contained HTML report."""
    save: Path | None = None
    """Save the fitted model as JSON, for `flexlogit predict`."""
    output: Path | None = None
    """Write CSV: the rows with their fit; for change-test the process; for explore the findings."""


def cluster_counts(text: str | None) -> list[int] | None:
    """From 3, 1-5 or 2,4,6."""
    if text is None:
        return None
    counts: list[int] = []
    for part in text.split(","):
        found = re.fullmatch(r"\s*(\d{1,4})\s*(?:(?:-|\.\.|:)\s*(\d{1,4})\s*)?", part)
        if found is None:
            raise OptionError(
                f"--k cannot be {text!r}. Write a number, a range as 1-5, or a list as 2,3."
            )
        counts += range(int(found[1]), int(found[2] or found[1]) + 1)
    return counts
