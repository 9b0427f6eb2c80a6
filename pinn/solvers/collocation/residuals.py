"""The residuals of the data, the ODE and the junctions at an iterate, and their Jacobians."""

from __future__ import annotations

import numpy as np

from pinn.estimation.formulas import Formulas
from pinn.solvers.collocation.iterate import Iterate
from pinn.solvers.collocation.layout import Layout
from pinn.solvers.collocation.mesh import Points
from pinn.solvers.collocation.nodes import DIFFERENTIATION_MATRIX


class _Evaluation:
    """The values of `formulas` at `points`, with the arguments that their Jacobian needs."""

    def __init__(self, formulas: Formulas, iterate: Iterate, points: Points):
        self._formulas, self._state_count = formulas, iterate.layout.state_count
        self._arguments, self._clip_derivatives = iterate.layout.evaluate_arguments(iterate.vector, points)
        self.values = formulas.evaluate(self._arguments)

    def compute_jacobian(self, through_clips: bool) -> np.ndarray:
        jacobian = self._formulas.evaluate_jacobian(self._arguments)
        if through_clips:
            for index, derivatives in self._clip_derivatives.items():
                jacobian[:, :, self._state_count + index] *= derivatives[:, None]
        return jacobian


class Residuals:
    """A line search needs only the values, and the linearisation at its accepted point adds the Jacobians.

    Attributes:
        data: (rows, series), whitened, zero where not measured.
        physics: (collocation points, states), in states per time.
        junctions: (junctions, states).
    """

    def __init__(self, iterate: Iterate):
        layout, mesh, problem, nodes = iterate.layout, iterate.layout.mesh, iterate.problem, iterate.nodes
        self._layout = layout
        self._observables = _Evaluation(problem.observables, iterate, mesh.row_points)
        self._right_hand_side = _Evaluation(problem.right_hand_side, iterate, mesh.collocation_points)
        self._jumps = _Evaluation(problem.jumps, iterate, mesh.junction_points)

        data, data_derivatives = problem.observations.compute_residuals(self._observables.values, iterate.noise)
        self.data, self._data_derivatives = data / iterate.tempering, data_derivatives / iterate.tempering
        by_window = nodes[mesh.nodes]
        derivatives = DIFFERENTIATION_MATRIX[1:] @ (by_window - by_window[:, :1]) * (2 / mesh.width[:, None, None])
        self.physics = derivatives.reshape(-1, layout.state_count) - self._right_hand_side.values
        left_nodes = mesh.nodes[mesh.junctions, 0]
        before_jumps = np.where(layout.is_continued, nodes[left_nodes - 1], 0.0)
        after_jumps = before_jumps + _gather_jumps(layout, self._jumps.values)
        self.junctions = (nodes[left_nodes] - after_jumps) * layout.is_constrained

    def compute_jacobians(self, through_clips: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the Jacobians of `data`, of the right-hand side, and of the increments at the junctions.

        Each is shaped (points, components, states + symbols). `through_clips` is as for `Linearization`.
        """
        return (
            self._observables.compute_jacobian(through_clips) * self._data_derivatives[:, :, None],
            self._right_hand_side.compute_jacobian(through_clips),
            _gather_jumps(self._layout, self._jumps.compute_jacobian(through_clips)),
        )


def _gather_jumps(layout: Layout, jumps: np.ndarray) -> np.ndarray:
    """Sum the values or derivatives of `problem.jumps` into the increment of each state at each junction."""
    model, state_count = layout.problem.model, layout.state_count
    increments = jumps[:, :state_count].copy()
    increments[~layout.is_run_start] = 0.0
    for junction, dose_index in layout.mesh.doses:
        state_index = model.states.index(model.doses[dose_index].state)
        increments[junction, state_index] += jumps[junction, state_count + dose_index]
    return increments
