"""Minimisation from a warm start, which may have solved another model, grid or subsample."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from dynamics.expressions import TIME
from dynamics.optimize.trust_region import minimize_in_trust_region
from dynamics.runtime.deadline import Deadline
from pinn.estimation.interfaces import Hyperparameters
from pinn.estimation.problem import EstimationProblem
from pinn.estimation.splines import SoftClip, SplineBasis
from pinn.solvers.shooting.bases import CurveBasis, TimeBasis, fit_coefficients, list_curve_symbols
from pinn.solvers.shooting.compilation import compile_problem
from pinn.solvers.shooting.linear_model import build_whitening, factorize_quadratic
from pinn.solvers.shooting.objective import ANSWER_TOLERANCE, Objective, Point
from pinn.solvers.shooting.population import Population, PopulationPoint, build_objective
from pinn.solvers.shooting.solution import ShootingSolution

_STEPS_PER_GAUSS_NEWTON_STEP = 5  # a trust region takes shorter steps than a line search
_MAX_TOLERANCE = 0.05
# Beyond ordinary equations an evaluation is costly, and a model is refitted many times over.
_EQUATION_CLASS_TOLERANCE = 0.1
_EQUATION_CLASS_MAX_STEP_COUNT = 60
_EQUATION_CLASS_MAX_WORK = 30.0
_MAX_PLAUSIBLE_PENALTY = 10.0  # for each coefficient, in chi-square


def map_solution(
    previous: ShootingSolution,
    problem: EstimationProblem,
    hyperparameters: Hyperparameters,
    values: Mapping[str, float],
    new_bases: Mapping[str, CurveBasis] | None = None,
) -> ShootingSolution:
    """Return the point of `problem` that has `values`, and otherwise what it shares with `previous`.

    The coefficients of `new_bases` must be among `values`.
    """
    bases, merged = _map_curves(previous, problem, hyperparameters, new_bases or {})
    merged |= values
    compiled = compile_problem(problem, bases, merged)
    function, old_function = build_objective(compiled, hyperparameters), previous.function
    is_same_noise = function.fits_noise == old_function.fits_noise
    for index, (noise, old) in enumerate(zip(hyperparameters.noise, old_function.hyperparameters.noise, strict=True)):
        if noise.kind != old.kind and not function.is_filtered:
            is_same_noise = False
            for symbols, value in ((compiled.scale_symbols, noise.scale), (compiled.floor_symbols, noise.floor)):
                if index in symbols and value > 0:
                    merged[symbols[index]] = value
    coordinates = function.to_coordinates(merged)
    point, old_point = None, previous.known_point
    if compiled is old_function.compiled and old_point and np.allclose(coordinates, previous.coordinates, 1e-14, 1e-14):
        coordinates = previous.coordinates
        if isinstance(function, Objective):
            terms = function.compute_terms(*compiled.to_run_values(coordinates), old_point.paths)
            point = function.assemble_point(coordinates, terms, old_point.paths)
        elif is_same_noise:
            point = old_point
    if (
        isinstance(function, Population)
        and isinstance(old_function, Population)
        and isinstance(old_point, PopulationPoint)
    ):
        modes = old_point.individuals.coordinates
        if len(modes) == len(problem.source.runs):
            function.initial_modes = function.convert_modes(old_function, previous.coordinates, modes, coordinates)
    return ShootingSolution(
        previous.solver,
        function,
        coordinates,
        converged=previous.converged,
        step_count=previous.step_count,
        work=previous.work,
        evaluation_work=previous.evaluation_work,
        point=point,
        fitted_profile_values=previous.fitted_profile_values,
    )


def _map_curves(
    previous: ShootingSolution,
    problem: EstimationProblem,
    hyperparameters: Hyperparameters,
    new_bases: Mapping[str, CurveBasis],
) -> tuple[dict[str, CurveBasis], dict[str, float]]:
    """Return the basis of each free curve, and the values of `previous` in terms of those."""
    old_bases, bases, values = previous.function.compiled.bases, {}, previous.values
    for name in old_bases.keys() - hyperparameters.curve_priors.keys():
        raw, clip = previous.evaluate_curve(name, previous.curve_times)
        values[name] = float(np.mean(clip.apply(raw)))
    for name in hyperparameters.curve_priors:
        basis = new_bases.get(name) or old_bases.get(name)
        spline = SplineBasis(problem.start, problem.end, previous.spline_basis.cell_count)
        if basis is None:
            definition = problem.model.parameters[name]
            magnitude = previous.parameter_magnitudes.get(name, problem.magnitudes[name])
            basis = TimeBasis(spline, SoftClip.from_bounds(definition.minimum, definition.maximum, magnitude))
            curve = np.r_[basis.clip.invert(np.array(values.get(name, 0.0))), np.zeros(basis.coefficient_count)]
            values |= zip(list_curve_symbols(name, basis), curve.tolist(), strict=True)
        elif isinstance(basis, TimeBasis) and basis.spline != spline:
            basis = replace(basis, spline=spline)
            times = np.linspace(spline.start, spline.end, 4 * spline.coefficient_count)
            curve = fit_coefficients(basis, {TIME: times}, previous.evaluate_curve(name, times)[0])
            values |= zip(list_curve_symbols(name, basis), curve.tolist(), strict=True)
        bases[name] = basis
    return bases, values


@dataclass(frozen=True)
class _WhitenedPoint:
    """A point in the coordinates of `build_whitening`, with the curves' priors in its cost."""

    coordinates: np.ndarray
    cost: float
    gradient: np.ndarray
    curvature: np.ndarray
    point: Point


