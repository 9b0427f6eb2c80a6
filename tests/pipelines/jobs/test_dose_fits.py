"""End-to-end fits of dose records, compared with the constants that generated them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pinn
import pipelines
from dynamics.errors import InputError

FAULTS = Path(__file__).parents[2] / "faults"
TIMES = np.arange(0, 20, 0.5)


@pytest.mark.parametrize(
    ("name", "clearance"),
    [
        ("addl-column-name", 3),
        ("addl-trough", 3),
        ("addl-dates", 72),
        ("occasions", 3),
        ("dv-formula", 3),
        ("infusion-duration-column", 3),
    ],
)
def test_fit_recovers_clearance_and_volume(name, clearance):
    parameters = pipelines.calibrate(FAULTS / name / "data.csv", FAULTS / name / "model.toml").parameters
    assert parameters["CL"].value == pytest.approx(clearance, rel=0.02)
    assert parameters["V"].value == pytest.approx(30, rel=0.06)


def test_two_analytes_in_one_column_are_rejected():
    with pytest.raises(InputError, match="several quantities, by DVID"):
        pipelines.calibrate(FAULTS / "dv-formula" / "two-analytes.csv", FAULTS / "dv-formula" / "model.toml")


def compute_amounts(times, factor, k=0.3):
    """Return the amount after infusions of factor*20 at the rate 5, which begin at times 0 and 10."""
    elapsed = np.subtract.outer(times, [0, 10]).clip(min=0)
    infused = elapsed.clip(max=4 * factor)
    return (5 / k * (1 - np.exp(-k * infused)) * np.exp(-k * (elapsed - infused))).sum(axis=1)


def build_samples():
    noise = np.random.default_rng(0).normal(0, 0.005, len(TIMES))
    return pd.DataFrame({"TIME": TIMES, "A": compute_amounts(TIMES, 0.6) + noise})


def build_model(factor, dose):
    return {
        "equations": {"A": "-k*A"},
        "parameters": {"k": {"min": 0}, "F": factor},
        "initial": {"t": 0, "A": 0},
        "doses": [{"state": "A", "factor": "F", **dose}],
    }


@pytest.mark.parametrize("factor", [pytest.param(0.6, marks=pytest.mark.slow), {"min": 0}], ids=["known", "fitted"])
def test_shooting_simulation_and_export_scale_infusion_duration(factor):
    data = pd.concat([pd.DataFrame({"TIME": [0, 10], "AMT": 20, "RATE": 5}), build_samples()]).sort_values("TIME")
    result = pipelines.calibrate(data, build_model(factor, {"column": "AMT"}), holdout="after=9")
    assert result.parameters["k"].value == pytest.approx(0.3, rel=0.01)
    assert_allclose(result.simulate(TIMES).bands["A"].value, compute_amounts(TIMES, 0.6), atol=0.03)
    changed = result.simulate(TIMES, parameters={"F": 3, "k": 0.3})
    assert_allclose(changed.bands["A"].value, compute_amounts(TIMES, 3), atol=1e-5)
    exported = {"__name__": "exported"}
    exec(result.export("python"), exported)
    assert_allclose(np.ravel(exported["simulate"](TIMES, F=0.8, k=0.3)), compute_amounts(TIMES, 0.8), atol=1e-4)


@pytest.mark.parametrize("factor", [0.6, pytest.param({"min": 0}, marks=pytest.mark.slow)], ids=["known", "fitted"])
def test_collocation_scales_infusion_duration(factor):
    fit = pinn.fit(build_samples(), build_model(factor, {"at": [0, 10], "amount": 20, "rate": 5}))
    assert fit.constants["k"].value == pytest.approx(0.3, rel=0.005)
    if "F" in fit.constants:
        assert fit.constants["F"].value == pytest.approx(0.6, rel=0.005)


@pytest.mark.parametrize("noise", [{}, {"all": {"kind": "normal", "sd": 0.001}}], ids=["collocation", "shooting"])
def test_fit_reads_both_sides_of_input_step(noise):
    times = np.sort(np.r_[np.arange(0, 10.5, 0.5), 3])
    current = (np.arange(len(times)) > np.argmax(times == 3)).astype(float)
    voltage = 2 * current + 1 - np.exp(-0.7 * (times - 3).clip(min=0))
    data = pd.DataFrame(
        {"t": times, "u": current, "y": voltage + np.random.default_rng(0).normal(0, 0.001, len(times))}
    )
    model = {"equations": {"x": "k*(u - x)"}, "parameters": {"k": {"min": 0}, "R": {}}, "initial": {"x": 0}}
    model |= {"inputs": {"u": {"between": "linear"}}, "observe": {"x + R*u": "y"}, "noise": noise}
    parameters = pipelines.calibrate(data, model).parameters
    assert_allclose([parameters["k"].value, parameters["R"].value], [0.7, 2], rtol=0.01)
