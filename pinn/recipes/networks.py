"""The trainable parts of a recipe, in the user's units: the state networks, the curves' networks and the constants."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from pinn.estimation.splines import SoftClip
from pinn.recipes.collocation import Collocation
from pinn.recipes.gradient_matching import solve_for_parameters
from pinn.recipes.perceptrons import Perceptrons, compute_unit_layout
from pinn.recipes.recipe import Recipe
from pinn.solvers.collocation.initialization import build_initial_iterate, choose_initial_parameters

# A hidden unit's length scale over the spacing of the units. Below this ratio, their sum is visibly stepped.
_MIN_OVERLAP = 1.5
# Candidates from that minimum to the whole window. At the published widths, successive ones differ by a factor under 2.
_LENGTH_SCALE_COUNT = 8


class RecipeNetworks(torch.nn.Module):
    """Initialised from the data: the states by regression, and the parameters as constants by gradient matching."""

    def __init__(self, collocation: Collocation, recipe: Recipe, rng: np.random.Generator):
        super().__init__()
        self.collocation = collocation
        self.learns_parameters = recipe.residual != "none"
        self.to_tensor = to_tensor = partial(torch.tensor, device=recipe.device)
        problem, mesh, points = collocation.problem, collocation.mesh, collocation.points
        self.initial_guess = build_initial_iterate(problem, *choose_initial_parameters(problem, None))
        node_states, _, constants = self.initial_guess.layout.split(self.initial_guess.vector)
        self.varying = list(self.initial_guess.layout.curves)
        scales = problem.parameter_magnitudes
        # A bounded constant uses the same smooth transform as a curve.
        self.bounds = {
            index: SoftClip.from_bounds(low, high, scale)
            for index, (low, high, scale) in enumerate(zip(problem.minimum, problem.maximum, scales, strict=True))
            if index in self.varying or low > -np.inf or high < np.inf
        }
        self.state_means = to_tensor(node_states.mean(axis=0))
        self.state_scales = to_tensor(problem.state_magnitudes)
        self.parameter_scales = to_tensor(scales)
        self.position_rates = to_tensor(2 / mesh.width[:, None, None])  # d position / d time, in each window
        self.positions = to_tensor(collocation.positions[..., None])

        candidates = (
            (*self._fit_state_networks(length_scale, recipe, rng), length_scale)
            for length_scale in np.geomspace(_MIN_OVERLAP / recipe.width, 1, _LENGTH_SCALE_COUNT)
        )
        self.state_networks, _, length_scale = min(candidates, key=lambda candidate: candidate[1])
        # The curves take the same length scale, since the data cannot resolve faster changes than those of the states.
        uniform_layout = compute_unit_layout(np.zeros(1), np.zeros((1, 0)), recipe.width, length_scale)
        centres, length_scales = (np.tile(array, (len(self.varying), 1)) for array in uniform_layout)
        self.curve_networks = Perceptrons(centres, length_scales, 1, recipe, rng)

        run_indices = mesh.run_index[points.window_index]
        constant_indices = problem.index_by_run[run_indices]
        self.constant_indices = to_tensor(constant_indices)
        self.curve_positions = self.compute_curve_positions(points.times)
        self.curve_selection = to_tensor(np.eye(len(scales))[self.varying])
        values = constants[constant_indices]
        # Gradient matching needs every state's derivative, and a hidden state has no estimate of it yet.
        if len(problem.series_by_state) == len(problem.state_magnitudes):
            states, derivatives = (
                tensor.detach().cpu().numpy() for tensor in self.evaluate_states_and_derivatives(self.positions)
            )
            values = solve_for_parameters(
                problem, points, run_indices, states, derivatives, values, curves=[], constants=True
            )[0]
        for index, bounds in self.bounds.items():
            values[:, index] = bounds.invert(values[:, index])
        scaled_constants = np.empty_like(constants)
        scaled_constants[constant_indices] = values / scales
        self.scaled_constants = torch.nn.Parameter(to_tensor(scaled_constants))

    def forward(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the states, their time derivatives and the parameters, with a row for each collocation point."""
        parameters = self.apply_bounds(self.evaluate_unbounded_parameters(self.constant_indices, self.curve_positions))
        if self.learns_parameters:
            return *self.evaluate_states_and_derivatives(self.positions), parameters
        states = self._evaluate_states(self.positions).flatten(0, 1)
        return states, torch.zeros_like(states), parameters

    def evaluate_states_and_derivatives(self, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the states and their time derivatives at `positions` (windows, points, 1), with windows flattened."""
        # One Jacobian-vector product gives every state's derivative, where `grad` would need a pass for each state.
        rates = self.position_rates.expand_as(positions)
        states, derivatives = torch.autograd.functional.jvp(self._evaluate_states, positions, rates, create_graph=True)
        return states.flatten(0, 1), derivatives.flatten(0, 1)

    def evaluate_unbounded_parameters(
        self, constant_indices: torch.Tensor, curve_positions: torch.Tensor
    ) -> torch.Tensor:
        """Return the parameters before the bound transform. Both they and `constant_indices` are (points, parameters).

        `constant_indices` selects the constant part of each parameter from `scaled_constants`.
        """
        values = self.scaled_constants[constant_indices]
        if self.varying and self.learns_parameters:
            values = values.addmm(self.curve_networks(curve_positions)[..., 0].T, self.curve_selection)
        return values * self.parameter_scales

    def apply_bounds(self, unbounded: torch.Tensor) -> torch.Tensor:
        """Map each column of `unbounded` (points, parameters) into its parameter's bounds."""
        columns: list[Any] = [
            self.bounds[index].apply(column, torch.nn.functional.softplus) if index in self.bounds else column
            for index, column in enumerate(unbounded.T)
        ]
        return torch.stack(columns, dim=1) if columns else unbounded

    def compute_curve_positions(self, times: np.ndarray) -> torch.Tensor:
        """Return the input of the curves' networks, shaped (curves, times, 1): `times` scaled to [-1, 1]."""
        problem = self.collocation.problem
        return self.to_tensor(2 * (times[:, None] - problem.start) / problem.span - 1).expand(len(self.varying), -1, -1)

    def _evaluate_states(self, positions: torch.Tensor) -> torch.Tensor:
        return torch.addcmul(self.state_means, self.state_scales, self.state_networks(positions))

    def _fit_state_networks(
        self, length_scale: float, recipe: Recipe, rng: np.random.Generator
    ) -> tuple[Perceptrons, float]:
        """Return state networks with this `length_scale`, regressed on the data, and their leave-one-out error."""
        collocation = self.collocation
        problem, mesh, row_points = collocation.problem, collocation.mesh, collocation.row_point_indices
        filled_data = pd.DataFrame(problem.data / problem.data_magnitudes).ffill().bfill().to_numpy()
        window_masks = [mesh.row_points.window_index == window for window in range(mesh.window_count)]
        layouts = [
            compute_unit_layout(
                collocation.positions.flat[row_points[mask]], filled_data[mask], recipe.width, length_scale
            )
            for mask in window_masks
        ]
        centres, length_scales = np.stack(layouts, axis=1)
        networks = Perceptrons(centres, length_scales, len(problem.state_magnitudes), recipe, rng)
        activations = networks.evaluate_hidden_layers(self.positions).detach().flatten(0, 1).cpu().numpy()[row_points]
        error = 0.0
        for state, series in problem.series_by_state.items():
            targets = (problem.data[:, series] - self.state_means[state].item()) / problem.state_magnitudes[state]
            for window, mask in enumerate(window_masks):
                is_measured = mask & problem.is_measured[:, series]
                if is_measured.any():
                    error += networks.fit_output_weights(window, state, activations[is_measured], targets[is_measured])
        return networks, error
