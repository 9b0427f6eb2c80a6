"""`learn`: check and scale the table, train, and put the result back in the user's units."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from discover.network.grid import MOST_SUBSTEPS, TimeGrid
from discover.network.recipe import Recipe
from discover.network.result import DenoisedRun, LearnedNoise, LearnedSystem
from discover.network.schemes import Scheme
from discover.network.training import STAGE, NetworkTrainer
from discover.states import select_states
from dynamics.runtime.deadline import Deadline
from dynamics.runtime.progress import Progress, skip_progress
from dynamics.runtime.settings import check_device, check_integer
from dynamics.table import read_table

MOST_STATES = 50  # the cost grows with their cube, and is minutes here
FEWEST_TIMES = 4  # three steps: a growth rate, a constant, and one to spare for the noise


def learn(
    data: Any,
    *,
    time: str | None = None,
    run: str | None = None,
    states: Sequence[str] | None = None,
    scheme: str = "adams-moulton",
    steps: int = 1,
    substeps: int | None = None,
    recipe: Recipe | None = None,
    seed: int = 0,
    budget: float | None = None,
    device: str = "cpu",
    progress: Progress = skip_progress,
) -> LearnedSystem:
    """Learn dx/dt = f(x) as a network, from one run or many, together with the noise and the true states.

    `states` names the columns to use; by default, every column of numbers. `scheme` is "adams-moulton",
    "adams-bashforth" or "bdf", with `steps` from 1 to 5. `substeps` cuts every sampling interval into that many;
    by default they are added where the motion is fast. After `budget` seconds the best network so far is returned.
    A `recipe` trains a plain tanh layer by Adam on the raw measurements instead, as published, on `device`.
    """
    deadline = Deadline(budget)
    method = Scheme(scheme, steps)
    if substeps is not None:
        check_integer("substeps", substeps, 1, MOST_SUBSTEPS)
    check_device(device)
    table = select_states(read_table(data, time=time, run=run), states, MOST_STATES, FEWEST_TIMES)
    grid = TimeGrid.of(table)
    scaling = grid.scaling()
    trainer = NetworkTrainer(method, substeps, scaling, np.random.default_rng(seed), deadline, progress)
    # Each run's clock starts at zero, since sub-steps would be lost in the rounding of large time stamps.
    starts = grid.times[np.searchsorted(grid.runs, grid.runs)]
    scaled = replace(grid, times=(grid.times - starts) / scaling.duration, values=scaling.inward(grid.values))
    iterate, rollout = trainer.train(scaled) if recipe is None else trainer.follow(recipe, device, scaled)
    progress(STAGE, 1.0)

    fine = iterate.grid
    times = fine.times * scaling.duration + starts[np.searchsorted(grid.runs, fine.runs)]
    times[fine.sampled] = grid.times
    denoised, slopes = scaling.outward(iterate.states), iterate.slopes() * scaling.scale / scaling.duration
    additive, proportional = np.sqrt(iterate.variances.noise)
    warnings = [method.warning] if method.warning else []
    if left_out := [name for index, name in enumerate(table.run_names) if index not in grid.runs]:
        warnings.append(f"Runs with fewer than two measured times were left out: {', '.join(left_out[:10])}.")
    return LearnedSystem(
        names=table.names,
        status="out-of-budget" if trainer.cut_short else "converged",
        error=rollout.error,
        noise=LearnedNoise(additive * scaling.scale, proportional),
        scheme=scheme,
        steps=int(steps),
        warnings=tuple(warnings),
        trajectories=tuple(
            DenoisedRun(
                table.run_names[fine.runs[run.start]], times[run], denoised[run], slopes[run], fine.sampled[run]
            )
            for run in fine.run_slices()
        ),
        network=iterate.network,
        scaling=scaling,
    )
