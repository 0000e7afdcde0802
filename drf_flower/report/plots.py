"""Draws figures with matplotlib, as images that a page can hold."""

import io
import math
import warnings
from typing import Any

import matplotlib
import matplotlib.figure
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from drf_flower.report.figures import Bars, Figure, HeatMap, Lines
from drf_flower.report.wording import cell

_COLOURS = ["#1b6ca8", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a51a3", "#555555"]
_STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "drf-flower",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa5b1",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6eaee",
    "legend.frameon": False,
}
_MAX_TICKS = 30
_THINNED_TICKS = 10
_MAX_LABEL = 28


def svg_of(figure: Figure) -> bytes:
    """The `figure` as an SVG file."""
    svg = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        # The browser draws the text, in its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        canvas = matplotlib.figure.Figure(figsize=(5, 3.8), layout="constrained")
        axes = canvas.subplots()
        if isinstance(figure, Bars):
            canvas.set_size_inches(9.5, 0.7 + 0.26 * len(figure.values))
            _bars(axes, figure)
        else:
            axes.set(xlabel=cell(figure.x_label), ylabel=cell(figure.y_label))
            if isinstance(figure, Lines):
                _lines(axes, figure)
            else:
                _heat_map(axes, figure)
        canvas.savefig(svg, format="svg", dpi=200, metadata={"Date": None, "Creator": None})
    return svg.getvalue()


def _label(name: Any) -> str:
    text = cell(str(name))
    half = _MAX_LABEL // 2
    return text if len(text) <= _MAX_LABEL else f"{text[: half - 1]}…{text[-half:]}"


def _bars(axes: Axes, figure: Bars) -> None:
    for row, (name, value) in enumerate(figure.values.items()):
        low, high = figure.intervals.get(name, (value, value))
        faded = figure.highlight not in (None, name)
        axes.barh(row, value, height=0.66, color="#b4cde0" if faded else "#4a94c9")
        axes.hlines(row, low, high, color="#1f2933", linewidth=1.2)
        axes.annotate(cell(value), (max(high, 0), row), (5, -3), textcoords="offset points")
    axes.set_yticks(range(len(figure.values)), [_label(name) for name in figure.values])
    axes.set(xlabel=cell(figure.label), ylim=(len(figure.values) - 0.4, -0.6), xmargin=0.08)
    axes.grid(axis="x")


def _lines(axes: Axes, figure: Lines) -> None:
    drawn, most_points = [], max(map(len, figure.series.values()), default=0)
    for i, (name, points) in enumerate(figure.series.items()):
        marker = "osD^v"[i // len(_COLOURS) % 5] if most_points <= _MAX_TICKS else ""
        style = "--" if name in figure.dashed else f"-{marker}"
        x, y = np.array(points, dtype=float).reshape(-1, 2).T
        drawn += axes.plot(x, y, style, color=_COLOURS[i % len(_COLOURS)], markersize=4)
    axes.set(xscale="log" if figure.log_x else "linear", yscale="log" if figure.log_y else "linear")
    # The default labels of a log axis are mathematical text, which is switched off.
    for axis in (axes.xaxis, axes.yaxis):
        if axis.get_scale() == "log":
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            axis.set_minor_formatter(NullFormatter())
    if (
        figure.log_x
        and len(ticks := {x for points in figure.series.values() for x, _ in points}) <= 8
    ):
        axes.set_xticks(sorted(ticks))
    if figure.y_limits:
        axes.set_ylim(figure.y_limits)
    axes.grid()
    names = [_label(name) for name in figure.series]
    axes.figure.legend(drawn, names, loc="outside lower center", ncols=2)


def _heat_map(axes: Axes, figure: HeatMap) -> None:
    values = np.array(figure.values, dtype=float)
    low, high = figure.limits or (None, None)
    shown = axes.imshow(values, "Blues", aspect="auto", vmin=low, vmax=high, interpolation="none")
    axes.figure.colorbar(shown)
    for axis, names in ((axes.xaxis, figure.columns), (axes.yaxis, figure.rows)):
        step = 1 if len(names) <= _MAX_TICKS else math.ceil(len(names) / _THINNED_TICKS)
        ticks = range(0, len(names), step)
        labels = [_label(names[tick]) for tick in ticks]
        axis.set_ticks(ticks, labels, fontsize=9 if len(ticks) <= 15 else 7)
        if axis is axes.xaxis and max(map(len, labels)) * len(labels) > 40:
            axis.set_tick_params(rotation=90)
    if max(values.shape) <= 8:
        for (row, column), value in np.ndenumerate(values):
            colour = "white" if np.asarray(shown.norm(value)) > 0.6 else "#1f2933"
            axes.text(column, row, cell(value), ha="center", va="center", color=colour, fontsize=8)
