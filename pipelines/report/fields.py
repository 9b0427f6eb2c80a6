"""Plots of a PDE result: heat maps of the fields and residuals, and spatial profiles with their data."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from dynamics.results.record import Data, Record
from dynamics.statistics.estimates import Band
from pipelines.report.canvas import Draw, configure_time_axis, fill_band, format_label, subsample_indices
from pipelines.text.findings import format_time

_MAX_PROFILES = 6
_MAX_POINTS_PER_PROFILE = 130
_MAX_RESIDUALS = 1500

Plots = list[tuple[str, Draw]]  # each panel's title, and the function that draws it


class FieldSamples(NamedTuple):
    """Values at points in time and space. All three arrays have the shape (point_count,)."""

    times: np.ndarray
    positions: np.ndarray
    values: np.ndarray


def list_spatial_plots(result: Record) -> dict[str, Plots]:
    """Return the plots by report section."""
    plots: dict[str, Plots] = defaultdict(list)
    data, holdout = result.data, result.holdout
    assert data.times is not None and data.positions is not None
    for run_index, run in enumerate(result.runs):
        assert run.positions is not None
        row_mask = data.run_index == run_index
        suffix = f", run {run.name}" if len(result.runs) > 1 else ""
        for name, values in run.states.items():
            field = FieldSamples(run.times, run.positions, values)
            plots["fields"].append((name + suffix, partial(_plot_field, data, field)))
        for name, measurement in result.measurements.items():
            observed = FieldSamples(data.times[row_mask], data.positions[row_mask], measurement.data[row_mask])
            band = Band(run.predicted[name], run.predicted[name], run.predicted[name])  # of zero width
            draw = partial(plot_spatial_profiles, data, measurement.label, run.times, run.positions, band, observed)
            plots["data"].append((name + suffix, draw))
            residuals = observed._replace(values=observed.values - measurement.predicted[row_mask])
            plots["residuals"].append((name + suffix, partial(_plot_residuals, data, residuals)))
    if holdout is None:
        return plots
    for held_out_run in holdout.runs:
        times, positions = held_out_run.times, held_out_run.positions
        assert holdout.positions is not None and positions is not None
        row_mask = holdout.run_index == holdout.run_names.index(held_out_run.name)
        suffix = f", run {held_out_run.name}" if len(holdout.run_names) > 1 else ""
        for name, measurement in holdout.measurements.items():
            observed = FieldSamples(holdout.times[row_mask], holdout.positions[row_mask], measurement.data[row_mask])
            band = held_out_run.predicted[name]
            draw = partial(plot_spatial_profiles, data, measurement.label, times, positions, band, observed)
            plots["holdout"].append((name + suffix, draw))
    return plots


def _plot_field(data: Data, field: FieldSamples, axes: Axes) -> None:
    """Draw a heat map. `field` is a complete grid, ordered by time and then by position."""
    times, positions, values = field
    position_count = int(np.sum(times == times[0]))
    cells = values.reshape(-1, position_count).T
    mesh = axes.pcolormesh(
        data.to_user_times(times[::position_count]), positions[:position_count], cells, rasterized=True
    )
    _add_colorbar_and_labels(axes, mesh, data)
    axes.set(xlim=data.to_user_times(times[[0, -1]]), ylim=positions[[0, -1]])


def _plot_residuals(data: Data, residuals: FieldSamples, axes: Axes) -> None:
    indices = np.random.default_rng(0).permutation(np.flatnonzero(np.isfinite(residuals.values)))[:_MAX_RESIDUALS]
    times, positions, values = (array[indices] for array in residuals)
    limit = np.abs(values).max(initial=0.0) or 1.0
    markers = axes.scatter(
        data.to_user_times(times), positions, s=24, c=values, cmap="RdBu_r", vmin=-limit, vmax=limit, lw=0
    )
    markers.set_rasterized(True)
    _add_colorbar_and_labels(axes, markers, data)


def _add_colorbar_and_labels(axes: Axes, mappable: Any, data: Data) -> None:
    axes.figure.colorbar(mappable, ax=axes, pad=0.02, fraction=0.14)
    axes.set_ylabel(format_label(data.space_name or "x"))
    configure_time_axis(axes, data)


def plot_spatial_profiles(
    data: Data, name: str, times: np.ndarray, positions: np.ndarray, band: Band, observed: FieldSamples, axes: Axes
) -> None:
    """Plot `band` against position at a few of the `times`, preferring times that have observations.

    `times`, `positions` and the band have one entry per grid point. Observations that are scattered in time are
    shown with a profile if they are within 1% of the time span from it.
    """
    observed_times = np.unique(observed.times)
    profile_times = observed_times[subsample_indices(len(observed_times), _MAX_PROFILES)]
    if not (len(profile_times) and np.isin(profile_times, times).all() and times[-1] <= profile_times[-1]):
        grid_times = np.unique(times)
        profile_times = grid_times[subsample_indices(len(grid_times), _MAX_PROFILES)]
    is_scattered = len(observed.times) < 20 * len(observed_times) and len(observed_times) > 50
    time_tolerance = 1e-9 * np.ptp(times) + (0.01 * np.ptp(times) if is_scattered else 0.0)
    colors = colormaps["viridis"](np.linspace(0, 0.85, len(profile_times)))
    for time, color in zip(profile_times, colors, strict=True):
        grid_mask = times == time
        axes.plot(positions[grid_mask], band.value[grid_mask], color=color, label=format_time(data, time))
        fill_band(axes, positions[grid_mask], band, color, grid_mask)
        indices = np.flatnonzero(np.abs(observed.times - time) <= time_tolerance)
        indices = indices[subsample_indices(len(indices), _MAX_POINTS_PER_PROFILE)]
        axes.plot(observed.positions[indices], observed.values[indices], "o", color=color, markersize=3, alpha=0.7)
    axes.set(xlabel=format_label(data.space_name or "x"), ylabel=format_label(name))
