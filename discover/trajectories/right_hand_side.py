"""A `TermSystem` as the `RightHandSide` that the state-space solver fits."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from discover.proposal.projection import compute_overshoot_ratio
from discover.symbolic.system import Flux, TermSystem
from discover.symbolic.terms import TermEvaluator
from discover.trajectories.mesh import Mesh, MeshTrajectory
from pinn.estimation.right_hand_side import ParameterJacobian
from pinn.solvers.state_space import LinearizedSteps


@dataclass(frozen=True, eq=False)
class TermRightHandSide:
    """The coefficients of `fixed_fluxes` are not fitted. Positive constants move in their logarithms."""

    system: TermSystem
    fixed_fluxes: Collection[Flux]

    @property
    def parameter_count(self) -> int:
        return self.system.parameter_count

    @property
    def is_fixed(self) -> np.ndarray:
        mask = np.zeros(self.parameter_count, bool)
        mask[: len(self.system.fluxes)] = [flux in self.fixed_fluxes for flux in self.system.fluxes]
        return mask

    @property
    def linear_parameter_count(self) -> int:
        return len(self.system.fluxes)

    def compute_overshoot_ratio(self, step: np.ndarray) -> float:
        return compute_overshoot_ratio(self.system.constants, step)

    def linearize(self, points: np.ndarray) -> _TermLinearization:
        return _TermLinearization(self, points)

    def apply_step(self, step: np.ndarray, points: np.ndarray, values: np.ndarray) -> TermRightHandSide:
        system = self.system.apply_step(step)
        if system.constants:
            system = system.match_coefficients(points, values)
        return TermRightHandSide(system, self.fixed_fluxes)


class _TermLinearization:
    def __init__(self, right_hand_side: TermRightHandSide, points: np.ndarray):
        self._right_hand_side, system = right_hand_side, right_hand_side.system
        self._evaluator = evaluator = TermEvaluator(points, system.constants)
        self.values = (system.ratios * system.coefficients) @ evaluator.evaluate(system.terms)
        self.state_jacobian = np.zeros((system.equation_count, system.equation_count, points.shape[1]))
        for (term, stoichiometry), coefficient in system.fluxes.items():
            for variable, derivative in evaluator.differentiate_by_variables(term):
                if variable < system.equation_count:
                    for slot, ratio in stoichiometry:
                        self.state_jacobian[slot, variable] += ratio * coefficient * derivative

    def compute_parameter_jacobian(self) -> ParameterJacobian:
        system = self._right_hand_side.system
        jacobian = [system.differentiate_equation(slot, self._evaluator) for slot in range(system.equation_count)]
        if self._right_hand_side.fixed_fluxes:
            is_fixed = self._right_hand_side.is_fixed
            for indices, derivatives in jacobian:
                derivatives[is_fixed[indices]] = 0.0
        return jacobian


def build_right_hand_side(system: TermSystem, mesh: Mesh) -> TermRightHandSide:
    return TermRightHandSide(system, tuple(mesh.links.values()))


def linearize_system(system: TermSystem, trajectory: MeshTrajectory) -> LinearizedSteps[Mesh]:
    return LinearizedSteps(build_right_hand_side(system, trajectory.mesh), trajectory)