def minimize_locally(
    start: ShootingSolution, fixed_names: list[str], tolerance: float, max_step_count: int, deadline: Deadline | None
) -> ShootingSolution | None:
    """Return the optimum near `start`, or None if the equations cannot be integrated accurately there."""
    function, compiled, limits = start.function, start.function.compiled, start.function.limits.copy()
    conditional = function.conditional if isinstance(function, Population) else function
    initial_work, initial_count = function.work, conditional.evaluation_count
    integration_tolerance = 100 * ANSWER_TOLERANCE if fixed_names else ANSWER_TOLERANCE
    is_fixed = np.isin(function.space.names, fixed_names)
    limits[:, is_fixed] = start.coordinates[is_fixed]
    if (point := start.point or function.evaluate(start.coordinates, integration_tolerance, limits)) is None:
        return None
    for name in replace(start, point=point, coordinates=point.coordinates).held_constants:
        indices = function.space.index_by_run[:, function.space.symbols.index(name)]
        limits[:, indices] = point.coordinates[indices]
    whitening, is_whitened = build_whitening(compiled, function.hyperparameters.curve_priors, len(function.space))

    def whiten(point: Point | None, whitened: np.ndarray) -> _WhitenedPoint | None:
        if point is None:
            return None
        if not compiled.bases:
            return _WhitenedPoint(point.coordinates, point.cost, point.gradient, point.curvature, point)
        u = np.where(is_whitened, whitened, 0.0)
        gradient = point.gradient @ whitening + u
        curvature = whitening.T @ point.curvature @ whitening + np.diag(is_whitened)
        return _WhitenedPoint(
            np.where(is_whitened, u, point.coordinates), point.cost + u @ u / 2, gradient, curvature, point
        )

    def evaluate(whitened: np.ndarray) -> _WhitenedPoint | None:
        coordinates = whitening @ whitened if compiled.bases else whitened
        return whiten(function.evaluate(coordinates, integration_tolerance, limits), whitened)

    whitened = np.linalg.solve(whitening, point.coordinates) if compiled.bases else point.coordinates
    if np.sum(whitened[is_whitened] ** 2) > _MAX_PLAUSIBLE_PENALTY * is_whitened.sum():
        current = evaluate(_smooth_curves(point, whitening, is_whitened, function.space.has_role("basis_coefficient")))
    else:
        current = whiten(point, whitened)
    if current is None:
        return None
    is_costly = start.problem.equation_class is not None

    def should_stop() -> bool:
        is_over_limit = (
            function.work - initial_work > _EQUATION_CLASS_MAX_WORK and conditional.evaluation_count > initial_count + 5
        )
        return bool(deadline and deadline.expired) or (is_costly and is_over_limit)

    max_step_count *= _STEPS_PER_GAUSS_NEWTON_STEP
    result = minimize_in_trust_region(
        evaluate,
        current,
        limits,
        function.has_closed_form,
        tolerance=_EQUATION_CLASS_TOLERANCE if is_costly else min(2 * tolerance, _MAX_TOLERANCE),
        max_step_count=min(max_step_count, _EQUATION_CLASS_MAX_STEP_COUNT) if is_costly else max_step_count,
        should_stop=should_stop,
    )
    work, evaluation_count = function.work - initial_work, conditional.evaluation_count - initial_count
    return replace(
        start,
        coordinates=result.optimum.point.coordinates,
        converged=result.converged,
        objective=float(result.optimum.cost),
        step_count=start.step_count + result.step_count,
        work=start.work + work,
        evaluation_work=work / evaluation_count if evaluation_count else start.evaluation_work,
        point=result.optimum.point,
    )


def _smooth_curves(point: Point, whitening: np.ndarray, is_whitened: np.ndarray, is_curve: np.ndarray) -> np.ndarray:
    """Return the whitened coordinates of the curves that suit a new prior and change the predictions least."""
    block = np.ix_(is_curve, is_curve)
    root = factorize_quadratic(point.gradient[is_curve], point.curvature[block])[0]
    coordinates = point.coordinates.copy()
    ridge = np.where(is_whitened[is_curve], 1.0, 1e-3)
    target = np.r_[root @ coordinates[is_curve], ridge * np.where(is_whitened, 0.0, coordinates)[is_curve]]
    coordinates[is_curve] = np.linalg.lstsq(np.vstack([root @ whitening[block], np.diag(ridge)]), target, rcond=1e-15)[
        0
    ]
    return coordinates
