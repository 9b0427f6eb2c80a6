"""`ratelaw distil`: a formula for one column of any table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import discover
from discover import Grammar
from discover.record import build_distillation_record
from dynamics.errors import InputError
from dynamics.expressions import TIME
from dynamics.models.file import ModelSource
from dynamics.results.record import Data, get_file_name
from dynamics.runtime.progress import Progress, skip_progress
from dynamics.table import Table, read_table
from dynamics.tables.columns import Columns
from dynamics.tables.options import to_string_list
from dynamics.tables.selection import read_columns
from pipelines.jobs.job import Job, save_if_requested
from pipelines.jobs.truth import read_truth
from pipelines.result import Result
from pipelines.storage.saving import OutputDirectory, check_output_directory


def distil(
    data: Any,
    target: str,
    *,
    out: OutputDirectory = None,
    inputs: Sequence[str] | None = None,
    grammar: Grammar | None = None,
    search: str = "auto",
    seed: int = 0,
    budget: float | None = None,
    truth: ModelSource | None = None,
    progress: Progress = skip_progress,
    **reading: Any,
) -> Result:
    """Find a formula for the column `target` in terms of `inputs`, and save in `out` if given.

    The inputs are by default all other columns of numbers or, with `time` or `every`, the time alone, as `t`.
    `reading` takes the options of `read_table`.
    """
    grammar = grammar or Grammar()
    job = Job(search, seed, budget, grammar)
    check_output_directory(out, data)
    selection = _select_columns(data, target, None if inputs is None else to_string_list(inputs), reading)
    *input_names, target = selection.columns
    true_formulas = read_truth(truth, [target], input_names)
    distillation = discover.distil(
        {name: selection.columns[name] for name in input_names},
        selection.columns[target],
        target=target,
        grammar=grammar,
        search=search,
        seed=seed,
        budget=budget,
        progress=progress,
    )
    return save_if_requested(
        job.build_result(build_distillation_record(distillation, selection), true_formulas), out, progress
    )


def _select_columns(data: Any, target: str, inputs: Sequence[str] | None, reading: dict[str, Any]) -> Data:
    """Return the input columns, then the target column, on the rows where all of them are finite."""
    reading = {**reading, "requested_names": (target, *(inputs or ()))}
    has_time = reading.get("time") or reading.get("every")
    columns: Columns = (read_table if has_time or isinstance(data, Table) else read_columns)(data, **reading)
    target_values = columns.column(target)
    target = columns.resolve(target) or target
    if inputs is None and not has_time:
        # In a table such as curves.csv, the limits of the target's own band would predict it trivially.
        inputs = [name for name in columns.numeric_names if name not in (target, f"{target}_low", f"{target}_high")]
        if reading.get("where"):  # a column that the filter made constant carries no information
            inputs = [
                name for name in inputs if name in columns.column_errors or len(np.unique(columns.column(name))) > 1
            ]
        if not inputs:
            columns = read_table(data, **reading)
            target_values = columns.column(target)
    input_values = {columns.resolve(name) or name: columns.column(name) for name in inputs or ()}
    if target in input_values:
        raise InputError(f"{target!r} is the target, so it cannot be an input too.")
    selected = {TIME.name: columns.times} if isinstance(columns, Table) else {}
    selected |= input_values | {target: target_values}
    row_mask = np.isfinite(list(selected.values())).all(axis=0)
    selected = {name: values[row_mask] for name, values in selected.items()}
    if not isinstance(columns, Table):
        return Data(get_file_name(columns.source), selected, steps=columns.steps)
    times, run_index = columns.times[row_mask], columns.run_index[row_mask]
    return replace(Data.from_table(columns, ()), columns=selected, times=times, run_index=run_index)
