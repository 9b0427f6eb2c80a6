"""The dense Gauss-Newton model of shooting, and its posterior.

The coefficients of a curve are L u, with u white under its prior. In those terms the problem stays well conditioned
however smooth or flat the prior is.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

import numpy as np
from scipy.linalg import solve_triangular

from dynamics.forms.fixed_step import FixedStepIntegrator
from dynamics.statistics.estimates import RunCovariance
from pinn.estimation.curve_prior import CurvePriors
from pinn.estimation.interfaces import (
    MAX_DENSE_PARAMETER_COUNT,
    NO_INFLATION,
    Inflation,
    LinearModel,
    OutputGrid,
    Posterior,
    RandomEffect,
)
from pinn.estimation.splines import SUPPORT
from pinn.solvers.shooting.compilation import CompiledProblem
from pinn.solvers.shooting.objective import ValueTerms
from pinn.solvers.shooting.population import Population, PopulationPoint
from pinn.solvers.shooting.trajectory import Trajectory

_RIDGE_ERROR = 100.0  # in coordinates: the error of what the data do not bear on
_HELD_ERROR = 1e-4
_MAX_LOG_ERROR = 5.0  # beyond it, a value means nothing
_MAX_OBSERVED_INFORMATION_SIZE = 40  # each coordinate costs an evaluation


def build_whitening(compiled: CompiledProblem, priors: CurvePriors, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the matrix from whitened coordinates to the `size` coordinates, and which of them are whitened."""
    matrix, is_whitened = np.eye(size), np.zeros(size, bool)
    for name, basis in compiled.bases.items():
        indices = compiled.curve_indices[name][1:]
        matrix[np.ix_(indices, indices)] = basis.build_prior_root(priors[name]) / compiled.space.units[indices[0]]
        is_whitened[indices] = True
    return matrix, is_whitened


