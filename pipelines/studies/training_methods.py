"""Accuracy against time for each way to train a PINN that the second paper reviews, on two problems made to be hard."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

import pinn
from dynamics.statistics.metrics import compute_relative_l2
from pipelines.studies import plots, timing
from pipelines.studies.command import Options, run_script
from pipelines.studies.report import Cell, Report, Section
from pipelines.studies.simulated import Simulated

SYSTEMS = {
    "Long oscillation": Simulated(
        equations={"x": "y", "y": "-w*sin(x) - c*y"},
        parameters={"w": 4.0, "c": 0.03},
        start={"x": 2.0, "y": 0.0},
        times=np.linspace(0, 18, 61),
    ),
    "Stiff reaction": Simulated(
        equations={"A": "-k1*A + k2*B", "B": "k1*A - k2*B - k3*B^2"},
        parameters={"k1": 30.0, "k2": 15.0, "k3": 2.0},
        start={"A": 1.0, "B": 0.0},
        times=np.r_[0, np.geomspace(5e-3, 2, 30)],
    ),
}
BASE_RECIPE = pinn.Recipe(depth=3, width=32, epochs=10_000, points=120)
WINDOWED_RECIPE = replace(BASE_RECIPE, windows=4, points=30)
WEIGHTING_RECIPES = {
    "Adam": BASE_RECIPE,
    "NTK": replace(BASE_RECIPE, weighting="tangent-kernel"),
    "Self-adaptive": replace(BASE_RECIPE, weighting="self-adaptive"),
    "Residual-based": replace(BASE_RECIPE, weighting="residual-based"),
    "Causal": replace(BASE_RECIPE, weighting="causal"),
}
OTHER_RECIPES = {
    "L-BFGS": replace(BASE_RECIPE, epochs=5000, lbfgs_steps=2500),
    "XPINN": WINDOWED_RECIPE,
    "Marching": replace(WINDOWED_RECIPE, marching=True),
    "Variational": replace(BASE_RECIPE, residual="variational"),
    "Data only": replace(BASE_RECIPE, residual="none"),
}
CHECKPOINT_EPOCHS = (500, 1500, 4500)  # evenly spaced on the plots' logarithmic axis


def run(options: Options) -> Report:
    sections = []
    for title, system in SYSTEMS.items():
        data, model = system.simulate(), system.build_model(varying=False)
        trials = {"Default": [timing.run_default(data, model, options)]}
        for label, recipe in (WEIGHTING_RECIPES | OTHER_RECIPES).items():
            limited_recipe = replace(recipe, lbfgs_steps=min(recipe.lbfgs_steps, options.epochs or recipe.lbfgs_steps))
            trials[label] = list(timing.run_recipe(label, data, model, limited_recipe, options, CHECKPOINT_EPOCHS))
        sections.append(_compare_methods(title, system, trials))
    return Report("Ways to train a PINN", timing.SECOND_PAPER, sections)


def _compute_errors(system: Simulated, fit: pinn.Fit) -> tuple[float, float]:
    """Return the largest relative error of a constant, and the states' relative L2 error at eight times per row."""
    constant_error = max(abs(fit.constants[name].value / float(true) - 1) for name, true in system.parameters.items())
    times = np.interp(np.arange(0, len(system.times) - 1, 0.125), np.arange(len(system.times)), system.times)
    true_states = system.simulate(times)[list(system.equations)]
    return constant_error, compute_relative_l2(fit.runs[0].network.at(times), true_states)


def _compare_methods(title: str, system: Simulated, trials: dict[str, list[timing.TimedFit]]) -> Section:
    errors = {
        label: [_compute_errors(system, trial.fit) for trial in checkpoints] for label, checkpoints in trials.items()
    }
    rows: list[list[Cell]] = [
        [label, *errors[label][-1], checkpoints[-1].seconds, checkpoints[-1].fit.status]
        for label, checkpoints in trials.items()
    ]
    curves = {
        label: ([trial.seconds for trial in checkpoints], [constant_error for constant_error, _ in errors[label]])
        for label, checkpoints in trials.items()
    }
    plot_log_log = partial(plots.plot_lines, style="o-", xlabel="CPU seconds", xscale="log", yscale="log")
    panels = [
        plot_log_log(name, {label: curves[label] for label in labels}, ylabel="worst constant's error")
        for name, labels in {
            "Weights on the loss": WEIGHTING_RECIPES,
            "Optimiser, windows and residual": ["Adam", *OTHER_RECIPES],
            "Beside the default": ["Adam", "L-BFGS", "Default"],
        }.items()
    ]
    best_label = min(WEIGHTING_RECIPES | OTHER_RECIPES, key=lambda label: errors[label][-1][0])
    default_summary, best_summary = (
        f"{errors[label][-1][0]:.1e} in {trials[label][-1].seconds:.2g} CPU seconds"
        for label in ("Default", best_label)
    )
    equations = "; ".join(f"{name}' = {formula}" for name, formula in system.equations.items())
    values = ", ".join(f"{name} = {value:g}" for name, value in system.parameters.items())
    text = (
        f"{equations}, with {values} to be found from {len(system.times)} exact rows up to t = {system.times[-1]:g}. "
        f"Networks have {BASE_RECIPE.depth} layers of {BASE_RECIPE.width} units. Errors are relative."
    )
    finding = (
        f"{title}: the default finds the constants to {default_summary}. "
        f"The best of the others is {best_label}, with {best_summary}."
    )
    columns = ["Method", "Worst constant", "States", "CPU seconds", "Status"]
    return Section(title, text, columns, rows, panels, [finding])


if __name__ == "__main__":
    run_script(run)
