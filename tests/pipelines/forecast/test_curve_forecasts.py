"""Bounds on a curve's formula, and the band of a forecast that follows a formula."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import sympy as sp
from scipy.stats import norm

import pinn
import ratelaw
from discover.curves.parameters import distil_curves
from dynamics.expressions import TIME, compile_array_function
from dynamics.models.bounds import find_reachable_bounds
from dynamics.models.file import load_model
from pinn.formulas.discrepancy import Alternatives, compute_forecast_errors
from pipelines.forecast.simulation import simulate
from tests.simulated import REAL_DIRECTORY, requires_real_data, simulate_table

TIMES = np.linspace(0, 10, 60)
STATE = sp.Symbol("x")


def fit_relaxation(rate, noise, entry, **options):
    """Fit x' = 1 - k x to simulated data with k = rate(t, x). `entry` has the other settings of k."""
    data = simulate_table(lambda t, x: [1 - rate(t, x) * x], {"x": 2.0}, TIMES, noise=noise)
    model = {"equations": {"x": "1 - k*x"}, "parameters": {"k": {"varying": True, **entry}}}
    return ratelaw.fit(data, model, search="builtin", **options)


def evaluate_reported_formulas(parameter, times):
    """Return the formula, then each alternative and Pareto front entry that depends only on time, at `times`."""
    formulas = [parameter.formula, *parameter.rivals, *(entry.formula for entry in parameter.front)]
    formulas = [formula for formula in formulas if formula is not None and formula.free_symbols <= {TIME}]
    return compile_array_function([TIME], formulas)(times)


def compute_widths_around_end(result, name, offset):
    """Return the band's width `offset` before and after the end of the data, in a simulation from the start."""
    run = result.select_run()[1]
    band = simulate(result, [run.start, run.end - offset, run.end + offset]).bands[name]
    return (band.high - band.low)[1:]


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (2 + sp.sin(TIME), (-math.inf, math.inf)),
        (1 - TIME / 5000, (0, math.inf)),
        (1 - 1.01 * sp.exp(-(((TIME - 3) / 0.1) ** 2)), (0, math.inf)),
        (TIME**2, (-math.inf, 4)),
        (4 - STATE, (0, math.inf)),
        (STATE, (-math.inf, 4)),
        (sp.Symbol("signed_state"), (0, 4)),
    ],
)
def test_reachable_bounds_are_found_within_and_beyond_the_data(formula, expected):
    assert find_reachable_bounds(formula, (0, 4), 0.0, 10.0, [STATE]) == expected


def test_form_is_fitted_with_lower_bound_active_within_data():
    result = fit_relaxation(lambda t, x: max(0, 1.4 - 0.2 * t), 0.005, {"min": 0, "form": "a + b*t"})
    parameter = result.parameters["k"]
    assert parameter.search == "user"
    assert [parameter.constants[name].value for name in "ab"] == pytest.approx([1.4, -0.2], rel=0.02)
    simulation = result.simulate(np.linspace(0, 20, 41))
    reported = evaluate_reported_formulas(parameter, simulation.times)
    assert reported.min() == 0
    assert simulation.bands["k"].value == pytest.approx(reported[0])


@pytest.mark.slow
def test_searched_formula_and_alternatives_respect_upper_bound():
    result = fit_relaxation(lambda t, x: min(1.0, 0.3 + 0.1 * t), 0.02, {"max": 1})
    times = np.linspace(0, 100, 1001)
    reported = evaluate_reported_formulas(result.parameters["k"], times)
    assert np.nanmax(reported) <= 1
    assert reported[0] == pytest.approx(np.minimum(1, 0.3 + 0.1 * times), abs=0.02)


def test_state_dependent_form_is_fitted_with_lower_bound():
    result = fit_relaxation(lambda t, x: max(0, 0.6 - 0.15 * x), 0.001, {"min": 0, "form": "a - b*x"})
    parameter = result.parameters["k"]
    assert [parameter.constants[name].value for name in "ab"] == pytest.approx([0.6, 0.15], rel=0.01)
    assert parameter.formula.subs(STATE, 10) == 0


def test_form_substituted_into_equations_keeps_bounds():
    entry = {"form": "a - b*x", "min": 0, "max": 2}
    model = load_model({"equations": {"x": "1 - k*x"}, "parameters": {"k": entry}}).with_forms_in_states()
    assert [model.known["k"].subs({"a": 3, "b": 1, "x": x}) for x in (0, 2, 5)] == [2, 1, 0]


def test_simulation_before_first_measurement_respects_bounds():
    result = fit_relaxation(lambda t, x: 0.5 + 0.1 * t, 0.01, {"min": 0, "form": "a + b*t"})
    assert result.simulate([-20, 0], start={"x": 1}).bands["k"].value == pytest.approx([0, 0.5], abs=0.02)


@pytest.mark.parametrize("probability", [0.1, 0.5, 1.0])
def test_free_weight_matches_95_percent_interval_of_mixture(probability):
    expected = (norm.isf(0.025 / probability) / norm.isf(0.025)) ** 2
    assert Alternatives(probability).free_weight == pytest.approx(expected, rel=2e-3)


def compute_two_sinusoid_rate(t, x):
    """Return a sum of two sinusoids, neither of which is identifiable from the data."""
    return 1 + 0.3 * np.sin(0.5 * t) + 0.15 * np.sin(1.1 * t + 1)


