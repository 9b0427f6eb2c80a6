"""Process noise, beside the measurement noise that the filter is given.

Process noise stands for whatever the equations leave out. It lets wrong equations follow the data, and its estimate
vanishes for the right ones.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dynamics.observation.variance_components import VarianceComponents
from pinn.solvers.state_space.mesh import Mesh, MeshT, Trajectory


@dataclass(frozen=True, eq=False)
class FilterNoise:
    """The process noise's intensity is `process_levels` (n,) times `process_profile` (nodes, n)."""

    mesh: Mesh
    components: VarianceComponents  # of the measurement noise at every node
    process_levels: np.ndarray
    process_profile: np.ndarray

    @staticmethod
    def from_trajectory(
        trajectory: Trajectory[MeshT],
        components: VarianceComponents,
        process_levels: np.ndarray | None = None,
        time_scales: np.ndarray | None = None,
    ) -> FilterNoise:
        """By default, `process_levels` match the likely error in the derivatives of a smoother's `trajectory`.

        If the states are smooth on another axis, `time_scales` (nodes,) are the derivatives of time by that axis.
        """
        mesh = trajectory.mesh
        time_scales = np.ones(len(mesh.times)) if time_scales is None else time_scales
        squared_derivatives = (trajectory.derivatives * time_scales[:, None, None]) ** 2
        if process_levels is None:
            process_levels = 0.01 * squared_derivatives.mean(axis=(0, 1)) * mesh.spacing
        # The equations' errors are largest where the states change fastest.
        squared_speeds = squared_derivatives.mean(axis=1)
        mean_squared_speeds = mesh.steps / time_scales @ squared_speeds / mesh.span + 1e-300
        profile = (0.2 + 0.8 * squared_speeds / mean_squared_speeds) / time_scales[:, None]
        return FilterNoise(mesh, components, process_levels, profile)

    def with_levels(self, measurement_levels: np.ndarray, process_levels: np.ndarray | None = None) -> FilterNoise:
        """By default, the process noise stays as it is."""
        if process_levels is None:
            process_levels = self.process_levels
        return replace(self, components=self.components.with_levels(measurement_levels), process_levels=process_levels)

    def with_positive_levels(self) -> FilterNoise:
        """Return this noise with every level just large enough for its estimate to rise again."""
        min_process_levels = 0.3 * np.median(self.measurement_variances, axis=0) / self.mesh.span
        return replace(
            self,
            components=self.components.with_positive_levels(self.mesh.scale),
            process_levels=np.maximum(self.process_levels, min_process_levels),
        )

    def remove_process_noise(self, states: int | slice | list[int]) -> FilterNoise:
        """Return this noise with no process noise in the states at these indices."""
        process_levels = self.process_levels.copy()
        process_levels[states] = 0.0
        return replace(self, process_levels=process_levels)

    @property
    def has_process_noise(self) -> np.ndarray:
        """Of each state."""
        return np.asarray(self.process_levels > 0)

    @property
    def is_noise_free(self) -> np.ndarray:
        """Whether each state is fitted to about the mesh's resolution."""
        is_precise = self.measurement_variances.mean(axis=0) < 10 * self.mesh.resolution_variances
        return np.asarray(is_precise & ~self.has_process_noise)

    @property
    def measurement_variances(self) -> np.ndarray:
        """The variance (nodes, n) that a measurement would have at each node."""
        return self.components.variances

    def compute_measurement_variances(self, states: np.ndarray, runs: np.ndarray | None = None) -> np.ndarray:
        """Return the variance of one measurement of `states` (..., n) in `runs` (...), or in a typical run."""
        return self.components.compute_variances(states, runs)

    @cached_property
    def filter_variances(self) -> np.ndarray:
        """The measurements' variances, which are infinite for a blank."""
        return np.where(self.mesh.is_measured, self.measurement_variances, np.inf)

    @cached_property
    def diffusion(self) -> np.ndarray:
        """The variance (nodes, n) that each state gains in unit time during each step."""
        min_diffusion = self.mesh.resolution_variances / self.mesh.spacing
        return np.asarray(min_diffusion + self.process_levels * self.process_profile)

    @property
    def min_variance_factor(self) -> float:
        """The common factor on all variances at which the noisiest state would reach the resolution."""
        variances = self.measurement_variances.mean(axis=0) + self.process_levels * self.mesh.spacing
        return float((self.mesh.resolution_variances / variances).min())
