"""The neural right-hand side alone: its simulation error, its derivative error, and its cost.

    python benchmarks/network.py glycolysis | suites | sizes

The first two read the suites in ../shared/suites.
"""

from __future__ import annotations

import argparse
import resource
import sys
import time
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import sympy as sp
from scipy.interpolate import make_smoothing_spline

from discover.network import LearnedSystem, learn
from dynamics.simulation import integrate
from dynamics.statistics.metrics import compute_relative_l2

SUITE_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "suites"


def load_judge() -> Any:
    if not SUITE_DIRECTORY.is_dir():
        sys.exit(f"The suites are not in {SUITE_DIRECTORY}.")
    sys.path.insert(0, str(SUITE_DIRECTORY))
    return import_module("judge")


def learn_timed(table: pd.DataFrame, seed: int = 0) -> tuple[LearnedSystem, float]:
    start_time = time.process_time()
    return learn(table, seed=seed), time.process_time() - start_time


def compute_max_error(estimated: np.ndarray, exact: np.ndarray) -> float:
    """Return the largest relative L2 error of a column. Both arrays are (rows, states)."""
    return max(compute_relative_l2(*columns) for columns in zip(estimated.T, exact.T, strict=True))


def measure_glycolysis() -> None:
    """Both networks are integrated from the initial state of the single run, which is not among the ten."""
    judge = load_judge()
    single_run, ten_runs = judge.load(SUITE_DIRECTORY / "glycolysis.json")
    exact = judge.table(single_run)
    states = exact[list(single_run.equations)].to_numpy()
    for system, noise, seed_count in ((single_run, 0.0, 5), (single_run, 0.01, 5), (ten_runs, 0.0, 5)):
        for seed in range(seed_count):
            network, seconds = learn_timed(judge.table(system, noise, seed), seed)
            error = compute_max_error(network.simulate(states[0], exact["t"]), states)
            print(f"{system.name}, noise {noise:.0%}, seed {seed}: error {error:.1e}, {seconds:.1f} CPU s", flush=True)


def measure_suites() -> None:
    """Compare the error of the derivatives at the rows with that of a smoothing spline tuned by cross-validation."""
    judge, rows = load_judge(), []
    for system in [*judge.load(SUITE_DIRECTORY / "odebench.json"), *judge.load(SUITE_DIRECTORY / "kinetics.json")]:
        names = list(system.equations)
        exact = judge.table(system)[names].to_numpy()
        right_hand_side = sp.lambdify(
            [system.symbols], [system.parse(formula) for formula in system.equations.values()]
        )
        true_derivatives = np.column_stack(np.broadcast_arrays(*right_hand_side(exact.T), exact[:, 0])[:-1])
        for noise in (0.0, 0.01, 0.05):
            table = judge.table(system, noise)
            network, seconds = learn_timed(table)
            derivatives = np.vstack([trajectory.slopes[trajectory.sampled] for trajectory in network.trajectories])
            splines = [
                np.column_stack([make_smoothing_spline(run["t"], run[name])(run["t"], 1) for name in names])
                for _, run in table.groupby("run")
            ]
            rows.append(
                [
                    system.name,
                    noise,
                    compute_max_error(derivatives, true_derivatives),
                    compute_max_error(np.vstack(splines), true_derivatives),
                    network.error,
                    seconds,
                ]
            )
            print(
                "{} noise {:.0%}: network {:.1e}, spline {:.1e}, integrated {:.1e}, {:.1f} CPU s".format(*rows[-1]),
                flush=True,
            )
    frame = pd.DataFrame(rows, columns=["system", "noise", "network", "spline", "integrated", "seconds"])
    print(frame.drop(columns="system").groupby("noise").agg(["median", "max"]).to_string())
    print(
        "Systems on which the network is the better:",
        (frame.network < frame.spline).groupby(frame.noise).sum().to_dict(),
    )


def measure_scaling() -> None:
    """A ring of cubic oscillators, with 1% noise."""
    for row_count, state_count in ((200, 2), (10_000, 2), (200_000, 2), (1000, 10), (2000, 30)):
        rng, times = np.random.default_rng(0), np.linspace(0, max(20, row_count / 200), row_count)

        def evaluate_derivatives(x: np.ndarray) -> np.ndarray:
            partner = x.reshape(*x.shape[:-1], -1, 2)[..., ::-1] * [1, -1]
            return partner.reshape(x.shape) * np.linspace(1, 3, x.shape[-1]) + 0.3 * np.roll(x, 2, axis=-1) - 0.2 * x**3

        states = integrate(lambda _, x: evaluate_derivatives(x), rng.normal(0, 2, state_count), times)
        table = pd.DataFrame(states + 0.01 * rng.normal(size=states.shape)).add_prefix("x").assign(t=times)
        network, seconds = learn_timed(table)
        error = compute_relative_l2(network(states), evaluate_derivatives(states))
        peak_kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(
            f"{row_count} rows, {state_count} states: derivative error {error:.1e}, "
            f"{seconds:.1f} CPU s, peak {peak_kilobytes / 1024:.0f} MB",
            flush=True,
        )


if __name__ == "__main__":
    benchmarks = {"glycolysis": measure_glycolysis, "suites": measure_suites, "sizes": measure_scaling}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    benchmarks[parser.parse_args().benchmark]()
