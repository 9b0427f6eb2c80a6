"""`fit --solver`, and the fallback to the other solver."""

from pathlib import Path

import numpy as np
import pytest

import pinn
import ratelaw
from pinn.solvers.shooting import stages
from tests.simulated import REAL_DIRECTORY, requires_real_data

FAULTS = Path(__file__).parents[2] / "faults"
TIMES = np.linspace(0, 8, 30)
TABLE = {"t": TIMES, "x": 5 * np.exp(-0.5 * TIMES) + np.random.default_rng(0).normal(0, 0.05, 30)}
DECAY = {"equations": {"x": "-k*x"}, "parameters": {"k": {"min": 0}}}


def test_solvers_agree_and_are_recorded(tmp_path):
    collocation_result = ratelaw.fit(TABLE, DECAY)
    ratelaw.fit(TABLE, DECAY, solver="shooting", out=tmp_path)
    shooting_result = ratelaw.load(tmp_path)
    assert (collocation_result.solver, shooting_result.solver) == ("collocation", "shooting")
    assert shooting_result.parameters["k"].value == pytest.approx(collocation_result.parameters["k"].value, rel=1e-4)
    assert shooting_result.aic == pytest.approx(collocation_result.aic, abs=0.01)


def test_networks_interpolate_a_shooting_solution_across_a_dose():
    exposure = 0.5 * TIMES + 0.04 * TIMES**2
    expected = np.exp(-exposure) * (5 + 2 * np.exp(1.86) * (TIMES > 3))
    model = DECAY | {"parameters": {"k": {"varying": True}}, "doses": [{"state": "x", "at": [3], "amount": 2}]}
    table = {"t": TIMES, "x": expected + np.random.default_rng(0).normal(0, 0.005, 30)}
    fit = pinn.fit(table, model, solver="shooting")
    assert fit.curves["k"].network.at(TIMES)[:, 0] == pytest.approx(fit.curves["k"].band.value, rel=1e-5)
    assert fit.runs[0].network.at(TIMES)[:, 0] == pytest.approx(fit.states["x"].value, rel=1e-5)
    assert np.diff(fit.runs[0].network.at([3, 3 + 1e-6])[:, 0]) == pytest.approx(2, rel=1e-4)


@pytest.mark.parametrize(
    ("solver", "parameter", "message"),
    [
        ("collocation", {"prior": {"log_density": "-k"}}, "collocation cannot take a prior"),
        ("newton", {}, "solver must be one of auto, collocation, shooting"),
    ],
)
def test_unsupported_solver_is_rejected(solver, parameter, message):
    with pytest.raises(ratelaw.InputError, match=message):
        ratelaw.fit(TABLE, DECAY | {"parameters": {"k": parameter}}, solver=solver)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        pytest.param("robertson", {"k1": 0.04, "k2": 3e7, "k3": 1e4}, marks=pytest.mark.slow),
        ("hidden-chain", {"k": 1.85e16}),
        ("end-points", {"a": 1.04e9, "n": 1.57}),
    ],
)
def test_default_fit_recovers_constants_that_collocation_misses(name, expected):
    result = ratelaw.fit(FAULTS / name / "data.csv", FAULTS / name / "model.toml")
    assert {key: result.parameters[key].value for key in expected} == pytest.approx(expected, rel=0.01)


@requires_real_data
@pytest.mark.slow
def test_arrhenius_prefactor_near_1e18_is_found():
    files = REAL_DIRECTORY / "antigen-stability.csv", REAL_DIRECTORY / "models/antigen-stability.toml"
    parameters = ratelaw.fit(*files, where={"validA": 0}, time="time").parameters
    actual = [np.log(parameters["A"].value), *(parameters[name].value for name in ("Ea", "n", "c0"))]
    assert actual == pytest.approx([42.4, 99_500, 8.47, 98.06], rel=0.01)


def test_next_best_start_is_taken_if_the_best_cannot_be_refined(monkeypatch):
    # k = 2 - sqrt(0.5) fits exactly. The upper bound holds the other optimum short of 2 + sqrt(0.5).
    model = {"equations": {"x": "-(k - 2)^2*x"}, "parameters": {"k": {"min": 0.5, "max": 2.7}}}
    refine, failed = stages.try_refit, []

    def reject_first_optimum(solution, *arguments):
        if solution.parameters[0] < 2 and not failed:
            failed.append(solution)
            return None
        return refine(solution, *arguments)

    monkeypatch.setattr(stages, "try_refit", reject_first_optimum)
    fit = pinn.fit(TABLE, model, solver="shooting")
    assert failed and fit.is_usable and fit.constants["k"].value == pytest.approx(2 - 0.5**0.5, rel=0.01)


@pytest.mark.parametrize("onset", [7.1, 9.2])
def test_onset_of_a_decaying_input_is_found_without_a_guess(onset):
    times = np.linspace(0, 12, 60)
    elapsed = np.maximum(times - onset, 0)
    values = 2 * (np.exp(-0.4 * elapsed) - np.exp(-elapsed)) / 0.6 + np.random.default_rng(1).normal(0, 0.01, 60)
    model = {"equations": {"x": "a*step(t - c)*exp(c - t) - k*x"}, "initial": {"x": 0}}
    result = ratelaw.fit({"t": times, "x": values}, model | {"parameters": {"a": {}, "c": {}, "k": {}}})
    assert result.parameters["c"].value == pytest.approx(onset, abs=0.02)
