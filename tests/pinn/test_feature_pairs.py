"""Every pair of model features either recovers its truth, or is refused with a message that names both."""

from itertools import combinations, product

import numpy as np
import pytest
import sympy as sp

import ratelaw
from tests.pinn.feature_scenarios import FEATURES, PRIOR_RELATIVE_SD, build_scenario
from tests.pinn.feature_simulation import NEGATIVE_BINOMIAL_SIZE, compute_run_constants, simulate_table

MAX_ERROR = 4.0  # in standard errors
MAX_RELATIVE_ERROR = 0.02  # applies where it is the larger tolerance
MAX_RELATIVE_STD_ERROR = 0.15
MAX_RELATIVE_STD_ERROR_OF_SCALE = 0.35  # a noise scale from n values has at least 1/sqrt(2 n)
SCALE_NAMES = ("laplace_scale", "sigma")
MAX_FUNCTION_ERROR = 0.25  # RMS error of a curve, form or open term, over the sd of its true values

ALL_PAIRS = list(combinations(FEATURES, 2))
REFUSED_PAIRS = {
    frozenset(pair)
    for pair in [
        ("random_effects", "laplace"),
        *product(["process_noise"], ["laplace", "negative_binomial"]),
        *product(["delay", "order", "process_noise", "space"], ["unknown", "random_effects", "steady"]),
        *product(["order", "process_noise", "space"], ["increase", "dose_value", "dose_column"]),
        *product(["delay", "order"], ["space", "process_noise"]),
        ("process_noise", "space"),
    ]
}
# The text by which an error message names each feature, in lower case.
MESSAGE_TEXTS = {
    "unknown": "unknown(",
    "increase": "increase(",
    "negative_binomial": "negative-binomial",
    "random_effects": "random",
    "steady": "steady",
    "dose_value": "dose",
    "laplace": "laplace",
    "dose_column": "dose",
    "delay": "delay",
    "order": "[order]",
    "process_noise": "[process_noise]",
    "space": "[space]",
}
# These cover every feature. The other supported pairs run with `pytest -m exhaustive`.
DEFAULT_SUITE_PAIRS = {
    "varying+random_effects",
    "varying+dose_value",
    "form+steady",
    "form+per_run",
    "unknown+log_density",
    "increase+random_effects",
    "increase+steady",
    "increase+delay",
    "negative_binomial+laplace",
    "negative_binomial+order",
    "steady+dose_column",
    "dose_value+laplace",
    "log_density+space",
    "dose_column+delay",
    "per_run+process_noise",
}


def list_cases(*, is_refused):
    cases = []
    for pair in ALL_PAIRS:
        if (frozenset(pair) in REFUSED_PAIRS) == is_refused:
            case_id = "+".join(pair)
            marks = () if is_refused or case_id in DEFAULT_SUITE_PAIRS else (pytest.mark.slow, pytest.mark.exhaustive)
            cases.append(pytest.param(pair, id=case_id, marks=marks))
    return cases


def fit_scenario(scenario, table):
    if scenario.open_flux is not None:
        return ratelaw.discover(table, model=scenario.model, search="builtin")
    return ratelaw.fit(table, scenario.model, search="builtin")


def evaluate_formula(result, name, argument_name, argument_values):
    """Evaluate the formula of parameter `name`. A form that was written into the equations is in `result.known`."""
    formula = result.parameters[name].formula if name in result.parameters else result.known[name]
    assert formula is not None, f"{name} has no formula"
    constant_symbols = formula.free_symbols - {sp.Symbol(argument_name)}
    formula = formula.subs({symbol: result.parameters[symbol.name].value for symbol in constant_symbols})
    return sp.lambdify(sp.Symbol(argument_name), formula)(argument_values)


