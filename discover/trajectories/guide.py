"""What the network tells PySR: each state's derivative along the data, and the states on which it depends."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from discover.settings import POINT_COUNT_RANGE
from discover.trajectories.mesh import MeshTrajectory
from pinn.solvers.state_space import FilterNoise

_STEP_SIZE = 0.2  # standard deviations: near the data, where the network can be trusted
_CLEAR_SENSITIVITY, _MIN_SENSITIVITY = 0.1, 0.003  # of an equation's largest


@dataclass(frozen=True, eq=False)
class NetworkGuide:
    trajectory: MeshTrajectory
    noise: FilterNoise
    sensitivities: np.ndarray  # from `compute_sensitivities`

    def select_variables(self, slot: int, variables: Sequence[int], is_strict: bool) -> list[int]:
        """Return those of `variables` that may act on one equation. Of time, the network says nothing."""
        limit, row = _CLEAR_SENSITIVITY if is_strict else _MIN_SENSITIVITY, self.sensitivities[slot]
        return [variable for variable in variables if variable >= len(row) or row[variable] >= limit] or list(variables)


def compute_sensitivities(network: Callable[[np.ndarray], np.ndarray], states: np.ndarray) -> np.ndarray:
    """Return how strongly each state acts on each equation, shaped (equations, states). Each row's maximum is 1."""
    points = states[:: 1 + len(states) // POINT_COUNT_RANGE[1]]
    changes = [network(points + step) - network(points) for step in _STEP_SIZE * np.diag(states.std(axis=0))]
    sizes = np.linalg.norm(changes, axis=1).T
    return np.asarray(sizes / (sizes.max(axis=1, keepdims=True) + 1e-300))
