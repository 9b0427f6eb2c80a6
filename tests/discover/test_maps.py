"""Messages of `discover` on discrete-time maps."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sympy as sp

import discover
import ratelaw
from discover.systems.maps import describe_map
from dynamics.models.problem import Problem, open_model
from dynamics.table import read_table

LOGISTIC_MAP = Path(__file__).parents[1] / "faults" / "logistic-map" / "data.csv"


def build_problem(**columns):
    table = read_table({"t": np.arange(len(columns["x"])), **columns})
    return Problem.from_table(open_model(table, None), table)


def iterate_map(step, state, count):
    states = [state]
    for _ in range(count):
        states.append(step(*states[-1]))
    return np.array(states).T


def test_discover_reports_logistic_map():
    law = discover.equations(LOGISTIC_MAP, search="builtin").laws["x"]
    assert law.mark == "unexplained"
    assert "Each row follows from the last, as in a map" in law.reason
    assert 'ratelaw distil DATA --target "x_next" --input "x"' in law.reason


@pytest.mark.slow
def test_advice_gives_formula_of_logistic_map():
    data = pd.read_csv(LOGISTIC_MAP)
    result = ratelaw.distil(data.assign(x_next=data.x.shift(-1)), "x_next", inputs=["x"], search="builtin")
    coefficients = sp.Poly(result.equations["x_next"], sp.Symbol("x")).all_coeffs()
    assert list(map(float, coefficients)) == pytest.approx([-3.9, 3.9, 0], abs=1e-4)


def test_noisy_ricker_map_is_detected():
    (x,) = iterate_map(lambda x: [x * np.exp(2.9 * (1 - x))], [0.3], 80)
    assert "as in a map" in describe_map(build_problem(x=x * np.random.default_rng(0).lognormal(0, 0.02, 81)), 0)


def test_henon_map_is_detected_from_one_or_both_states():
    x, y = iterate_map(lambda x, y: [1 - 1.4 * x**2 + y, 0.3 * x], [0.1, 0.1], 300)
    assert '--target "y_next" --input "x" --input "y"' in describe_map(build_problem(x=x, y=y), 1)
    assert '--input "x" --input "x_previous"' in describe_map(build_problem(x=x), 0)


@pytest.mark.parametrize("row_count", [16, 30, 300])
def test_noise_and_random_walks_are_not_maps(row_count):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        for x in (rng.normal(size=row_count), rng.poisson(1, row_count), rng.normal(size=row_count).cumsum()):
            assert describe_map(build_problem(x=x), 0) is None
