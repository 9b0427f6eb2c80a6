"""The steps of a trajectory, linearised: one Newton step of multiple shooting with a node at every sample.

Nothing is integrated forwards, so no equations can blow up. With stage derivatives K = f + u + J (x + h a K - X), where
X is the trajectory and u a forcing, the step is x + h b K. A change of parameter, a new term and process noise are all
forcings.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Generic

import numpy as np

from pinn.estimation.right_hand_side import ParameterJacobian, RightHandSide
from pinn.solvers.state_space import kernels
from pinn.solvers.state_space.kalman import KalmanFilter
from pinn.solvers.state_space.mesh import MeshT, Trajectory
from pinn.solvers.state_space.process_noise import FilterNoise

_PRIOR_SD = 3.0  # of a segment's initial states, in units of their scale
_MAX_STEP_ERROR = 0.003  # in standard deviations of the noise
_MAX_NODES_PER_SAMPLE = 8  # bounds the cost of stiff equations


class LinearizedSteps(Generic[MeshT]):
    """Each step starts from the `reference` (nodes, n): the measurement if there is one, and otherwise the trajectory.

    `defects` (nodes, n) are its end less the next reference, and `transitions` (nodes, n, n) the derivatives of its
    end by its start. `response` (nodes, n, 3n) maps a forcing at its stages to the change in its end.
    """

    def __init__(self, right_hand_side: RightHandSide, trajectory: Trajectory[MeshT]):
        self.right_hand_side, self.trajectory = right_hand_side, trajectory
        mesh, (node_count, n) = trajectory.mesh, trajectory.nodes.shape
        self.linearization = right_hand_side.linearize(trajectory.points)
        jacobians = np.ascontiguousarray(self.linearization.state_jacobian.transpose(2, 0, 1))
        self.jacobians = jacobians.reshape(node_count, 3 * n, n)
        self.reference = np.where(mesh.is_measured, mesh.values, trajectory.nodes)
        offsets = (self.reference[:, None] - trajectory.stages).reshape(3 * node_count, n)
        self.forcing = (self.linearization.values.T + _apply_matrices(jacobians, offsets)).reshape(node_count, 3 * n)
        self.stage_inverses = np.empty((node_count, 3 * n, 3 * n))
        kernels.invert_stage_matrices(self.jacobians, mesh.steps, self.stage_inverses)
        weighted = kernels.STAGE_WEIGHTS @ self.stage_inverses.reshape(node_count, 3, -1)
        self.response = weighted.reshape(node_count, n, 3 * n) * mesh.steps[:, None, None]
        self.transitions = np.eye(n) + self.response @ self.jacobians
        self._reference_changes = self.reference - np.roll(self.reference, -1, axis=0)
        self._reference_changes[mesh.is_end] = 0.0
        self.defects = self._reference_changes + _apply_matrices(self.response, self.forcing)

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.defects.sum() + self.transitions.sum()))

    @cached_property
    def parameter_jacobian(self) -> ParameterJacobian:
        return self.linearization.compute_parameter_jacobian()

    @cached_property
    def increments(self) -> np.ndarray:
        """The derivative of each step's end by each parameter, and last the defects: (nodes, n, parameters + 1)."""
        increments = np.zeros((*self.defects.shape, self.right_hand_side.parameter_count + 1))
        increments[:, :, -1] = self.defects
        for equation, (indices, derivatives) in enumerate(self.parameter_jacobian):
            by_stage = derivatives.T.reshape(len(increments), 3, len(indices))
            increments[:, :, indices] += self.get_equation_response(equation) @ by_stage
        return increments

    def get_equation_response(self, equation: int) -> np.ndarray:
        """Return the response (nodes, n, 3) to a forcing in the equation at this index."""
        return np.ascontiguousarray(self.response[:, :, equation :: self.response.shape[1]])

    def _compute_forcing_variances(self, noise: FilterNoise) -> np.ndarray:
        return np.asarray(self.trajectory.mesh.white_noise_variances * np.tile(noise.diffusion, 3))

    def build_filter(self, noise: FilterNoise) -> KalmanFilter:
        mesh = self.trajectory.mesh
        weighted_response = self.response * self._compute_forcing_variances(noise)[:, None]
        process_covariances = weighted_response @ self.response.transpose(0, 2, 1)
        prior_variances = (_PRIOR_SD * mesh.scale) ** 2
        return KalmanFilter(
            self.transitions, process_covariances, noise.filter_variances, mesh.is_start, prior_variances
        )

    def build_marginal_model(
        self, noise: FilterNoise, state: int
    ) -> tuple[Callable[[np.ndarray], np.ndarray], np.ndarray]:
        """Return the exact marginal of one state's defects, in which the other states' noise acts as process noise.

        The first result maps forcings of that state's equation (columns, points) to innovations (measurements,
        columns). The second holds the innovations of its defects.
        """
        mesh, block = self.trajectory.mesh, slice(state, state + 1)
        other_variances = np.where(mesh.is_measured, noise.measurement_variances, 0.0)
        other_variances[:, state] = 0.0
        process_variances = (self.transitions[:, state] ** 2 * other_variances).sum(axis=1)
        process_variances += (self.response[:, state] ** 2 * self._compute_forcing_variances(noise)).sum(axis=1)
        kalman_filter = KalmanFilter(
            self.transitions[:, block, block],
            process_variances[:, None, None],
            noise.filter_variances[:, block],
            mesh.is_start,
            (_PRIOR_SD * mesh.scale[block]) ** 2,
        )
        decays = kalman_filter.transitions[:, 0, 0] * (1 - kalman_filter.gains[:, 0, 0]) * ~mesh.is_end
        responses = np.ascontiguousarray(self.get_equation_response(state)[:, state])
        inverse_sds = kalman_filter.inverse_sds[:, 0]

        def whiten(forcings: np.ndarray) -> np.ndarray:
            innovations = np.empty((len(forcings), len(decays)))
            kernels.whiten_forcings(decays, responses, inverse_sds, np.ascontiguousarray(forcings), innovations)
            return innovations[:, kalman_filter.measured_indices].T

        return whiten, kalman_filter.compute_innovations(self.defects[:, block])

    def smooth_trajectory(
        self, kalman_filter: KalmanFilter, noise: FilterNoise, change: np.ndarray, innovations: np.ndarray
    ) -> Trajectory[MeshT]:
        """Return the most likely trajectory after a `change` (n, points) in f, which leaves these `innovations`."""
        mesh = self.trajectory.mesh
        adjoints, _ = kalman_filter.smooth_disturbances(innovations)
        forcing = self.forcing + change.T.reshape(self.forcing.shape)
        defects = self._reference_changes + _apply_matrices(self.response, forcing)
        corrections = kalman_filter.smooth_states(defects, adjoints)
        process_noise = self._compute_forcing_variances(noise) * self.compute_stage_adjoints(adjoints)
        forcing += process_noise + _apply_matrices(self.jacobians, corrections)
        derivatives = _apply_matrices(self.stage_inverses, forcing).reshape(self.trajectory.stages.shape)
        nodes = self.reference + corrections
        stages = nodes[:, None] + mesh.steps[:, None, None] * (kernels.BUTCHER_MATRIX @ derivatives)
        return Trajectory(mesh, nodes, stages, derivatives)

    def compute_stage_adjoints(self, adjoints: np.ndarray) -> np.ndarray:
        """Return the gradient (nodes, 3n) by the forcing at each stage, given that by each step's end."""
        return np.asarray(np.einsum("kij,ki->kj", self.response, adjoints))

    def estimate_truncation_errors(self) -> np.ndarray:
        """Return each step's error (nodes, n), by comparison with two steps of half the length."""
        substep_counts = np.where(self.trajectory.mesh.steps > 0, 2, 1)
        halves = LinearizedSteps(self.right_hand_side, self.trajectory.split_steps(substep_counts))
        second = np.cumsum(substep_counts) - 1
        defects = halves.defects[second] + _apply_matrices(halves.transitions[second], halves.defects[second - 1])
        errors = np.nan_to_num(np.abs(defects - self.defects), posinf=0.0)
        return np.where(substep_counts[:, None] == 2, errors, 0.0)

    def select_substep_counts(self, noise: FilterNoise) -> np.ndarray:
        """Return into how many steps each must be split for its error to be well below `noise`.

        A step's error falls as the sixth power of that number.
        """
        mesh = self.trajectory.mesh
        noise_sds = np.sqrt(np.roll(noise.measurement_variances, -1, axis=0) + noise.diffusion * mesh.spacing)
        max_errors = np.maximum(_MAX_STEP_ERROR * noise_sds, 0.2 * np.sqrt(mesh.resolution_variances))
        error_ratios = (self.estimate_truncation_errors() / max_errors).max(axis=1)
        substep_counts = np.ceil(error_ratios ** (1 / 6)).clip(1, 4).astype(int)
        max_new_node_count = _MAX_NODES_PER_SAMPLE * mesh.sample_count + 200 - len(substep_counts)
        descending = np.argsort(-error_ratios)
        substep_counts[descending[np.cumsum(substep_counts[descending] - 1) > max_new_node_count]] = 1
        return np.asarray(substep_counts)


def _apply_matrices(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.asarray(np.einsum("kij,kj->ki", matrices, vectors))
