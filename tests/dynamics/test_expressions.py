import numpy as np
import pytest
import sympy as sp
from hypothesis import given, settings
from hypothesis import strategies as st

from dynamics.errors import InputError
from dynamics.expressions import (
    TIME,
    compile_array_function,
    differentiate,
    format_formula,
    make_safe_names,
    parse_formula,
    substitute_values,
)

x, y = sp.symbols("x y")
hypothesis_settings = settings(max_examples=60, derandomize=True, deadline=None, database=None)
leaves = st.sampled_from([x, y, TIME]) | st.floats(0.1, 9).map(sp.Float) | st.integers(1, 5).map(sp.Integer)
formulas = st.recursive(
    leaves,
    lambda subformulas: st.one_of(
        st.builds(lambda a, b: a + b, subformulas, subformulas),
        st.builds(lambda a, b: a - b, subformulas, subformulas),
        st.builds(lambda a, b: a * b, subformulas, subformulas),
        st.builds(lambda a, b: a / (1 + b**2), subformulas, subformulas),
        st.builds(sp.sin, subformulas),
        st.builds(lambda a: sp.exp(sp.tanh(a)), subformulas),
    ),
    max_leaves=7,
)


def evaluate_formula(formula, point=(0.7, 1.3, 0.4)):
    return float(compile_array_function([x, y, TIME], [formula])(*point)[0])


@hypothesis_settings
@given(formulas)
def test_format_and_parse_round_trip_preserves_value(formula):
    reparsed = parse_formula(format_formula(formula), "xy")
    assert evaluate_formula(reparsed) == pytest.approx(evaluate_formula(formula), rel=1e-10, abs=1e-10)


@hypothesis_settings
@given(formulas)
def test_derivative_matches_central_difference(formula):
    difference = (
        evaluate_formula(formula, (0.7 + 1e-6, 1.3, 0.4)) - evaluate_formula(formula, (0.7 - 1e-6, 1.3, 0.4))
    ) / 2e-6
    assert evaluate_formula(differentiate(formula, x)) == pytest.approx(difference, rel=1e-4, abs=1e-5)


@hypothesis_settings
@given(st.text("xy t019.+-*/^()',e`_[]", max_size=14))
def test_arbitrary_text_parses_or_raises_input_error(text):
    try:
        assert parse_formula(text, "xy").free_symbols <= {x, y, TIME}
    except InputError as error:
        assert str(error)


@hypothesis_settings
@given(st.lists(st.text(min_size=1, max_size=4) | st.sampled_from(["lambda", "t", "exp", "x'", "x_dot"]), max_size=6))
def test_safe_names_are_distinct_unreserved_identifiers(names):
    safe_names = make_safe_names(names)
    assert len(set(safe_names.values())) == len(set(names))
    assert all(name.isidentifier() and name not in ("t", "lambda", "exp") for name in safe_names.values())


def test_caret_is_power_and_sympy_builtin_names_are_symbols():
    S, I, N, E, beta = names = sp.symbols("S I N E beta")  # noqa: E741
    assert parse_formula("S^2*I/N - E*beta", map(str, names)) == S**2 * I / N - E * beta


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("9**9**9", "too large"),
        ("__import__('os').system('true')", "cannot use"),
        ("x.real", "cannot use"),
        ("2x", "write every product"),
        ("sine(x)", "Did you mean 'sin'"),
        ("(" * 60 + "x" + ")" * 60, "limit"),
        ("1/0", "divides by 0"),
    ],
)
def test_invalid_formula_raises_input_error(text, message):
    with pytest.raises(InputError, match=message):
        parse_formula(text, "xy")


def test_exponential_with_large_offset_does_not_overflow():
    rate = sp.Symbol("rate")
    formula = substitute_values(sp.exp(rate * (TIME - 1900)), {rate: 0.5})
    for candidate in (formula, parse_formula(format_formula(formula), "")):
        assert compile_array_function([TIME], [candidate])(1902.0)[0] == pytest.approx(np.e)


@pytest.mark.parametrize(
    ("text", "function"),
    [
        ("1/(1 + exp(-2.5*(x - 300)))", lambda x: 1 / (1 + np.exp(-2.5 * (x - 300)))),
        ("x*sign(x/y - 1)", lambda x: x),
        ("abs(y*exp(-0.01*x)) + abs(1.01^x)", lambda x: 2 * np.exp(-0.01 * x) + 1.01**x),
        ("x*log(10^20)", lambda x: x * np.log(1e20)),
    ],
)
def test_round_trip_preserves_value_and_derivative_despite_sympy_rewrites(text, function):
    formula = parse_formula(format_formula(parse_formula(text, "xy")), "xy")
    value, derivative = compile_array_function([x, y], [formula, differentiate(formula, x)])(300.2, 2.0)
    assert value == pytest.approx(function(300.2))
    assert derivative == pytest.approx((function(300.2001) - function(300.1999)) / 2e-4, rel=1e-5)


@pytest.mark.parametrize("name", ["sin", "a0", "a1", "lambda", "x y"])
def test_compiled_function_accepts_any_symbol_name(name):
    first, second = sp.Symbol(name), sp.Dummy()
    function = compile_array_function([second, first], [sp.sin(first) - second])
    assert function(1.0, 2.0) == pytest.approx([np.sin(2.0) - 1.0])
