"""Panels drawn with matplotlib."""

import io
import math
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import dates, font_manager, rc_context, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
lazy from matplotlib import pyplot

from flexlogit.report.document import Layer, Panel, printable

# Okabe and Ito's palette, which every common kind of colour blindness can tell apart.
_PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", "-.", ":")
_MARKERS = "os^Dv"
_GREY = "#555555"
_PANEL_INCHES = 5.4, 3.7


def _literal(text: str, width: int = 56) -> str:
    """matplotlib would read $x$ as mathematics."""
    return textwrap.fill(printable(text), width).replace("$", r"\$")


def _draw_layer(ax: Axes, layer: Layer) -> Any:
    place = layer.color or 0
    color = _GREY if layer.color is None else _PALETTE[place % len(_PALETTE)]
    x, y = layer.x, layer.y
    match layer.kind:
        case "line" | "step":
            style = "steps-post" if layer.kind == "step" else "default"
            width = 1.1 if layer.faint else 1.9
            return ax.plot(x, y, color=color, ls=_DASHES[place % 4], lw=width, drawstyle=style)[0]
        case "band":
            alpha = 0.11 if layer.faint else 0.22
            return ax.fill_between(x, y[0], y[1], color=color, alpha=alpha, lw=0)
        case "points":
            many = len(x) > 400 or layer.faint
            size, alpha = (7, 0.4) if many else (24, 0.8)
            marker = _MARKERS[place % 5]
            return ax.scatter(
                x, y, s=size, alpha=alpha, color=color, lw=0, marker=marker, rasterized=many
            )
        case "bars":
            return ax.vlines(x, y[0], y[1], color=color, lw=1.2 if len(x) < 60 else 0.5, alpha=0.5)
        case "rug":
            along_x = ax.get_xaxis_transform()
            return ax.vlines(x, 0, 0.025, transform=along_x, color=color, lw=0.5, alpha=0.5)
        case "level":
            return ax.axhline(y[0], color=color, ls=":" if layer.faint else "--", lw=1)
        case "mark":
            return ax.axvline(x[0], color=color, ls="--", lw=1)
    return ax.axvspan(x[0], x[1], color=color, alpha=0.13, lw=0)


def _log_axis(ax: Axes) -> None:
    ax.set_yscale("log", nonpositive="mask")
    decades = math.log10(ax.get_ylim()[1] / ax.get_ylim()[0])
    if decades < 0.8:
        ax.yaxis.set_major_locator(ticker.MaxNLocator(6))
    else:
        ax.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if decades < 3.5 else (1,)))
    ax.yaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
    ax.yaxis.set_minor_locator(ticker.NullLocator())


def _draw_panel(ax: Axes, panel: Panel) -> None:
    drawn = [(_draw_layer(ax, layer), layer.label) for layer in panel.layers]
    ax.set_title(_literal(panel.title, 50), loc="left", fontsize="medium", fontweight="bold")
    ax.set_xlabel(_literal(panel.x_label))
    ax.set_ylabel(_literal(panel.y_label, 38))
    ax.spines[["top", "right"]].set_visible(False)
    if panel.log_y:
        _log_axis(ax)
    if panel.x_names:
        step = -(-len(panel.x_names) // 12)
        names = [_literal(name, 12) for name in panel.x_names[::step]]
        ax.set_xticks(range(0, len(panel.x_names), step), names)
    elif panel.whole_x:
        ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    elif any(layer.x.dtype.kind == "M" for layer in panel.layers):
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(ax.xaxis.get_major_locator()))
    else:
        ax.locator_params(axis="x", nbins=6)
    if panel.falling_y:
        ax.invert_yaxis()
    named = [(artist, _literal(label, 30)) for artist, label in drawn if label]
    if named:  # Below the axes, where it can hide no data.
        ax.legend(
            *zip(*named, strict=True),
            loc="upper center",
            bbox_to_anchor=(0.5, -0.17),
            ncols=2 if len(named) == 4 else 3,
            frameon=False,
            fontsize="small",
            columnspacing=1.2,
        )


def draw(panels: Sequence[Panel], ax: Any = None) -> Any:
    """On as many panels as there are axes; on a new figure if there are none."""
    if ax is None:
        columns = min(len(panels), 2 if len(panels) <= 4 else 3)
        rows = -(-len(panels) // columns)
        size = columns * _PANEL_INCHES[0], rows * _PANEL_INCHES[1]
        figure = pyplot.figure(figsize=size, layout="constrained")
        made = [figure.add_subplot(rows, columns, place + 1) for place in range(len(panels))]
        ax = made[0] if len(made) == 1 else np.array(made)
    for each, panel in zip(np.ravel(ax), panels, strict=False):
        _draw_panel(each, panel)
    return ax


def image(panel: Panel) -> tuple[str, bytes]:
    """A media type and an image. Without pyplot, so that no window opens and no state is left."""
    figure, out = Figure(figsize=_PANEL_INCHES), io.BytesIO()
    # Fixed margins halve the time, since an automatic layout draws everything twice.
    figure.subplots_adjust(left=0.17, right=0.97, bottom=0.27, top=0.89)
    _draw_panel(figure.add_subplot(), panel)
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    letters = {letter for text in figure.findobj(Text) for letter in text.get_text()}
    if all(font.get_char_index(ord(letter)) for letter in letters - {"\n"}):
        options: dict[str, Any] = {
            "metadata": {"Software": None},
            "pil_kwargs": {"compress_level": 3},
        }
        figure.savefig(out, format="png", dpi=160, **options)
        return "image/png", out.getvalue()
    # matplotlib's font lacks this script. As text in an SVG, the reader's browser draws it.
    with warnings.catch_warnings(), rc_context({"svg.fonttype": "none", "svg.hashsalt": "0"}):
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(out, format="svg", dpi=160, metadata={"Creator": None, "Date": None})
    return "image/svg+xml", out.getvalue()
