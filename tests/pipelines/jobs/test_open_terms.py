import numpy as np
import pandas as pd
import pytest
import sympy as sp

import pipelines
from discover.curves import open_terms
from dynamics.errors import InputError
from tests.simulated import REAL_DIRECTORY, requires_real_data, simulate_table


def get_coefficients(formula):
    return {str(term): float(coefficient) for term, coefficient in sp.expand(formula).as_coefficients_dict().items()}


@pytest.mark.slow
def test_unknown_equation_is_recovered_from_twenty_points(tmp_path):
    def compute_derivatives(t, g, b, u):
        return -0.72 * g, 0.72 * g - 0.15 * b, 0.15 * b

    data = simulate_table(compute_derivatives, {"G": 0.1, "B": 0.0, "U": 0.0}, np.linspace(0, 50, 20))
    model = {"equations": {"G": "-0.72*G", "B": "unknown(G, B)", "U": "0.15*B"}}
    pipelines.identify(data, model=model, out=tmp_path, search="builtin")
    result = pipelines.load(tmp_path)
    assert get_coefficients(result.equations["B"]) == pytest.approx({"G": 0.72, "B": -0.15}, rel=1e-6)
    assert result.evidence["B"].mark == "supported"
    assert result.network("curve:unknown_B").at(20.0).item() == pytest.approx(-0.000943, rel=0.01)


def test_flux_shared_by_two_equations_is_recovered_from_two_runs():
    def compute_derivatives(t, a, b):
        return 0.3 - 0.45 * a**0.5, 0.9 * a**0.5 - 0.35 * b

    initial_states = [{"a": 3.0, "b": 0.1}, {"a": 0.05, "b": 2.5}]
    runs = [
        simulate_table(compute_derivatives, initial_state, np.linspace(0, 20, 60), 0.01, seed).assign(run=seed)
        for seed, initial_state in enumerate(initial_states)
    ]
    model = {
        "equations": {"a": "0.3 - flux", "b": "gain*flux - 0.35*b"},
        "terms": {"flux": "unknown(a)"},
        "parameters": {"gain": {}},
    }
    result = pipelines.identify(pd.concat(runs), model=model, search="builtin")
    assert get_coefficients(result.parameters["flux"].formula) == pytest.approx({"sqrt(a)": 0.45}, rel=0.01)
    assert result.parameters["gain"].value == pytest.approx(2, rel=0.01)


def test_second_order_equation_is_recovered_from_positions():
    data = simulate_table(
        lambda t, x, v: (v, -9 * np.sin(x) - 0.2 * v), {"x": 2.5, "v": 0.0}, np.linspace(0, 10, 160), 0.002
    )
    result = pipelines.identify(data[["t", "x"]], model={"equations": {"x''": "unknown(x, x')"}}, search="builtin")
    assert get_coefficients(result.equations["x'"]) == pytest.approx({"sin(x)": -9, "x_dot": -0.2}, rel=0.01)


def test_fit_rejects_open_model_and_discover_rejects_fully_specified_model():
    data = pd.DataFrame({"t": range(9), "x": range(9)})
    with pytest.raises(InputError, match="discover DATA --model"):
        pipelines.calibrate(data, {"equations": {"x": "unknown(x)"}})
    with pytest.raises(InputError, match="leaves nothing open"):
        pipelines.identify(data, model={"equations": {"x": "1"}})


def test_term_is_ambiguous_when_conserved_total_makes_arguments_collinear():
    data = simulate_table(lambda t, a, b: [-0.3 * a * b] * 2, {"A": 2.0, "B": 3.0}, np.linspace(0, 5, 50), 0.01)
    model = {"equations": {"A": "-r", "B": "-r"}, "terms": {"r": "unknown(A, B)"}}
    assert pipelines.identify(data, model=model, search="builtin").evidence["A"].mark == "ambiguous"


def test_input_column_is_used_in_terms_and_has_no_equation():
    times = np.linspace(0, 20, 200)
    data = simulate_table(lambda t, x: [2 * np.sin(t) - 0.5 * x], {"x": 3.0}, times, 0.01).assign(u=np.sin(times))
    result = pipelines.identify(data, inputs=["u"], search="builtin")
    assert list(result.equations) == ["x"]
    assert get_coefficients(result.equations["x"]) == pytest.approx({"u": 2, "x": -0.5}, rel=0.01)


def test_piecewise_constant_input_works_with_search_truth_and_holdout():
    times, runs = np.linspace(0, 12, 121), []
    for run, pump_rate in enumerate((1.0, 2.5)):
        pump = pump_rate * ((times >= 2) & (times < 10.5))
        response = (
            4 * pump_rate * (np.exp(-0.5 * np.maximum(times - 10.5, 0)) - np.exp(-0.5 * np.maximum(times - 2, 0)))
        )
        noise = np.random.default_rng(run).normal(0, 0.01, len(times))
        runs.append(
            pd.DataFrame({"run": f"r{run}", "t": times, "x": response + np.exp(-0.5 * times) + noise, "u": pump})
        )
    truth = {"equations": {"x": "2*u - 0.5*x"}}
    result = pipelines.identify(pd.concat(runs), inputs="u", search="builtin", holdout=0.2, truth=truth)
    assert result.evidence["x"].mark == "supported" and result.truth["x"].formula_error < 0.005
    assert max(result.measurements["x"].errors.rmse, result.holdout.measurements["x"].errors.rmse) < 0.02


@pytest.mark.slow
def test_autocorrelated_errors_do_not_add_terms():
    data = simulate_table(lambda t, x: [0.9 * x * (1 - x / 200)], {"x": 5.0}, np.linspace(0, 14, 70), 0.002)
    data["x"] += 3 * np.sin(0.9 * data.t)
    result = pipelines.identify(data, model={"equations": {"x": "unknown(x)"}}, search="builtin")
    assert get_coefficients(result.equations["x"]) == pytest.approx({"x": 0.9, "x**2": -0.0045}, rel=0.15)
    assert result.evidence["x"].mark == "approximate"


@requires_real_data
@pytest.mark.slow
def test_per_capita_growth_rate_in_gause_data_is_linear():
    model = {"equations": {"Pc": "Pc*unknown(Pc)"}}
    result = pipelines.identify(REAL_DIRECTORY / "paramecium.csv", where={"run": "Pc"}, model=model, search="builtin")
    assert get_coefficients(result.equations["Pc"]) == pytest.approx({"Pc": 0.959, "Pc**2": -0.959 / 202}, rel=0.01)


def test_timed_out_search_marks_equation_ambiguous(monkeypatch):
    def interrupt_search(search):
        with search.deadline.stop_on_timeout():
            raise KeyboardInterrupt
        return search

    monkeypatch.setattr(open_terms, "search_structures", interrupt_search)
    data = simulate_table(lambda t, x: [-0.7 * x], {"x": 5.0}, np.linspace(0, 5, 80), 0.002)
    result = pipelines.identify(data, model={"equations": {"x": "unknown(x)"}}, search="builtin")
    assert (result.status, result.evidence["x"].mark) == ("out-of-budget", "ambiguous")
