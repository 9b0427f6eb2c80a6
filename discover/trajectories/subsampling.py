"""A long table cut down to a given number of samples, so that time and memory stay bounded.

Neighbouring rows are averaged where the states change slowly, which loses almost no information. If that is not enough,
the most informative segments are kept.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from discover.trajectories.mesh import Mesh, MeshTrajectory

_STRIDES = np.geomspace(0.005, 0.3, 12)  # how far a state may move within one average, in standard deviations
_SEGMENT_COUNT = 16  # enough to cover the states, each long enough to show how they change
_MAX_CANDIDATE_COUNT = 400


def subsample_mesh(spline: MeshTrajectory, max_count: int) -> Mesh:
    """Return at most about `max_count` samples of the mesh that `spline` smooths."""
    if len(spline.nodes) <= max_count:
        return spline.mesh
    mesh = _average_rows(spline, max_count)
    return mesh if len(mesh.times) <= 1.1 * max_count else _select_segments(mesh, spline.nodes[mesh.rows], max_count)


def _average_rows(spline: MeshTrajectory, max_count: int) -> Mesh:
    """Each kept row takes the spline's value plus its neighbours' mean residual, so curvature leaves no bias."""
    mesh, nodes = spline.mesh, spline.nodes
    signals = np.column_stack([nodes, *mesh.evaluate_exogenous(mesh.times)[1:]])
    sds = signals.std(axis=0) + 1e-9 * np.abs(signals).max(axis=0) + 1e-300
    relative_changes = (np.abs(np.diff(signals, axis=0, prepend=signals[:1])) / sds).max(axis=1)
    is_boundary = mesh.is_start | mesh.is_end
    for stride in _STRIDES:
        fractions = np.minimum(relative_changes / stride + 0.2 * max_count / len(nodes), 1.0)
        kept = np.flatnonzero(is_boundary | (np.diff(np.floor(np.cumsum(fractions)), prepend=0) > 0))
        if len(kept) <= max_count:
            break
    starts = np.r_[0, (kept[:-1] + kept[1:]) // 2 + 1]
    counts = np.add.reduceat(mesh.is_measured.astype(float), starts)
    values = nodes[kept] + np.add.reduceat(np.nan_to_num(mesh.values - nodes), starts) / np.where(
        counts, counts, np.nan
    )
    return replace(mesh.select_nodes(kept), values=values, counts=np.maximum(counts, 1.0))


def _select_segments(mesh: Mesh, states: np.ndarray, max_count: int) -> Mesh:
    """Greedily select the segments that add most to the determinant of a quadratic regression."""
    runs = mesh.split_by_segment(np.arange(len(states)))
    segments = [segment for run in runs for segment in np.array_split(run, 1 + len(run) * _SEGMENT_COUNT // max_count)]
    segments = segments[:: 1 + len(segments) // _MAX_CANDIDATE_COUNT]
    scores = (states - states.mean(axis=0)) / (states.std(axis=0) + 1e-9 * mesh.scale)
    features = np.column_stack([np.ones(len(scores)), scores, scores**2, scores * np.roll(scores, 1, axis=1)])
    grams = np.array([features[segment].T @ features[segment] for segment in segments])
    total, chosen = 1e-3 * np.eye(features.shape[1]), list[int]()
    while sum(len(segments[index]) for index in chosen) < max_count and len(chosen) < len(segments):
        gains = np.linalg.slogdet(total + grams)[1]
        gains[chosen] = -np.inf
        chosen.append(int(gains.argmax()))
        total = total + grams[chosen[-1]]
    kept = np.concatenate([segments[index] for index in sorted(chosen)])
    return replace(mesh.select_nodes(kept), is_start=mesh.is_start[kept] | (np.diff(kept, prepend=-2) > 1))
