"""The loss and its linearisation: data residuals, ODE residuals, and the penalties of the curves and the constants.

The ODE residual is weighted as a random walk whose sd between two samples is `process_noise` times the measurement
noise. A value near one smooths the data and needs no good initial guess; zero stands for equations that hold exactly.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np
from scipy.optimize import lsq_linear

from dynamics.linalg.banded import EliminationPlan, Factorization
from dynamics.optimize.gauss_newton import OptimizationResult, ProposedStep, minimize_gauss_newton
from dynamics.runtime.deadline import Deadline
from pinn.estimation.curve_prior import CurvePrior
from pinn.estimation.splines import SUPPORT
from pinn.solvers.collocation.assembly import condense_windows, project_data_jacobian
from pinn.solvers.collocation.iterate import Iterate
from pinn.solvers.collocation.layout import FIRST_PENALTY_BLOCK
from pinn.solvers.collocation.nodes import QUADRATURE_WEIGHTS, UNIT_COUNT
from pinn.solvers.collocation.residuals import Residuals

_MAX_RELATIVE_DRIFT = 0.02  # of a state, however noisy the data: more would let a large hidden state jump
_FIXED_PARAMETER_WEIGHT = 1e12  # outweighs any data, whose relative noise is at least 1e-8
# A step stops short of a bound, where a formula may be singular. An optimum on the bound is approached geometrically.
_FRACTION_TO_BOUND = 0.95
_MEAN_WEIGHTS = np.full(UNIT_COUNT, 1 / UNIT_COUNT)
_QUADRATURE_ROOTS = np.sqrt(QUADRATURE_WEIGHTS)[:, None]


class Linearization:
    """The loss about `iterate.vector`, with each window's inner nodes eliminated.

    Args:
        residuals: those of `iterate`, if they are known already.
        through_clips: whether the derivatives are by the curves' raw values. If not, they are by the clipped values.
        for_errors: use the data's Fisher information as the curvature. The result is then not for taking steps.

    `window_rows` and `inner_solution` are the results of `condense_windows`.
    """

    def __init__(
        self,
        iterate: Iterate,
        process_noise: float,
        residuals: Residuals | None = None,
        *,
        through_clips: bool = True,
        for_errors: bool = False,
    ):
        self.iterate, self.layout, self.process_noise = iterate, iterate.layout, process_noise
        layout, mesh, problem = self.layout, self.layout.mesh, iterate.problem
        self.precision = 1 / min(float(np.min(iterate.relative_noise)), _MAX_RELATIVE_DRIFT)
        self.constraint_weight = 1 / (process_noise or self._compute_negligible_process_noise())
        self.residuals = residuals or Residuals(iterate)
        self.data_jacobian, physics_jacobian, junction_jacobian = self.residuals.compute_jacobians(through_clips)
        self.last_trial: tuple[Iterate, Residuals] | None = None  # the latest point of the line search
        if for_errors:
            factors = problem.observations.compute_information_factors(iterate.predict(), iterate.noise)
            self.data_jacobian *= factors[..., None]

        scales = iterate.compute_local_scales()
        self.junction_weights = self.precision / scales[mesh.junctions]
        self.physics_weights = self._compute_physics_weights(physics_jacobian, scales)
        self.window_rows, self.inner_solution = condense_windows(
            layout,
            self._get_data_rows(),
            (physics_jacobian, self.residuals.physics),
            self.constraint_weight * self.physics_weights,
        )
        self.junction_rows = self._build_junction_rows(junction_jacobian)

    def _compute_negligible_process_noise(self) -> float:
        """Return the process noise that stands for exact equations."""
        factor = np.clip(1e3 * self.iterate.min_relative_noise * self.precision, 1e-4, 1)
        return float(1e-4 / len(self.layout.problem.data) * factor)

    def _compute_physics_weights(self, jacobian: np.ndarray, scales: np.ndarray) -> np.ndarray:
        """Return the ODE residuals' weights at a process noise of one, shaped (collocation points, states)."""
        mesh, state_count = self.layout.mesh, self.layout.state_count
        # A state that relaxes fast damps its own errors, so its residual has less weight.
        rates = np.abs(jacobian.diagonal(axis1=1, axis2=2)).reshape(mesh.window_count, UNIT_COUNT, state_count)
        mean_rates = _MEAN_WEIGHTS @ rates
        sample_interval = mesh.width.sum() / len(self.layout.problem.data)
        attenuation = 1 + mean_rates * np.minimum(mesh.width, sample_interval)[:, None]
        by_window = self.precision * np.sqrt(mesh.width * sample_interval)[:, None] / (attenuation * scales)
        return np.asarray((by_window[:, None] * _QUADRATURE_ROOTS).reshape(-1, state_count))

    def _build_junction_rows(self, jump_jacobian: np.ndarray) -> np.ndarray:
        """The columns are the window's outer columns, the previous node's states, and the residual."""
        layout, state_count = self.layout, self.layout.state_count
        inner_count, outer_count = layout.inner_count, layout.outer_count
        jacobian = -jump_jacobian
        rows = np.zeros((len(jacobian), state_count, outer_count + state_count + 1))
        rows[:, :, :state_count] = np.eye(state_count) + jacobian[:, :, :state_count]
        rows[:, :, layout.first_parameter_slot - inner_count : outer_count] = jacobian[:, :, state_count:]
        curve_basis = layout.mesh.junction_points.curve_basis[:, None]
        for curve_number, index in enumerate(layout.curves):
            slots = layout.coefficient_slots - inner_count + curve_number
            rows[:, :, slots] = jacobian[:, :, state_count + index, None] * curve_basis
        rows[:, :, outer_count:-1] = -np.eye(state_count) * layout.is_continued[:, :, None]
        rows[:, :, -1] = self.residuals.junctions
        return rows * (self.constraint_weight * self.junction_weights * layout.is_constrained)[:, :, None]

    def _get_data_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the Jacobian and the values of the residuals that each belong to one window."""
        return self.data_jacobian, self.residuals.data

    def build_penalties(self, priors: Mapping[int, CurvePrior], vector: np.ndarray) -> tuple[list[np.ndarray], float]:
        """Return the rows of each curve's prior and then of the constants' priors, and the curves' log-determinant."""
        penalties = [self.build_curve_penalty(index, priors[index], vector) for index in self.layout.curves]
        blocks = [*(rows for rows, _ in penalties), self.iterate.compute_prior_rows(vector)]
        return blocks, sum(log_determinant for _, log_determinant in penalties)

    def build_curve_penalty(self, index: int, prior: CurvePrior, vector: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the rows of one curve's prior, each ending in its residual, and its precision's log-determinant."""
        rows, log_determinant = prior.build_rows(self.layout.mesh.cells)
        block = np.empty((len(rows), 1, SUPPORT + 1))
        block[:, 0, :-1] = rows
        block[:, 0, -1] = np.vecdot(rows, vector[self.layout.penalty_columns[index]])
        return block, log_determinant

    def build_ridge(self, damping: float) -> np.ndarray:
        """Return the damping of each shared column. Its floor keeps unidentified unknowns at their current values."""
        layout, iterate = self.layout, self.iterate
        ridge = np.empty(layout.size)
        nodes, coefficients, parameters = layout.split(ridge)
        magnitudes, symbol_index = iterate.parameter_magnitudes, iterate.problem.symbol_index
        strength = max(1e-4, self.precision * max(np.sqrt(damping), 1e-7))
        nodes[:] = strength / np.sqrt(layout.mesh.window_count) / iterate.state_magnitudes
        coefficients[:] = self.precision * np.sqrt(damping / len(coefficients)) / magnitudes[layout.curve_indices]
        parameters[:] = strength / np.maximum(magnitudes[symbol_index], np.abs(iterate.parameters))
        for index, curves in iterate.held_constants.items():
            if set(curves) <= set(layout.curves):
                parameters[symbol_index == index] = 1e4 / magnitudes[index]
        for index in iterate.fixed_indices:
            scale = abs(iterate.parameters[index]) + 1e-9 * magnitudes[symbol_index[index]]
            parameters[index] = _FIXED_PARAMETER_WEIGHT / scale
        return ridge[layout.shared_columns]

    def factorize(
        self, penalties: Sequence[np.ndarray | None], ridge: np.ndarray, plan: EliminationPlan | None = None
    ) -> Factorization:
        return (plan or self.layout.plan).factorize([self.window_rows, self.junction_rows, *penalties], ridge)

    def factorize_undamped(self, curve_penalties: list[np.ndarray]) -> Factorization:
        """Return the factorisation at zero damping. It reuses that of all other rows, for a search over priors."""
        base = self._base_factor
        if not curve_penalties:
            return base
        values: list[np.ndarray | None] = [None] * len(base.plan.blocks)
        values[FIRST_PENALTY_BLOCK : FIRST_PENALTY_BLOCK + len(curve_penalties)] = curve_penalties
        return base.plan.factorize(values, base=base)

    @cached_property
    def _base_factor(self) -> Factorization:
        """The undamped factorisation without the curves' priors."""
        omitted = [None] * len(self.layout.curves)
        return self.factorize([*omitted, self.iterate.compute_prior_rows(self.iterate.vector)], self.build_ridge(0.0))

    def expand_step(self, shared_step: np.ndarray, *, is_homogeneous: bool = False) -> np.ndarray:
        """Return a step of the whole vector by back-substitution. `is_homogeneous` omits the right-hand side."""
        layout, step = self.layout, np.empty(self.layout.size)
        step[layout.shared_columns] = shared_step
        inner_step = (self.inner_solution[:, :, :-1] @ step[layout.outer_columns][:, :, None])[:, :, 0]
        step[layout.inner_columns] = inner_step if is_homogeneous else inner_step + self.inner_solution[:, :, -1]
        return step

    def compute_outer_jacobian(self) -> np.ndarray:
        """Return the whitened residuals' derivatives by their window's outer columns, shaped (rows, series, outer + 1).

        The inner nodes follow `inner_solution`. The last column is the change that its constant part gives.
        """
        return project_data_jacobian(self.layout, self.data_jacobian, self.inner_solution)

    def compute_residual_change(self, shared_step: np.ndarray) -> np.ndarray:
        """Return the first-order change of the whitened residuals (rows, series) under a step of the shared columns."""
        layout, points = self.layout, self.layout.mesh.row_points
        step = self.expand_step(shared_step, is_homogeneous=True)
        return np.asarray(np.einsum("rsv,vr->rs", self.data_jacobian, layout.evaluate_raw(step, points)))

    def compute_infeasibility(self) -> float:
        """Return the predicted increase in chi-square once the equations hold."""
        penalties = self.build_penalties(self.iterate.priors, self.iterate.vector)[0]
        feasible_cost = self.factorize(penalties, self.build_ridge(0.0)).cost
        return max(feasible_cost - self._compute_costs(self.residuals, penalties)[0], 0.0)

    def propose_step(self, damping: float) -> ProposedStep:
        iterate = self.iterate
        penalties = self.build_penalties(iterate.priors, iterate.vector)[0]
        chi_square, violation = self._compute_costs(self.residuals, penalties)
        if not np.isfinite(chi_square + violation):
            return ProposedStep(iterate.vector, np.inf, 0.0, lambda _: np.inf)
        factor = self.factorize(penalties, self.build_ridge(damping))
        step, predicted_cost = self._project_step(self.expand_step(factor.solve()), factor)

        # Exact equations would make the squared loss a narrow curved valley. The exact penalty function has the same
        # minimum and accepts full steps.
        penalty_weight = max(1.0, 2 * (predicted_cost - chi_square) / (violation + 1e-300))

        def compute_merit(chi_square: float, violation: float) -> float:
            if self.process_noise:
                return chi_square + (violation / self.process_noise) ** 2
            return chi_square + penalty_weight * violation

        def compute_cost(vector: np.ndarray) -> float:
            trial_penalties = self.build_penalties(iterate.priors, vector)[0]
            trial = iterate.with_vector(vector)
            self.last_trial = trial, Residuals(trial)
            return compute_merit(*self._compute_costs(self.last_trial[1], trial_penalties))

        cost = compute_merit(chi_square, violation)
        log_scaled_columns = self.layout.first_parameter_column + np.flatnonzero(self._is_log_scaled)
        return ProposedStep(step, cost, cost - predicted_cost, compute_cost, log_scaled_columns)

    @cached_property
    def _is_log_scaled(self) -> np.ndarray:
        """Whether each parameter is updated on a log scale."""
        return np.asarray(self.layout.problem.is_log_scalable & (self.iterate.parameters != 0))

    def _compute_costs(self, residuals: Residuals, penalties: list[np.ndarray]) -> tuple[float, float]:
        """Return the chi-square of the data and the penalties, and the ODE residual's norm at unit process noise."""
        chi_square = _sum_squares(
            self._compute_independent_residuals(residuals.data), *(block[:, :, -1] for block in penalties)
        )
        physics, junctions = residuals.physics * self.physics_weights, residuals.junctions * self.junction_weights
        return chi_square, math.sqrt(_sum_squares(physics, junctions))

    def _compute_independent_residuals(self, data_residuals: np.ndarray) -> np.ndarray:
        """Return independent residuals, from the whitened ones."""
        return data_residuals

    def _project_step(self, step: np.ndarray, factor: Factorization) -> tuple[np.ndarray, float]:
        """Return the best step that keeps the constants within their bounds, and its predicted cost."""
        layout, problem = self.layout, self.layout.problem
        if not problem.has_bounds:
            return step, factor.cost
        values, change = self.iterate.parameters, layout.get_parameters(step)
        is_unbounded = layout.is_curve_offset | self._is_log_scaled
        low = np.where(is_unbounded, -np.inf, _FRACTION_TO_BOUND * (problem.minimum[problem.symbol_index] - values))
        high = np.where(is_unbounded, np.inf, _FRACTION_TO_BOUND * (problem.maximum[problem.symbol_index] - values))
        is_active = (change < low) | (change > high)
        if not is_active.any():
            return step, factor.cost
        columns = len(layout.shared_columns) - len(values) + np.arange(len(values))
        while True:
            active = np.flatnonzero(is_active)
            cross_covariance = factor.compute_covariance_columns(columns[active])
            covariance = cross_covariance[columns[active]]
            sds = np.sqrt(covariance.diagonal())
            whitening = np.linalg.inv(np.linalg.cholesky(covariance / np.outer(sds, sds) + 1e-12 * np.eye(len(active))))
            scaled_bounds = ((low - change)[active] / sds, (high - change)[active] / sds)
            whitened_shift = whitening @ lsq_linear(whitening, np.zeros(len(active)), scaled_bounds, method="bvls").x
            correction = cross_covariance @ (whitening.T @ whitened_shift / sds)
            corrected = change + correction[columns]
            is_newly_active = ((corrected < low) | (corrected > high)) & ~is_active
            if not is_newly_active.any():
                break
            is_active |= is_newly_active
        shared_step = step[layout.shared_columns] + correction
        shared_step[columns] = corrected.clip(low, high)
        return self.expand_step(shared_step), factor.cost + float(whitened_shift @ whitened_shift)


Linearizer = Callable[[Iterate, Residuals], Linearization]


def _sum_squares(*arrays: np.ndarray) -> float:
    return float(sum([np.vdot(array, array) for array in arrays]))


def minimize_loss(
    iterate: Iterate,
    process_noise: float,
    *,
    tolerance: float,
    max_steps: int,
    damping: float = 0.0,
    deadline: Deadline | None = None,
    linearize: Linearizer | None = None,
) -> tuple[Iterate, OptimizationResult]:
    """Run Gauss-Newton at fixed hyperparameters. `linearize` replaces the loss at `process_noise`."""
    linear: Linearization | None = None

    def propose_step(vector: np.ndarray, damping: float) -> ProposedStep:
        nonlocal linear
        if linear and linear.last_trial and linear.last_trial[0].vector is vector:
            current, residuals = linear.last_trial
        else:
            current = iterate.with_vector(vector)
            residuals = Residuals(current)
        linear = linearize(current, residuals) if linearize else Linearization(current, process_noise, residuals)
        return linear.propose_step(damping)

    # A cost far above the number of values means that the noise is yet to be raised in that proportion.
    relative_tolerance = float(np.clip(tolerance / iterate.problem.data.size / 2, 1e-9, 1e-4))
    result = minimize_gauss_newton(
        propose_step,
        iterate.vector,
        absolute_tolerance=tolerance,
        relative_tolerance=relative_tolerance,
        max_steps=max_steps,
        damping=damping,
        should_stop=lambda: bool(deadline and deadline.expired),
    )
    return iterate.with_vector(result.point), result
