"""A point of a collocation problem, as inference sees it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
import sympy as sp

from pinn.estimation.interfaces import Hyperparameters, OutputGrid, Solution, Solver, TermRegression
from pinn.estimation.problem import EstimationProblem
from pinn.estimation.splines import SoftClip, SplineBasis, SplineCurve
from pinn.solvers.collocation.autocorrelated import AutocorrelatedLinearization
from pinn.solvers.collocation.continuation import refine_mesh
from pinn.solvers.collocation.iterate import Iterate
from pinn.solvers.collocation.linear_model import BandedLinearModel, linearize_term
from pinn.solvers.collocation.loss import Linearization
from pinn.solvers.collocation.mesh import MAX_WINDOW_COUNT
from pinn.solvers.collocation.nodes import UNIT_COUNT
from pinn.solvers.collocation.outputs import Weights, export_state_weights
from pinn.solvers.collocation.residuals import Residuals

_MAX_PLOT_POINT_COUNT = 20_000  # of a run
_MAX_PROFILE_OPERATIONS = 1e8  # for one step
_MIN_COSTLY_OPERATIONS = 2e8


def linearize_loss(
    iterate: Iterate, residuals: Residuals | None = None, *, autocorrelations: np.ndarray | None
) -> Linearization:
    """Return the loss with exact equations, under AR(1) noise if there are `autocorrelations`."""
    if autocorrelations is None:
        return Linearization(iterate, 0.0, residuals)
    return AutocorrelatedLinearization(iterate, autocorrelations, np.sqrt(1 - autocorrelations**2), residuals)


@dataclass(eq=False)
class CollocationSolution(Solution):
    solver: Solver
    problem: EstimationProblem
    iterate: Iterate
    converged: bool = False
    objective: float = math.inf
    step_count: int = 0
    work: float = 0.0
    autocorrelations: np.ndarray | None = None
    is_integrated = False

    @cached_property
    def hyperparameters(self) -> Hyperparameters:
        iterate = self.iterate
        priors = {iterate.problem.names[index]: prior for index, prior in iterate.priors.items()}
        return Hyperparameters(iterate.noise, priors, iterate.tempering, self.autocorrelations)

    @property
    def parameters(self) -> np.ndarray:
        return self.iterate.parameters

    @cached_property
    def predicted(self) -> np.ndarray:
        return self.iterate.predict()

    @cached_property
    def infeasibility(self) -> float:
        if self.converged:
            return 0.0
        return linearize_loss(self.iterate, autocorrelations=self.autocorrelations).compute_infeasibility() / 2

    @cached_property
    def cost(self) -> float:
        observations = self.problem.observations
        deviance = observations.compute_deviance(self.predicted, self.iterate.noise)
        deviance += observations.is_measured.sum() * math.log(2 * math.pi)
        return float(deviance / 2 + self.problem.parameters.compute_prior_cost(self.parameters) + self.infeasibility)

    @property
    def parameter_magnitudes(self) -> dict[str, float]:
        return dict(zip(self.iterate.problem.names, self.iterate.parameter_magnitudes.tolist(), strict=True))

    @property
    def spline_basis(self) -> SplineBasis:
        return self.iterate.layout.mesh.cells

    @cached_property
    def curve_times(self) -> np.ndarray:
        return np.sort(self.iterate.layout.mesh.collocation_points.times)

    @property
    def variable_count(self) -> int:
        return len(self.iterate.layout.shared_columns)

    @property
    def is_profile_cheap(self) -> bool:
        return self.iterate.layout.operation_count < _MAX_PROFILE_OPERATIONS

    @property
    def is_refit_costly(self) -> bool:
        layout = self.iterate.layout
        return layout.mesh.window_count * (layout.inner_count + layout.outer_count + 1) ** 3 > _MIN_COSTLY_OPERATIONS

    def linearize(self, *, for_errors: bool = False, holds_confounded: bool = True) -> BandedLinearModel:
        releases_constants = not holds_confounded and bool(self.iterate.held_constants)
        build = _build_linear_model.__wrapped__ if self.is_refit_costly else _build_linear_model
        return build(self, for_errors, releases_constants)

    def linearize_term(self, name: str) -> TermRegression:
        return linearize_term(self.iterate, name)

    def refine_discretization(self, halve_cells: bool = False) -> CollocationSolution:
        iterate = self.iterate
        if halve_cells and self.spline_basis.cell_count <= MAX_WINDOW_COUNT / 4:
            iterate = iterate.split_windows(np.ones(iterate.layout.mesh.window_count, int), halve_cells=True)
        iterate = refine_mesh(iterate)
        return self if iterate is self.iterate else replace(self, iterate=iterate)

    def sample_arguments(self) -> list[np.ndarray]:
        return self.iterate.evaluate_arguments(self.iterate.layout.mesh.collocation_points)

    def get_spline(self, name: str) -> SplineCurve:
        return self.iterate.get_spline(self.iterate.problem.names.index(name))

    def evaluate_curve(self, name: str, times: np.ndarray) -> tuple[np.ndarray, SoftClip]:
        spline = self.get_spline(name)
        return spline.evaluate_raw(times), spline.clip

    def build_plot_grid(self) -> OutputGrid:
        """Each run's first node, then its collocation points, thinned if there are too many to plot."""
        mesh, times = self.iterate.layout.mesh, []
        for first, end in zip(mesh.run_starts[:-1], mesh.run_starts[1:], strict=True):
            points = mesh.node_times[first:end, 1:].copy()
            points[:, -1] = mesh.right[first:end]  # exactly, so that each lies in its own window
            stride = 1 + (end - first) * UNIT_COUNT // _MAX_PLOT_POINT_COUNT
            times.append(np.r_[mesh.left[first], points.ravel()[::-stride][::-1]])
        return OutputGrid(np.concatenate(times), np.cumsum([0, *map(len, times)]))

    def evaluate_states(self, grid: OutputGrid) -> np.ndarray:
        layout = self.iterate.layout
        return layout.evaluate_states(
            self.iterate.vector, layout.mesh.build_points(grid.times, layout.mesh.locate_grid(grid))
        )

    def evaluate_observables(self, grid: OutputGrid, states: np.ndarray | None = None) -> np.ndarray:
        mesh = self.iterate.layout.mesh
        points = mesh.build_points(grid.times, mesh.locate_grid(grid), input_times=grid.times)
        return self.iterate.evaluate_observables(points, self.evaluate_states(grid) if states is None else states)

    def compute_relative_effects(self) -> np.ndarray:
        iterate, state_count = self.iterate, self.iterate.layout.state_count
        on_data = np.abs(self.linearize().linear.data_jacobian[:, :, state_count:]).max(axis=(0, 1))
        jacobian = iterate.problem.right_hand_side.evaluate_jacobian(self.sample_arguments())[:, :, state_count:]
        on_states = np.abs(jacobian * self.problem.span / iterate.state_magnitudes[:, None]).max(axis=(0, 1))
        return np.asarray(np.abs(self.parameters) * np.maximum(on_data, on_states)[iterate.problem.symbol_index])

    def get_verification_inputs(self) -> tuple[Sequence[sp.Expr], OutputGrid, np.ndarray]:
        edges = self.iterate.layout.mesh.edges
        grid = OutputGrid(np.concatenate(edges), np.cumsum([0, *map(len, edges)]))
        return self.iterate.problem.right_hand_side.formulas, grid, self.iterate.state_magnitudes

    def export_state_networks(self) -> Sequence[Weights]:
        return [export_state_weights(self.iterate, run_index) for run_index in range(len(self.iterate.problem.runs))]


@lru_cache(maxsize=3)
def _build_linear_model(solution: CollocationSolution, for_errors: bool, releases_constants: bool) -> BandedLinearModel:
    """Cached, since successive stages linearise the same solution. A large problem bypasses this to save memory."""
    iterate = replace(solution.iterate, held_constants={}) if releases_constants else solution.iterate
    return BandedLinearModel(Linearization(iterate, 0.0, for_errors=for_errors))
