"""`simulate` and held-out predictions, against closed forms."""

import io
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import sympy as sp
from numpy.testing import assert_allclose

import pipelines
from dynamics.errors import InputError
from dynamics.expressions import parse_formula
from dynamics.results.system import System, SystemRun
from dynamics.simulation import Changes, simulate_system

TIMES = np.linspace(0, 12, 25)
DECAY = {"equations": {"x": "-k*x"}, "parameters": {"k": {}}}


def test_bands_match_the_closed_form_of_a_line():
    a, x = sp.symbols("a x")
    covariance = np.array([[0.01, -0.01, 0.0], [-0.01, 0.04, 0.03], [0.0, 0.03, 0.03]])  # of a, x(0) and x(0) + a
    run = SystemRun("1", 0.0, 1.0, np.array([-2.0, 1.0, -1.0]), covariance)
    system = System(slopes={"x": a}, observed={}, constants=("a",), courses=(run,))
    (band,) = simulate_system(system, run, TIMES, [x]).bands
    assert_allclose(band.value, 1 - 2 * TIMES, atol=1e-8)
    assert_allclose(band.high - band.value, 1.959964 * np.sqrt(0.04 - 0.02 * TIMES + 0.01 * TIMES**2), rtol=1e-5)


def test_counter_gives_increase_between_times():
    x, count = sp.symbols("x count")
    run = SystemRun("1", 0.0, 1.0, np.array([1.0, 0.0, np.exp(-1), 0.1]), np.zeros((4, 4)))
    system = System(slopes={"x": -x, "count": x}, observed={}, constants=(), counters=("count",), courses=(run,))
    (band,) = simulate_system(system, run, TIMES, [count]).bands
    assert_allclose(band.value, np.r_[np.nan, -np.diff(np.exp(-TIMES))], atol=1e-8)


def test_band_of_decaying_state_is_positive_and_log_symmetric():
    t = np.linspace(0, 2, 15)
    result = pipelines.calibrate({"t": t, "x": np.exp(-t) + np.random.default_rng(1).normal(0, 0.03, 15)}, DECAY)
    band = result.simulate([2, 10, 20]).bands["x"]
    assert_allclose(band.low * band.high, band.value**2)
    assert (band.low < np.exp([-2, -10, -20])).all() and (band.high > np.exp([-2, -10, -20])).all()


def test_sinusoidal_formula_is_extrapolated(fit_output):
    result = pipelines.load(fit_output[0])
    forecast = result.simulate(since=1.5, until=3)
    t, band = forecast.times, forecast.bands["A"]
    expected = np.exp(-2 * t + 0.8 / 9 * (np.cos(9 * t + 0.5) - np.cos(0.5)))
    assert (band.low < expected).all() and (expected < band.high).all() and (band.high < 1.25 * expected).all()
    assert not forecast.extrapolated.any()


def test_free_curve_reproduces_fitted_bands_and_flags_extrapolation(free_curve_fit):
    result, fit = free_curve_fit
    simulation = result.simulate(np.r_[fit.table.times, 2.0])
    uncorrected = simulate_system(*result.select_run(), simulation.times, sp.symbols("A B")).bands
    for simulated, band in zip(uncorrected, fit.states.values(), strict=True):
        assert_allclose(simulated.value[:-1], band.value, atol=1e-5)
        assert_allclose((simulated.high - simulated.value)[:-1], band.high - band.value, rtol=0.1)
    assert list(np.flatnonzero(simulation.to_frame()["extrapolated"])) == [len(fit.table.times)]
    assert "k1 has no formula" in simulation.notes[0]
    assert simulation.bands["k1"].low[-1] < 2 + 0.8 * np.sin(18.5) < simulation.bands["k1"].high[-1]
    assert not result.simulate(until=2, parameters={"k1": 2}).extrapolated.any()


PUMP = pd.DataFrame({"t": [2, 5], "Pump (mL/min)": [4.0, 0.0]})


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, (1, 3, 1.5)),
        ({"run": "b"}, (2, 1, 0.5)),
        ({"start": {"np": 7}}, (1, 3, 7)),
        ({"parameters": {"Dose": 10}}, (1, 10, 5)),
        ({"parameters": {"λ": 0.9}}, (1, 3, 1.5, 0.9)),
        ({"inputs": PUMP}, (4, 3, 1.5)),
        ({"doses": [("np", 6, 0.5), ("np", 0, 1)]}, (1, 0.5, 2.5)),
    ],
)
def test_changed_states_inputs_and_doses_match_closed_form(infusion_case, changes, expected):
    bands = infusion_case.result.simulate(TIMES, **changes).bands
    assert_allclose(bands["np"].value, infusion_case.truth(TIMES, *expected), atol=1e-5)
    assert_allclose(bands["np/V"].value, bands["np"].value / 4)


def test_changes_begin_at_the_first_time(infusion_case):
    late = infusion_case.result.simulate([9, 10], parameters={"λ": 0, "half": 4}, doses=[("np", 9, 1)]).bands
    before = infusion_case.truth(np.array(9.0), 1, 3, 1.5)
    assert_allclose(late["np"].value, [before, before + 1], atol=1e-5)
    assert_allclose(late["np/V"].value, late["np"].value / 8)
    assert "rate keeps its last value" in infusion_case.result.simulate(until=9).notes[0]


