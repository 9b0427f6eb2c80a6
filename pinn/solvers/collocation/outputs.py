"""The trained networks as arrays. They are evaluated in NumPy, since torch takes seconds to load."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from pinn.estimation.splines import SoftClip
from pinn.solvers.collocation.nodes import HIDDEN_BIASES, HIDDEN_WEIGHTS, NODE_FEATURES, evaluate_features

if TYPE_CHECKING:
    from pinn.solvers.collocation.iterate import Iterate
    from pinn.solvers.collocation.network import WindowedNetwork


@dataclass(frozen=True)
class Weights:
    """A network from time to values in the user's units. Outside its span, it is constant at its end values."""

    edges: np.ndarray
    nodes: np.ndarray  # (windows, nodes, outputs): the values before the clip
    limits: tuple[float, float, float] = (-np.inf, np.inf, 1.0)  # the fields of a `SoftClip`

    def at(self, times: ArrayLike) -> np.ndarray:
        """Return the values, shaped (times, outputs)."""
        clipped_times = np.atleast_1d(times).clip(self.edges[0], self.edges[-1])
        windows = self.edges[1:-1].searchsorted(clipped_times)
        features = evaluate_features(2 * (clipped_times - self.edges[windows]) / np.diff(self.edges)[windows] - 1)
        output = np.einsum("nf,nfo->no", features, np.linalg.solve(NODE_FEATURES, self.nodes)[windows])
        return np.asarray(SoftClip(*self.limits).apply(output))

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that a result saves, which are the arguments of `WindowedNetwork`."""
        low, high, softness = self.limits
        # Flags replace infinite bounds, which strict JSON cannot represent.
        limits = np.r_[np.isfinite([low, high]), np.nan_to_num([low, high], posinf=0, neginf=0), softness]
        weights = np.linalg.solve(NODE_FEATURES, self.nodes)
        return {
            "weights": weights,
            "edges": self.edges,
            "gain": HIDDEN_WEIGHTS,
            "bias": HIDDEN_BIASES,
            "limits": limits,
        }

    def to_torch(self) -> WindowedNetwork:
        from pinn.solvers.collocation.network import WindowedNetwork

        return WindowedNetwork(**self.to_arrays())


def export_state_weights(iterate: Iterate, run_index: int) -> Weights:
    mesh = iterate.layout.mesh
    windows = slice(*mesh.run_starts[run_index : run_index + 2])
    return Weights(mesh.edges[run_index], iterate.nodes[mesh.nodes[windows]])
