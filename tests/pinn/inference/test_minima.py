"""Models whose likelihood has several optima."""

import numpy as np
import pytest

import pinn
from pinn.estimation.refits import build_optimum, refit

TIMES = np.linspace(0, 3, 20)
DECAY = {"t": TIMES, "x": np.exp(-TIMES) + np.random.default_rng(0).normal(0, 0.02, len(TIMES))}


def test_log_likelihoods_of_minima_exclude_the_priors():
    model = {
        "equations": {"x": "-k^2*x"},
        "parameters": {"k": {"min": -3, "max": 3, "prior": {"normal": [2, 1]}}},
        "initial": {"x": 1},
        "noise": {"x": "normal"},
    }
    best, mirrored = pinn.fit(DECAY, model, solver="shooting").minima[:2]
    assert (best.constants["k"], mirrored.constants["k"]) == pytest.approx((1, -1), abs=0.05)
    assert mirrored.log_likelihood == pytest.approx(best.log_likelihood, abs=0.05)


def test_better_optimum_on_a_profile_is_adopted(monkeypatch):
    def build_model(maximum):
        """The data say little of k. Its prior has a mode near each multiple of 1.05, and the last is the highest."""
        parameter = {"min": 0.6, "max": maximum, "prior": {"log_density": "0.5*cos(6*k) + k"}}
        model = {"equations": {"x": "-(1 + k/1000)*x"}, "initial": {"x": 1}, "noise": {"x": "normal"}}
        return model | {"parameters": {"k": parameter}}

    local = pinn.fit(DECAY, build_model(1.4))

    def find_local_optimum(solver, problem, options):
        return [build_optimum(refit(local.solution, problem=problem))]

    monkeypatch.setattr("pinn.stages.run_multistart", find_local_optimum)
    fit = pinn.fit(DECAY, build_model(4.4), profile=True)
    assert fit.constants["k"].value == pytest.approx(4.24, abs=0.05)
    assert fit.minima[-1].constants["k"] == pytest.approx(1.1, abs=0.05)

    monkeypatch.setattr("pinn.stages._MAX_RESTART_COUNT", 0)
    notes = pinn.fit(DECAY, build_model(4.4), profile=True).notes
    assert any(note.startswith("A profile found a better fit") for note in notes)
