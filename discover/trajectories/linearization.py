"""The likelihood near a fitted system, as a regression for one of its equations or for all of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.interpolate import make_interp_spline

from discover.proposal.fluxes import JointRegression
from discover.proposal.regression import Regression, build_matrix_regression
from discover.settings import POINT_COUNT_RANGE, POINT_SPACING
from discover.symbolic.system import TermSystem
from discover.trajectories.mesh import Mesh, MeshTrajectory
from discover.trajectories.right_hand_side import linearize_system
from pinn.solvers.state_space import FilterNoise, KalmanFilter, LinearizedSteps

Whitener = Callable[[np.ndarray], np.ndarray]
"""Maps forcings of one equation (columns, stage points) to changes in the whitened residuals (rows, columns)."""


@dataclass(eq=False)
class SystemLinearization:
    """`is_autonomous` says that no term depends on time or on an input that varies."""

    system: TermSystem
    trajectory: MeshTrajectory
    noise: FilterNoise
    is_autonomous: bool

    def __reduce__(self) -> tuple[object, ...]:
        """A worker recomputes the cached arrays, which are larger than these."""
        return SystemLinearization, (self.system, self.trajectory, self.noise, self.is_autonomous)

    @cached_property
    def points(self) -> np.ndarray:
        """The points (variables, points) of `build_regression`."""
        if self._interpolation is None:
            return self.trajectory.points
        return np.ascontiguousarray(self.trajectory.points[:, self._interpolation[0]])

    def build_regression(self, slot: int, is_screened: bool = False) -> Regression:
        """Return the regression for the equation at `slot`. If it `is_screened`, thousands of terms pass through it."""
        is_costly = is_screened and self._interpolation is None
        # A hidden state has no measurements of its own. Otherwise the marginal model is cheaper, and is valid however
        # wrong the other equations are, while the joint one is more precise once they are right.
        if self.trajectory.mesh.links or not (is_costly or self.noise.has_process_noise[slot]):
            whiten, residuals = self._build_joint_model(slot)
        else:
            whiten, residuals = self._steps.build_marginal_model(self.noise, slot)
        values, min_variance = self._steps.linearization.values[slot], self.noise.min_variance_factor
        if self._interpolation is None:
            return Regression(self.points, whiten, whiten(values[None])[:, 0] - residuals, min_variance, len(residuals))
        indices, basis = self._interpolation
        return build_matrix_regression(self.points, whiten(basis), values[indices], residuals, min_variance)

    def reduce_process_noise(self) -> SystemLinearization:
        """Return it with a tenth of the process noise's sd, so that what that noise absorbs shows in the residuals."""
        noise = replace(self.noise, process_levels=self.noise.process_levels / 100)
        return SystemLinearization(self.system, self.trajectory, noise, self.is_autonomous)

    def build_joint_regression(self) -> JointRegression:
        """Return the regression for the coefficients of all equations."""
        project = self._build_projection(np.arange(len(self.system.fluxes)))

        def whiten(slot: int, forcings: np.ndarray) -> np.ndarray:
            return project(self._whiten_forcings(slot, forcings))

        residuals = project(self._whitened_increments[:, -1:].copy())[:, 0]
        return JointRegression(self.trajectory.points, whiten, residuals, self.noise.min_variance_factor)

    def _build_joint_model(self, slot: int) -> tuple[Whitener, np.ndarray]:
        """Use all states' measurements, with the parameters that are not in this equation free."""
        project = self._build_projection(self._steps.parameter_jacobian[slot][0])
        residuals = project(self._whitened_increments[:, -1:].copy())[:, 0]
        return lambda forcings: project(self._whiten_forcings(slot, forcings)), residuals

    def _whiten_forcings(self, slot: int, forcings: np.ndarray) -> np.ndarray:
        response = self._steps.get_equation_response(slot)
        return self._kalman_filter.whiten(response @ forcings.T.reshape(len(response), 3, len(forcings)))

    def _build_projection(self, excluded: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Return the function that removes, in place, the effect of all parameters but those at `excluded`."""
        others = np.delete(self._whitened_increments[:, :-1], excluded, axis=1)
        others = others / (np.linalg.norm(others, axis=0) + 1e-150)
        eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(others.T @ others))
        basis = others @ (eigenvectors[:, eigenvalues > 1e-10] / np.sqrt(eigenvalues[eigenvalues > 1e-10]))

        def project(columns: np.ndarray) -> np.ndarray:
            if basis.size:
                columns -= basis @ (basis.T @ columns)
            return columns

        return project

    @cached_property
    def _steps(self) -> LinearizedSteps[Mesh]:
        return linearize_system(self.system, self.trajectory)

    @cached_property
    def _kalman_filter(self) -> KalmanFilter:
        return self._steps.build_filter(self.noise)

    @cached_property
    def _whitened_increments(self) -> np.ndarray:
        """The residuals' derivatives by each parameter, and last the residuals."""
        return self._kalman_filter.whiten(self._steps.increments.copy())

    @cached_property
    def _interpolation(self) -> tuple[np.ndarray, np.ndarray] | None:
        return build_interpolation(self.trajectory, self.is_autonomous)


def build_interpolation(trajectory: MeshTrajectory, is_autonomous: bool) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the indices of some stage points, and the basis (indices, stage points) that interpolates between them.

    A proposal differs from the present equation by a smooth function of the states, so it needs to be evaluated at
    only a few points. It is None if too many are needed.
    """
    mesh, (min_count, max_count) = trajectory.mesh, POINT_COUNT_RANGE
    stage_indices = np.arange(mesh.stage_times.size).reshape(-1, 3)
    segments = [
        indices[steps > 0].ravel()
        for indices, steps in zip(*map(mesh.split_by_segment, (stage_indices, mesh.steps)), strict=True)
    ]
    segments = [indices for indices in segments if len(indices)]
    states = trajectory.stages.reshape(mesh.stage_times.size, -1)
    states = states / (states.std(axis=0) + 1e-9 * mesh.scale)
    distances = [np.abs(np.diff(states[indices], axis=0)).max(axis=1) for indices in segments]
    point_count, total_distance = sum(map(len, segments)), sum(float(steps.sum()) for steps in distances) + 1e-300
    count = max(total_distance / POINT_SPACING, min_count) if is_autonomous else point_count
    if not min(count, point_count) <= (2 * max_count if is_autonomous else max_count) or len(segments) > max_count // 4:
        return None
    count = min(count, max_count)
    times = mesh.transform_times(mesh.stage_times)[0].ravel()
    selections = []
    for indices, steps in zip(segments, distances, strict=True):
        # Two thirds of the points are spread evenly along the trajectory's length, and the rest over its rows.
        positions = np.r_[0.0, np.cumsum(2 * steps / total_distance + 1 / point_count)] * count / 3
        levels = np.linspace(0, positions[-1], 4 + int(positions[-1]))
        is_complete = count >= point_count or len(levels) >= len(indices)
        selections.append(indices if is_complete else indices[np.unique(np.searchsorted(positions, levels))])
    selected = np.concatenate(selections)
    basis, end = np.zeros((len(selected), len(times))), 0
    for indices, selection in zip(segments, selections, strict=True):
        start, end = end, end + len(selection)
        block = np.eye(len(selection))
        if len(selection) < len(indices):
            spline = make_interp_spline(times[selection], block, min(3, len(selection) - 1), check_finite=False)
            block = spline(times[indices]).T
        basis[start:end, indices] = block
    return selected, basis
