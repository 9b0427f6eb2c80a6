"""Collocation behind the `Solver` interface: its starts, and the transfer of a solution to another problem."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import sympy as sp

from dynamics.expressions import TIME
from dynamics.observation.model import Noise
from dynamics.observation.periodicity import find_residual_frequency
from dynamics.runtime.deadline import Deadline
from pinn.estimation.errors import UnsupportedFeatureError
from pinn.estimation.interfaces import Hyperparameters, InitialGuess, LocalOptimum, MultistartLimits, Solution, Solver
from pinn.estimation.problem import EstimationProblem
from pinn.estimation.refits import find_diverged_parameters, get_values, refit
from pinn.estimation.splines import SoftClip, SplineBasis
from pinn.solvers.collocation import support
from pinn.solvers.collocation.continuation import RAMP_WIDTHS, Continuation
from pinn.solvers.collocation.initialization import (
    build_initial_iterate,
    choose_initial_parameters,
    with_held_constants,
    with_simulated_states,
)
from pinn.solvers.collocation.iterate import Iterate
from pinn.solvers.collocation.layout import Layout
from pinn.solvers.collocation.linear_model import index_priors
from pinn.solvers.collocation.mesh import Mesh
from pinn.solvers.collocation.periodic_start import start_at_frequency
from pinn.solvers.collocation.problem import CollocationProblem, compile_problem
from pinn.solvers.collocation.solution import CollocationSolution, linearize_loss

_MAX_REFINEMENT_COUNT = 14
_MAX_EXTRA_WORK = 10.0

_Strategy = Callable[[CollocationProblem, Noise, Continuation], Iterate]


class CollocationSolver(Solver):
    name = "collocation"

    def check_solution(self, solution: Solution) -> None:
        """Only the fit shows the width of a pulse that had no guess, and the values that the states pass through."""
        problem, model = solution.problem, solution.problem.model
        if not problem.right_hand_side.events:
            return
        states, symbols = solution.evaluate_states(solution.build_row_grid()), list(map(sp.Symbol, model.parameters))
        medians = (
            np.median(solution.sample_arguments()[1 + len(model.states) :][: len(symbols)], axis=1) if symbols else ()
        )
        is_curve = np.isin(list(model.parameters), list(solution.hyperparameters.curve_priors))
        for run, indices in zip(problem.source.runs, problem.parameters.index_by_run, strict=True):
            times, rows = np.unique(problem.source.table.times[run.rows], return_index=True)
            trajectory = {TIME: times, **dict(zip(map(sp.Symbol, model.states), states[run.rows][rows].T, strict=True))}
            values = dict(zip(symbols, np.where(is_curve, medians, solution.parameters[indices]).tolist(), strict=True))
            if support.has_narrow_fitted_pulse(model, trajectory, values):
                raise UnsupportedFeatureError(
                    f"{model.source}: collocation cannot take {support.MOVING_PULSE}. Leave out --solver."
                )

    def get_multistart_limits(self, problem: EstimationProblem) -> MultistartLimits:
        """Each start converges only to about half a nat."""
        return MultistartLimits(1.0, min_start_count=1 + _has_guesses(problem), max_extra_work=_MAX_EXTRA_WORK)

    def generate_initial_guesses(
        self, problem: EstimationProblem, noise: Noise, seed: int, optima: Sequence[LocalOptimum], batch_size: int
    ) -> Iterator[list[InitialGuess]]:
        compiled, model = compile_problem(problem), problem.model
        # An open term follows the states. A curve seldom does, but its second start allows for that.
        is_fast, best_guess = bool(model.open_terms), choose_initial_parameters(compiled, None)
        has_hidden_states = len(problem.series_by_state) < len(model.states)

        def build_guess(strategy: _Strategy, is_independent: bool = False) -> InitialGuess:
            return InitialGuess(Hyperparameters(noise), strategy=strategy, is_independent=is_independent)

        if _has_guesses(problem):
            yield [build_guess(partial(_start_from_simulation, *best_guess, is_fast))]
        yield [replace(build_guess(partial(_start_from_data, *best_guess, is_fast), True), compares_noises=True)]
        if model.varying and not is_fast:
            yield [build_guess(partial(_start_from_data, *best_guess, True))]
        if optima and not is_fast and not find_diverged_parameters(best := optima[0].solution):
            assert isinstance(best, CollocationSolution)
            if frequency := find_residual_frequency(problem.observations, best.predicted):
                yield [build_guess(partial(_start_at_frequency, best.iterate, frequency))]
        if has_hidden_states and not _has_guesses(problem):
            yield [build_guess(partial(_start_from_simulation, *best_guess, is_fast))]

        def generate_random_guesses(rng: np.random.Generator) -> Iterator[InitialGuess]:
            while True:
                for start in (_start_from_data, _start_from_simulation if has_hidden_states else _start_from_data):
                    yield build_guess(partial(start, *choose_initial_parameters(compiled, rng), is_fast), True)

        guesses = generate_random_guesses(np.random.default_rng(seed))
        while True:
            yield list(islice(guesses, batch_size))

    def build_constant_guess(self, solution: Solution) -> InitialGuess:
        noise = solution.problem.observations.build_initial_noise()
        return InitialGuess(Hyperparameters(noise), strategy=_start_without_curves)

    def minimize(
        self,
        problem: EstimationProblem,
        initial_guess: InitialGuess,
        *,
        fixed_values: Mapping[str, float] | None = None,
        tolerance: float = 0.5,
        max_step_count: int = 12,
        deadline: Deadline | None = None,
    ) -> CollocationSolution | None:
        previous, autocorrelations = initial_guess.warm_start, initial_guess.hyperparameters.autocorrelations
        continuation = Continuation(deadline, partial(linearize_loss, autocorrelations=autocorrelations))
        try:
            if previous is None:
                continuation.linearize = None
                iterate = initial_guess.strategy(
                    compile_problem(problem), initial_guess.hyperparameters.noise, continuation
                )
            else:
                assert isinstance(previous, CollocationSolution)
                continuation.step_count, continuation.work = previous.step_count, previous.work
                iterate = _build_warm_iterate(problem, initial_guess, previous, fixed_values or {})
                if not max_step_count:
                    return replace(previous, problem=problem, iterate=iterate, autocorrelations=autocorrelations)
                if problem.model is not previous.problem.model:
                    iterate = continuation.refine_ramps(iterate)
                iterate = continuation.minimize(iterate, 0.0, 2 * tolerance, max_step_count)
            iterate = replace(iterate, fixed_indices=()) if fixed_values else iterate.with_fitted_magnitudes()
        except (FloatingPointError, np.linalg.LinAlgError):
            return None
        converged, objective = continuation.converged, continuation.chi_square / 2
        step_count, work = continuation.step_count, continuation.work
        return CollocationSolution(self, problem, iterate, converged, objective, step_count, work, autocorrelations)

    def finalize(self, solution: Solution, deadline: Deadline) -> Solution:
        for _ in range(_MAX_REFINEMENT_COUNT):
            solution = refit(solution, deadline, tolerance=5e-4, max_step_count=30)
            refined = solution.refine_discretization()
            if refined is solution or deadline.expired or not solution.converged:
                break
            solution = refined
        return solution


def _has_guesses(problem: EstimationProblem) -> bool:
    return any(item.guess is not None and not item.of_reporting for item in problem.model.parameters.values())


def _start_from_data(
    values: np.ndarray,
    magnitudes: np.ndarray,
    is_fast: bool,
    problem: CollocationProblem,
    noise: Noise,
    continuation: Continuation,
) -> Iterate:
    return continuation.fit_from_data(build_initial_iterate(problem, values, magnitudes, noise, is_fast=is_fast))


def _start_from_simulation(
    values: np.ndarray,
    magnitudes: np.ndarray,
    is_fast: bool,
    problem: CollocationProblem,
    noise: Noise,
    continuation: Continuation,
) -> Iterate:
    """The constants are tried as they are, with no loose stage in which they could drift away."""
    iterate = build_initial_iterate(problem, values, magnitudes, noise, is_fast=is_fast)
    simulated = with_simulated_states(iterate)
    return continuation.fit_from_data(iterate) if simulated is None else continuation.fit_from_simulation(simulated)


def _start_without_curves(problem: CollocationProblem, noise: Noise, continuation: Continuation) -> Iterate:
    return continuation.fit_from_data(
        build_initial_iterate(problem, *choose_initial_parameters(problem, None), noise, has_curves=False)
    )


def _start_at_frequency(
    iterate: Iterate, frequency: float, _: CollocationProblem, __: Noise, continuation: Continuation
) -> Iterate:
    return start_at_frequency(iterate, frequency, continuation)


def _build_warm_iterate(
    problem: EstimationProblem, guess: InitialGuess, previous: CollocationSolution, fixed_values: Mapping[str, float]
) -> Iterate:
    iterate, hyperparameters = previous.iterate, guess.hyperparameters
    if problem.model is not previous.problem.model:
        iterate = _convert_iterate(previous, compile_problem(problem), guess)
    elif problem is not previous.problem:  # only the data differ, so any ramps stay
        compiled = compile_problem(problem)
        compiled.right_hand_side = iterate.problem.right_hand_side
        iterate = iterate.with_problem(compiled)
    priors = index_priors(iterate, hyperparameters.curve_priors)
    if priors.keys() != iterate.priors.keys():
        has_new_curve = not priors.keys() <= iterate.priors.keys()
        iterate = with_held_constants(iterate.with_curves(priors)) if has_new_curve else iterate.with_curves(priors)
    vector, names = iterate.vector.copy(), problem.parameters.names
    for name, value in {**guess.values, **fixed_values}.items():
        iterate.layout.get_parameters(vector)[names.index(name)] = value
    return replace(
        iterate,
        vector=vector,
        noise=hyperparameters.noise,
        priors={index: priors[index].with_basis(iterate.layout.mesh.cells) for index in iterate.layout.curves},
        tempering=hyperparameters.tempering,
        fixed_indices=tuple(map(names.index, fixed_values)),
    )


def _convert_iterate(previous: CollocationSolution, problem: CollocationProblem, guess: InitialGuess) -> Iterate:
    """Return the same states and mesh for another model. A curve that is new to it starts at zero."""
    old, old_problem = previous.iterate, previous.iterate.problem
    edges, cells = old.layout.mesh.edges, old.layout.mesh.cells
    if (problem.time_offsets != old_problem.time_offsets).any():
        # The edges at doses and breakpoints must land on them to the last bit.
        triples = zip(edges, old_problem.runs, problem.runs, strict=True)
        edges = tuple(np.interp(run_edges, before.breaks, after.breaks) for run_edges, before, after in triples)
        cells = SplineBasis(problem.start, problem.end, 1)
    priors = {problem.names.index(name): prior for name, prior in guess.hyperparameters.curve_priors.items()}
    clips, coefficients = dict.fromkeys(priors, SoftClip()), np.zeros((cells.coefficient_count, len(priors)))
    for column, index in enumerate(priors):
        if problem.names[index] in previous.hyperparameters.curve_priors:
            spline = previous.get_spline(problem.names[index])
            clips[index], coefficients[:, column] = spline.clip, spline.coefficients
    values = get_values(previous) | dict(guess.values)
    parameters = np.array([values[name] for name in problem.parameters.names])
    magnitudes = np.maximum(np.abs(parameters[problem.index_by_run[0]]), problem.parameter_magnitudes)
    magnitudes = np.array(
        [previous.parameter_magnitudes.get(name, value) for name, value in zip(problem.names, magnitudes, strict=True)]
    )
    if problem.step_functions:
        problem = problem.with_ramps(RAMP_WIDTHS[-1])
    return replace(
        old,
        layout=Layout(Mesh(problem, edges, cells), clips),
        vector=np.r_[old.nodes.ravel(), coefficients.ravel(), parameters],
        priors=priors,
        held_constants={},
        parameter_magnitudes=magnitudes,
        scales_by_growth=True,
    )
