"""Halve the steps in time, or the cells in space, until the constants stop moving."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dynamics.forms.fixed_step import FINITE_DIFFERENCE_STEP, FixedStepIntegrator
from dynamics.models.problem import Problem
from dynamics.runtime.deadline import Deadline
from pinn.estimation.discretization import get_equation_class, replace_equation_class
from pinn.estimation.refits import GRID_RELATIVE_ERROR, compute_residual_inflation
from pinn.solvers.shooting.compilation import CompiledProblem
from pinn.solvers.shooting.linear_model import DensePosterior
from pinn.solvers.shooting.objective import Objective, ValueTerms
from pinn.solvers.shooting.solution import ShootingSolution
from pinn.solvers.shooting.stages import try_refit

_MAX_ERROR_FRACTION = 0.3  # of a standard error, and of the noise
_COARSE_RELATIVE_ERROR = 0.03  # good enough for the early stages
_NOISE_DRAW_COUNT = 24
_MAX_RUN_WORK = 4e6  # with its derivatives: steps, or a third of the cells times the steps


def _refine_grid_once(problem: Problem, in_space: bool) -> Problem:
    equation_class = get_equation_class(problem)
    if (space := equation_class.space) is None:
        return replace_equation_class(problem, halvings=equation_class.halvings + 1)
    if in_space:
        return replace_equation_class(problem, space=replace(space, cells=2 * space.cells))
    return replace_equation_class(problem, step=equation_class.step / 2)


def _get_integrator(solution: ShootingSolution) -> FixedStepIntegrator:
    integrator = solution.function.compiled.integrator
    assert isinstance(integrator, FixedStepIntegrator)
    return integrator


def _compute_shift(solution: ShootingSolution, posterior: DensePosterior, new: ValueTerms) -> np.ndarray:
    """Return how `new` predictions would move the coordinates, by a Gauss-Newton step with the present derivatives."""
    trajectory, expand = solution.trajectory, solution.function.compiled.expand_columns
    old, new = (trajectory.conditional.apply_weights(terms) for terms in (trajectory.point.terms, new))
    gradient_change = (new.residuals - old.residuals) @ expand(old.jacobian)
    gradient_change += (new.by_log_scale - old.by_log_scale) @ expand(old.log_scale_jacobian)
    return np.asarray(posterior.root @ (gradient_change @ posterior.root))


def compute_nudging_shifts(solution: ShootingSolution) -> list[np.ndarray]:
    """The noise of the measurements that nudge is in the predictions too, and an unstable model amplifies it.

    The result holds a shift of the coordinates for each draw of that noise. Together they have its covariance.
    """
    trajectory, integrator, rng = solution.trajectory, _get_integrator(solution), np.random.default_rng(0)
    (values, derivatives), data = trajectory.run_values, solution.problem.observations.data
    posterior, residuals, shifts = solution.linearize(for_errors=True).build_posterior(), solution.predicted - data, []
    for _ in range(_NOISE_DRAW_COUNT):
        perturbed = data + FINITE_DIFFERENCE_STEP * residuals * rng.normal(size=data.shape)
        runs = zip(integrator.run_integrators, values, integrator.runs, strict=True)
        paths = np.concatenate([march(run_values, perturbed[run.rows]) for march, run_values, run in runs])[:, :, None]
        shift = _compute_shift(solution, posterior, trajectory.conditional.compute_terms(values, derivatives, paths))
        shifts.append(shift / (FINITE_DIFFERENCE_STEP * _NOISE_DRAW_COUNT**0.5))
    return shifts


def _estimate_grid_error(solution: ShootingSolution, in_space: bool, is_coarse: bool) -> tuple[np.ndarray, float]:
    """Return how a finer grid would move the coordinates, and its effect on them or the predictions over the limit."""
    problem, trajectory, space = solution.problem, solution.trajectory, solution.function.space
    finer_problem = problem.with_model(_refine_grid_once(problem.source, in_space).model)
    finer_problem.magnitudes = problem.magnitudes
    finer = Objective(
        CompiledProblem(finer_problem, trajectory.compiled.bases, {}), trajectory.conditional.hyperparameters, True
    )
    (values, derivatives), old = trajectory.run_values, trajectory.point.terms
    new = finer.compute_terms(values, derivatives, finer.compiled.integrator.integrate(values, None, 0.0))
    posterior = solution.linearize(for_errors=True).build_posterior()
    shift, is_reported = _compute_shift(solution, posterior, new), space.has_role("model")
    user_values, derivatives = space.to_user_units(solution.coordinates)
    distances, errors = np.abs(shift)[is_reported], np.linalg.norm(posterior.root, axis=1)[is_reported]
    relative_shifts = distances * (derivatives / np.maximum(np.abs(user_values), 1e-300))[is_reported]
    change_over_noise = np.sqrt(np.mean((new.residuals - old.residuals) ** 2))
    relative_change = np.linalg.norm(new.predicted - old.predicted) / np.linalg.norm(
        old.predicted - old.predicted.mean()
    )
    max_fraction, max_relative = (
        (1.0, _COARSE_RELATIVE_ERROR) if is_coarse else (_MAX_ERROR_FRACTION, GRID_RELATIVE_ERROR)
    )
    fractions = np.r_[distances / errors / compute_residual_inflation(solution), change_over_noise]
    ratio = np.fmin(fractions / max_fraction, np.r_[relative_shifts, relative_change] / max_relative).max()
    return np.nan_to_num(shift, posinf=0.0, neginf=0.0), float(np.nan_to_num(ratio, nan=np.inf))


def refine_grid(solution: ShootingSolution, deadline: Deadline, is_coarse: bool = False) -> ShootingSolution:
    """Return the solution on a grid that is fine enough, with its `numerical_shifts` and `grid_error_ratio`."""
    while True:
        integrator, source = _get_integrator(solution), solution.problem.source
        axes = (False, True) if integrator.in_space else (False,)
        shifts, ratios = zip(*(_estimate_grid_error(solution, in_space, is_coarse) for in_space in axes), strict=True)
        solution = replace(
            solution, point=solution.trajectory.point, numerical_shifts=shifts, grid_error_ratio=max(ratios)
        )
        row_count = max(len(rows.times) for rows in integrator.run_rows)
        work = max(run.work for run in integrator.run_integrators)
        is_at_limit = work > max(_MAX_RUN_WORK / max(integrator.direction_count, 10), 8 * row_count)
        if max(ratios) < 1 or is_at_limit or deadline.expired:
            return solution
        for in_space, ratio in zip(axes, ratios, strict=True):
            if ratio >= max(1, max(ratios) / 4):
                source = _refine_grid_once(source, in_space)
        finer = try_refit(solution, solution.problem.with_model(source.model), deadline)
        # A finer grid is far worse only under chaos, or for an equation that is ill-posed, as backward diffusion is.
        if finer is None or finer.objective > solution.objective + len(solution.function.compiled.data) / 2:
            return replace(solution, grid_error_ratio=np.inf)
        if is_coarse and finer.objective > solution.objective:  # it would only resolve the noise that nudges
            return solution
        solution = finer
