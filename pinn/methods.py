"""Ways to study a training: its fits along the way, and the parameters that its state network implies."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dynamics.errors import InputError
from dynamics.models.file import ModelSource, load_model
from dynamics.models.problem import read_model_table
from dynamics.runtime.progress import Progress, skip_progress
from pinn.fitting import lower_for_recipe
from pinn.recipes.recipe import Recipe
from pinn.result import Fit


def checkpoints(
    data: Any,
    model: ModelSource,
    recipe: Recipe,
    epochs: Sequence[int],
    *,
    time: str | None = None,
    run: str | None = None,
    seed: int = 0,
    progress: Progress = skip_progress,
) -> Iterator[Fit]:
    """The fits of one training: after each of these `epochs` that comes before the recipe's last, then at its end."""
    model, table = read_model_table(load_model(model), data, time=time, run=run)
    problem = lower_for_recipe(model, table)
    from pinn.recipes.training import train_recipe
    from pinn.solvers.collocation.problem import compile_problem

    return train_recipe(compile_problem(problem), recipe, seed, None, progress, epochs)


def solved_at(fit: Fit, times: ArrayLike) -> dict[str, np.ndarray]:
    """The varying parameters at `times` of the first run, solved from the state network and its derivative.

    A value is NaN where the equations do not fix it, as when there are more curves than equations.
    """
    from pinn.recipes.conversion import solve_curves_from_network

    instants, (start, end) = np.atleast_1d(np.asarray(times, float)), fit.runs[0].times[[0, -1]]
    if not np.all((instants >= start) & (instants <= end)):
        raise InputError(f"The times must lie between {start:g} and {end:g}.")
    return solve_curves_from_network(fit, instants)
