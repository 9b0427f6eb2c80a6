"""Noise levels that differ between runs, estimated from the smoothing spline before any equation is known."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from discover.trajectories.mesh import Mesh, MeshTrajectory
from discover.trajectories.smoothing import smooth
from dynamics.observation.noise_model import NoiseModel
from dynamics.observation.selection import estimate_combined_noise, with_run_scales
from dynamics.observation.series import NORMAL_MEDIAN_DEVIATION, estimate_noise_sd
from pinn.solvers.state_space import FilterNoise

_MIN_LEVEL_RATIO = 2.0  # of the noisiest run to the quietest; below it, one level loses little precision
_MIN_RESIDUAL_FRACTION = 0.5  # of the noise variance; a spline that leaves less is interpolating noise-free data
_MAX_DEVIATION = 3.0  # robust standard deviations of a run
_ITERATION_COUNT = 3  # the pooled spline underfits the quiet runs, which inflates their first levels
_UNIT_NOISE = NoiseModel("normal", 1.0)


@dataclass(frozen=True)
class _RunLevels:
    """One state's `scales` by run under one kind of noise. `min_ratio` bounds their largest ratio from below."""

    scales: np.ndarray
    min_ratio: float
    deviance: float


def smooth_with_run_levels(mesh: Mesh) -> tuple[MeshTrajectory, FilterNoise]:
    """Return the spline of `mesh`. Its own mesh has `run_scales` if a state's noise level differs between runs."""
    spline = smooth(replace(mesh, run_scales=None))
    states = find_heteroscedastic_states(*spline)
    for _ in range(_ITERATION_COUNT if states else 0):
        run_scales = np.ones((mesh.runs.max() + 1, len(mesh.scale)))
        for state in states:
            run_scales[:, state] = min(
                _estimate_run_levels(spline[0], state), key=lambda levels: levels.deviance
            ).scales
        spline = smooth(replace(mesh, run_scales=run_scales))
    return spline


def find_heteroscedastic_states(trajectory: MeshTrajectory, noise: FilterNoise) -> list[int]:
    """Return the states whose residuals about a spline differ between runs, under every kind of noise."""
    mesh = trajectory.mesh
    if mesh.runs[0] == mesh.runs[-1]:
        return []
    residual_fractions = np.nanmean((mesh.values - trajectory.nodes) ** 2 / noise.measurement_variances, axis=0)
    return [
        state
        for state in np.flatnonzero(residual_fractions > _MIN_RESIDUAL_FRACTION).tolist()
        if all(levels.min_ratio > _MIN_LEVEL_RATIO for levels in _estimate_run_levels(trajectory, state))
    ]


def _estimate_run_levels(trajectory: MeshTrajectory, state: int) -> list[_RunLevels]:
    """Estimate the levels under additive, proportional and combined noise."""
    mesh, measured = trajectory.mesh, trajectory.mesh.is_measured[:, state]
    predicted, data, runs = trajectory.nodes[measured, state], mesh.values[measured, state], mesh.runs[measured]
    boundaries = np.flatnonzero(np.diff(runs)) + 1
    is_constant = np.concatenate([np.full(len(run), estimate_noise_sd(run) == 0) for run in np.split(data, boundaries)])
    if is_constant.all():
        return [_RunLevels(np.ones(mesh.runs.max() + 1), 1.0, 0.0)]
    # A run that mostly repeats one value, such as a control that stays at 0, does not show its noise level.
    arrays = predicted[~is_constant], data[~is_constant], runs[~is_constant]
    combined = estimate_combined_noise(
        predicted[~is_constant], data[~is_constant], float(np.sqrt(mesh.quantisation_variances[state])), None
    )
    kinds = (_UNIT_NOISE, replace(combined, floor=1e-3 * mesh.scale[state]), combined)
    return [_estimate_under_noise(replace(kind, scale=1.0), *arrays, mesh.runs.max() + 1) for kind in kinds]


def _estimate_under_noise(
    noise: NoiseModel, predicted: np.ndarray, data: np.ndarray, runs: np.ndarray, run_count: int
) -> _RunLevels:
    """The scales are normalised so that the precisions 1 / scale**2 average 1 over `data`."""
    boundaries = np.flatnonzero(np.diff(runs)) + 1
    residuals = [_clip_outliers(run) for run in np.split(noise.whiten(predicted, data)[0], boundaries)]
    tested = with_run_scales(_UNIT_NOISE, np.concatenate(residuals), np.zeros(len(data)), runs)
    row_scales = tested.scale_factors * np.ones(len(data))
    scales = np.ones(run_count)
    scales[runs] = row_scales * np.sqrt(np.mean(row_scales**-2.0))
    lower_bounds, upper_bounds = zip(
        *map(_compute_level_bounds, residuals, np.split(noise.apply_variance_stabilizer(data), boundaries)), strict=True
    )
    min_ratio = min(max(lower_bounds) / (min(upper_bounds) + 1e-300), row_scales.max() / row_scales.min())
    fitted = replace(noise, scale_factors=row_scales).estimate_scale(predicted, data, len(data))
    return _RunLevels(scales, float(min_ratio), fitted.compute_deviance(predicted, data))


def _compute_level_bounds(residuals: np.ndarray, values: np.ndarray) -> tuple[float, float]:
    """Return the least and the greatest estimate of one run's noise level.

    The spline's `residuals` are too small where it interpolates, and too large where it underfits. Differences of the
    `values` are too large where sampling is coarse. Noise shows in both halves of a run, and a fast transient in one.
    """
    from_differences = estimate_noise_sd(values)
    from_halves = [np.sqrt(np.mean(half**2)) for half in np.array_split(residuals, 2)]
    return min(from_differences, *from_halves), max(from_differences, np.sqrt(np.mean(residuals**2)))


def _clip_outliers(residuals: np.ndarray) -> np.ndarray:
    """Winsorize one run's residuals, so that an outlier or an unresolved spike does not make the run noisy."""
    limit = _MAX_DEVIATION * np.median(np.abs(residuals)) / NORMAL_MEDIAN_DEVIATION
    return np.asarray(residuals.clip(-limit, limit))
