"""Run schedules, and counters in the adaptive integrator against closed forms."""

import numpy as np
import pandas as pd

from dynamics.models.experiments import Signal
from dynamics.models.file import load_model
from dynamics.models.problem import Problem
from dynamics.models.schedule import build_schedule
from dynamics.shooting.adaptive import SensitivityIntegrator
from dynamics.table import read_table

TIMES = np.arange(11.0)
DECAY = {"equations": {"x": "-k*x", "y": "k*x"}, "initial": {"x": 1, "y": 0}, "observe": {"increase(y)": "n"}}


def build_integrator(model, **columns):
    table = read_table(pd.DataFrame({"t": TIMES, "n": 1.0, **columns}), min_time_count=1)
    return SensitivityIntegrator(Problem.from_table(load_model({"parameters": {"k": {}}, **model}), table), [], {})


def integrate(integrator, rate, grid=None):
    parameters = np.full((len(integrator.runs), 1), rate)
    return integrator.integrate(parameters, np.ones_like(parameters), 1e-10, grid)


def test_schedule_keeps_only_the_events_within_the_run():
    signal = Signal(np.array([0.0, 3.0, 20.0]), np.array([0.0, 1.0, 2.0]), held=True)
    doses = [(-1.0, 0), (0.0, 0), (2.0, 1), (2.0, 1), (10.0, 0)]
    schedule = build_schedule(0, 10, [signal], doses=doses, dose_count=2, resets=[[0, 4, 10], [4, 5]], breakpoints=[7])
    assert schedule.boundaries.tolist() == [0, 2, 3, 7, 10]
    assert schedule.dose_counts.tolist() == [[1, 0], [0, 2], [0, 0], [0, 0], [0, 0]]
    assert schedule.is_reset.tolist() == [[True, True], [False, True]]
    assert schedule.breakpoints.tolist() == [0, 2, 3, 4, 5, 7, 10]


def test_counter_and_its_sensitivity_match_the_increase_per_row():
    counter = integrate(build_integrator(DECAY), 0.7)[1:, 2]
    expected = -np.diff([np.exp(-0.7 * TIMES), -TIMES * np.exp(-0.7 * TIMES)])
    assert np.allclose(counter.T, expected, rtol=1e-6, atol=0)


def test_counters_reset_at_the_boundaries_of_their_series():
    model = {**DECAY, "observe": {"increase(y)": "n", "increase(2*y)": "m"}}
    paths = integrate(build_integrator(model, m=np.where(TIMES % 2, np.nan, 1.0)), 0.3)
    assert np.allclose(paths[1:, 2, 0], -np.diff(np.exp(-0.3 * TIMES)), rtol=1e-7)
    assert np.allclose(paths[2::2, 3, 0], -2 * np.diff(np.exp(-0.3 * TIMES[::2])), rtol=1e-7)


def test_counter_combines_with_doses_on_any_output_grid():
    integrator = build_integrator({**DECAY, "doses": [{"state": "x", "at": [2, 4.5], "amount": 3}]})
    times = np.array([0.25, 2.0, 2.5, 4.75, 5.0, 9.5])

    def compute_total(times):
        return -sum(size * np.expm1(-0.5 * (times - at).clip(0)) for at, size in [(0, 1), (2, 3), (4.5, 3)])

    counter = integrate(integrator, 0.5, integrator.build_grid([times]))[:, 2, 0]
    assert np.allclose(counter, compute_total(times) - compute_total(np.ceil(times) - 1), rtol=1e-7)


def test_counter_starts_from_zero_after_pre_equilibration():
    model = {
        "equations": {"x": "u - k*x"},
        "inputs": {"u": "u"},
        "initial": {"x": 0},
        "observe": {"increase(x + 3*t)": "n"},
        "steady": {"start": True, "inputs": {"u": 1}},
    }
    counter = integrate(build_integrator(model, u=0.0), 0.5)[:, 1, 0]
    assert np.allclose(counter, np.r_[0, 3 + np.diff(2 * np.exp(-0.5 * TIMES))], rtol=1e-7)


def test_counter_at_a_final_steady_state_is_its_rate_times_the_interval():
    model = {"equations": {"x": "k - x"}, "initial": {"x": 0}, "observe": {"increase(t*k + x)": "n"}}
    counter = integrate(build_integrator({**model, "steady": {"end": True}}), 0.5)[1:, 1]
    assert np.allclose(counter, [0.5, 1], rtol=1e-6)


def test_resets_do_not_restart_the_integration():
    counted, plain = build_integrator(DECAY), build_integrator({**DECAY, "observe": {"y": "n"}})
    integrate(counted, 0.3), integrate(plain, 0.3)
    assert counted.step_count < 2 * plain.step_count
