"""Samples at one time whose inputs differ: separate runs, a step in the input, or replicates with a noisy input."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd
import sympy as sp

from dynamics.errors import InputError
from dynamics.models.definition import Model
from dynamics.models.doses import compute_time_epsilon
from dynamics.models.records import find_dose_rows, find_sample_rows, find_source_columns, list_table_sides
from dynamics.table import Table

_MIN_CONFLICT_FRACTION = 0.2  # of the sample times; at fewer, a logger may have repeated some time stamps
_MIN_ROWS_PER_VALUE = 2
_STEP_WIDTH = 10  # in time epsilons; more than any shift of a dose, so the rows keep their order
_MAX_SCATTER_SD = 0.05  # between replicates, relative to the run's largest value
_MAX_SCATTER_DEVIATION = 0.15  # likewise, for any one replicate
_LEVEL_TOLERANCE = 0.15  # of the distance between the lowest and the highest level
_MIN_LEVEL_FRACTION = 0.7  # of the replicated times, at which those two levels must recur
_MAX_ASSOCIATION_Z = 3.0
_POINT_KEYS = ["run", "position", "time"]

InputKind = Literal["signal", "scatter", "run label", "ambiguous"]


def split_runs_by_inputs(model: Model, table: Table, *, allow_ambiguous: bool = False) -> Table:
    """Return `table` with a run for each value of an input that labels concurrent experiments."""
    while column := _find_input(model, table, "run label"):
        table = _split_runs(table, column)
    for column in _find_inputs(model, table, "scatter"):
        table = _average_input(model, table, column)
    if not allow_ambiguous and (column := _find_input(model, table, "ambiguous")):
        raise InputError(
            f"{table.source}: the input '{column}' differs between samples at one time, so they are not replicates. "
            "Label the experiments in a column named run. If the rows follow one another, pass --run none."
        )
    return _drop_false_replicate_step(model, table)


def _drop_false_replicate_step(model: Model, table: Table) -> Table:
    """Remove the reader's report of replicates if no two samples of a run share a time, as with a dose beside one."""
    steps = tuple(step for step in table.steps if "pooled as replicates" not in step)
    if steps == table.steps or not (model.inputs or model.doses):
        return table
    keys = pd.DataFrame({"run": table.run_index, "time": table.times})[find_sample_rows(model, table)]
    return table if keys.duplicated().any() else replace(table, steps=steps)


def check_runs_are_split(model: Model, table: Table) -> None:
    if column := _find_input(model, table, "run label"):
        raise InputError(
            f"{table.source}: the input '{column}' differs between samples at one time, so they are not replicates. "
            f'Keep the experiments apart with --run "{column}".'
        )


def shift_input_step_times(model: Model, table: Table) -> Table:
    """Return `table` with a negligible time between the two sides of each step that it writes in an input.

    An input is a function of time, so otherwise the later row's value would replace the earlier one. That matters
    only for an input that is interpolated linearly, or that an observation uses.
    """
    observed = sp.Tuple(*(observation.model_side for observation in model.observe.values()))
    columns = [
        spec.column
        for name, spec in model.inputs.items()
        if spec.of_dose is None and (spec.between == "linear" or observed.has(sp.Symbol(name)))
    ]
    is_repeat = np.r_[False, (np.diff(table.times) == 0) & (np.diff(table.run_index) == 0)]
    if not columns or not is_repeat.any() or not model.document or model.space_column or model.counters:
        return table
    time_index = np.cumsum(~is_repeat)
    values = pd.DataFrame({column: table.column(column) for column in columns})
    previous = values.groupby(time_index).ffill().groupby(time_index).shift()
    step_counts = ((values - previous).abs() > 0).any(axis=1).groupby(time_index).cumsum()
    if not step_counts.any():
        return table
    # The last row keeps its time, except at the start of a run, which no row may precede.
    start_times = np.array([times[0] for times in table.times_by_run])[table.run_index]
    offsets = step_counts - step_counts.groupby(time_index).transform("last") * (table.times > start_times)
    time_epsilons = np.array([compute_time_epsilon(times, times[0]) for times in table.times_by_run])[table.run_index]
    return replace(table, times=table.times + _STEP_WIDTH * time_epsilons * offsets.to_numpy())


def _find_input(model: Model, table: Table, kind: InputKind) -> str | None:
    """Return the column of this `kind` with the fewest distinct values, among the model's inputs."""
    return min(_find_inputs(model, table, kind), key=lambda name: len(np.unique(table.column(name))), default=None)


def _find_inputs(model: Model, table: Table, kind: InputKind) -> list[str]:
    names = [table.resolve(spec.column) or spec.column for spec in model.inputs.values() if spec.of_dose is None]
    if not names or not ((np.diff(table.times) == 0) & (np.diff(table.run_index) == 0)).any():
        return []
    is_sample = find_sample_rows(model, table)
    return [name for name in dict.fromkeys(names) if _classify_input(model, table, name, is_sample) == kind]


def _build_input_frame(model: Model, table: Table, column: str) -> pd.DataFrame:
    positions = table.column(model.space_column) if model.space_column else 0.0
    values = table.column(column)
    return pd.DataFrame({"run": table.run_index, "position": positions, "time": table.times, "value": values})


