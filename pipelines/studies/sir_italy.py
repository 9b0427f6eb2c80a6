"""The SIR model on Italy's COVID-19 counts of 2020: section 5.5 of the first paper."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

import pinn
from dynamics.errors import FitError
from dynamics.results.record import Data
from dynamics.statistics.estimates import Band
from dynamics.statistics.metrics import compute_errors
from pipelines.report.canvas import (
    BLUE,
    DARK_GREY,
    RED,
    Panel,
    configure_time_axis,
    configure_time_series_axes,
    fill_band,
    render_panel,
)
from pipelines.studies import italy_data, plots, timing
from pipelines.studies.command import Options, run_script
from pipelines.studies.report import Cell, Report, Section

POPULATION = 59.44e6
MODEL = {
    "equations": {"S": "-beta*S*I/N", "I": "beta*S*I/N - gamma*I", "R": "gamma*I"},
    "parameters": {"N": POPULATION, "beta": {"varying": True, "min": 0}, "gamma": {"varying": True, "min": 0}},
    "initial": {"S": "N - I - R"},
}
LOCKDOWN = np.array(["2020-03-09", "2020-05-18"], "datetime64[D]")

RECIPE = pinn.Recipe(depth=5, width=64, epochs=100_000)
# MAE, MSE and RMSE. The paper prints the RMSE of R as 2.4679e-4, which is not the root of its MSE.
PUBLISHED = {"I": (1.3053e-3, 6.9586e-6, 2.6379e-3), "R": (1.2820e-3, 6.0906e-6, 2.4679e-3)}


def run(options: Options) -> Report:
    table, source = italy_data.load_counts(options.data)
    model = {**MODEL, "observe": source.observe}
    trials = [timing.run_default(table, model, options)]
    fit = trials[0].fit
    if not fit.is_usable:
        raise FitError(fit.message)
    if options.recipe == "paper":
        trials += timing.run_recipe(timing.PAPER, table, model, RECIPE, options)
    credit = f"{timing.FIRST_PAPER} Data: {source.credit}."
    return Report(
        "COVID-19 in Italy, 2020",
        credit,
        [_build_rate_section(trials), _build_count_section(trials), timing.build_cost_section(trials)],
    )


def _compute_reproduction_number(fit: pinn.Fit) -> Band:
    """Return β S / (γ N). Its limits pair opposite limits of the two rates, so they hold for any correlation."""
    beta, gamma = fit.curves["beta"].band, fit.curves["gamma"].band
    susceptible_fraction, min_rate = fit.states["S"].value / POPULATION, 1e-9
    pairs = ((beta.value, gamma.value), (beta.low, gamma.high), (beta.high, gamma.low))
    return Band(
        *(susceptible_fraction * transmission / np.maximum(removal, min_rate) for transmission, removal in pairs)
    )


def _describe_threshold_crossing(fit: pinn.Fit, reproduction_number: Band) -> str:
    dates = pd.DatetimeIndex(Data.from_table(fit.table, []).to_user_times(fit.table.times))
    subcritical_rows = np.flatnonzero((reproduction_number.high < 1) & (dates >= LOCKDOWN[0]))
    if not len(subcritical_rows):
        return "The reproduction number is never clearly below 1 after the lockdown begins."
    return (
        f"The reproduction number is first clearly below 1 on {dates[subcritical_rows[0]]:%d %B}, "
        f"and is so on {len(subcritical_rows)} days in all. "
        f"On {dates[-1]:%d %B} it is {reproduction_number.value[-1]:.2f}."
    )


def _plot_over_dates(
    title: str,
    fit: pinn.Fit,
    lines: Mapping[str, np.ndarray],
    band: Band | None = None,
    *,
    threshold: float | None = None,
    observations: np.ndarray | None = None,
) -> Panel:
    data = Data.from_table(fit.table, [])
    dates = data.to_user_times(fit.table.times)

    def draw(axes: Axes) -> None:
        axes.axvspan(*LOCKDOWN, color="#eaeef2", label="lockdown")
        if observations is not None:
            axes.plot(dates, observations, "o", color=DARK_GREY, markersize=2.2, label="data")
        for colour, (label, values) in zip((BLUE, RED), lines.items(), strict=False):
            axes.plot(dates, values, color=colour, linewidth=1.2, label=label)
        if band is not None:
            fill_band(axes, dates, band, BLUE)
            configure_time_series_axes(axes, data, "", band.value)
        if threshold is not None:
            axes.axhline(threshold, color=DARK_GREY, linewidth=0.8)
            axes.set(yscale="log", ylim=(0.1, 30))
        configure_time_axis(axes, data)

    return render_panel(title, draw)


def _build_rate_section(trials: Sequence[timing.TimedFit]) -> Section:
    fit, reproduction_number = trials[0].fit, _compute_reproduction_number(trials[0].fit)
    panels = [
        _plot_over_dates(
            title, fit, {trial.label: trial.fit.curves[name].band.value for trial in trials}, fit.curves[name].band
        )
        for name, title in {"beta": "Transmission rate β, per day", "gamma": "Removal rate γ, per day"}.items()
    ]
    panels.append(
        _plot_over_dates(
            "Reproduction number", fit, {trials[0].label: reproduction_number.value}, reproduction_number, threshold=1.0
        )
    )
    text = (
        "Bands are pointwise 95% limits. The reproduction number is βS/(γN), and its band joins the opposite limits of "
        "the two rates. The national lockdown ran from 9 March to 18 May. These are rates of reported cases, so they "
        "also follow changes in testing and reporting."
    )
    return Section("Rates", text, panels=panels, findings=[_describe_threshold_crossing(fit, reproduction_number)])


def _build_count_section(trials: Sequence[timing.TimedFit]) -> Section:
    fit, panels = trials[0].fit, []
    rows: list[list[Cell]] = []
    for name, measured in fit.measurements.items():
        peak = np.nanmax(measured.data)
        for trial in trials:
            series = trial.fit.measurements[name]
            scaled = compute_errors(series.fitted / peak, series.data / peak)
            rows.append([trial.label, name, scaled.mae, scaled.mse, scaled.rmse, series.errors.relative_l2])
        rows.append(["Published (Table 17)", name, *PUBLISHED[name], None])
        trajectories = {trial.label: trial.fit.measurements[name].simulated for trial in trials}
        panels.append(_plot_over_dates(f"{name}, integrated", fit, trajectories, observations=measured.data))
        absolute_errors = {label: np.abs(trajectory - measured.data) for label, trajectory in trajectories.items()}
        panels.append(_plot_over_dates(f"Absolute error of {name}", fit, absolute_errors))
    data, fitted = (
        pd.DataFrame({name: getattr(series, attribute) for name, series in fit.measurements.items()})
        for attribute in ("data", "fitted")
    )
    text = (
        "MAE, MSE and RMSE are those of the networks, with each count divided by its largest value. The paper gives no "
        "scaling, and matches I to cumulative cases where the model means current ones, "
        "so its figures are only a rough guide."
    )
    columns = ["Method", "Count", "MAE", "MSE", "RMSE", "Relative L2 error, integrated"]
    error_summary = ", and ".join(
        f"{name} to {series.errors.relative_l2:.1%}" for name, series in fit.measurements.items()
    )
    findings = [f"Integrated from its start, the fitted model reproduces {error_summary}.", *fit.notes]
    return Section("Counts", text, columns, rows, [*panels, plots.plot_phase_space(data, fitted, ["I", "R"])], findings)


if __name__ == "__main__":
    run_script(run)
