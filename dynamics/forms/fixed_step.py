"""The fixed-step integrator of a problem: from each run's parameters to its states and their derivatives."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import sympy as sp

from dynamics.forms.equations import Equations, Rows
from dynamics.forms.in_space import FiniteVolumeSolver
from dynamics.forms.in_time import TrapezoidalSolver
from dynamics.forms.pulses import check_state_pulses, prepare_run
from dynamics.models.problem import Problem
from dynamics.models.schedule import list_reset_times
from dynamics.shooting.observer import Grid, Observer, resolve_initial_states

FINITE_DIFFERENCE_STEP = 1e-7


def build_solver(equations: Equations) -> FiniteVolumeSolver | TrapezoidalSolver:
    return FiniteVolumeSolver(equations) if equations.form.space else TrapezoidalSolver(equations)


class FixedStepIntegrator(Observer):
    """Under process noise, a prediction and its noise scale are the Kalman filter's, so residuals are innovations."""

    def __init__(self, problem: Problem, outputs: Sequence[sp.Expr], columns: dict[str, np.ndarray]):
        model, table, series_count = problem.model, problem.table, len(problem.series)
        assert model.form is not None
        form, data = model.form.map_formulas(model.substitute_known), problem.data
        self.in_space = bool(form.space)
        distributions = [series.noise.distribution for series in problem.series]
        self.in_logs = np.array([bool(form.forcing) and distribution.is_logarithmic for distribution in distributions])
        data[:, self.in_logs] = np.log(data[:, self.in_logs])
        observables = [
            sp.log(model.substitute_known(output)) if in_logs else model.substitute_known(output)
            for output, in_logs in zip(outputs[:series_count], self.in_logs, strict=True)
        ]
        noise_scales = [model.substitute_known(output) for output in outputs[series_count:]] if form.forcing else []
        positions = table.column(form.space.column) if form.space else np.zeros(len(data))

        initial = resolve_initial_states(model)
        doses = [(dose.state, model.substitute_known(dose.amount)) for dose in model.doses]
        dynamic = [*model.slopes, *initial.values(), *form.formulas, *noise_scales, *(amount for _, amount in doses)]
        if form.forcing or form.pull:  # the measurements then move the states
            dynamic += observables
        super().__init__(problem, outputs, columns | ({form.space.name: positions} if form.space else {}), dynamic)

        equations = Equations(
            form,
            dict(zip(model.states, model.slopes, strict=True)),
            initial,
            self.names,
            list(model.inputs),
            observables,
            noise_scales,
            list(columns),
            doses,
            model.counters,
        )
        self.solver = build_solver(equations)
        self.run_rows = [
            Rows(
                run.start,
                run.inputs,
                table.times[run.rows],
                positions[run.rows],
                data[run.rows],
                [values[run.rows] for values in columns.values()],
                doses=run.all_doses,
                resets=list_reset_times(problem, run),
            )
            for run in self.runs
        ]
        self._cached_key: object = None
        self._cached_paths = np.empty(0)

    @cached_property
    def run_integrators(self) -> list[Any]:
        return [prepare_run(self.solver, rows) for rows in self.run_rows]

    def _integrate_run(self, integrate: Any, parameters: np.ndarray, seeds: np.ndarray | None) -> np.ndarray:
        """Return one run's solution with its finite differences, shaped (rows, quantities, 1 + directions)."""
        solution = integrate(parameters)
        out = np.zeros((1 if seeds is None else 1 + self.direction_count, *solution.shape))
        out[0] = solution
        if seeds is not None and not np.isnan(solution[-1, 0]):
            for index, direction in enumerate(np.diag(seeds)[: self.direction_count], 1):
                perturbed = integrate(parameters + FINITE_DIFFERENCE_STEP * direction)
                out[index] = (perturbed - solution) / FINITE_DIFFERENCE_STEP
                self.step_count += integrate.work
        self.step_count += integrate.work
        return np.moveaxis(out, 0, 2)

    def integrate(
        self,
        parameters: np.ndarray,
        seeds: np.ndarray | None,
        tolerance: float,
        grid: Grid | None = None,
        runs: np.ndarray | None = None,
        max_steps: int = 0,
    ) -> np.ndarray:
        """Return the solution on the fixed steps, whatever the `tolerance`. A filter adds quantities to the states."""
        run_seeds = [None] * len(parameters) if seeds is None else seeds
        if grid is not None:  # the measured rows are kept, since they may nudge the states
            parts = []
            for run, rows in enumerate(self.run_rows):
                check_state_pulses(self.solver, rows, parameters[run])  # only a final answer is evaluated on a grid
                points = slice(*grid.first[run : run + 2])
                times = grid.times[points]
                rows, added = rows.insert_blank_rows(times, grid.inputs[points, -1] if self.in_space else 0 * times)
                parts.append(
                    self._integrate_run(prepare_run(self.solver, rows), parameters[run], run_seeds[run])[added]
                )
            return np.concatenate(parts)
        key = parameters[:, : self.direction_count].tobytes(), seeds is None
        if key != self._cached_key:  # an optimiser ends by evaluating its last point again
            self._cached_paths = np.concatenate(
                [*map(self._integrate_run, self.run_integrators, parameters, run_seeds)]
            )
            self._cached_key = key
        return self._cached_paths

    def evaluate_outputs(
        self,
        parameters: np.ndarray,
        seeds: np.ndarray,
        paths: np.ndarray,
        rows: np.ndarray,
        outputs: np.ndarray,
        grid: Grid | None = None,
    ) -> np.ndarray:
        if not self.solver.is_filtered:
            return super().evaluate_outputs(parameters, seeds, np.ascontiguousarray(paths), rows, outputs, grid)
        out = np.zeros((len(rows), 1 + len(self.names)))
        out[:, : paths.shape[2]] = paths[rows, 2 * self.state_count + outputs]
        logs = np.r_[self.in_logs, 0 * self.in_logs].astype(bool)[outputs]
        out[logs] = np.exp(out[logs, :1]) * np.c_[np.ones(logs.sum()), out[logs, 1:]]
        return out

    def evaluate_at_filtered_states(
        self, parameters: np.ndarray, seeds: np.ndarray, rows: np.ndarray, output: int
    ) -> np.ndarray:
        """Return an output as its formula gives it at the filter's states."""
        states = self.integrate(parameters, None, 0.0)[:, : self.state_count].copy()
        return super().evaluate_outputs(parameters, seeds, states, rows, np.full(len(rows), output))[:, 0]

    def compute_final_covariances(self, parameters: np.ndarray) -> list[np.ndarray]:
        """Return the filter's covariance of each run's last states. The list is empty without a filter."""
        if not self.solver.is_filtered:
            return []
        for integrate, run_parameters in zip(self.run_integrators, parameters, strict=True):
            integrate(run_parameters)
        return [run.covariance for run in self.run_integrators]
