"""The check of a fitted trajectory by integration, against closed forms."""

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

from dynamics.expressions import parse_formula
from dynamics.results.record import with_run_doses
from dynamics.results.system import Dose, System, SystemRun, Tabulated
from dynamics.simulation.verification import Reference, verify_trajectory


def build_system(equations, **fields):
    names = [*equations, "k", "u"]
    formulas = {name: parse_formula(text, names) for name, text in equations.items()}
    return System(slopes=formulas, observed={}, constants=(), courses=(), **fields)


def build_run(checkpoints, states, **fields):
    return SystemRun("1", *checkpoints[[0, -1]], np.r_[states[0], states[-1]], np.empty((0, 0)), **fields)


def verify(system, run, times, checkpoints, states, may_restart=True, counter_resets=None):
    reference = Reference(checkpoints, states, np.abs(states).max(axis=0), 1e-4)
    options = {"counter_resets": counter_resets or {}, "tolerance": 1e-11, "may_restart": may_restart}
    return verify_trajectory(system, run, times, reference, **options)


def test_curve_and_linear_input_match_closed_form():
    grid, checkpoints, times = np.linspace(0, 5, 801), np.linspace(0, 5, 251), np.array([0, 0.31, 0.31, 5])
    system = build_system({"x": "k + u"}, curves={"k": Tabulated(grid, np.cos(grid), "smooth")})
    states = np.c_[np.sin(checkpoints) + checkpoints**2]
    run = build_run(checkpoints, states, inputs={"u": Tabulated(grid[[0, -1]], np.array([0, 10.0]), "linear")})
    result = verify(system, run, times, checkpoints, states)
    assert_allclose(result.states[:, 0], np.sin(times) + times**2, atol=1e-8)
    assert (result.restart_count, result.failure) == (0, "")


@pytest.mark.parametrize("is_merged", [False, True])
def test_samples_precede_doses_and_counter_resets(is_merged):
    checkpoints, times = np.arange(301.0), np.array([0, 1, 2, 100, 100.5, 150, 151, 300])

    def compute_expected(t):
        count = np.where(t <= 100, t, np.where(t <= 150, 3 * (t - 100), 3 * (t - 150)))
        return np.c_[1 + 2 * (t > 100), count]

    system, states = build_system({"x": "0", "count": "x"}), compute_expected(checkpoints)
    run = build_run(checkpoints, states, doses=(Dose("x", 0.0, sp.S.One), Dose("x", 100.0, sp.Integer(2))))
    system = with_run_doses(system, run) if is_merged else system
    result = verify(system, run, times, checkpoints, states, counter_resets={"count": np.array([100.0, 150.0])})
    assert_allclose(result.states, compute_expected(times), atol=1e-8)
    assert result.restart_count == 0


def test_chaotic_trajectory_is_restarted_only_if_allowed():
    def compute_derivatives(_, state):
        x, y, z = state
        return 10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z

    times = np.linspace(0, 30, 301)
    states = solve_ivp(compute_derivatives, (0, 30), [-8, 7, 27], "DOP853", times, rtol=1e-8, atol=1e-8).y.T
    system = build_system({"x": "10*(y - x)", "y": "x*(28 - z) - y", "z": "x*y - 8/3*z"})
    restarted, free = (verify(system, build_run(times, states), times, times, states, flag) for flag in (True, False))
    assert restarted.restart_count > 0 and np.abs(restarted.states - states).max() < 0.005
    assert free.restart_count == 0 and np.abs(free.states - states).max() > 1


@pytest.mark.parametrize("may_restart", [False, True])
def test_divergence_gives_nan_and_a_message(may_restart):
    times, states = np.array([0, 2.0, 4.0]), np.ones((3, 1))
    result = verify(build_system({"x": "x^2"}), build_run(times, states), times, times, states, may_restart)
    assert "blows up" in result.failure
    assert result.states[0] == 1 and np.isnan(result.states[1:]).all()
