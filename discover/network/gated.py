"""The network: one hidden layer of gated tanh units and a linear output layer.

A unit is  g1 * g2 * g3 * tanh(a . x + b),  in which each gate is a state or the number 1.
Gates let a few units do what a plain layer needs hundreds for, since most rates are
products. A unit with a = 0 and a saturated bias is a plain product.

The inputs are clamped to a box well outside the data. The network is therefore bounded
and Lipschitz, so its solutions exist for all time.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

GATES = 3  # mass action seldom goes beyond three reactants
SATURATED = 20.0  # tanh of this is 1 in float64


@dataclass(frozen=True)
class Units:
    """Hidden units, one a row."""

    gates: np.ndarray  # (units, GATES): 0 for the number 1, or 1 + a state's index
    slopes: np.ndarray  # (units, states)
    biases: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> Units:
        return Units(self.gates[rows], self.slopes[rows], self.biases[rows])

    def __len__(self) -> int:
        return len(self.biases)

    @property
    def curved(self) -> np.ndarray:
        """False for the plain products."""
        return np.asarray(self.slopes.any(axis=1))

    @staticmethod
    def join(parts: list[Units]) -> Units:
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return Units(*map(np.concatenate, columns))


@dataclass(frozen=True)
class GatedNetwork:
    """Maps scaled states (n, states) to their slopes. It is plain NumPy, as its training needs no autograd."""

    units: Units
    output: np.ndarray  # (units, states)
    box: np.ndarray  # (2, states): low, then high

    def __call__(self, states: np.ndarray) -> np.ndarray:
        return self.hidden(states) @ self.output

    def hidden(self, states: np.ndarray) -> np.ndarray:
        activation, gates = self._factors(states)
        return np.asarray(activation * gates.prod(axis=0)).T

    def jacobian(self, states: np.ndarray) -> np.ndarray:
        """d slope_i / d state_j as (n, i, j)."""
        activation, gates = self._factors(states)
        size = states.shape[1]
        picks = np.eye(size + 1)[self.units.gates, 1:]
        chains = [((1 - activation**2) * gates.prod(axis=0), self.units.slopes)]
        chains += [(activation * gates[k - 1] * gates[k - 2], picks[:, k]) for k in range(GATES)]
        total = np.zeros((len(states), size * size))
        for outer, inner in chains:
            total += outer.T @ (self.output[:, :, None] * inner[:, None, :]).reshape(-1, size * size)
        inside = (states > self.box[0]) & (states < self.box[1])
        return np.asarray(total.reshape(-1, size, size) * inside[:, None, :])

    def _factors(self, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Activations (units, n) and gates (GATES, units, n): whole rows are quick to gather."""
        padded = np.ones((states.shape[1] + 1, len(states)))
        padded[1:] = np.minimum(np.maximum(states, self.box[0]), self.box[1]).T
        activation = np.tanh(self.units.slopes @ padded[1:] + self.units.biases[:, None])
        return activation, padded.take(self.units.gates.T, axis=0)
