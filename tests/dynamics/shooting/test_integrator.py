"""The compiled integrator, against closed forms and differences."""

import numpy as np
import pandas as pd
import pytest
import sympy as sp

from dynamics.errors import InputError
from dynamics.expressions import compile_array_function, differentiate, parse_formula
from dynamics.formats.mathematics import format_operation
from dynamics.models.file import load_model
from dynamics.models.problem import Problem
from dynamics.observation.noise_model import NoiseModel
from dynamics.shooting.adaptive import SensitivityIntegrator
from dynamics.table import read_table

TIMES = np.linspace(0, 10, 21)


def integrate_model(model, values, table=None, tolerance=1e-10):
    """Return the paths, shaped (rows, states, 1 + parameters), with the parameters in the order of `values`."""
    frame = pd.DataFrame({"t": TIMES, "x": 1.0}) if table is None else table
    model = load_model({"parameters": {name: {} for name in values}, **model})
    integrator = SensitivityIntegrator(Problem.from_table(model, read_table(frame, min_time_count=1)), [], {})
    given = np.array([[float(values[name]) for name in integrator.names]] * len(integrator.runs))
    return integrator.integrate(given, np.ones_like(given), tolerance)


def test_stiff_chain_matches_closed_form_sensitivities():
    paths = integrate_model(
        {"equations": {"g": "-a*g", "x": "a*g - b*x"}, "initial": {"g": 1, "x": 0}}, {"a": 1e5, "b": 0.3}
    )
    a, b, t = sp.symbols("a b t")
    exact = a / (a - b) * (sp.exp(-b * t) - sp.exp(-a * t))
    expected = sp.lambdify([a, b, t], [exact, exact.diff(a), exact.diff(b)])(1e5, 0.3, TIMES)
    assert np.allclose(paths[:, 1].T, expected, rtol=1e-6, atol=1e-13)


def test_error_decreases_with_tolerance():
    model = {"equations": {"x''": "-w^2*x"}, "initial": {"x": 1, "x'": 0}}
    errors = [
        np.abs(integrate_model(model, {"w": 2}, tolerance=tolerance)[:, 0, 0] - np.cos(2 * TIMES)).max()
        for tolerance in (1e-5, 1e-9)
    ]
    assert errors[1] < 1e-6 and errors[1] < errors[0] / 300


def test_sensitivity_to_fitted_switch_time():
    paths = integrate_model({"equations": {"x": "step(t - lag) - x"}, "initial": {"x": 0}}, {"lag": 3.2})
    decay = np.exp(3.2 - TIMES) * (TIMES > 3.2)
    assert np.allclose(paths[:, 0].T, [(TIMES > 3.2) - decay, -decay], atol=1e-7)


def test_sensitivities_across_state_threshold():
    paths = integrate_model({"equations": {"x": "-a*x - step(c - x)*x"}, "initial": {"x": 1}}, {"a": 0.2, "c": 0.45})
    a, c, t = sp.symbols("a c t")
    exact = c * sp.exp(-(a + 1) * (t + sp.log(c) / a))
    expected = sp.lambdify([a, c, t], [exact, exact.diff(a), exact.diff(c)])(0.2, 0.45, TIMES[8:12])
    assert np.allclose(paths[8:12, 0].T, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (
            {"equations": {"x": "1e-18*cos(k*z)", "z": 1}, "initial": {"x": 0, "z": 0}, "observe": {"1e18*x": "x"}},
            np.sin(3 * TIMES) / 3,
        ),
        ({"equations": {"x": "-k*x"}, "initial": {"x": 1e-18}}, np.exp(-3 * TIMES)),
    ],
)
def test_states_far_smaller_than_data_keep_relative_accuracy(model, expected):
    assert np.allclose(1e18 * integrate_model(model, {"k": 3})[:, 0, 0], expected, atol=1e-6)