def factorize_quadratic(gradient: np.ndarray, curvature: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return R and r such that the quadratic of a step s is |R s + r|² / 2, up to a constant."""
    units = np.sqrt(np.abs(curvature.diagonal())) + 1e-30
    eigenvalues, eigenvectors = np.linalg.eigh(curvature / np.outer(units, units))
    roots = np.sqrt(eigenvalues.clip(min=1e-15))
    return roots[:, None] * eigenvectors.T * units, np.where(
        eigenvalues > 1e-15, gradient / units @ eigenvectors / roots, 0.0
    )


class DenseLinearModel(LinearModel):
    """`terms` are as they enter the objective. `held` maps constants to hold to the curves that confound them."""

    def __init__(self, trajectory: Trajectory, terms: ValueTerms, for_errors: bool, held: Mapping[str, set[str]]):
        self.trajectory, self.terms, self.for_errors, self.held = trajectory, terms, for_errors, held
        objective, point = trajectory.objective, trajectory.point
        self.compiled, self.space, self.coordinates = objective.compiled, objective.space, point.coordinates
        gradient, curvature = point.gradient, point.curvature
        self.is_free = ~objective.is_idle
        if not for_errors:  # only the curves' priors are compared, so the noise stays, as does what lies at a bound
            self.is_free &= ~self.space.has_role("noise", "random_effect_sd")
            self.is_free &= (np.abs(point.coordinates - objective.limits) > 1e-9).all(axis=0)
        if not isinstance(objective, Population):
            _, gradient, curvature = objective.sum_terms(point.coordinates, terms)
        elif for_errors and not self.compiled.bases and len(self.space) <= _MAX_OBSERVED_INFORMATION_SIZE:
            assert isinstance(point, PopulationPoint)
            curvature = objective.compute_observed_information(point)
        self.root, self.residuals = factorize_quadratic(
            gradient[self.is_free], curvature[np.ix_(self.is_free, self.is_free)]
        )
        self.ridge = np.full(len(self.space), 1 / _RIDGE_ERROR)
        for name in held:
            self.ridge[self.space.index_by_run[:, self.space.symbols.index(name)]] = 1 / _HELD_ERROR

    def factorize(self, priors: CurvePriors) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the triangular factor in whitened coordinates with its right-hand side as a last column, the matrix
        from those to the free coordinates, and the present coefficients among zeros."""
        whitening, is_whitened = build_whitening(self.compiled, priors, len(self.space))
        whitening, is_whitened = whitening[np.ix_(self.is_free, self.is_free)], is_whitened[self.is_free]
        coefficients = np.where(is_whitened, self.coordinates[self.is_free], 0.0)
        data_rows = np.c_[
            self.root @ whitening if self.compiled.bases else self.root, self.residuals - self.root @ coefficients
        ]
        prior_rows = np.diag(np.r_[np.where(is_whitened, 1.0, self.ridge[self.is_free]), 0.0])
        return np.asarray(np.linalg.qr(np.vstack([data_rows, prior_rows]), "r")), whitening, coefficients

    def compute_evidence(self, priors: CurvePriors) -> tuple[float, float]:
        return self.summarize_factor(self.factorize(priors)[0])

    def summarize_factor(self, factor: np.ndarray) -> tuple[float, float]:
        pivots = np.abs(factor.diagonal())
        chi_square = self.terms.residuals @ self.terms.residuals - self.residuals @ self.residuals + pivots[-1] ** 2
        return float(chi_square), float(2 * np.log(pivots[:-1]).sum())

    def build_posterior(self, priors: CurvePriors | None = None) -> DensePosterior:
        return DensePosterior(self, priors or self.trajectory.objective.hyperparameters.curve_priors)

    def with_autocorrelation(self, autocorrelations: np.ndarray, innovation_sds: np.ndarray) -> DenseLinearModel:
        conditional = self.trajectory.conditional
        terms = conditional.apply_weights(self.trajectory.point.terms)
        terms = conditional.whiten_ar1_terms(terms, autocorrelations, innovation_sds)
        return DenseLinearModel(self.trajectory, terms, self.for_errors, self.held)

    def compute_curve_rows(self, name: str) -> np.ndarray:
        """Return the rows that the data put on one curve's coefficients, with their residuals as a last column.

        The coefficients replace its offset, and everything else is integrated out under its prior.
        """
        whitening, is_whitened = build_whitening(
            self.compiled, self.trajectory.objective.hyperparameters.curve_priors, len(self.space)
        )
        indices, root = self.compiled.curve_indices[name], np.zeros((len(self.root), len(self.space)))
        root[:, self.is_free] = self.root
        is_other = self.is_free & ~np.isin(np.arange(len(self.space)), indices)
        residuals = self.residuals - root @ np.where(is_whitened & is_other, self.coordinates, 0.0)
        data_rows = np.c_[(root @ whitening)[:, is_other], root[:, indices] / self.space.units[indices], residuals]
        prior_rows = np.diag(np.r_[np.where(is_whitened, 1.0, self.ridge)[is_other], np.zeros(len(indices) + 1)])
        count = int(is_other.sum())
        return np.asarray(np.linalg.qr(np.vstack([data_rows, prior_rows]), "r"))[count:-1, count:]


class DensePosterior(Posterior):
    def __init__(self, linear: DenseLinearModel, priors: CurvePriors):
        self.linear = linear
        self.trajectory = linear.trajectory
        self.compiled = linear.compiled
        self.space = linear.space
        factor, whitening, coefficients = linear.factorize(priors)
        self.chi_square, self.log_determinant = linear.summarize_factor(factor)
        self._whitened_root = solve_triangular(factor[:-1, :-1], np.eye(len(factor) - 1), check_finite=False)
        self._whitened_mean = -self._whitened_root @ factor[:-1, -1]
        # The covariance of the coordinates is root @ root.T.
        self.root, self._step = np.zeros((len(self.space), len(whitening))), np.zeros(len(self.space))
        self.root[linear.is_free] = whitening @ self._whitened_root
        self._step[linear.is_free] = whitening @ self._whitened_mean - coefficients
        self._whitening, self._coefficients = whitening, coefficients
        self._derivatives = self.space.to_user_units(linear.coordinates)[1]
        self._indices = self.compiled.parameter_indices

    @property
    def penalty(self) -> float:  # type: ignore[override]
        whitened = np.linalg.solve(self._whitening, self._coefficients)
        return float(whitened @ whitened + 2 * self.space.evaluate_prior(self.linear.coordinates)[0])

    @cached_property
    def _jacobian(self) -> np.ndarray:
        """Of the residuals by the coordinates. In a population, the runs' modes follow those."""
        jacobian, point, objective = self.linear.terms.jacobian, self.trajectory.point, self.trajectory.objective
        if not isinstance(objective, Population):
            return self.compiled.expand_columns(jacobian)
        by_symbol = np.einsum("vs,vsp->vp", jacobian, self._run_links[self.compiled.runs])
        expanded = np.zeros((len(jacobian), len(point.coordinates)))
        np.put_along_axis(expanded, self.space.index_by_run[self.compiled.runs], by_symbol, axis=1)
        return expanded

    @cached_property
    def _run_links(self) -> np.ndarray:
        """How each run's coordinates follow those of its symbols, shaped (runs, integrator's symbols, symbols)."""
        objective, point = self.trajectory.objective, self.trajectory.point
        assert isinstance(objective, Population) and isinstance(point, PopulationPoint)
        links = np.tile(np.eye(objective.symbol_count, len(self.space.symbols)), (len(self.space.index_by_run), 1, 1))
        links[:, objective.random_symbols] = point.mode_jacobians
        return links

    def predict_after_step(self) -> np.ndarray:
        trajectory, observations = self.trajectory, self.compiled.problem.observations
        derivatives = observations.compute_residuals(trajectory.predicted, trajectory.noise)[1]
        changes = self.compiled.to_table(self._jacobian @ self._step) * trajectory.objective.hyperparameters.tempering
        return trajectory.predicted + np.divide(changes, derivatives, out=np.zeros_like(changes), where=derivatives > 0)

    def compute_leverages(self) -> np.ndarray:
        compiled, series_count = self.compiled, len(self.trajectory.noise)
        if not isinstance(self.trajectory.objective, Population):
            return np.bincount(compiled.series, np.sum((self._jacobian @ self.root) ** 2, axis=1), series_count)
        is_noise = self.space.has_role("noise", "random_effect_sd")[self.linear.is_free]
        total = np.sum((self.linear.root @ self.root[self.linear.is_free]) ** 2) - is_noise.sum()
        return np.asarray(total * np.bincount(compiled.series, None, series_count) / len(compiled.series))

    def compute_covariance(self) -> np.ndarray:
        root = (self.root * self._derivatives[:, None])[self._indices]
        return np.asarray(root @ root.T)

    def find_unidentified(self) -> np.ndarray:
        max_errors = np.where(self.space.is_log_scaled, _MAX_LOG_ERROR, 0.5 * _RIDGE_ERROR)
        return np.asarray(np.linalg.norm(self.root, axis=1) > max_errors)[self._indices]

    def _compute_coordinate_influence(self, indices: np.ndarray) -> np.ndarray:
        return self.compiled.to_table(self._jacobian @ (self.root @ self.root[indices].T) * self._derivatives[indices])

    def compute_influence(self, indices: np.ndarray) -> np.ndarray:
        return self._compute_coordinate_influence(self._indices[indices])

    @cached_property
    def _constant_indices(self) -> np.ndarray:
        initial_states = np.setdiff1d(np.flatnonzero(self.space.has_role("initial_state")), self._indices)
        indices = np.r_[self._indices, initial_states]
        return indices if len(indices) <= MAX_DENSE_PARAMETER_COUNT else indices[:0]

    def compute_fitted_directions(self) -> np.ndarray:
        return self._compute_coordinate_influence(self._constant_indices)

    def compute_constants_log_determinant(self) -> float:
        indices = self._constant_indices[self.linear.is_free[self._constant_indices]]
        pivots = np.diagonal(np.linalg.qr(self.root[indices].T * self._derivatives[indices], "r"))
        return float(-2 * np.log(np.abs(pivots) + 1e-300).sum())

    def _scale_covariance_root(self, inflation: Inflation) -> np.ndarray:
        """Return the root of the coordinates' covariance, with a column for each other source of error."""
        columns = [inflation.factor * self.root, *(shift[:, None] for shift in self.trajectory.numerical_shifts)]
        for index, error in inflation.free_errors.items():
            index = self._indices[index]
            direction = self.root @ self.root[index]
            columns.append((direction * error / self._derivatives[index] / direction[index])[:, None])
        return np.hstack(columns)

    def _compute_curve_root(self, name: str, inflation: Inflation) -> np.ndarray:
        indices = self.compiled.curve_indices[name]
        return np.asarray(self._scale_covariance_root(inflation)[indices] * self._derivatives[indices, None])

    def compute_curve_errors(self, name: str, times: np.ndarray, inflation: Inflation = NO_INFLATION) -> np.ndarray:
        root = self.trajectory.build_curve_design(name, times) @ self._compute_curve_root(name, inflation)
        return np.asarray(np.linalg.norm(root, axis=1))

    def compute_innovations(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        indices = (np.cumsum(self.linear.is_free) - 1)[self.compiled.curve_indices[name][1:]]
        return self._whitened_mean[indices], (1 - np.sum(self._whitened_root[indices] ** 2, axis=1)).clip(0, 1)

    def compute_last_cell_root(self, name: str, inflation: Inflation) -> np.ndarray:
        root = self._compute_curve_root(name, inflation)
        return np.vstack([root[-SUPPORT:], root[0]]).T

    def _compute_run_covariances(self, inflation: Inflation) -> np.ndarray:
        """Return the covariance of each run's coordinates, shaped (runs, integrator's symbols, the same)."""
        root, index_by_run = self._scale_covariance_root(inflation), self.space.index_by_run
        covariances = (root @ root.T)[index_by_run[:, :, None], index_by_run[:, None]]
        objective, point = self.trajectory.objective, self.trajectory.point
        if isinstance(objective, Population) and isinstance(point, PopulationPoint):
            covariances = self._run_links @ covariances @ self._run_links.transpose(0, 2, 1)
            random = objective.random_symbols
            covariances[:, random[:, None], random] += np.linalg.inv(point.individuals.curvatures)
        return np.asarray(covariances)

    def compute_state_errors(self, grid: OutputGrid, inflation: Inflation) -> np.ndarray:
        paths, count = self.trajectory.integrate(grid), self.compiled.integrator.state_count
        direction_count = paths.shape[2] - 1
        # After the states, a filter gives its own variances of them.
        variances = np.abs(paths[:, count : 2 * count, 0]) if paths.shape[1] > count else np.zeros((len(paths), count))
        covariances = self._compute_run_covariances(inflation)[:, :direction_count, :direction_count]
        for rows, covariance in zip(grid.run_slices, covariances, strict=True):
            sensitivities = paths[rows, :count, 1:]
            variances[rows] += np.abs(np.sum(sensitivities @ covariance * sensitivities, axis=2))
        return np.sqrt(variances)

    def compute_run_covariances(self, knots: np.ndarray, inflation: Inflation, dof: float) -> list[RunCovariance]:
        trajectory, integrator, curves = self.trajectory, self.compiled.integrator, tuple(self.compiled.bases)
        kept = [index for index, name in enumerate(integrator.names) if name in self.compiled.problem.model.parameters]
        values, derivatives = trajectory.run_values
        curve_rows = np.zeros((len(curves), len(knots), len(integrator.names)))
        for rows, name in zip(curve_rows, curves, strict=True):
            symbols = self.space.symbol_index[self.compiled.curve_indices[name]]
            raw, clip = trajectory.evaluate_curve(name, knots)
            rows[:, symbols] = (
                trajectory.build_curve_design(name, knots) * clip.differentiate(raw)[:, None] * derivatives[0, symbols]
            )
        filter_covariances = (
            integrator.compute_final_covariances(values) if isinstance(integrator, FixedStepIntegrator) else []
        )
        result = []
        for run_index, covariance in enumerate(self._compute_run_covariances(inflation)):
            ends = trajectory.get_end_states(run_index)
            sensitivities = np.pad(ends[:, 1:], ((0, 0), (0, len(integrator.names) + 1 - ends.shape[1])))
            jacobian = np.vstack([np.diag(derivatives[run_index])[kept], sensitivities, *curve_rows])
            covariance = jacobian @ covariance @ jacobian.T
            if filter_covariances:
                last_states = slice(len(kept) + integrator.state_count, len(kept) + len(ends))
                covariance[last_states, last_states] += filter_covariances[run_index]
            names = tuple(integrator.names[index] for index in kept)
            run_values = np.r_[values[run_index, kept], ends[:, 0]]
            result.append(RunCovariance(names, run_values, covariance, dof, curves, tuple(knots.tolist())))
        return result

    def estimate_random_effects(self, inflation: Inflation) -> dict[str, RandomEffect]:
        objective, point = self.trajectory.objective, self.trajectory.point
        if not (isinstance(objective, Population) and isinstance(point, PopulationPoint)):
            return {}
        values, derivatives = self.trajectory.run_values
        covariances, conditional = self._compute_run_covariances(inflation), np.linalg.inv(point.individuals.curvatures)
        effects = {}
        for column, symbol in enumerate(objective.random_symbols):
            index, sd_index = self.space.index_by_run[0, np.array([symbol, objective.symbol_count + column])]
            sd = float(np.exp(point.coordinates[sd_index]))
            effects[self.space.symbols[symbol]] = RandomEffect(
                sd=sd * (1.0 if self.space.is_log_scaled[index] else float(self.space.units[index])),
                sd_relative_error=inflation.factor * float(np.linalg.norm(self.root[sd_index])),
                shrinkage=1 - float(np.std(point.individuals.coordinates[:, column])) / sd,
                run_values=values[:, symbol],
                run_std_errors=derivatives[:, symbol] * np.sqrt(covariances[:, symbol, symbol]),
                run_shrinkages=conditional[:, column, column] / sd**2,
            )
        return effects
