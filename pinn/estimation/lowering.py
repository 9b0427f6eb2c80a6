"""Rewrite a model's features into the few that solvers know, which is what lets them combine.

| Feature | Becomes |
|---|---|
| A weekly rhythm in counts | A factor with parameters of its own |
| A `form` that holds a state, over several runs; any `form` beyond ordinary equations | Its formula |
| A step or a kink in time | A breakpoint of each run |
| A delay, an order, forcing or space | Bounds and a first grid |
| Rows far denser than the dynamics | Means of groups |
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import sympy as sp

from dynamics.errors import InputError
from dynamics.expressions import STEP_FUNCTIONS, TIME
from dynamics.models.definition import Model
from dynamics.models.events import build_search_grid, find_events, locate_at_values
from dynamics.models.experiments import Experiment
from dynamics.models.problem import Problem
from dynamics.models.reporting import add_weekly_factors
from dynamics.table import Table
from pinn.estimation.averaging import select_group_size
from pinn.estimation.discretization import with_initial_grid, with_spatial_bounds
from pinn.estimation.problem import EstimationProblem


def lower_problem(
    model: Model, table: Table, *, group_size: int | None = None, adds_weekly_factors: bool = True
) -> EstimationProblem:
    """Return `model` bound to `table` as a solver sees it. By default, `group_size` is selected from the data."""
    if model.form or len(table.run_names) > 1:  # a function of the states is then no one curve in time
        model = model.with_forms_in_states(or_in_time=model.form is not None)
    if adds_weekly_factors:
        model = add_weekly_factors(model, table)
    problem = Problem.from_table(model, table)
    _check_open_terms(problem)
    if model.form:
        problem = with_initial_grid(with_spatial_bounds(_with_filter_noise(problem)))
    else:
        problem = replace(problem, runs=_add_event_breakpoints(problem))
    return EstimationProblem(problem, group_size or select_group_size(problem))


def _check_open_terms(problem: Problem) -> None:
    model = problem.model
    curves = [model.symbols[name] for name in model.varying if name not in model.open_terms]
    if model.open_terms and curves and len(problem.runs) > 1:
        raise InputError(
            f"{model.source}: with several runs, unknown(...) cannot be learnt beside the varying parameter "
            f"{curves[0]}. Give {curves[0]} a formula, or use one run."
        )


def _with_filter_noise(problem: Problem) -> Problem:
    """A filter takes normal noise, so under random forcing no other kind is selected and nothing is censored."""
    if not (problem.model.form and problem.model.form.forcing):
        return problem
    series = []
    for item in problem.series:
        if (limits := problem.table.get_censored_column(item.label)) and limits[1].any():
            raise InputError(f"[process_noise] cannot take the values below a limit in '{item.label}'. Blank them.")
        if item.noise.distribution.is_logarithmic and (item.values <= 0).any():
            raise InputError(
                f"{problem.table.source}: '{item.label}' has a 0, which {item.noise.kind} noise cannot give. "
                "Use combined."
            )
        series.append(
            replace(item, noise=item.noise.to_additive_gaussian(), is_censored=np.zeros_like(item.is_censored))
        )
    return replace(problem, series=tuple(series))


def _add_event_breakpoints(problem: Problem) -> tuple[Experiment, ...]:
    """Return the runs with breakpoints at the steps and kinks that depend on the time alone."""
    switches = sp.Tuple(*problem.model.slopes).atoms(*STEP_FUNCTIONS, sp.Abs, sp.Min, sp.Max)
    events = find_events(switch for switch in switches if switch.free_symbols == {TIME})
    if not events:
        return problem.runs
    runs = []
    for run in problem.runs:
        times = locate_at_values(events, {}, build_search_grid(run.start, run.end, problem.table.times[run.rows]))
        # A breakpoint that repeats another to within rounding would make a segment of no width.
        times = times[np.diff(times, prepend=-np.inf) > 1e-11 * (run.end - run.start)]
        is_new = np.abs(times[:, None] - run.breaks).min(axis=1) > 1e-11 * (run.end - run.start)
        runs.append(replace(run, switches=np.r_[run.switches, times[is_new]]))
    return tuple(runs)
