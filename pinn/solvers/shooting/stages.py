"""From the optima of a search to a solution of the whole problem, for ordinary equations.

The search runs on a simpler model. It has one set of constants for all runs, constant curves, and open terms that are
linear in their arguments. None of that needs a guess.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import sympy as sp

from dynamics.errors import FitError
from dynamics.expressions import compile_array_function
from dynamics.models.definition import Model, Unknown
from dynamics.models.problem import Problem
from dynamics.runtime.deadline import Deadline
from pinn.estimation.curve_prior import INITIAL_RELATIVE_AMPLITUDE, CurvePrior
from pinn.estimation.errors import REFIT_ERRORS
from pinn.estimation.interfaces import Adaptation, LocalOptimum, Solution
from pinn.estimation.problem import EstimationProblem
from pinn.estimation.refits import build_optimum, refit
from pinn.solvers.shooting.bases import StateBasis, fit_coefficients, list_curve_symbols
from pinn.solvers.shooting.cold_starts import COST_TOLERANCE, get_solution
from pinn.solvers.shooting.descent import map_solution
from pinn.solvers.shooting.solution import ShootingSolution

_PILOT_RUN_COUNT = 40  # of a population, on which its start is found
_MAX_FAILED_REFIT_COUNT = 20
_MAX_POOLED_CANDIDATE_COUNT = 3
_CANDIDATE_MARGIN_PER_VALUE = 0.1  # in nats
_TIE_MARGIN = 5.0  # in nats on the pilot runs: a lead that the other runs may overturn
_MIN_DISTINCT_DISTANCE = 0.5  # in coordinates


def try_refit(
    solution: Solution, problem: EstimationProblem, deadline: Deadline, values: Mapping[str, float] | None = None
) -> ShootingSolution | None:
    """Return the optimum of `problem` near `solution`, or None if it cannot be integrated accurately there."""
    with suppress(*REFIT_ERRORS):
        result = refit(solution, deadline, problem=problem, values=values, tolerance=5e-4, max_step_count=100)
        assert isinstance(result, ShootingSolution)
        return result
    return None


def build_pooled_problem(problem: EstimationProblem) -> EstimationProblem:
    """Return the problem of the search."""
    problem = _with_linear_terms(_subsample_runs(problem))
    if not problem.has_random_effects:
        return problem
    parameters = problem.model.parameters
    pooled = {
        name: replace(item, random=False, in_logs=None) if item.random else item for name, item in parameters.items()
    }
    return problem.with_model(replace(problem.model, parameters=pooled))


def _subsample_runs(problem: EstimationProblem) -> EstimationProblem:
    source = problem.source
    if not problem.has_random_effects or len(source.runs) <= _PILOT_RUN_COUNT:
        return problem
    is_kept = np.isin(source.table.run_index, np.linspace(0, len(source.runs) - 1, _PILOT_RUN_COUNT).round())
    return EstimationProblem(Problem.from_table(problem.model, source.table.take(is_kept)), problem.group_size)


def _build_linear_term(model: Model, name: str) -> sp.Expr:
    terms = (
        sp.Symbol(f"_slope_{index}_{name}") * sp.Symbol(argument)
        for index, argument in enumerate(model.open_terms[name])
    )
    return sp.Add(sp.Symbol(f"_intercept_{name}"), *terms)


def _with_linear_terms(problem: EstimationProblem) -> EstimationProblem:
    model = problem.model
    if not model.open_terms:
        return problem
    formulas = {name: _build_linear_term(model, name) for name in model.open_terms}
    constants = sorted(
        symbol.name for symbol in sp.Tuple(*formulas.values()).free_symbols if symbol.name.startswith("_")
    )
    return problem.with_model(model.with_formulas(formulas, dict.fromkeys(constants, Unknown())))


def _release_open_terms(linear: ShootingSolution, problem: EstimationProblem) -> ShootingSolution:
    """Return the point of `problem` whose open terms follow their linear stand-ins along its trajectory."""
    points, values, bases, priors = linear.trajectory.plot_points, linear.values, {}, {}
    constants = {sp.Symbol(name): value for name, value in values.items()}
    for name, arguments in problem.model.open_terms.items():
        formula = _build_linear_term(problem.model, name).xreplace(constants)
        curve = compile_array_function(list(points), [formula])(*points.values())[0]
        bases[name] = StateBasis.from_points(list(map(sp.Symbol, arguments)), points, problem.span)
        coefficients = fit_coefficients(bases[name], points, curve)
        values |= zip(list_curve_symbols(name, bases[name]), coefficients.tolist(), strict=True)
        magnitude = float(np.sqrt(np.mean(curve**2))) or problem.magnitudes[name]
        priors[name] = CurvePrior(INITIAL_RELATIVE_AMPLITUDE * magnitude, problem.span / 2)
    hyperparameters = replace(linear.hyperparameters, curve_priors=priors)
    return replace(map_solution(linear, problem, hyperparameters, values, bases), converged=False)


def finalize_ordinary_search(
    problem: EstimationProblem, optima: Sequence[LocalOptimum], adaptation: Adaptation, deadline: Deadline
) -> list[LocalOptimum]:
    if problem.has_random_effects:
        optima = _fit_population(_with_linear_terms(problem), optima, adaptation, deadline)
    else:
        optima = _refit_best_optimum(optima, deadline)
    if not problem.model.open_terms:
        return list(optima)
    return [replace(optima[0], solution=_release_open_terms(get_solution(optima[0]), problem), values={})]


def _raise_inaccurate() -> None:
    raise FitError("The best start cannot be integrated accurately. Check the model, or give narrower bounds.")


def _refit_best_optimum(optima: Sequence[LocalOptimum], deadline: Deadline) -> list[LocalOptimum]:
    """An optimum that the search's tolerance lets through may not hold at the answer's. Then the next is taken."""
    accurate: list[LocalOptimum] = []
    remaining = list(optima)
    for _ in range(_MAX_FAILED_REFIT_COUNT):
        if not remaining or (accurate and accurate[0].cost < remaining[0].cost + COST_TOLERANCE):
            break
        optimum = remaining.pop(0)
        if solution := try_refit(optimum.solution, optimum.solution.problem, deadline):
            accurate.append(build_optimum(solution, optimum.is_independent))
            accurate.sort(key=lambda item: item.cost)
    if not accurate:
        _raise_inaccurate()
    return [*accurate, *(optimum for optimum in remaining if optimum.cost > accurate[0].cost - COST_TOLERANCE)]


def _select_distinct(solutions: Sequence[ShootingSolution], margin: float) -> list[ShootingSolution]:
    """Return, best first, those within `margin` of the best that lie apart from each other."""
    ranked, distinct = sorted(solutions, key=lambda solution: solution.cost), list[ShootingSolution]()
    for solution in ranked:
        is_used = ~solution.function.is_idle
        distances = (np.abs(solution.coordinates - other.coordinates)[is_used].max() for other in distinct)
        if solution.cost < ranked[0].cost + margin and min(distances, default=np.inf) > _MIN_DISTINCT_DISTANCE:
            distinct.append(solution)
    return distinct


def _fit_population(
    problem: EstimationProblem, pooled_optima: Sequence[LocalOptimum], adaptation: Adaptation, deadline: Deadline
) -> list[LocalOptimum]:
    """Where two rates can swap, the pooled fit has two optima and may prefer the wrong one. So several are tried."""
    pilot = _subsample_runs(problem)
    margin, fits = _CANDIDATE_MARGIN_PER_VALUE * pilot.observations.is_measured.sum(), list[ShootingSolution]()
    for candidate in _select_distinct(list(map(get_solution, pooled_optima)), margin)[:_MAX_POOLED_CANDIDATE_COUNT]:
        if not (fits and deadline.expired) and (solution := try_refit(candidate, pilot, deadline)):
            fits.append(solution)
    if not fits:
        _raise_inaccurate()
    best, *others = sorted(fits, key=lambda solution: solution.cost)
    others = [solution for solution in others if solution.cost < best.cost + margin]
    fits = [best, *others]
    # Constant curves leave a misfit, which must not select the noise.
    if (
        not problem.model.varying
        and not problem.model.curve_formulas
        and (selected := adaptation.select_noise(best)) is not best
    ):
        assert isinstance(selected, ShootingSolution)
        is_noise = selected.function.space.has_role("noise")
        noise_values = {
            name: value for (name, value), keep in zip(selected.values.items(), is_noise, strict=True) if keep
        }
        refits = (try_refit(selected, pilot, deadline, other.values | noise_values) for other in others)
        fits = [selected, *filter(None, refits)]
    if pilot is not problem:
        fits = list(
            filter(None, (try_refit(fit, problem, deadline) for fit in _select_distinct(fits, _TIE_MARGIN)[:2]))
        )
        if not fits:
            _raise_inaccurate()
    return sorted(map(build_optimum, fits), key=lambda optimum: optimum.cost)
