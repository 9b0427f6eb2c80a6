"""The time windows of a recipe's state networks, and the collocation points at which the loss is evaluated."""

from __future__ import annotations

import numpy as np
from numpy.polynomial import legendre

from pinn.estimation.splines import SplineBasis
from pinn.recipes.recipe import Recipe
from pinn.solvers.collocation.mesh import Mesh
from pinn.solvers.collocation.problem import CollocationProblem

# Per element of the variational residual of hp-VPINNs. Twice as many quadrature points as test functions also resolve
# the variation of the residual itself.
GAUSS_POINT_COUNT = 10
TEST_FUNCTION_COUNT = 5
# Relative to the uniform window width. A boundary closer than this to a dose would leave a degenerate window.
_MIN_WINDOW_FRACTION = 0.01


class Collocation:
    """The collocation points of each window: its two edges, any Gauss points, its data rows, then uniform padding.

    Attributes:
        positions: (windows, points), the coordinate of each point within its window, in [-1, 1].
        point_indices: (windows, points), the index of each point in the flattened `positions`.
        row_point_indices: (rows,), the flat point index of each data row.
        gauss_slice: the Gauss points among the points of a window.
        projection: (test functions, Gauss points), from `build_legendre_projection`.
        index_in_run: (windows,), the index of each window within its run.
        time_scale: the time in which the data change by their standard deviation, which scales the ODE residual.
    """

    def __init__(self, problem: CollocationProblem, recipe: Recipe):
        self.problem = problem
        edges = _build_window_edges(problem, recipe.windows)
        self.mesh = mesh = Mesh(problem, edges, SplineBasis(problem.start, problem.end, 1))
        element_count = recipe.points // GAUSS_POINT_COUNT if recipe.residual == "variational" else 0
        gauss_positions, self.projection = build_legendre_projection(element_count)
        self.gauss_slice = slice(2, 2 + len(gauss_positions))

        row_windows = mesh.row_points.window_index
        row_positions = 2 * (mesh.row_points.times - mesh.left[row_windows]) / mesh.width[row_windows] - 1
        min_interior_count = 0 if recipe.residual == "none" else recipe.points
        interior_count = max(np.bincount(row_windows).max() + len(gauss_positions), min_interior_count)
        point_count = interior_count + 2
        positions = []
        for window in range(mesh.window_count):
            required = np.r_[-1.0, 1.0, gauss_positions, row_positions[row_windows == window]]
            padding = np.linspace(-1, 1, point_count - len(required) + 2)[1:-1]
            positions.append(np.r_[required, padding])
        self.positions = np.array(positions)
        self.point_indices = np.arange(self.positions.size).reshape(self.positions.shape)
        row_offsets = np.arange(len(row_windows)) - np.searchsorted(row_windows, row_windows)
        self.row_point_indices = self.point_indices[row_windows, self.gauss_slice.stop + row_offsets]

        times = (mesh.left[:, None] + mesh.width[:, None] * (self.positions + 1) / 2).ravel()
        times[self.row_point_indices] = mesh.row_points.times
        self.points = mesh.build_points(times, np.arange(mesh.window_count).repeat(point_count), input_times=times)
        self.index_in_run = np.arange(mesh.window_count) - mesh.run_starts[mesh.run_index]
        self.time_scale = problem.rows_per_time_scale / len(problem.data) * mesh.width.sum()


def build_legendre_projection(element_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the Gauss points of `element_count` equal elements of [-1, 1], and the projection matrix of one element.

    The matrix maps a residual at an element's Gauss points to its Legendre coefficients. These are scaled so that
    their mean square equals that of the residual's projection on the test functions.
    """
    nodes, weights = legendre.leggauss(GAUSS_POINT_COUNT)
    norms = np.sqrt(TEST_FUNCTION_COUNT * (2 * np.arange(TEST_FUNCTION_COUNT) + 1))
    positions = (2 * np.arange(element_count)[:, None] + 1 + nodes) / element_count - 1
    projection = (legendre.legvander(nodes, TEST_FUNCTION_COUNT - 1) * norms).T * weights / 2
    return positions.ravel(), projection


def _build_window_edges(problem: CollocationProblem, window_count: int) -> list[np.ndarray]:
    """Return each run's edges: uniform windows, split again at doses, since a network is continuous."""
    edges = []
    for run in problem.runs:
        required = np.array([run.start, run.end, *(time for time, _ in run.doses)])
        uniform = np.linspace(run.start, run.end, window_count + 1)
        min_distance = _MIN_WINDOW_FRACTION * (run.end - run.start) / window_count
        is_separate = np.abs(uniform[:, None] - required).min(axis=1) > min_distance
        edges.append(np.unique(np.r_[required, uniform[is_separate]]))
    return edges
