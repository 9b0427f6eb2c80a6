"""The limits of shooting, which takes every feature of a model. This module loads no compiled kernel."""

from __future__ import annotations

from dynamics.errors import InputError
from dynamics.models.definition import Model
from pinn.estimation.problem import EstimationProblem

MIN_SUBJECT_COUNT = 3
MAX_PARAMETER_COUNT = 1000


def check_problem(problem: EstimationProblem) -> None:
    """Raise `InputError` unless shooting can fit `problem`."""
    model, table, run_count = problem.model, problem.source.table, len(problem.source.runs)
    if problem.has_random_effects:
        if run_count < MIN_SUBJECT_COUNT:
            raise InputError(
                f"A random constant needs {MIN_SUBJECT_COUNT} runs, and {table.source} has {run_count}. "
                "Name their column with --run."
            )
        if kinds := [series.noise.kind for series in problem.source.series if not series.noise.distribution.is_smooth]:
            raise InputError(
                f"{model.source}: a random constant together with {kinds[0]} noise is not supported, since integrating "
                "the constant out needs a density without a corner. Use student noise."
            )
    if not problem.free_parameter_count and not set(model.states) - set(model.initial):
        raise InputError(f"{model.source} has nothing to fit. Make a parameter unknown, or score it with --evaluate.")
    if problem.free_parameter_count > MAX_PARAMETER_COUNT:
        raise InputError(
            f"{model.source} has {problem.free_parameter_count} unknowns over all runs, and the limit is "
            f'{MAX_PARAMETER_COUNT}. Give the starts under [initial], or use per_run = "random".'
        )


def check_evaluation(model: Model) -> None:
    """Raise `InputError` unless the model's guesses determine its predictions."""
    if model.form:
        raise InputError(f"--evaluate together with {model.form.name} is not supported. Leave it out.")
    if model.varying:
        raise InputError(f"{model.source}: --evaluate together with a varying parameter is not supported. Remove one.")
    for name, parameter in model.parameters.items():
        if parameter.guess is None:
            user_name = model.get_user_name(name)
            raise InputError(f"{model.source}: --evaluate needs a guess, or a nominal value, for '{user_name}'.")
    for name in model.states:
        if name not in model.initial:
            user_name = model.get_user_name(name)
            raise InputError(f"{model.source}: --evaluate needs a start for '{user_name}' under [initial].")
    if any(parameter.random for parameter in model.parameters.values()):
        raise InputError(f"{model.source}: --evaluate cannot score a random constant, whose sd has no guess.")
