"""The runs of a problem at one point: their states, observables and curves on any grid."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import sympy as sp

from dynamics.expressions import TIME
from dynamics.models.experiments import Experiment
from dynamics.models.forms import Space
from dynamics.observation.model import Noise
from dynamics.shooting.observer import Grid
from pinn.estimation.interfaces import OutputGrid
from pinn.estimation.splines import SoftClip
from pinn.solvers.shooting.bases import TimeBasis
from pinn.solvers.shooting.objective import ANSWER_TOLERANCE, Objective, Point
from pinn.solvers.shooting.population import Population, PopulationPoint

_PLOT_POINT_COUNT = 4000  # on the grids of all runs together
_FIELD_POINT_COUNT = 30_000  # the same, in space
_PROFILE_COUNT = 6


class Trajectory:
    """`numerical_shifts` are changes of the coordinates by errors beside the noise, such as a grid's."""

    def __init__(self, objective: Objective | Population, point: Point, numerical_shifts: Sequence[np.ndarray] = ()):
        self.objective, self.point, self.numerical_shifts = objective, point, numerical_shifts
        self.conditional = objective.conditional if isinstance(objective, Population) else objective
        self.compiled, self.problem = objective.compiled, objective.compiled.problem
        self.integrator = self.compiled.integrator
        self._paths: dict[OutputGrid, tuple[Grid, np.ndarray]] = {}

    @cached_property
    def run_values(self) -> tuple[np.ndarray, np.ndarray]:
        """Each run's values of the integrator's symbols, and their derivatives by the coordinates."""
        objective, point = self.objective, self.point
        if isinstance(objective, Population) and isinstance(point, PopulationPoint):
            return objective.to_run_values(
                point.coordinates[objective.space.index_by_run], point.individuals.coordinates
            )
        return self.compiled.to_run_values(point.coordinates)

    @cached_property
    def noise(self) -> Noise:
        return self.conditional.get_noise(self.run_values[0], self.point.terms)

    @cached_property
    def predicted(self) -> np.ndarray:
        return self.compute_observables(self.run_values[0], self.point.paths, self.integrator.row_grid)

    def compute_observables(self, values: np.ndarray, paths: np.ndarray, grid: Grid) -> np.ndarray:
        """Return each series at every time, measured there or not."""
        count, states = len(self.problem.source.series), np.ascontiguousarray(paths[:, :, :1])
        rows, outputs = np.repeat(np.arange(len(paths)), count), np.tile(np.arange(count), len(paths))
        return (
            self.integrator.evaluate_outputs(values, values, states, rows, outputs, grid)[:, 0]
            .reshape(-1, count)
            .copy()
        )

    def add_row_grid(self, grid: OutputGrid) -> None:
        """Declare `grid` to be the fitted rows, whose states under a filter or nudging no other grid reproduces."""
        self._paths[grid] = self.integrator.row_grid, self.point.paths

    def _get_paths(self, grid: OutputGrid) -> tuple[Grid, np.ndarray]:
        if grid not in self._paths:
            pairs = zip(grid.run_slices, self.problem.time_offsets, self.problem.fitted.runs, strict=True)
            inner = self.integrator.build_grid(
                [(grid.times[rows] - offset).clip(run.start, run.end) for rows, offset, run in pairs]
            )
            values, derivatives = self.run_values
            if grid.positions is not None:  # a field is drawn without bands
                inner.inputs[:, -1] = grid.positions
            seeds = derivatives if grid.positions is None else None
            self._paths[grid] = inner, self.integrator.integrate(values, seeds, ANSWER_TOLERANCE, inner)
        return self._paths[grid]

    def integrate(self, grid: OutputGrid) -> np.ndarray:
        """Return the states with their sensitivities, shaped (times, states, 1 + directions)."""
        return self._get_paths(grid)[1]

    def evaluate_observables(self, grid: OutputGrid) -> np.ndarray:
        inner, paths = self._get_paths(grid)
        return self.compute_observables(self.run_values[0], paths, inner)

    @cached_property
    def plot_grid(self) -> OutputGrid:
        runs, table, equation_class = self.problem.source.runs, self.problem.source.table, self.problem.equation_class
        if equation_class and equation_class.space:
            fields = [_build_field_grid(run, table.times[run.rows], equation_class.space, len(runs)) for run in runs]
            times, positions = [times for times, _ in fields], np.concatenate([positions for _, positions in fields])
        else:
            times, positions = [_build_line_grid(run, table.times[run.rows], len(runs)) for run in runs], None
        shifted = [run_times + offset for run_times, offset in zip(times, self.problem.time_offsets, strict=True)]
        return OutputGrid(np.concatenate(shifted), np.cumsum([0, *map(len, times)]), positions)

    @cached_property
    def plot_points(self) -> dict[sp.Symbol, np.ndarray]:
        """The time, the states and the inputs on `plot_grid`."""
        (inner, paths), model = self._get_paths(self.plot_grid), self.problem.model
        points = {TIME: inner.times} | dict(zip(map(sp.Symbol, model.states), paths[:, :, 0].T, strict=False))
        return points | dict(zip(map(sp.Symbol, model.inputs), inner.inputs.T, strict=False))

    def build_curve_design(self, name: str, times: np.ndarray) -> np.ndarray:
        """Return the matrix from a curve's offset and coefficients to its raw values at `times`."""
        basis, points = self.compiled.bases[name], {TIME: times}
        if not isinstance(basis, TimeBasis):
            points = {
                symbol: np.interp(times, self.plot_grid.times, values) for symbol, values in self.plot_points.items()
            }
        return np.c_[np.ones(len(times)), basis.build_design(points)]

    def get_curve_values(self, name: str) -> np.ndarray:
        """Return a curve's offset and coefficients."""
        indices = self.compiled.curve_indices[name]
        return self.compiled.space.to_user_units(self.point.coordinates[indices], indices)[0]

    def evaluate_curve(self, name: str, times: np.ndarray) -> tuple[np.ndarray, SoftClip]:
        return self.build_curve_design(name, times) @ self.get_curve_values(name), self.compiled.bases[name].clip

    def get_end_states(self, run_index: int) -> np.ndarray:
        """Return a run's first and then its last states, with their sensitivities, as a saved system holds them."""
        run, model = self.problem.source.runs[run_index], self.problem.model
        first_index, end_index = self.plot_grid.run_starts[run_index : run_index + 2]
        first, last = self.integrate(self.plot_grid)[[first_index, end_index - 1], : self.integrator.state_count]
        if not run.ends_steady and any(time == run.start and model.is_reset_dose(dose) for time, dose in run.doses):
            first = self._undosed_starts[run_index]
        return np.concatenate([first, last])

    @cached_property
    def _undosed_starts(self) -> np.ndarray:
        """Each run's initial states before any dose, with sensitivities, shaped (runs, states, 1 + directions)."""
        problem = self.compiled.augmented
        runs = tuple(replace(run, doses=(), all_doses=(), ends_steady=False) for run in problem.runs)
        integrator = type(self.integrator)(
            replace(problem, runs=runs), self.integrator.outputs, self.integrator.columns
        )
        grid = integrator.build_grid([np.array([run.start]) for run in runs])
        return integrator.integrate(*self.run_values, ANSWER_TOLERANCE, grid)


def _build_line_grid(run: Experiment, row_times: np.ndarray, run_count: int) -> np.ndarray:
    max_count, dose_times = max(_PLOT_POINT_COUNT // run_count, 30), np.array([time for time, _ in run.doses])
    even_times = np.linspace(run.start, run.end, min(max_count, 400))
    after_doses = dose_times + 1e-6 * (run.end - run.start)
    row_times = row_times[:: math.ceil(len(row_times) / max_count)]
    return np.unique(np.r_[even_times, row_times, dose_times, after_doses].clip(max=run.end))


def _build_field_grid(
    run: Experiment, row_times: np.ndarray, space: Space, run_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the times and the positions."""
    time_count, measured_times = int(np.clip((_FIELD_POINT_COUNT / run_count / 2) ** 0.5, 15, 70)), np.unique(row_times)
    profile_times = measured_times[np.linspace(0, len(measured_times) - 1, _PROFILE_COUNT).round().astype(int)]
    times = np.union1d(np.linspace(run.start, run.end, time_count), profile_times)
    return np.repeat(times, 2 * time_count), np.tile(np.linspace(*space.ends, 2 * time_count), len(times))
