"""The undetected drift of a parameter that was found constant."""

import numpy as np
import pytest
import sympy as sp

from dynamics.results.system import System, SystemRun
from dynamics.simulation import simulate_system

K, X = sp.symbols("k x")
DRIFT = 0.01


def simulate_half_widths(output, times):
    run = SystemRun("1", 0.0, 10.0, np.array([0.5, 1.0, 6.0]), np.diag([1e-6, 0, 0]))
    system = System(slopes={"x": K}, observed={}, constants=("k",), courses=(run,), drifts={"k": DRIFT})
    (band,) = simulate_system(system, run, np.array(times), [output]).bands
    return band.high - band.value


@pytest.mark.parametrize("output", [K, K * X], ids=str)
def test_band_is_continuous_at_the_end_of_the_data(output):
    half_widths = simulate_half_widths(output, [10, 10 + 1e-6])
    assert half_widths[0] == pytest.approx(half_widths[1], rel=1e-4)


def test_drift_of_the_parameter_grows_from_the_middle_of_the_data():
    expected = 1.96 * np.hypot(1e-3, DRIFT * np.array([0, 0, 1, 3]))
    assert simulate_half_widths(K, [0, 5, 10, 20]) == pytest.approx(expected, rel=1e-3)


def test_state_accumulates_the_drift_only_beyond_the_data():
    expected = 1.96 * np.array([0, 9e-3, np.hypot(10e-3, 20 * DRIFT)])
    assert simulate_half_widths(X, [0, 9, 20]) == pytest.approx(expected, rel=1e-2)
