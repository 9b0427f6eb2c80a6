"""A first trajectory and noise level, before any equation is known: a quintic smoothing spline for each state.

The spline is the Kalman smoother of a twice-integrated random walk, so blanks and uneven times need no care. Its
roughness and the kind of noise are chosen by likelihood, and the roughness is raised where the jerk is large.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy.interpolate import CubicHermiteSpline
from scipy.ndimage import uniform_filter1d

from discover.proposal.regression import compute_gaussian_cost
from discover.trajectories.mesh import Mesh, MeshTrajectory, build_noise
from dynamics.observation.variance_components import ADDITIVE, PROPORTIONAL
from pinn.solvers.state_space import FilterNoise, KalmanFilter, Trajectory

SmoothRun = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Times, with the states and the derivatives at them."""

_ROUGHNESSES = 10.0 ** np.arange(-10, 5)
_ORDERS = np.arange(3)
_LAG = _ORDERS - _ORDERS[:, None]
_COVARIANCE_POWERS = 5 - _ORDERS - _ORDERS[:, None]
_FACTORIALS = np.array([1, 1, 2])
# Quintic coefficients, in the fraction of a step, from the value and two derivatives at each end.
_QUINTIC = np.linalg.inv(
    [[np.polynomial.Polynomial.basis(p).deriv(d)(end) for p in range(6)] for end in (0, 1) for d in _ORDERS]
)
_MAX_RELATIVE_SD = 0.3
_MIN_STEP_RATIO = 30.0  # of the longest step to the first; below it, the adaptive roughness suffices


def smooth(mesh: Mesh) -> tuple[MeshTrajectory, FilterNoise]:
    """Return the spline of every state, and the noise that it leaves."""
    return _fit_splines(mesh)[1:]


def select_time_axis(mesh: Mesh) -> Mesh:
    """Return `mesh` with a logarithmic time axis if its rows are log-spaced, and splines fit better on that axis."""
    steps = mesh.steps[mesh.steps > 0]
    first_step = float(np.median([run[run > 0][0] for run in mesh.split_by_run(mesh.steps) if run.any()]))
    if steps.max() < _MIN_STEP_RATIO * first_step:
        return mesh
    return min(mesh, replace(mesh, time_offset=first_step), key=lambda option: _fit_splines(option)[0])


def _fit_splines(mesh: Mesh) -> tuple[float, MeshTrajectory, FilterNoise]:
    """Return the negative log-likelihood too."""
    times, (stage_times, time_scales) = mesh.transform_times(mesh.times)[0], mesh.transform_times(mesh.stage_times)
    steps = np.where(mesh.is_end, 0.0, np.roll(times, -1) - times)
    count, total_cost = mesh.values.shape[1], 0.0
    levels, jets = np.zeros((2, count)), np.empty((len(times), 3, count))
    for state, scale in enumerate(mesh.scale):
        spline = _Spline(mesh.is_start, steps / mesh.spacing, mesh.values[:, state] / scale, mesh.weights[:, state])
        cost, jet, kind, variance = spline.fit()
        total_cost += cost
        jets[:, :, state] = jet * scale
        levels[kind, state] = variance * (scale**2 if kind == ADDITIVE else 1)
    step_powers = (steps / mesh.spacing)[:, None, None] ** _ORDERS[:, None]
    next_jets = np.where((steps > 0)[:, None, None], np.roll(jets, -1, axis=0), jets)
    coefficients = _QUINTIC @ np.concatenate([jets * step_powers, next_jets * step_powers], axis=1)
    lengths = np.where(steps > 0, steps, np.inf)[:, None]
    powers = ((stage_times - times[:, None]) / lengths)[..., None] ** np.arange(6)
    derivatives = (powers[..., :-1] * np.arange(1, 6)) @ coefficients[:, 1:] / (lengths * time_scales)[..., None]
    trajectory = Trajectory(mesh, jets[:, 0].copy(), powers @ coefficients, derivatives)
    return total_cost, trajectory, build_noise(trajectory, levels)


