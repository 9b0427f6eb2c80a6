"""A point of a shooting problem, as inference sees it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import sympy as sp

from dynamics.expressions import TIME
from dynamics.forms.fixed_step import FixedStepIntegrator
from dynamics.observation.model import Noise
from dynamics.observation.noise_model import NoiseModel
from pinn.estimation.confounding import find_held_constants
from pinn.estimation.errors import RefitError
from pinn.estimation.formulas import list_arguments
from pinn.estimation.interfaces import Hyperparameters, OutputGrid, Solution, Solver, TermRegression
from pinn.estimation.problem import EstimationProblem
from pinn.estimation.refits import find_links
from pinn.estimation.splines import SoftClip, SplineBasis, SplineCurve, refine_coefficients
from pinn.solvers.shooting.bases import StateBasis, TimeBasis, fit_coefficients, list_curve_symbols
from pinn.solvers.shooting.compilation import compile_problem
from pinn.solvers.shooting.linear_model import DenseLinearModel
from pinn.solvers.shooting.objective import ANSWER_TOLERANCE, SEARCH_TOLERANCE, Objective, Point
from pinn.solvers.shooting.population import Population, build_objective
from pinn.solvers.shooting.trajectory import Trajectory

# The cells of a spline at first and at most. Beyond ordinary equations, each coefficient costs an integration.
_CELL_COUNTS = {False: (24, 96), True: (8, 32)}
_MAX_CHEAP_EVALUATION_WORK = 5e-3
_MAX_REGRESSION_POINT_COUNT = 400


@dataclass(eq=False)
class ShootingSolution(Solution):
    solver: Solver
    function: Objective | Population
    coordinates: np.ndarray
    converged: bool = False
    objective: float = math.inf
    step_count: int = 0
    work: float = 0.0
    evaluation_work: float = 0.0
    point: Point | None = None  # at `coordinates`; the many optima of a search do not keep theirs
    # The rest is set by the stages of an equation class.
    numerical_shifts: Sequence[np.ndarray] = ()
    grid_error_ratio: float | None = None  # the change on a finer grid over what is allowed; None if not yet measured
    fitted_profile_values: Mapping[str, float] = field(default_factory=dict)  # if the measured profile was kept instead
    stage_notes: Sequence[str] = ()
    is_integrated = True

    @property
    def problem(self) -> EstimationProblem:  # type: ignore[override]
        return self.function.compiled.problem

    @cached_property
    def trajectory(self) -> Trajectory:
        point, limits = self.point, np.array([self.coordinates, self.coordinates])
        for tolerance in (ANSWER_TOLERANCE, SEARCH_TOLERANCE):
            point = point or self.function.evaluate(self.coordinates, tolerance, limits)
        if point is None:
            raise RefitError(f"The equations of {self.problem.model.source} blow up near their best fit. Give bounds.")
        return Trajectory(self.function, point, self.numerical_shifts)

    @property
    def values(self) -> dict[str, float]:
        """Of every coordinate, by name."""
        return self.function.space.to_dict(self.coordinates)

    @property
    def known_point(self) -> Point | None:
        """The point, if it needs no evaluation."""
        return self.trajectory.point if "trajectory" in vars(self) else self.point

    @cached_property
    def hyperparameters(self) -> Hyperparameters:
        given = self.function.hyperparameters
        return replace(given, noise=self.trajectory.noise) if self.function.fits_noise else given

    @property
    def parameters(self) -> np.ndarray:
        return self.function.space.to_user_units(self.coordinates)[0][self.function.compiled.parameter_indices]

    @property
    def predicted(self) -> np.ndarray:
        return self.trajectory.predicted

    @property
    def cost(self) -> float:
        if self.point is None and math.isfinite(self.objective) and not self.function.compiled.bases:
            return self.objective
        point = self.trajectory.point
        if isinstance(self.function, Population):
            return point.cost
        return float(point.terms.costs.sum()) + self.function.space.evaluate_prior(self.coordinates)[0]

    @property
    def marginal_log_likelihood(self) -> float | None:
        if isinstance(self.function, Population) or self.function.is_filtered:
            return self.function.space.evaluate_prior(self.coordinates)[0] - self.cost
        return None

    @property
    def auxiliary_parameter_count(self) -> int:
        count = np.sum(self.function.space.has_role("noise", "random_effect_sd") & ~self.function.is_idle)
        return int(count + (self.find_initial_values().sum() if self.fitted_profile_values else 0))

    def find_initial_values(self) -> np.ndarray:
        """Return which measured values are at the start of their run."""
        compiled, observations = self.function.compiled, self.problem.observations
        return np.asarray(observations.times[compiled.rows] == observations.start_times[compiled.runs])

    @property
    def measurement_noise(self) -> Noise:
        compiled, conditional = self.function.compiled, self.trajectory.conditional
        if not (conditional.is_filtered and isinstance(compiled.integrator, FixedStepIntegrator)):
            return self.hyperparameters.noise
        result, values = [], self.values
        for index, (noise, rows) in enumerate(zip(self.hyperparameters.noise, conditional.series_indices, strict=True)):
            if index in compiled.floor_symbols:
                scale, floor = values[compiled.scale_symbols[index]], values[compiled.floor_symbols[index]]
                result.append(NoiseModel.from_floor(scale, floor))
            else:
                output = len(conditional.series_indices) + index
                scales = compiled.integrator.evaluate_at_filtered_states(
                    *self.trajectory.run_values, compiled.rows[rows], output
                )
                result.append(NoiseModel(noise.kind, float(np.median(scales))))
        return tuple(result)

    @property
    def has_given_sd(self) -> list[bool]:
        if not self.problem.fits_noise_jointly:
            return super().has_given_sd
        jacobian, conditional = self.trajectory.point.terms.log_scale_jacobian, self.trajectory.conditional
        pairs = zip(conditional.series_indices, self.hyperparameters.noise, strict=True)
        return [not jacobian[rows].any() and noise.distribution.is_gaussian for rows, noise in pairs]

    @property
    def numerical_variances(self) -> np.ndarray | float:
        derivatives = self.function.space.to_user_units(self.coordinates)[1]
        indices = self.function.compiled.parameter_indices
        return sum(((shift * derivatives)[indices] ** 2 for shift in self.numerical_shifts), 0.0)

    @property
    def notes(self) -> Sequence[str]:
        return self.stage_notes

    @cached_property
    def parameter_magnitudes(self) -> dict[str, float]:
        space, magnitudes = self.problem.parameters, {}
        for symbol, values in zip(space.symbols, self.parameters[space.index_by_run].T, strict=True):
            if symbol in self.function.compiled.bases:
                raw, clip = self.evaluate_curve(symbol, self.curve_times)
                values = clip.apply(raw)
            magnitudes[symbol] = max(float(np.sqrt(np.mean(values**2))), 1e-3 * self.problem.magnitudes[symbol])
        return magnitudes

    @property
    def spline_basis(self) -> SplineBasis:
        for basis in self.function.compiled.bases.values():
            if isinstance(basis, TimeBasis):
                return basis.spline
        problem = self.problem
        interval_count = max(len(np.unique(problem.fitted.table.times)) - 1, 6)
        return SplineBasis(
            problem.start, problem.end, min(interval_count, _CELL_COUNTS[bool(problem.equation_class)][0])
        )

    @cached_property
    def curve_times(self) -> np.ndarray:
        if self.problem.model.open_terms:
            return self.build_plot_grid().times
        return np.linspace(self.problem.start, self.problem.end, 8 * max(self.spline_basis.cell_count, 24) + 1)

    @property
    def variable_count(self) -> int:
        return len(self.coordinates)

    @property
    def is_refit_costly(self) -> bool:
        return isinstance(self.function, Population) or self.evaluation_work > _MAX_CHEAP_EVALUATION_WORK

    @property
    def is_profile_cheap(self) -> bool:
        return not self.is_refit_costly

    @cached_property
    def held_constants(self) -> dict[str, set[str]]:
        curves = self.function.compiled.bases
        if not curves or self.problem.equation_class:
            return {}
        return find_held_constants(self.problem, find_links(self), curves)

    def linearize(self, *, for_errors: bool = False, holds_confounded: bool = True) -> DenseLinearModel:
        trajectory, compiled = self.trajectory, self.function.compiled
        terms = trajectory.point.terms
        if for_errors:
            factors = self.problem.observations.compute_information_factors(self.predicted, trajectory.noise)
            terms = replace(terms, jacobian=terms.jacobian * factors[compiled.rows, compiled.series, None])
        held = self.held_constants if holds_confounded else {}
        return DenseLinearModel(trajectory, trajectory.conditional.apply_weights(terms), for_errors, held)

    def linearize_term(self, name: str) -> TermRegression:
        basis, grid_times = self.function.compiled.bases[name], self.build_plot_grid().times
        if isinstance(basis, TimeBasis):
            times = np.linspace(self.problem.start, self.problem.end, 2 * basis.coefficient_count + 1)
        else:
            times = grid_times[:: math.ceil(len(grid_times) / _MAX_REGRESSION_POINT_COUNT)]
        points = {TIME: times}
        if len(self.problem.source.runs) == 1 or isinstance(basis, StateBasis):
            points = {
                symbol: np.interp(times, grid_times, values) for symbol, values in self.trajectory.plot_points.items()
            }
        raw, clip = self.evaluate_curve(name, times)
        design = self.trajectory.build_curve_design(name, times) * clip.differentiate(raw)[:, None]
        rows, values = self.linearize(holds_confounded=False).compute_curve_rows(name), clip.apply(raw)
        weights = rows[:, :-1] @ np.linalg.pinv(design, rcond=1e-6)
        return TermRegression(points, values, weights, weights @ values - rows[:, -1])

    def linearize_constants(self, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the whitened residuals, their derivatives by `names`, and those by the other coordinates."""
        function, compiled = self.function, self.function.compiled
        assert isinstance(function, Objective)
        values, derivatives = compiled.to_run_values(self.coordinates)
        terms = function.compute_terms(
            values, derivatives, compiled.integrator.integrate(values, derivatives, ANSWER_TOLERANCE)
        )
        jacobian = np.nan_to_num(compiled.expand_columns(terms.jacobian))
        indices = list(map(function.space.get_index, names))
        others = np.delete(jacobian, indices, axis=1)
        return terms.residuals, jacobian[:, indices] / function.space.units[indices], others[:, others.any(axis=0)]

    def refine_discretization(self, halve_cells: bool = False) -> ShootingSolution:
        """The integrator controls its own steps, so only the bases of the curves change."""
        old_bases, given = self.function.compiled.bases, self.hyperparameters
        bases, priors, values = dict(old_bases), dict(given.curve_priors), self.values
        max_cell_count = _CELL_COUNTS[bool(self.problem.equation_class)][1]
        for name, basis in old_bases.items():
            curve = self.trajectory.get_curve_values(name)
            if isinstance(basis, TimeBasis) and halve_cells and 2 * basis.spline.cell_count <= max_cell_count:
                spline = basis.spline.with_halved_cells()
                bases[name], priors[name] = replace(basis, spline=spline), priors[name].with_basis(spline)
                curve = np.r_[curve[0], refine_coefficients(curve[1:])]
            elif isinstance(basis, StateBasis) and not basis.is_covering(points := self.trajectory.plot_points):
                bases[name] = StateBasis.from_points(basis.arguments, points, basis.span)
                curve = fit_coefficients(bases[name], points, curve[0] + basis.build_design(points) @ curve[1:])
            values |= zip(list_curve_symbols(name, bases[name]), curve.tolist(), strict=True)
        if bases == old_bases:
            return self
        compiled = compile_problem(self.problem, bases, values)
        function = build_objective(compiled, replace(given, curve_priors=priors))
        return replace(self, function=function, coordinates=function.space.from_dict(values), point=None)

    def sample_arguments(self) -> list[np.ndarray]:
        grid, arguments = self.build_plot_grid(), dict(self.trajectory.plot_points)
        run_index = np.repeat(np.arange(len(grid.run_starts) - 1), np.diff(grid.run_starts))
        symbols = map(sp.Symbol, self.function.compiled.integrator.names)
        arguments |= zip(symbols, self.trajectory.run_values[0][run_index].T, strict=True)
        for name in self.function.compiled.bases:
            raw, clip = self.evaluate_curve(name, grid.times)
            arguments[sp.Symbol(name)] = clip.apply(raw)
        return [arguments[symbol] for symbol in list_arguments(self.problem.model)]

    def get_spline(self, name: str) -> SplineCurve | None:
        compiled = self.function.compiled
        if not isinstance(basis := compiled.bases[name], TimeBasis):
            return None
        indices = compiled.curve_indices[name]
        values = compiled.space.to_user_units(self.coordinates[indices], indices)[0]
        return SplineCurve(basis.spline, float(values[0]), values[1:], basis.clip)

    def evaluate_curve(self, name: str, times: np.ndarray) -> tuple[np.ndarray, SoftClip]:
        spline = self.get_spline(name)
        return (spline.evaluate_raw(times), spline.clip) if spline else self.trajectory.evaluate_curve(name, times)

    def build_plot_grid(self) -> OutputGrid:
        return self.trajectory.plot_grid

    def build_row_grid(self) -> OutputGrid:
        grid = super().build_row_grid()
        if self.problem.group_size == 1:
            self.trajectory.add_row_grid(grid)
        return grid

    def evaluate_states(self, grid: OutputGrid) -> np.ndarray:
        return self.trajectory.integrate(grid)[:, : len(self.problem.model.states), 0]

    def evaluate_observables(self, grid: OutputGrid, states: np.ndarray | None = None) -> np.ndarray:
        assert states is None, "the states of shooting need no check by another integrator"
        return self.trajectory.evaluate_observables(grid)

    def compute_relative_effects(self) -> np.ndarray:
        values, derivatives = self.function.space.to_user_units(self.coordinates)
        effects = np.sqrt(self.trajectory.point.curvature.diagonal().clip(min=0)) * np.abs(values / derivatives)
        return np.asarray(effects[self.function.compiled.parameter_indices])

    def find_parameters_at_limits(self) -> np.ndarray:
        space = self.function.space
        is_open = ~np.isfinite(space.to_coordinates(space.bounds))
        is_at_limit = ((np.abs(self.coordinates - self.function.limits) < 1e-6) & is_open).any(axis=0)
        return np.asarray(is_at_limit[self.function.compiled.parameter_indices])

    def sample_population(self, rng: np.random.Generator | None) -> np.ndarray:
        population, trajectory = self.function, self.trajectory
        assert isinstance(population, Population)
        by_run = self.coordinates[population.space.index_by_run]
        typical, sds = by_run[:, population.random_symbols], np.exp(by_run[:, population.symbol_count :])
        values = population.to_run_values(by_run, typical + sds * rng.normal(size=sds.shape) if rng else typical)[0]
        paths = trajectory.integrator.integrate(values, None, 10 * SEARCH_TOLERANCE if rng else ANSWER_TOLERANCE)
        if rng is None:
            return trajectory.compute_observables(values, paths, trajectory.integrator.row_grid)
        terms = population.conditional.compute_terms(values, values, paths)
        noise = population.conditional.get_noise(values, terms)
        return self.problem.observations.sample_observations(population.compiled.to_table(terms.predicted), noise, rng)
