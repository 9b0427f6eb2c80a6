"""The marginal likelihood of constants that each run draws from a population, by Laplace's method.

Each run's own coordinates ψ go to the mode of its cost g: its data's, plus that of lying (ψ - μ)/ω standard deviations
from the typical value. The run then costs g + ½ log det H, with H the Gauss-Newton curvature at the mode, as in the
method that pharmacologists call FOCE with interaction. All runs move together, so the work is linear in their number.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from dynamics.models.definition import Unknown
from pinn.estimation.interfaces import Hyperparameters
from pinn.solvers.shooting.compilation import CompiledProblem
from pinn.solvers.shooting.objective import CoordinateFunction, Objective, Point, ValueTerms

_INTEGRATION_TOLERANCE = 1e-8
_FINITE_DIFFERENCE_STEP = 1e-4  # the determinant's derivatives would need second sensitivities
_LOG_SD_LIMITS = math.log(1e-3), math.log(1e2)
_INITIAL_LOG_SD = math.log(0.4)


@dataclass(frozen=True)
class Individuals:
    """Every run at some coordinates ψ. All arrays but `paths` and those of `terms` have a first axis of runs."""

    coordinates: np.ndarray
    costs: np.ndarray  # g
    gradients: np.ndarray
    curvatures: np.ndarray
    half_log_determinants: np.ndarray
    paths: np.ndarray
    terms: ValueTerms


@dataclass(frozen=True)
class PopulationPoint(Point):
    individuals: Individuals  # at their modes
    mode_jacobians: np.ndarray  # (runs, random symbols, symbols): how the modes follow each run's population symbols


def build_objective(compiled: CompiledProblem, hyperparameters: Hyperparameters) -> Objective | Population:
    """Return the function that a warm start minimises."""
    problem = compiled.problem
    objective = Objective(
        compiled, hyperparameters, problem.fits_noise_jointly and hyperparameters.autocorrelations is None
    )
    return Population(objective) if problem.has_random_effects else objective


class Population(CoordinateFunction):
    """Its symbols are those of `conditional`, with typical values for the random ones, and then those ones' sds."""

    fits_noise, is_filtered = True, False

    def __init__(self, conditional: Objective):
        self.conditional = conditional
        self.compiled = conditional.compiled
        self.hyperparameters = conditional.hyperparameters
        base = conditional.space
        definitions = {symbol: base.definitions[base.get_index(symbol)] for symbol in base.symbols}
        magnitudes = {symbol: float(base.magnitudes[base.get_index(symbol)]) for symbol in base.symbols}
        self.random_symbols = np.flatnonzero([definition.random for definition in definitions.values()])
        self.symbol_count, ones = len(base.symbols), np.ones(len(self.random_symbols))
        for index in self.random_symbols:
            name = f"_sd_{base.symbols[index]}"
            definitions[name], magnitudes[name] = Unknown(0.0, role="random_effect_sd"), 1.0
        self.space = self.compiled.problem.build_parameter_space(definitions, magnitudes)
        self.limits = np.c_[conditional.limits, np.outer(_LOG_SD_LIMITS, ones)]
        self.initial = np.r_[conditional.initial, _INITIAL_LOG_SD * ones]
        self.is_idle = np.r_[conditional.is_idle, ones == 0]
        self.has_closed_form = np.zeros(len(self.space), bool)
        self._row_runs = self.compiled.integrator.row_grid.runs
        self.reference: PopulationPoint | None = None  # from whose modes the next are predicted
        self.initial_modes: np.ndarray | None = None  # until there is a reference

    @property
    def work(self) -> float:
        return self.conditional.work

    def convert_modes(
        self, other: Population, other_coordinates: np.ndarray, modes: np.ndarray, coordinates: np.ndarray
    ) -> np.ndarray:
        """Return the modes that lie as far from the typical values at `coordinates` as those of `other` do."""
        names = [self.space.symbols[index] for index in self.random_symbols]
        other_names = [other.space.symbols[index] for index in other.random_symbols]
        indices, other_indices = (list(map(function.space.get_index, names)) for function in (self, other))
        deviations = modes[:, list(map(other_names.index, names))] - other_coordinates[other_indices]
        unit_ratios = np.where(
            self.space.is_log_scaled[indices], 1.0, other.space.units[other_indices] / self.space.units[indices]
        )
        return np.asarray(coordinates[indices] + deviations * unit_ratios)

    def to_run_values(self, by_run: np.ndarray, individual_coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`by_run` holds each run's coordinates of the population's symbols."""
        coordinates = by_run[:, : self.symbol_count].copy()
        coordinates[:, self.random_symbols] = individual_coordinates
        return self.space.to_user_units(coordinates, self.space.index_by_run[0, : self.symbol_count])

    def _evaluate_individuals(
        self,
        by_run: np.ndarray,
        coordinates: np.ndarray,
        paths: np.ndarray | None = None,
        is_moved: np.ndarray | None = None,
    ) -> Individuals:
        """The given `paths` still hold, except for the runs that have moved."""
        compiled, random = self.compiled, self.random_symbols
        values, derivatives = self.to_run_values(by_run, coordinates)
        if paths is None or is_moved is not None:
            self.conditional.evaluation_count += 1
            runs = None if is_moved is None else np.flatnonzero(is_moved)
            new_paths = compiled.integrator.integrate(
                values, derivatives, _INTEGRATION_TOLERANCE, runs=runs, max_steps=10_000
            )
            if is_moved is not None and paths is not None:
                new_paths = np.where(is_moved[self._row_runs, None, None], new_paths, paths)
            paths = new_paths
        terms, sds = self.conditional.compute_terms(values, derivatives, paths), np.exp(by_run[:, self.symbol_count :])
        jacobian = terms.jacobian[:, random]
        scale_rows = terms.log_scale_jacobian[:, random] * np.sqrt(terms.scale_information)[:, None]
        deviations = (coordinates - by_run[:, random]) / sds
        costs, gradients = np.sum(deviations**2 / 2 + np.log(sds), axis=1), deviations / sds
        curvatures = np.eye(len(random)) / sds[:, None] ** 2
        value_gradients = (
            terms.residuals[:, None] * jacobian + terms.by_log_scale[:, None] * terms.log_scale_jacobian[:, random]
        )
        np.add.at(costs, compiled.runs, terms.costs)
        np.add.at(gradients, compiled.runs, value_gradients)
        outer_products = jacobian[:, :, None] * jacobian[:, None] + scale_rows[:, :, None] * scale_rows[:, None]
        np.add.at(curvatures, compiled.runs, outer_products)
        return Individuals(
            coordinates, costs, gradients, curvatures, np.linalg.slogdet(curvatures)[1] / 2, paths, terms
        )

    def _find_modes(self, by_run: np.ndarray, initial: np.ndarray) -> Individuals | None:
        current, step_fractions = self._evaluate_individuals(by_run, initial), np.ones(len(initial))
        if not np.isfinite(current.costs + current.half_log_determinants).all():
            return None
        for _ in range(60):
            steps = -np.linalg.solve(current.curvatures, current.gradients[..., None])[..., 0]
            decrements = -np.sum(steps * current.gradients, axis=1)
            is_moving = (decrements > 1e-8) & (step_fractions > 1e-3)
            if not is_moving.any():
                break
            lengths = is_moving * step_fractions / np.maximum(np.abs(steps).max(axis=1), 1.0)
            trial = self._evaluate_individuals(
                by_run, current.coordinates + lengths[:, None] * steps, current.paths, is_moving
            )
            is_better = (trial.costs < current.costs + 1e-6) & np.isfinite(trial.half_log_determinants)
            # The derivative at both ends of the step tells how far off Gauss-Newton's curvature is along it.
            secant_fractions = lengths * decrements / (decrements + np.sum(steps * trial.gradients, axis=1))
            secant_fractions = np.where(secant_fractions > 0, secant_fractions, 1.0).clip(0.1, 3)
            step_fractions = np.where(is_better, secant_fractions, step_fractions / 4)
            if not is_better.all():
                paths = np.where(is_better[self._row_runs, None, None], trial.paths, current.paths)
                coordinates = np.where(is_better[:, None], trial.coordinates, current.coordinates)
                trial = self._evaluate_individuals(by_run, coordinates, paths)
            current = trial
        return current

    def evaluate(
        self, coordinates: np.ndarray, tolerance: float = 0.0, limits: np.ndarray | None = None
    ) -> PopulationPoint | None:
        point = self.evaluate_marginal(coordinates)
        if point is not None and (self.reference is None or point.cost < self.reference.cost):
            self.reference = point
        return point

    def evaluate_marginal(self, coordinates: np.ndarray) -> PopulationPoint | None:
        index_by_run, random, count = self.space.index_by_run, self.random_symbols, self.symbol_count
        by_run = coordinates[index_by_run]
        initial = by_run[:, random]
        if self.initial_modes is not None:
            initial = self.initial_modes
        if (reference := self.reference) is not None:
            shifts = reference.mode_jacobians @ (by_run - reference.coordinates[index_by_run])[..., None]
            initial = reference.individuals.coordinates + shifts[..., 0].clip(-1, 1)
        if (modes := self._find_modes(by_run, initial)) is None:
            return None
        (determinant_by_mode, hessians), (determinant_by_symbol, cross_hessians) = self._differentiate_modes(
            by_run, modes
        )
        if not np.isfinite(hessians.sum() + cross_hessians.sum()):
            return None
        mode_jacobians = -np.linalg.pinv(hessians) @ cross_hessians
        # The costs' own derivatives are exact: a difference would be lost in the steep well of a small sd.
        sds, scores = np.exp(by_run[:, count:]), np.zeros(by_run.shape)
        deviations = (modes.coordinates - by_run[:, random]) / sds
        np.add.at(scores[:, :count], self.compiled.runs, modes.terms.gradients)
        scores[:, random], scores[:, count:] = -deviations / sds, 1 - deviations**2
        scores += determinant_by_symbol + np.einsum("rq,rqs->rs", modes.gradients + determinant_by_mode, mode_jacobians)
        cost, gradient, prior_curvature = self.space.evaluate_prior(coordinates)
        cost += float(np.sum(modes.costs + modes.half_log_determinants))
        if not math.isfinite(cost + scores.sum()):
            return None
        curvature = np.diag(prior_curvature)
        np.add.at(gradient, index_by_run, scores)
        np.add.at(curvature, (index_by_run[:, :, None], index_by_run[:, None]), self._compute_information(modes, sds))
        return PopulationPoint(coordinates, cost, gradient, curvature, modes.terms, modes.paths, modes, mode_jacobians)

    def _differentiate_modes(self, by_run: np.ndarray, modes: Individuals) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Return the derivatives of ½ log det H and of the gradient of g: by ψ, and by each population symbol."""
        step, direction_count = _FINITE_DIFFERENCE_STEP, self.compiled.integrator.direction_count
        random = self.random_symbols.tolist()
        by_mode = [
            self._evaluate_individuals(
                by_run, modes.coordinates + shift, None if index < direction_count else modes.paths
            )
            for index, shift in zip(random, step * np.eye(len(random)), strict=True)
        ]
        by_symbol = []
        for index, shift in enumerate(step * np.eye(by_run.shape[1])):
            paths = modes.paths
            if index < direction_count and index not in random:
                # Mixed derivatives commute, so the integrations for ψ also give the change in its sensitivities.
                paths = paths.copy()
                paths[:, :, 0] += step * modes.paths[:, :, 1 + index]
                for random_index, shifted in zip(random, by_mode, strict=True):
                    if random_index < direction_count:
                        paths[:, :, 1 + random_index] += (shifted.paths - modes.paths)[:, :, 1 + index]
            is_idle = self.is_idle[self.space.index_by_run[0, index]]
            by_symbol.append(modes if is_idle else self._evaluate_individuals(by_run + shift, modes.coordinates, paths))

        def stack_differences(shifted: list[Individuals]) -> list[np.ndarray]:
            determinants = [other.half_log_determinants - modes.half_log_determinants for other in shifted]
            gradients = [other.gradients - modes.gradients for other in shifted]
            return [np.stack(determinants, axis=-1) / step, np.stack(gradients, axis=-1) / step]

        return stack_differences(by_mode), stack_differences(by_symbol)

    def _compute_information(self, modes: Individuals, sds: np.ndarray) -> np.ndarray:
        """Return each run's expected information on the population's symbols, with ψ integrated out."""
        terms, random, count = modes.terms, self.random_symbols, self.symbol_count
        scale_rows = terms.log_scale_jacobian * np.sqrt(terms.scale_information)[:, None]
        ends = np.searchsorted(self.compiled.runs, np.arange(len(sds) + 1))
        information = np.zeros((len(sds), count + len(random), count + len(random)))
        for block, rows in zip(information, map(slice, ends, ends[1:]), strict=True):
            block[:count, :count] = (
                terms.jacobian[rows].T @ terms.jacobian[rows] + scale_rows[rows].T @ scale_rows[rows]
            )
        precisions, cross = np.eye(len(random)) / sds[:, None] ** 2, information[:, random].copy()
        cross[:, :, random] = -precisions
        information[:, random], information[:, :, random] = 0.0, 0.0
        information[:, random[:, None], random] = precisions
        covariances = np.linalg.inv(modes.curvatures)
        information -= cross.transpose(0, 2, 1) @ covariances @ cross
        determined = np.eye(len(random)) - covariances / sds[:, None] / sds[:, :, None]
        information[:, count:, count:] = 2 * determined**2
        return information

    def compute_observed_information(self, point: PopulationPoint) -> np.ndarray:
        """Return it from the change of the gradient over a part of each standard error."""
        steps, rows = np.minimum(0.2 / np.sqrt(np.abs(point.curvature.diagonal()) + 1e-300), 0.03), []
        self.reference = point
        for index, shift in enumerate(np.diag(steps)):
            other = None if self.is_idle[index] else self.evaluate_marginal(point.coordinates + shift)
            rows.append(point.curvature[index] if other is None else (other.gradient - point.gradient) / steps[index])
        eigenvalues, eigenvectors = np.linalg.eigh(np.add(rows, np.transpose(rows)) / 2)
        return np.asarray(eigenvectors * eigenvalues.clip(min=0) @ eigenvectors.T)
