"""Render plots as SVG with matplotlib, without modifying its global state."""

import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from blockspec.compare.page import COLOURS, Picture, get_colour
from blockspec.terminal import escape_line

TEXT_COLOUR, LABEL_COLOUR, GRID_COLOUR = "#1c2330", "#5d6879", "#e3e7ee"
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # names may contain dollar signs
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "blockspec",
    "font.size": 9,
    "text.color": TEXT_COLOUR,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.labelcolor": LABEL_COLOUR,
    "axes.edgecolor": GRID_COLOUR,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": GRID_COLOUR,
    "xtick.color": GRID_COLOUR,
    "ytick.color": GRID_COLOUR,
    "xtick.labelcolor": LABEL_COLOUR,
    "ytick.labelcolor": LABEL_COLOUR,
    "legend.frameon": False,
}


@dataclass(frozen=True)
class Series:
    """A line, with a band from `low` to `high`; or one point, with an error bar. None and NaN leave gaps."""

    name: str
    x: Sequence[float]
    y: Sequence[float | None]
    low: Sequence[float | None] = ()
    high: Sequence[float | None] = ()


@dataclass(frozen=True)
class Panel:
    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    log_x: bool = False
    log_y: bool = False


def plot_panels(panels: Sequence[Panel], columns: int = 2) -> Picture:
    """Render `panels` in a grid with one legend. Colours are assigned by series name, in order of first appearance."""
    names = list(dict.fromkeys(series.name for panel in panels for series in panel.series))
    columns = min(columns, len(panels))
    rows, output = math.ceil(len(panels) / columns), io.StringIO()
    with _use_plot_style():
        figure = Figure(
            figsize=(12.2 if columns > 1 else 7, 3 * rows + 0.4), layout=ConstrainedLayoutEngine(h_pad=0.1, w_pad=0.1)
        )
        for index, panel in enumerate(panels):
            _draw_panel(figure.add_subplot(rows, columns, index + 1), panel, names)
        handles = [Line2D([], [], linewidth=2.5, **_get_line_style(index)) for index in range(len(names))]
        legend = figure.legend(handles, ["x"] * len(names), loc="outside upper center", ncols=min(len(names), 5) or 1)
        for label, name in zip(legend.get_texts(), names, strict=True):  # legend() drops names that start with _
            label.set_text(escape_line(name))
        figure.savefig(output, format="svg", metadata={"Date": None, "Creator": None})
    return Picture(output.getvalue(), "; ".join(panel.title for panel in panels))


@contextmanager
def _use_plot_style() -> Iterator[None]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, with its own fonts
        yield


def _get_line_style(index: int) -> dict[str, Any]:
    return {"color": get_colour(index), "linestyle": ("-", "--", ":")[index // len(COLOURS) % 3]}


def _draw_panel(axes: Axes, panel: Panel, names: list[str]) -> None:
    def mask_invalid(values: Sequence[float | None]) -> list[float]:
        lower_bound = 0 if panel.log_y else -math.inf
        return [value if value is not None and lower_bound < value < math.inf else math.nan for value in values]

    for series in panel.series:
        line_style, y = _get_line_style(names.index(series.name)), mask_invalid(series.y)
        marker_size = 7 if len(y) == 1 else 3.5 if len(y) <= 24 else 0
        axes.plot(series.x, y, linewidth=1.7, marker="o", markersize=marker_size, **line_style)
        if series.low and len(y) == 1:
            axes.vlines(series.x, mask_invalid(series.low), mask_invalid(series.high), color=line_style["color"])
        elif series.low:
            axes.fill_between(
                series.x,
                mask_invalid(series.low),
                mask_invalid(series.high),
                color=line_style["color"],
                alpha=0.15,
                lw=0,
            )
    axes.set(title=escape_line(panel.title), xlabel=escape_line(panel.x_label), ylabel=escape_line(panel.y_label))
    if all(isinstance(x, int) for series in panel.series for x in series.x):
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    has_values = any(not math.isnan(y) for series in panel.series for y in mask_invalid(series.y))
    for axis, is_log, set_scale in (
        (axes.xaxis, panel.log_x, axes.set_xscale),
        (axes.yaxis, panel.log_y, axes.set_yscale),
    ):
        if is_log and has_values:
            set_scale("log")
            low, high = axis.get_view_interval()
            if high < 1.01 * low:  # constant data: widen the axis so that it does not magnify rounding errors
                low, high = low / 1.1, high * 1.1
                axis.set_view_interval(low, high)
            if high < 300 * low:  # too few decades for one tick per decade
                axis.set_major_locator(LogLocator(subs=(1, 2, 5)) if high > 5 * low else MaxNLocator(5))
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            axis.set_minor_formatter(NullFormatter())
