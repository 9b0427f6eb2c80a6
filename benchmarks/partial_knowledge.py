"""Open terms and daily counts, over several seeds. Needs ../shared.

python benchmarks/partial_knowledge.py [CASE...]
"""

import sys
import time

import numpy as np
import pandas as pd
import sympy as sp
from scipy.integrate import solve_ivp
from varying_cases import SHARED_DIRECTORY

import pinn
import pipelines

import judge  # isort: skip

SYSTEMS = {system.name: system for system in judge.load(SHARED_DIRECTORY / "suites" / "kinetics.json")}


def solve_ode(evaluate_derivatives, initial_state, times):
    return solve_ivp(evaluate_derivatives, times[[0, -1]], initial_state, "LSODA", times, rtol=1e-11, atol=1e-14).y


def discover_term(data, model, name, truth=None):
    """Return a line with the formula found for the open term `name`, and whether it equals `truth`, if given."""
    start_time = time.process_time()
    result = pipelines.identify(data, model=model, search="builtin")
    formula, marks = result.parameters[name].formula, {evidence.mark for evidence in result.evidence.values()}
    line = f"{sp.N(formula, 5)}  {'/'.join(marks)}  {time.process_time() - start_time:.0f} s"
    if truth is None:
        return line
    symbols = sorted(formula.free_symbols | truth.free_symbols, key=str)
    maxima = [data[str(symbol)].max() for symbol in symbols]
    points = np.random.default_rng(0).uniform(0.05, 1.25, (256, len(symbols))) * maxima
    return f"exact {judge.compare(formula, truth, symbols, points).exact}  {line}"


def run_absorption():
    times, (g, b) = np.linspace(0, 50, 20), sp.symbols("G B")
    states = solve_ode(lambda _, y: [-0.72 * y[0], 0.72 * y[0] - 0.15 * y[1], 0.15 * y[1]], [0.1, 0, 0], times)
    model = {"equations": {"G": "-0.72*G", "B": "unknown(G, B)", "U": "0.15*B"}, "initial": {"G": 0.1, "B": 0, "U": 0}}
    yield discover_term(
        pd.DataFrame({"t": times, **dict(zip("GBU", states, strict=True))}), model, "unknown_B", 0.72 * g - 0.15 * b
    )


def run_chemostat():
    equations, (s, x) = {"X": "flux - 0.25*X", "S": "0.25*(10 - S) - flux/Y"}, sp.symbols("S X")
    model = {"equations": equations, "terms": {"flux": "unknown(S, X)"}, "parameters": {"Y": {}}}
    for seed in range(3):
        yield discover_term(judge.table(SYSTEMS["monod-chemostat"], 0.01, seed), model, "flux", 0.8 * s * x / (2.0 + s))


def run_tanks():
    times, runs = np.linspace(0, 20, 200), []
    for run, initial_state in enumerate(SYSTEMS["draining-tanks"].starts):
        inflow, states = np.where((np.arange(200) // 33 + run) % 2, 0.6, 0.1), [initial_state]
        for row, u in enumerate(inflow[:-1]):

            def evaluate_derivatives(_, h, u=u):
                return u - 0.45 * h[0] ** 0.5, 0.45 * h[0] ** 0.5 - 0.35 * h[1] ** 0.5

            states.append(solve_ode(evaluate_derivatives, states[-1], times[row : row + 2])[:, -1])
        runs.append(pd.DataFrame(states, columns=["h1", "h2"]).assign(run=run, t=times, u=inflow))
    model = {
        "equations": {"h1": "u - flux", "h2": "flux - c*sqrt(h2)"},
        "terms": {"flux": "unknown(h1, h2)"},
        "parameters": {"c": {}},
        "inputs": {"u": {"column": "u"}},
    }
    for seed in range(3):
        data = pd.concat(runs)
        data[["h1", "h2"]] += (
            0.01 * data[["h1", "h2"]].std().to_numpy() * np.random.default_rng(seed).normal(size=(600, 2))
        )
        yield discover_term(data, model, "flux", 0.45 * sp.sqrt(sp.Symbol("h1")))


def run_pendulum():
    data = (
        pd.read_csv(SHARED_DIRECTORY / "real" / "pendulum.csv")
        .query("segment.str.startswith('id')")
        .drop(columns="dtheta")
    )
    yield discover_term(data, {"equations": {"theta''": "unknown(theta, theta')"}}, "unknown_theta'")


def run_outbreak():
    def evaluate_beta(t):
        return 0.12 + 0.2 / (1 + np.exp(0.25 * (t - 35)))

    days = np.arange(121.0)
    states = solve_ode(
        lambda t, y: evaluate_beta(t) * y[0] * y[1] / 1e6 * np.array([-1, 1]) - [0, y[1] / 7], [999_900, 100], days
    )
    mean = -np.diff(states[0]) * np.resize([0.7, 0.9, 1.05, 1.15, 1.2, 1.1, 0.9], 120)
    model = {
        "equations": {"S": "-beta*S*I/N", "I": "beta*S*I/N - I/7"},
        "parameters": {"N": 1e6, "beta": {"varying": True, "min": 0}},
        "initial": {"t": 0, "S": "N - I"},
        "observe": {"increase(-S)": "cases"},
        "noise": {"all": "negative-binomial"},
    }
    truth, is_covered, half_widths, failure_count = evaluate_beta(days[1:]), [], [], 0
    for seed in range(20):
        cases = np.random.default_rng(seed).negative_binomial(20, 20 / (20 + mean))
        fit = pinn.fit(pd.DataFrame({"t": days[1:], "cases": cases}), model)
        band = fit.curves["beta"].band
        failure_count += fit.status != "converged"
        is_covered.append((band.low <= truth) & (truth <= band.high))
        half_widths.append((band.high - band.low) / 2 / truth)
    yield (
        f"20 seeds: covered {np.mean(is_covered):.1%}, median half-width {np.median(half_widths):.1%}, "
        f"failed {failure_count}"
    )


if __name__ == "__main__":
    cases = {
        "absorption": run_absorption,
        "chemostat": run_chemostat,
        "tanks": run_tanks,
        "pendulum": run_pendulum,
        "outbreak": run_outbreak,
    }
    for name, run_case in cases.items():
        if name in (sys.argv[1:] or cases):
            for line in run_case():
                print(f"{name:12}{line}", flush=True)
