"""The basis of the state networks: time is split into windows, and each window has one small tanh layer.

The hidden layer is fixed, and the same in every window; training solves for the output weights. They are parameterised
by the values that they give at a window's nodes (its left edge and its Radau points). That change of basis is well
conditioned, and makes adjacent windows continuous because they share a node.
"""

from __future__ import annotations

import numpy as np
from numpy.polynomial import legendre

UNIT_COUNT = 10  # hidden units of a window, and also its collocation points
# Small hidden weights put the units' poles far from the window, so that ten units approximate a smooth function to
# about ten digits. Distributing the poles around the window keeps the units linearly independent in float64.
_ANGLES = np.linspace(0.3, 2.8, UNIT_COUNT)
HIDDEN_WEIGHTS = 0.23 * np.sin(_ANGLES)
HIDDEN_BIASES = np.cos(_ANGLES)

# Radau points include the right edge, so stiff transients are damped and do not oscillate.
_RADAU_POINTS = np.sort(legendre.legroots([0] * (UNIT_COUNT - 1) + [-1, 1]).real)
NODES = np.r_[-1.0, _RADAU_POINTS[:-1], 1.0]
QUADRATURE_WEIGHTS = (1 + NODES[1:]) / (
    2 * UNIT_COUNT**2 * legendre.legval(NODES[1:], [0] * (UNIT_COUNT - 1) + [1]) ** 2
)


def evaluate_features(positions: np.ndarray) -> np.ndarray:
    """Return a constant and the hidden units at `positions` in [-1, 1], shaped (positions, UNIT_COUNT + 1)."""
    return np.c_[np.ones(len(positions)), np.tanh(positions[:, None] * HIDDEN_WEIGHTS + HIDDEN_BIASES)]


# Too ill-conditioned to invert, but solving with it is backward stable, which suffices for smooth functions.
NODE_FEATURES = evaluate_features(NODES)


def evaluate_nodal_basis(positions: np.ndarray) -> np.ndarray:
    """Return the weight of each node's value in the output at `positions` in [-1, 1], shaped (*positions, nodes)."""
    basis = np.linalg.solve(NODE_FEATURES.T, evaluate_features(positions.ravel()).T).T
    return np.ascontiguousarray(basis).reshape(*positions.shape, UNIT_COUNT + 1)


_FEATURE_DERIVATIVES = np.c_[np.zeros(UNIT_COUNT + 1), HIDDEN_WEIGHTS * (1 - NODE_FEATURES[:, 1:] ** 2)]
DIFFERENTIATION_MATRIX = np.linalg.solve(NODE_FEATURES.T, _FEATURE_DERIVATIVES.T).T.copy()
"""Row i gives the output's derivative by position at node i, from the values at all nodes."""
