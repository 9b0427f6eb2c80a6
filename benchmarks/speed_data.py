"""Simulated tables of any size for the speed benchmark, with 1% noise and with their truth."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy.integrate import odeint

NOISE_LEVEL = 0.01  # relative to each state's standard deviation


@dataclass
class Problem:
    table: pd.DataFrame
    model: dict = field(default_factory=dict)
    truth: dict = field(default_factory=dict)  # constants, states and curves at the rows, or right-hand sides as text


def build_noisy_table(times, states, names, seed=0):
    noise = NOISE_LEVEL * states.std(axis=0) * np.random.default_rng(seed).normal(size=states.shape)
    return pd.DataFrame({"t": times, **dict(zip(names, (states + noise).T, strict=True))})


def solve_ode(evaluate_derivatives, initial_state, times):
    return odeint(evaluate_derivatives, initial_state, times, rtol=1e-10, atol=1e-12, mxstep=100_000)


def simulate_lorenz(row_count, amplitude):
    """ρ(t) = 28 + amplitude · sin(0.3 t), sampled every 0.02."""

    def evaluate_derivatives(state, t):
        x, y, z = state
        return 10 * (y - x), x * (28 + amplitude * np.sin(0.3 * t) - z) - y, x * y - 8 / 3 * z

    times = 0.02 * np.arange(row_count)
    states = solve_ode(evaluate_derivatives, [-8, 7, 27], times)
    table = build_noisy_table(times, states, "xyz")
    if not amplitude:
        return Problem(table, truth={"x": "10*(y - x)", "y": "28*x - x*z - y", "z": "x*y - 8/3*z"})
    model = {
        "equations": {"x": "sigma*(y - x)", "y": "x*(rho - z) - y", "z": "x*y - beta*z"},
        "parameters": {"sigma": {}, "beta": {}, "rho": {"varying": True}},
    }
    curves = dict(zip("xyz", states.T, strict=True)) | {"rho": 28 + amplitude * np.sin(0.3 * times)}
    return Problem(table, model, {"sigma": 10, "beta": 8 / 3, **curves})


def simulate_lorenz_96(state_count, row_count=2000):
    names, times = [f"x{index + 1}" for index in range(state_count)], 0.02 * np.arange(row_count)
    initial_state = 8 + np.random.default_rng(1).normal(size=state_count)
    states = solve_ode(lambda x, _: (np.roll(x, -1) - np.roll(x, 2)) * np.roll(x, 1) - x + 8, initial_state, times)
    truth = {
        name: f"({names[(i + 1) % state_count]} - {names[i - 2]})*{names[i - 1]} - {name} + 8"
        for i, name in enumerate(names)
    }
    return Problem(build_noisy_table(times, states, names), truth=truth)


def simulate_chain(row_count, k2=0.6, amplitude=0.5, initial_amount=1.0, seed=0):
    """A → B → C, with k1(t) = 1.3 + amplitude · sin(2.5 t)."""

    def evaluate_derivatives(state, t):
        flux = (1.3 + amplitude * np.sin(2.5 * t)) * state[0]
        return -flux, flux - k2 * state[1], k2 * state[1]

    times = np.linspace(0, 3, row_count)
    states = solve_ode(evaluate_derivatives, [initial_amount, 0, 0], times)
    model = {
        "equations": {"A": "-k1*A", "B": "k1*A - k2*B", "C": "k2*B"},
        "parameters": {"k1": {"varying": bool(amplitude)}, "k2": {}},
    }
    truth = {"k1": 1.3 + amplitude * np.sin(2.5 * times) if amplitude else 1.3, "k2": k2}
    return Problem(
        build_noisy_table(times, states, "ABC", seed), model, truth | dict(zip("ABC", states.T, strict=True))
    )


def simulate_chain_runs(run_count, amplitude=0.0, run_column="run"):
    """k1 is shared, and each run of 30 rows has a different k2 and initial amount."""
    run_parameters = np.random.default_rng(2).uniform([0.3, 0.5], [1.0, 2.0], (run_count, 2))
    runs = [
        simulate_chain(30, k2, amplitude, initial_amount, seed)
        for seed, (k2, initial_amount) in enumerate(run_parameters)
    ]
    table = pd.concat(run.table.assign(**{run_column: f"r{index}"}) for index, run in enumerate(runs))
    model = runs[0].model
    model["parameters"]["k2"] = {"per_run": run_column == "run"}
    return Problem(table, model, {"k1": 1.3} | {f"k2[r{index}]": k2 for index, k2 in enumerate(run_parameters[:, 0])})


def simulate_long_chain(state_count, row_count=500):
    """A linear chain of `state_count` states, with 1.5 times as many forward and backward constants, and two curves."""
    rng = np.random.default_rng(3)
    names, times = [f"x{index + 1}" for index in range(state_count)], np.linspace(0, 10, row_count)
    forward, backward = rng.uniform(0.5, 1.5, state_count), rng.uniform(0.2, 0.6, state_count - 1)
    backward[state_count // 2 + 2 :] = 0
    curves = {2: lambda t: 1 + 0.4 * np.sin(1.5 * t), state_count - 3: lambda t: 0.6 + 0.08 * t}

    def evaluate_derivatives(x, t):
        rates = forward.copy()
        rates[list(curves)] = [curve(t) for curve in curves.values()]
        flux = rates * x - np.r_[backward * x[1:], 0]
        return np.r_[0, flux[:-1]] - flux

    states = solve_ode(evaluate_derivatives, rng.uniform(0.2, 2, state_count), times)
    fluxes = [
        f"f{i}*{x}" + (f" - b{i}*{names[i + 1]}" if i < state_count // 2 + 2 else "") for i, x in enumerate(names)
    ]
    truth = {f"f{i}": curves[i](times) if i in curves else rate for i, rate in enumerate(forward)}
    truth |= {f"b{i}": rate for i, rate in enumerate(backward) if rate}
    model = {
        "equations": {x: f"{fluxes[i - 1] if i else 0} - ({fluxes[i]})" for i, x in enumerate(names)},
        "parameters": {name: {"varying": np.ndim(value) > 0} for name, value in truth.items()},
    }
    return Problem(build_noisy_table(times, states, names), model, truth | dict(zip(names, states.T, strict=True)))


def simulate_saturation(row_count):
    rng = np.random.default_rng(4)
    a, b = rng.uniform(0.1, 5, (2, row_count))
    y = 3 * a / (1.2 + a) - 0.4 * b
    table = pd.DataFrame({"a": a, "b": b, "y": y + NOISE_LEVEL * y.std() * rng.normal(size=row_count)})
    return Problem(table, truth={"y": "3*a/(1.2 + a) - 0.4*b"})
