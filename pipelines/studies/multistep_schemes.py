"""How the neural right-hand side's error depends on the scheme, its number of steps, the time step and the noise."""

from __future__ import annotations

from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

import discover
from dynamics.statistics.metrics import compute_relative_l2
from pipelines.studies import plots
from pipelines.studies.command import Options, run_script
from pipelines.studies.report import Report, Section
from pipelines.studies.simulated import Simulated
from pipelines.studies.timing import SECOND_PAPER

SYSTEM = Simulated(
    equations={"x": "-0.1*x^3 + 2*y^3", "y": "-2*x^3 - 0.1*y^3"},
    parameters={},
    start={"x": 1.5, "y": 0.0},
    times=np.array([0.0, 10.0]),
)
FAMILIES = {"adams-moulton": "Adams-Moulton", "adams-bashforth": "Adams-Bashforth", "bdf": "BDF"}
STEP_COUNTS = (1, 2, 3, 4, 5)
TIME_STEPS = (0.1, 0.05, 0.025)
NOISE_LEVELS = (0.001, 0.01, 0.05)  # in standard deviations of each state, at the middle time step
DEFAULT = "Default, with sub-steps"
_CONVERGENCE_WARNING = (
    "Adams-Moulton with M > 1 has no guarantee of convergence for discovery, whatever its error here."
)


def measure_derivative_error(time_step: float, noise: float, seed: int, **scheme: Any) -> float:
    """Train a network with the options `scheme`, and return the relative L2 error of its right-hand side."""
    exact = replace(SYSTEM, times=np.arange(0, SYSTEM.times[-1] + time_step / 2, time_step)).simulate()
    states = exact[list(SYSTEM.equations)]
    noisy = states + noise * states.std().to_numpy() * np.random.default_rng(seed).normal(size=states.shape)
    network = discover.learn(noisy.assign(t=exact["t"]), seed=seed, **scheme)
    return compute_relative_l2(network(states), SYSTEM.evaluate_derivatives(exact))


def run(options: Options) -> Report:
    schemes: dict[str, dict[str, Any]] = {
        f"{FAMILIES[family]}, M = {steps}": {"scheme": family, "steps": steps, "substeps": 1}
        for family, steps in product(FAMILIES, STEP_COUNTS)
    }
    schemes[DEFAULT] = {}
    clean_errors, noisy_errors = {}, {}
    for index, (label, scheme) in enumerate(schemes.items()):
        options.progress("Training a network for each scheme", index / len(schemes))
        clean_errors[label] = [
            measure_derivative_error(time_step, 0.0, options.seed, **scheme) for time_step in TIME_STEPS
        ]
        noisy_errors[label] = [
            measure_derivative_error(TIME_STEPS[1], noise, options.seed, **scheme) for noise in NOISE_LEVELS
        ]
    time_step_section = Section(
        "Exact data",
        "The relative L2 error of the learnt derivatives, on a damped cubic oscillator. Sub-steps are off but in the "
        "last row, so that the scheme's own error shows. The order is measured between the first and last time steps.",
        ["Scheme", *(f"Step {time_step:g}" for time_step in TIME_STEPS), "Order"],
        [
            [label, *errors, np.log(errors[0] / errors[-1]) / np.log(TIME_STEPS[0] / TIME_STEPS[-1])]
            for label, errors in clean_errors.items()
        ],
        _plot_errors(clean_errors, TIME_STEPS, "time step"),
        [_summarize_errors(f"On exact data at a step of {TIME_STEPS[0]:g}", clean_errors, 0)],
    )
    noise_section = Section(
        "Noisy data",
        f"The same error at a step of {TIME_STEPS[1]:g}, with noise as a fraction of each state's standard deviation.",
        ["Scheme", *(f"Noise {noise:.1%}" for noise in NOISE_LEVELS)],
        [[label, *errors] for label, errors in noisy_errors.items()],
        _plot_errors(noisy_errors, NOISE_LEVELS, "noise"),
        [_summarize_errors(f"At {NOISE_LEVELS[1]:.0%} noise", noisy_errors, 1), _CONVERGENCE_WARNING],
    )
    return Report("Multistep schemes", SECOND_PAPER, [time_step_section, noise_section])


def _summarize_errors(condition: str, errors: dict[str, list[float]], column: int) -> str:
    best_label = min((label for label in errors if label != DEFAULT), key=lambda label: errors[label][column])
    return (
        f"{condition}, the default errs by {errors[DEFAULT][column]:.1e}. "
        f"The best without sub-steps is {best_label}, with {errors[best_label][column]:.1e}."
    )


def _plot_errors(errors: dict[str, list[float]], x_values: tuple[float, ...], x_label: str) -> list[plots.Panel]:
    return [
        plots.plot_lines(
            f"{name}, by M",
            {str(steps): (x_values, errors[f"{name}, M = {steps}"]) for steps in STEP_COUNTS},
            style="o-",
            xlabel=x_label,
            xscale="log",
            yscale="log",
        )
        for name in FAMILIES.values()
    ]


if __name__ == "__main__":
    run_script(run)
