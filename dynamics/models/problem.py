"""The problem that every job with dynamics starts from: a model, a table and the noise, bound together once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import sympy as sp

from dynamics.errors import InputError
from dynamics.expressions import find_names, make_safe_names
from dynamics.models.definition import Input, Model, Observation, Unknown
from dynamics.models.experiments import Experiment, build_experiments
from dynamics.models.infusions import add_infusion_channels
from dynamics.models.input_runs import check_runs_are_split, shift_input_step_times, split_runs_by_inputs
from dynamics.models.record_checks import check_records
from dynamics.models.series import Series, build_series
from dynamics.table import Table, read_table
from dynamics.tables.options import to_string_list

_MIN_SIGNAL_SAMPLE_COUNT = 6


@dataclass(frozen=True, eq=False)
class Problem:
    """The model may hold constants, curves and open terms. Each of `series` carries what is known of its noise."""

    model: Model
    table: Table
    series: tuple[Series, ...]
    runs: tuple[Experiment, ...]

    @staticmethod
    def from_table(model: Model, table: Table) -> Problem:
        _check_inputs_are_complete(model, table)
        check_records(model, table)
        check_runs_are_split(model, table)
        model, table = add_infusion_channels(model, table), shift_input_step_times(model, table)
        return Problem(model, table, build_series(model, table), build_experiments(model, table))

    @property
    def is_open(self) -> bool:
        """Whether no model was written, so that every equation is open and every state is a column."""
        return not self.model.document

    @property
    def data(self) -> np.ndarray:
        """Shaped (rows, series), with NaN where blank."""
        return np.column_stack([series.values for series in self.series])


def read_model_table(model: Model, data: Any, **options: Any) -> tuple[Model, Table]:
    """Read `data` with the `options` of `read_table` and the model's columns, and return `bind_table` of the two."""
    dose_columns = tuple(dose.column for dose in model.doses if dose.column and dose.size)
    named = _list_column_names(model)
    table = read_table(data, requested_names=named, dose_columns=dose_columns, space=model.space_column, **options)
    return bind_table(model, table, options.get("run"))


def bind_table(model: Model, table: Table, run: Any = None) -> tuple[Model, Table]:
    """Return the table with the runs that the model's inputs imply, and the model with the table's infusions.

    Call it before rows are held out, so that the fitted rows and the whole table share both. `run` is the --run option.
    """
    check_records(model, table)
    table = split_runs_by_inputs(model, table, allow_ambiguous=bool(to_string_list(run)))
    return add_infusion_channels(model, table), table


def _list_column_names(model: Model) -> tuple[str, ...]:
    """Return every name that the model may look for in a table."""
    sides = [observation.table_side for observation in model.observe.values()]
    names = [model.symbols[state] for state in model.states]
    names += [*sides, *(name for side in sides for name in find_names(side))]
    names += [column for noise in model.noise.values() for _, column in noise.columns]
    names += [dose.column for dose in model.doses if dose.column]
    return (*names, *(spec.column for spec in model.inputs.values()))


def open_model(table: Table, states: Sequence[str] | None, inputs: Sequence[str] | None = None) -> Model:
    """The model that says only which columns are states, by default all others of numbers, and which are inputs."""
    inputs = table.select(to_string_list(inputs)).names
    others = [name for name in table.numeric_names if name not in inputs]
    states = table.select(others if states is None else to_string_list(states), accepts_limits=True).names
    if set(states) & set(inputs) or (inputs and not states):
        raise InputError(f"Each column of {table.source} is a state or an input, and at least one must be a state.")
    safe = make_safe_names([*states, *inputs])
    terms = {name: f"_{safe[name]}" for name in states}  # no name of a user's starts with an underscore
    return Model(
        source="the model",
        document={},
        symbols={identifier: name for name, identifier in safe.items()},
        equations={safe[name]: sp.Symbol(terms[name]) for name in states},
        parameters=dict.fromkeys(terms.values(), Unknown(varying=True)),
        observe={name: Observation(sp.Symbol(safe[name]), name) for name in states},
        inputs={
            safe[name]: Input(name, "hold" if _is_piecewise_constant(table, name) else "linear") for name in inputs
        },
        open_terms=dict.fromkeys(terms.values(), tuple(safe.values())),
    )


def _is_piecewise_constant(table: Table, name: str) -> bool:
    """Return whether an input changes in jumps, and so is held between its rows rather than interpolated."""
    values = pd.Series(table.column(name)).groupby([table.run_index, table.times]).last()
    steps = values.dropna().groupby(level=0).diff().dropna().to_numpy()
    if values.isna().mean() > 0.5:  # written where it changes, unless there are enough values to trace a curve
        return len(steps) < _MIN_SIGNAL_SAMPLE_COUNT or bool(np.sum(np.diff(steps) ** 2) >= np.sum(steps**2))
    sizes = np.r_[np.inf, np.abs(steps), np.inf]
    is_jump = np.minimum(sizes[:-2], sizes[2:]) < 0.1 * np.abs(steps)  # the value before or after it is nearly constant
    return bool(2 * np.sum(steps[is_jump] ** 2) >= np.sum(steps**2))


def _check_inputs_are_complete(model: Model, table: Table) -> None:
    inputs = [table.resolve(spec.column) for spec in model.inputs.values() if spec.of_dose is None]
    for name in (name for name in table.dropped_input_changes if name in inputs):
        if table.dropped_input_changes[name]:
            raise InputError(
                f"{table.dropped_input_changes[name]}: the input {name!r} is blank, and the row that last set it is "
                "left out. Write its value here, or keep that row with another --since or --where."
            )
        if model.start_time is not None and table.parse_time(model.start_time) < table.times.min():
            raise InputError(
                f"{model.source}: [initial] t = {model.start_time} needs the input {name!r} in rows that are left out. "
                "Start at the first row that is kept, or keep those rows and blank their measurements."
            )
