"""The files that a verb's command can write."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Group, Parameter

Flag = Annotated[bool, Parameter(negative="", show_default=False)]


@Parameter(name="*", group=Group("Output", sort_key=6))
@dataclass(kw_only=True)
class Outputs:
    json: Flag = False
    """Print the result as JSON instead of a summary."""
    report: Path | None = None
    """Write a self-contained HTML report."""
    save: Path | None = None
    """Save the fitted model as JSON, for `flexlogit predict`."""
    output: Path | None = None
    """Write CSV or Parquet: the rows with their fit, a test's process, or explore's findings."""
    curves: Path | None = None
    """Write each curve, with its band, as CSV."""
    table: Path | None = None
    """Write the crude and adjusted table, as .docx, .tex, .md or .csv."""
    figure: Path | None = None
    """Write the figures, as .pdf, .svg or .png. Each kind's name is added to the file's."""
    sql: Path | None = None
    """Write the model's prediction as one SQL expression."""
    dialect: Literal["duckdb", "sqlite"] = "duckdb"
    """Of that SQL."""
    imputation: str | None = None
    """Column that numbers stacked imputations. Each is fitted, and the results are pooled."""
