"""Tables that no first-order equation fits with white residuals."""

import numpy as np
import pandas as pd
import pytest
import sympy as sp
import torch
from scipy.integrate import odeint

import discover
import ratelaw
from discover.trajectories.guide import compute_sensitivities
from tests.simulated import REAL_DIRECTORY, requires_real_data

x, x_dot = sp.symbols("x x_dot")


def simulate_runs(right_hand_side, initial_states, times, names, noise):
    trajectories = [
        odeint(lambda state, _: right_hand_side(*state), initial_state, times, rtol=1e-10, atol=1e-12)
        for initial_state in initial_states
    ]
    frames = [
        pd.DataFrame(trajectory, columns=names).assign(t=times, run=run) for run, trajectory in enumerate(trajectories)
    ]
    table = pd.concat(frames, ignore_index=True)
    table[names] += noise * table[names].std().to_numpy() * np.random.default_rng(0).normal(size=table[names].shape)
    return table


@pytest.mark.slow
def test_logistic_law_is_recovered_under_autocorrelated_noise():
    t = np.linspace(0, 12, 80)
    truth = 5 / (1 + 49 * np.exp(-0.8 * t))
    result = discover.equations({"t": t, "x": truth + 0.06 * np.sin(1.9 * t) + 0.03 * np.cos(4.3 * t)})
    law = result.laws["x"]
    assert law.mark == "approximate" and "% of their variation" in law.reason
    assert dict(law.formula.as_coefficients_dict()) == pytest.approx({x: 0.8, x**2: -0.16}, rel=0.05)
    assert all(
        constant.interval[0] < expected < constant.interval[1]
        for constant, expected in zip(law.constants.values(), (0.8, -0.16), strict=True)
    )


@requires_real_data
@pytest.mark.slow
def test_paramecium_matches_published_fit():
    result = ratelaw.discover(REAL_DIRECTORY / "paramecium.csv", where={"run": "Pc"}, states=["Pc"], search="builtin")
    rate, quadratic_coefficient = (constant.value for constant in result.evidence["Pc"].constants.values())
    assert (rate, -rate / quadratic_coefficient, result.measurements["Pc"].errors.rmse) == pytest.approx(
        (0.959, 202, 10.4), rel=0.01
    )


@pytest.mark.slow
def test_second_order_equation_is_recovered_from_position_only(tmp_path):
    table = simulate_runs(
        lambda x, v: [v, -4 * x - 0.3 * v], [[1, 0], [0, 3]], np.linspace(0, 8, 90), ["x", "v"], 0.005
    )
    truth = {"equations": {"x''": "-4*x - 0.3*x'"}}
    ratelaw.discover(table.drop(columns="v"), search="builtin", holdout="20%", truth=truth, out=tmp_path)
    result = ratelaw.load(tmp_path)
    assert result.truth["x'"].formula_error < 0.01
    assert "x' is as it was fitted" in " ".join(result.simulate(start={"x": 2}).notes)
    assert result.equations["x"] == x_dot and result.evidence["x'"].mark == "supported"
    assert dict(result.equations["x'"].as_coefficients_dict()) == pytest.approx({x: -4, x_dot: -0.3}, rel=0.01)
    assert result.holdout.measurements["x"].errors.relative_l2 < 0.03
    velocity = result.simulate(table.t[:90]).bands["x'"].value
    assert velocity == pytest.approx(table.v[:90], abs=0.04)


def test_coulomb_friction_integrates_through_sticking():
    t = np.linspace(0, 7, 70)
    speeds = [np.sign(v) * np.maximum((abs(v) + 2.5) * np.exp(-0.2 * t) - 2.5, 0) for v in (4, -3)]
    noise = 0.005 * np.random.default_rng(0).normal(size=(2, 70))
    result = ratelaw.discover([{"t": t, "x": speed} for speed in speeds + noise], search="builtin")
    assert dict(result.equations["x"].as_coefficients_dict()) == pytest.approx({x: -0.2, sp.sign(x): -0.5}, rel=0.02)
    assert result.measurements["x"].errors.rmse < 0.01
    assert abs(result.simulate(until="+3").bands["x"].value[-1]) < 1e-4
    exec(result.export("python"), exported := {})
    assert np.ravel(exported["simulate"](t)) == pytest.approx(speeds[0], abs=0.01)


@pytest.mark.slow
def test_simple_time_dependent_equation_is_preferred_to_second_order():
    t, rng = np.linspace(0, 5, 60), np.random.default_rng(0)
    runs = [{"t": t, "x": start * np.exp(-0.1 * t**2) + 0.005 * rng.normal(size=60)} for start in (1, 3)]
    (formula,) = discover.equations(runs).equations.values()
    assert dict(formula.as_coefficients_dict()) == pytest.approx({sp.Symbol("t") * x: -0.2}, rel=0.01)


def test_draining_tank_integrates_through_zero_level():
    t = np.linspace(0, 6, 90)
    level = np.maximum(2 - 0.4 * t, 0) ** 2 + 0.01 * np.random.default_rng(0).normal(size=90)
    result = ratelaw.discover({"t": t, "x": level}, search="builtin")
    assert result.measurements["x"].errors.rmse < 0.015


@pytest.mark.slow
def test_unexplained_result_falls_back_to_network(tmp_path):
    def evaluate_production_rate(x):
        return [1.0 + 0.9 * np.tanh(3 * (x - 1)) - 0.8 * np.tanh(3 * (x - 4))]

    table = simulate_runs(
        lambda x: np.subtract(evaluate_production_rate(x), 0.1 * x),
        [[0], [2], [12]],
        np.linspace(0, 6, 80),
        ["x"],
        0.001,
    )
    linear_grammar = discover.Grammar(families=("polynomial",), degree=1, time="never")
    ratelaw.discover(table, grammar=linear_grammar, search="builtin", holdout="1", out=tmp_path)
    result = ratelaw.load(tmp_path)
    assert result.evidence["x"].mark == "unexplained" and "network" in result.evidence["x"].reason
    assert result.holdout.measurements["x"].errors.relative_l2 < 0.02
    forecast = result.simulate(table.t[:80])
    assert forecast.bands["x"].value == pytest.approx(table.x[:80], abs=0.1)
    assert list(forecast.bands) == ["x"] and "follows the network" in forecast.notes[0]
    states = np.linspace(0, 8, 9)[:, None]
    assert result.to_torch()(0.0, torch.tensor(states)).detach().numpy() == pytest.approx(
        result.network("slopes")(states)
    )


def test_guide_detects_dependencies():
    def evaluate_derivatives(states):
        a, b, c = states.T
        return np.column_stack([a * b + c, np.sin(c), a + b])

    sensitivities = compute_sensitivities(evaluate_derivatives, np.random.default_rng(0).uniform(1, 3, (200, 3)))
    assert (sensitivities > 0.01).tolist() == [[1, 1, 1], [0, 0, 1], [1, 1, 0]]
