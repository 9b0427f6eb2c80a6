"""The banded Gauss-Newton model and its posterior, in the terms of the estimation interfaces."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property

import numpy as np

from dynamics.expressions import TIME
from dynamics.statistics.estimates import RunCovariance
from pinn.estimation import interfaces
from pinn.estimation.curve_prior import CurvePrior, CurvePriors
from pinn.estimation.formulas import list_arguments
from pinn.estimation.interfaces import NO_INFLATION, Inflation, OutputGrid, TermRegression
from pinn.estimation.splines import SUPPORT
from pinn.solvers.collocation.autocorrelated import AutocorrelatedLinearization
from pinn.solvers.collocation.iterate import Iterate
from pinn.solvers.collocation.loss import Linearization
from pinn.solvers.collocation.nodes import NODES
from pinn.solvers.collocation.posterior import LaplaceApproximation

_MAX_DENSE_COEFFICIENT_COUNT = 420  # a dense regression costs their cube


def index_priors(iterate: Iterate, priors: CurvePriors) -> dict[int, CurvePrior]:
    """Return `priors` by the index of each one's symbol."""
    return {iterate.problem.names.index(name): prior for name, prior in priors.items()}


def _build_shape_key(index: int, prior: CurvePrior) -> Hashable:
    """Return a key for all of one curve's prior but its amplitude."""
    roughness = None if prior.roughness is None else prior.roughness.tobytes()
    return index, prior.length, prior.order, prior.frequency, roughness


class BandedLinearModel(interfaces.LinearModel):
    def __init__(self, linear: Linearization):
        self.linear = linear
        self._unit_penalties: dict[Hashable, tuple[np.ndarray, float]] = {}
        self._evidence: dict[Hashable, tuple[float, float]] = {}

    def compute_evidence(self, priors: CurvePriors) -> tuple[float, float]:
        names, indices = self.linear.iterate.problem.names, self.linear.layout.curves
        shape_keys = [_build_shape_key(index, priors[names[index]]) for index in indices]
        key = (*shape_keys, *[priors[names[index]].amplitude for index in indices])
        if key not in self._evidence:
            penalties, prior_log_determinant = [], 0.0
            for index, shape_key in zip(indices, shape_keys, strict=True):
                rows, log_determinant = self._build_penalty(index, priors[names[index]], shape_key)
                penalties.append(rows)
                prior_log_determinant += log_determinant
            factor = self.linear.factorize_undamped(penalties)
            self._evidence[key] = factor.cost, factor.log_determinant - prior_log_determinant
        return self._evidence[key]

    def _build_penalty(self, index: int, prior: CurvePrior, shape_key: Hashable) -> tuple[np.ndarray, float]:
        """Cached for an amplitude of one, since a search changes one number of one curve at a time."""
        if shape_key not in self._unit_penalties:
            unit_prior, vector = prior.with_scales(1.0, prior.length), self.linear.iterate.vector
            self._unit_penalties[shape_key] = self.linear.build_curve_penalty(index, unit_prior, vector)
        rows, log_determinant = self._unit_penalties[shape_key]
        return rows / prior.amplitude, log_determinant - 2 * len(rows) * math.log(prior.amplitude)

    def build_posterior(self, priors: CurvePriors | None = None) -> BandedPosterior:
        indexed = index_priors(self.linear.iterate, priors) if priors else {}
        if all(prior is self.linear.iterate.priors.get(index) for index, prior in indexed.items()):
            return self._current_posterior
        return BandedPosterior(LaplaceApproximation(self.linear, indexed))

    @cached_property
    def _current_posterior(self) -> BandedPosterior:
        """Under the iterate's priors."""
        return BandedPosterior(LaplaceApproximation(self.linear))

    def with_autocorrelation(self, autocorrelations: np.ndarray, innovation_sds: np.ndarray) -> BandedLinearModel:
        if isinstance(self.linear, AutocorrelatedLinearization):
            other = BandedLinearModel(self.linear.copy_with_noise(autocorrelations, innovation_sds))
        else:
            other = BandedLinearModel(
                AutocorrelatedLinearization(self.linear.iterate, autocorrelations, innovation_sds)
            )
        other._unit_penalties = self._unit_penalties
        return other


