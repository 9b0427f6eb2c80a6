"""Batches of fully connected networks of time, and the initialisation of their weights."""

from __future__ import annotations

import math

import numpy as np
import torch
from scipy.interpolate import make_interp_spline

from pinn.recipes.recipe import Recipe

# In Adam's first step, relative to the state's scale. More destroys a fit that depends on large weights cancelling.
_MAX_OUTPUT_CHANGE = 0.1
_RIDGE_PENALTIES = np.logspace(-14, 2, 17)[:, None]  # from rounding error to a constant fit
_JITTER = 0.01  # relative to Glorot's weights: enough for seeds to differ, and too small to move the units' centres


class Perceptrons(torch.nn.Module):
    """Maps positions (networks, points, 1) in [-1, 1] to values (networks, points, outputs).

    Glorot initialisation gives nearly linear functions, from which Adam needs most of its epochs to learn any detail.
    So the first layer's units have their inflection points at `centres`, with the given `length_scales`; both are
    (networks, units). Later weight matrices start near the identity, and the output layer starts at zero.
    """

    def __init__(
        self,
        centres: np.ndarray,
        length_scales: np.ndarray,
        output_count: int,
        recipe: Recipe,
        rng: np.random.Generator,
    ):
        super().__init__()
        self.activation = getattr(torch, recipe.activation)
        network_count, width = centres.shape
        # Adam changes every weight by the learning rate, and each later layer sums `width` such changes of random sign.
        amplification = 1 + (recipe.depth - 1) * math.sqrt(width)
        self.max_output_weight = _MAX_OUTPUT_CHANGE / recipe.learning_rate / amplification
        gains = rng.normal(1, _JITTER, centres.shape) / length_scales
        layers = [(gains[:, None], -(gains * centres)[:, None])]
        for _ in range(recipe.depth - 1):
            glorot = rng.normal(0, math.sqrt(1 / width), (network_count, width, width))
            layers.append((np.eye(width) + _JITTER * glorot, np.zeros((network_count, 1, width))))
        if recipe.activation == "sigmoid":  # the same functions, since tanh z = 2 sigmoid(2z) - 1
            later_layers = [(4 * matrix, -2 * matrix.sum(axis=1, keepdims=True)) for matrix, _ in layers[1:]]
            layers = [(2 * layers[0][0], 2 * layers[0][1]), *later_layers]
        layers.append((np.zeros((network_count, width, output_count)), np.zeros((network_count, 1, output_count))))
        # A plain list, since indexing a ParameterList costs more than evaluating a small layer.
        self.layers = [
            [torch.nn.Parameter(torch.tensor(array, device=recipe.device)) for array in layer] for layer in layers
        ]
        self.weights = torch.nn.ParameterList(weight for layer in self.layers for weight in layer)

    def forward(self, positions: torch.Tensor) -> torch.Tensor:
        matrix, bias = self.layers[-1]
        return torch.baddbmm(bias, self.evaluate_hidden_layers(positions), matrix)

    def evaluate_hidden_layers(self, positions: torch.Tensor) -> torch.Tensor:
        """Return the activations of the last hidden layer, shaped (networks, points, units)."""
        values = positions
        for matrix, bias in self.layers[:-1]:
            values = self.activation(torch.baddbmm(bias, values, matrix))
        return values

    @torch.no_grad()
    def fit_output_weights(self, network: int, output: int, activations: np.ndarray, targets: np.ndarray) -> float:
        """Set one output's weights by ridge regression of `targets` (rows,) on `activations` (rows, units).

        Return the leave-one-out sum of squared errors, by which the penalty is selected.
        """
        mean = targets.mean()
        u, singular_values, vt = np.linalg.svd(np.c_[activations, np.ones(len(activations))], full_matrices=False)
        components = (targets - mean) @ u
        # Each of these arrays has a row for each penalty.
        denominators = singular_values**2 + _RIDGE_PENALTIES
        shrinkage = singular_values**2 / denominators
        coefficients = (singular_values / denominators * components) @ vt
        leverages = shrinkage @ u.T**2
        held_out_residuals = ((shrinkage * components) @ u.T + mean - targets) / (1 - leverages).clip(1e-15)
        is_stable = np.abs(coefficients).max(axis=1) <= self.max_output_weight
        errors = np.where(is_stable, np.sum(held_out_residuals**2, axis=1), np.inf)

        *weights, intercept = coefficients[errors.argmin()]
        matrix, bias = self.layers[-1]
        matrix[network, :, output] = matrix.new_tensor(weights)
        bias[network, 0, output] = mean + intercept
        return float(errors.min())


def compute_unit_layout(
    positions: np.ndarray, values: np.ndarray, unit_count: int, length_scale: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the centres and length scales of units equally spaced in arc length along `values` (positions, series).

    The units are then dense and steep where the data change fast. `length_scale` is a fraction of the arc length.
    """
    knots = np.unique(np.r_[-1.0, positions, 1.0].round(12))  # a row may differ from its window's edge by rounding
    increments = np.linalg.norm(np.diff(values, axis=0), axis=1)
    arc_lengths = (knots + 1) / 2
    if increments.any():
        arc_lengths += np.interp(knots, positions, np.r_[0, increments.cumsum()]) / increments.sum()
    to_position = make_interp_spline(arc_lengths / arc_lengths[-1], knots, k=1)
    # The units extend beyond the edges, so that they overlap there as they do in the interior.
    fractions = np.linspace(-length_scale, 1 + length_scale, unit_count)
    return to_position(fractions), (to_position(fractions + length_scale) - to_position(fractions - length_scale)) / 2
