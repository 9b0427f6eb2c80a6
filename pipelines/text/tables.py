"""Tables of a result's formatted numbers, shared by the terminal summary, the notebook view and the report."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from dynamics.results.record import Measurement, Parameter, Record
from pipelines.text.findings import describe_noise, get_constants
from pipelines.text.typesetting import format_estimate, format_number, format_percent, format_with_error


@dataclass(frozen=True)
class Table:
    """Formatted cells. `rows` is empty if there is nothing to show."""

    headings: list[str]
    rows: list[list[str]]

    @staticmethod
    def from_named_rows(first_heading: str, rows: Mapping[str, Mapping[str, str]]) -> Table:
        """Build a table from `rows[row name][column heading]`, omitting columns that are entirely blank."""
        all_headings = dict.fromkeys(heading for row in rows.values() for heading in row)
        headings = [heading for heading in all_headings if any(row.get(heading) for row in rows.values())]
        cells = [[name, *(row.get(heading, "") for heading in headings)] for name, row in rows.items()]
        return Table([first_heading, *headings], cells)


def build_estimates_table(first_heading: str, parameters: Mapping[str, Parameter]) -> Table:
    rows = {name: format_estimate_cells(parameter) for name, parameter in parameters.items()}
    return Table.from_named_rows(first_heading, rows)


def format_estimate_cells(parameter: Parameter) -> dict[str, str]:
    std_error = parameter.std_error
    if std_error:
        error_text = format_estimate(std_error, std_error)
    else:
        error_text = "not determined" if std_error is None else "fixed"
    limits = parameter.interval or ()
    interval_text = ""
    if std_error != 0 and any(limits):
        interval_text = " to ".join(format_estimate(limit, std_error) for limit in limits)
    return {
        "Value": format_estimate(parameter.value, std_error),
        "Std. error": error_text,
        "95% interval": interval_text,
        "Confounded with": ", ".join(parameter.confounded_with),
    }


def build_shared_constants_table(result: Record) -> Table:
    """Return the estimates of the constants that all runs share."""
    per_run_names = {f"{name}[{run}]" for name in _list_per_run_names(result) for run in result.data.run_names}
    shared = {name: constant for name, constant in get_constants(result).items() if name not in per_run_names}
    return build_estimates_table("Constant", shared)


def build_random_effects_table(result: Record) -> Table:
    """Return the standard deviation, its interval and the shrinkage of each random effect."""
    rows = []
    for name, parameter in result.parameters.items():
        if parameter.spread is not None:
            interval_text = " to ".join(format_number(limit, 3) for limit in parameter.spread_interval or ())
            rows.append([name, format_number(parameter.spread, 3), interval_text, format_percent(parameter.shrinkage)])
    return Table(["Random constant", "Spread between runs", "95% interval", "Shrinkage"], rows)


def build_per_run_table(result: Record, max_runs: int) -> Table:
    """Return the estimates of the per-run constants, for the first `max_runs` runs."""

    def format_cell(parameter: Parameter) -> str:
        shrinkage_text = "" if parameter.shrinkage is None else f" ({format_percent(parameter.shrinkage)} shrunk)"
        return format_with_error(parameter.value, parameter.std_error) + shrinkage_text

    names = _list_per_run_names(result)
    runs = result.data.run_names if names else ()
    rows = [[run, *(format_cell(result.parameters[f"{name}[{run}]"]) for name in names)] for run in runs[:max_runs]]
    if len(runs) > max_runs:
        rows.append([f"and {len(runs) - max_runs} more"])
    return Table(["Run", *(f"{name} ± std. error" for name in names)], rows)


def _list_per_run_names(result: Record) -> list[str]:
    runs = result.data.run_names
    return [name for name in result.symbols.values() if runs and f"{name}[{runs[0]}]" in result.parameters]


def build_error_tables(result: Record, is_detailed: bool = False) -> list[Table]:
    """Return the error metrics on the fitted rows, and those on the held-out rows.

    `is_detailed` adds the MAE and MSE, and a row for each entry of `Measurement.other_errors`.
    """

    def build_table(first_heading: str, measurements: Mapping[str, Measurement]) -> Table:
        rows = {}
        for name, measurement in measurements.items():
            metrics_by_label = {name: measurement.errors}
            if is_detailed:
                for predictor, metrics in measurement.other_errors.items():
                    metrics_by_label[f"{name}, with the {predictor}"] = metrics
            for label, metrics in metrics_by_label.items():
                rows[label] = {
                    "Relative error": format_percent(metrics.relative_l2),
                    "RMSE": format_number(metrics.rmse, 3),
                }
                if is_detailed:
                    rows[label] |= {"MAE": format_number(metrics.mae, 3), "MSE": format_number(metrics.mse, 3)}
            rows[name]["Noise"] = describe_noise(measurement.noise)
        return Table.from_named_rows(first_heading, rows)

    held_out = result.holdout.measurements if result.holdout else {}
    return [build_table("Against the data", result.measurements), build_table("Against held-out data", held_out)]


def build_truth_table(result: Record) -> Table:
    """Return the relative errors against the formulas of `--truth`."""
    rows = [
        [name, format_percent(truth.formula_error), format_percent(truth.network_error)]
        for name, truth in result.truth.items()
    ]
    return Table(["Against the truth", "Formula", "Free fit"], rows)
