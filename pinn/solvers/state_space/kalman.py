"""A linear Gaussian model along a mesh, used as a whitening transform for least squares.

The model is e[k + 1] = transitions[k] e[k] + increments[k] + process noise, where e is the state less its measurement,
so each measured component of e is pure measurement noise. Innovations are linear in the increments: whitening one
column of increments for each parameter turns the likelihood, with all states integrated out, into ordinary regression.
"""

from __future__ import annotations

import numpy as np

from pinn.solvers.state_space import kernels


class KalmanFilter:
    """The gains and covariances of the filter, which do not depend on the increments. There are n states."""

    def __init__(
        self,
        transitions: np.ndarray,
        process_covariances: np.ndarray,
        variances: np.ndarray,
        is_start: np.ndarray,
        prior_variances: np.ndarray,
    ):
        """The first two are shaped (nodes, n, n). The measurements' `variances` (nodes, n) are infinite for a blank.

        At each node that `is_start`, e has mean zero and the `prior_variances` (n,).
        """
        self.transitions, self.is_start = np.ascontiguousarray(transitions), is_start
        self.gains, self.filtered_covariances = np.zeros(transitions.shape), np.empty(transitions.shape)
        self.inverse_sds = np.zeros(variances.shape)
        kernels.filter_covariances(
            self.transitions,
            np.ascontiguousarray(process_covariances),
            np.ascontiguousarray(variances),
            is_start,
            prior_variances,
            self.gains,
            self.inverse_sds,
            self.filtered_covariances,
        )
        self.is_measured = np.isfinite(variances)
        self.measured_indices = slice(None) if self.is_measured.all() else np.flatnonzero(self.is_measured)
        self._kernel_arguments = self.transitions, self.gains, self.inverse_sds, is_start

    @property
    def half_log_determinant(self) -> float:
        """Of the measurements' covariance."""
        return -float(np.log(self.inverse_sds[self.is_measured]).sum())

    def whiten(self, increments: np.ndarray) -> np.ndarray:
        """Return the innovations (measurements, columns) for `increments` (nodes, n, columns), overwriting those."""
        increments = np.ascontiguousarray(increments)
        kernels.whiten_increments(*self._kernel_arguments, increments)
        return increments.reshape(self.inverse_sds.size, increments.shape[2])[self.measured_indices]

    def compute_innovations(self, increments: np.ndarray) -> np.ndarray:
        """Return the innovations (measurements,) for one column of `increments` (nodes, n)."""
        return self.whiten(increments[..., None].copy())[:, 0]

    def expand_to_mesh(self, innovations: np.ndarray) -> np.ndarray:
        """Return one column of `innovations` shaped (nodes, n), with zeros for blanks."""
        expanded = np.zeros(self.inverse_sds.size)
        expanded[self.measured_indices] = innovations
        return expanded.reshape(self.inverse_sds.shape)

    def smooth_disturbances(self, innovations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the adjoints and the smoothing errors, each shaped (nodes, n).

        Times the covariances of the process noise and of the measurement noise, they are the estimates of those noises.
        """
        adjoints, smoothing_errors = np.empty(self.inverse_sds.shape), np.empty(self.inverse_sds.shape)
        expanded = self.expand_to_mesh(innovations)
        kernels.smooth_disturbances(*self._kernel_arguments, expanded, adjoints, smoothing_errors)
        return adjoints, smoothing_errors

    def compute_disturbance_variances(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the adjoints' covariances and the smoothing errors' variances, if the noise model is right."""
        adjoint_covariances, error_variances = np.empty(self.transitions.shape), np.empty(self.inverse_sds.shape)
        kernels.smooth_disturbance_variances(*self._kernel_arguments, adjoint_covariances, error_variances)
        return adjoint_covariances, error_variances

    def compute_state_covariances(self, nodes: np.ndarray) -> np.ndarray:
        """Return the covariance of the state at each index in `nodes`, given all measurements."""
        propagated = self.transitions[nodes] @ self.filtered_covariances[nodes]
        reduction = propagated.transpose(0, 2, 1) @ self.compute_disturbance_variances()[0][nodes] @ propagated
        return np.asarray(self.filtered_covariances[nodes] - reduction)

    def smooth_states(self, increments: np.ndarray, adjoints: np.ndarray | None = None) -> np.ndarray:
        """Return the smoothed e (nodes, n) for `increments` (nodes, n). Pass their `adjoints` if those are known."""
        if adjoints is None:
            adjoints, _ = self.smooth_disturbances(self.compute_innovations(increments))
        increments, states = np.ascontiguousarray(increments), np.empty(self.inverse_sds.shape)
        kernels.smooth_states(
            self.transitions, self.gains, self.filtered_covariances, self.is_start, increments, adjoints, states
        )
        return states
