"""Discovery on measured data, on short tables, and on data that follow no law.

    python -m benchmarks.discovery_cases measured | pendulum | hidden | doses | chance | lorenz | short

The measured tables are read from ../shared/real.
"""

from __future__ import annotations

import argparse
import itertools
import time
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import sympy as sp

import discover
import ratelaw
from benchmarks.discovery import SUITES, evaluate_discovery, load_judge
from benchmarks.measured_cases import DISCOVERY_CASES, REAL_DIRECTORY
from dynamics.statistics.metrics import compute_relative_l2


def run_discovery(data: Any, **options: Any) -> discover.Discovery:
    start_time = time.process_time()
    result = discover.equations(data, search="builtin", **options)
    print(f"{time.process_time() - start_time:.0f} CPU seconds")
    for name, law in result.laws.items():
        print(f"{name}' = {sp.N(law.formula, 4)}  [{law.mark}]")
    for alternative in result.rivals:
        print(
            f"  alternative, {alternative.gap:.1f} nats behind:",
            {name: sp.N(formula, 3) for name, formula in alternative.equations.items()},
        )
    return result


def run_pendulum() -> None:
    table = pd.read_csv(REAL_DIRECTORY / "pendulum.csv")
    is_validation = table.segment.str.startswith("vad")
    result = run_discovery(table[~is_validation], run="segment")
    for name, run in table[is_validation].groupby("segment"):
        measured = run[list(result.names)].to_numpy()
        predicted = result.simulate(measured[0], run.t)
        error = compute_relative_l2(predicted[:, 0] - np.pi, measured[:, 0] - np.pi)
        print(f"{name}: relative error of the angle from equilibrium over the whole run {error:.3f}")


def run_measured_tables() -> None:
    for name, (table_name, options) in DISCOVERY_CASES.items():
        start_time = time.process_time()
        result = ratelaw.discover(REAL_DIRECTORY / table_name, search="builtin", **options)
        errors = ", ".join(f"{series.errors.rmse or np.nan:.3g}" for series in result.measurements.values())
        print(f"{name}: {time.process_time() - start_time:.0f} CPU seconds, integrated RMSE {errors}")
        for state, evidence in result.evidence.items():
            formula = sp.N(result.equations[state], 3)
            alternatives = "; ".join(str(sp.N(alternative, 3)) for alternative in evidence.rivals[:2])
            print(f"  {state}' = {formula}  [{evidence.mark}]  alternatives: {alternatives}", flush=True)


def run_hidden_states() -> None:
    """Fit three runs with one state unmeasured, and predict a fourth from its first rows."""
    judge = load_judge()
    chain = {"A": "-0.9*A", "B": "0.9*A - 0.35*B", "C": "0.35*B"}
    epidemic = {"S": "-0.6*S*I", "E": "0.6*S*I - 0.25*E", "I": "0.25*E - 0.14*I"}
    chain_initial_states = [[1, 0, 0], [2.5, 0, 0.3], [0.6, 0.4, 1], [1.8, 0.1, 0.5]]
    epidemic_initial_states = [[0.99, 0, 0.01], [0.7, 0, 0.05], [0.9, 0.01, 0.002], [0.8, 0.01, 0.03]]
    systems = {
        "B": judge.System("chain", chain, chain_initial_states, 12, 80, "proportional"),
        "E": judge.System("epidemic", epidemic, epidemic_initial_states, 80, 80, "proportional"),
    }
    for (hidden_state, system), seed in itertools.product(systems.items(), (0, 1)):
        table = judge.table(system, 0.01, seed).drop(columns=hidden_state)
        result = ratelaw.discover(table, search="builtin", holdout=["3"])
        max_error = max(series.errors.relative_l2 for series in result.holdout.measurements.values())
        print(
            f"{system.name}, seed {seed}: {max_error:.1%}",
            {name: sp.N(formula, 3) for name, formula in result.equations.items()},
        )


def run_dose_response() -> None:
    """A Hill curve with an exponent of 1.5 at ten doses, which no form with fewer constants can equal."""
    dose, marks = np.geomspace(0.01, 100, 10), Counter[str]()
    for seed in range(40):
        response = 8 + 90 * dose**1.5 / (1.2**1.5 + dose**1.5) + 3 * np.random.default_rng(seed).normal(size=10)
        marks[discover.distil(dose, response, search="builtin").law.mark] += 1
    print(dict(marks))


def run_null_data() -> None:
    marks = {"noise": Counter[str](), "random walk": Counter[str]()}
    for seed in range(12):
        row_count, column_count = (25, 100, 300, 60)[seed % 4], 1 + seed % 3
        draws = np.random.default_rng(seed).normal(size=(row_count, column_count))
        for kind, values in zip(marks, (draws, draws.cumsum(axis=0)), strict=True):
            result = discover.equations((np.arange(row_count), values + 10 * (seed % 2)), search="builtin")
            marks[kind].update(law.mark for law in result.laws.values())
    for kind, counts in marks.items():
        print(kind, dict(counts))


def run_noisy_lorenz() -> None:
    """Lorenz's system with 1,000 rows, and noise of 30% of each state's standard deviation."""
    system = next(system for system in load_judge().load(SUITES["attractors"]) if system.name == "Lorenz")
    for seed in range(10):
        run = evaluate_discovery("builtin", replace(system, points=1000), 0.3, seed)
        print(seed, run["exact"], run["marks"], f"{run['seconds']} s", flush=True)


def run_short_tables() -> None:
    systems = [replace(system, points=48 // len(system.starts)) for system in load_judge().load(SUITES["held-out"])]
    runs = [evaluate_discovery("builtin", system, 0.01, seed) for system in systems for seed in (0, 1)]
    print(f"{sum(all(run['exact']) for run in runs)} of {len(runs)} systems exact")
    print(
        "Equations by mark and exactness:",
        Counter(pair for run in runs for pair in zip(run["marks"], run["exact"], strict=True)),
    )


if __name__ == "__main__":
    cases = {
        "pendulum": run_pendulum,
        "measured": run_measured_tables,
        "hidden": run_hidden_states,
        "doses": run_dose_response,
        "chance": run_null_data,
        "lorenz": run_noisy_lorenz,
        "short": run_short_tables,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=list(cases))
    cases[parser.parse_args().case]()
