"""The figure of `ratelaw simulate --plot`: a simulation with the data of its run."""

from __future__ import annotations

import io
import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dynamics.results.record import Record
from pipelines.forecast.simulation import Simulation
from pipelines.report.canvas import (
    BLUE,
    DARK_GREY,
    GREY,
    configure_time_series_axes,
    fill_band,
    subsample_indices,
    use_report_style,
)
from pipelines.report.fields import FieldSamples, plot_spatial_profiles

_MAX_PANELS = 12
_MAX_SAMPLE_PATHS = 5
_MAX_POINTS = 2000


def render_forecast(result: Record, simulation: Simulation, image_format: str) -> bytes:
    """Return an image with one panel per quantity, measured ones first. `image_format` is "png", "svg" or "pdf"."""
    names = sorted(simulation.bands, key=lambda name: name not in result.measurements)[:_MAX_PANELS]
    column_count = min(len(names), 2)
    row_count = math.ceil(len(names) / column_count)
    with use_report_style():
        figure = Figure(figsize=(5.0 * column_count, 2.8 * row_count), layout="constrained")
        for index, name in enumerate(names, 1):
            _plot_quantity(result, simulation, name, figure.add_subplot(row_count, column_count, index))
        legend_column_count = 4 if simulation.positions is None else 3
        figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=legend_column_count)
        buffer = io.BytesIO()
        figure.savefig(buffer, format=image_format, dpi=150)
    return buffer.getvalue()


def _plot_quantity(result: Record, simulation: Simulation, name: str, axes: Axes) -> None:
    data, band = result.data, simulation.bands[name]
    assert data.times is not None
    rows = np.flatnonzero(data.run_index == data.run_names.index(simulation.run))
    values = result.measurements[name].data if name in result.measurements else np.full(len(data.times), np.nan)
    if simulation.positions is not None and data.positions is not None:
        observed = FieldSamples(data.times[rows], data.positions[rows], values[rows])
        plot_spatial_profiles(data, name, simulation.times, simulation.positions, band, observed, axes)
        return
    rows = rows[subsample_indices(len(rows), _MAX_POINTS)]
    grid_indices = subsample_indices(len(simulation.times), _MAX_POINTS)
    x = data.to_user_times(simulation.times[grid_indices])
    for sample_path in simulation.paths.get(name, ())[:_MAX_SAMPLE_PATHS]:
        axes.plot(x, sample_path[grid_indices], color=BLUE, linewidth=0.5, alpha=0.5)
    axes.plot(x, band.value[grid_indices], color=BLUE, label="simulation")
    fill_band(axes, x, band, BLUE, grid_indices, "95% band")
    if name in result.measurements:
        axes.plot(
            data.to_user_times(data.times[rows]),
            values[rows],
            "o",
            color=DARK_GREY,
            markersize=3,
            alpha=0.7,
            label="data",
        )
    extrapolated_x = x[simulation.extrapolated[grid_indices]]
    if len(extrapolated_x):
        axes.axvspan(extrapolated_x[0], extrapolated_x[-1], color=GREY, alpha=0.15, lw=0, label="extrapolated")
    configure_time_series_axes(axes, data, name, np.r_[band.value, values[rows]])