def test_pre_equilibration_uses_steady_inputs():
    model = {
        "equations": {"x": "u*y - k*x", "y": "k*x - u*y"},
        "inputs": {"u": "u"},
        "initial": {"x": 0, "y": 1},
        "steady": {"start": True, "inputs": {"u": 1e-3}},
    }
    paths = integrate_model(model, {"k": 2e-3}, pd.DataFrame({"t": TIMES, "x": 1.0, "u": 0.0}))
    assert np.allclose(paths[:, 0, 0], np.exp(-2e-3 * TIMES) / 3, rtol=1e-7)
    assert paths[0, 0, 1] == pytest.approx(-1e-3 / 9e-6, rel=1e-6)


@pytest.mark.parametrize(
    "sections", [{"equations": {"x": "k*x^2"}}, {"equations": {"x": "k"}, "steady": {"start": True}}]
)
def test_divergent_run_gives_nan(sections):
    assert np.isnan(integrate_model({"initial": {"x": 1}, **sections}, {"k": 1})).all()


@pytest.mark.parametrize("clock", ["t", "z"])
@pytest.mark.parametrize("piece", ["ln({0} - 3)", "1/{0}"])
def test_inactive_branch_may_be_undefined(piece, clock):
    chosen = format_operation("piecewise", [f"k*{piece.format(clock)}", format_operation("gt", [clock, "4"]), "0"])
    paths = integrate_model({"equations": {"x": f"k + {chosen}", "z": 1}, "initial": {"x": 0, "z": 0}}, {"k": 2})
    late = np.maximum(TIMES, 4)
    area = (late - 3) * np.log(late - 3) - late + 4 if "ln" in piece else np.log(late / 4)
    assert np.allclose(paths[:, 0].T, [2 * (TIMES + area), TIMES + area], rtol=1e-6)


def test_piecewise_linear_input_is_integrated_exactly():
    model = {"equations": {"x": "k*u"}, "inputs": {"u": {"column": "u", "between": "linear"}}, "initial": {"x": 0}}
    paths = integrate_model(model, {"k": 2}, pd.DataFrame({"t": [1, 2, 4.0], "x": 1.0, "u": [0, 2, 0.0]}))
    assert np.allclose(paths[:, 0, 0], [0, 2, 6])


