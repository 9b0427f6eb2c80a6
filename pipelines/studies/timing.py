"""Timed fits: by the default training, and by the first paper's recipe and its data-only baseline."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pinn
from pinn.methods import checkpoints
from pipelines.studies.command import Options
from pipelines.studies.report import Cell, Section

DEFAULT, PAPER, BASELINE = "Default", "Paper's recipe", "Data only"
FIRST_PAPER = (
    "After “Optimizing Physics-Informed Neural Network in Dynamic System Simulation and Learning of Parameters”."
)
SECOND_PAPER = "After “Physics-Informed Neural Networks and Extensions”."


@dataclass(frozen=True)
class TimedFit:
    label: str
    fit: pinn.Fit
    seconds: float  # CPU time, with the libraries already loaded


def run_default(data: Any, model: Any, options: Options) -> TimedFit:
    """Fit twice with the default training, and time the second fit, since the first loads the libraries."""
    for _ in range(2):
        start_time = time.process_time()
        fit = pinn.fit(data, model, seed=options.seed, progress=options.progress)
    return TimedFit(DEFAULT, fit, time.process_time() - start_time)


def run_recipe(
    label: str, data: Any, model: Any, recipe: pinn.Recipe, options: Options, checkpoint_epochs: Sequence[int] = ()
) -> Iterator[TimedFit]:
    """Train once, and yield the fit and the cumulative time after each of `checkpoint_epochs` and at the end."""
    start_time = time.process_time()
    recipe = options.truncate_epochs(recipe)
    for fit in checkpoints(data, model, recipe, checkpoint_epochs, seed=options.seed, progress=options.progress):
        yield TimedFit(label, fit, time.process_time() - start_time)


def build_cost_section(trials: Sequence[TimedFit], published: Sequence[tuple[str, int, float]] = ()) -> Section:
    """`trials[0]` is the default training. Each of `published` is a method, its epochs and its seconds."""
    default_seconds = trials[0].seconds
    text = "Steps are those of Gauss-Newton for the default, and epochs of Adam otherwise."
    if published:
        text += " The published times come from the authors' machine."
    rows: list[list[Cell]] = [
        [trial.label, trial.fit.steps, trial.seconds, trial.seconds / default_seconds] for trial in trials
    ]
    rows += [[f"Published, {label}", steps, seconds, None] for label, steps, seconds in published]
    findings = [
        f"The default trains in {default_seconds:.2g} CPU seconds, {trial.seconds / default_seconds:.0f} times faster "
        f"than {trial.fit.steps} epochs of the paper's recipe."
        for trial in trials
        if trial.label == PAPER
    ]
    columns = ["Method", "Steps", "CPU seconds", "Times the default's"]
    return Section("Cost of training", text, columns, rows, findings=findings)
