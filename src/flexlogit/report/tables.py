"""A paper's table as a file: for Word, LaTeX, Markdown or a spreadsheet."""

import io
import os
import re
from pathlib import Path

import pandas as pd
lazy import docx
lazy from docx.enum.section import WD_ORIENT

from flexlogit.errors import OptionError
from flexlogit.report.document import printable
from flexlogit.report.files import replacing, write_csv

_TABLE_SUFFIXES = ".docx", ".tex", ".md", ".csv"
_TEX = {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "∞": r"$\infty$"}


def check_table_path(path: str | os.PathLike[str]) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in _TABLE_SUFFIXES:
        raise OptionError(f"A table's file must end in one of {', '.join(_TABLE_SUFFIXES)}.")
    return suffix


def flattened(table: pd.DataFrame) -> pd.DataFrame:
    """With its labels as columns, and each variable named once."""
    flat = table.reset_index().rename(columns={"variable": "Variable", "level": "Level"})
    return flat.assign(Variable=flat["Variable"].mask(flat["Variable"].duplicated(), ""))


def write_table(table: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Its cells are text already. Notes in its `attrs` go underneath, but not in CSV."""
    suffix, flat = check_table_path(path), flattened(table)
    notes = list(map(printable, table.attrs.get("notes", ())))
    shown = flat.map(printable).rename(columns=printable)
    with replacing(path) as stream:
        if suffix == ".csv":
            write_csv(flat, stream)
        elif suffix == ".docx":
            stream.buffer.write(_word(shown, notes))
        else:
            stream.write((_latex if suffix == ".tex" else _markdown)(shown, notes))


def _markdown(table: pd.DataFrame, notes: list[str]) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", text)

    body = (
        table.map(escaped).rename(columns=escaped).to_markdown(index=False, disable_numparse=True)
    )
    return "\n\n".join([body, *map(escaped, notes)]) + "\n"


def _latex(table: pd.DataFrame, notes: list[str]) -> str:
    def finished(text: str) -> str:
        """The braces keep a leading [ or * from joining the line break before it."""
        return "{" + text.translate(str.maketrans(_TEX)) + "}"

    def styled(cells: pd.DataFrame) -> pd.io.formats.style.Styler:
        styler = cells.style.hide().format(finished, escape="latex")
        return styler.format_index(finished, axis=1, escape="latex")

    body = styled(table).to_latex(hrules=True, column_format="ll" + "r" * (table.shape[1] - 2))
    below = styled(pd.DataFrame({"": notes})).hide(axis=1).to_latex(column_format=r"p{\linewidth}")
    return f"% Needs \\usepackage{{booktabs}}.\n{body}" + f"\n{below}" * bool(notes)


def _word(table: pd.DataFrame, notes: list[str]) -> bytes:
    document, out = docx.Document(), io.BytesIO()
    document.core_properties.author = document.core_properties.comments = ""
    document.styles["Normal"].font.size = docx.shared.Pt(9)
    if table.shape[1] > 7:
        page = document.sections[0]
        page.orientation = WD_ORIENT.LANDSCAPE
        page.page_width, page.page_height = page.page_height, page.page_width
    grid = document.add_table(0, table.shape[1], "Light Shading")
    for texts in [table.columns, *table.to_numpy()]:
        for cell, text in zip(grid.add_row().cells, texts, strict=True):
            cell.text = text
    for note in notes:
        document.add_paragraph(note)
    document.save(out)
    return out.getvalue()
