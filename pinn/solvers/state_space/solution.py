"""A point of an `EstimationProblem` in the state-space solver, and the Gaussian model of the data about it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from dynamics.observation.model import Noise
from dynamics.observation.variance_components import build_pseudo_observations
from pinn.estimation.interfaces import BaseSolution, Hyperparameters
from pinn.estimation.problem import EstimationProblem
from pinn.solvers.state_space.formulas import FormulaRightHandSide
from pinn.solvers.state_space.gauss_newton import InnovationRegression
from pinn.solvers.state_space.mesh import Mesh, Trajectory
from pinn.solvers.state_space.posterior import FilterPosterior
from pinn.solvers.state_space.process_noise import FilterNoise
from pinn.solvers.state_space.steps import LinearizedSteps


def list_state_series(problem: EstimationProblem) -> list[int]:
    """Return the index of the series that measures each state."""
    return [problem.series_by_state[state] for state in range(len(problem.model.states))]


@dataclass(eq=False)
class StateSpaceSolution(BaseSolution):
    problem: EstimationProblem
    noise: Noise
    right_hand_side: FormulaRightHandSide
    trajectory: Trajectory[Mesh]
    converged: bool = False
    objective: float = field(init=False)  # the negative log-likelihood of the prediction

    def __post_init__(self) -> None:
        observations = self.problem.observations
        deviance = observations.compute_deviance(self.predicted, self.noise)
        self.objective = float(deviance + observations.is_measured.sum() * math.log(2 * math.pi)) / 2

    @property
    def hyperparameters(self) -> Hyperparameters:
        return Hyperparameters(self.noise)

    @property
    def parameters(self) -> np.ndarray:
        return self.problem.parameters.to_user_units(self.right_hand_side.coordinates)[0]

    @property
    def row_states(self) -> np.ndarray:
        """Shaped (rows, states)."""
        return np.asarray(self.trajectory.nodes[self.trajectory.mesh.rows >= 0])

    @cached_property
    def predicted(self) -> np.ndarray:
        return np.asarray(self.row_states[:, np.argsort(list_state_series(self.problem))])

    @cached_property
    def marginal_log_likelihood(self) -> float:
        """With the initial states integrated out under the filter's wide prior, by Laplace's method."""
        steps, noise = self.build_gaussian_model()
        mesh, kalman_filter = steps.trajectory.mesh, steps.build_filter(noise)
        innovations = kalman_filter.compute_innovations(steps.defects)
        marginal_cost = innovations @ innovations / 2 + kalman_filter.half_log_determinant
        # The pseudo-observations' cost at the prediction is replaced by that of the data.
        costs = (
            (mesh.values - self.trajectory.nodes) ** 2 / noise.measurement_variances
            + np.log(noise.measurement_variances)
        ) / 2
        return float(costs[mesh.is_measured].sum() - marginal_cost - self.objective)

    def build_gaussian_model(self, *, for_errors: bool = False) -> tuple[LinearizedSteps[Mesh], FilterNoise]:
        """Return the steps on a mesh of pseudo-observations, and the noise of those, without process noise.

        A model `for_errors` has Fisher's information.
        """
        observations, mesh = self.problem.observations, self.trajectory.mesh
        residuals, derivatives = observations.compute_residuals(self.predicted, self.noise)
        if for_errors:
            derivatives = derivatives * observations.compute_information_factors(self.predicted, self.noise)
        # The noise is interpolated to the nodes without a measurement, where it sets the allowed step error.
        node_residuals, node_derivatives = np.empty((2, *mesh.values.shape))
        for state, series in enumerate(list_state_series(self.problem)):
            measured_nodes, all_nodes = np.flatnonzero(mesh.is_measured[:, state]), np.arange(len(mesh.rows))
            rows = mesh.rows[measured_nodes]
            node_residuals[:, state] = np.interp(all_nodes, measured_nodes, residuals[rows, series])
            node_derivatives[:, state] = np.interp(all_nodes, measured_nodes, derivatives[rows, series])
        values, noise = build_pseudo_observations(self.trajectory.nodes, node_residuals, node_derivatives, mesh.scale)
        # A value that is not finite must fail the fit, and not count as a blank.
        values = np.where(mesh.is_measured, np.where(np.isnan(values), np.inf, values), np.nan)
        trajectory = replace(self.trajectory, mesh=replace(mesh, values=values))
        filter_noise = FilterNoise.from_trajectory(trajectory, noise).remove_process_noise(slice(None))
        return LinearizedSteps(self.right_hand_side, trajectory), filter_noise

    def build_posterior(self) -> FilterPosterior:
        """Return the posterior at the scales of `noise`, with no parameter fixed."""
        space, coordinates = self.problem.parameters, self.right_hand_side.coordinates
        right_hand_side = replace(self.right_hand_side, is_fixed=np.zeros(len(space), bool))
        steps, noise = replace(self, right_hand_side=right_hand_side).build_gaussian_model(for_errors=True)
        covariance, runs = InnovationRegression(steps, noise).inverse_gram, self.problem.observations.run_index
        values, derivatives = space.to_user_units(coordinates)
        return FilterPosterior(steps, noise, covariance, space.names, values, derivatives, self.row_states, runs)
