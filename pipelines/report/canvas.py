"""Rendering of one report panel as SVG, with the shared style and axis helpers."""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from dynamics.results.record import Data
from dynamics.statistics.estimates import Band
from pipelines.text.terminal import sanitize_text
from pipelines.text.typesetting import format_number

# Okabe and Ito's colours, which most colour-blind readers can distinguish.
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7", "#56b4e9")
BLUE, RED, GREEN = PALETTE[:3]
DARK_GREY, GREY = "#30363d", "#8c959f"
NARROW_WIDTH, WIDE_WIDTH = 5.0, 10.25  # of a panel, in inches

_DATE_OFFSET_FORMATS = ["", "%Y", "%Y", "%Y-%m-%d", "%Y-%m-%d", "%Y-%m-%d %H:%M"]  # by tick unit, years first
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "ratelaw",
    "text.parse_math": False,  # a $ in a column name is literal
    "text.usetex": False,
    "font.size": 9.5,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titley": 1.0,  # disables automatic title positioning, which measures the ticks of each panel again
    "axes.edgecolor": GREY,
    "axes.formatter.limits": (-3, 5),
    "axes.formatter.useoffset": False,
    "xtick.color": "#57606a",
    "ytick.color": "#57606a",
    "lines.linewidth": 1.5,
    "lines.markeredgewidth": 0,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "legend.handlelength": 1.5,
    "legend.handletextpad": 0.4,
    "legend.columnspacing": 1.0,
}

Draw = Callable[[Axes], None]


@dataclass(frozen=True)
class Panel:
    title: str
    data_url: str  # the SVG image
    is_wide: bool


@contextmanager
def use_report_style() -> Iterator[None]:
    # The browser renders the text, so warnings about glyphs missing from Matplotlib's font are irrelevant.
    with mpl.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        yield


def render_panel(
    title: str, draw: Draw, height: float = 3.0, is_wide: bool = False, has_compact_legend: bool = False
) -> Panel:
    """Render the axes that `draw` fills as SVG. `height` is in inches.

    The margins are fixed, because a layout engine would draw every panel twice.
    """
    with use_report_style():
        width = WIDE_WIDTH if is_wide else NARROW_WIDTH
        figure = Figure(figsize=(width, height))
        axes = figure.add_axes((0.8 / width, 0.5 / height, 1 - 0.925 / width, 1 - 0.8 / height))
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        draw(axes)
        _configure_log_ticks(axes)
        if entry_count := len(axes.get_legend_handles_labels()[0]):
            legend_options: dict[str, Any] = {"ncols": 4}
            if has_compact_legend and entry_count > 4:
                legend_options = {"ncols": 6, "fontsize": 7, "handlelength": 0.8}
            axes.legend(loc="lower right", bbox_to_anchor=(1.0, 1.0), borderaxespad=0.1, **legend_options)
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return Panel(title, f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}", is_wide)


def _configure_log_ticks(axes: Axes) -> None:
    """Label logarithmic axes with plain numbers. Matplotlib's default labels need mathtext, which `_STYLE` disables."""
    for axis in (axes.xaxis, axes.yaxis):
        if axis.get_scale() == "log":
            low, high = axis.get_view_interval()
            axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,), numticks=7))
            axis.set_major_formatter(lambda value, _: format_number(value, 2))
            axis.set_minor_locator(NullLocator())


def format_label(text: str) -> str:
    """Sanitise and truncate the user's `text`, and strip leading underscores, for which Matplotlib hides a label."""
    text = sanitize_text(text).lstrip("_")
    return text if len(text) <= 36 else f"{text[:35]}…"


def configure_time_axis(axes: Axes, data: Data) -> None:
    """Label the x axis with the name and unit of the time column, or give it date ticks if the table has dates."""
    if data.origin is None:
        axes.set_xlabel(format_label(data.time_name or "t") + (f" ({data.time_unit})" if data.time_unit else ""))
    else:
        locator = AutoDateLocator(minticks=3, maxticks=7)
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator, offset_formats=_DATE_OFFSET_FORMATS))


def subsample_indices(count: int, max_count: int) -> np.ndarray:
    """Return at most max(max_count, 2) evenly spaced indices into `count` items, including the first and last."""
    return np.linspace(0, count - 1, min(count, max(max_count, 2))).round().astype(int)


def fill_band(axes: Axes, x: np.ndarray, band: Band, color: Any, indices: Any = ..., label: str | None = None) -> None:
    """Fill between `band.low[indices]` and `band.high[indices]`, which both have the shape of `x`."""
    axes.fill_between(x, band.low[indices], band.high[indices], color=color, alpha=0.18, linewidth=0, label=label)


def configure_time_series_axes(axes: Axes, data: Data, y_label: str, reference_values: np.ndarray) -> None:
    """Label both axes, and limit the y range so that a wide band or a diverged simulation cannot flatten the plot.

    The range extends beyond `reference_values` by at most their own range, or a fifth of their largest magnitude.
    """
    configure_time_axis(axes, data)
    axes.set_ylabel(format_label(y_label))
    finite_values = reference_values[np.isfinite(reference_values)]
    if len(finite_values):
        margin = max(np.ptp(finite_values), 0.2 * np.abs(finite_values).max()) or 1.0
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, finite_values.min() - margin), min(high, finite_values.max() + margin))
