"""The kernels that chain the residuals' derivatives through the bases, to the columns of each window."""

from __future__ import annotations

import numpy as np
from numba import uint64

from dynamics.linalg.givens import BATCH_ROW_COUNT, insert_rows_by_givens
from dynamics.runtime.compilation import compile_kernel
from pinn.solvers.collocation.layout import Layout
from pinn.solvers.collocation.nodes import DIFFERENTIATION_MATRIX, UNIT_COUNT


def condense_windows(
    layout: Layout,
    data_rows: tuple[np.ndarray, np.ndarray],
    physics_rows: tuple[np.ndarray, np.ndarray],
    physics_weights: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Factorise each window's rows, and eliminate its inner nodes.

    Args:
        data_rows: the Jacobian (rows, series, states + symbols) and the values of the whitened residuals.
        physics_rows: the Jacobian of the right-hand side (collocation points, states, states + symbols), and the ODE
            residuals.
        physics_weights: (collocation points, states).

    Returns:
        The triangular factors over the outer columns, shaped (windows, outer + 1, outer + 1), and the inner nodes'
        step as an affine function of the outer columns', shaped (windows, inner, outer + 1). In both, the last column
        is the constant part.
    """
    mesh, column_count = layout.mesh, layout.outer_count + 1
    outer_triangles = np.empty((mesh.window_count, column_count, column_count))
    inner_solution = np.empty((mesh.window_count, layout.inner_count, column_count))
    _condense_windows(
        (layout.node_slots, layout.coefficient_slots, layout.curve_indices),
        layout.first_parameter_slot,
        (mesh.row_points.window_index, mesh.row_points.state_basis, mesh.row_points.curve_basis, *data_rows),
        (mesh.width, mesh.collocation_points.curve_basis, *physics_rows, physics_weights),
        outer_triangles,
        inner_solution,
    )
    return outer_triangles, inner_solution


def project_data_jacobian(layout: Layout, jacobian: np.ndarray, inner_solution: np.ndarray) -> np.ndarray:
    """Convert `jacobian` (rows, series, states + symbols) to one by the outer columns: (rows, series, outer + 1)."""
    points = layout.mesh.row_points
    result = np.zeros((*jacobian.shape[:2], layout.outer_count + 1))
    slots = layout.node_slots, layout.coefficient_slots, layout.curve_indices
    bases = points.state_basis, points.curve_basis
    _project_rows(result, points.window_index, bases, slots, layout.first_parameter_slot, jacobian, inner_solution)
    return result


@compile_kernel()
def _project_rows(
    result: np.ndarray,
    window_index: np.ndarray,
    bases: tuple[np.ndarray, np.ndarray],
    slots: tuple[np.ndarray, np.ndarray, np.ndarray],
    first_parameter_slot: int,
    jacobian: np.ndarray,
    inner_solution: np.ndarray,
) -> None:
    state_basis, curve_basis = bases
    node_slots, coefficient_slots, curve_indices = slots
    inner_count = inner_solution.shape[1]
    state_count = first_parameter_slot - node_slots[-1]
    for point in range(len(window_index)):
        for series in range(jacobian.shape[1]):
            row, gradient = result[point, series], jacobian[point, series]
            for state in range(state_count):
                if gradient[state] == 0.0:
                    continue
                for node in range(len(node_slots)):
                    slot, derivative = node_slots[node] + state, state_basis[point, node] * gradient[state]
                    if slot >= inner_count:
                        row[slot - inner_count] += derivative
                        continue
                    for column in range(len(row)):
                        row[column] += derivative * inner_solution[window_index[point], slot, column]
            for curve in range(len(curve_indices)):
                derivative = gradient[state_count + curve_indices[curve]]
                for j in range(len(coefficient_slots)):
                    row[coefficient_slots[j] - inner_count + curve] += curve_basis[point, j] * derivative
            for symbol in range(len(gradient) - state_count):
                row[first_parameter_slot - inner_count + symbol] += gradient[state_count + symbol]


@compile_kernel()
def _condense_windows(
    slots: tuple[np.ndarray, np.ndarray, np.ndarray],
    first_parameter_slot: int,
    data: tuple[np.ndarray, ...],
    physics: tuple[np.ndarray, ...],
    outer_triangles: np.ndarray,
    inner_solution: np.ndarray,
) -> None:
    """One triangle serves every window in turn, so that it stays in the processor's cache."""
    node_slots, coefficient_slots, curve_indices = slots
    row_windows, row_state_basis, row_curve_basis, data_jacobian, data_residuals = data
    widths, curve_basis, physics_jacobian, physics_residuals, physics_weights = physics
    inner_count, state_count = inner_solution.shape[1], physics_residuals.shape[1]
    size = inner_count + outer_triangles.shape[1]
    triangle, batch = np.empty((size, size)), np.empty((BATCH_ROW_COUNT + UNIT_COUNT * state_count, size))

    def start_row(index: np.intp, gradient: np.ndarray, basis: np.ndarray, factor: float, residual: float) -> None:
        """Fill all of `batch[index]` but the nodes' columns, with `factor` times the gradient."""
        batch[index] = 0.0
        for curve in range(len(curve_indices)):
            derivative = factor * gradient[state_count + curve_indices[curve]]
            for j in range(len(coefficient_slots)):
                batch[index, coefficient_slots[j] + curve] = basis[j] * derivative
        for symbol in range(len(gradient) - state_count):
            batch[index, first_parameter_slot + symbol] = factor * gradient[state_count + symbol]
        batch[index, size - 1] = residual

    row = 0
    for window in range(len(widths)):
        triangle[:] = 0.0
        count = np.intp(0)  # a literal would make Numba compile its callee twice
        while row < len(row_windows) and row_windows[row] == window:
            for series in range(data_residuals.shape[1]):
                if count == BATCH_ROW_COUNT:
                    insert_rows_by_givens(triangle, batch, count, size)
                    count = np.intp(0)
                gradient = data_jacobian[row, series]
                start_row(count, gradient, row_curve_basis[row], 1.0, data_residuals[row, series])
                for node in range(UNIT_COUNT + 1):
                    for state in range(state_count):
                        batch[count, node_slots[node] + state] = row_state_basis[row, node] * gradient[state]
                count += 1
            row += 1
        for point_node in range(1, UNIT_COUNT + 1):
            point = window * UNIT_COUNT + point_node - 1
            for equation in range(state_count):
                weight, gradient = physics_weights[point, equation], physics_jacobian[point, equation]
                start_row(count, gradient, curve_basis[point], -weight, weight * physics_residuals[point, equation])
                for state in range(state_count):
                    batch[count, node_slots[point_node] + state] = -weight * gradient[state]
                rate_weight = weight * (2 / widths[window])
                for node in range(UNIT_COUNT + 1):
                    batch[count, node_slots[node] + equation] += rate_weight * DIFFERENTIATION_MATRIX[point_node, node]
                count += 1
        insert_rows_by_givens(triangle, batch, count, size)
        _split_triangle(triangle, outer_triangles[window], inner_solution[window])


@compile_kernel(fastmath={"contract"})
def _split_triangle(triangle: np.ndarray, outer_triangle: np.ndarray, inner_solution: np.ndarray) -> None:
    """For `triangle` = [[A, B], [0, C]], write C to `outer_triangle` and -A⁻¹B to `inner_solution`."""
    inner_count, column_count = uint64(len(inner_solution)), uint64(len(outer_triangle))
    for i in range(column_count):
        for column in range(column_count):
            outer_triangle[i, column] = triangle[inner_count + i, inner_count + column]
    for count in range(inner_count):
        row = inner_count - uint64(1) - count
        for column in range(column_count):
            inner_solution[row, column] = -triangle[row, inner_count + column]
        for j in range(row + uint64(1), inner_count):
            entry = triangle[row, j]
            for column in range(column_count):
                inner_solution[row, column] -= entry * inner_solution[j, column]
        reciprocal = 1.0 / triangle[row, row]
        for column in range(column_count):
            inner_solution[row, column] *= reciprocal
