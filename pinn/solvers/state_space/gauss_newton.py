"""Gauss-Newton on the parameters of a right-hand side, with the states integrated out by the filter.

A cost is a negative log-likelihood in nats, less log(2π) / 2 for each measurement.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Generic

import numpy as np

from pinn.estimation.right_hand_side import RightHandSideT
from pinn.solvers.state_space.mesh import MeshT, Trajectory
from pinn.solvers.state_space.process_noise import FilterNoise
from pinn.solvers.state_space.steps import LinearizedSteps

_TOLERANCE = 0.05  # nats
_UNIDENTIFIED_VARIANCE = 1e100  # of a free parameter that has no effect
_MAX_NOISE_UPDATE_COUNT = 12


@dataclass(frozen=True, eq=False)
class FilterFit(Generic[RightHandSideT, MeshT]):
    right_hand_side: RightHandSideT
    trajectory: Trajectory[MeshT]
    noise: FilterNoise
    cost: float
    covariance: np.ndarray  # of the parameters' coordinates, with the noise scaled to match the innovations
    innovations: np.ndarray  # (nodes, n), standardised; zero for a blank


class InnovationRegression:
    """The linear least-squares problem that one linearisation and one noise model give.

    All variances are scaled by the maximum-likelihood `variance_factor`, which is at least `min_variance_factor`.
    `initial_cost` is before the Gauss-Newton `step`, and `cost` after it. If `cost` is infinite, nothing else is set.
    """

    def __init__(self, steps: LinearizedSteps[MeshT], noise: FilterNoise, min_variance_factor: float = 1.0):
        self.right_hand_side, self.kalman_filter = steps.right_hand_side, steps.build_filter(noise)
        columns = self.kalman_filter.whiten(steps.increments.copy())
        self.jacobian, self.initial_innovations = jacobian, initial = columns[:, :-1], columns[:, -1]
        gram = jacobian.T @ jacobian
        has_no_effect = gram.diagonal() == 0
        self._norms = np.sqrt(gram.diagonal()) + has_no_effect
        self._scaled_gram = gram / np.outer(self._norms, self._norms) + np.diag(1e-14 + has_no_effect)
        self.cost = math.inf
        if not np.isfinite(self._scaled_gram.sum() + initial.sum()):
            return
        self.inverse_gram = np.linalg.inv(self._scaled_gram) / np.outer(self._norms, self._norms)
        if has_no_effect.any():
            is_fixed = self.right_hand_side.is_fixed[has_no_effect]
            self.inverse_gram[has_no_effect, has_no_effect] = np.where(is_fixed, 0.0, _UNIDENTIFIED_VARIANCE)
        self.step = -self.inverse_gram @ (initial @ jacobian)
        # One iterative refinement regains the digits that the normal equations lose.
        self.step -= self.inverse_gram @ ((initial + jacobian @ self.step) @ jacobian)
        self.innovations = initial + jacobian @ self.step
        self._min_variance_factor = min_variance_factor
        self.half_log_determinant = self.kalman_filter.half_log_determinant
        self.variance_factor = max(float(np.mean(self.innovations**2)), min_variance_factor)
        self.cost, self.initial_cost = self.compute_cost(self.innovations), self.compute_cost(initial)

    def compute_cost(self, innovations: np.ndarray) -> float:
        """Return the cost of `innovations` at their own maximum-likelihood variance factor."""
        sum_of_squares, count = float(innovations @ innovations), len(innovations)
        factor = np.maximum(sum_of_squares / count, self._min_variance_factor)
        return float(0.5 * (sum_of_squares / factor + count * np.log(factor)) + self.half_log_determinant)

    def compute_trusted_step(self) -> np.ndarray:
        """Return `step`, shortened to the nonlinear parameters' trust region, with the best linear ones for that."""
        linear_count = self.right_hand_side.linear_parameter_count
        overshoot_ratio = self.right_hand_side.compute_overshoot_ratio(self.step[linear_count:])
        if overshoot_ratio <= 1:
            return self.step
        removed = (self.step * self._norms)[linear_count:] * (1 - 1 / overshoot_ratio)
        linear_rows = self._scaled_gram[:linear_count]
        compensation = np.linalg.solve(linear_rows[:, :linear_count], linear_rows[:, linear_count:] @ removed)
        return np.asarray(self.step + np.r_[compensation, -removed] / self._norms)


