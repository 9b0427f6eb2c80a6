import numpy as np
import pytest
import sympy as sp

from dynamics.errors import InputError
from dynamics.models.file import load_model

DECAY = {"equations": {"x": "-k*x"}, "parameters": {"k": {}}}


def test_toml_dict_and_sympy_sources_give_equal_equations(tmp_path):
    path = tmp_path / "model.toml"
    path.write_text('[equations]\nx = "-k*x"\n[parameters]\nk = {}\n', encoding="utf-8-sig")
    x, k = sp.symbols("x k")
    from_sympy = load_model({"equations": {x: -k * x}, "parameters": {k: {}}})
    assert load_model(path).equations == load_model(DECAY).equations == from_sympy.equations == {"x": -k * x}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_model_file_encoding_is_detected(tmp_path, encoding):
    path = tmp_path / "model.toml"
    path.write_bytes('[equations]\r\nx = "-é*x"\r\n[parameters]\r\n"é" = {}\r\n'.encode(encoding))
    assert load_model(path).constants == ("é",)


def test_terms_and_known_parameters_are_expanded_in_dependency_order():
    model = load_model(
        {"equations": {"x": "-loss"}, "terms": {"loss": "rate*x", "rate": "a*b"}, "parameters": {"a": "2*b", "b": 3}}
    )
    assert model.slopes == [-18 * sp.Symbol("x")]


@pytest.mark.parametrize("times", [[2, 4], np.array([2.0, 4.0]), range(2, 5, 2)])
def test_dose_times_accept_any_sequence(times):
    assert load_model(DECAY | {"doses": [{"state": "x", "at": times, "amount": 1}]}).doses[0].at == (2, 4)


def test_second_order_equation_is_reduced_to_two_states():
    model = load_model({"equations": {"x''": "-x - c*x'"}, "parameters": {"c": {}}})
    x, v, c = sp.symbols("x x_dot c")
    assert model.equations == {"x": v, "x_dot": -x - c * v}
    assert model.symbols["x_dot"] == "x'"


def test_open_term_is_shared_between_equations():
    model = load_model({"equations": {"a": "-flux", "b": "flux - unknown(b)"}, "terms": {"flux": "unknown(a, b)"}})
    assert model.open_terms == {"flux": ("a", "b"), "unknown_b": ("b",)}
    assert model.varying == ("flux", "unknown_b")


def test_increase_adds_counter_state_with_total_derivative():
    model = load_model(DECAY | {"observe": {"increase(-x^2)": "lost"}})
    x, k = sp.symbols("x k")
    assert model.equations[model.counters[0]] == 2 * k * x**2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"equations": {"x": "-kk*x"}}, r"\[equations\] x: 'kk' is not defined. Did you mean 'k'"),
        ({"parameters": {"k": {"minimum": 0}}}, "Did you mean 'min'"),
        ({"parameters": {"k": {"min": 2, "max": 1}}}, "min must be less"),
        ({"parameters": {"k": {}, "spare": {}}}, "no formula uses it"),
        ({"initial": {"y": 1}}, "'y' is not a state"),
        ({"terms": {"a": "b", "b": "a"}}, "cycle"),
        ({"noise": {"x": "gausian"}}, "not a kind of noise"),
        ({"equations": {"x": "unknown(k)"}}, "names of states and inputs"),
        ({"parameters": {"k": {"guess": float("inf")}}}, r"\[parameters\] k: guess must be a finite number, not inf"),
        ({"parameters": {"k": {"varying": "true"}}}, "true or false, without quotes"),
        ({"parameters": {"k": {"prior": {"normal": [1, 0]}}}}, "sd above zero"),
        ({"doses": [{"state": "x", "at": 1, "amount": 1, "rate": True}]}, r"\[doses\] 1: rate must be a positive"),
        ({"Parameters": {"c": 1}}, r"write \[parameters\] once"),
        ({"terms": {"f": "unknown(x)"}, "observe": {"increase(x*f)": "y"}}, "open terms outside increase"),
        ({"observed": {}}, "Did you mean 'observe'"),
        ({"terms": {f"a{i}": f"a{i + 1}*a{i + 1} + a{i + 1}" if i < 40 else "x" for i in range(41)}}, "limit"),
    ],
)
def test_invalid_entry_raises_input_error_with_location(overrides, message):
    with pytest.raises(InputError, match=message):
        load_model(DECAY | overrides)
