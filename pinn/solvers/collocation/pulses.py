"""Mesh refinement where a pulse may lie between the nodes."""

from __future__ import annotations

import numpy as np
import sympy as sp

from dynamics.models.event_location import MAX_CHANGE, SWITCH, count_events
from pinn.solvers.collocation.iterate import Iterate
from pinn.solvers.collocation.mesh import MAX_WINDOW_COUNT

_SAMPLE_FRACTIONS = np.linspace(0, 1, 5)  # of a window: the start, middle and end of each half
_MAX_REFINEMENT_COUNT = 12
_DEADBAND = 1e-6  # of an event function's largest value


def refine_at_pulses(iterate: Iterate) -> Iterate:
    """Split windows until none may contain an unresolved pulse. The result is `iterate` itself if none is split."""
    for _ in range(_MAX_REFINEMENT_COUNT):
        mesh = iterate.layout.mesh
        is_split = _find_unresolved_windows(iterate) & (mesh.width > 1e-9 * iterate.problem.span)
        split_counts = np.where(is_split, 3, 1)
        if not mesh.window_count < split_counts.sum() <= MAX_WINDOW_COUNT:
            break
        iterate = iterate.split_windows(split_counts)
    return iterate


def _find_unresolved_windows(iterate: Iterate) -> np.ndarray:
    """Return whether each window may have a pulse between its nodes, under the current states and parameters."""
    mesh, right_hand_side = iterate.layout.mesh, iterate.problem.right_hand_side
    events = right_hand_side.events
    if not events:
        return np.zeros(mesh.window_count, bool)
    times = mesh.left[:, None] + mesh.width[:, None] * _SAMPLE_FRACTIONS
    points = mesh.build_points(times.ravel(), np.repeat(np.arange(mesh.window_count), len(_SAMPLE_FRACTIONS)))
    values = right_hand_side.evaluate_events(*iterate.evaluate_arguments(points)).reshape(-1, *times.shape)
    kinds = np.array(events.kinds)[:, None, None]
    with np.errstate(all="ignore"):
        deadbands = _DEADBAND * np.abs(np.nan_to_num(values, posinf=0.0, neginf=0.0)).max(axis=(1, 2), keepdims=True)
        counts = count_events(
            values[..., :-2:2], values[..., 1::2], values[..., 2::2], kinds, deadbands, 2 * MAX_CHANGE
        )
    # The roots of a ramp are resolved with its transition.
    is_counted = [not (kind == SWITCH and formula.has(sp.tanh)) for formula, kind in events.iter_pairs()]
    return np.asarray((counts[is_counted].sum(axis=0) > 1).any(axis=1))
