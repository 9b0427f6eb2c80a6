"""Damped Gauss-Newton with a backtracking line search.

A problem linearises its residuals r about a point and proposes the step that minimises
|r + J step|² + damping |D step|², by whichever solver suits the structure of J. This driver shortens a step
that gives no sufficient decrease and then raises the damping. It lowers the damping while the linear model is accurate.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

# The line search's step lengths. Evaluating one costs far less than a new linearisation.
_STEP_FRACTIONS = (1.0, 0.5, 0.2, 0.05, 0.01, 0.001)
_MIN_DAMPING = 1e-4  # smaller values have a negligible effect on the step


@dataclass(frozen=True)
class ProposedStep:
    step: np.ndarray
    cost: float  # at the current point
    predicted_reduction: float  # in cost, by the linear model
    compute_cost: Callable[[np.ndarray], float]
    log_scaled_indices: np.ndarray | None = None  # indices of the variables that are updated on a log scale

    def apply_step(self, point: np.ndarray, fraction: float) -> np.ndarray:
        """Return `point` advanced by `fraction` of the step."""
        new_point = point + fraction * self.step
        if (indices := self.log_scaled_indices) is not None:
            new_point[indices] = point[indices] * np.exp(
                np.clip(fraction * self.step[indices] / point[indices], -30, 30)
            )
        return new_point


@dataclass(frozen=True)
class OptimizationResult:
    """The result of a minimisation, after `step_count` iterations."""

    point: np.ndarray
    cost: float
    converged: bool
    step_count: int


def minimize_gauss_newton(
    propose_step: Callable[[np.ndarray, float], ProposedStep],
    initial_guess: np.ndarray,
    *,
    absolute_tolerance: float = 0.0,
    relative_tolerance: float = 1e-10,
    max_steps: int = 50,
    damping: float = 0.0,
    should_stop: Callable[[], bool] = bool,
) -> OptimizationResult:
    """Iterate `propose_step(point, damping)` until an undamped step's predicted reduction is within the tolerance.

    The tolerance is `absolute_tolerance` + `relative_tolerance` * cost. The iteration also stops, unconverged, after
    `max_steps` steps, after three rejected steps, or once `should_stop()` is true.
    """
    point, cost, rejection_count = initial_guess, np.inf, 0
    for step_count in range(1, max_steps + 1):
        proposal = propose_step(point, damping)
        cost = proposal.cost
        if not np.isfinite(cost + proposal.predicted_reduction):
            return OptimizationResult(point, np.inf, False, step_count)
        tolerance = absolute_tolerance + relative_tolerance * cost
        for fraction in _STEP_FRACTIONS:
            trial_point = proposal.apply_step(point, fraction)
            trial_cost = proposal.compute_cost(trial_point)
            if (
                trial_cost < cost - 0.01 * fraction * proposal.predicted_reduction
                or proposal.predicted_reduction <= tolerance
            ):
                break
        else:
            fraction = 0.0
        actual_reduction = cost - trial_cost
        if fraction and actual_reduction >= -tolerance:
            point, cost = trial_point, trial_cost
        if should_stop():
            break
        if proposal.predicted_reduction <= tolerance:
            if damping <= _MIN_DAMPING or rejection_count:
                return OptimizationResult(point, cost, True, step_count)
            damping = 0.0
        elif fraction < 1:
            damping = max(damping, _MIN_DAMPING) * (10 if fraction > 0.1 else 100)
            rejection_count = 0 if fraction else rejection_count + 1
            if rejection_count == 3:
                break
        elif actual_reduction > 0.4 * proposal.predicted_reduction:
            damping = damping / 10 if damping > _MIN_DAMPING else 0.0
            rejection_count = 0
    return OptimizationResult(point, cost, False, step_count)


def solve_least_squares(
    compute_residuals: Callable[[np.ndarray], np.ndarray],
    compute_jacobian: Callable[[np.ndarray], np.ndarray],
    initial_guess: np.ndarray,
    *,
    absolute_tolerance: float = 0.0,
    relative_tolerance: float = 1e-10,
    max_steps: int = 50,
) -> OptimizationResult:
    """Minimise a small dense sum of squares. A step to a point where the residuals are undefined is shortened."""

    def compute_cost(point: np.ndarray) -> float:
        return float(np.sum(compute_residuals(point) ** 2))

    def propose_step(point: np.ndarray, damping: float) -> ProposedStep:
        residuals, jacobian = compute_residuals(point), compute_jacobian(point)
        column_norms = np.linalg.norm(jacobian, axis=0) + 1e-300
        cost = float(residuals @ residuals)
        if not np.isfinite(cost + column_norms.sum()):
            return ProposedStep(np.zeros_like(point), np.inf, 0.0, compute_cost)
        damped_jacobian = np.vstack([jacobian / column_norms, 1e-2 * np.sqrt(damping) * np.eye(len(point))])
        step = np.linalg.lstsq(damped_jacobian, np.r_[-residuals, np.zeros(len(point))], rcond=1e-13)[0] / column_norms
        return ProposedStep(step, cost, cost - float(np.sum((residuals + jacobian @ step) ** 2)), compute_cost)

    with np.errstate(all="ignore"):
        return minimize_gauss_newton(
            propose_step,
            np.asarray(initial_guess, float),
            absolute_tolerance=absolute_tolerance,
            relative_tolerance=relative_tolerance,
            max_steps=max_steps,
        )