def fit_right_hand_side(
    right_hand_side: RightHandSideT,
    trajectory: Trajectory[MeshT],
    noise: FilterNoise,
    *,
    estimates_noise: bool = False,
    max_cost: float = math.inf,
    max_step_count: int = 14,
    tolerance: float = _TOLERANCE,
) -> FilterFit[RightHandSideT, MeshT] | None:
    """Return the best iterate after the first, or None if there is no finite one.

    It stops early once the cost is predicted to stay above `max_cost`. The levels of `noise` are estimated if
    `estimates_noise`, and otherwise only scaled by one common factor.
    """
    steps = LinearizedSteps(right_hand_side, trajectory)
    best: FilterFit[RightHandSideT, MeshT] | None = None
    predicted_cost, predicted_reduction, step_length = math.inf, math.inf, 1.0
    for iteration in range(max_step_count):
        if not steps.is_finite:
            break
        regression = InnovationRegression(steps, noise, 1.0 if estimates_noise else noise.min_variance_factor)
        if not math.isfinite(regression.cost):
            break
        # A linear model's cost is trusted only as far as the previous linear model predicted it.
        prediction_error = abs(regression.initial_cost - predicted_cost)
        has_overshot = iteration > 1 and regression.initial_cost > predicted_cost + max(1.0, 1.5 * predicted_reduction)
        if estimates_noise:
            noise = _estimate_noise_levels(steps, noise)
            regression = InnovationRegression(steps, noise)
        step = regression.compute_trusted_step()
        innovations = regression.jacobian @ step + regression.initial_innovations
        predicted_cost = regression.compute_cost(innovations)
        predicted_reduction = regression.initial_cost - predicted_cost
        change = np.array([step[indices] @ derivatives for indices, derivatives in steps.parameter_jacobian])
        smoothed = steps.smooth_trajectory(regression.kalman_filter, noise, change, innovations)
        cost = regression.initial_cost + prediction_error
        if iteration and (best is None or cost < best.cost):
            covariance = regression.inverse_gram * regression.variance_factor
            standardized = regression.kalman_filter.expand_to_mesh(innovations) / math.sqrt(regression.variance_factor)
            best = FilterFit(right_hand_side, smoothed, noise, cost, covariance, standardized)
        if prediction_error + predicted_reduction < tolerance:
            break
        if iteration and regression.cost - prediction_error > max_cost:
            break
        step_length = step_length / 2 if has_overshot else min(1.0, 1.5 * step_length)
        origin, trajectory, values = right_hand_side, steps.trajectory, steps.linearization.values
        for fraction in step_length * np.array([1.0, 0.3, 0.05]):
            right_hand_side = origin.apply_step(fraction * step, trajectory.points, values + fraction * change)
            steps = LinearizedSteps(right_hand_side, trajectory.move_toward(smoothed, fraction))
            if steps.is_finite:
                break
        predicted_cost += (1 - fraction) ** 2 * predicted_reduction
    return best


def _estimate_noise_levels(steps: LinearizedSteps[MeshT], noise: FilterNoise) -> FilterNoise:
    """Return `noise` after Fellner-Schall updates, which scale a level by its squared gradients over their expectation.

    The arrays over levels have a row for each component of the measurement noise, and last one for the process noise.
    """
    profiles = np.concatenate([noise.components.profiles, noise.process_profile[None]])
    component_count, _, n = noise.components.profiles.shape

    def sum_by_level(at_measurements: np.ndarray, at_stages: np.ndarray) -> np.ndarray:
        at_steps = (at_stages * steps.trajectory.mesh.white_noise_variances).reshape(-1, 3, n).sum(axis=1)
        return np.asarray(np.einsum("ckn,ckn->cn", profiles, [at_measurements] * component_count + [at_steps]))

    best, best_cost = noise, math.inf
    acceleration, previous_update = np.ones((len(profiles), n)), np.zeros((len(profiles), n))
    for _ in range(_MAX_NOISE_UPDATE_COUNT):
        regression = InnovationRegression(steps, noise)
        if not math.isfinite(regression.cost):
            break
        cost = 0.5 * regression.innovations @ regression.innovations + regression.half_log_determinant
        if cost < best_cost:
            best, best_cost = noise, cost
        adjoints, smoothing_errors = regression.kalman_filter.smooth_disturbances(regression.innovations)
        adjoint_covariances, error_variances = regression.kalman_filter.compute_disturbance_variances()
        stage_variances = (steps.response * (adjoint_covariances @ steps.response)).sum(axis=1)
        observed = sum_by_level(smoothing_errors**2, steps.compute_stage_adjoints(adjoints) ** 2)
        expected = sum_by_level(error_variances, stage_variances)
        log_update = np.log(np.clip(observed / np.maximum(expected, 1e-300), 1e-8, 1e8)) * (expected != 0)
        levels = np.vstack([noise.components.levels, noise.process_levels])
        if (levels * (observed - expected) * log_update).max() < _TOLERANCE:
            break
        # A level that tends to zero shrinks by a constant ratio, so repeated updates in one direction are lengthened.
        acceleration = np.where(log_update * previous_update > 0, np.minimum(2 * acceleration, 16), 1.0)
        previous_update = log_update
        log_update = np.where(np.abs(log_update) < 1.5, np.clip(acceleration * log_update, -1.5, 1.5), log_update)
        levels = levels * np.exp(log_update)
        noise = noise.with_levels(levels[:-1], levels[-1])
    return best
