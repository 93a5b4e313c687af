"""A document as HTML: a fragment for notebooks, or a page that needs no other file."""

import base64
from collections.abc import Sequence
from functools import cache

import jinja2

from flexlogit.report.document import Document, Panel, printable
lazy from flexlogit.report.plots import image


@cache
def _templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("flexlogit.report"),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def render_fragment(document: Document) -> str:
    return _templates().get_template("fragment.html").render(document=document, figures=[])


def render_page(document: Document, panels: Sequence[Panel]) -> str:
    figures = []
    for panel in panels:
        description = f"{panel.title}: {panel.y_label or 'each line'} against {panel.x_label}"
        kind, content = image(panel)
        source = f"data:{kind};base64,{base64.b64encode(content).decode()}"
        figures.append((description, source, bool(panel.lines)))
    return _templates().get_template("page.html").render(document=document, figures=figures)
