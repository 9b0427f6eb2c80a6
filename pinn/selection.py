"""Which solvers can fit a problem, and in which order to try them. This module loads no compiled kernel."""

from __future__ import annotations

import sympy as sp

from dynamics.errors import InputError
from dynamics.expressions import TIME
from dynamics.models.definition import Model
from dynamics.models.smoothing import find_steps
from dynamics.results.record import SolverName
from dynamics.table import MIN_TIME_COUNT
from pinn.estimation.interfaces import Solver
from pinn.estimation.problem import EstimationProblem
from pinn.solvers.collocation import support as collocation_support
from pinn.solvers.shooting import support as shooting_support

SOLVER_OPTIONS = ("auto", "collocation", "shooting")


def check_solver_option(requested: str) -> None:
    if requested not in SOLVER_OPTIONS:
        raise InputError(f"solver must be one of {', '.join(SOLVER_OPTIONS)}, but it is {requested!r}.")


def _has_dose_records(model: Model) -> bool:
    """Such designs have few rows and hidden states, which suit shooting unless there are curves to fit."""
    return any(dose.column for dose in model.doses) and not model.varying and not model.counters


def _has_fitted_step_time(model: Model) -> bool:
    """Such a time has many local optima. Shooting tries more starts, and needs no ramp in place of the step."""
    constants, states = list(map(sp.Symbol, model.constants)), list(map(sp.Symbol, model.states))
    steps = find_steps(model.slopes, constants)
    return not model.varying and any(step.has(TIME) and not step.has(*states) for step in steps)


def select_solver(
    problem: EstimationProblem, requested: str = "auto", *, prefers_networks: bool = False
) -> tuple[SolverName, ...]:
    """Return the solvers that accept `problem`, in the order in which to try them.

    Collocation comes first, except for a step at a fitted time, and for records of doses unless the caller
    `prefers_networks` that were trained.
    """
    check_solver_option(requested)
    unsupported = () if requested == "shooting" else collocation_support.list_unsupported_features(problem)
    if requested == "collocation":
        if unsupported:
            raise InputError(f"{problem.model.source}: collocation cannot take {unsupported[0]}. Leave out --solver.")
        return ("collocation",)
    if requested == "shooting" or unsupported:
        return ("shooting",)
    if _has_fitted_step_time(problem.model) or (_has_dose_records(problem.model) and not prefers_networks):
        return ("shooting", "collocation")
    return ("collocation", "shooting")


def get_min_time_count(model: Model, requested: str = "auto") -> int:
    """Return how many distinct times a table needs. From a given start, shooting can fit runs that have only one."""
    if model.form:
        return 2
    has_start = (
        model.start_time is not None or _has_dose_records(model) or collocation_support.list_model_features(model)
    )
    return 1 if requested == "shooting" or (requested == "auto" and has_start and not model.varying) else MIN_TIME_COUNT


def load_solver(name: SolverName, problem: EstimationProblem) -> Solver:
    """The problem is checked first, so that a mistake in the input is reported without waiting for Numba."""
    if name == "shooting":
        shooting_support.check_problem(problem)
        from pinn.solvers.shooting.solver import ShootingSolver

        return ShootingSolver()
    collocation_support.check_problem(problem)
    from pinn.solvers.collocation.solver import CollocationSolver

    return CollocationSolver()
