"""The search for the best optimum: further starts, until it is confirmed and its residuals leave no doubt."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass
from functools import partial

import numpy as np

from dynamics.errors import FitError
from dynamics.expressions import TIME
from dynamics.observation.diagnostics import classify_adequacy, find_lack_of_fit
from dynamics.observation.model import Noise
from dynamics.observation.periodicity import LARGE_ERROR, find_hidden_frequency
from dynamics.observation.selection import MIN_INFORMATIVE_ROW_COUNT
from dynamics.runtime.deadline import Deadline
from dynamics.runtime.progress import Progress
from dynamics.runtime.workers import WorkerPool
from pinn.estimation.interfaces import InitialGuess, LocalOptimum, MultistartLimits, Solver
from pinn.estimation.problem import EstimationProblem
from pinn.estimation.refits import build_optimum, compute_solution_diagnostics, find_diverged_parameters
from pinn.estimation.simulation import verify_solution
from pinn.search.noise_comparison import fit_alternative_noises, fit_from_guess, select_by_evidence

_MAX_EXTRA_START_COUNT = 20  # a basin that a quarter of the starts find is then missed once in a hundred
_MAX_FAILED_START_COUNT = 24  # before any has succeeded
_FAILED_START_WORK = 0.05
_SMALL_ERROR = 0.02  # a `relative_rmse` that no other optimum could much improve on


@dataclass(frozen=True)
class SearchOptions:
    min_start_count: int
    seed: int
    deadline: Deadline
    progress: Progress
    workers: WorkerPool


@dataclass(frozen=True)
class _StartResult:
    optimum: LocalOptimum | None
    work: float
    preferred_noise: Noise | None = None  # if another than its own initial one has won


def run_multistart(
    solver: Solver, problem: EstimationProblem, options: SearchOptions, noise: Noise | None = None
) -> list[LocalOptimum]:
    """Return the optima, best first. They are the same however many workers share the starts."""
    limits, deadline, workers = solver.get_multistart_limits(problem), options.deadline, options.workers
    optima: list[LocalOptimum] = []
    batch_size = workers.count if workers.is_parallel and workers.is_ready else 1
    batches = solver.generate_initial_guesses(
        problem, noise or problem.observations.build_initial_noise(), options.seed, optima, batch_size
    )
    start_count, work, work_at_improvement, preferred_noise, is_done = 0, 0.0, 0.0, None, False
    min_start_count = max(options.min_start_count, limits.min_start_count)
    with deadline.stop_on_timeout():  # Ctrl-C ends the search with its best so far
        while not is_done:
            guesses = [
                guess.with_hyperparameters(noise=preferred_noise) if preferred_noise else guess
                for guess in next(batches)
            ]
            tasks = [partial(_run_start, solver, problem, guess, limits, deadline) for guess in guesses]
            for result in workers.run_in_order(tasks):
                start_count += 1
                work += result.work
                preferred_noise = result.preferred_noise or preferred_noise
                previous_cost = optima[0].cost if optima else np.inf
                # States that were cut short need not obey the equations yet.
                if result.optimum and (result.optimum.solution.is_integrated or not (optima and deadline.expired)):
                    _insert_optimum(optima, result.optimum, limits.tolerance)
                if not optima:
                    is_done = start_count >= max(_MAX_FAILED_START_COUNT, min_start_count)
                else:
                    if optima[0].cost < previous_cost - limits.tolerance:
                        work_at_improvement = work
                    fraction = min(start_count / (start_count + min_start_count), 1.0)
                    options.progress(f"Starts: {start_count}, best score {-optima[0].cost:.2f}", fraction)
                    is_stalled = work - work_at_improvement > limits.max_stalled_work
                    is_done = deadline.expired or (
                        start_count >= options.min_start_count
                        and (is_stalled or _is_confirmed(optima, limits, start_count, work, work_at_improvement))
                    )
                if is_done:
                    break
    if not optima and deadline.stopped:
        raise KeyboardInterrupt
    if not optima and deadline.expired:
        raise FitError("The time ran out before any start gave a fit. Allow more time, or give guesses.")
    if not optima:
        raise FitError(_describe_failed_search(problem))
    return optima


def _describe_failed_search(problem: EstimationProblem) -> str:
    """Return the likely causes when no start has a finite cost."""
    model = problem.model
    has_steady_run = any(run.steady_inputs is not None or run.ends_steady for run in problem.source.runs)
    if has_steady_run:
        names = [name for name, slope in zip(model.states, model.slopes, strict=True) if slope.has(TIME)]
        if names:
            return (
                f"The equations of {model.source} reach no steady state, or are undefined. That of "
                f"{model.get_user_name(names[0])} depends on t, which keeps increasing while [steady] equilibrates. "
                "Give that dependence as a column under [inputs] or as a parameter's form, or remove [steady]."
            )
    faults = "blow up, are undefined or reach no steady state" if has_steady_run else "blow up or are undefined"
    return (
        f"The equations of {model.source} {faults} on the data of {problem.source.table.source}. "
        "Look for a division by zero, or the logarithm or root of a negative number. "
        "Check the signs, the units and the noise, or give guesses or narrower bounds."
    )


@np.errstate(all="ignore")
def _run_start(
    solver: Solver, problem: EstimationProblem, guess: InitialGuess, limits: MultistartLimits, deadline: Deadline
) -> _StartResult:
    if limits.profiles_noise:
        solution = solver.minimize(problem, guess, deadline=deadline)
    else:
        solution = fit_from_guess(solver, problem, guess, deadline)
    if solution is None:
        return _StartResult(None, _FAILED_START_WORK)
    fits = [solution, *(fit_alternative_noises(solution, guess, deadline) if guess.compares_noises else ())]
    best = select_by_evidence(fits)
    # Later starts begin under another noise if that has won, unless a lack of fit is what it describes.
    is_preferred = best is not solution and not find_lack_of_fit(compute_solution_diagnostics(best))
    optimum = build_optimum(best, guess.is_independent)
    return _StartResult(optimum, sum(fit.work for fit in fits), best.hyperparameters.noise if is_preferred else None)


def _insert_optimum(optima: list[LocalOptimum], new: LocalOptimum, tolerance: float) -> None:
    """Of two that tie, the earlier start stays ahead, as it was nearer to the user's guess."""

    def compute_rank(optimum: LocalOptimum) -> float:
        return optimum.cost if optimum.converged or optimum.solution.is_integrated else optimum.cost + 10 * tolerance

    solution = new.solution
    if optima and not solution.is_integrated and (lead := compute_rank(optima[0]) - compute_rank(new)) > tolerance:
        # A wild start can leave one run's states so small that they break the equations unnoticed.
        observations, noise = solution.problem.observations, solution.hyperparameters.noise
        simulated = verify_solution(solution, may_restart=True).predicted
        loss = observations.compute_deviance(simulated, noise) - observations.compute_deviance(
            solution.predicted, noise
        )
        if not loss / 2 < lead:
            return
    optima.insert(bisect_right(optima, compute_rank(new) + tolerance / 10, key=compute_rank), new)


