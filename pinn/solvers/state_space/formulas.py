"""The formulas of an `EstimationProblem` as a `RightHandSide`, in the coordinates of its `ParameterSpace`."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from pinn.estimation.problem import EstimationProblem
from pinn.estimation.right_hand_side import ParameterJacobian


@dataclass(eq=False)
class _FormulaLinearization:
    values: np.ndarray
    state_jacobian: np.ndarray
    by_coordinates: np.ndarray  # (equations, parameters, points)

    def compute_parameter_jacobian(self) -> ParameterJacobian:
        return [(np.arange(len(derivatives)), derivatives) for derivatives in self.by_coordinates]


@dataclass(frozen=True, eq=False)
class FormulaRightHandSide:
    """Every parameter of `problem` must be one constant for all runs."""

    problem: EstimationProblem
    coordinates: np.ndarray
    is_fixed: np.ndarray

    @property
    def parameter_count(self) -> int:
        return len(self.coordinates)

    @property
    def linear_parameter_count(self) -> int:
        return 0

    def compute_overshoot_ratio(self, step: np.ndarray) -> float:
        trust_radii = np.where(self.problem.parameters.is_log_scaled, 1.0, 1.0 + np.abs(self.coordinates))
        return float(np.max(np.abs(step) / trust_radii, initial=0.0))

    def linearize(self, points: np.ndarray) -> _FormulaLinearization:
        formulas, n = self.problem.right_hand_side, len(self.problem.model.states)
        parameters, derivatives = self.problem.parameters.to_user_units(self.coordinates)
        constants = np.broadcast_to(parameters[:, None], (len(parameters), points.shape[1]))
        arguments = [points[n], *points[:n], *constants, *points[n + 1 :]]
        jacobian = formulas.evaluate_jacobian(arguments).transpose(1, 2, 0)
        by_coordinates = jacobian[:, n:] * np.where(self.is_fixed, 0.0, derivatives)[:, None]
        return _FormulaLinearization(formulas.evaluate(arguments).T, jacobian[:, :n], by_coordinates)

    def apply_step(self, step: np.ndarray, points: np.ndarray, values: np.ndarray) -> FormulaRightHandSide:
        return replace(self, coordinates=self.coordinates + step)
