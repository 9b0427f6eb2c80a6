"""Fit a whole system with the state-space solver, and keep process noise only where it outweighs its penalty."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from discover.symbolic.naming import NamedSystem
from discover.symbolic.priors import compute_constant_length
from discover.symbolic.system import TermSystem
from discover.trajectories.mesh import MeshTrajectory, move_noise
from discover.trajectories.right_hand_side import build_right_hand_side, linearize_system
from dynamics.observation.diagnostics import detect_lag_one_correlation
from pinn.solvers.state_space import FilterNoise, FilterPosterior, InnovationRegression, fit_right_hand_side

_MAX_COST_INCREASE = 50.0  # nats, beyond which a fit without process noise is abandoned
_MAX_REFINEMENT_COUNT = 5


@dataclass(frozen=True, eq=False)
class SystemFit:
    """`covariance` is of the parameters, with positive constants as logarithms."""

    system: TermSystem
    trajectory: MeshTrajectory
    noise: FilterNoise
    filter_cost: float  # the Gaussian negative log-likelihood
    covariance: np.ndarray
    innovations: np.ndarray

    @property
    def cost(self) -> float:
        """The negative log-likelihood, plus the length of one constant for each state that has process noise."""
        mesh = self.trajectory.mesh
        penalty = compute_constant_length(mesh.sample_count) * int(self.noise.has_process_noise.sum())
        return self.filter_cost + mesh.cost_offset + penalty

    @cached_property
    def is_autocorrelated(self) -> np.ndarray:
        """Whether each state's residuals are correlated in time, and more than rounding error."""
        columns = zip(self.innovations.T, self.trajectory.mesh.is_measured.T, strict=True)
        is_correlated = [mask.any() and detect_lag_one_correlation(column[mask]) > 0 for column, mask in columns]
        return np.asarray(np.array(is_correlated, bool) & ~self.noise.is_noise_free)

    @property
    def lack_of_fit(self) -> np.ndarray:
        """Whether each equation leaves more than measurement noise."""
        return np.asarray(self.noise.has_process_noise | self.is_autocorrelated)

    def compute_unexplained_fraction(self, slot: int) -> float:
        """Return the size of what one equation leaves out, relative to the derivative of the fitted trajectory."""
        derivatives, weights = self.trajectory.derivatives[:, :, slot], self.trajectory.mesh.steps[:, None]
        residuals = derivatives - self.system.evaluate_equation(slot, self.trajectory.points).reshape(derivatives.shape)
        return math.sqrt(np.sum(weights * residuals**2) / (np.sum(weights * derivatives**2) + 1e-300))

    def rescale_noise(self) -> FilterNoise:
        """Return `noise` times the common factor that the fit has estimated."""
        noise, steps = self.noise, linearize_system(self.system, self.trajectory)
        regression = InnovationRegression(steps, noise, noise.min_variance_factor) if steps.is_finite else None
        if regression is None or not math.isfinite(regression.cost):
            return noise
        factor = regression.variance_factor
        return noise.with_levels(factor * noise.components.levels, factor * noise.process_levels)

    def build_posterior(self, named: NamedSystem, row_states: np.ndarray, row_runs: np.ndarray) -> FilterPosterior:
        """`row_states` and `row_runs` cover every row of the table."""
        steps = linearize_system(self.system, self.trajectory)
        return FilterPosterior(
            steps, self.noise, self.covariance, named.names, named.values, named.derivatives, row_states, row_runs
        )


def fit_system(
    system: TermSystem,
    trajectory: MeshTrajectory,
    noise: FilterNoise,
    *,
    estimates_noise: bool = False,
    max_cost: float = math.inf,
    max_step_count: int = 14,
) -> SystemFit | None:
    """Return `fit_right_hand_side` of `system` from `trajectory`, or None if it diverges."""
    if not trajectory.mesh.allows(system):
        return None
    fit = fit_right_hand_side(
        build_right_hand_side(system, trajectory.mesh),
        trajectory,
        noise,
        estimates_noise=estimates_noise,
        max_cost=max_cost - trajectory.mesh.cost_offset,
        max_step_count=max_step_count,
    )
    if fit is None:
        return None
    return SystemFit(fit.right_hand_side.system, fit.trajectory, fit.noise, fit.cost, fit.covariance, fit.innovations)


def fit_system_and_noise(
    system: TermSystem, trajectory: MeshTrajectory, noise: FilterNoise, *, restarts: bool = True
) -> SystemFit | None:
    """Return `fit_system` with the noise estimated, on a mesh refined until its error is well below that noise.

    Unless it `restarts`, a noise level that has vanished stays zero.
    """
    noise = move_noise(noise, trajectory)
    if restarts:
        noise = noise.with_positive_levels().remove_process_noise(list(trajectory.mesh.links))
    fit = fit_system(system, trajectory, noise, estimates_noise=True, max_step_count=10)
    if fit is None:
        return None
    for refinement in range(_MAX_REFINEMENT_COUNT):
        substep_counts = linearize_system(fit.system, fit.trajectory).select_substep_counts(fit.noise)
        if substep_counts.max() == 1 and (refinement or not restarts):
            break
        if refinement and fit.is_autocorrelated.any():  # the equations' errors are far larger than the mesh's
            break
        trajectory = fit.trajectory.split_steps(substep_counts)
        noise = move_noise(fit.noise, trajectory)
        fit = fit_system(fit.system, trajectory, noise, estimates_noise=True, max_step_count=10) or fit
    return _prune_process_noise(fit)


def _prune_process_noise(fit: SystemFit) -> SystemFit:
    """Return `fit`, or a refit with process noise in fewer states, whichever has the least cost."""
    steps, noise = linearize_system(fit.system, fit.trajectory), fit.noise
    if not steps.is_finite or not noise.has_process_noise.any():
        return fit
    cost, penalty = InnovationRegression(steps, noise).cost, compute_constant_length(fit.trajectory.mesh.sample_count)
    for state in np.flatnonzero(noise.has_process_noise).tolist():
        trial_noise = noise.remove_process_noise(state)
        trial_cost = InnovationRegression(steps, trial_noise).cost
        if trial_cost < cost + penalty:
            noise, cost = trial_noise, trial_cost
    fits: list[SystemFit | None] = [fit]
    if noise is not fit.noise:
        fits.append(fit_system(fit.system, fit.trajectory, noise, estimates_noise=True, max_step_count=6))
    # Process noise can imitate measurement noise, and then vanishes only if the other levels rise at the same time.
    if noise.has_process_noise.any() and not fit.is_autocorrelated[noise.has_process_noise].any():
        noise, max_cost = noise.with_positive_levels().remove_process_noise(slice(None)), fit.cost + _MAX_COST_INCREASE
        fits.append(
            fit_system(fit.system, fit.trajectory, noise, estimates_noise=True, max_cost=max_cost, max_step_count=8)
        )
    return min(filter(None, fits), key=lambda candidate: candidate.cost)
