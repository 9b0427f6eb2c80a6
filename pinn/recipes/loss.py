"""The terms of the loss: data residuals, ODE residuals, and the conditions at initial times, doses and interfaces."""

from __future__ import annotations

from functools import partial

import numpy as np
import torch

from pinn.recipes.collocation import GAUSS_POINT_COUNT, TEST_FUNCTION_COUNT, Collocation
from pinn.recipes.recipe import Recipe
from pinn.recipes.torch_formulas import TorchFunction, convert_to_torch

DATA, PHYSICS, JUNCTIONS = KINDS = range(3)


class LossTerms:
    """The residuals whose weighted squares sum to the loss, each divided by the scale of its state or data series.

    Attributes:
        kinds: (terms,), DATA, PHYSICS or JUNCTIONS.
        point_indices: (terms,), the collocation point at which each term is evaluated.
    """

    def __init__(self, collocation: Collocation, recipe: Recipe):
        problem, mesh, point_indices = collocation.problem, collocation.mesh, collocation.point_indices
        state_count = len(problem.state_magnitudes)
        to_tensor = partial(torch.tensor, device=recipe.device)
        self.collocation = collocation
        self.residual_type = recipe.residual
        self.projection = to_tensor(collocation.projection)
        self.equations, self.observables, self.jumps = (
            [convert_to_torch(formula, group.arguments, recipe.device) for formula in group.formulas]
            for group in (problem.right_hand_side, problem.observables, problem.jumps)
        )
        self.times = to_tensor(collocation.points.model_times)
        self.inputs = to_tensor(collocation.points.inputs).unbind()
        self.state_scales = to_tensor(problem.state_magnitudes)
        # Multiplied by the time scale of the data, the ODE residual is comparable with the data residual in any units.
        self.residual_factors = collocation.time_scale / self.state_scales

        rows, series = np.nonzero(problem.is_measured)
        data_points = collocation.row_point_indices[rows]
        self.measurement_indices = to_tensor(data_points * len(problem.series) + series)
        self.data = to_tensor(problem.data[rows, series])
        self.data_scales = to_tensor(problem.data_magnitudes[series])

        has_predecessor = collocation.index_in_run > 0
        is_constrained = has_predecessor[:, None] | problem.has_initial_value  # (windows, states), at the left edge
        self.has_predecessor, self.is_constrained = to_tensor(has_predecessor), to_tensor(is_constrained)
        self.has_interfaces = has_predecessor.any() and recipe.residual != "none"
        self.left_edges = to_tensor(point_indices[:, 0])
        self.previous_right_edges = to_tensor(np.roll(point_indices[:, 1], 1))
        # (windows, states, jumps): the initial-state and dose formulas that are added at each window's left edge.
        jump_matrix = np.eye(state_count, len(self.jumps)) * ~has_predecessor[:, None, None]
        for junction, dose in mesh.doses:
            state = problem.model.states.index(problem.model.doses[dose].state)
            jump_matrix[mesh.junctions[junction], state, state_count + dose] += 1
        self.jump_matrix = to_tensor(jump_matrix)

        if recipe.residual == "pointwise":
            physics_points = point_indices.repeat(state_count)
        else:
            element_points = point_indices[:, collocation.gauss_slice][:, ::GAUSS_POINT_COUNT]
            physics_points = element_points.repeat(TEST_FUNCTION_COUNT * state_count)
        interface_points = point_indices[has_predecessor & self.has_interfaces, 0]
        junction_points = np.r_[point_indices[np.nonzero(is_constrained)[0], 0], interface_points.repeat(state_count)]
        points_by_kind = [data_points, physics_points, junction_points]
        self.point_indices = np.concatenate(points_by_kind)
        self.kinds = np.repeat(KINDS, [len(points) for points in points_by_kind])

    def __call__(self, states: torch.Tensor, derivatives: torch.Tensor, parameters: torch.Tensor) -> torch.Tensor:
        """Return the terms as one vector. Each argument has a row for each collocation point."""
        predicted = self._evaluate(self.observables, states, parameters).take(self.measurement_indices)
        terms = [(predicted - self.data) / self.data_scales]
        if self.residual_type != "none":
            residual = (derivatives - self._evaluate(self.equations, states, parameters)) * self.residual_factors
            terms.append(residual if self.residual_type == "pointwise" else self._project_residual(residual))
        # Initial conditions, and continuity of the states between windows, apart from doses.
        jumps = self._evaluate(self.jumps, states, parameters)[self.left_edges, :, None]
        defects = states[self.left_edges] - (self.jump_matrix @ jumps)[..., 0]
        if len(self.left_edges) > 1:
            defects = defects - states[self.previous_right_edges] * self.has_predecessor[:, None]
        terms.append((defects / self.state_scales)[self.is_constrained])
        if self.has_interfaces:
            terms.append((residual[self.left_edges] - residual[self.previous_right_edges])[self.has_predecessor])
        return torch.cat([block.flatten() for block in terms])

    def _project_residual(self, residual: torch.Tensor) -> torch.Tensor:
        """Return the Legendre coefficients, shaped (windows, elements, test functions, states)."""
        by_window = residual.unflatten(0, self.collocation.point_indices.shape)
        at_gauss_points = by_window[:, self.collocation.gauss_slice]
        return self.projection @ at_gauss_points.unflatten(1, (-1, GAUSS_POINT_COUNT))

    def _evaluate(self, formulas: list[TorchFunction], states: torch.Tensor, parameters: torch.Tensor) -> torch.Tensor:
        """Return values shaped (points, formulas). An undefined derivative, as of √x at 0, is replaced by 0."""
        variables = torch.cat([states, parameters], dim=1)
        if variables.requires_grad:
            variables.register_hook(lambda gradient: None if gradient is None else gradient.nan_to_num(0.0, 0.0, 0.0))
        columns = [self.times, *variables.unbind(1), *self.inputs]
        values = torch.broadcast_tensors(self.times, *(formula(columns) for formula in formulas))[1:]
        return torch.stack(values, dim=1)
