"""The base of both integrators: the order of a problem's parameters, and its observables along given trajectories."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np
import sympy as sp

from dynamics.errors import InputError
from dynamics.expressions import TIME, substitute_values
from dynamics.models.definition import Model
from dynamics.models.problem import Problem
from dynamics.runtime.pickling import get_uncached_attributes
from dynamics.shooting.kernels import evaluate_observables
from dynamics.shooting.machine_code import Program, compile_program
from dynamics.shooting.stepping import FIRST_STATE

SEGMENT_TIME = sp.Symbol("_held")  # a time inside the current segment. No user's name starts with an underscore.
TOLERANCE = sp.Symbol("_tolerance")


@dataclass(frozen=True)
class Grid:
    """Times in all runs, ascending within each."""

    times: np.ndarray
    runs: np.ndarray
    first: np.ndarray  # the index of each run's first time, and one past the last
    inputs: np.ndarray  # (times, slots for inputs)


class Observer:
    """Parameters come in the order of `names`. The states depend only on the first `direction_count` of them."""

    def __init__(
        self, problem: Problem, outputs: Sequence[sp.Expr], columns: dict[str, np.ndarray], dynamic: Sequence[sp.Expr]
    ):
        """`outputs` may use `columns` at the table's rows. The states depend only on the `dynamic` formulas."""
        model = problem.model
        self.runs, self.columns, self.state_count = problem.runs, columns, len(model.states)
        dynamic_names = {symbol.name for symbol in sp.Tuple(*map(model.substitute_known, dynamic)).free_symbols}
        self.names = sorted(model.parameters, key=lambda name: name not in dynamic_names)
        self.direction_count = len(dynamic_names.intersection(self.names))
        self.rates = {name: f"_rate_{name}" for name, spec in model.inputs.items() if spec.between == "linear"}
        slot_names = (*model.states, *self.names, *model.inputs, *self.rates.values(), *columns)
        self.slots = (TIME, SEGMENT_TIME, TOLERANCE, *map(sp.Symbol, slot_names))
        self.outputs = tuple(map(model.substitute_known, outputs))
        self.row_grid = self.build_grid([problem.table.times[run.rows] for run in self.runs], at_rows=True)
        self.step_count = 0  # taken so far, as a measure of work that is the same on any machine

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the cached properties, whose addresses are invalid in another process."""
        return get_uncached_attributes(self)

    @cached_property
    def _output_program(self) -> Program:
        return compile_program(
            self.outputs, self.slots, range(FIRST_STATE, FIRST_STATE + self.state_count + len(self.names))
        )

    def build_grid(self, times: Sequence[np.ndarray], at_rows: bool = False) -> Grid:
        """Return the grid with these `times` in each run. The columns have values only if it is `at_rows`."""
        first = np.cumsum([0, *map(len, times)])
        inputs = np.zeros((first[-1], len(self.slots) - FIRST_STATE - self.state_count - len(self.names)))
        for run, run_times, offset in zip(self.runs, times, first, strict=False):
            for index, signal in enumerate(run.inputs):
                inputs[offset : offset + len(run_times), index] = signal.at(run_times)
        if at_rows:
            for index, values in enumerate(reversed(self.columns.values()), 1):
                inputs[:, -index] = values
        return Grid(np.concatenate(times), np.repeat(np.arange(len(times)), np.diff(first)), first, inputs)

    def evaluate_outputs(
        self,
        parameters: np.ndarray,
        seeds: np.ndarray,
        paths: np.ndarray,
        rows: np.ndarray,
        outputs: np.ndarray,
        grid: Grid | None = None,
    ) -> np.ndarray:
        """Return output `outputs[i]` at `rows[i]` with its derivatives, shaped (values, 1 + names). `rows` ascend."""
        grid, out = grid or self.row_grid, np.zeros((len(rows), 1 + len(self.names)))
        evaluate_observables(
            self._output_program, parameters, seeds, grid.times, grid.runs, grid.inputs, paths, rows, outputs, out
        )
        return out


def resolve_initial_states(model: Model) -> dict[str, sp.Expr]:
    """Return each initial value that the model gives, with those of the other states that it uses substituted."""
    initial_values = {sp.Symbol(state): model.substitute_known(value) for state, value in model.initial.items()}
    dependencies = {state: value.free_symbols & initial_values.keys() for state, value in initial_values.items()}
    try:
        order = list(TopologicalSorter(dependencies).static_order())
    except CycleError as error:
        names = " -> ".join(model.get_user_name(symbol.name) for symbol in error.args[1])
        raise InputError(f"{model.source}: [initial] {names} define one another in a circle.") from None
    for state in order:
        initial_values[state] = substitute_values(initial_values[state], initial_values)
    return {state.name: value for state, value in initial_values.items()}
