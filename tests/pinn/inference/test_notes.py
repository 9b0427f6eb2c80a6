"""What a fit says about its adequacy, its intervals and its noise is true."""

from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from scipy import signal

import ratelaw
from pipelines.cli import main
from tests.simulated import REAL_DIRECTORY, requires_real_data

FAULTS = Path(__file__).parents[2] / "faults"
DECAY = {"equations": {"x": "-k*x"}, "parameters": {"k": {"min": 0}}}
ROTATION = {"equations": {"x": "w"}, "parameters": {"w": {}}}
SHOOTING_PRIOR = {"prior": {"log_density": "-1e-9*b"}}  # flat, and only shooting takes it


def draw_noise(count):
    return np.random.default_rng(0).normal(size=count)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_wrapped_angle_fails_and_names_the_wrapping(tmp_path):
    files = [str(FAULTS / "wrapped-angle" / name) for name in ("data.csv", "model.toml")]
    outcome = CliRunner().invoke(main, ["fit", *files, "--out", str(tmp_path)])
    assert outcome.exit_code == 1 and "'theta' jumps by 6.283, like an angle that wraps" in outcome.output


@pytest.mark.parametrize("turn_count", [1.1, 8, 30])
def test_wrapped_degrees_fail_and_fit_once_unwrapped(turn_count):
    times = np.linspace(0, 1, 120)
    angles = (20 + 360 * turn_count * times + draw_noise(120)) % 360
    with pytest.raises(ratelaw.FailedFit, match="jumps by 360"):
        ratelaw.fit({"t": times, "x": angles}, ROTATION)
    result = ratelaw.fit({"t": times, "x": np.unwrap(angles, period=360)}, ROTATION)
    assert result.parameters["w"].value == pytest.approx(360 * turn_count, abs=1)


@pytest.mark.parametrize("cycle_count", [12, 31])
def test_fit_that_misses_a_sawtooth_is_poor(cycle_count):
    times = np.linspace(0, 1, 120)
    with pytest.raises(ratelaw.FailedFit, match="explains little"):
        ratelaw.fit({"t": times, "x": (cycle_count * times) % 1 + 0.01 * draw_noise(120)}, ROTATION)


@pytest.mark.parametrize(("autocorrelation", "expected"), [(0.0, "within-noise"), (0.5, "approximate")])
def test_constant_data_with_noise_are_not_poor(autocorrelation, expected):
    noise = signal.lfilter([1], [1, -autocorrelation], draw_noise(200))
    assert ratelaw.fit({"t": np.arange(200.0), "x": 100 + noise}, DECAY).adequacy == expected


@pytest.mark.parametrize("prior", [{}, SHOOTING_PRIOR], ids=["collocation", "shooting"])
def test_interval_that_ends_at_a_bound_says_so(prior):
    times = np.linspace(0, 8, 30)
    model = {"equations": {"x": "b - k*x"}, "parameters": {"k": {"min": 0}, "b": {"min": 0} | prior}}
    result = ratelaw.fit({"t": times, "x": 10 * np.exp(-0.5 * times) + 0.06 + 0.1 * draw_noise(30)}, model)
    assert result.parameters["b"].value > 0 == result.parameters["b"].interval[0]
    assert "The interval of b ends at the bound given as min" in " ".join(result.notes)


@requires_real_data
def test_finite_profile_is_not_reported_as_open():
    result = ratelaw.fit(REAL_DIRECTORY / "focus-c.csv", REAL_DIRECTORY / "models/focus-c.toml")
    low, high = result.parameters["beta"].interval
    assert 0.2 < low < 1.04 and 4.16 < high < 20
    assert "no estimate" not in " ".join(result.notes)


def test_profile_is_open_only_where_least_squares_leaves_it_open():
    times = np.array([0, 1, 2, 4, 8, 15, 30, 60, 100.0])
    model = {"equations": {"x": "-a/(b + t)*x"}, "parameters": {"a": {"min": 0}, "b": {"min": 0}}}
    for seed in range(3):
        table = {"t": times, "x": 90 / (1 + times / 3) + 2 * np.random.default_rng(seed).normal(size=9)}
        default, least_squares = (
            ratelaw.fit(table, model | sections) for sections in ({}, {"noise": {"all": "shared"}})
        )
        assert None not in least_squares.parameters["b"].interval and None not in default.parameters["b"].interval, seed


@pytest.mark.parametrize("prior", [{}, {"prior": {"log_density": "-1e-9*k"}}], ids=["collocation", "shooting"])
def test_standard_errors_follow_per_run_noise_scales(prior):
    times, sds = np.linspace(0, 4, 30), np.array([0.01, 0.01, 0.3])
    values = 5 * np.exp(-0.5 * times) + sds[:, None] * draw_noise(90).reshape(3, 30)
    table = {"run": np.repeat(list("ABC"), 30), "t": np.tile(times, 3), "x": values.ravel()}
    result = ratelaw.fit(table, DECAY | {"parameters": {"k": {"per_run": True} | prior}, "initial": {"x": 5}})
    expected = sds / np.linalg.norm(5 * times * np.exp(-0.5 * times))
    assert [result.parameters[f"k[{run}]"].std_error for run in "ABC"] == pytest.approx(expected, rel=0.45)


def test_summary_shows_the_noise_floor_and_the_report_the_adequacy(tmp_path):
    times = np.linspace(0, 8, 40)
    expected = 100 * np.exp(-0.5 * times)
    table = {"t": times, "x": expected + np.hypot(2, 0.1 * expected) * draw_noise(40)}
    result = ratelaw.fit(table, DECAY | {"noise": {"x": "combined"}}, out=tmp_path)
    assert f"floor {result.measurements['x'].noise['floor']:.2g}" in repr(result)
    answer = (tmp_path / "report.html").read_text(encoding="utf-8").split("<h2>Answer</h2>")[1].split("<h2>")[0]
    assert "within-noise" in answer
