"""`ratelaw discover`: differential equations from measured series."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from discover.discovery import solve
from discover.space.problem import open_in_space, solve_in_space
from discover.symbolic.grammar import Grammar
from dynamics.errors import InputError
from dynamics.models.file import ModelSource, load_model
from dynamics.models.problem import Problem, bind_table, open_model, read_model_table
from dynamics.runtime.progress import Progress, skip_progress
from dynamics.table import read_table
from dynamics.tables.options import to_string_list
from pipelines.jobs.holdout import HoldoutRule, split_holdout
from pipelines.jobs.job import Job, save_if_requested
from pipelines.jobs.truth import read_truth
from pipelines.result import Result
from pipelines.storage.saving import OutputDirectory, check_output_directory


def identify(
    data: Any,
    *,
    out: OutputDirectory = None,
    model: ModelSource | None = None,
    states: Sequence[str] | None = None,
    inputs: Sequence[str] | None = None,
    space: str | None = None,
    grammar: Grammar | None = None,
    reactions: bool = False,
    search: str = "auto",
    seed: int = 0,
    budget: float | None = None,
    jobs: int = 1,
    scheduler: str | None = None,
    truth: ModelSource | None = None,
    holdout: HoldoutRule = None,
    progress: Progress = skip_progress,
    **reading: Any,
) -> Result:
    """Find a differential equation for each of `states` (by default every column), and save in `out` if given.

    `inputs` are columns that drive the states, and get no equation. With a `model`, find only the terms that it
    leaves open with `unknown(...)`, and fit its constants too. `space` is the column of positions, for partial
    differential equations. With `reactions`, the columns are concentrations, and the answer is a mechanism.
    `reading` takes the options of `read_table`.
    """
    grammar = grammar or Grammar()
    states, inputs = to_string_list(states), to_string_list(inputs)
    if space is not None:
        unsupported_options = {
            "--model": model,
            "--reactions": reactions,
            "--input": inputs,
            "--truth": truth,
            "--search pysr": search == "pysr",
            "--families": grammar.families != Grammar().families,
            "--with-time": grammar.time == "always",
        }
        for option, value in unsupported_options.items():
            if value:
                raise InputError(f"--space together with {option} is not supported. Remove {option}.")
        search = "builtin" if search == "auto" else search
    if reactions and search == "auto":
        search = "builtin"
    job = Job(search, seed, budget, grammar)
    check_output_directory(out, data)
    if space is not None:
        table = read_table(data, requested_names=tuple(states), space=space, **reading)
        model, split = open_in_space(table, states, space), split_holdout(table, holdout)
        record = solve_in_space(Problem.from_table(model, split.training_table), grammar, seed, job.deadline, progress)
        return save_if_requested(job.build_result(split.add_predictions(record, model), {}), out, progress)
    if model is None:
        table = read_table(data, requested_names=(*states, *inputs), **reading)
        model, table = bind_table(open_model(table, states or None, inputs), table, reading.get("run"))
    elif states or inputs:
        raise InputError("The model names the states and the inputs, so leave out the choice of them.")
    else:
        model, table = read_model_table(load_model(model), data, **reading)
    state_names = [model.symbols[identifier] for identifier in model.states]
    input_names = [model.symbols[identifier] for identifier in model.inputs]
    true_formulas = read_truth(truth, state_names, [*state_names, *input_names])
    split = split_holdout(table, holdout)
    record = solve(
        Problem.from_table(model, split.training_table),
        grammar,
        search,
        seed,
        job.deadline,
        progress,
        jobs,
        scheduler,
        reactions,
    )
    return save_if_requested(job.build_result(split.add_predictions(record, model), true_formulas), out, progress)