def _classify_input(model: Model, table: Table, column: str, is_sample: np.ndarray) -> InputKind:
    rows = _build_input_frame(model, table, column)[is_sample].dropna()
    points = rows.groupby(_POINT_KEYS)["value"].agg(["first", "last", "nunique"])
    is_conflict = points["nunique"] > 1
    # A step is continuous with the rows on both sides of it.
    series_groups = points.groupby(["run", "position"])
    previous_values, next_values = (
        series_groups["last"].shift().fillna(points["first"]),
        series_groups["first"].shift(-1).fillna(points["last"]),
    )
    is_step = (
        (points["first"] == previous_values)
        & (points["last"] == next_values)
        & (series_groups["first"].transform("size") > 1)
    )
    if 2 * (is_conflict & ~is_step).sum() <= is_conflict.sum():
        return "signal"

    affected_runs = points.index.get_level_values("run")[is_conflict]
    is_frequent = is_conflict[points.index.isin(affected_runs, level="run")].mean() > _MIN_CONFLICT_FRACTION
    affected_rows = rows[rows["run"].isin(affected_runs)]
    spans = affected_rows.groupby(["run", "value"])["time"].agg(["min", "max", "size"])
    is_concurrent = (spans["min"].groupby("run").max() <= spans["max"].groupby("run").min()).all()
    if not is_frequent and not is_concurrent:
        return "signal"
    if _is_scatter(affected_rows) and not _is_associated_with_measurements(model, table, affected_rows):
        return "scatter"
    # A run needs a second time, unless the model gives its start.
    has_time_spans = (spans["min"] < spans["max"]).all() or model.start_time is not None
    has_series = (spans["size"].mean() >= _MIN_ROWS_PER_VALUE and has_time_spans) or rows["time"].nunique() == 1
    is_label = is_frequent and is_concurrent and has_series and not np.isnan(table.column(column)).any()
    return "run label" if is_label else "ambiguous"


def _is_scatter(rows: pd.DataFrame) -> bool:
    """Return whether the input varies little between the `rows` at one time, and not between recurring levels."""
    points = rows.groupby(_POINT_KEYS)["value"]
    sizes = points.transform("size")
    deviations = (rows["value"] - points.transform("mean")) / rows["value"].abs().groupby(rows["run"]).transform("max")
    variance = (deviations**2 * sizes / (sizes - 1))[sizes > 1].mean()
    if variance > _MAX_SCATTER_SD**2 or deviations.abs().max() > _MAX_SCATTER_DEVIATION:
        return False
    # Among many runs, some will look like a design by chance.
    return bool(np.mean([_has_levels(run_rows) for _, run_rows in rows.groupby("run")]) < 0.5)


def _has_levels(rows: pd.DataFrame) -> bool:
    """Return whether the input of one run was set to a few levels, such as 298, 303 and 308 K."""
    extremes = rows.groupby(_POINT_KEYS)["value"].agg(["min", "max", "size"]).query("size > 1")[["min", "max"]]
    medians = extremes.median()
    is_recurring = ((extremes - medians).abs() < _LEVEL_TOLERANCE * (medians["max"] - medians["min"])).all(axis=1)
    if is_recurring.mean() >= _MIN_LEVEL_FRACTION:
        return True
    # Rounded scatter repeats its values too, but some of them are neighbours in the last digit.
    time_counts = rows.groupby("value")["time"].nunique()
    levels = time_counts.index.to_numpy()
    decimals = next((count for count in range(12) if np.allclose(levels.round(count), levels, 1e-12, 0)), 12)
    return bool((time_counts > 1).all() and np.diff(levels).min() > 1.5 * 10.0**-decimals)


def _is_associated_with_measurements(model: Model, table: Table, rows: pd.DataFrame) -> bool:
    """Return whether a measurement is associated with the input, by a rank test that is stratified by time."""
    for table_side in list_table_sides(model, table):
        for column in find_source_columns(table, table_side):
            if column not in table.values:
                continue
            pairs = rows.assign(measured=table.values[column][rows.index]).dropna()
            point_index = pairs.groupby(_POINT_KEYS).ngroup()
            ranks = pairs[["value", "measured"]].groupby(point_index).rank()
            ranks -= ranks.groupby(point_index).transform("mean")
            squares = (ranks**2).groupby(point_index).sum()
            variance = (squares.prod(axis=1) / (point_index.value_counts() - 1).clip(lower=1)).sum()
            if ranks.prod(axis=1).sum() ** 2 > _MAX_ASSOCIATION_Z**2 * variance:
                return True
    return False


def _average_input(model: Model, table: Table, column: str) -> Table:
    """Return `table` with the input `column` replaced by its mean over the replicates at each time."""
    rows = _build_input_frame(model, table, column)
    is_replicate = find_sample_rows(model, table) | ~find_dose_rows(model, table)
    means = rows[is_replicate].groupby(_POINT_KEYS)["value"].transform("mean").reindex(rows.index)
    return replace(
        table,
        values={**table.values, column: means.fillna(rows["value"]).to_numpy()},
        steps=(*table.steps, f"the input {column!r} averaged over the replicates at each time"),
    )


def _split_runs(table: Table, column: str) -> Table:
    keys = pd.DataFrame({"run": table.run_index, "value": table.column(column)})
    run_index = keys.groupby(["run", "value"], sort=False).ngroup().to_numpy()
    has_runs = len(table.run_names) > 1
    prefixes = [f"{name}/" if has_runs else "" for name in table.run_names]
    return replace(
        table,
        run_index=run_index,
        run_names=tuple(
            f"{prefixes[run]}{value:.15g}" for run, value in keys.drop_duplicates().itertuples(index=False)
        ),
        run_name=f"{table.run_name}/{column}" if has_runs and table.run_name else column,
    ).take(np.argsort(run_index, kind="stable"))
