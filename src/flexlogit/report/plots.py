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
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.text import Text
lazy from matplotlib import pyplot

from flexlogit.errors import FlexlogitWarning
from flexlogit.report.document import Layer, Panel, printable

# Okabe and Ito's palette, which every common kind of colour blindness can tell apart.
_PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", "-.", ":")
_MARKERS = "os^Dv"
_GREY = "#555555"
_PANEL_INCHES = 5.4, 3.7
_HISTOGRAM_HEIGHT = 0.11
_POINTS_A_LETTER = 5.0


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
        case "histogram":  # Along the bottom, whatever the axis shows.
            heights = np.append(y, y[-1]) / y.max() * _HISTOGRAM_HEIGHT
            along_x = ax.get_xaxis_transform()
            return ax.fill_between(
                x, 0, heights, step="post", transform=along_x, color=color, lw=0, alpha=0.3
            )
        case "forest":
            ax.hlines(x, y[1], y[2], color=color, lw=1.4)
            return ax.scatter(y[0], x, s=26, color=color, marker="s", lw=0)
        case "contour":
            heights = np.ma.masked_invalid(np.asarray(layer.z))
            filled = ax.contourf(x, y, heights, levels=10, cmap="Blues", alpha=0.6)
            ax.clabel(ax.contour(filled, colors="black", linewidths=0.7), fontsize="x-small")
            return filled
        case "level":
            return ax.axhline(y[0], color=color, ls=":" if layer.faint else "--", lw=1)
        case "mark":
            return ax.axvline(x[0], color=color, ls="--", lw=1)
    return ax.axvspan(x[0], x[1], color=color, alpha=0.13, lw=0)


def _log_ticks(axis: Axis) -> None:
    low, high = axis.get_view_interval()
    decades = abs(math.log10(high / low))
    if decades < 0.8:
        axis.set_major_locator(ticker.MaxNLocator(5, steps=(1, 2, 2.5, 5, 10)))
    else:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if decades < 2.7 else (1,)))
    axis.set_major_formatter(ticker.FormatStrFormatter("%g"))
    axis.set_minor_locator(ticker.NullLocator())


def _draw_lines(ax: Axes, panel: Panel) -> None:
    """A forest plot's names on the left, and its figures on the right."""
    names, *columns = zip(*panel.lines, strict=True)
    ax.set_yticks(
        range(len(names)), [_literal(each, 44) for each in names], fontsize="small", ha="left"
    )
    ax.tick_params(axis="y", length=0, pad=72 * _text_inches(panel)[0] - 10)
    ax.set_ylim(len(names) - 0.4, -0.6)
    ax.spines["left"].set_visible(False)
    right = 6.0
    for cells in columns:
        for line, cell in enumerate(cells):
            ax.annotate(
                _literal(cell), (1, line), (right, 0), ax.get_yaxis_transform(), "offset points",
                va="center", fontsize="small", fontweight="normal" if line else "bold",
            )  # fmt: skip
        right += _POINTS_A_LETTER * max(map(len, cells)) + 10


def _size(panel: Panel) -> tuple[float, float]:
    if not panel.lines:
        return _PANEL_INCHES
    return 2.9 + sum(_text_inches(panel)), 1.1 + 0.21 * len(panel.lines)


def _text_inches(panel: Panel) -> tuple[float, float]:
    """Beside a forest plot, on each side."""
    names, *cells = (
        (_POINTS_A_LETTER * min(max(map(len, each)), 44) + 10) / 72
        for each in zip(*panel.lines, strict=True)
    )
    return names + 0.1, sum(cells) + 0.1


def _draw_panel(ax: Axes, panel: Panel) -> dict[str, Any]:
    """Returns what the legend is to name."""
    if panel.log_x:
        ax.set_xscale("log")
    if panel.log_y:
        ax.set_yscale("log", nonpositive="mask")
    drawn = [(_draw_layer(ax, layer), layer.label) for layer in panel.layers]
    ax.set_title(_literal(panel.title, 50), loc="left", fontsize="medium", fontweight="bold")
    ax.set_xlabel(_literal(panel.x_label))
    ax.set_ylabel(_literal(panel.y_label, 38))
    ax.spines[["top", "right"]].set_visible(False)
    if panel.caption:
        corner: dict[str, Any] = {
            "xycoords": "axes fraction",
            "textcoords": "offset points",
            "va": "top",
        }
        ax.annotate(_literal(panel.caption, 70), (0, 1), (6, -2), fontsize="small", **corner)
    if panel.x_limits:
        ax.set_xlim(*panel.x_limits)
    if panel.y_limits:
        ax.set_ylim(*panel.y_limits)
    if panel.log_y:
        _log_ticks(ax.yaxis)
    if panel.lines:
        _draw_lines(ax, panel)
    if panel.log_x:
        _log_ticks(ax.xaxis)
    elif panel.x_names:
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
    return {_literal(label, 30): artist for artist, label in drawn if label}


def _add_legend(owner: Axes | Figure, named: dict[str, Any]) -> None:
    """Below the axes, where it can hide no data."""
    if not named:
        return
    place: dict[str, Any] = {"loc": "outside lower center", "ncols": min(len(named), 6)}
    if isinstance(owner, Axes):
        place = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.17)}
        place["ncols"] = 2 if len(named) == 4 else 3
    style: dict[str, Any] = {"frameon": False, "fontsize": "small", "columnspacing": 1.2}
    owner.legend(list(named.values()), list(named), **place, **style)


def draw(panels: Sequence[Panel], ax: Any = None, figure: Figure | None = None) -> Any:
    """On the given axes, or on new ones. All the panels share one legend."""
    if ax is None:
        columns = 1 if panels[0].lines else min(len(panels), 2 if len(panels) <= 4 else 3)
        rows, (width, height) = -(-len(panels) // columns), _size(panels[0])
        figure = figure or pyplot.figure()
        figure.set_size_inches(columns * width, rows * height)
        figure.set_layout_engine("constrained")
        made = [figure.add_subplot(rows, columns, place + 1) for place in range(len(panels))]
        ax = made[0] if len(made) == 1 else np.array(made)
    if (count := np.size(ax)) < len(panels):
        message = f"Only {count} of the {len(panels)} panels were drawn. Give more axes, or none."
        warnings.warn(message, FlexlogitWarning, stacklevel=3)
    named: dict[str, Any] = {}
    for each, panel in zip(np.ravel(ax), panels, strict=False):
        named |= _draw_panel(each, panel)
    _add_legend(figure if figure and len(panels) > 1 else each, named)
    return ax


def document(panels: Sequence[Panel], kind: str) -> bytes:
    """A figure as a PDF, SVG or PNG file."""
    figure, out = Figure(), io.BytesIO()
    draw(panels, figure=figure)
    figure.savefig(out, format=kind, dpi=300)
    return out.getvalue()


def image(panel: Panel) -> tuple[str, bytes]:
    """A media type and an image. Without pyplot, so that no window opens and no state is left."""
    (width, height), out = _size(panel), io.BytesIO()
    figure = Figure(figsize=(width, height))
    # Fixed margins halve the time, since an automatic layout draws everything twice.
    figure.subplots_adjust(left=0.17, right=0.97, bottom=0.27, top=0.89)
    if panel.lines:
        left, right = _text_inches(panel)
        figure.subplots_adjust(left / width, 0.6 / height, 1 - right / width, 1 - 0.4 / height)
    ax = figure.add_subplot()
    _add_legend(ax, _draw_panel(ax, panel))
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
