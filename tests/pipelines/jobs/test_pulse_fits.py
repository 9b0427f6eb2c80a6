"""Fits and forecasts of models with pulses, thresholds and guarded branches."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import erf

import pinn
import pipelines
from dynamics.formats.mathematics import format_operation
from dynamics.models.file import load_model
from pinn.solvers.collocation.support import has_narrow_moving_pulse

FAULTS = Path(__file__).parents[2] / "faults"
TIMES = np.linspace(0, 100, 41)


def fit_regression_case(name, **options):
    return pipelines.calibrate(FAULTS / name / "data.csv", FAULTS / name / "model.toml", search="builtin", **options)


def get_values(estimates):
    return {name: estimate.value for name, estimate in estimates.items()}


def compute_window_response(start_time, width, area, k=0.03):
    """Return x(TIMES) for x' = pulse - k x, where no row falls inside the rectangular pulse."""
    return (start_time < TIMES) * area / width * np.expm1(k * width) / k * np.exp(-k * (TIMES - start_time))


def compute_gaussian_response(centre, width, area, k=0.03):
    shifted = (TIMES - centre) / width - k * width / 2
    return area / 2 * np.exp(k * (centre - TIMES) + (k * width / 2) ** 2) * (1 + erf(shifted))


def test_daily_pulse_is_fitted_and_predicted():
    result = fit_regression_case("daily-pulse", holdout="20%")
    assert get_values(result.parameters) == pytest.approx({"a": 2, "k": 0.03}, rel=0.02)
    assert result.holdout.measurements["x"].errors.rmse < 0.07


def test_sliding_mode_is_simulated():
    result = fit_regression_case("sliding-mode")
    times = np.linspace(0, 12, 49)
    expected = np.minimum(4 * (1 - np.exp(-times / 2)), 2.5)
    assert result.simulate(times).bands["x"].value == pytest.approx(expected, abs=0.02)


CASES = {
    "recurring": (
        "a*step(sin(2*pi*t/25) - cos(pi/500))/0.05",
        sum(compute_window_response(6.225 + 25 * day, 0.05, 2) for day in range(4)),
    ),
    "Gaussian": ("a*exp(-((t - 41.3)/0.01)^2)/(0.01*sqrt(pi))", compute_gaussian_response(41.3, 0.01, 2)),
    "Gaussian of a state": ("a*exp(-((z - 41.3)/0.01)^2)/(0.01*sqrt(pi))", compute_gaussian_response(41.3, 0.01, 2)),
    "window on a state": ("100*a*step(z - 41.3)*step(41.31 - z)", compute_window_response(41.3, 0.01, 2)),
}


def build_model(source, **parameters):
    return {
        "equations": {"x": f"{source} - k*x", "z": 1},
        "parameters": {"a": {"guess": 1}, "k": {"guess": 0.05}, **parameters},
        "initial": {"x": 0, "z": 0},
    }


def build_table(values):
    return pd.DataFrame({"t": TIMES, "x": values + np.random.default_rng(0).normal(0, 0.002, len(TIMES))})


@pytest.mark.parametrize("name", CASES)
def test_collocation_fits_pulse_between_rows(name):
    source, values = CASES[name]
    fit = pinn.fit(build_table(values), build_model(source))
    assert fit.adequacy == "within-noise"
    assert get_values(fit.constants) == pytest.approx({"a": 2, "k": 0.03}, rel=0.005)


MOVING_CASES = {  # the pulse, dz/dt, the initial guess and true value of c, and the key in CASES
    "centre": ("2*exp(-((t - c)/0.01)^2)/(0.01*sqrt(pi))", 1, 40.5, 41.3, "Gaussian"),
    "start": ("200*step(t - c)*step(c + 0.01 - t)", 1, 40.5, 41.3, "window on a state"),
    "phase": ("40*step(sin(2*pi*(t - c + 1)/25) - cos(pi/500))", 1, 1.4, 1.0, "recurring"),
    "rate of z": ("200*step(z - 41.3)*step(41.31 - z)", "c", 1.01, 1.0, "window on a state"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MOVING_CASES)
def test_timing_of_narrow_pulse_is_fitted_by_default(name):
    source, rate, guess, expected, case = MOVING_CASES[name]
    model = build_model(source, c={"guess": guess})
    model["equations"]["z"] = rate
    del model["parameters"]["a"]
    result = pipelines.calibrate(build_table(CASES[case][1]), model, search="builtin")
    assert get_values(result.parameters) == pytest.approx({"c": expected, "k": 0.03}, rel=0.003)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("exp(-((t - c)/0.3)^2)", True),
        ("exp(-((x - 5)/0.01)^2)*c", True),
        ("exp(-((t - c)/20)^2)", False),
        ("exp(-(t - 50)^2)*c", False),
        ("exp(-((x + 40)/20)^2)*c", False),
        ("step(t - c)*exp(-k*(t - c))", False),
        ("1/(1 + exp(-100*(t - c)))", False),
        ("step(c - x) - sign(x) + min(x, 1)", False),
    ],
)
def test_only_narrow_moving_pulse_changes_solver(source, expected):
    assert has_narrow_moving_pulse(load_model(build_model(f"a*({source})", c={})), TIMES) == expected


@pytest.mark.parametrize("time_variable", ["t", pytest.param("z", marks=pytest.mark.slow)])
def test_collocation_ignores_undefined_inactive_branch(time_variable):
    piecewise = format_operation(
        "piecewise", [f"a*ln({time_variable} - 30)", format_operation("gt", [time_variable, "31"]), "0"]
    )
    model = {**build_model(piecewise), "equations": {"x": f"k + {piecewise}", "z": 1}}
    shifted_times = np.maximum(TIMES, 31) - 30
    fit = pinn.fit(
        build_table(0.03 * TIMES + 0.02 * (shifted_times * np.log(shifted_times) - shifted_times + 1)), model
    )
    assert fit.adequacy == "within-noise"
    assert get_values(fit.constants) == pytest.approx({"a": 0.02, "k": 0.03}, rel=0.005)
