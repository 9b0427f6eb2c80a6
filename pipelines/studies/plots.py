"""The plots that several studies share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from pipelines.report.canvas import DARK_GREY, PALETTE, Panel, render_panel, subsample_indices

Line = tuple[ArrayLike, ArrayLike]


def plot_lines(
    title: str, series: Mapping[str, Line], truth: Line | None = None, style: str = "-", **axes_properties: Any
) -> Panel:
    """Plot each of `series`, over a wide grey line for `truth`. `axes_properties` are passed to `Axes.set`."""

    def draw(axes: Axes) -> None:
        if truth is not None:
            axes.plot(*truth, color="#c9d1d9", linewidth=4.5, label="truth")
        for colour, (label, points) in zip(cycle(PALETTE), series.items(), strict=False):
            axes.plot(*points, style, color=colour, linewidth=1.2, markersize=4.5, label=label)
        axes.set(**axes_properties)
        if len(series) > 4:  # the legend then takes two rows
            left, bottom, width, height = axes.get_position().bounds
            axes.set_position((left, bottom, width, 0.92 * height))

    return render_panel(title, draw)


def plot_solution(data: pd.DataFrame, fitted: pd.DataFrame) -> Panel:
    def draw(axes: Axes) -> None:
        subsample = data.iloc[subsample_indices(len(data), 120)]
        for colour, name in zip(PALETTE, fitted.columns.drop("t"), strict=False):
            axes.plot(fitted["t"], fitted[name], color=colour, label=name)
            axes.plot(subsample["t"], subsample[name], "o", color=DARK_GREY, markersize=3)
        axes.set_xlabel("t")

    return render_panel("Solution: networks and data", draw)


def plot_phase_space(data: pd.DataFrame, fitted: pd.DataFrame, names: Sequence[str]) -> Panel:
    """Plot the columns `names` against one another, in two or three dimensions."""

    def draw(axes: Axes) -> None:
        if len(names) == 3:
            axes.set_axis_off()
            axes = axes.figure.add_axes((0.0, 0.08, 0.95, 0.95), projection="3d")
            axes.locator_params(nbins=3)
        subsample = data.iloc[subsample_indices(len(data), 120)]
        axes.plot(*np.array(fitted[list(names)]).T, color=PALETTE[0])
        axes.plot(*np.array(subsample[list(names)]).T, "o", color=DARK_GREY, markersize=3)
        axes.set(**{f"{axis}label": name for axis, name in zip("xyz", names, strict=False)})

    return render_panel("Phase space: networks and data", draw)
