"""The entry to discovery: check the problem and the options, and run the search that suits them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import sympy as sp

import pinn
from discover.record import build_discovery_record
from discover.results import Discovery
from discover.settings import MAX_SPECIES_COUNT
from discover.states import select_states
from discover.symbolic.grammar import Grammar
from discover.symbolic.pysr import resolve_search
from dynamics.errors import InputError
from dynamics.models.problem import Problem, open_model
from dynamics.observation.series import estimate_noise_sd
from dynamics.results.record import Record
from dynamics.runtime.deadline import Deadline
from dynamics.runtime.progress import Progress, skip_progress
from dynamics.runtime.workers import open_worker_pool
from dynamics.table import read_table

MAX_STATE_COUNT = 30
MIN_TIME_COUNT = 5


def equations(
    data: Any,
    *,
    time: str | None = None,
    run: str | None = None,
    states: Sequence[str] | None = None,
    inputs: Sequence[str] | None = None,
    grammar: Grammar | None = None,
    reactions: bool = False,
    search: str = "auto",
    seed: int = 0,
    budget: float | None = None,
    jobs: int = 1,
    scheduler: str | None = None,
    progress: Progress = skip_progress,
) -> Discovery:
    """Find a differential equation for each of `states`, by default every column of numbers.

    `inputs` are columns that drive the states, and get no equation. `search` is "builtin", "pysr", or "auto" for both
    if PySR is set up. After `budget` seconds, or on Ctrl-C, the best system so far is returned. `jobs` processes, or
    the Dask cluster at `scheduler`, share the equations' searches. With `reactions`, the columns are
    concentrations, and the answer is a mechanism.
    """
    table = read_table(data, time=time, run=run)
    problem = Problem.from_table(open_model(table, states, inputs), table)
    return _search_system(
        problem, grammar or Grammar(), search, seed, Deadline(budget), progress, jobs, scheduler, reactions
    )


def solve(
    problem: Problem,
    grammar: Grammar,
    search: str,
    seed: int,
    deadline: Deadline,
    progress: Progress,
    jobs: int,
    scheduler: str | None,
    reactions: bool = False,
) -> Record:
    """Return formulas for all that a problem leaves open.

    With every state measured and every equation open, candidates are refitted by a Kalman filter, which is quick
    enough for thousands. With hidden states and known parts, the PINN first learns each open term as a curve.
    """
    if problem.is_open:
        return build_discovery_record(
            _search_system(problem, grammar, search, seed, deadline, progress, jobs, scheduler, reactions)
        )
    if reactions:
        raise InputError("--reactions finds a whole mechanism, so leave out --model. To fit one, use: ratelaw fit")
    if not problem.model.open_terms:
        source = problem.model.source
        raise InputError(f"{source} leaves nothing open. Write unknown(x, y) for a term, or use: ratelaw fit")
    fit = pinn.fit(
        problem.table,
        problem.model,
        seed=seed,
        budget=deadline.get_remaining_seconds(),
        jobs=jobs,
        scheduler=scheduler,
        progress=progress,
    )

    from discover.curves.open_terms import discover_open_terms  # after the checks, as it loads the numerics

    return discover_open_terms(fit, grammar, search, seed, deadline, progress)


def _search_system(
    problem: Problem,
    grammar: Grammar,
    search: str,
    seed: int,
    deadline: Deadline,
    progress: Progress,
    jobs: int,
    scheduler: str | None,
    reactions: bool = False,
) -> Discovery:
    plan, names = resolve_search("builtin" if reactions else search), problem.model.symbols
    if reactions:
        _check_concentrations(problem, grammar, search)
    problem = replace(problem, table=problem.table.select(list(names.values()), accepts_limits=True))
    select_states(problem.table, [series.name for series in problem.series], MAX_STATE_COUNT, MIN_TIME_COUNT)
    grammar = grammar.with_safe_names({name: sp.Symbol(safe) for safe, name in names.items()})

    # After the checks, since Numba takes seconds to load.
    from discover.systems.estimation import discover_system

    with open_worker_pool(jobs, scheduler) as workers:
        return discover_system(problem, grammar, plan, reactions, seed, deadline, progress, workers)


def _check_concentrations(problem: Problem, grammar: Grammar, search: str) -> None:
    """Raise `InputError` unless a mechanism can be sought with these options, in these columns."""
    unsupported_options = {
        "--search pysr": search == "pysr",
        "--term": grammar.extra,
        "--degree": grammar.degree,
        "--with-time": grammar.time == "always",
    }
    for option, value in unsupported_options.items():
        if value:
            raise InputError(f"--reactions together with {option} is not supported. Remove {option}.")
    table = problem.table
    if len(problem.series) > MAX_SPECIES_COUNT:
        raise InputError(
            f"{table.source} gives {len(problem.series)} species, and --reactions takes at most {MAX_SPECIES_COUNT}. "
            "Choose columns with --state."
        )
    for series in problem.series:
        values = series.values[~np.isnan(series.values)]
        if not len(values):
            continue
        # Few rows give only a rough estimate of the noise, so a small part of the range is always allowed.
        if values.min() < -max(5 * estimate_noise_sd(values), 0.05 * values.max()):
            row = int(np.nanargmin(series.values))
            raise InputError(
                f"{table.source}: '{series.label}' is {values.min():g} at time {table.times[row]:g}, which is below "
                "zero by more than its noise. With --reactions, every column is a concentration: correct its "
                "baseline, or leave it out with --state."
            )
