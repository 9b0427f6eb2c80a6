"""Fits of candidate equations in space, for a search that compares many of them on one table."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from dynamics.models.problem import Problem
from dynamics.runtime.deadline import Deadline
from pinn.estimation.errors import REFIT_ERRORS
from pinn.estimation.interfaces import Hyperparameters, InitialGuess, Solution
from pinn.estimation.problem import EstimationProblem
from pinn.estimation.refits import replace_hyperparameters
from pinn.solvers.shooting.solution import ShootingSolution
from pinn.solvers.shooting.solver import ShootingSolver
from pinn.stages import StatisticalSteps, fit_curves_and_noise
from pinn.time_varying.curve_fitting import Conclusion, finalize_fit


def fit_candidate(
    problem: Problem, values: Mapping[str, float], deadline: Deadline, warm_start: Solution | None = None
) -> Solution | None:
    """Return the optimum from `values` and from what `warm_start` shares with `problem`, or None if that fails."""
    lowered = EstimationProblem(problem)
    hyperparameters = Hyperparameters(lowered.observations.build_initial_noise())
    if warm_start is not None:
        priors = {
            name: prior
            for name, prior in warm_start.hyperparameters.curve_priors.items()
            if name in problem.model.varying
        }
        hyperparameters = Hyperparameters(
            warm_start.hyperparameters.noise, priors, warm_start.hyperparameters.tempering
        )
    guess = InitialGuess(hyperparameters, values, warm_start)
    return ShootingSolver().minimize(lowered, guess, tolerance=5e-4, max_step_count=100, deadline=deadline)


def fit_candidate_curves(solution: Solution, deadline: Deadline) -> Solution:
    """Return the fit in which the declared curves that need to vary do so."""
    with suppress(*REFIT_ERRORS):
        return StatisticalSteps(deadline).fit_curves(solution)
    return solution


def finalize_candidate(with_gain: Solution, deadline: Deadline) -> Conclusion:
    """Return a candidate that was fitted with nudging as `fit` would conclude it."""
    released = ShootingSolver().release_nudging(with_gain, StatisticalSteps(deadline), deadline)
    return finalize_fit(fit_curves_and_noise(released, deadline), deadline)


def linearize_candidate(
    solution: Solution, problem: Problem, values: Mapping[str, float]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the whitened residuals of `problem` at `solution` with `values`, their derivatives by those constants, and
    their derivatives by everything else that is fitted. The last two have a column for each."""
    extended = replace_hyperparameters(solution, problem=EstimationProblem(problem), values=values)
    assert isinstance(extended, ShootingSolution)
    return extended.linearize_constants(list(values))
