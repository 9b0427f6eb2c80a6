"""The Gaussian posterior of a filter's fit: of the parameters, and of the states at the ends of each run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from dynamics.statistics.estimates import RunCovariance
from pinn.estimation.interfaces import BasePosterior, Inflation
from pinn.solvers.state_space.process_noise import FilterNoise
from pinn.solvers.state_space.steps import LinearizedSteps


@dataclass(frozen=True, eq=False)
class FilterPosterior(BasePosterior):
    """`names`, `values` and `derivatives` have an element for each parameter that is not fixed.

    The mesh may hold only some of the table's rows. `row_states` (rows, n) and `row_runs` cover them all.
    """

    steps: LinearizedSteps[Any]
    noise: FilterNoise
    coordinate_covariance: np.ndarray  # of all parameters
    names: tuple[str, ...]
    values: np.ndarray  # in the user's units
    derivatives: np.ndarray  # of `values` by their coordinates
    row_states: np.ndarray
    row_runs: np.ndarray

    def compute_covariance(self) -> np.ndarray:
        is_free = ~self.steps.right_hand_side.is_fixed
        covariance = self.coordinate_covariance[np.ix_(is_free, is_free)]
        return np.asarray(covariance * np.outer(self.derivatives, self.derivatives))

    def compute_run_covariances(self, knots: np.ndarray, inflation: Inflation, dof: float) -> list[RunCovariance]:
        """Return, for each run, the joint covariance of the parameters, its first states and its last states.

        Given the parameters, the two ends count as independent. There are no curves, so `knots` is unused.
        """
        is_free = ~self.steps.right_hand_side.is_fixed
        parameter_covariance = self.coordinate_covariance[np.ix_(is_free, is_free)]
        first_rows = np.unique(self.row_runs, return_index=True)[1]
        end_rows = np.column_stack([first_rows, np.r_[first_rows[1:], len(self.row_runs)] - 1])
        result = []
        for rows, sensitivities, conditional in zip(end_rows, *self._smooth_rows(end_rows), strict=True):
            jacobian = np.vstack([np.diag(self.derivatives), *sensitivities[..., is_free]])
            covariance = jacobian @ parameter_covariance @ jacobian.T
            covariance += block_diag(np.zeros(parameter_covariance.shape), *conditional)
            values = np.r_[self.values, self.row_states[rows].ravel()]
            result.append(RunCovariance(self.names, values, inflation.factor**2 * covariance, dof))
        return result

    def _smooth_rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the smoothed states' derivatives by the parameters' coordinates, and their covariances given those.

        They are shaped (*rows.shape, n, parameters) and (*rows.shape, n, n). The states at a row that the mesh omits
        have the variance of one measurement.
        """
        mesh, kalman_filter = self.steps.trajectory.mesh, self.steps.build_filter(self.noise)
        node_by_row = np.full(len(self.row_runs), -1)
        node_by_row[mesh.rows[mesh.rows >= 0]] = np.flatnonzero(mesh.rows >= 0)
        nodes, increments = node_by_row[rows], self.steps.increments[:, :, :-1]
        _, n, parameter_count = increments.shape
        sensitivities = np.zeros((*rows.shape, n, parameter_count))
        for index in range(parameter_count):
            sensitivities[..., index] = kalman_filter.smooth_states(increments[:, :, index])[nodes]
        covariances = kalman_filter.compute_state_covariances(nodes.ravel()).reshape(*rows.shape, n, n)
        omitted_rows = rows[nodes < 0]
        variances = self.noise.compute_measurement_variances(self.row_states[omitted_rows], self.row_runs[omitted_rows])
        sensitivities[nodes < 0], covariances[nodes < 0] = 0.0, variances[..., None] * np.eye(n)
        return sensitivities, covariances