def interpolate_trajectory(
    mesh: Mesh, curves: Mapping[int, SmoothRun], levels: np.ndarray
) -> tuple[MeshTrajectory, FilterNoise]:
    """Return the trajectory through a smoother's curve for each run, given its additive and proportional variances."""
    parts = []
    for run, times, stages in zip(*map(mesh.split_by_run, (mesh.runs, mesh.times, mesh.stage_times)), strict=True):
        spline = CubicHermiteSpline(*curves[run[0]])
        parts.append((spline(times), spline(stages), spline(stages, 1)))
    trajectory = Trajectory(mesh, *map(np.concatenate, zip(*parts, strict=True)))
    return trajectory, build_noise(trajectory, levels)


class _Spline:
    """One state in units of its size, with time in units of the mean spacing."""

    def __init__(self, is_start: np.ndarray, steps: np.ndarray, values: np.ndarray, weights: np.ndarray):
        self.is_start, self.is_measured, self.weights = is_start, ~np.isnan(values), weights
        nodes = np.arange(len(values))
        self.values = np.interp(nodes, nodes[self.is_measured], values[self.is_measured])
        self.steps = steps
        steps = self.steps[:, None, None]
        self.transitions = np.triu(steps ** np.abs(_LAG) / _FACTORIALS[np.abs(_LAG)])
        self.process = steps**_COVARIANCE_POWERS / (_COVARIANCE_POWERS * np.outer(_FACTORIALS[::-1], _FACTORIALS[::-1]))
        self.increments = np.zeros((len(values), 3))
        self.increments[:, 0] = self.values - np.roll(self.values, -1)

    def fit(self) -> tuple[float, np.ndarray, int, float]:
        """Return the cost, the value and two derivatives at each node, the kind of noise, and its variance."""
        profiles = {ADDITIVE: np.ones(len(self.values)), PROPORTIONAL: uniform_filter1d(self.values**2, 3) + 1e-6}
        roughness_profile, roughnesses = np.ones(len(self.values)), _ROUGHNESSES
        for _ in range(3):
            trials = [
                (*self._compute_cost(profile, roughness * roughness_profile), kind, roughness)
                for kind, profile in profiles.items()
                for roughness in roughnesses
            ]
            # Beyond this, large values would pass for noise just because they are large.
            allowed = (trial for trial in trials if trial[2] == ADDITIVE or trial[1] < _MAX_RELATIVE_SD**2)
            cost, variance, kind, roughness = min(allowed)
            kalman_filter = self._build_filter(profiles[kind], roughness * roughness_profile)
            jets = kalman_filter.smooth_states(self.increments)
            jets[:, 0] += self.values
            jerks = (np.roll(jets[:, 2], -1) - jets[:, 2]) / np.where(self.steps > 0, self.steps, np.inf)
            mean_squared_jerks = np.abs(uniform_filter1d(jerks**2, 7)) + 1e-300
            roughness_profile = (mean_squared_jerks / np.median(mean_squared_jerks)).clip(1.0, 1e8) ** 0.75
            roughnesses = _ROUGHNESSES[(1e-5 * roughness < _ROUGHNESSES) & (50 * roughness > _ROUGHNESSES)]
        return cost, jets, kind, variance

    def _build_filter(self, profile: np.ndarray, roughness: np.ndarray) -> KalmanFilter:
        variances = np.full((len(profile), 3), np.inf)
        variances[self.is_measured, 0] = (profile / self.weights)[self.is_measured]
        prior = np.full(3, 1e6 * max(1.0, roughness.max() ** 0.5))
        return KalmanFilter(self.transitions, self.process * roughness[:, None, None], variances, self.is_start, prior)

    def _compute_cost(self, profile: np.ndarray, roughness: np.ndarray) -> tuple[float, float]:
        """Return the cost, given the first three measurements of each segment, and the noise's variance."""
        kalman_filter = self._build_filter(profile, roughness)
        innovations = kalman_filter.compute_innovations(self.increments)
        earlier_counts = np.cumsum(self.is_measured) - self.is_measured
        is_scored = (earlier_counts - np.maximum.accumulate(np.where(self.is_start, earlier_counts, 0)) >= 3)[
            self.is_measured
        ]
        is_scored |= not is_scored.any()
        squares, count = float(np.sum(innovations[is_scored] ** 2)), int(is_scored.sum())
        cost = (
            compute_gaussian_cost(squares, count, 1e-20)
            - np.log(kalman_filter.inverse_sds[self.is_measured, 0][is_scored]).sum()
        )
        return float(np.nan_to_num(cost, nan=np.inf)), squares / count
