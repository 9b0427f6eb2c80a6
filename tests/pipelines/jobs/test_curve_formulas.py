import numpy as np
import pytest
import sympy as sp

import pinn
from discover.curves.parameters import distil_curves
from dynamics.expressions import TIME, compile_array_function
from tests.simulated import build_chain_model, simulate_chain, simulate_table


def compute_sinusoid(t):
    return 2 + 0.8 * np.sin(9 * t + 0.5)


def fit_curve_laws(data, model, search="builtin"):
    return distil_curves(pinn.fit(data, model), search=search)


def get_constant_values(law):
    return [constant.value for constant in law.constants.values()]


@pytest.mark.parametrize("search", ["builtin", pytest.param("pysr", marks=pytest.mark.pysr)])
def test_sinusoid_is_recovered_from_exact_data(search):
    curve_laws = fit_curve_laws(simulate_chain(compute_sinusoid), build_chain_model(), search)
    law = curve_laws.laws["k1"]
    assert (law.search, law.rivals) == (search, ())
    assert sorted(get_constant_values(law)) == pytest.approx([0.5, 0.8, 2, 9], rel=1e-6)
    assert curve_laws.constants["k2"].value == pytest.approx(0.7, rel=1e-7)


@pytest.mark.slow
def test_formula_with_calendar_year_offset_extrapolates():
    data = simulate_chain(lambda t: 1 + 2 * np.exp(-4 * t))
    formula = fit_curve_laws(data.assign(t=data.t + 1990), build_chain_model()).laws["k1"].formula
    assert compile_array_function([TIME], [formula])(1991.5)[0] == pytest.approx(1 + 2 * np.exp(-6), rel=1e-6)


@pytest.mark.slow
def test_missing_saturation_is_found_as_function_of_state():
    data = simulate_table(lambda t, s: [-1.5 * s / (0.8 + s)], {"S": 5.0}, np.linspace(0, 7, 80), noise=0.002)
    curve_laws = fit_curve_laws(data, {"equations": {"S": "-k*S"}, "parameters": {"k": {"varying": True}}})
    c1, c2, s = sp.symbols("c1 c2 S")
    assert curve_laws.laws["k"].template == c1 / (c2 + s)
    assert get_constant_values(curve_laws.laws["k"]) == pytest.approx([1.5, 0.8], rel=0.02)
    assert "explained better by S" in curve_laws.notes[0]


def test_user_form_is_fitted_without_initial_guesses():
    model = build_chain_model(k1={"varying": True, "form": "A0*cos(w*t + p) + C"})
    law = fit_curve_laws(simulate_chain(compute_sinusoid, noise=0.01), model).laws["k1"]
    assert law.search == "user"
    assert abs(abs(law.constants["w"].value) - 9) < 3 * law.constants["w"].std_error < 0.5


def test_misspecified_form_is_rejected():
    curve_laws = fit_curve_laws(
        simulate_chain(compute_sinusoid, noise=0.01), build_chain_model(k1={"varying": True, "form": "a + b*t"})
    )
    assert "do not support the form" in curve_laws.notes[0]
    assert curve_laws.laws["k1"].search == "builtin"


@pytest.mark.slow
def test_irregular_curve_has_no_formula():
    knot_values = np.random.default_rng(0).uniform(1, 3, 14)
    curve_laws = fit_curve_laws(
        simulate_chain(lambda t: np.interp(t, np.linspace(0, 1, 14), knot_values), noise=0.001), build_chain_model()
    )
    assert curve_laws.laws["k1"].formula is None and curve_laws.laws["k1"].front


def test_formula_resolves_confounding_of_decaying_rate_and_half_saturation():
    def compute_derivatives(t, s):
        return [0.5 - 2 * np.exp(-0.08 * t) * s / (1.5 + s)]

    model = {"equations": {"S": "0.5 - V*S/(K + S)"}, "parameters": {"V": {"varying": True}, "K": {}}}
    fit = pinn.fit(simulate_table(compute_derivatives, {"S": 8.0}, np.linspace(0, 20, 120), noise=0.001), model)
    assert fit.status == "converged" and fit.constants["K"].confounded_with == ("V",)
    assert distil_curves(fit, search="builtin").constants["K"].value == pytest.approx(1.5, rel=0.05)


@pytest.mark.slow
def test_forms_with_same_constant_names_are_fitted_independently():
    form = {"form": "a + b*step(t - c)"}
    data = simulate_chain(lambda t: 1 + 2 * (t > 0.33), lambda t: 1.5 - (t > 0.61), noise=0.005)
    curve_laws = fit_curve_laws(data, build_chain_model(k1=form, k2=form))
    assert get_constant_values(curve_laws.laws["k1"]) == pytest.approx([1, 2, 0.33], rel=0.03)
    assert get_constant_values(curve_laws.laws["k2"]) == pytest.approx([1.5, -1, 0.61], rel=0.03)
