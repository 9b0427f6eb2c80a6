"""Fit known equations to a table."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from dynamics.errors import FitError, InputError
from dynamics.models.definition import Model
from dynamics.models.file import ModelSource, load_model
from dynamics.models.problem import read_model_table
from dynamics.observation.specification import NoiseChoice
from dynamics.results.record import SolverName
from dynamics.runtime.deadline import Deadline
from dynamics.runtime.progress import Progress, skip_progress
from dynamics.runtime.settings import check_integer
from dynamics.runtime.workers import open_worker_pool
from dynamics.table import Table
from pinn.estimation.errors import UnsupportedFeatureError
from pinn.estimation.lowering import lower_problem
from pinn.estimation.problem import EstimationProblem
from pinn.recipes.recipe import Recipe
from pinn.result import Fit
from pinn.selection import check_solver_option, get_min_time_count, load_solver, select_solver
from pinn.solvers.collocation import support as collocation_support
from pinn.solvers.shooting.support import check_evaluation

MAX_START_COUNT = 10_000
_MIN_FALLBACK_SECONDS = 60.0  # without a limit, shooting can spend many minutes on a wrong model of a long table


def fit(
    data: Any,
    model: ModelSource,
    *,
    time: str | None = None,
    run: str | None = None,
    recipe: Recipe | None = None,
    solver: str = "auto",
    starts: int = 1,
    profile: bool = False,
    seed: int = 0,
    budget: float | None = None,
    jobs: int = 1,
    scheduler: str | None = None,
    progress: Progress = skip_progress,
) -> Fit:
    """Learn the states, the unknown constants and the time-varying parameters of `model` from `data`.

    `time` and `run` name columns of the table. `solver` is "collocation", "shooting", or "auto", which tries
    collocation first if it accepts the model. A doubtful fit gets further starts, at least `starts` in all, which
    `seed` randomises and `jobs` processes, or the Dask cluster at `scheduler`, share. `profile` asks for the profile
    likelihood of every constant, and `budget` limits the seconds spent. Check `is_usable` on the result: a model that
    explains little has the adequacy "poor". A `recipe` trains global networks by a published method instead.
    """
    deadline, model = Deadline(budget), load_model(model)
    check_solver_option(solver)
    min_time_count = get_min_time_count(model, "collocation" if recipe else solver)
    model, table = read_model_table(model, data, time=time, run=run, min_time_count=min_time_count)
    if recipe is None:
        options: dict[str, Any] = {
            "starts": starts,
            "profile": profile,
            "seed": seed,
            "jobs": jobs,
            "scheduler": scheduler,
        }
        return fit_table(
            model, table, solver=solver, prefers_networks=True, deadline=deadline, progress=progress, **options
        )
    problem = lower_for_recipe(model, table)

    # Only now, so that a mistake in the input is reported without waiting for torch and Numba.
    from pinn.recipes.training import train_recipe
    from pinn.solvers.collocation.problem import compile_problem

    return next(train_recipe(compile_problem(problem), recipe, seed, budget, progress))


def lower_for_recipe(model: Model, table: Table) -> EstimationProblem:
    """Raise `InputError` unless a recipe's networks can be trained on the problem."""
    noise = {name: NoiseChoice(choice.kind, choice.sd) for name, choice in model.noise.items()}  # its loss has no sd
    model = replace(model, noise=noise)
    model = replace(model, parameters={name: item for name, item in model.parameters.items() if name in model.used})
    if unsupported := collocation_support.list_model_features(model):
        raise InputError(f"{model.source}: a recipe cannot take {unsupported[0]}. Leave out the recipe.")
    problem = lower_problem(model, table, group_size=1)
    collocation_support.check_problem(problem)
    return problem


def fit_table(
    model: Model,
    table: Table,
    *,
    solver: str,
    starts: int,
    profile: bool,
    seed: int,
    deadline: Deadline,
    jobs: int,
    scheduler: str | None,
    progress: Progress,
    prefers_networks: bool = False,
) -> Fit:
    """Fit a model that is bound to its table. The options are those of `fit` and of `select_solver`."""
    check_integer("starts", starts, 1, MAX_START_COUNT)
    problem = lower_problem(model, table)

    def fit_by(name: SolverName, deadline: Deadline) -> Fit:
        loaded = load_solver(name, problem)
        from pinn.search.multistart import SearchOptions
        from pinn.stages import fit_with_solver

        # The matrices are too small to share out among threads.
        with open_worker_pool(jobs, scheduler) as workers, threadpool_limits(1), np.errstate(all="ignore"):
            return fit_with_solver(loaded, problem, SearchOptions(starts, seed, deadline, progress, workers), profile)

    return _fit_with_fallback(fit_by, select_solver(problem, solver, prefers_networks=prefers_networks), deadline)


def _fit_with_fallback(
    fit_by: Callable[[SolverName, Deadline], Fit], names: Sequence[SolverName], deadline: Deadline
) -> Fit:
    """Return the first solver's fit, unless it fails and the second gives a usable one."""
    if len(names) == 1:
        return fit_by(names[0], deadline)
    failure: Fit | FitError
    try:
        failure = fit_by(names[0], deadline)
    except UnsupportedFeatureError:
        return fit_by(names[1], deadline)
    except FitError as error:
        failure = error
    if isinstance(failure, Fit) and failure.is_usable:
        return failure
    timeout = max(_MIN_FALLBACK_SECONDS, 2 * deadline.elapsed)
    if (remaining := deadline.get_remaining_seconds()) is not None:
        timeout = min(timeout, remaining)
    if timeout > 0:
        with suppress(InputError, FitError):  # the first solver's failure is the one to report
            second = fit_by(names[1], Deadline(timeout))
            # A fit that the timeout cut short was not checked for constants that run off.
            if second.is_usable and second.status == "converged":
                return second
    if isinstance(failure, FitError):
        raise failure
    return failure


def evaluate_table(model: Model, table: Table, solver: str) -> Fit:
    """Score a model at its guesses. Only a noise scale that the model does not state is fitted."""
    if solver == "collocation":
        raise InputError(f"{model.source}: collocation cannot take --evaluate. Leave out --solver.")
    check_evaluation(model)
    problem = lower_problem(model, table, group_size=1, adds_weekly_factors=False)
    from pinn.inference.summary import summarize_fit
    from pinn.solvers.shooting.solver import ShootingSolver
    from pinn.time_varying.curve_fitting import Conclusion

    with threadpool_limits(1), np.errstate(all="ignore"):
        return summarize_fit(Conclusion(ShootingSolver().evaluate_guesses(problem)), Deadline(), is_fitted=False)
