"""The glycolytic oscillator, learnt by a multistep network and distilled: section 2 of the second paper."""

from __future__ import annotations

import time

import numpy as np
import pandas as pd

import discover
import pipelines
from discover.network import Recipe
from dynamics.expressions import parse_formula
from dynamics.statistics.metrics import compute_relative_l2
from pipelines.studies import plots
from pipelines.studies.command import Options, run_script
from pipelines.studies.report import Cell, Report, Section
from pipelines.studies.simulated import Simulated
from pipelines.studies.timing import DEFAULT, PAPER, SECOND_PAPER

_UPTAKE = "100*S1*S6/(1 + (S6/0.52)^4)"
# The constants are those of Daniels and Nemenman (2015). The paper's third equation has 1 - S6, a misprint for 4 - S6.
SYSTEM = Simulated(
    equations={
        "S1": f"2.5 - {_UPTAKE}",
        "S2": f"2*{_UPTAKE} - 6*S2*(1 - S5) - 12*S2*S5",
        "S3": "6*S2*(1 - S5) - 16*S3*(4 - S6)",
        "S4": "16*S3*(4 - S6) - 100*S4*S5 - 13*(S4 - S7)",
        "S5": "6*S2*(1 - S5) - 100*S4*S5 - 12*S2*S5",
        "S6": f"-2*{_UPTAKE} + 32*S3*(4 - S6) - 1.28*S6",
        "S7": "1.3*(S4 - S7) - 1.8*S7",
    },
    parameters={},
    start={"S1": 1.074, "S2": 0.721, "S3": 0.047, "S4": 0.104, "S5": 0.259, "S6": 2.449, "S7": 0.08},
    times=np.linspace(0, 10, 1001),
)
RECIPE = Recipe(width=256, epochs=50_000)
# The formula, its relative error, and how much of the equation it covers.
PUBLISHED = {
    "S1": ("2.6 - 100*S1*S6/(38.3*S6^3 - 33.7*S6^2 + 10.5*S6)", 8.04e-2, "whole"),
    "S5": ("5.99*S2 - 18.0*S2*S5", 3.38e-3, "a part only"),
    "S7": ("1.3*S4 - 3.1*S7", 0.0, "whole"),
}


def run(options: Options) -> Report:
    data = SYSTEM.simulate()
    result = pipelines.identify(data, truth=SYSTEM.truth, **options.job_arguments)
    return Report(
        "Glycolytic oscillator", SECOND_PAPER, [*_build_formula_sections(result), _compare_networks(data, options)]
    )


def _build_formula_sections(result: pipelines.Result) -> list[Section]:
    errors = [np.inf if truth.formula_error is None else truth.formula_error for truth in result.truth.values()]
    supported_count = sum(evidence.mark == "supported" for evidence in result.evidence.values())
    summary = (
        f"{supported_count} of the 7 equations are marked as supported. "
        f"The largest relative error is {max(errors):.1e}."
    )
    rows: list[list[Cell]] = []
    for name, formula in result.equations.items():
        truth, evidence = result.truth[name], result.evidence[name]
        rows.append(
            [name, formula, truth.formula.expand(power_base=False), truth.formula_error, evidence.search, evidence.mark]
        )
    published: list[list[Cell]] = [
        [f"Published, {name}", parse_formula(text, list(SYSTEM.equations)), error, extent]
        for name, (text, error, extent) in PUBLISHED.items()
    ]
    text = "Each species' equation, from one exact run of 1001 rows. The error is the relative L2 error along the run."
    columns = ["Species", "Found", "True", "Error", "Search", "Mark"]
    return [
        Section("Equations", text, columns, rows, findings=[summary, *result.notes]),
        Section("The paper's Table 1", "What PySR found there.", ["Species", "Found", "Error", "Equation"], published),
    ]


def _compare_networks(data: pd.DataFrame, options: Options) -> Section:
    recipes: dict[str, Recipe | None] = {DEFAULT: None}
    if options.recipe == "paper":
        recipes[PAPER] = options.truncate_epochs(RECIPE)
    names, trajectories, findings = list(SYSTEM.equations), {}, []
    rows: list[list[Cell]] = []
    for label, recipe in recipes.items():
        start_time = time.process_time()
        network = discover.learn(data, recipe=recipe, seed=options.seed, progress=options.progress)
        seconds = time.process_time() - start_time
        trajectories[label] = pd.DataFrame(network.simulate(list(SYSTEM.start.values()), SYSTEM.times), columns=names)
        errors = [compute_relative_l2(trajectories[label][name], data[name]) for name in names]
        rows.append([label, *errors, seconds])
        findings.append(
            f"{label}: {seconds:.3g} CPU seconds, and the network alone integrates to within {max(errors):.1e}."
        )
    panels = [
        plots.plot_lines(
            name,
            {label: (data["t"], trajectory[name]) for label, trajectory in trajectories.items()},
            (data["t"], data[name]),
            xlabel="t",
        )
        for name in names
    ]
    text = (
        "The neural right-hand side, integrated from the true initial state, and its relative L2 error in each species."
    )
    return Section("The network alone", text, ["Method", *names, "CPU seconds"], rows, panels, findings)


if __name__ == "__main__":
    run_script(run)