class BandedPosterior(interfaces.Posterior):
    def __init__(self, posterior: LaplaceApproximation):
        self.posterior, self.layout, self.iterate = posterior, posterior.layout, posterior.linear.iterate
        self.chi_square = posterior.factor.cost
        self.log_determinant = posterior.factor.log_determinant - posterior.prior_log_determinant
        self.penalty = float(sum(np.sum(rows[:, :, -1] ** 2) for rows in posterior.penalties))

    def predict_after_step(self) -> np.ndarray:
        return self.posterior.compute_mean().predict()

    def compute_leverages(self) -> np.ndarray:
        return self.posterior.compute_leverages()

    def compute_covariance(self) -> np.ndarray:
        return self._covariance

    @cached_property
    def _covariance(self) -> np.ndarray:
        return self.posterior.compute_parameter_covariance()

    @property
    def _first_shared_parameter(self) -> int:
        return len(self.layout.shared_columns) - len(self.layout.problem.parameters)

    def find_unidentified(self) -> np.ndarray:
        ridge = self.posterior.linear.build_ridge(0.0)[self._first_shared_parameter :]
        return np.asarray(np.sqrt(self._covariance.diagonal()) * ridge > 0.03)

    def compute_influence(self, indices: np.ndarray) -> np.ndarray:
        return self.posterior.compute_influence(self.layout.first_parameter_column + indices)

    def compute_fitted_directions(self) -> np.ndarray:
        return self.posterior.compute_influence(self.posterior.list_free_columns())

    def compute_constants_log_determinant(self) -> float:
        return self.posterior.compute_constants_log_determinant()

    def _list_free_directions(self, inflation: Inflation) -> list[np.ndarray]:
        """Return the change in the whole vector that goes with each of `inflation.free_errors`."""
        directions = []
        for index, error in inflation.free_errors.items():
            column = self._first_shared_parameter + index
            direction = self.posterior.factor.compute_covariance_columns(np.array([column]))[:, 0]
            directions.append(
                self.posterior.linear.expand_step(direction * error / direction[column], is_homogeneous=True)
            )
        return directions

    def compute_curve_errors(self, name: str, times: np.ndarray, inflation: Inflation = NO_INFLATION) -> np.ndarray:
        index, mesh = self.layout.problem.names.index(name), self.layout.mesh
        variances = (self.posterior.compute_curve_errors(index) * inflation.factor) ** 2
        for direction in self._list_free_directions(inflation):
            variances += (
                self.layout.evaluate_raw(direction, mesh.collocation_points)[self.layout.state_count + index] ** 2
            )
        return mesh.interpolate(np.sqrt(variances), times)

    def compute_innovations(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        return self.posterior.compute_innovations(self.layout.problem.names.index(name))

    def _compute_root(self, columns: np.ndarray, factor: float, free_directions: list[np.ndarray]) -> np.ndarray:
        """Return S such that SᵀS is the covariance of these entries of the vector."""
        root = self.posterior.factor.compute_covariance_root(self.layout.locate_shared(columns)) * factor
        return np.vstack([root, *(direction[columns] for direction in free_directions)])

    def _get_curve_columns(self, index: int) -> np.ndarray:
        """Return the entries of the vector that hold one curve's coefficients, then its offset."""
        layout = self.layout
        _, coefficients, parameters = layout.split(np.arange(layout.size))
        return np.r_[coefficients[:, layout.get_curve_number(index)], parameters[layout.problem.index_by_run[0, index]]]

    def compute_last_cell_root(self, name: str, inflation: Inflation) -> np.ndarray:
        columns = self._get_curve_columns(self.layout.problem.names.index(name))[-SUPPORT - 1 :]
        return self._compute_root(columns, inflation.factor, self._list_free_directions(inflation))

    @cached_property
    def _node_errors(self) -> np.ndarray:
        return self.posterior.compute_state_errors()

    def compute_state_errors(self, grid: OutputGrid, inflation: Inflation) -> np.ndarray:
        mesh, variances = self.layout.mesh, (self._node_errors * inflation.factor) ** 2
        for direction in self._list_free_directions(inflation):
            variances += self.layout.get_nodes(direction)[mesh.nodes] ** 2
        # Errors jump at a dose or a counter's reset, so each time stays within the window that gives its value.
        windows = mesh.locate_grid(grid)
        positions = 2 * windows + (grid.times - mesh.left[windows]) / mesh.width[windows]
        node_positions = (2 * np.arange(mesh.window_count)[:, None] + (NODES + 1) / 2).ravel()
        errors = np.sqrt(variances).reshape(len(node_positions), -1)
        return np.column_stack([np.interp(positions, node_positions, column) for column in errors.T])

    def compute_run_covariances(self, knots: np.ndarray, inflation: Inflation, dof: float) -> list[RunCovariance]:
        layout, problem, mesh = self.layout, self.layout.problem, self.layout.mesh
        nodes, _, parameters = layout.split(np.arange(layout.size))
        constants = [index for index in range(len(problem.names)) if index not in layout.curves]
        free_directions, curve_roots = self._list_free_directions(inflation), []
        for index, clip in layout.curves.items():
            design, columns = np.c_[mesh.cells.build_design(knots), np.ones(len(knots))], self._get_curve_columns(index)
            is_used = design.any(axis=0)
            root = self._compute_root(columns[is_used], inflation.factor, free_directions)
            curve_roots.append(root @ design[:, is_used].T * clip.differentiate(design @ self.iterate.vector[columns]))
        result = []
        for run_index, (first, end) in enumerate(zip(mesh.run_starts[:-1], mesh.run_starts[1:], strict=True)):
            end_states = nodes[[mesh.nodes[first, 0], mesh.nodes[end - 1, -1]]].ravel()
            columns = np.r_[parameters[problem.index_by_run[run_index, constants]], end_states]
            root = np.hstack([self._compute_root(columns, inflation.factor, free_directions), *curve_roots])
            result.append(
                RunCovariance(
                    names=tuple(problem.names[index] for index in constants),
                    values=self.iterate.vector[columns],
                    covariance=root.T @ root,
                    residual_dof=dof,
                    curves=tuple(problem.names[index] for index in layout.curves),
                    knots=tuple(knots.tolist()),
                )
            )
        return result


def linearize_term(iterate: Iterate, name: str) -> TermRegression:
    layout, problem = iterate.layout, iterate.problem
    index, mesh, cells = problem.names.index(name), layout.mesh, layout.mesh.cells
    density = 2 * cells.coefficient_count / problem.span
    times = np.linspace(cells.start, cells.end, round(density * problem.span) + 1)
    points = {TIME: times}
    if len(problem.runs) == 1 or problem.model.open_terms:
        grids = [np.linspace(run.start, run.end, round(density * (run.end - run.start)) + 6) for run in problem.runs]
        times = np.concatenate(grids)
        windows = np.concatenate([mesh.locate(run_index, grid) for run_index, grid in enumerate(grids)])
        arguments = zip(
            list_arguments(problem.model), iterate.evaluate_arguments(mesh.build_points(times, windows)), strict=True
        )
        points = {symbol: values for symbol, values in arguments if symbol.name not in problem.names}
    spline = iterate.get_spline(index)
    values = spline.clip.apply(spline.evaluate_raw(times))
    linear = Linearization(replace(iterate, held_constants={}), 0.0, through_clips=False)
    if cells.coefficient_count > _MAX_DENSE_COEFFICIENT_COUNT:
        posterior = LaplaceApproximation(linear)
        dof = 1 + float(posterior.compute_innovations(index)[1].sum())
        weights = math.sqrt(dof / len(times)) / mesh.interpolate(posterior.compute_curve_errors(index), times)
        return TermRegression(points, values, weights, weights * values)
    curve_index = layout.get_curve_number(index)
    columns = layout.get_coefficients(np.arange(layout.size))[:, curve_index]
    penalties = linear.build_penalties(iterate.priors, iterate.vector)[0]
    penalties[curve_index] = np.zeros_like(penalties[curve_index])
    ridge = linear.build_ridge(0.0)
    ridge[problem.index_by_run[0, index] - len(problem.symbol_index)] *= 1e15  # the coefficients replace the offset
    rows = linear.factorize(penalties, ridge, layout.build_plan(columns)).get_marginal_rows(len(columns))
    weights = rows[:, :-1] @ np.linalg.pinv(cells.build_design(times), rcond=1e-8)
    return TermRegression(points, values, weights, weights @ values - rows[:, -1])
