"""The report's plots. The numbers of panels and points are limited, which bounds the page size and rendering time."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import combinations, cycle, islice
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from dynamics.expressions import TIME, compile_array_function
from dynamics.observation.distributions import get_distribution
from dynamics.results.record import Measurement, Record, Run
from dynamics.statistics.estimates import Band
from pipelines.report import canvas
from pipelines.report.canvas import (
    BLUE,
    DARK_GREY,
    GREEN,
    GREY,
    PALETTE,
    RED,
    configure_time_axis,
    configure_time_series_axes,
    fill_band,
    format_label,
    subsample_indices,
)
from pipelines.report.fields import Plots, list_spatial_plots
from pipelines.text.findings import get_counter_names, list_findings

MAX_RUNS = 12
_MAX_PANELS_PER_SECTION = 8
_MAX_PANELS_PER_PAGE = 28  # above this, the limit per section is halved
_MAX_POINTS_PER_PAGE = 24_000  # of each kind: markers and line vertices
_MAX_POINTS_PER_PANEL = 1500


@dataclass(frozen=True)
class Section:
    panels: list[canvas.Panel]
    omitted_count: int


def render_sections(result: Record) -> dict[str, Section]:
    """Return the rendered panels by the section keys of page.html. Sections without plots are omitted."""
    counter_names = get_counter_names(result)
    hidden_states, states = [], []
    if result.runs:
        hidden_states = [name for name in result.runs[0].bands if name not in (*result.measurements, *counter_names)]
        states = [name for name in result.runs[0].states if name not in counter_names]
    if len(states) < 4:
        state_pairs = list(combinations(states, 2))
    else:
        state_pairs = list(zip(states[::2], states[1::2], strict=False))
    series_names = list(result.measurements)
    held_out_names = list(result.holdout.measurements) if result.holdout else []

    # Each series has a panel of data and a panel of residuals.
    sections = (series_names, series_names, held_out_names, result.dense_curves, hidden_states, state_pairs)
    max_panels = _MAX_PANELS_PER_SECTION
    if sum(min(len(section), max_panels) for section in sections) > _MAX_PANELS_PER_PAGE:
        max_panels //= 2
    panel_count = sum(min(len(section), max_panels) for section in sections)
    plotter = _Plotter(result, min(_MAX_POINTS_PER_PAGE // 2 // panel_count, _MAX_POINTS_PER_PANEL))

    if len(series_names) > max_panels:  # show the series with the largest errors
        series_names.sort(key=lambda name: -(result.measurements[name].errors.relative_l2 or np.inf))
    population_names = [name for name in series_names if result.measurements[name].typical is not None]
    profiled_names = [name for name, parameter in result.parameters.items() if parameter.profile]

    def list_plots(names: Iterable[str], plot: Callable[[str, Axes], None]) -> Plots:
        return [(name, partial(plot, name)) for name in names]

    has_front = any(len(finding.evidence.front) > 1 for finding in list_findings(result))
    plots_by_section: dict[str, Plots] = {
        "curves": list_plots(result.dense_curves, plotter.plot_curve),
        "profiles": list_plots(profiled_names, plotter.plot_profile_likelihood),
        "front": [("Relative error against size", plotter.plot_pareto_fronts)] if has_front else [],
    }
    is_spatial = result.data.positions is not None
    if is_spatial:
        plots_by_section |= list_spatial_plots(result)
    else:
        plot_fit = plotter.plot_formula_fit if result.kind == "distil" else plotter.plot_model_fit
        plots_by_section |= {
            "data": list_plots(series_names, plot_fit),
            "predictions": list_plots(population_names, plotter.plot_observed_against_predicted),
            "checks": list_plots(result.predictive_checks, plotter.plot_predictive_check),
            "holdout": list_plots(held_out_names, plotter.plot_holdout_prediction),
            "hidden": list_plots(hidden_states, plotter.plot_hidden_state),
            "phase": [(f"{y} against {x}", partial(plotter.plot_phase_portrait, x, y)) for x, y in state_pairs[:4]],
            "residuals": list_plots(series_names, plotter.plot_residuals),
        }

    def render_section(key: str, plots: Plots) -> Section:
        height = 2.2 if key == "profiles" or (key == "residuals" and not is_spatial) else 3.0
        is_wide = len(plots) == 1 and key not in ("phase", "front")
        panels = [
            canvas.render_panel(title, draw, height, is_wide, has_compact_legend=is_spatial)
            for title, draw in plots[:max_panels]
        ]
        return Section(panels, len(plots) - len(panels))

    return {key: render_section(key, plots) for key, plots in plots_by_section.items() if plots}


def _format_run_label(name: str) -> str:
    return f"run {name}" if name.isdigit() else format_label(name)[:10]


def _subsample_finite(values: np.ndarray, max_count: int) -> np.ndarray:
    """Return the indices of at most `max_count` finite entries of `values`, evenly spaced among them."""
    indices = np.flatnonzero(np.isfinite(values))
    return indices[subsample_indices(len(indices), max_count)]


def _compute_scaled_residuals(measurement: Measurement) -> tuple[np.ndarray, str]:
    """Return a residual for each table row, on an axis where the noise has constant variance, and that axis' label.

    Unscaled, noise that grows with the value would look like a lack of fit.
    """
    data, predicted = measurement.data, measurement.predicted
    distribution = get_distribution(str(measurement.noise.get("kind")))
    if distribution.is_logarithmic and not (np.fmin(data, predicted) <= 0).any():
        return np.log(data / predicted), "ln(data / model)"
    if distribution.has_constant_variance:
        return data - predicted, "data − model"
    scale = float(measurement.noise["level"] or 0) if distribution.has_scale else 0.0
    mean = np.maximum(predicted, 1.0) if distribution.is_count else predicted  # the sd of a count vanishes at 0
    inverse_sd = distribution.compute_information(mean, scale)[0]
    return (data - predicted) * inverse_sd, "(data − model) / sd"


@dataclass(frozen=True)
class _Plotter:
    result: Record
    max_points: int  # for one series in one panel, summed over its runs

    def _select_runs(self, series_name: str | None = None) -> list[tuple[Run, np.ndarray, np.ndarray, str]]:
        """Return (run, table rows, indices into run.times, colour) for the first MAX_RUNS runs.

        With `series_name`, only runs that have data of that series are selected.
        """
        runs, run_index = self.result.runs, np.asarray(self.result.data.run_index, int)
        candidates = run_index[np.isfinite(self.result.measurements[series_name].data)] if series_name else run_index
        selected = np.unique(candidates)[:MAX_RUNS]
        points_per_run = self.max_points // len(selected)
        return [
            (
                runs[index],
                np.flatnonzero(run_index == index),
                subsample_indices(len(runs[index].times), points_per_run),
                PALETTE[index % len(PALETTE)],
            )
            for index in selected[selected < len(runs)]
        ]

    def _plot_markers(
        self, axes: Axes, x: np.ndarray, y: np.ndarray, color: str = DARK_GREY, label: str | None = None
    ) -> None:
        run_count = max(min(len(self.result.runs), MAX_RUNS), 1)
        indices = _subsample_finite(y, self.max_points // run_count)
        size = 4.5 if len(indices) < 60 else 3.2 if len(indices) < 300 else 2.2
        axes.plot(x[indices], y[indices], "o", color=color, markersize=size, alpha=0.7, label=label, zorder=1.5)

    def _plot_band(
        self, axes: Axes, times: np.ndarray, band: Band, indices: np.ndarray, color: str, label: str | None
    ) -> None:
        x = self.result.data.to_user_times(times[indices])
        axes.plot(x, band.value[indices], color=color, linewidth=2, label=label)
        limit = 1e3 * (np.nanmax(np.abs(band.value), initial=0.0) or 1.0)  # an infinite band is clipped, to be drawn
        low = np.where(np.isnan(band.value), np.nan, np.fmax(band.low, -limit))
        fill_band(axes, x, Band(band.value, low, np.fmin(band.high, limit)), color, indices, label and "95% band")

    @cached_property
    def _row_times(self) -> np.ndarray:
        """The time or date of each table row."""
        return self.result.data.to_user_times(np.asarray(self.result.data.times))

    def plot_model_fit(self, name: str, axes: Axes) -> None:
        data, measurement = self.result.data, self.result.measurements[name]
        is_single_run = len(self.result.runs) == 1
        selected_runs = self._select_runs(name)
        for run, rows, grid_indices, color in selected_runs:
            marker_color, marker_label = (DARK_GREY, "data") if is_single_run else (color, None)
            self._plot_markers(axes, self._row_times[rows], measurement.data[rows], marker_color, marker_label)
            label = None
            if is_single_run:
                label = "model"
            elif len(selected_runs) <= len(PALETTE):
                label = _format_run_label(run.name)
            if self.result.system and self.result.system.is_counted(name):  # a count is undefined between rows
                rows = rows[_subsample_finite(measurement.data[rows], len(grid_indices))]
                axes.plot(self._row_times[rows], measurement.predicted[rows], color=color, label=label)
                continue
            x = data.to_user_times(run.times[grid_indices])
            style: dict[str, Any] = {"marker": "_", "markersize": 40, "mew": 2} if len(run.times) == 1 else {}
            axes.plot(x, run.predicted[name][grid_indices], color=color, label=label, **style)
            if name in run.with_formulas:
                style = {"color": RED, "label": "with formulas"} if is_single_run else {"color": color}
                axes.plot(x, run.with_formulas[name][grid_indices], "--", linewidth=1.2, **style)
        configure_time_series_axes(axes, data, measurement.label, measurement.data)

    def plot_observed_against_predicted(self, name: str, axes: Axes) -> None:
        measurement = self.result.measurements[name]
        rows = _subsample_finite(measurement.data, self.max_points // 2)
        for predicted, color, label in (
            (measurement.typical, RED, "population"),
            (measurement.predicted, BLUE, "individual"),
        ):
            x = np.asarray(predicted)[rows]
            axes.plot(x, measurement.data[rows], "o", color=color, markersize=3.5, alpha=0.6, label=label)
        axes.axline((measurement.data[rows[0]],) * 2, slope=1, color=DARK_GREY, linewidth=1)
        axes.set(xlabel="prediction", ylabel=format_label(measurement.label))

    def plot_predictive_check(self, name: str, axes: Axes) -> None:
        check, measurement = self.result.predictive_checks[name], self.result.measurements[name]
        rows = _subsample_finite(measurement.data, self.max_points // 2)
        axes.plot(self._row_times[rows], measurement.data[rows], "o", color=GREY, markersize=2.5, alpha=0.5)
        x = self.result.data.to_user_times(check.times)
        colors = cycle((BLUE, RED, GREEN))
        for percentile, observed, band, color in zip(
            check.percentiles, check.observed, check.simulated, colors, strict=False
        ):
            fill_band(axes, x, band, color)
            axes.plot(x, observed, "o-", color=color, markersize=3.5, label=f"{percentile}th")
        axes.set_ylabel(format_label(measurement.label))
        configure_time_axis(axes, self.result.data)

    def plot_holdout_prediction(self, name: str, axes: Axes) -> None:
        data, holdout = self.result.data, self.result.holdout
        assert holdout is not None
        training_values, held_out = self.result.measurements[name].data, holdout.measurements[name]
        is_single_run = len(holdout.runs) == 1
        plotted_values = [held_out.data]
        for run, color in zip(holdout.runs[:MAX_RUNS], cycle(PALETTE)):
            if run.name in data.run_names:
                rows = np.flatnonzero(data.run_index == data.run_names.index(run.name))
                label = "fitted" if is_single_run else None
                self._plot_markers(axes, self._row_times[rows], training_values[rows], GREY, label)
                plotted_values.append(training_values[rows])
            row_mask = holdout.run_index == holdout.run_names.index(run.name)
            style = (RED, "held out") if is_single_run else (color, None)
            self._plot_markers(axes, data.to_user_times(holdout.times[row_mask]), held_out.data[row_mask], *style)
            band = run.predicted[name]  # for a count, it is finite only at the ends of the counting intervals
            grid_indices = _subsample_finite(band.value, self.max_points // min(len(holdout.runs), MAX_RUNS))
            self._plot_band(axes, run.times, band, grid_indices, color, "prediction" if is_single_run else None)
        configure_time_series_axes(axes, data, held_out.label, np.concatenate(plotted_values))

    def plot_curve(self, name: str, axes: Axes) -> None:
        data, curve = self.result.data, self.result.dense_curves[name]
        grid_indices = subsample_indices(len(curve.times), self.max_points // 2)
        x = data.to_user_times(curve.times[grid_indices])
        self._plot_band(axes, curve.times, curve.band, grid_indices, BLUE, "estimate")
        if curve.formula is not None:
            axes.plot(x, curve.formula[grid_indices], "--", color=RED, label="formula")
        truth = self.result.truth.get(name)
        if truth and truth.formula.free_symbols <= {TIME}:
            true_values = compile_array_function([TIME], [truth.formula])(curve.times[grid_indices])[0]
            axes.plot(x, true_values, ":", color=GREEN, linewidth=2, label="truth")
        for index, interval in enumerate(self.result.parameters[name].uninformed):
            limits = data.to_user_times(np.array(interval))
            axes.axvspan(*limits, color=GREY, alpha=0.2, linewidth=0, label=None if index else "no information")
        configure_time_series_axes(axes, data, name, curve.band.value)
        # Without a minimum y range, the rounding errors of a constant curve would fill the panel.
        low, high = axes.get_ylim()
        min_range = 0.02 * np.nanmax(np.abs(curve.band.value))
        if high - low < min_range:
            axes.set_ylim(low - min_range, high + min_range)

    def plot_profile_likelihood(self, name: str, axes: Axes) -> None:
        parameter = self.result.parameters[name]
        values, delta_deviances = np.array(parameter.profile).T
        low, high = parameter.interval or (None, None)
        shaded_low = values[0] if low is None else max(values[0], low)
        shaded_high = values[-1] if high is None else min(values[-1], high)
        axes.axvspan(shaded_low, shaded_high, color=BLUE, alpha=0.12, linewidth=0)
        axes.plot(values, delta_deviances, "o-", color=BLUE, markersize=3.5)
        axes.set(xlabel=format_label(name), ylabel="rise in deviance", ylim=(-0.3, max(delta_deviances.max(), 4) * 1.1))
        if values[0] > 0 and values[-1] > 30 * values[0]:
            axes.set_xscale("log")

    def plot_hidden_state(self, name: str, axes: Axes) -> None:
        label = "estimate" if len(self.result.runs) == 1 else None
        for run, _, grid_indices, color in self._select_runs():
            stride = 2 if len(grid_indices) > 200 else 1
            self._plot_band(axes, run.times, run.bands[name], grid_indices[::stride], color, label)
        configure_time_series_axes(axes, self.result.data, name, self.result.curves[name].value)

    def plot_phase_portrait(self, x_name: str, y_name: str, axes: Axes) -> None:
        measurements = self.result.measurements
        for run, rows, grid_indices, color in self._select_runs():
            x, y = run.states[x_name], run.states[y_name]
            axes.plot(x[grid_indices], y[grid_indices], color=color, linewidth=1.2)
            axes.plot(x[0], y[0], "s", color=color, markersize=6)
            if x_name in measurements and y_name in measurements:
                marker_color = DARK_GREY if len(self.result.runs) == 1 else color
                self._plot_markers(axes, measurements[x_name].data[rows], measurements[y_name].data[rows], marker_color)
        axes.set(xlabel=format_label(x_name), ylabel=format_label(y_name))

    def plot_formula_fit(self, name: str, axes: Axes) -> None:
        measurement = self.result.measurements[name]
        x = self._configure_formula_axis(axes)
        self._plot_markers(axes, x, measurement.data, label="data")
        order = np.argsort(x)[subsample_indices(len(x), self.max_points)]
        axes.plot(x[order], measurement.predicted[order], color=BLUE, label="formula")
        axes.set_ylabel(format_label(name))

    def _configure_formula_axis(self, axes: Axes) -> np.ndarray:
        """Label the x axis of a distilled formula, and return x by row: its only input, or else its value."""
        result = self.result
        ((target, formula),) = result.equations.items()
        inputs = [result.symbols.get(symbol.name, symbol.name) for symbol in formula.free_symbols]
        inputs = inputs or [column for column in result.data.columns if column != target][:1]
        if inputs == [TIME.name] and result.data.times is not None:
            configure_time_axis(axes, result.data)
            return self._row_times
        if len(inputs) == 1:
            axes.set_xlabel(format_label(inputs[0]))
            return result.data.columns[inputs[0]]
        axes.set_xlabel("value of the formula")
        return result.measurements[target].predicted

    def plot_residuals(self, name: str, axes: Axes) -> None:
        residuals, y_label = _compute_scaled_residuals(self.result.measurements[name])
        if self.result.kind == "distil":
            self._plot_markers(axes, self._configure_formula_axis(axes), residuals)
        else:
            for _, rows, _, color in self._select_runs(name):
                marker_color = DARK_GREY if len(self.result.runs) == 1 else color
                self._plot_markers(axes, self._row_times[rows], residuals[rows], marker_color)
            configure_time_axis(axes, self.result.data)
        axes.axhline(0, color=BLUE, linewidth=1)
        axes.set_ylabel(y_label)

    def plot_pareto_fronts(self, axes: Axes) -> None:
        findings = (finding for finding in list_findings(self.result) if finding.evidence.front)
        for finding, color in zip(islice(findings, _MAX_PANELS_PER_SECTION), cycle((*PALETTE, DARK_GREY))):
            front = finding.evidence.front
            sizes = np.array([entry.size for entry in front])
            errors = np.maximum(np.array([entry.relative_error for entry in front], float), 1e-16)
            label = format_label(finding.name)[:10]
            axes.plot(sizes, errors, "o-", color=color, markersize=4, linewidth=1, label=label)
            selected = [entry.formula == finding.formula for entry in front]
            axes.plot(sizes[selected], errors[selected], "o", markersize=11, fillstyle="none", mew=1.3, color=color)
        axes.set(yscale="log", xlabel="size of the formula", ylabel="relative error")
        low, high = axes.get_ylim()
        axes.set_ylim(10 ** np.floor(np.log10(low)), max(high, 10 ** np.ceil(np.log10(high / 2))))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
