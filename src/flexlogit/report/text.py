"""A document as plain text."""

import textwrap
from itertools import starmap

from flexlogit.report.document import Document, Section, printable

_WIDTH = 88
_MOST_ROWS = 60


def _wrapped(text: str, bullet: str = "") -> str:
    if text.startswith("fl."):  # A call is for copying, so it stays on one line.
        return f"  {printable(text)}"
    indent = " " * len(bullet)
    return textwrap.fill(
        printable(text),
        _WIDTH,
        initial_indent=bullet,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _table(section: Section) -> str:
    shown = [section.headings, *section.rows[:_MOST_ROWS]]
    rows = [[printable(cell) for cell in row] for row in shown]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def aligned(place: int, cell: str) -> str:
        return cell.ljust(widths[place]) if place < section.labels else cell.rjust(widths[place])

    lines = ["  ".join(starmap(aligned, enumerate(row))).rstrip() for row in rows]
    if len(section.rows) > _MOST_ROWS:
        lines.append(f"... and {len(section.rows) - _MOST_ROWS:,} more rows")
    return "\n".join([printable(section.title), *(f"  {line}" for line in lines)])


def render_text(document: Document) -> str:
    parts = ["\n".join(map(_wrapped, [document.title, *document.facts]))]
    parts.append("\n".join(map(_wrapped, document.finding)))
    parts += map(_table, document.sections)
    if document.notes:
        parts.append("\n".join(["Notes", *(_wrapped(note, "  - ") for note in document.notes)]))
    return "\n\n".join(filter(None, parts))
