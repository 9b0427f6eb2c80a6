"""What doses, priors and a steady start determine beside a varying parameter, and the test for runs that disagree."""

import numpy as np
import pandas as pd
import pytest

import pinn
import ratelaw

TIMES = np.linspace(0, 10, 40)


def draw_noise(sd, count=40):
    return np.random.default_rng(0).normal(0, sd, count)


def test_doses_determine_the_volume_beside_a_varying_clearance():
    def compute_exposure(time):
        return 0.3 * time + 0.02 * time**2

    doses = [np.exp(compute_exposure(at) - compute_exposure(TIMES)) * (at < TIMES) for at in (2, 5, 8)]
    table = {"t": TIMES, "c": 100 / 30 * sum(doses) + draw_noise(0.03)}
    model = {
        "equations": {"A": "-CL/V*A"},
        "parameters": {"CL": {"varying": True, "min": 0}, "V": {"min": 0}},
        "initial": {"A": 0},
        "doses": [{"state": "A", "at": [2, 5, 8], "amount": 100}],
        "observe": {"A/V": "c"},
    }
    volume = pinn.fit(table, model).constants["V"]
    assert not volume.confounded_with and 28 < volume.interval[0] < 30 < volume.interval[1] < 32


def test_curve_is_found_from_a_steady_start():
    # x' = 1 + 0.15 t - x / 2, from x = 2
    table = {"t": TIMES, "x": 1.4 + 0.3 * TIMES + 0.6 * np.exp(-0.5 * TIMES) + draw_noise(0.01)}
    model = {
        "equations": {"x": "s - g*x"},
        "parameters": {"s": {"form": "a + b*t", "min": 0}, "g": {"min": 0}},
        "initial": {"x": 1},
        "steady": {"start": True},
    }
    assert ratelaw.fit(table, model, search="builtin").parameters["g"].value == pytest.approx(0.5, rel=0.1)


def test_constant_rival_must_respect_a_prior():
    # A constant k fits only with c = 0.5, which the prior excludes.
    table = {"t": TIMES, "x": 1 + 4 * np.exp(-0.5 * TIMES) + draw_noise(0.005)}
    parameters = {"k": {"varying": True}, "c": {"prior": {"normal": [0, 0.02]}}}
    fit = pinn.fit(table, {"equations": {"x": "c - k*x"}, "parameters": parameters})
    assert fit.curves["k"].verdict != "constant" and abs(fit.constants["c"].value) < 0.1


def test_equal_runs_seldom_disagree_under_heavy_tailed_noise():
    times, rng = np.tile(TIMES[::3], 8), np.random.default_rng(0)
    model = {"equations": {"x": "-k*x"}, "parameters": {"k": {}}, "initial": {"x": 10}, "noise": {"x": "laplace"}}
    table, alarm_count = pd.DataFrame({"run": np.repeat(range(8), 14), "t": times}), 0
    for _ in range(8):
        fit = pinn.fit(table.assign(x=10 * np.exp(-0.3 * times) + rng.laplace(0, 0.1, len(times))), model)
        alarm_count += any("disagree" in note for note in fit.notes)
    assert alarm_count <= 2


def test_jump_determines_a_dose_beside_a_varying_rate():
    exposure = 0.2 * TIMES + 0.02 * TIMES**2
    table = {"t": TIMES, "x": np.exp(-exposure) * (5 + 3 * np.exp(1.5) * (TIMES > 5)) + draw_noise(0.02)}
    model = {"equations": {"x": "-k*x"}, "parameters": {"k": {"varying": True}, "D": {"min": 0}}}
    dose = pinn.fit(table, model | {"doses": [{"state": "x", "at": [5], "amount": "D"}]}).constants["D"]
    assert not dose.confounded_with and dose.value == pytest.approx(3, rel=0.03)
