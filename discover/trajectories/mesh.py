"""The state-space solver's mesh, with what discovery knows of the measurements and of the hidden states."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from discover.symbolic.system import Flux, TermSystem
from dynamics.models.experiments import Signal
from dynamics.observation.variance_components import build_variance_components
from pinn.solvers import state_space
from pinn.solvers.state_space import FilterNoise, Trajectory


@dataclass(frozen=True, eq=False)
class Mesh(state_space.Mesh):
    """`links` gives, for the parent of each hidden state, the flux in its equation whose coefficient stays 1.

    `run_scales` (runs, states) multiplies the measurement noise's standard deviation, and is None if all runs have the
    same noise levels.
    """

    counts: np.ndarray  # (nodes, states): the number of rows of which each value is the mean
    quantisation_variances: np.ndarray  # what rounding, or a detection limit, evidently adds to each state
    links: Mapping[int, Flux] = field(default_factory=dict)
    run_scales: np.ndarray | None = None
    time_offset: float = math.inf  # if finite, the states are smooth in log(time since the run's start + time_offset)
    cost_offset: float = (
        0.0  # the true negative log-likelihood less the Gaussian one, if values are pseudo-observations
    )

    @staticmethod
    def from_table(
        times: np.ndarray, runs: np.ndarray, values: np.ndarray, inputs: Sequence[Sequence[Signal]] = ()
    ) -> Mesh:
        variances = np.array([_estimate_quantisation_variance(column, runs) for column in values.T])
        counts = np.ones(values.shape)
        return Mesh.from_samples(times, runs, values, inputs, counts=counts, quantisation_variances=variances)

    def select_nodes(self, nodes: np.ndarray) -> Mesh:
        return replace(super().select_nodes(nodes), counts=self.counts[nodes])

    def allows(self, system: TermSystem) -> bool:
        """Whether `system` has each of the `links`, with coefficient 1."""
        return all(system.fluxes.get(flux) == 1 for flux in self.links.values())

    def transform_times(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `times` on the axis in which the states are smooth, and their derivatives by that axis.

        The first axis of `times` is over nodes. The new axis has the same total span as the old one.
        """
        if self.time_offset == math.inf:
            return times, np.ones(times.shape)
        origins = self.times[np.searchsorted(self.runs, self.runs)] - self.time_offset
        logarithms = np.log(self.times - origins)
        scale = self.span / (logarithms[self.is_end] - logarithms[self.is_start]).sum()
        elapsed = (times.T - origins).T
        return scale * np.log(elapsed), elapsed / scale

    @cached_property
    def run_weights(self) -> np.ndarray:
        """The relative precision (nodes, states) of one measurement in each node's run."""
        return np.ones(self.values.shape) if self.run_scales is None else self.run_scales[self.runs] ** -2.0

    @cached_property
    def weights(self) -> np.ndarray:
        """The relative precision (nodes, states) of each value, which may be a mean of several measurements."""
        return np.asarray(self.counts * self.run_weights)


MeshTrajectory = Trajectory[Mesh]


def build_noise(
    trajectory: MeshTrajectory, measurement_levels: np.ndarray, process_levels: np.ndarray | None = None
) -> FilterNoise:
    """Return the noise with these levels along `trajectory`. By default, the process noise suits a smoother.

    The equation of a hidden state's parent defines that state, so it has no process noise.
    """
    mesh = trajectory.mesh
    min_variances = mesh.resolution_variances + mesh.quantisation_variances
    components = build_variance_components(
        measurement_levels, trajectory.nodes, mesh.weights, min_variances, mesh.run_scales
    )
    time_scales = mesh.transform_times(mesh.stage_times[:, 1])[1]
    noise = FilterNoise.from_trajectory(trajectory, components, process_levels, time_scales)
    return noise.remove_process_noise(list(mesh.links))


def move_noise(noise: FilterNoise, trajectory: MeshTrajectory) -> FilterNoise:
    """Return the noise with the same levels along another `trajectory`."""
    return build_noise(trajectory, noise.components.levels, noise.process_levels)


def _estimate_quantisation_variance(column: np.ndarray, runs: np.ndarray) -> float:
    """A varying state that repeats a value exactly is known no better than that value's distance from the next."""
    by_run = [run[~np.isnan(run)] for run in np.split(column, np.flatnonzero(np.diff(runs)) + 1)]
    repeated = np.concatenate([[], *(run[1:][np.diff(run) == 0] for run in by_run if len(run) and np.ptp(run))])
    if len(repeated) < 3:
        return 0.0
    values, counts = np.unique(repeated, return_counts=True)
    distances = np.abs(column - values[counts.argmax()])
    return float(distances[distances > 0].min() ** 2 / 12)
