"""The state-space solver behind the `BaseSolver` interface: ordinary equations with constants, all states measured."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from dynamics.observation.model import Noise
from dynamics.runtime.deadline import Deadline
from pinn.estimation.errors import UnsupportedFeatureError
from pinn.estimation.interfaces import BaseSolver, Hyperparameters, InitialGuess, LocalOptimum
from pinn.estimation.problem import EstimationProblem
from pinn.solvers.state_space.formulas import FormulaRightHandSide
from pinn.solvers.state_space.gauss_newton import InnovationRegression, fit_right_hand_side
from pinn.solvers.state_space.kernels import STAGE_FRACTIONS
from pinn.solvers.state_space.mesh import Mesh, Trajectory
from pinn.solvers.state_space.process_noise import FilterNoise
from pinn.solvers.state_space.solution import StateSpaceSolution, list_state_series

# Process noise keeps a cold start near the data while its parameters are far off. Each stage has this fraction of it.
_PROCESS_NOISE_FRACTIONS = (1.0, 1e-2, 1e-4)
_COLD_STEP_COUNT = 30
_INNER_TOLERANCE = 1e-4  # nats
_LOG_GUESS_SD = 1.5  # of a random start


class StateSpaceSolver(BaseSolver):
    def list_unsupported_features(self, problem: EstimationProblem) -> tuple[str, ...]:
        model, space, times = problem.model, problem.parameters, problem.observations.times
        if model.form:
            return (model.form.name,)
        runs, noises = problem.fitted.runs, [series.noise for series in problem.source.series]
        has_bounds = (space.bounds[0] > np.where(space.is_log_scaled, 0.0, -np.inf)) | (space.bounds[1] < np.inf)
        features = {
            "a state that is not measured directly": len(problem.series_by_state) < len(model.states),
            "a series that is not a state of its own": len(problem.series_by_state) < len(noises),
            "increase(...)": bool(model.counters),
            "a varying parameter": bool(model.varying),
            "a constant that differs between runs": any(item.per_run or item.random for item in space.definitions),
            "a bound other than a minimum of 0": bool(has_bounds.any()),
            "a prior": bool(space.prior_indices),
            "a given initial state": bool(model.initial),
            "a dose": bool(model.doses),
            "a steady state": model.steady is not None and bool(model.steady.start or model.steady.end),
            "a step, a kink or a pulse in the equations": bool(problem.right_hand_side.events),
            "a start or a breakpoint between rows": not all(np.isin(run.breaks, times[run.rows]).all() for run in runs),
            "a run with only one time": any(run.start == run.end for run in runs),
            "an sd given as a formula": any(noise.stated is not None for noise in noises),
            **{f"{noise.kind} noise": not noise.distribution.is_smooth for noise in noises},
        }
        return tuple(feature for feature, is_present in features.items() if is_present)

    def generate_initial_guesses(
        self, problem: EstimationProblem, noise: Noise, seed: int, optima: Sequence[LocalOptimum], batch_size: int
    ) -> Iterator[list[InitialGuess]]:
        """Yield the model's guesses, and then those times random factors."""
        if unsupported := self.list_unsupported_features(problem):
            raise UnsupportedFeatureError(
                f"{problem.model.source}: the state-space solver cannot take {unsupported[0]}."
            )
        space, defaults, rng = problem.parameters, _get_default_values(problem), np.random.default_rng(seed)

        def generate_random_guesses() -> Iterator[InitialGuess]:
            while True:
                sizes = np.where(defaults == 0, space.magnitudes, defaults)
                signs = np.where(space.is_log_scaled, 1.0, rng.choice([-1.0, 1.0], len(space)))
                values = signs * sizes * rng.lognormal(0.0, _LOG_GUESS_SD, len(space))
                yield InitialGuess(Hyperparameters(noise), dict(zip(space.names, values.tolist(), strict=True)))

        yield [InitialGuess(Hyperparameters(noise))]
        guesses = generate_random_guesses()
        while True:
            yield list(islice(guesses, batch_size))

    def minimize(
        self,
        problem: EstimationProblem,
        initial_guess: InitialGuess,
        *,
        fixed_values: Mapping[str, float] | None = None,
        tolerance: float = 0.5,
        max_step_count: int = 12,
        deadline: Deadline | None = None,
    ) -> StateSpaceSolution | None:
        """One step renews the pseudo-observations and the mesh, and then converges on those."""
        if initial_guess.hyperparameters.autocorrelations is not None:
            raise ValueError("The state-space solver takes independent noise: `autocorrelations` must be None.")
        deadline = deadline or Deadline()
        with np.errstate(all="ignore"):
            solution = _build_initial_solution(problem, initial_guess, fixed_values or {})
            if initial_guess.warm_start is None:
                solution, max_step_count = _reduce_process_noise(solution, deadline), _COLD_STEP_COUNT
            return _iterate_pseudo_observations(solution, tolerance, max_step_count, deadline)


