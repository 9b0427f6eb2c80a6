"""Flaws of a table that no equation should be asked to explain: rounded time stamps and outliers."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.interpolate import CubicSpline

from discover.settings import MAX_OUTLIER_FRACTION, OUTLIER_Z_SCORE
from discover.trajectories.fitting import SystemFit
from discover.trajectories.mesh import Mesh, MeshTrajectory
from discover.trajectories.right_hand_side import linearize_system


def restore_even_times(times: np.ndarray) -> np.ndarray:
    """Return one run's times, made even if they are an even grid rounded to some decimals, as 0, 0.033, 0.067 are."""
    if len(times) < 10 or np.ptp(np.diff(times)) <= 1e-9 * np.ptp(times):
        return times
    steps = np.arange(len(times))
    even = times[0] + np.polyval(np.polyfit(steps, times - times[0], 1), steps)
    for decimals in range(1, 9):
        if np.allclose(times.round(decimals), times, rtol=1e-14, atol=0):
            unit = 10.0**-decimals
            return even if np.abs(even - times).max() < 0.75 * unit < 0.2 * (even[1] - even[0]) else times
    return times


def remove_outliers(mesh: Mesh, fit: SystemFit) -> Mesh | None:
    """Return the whole table's `mesh` less the few values far from what all others predict, or None."""
    steps, fitted = linearize_system(fit.system, fit.trajectory), fit.trajectory.mesh
    kalman_filter = steps.build_filter(fit.noise)
    _, smoothing_errors = kalman_filter.smooth_disturbances(kalman_filter.compute_innovations(steps.defects))
    _, error_variances = kalman_filter.compute_disturbance_variances()
    scores = np.where(fitted.is_measured, smoothing_errors**2 / error_variances, 0.0)
    # An outlier also raises the scores of the adjacent measurements, which blanks or sub-steps may separate from it.
    peaks = scores > OUTLIER_Z_SCORE**2
    for state, measured in enumerate(fitted.is_measured.T):
        column = scores[measured, state]
        peaks[measured, state] &= column >= np.maximum(np.roll(column, 1), np.roll(column, -1))
    nodes, states = np.nonzero(peaks)
    if not 0 < len(nodes) <= MAX_OUTLIER_FRACTION * mesh.measurement_count:
        return None
    values = mesh.values.copy()
    for node, state in zip(nodes.tolist(), states.tolist(), strict=True):
        values[_find_outlier_rows(mesh, fit, node, state), state] = np.nan
    return replace(mesh, values=values) if (np.isnan(values) & mesh.is_measured).any() else None


def _find_outlier_rows(mesh: Mesh, fit: SystemFit, node: int, state: int) -> np.ndarray:
    """Return the rows of the whole table's `mesh` that make the value of `state` at `node` of the fit an outlier.

    In an averaged excerpt, that value is a mean over nearby rows, and the node's own row may be blank.
    """
    row, count = fit.trajectory.mesh.rows[node], int(fit.trajectory.mesh.counts[node, state])
    if count == 1 and mesh.is_measured[row, state]:
        return np.array([row])
    rows = np.flatnonzero(mesh.is_measured[:, state] & (mesh.runs == mesh.runs[row]))
    nearest = int(np.searchsorted(rows, row))
    rows = rows[max(nearest - count, 0) : nearest + count + 1]
    predicted = _predict_from_neighbours(fit.trajectory, node, state, mesh.times[rows])
    variances = fit.noise.compute_measurement_variances(predicted, mesh.runs[rows])
    deviations = np.abs(mesh.values[rows, state] - predicted[:, state]) / np.sqrt(variances[:, state])
    # The prediction's own error must not remove valid rows beside an outlier.
    return np.asarray(rows[deviations > max(OUTLIER_Z_SCORE, deviations.max() / 2)])


def _predict_from_neighbours(trajectory: MeshTrajectory, node: int, state: int, times: np.ndarray) -> np.ndarray:
    """Interpolate `trajectory` at `times` without `node`, where process noise lets it follow an outlier of `state`."""
    mesh, segment_index = trajectory.mesh, np.cumsum(trajectory.mesh.is_start)
    is_usable = mesh.is_measured[:, state] & (segment_index == segment_index[node]) & (mesh.times != mesh.times[node])
    node_times, indices = np.unique(mesh.times[is_usable], return_index=True)
    if len(node_times) < 2:
        return np.tile(trajectory.nodes[node], (len(times), 1))
    return np.asarray(CubicSpline(node_times, trajectory.nodes[is_usable][indices])(times))
