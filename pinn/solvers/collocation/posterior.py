"""Uncertainty by the Laplace approximation, from the same factorisation that gives the steps."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from pinn.estimation.curve_prior import CurvePrior, get_row_columns
from pinn.estimation.interfaces import MAX_DENSE_PARAMETER_COUNT
from pinn.solvers.collocation.iterate import Iterate
from pinn.solvers.collocation.loss import Linearization
from pinn.solvers.collocation.nodes import UNIT_COUNT

_MAX_BATCH_ENTRY_COUNT = 1_000_000  # bounds the memory of the roots that are gathered for the rows


class LaplaceApproximation:
    """A root of a covariance is a matrix S such that S Sᵀ is the covariance. An `index` is that of a symbol."""

    def __init__(self, linear: Linearization, priors: Mapping[int, CurvePrior] | None = None):
        self.linear, self.layout = linear, linear.layout
        iterate = linear.iterate
        self.penalties, self.prior_log_determinant = linear.build_penalties(priors or iterate.priors, iterate.vector)
        self.factor = linear.factorize_undamped(self.penalties[:-1])

    @cached_property
    def outer_roots(self) -> np.ndarray:
        """Shaped (windows, outer columns, independent error sources)."""
        return self.factor.compute_block_covariance_roots().transpose(0, 2, 1)

    def compute_leverages(self) -> np.ndarray:
        """Return the degrees of freedom that the fit takes from each series."""
        jacobian, windows = self.linear.compute_outer_jacobian()[:, :, :-1], self.layout.mesh.row_points.window_index
        batch_size = max(_MAX_BATCH_ENTRY_COUNT // self.layout.outer_count**2, 1)
        leverages = np.zeros(jacobian.shape[1])
        for first in range(0, len(windows), batch_size):
            rows = slice(first, first + batch_size)
            roots = jacobian[rows] @ self.outer_roots[windows[rows]]
            leverages += np.einsum("rse,rse->s", roots, roots)
        return leverages

    def compute_state_errors(self) -> np.ndarray:
        """Return standard errors shaped (windows, nodes, states)."""
        # Under exact equations, the inner nodes add no error source.
        roots = np.concatenate([self.linear.inner_solution[:, :, :-1] @ self.outer_roots, self.outer_roots], axis=1)
        slots = self.layout.node_slots[:, None] + np.arange(self.layout.state_count)
        return np.linalg.norm(roots, axis=2)[:, slots]

    def compute_curve_errors(self, index: int) -> np.ndarray:
        """Return the standard errors of one curve's raw values at the collocation points."""
        layout, mesh = self.layout, self.layout.mesh
        offset_roots = self.outer_roots[:, None, layout.first_parameter_slot - layout.inner_count + index]
        basis = mesh.collocation_points.curve_basis.reshape(mesh.window_count, UNIT_COUNT, -1)
        return np.linalg.norm(basis @ (self._get_coefficient_roots(index) + offset_roots), axis=2).ravel()

    def compute_innovations(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the fitted residual of each row of one curve's prior, and the fraction that the data determine."""
        layout, mesh = self.layout, self.layout.mesh
        curve_number, columns = layout.get_curve_number(index), get_row_columns(mesh.cells)
        rows = self.penalties[curve_number][:, 0]
        step = np.zeros(layout.size)
        step[layout.shared_columns] = self.factor.solve()
        residuals = rows[:, -1] + np.sum(rows[:, :-1] * layout.get_coefficients(step)[columns, curve_number], axis=1)
        window_by_cell = np.full(mesh.cells.cell_count, -1)
        window_by_cell[mesh.cell_index] = np.arange(mesh.window_count)
        windows = window_by_cell[columns[:, 0]]
        variances = np.sum((rows[:, None, :-1] @ self._get_coefficient_roots(index)[windows]) ** 2, axis=(1, 2))
        return residuals, np.where(windows < 0, 0.0, 1 - variances).clip(0, 1)

    def _get_coefficient_roots(self, index: int) -> np.ndarray:
        layout = self.layout
        return self.outer_roots[:, layout.coefficient_slots - layout.inner_count + layout.get_curve_number(index)]

    def compute_influence(self, columns: np.ndarray) -> np.ndarray:
        """Return the derivatives of these entries of the vector by each whitened value: (rows, series, columns)."""
        covariance = self.factor.compute_covariance_columns(self.layout.locate_shared(columns))
        influence = np.empty((*self.layout.problem.data.shape, len(columns)))
        for number, direction in enumerate(covariance.T):
            influence[:, :, number] = self.linear.compute_residual_change(direction)
        return influence

    def compute_constants_log_determinant(self) -> float:
        """Return the log-determinant of the marginal precision of the parameters and the fitted initial states."""
        root = self.factor.compute_covariance_root(self.layout.locate_shared(self.list_free_columns()))
        return float(-2 * np.log(np.abs(np.diagonal(np.linalg.qr(root, "r"))) + 1e-300).sum())

    def list_free_columns(self) -> np.ndarray:
        """Return the columns of the parameters and then of the fitted initial states, or none if they are too many."""
        layout, mesh, problem = self.layout, self.layout.mesh, self.layout.problem
        free_count = problem.estimation.free_parameter_count
        if free_count > MAX_DENSE_PARAMETER_COUNT:
            return np.empty(0, int)
        nodes, _, parameters = layout.split(np.arange(layout.size))
        initial_states = nodes[mesh.nodes[mesh.run_starts[:-1], 0]][:, ~problem.has_initial_value]
        return np.r_[parameters, initial_states.ravel()][:free_count]

    def compute_mean(self) -> Iterate:
        """Return the iterate after the Gauss-Newton step under these priors."""
        iterate = self.linear.iterate
        return replace(iterate, vector=iterate.vector + self.linear.expand_step(self.factor.solve()))

    def compute_parameter_covariance(self) -> np.ndarray:
        count = len(self.layout.problem.parameters)
        root = self.factor.compute_covariance_root(len(self.layout.shared_columns) - count + np.arange(count))
        return root.T @ root