def assert_constant_is_recovered(result, name, true_value):
    estimate = result.parameters[name]
    max_relative_std_error = MAX_RELATIVE_STD_ERROR_OF_SCALE if name in SCALE_NAMES else MAX_RELATIVE_STD_ERROR
    assert 0 < estimate.std_error < max_relative_std_error * true_value, name
    assert estimate.value == pytest.approx(true_value, rel=MAX_RELATIVE_ERROR, abs=MAX_ERROR * estimate.std_error), name


def assert_constants_are_recovered(result, scenario):
    for name, run_values in compute_run_constants(scenario).items():
        if name not in scenario.per_run_names:
            assert_constant_is_recovered(result, name, scenario.constants[name])
        if name in scenario.per_run_names or name in scenario.random_effect_sds:
            for run, true_value in zip(result.data.run_names, run_values, strict=True):
                assert_constant_is_recovered(result, f"{name}[{run}]", true_value)
    for name, true_sd in scenario.random_effect_sds.items():
        assert result.parameters[name].spread == pytest.approx(true_sd, rel=0.25), name
    for name in scenario.prior_names:  # the prior is narrower than the likelihood, so it sets the standard error
        prior_sd = PRIOR_RELATIVE_SD * scenario.constants[name]
        assert result.parameters[name].std_error == pytest.approx(prior_sd, rel=0.5), name


def assert_values_are_recovered(name, values, true_values):
    rms_error = np.sqrt(np.mean((values - true_values) ** 2))
    assert rms_error < MAX_FUNCTION_ERROR * np.std(true_values), name


def assert_functions_are_recovered(result, scenario, table):
    times = result.data.times
    for name, true_curve in scenario.curves.items():
        if "form" in scenario.model["parameters"][name]:
            values = evaluate_formula(result, name, "t", times)
        else:
            assert result.parameters[name].verdict == "varying"
            values = result.curves[name].value
        assert_values_are_recovered(name, values, true_curve(times))
    if scenario.open_flux is not None:
        x = table["x_measured"].to_numpy()
        assert_values_are_recovered("flux", evaluate_formula(result, "flux", "x", x), scenario.open_flux(x))


def assert_noise_is_recovered(result, scenario, noise_sds):
    """A feature that the fit ignored would leave residuals well above the measurement noise."""
    for state in "xyz":
        observable = scenario.get_observable(state)
        noise = result.measurements[observable].noise
        assert noise["kind"] == scenario.noise_kinds[state], observable
        if noise["kind"] == "normal":
            assert noise["level"] < 2 * noise_sds[state], observable
        if noise["kind"] == "negative-binomial":
            assert 1 / 4 < noise["level"] * NEGATIVE_BINOMIAL_SIZE < 4, observable


def test_pair_tables_are_consistent():
    assert len(ALL_PAIRS) == 120
    assert len(REFUSED_PAIRS) <= 31
    assert len(list_cases(is_refused=True)) == len(REFUSED_PAIRS)
    assert {case.id for case in list_cases(is_refused=False)} >= DEFAULT_SUITE_PAIRS
    assert {name for case_id in DEFAULT_SUITE_PAIRS for name in case_id.split("+")} == set(FEATURES)


@pytest.mark.parametrize("pair", list_cases(is_refused=False))
def test_supported_pair_recovers_truth(pair):
    scenario = build_scenario(pair)
    table, noise_sds = simulate_table(scenario)
    result = fit_scenario(scenario, table)
    assert result.is_usable
    assert_constants_are_recovered(result, scenario)
    assert_functions_are_recovered(result, scenario, table)
    assert_noise_is_recovered(result, scenario, noise_sds)


@pytest.mark.parametrize("pair", list_cases(is_refused=True))
def test_refused_pair_names_both_features(pair):
    scenario = build_scenario(pair)
    table, _ = simulate_table(scenario)
    with pytest.raises(ratelaw.InputError) as error:
        fit_scenario(scenario, table)
    for name in pair:
        assert MESSAGE_TEXTS[name] in str(error.value).lower()
