"""Fits under each plausible kind of noise, where the model file leaves it open."""

from __future__ import annotations

from contextlib import suppress
from operator import itemgetter

import numpy as np

from dynamics.observation.selection import SWITCH_PENALTY, get_fitted_penalty
from dynamics.runtime.deadline import Deadline
from pinn.estimation.errors import REFIT_ERRORS
from pinn.estimation.interfaces import InitialGuess, Solution, Solver
from pinn.estimation.problem import EstimationProblem
from pinn.estimation.refits import compute_residual_inflation, is_at_grid_accuracy, refit
from pinn.search.hyperparameters import estimate_hyperparameters

_MAX_INFLATION = 3.0  # from autocorrelated residuals; beyond it, a noise would be selected to excuse the lack of fit


def fit_from_guess(
    solver: Solver, problem: EstimationProblem, guess: InitialGuess, deadline: Deadline
) -> Solution | None:
    """Return the optimum from `guess` with its own hyperparameters, or None if the equations blow up."""
    with suppress(*REFIT_ERRORS):
        if solution := solver.minimize(problem, guess, deadline=deadline):
            solution = estimate_hyperparameters(solution, deadline)
            return solution if np.isfinite(solution.cost) else None
    return None


def fit_alternative_noises(solution: Solution, guess: InitialGuess, deadline: Deadline) -> list[Solution]:
    """Return fits from `guess`, which led to `solution`, that begin under a noise that grows with the value."""
    problem = solution.problem
    noises = problem.observations.generate_alternative_noises(
        solution.predicted, solution.hyperparameters.noise, guess.hyperparameters.noise
    )
    fits = (
        fit_from_guess(solution.solver, problem, guess.with_hyperparameters(noise=noise), deadline) for noise in noises
    )
    return [fit for fit in fits if fit is not None]


def select_by_evidence(solutions: list[Solution]) -> Solution:
    """Under different noises, fits determine their constants more or less finely, and that has its penalty."""

    def compute_deviance(solution: Solution) -> float:
        penalty = sum(map(get_fitted_penalty, solution.hyperparameters.noise))
        return 2 * solution.cost + penalty + solution.linearize().build_posterior().compute_constants_log_determinant()

    return min(solutions, key=compute_deviance) if len(solutions) > 1 else solutions[0]


def select_noise(solution: Solution, deadline: Deadline) -> Solution:
    """Return the best fit near `solution` over the kinds of noise. It is `solution` itself if nothing changes."""
    if solution.problem.fits_noise_jointly:
        return _select_joint_noise(solution, deadline)
    solution = estimate_hyperparameters(solution, deadline)
    return select_by_evidence([solution, *fit_alternative_noises(solution, solution.to_initial_guess(), deadline)])


def _select_joint_noise(solution: Solution, deadline: Deadline) -> Solution:
    """Such a fit is costly, so another kind is tried only if the residuals suggest it."""
    observations = solution.problem.observations
    if solution.problem.equation_class and (
        is_at_grid_accuracy(solution) or compute_residual_inflation(solution) > _MAX_INFLATION
    ):
        return solution
    for index, series in enumerate(observations.series):
        noise = list(solution.hyperparameters.noise)
        if not series.noise.is_selectable or noise[index].kind != series.noise.distribution.name or deadline.expired:
            continue
        fits = []
        for candidate in observations.propose_series_noises(index, solution.predicted, noise[index]):
            noise[index] = candidate
            with suppress(*REFIT_ERRORS):
                other = refit(solution, deadline, noise=tuple(noise), tolerance=5e-4, max_step_count=100)
                if other.cost < solution.cost - SWITCH_PENALTY / 2:
                    fits.append((2 * other.cost + get_fitted_penalty(candidate), other))
        if fits:
            solution = min(fits, key=itemgetter(0))[1]
    return solution
