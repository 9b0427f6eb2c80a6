"""With increase(...), a count covers the interval since its own column's previous measurement."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ratelaw
from dynamics.errors import InputError
from dynamics.models.file import load_model
from dynamics.models.problem import Problem
from dynamics.models.reporting import list_reporting_notes
from dynamics.table import read_table
from pinn.estimation.problem import EstimationProblem
from pinn.solvers.collocation.continuation import Continuation
from pinn.solvers.collocation.initialization import build_initial_iterate, choose_initial_parameters
from pinn.solvers.collocation.periodic_start import start_at_frequency
from pinn.solvers.collocation.problem import compile_problem

FAULTS = Path(__file__).parents[2] / "faults"
NAN = np.nan
DAYS = np.arange(43.0)
DECAY = {"equations": {"x": "-k*x"}, "parameters": {"k": {"min": 0}}, "initial": {"t": 0}}
WEEKDAY_FACTORS = np.resize([0.7, 0.9, 1.05, 1.15, 1.2, 1.1, 0.9], len(DAYS))


def build_problem(table_side, **columns):
    model = load_model(DECAY | {"observe": {"increase(-x)": table_side}})
    return Problem.from_table(model, read_table(pd.DataFrame(columns)))


def get_notes(problem):
    return " ".join(list_reporting_notes(problem.model, problem.table, problem.series))


def simulate_losses(initial_value):
    """The loss from x' = -0.05 x: counted weekly in one column, and doubled as a total every third day in another."""
    cumulative_loss = initial_value * (1 - np.exp(-0.05 * DAYS))
    weekly = np.full(len(DAYS), NAN)
    weekly[7::7] = np.diff(cumulative_loss[::7])
    return pd.DataFrame({"t": DAYS, "weekly": weekly, "total": np.where(DAYS % 3 == 2, 5 + 2 * cumulative_loss, NAN)})


TWO_COUNTS = DECAY | {"observe": {"increase(-x)": "weekly", "2*increase(-x)": "increase(total)"}}


def test_weekly_counts_among_daily_rows_give_reporting_fraction():
    result = ratelaw.fit(FAULTS / "weekly-counts/data.csv", FAULTS / "weekly-counts/model.toml")
    assert result.parameters["rho"].value == pytest.approx(0.1, rel=0.05)
    assert_allclose(np.diff(result.simulate().times), 7)


def test_replicate_counts_are_all_used():
    model, table = load_model(FAULTS / "replicate-counts/model.toml"), read_table(FAULTS / "replicate-counts/data.csv")
    assert np.isfinite(Problem.from_table(model, table).data).sum() == 140


def test_replicate_counts_give_poisson_estimate():
    counts = np.random.default_rng(0).poisson(12, 30)
    model = {"equations": {"C": "rate"}, "parameters": {"rate": {}}, "initial": {"t": 0, "C": 0}}
    model |= {"observe": {"increase(C)": "n"}, "noise": {"all": "poisson"}}
    rate = ratelaw.fit({"t": np.repeat(2 * DAYS[1:11], 3), "n": counts}, model).parameters["rate"]
    assert rate.value == pytest.approx(counts.mean() / 2, rel=1e-4)
    assert rate.std_error == pytest.approx(np.sqrt(counts.mean() / 30) / 2, rel=0.05)


def test_counters_reset_per_column_in_fit_and_holdout(tmp_path):
    data = pd.concat([simulate_losses(1000).assign(run="a"), simulate_losses(400).assign(run="b")])
    result = ratelaw.fit(data, TWO_COUNTS, holdout=["after=31", "b"], out=tmp_path / "result")
    assert result.parameters["k"].value == pytest.approx(0.05, rel=1e-5)
    for measurement in [*result.measurements.values(), *result.holdout.measurements.values()]:
        is_measured = np.isfinite(measurement.data)
        assert is_measured.sum() >= 4
        assert_allclose(measurement.predicted[is_measured], measurement.data[is_measured], rtol=1e-4)
    plotted = result.holdout.runs[0]
    assert_array_equal(plotted.times[np.isfinite(plotted.predicted["increase(-x)"].value)], [35, 42])


def test_increase_of_total_spans_blank_rows():
    (series,) = build_problem("increase(total)", t=DAYS[:6], total=[NAN, 10, 12, NAN, 17, 18]).series
    assert_array_equal(series.values, [NAN, NAN, 2, NAN, 5, 1])
    assert_array_equal(series.counting.is_boundary, [False, True, True, False, True, True])