def _is_confirmed(
    optima: list[LocalOptimum], limits: MultistartLimits, start_count: int, work: float, work_at_improvement: float
) -> bool:
    best, solution = optima[0], optima[0].solution
    agreeing = [optimum for optimum in optima if optimum.cost < best.cost + limits.tolerance]
    independent_count = sum(optimum.is_independent for optimum in agreeing)
    if start_count < limits.min_start_count:
        return False
    if limits.min_agreeing_count > 1 and (
        independent_count < limits.min_agreeing_count or work <= 2 * work_at_improvement
    ):
        return False
    if work > 4 * limits.max_extra_work or start_count >= _MAX_EXTRA_START_COUNT:
        return True
    if find_diverged_parameters(solution):  # that is no optimum, however many starts drift the same way
        return False
    if work > limits.max_extra_work:
        return True
    observations, diagnostics = solution.problem.observations, compute_solution_diagnostics(solution)
    if find_hidden_frequency(observations, solution.predicted, diagnostics):  # all starts may have missed it
        return False
    is_short = len(observations.data) < MIN_INFORMATIVE_ROW_COUNT
    is_close = all(
        series.relative_rmse <= (_SMALL_ERROR if series.is_systematic or is_short else LARGE_ERROR)
        for series in diagnostics
    )
    if best.converged and is_close:
        return True
    if find_lack_of_fit(diagnostics) or classify_adequacy(diagnostics)[0] == "poor" or not best.converged:
        return independent_count >= 4
    return len(agreeing) > limits.min_start_count
