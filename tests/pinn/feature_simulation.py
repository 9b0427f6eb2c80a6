"""Simulate the table of a `Scenario` with a fixed-step loop that shares no code with the solvers."""

import math

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.stats import norm

from tests.pinn.feature_scenarios import END_TIME, Z_DECAY_RATE, Z_GAIN, Scenario

STEP_COUNT = 800
STEP_SIZE = END_TIME / STEP_COUNT
SPACE_NODE_COUNT = 41  # on [0, 1]; D * STEP_SIZE / spacing**2 must stay below 0.5
RELATIVE_NOISE_SD = 0.015  # of a series' mean
NEGATIVE_BINOMIAL_SIZE = 200.0  # variance = mean + mean**2 / size


def compute_run_constants(scenario: Scenario) -> dict[str, np.ndarray]:
    """Return each constant's true value in each run, with shape (run_count,).

    Random effects are normal quantiles, so that the few runs have the population's median and about its sd.
    """
    run_count = scenario.run_count
    values = {name: np.full(run_count, value) for name, value in scenario.constants.items()}
    for name, sd in scenario.random_effect_sds.items():
        quantiles = norm.ppf((np.arange(run_count) + 0.5) / run_count)
        values[name] *= np.exp(sd * np.random.default_rng(0).permutation(quantiles))
    for name in scenario.per_run_names:
        values[name] *= np.geomspace(0.7, 1.4, run_count)
    return values


def compute_fractional_integral(derivatives: np.ndarray, order: float) -> np.ndarray:
    """Return the Riemann-Liouville integral at the last step, by the product trapezoid rule along axis 0."""
    count = len(derivatives) - 1
    lags, power = np.arange(count - 1, 0, -1), order + 1
    first_weight = (count - 1) ** power - (count - power) * count**order
    weights = np.r_[first_weight, (lags + 1) ** power - 2 * lags**power + (lags - 1) ** power, 1.0]
    return STEP_SIZE**order / math.gamma(order + 2) * np.tensordot(weights, derivatives, axes=1)