def test_increase_of_total_pairs_replicates():
    (series,) = build_problem("increase(total)", t=[0, 0, 1, 1, 2, 2, 2], total=[0, 2, 5, NAN, 8, 9, 11]).series
    assert_array_equal(series.values, [NAN, NAN, 5, NAN, 3, 4, 6])


def test_increase_of_total_does_not_span_blank_rows_for_a_rate():
    model = load_model(DECAY | {"observe": {"k*x": "increase(total)"}})
    table = read_table({"t": DAYS[:5], "total": [10, 12, NAN, 17, 18]})
    assert_array_equal(Problem.from_table(model, table).series[0].values, [NAN, 2, NAN, NAN, 1])


def test_totals_with_different_blank_rows_are_rejected():
    with pytest.raises(InputError, match="different intervals, since a total is blank at time 2"):
        build_problem("increase(a) + increase(b)", t=DAYS[:4], a=[1, 2, NAN, 4], b=[1, 2, 3, 4])


def test_per_row_excludes_missing_count_from_next_interval():
    columns = {"t": DAYS[1:8], "new cases": [5, 5, NAN, 5, 5, 5, 5]}
    problem = build_problem("new cases", **columns)
    assert problem.series[0].counting.interval_lengths[3] == 2
    assert "follows a gap at t = 4" in get_notes(problem) and '"per_row(`new cases`)"' in get_notes(problem)
    problem = build_problem("per_row(`new cases`)", **columns)
    assert_array_equal(problem.series[0].counting.interval_lengths, 1)
    assert not get_notes(problem)


def test_first_count_long_after_start_needs_a_row_at_its_interval_start():
    problem = build_problem("n", t=[30, 31, 32, 33], n=[9, 5, 5, 5])
    assert_array_equal(problem.series[0].values, [NAN, 5, 5, 5])
    assert "first count of 'n' at t = 30 was left out" in get_notes(problem)
    problem = build_problem("n", t=[0, 30, 31, 32, 33], n=[0, 9, 5, 5, 5])
    assert_array_equal(problem.series[0].counting.interval_lengths, [NAN, 30, 1, 1, 1])


@pytest.mark.parametrize("evaluate", [False, True])
def test_shooting_reports_weekly_factor_only_if_fitted(evaluate):
    counts = np.random.default_rng(0).poisson(2000 * np.exp(-0.05 * DAYS) * WEEKDAY_FACTORS)
    model = {
        "equations": {"x": "-k*x"},
        "parameters": {"k": {"min": 0, "guess": 0.04, "prior": {"log_density": "-k"}}},  # only shooting takes it
        "initial": {"x": 2000},
        "noise": {"all": "poisson"},
    }
    result = ratelaw.fit({"t": DAYS, "x": counts}, model, evaluate=evaluate)
    assert ("weekly_sin1" in result.parameters) != evaluate
    assert any(f"{'no' if evaluate else 'a'} weekly factor was fitted" in note for note in result.notes)
    if not evaluate:
        assert result.parameters["k"].value == pytest.approx(0.05, rel=0.02)
        assert result.adequacy == "within-noise"


def test_weekly_periodicity_is_found_in_replicates():
    counts = np.random.default_rng(0).poisson(np.repeat(200 * WEEKDAY_FACTORS, 2))
    assert "within each week" in get_notes(build_problem("n", t=np.repeat(DAYS + 1, 2), n=counts))


def test_intervals_are_compared_per_run():
    runs = ["daily"] * 30 + ["weekly"] * 5
    assert not get_notes(build_problem("n", t=np.r_[DAYS[1:31], DAYS[7:36:7]], n=5, run=runs))
    notes = get_notes(build_problem("n", t=np.r_[DAYS[6:36], 7, 14, 21, 35, 42], n=5, run=runs))
    assert "follows a gap at t = 35," in notes and "first count of 'n' at t = 6 was left out" in notes


@pytest.mark.parametrize("frequency", [0.3, 2.0])  # the second would be resampled on a finer grid
def test_periodic_start_resets_counters_at_measured_rows(frequency):
    counts = -np.diff(1000 * np.exp(-0.05 * np.r_[0, DAYS[1:][DAYS[1:] % 7 != 6]]))
    frame = pd.DataFrame({"t": DAYS[1:], "n": NAN})
    frame.loc[frame.t % 7 != 6, "n"] = counts
    problem = compile_problem(EstimationProblem(build_problem("n", **frame)))
    continuation = Continuation()
    fitted = continuation.fit_from_data(build_initial_iterate(problem, *choose_initial_parameters(problem, None)))
    iterate = start_at_frequency(fitted, frequency, continuation)
    assert_allclose(iterate.predict()[problem.is_measured], counts, rtol=0.01)
