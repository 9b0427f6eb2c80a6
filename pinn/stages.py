"""The stages of a fit by one solver: the best optimum, the curves against their rivals, and the summary."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from dynamics.observation.diagnostics import find_lack_of_fit
from dynamics.runtime.deadline import Deadline
from pinn.estimation.errors import REFIT_ERRORS
from pinn.estimation.interfaces import LocalOptimum, MultistartLimits, Solution, Solver
from pinn.estimation.problem import EstimationProblem
from pinn.estimation.refits import build_optimum, compute_solution_diagnostics, refit
from pinn.inference.minima import with_minima
from pinn.inference.summary import summarize_fit
from pinn.result import Fit
from pinn.search.multistart import SearchOptions, run_multistart
from pinn.search.noise_comparison import select_by_evidence, select_noise
from pinn.search.swapped_rates import generate_swapped_optima
from pinn.time_varying.curve_fitting import compare_with_constants, finalize_fit, release_curves, select_curves

_TIE_MARGIN = 3.0  # in nats
_MAX_TIED_COUNT = 3
_MAX_RESTART_COUNT = 3  # from better points that the profiles find


@dataclass(frozen=True)
class StatisticalSteps:
    """The `Adaptation` that solvers run between their own stages."""

    deadline: Deadline

    def fit_curves(self, solution: Solution) -> Solution:
        if not solution.problem.model.varying or self.deadline.expired:
            return solution
        return select_curves(release_curves(solution, self.deadline), self.deadline).solution

    def select_noise(self, solution: Solution) -> Solution:
        return select_noise(solution, self.deadline)


def fit_with_solver(solver: Solver, problem: EstimationProblem, options: SearchOptions, profile: bool) -> Fit:
    deadline, search_problem = options.deadline, solver.build_search_problem(problem)
    limits, steps = solver.get_multistart_limits(search_problem), StatisticalSteps(deadline)
    optima = solver.finalize_search(problem, run_multistart(solver, search_problem, options), steps, deadline)
    solution = optima[0].solution
    if limits.profiles_noise:  # its starts had constant curves, and one kind of noise
        options.progress("Fitting", 0.5)
        solution = _release_best_optima(optima, deadline)
        if problem.model.varying:
            optima = optima[:1]
        elif _has_other_noise(solution, optima[0].solution) and search_problem is problem and not deadline.expired:
            # Another noise ranks the optima anew.
            repeated = run_multistart(solver, problem, options, solution.hyperparameters.noise)
            repeated = solver.finalize_search(problem, repeated, steps, deadline)
            if repeated[0].cost < solution.cost + limits.tolerance:
                optima = repeated
                solution = select_by_evidence([solution, select_noise(repeated[0].solution, deadline)])
    fit = _finalize_and_summarize(solution, options, profile)
    for _ in range(_MAX_RESTART_COUNT):
        if (better := _refit_from_profile(fit, options, profile)) is None:
            break
        optimum = build_optimum(better.solution, False)
        optima = [replace(optimum, cost=optima[0].cost + optimum.cost - fit.solution.cost), *optima]
        fit = better
    return with_minima(fit, [*optima, *_find_swapped_optima(fit, optima[0], limits, deadline)], limits)


def _finalize_and_summarize(solution: Solution, options: SearchOptions, profile: bool) -> Fit:
    """Select the curves of an optimum, converge it and summarise it."""
    deadline = options.deadline
    conclusion = compare_with_constants(finalize_fit(solution, deadline), deadline)
    solution.solver.check_solution(conclusion.solution)
    options.progress("Estimating the errors", 0.0)
    fit = summarize_fit(conclusion, deadline, "all" if profile else "loose", seed=options.seed)
    options.progress("Estimating the errors", 1.0)
    return fit


def _refit_from_profile(fit: Fit, options: SearchOptions, profile: bool) -> Fit | None:
    """Return the fit from `fit.better_point`, or None if there is none or it leads to no usable optimum."""
    deadline = options.deadline
    if fit.better_point is None or deadline.expired:
        return None
    with suppress(*REFIT_ERRORS):
        better = _finalize_and_summarize(
            fit_curves_and_noise(refit(fit.better_point, deadline), deadline), options, profile
        )
        if better.is_usable and better.status == "converged" and better.solution.cost < fit.solution.cost:
            return better
    return None


def fit_curves_and_noise(solution: Solution, deadline: Deadline) -> Solution:
    """Return the fit with its curves free and its noise selected, from one that has neither."""
    return select_noise(release_curves(solution, deadline), deadline)


def _release_best_optima(optima: Sequence[LocalOptimum], deadline: Deadline) -> Solution:
    """Return `fit_curves_and_noise` of the best optimum or, if that misses the data, of one that ties with it.

    With its curves constant, a model may determine only a ratio of its parameters. At an extreme of that ridge a curve
    has no effect, so the optima whose values are nearest their expected magnitudes are tried first.
    """
    best = fit_curves_and_noise(optima[0].solution, deadline)
    problem = best.problem
    if not problem.model.varying or problem.equation_class:
        return best

    def compute_log_distance(optimum: LocalOptimum) -> float:
        ratios = np.abs(optimum.solution.parameters) / problem.parameters.magnitudes
        return float(np.abs(np.log(ratios + 1e-300)).sum())

    tied = [
        item for item in optima[1:] if item.cost < optima[0].cost + _TIE_MARGIN and item.solution.problem is problem
    ]
    for optimum in sorted(tied, key=compute_log_distance)[:_MAX_TIED_COUNT]:
        if deadline.expired or not find_lack_of_fit(compute_solution_diagnostics(best)):
            break
        with suppress(*REFIT_ERRORS):
            best = min(best, fit_curves_and_noise(optimum.solution, deadline), key=lambda solution: solution.cost)
    return best


def _has_other_noise(first: Solution, second: Solution) -> bool:
    pairs = zip(first.hyperparameters.noise, second.hyperparameters.noise, strict=True)
    return any(one.kind != other.kind for one, other in pairs)


def _find_swapped_optima(
    fit: Fit, best: LocalOptimum, limits: MultistartLimits, deadline: Deadline
) -> list[LocalOptimum]:
    """Return them with costs that compare with `best`. A search of many starts has met them already."""
    if not fit.is_usable or limits.min_agreeing_count > 1:
        return []
    answer, weight = fit.solution, 1 / fit.solution.hyperparameters.max_tempering**2
    swapped = (build_optimum(solution, False) for solution in generate_swapped_optima(answer, deadline))
    return [replace(optimum, cost=best.cost + weight * (optimum.cost - answer.cost)) for optimum in swapped]
