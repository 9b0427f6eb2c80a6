"""The stages of an equation class: search while the data nudge the model, release it, and refine the grid.

A delayed or a travelling wave that is a little out of phase tells a descent nothing, and a chaotic one cannot be shot
at all. So each measurement first draws the states toward it, which keeps the model in phase under any constants. But a
user wants a law whose own trajectory follows the data, so the gain then goes to zero, unless the model is unstable.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
import sympy as sp

from dynamics.errors import FitError
from dynamics.forms.scales import compute_median_span
from dynamics.models.forms import DELAY
from dynamics.models.problem import Problem
from dynamics.runtime.deadline import Deadline
from pinn.estimation.discretization import get_equation_class, replace_equation_class, with_nudging
from pinn.estimation.interfaces import Adaptation, LocalOptimum
from pinn.estimation.problem import EstimationProblem
from pinn.estimation.refits import build_optimum, compute_residual_inflation, is_at_grid_accuracy, is_within_noise
from pinn.solvers.shooting.cold_starts import COST_TOLERANCE, group_optima
from pinn.solvers.shooting.compilation import CompiledProblem
from pinn.solvers.shooting.grid_refinement import compute_nudging_shifts, refine_grid
from pinn.solvers.shooting.initial_profiles import with_fitted_profiles, with_more_basis_functions
from pinn.solvers.shooting.objective import Objective
from pinn.solvers.shooting.solution import ShootingSolution
from pinn.solvers.shooting.stages import try_refit

_GAIN_DIVISOR = 3.0  # from one stage to the next
_SIGNIFICANT_COST = 5.0
_UNSTABLE_SENSITIVITY_RATIO = 30.0  # to the growth of errors that a steady drift would give
_UNSTABLE_GROWTH = 10.0  # over half of the span, in which a steady drift little more than doubles
_MAX_CANDIDATE_COUNT = 3
_CANDIDATE_MARGIN_PER_VALUE = 0.02  # in nats
_GRID_MARGIN_PER_VALUE = 1.0  # the same, for a fit that a finer grid may mend
_MAX_PROFILE_SQUARES_RATIO = 1.5  # to the squares that an initial profile leaves when it follows the first data alone


def _refit_source(
    solution: ShootingSolution, source: Problem, deadline: Deadline, values: Mapping[str, float] | None = None
) -> ShootingSolution | None:
    return try_refit(solution, solution.problem.with_model(source.model), deadline, values)


def finalize_search_with_gain(
    problem: EstimationProblem, optima: Sequence[LocalOptimum], adaptation: Adaptation, deadline: Deadline
) -> list[LocalOptimum]:
    problem_with_gain, candidates = problem.with_model(with_nudging(problem.source).model), []
    pilot_value_count = optima[0].solution.problem.observations.is_measured.sum()
    max_cost = optima[0].cost + max(_SIGNIFICANT_COST, _CANDIDATE_MARGIN_PER_VALUE * pilot_value_count)
    for group in group_optima(optima)[:_MAX_CANDIDATE_COUNT]:
        if group[0].cost < max_cost and (candidate := try_refit(group[0].solution, problem_with_gain, deadline)):
            candidates.append((candidate, group))
    if not candidates:
        raise FitError("The best start cannot follow the whole table. Check the model, or give guesses or bounds.")
    candidates.sort(key=lambda pair: pair[0].cost)
    first = candidates[0][0]
    released = release_nudging(first, adaptation, deadline)

    # Close optima are scored in the final problem, and the others by how far behind the search found them.
    rescored: dict[LocalOptimum, LocalOptimum] = {}
    for candidate, group in candidates:
        is_same = candidate.cost < first.cost + COST_TOLERANCE and np.allclose(
            candidate.coordinates, first.coordinates, 0, 0.05
        )
        if solution := released if is_same else try_refit(released, released.problem, deadline, candidate.values):
            final = build_optimum(solution)
            if solution is not released and solution.objective > released.objective - COST_TOLERANCE:
                final = replace(final, cost=max(final.cost, released.cost + 1e-9))
            rescored |= {optimum: replace(final, is_independent=optimum.is_independent) for optimum in group}
    value_ratio = problem.observations.is_measured.sum() / pilot_value_count
    result = [
        rescored.get(optimum)
        or replace(optimum, cost=released.cost + max(optimum.cost - optima[0].cost, _SIGNIFICANT_COST) * value_ratio)
        for optimum in optima
    ]
    return sorted(result, key=lambda optimum: optimum.cost)


def release_nudging(with_gain: ShootingSolution, adaptation: Adaptation, deadline: Deadline) -> ShootingSolution:
    """Return the solution without nudging, unless it is unstable, from a nudged one on the first grid."""
    model = with_gain.problem.model
    is_spatial = model.space_column is not None
    solution = adaptation.fit_curves(refine_grid(with_gain, deadline, is_coarse=is_spatial))
    assert isinstance(solution, ShootingSolution)
    if is_spatial and set(model.initial) != set(model.states):
        return refine_grid(_fit_initial_profiles(solution, deadline), deadline)
    return refine_grid(_reduce_gain(solution, solution.problem.source, {}, deadline), deadline)


def finalize_equation_class(solution: ShootingSolution, deadline: Deadline) -> ShootingSolution:
    """Return the solution on its final grid, with all its numerical errors and notes."""
    if solution.grid_error_ratio is None:
        solution = refine_grid(try_refit(solution, solution.problem, deadline) or solution, deadline)
    shifts = list(solution.numerical_shifts)
    if get_equation_class(solution.problem.source).pull:
        shifts += compute_nudging_shifts(solution)
    if solution.fitted_profile_values:  # the data do not say which initial profile is right
        shifts.append(
            np.nan_to_num(solution.function.space.from_dict(solution.fitted_profile_values) - solution.coordinates)
        )
    notes = list(_generate_notes(solution))
    return replace(solution, point=solution.trajectory.point, numerical_shifts=shifts, stage_notes=notes)


def _fit_initial_profiles(with_gain: ShootingSolution, deadline: Deadline) -> ShootingSolution:
    """The first profile is fitted, or its noise would be carried along.

    But a model that misses the data distorts a fitted profile to suit its own faults. Then the profile is taken as it
    was measured, and the constants that a fitted one gave are kept as an alternative.
    """
    source = with_gain.problem.source
    with_profiles, coefficients, initial_squares = with_fitted_profiles(source)
    fitted = _reduce_gain(with_gain, with_profiles, coefficients, deadline)
    # The later profiles tell more of the first than its own data do.
    while not (deadline.expired or is_at_grid_accuracy(fitted)):
        if (finer := with_more_basis_functions(fitted.problem.source, fitted.values)) is None:
            break
        other = _refit_source(fitted, finer[0], deadline, finer[1]) or fitted
        added_count = len(other.coordinates) - len(fitted.coordinates)
        if fitted.objective - other.objective <= added_count * compute_residual_inflation(other) ** 2:
            break
        fitted = other
    compiled = fitted.function.compiled
    errors = fitted.trajectory.point.terms.predicted - compiled.data
    squares = np.bincount(compiled.series, fitted.find_initial_values() * errors**2)
    is_distorted = any(squares[index] > _MAX_PROFILE_SQUARES_RATIO * least for index, least in initial_squares.items())
    if is_distorted and not is_within_noise(fitted):
        measured = _refit_source(fitted, replace_equation_class(source, pull=0.0), deadline)
        if measured and measured.objective < fitted.objective + math.log(2) * len(compiled.data):
            pairs = zip(fitted.values.items(), fitted.function.space.has_role("model"), strict=True)
            return replace(measured, fitted_profile_values={name: value for (name, value), keep in pairs if keep})
    return fitted


def _reduce_gain(
    with_gain: ShootingSolution, source: Problem, values: Mapping[str, float], deadline: Deadline
) -> ShootingSolution:
    """Return the solution of `source`, whose new constants have `values`, with no nudging or the likeliest gain."""
    gain, span = get_equation_class(source).pull, compute_median_span(source)
    if not gain:
        return with_gain
    free_source, free = replace_equation_class(source, pull=0.0), None
    if source.model.space_column:  # a fit is costly, and one stage mostly does as well as several
        free = _refit_source(with_gain, free_source, deadline, values)
    if free and free.objective < with_gain.objective + _GRID_MARGIN_PER_VALUE * len(with_gain.function.compiled.data):
        if not is_within_noise(free):  # the nudging may have hidden the errors of the grid
            free = refine_grid(free, deadline)
        if is_within_noise(free) or _is_unstable(with_gain) is False:
            return free
    stages = [(_refit_source(with_gain, source, deadline, values) if values else None) or with_gain]
    source, gain, is_unstable = stages[0].problem.source, gain / _GAIN_DIVISOR, _is_unstable(stages[0])
    while gain * span > 1 and (stage := _refit_source(stages[-1], replace_equation_class(source, pull=gain), deadline)):
        if is_unstable and stage.objective > stages[-1].objective + _SIGNIFICANT_COST:
            return min(stages, key=lambda solution: solution.objective)
        stages.append(stage)
        gain /= _GAIN_DIVISOR
    last_free = _refit_source(stages[-1], replace_equation_class(source, pull=0.0), deadline)
    stages.sort(key=lambda solution: solution.objective)
    if (free := min(filter(None, [free, last_free]), key=lambda solution: solution.objective, default=None)) is None:
        raise FitError("With the constants that suit the data, the model blows up. Check its terms and their signs.")
    if is_unstable and free.objective > stages[0].objective + _SIGNIFICANT_COST:
        return stages[0]
    # A trajectory that a finer grid does not confirm followed the data only by the errors of its own grid.
    for candidate in (free, *stages):
        refined = refine_grid(candidate, deadline)
        if (refined.grid_error_ratio or 0.0) < (1 if is_unstable else np.inf):
            return refined
    return stages[0] if is_unstable else free


def _is_unstable(with_gain: ShootingSolution) -> bool | None:
    """Return whether predictions grow ever more sensitive to the constants without nudging, or None if they blow up."""
    source, trajectory, observations = with_gain.problem.source, with_gain.trajectory, with_gain.problem.observations
    free_problem = with_gain.problem.with_model(replace_equation_class(source, pull=0.0).model)
    compiled = CompiledProblem(free_problem, trajectory.compiled.bases, {})
    order = [trajectory.integrator.names.index(name) for name in compiled.integrator.names]
    values, derivatives = (np.ascontiguousarray(array[:, order]) for array in trajectory.run_values)
    paths = compiled.integrator.integrate(values, derivatives, 0.0)
    free_terms = Objective(compiled, trajectory.conditional.hyperparameters, True).compute_terms(
        values, derivatives, paths
    )
    if not np.isfinite(free_terms.predicted).all():
        return None
    starts, ends = np.array([(run.start, run.end) for run in source.runs])[compiled.runs].T
    fractions = (observations.times[compiled.rows] - starts) / (ends - starts)

    def compute_sensitivity_ratio(mask: np.ndarray) -> float:
        both = free_terms, trajectory.point.terms
        free, held = (np.linalg.norm((terms.jacobian * terms.scales[:, None])[mask], axis=0).max() for terms in both)
        return float(free / held)

    max_ratio = _UNSTABLE_SENSITIVITY_RATIO * max(get_equation_class(source).pull * compute_median_span(source), 1)
    late = compute_sensitivity_ratio(fractions > 0.75)
    early = compute_sensitivity_ratio((fractions > 0.25) & (fractions <= 0.5))
    return compute_sensitivity_ratio(fractions >= 0) > max_ratio or late > _UNSTABLE_GROWTH * early


def _generate_notes(solution: ShootingSolution) -> Iterator[str]:
    model, equation_class = solution.problem.model, get_equation_class(solution.problem.source)
    if equation_class.forcing:
        yield (
            "Each value is predicted from those before it. Random forcing can stand in for a missing term, so compare "
            "this with other models, and its sample paths with the data."
        )
    if equation_class.pull:
        yield (
            "Errors grow exponentially in this model, as under chaos, so no single trajectory follows the data. "
            f"The measurements steer it, over a time of about {1 / equation_class.pull:.2g}."
        )
    if solution.fitted_profile_values:
        others = (
            f"{model.get_user_name(name)} = {value:.3g}" for name, value in solution.fitted_profile_values.items()
        )
        yield (
            "The start is the first profile as it was measured. A fitted start would adapt to the model's faults, "
            f"and give {', '.join(islice(others, 12))}. The intervals allow for the difference."
        )
    if space := equation_class.space:
        periodicity = ", where it joins up" if space.is_periodic else ""
        cell_count = space.cells * 2**equation_class.halvings
        yield f"The space runs from {space.low:g} to {space.high:g}{periodicity}, in {cell_count:,} cells."
    if solution.grid_error_ratio == np.inf:
        yield "On a finer grid the model no longer follows the data, so distrust this fit. Check the terms' signs."
    elif (solution.grid_error_ratio or 0.0) > 1:
        yield "The grid is at its limit, and a finer one would still change the fit. The intervals allow for that."
    if is_within_noise(solution):
        return
    if sp.Tuple(*model.equations.values()).has(DELAY) and not equation_class.history:
        yield (
            "Before the start, each state is taken to have kept its first value. If the data begin in mid-course, "
            "give a [history] with constants of its own."
        )
    if equation_class.orders and model.start_time is None:
        yield "The memory is taken to begin at the first row. If the process began earlier, give that as [initial] t."