@pytest.fixture(scope="module")
def misspecified_result(tmp_path_factory):
    """A saved result whose formula fits within the data but is not the true rate."""
    output_directory = tmp_path_factory.mktemp("misspecified") / "result"
    with pytest.MonkeyPatch.context() as patch:  # by default, a formula with so little support is dropped
        patch.setattr("discover.curves.parameters.MAX_FREE_CURVE_LEAD", np.inf)
        fit_relaxation(compute_two_sinusoid_rate, 0.08, {"min": 0}, out=output_directory)
    result = ratelaw.load(output_directory)
    assert result.parameters["k"].formula is not None
    return result


def test_band_of_weakly_supported_formula_matches_free_curve_at_end_of_data(misspecified_result):
    free_band = misspecified_result.dense_curves["k"].band
    assert compute_widths_around_end(misspecified_result, "k", 1e-6) == pytest.approx(
        free_band.high[-1] - free_band.low[-1], rel=0.3
    )


@pytest.mark.parametrize("name", ["x", "k"])
def test_band_is_continuous_at_end_of_data(misspecified_result, name):
    before, after = compute_widths_around_end(misspecified_result, name, 1e-6)
    assert after == pytest.approx(before, rel=0.03)


def test_band_of_weakly_supported_formula_covers_true_state(misspecified_result):
    times = np.linspace(0, 14, 29)
    expected = simulate_table(lambda t, x: [1 - compute_two_sinusoid_rate(t, x) * x], {"x": 2.0}, times).x[21:]
    band = misspecified_result.simulate(times[21:]).bands["x"]
    assert np.all((band.low < expected) & (expected < band.high))


@pytest.mark.slow
def test_well_supported_sinusoid_has_narrow_forecast_band():
    result = fit_relaxation(lambda t, x: 1 + 0.4 * np.sin(2.5 * t + 1), 0.02, {"min": 0})
    forecast = result.simulate(since=10, until=20)
    band = forecast.bands["k"]
    assert not result.parameters["k"].formula.has(sp.Max)
    assert band.value == pytest.approx(1 + 0.4 * np.sin(2.5 * forecast.times + 1), abs=0.03)
    assert np.max(band.high - band.low) < 0.1


def test_band_is_continuous_with_two_formulas_and_two_runs():
    def compute_derivatives(t, a, b):
        return [1 - (0.5 + 0.05 * t) * a, (0.5 + 0.05 * t) * a - (1 - 0.04 * t) * b]

    runs = [
        simulate_table(compute_derivatives, {"A": a, "B": 0.2}, TIMES[::2], 0.03, seed).assign(run=seed)
        for seed, a in enumerate([3, 0.5])
    ]
    entry = {"form": "a + b*t", "min": 0}
    model = {"equations": {"A": "1 - k1*A", "B": "k1*A - k2*B"}, "parameters": {"k1": entry, "k2": entry}}
    fit = pinn.fit(pd.concat(runs), model)
    laws = distil_curves(fit, search="builtin")
    errors = compute_forecast_errors(fit, laws.refit, laws.laws, {"k1": Alternatives(0.3), "k2": Alternatives(0.9)})
    result = replace(laws, errors=errors).to_record(fit)
    assert set(result.system.discrepancies) == {"k1", "k2"}
    for name in ("A", "B", "k1", "k2"):
        before, after = compute_widths_around_end(result, name, 1e-6)
        assert after == pytest.approx(before, rel=0.03)


@pytest.mark.slow
@requires_real_data
def test_uk_deaths_forecast_covers_later_observations():
    result = ratelaw.fit(
        REAL_DIRECTORY / "uk-deaths.csv", REAL_DIRECTORY / "models" / "uk-deaths.toml", search="builtin"
    )
    later_deaths = pd.read_csv(REAL_DIRECTORY / "uk-deaths-later.csv").deaths.to_numpy()
    run = result.select_run()[1]
    forecast = result.simulate(np.arange(run.start, run.end + len(later_deaths) + 1))
    assert np.nanmin(evaluate_reported_formulas(result.parameters["Rt"], np.linspace(run.start, 500, 50_000))) >= 0
    assert forecast.bands["Rt"].low.min() >= 0
    band = forecast.bands["increase(D)"]
    low, high = band.low[-len(later_deaths) :], band.high[-len(later_deaths) :]
    assert np.mean((low <= later_deaths) & (later_deaths <= high)) > 0.9
    assert high.max() < 150
    assert 0.67 < forecast.bands["Rt"].value[-len(later_deaths) - 1] < 0.84  # the range of Cori's estimator
    before, after = (band.high - band.low)[-len(later_deaths) - 1 :][:2]
    assert after == pytest.approx(before, rel=0.25)


def test_simulation_matches_fit_when_initial_state_is_tiny():
    """The state grows by a factor of 1e11 between the model's start and the first measurement."""
    times = np.linspace(0, 10, 60)
    expected = np.exp(4 - 4 * np.exp(-0.4 * times) - 0.3 * times)
    data = {"t": times, "x": expected + np.random.default_rng(0).normal(0, 0.1, len(times))}
    model = {
        "equations": {"x": "k*x"},
        "parameters": {"k": {"form": "a*exp(-b*t) + c"}},
        "initial": {"t": -5},
    }
    result = ratelaw.fit(data, model, search="builtin")
    assert result.parameters["k"].search == "user"
    assert result.simulate([-5, 5]).bands["x"].value[1] == pytest.approx(np.interp(5, times, expected), rel=0.03)
    before, after = compute_widths_around_end(result, "x", 1e-6)
    assert after == pytest.approx(before, rel=0.1)
