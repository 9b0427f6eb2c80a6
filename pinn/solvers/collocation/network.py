"""The network of `nodes.py` as a torch module. No fit needs it: it is built on request."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import ArrayLike

from pinn.estimation.splines import SoftClip


class WindowedNetwork(torch.nn.Module):
    """Maps times shaped (n,) to values shaped (n, outputs). Outside its span, it is constant at its end values.

    `WindowedNetwork(**network.state_dict())` rebuilds it, from tensors, arrays or nested lists.
    """

    edges: torch.Tensor
    gain: torch.Tensor
    bias: torch.Tensor
    limits: torch.Tensor

    def __init__(self, edges: ArrayLike, gain: ArrayLike, bias: ArrayLike, weights: ArrayLike, limits: ArrayLike):
        super().__init__()
        for name, value in {"edges": edges, "gain": gain, "bias": bias, "limits": limits}.items():
            self.register_buffer(name, torch.tensor(np.asarray(value, float)))
        self.weights = torch.nn.Parameter(torch.tensor(np.asarray(weights, float)), requires_grad=False)

    def forward(self, t: torch.Tensor) -> torch.Tensor:
        t = t.clamp(self.edges[0], self.edges[-1])
        window = (torch.searchsorted(self.edges, t.detach()) - 1).clamp(min=0)
        left, right = self.edges[window], self.edges[window + 1]
        units = torch.tanh((2 * (t - left) / (right - left) - 1)[..., None] * self.gain + self.bias)
        hidden = torch.cat([torch.ones_like(units[..., :1]), units], dim=-1)
        has_low, has_high, low, high, softness = self.limits.tolist()
        output = torch.einsum("nf,nfo->no", hidden, self.weights[window])
        limits = low if has_low else -np.inf, high if has_high else np.inf, softness
        return SoftClip(*limits).apply(output, torch.nn.functional.softplus)

    def at(self, times: ArrayLike) -> np.ndarray:
        """Evaluate `forward` on a NumPy array."""
        batches = torch.tensor(np.ascontiguousarray(times, float)).split(100_000)
        with torch.no_grad():
            return torch.cat([self(batch) for batch in batches]).numpy()
