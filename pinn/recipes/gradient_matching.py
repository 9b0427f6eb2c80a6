"""Gradient matching: solve the equations for the parameters, given the state network's values and time derivatives."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pinn.solvers.collocation.mesh import Points
from pinn.solvers.collocation.problem import CollocationProblem

_MAX_ITERATIONS = 30  # one is enough where the equations are linear in the parameters, which is the usual case
_RANK_TOLERANCE = 1e-9  # relative to the largest singular value: about the square root of machine precision


def solve_for_parameters(
    problem: CollocationProblem,
    points: Points,
    run_indices: np.ndarray,
    states: np.ndarray,
    derivatives: np.ndarray,
    values: np.ndarray,
    *,
    curves: Sequence[int],
    constants: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Minimise the ODE residual over the parameters by Gauss-Newton iteration.

    Args:
        run_indices: (points,), the run of each point.
        states: (points, states).
        derivatives: (points, states), the time derivatives of `states`.
        values: (points, parameters), the initial guess.
        curves: the indices of the parameters that are free at every point.
        constants: whether to estimate the other parameters, which the points share. If false, they keep `values`.

    Returns:
        The values, and whether the equations identify each of `curves` at each point; both (points, parameters).
    """
    state_count, scales = states.shape[1], problem.parameter_magnitudes
    is_varying = np.isin(np.arange(len(scales)), curves)
    free_constants = np.flatnonzero(~is_varying[problem.symbol_index] & constants)
    # (points, parameters, free constants): 1 where the constant is the parameter's value at the point.
    selection = 1.0 * (problem.index_by_run[run_indices][:, :, None] == free_constants)
    for _ in range(_MAX_ITERATIONS):
        arguments = [points.model_times, *states.T, *values.T, *points.inputs]
        residuals = (derivatives - problem.right_hand_side.evaluate(arguments)) / problem.state_magnitudes
        residuals = np.nan_to_num(residuals[..., None], posinf=0, neginf=0)
        jacobian = (
            problem.right_hand_side.evaluate_jacobian(arguments)[:, :, state_count:]
            * scales
            / problem.state_magnitudes[:, None]
        )
        curve_jacobian, constant_jacobian = jacobian * is_varying, jacobian @ selection

        # Eliminate the curves at each point, solve for the constants, and back-substitute.
        pseudoinverse = np.linalg.pinv(curve_jacobian, rcond=_RANK_TOLERANCE)
        projector = np.eye(state_count) - curve_jacobian @ pseudoinverse
        design = (projector @ constant_jacobian).reshape(residuals.size, len(free_constants))
        # The ridge fixes a constant that is confounded with the curves, whose column is then only rounding error.
        ridge = _RANK_TOLERANCE * np.sum(constant_jacobian**2, axis=(0, 1)) + 1e-300
        normal_matrix = design.T @ design + np.diag(ridge)
        constant_step = np.linalg.solve(normal_matrix, design.T @ (projector @ residuals).ravel())
        curve_step = (pseudoinverse @ (residuals - constant_jacobian @ constant_step[:, None]))[..., 0]
        step = curve_step + selection @ constant_step

        values = (values + step * scales).clip(problem.minimum, problem.maximum)
        if np.abs(step).max(initial=0.0) < _RANK_TOLERANCE:
            break
    is_identified = np.einsum("pij,pji->pi", pseudoinverse, curve_jacobian) > 1 - 1e-6
    return values, is_identified
