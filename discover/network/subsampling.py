"""The part of a long table on which the weights are trained, so that the cost of training is bounded."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.spatial.distance import cdist

from discover.network.grid import TimeGrid

_LENGTH = 100  # samples in a stretch: enough that its unknown start costs little
_SMALL_MOVE = 0.05  # in standard deviations of a state: a step that needs no sub-steps
_MOST_LANDMARKS = 20_000  # states whose distances are tracked, which bounds the cost of choosing


def cut_down(grid: TimeGrid, most: int) -> TimeGrid:
    """At most about `most` samples: thinned while the motion stays resolved, then the most varied stretches."""
    if len(grid) <= most:
        return grid
    thinned = grid[:: _stride(grid, most)]
    places = np.arange(len(thinned)) - np.searchsorted(thinned.runs, thinned.runs)
    stretches = np.cumsum(places % _LENGTH == 0) - 1
    usable = np.bincount(stretches)[stretches] > 1
    if len(thinned) > most:
        usable &= _most_varied(thinned.filled(), stretches, most)
        thinned = replace(thinned, runs=stretches)
    part = thinned[usable]
    # A state that is seldom measured must not drop out of training.
    return part if np.all(part.changes() >= np.minimum(grid.changes(), _LENGTH // 4)) else grid


def _stride(grid: TimeGrid, most: int) -> int:
    states = grid.filled()

    def squared_move(lag: int) -> np.ndarray:
        return np.asarray(np.mean((states[lag:] - states[:-lag])[grid.runs[lag:] == grid.runs[:-lag]] ** 2, axis=0))

    stride, longest = 1, min(run.stop - run.start for run in grid.run_slices()) // _LENGTH
    noise = squared_move(1)
    while len(grid) > most * stride and 2 * stride <= longest:
        if np.max(squared_move(2 * stride) - noise) > _SMALL_MOVE**2:
            break
        stride *= 2
    return stride


def _most_varied(states: np.ndarray, stretches: np.ndarray, most: int) -> np.ndarray:
    """A mask of whole stretches, each chosen for the state farthest from all that were chosen before it."""
    landmarks = np.arange(0, len(states), len(states) // _MOST_LANDMARKS + 1)
    distances, chosen = np.full(len(landmarks), np.inf), np.zeros(len(states), dtype=bool)
    while np.count_nonzero(chosen) < most and not chosen[landmarks].all():
        members = stretches == stretches[landmarks[distances.argmax()]]
        chosen |= members
        distances = np.minimum(distances, cdist(states[landmarks], states[members][::2]).min(axis=1))
        distances[members[landmarks]] = -1.0
    return chosen
