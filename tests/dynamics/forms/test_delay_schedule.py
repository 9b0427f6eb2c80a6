"""Delay equations with doses and counters, against the method of steps."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from scipy.integrate import solve_ivp

from dynamics.forms.fixed_step import FixedStepIntegrator
from dynamics.models.file import load_model
from dynamics.models.problem import Problem
from dynamics.table import read_table

TIMES = np.arange(7.0)
LAG = 1.37
# Nonlinear in the delayed state, so that averaging its jump over a step would be of first order.
MODEL = {"equations": {"x": "-0.4*x - 0.1*delay(x, tau)^2", "y": "delay(x, tau)^2"}, "initial": {"x": 1, "y": 0}}


def solve_by_steps(times, jumps, lag=LAG, history=1.0, infusion=(0.0, 0.0, 0.0)):
    """Return (times, [x, y]) for `MODEL`. `jumps` maps a time to a function of x; `infusion` is (start, end, rate)."""
    sources = np.array([0.0, *jumps, *infusion[:2]])
    edges = np.unique(np.r_[(sources[:, None] + lag * np.arange(8)).ravel(), TIMES[-1]].clip(max=TIMES[-1]))
    segments, state = [], np.array([1.0, 0.0])

    def evaluate(time, lookup_time):
        if lookup_time < 0:
            return np.array([history, 0.0])
        return segments[max(np.searchsorted(edges, lookup_time) - 1, 0)](time)

    for left, right in pairwise(edges):
        state[0] = jumps[left](state[0]) if left in jumps else state[0]
        inflow = infusion[2] if infusion[0] <= left < infusion[1] else 0.0

        def compute_derivatives(time, state, left=left, right=right, inflow=inflow):
            past = evaluate(time - lag, np.clip(time, left + 1e-9, right - 1e-9) - lag)[0]
            return [inflow - 0.4 * state[0] - 0.1 * past**2, past**2]

        solution = solve_ivp(
            compute_derivatives, (left, right), state, "DOP853", dense_output=True, rtol=1e-11, atol=1e-12
        )
        segments.append(solution.sol)
        state = solution.y[:, -1].copy()
    return np.array([evaluate(time, time) for time in times])


def integrate(sections, halvings, lag=LAG, times=None, **columns):
    """Return the paths, shaped (times, states, [value, derivative by the lag])."""
    model = load_model({**MODEL, "parameters": {"tau": {}}, **sections})
    model = replace(model, form=replace(model.form, step=0.5, halvings=halvings))
    table = read_table(pd.DataFrame({"t": TIMES, "x": 1.0, **columns}), min_time_count=1)
    integrator = build_integrator(model, table)
    grid = None if times is None else integrator.build_grid([times])
    return integrator.integrate(np.array([[lag]]), np.ones((1, 1)), 0.0, grid)


def build_integrator(model, table):
    problem = Problem.from_table(model, table)
    return FixedStepIntegrator(problem, [series.formula for series in problem.series], {})


def add(amount):
    return lambda x: x + amount


DOSES = {
    "at": ({"doses": [{"state": "x", "at": [0.6, 3], "amount": 2}]}, {}, {"jumps": {0.6: add(2), 3: add(2)}}),
    "at the start": ({"doses": [{"state": "x", "at": 0, "amount": 2}]}, {}, {"jumps": {0: add(2)}}),
    "column": (
        {"doses": [{"state": "x", "column": "given"}]},
        {"given": [0, 1.5, 0, 0, 3, 0, 0]},
        {"jumps": {1: add(1.5), 4: add(3)}},
    ),
    "value": ({"doses": [{"state": "x", "at": 2.2, "value": 3}]}, {}, {"jumps": {2.2: lambda _: 3}}),
    "infusion": (
        {"doses": [{"state": "x", "at": 0.7, "amount": 3, "duration": 1.5}]},
        {},
        {"jumps": {}, "infusion": (0.7, 2.2, 2.0)},
    ),
    "history": (
        {"doses": [{"state": "x", "at": 2.2, "amount": 1}], "history": {"x": 2}},
        {},
        {"jumps": {2.2: add(1)}, "history": 2.0},
    ),
}


@pytest.mark.parametrize("name", DOSES)
def test_delay_with_doses_converges_at_second_order(name):
    sections, columns, reference = DOSES[name]
    expected = solve_by_steps(TIMES, **reference)
    for halvings in (2, 6, 10):
        assert np.abs(integrate(sections, halvings, **columns)[:, :, 0] - expected).max() < 0.4 / 4**halvings


@pytest.mark.parametrize("lag", [LAG, 1.5])  # the second puts the delayed jumps on fixed nodes
def test_derivative_by_lag_includes_the_moving_jump(lag):
    sections, _, reference = DOSES["at"]
    later, earlier = (solve_by_steps(TIMES, lag=lag + change, **reference) for change in (1e-4, -1e-4))
    assert np.allclose(integrate(sections, 9, lag)[:, :, 1], (later - earlier) / 2e-4, atol=0.005)


def test_lag_shorter_than_a_step_tends_to_no_delay():
    sections = {"equations": {"x": "-delay(x, tau)", "y": 0}, "doses": [{"state": "x", "at": 2, "amount": 1}]}
    expected = np.exp(-TIMES) + np.exp(2 - TIMES) * (TIMES > 2)
    assert np.allclose(integrate(sections, 5, lag=1e-6)[:, 0, 0], expected, atol=2e-5)


def test_counter_resets_at_its_boundaries_on_any_output_grid():
    sections, _, reference = DOSES["at"]
    sections = {**sections, "observe": {"increase(y)": "n"}, "noise": {"all": "negative-binomial"}}
    counts = [1, 1, np.nan, 1, 1, 1, 1]
    times, previous_boundaries = np.array([0.5, 1, 2, 3, 3.25, 6]), [0, 0, 1, 1, 3, 5]
    expected = solve_by_steps(times, **reference) - solve_by_steps(previous_boundaries, **reference)
    assert np.allclose(integrate(sections, 6, times=times, n=counts)[:, 2, 0], expected[:, 1], atol=1e-4)
    assert np.allclose(integrate(sections, 6, n=counts)[[1, 3, 6], 2, 0], expected[[1, 3, 5], 1], atol=1e-4)