@pytest.mark.parametrize(
    "text",
    [
        "sin(a)*tanh(b)/sqrt(a + b) - log(a*b)",
        "abs(a - b)*atan(a) + cot(b)*exp(a)",
        "min(a, b, 0.7)*max(a, b) + sign(a - b)*step(b)",
        "a^b + (a + b)^-2 + a^1.5*b^3 + 2^a",
        "asin(a)*acos(a/b) + tan(a)*cos(b) + sinh(a)/cosh(b)",
    ],
)
def test_machine_code_agrees_with_sympy(text):
    symbols, formula = sp.symbols("a b"), parse_formula(text, ["a", "b"])
    expected = compile_array_function(symbols, [formula, *(differentiate(formula, symbol) for symbol in symbols)])(
        0.4, 1.3
    )
    paths = integrate_model({"equations": {"x": 0}, "initial": {"x": text}}, {"a": 0.4, "b": 1.3})
    assert np.allclose(paths[0, 0], expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("kind", ["normal", "lognormal", "laplace", "log-laplace", "student"])
def test_noise_density_is_normalized_and_matches_its_derivatives(kind):
    data = np.linspace(1e-4, 60, 60_001) if kind.startswith("log") else np.linspace(-60, 60, 60_001)

    def compute_costs(prediction=2.0, level=0.3):
        return NoiseModel(kind, level).compute_costs(np.full(len(data), prediction), data)

    cost, by_level, residuals, slopes = compute_costs()
    assert np.trapezoid(np.exp(-cost), data) == pytest.approx(1, abs=1e-4)
    away = np.abs(data - 2) > 0.01
    assert np.allclose((compute_costs(level=0.3 * np.exp(1e-7))[0] - cost) / 1e-7, by_level, rtol=1e-4, atol=1e-4)
    assert np.allclose(((compute_costs(2 + 1e-7)[0] - cost) / 1e-7)[away], (residuals * slopes)[away], rtol=1e-3)


RECORDS = {"equations": {"A": "-k*A"}, "initial": {"A": 0}, "observe": {"A": "DV"}}
RECORDS["doses"] = [{"state": "A", "column": "AMT"}]


def parse_records(text):
    header, *rows = (line.split() for line in text.strip().splitlines())
    return pd.DataFrame(rows, columns=header)


def test_dose_records_follow_the_order_of_their_rows():
    table = parse_records("""
        ID TIME AMT RATE EVID MDV ADDL II DV
        1  0    .   .    0    0   .    .  0.1
        1  0    10  0    1    1   .    .  0
        1  2    .   .    0    0   .    .  1
        1  2    4   2    1    1   .    .  .
        1  3    .   .    0    0   .    .  1
        1  6    5   .    1    1   1    1  .
        1  6    .   .    0    0   .    .  1
        1  8    .   .    0    1   .    .  999
        2  0    1   .    1    1   .    .  .
        2  1    .   .    0    0   .    .  1
    """)
    assert np.allclose(integrate_model(RECORDS, {"k": 0}, table)[[0, 2, 4, 6, 7, 9], 0, 0], [0, 10, 12, 19, 24, 1])
    problem = Problem.from_table(load_model({**RECORDS, "parameters": {"k": {}}}), read_table(table))
    assert np.flatnonzero(~np.isnan(problem.data)).tolist() == [0, 2, 4, 6, 9]


def test_placeholder_dv_is_ignored_when_model_times_doses():
    model = load_model({**RECORDS, "parameters": {"k": {}}, "doses": [{"state": "A", "at": 0, "amount": 5}]})
    table = read_table(parse_records("ID TIME MDV DV\n1 0 1 0\n1 1 0 3\n1 2 0 2"), min_time_count=1)
    assert np.isnan(Problem.from_table(model, table).data).ravel().tolist() == [True, False, False]


def test_excluding_dose_rows_is_refused():
    table, model = (
        parse_records("ID TIME AMT DV\n1 0 5 .\n1 1 . 3\n1 2 . 2"),
        load_model({**RECORDS, "parameters": {"k": {}}}),
    )
    with pytest.raises(InputError, match="earlier doses"):
        Problem.from_table(model, read_table(table, min_time_count=1, since=1))


@pytest.mark.parametrize("options", [{"rate": 2}, {"duration": 3}])
def test_infusion_at_known_time_matches_ramp(options):
    model = {
        "equations": {"x": "-k*x"},
        "initial": {"x": 0},
        "doses": [{"state": "x", "at": 1, "amount": 6, **options}],
    }
    assert np.allclose(integrate_model(model, {"k": 0})[:, 0, 0], np.clip(2 * (TIMES - 1), 0, 6))


@pytest.mark.parametrize(
    ("column", "cells", "message"),
    [
        ("SS", "1 0 0", "steady state"),
        ("EVID", "1 3 0", "resets"),
        ("RATE", "-2 0 0", "RATE of -1 or -2"),
        ("ADDL", "3 0 0", "positive II"),
        ("CMT", "1 1 2", "several quantities"),
        ("EVID", "1 1 0", "AMT is blank"),
        ("CENS", "0 0 1", "CENS is not read"),
    ],
)
def test_unsupported_dose_records_are_refused(column, cells, message):
    table = parse_records("ID TIME AMT DV\n1 0 5 .\n1 1 . 3\n1 2 . 2").assign(**{column: cells.split()})
    with pytest.raises(InputError, match=f"run '1' at time .*{message}"):
        integrate_model(RECORDS, {"k": 1}, table)
