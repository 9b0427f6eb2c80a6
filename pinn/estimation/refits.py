"""Operations on a solution of any solver, which both the solvers' stages and inference use."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from dynamics.observation.diagnostics import (
    ResidualDiagnostics,
    classify_adequacy,
    compute_autocorrelation_inflation,
    compute_residual_diagnostics,
)
from dynamics.runtime.deadline import Deadline
from pinn.estimation.confounding import find_confounded_parameters
from pinn.estimation.errors import RefitError
from pinn.estimation.interfaces import LocalOptimum, Solution
from pinn.estimation.problem import EstimationProblem

GRID_RELATIVE_ERROR = 5e-5  # enough even for data without noise


def refit(
    solution: Solution,
    deadline: Deadline | None = None,
    *,
    problem: EstimationProblem | None = None,
    values: Mapping[str, float] | None = None,
    fixed_values: Mapping[str, float] | None = None,
    tolerance: float = 0.5,
    max_step_count: int = 12,
    **hyperparameters: Any,
) -> Solution:
    """Minimise from `solution`, with other `values` or `hyperparameters`, or on another `problem`."""
    guess = replace(solution.to_initial_guess().with_hyperparameters(**hyperparameters), values=values or {})
    result = solution.solver.minimize(
        problem or solution.problem,
        guess,
        fixed_values=fixed_values,
        tolerance=tolerance,
        max_step_count=max_step_count,
        deadline=deadline,
    )
    if result is None:
        raise RefitError(f"The equations of {solution.problem.model.source} blow up near their best fit. Give bounds.")
    return result


def replace_hyperparameters(solution: Solution, **changes: Any) -> Solution:
    """Return the same point under the `changes` that `refit` takes."""
    return refit(solution, max_step_count=0, **changes)


def get_values(solution: Solution) -> dict[str, float]:
    return dict(zip(solution.problem.parameters.names, solution.parameters.tolist(), strict=True))


def build_optimum(solution: Solution, is_independent: bool = True) -> LocalOptimum:
    return LocalOptimum(solution, solution.cost, get_values(solution), solution.converged, is_independent)


def find_diverged_parameters(solution: Solution) -> list[str]:
    """Return the constants that have gone toward zero or infinity and still shape the prediction."""
    space, values = solution.problem.parameters, solution.parameters
    is_constant = space.has_role("model") & ~np.isin(space.names, list(solution.hyperparameters.curve_priors))
    is_at_limit = solution.find_parameters_at_limits() & is_constant
    is_far = space.is_far_from_magnitude(values) & is_constant
    if not (is_at_limit | is_far).any():
        return []
    is_far &= np.sqrt(solution.linearize().build_posterior().compute_covariance().diagonal()) > np.abs(values)
    has_effect = solution.compute_relative_effects() > 1
    return [space.names[index] for index in np.flatnonzero((is_at_limit | is_far) & has_effect)]


def is_within_noise(solution: Solution) -> bool:
    return classify_adequacy(compute_solution_diagnostics(solution))[0] == "within-noise"


def is_at_grid_accuracy(solution: Solution) -> bool:
    """Return whether the residuals are as small as the errors of a fixed grid, and so are no noise."""
    observations = solution.problem.observations
    data, predicted = observations.data[observations.is_measured], solution.predicted[observations.is_measured]
    return bool(np.linalg.norm(predicted - data) < 2 * GRID_RELATIVE_ERROR * np.linalg.norm(data - data.mean()))


def compute_solution_diagnostics(solution: Solution, predicted: np.ndarray | None = None) -> list[ResidualDiagnostics]:
    """Return the residual diagnostics of `predicted`, by default the solution's own prediction."""
    problem = solution.problem
    # In space, a pattern may also run along the time at one position.
    row_orders = [np.argsort(groups, kind="stable") for groups in list_spatial_groups(problem)[1:]]
    return compute_residual_diagnostics(
        problem.observations,
        solution.predicted if predicted is None else predicted,
        solution.hyperparameters.noise,
        problem.free_parameter_count,
        solution.has_given_sd,
        row_orders,
    )


def compute_residual_inflation(solution: Solution) -> float:
    """Return the factor on standard errors for the autocorrelation that its tempering does not already allow for."""
    inflation = compute_autocorrelation_inflation(solution.problem.observations, compute_solution_diagnostics(solution))
    return max(inflation / solution.hyperparameters.max_tempering, 1.0)


def list_spatial_groups(problem: EstimationProblem) -> list[np.ndarray]:
    """In space, return a label for each row's profile, and one for its position in its run. Otherwise nothing."""
    table, column = problem.fitted.table, problem.model.space_column
    axes = (table.times, table.column(column)) if column else ()
    return [np.unique(table.run_index + 1j * axis, return_inverse=True)[1] for axis in axes]


def find_links(solution: Solution) -> dict[str, set[str]]:
    """Return `find_confounded_parameters` for the solution's free curves."""
    curves = solution.hyperparameters.curve_priors
    if not curves:
        return {name: set() for name in solution.problem.model.parameters}
    magnitudes = np.array(list(solution.parameter_magnitudes.values()))
    return find_confounded_parameters(solution.problem, solution.sample_arguments, magnitudes, curves)
