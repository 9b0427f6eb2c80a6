"""The index of each unknown in the Gauss-Newton vector, and the states and parameters that a vector gives."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from dynamics.linalg.banded import Block, EliminationPlan
from dynamics.runtime.compilation import compile_kernel
from pinn.estimation.curve_prior import get_row_columns
from pinn.estimation.splines import SUPPORT, SoftClip
from pinn.solvers.collocation.mesh import Mesh, Points

_OVERHEAD_COLUMN_COUNT = 25  # columns that would cost as much as evaluating a window's formulas does
FIRST_PENALTY_BLOCK = 2  # in `Layout.blocks`


class Layout:
    """The vector holds the states at the nodes, then the spline coefficients of the `curves`, then the parameters.

    A window's columns are, in order: inner nodes, left node, coefficients, right node, parameters. The inner nodes
    belong to that window alone and are eliminated first; the others are its outer columns. A column is an index in
    the vector, and a slot is an index among a window's columns.

    Attributes:
        curves: the clip of each curve, by symbol index.
        inner_columns, outer_columns: (windows, inner_count) and (windows, outer_count).
        node_slots: the slot of the first state at each node.
        coefficient_slots: the slot of the first curve, for each coefficient that acts in the window.
    """

    def __init__(self, mesh: Mesh, curves: Mapping[int, SoftClip]):
        self.mesh, self.problem = mesh, mesh.problem
        self.curves = dict(curves)
        self.curve_indices = np.array(list(curves), int)
        state_count, curve_count = len(self.problem.model.states), len(curves)
        self.state_count = state_count
        self.first_coefficient_column = mesh.node_count * state_count
        self.first_parameter_column = self.first_coefficient_column + curve_count * mesh.cells.coefficient_count
        self.size = self.first_parameter_column + len(self.problem.symbol_index)

        nodes = mesh.nodes[:, :, None] * state_count + np.arange(state_count)
        first_coefficients = self.first_coefficient_column + mesh.cell_index[:, None] * curve_count
        coefficients = first_coefficients + np.arange(SUPPORT * curve_count)
        parameters = self.first_parameter_column + self.problem.index_by_run[mesh.run_index]
        self.inner_columns = nodes[:, 1:-1].reshape(mesh.window_count, -1)
        self.outer_columns = np.hstack([nodes[:, 0], coefficients, nodes[:, -1], parameters])
        self.inner_count, self.outer_count = self.inner_columns.shape[1], self.outer_columns.shape[1]

        right_node_slot = self.inner_count + state_count + SUPPORT * curve_count
        self.node_slots = np.r_[self.inner_count, np.arange(0, self.inner_count, state_count), right_node_slot]
        self.coefficient_slots = self.inner_count + state_count + curve_count * np.arange(SUPPORT)
        self.first_parameter_slot = right_node_slot + state_count

    @property
    def operation_count(self) -> int:
        """The approximate cost of one Gauss-Newton step."""
        return self.mesh.window_count * (self.inner_count + self.outer_count + _OVERHEAD_COLUMN_COUNT) ** 3

    def get_curve_number(self, symbol_index: int) -> int:
        """Return the index of this symbol within `curves`."""
        return list(self.curves).index(symbol_index)

    def get_nodes(self, vector: np.ndarray) -> np.ndarray:
        """Return a view shaped (nodes, states)."""
        return vector[: self.first_coefficient_column].reshape(-1, self.state_count)

    def get_coefficients(self, vector: np.ndarray) -> np.ndarray:
        """Return a view shaped (coefficients, curves)."""
        coefficients = vector[self.first_coefficient_column : self.first_parameter_column]
        return coefficients.reshape(self.mesh.cells.coefficient_count, -1)

    def get_parameters(self, vector: np.ndarray) -> np.ndarray:
        """Return a view of the constants and the curves' offsets."""
        return vector[self.first_parameter_column :]

    def split(self, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.get_nodes(vector), self.get_coefficients(vector), self.get_parameters(vector)

    def evaluate_raw(self, vector: np.ndarray, points: Points) -> np.ndarray:
        """Return the states, then the parameters before the curves are clipped, shaped (states + symbols, points)."""
        result = np.empty((self.state_count + len(self.problem.names), len(points.times)))
        _evaluate_bases(
            vector,
            points.window_index,
            (points.state_basis, points.curve_basis),
            (self.mesh.nodes, self.outer_columns),
            self.curve_indices,
            self.state_count,
            result,
        )
        return result

    def evaluate_arguments(self, vector: np.ndarray, points: Points) -> tuple[list[np.ndarray], dict[int, np.ndarray]]:
        """Return the arguments of the problem's formulas, and by symbol index the derivative of each curve's clip."""
        values, clip_derivatives = list(self.evaluate_raw(vector, points)), {}
        for index, clip in self.curves.items():
            if not clip.is_identity:
                raw = values[self.state_count + index]
                values[self.state_count + index], clip_derivatives[index] = clip.apply(raw), clip.differentiate(raw)
        return [points.model_times, *values, *points.inputs], clip_derivatives

    def evaluate_parameters(self, vector: np.ndarray, points: Points) -> np.ndarray:
        """Return the values, shaped (points, symbols)."""
        values = self.evaluate_raw(vector, points)[self.state_count :].T
        for index, clip in self.curves.items():
            values[:, index] = clip.apply(values[:, index])
        return values

    def evaluate_states(self, vector: np.ndarray, points: Points) -> np.ndarray:
        """Return the states, shaped (points, states)."""
        return self.evaluate_raw(vector, points)[: self.state_count].T.copy()

    @cached_property
    def is_curve_offset(self) -> np.ndarray:
        """Shaped (parameters,)."""
        return np.isin(self.problem.symbol_index, self.curve_indices)

    @cached_property
    def is_run_start(self) -> np.ndarray:
        """Shaped (junctions,)."""
        return np.isin(self.mesh.junctions, self.mesh.run_starts)

    @cached_property
    def is_constrained(self) -> np.ndarray:
        """Shaped (junctions, states): false for an initial state that is fitted."""
        return np.asarray(~self.is_run_start[:, None] | self.problem.has_initial_value)

    @cached_property
    def is_continued(self) -> np.ndarray:
        """Shaped (junctions, states): whether the state continues from its value before the junction."""
        return ~self.is_run_start[:, None] & ~self.mesh.is_reset[self.mesh.junctions]

    @cached_property
    def penalty_columns(self) -> dict[int, np.ndarray]:
        """By symbol index, the columns of each row of a curve's prior, shaped (coefficients, SUPPORT)."""
        first_curve = self.first_coefficient_column + get_row_columns(self.mesh.cells) * len(self.curves)
        return {index: first_curve + curve_number for curve_number, index in enumerate(self.curves)}

    @cached_property
    def blocks(self) -> list[Block]:
        """The banded system: windows, junctions, each curve's penalty, and the constants' priors."""
        mesh, curve_count = self.mesh, len(self.curves)
        # Ordering by run keeps whole curves in the front; ordering by time keeps every run's states there.
        orders_by_time = curve_count * mesh.cells.cell_count > len(mesh.edges) * self.state_count
        order = np.argsort(mesh.left, kind="stable") if orders_by_time else np.arange(mesh.window_count)
        steps = np.argsort(order)
        previous_nodes = mesh.nodes[mesh.junctions, 0] - ~self.is_run_start
        previous_columns = previous_nodes[:, None] * self.state_count + np.arange(self.state_count)
        last_step_by_cell = np.zeros(mesh.cells.cell_count, int)
        np.maximum.at(last_step_by_cell, mesh.cell_index, steps)
        penalty_steps = np.maximum.accumulate(last_step_by_cell)[get_row_columns(mesh.cells)[:, 0]]
        prior_columns = self.first_parameter_column + np.array(self.problem.parameters.prior_indices, int)
        return [
            Block(self.outer_columns, steps),
            Block(np.hstack([self.outer_columns[mesh.junctions], previous_columns]), steps[mesh.junctions]),
            *(Block(columns, penalty_steps) for columns in self.penalty_columns.values()),
            Block(prior_columns[:, None], np.full(len(prior_columns), mesh.window_count - 1)),
        ]

    @cached_property
    def shared_columns(self) -> np.ndarray:
        """The columns that remain once the inner nodes are eliminated, ascending."""
        is_shared = np.ones(self.size, bool)
        is_shared[self.inner_columns] = False
        return np.flatnonzero(is_shared)

    def locate_shared(self, columns: np.ndarray) -> np.ndarray:
        """Return the index of each of `columns` within `shared_columns`, which is its column in a plan."""
        return self.shared_columns.searchsorted(columns)

    def build_plan(self, last_columns: np.ndarray | None = None) -> EliminationPlan:
        """Return a plan over `shared_columns` that eliminates `last_columns` last."""
        blocks = [Block(self.locate_shared(block.columns), block.steps) for block in self.blocks]
        last_indices = None if last_columns is None else self.locate_shared(last_columns)
        return EliminationPlan(blocks, len(self.shared_columns), last_indices)

    @cached_property
    def plan(self) -> EliminationPlan:
        return self.build_plan()


@compile_kernel()
def _evaluate_bases(
    vector: np.ndarray,
    window_index: np.ndarray,
    bases: tuple[np.ndarray, np.ndarray],
    indices: tuple[np.ndarray, np.ndarray],
    curve_indices: np.ndarray,
    state_count: int,
    result: np.ndarray,
) -> None:
    """Fill `result` for `Layout.evaluate_raw`."""
    state_basis, curve_basis = bases
    nodes, outer_columns = indices
    symbol_count, curve_count = len(result) - state_count, len(curve_indices)
    for point in range(len(window_index)):
        window = window_index[point]
        first_column = nodes[window, 0] * state_count
        for state in range(state_count):
            total = 0.0
            for node in range(nodes.shape[1]):
                total += state_basis[point, node] * vector[first_column + node * state_count + state]
            result[state, point] = total
        for symbol in range(symbol_count):
            result[state_count + symbol, point] = vector[outer_columns[window, symbol - symbol_count]]
        for curve in range(curve_count):
            total = 0.0
            for j in range(SUPPORT):
                total += curve_basis[point, j] * vector[outer_columns[window, state_count] + j * curve_count + curve]
            result[state_count + curve_indices[curve], point] += total
