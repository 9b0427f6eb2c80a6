"""The windows of the state networks, and the positions of the nodes and of the table's rows in them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import legendre

from dynamics.models.schedule import list_reset_times
from pinn.estimation.interfaces import OutputGrid
from pinn.estimation.splines import SplineBasis
from pinn.solvers.collocation.nodes import NODES, UNIT_COUNT, evaluate_nodal_basis
from pinn.solvers.collocation.problem import CollocationProblem

MAX_WINDOW_COUNT = 40_000  # bounds the memory
# From a window's node values to its two highest Legendre coefficients.
_HIGHEST_ORDER_PROJECTION = np.linalg.inv(legendre.legvander(NODES, UNIT_COUNT))[-2:]


@dataclass(frozen=True)
class Points:
    """Times sorted by window, with the basis values that evaluate the networks and the curves there."""

    times: np.ndarray
    model_times: np.ndarray  # the model's t
    window_index: np.ndarray
    state_basis: np.ndarray  # (points, nodes of a window)
    curve_basis: np.ndarray  # (points, SUPPORT)
    inputs: np.ndarray  # (inputs, points)


class Mesh:
    """The windows of all runs, end to end. Each lies within one spline cell, and contains no dose or input jump.

    Attributes:
        edges: the window edges of each run.
        left, right, width, run_index, cell_index: (windows,).
        run_starts: (runs + 1,), the index of each run's first window, then the window count.
        junctions: the windows that do not share their left node: at a run's start, or after a dose or a reset.
        doses: for each dose event, its index in `junctions` and its index in the model's doses.
        nodes: (windows, UNIT_COUNT + 1), the index of each node.
    """

    def __init__(self, problem: CollocationProblem, edges: Sequence[np.ndarray], cells: SplineBasis):
        self.problem, self.cells = problem, cells
        self.edges = tuple(edges)
        self.left = np.concatenate([run_edges[:-1] for run_edges in edges])
        self.right = np.concatenate([run_edges[1:] for run_edges in edges])
        self.width = self.right - self.left
        self.window_count = len(self.left)
        self.run_starts = np.cumsum([0, *(len(run_edges) - 1 for run_edges in edges)])
        self.run_index = np.repeat(np.arange(len(edges)), np.diff(self.run_starts))
        self.cell_index = cells.find_cells(self.left + self.width / 2)

        doses = [
            (self.locate(run_index, np.array([time]), "right")[0], dose_index)
            for run_index, run in enumerate(problem.runs)
            for time, dose_index in run.doses
        ]
        self.is_reset = self._find_resets()
        is_junction = np.asarray(self.is_reset.any(axis=1))
        is_junction[[*self.run_starts[:-1], *(window for window, _ in doses)]] = True
        self.junctions = np.flatnonzero(is_junction)
        self.doses = [(int(np.searchsorted(self.junctions, window)), dose_index) for window, dose_index in doses]
        windows = np.arange(self.window_count)
        first_nodes = UNIT_COUNT * windows + np.cumsum(is_junction) - 1
        self.nodes = first_nodes[:, None] + np.arange(UNIT_COUNT + 1)
        self.node_count = int(self.nodes[-1, -1]) + 1
        self.node_times = self.left[:, None] + self.width[:, None] * (NODES + 1) / 2

        self.collocation_points = self.build_points(
            self.node_times[:, 1:].ravel(),
            np.repeat(windows, UNIT_COUNT),
            state_basis=np.tile(np.eye(UNIT_COUNT + 1)[1:], (self.window_count, 1)),
        )
        self.junction_points = self.build_points(self.left[self.junctions], self.junctions)
        times = problem.table.times
        row_windows = [self.locate(run_index, times[run.rows]) for run_index, run in enumerate(problem.runs)]
        self.row_points = self.build_points(times, np.concatenate(row_windows), input_times=times)

    def _find_resets(self) -> np.ndarray:
        """Return a mask shaped (windows, states): whether the state is a counter that resets at the window's start."""
        problem = self.problem
        is_reset = np.zeros((self.window_count, len(problem.model.states)), bool)
        fitted = problem.estimation.fitted
        counter_indices = [problem.model.states.index(name) for name in problem.model.counters]
        for run_index, (run, time_offset) in enumerate(zip(fitted.runs, problem.time_offsets, strict=True)):
            for state_index, times in zip(counter_indices, list_reset_times(fitted, run), strict=True):
                is_reset[self.locate(run_index, times + time_offset, "right"), state_index] = True
        return is_reset

    def interpolate(self, values: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Interpolate a function of time alone from the collocation points of all runs to `times`."""
        order = np.argsort(self.collocation_points.times)
        return np.asarray(np.interp(times, self.collocation_points.times[order], values[order]))

    def locate(self, run_index: int, times: np.ndarray, side: str = "left") -> np.ndarray:
        """Return each time's window. A time on an edge belongs to the earlier window, so a sample precedes a dose."""
        inner_edges = self.edges[run_index][1:-1]
        return self.run_starts[run_index] + np.searchsorted(inner_edges, times, side)  # type: ignore[call-overload]

    def locate_grid(self, grid: OutputGrid) -> np.ndarray:
        return np.concatenate([self.locate(index, grid.times[rows]) for index, rows in enumerate(grid.run_slices)])

    def locate_windows(self, finer: Mesh) -> np.ndarray:
        """Return the window that contains each window of `finer`."""
        midpoints_by_run = np.split(finer.left + finer.width / 2, finer.run_starts[1:-1])
        return np.concatenate([self.locate(index, midpoints) for index, midpoints in enumerate(midpoints_by_run)])

    def build_points(
        self,
        times: np.ndarray,
        windows: np.ndarray,
        input_times: np.ndarray | None = None,
        state_basis: np.ndarray | None = None,
    ) -> Points:
        """`windows` must be ascending. By default, the inputs are evaluated just inside each time's window."""
        problem = self.problem
        positions = 2 * (times - self.left[windows]) / self.width[windows] - 1
        if input_times is None:  # an input or a step function may jump at an edge
            input_times = times - 1e-7 * self.width[windows] * positions
        inputs = np.empty((len(problem.model.inputs), len(times)))
        if len(inputs):
            bounds = np.searchsorted(windows, self.run_starts)
            for run, run_slice in zip(problem.runs, map(slice, bounds[:-1], bounds[1:]), strict=True):
                inputs[:, run_slice] = [signal.at(input_times[run_slice]) for signal in run.inputs]
        curve_basis = self.cells.evaluate_in_cells(times, self.cell_index[windows])
        axis_times = input_times if problem.is_discontinuous else times
        model_times = axis_times - problem.time_offsets[self.run_index[windows]]
        if state_basis is None:
            state_basis = evaluate_nodal_basis(positions)
        return Points(times, model_times, windows, state_basis, curve_basis, inputs)

    def estimate_errors(self, node_values: np.ndarray) -> np.ndarray:
        """Return the discretisation errors, shaped (windows, states), from the highest Legendre coefficients."""
        coefficients = np.abs(_HIGHEST_ORDER_PROJECTION @ node_values[self.nodes])
        return np.maximum(0.2 * coefficients[:, 0], coefficients[:, 1])

    def split_windows(self, split_counts: np.ndarray, cells: SplineBasis) -> Mesh:
        """Return the mesh with each window split into `split_counts` equal parts, and at the edges of `cells`."""
        counts_by_run = np.split(split_counts, self.run_starts[1:-1])
        edges = [
            _insert_edges(_split_intervals(run_edges, counts), cells.edges)
            for run_edges, counts in zip(self.edges, counts_by_run, strict=True)
        ]
        return Mesh(self.problem, edges, cells)

    def interpolate_nodes(self, finer: Mesh, node_values: np.ndarray) -> np.ndarray:
        """Return the states at the nodes of `finer`, from `node_values` (nodes, states) on this mesh."""
        parents = self.locate_windows(finer)
        positions = 2 * (finer.node_times - self.left[parents, None]) / self.width[parents, None] - 1
        result = np.empty((finer.node_count, node_values.shape[1]))
        result[finer.nodes] = evaluate_nodal_basis(positions.clip(-1, 1)) @ node_values[self.nodes[parents]]
        return result


def build_initial_mesh(problem: CollocationProblem, *, is_fast: bool = False) -> Mesh:
    """Return a mesh with about one window per time scale of the data, and spline cells for a first fit of the curves.

    `is_fast` allows for curves that change as fast as the states do.
    """
    row_count = len(problem.data)
    rows_per_window = max(1.0, min(1.5 * problem.rows_per_time_scale, row_count / len(problem.runs) / 5))
    cell_count = _choose_cell_count(problem, row_count / rows_per_window, is_fast) if problem.model.varying else 1
    cells = SplineBasis(problem.start, problem.end, cell_count)
    edges = []
    for run in problem.runs:
        required_edges = _insert_edges(run.breaks, cells.edges)
        row_counts = np.diff(np.searchsorted(problem.table.times[run.rows], required_edges))
        split_counts = np.maximum(np.round(row_counts / rows_per_window).astype(int), 1)
        uniform_edges = _split_intervals(required_edges, split_counts)
        # Clustered rows, as in log-spaced sampling, indicate a transient that a long window would miss.
        times = np.unique(problem.table.times[run.rows])
        windows = np.searchsorted(uniform_edges, times)
        is_clustered = np.bincount(windows)[windows] > 2 * rows_per_window + 2
        edges.append(_insert_edges(uniform_edges, times[is_clustered][:: max(round(rows_per_window), 2)]))
    return Mesh(problem, edges, cells)


def _choose_cell_count(problem: CollocationProblem, window_count: float, is_fast: bool) -> int:
    """`window_count` is the total of all runs."""
    time_count = len(np.unique(problem.table.times))
    windows_per_span = window_count * problem.span / sum(run.end - run.start for run in problem.runs)
    if is_fast:
        requested_count = max(24, round(2 * windows_per_span), min(time_count // 3, 100))
    else:
        requested_count = max(24, round(windows_per_span / 2))
    return min(max(time_count - 1, 6), requested_count)


def _split_intervals(edges: np.ndarray, split_counts: np.ndarray) -> np.ndarray:
    return np.interp(np.arange(split_counts.sum() + 1), np.r_[0, np.cumsum(split_counts)], edges)


def _insert_edges(edges: np.ndarray, new_edges: np.ndarray) -> np.ndarray:
    """Return `edges` with those of `new_edges` that lie inside and do not repeat an edge to within rounding."""
    new_edges = new_edges[(new_edges > edges[0]) & (new_edges < edges[-1])]
    following = np.searchsorted(edges, new_edges)
    right, left = edges[following], edges[following - 1]
    is_distinct = np.minimum(right - new_edges, new_edges - left) > 1e-7 * (right - left)
    return np.sort(np.r_[edges, new_edges[is_distinct]])