class Integrator:
    """Heun's method for all runs at once. A state array has shape (3, run_count, node_count)."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.run_constants = {name: values[:, None] for name, values in compute_run_constants(scenario).items()}
        self.nodes = np.linspace(0, 1, SPACE_NODE_COUNT if "D" in scenario.constants else 1)

    def evaluate_parameter(self, name: str, time: float) -> np.ndarray:
        if name in self.scenario.curves:
            return np.full((self.scenario.run_count, 1), self.scenario.curves[name](time))
        return self.run_constants[name]

    def compute_flux(self, x: np.ndarray) -> np.ndarray:
        return self.scenario.open_flux(x) if self.scenario.open_flux else self.run_constants["k"] * x

    def compute_initial_states(self) -> np.ndarray:
        states = np.empty((3, self.scenario.run_count, len(self.nodes)))
        states[0], states[1], states[2] = 5.0, 1.0, 500.0
        if "D" in self.scenario.constants:
            states[0] += 4 * np.cos(np.pi * self.nodes)
        if self.scenario.steady_input is not None:
            inflow = self.scenario.steady_input * self.evaluate_parameter("supply", 0.0)
            for run in range(self.scenario.run_count):
                states[0, run] = brentq(lambda x, run=run: (self.compute_flux(x) - inflow)[run, 0], 0, 100)
            states[1] = inflow / self.evaluate_parameter("m", 0.0)
            states[2] = Z_GAIN * inflow / Z_DECAY_RATE
        return states

    def compute_derivatives(self, time: float, states: np.ndarray, delayed_x: np.ndarray | None) -> np.ndarray:
        x, y, z = states
        outflow = self.evaluate_parameter("m", time) * y
        x_derivative = self.evaluate_parameter("supply", time) - self.compute_flux(x)
        if "D" in self.scenario.constants:
            reflected = np.concatenate([x[:, 1:2], x, x[:, -2:-1]], axis=1)  # no flux through the ends
            x_derivative += self.run_constants["D"] * np.diff(reflected, 2) / self.nodes[1] ** 2
        arrival = self.compute_flux(x if delayed_x is None else delayed_x)
        return np.array([x_derivative, arrival - outflow, Z_GAIN * outflow - Z_DECAY_RATE * z])

    def apply_doses(self, time: float, states: np.ndarray) -> np.ndarray:
        states = states.copy()
        if time in self.scenario.reset_times:
            states[0] *= self.run_constants["boost"]
        states[0] += self.scenario.dose_amounts.get(time, 0.0)
        return states

    def integrate(self, rng: np.random.Generator) -> np.ndarray:
        """Return the states just before any dose, with shape (STEP_COUNT + 1, 3, run_count, node_count)."""
        constants = self.scenario.constants
        lag_steps = round(constants.get("tau", 0.0) / STEP_SIZE)
        before_doses, after_doses = [self.compute_initial_states()], []
        y_derivatives = np.empty((STEP_COUNT + 1, *before_doses[0][1].shape))
        for step in range(STEP_COUNT):
            time = round(step * STEP_SIZE, 9)
            states = self.apply_doses(time, before_doses[step])
            after_doses.append(states)
            first_delayed_x = last_delayed_x = None
            if lag_steps:  # before the start, x has its initial value
                first_delayed_x = after_doses[max(step - lag_steps, 0)][0]
                last_delayed_x = before_doses[max(step + 1 - lag_steps, 0)][0]
            increment = np.zeros_like(states)
            if "sigma" in constants:
                increment[1] = constants["sigma"] * rng.normal(0, math.sqrt(STEP_SIZE), states[1].shape)
            first_derivatives = self.compute_derivatives(time, states, first_delayed_x)
            predicted = states + STEP_SIZE * first_derivatives + increment
            if "alpha" in constants:
                y_derivatives[step : step + 2] = first_derivatives[1]
                predicted[1] = self.compute_fractional_state(before_doses[0][1], y_derivatives[: step + 2])
            last_derivatives = self.compute_derivatives(time + STEP_SIZE, predicted, last_delayed_x)
            corrected = states + STEP_SIZE * (first_derivatives + last_derivatives) / 2 + increment
            if "alpha" in constants:
                y_derivatives[step + 1] = last_derivatives[1]
                corrected[1] = self.compute_fractional_state(before_doses[0][1], y_derivatives[: step + 2])
            before_doses.append(corrected)
        return np.array(before_doses)

    def compute_fractional_state(self, initial_value: np.ndarray, derivatives: np.ndarray) -> np.ndarray:
        return initial_value + compute_fractional_integral(derivatives, self.scenario.constants["alpha"])


def simulate_table(scenario: Scenario, seed: int = 0) -> tuple[pd.DataFrame, dict[str, float]]:
    """Return the table, sorted by run, time and position, and the sd of each state's normal measurement noise."""
    rng = np.random.default_rng(seed)
    integrator = Integrator(scenario)
    steps = np.linspace(0, STEP_COUNT, scenario.time_count).astype(int)
    node_indices = np.linspace(0, len(integrator.nodes) - 1, scenario.position_count).astype(int)
    expected = integrator.integrate(rng)[steps][..., node_indices].transpose(1, 2, 0, 3)  # state, run, time, position
    if scenario.measures_increase:
        expected[2] = np.diff(expected[2], axis=1, prepend=np.nan)

    run_names = [f"s{run}" for run in range(scenario.run_count)]
    levels = [run_names, np.round(steps * STEP_SIZE, 9), integrator.nodes[node_indices]]
    table = pd.MultiIndex.from_product(levels, names=["subject", "t", "position"]).to_frame(index=False)
    noise_sds = {}
    for state, means in zip("xyz", expected.reshape(3, -1), strict=True):
        if scenario.noise_kinds[state] == "laplace":
            values = rng.laplace(means, scenario.constants["laplace_scale"])
        elif scenario.noise_kinds[state] == "negative-binomial":
            probabilities = NEGATIVE_BINOMIAL_SIZE / (NEGATIVE_BINOMIAL_SIZE + np.nan_to_num(means))
            values = np.where(np.isnan(means), np.nan, rng.negative_binomial(NEGATIVE_BINOMIAL_SIZE, probabilities))
        else:
            noise_sds[state] = RELATIVE_NOISE_SD * float(np.nanmean(means))
            values = means + rng.normal(0, noise_sds[state], len(means))
        table[f"{state}_measured"] = values

    if scenario.steady_input is not None:
        table["feed"] = 1.0
    if scenario.dose_amounts:
        table["AMT"] = table["t"].map(scenario.dose_amounts)
    if scenario.position_count == 1:
        del table["position"]
    if scenario.run_count == 1:
        del table["subject"]
    return table, noise_sds