def _get_default_values(problem: EstimationProblem) -> np.ndarray:
    """Return each parameter's guess, or else its expected order of magnitude."""
    pairs = zip(problem.parameters.definitions, problem.parameters.magnitudes, strict=True)
    return np.array([magnitude if definition.guess is None else definition.guess for definition, magnitude in pairs])


def _build_initial_solution(
    problem: EstimationProblem, guess: InitialGuess, fixed_values: Mapping[str, float]
) -> StateSpaceSolution:
    space, observations, previous = problem.parameters, problem.observations, guess.warm_start
    values = dict(zip(space.names, _get_default_values(problem).tolist(), strict=True))
    if previous is not None:
        values.update(zip(previous.problem.parameters.names, previous.parameters.tolist(), strict=True))
    coordinates = space.from_dict({**values, **guess.values, **fixed_values})
    is_fixed = np.array([name in fixed_values for name in space.names], bool)
    if isinstance(previous, StateSpaceSolution) and previous.problem is problem:
        trajectory = previous.trajectory
    else:
        series, inputs = list_state_series(problem), [run.inputs for run in problem.fitted.runs]
        mesh = Mesh.from_samples(observations.times, observations.run_index, observations.data[:, series], inputs)
        trajectory = _interpolate_states(mesh, mesh.values if previous is None else previous.predicted[:, series])
    right_hand_side = FormulaRightHandSide(problem, coordinates, is_fixed)
    return StateSpaceSolution(problem, guess.hyperparameters.noise, right_hand_side, trajectory)


def _interpolate_states(mesh: Mesh, states: np.ndarray) -> Trajectory[Mesh]:
    """Return the piecewise linear trajectory through `states` (nodes, n), which may have blanks."""
    nodes, indices = np.empty(states.shape), np.arange(len(states))
    for column, values in zip(nodes.T, states.T, strict=True):
        column[:] = np.interp(indices, indices[~np.isnan(values)], values[~np.isnan(values)])
    has_length = mesh.steps[:, None] > 0
    changes = np.where(has_length, np.roll(nodes, -1, axis=0) - nodes, 0.0)
    derivatives = changes / np.where(has_length, mesh.steps[:, None], 1.0)
    stages = nodes[:, None] + STAGE_FRACTIONS[:, None] * changes[:, None]
    return Trajectory(mesh, nodes, stages, np.repeat(derivatives[:, None], len(STAGE_FRACTIONS), axis=1))


def _reduce_process_noise(solution: StateSpaceSolution, deadline: Deadline) -> StateSpaceSolution:
    """Return `solution` after a continuation from large process noise to little."""
    for fraction in _PROCESS_NOISE_FRACTIONS:
        if deadline.expired:
            break
        steps, noise = solution.build_gaussian_model()
        process_levels = fraction * FilterNoise.from_trajectory(steps.trajectory, noise.components).process_levels
        noise = replace(noise, process_levels=process_levels)
        if (fit := fit_right_hand_side(solution.right_hand_side, steps.trajectory, noise)) is not None:
            solution = replace(solution, right_hand_side=fit.right_hand_side, trajectory=fit.trajectory)
    return solution


def _iterate_pseudo_observations(
    solution: StateSpaceSolution, tolerance: float, max_step_count: int, deadline: Deadline
) -> StateSpaceSolution | None:
    """Return the fixed point of fitting the pseudo-observations about a solution, or None if the equations blow up."""
    previous_objective = math.inf
    for _ in range(max_step_count):
        if deadline.expired:
            break
        steps, noise = solution.build_gaussian_model()
        if not steps.is_finite or not math.isfinite((regression := InnovationRegression(steps, noise)).cost):
            return None
        is_stationary = regression.initial_cost - regression.cost < tolerance
        if is_stationary and abs(previous_objective - solution.objective) < tolerance:
            substep_counts = steps.select_substep_counts(noise)
            if substep_counts.max() == 1:
                return replace(solution, converged=True)
            solution = replace(solution, trajectory=solution.trajectory.split_steps(substep_counts))
            steps, noise = solution.build_gaussian_model()
        inner_tolerance = min(tolerance, _INNER_TOLERANCE)
        fit = fit_right_hand_side(solution.right_hand_side, steps.trajectory, noise, tolerance=inner_tolerance)
        if fit is None:
            return None
        previous_objective = solution.objective
        solution = replace(solution, right_hand_side=fit.right_hand_side, trajectory=fit.trajectory)
    return solution
