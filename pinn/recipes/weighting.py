"""Adaptive loss weights. A scheme is called once per epoch with the terms, and returns a factor for each square."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch

from pinn.recipes.loss import PHYSICS

Weighting = Callable[[torch.Tensor], torch.Tensor]
_TINY = 1e-300  # prevents division by zero


class TangentKernel:
    """Gives every kind of term the same mean eigenvalue of the neural tangent kernel, and so the same decay rate.

    The mean eigenvalue is the trace of J J' over the row count, which Hutchinson's estimator gives without forming J.
    """

    UPDATE_INTERVAL = 100  # epochs: the kernel changes slowly, and each probe vector costs a backward pass

    def __init__(
        self, kinds: torch.Tensor, weights: Sequence[torch.Tensor], rng: np.random.Generator, probe_count: int = 4
    ):
        self.kinds, self.weights, self.rng, self.probe_count = kinds, weights, rng, probe_count
        self.call_count = 0

    def __call__(self, terms: torch.Tensor) -> torch.Tensor:
        if self.call_count % self.UPDATE_INTERVAL == 0:
            rates = self._estimate_decay_rates(terms)
            self.factors = (rates.sum() + _TINY) / (rates + 1e-12 * rates.sum() + _TINY)[self.kinds]
        self.call_count += 1
        return self.factors

    def _estimate_decay_rates(self, terms: torch.Tensor) -> torch.Tensor:
        """Return `probe_count` times the mean eigenvalue of each kind of term."""
        rates = terms.new_zeros(int(self.kinds.max()) + 1)
        for kind in self.kinds.unique():
            mask = self.kinds == kind
            for probe in terms.new_tensor(self.rng.choice([-1.0, 1.0], (self.probe_count, len(terms)))):
                gradients = torch.autograd.grad(terms, self.weights, probe * mask, retain_graph=True, allow_unused=True)
                squared_norm = sum(gradient.square().sum() for gradient in gradients if gradient is not None)
                rates[kind] += squared_norm / mask.sum()
        return rates


class SelfAdaptive:
    """Updates each term's factor by gradient ascent on the loss, so that it grows fastest at the largest residuals."""

    RATE = 1e-2  # the increase of the mean factor per epoch: slow relative to the training of the networks

    def __init__(self, kinds: torch.Tensor):
        self.factors = torch.ones_like(kinds, dtype=torch.float64)

    def __call__(self, terms: torch.Tensor) -> torch.Tensor:
        gradient = terms.detach() ** 2
        self.factors = self.factors + self.RATE * gradient / (gradient.mean() + _TINY)
        return self.factors


class ResidualBased:
    """Residual-based attention: an exponentially weighted sum of |ODE residual| / its maximum. Needs no gradient."""

    DECAY, RATE = 0.999, 0.01  # a time constant of 1000 epochs, and attention below RATE / (1 - DECAY) = 10

    def __init__(self, kinds: torch.Tensor):
        self.is_physics = kinds == PHYSICS
        self.attention = torch.ones_like(kinds, dtype=torch.float64)

    def __call__(self, terms: torch.Tensor) -> torch.Tensor:
        magnitudes = terms.detach().abs() * self.is_physics
        attention = self.DECAY * self.attention + self.RATE * magnitudes / (magnitudes.max() + _TINY)
        self.attention = attention.where(self.is_physics, 1.0)
        return self.attention**2


class Causal:
    """Weights an ODE residual by exp(-causality * the loss at earlier times).

    `causality` increases whenever all factors are near 1. `time_fractions` gives each term's time, scaled to [0, 1].
    """

    BIN_COUNT = 32  # over the time span: about three of the default 100 points in each bin
    MAX_CAUSALITY = 100.0  # a factor then decays once earlier residuals total a tenth of a state's scale

    def __init__(self, kinds: torch.Tensor, time_fractions: torch.Tensor):
        self.is_physics = kinds == PHYSICS
        self.bins = (time_fractions * self.BIN_COUNT).long().clip(0, self.BIN_COUNT - 1)
        self.bin_sizes = self.bins[self.is_physics].bincount(minlength=self.BIN_COUNT).clip(1)
        self.causality = 1.0

    def __call__(self, terms: torch.Tensor) -> torch.Tensor:
        losses = self.bins.bincount(terms.detach() ** 2 * self.is_physics, self.BIN_COUNT) / self.bin_sizes
        factors = torch.exp(-self.causality * (losses.cumsum(0) - losses))
        if factors[-1] > 0.99:
            self.causality = min(10 * self.causality, self.MAX_CAUSALITY)
        return factors[self.bins].where(self.is_physics, 1.0)
