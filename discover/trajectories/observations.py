"""Counts and censored values, which the Kalman filter takes as Gaussian pseudo-observations."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from discover.trajectories.mesh import MeshTrajectory, build_noise
from dynamics.observation.noise_model import NoiseModel
from dynamics.observation.selection import is_count_data, select_noise_model
from dynamics.observation.variance_components import build_additive_levels, build_pseudo_observations
from pinn.solvers.state_space import FilterNoise

_MIN_EXPECTED_COUNT = 0.1  # a zero whose expected value is less would be taken as an exact measurement
_MIN_CENSORED_RESIDUAL = 0.3  # a limit with a smaller residual is far above the prediction, and says nothing nearby


@dataclass(frozen=True, eq=False)
class NonGaussianSeries:
    """`data` and `is_censored` cover the table's rows and all measured states. The keys are indices of states."""

    data: np.ndarray
    is_censored: np.ndarray
    count_noises: Mapping[int, NoiseModel]

    @staticmethod
    def from_spline(spline: MeshTrajectory, is_censored: np.ndarray) -> NonGaussianSeries:
        """`spline` smooths the whole table."""
        mesh, count_noises = spline.mesh, {}
        for state, rows in enumerate(mesh.is_measured.T):
            values = mesh.values[rows, state]
            if is_count_data(values) and not is_censored[:, state].any() and np.ptp(values):
                noise = select_noise_model(np.maximum(spline.nodes[rows, state], _MIN_EXPECTED_COUNT), values)
                if noise.distribution.is_count:
                    count_noises[state] = noise
        return NonGaussianSeries(mesh.values, is_censored & mesh.is_measured, count_noises)

    @property
    def states(self) -> list[int]:
        return sorted({*self.count_noises, *np.flatnonzero(self.is_censored.any(axis=0)).tolist()})

    def linearize(self, trajectory: MeshTrajectory, noise: FilterNoise) -> tuple[MeshTrajectory, FilterNoise]:
        """Return the arguments with pseudo-observations about `trajectory` in place of these series' values."""
        mesh = trajectory.mesh
        values, counts, levels = mesh.values.copy(), mesh.counts.copy(), noise.components.levels.copy()
        cost_offset = 0.0
        for state in self.states:
            nodes = np.flatnonzero((mesh.rows >= 0) & ~np.isnan(self.data[mesh.rows, state]))
            data, is_censored = self.data[mesh.rows[nodes], state], self.is_censored[mesh.rows[nodes], state]
            predicted = trajectory.nodes[nodes, state]
            if state in self.count_noises:
                model, predicted = self.count_noises[state], np.maximum(predicted, _MIN_EXPECTED_COUNT)
            else:
                model = select_noise_model(predicted, data, is_censored=is_censored)
            residuals, derivatives = model.whiten(predicted, data)
            pseudo_values, components = build_pseudo_observations(
                predicted[:, None], residuals[:, None], derivatives[:, None], mesh.scale[[state]]
            )
            precisions = 1 / components.variances[:, 0]
            is_used = ~is_censored | (residuals > _MIN_CENSORED_RESIDUAL)
            values[nodes, state] = np.where(is_used, pseudo_values[:, 0], np.nan)
            variance = 1 / float(np.median(precisions[is_used]))
            counts[nodes, state] = np.where(is_used, precisions * variance / mesh.run_weights[nodes, state], 1.0)
            levels[:, [state]] = build_additive_levels(np.array([variance]))
            gaussian_deviance = np.sum((residuals**2 - np.log(precisions))[is_used])
            cost_offset += (model.compute_deviance(predicted, data) - gaussian_deviance) / 2
        quantisation_variances = mesh.quantisation_variances.copy()
        quantisation_variances[self.states] = 0.0
        mesh = replace(
            mesh, values=values, counts=counts, cost_offset=cost_offset, quantisation_variances=quantisation_variances
        )
        trajectory = replace(trajectory, mesh=mesh)
        return trajectory, build_noise(trajectory, levels, noise.process_levels)
