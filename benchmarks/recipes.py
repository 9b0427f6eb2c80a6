"""The published recipes, compared with the published errors and the default training, without the rest of each study.

    python benchmarks/recipes.py chain_reaction biomass lotka_volterra brusselator glycolysis --seeds 0 1 2
    python benchmarks/recipes.py sir_italy --data FILE --epochs 5000

Times are CPU seconds, with the libraries already loaded.
"""

from __future__ import annotations

import argparse
import time
from importlib import import_module

import numpy as np

import discover
from dynamics.statistics.metrics import compute_errors, compute_relative_l2
from pipelines.studies import glycolysis, italy_data, sir_italy, timing
from pipelines.studies.command import Options


def format_values(values: list[float]) -> str:
    return " ".join(f"{value:.1e}" for value in values)


def run_first_paper_study(name: str, options: Options) -> None:
    """Also report each training after one epoch, which shows its initialisation, and after a tenth of its epochs."""
    study = import_module(f"pipelines.studies.{name}")
    if study is sir_italy:
        data, source = italy_data.load_counts(options.data)
        model = {**study.MODEL, "observe": source.observe}
        published_rmse = [rmse for _, _, rmse in study.PUBLISHED.values()]
    else:
        exact, model = study.SYSTEM.simulate(), study.SYSTEM.build_model()
        data = exact.round(6) if name in ("chain_reaction", "biomass") else exact  # as their tables are printed
        published_rmse = next(method.rmse for method in study.PUBLISHED if method.label.startswith("scenario 2"))
    default = timing.run_default(data, model, options)
    checkpoint_epochs = [1, options.truncate_epochs(study.RECIPE).epochs // 10]
    print(f"{name}, seed {options.seed}. Published RMSE {format_values(published_rmse)}")
    for trial in [default, *timing.run_recipe(timing.PAPER, data, model, study.RECIPE, options, checkpoint_epochs)]:
        fit = trial.fit
        if study is sir_italy:
            measurements = fit.measurements.values()
            rmse = [compute_errors(series.fitted, series.data).rmse / np.nanmax(series.data) for series in measurements]
            details = f"integrated {format_values([series.errors.relative_l2 for series in measurements])}"
        else:
            rmse = [compute_errors(band.value, exact[state]).rmse for state, band in fit.states.items()]
            errors = np.abs([fit.curves[key].dense.value - value for key, value in study.SYSTEM.parameters.items()])
            details = f"parameters, median {format_values(np.median(errors, axis=1))}, largest {errors.max():.1e}"
        print(
            f"  {trial.label}, {fit.steps} steps, {fit.status}: RMSE {format_values(rmse)}; {details}; "
            f"{trial.seconds:.3g} s, {trial.seconds / default.seconds:.0f} times the default's",
            flush=True,
        )


def run_glycolysis_study(options: Options) -> None:
    data, initial_state = glycolysis.SYSTEM.simulate(), glycolysis.SYSTEM.start
    discover.learn(data[:20], recipe=Options(epochs=1).truncate_epochs(glycolysis.RECIPE))  # loads the libraries
    for label, recipe in {timing.DEFAULT: None, timing.PAPER: options.truncate_epochs(glycolysis.RECIPE)}.items():
        start_time = time.process_time()
        network = discover.learn(data, recipe=recipe, seed=options.seed)
        seconds = time.process_time() - start_time
        states = network.simulate(list(initial_state.values()), data["t"])
        max_error = max(compute_relative_l2(states[:, index], data[name]) for index, name in enumerate(initial_state))
        print(f"glycolysis, seed {options.seed}, {label}: integrated {max_error:.2g}; {seconds:.3g} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--data")
    arguments = parser.parse_args()
    for name in arguments.names:
        for seed in arguments.seeds:
            options = Options("paper", arguments.epochs, arguments.data, seed=seed)
            if name == "glycolysis":
                run_glycolysis_study(options)
            else:
                run_first_paper_study(name, options)
