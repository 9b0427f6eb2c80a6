"""The measurements on a mesh of time steps, and a continuous trajectory of the n states over it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np

from dynamics.models.experiments import Signal
from pinn.solvers.state_space.kernels import STAGE_FRACTIONS, STAGE_WEIGHTS

MeshT = TypeVar("MeshT", bound="Mesh")

# No measurement or step is trusted beyond this fraction of a state's scale. Simulated data are seldom more accurate.
_RESOLUTION = 1e-7
_CUBIC_FRACTIONS = np.r_[0.0, STAGE_FRACTIONS]
# Cubic coefficients, in the fraction of a step, from the values at its start and its three stages.
_TO_CUBIC = np.linalg.inv(np.vander(_CUBIC_FRACTIONS, increasing=True))


@dataclass(frozen=True, eq=False)
class Mesh:
    """Nodes in order of run and time. A run consists of segments, each of which has initial states of its own."""

    times: np.ndarray
    is_start: np.ndarray  # whether each node starts a segment. The last node of a segment has a step of length zero.
    values: np.ndarray  # (nodes, n): NaN for a blank, and between the samples
    rows: np.ndarray  # each node's row in the table, or -1
    runs: np.ndarray  # each node's run
    scale: np.ndarray  # (n,): the magnitude of each state
    inputs: Sequence[Sequence[Signal]]  # of each run; empty if there are none

    @classmethod
    def from_samples(
        cls: type[MeshT],
        times: np.ndarray,
        runs: np.ndarray,
        values: np.ndarray,
        inputs: Sequence[Sequence[Signal]] = (),
        **subclass_fields: object,
    ) -> MeshT:
        """Return the mesh with a node at each row of `values` (rows, n), and one segment for each run."""
        root_mean_squares = np.sqrt(np.nanmean(values**2, axis=0))
        scale = np.where(root_mean_squares > 0, root_mean_squares, 1.0)
        is_start, rows = np.r_[True, runs[1:] != runs[:-1]], np.arange(len(times))
        return cls(times, is_start, np.ascontiguousarray(values), rows, runs, scale, inputs, **subclass_fields)

    def select_nodes(self: MeshT, nodes: np.ndarray) -> MeshT:
        return replace(
            self,
            times=self.times[nodes],
            is_start=self.is_start[nodes],
            values=self.values[nodes],
            rows=self.rows[nodes],
            runs=self.runs[nodes],
        )

    def split_by_run(self, values: np.ndarray) -> list[np.ndarray]:
        """Split `values`, whose first axis runs over the nodes, into runs."""
        return np.split(values, np.flatnonzero(np.diff(self.runs)) + 1)

    def split_by_segment(self, values: np.ndarray) -> list[np.ndarray]:
        """Split `values`, whose first axis runs over the nodes, into segments."""
        return np.split(values, np.flatnonzero(self.is_start)[1:])

    def evaluate_exogenous(self, times: np.ndarray) -> np.ndarray:
        """Return time, then each input, stacked along a new first axis. The first axis of `times` is over nodes."""
        if not any(self.inputs):
            return times[None]
        parts = []
        for runs, run_times in zip(self.split_by_run(self.runs), self.split_by_run(times), strict=True):
            parts.append([run_times, *(signal.at(run_times) for signal in self.inputs[runs[0]])])
        return np.hstack(parts)

    @cached_property
    def is_end(self) -> np.ndarray:
        """Whether each node ends a segment."""
        return np.roll(self.is_start, -1)

    @cached_property
    def steps(self) -> np.ndarray:
        """The length of the step after each node."""
        return np.where(self.is_end, 0.0, np.roll(self.times, -1) - self.times)

    @cached_property
    def stage_times(self) -> np.ndarray:
        return self.times[:, None] + self.steps[:, None] * STAGE_FRACTIONS

    @cached_property
    def stage_exogenous(self) -> np.ndarray:
        """Time, then each input, at every stage: (1 + inputs, 3 nodes)."""
        return self.evaluate_exogenous(self.stage_times).reshape(-1, self.stage_times.size)

    @cached_property
    def white_noise_variances(self) -> np.ndarray:
        """The variance with which white noise of unit intensity forces each state at each stage: (nodes, 3n)."""
        durations = np.outer(np.where(self.steps > 0, self.steps, np.inf), STAGE_WEIGHTS)
        return np.repeat(1 / durations, len(self.scale), axis=1)

    @cached_property
    def resolution_variances(self) -> np.ndarray:
        """The least variance of each state's measurements, and of its error over one mean spacing."""
        return (_RESOLUTION * self.scale) ** 2

    @cached_property
    def is_measured(self) -> np.ndarray:
        return ~np.isnan(self.values)

    @cached_property
    def measurement_count(self) -> int:
        return int(self.is_measured.sum())

    @cached_property
    def sample_count(self) -> int:
        """The number of nodes that are rows of the table."""
        return int((self.rows >= 0).sum())

    @cached_property
    def span(self) -> float:
        """The time covered by all runs together."""
        return float(self.steps.sum())

    @property
    def spacing(self) -> float:
        """The mean time between samples."""
        return self.span / (self.sample_count - int(self.is_start.sum()))


@dataclass(frozen=True, eq=False)
class Trajectory(Generic[MeshT]):
    """States at the `nodes` (nodes, n), and states and time derivatives at each step's three stages (nodes, 3, n)."""

    mesh: MeshT
    nodes: np.ndarray
    stages: np.ndarray
    derivatives: np.ndarray

    @cached_property
    def points(self) -> np.ndarray:
        """The states, then time, then the inputs, at every stage: (variables, 3 nodes)."""
        return np.vstack([self.stages.reshape(-1, self.nodes.shape[1]).T, self.mesh.stage_exogenous]).copy("C")

    def move_toward(self, target: Trajectory[MeshT], fraction: float) -> Trajectory[MeshT]:
        """Return the trajectory that lies `fraction` of the way to `target`, which has the same mesh."""
        pairs = ((self.nodes, target.nodes), (self.stages, target.stages), (self.derivatives, target.derivatives))
        return Trajectory(self.mesh, *(start + fraction * (end - start) for start, end in pairs))

    def split_steps(self, substep_counts: np.ndarray) -> Trajectory[MeshT]:
        """Return the same trajectory with step k split into `substep_counts[k]` equal ones."""
        mesh = self.mesh
        parents = np.repeat(np.arange(len(substep_counts)), substep_counts)
        substeps = np.arange(len(parents)) - (np.cumsum(substep_counts) - substep_counts)[parents]
        fractions = (substeps[:, None] + _CUBIC_FRACTIONS) / substep_counts[parents, None]
        cubics = _TO_CUBIC @ np.concatenate([self.nodes[:, None], self.stages], axis=1)
        states = (fractions[..., None] ** np.arange(4)) @ cubics[parents]
        is_original = substeps == 0
        refined = replace(
            mesh.select_nodes(parents),
            times=mesh.times[parents] + fractions[:, 0] * mesh.steps[parents],
            is_start=mesh.is_start[parents] & is_original,
            values=np.where(is_original[:, None], mesh.values[parents], np.nan),
            rows=np.where(is_original, mesh.rows[parents], -1),
        )
        return Trajectory(refined, states[:, 0].copy(), states[:, 1:].copy(), self.derivatives[parents])
