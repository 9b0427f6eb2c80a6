"""A held-out run gets separate values of the `per_run` constants."""

import numpy as np
import pandas as pd
import pytest

import pipelines
import ratelaw

TIMES = np.linspace(0, 5, 40)


def build_table(solution, values):
    random = np.random.default_rng(0)
    runs = [
        pd.DataFrame({"run": name, "t": TIMES, "x": solution(value) + random.normal(0, 0.002, len(TIMES))})
        for name, value in values.items()
    ]
    return pd.concat(runs)


@pytest.mark.parametrize("noise", [{}, {"all": {"kind": "normal", "sd": 0.002}}], ids=["collocation", "shooting"])
def test_per_run_constant_is_refitted_after_one_fitted_run(noise):
    table = build_table(lambda k: 3 * np.exp(-k * TIMES), {"A": 0.4, "B": 0.9})
    model = {"equations": {"x": "-k*x"}, "parameters": {"k": {"per_run": True}}, "initial": {"x": 3}, "noise": noise}
    result = pipelines.calibrate(table, model, run="run", holdout="B")
    assert result.holdout.measurements["x"].errors.rmse < 0.01


@pytest.mark.parametrize("values", [{"A": 2, "B": 5}, {"A": 2, "B": 5, "C": 3}], ids=["one run", "two runs"])
def test_per_run_constant_is_refitted_before_a_steady_start(values):
    table = build_table(lambda source: 2 * (source + 1 - np.exp(-0.5 * TIMES)), values).assign(u=1.0)
    model = {
        "equations": {"x": "s + u - k*x"},
        "parameters": {"s": {"per_run": True, "guess": 1}, "k": {"min": 0, "guess": 1}},
        "inputs": {"u": "u"},
        "initial": {"x": 0},
        "steady": {"start": True, "inputs": {"u": 0}},
    }
    result = pipelines.calibrate(table, model, run="run", holdout="B")
    assert result.holdout.measurements["x"].errors.rmse < 0.01


@pytest.mark.parametrize("supply", [{"varying": True}, {"form": "a + b*t"}], ids=["varying", "form"])
def test_held_out_run_starts_at_the_steady_state_of_a_curve(supply):
    times, rng = np.linspace(0, 10, 30), np.random.default_rng(0)
    response = 1.4 + 0.3 * times + 0.6 * np.exp(-0.5 * times)  # to s = 1 + 0.15 t
    runs = [{"run": f"r{u}", "t": times, "u": u, "x": u * response + rng.normal(0, 0.01, 30)} for u in (1, 2, 3)]
    model = {"equations": {"x": "u*s - x/2"}, "inputs": {"u": {}}, "parameters": {"s": supply}, "initial": {"x": 1}}
    table = pd.concat(map(pd.DataFrame, runs))
    result = ratelaw.fit(table, model | {"steady": {"start": True}}, holdout="r3", search="builtin")
    assert result.holdout.measurements["x"].errors.rmse < 0.02
