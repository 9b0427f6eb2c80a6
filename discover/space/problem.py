"""The model that says only which columns are fields, and which holds their positions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import sympy as sp

from discover.symbolic.grammar import Grammar
from dynamics.errors import InputError
from dynamics.expressions import make_safe_names, parse_formula
from dynamics.forms.scales import build_space_time_grid
from dynamics.models.definition import Model
from dynamics.models.form_file import build_operators
from dynamics.models.forms import DELAY, EquationClass, Space
from dynamics.models.problem import Problem, open_model
from dynamics.results.record import Record
from dynamics.runtime.deadline import Deadline
from dynamics.runtime.progress import Progress
from dynamics.table import Table

MAX_FIELD_COUNT = 3
_MIN_TIME_COUNT, _MIN_POSITION_COUNT = 3, 12


def open_in_space(table: Table, states: Sequence[str] | None, space: str) -> Model:
    column = table.resolve(space) or space
    states = table.select(states or [name for name in table.numeric_names if name != column]).names
    if column in states or not 0 < len(states) <= MAX_FIELD_COUNT:
        raise InputError(f"With --space, choose 1 to {MAX_FIELD_COUNT} columns beside '{column}' with --state.")
    model = open_model(table, states)
    position = make_safe_names([*model.symbols, requested_name := "x" if "x" not in model.symbols else "position x"])[
        requested_name
    ]
    return replace(
        model,
        symbols={**model.symbols, position: position},
        equations=dict.fromkeys(model.states, sp.S.Zero),
        parameters={},
        open_terms={},
        form=EquationClass(space=Space(position, column)),
    )


def solve_in_space(problem: Problem, grammar: Grammar, seed: int, deadline: Deadline, progress: Progress) -> Record:
    for series in problem.series:
        if np.nanmin(series.values) == np.nanmax(series.values):
            raise InputError(f"{problem.table.source}: '{series.label}' never changes. Choose fields with --state.")
        for run in problem.runs:
            grid = build_space_time_grid(problem, run.rows, series.values)
            if (
                grid is None
                or len(grid) < _MIN_TIME_COUNT
                or grid.shape[1] < _MIN_POSITION_COUNT
                or grid.index[0] > run.start
            ):
                raise InputError(
                    f"{problem.table.source}: discovery needs '{series.label}' at the same {_MIN_POSITION_COUNT} or "
                    f"more positions at {_MIN_TIME_COUNT} or more times, from the start of each run. For scattered "
                    "points, write a model and use: ratelaw fit"
                )
    names = {name: sp.Symbol(safe) for safe, name in problem.model.symbols.items()}
    extra = [parse_formula(text, names, functions=build_operators({"space": True})) for text in grammar.extra]
    if sp.Tuple(*extra).has(DELAY):
        raise InputError("A delay together with --space is not supported. Leave that --term out.")

    from discover.space.estimation import discover_fields  # after the checks, since Numba takes seconds to load

    return discover_fields(problem, grammar.degree, extra, seed, deadline, progress)
