"""Shooting behind the `Solver` interface."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from dynamics.errors import FitError
from dynamics.observation.model import Noise
from dynamics.optimize.trust_region import minimize_in_trust_region
from dynamics.runtime.deadline import Deadline
from pinn.estimation.discretization import subsample_problem, with_nudging
from pinn.estimation.interfaces import (
    Adaptation,
    Hyperparameters,
    InitialGuess,
    LocalOptimum,
    MultistartLimits,
    Solution,
    Solver,
)
from pinn.estimation.problem import EstimationProblem
from pinn.solvers.shooting.cold_starts import COST_TOLERANCE, generate_rounds, run_cold_start
from pinn.solvers.shooting.compilation import compile_problem
from pinn.solvers.shooting.descent import map_solution, minimize_locally
from pinn.solvers.shooting.nudging import finalize_equation_class, finalize_search_with_gain, release_nudging
from pinn.solvers.shooting.objective import ANSWER_TOLERANCE, Objective, Point
from pinn.solvers.shooting.population import build_objective
from pinn.solvers.shooting.solution import ShootingSolution
from pinn.solvers.shooting.stages import build_pooled_problem, finalize_ordinary_search, try_refit

_MIN_START_COUNT = 32  # or one of two equal optima would often be missed
_MIN_AGREEING_COUNT = 6  # had a better optimum as wide a basin, the odds of missing it so often are 1 in 64
_MAX_STALLED_WORK = 100.0


class ShootingSolver(Solver):
    name = "shooting"

    def get_multistart_limits(self, problem: EstimationProblem) -> MultistartLimits:
        # By the symbols of one run, or the work would grow as the runs squared.
        compiled = compile_problem(problem, {}, {})
        symbol_count = len(compiled.space.symbols) - len(compiled.floor_symbols)
        min_start_count = max(_MIN_START_COUNT, 4 * symbol_count)
        return MultistartLimits(
            COST_TOLERANCE, min_start_count, _MIN_AGREEING_COUNT, _MAX_STALLED_WORK, profiles_noise=True
        )

    def build_search_problem(self, problem: EstimationProblem) -> EstimationProblem:
        if problem.equation_class:
            return EstimationProblem(subsample_problem(with_nudging(problem.source)))
        return build_pooled_problem(problem)

    def generate_initial_guesses(
        self, problem: EstimationProblem, noise: Noise, seed: int, optima: Sequence[LocalOptimum], batch_size: int
    ) -> Iterator[list[InitialGuess]]:
        return generate_rounds(Objective(compile_problem(problem, {}, {}), Hyperparameters(noise), True), seed, optima)

    def minimize(
        self,
        problem: EstimationProblem,
        initial_guess: InitialGuess,
        *,
        fixed_values: Mapping[str, float] | None = None,
        tolerance: float = 0.5,
        max_step_count: int = 12,
        deadline: Deadline | None = None,
    ) -> ShootingSolution | None:
        if initial_guess.strategy is not None:
            return run_cold_start(self, initial_guess.strategy, deadline)
        values, previous = {**initial_guess.values, **(fixed_values or {})}, initial_guess.warm_start
        try:
            if isinstance(previous, ShootingSolution):
                start = map_solution(previous, problem, initial_guess.hyperparameters, values)
            else:
                function = build_objective(compile_problem(problem, {}, values), initial_guess.hyperparameters)
                start = ShootingSolution(self, function, function.to_coordinates(values))
            if not max_step_count:
                return start
            return minimize_locally(start, list(fixed_values or ()), tolerance, max_step_count, deadline)
        except np.linalg.LinAlgError:
            return None

    def finalize_search(
        self, problem: EstimationProblem, optima: Sequence[LocalOptimum], adaptation: Adaptation, deadline: Deadline
    ) -> list[LocalOptimum]:
        finalize = finalize_search_with_gain if problem.equation_class else finalize_ordinary_search
        return finalize(problem, optima, adaptation, deadline)

    def release_nudging(self, with_gain: Solution, adaptation: Adaptation, deadline: Deadline) -> Solution:
        """Run the stages of an equation class from a nudged solution that no search has found."""
        assert isinstance(with_gain, ShootingSolution)
        return release_nudging(with_gain, adaptation, deadline)

    def finalize(self, solution: Solution, deadline: Deadline) -> Solution:
        assert isinstance(solution, ShootingSolution)
        if solution.problem.equation_class:
            return finalize_equation_class(solution, deadline)
        return try_refit(solution, solution.problem, deadline) or solution

    def evaluate_guesses(self, problem: EstimationProblem) -> Solution:
        """Return the point at the model's guesses. Only a noise scale that the model does not state is fitted."""
        compiled = compile_problem(problem, {}, {})
        objective = Objective(compiled, Hyperparameters(problem.observations.build_initial_noise()), True)
        space = objective.space
        coordinates = space.to_coordinates(np.array([definition.guess for definition in space.definitions], float))
        paths = compiled.integrator.integrate(*compiled.to_run_values(coordinates), ANSWER_TOLERANCE)

        def evaluate(coordinates: np.ndarray) -> Point | None:
            terms = objective.compute_terms(*compiled.to_run_values(coordinates), paths)
            return objective.assemble_point(coordinates, terms, paths)

        if (is_free := space.has_role("noise")).any() and (point := evaluate(coordinates)):
            limits = np.where(is_free, objective.limits, coordinates)
            coordinates = minimize_in_trust_region(evaluate, point, limits, is_free, tolerance=1e-6).optimum.coordinates
        terms = objective.compute_terms(*compiled.to_run_values(coordinates), paths)
        if not (is_finite := np.isfinite(terms.costs)).all():
            index = is_finite.argmin()
            run, series = problem.source.runs[compiled.runs[index]], problem.source.series[compiled.series[index]]
            fault = f"gives '{series.name}' no likelihood"
            if np.isnan(paths[compiled.rows[index]]).any():
                fault = "blows up, is undefined or finds no steady state"
            raise FitError(f"At these values the model {fault} in run '{run.name}'. Check them, and the noise's sd.")
        cost, size = float(terms.costs.sum()) + space.evaluate_prior(coordinates)[0], len(coordinates)
        point = Point(coordinates, cost, np.zeros(size), np.zeros((size, size)), terms, paths)
        return ShootingSolution(self, objective, coordinates, True, cost, point=point)
