"""A problem's equations integrated by the simulator, for a start or as the independent check of a solution."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import sympy as sp

from dynamics.expressions import TIME, substitute_values
from dynamics.models.schedule import list_reset_times
from dynamics.results.system import Dose, System, SystemRun, Tabulated, build_input_tables
from dynamics.simulation import SimulationError, simulate_system
from dynamics.simulation.verification import Reference, verify_trajectory
from pinn.estimation.interfaces import OutputGrid, Solution
from pinn.estimation.problem import EstimationProblem

_TIME_OFFSET = sp.Symbol("_time_offset")
_START_TOLERANCE = 1e-6
_MAX_START_STEP_COUNT = 5000


@dataclass(frozen=True)
class VerifiedSolution:
    predicted: np.ndarray  # at the fitted rows; NaN from where the integration failed
    plot_states: np.ndarray  # on the plot grid, shaped (times, states)
    restart_count: int  # how often a sensitive trajectory was put back on the solution's
    failure: str


def _build_system(problem: EstimationProblem, equations: Sequence[sp.Expr], curves: dict[str, Tabulated]) -> System:
    """Its time is on the axis of the curves."""
    slopes = {
        state: _to_curve_axis(problem, formula) for state, formula in zip(problem.model.states, equations, strict=True)
    }
    constants = (*(name for name in problem.model.parameters if name not in curves), _TIME_OFFSET.name)
    return System(slopes=slopes, observed={}, constants=constants, curves=curves, courses=())


def _to_curve_axis(problem: EstimationProblem, formula: sp.Expr) -> sp.Expr:
    return substitute_values(formula, {TIME: TIME - _TIME_OFFSET}) if problem.time_offsets.any() else formula


def _build_run(
    problem: EstimationProblem, system: System, index: int, values: np.ndarray, end_states: np.ndarray
) -> SystemRun:
    """`values` holds the run's symbols, and `end_states` its first and its last states."""
    model, offset = problem.model, problem.time_offsets[index]
    run = problem.fitted.runs[index].shift_times(offset)
    is_constant = np.isin(problem.parameters.symbols, system.constants)
    amounts = [_to_curve_axis(problem, model.substitute_known(dose.amount)) for dose in model.doses]
    doses = tuple(Dose(model.doses[dose].state, time, amounts[dose]) for time, dose in run.doses)
    values = np.r_[values[is_constant], offset, end_states.ravel()]
    return SystemRun(
        run.name,
        run.start,
        run.end,
        values,
        np.zeros((len(values), len(values))),
        build_input_tables(model, run.inputs),
        doses,
    )


def simulate_runs(
    problem: EstimationProblem,
    values: np.ndarray,
    initial_states: np.ndarray,
    state_magnitudes: np.ndarray,
    times: Sequence[np.ndarray],
) -> list[np.ndarray] | None:
    """Return each run's states at its `times`, or None if the equations blow up.

    `values` holds each run's symbols, which are all constant, and `initial_states` its states after any first dose.
    """
    system, paths = _build_system(problem, problem.right_hand_side.formulas, {}), []
    system = replace(system, counters=problem.model.counters)
    for index, run_times in enumerate(times):
        run = _build_run(problem, system, index, values[index], np.array([initial_states[index], state_magnitudes]))
        initial = {
            name: _to_curve_axis(problem, problem.model.substitute_known(formula))
            for name, formula in problem.model.initial.items()
        }
        distinct_times, order = np.unique(run_times, return_inverse=True)
        try:
            trajectory = simulate_system(
                replace(system, initial=initial),
                replace(run, end=np.inf),
                distinct_times,
                tolerance=_START_TOLERANCE,
                max_steps=_MAX_START_STEP_COUNT,
            )
        except SimulationError:
            return None
        paths.append(np.nan_to_num(trajectory.values)[order])
    return paths


def verify_solution(solution: Solution, *, may_restart: bool, plot_grid: OutputGrid | None = None) -> VerifiedSolution:
    """Integrate each run from its fitted initial states.

    A chaotic model leaves any trajectory through rounding alone. If the fitted states are known to solve the equations,
    `may_restart` lets the integration resume from them wherever it would otherwise drift away.
    """
    problem, observations = solution.problem, solution.problem.observations
    noise = float(observations.compute_relative_noise(solution.hyperparameters.noise).min())
    curves = {}
    for name in solution.hyperparameters.curve_priors:
        # The error of the simulator's cubic spline falls with the fourth power of its spacing.
        times = np.linspace(
            problem.start, problem.end, (32 if noise < 1e-4 else 8) * solution.spline_basis.cell_count + 1
        )
        raw, clip = solution.evaluate_curve(name, times)
        curves[name] = Tabulated(times, clip.apply(raw), "smooth")
    equations, checkpoints, magnitudes = solution.get_verification_inputs()
    states = solution.evaluate_states(checkpoints)
    references = [
        Reference(checkpoints.times[rows], states[rows], magnitudes, max(noise, 1e-4))
        for rows in checkpoints.run_slices
    ]
    run_starts = np.array([0, *(run.rows.stop for run in problem.fitted.runs)])
    row_grid = OutputGrid(observations.times + problem.time_offsets[observations.run_index], run_starts)
    grids = [row_grid, plot_grid] if plot_grid else [row_grid]
    run_times = [
        np.concatenate([grid.times[slice(*grid.run_starts[index : index + 2])] for grid in grids])
        for index in range(len(references))
    ]
    values, tolerance = solution.parameters[problem.parameters.index_by_run], float(np.clip(1e-4 * noise, 1e-11, 1e-8))
    system = replace(_build_system(problem, equations, curves), ramp_width=0.0)  # the equations hold the fit's ramps
    results = []
    for index, (reference, offset) in enumerate(zip(references, problem.time_offsets, strict=True)):
        run = _build_run(problem, system, index, values[index], reference.states[[0, -1]])
        reset_times = list_reset_times(problem.fitted, problem.fitted.runs[index])
        resets = {name: times + offset for name, times in zip(problem.model.counters, reset_times, strict=True)}
        results.append(
            verify_trajectory(
                system,
                run,
                run_times[index],
                reference,
                counter_resets=resets,
                tolerance=tolerance,
                may_restart=may_restart,
            )
        )
    parts = [np.split(result.states, [count]) for result, count in zip(results, np.diff(run_starts), strict=True)]
    row_states, plot_states = (np.vstack(arrays) for arrays in zip(*parts, strict=True))
    failure = next((result.failure for result in results if result.failure), "")
    restart_count = sum(result.restart_count for result in results)
    return VerifiedSolution(solution.evaluate_observables(row_grid, row_states), plot_states, restart_count, failure)