def test_command_forecasts_discovery_by_date(run_cli, discover_output, tmp_path):
    out, _, name = discover_output
    options = ["--run", "<b>", "--since", "2024-03-11", "--until", "+10", "--start", f"{name}=4"]
    outcome = run_cli("simulate", out, *options, "--plot", tmp_path / "forecast.svg")
    table = pd.read_csv(io.StringIO(outcome.stdout))
    assert list(table["date"].iloc[[0, -1]]) == ["2024-03-11", "2024-04-04"]
    assert_allclose(table[f"'{name}"], 2 / (1 - 0.5 * np.exp(-0.3 * (table["t"] - 10))), rtol=0.01)
    assert "leaves the range" in outcome.stderr
    assert b"<svg" in (tmp_path / "forecast.svg").read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--start a=1", "no state 'a'. Did you mean 'A'?"),
        ("--start A=much", "'much' is not a finite number"),
        ("--set k2", "like x=1.5"),
        ("--set k2=9**9**9", "too large"),
        ("--dose A=1", "like G=100@12"),
        ("--until -1", "give a later --until"),
        ("--since -1", "give a start"),
        ("--step 1e-9", "at most 1,000,000 times"),
        ("--run 2", "no fitted run '2'"),
        ("--out {}/curves.csv", "would replace"),
    ],
)
def test_invalid_option_is_rejected(run_cli, fit_output, options, message):
    outcome = run_cli("simulate", fit_output[0], *options.format(fit_output[0]).split())
    assert (outcome.exit_code, outcome.stdout) == (2, "")
    assert message in outcome.stderr


def test_failed_fit_is_not_simulated(infusion_case):
    with pytest.raises(InputError, match="This fit failed"):
        replace(infusion_case.result, status="failed").simulate()


@pytest.mark.parametrize(("rule", "row_count"), [("25%", 8), (0.25, 8), ("after=4", 16), ("b", 17), (["b", "25%"], 21)])
def test_held_out_rows_are_excluded_and_predicted(infusion_case, rule, row_count):
    result = pipelines.calibrate(infusion_case.data, infusion_case.model, holdout=rule)
    assert (len(result.holdout.times), len(result.data.times)) == (row_count, 34 - row_count)
    assert result.holdout.measurements["np/V"].errors.relative_l2 < 1e-5


def test_held_out_run_estimates_hidden_initial_state_and_exposes_misspecification():
    t = np.linspace(0, 6, 40)
    runs = [{"t": t, "x": np.cos(w * t + phase)} for w, phase in ((2, 0), (2, 2), (3, 1))]
    model = {"equations": {"x''": "-k*x"}, "parameters": {"k": {}}}
    correct, misspecified = (pipelines.calibrate([runs[0], other], model, holdout="2") for other in runs[1:])
    assert len(correct.holdout.times) == 36
    assert correct.to_frame("errors").query("rows == 'held out'")["relative_l2"].item() < 1e-4
    assert misspecified.holdout.measurements["x"].errors.relative_l2 > 0.5


@pytest.mark.parametrize(("rule", "message"), [("c", "Cannot hold out"), ("a,b", "too few"), ("after=9", "nothing")])
def test_invalid_holdout_is_rejected(infusion_case, rule, message):
    with pytest.raises(InputError, match=message):
        pipelines.calibrate(infusion_case.data, infusion_case.model, holdout=rule)


def build_scalar_system(right_hand_side, start):
    run = SystemRun("1", 0.0, 100.0, np.array([start, start]), np.zeros((2, 2)))
    return System(slopes={"x": parse_formula(right_hand_side, "x")}, observed={}, constants=(), courses=(run,)), run


@pytest.mark.parametrize(
    ("pulse", "area"), [("step(t - 50)*step(50.01 - t)", 0.01), ("exp(-(t - 50)^2/0.09)", 0.3 * np.sqrt(np.pi))]
)
def test_short_pulse_is_integrated(pulse, area):
    (band,) = simulate_system(
        *build_scalar_system(pulse, 1.0), np.array([0.0, 1e5]), [sp.Symbol("x")], Changes({"x": 1.0})
    ).bands
    assert band.value[-1] == pytest.approx(1 + area)


def test_right_hand_side_may_have_pole_at_zero():
    (band,) = simulate_system(*build_scalar_system("0.5/x", 1.0), TIMES, [sp.Symbol("x")]).bands
    assert_allclose(band.value, np.sqrt(1 + TIMES), rtol=1e-7)


def test_dates_of_any_century_are_saved(tmp_path):
    dates = [f"1665-06-{day:02} 06:00" for day in range(1, 9)]
    pipelines.calibrate({"date": dates, "x": 0.8 ** np.arange(8)}, DECAY, out=tmp_path)
    assert str(pipelines.load(tmp_path).simulate(until="+0.5").to_frame().iloc[0, 0]).startswith("1665-06-01")


def test_calendar_year_in_exponential_does_not_overflow():
    t = np.linspace(1980, 2020, 30)
    model = {"equations": {"x": "a/(1 + exp(-0.5*(t - t0)))"}, "parameters": {"a": {}, "t0": 2000}}
    result = pipelines.calibrate({"t": t, "x": 6 * np.logaddexp(0, 0.5 * (t - 2000))}, model)
    assert result.simulate([2030]).bands["x"].value[0] == pytest.approx(90, rel=1e-4)
