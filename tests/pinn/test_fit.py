import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import pinn
from dynamics.errors import InputError
from dynamics.statistics.metrics import compute_relative_l2
from tests.simulated import build_chain_model, simulate_chain, simulate_table

VARYING = {"varying": True}
PREDATOR_PREY = {"P": "P*(a - b*Q)", "Q": "Q*(c*P - d)"}


def compute_sinusoidal_rate(t):
    return 2 + 0.8 * np.sin(9 * t + 0.5)


def compute_coverage(band, truth):
    return np.mean((band.low <= truth) & (truth <= band.high))


def test_exact_data_give_the_curve_and_the_constant():
    data = simulate_chain(compute_sinusoidal_rate)
    fit = pinn.fit(data, build_chain_model(k2=VARYING))
    assert fit.status == "converged"
    assert [curve.verdict for curve in fit.curves.values()] == ["varying", "constant"]
    assert compute_relative_l2(fit.curves["k1"].network.at(data.t)[:, 0], compute_sinusoidal_rate(data.t)) < 1e-5
    assert fit.constants["k2"].value == pytest.approx(0.7, rel=1e-7)


def test_rounded_data_give_constants_to_their_last_digit():
    model = build_chain_model(k2=VARYING) | {"initial": {"A": 1, "B": 0}}
    fit = pinn.fit(simulate_chain(lambda t: 5, lambda t: 1, rows=11).round(6), model)
    assert [estimate.value for estimate in fit.constants.values()] == pytest.approx([5, 1], abs=2e-6)


@pytest.mark.slow
def test_bands_and_intervals_cover_the_truth_about_as_often_as_they_claim():
    def compute_decaying_rate(t):
        return 1 + 2 * np.exp(-3 * t)

    fits = [
        pinn.fit(simulate_chain(compute_decaying_rate, noise=0.02, seed=seed), build_chain_model())
        for seed in range(20)
    ]
    assert (
        0.88
        < np.mean([compute_coverage(fit.curves["k1"].band, compute_decaying_rate(fit.table.times)) for fit in fits])
        < 0.995
    )
    scores = [(fit.constants["k2"].value - 0.7) / fit.constants["k2"].std_error for fit in fits]
    assert 0.6 < np.sqrt(np.mean(np.square(scores))) < 1.4


def test_a_line_gets_the_standard_error_of_linear_regression():
    t = np.arange(12.0)
    x = 3 + 0.5 * t + np.random.default_rng(0).normal(size=12)
    slope = pinn.fit(pd.DataFrame({"t": t, "x": x}), {"equations": {"x": "v"}, "parameters": {"v": {}}}).constants["v"]
    line, covariance = np.polyfit(t, x, 1, cov=True)
    assert (slope.value, slope.std_error) == pytest.approx((line[0], covariance[0, 0] ** 0.5), rel=1e-3)


@pytest.mark.parametrize(("time", "amount"), [(1e6, 1), (1e-6, 1), (1, 1e6), (1, 1e-6)])
def test_other_units_change_only_the_units(time, amount):
    data = simulate_chain(compute_sinusoidal_rate, noise=0.01)
    reference = pinn.fit(data, build_chain_model())
    model = build_chain_model() | {"equations": {"A": "-k1*A", "B": f"{amount}*k1*A - k2*B"}}
    other = pinn.fit(data.assign(t=data.t * time, B=data.B * amount), model)
    for limit in ("value", "low", "high"):
        actual, expected = (getattr(fit.curves["k1"].band, limit) for fit in (other, reference))
        assert actual * time == pytest.approx(expected, rel=1e-3)


def test_a_step_is_resolved():
    def compute_step_rate(t):
        return 1 + 2 * (t > 0.4)

    data = simulate_chain(compute_step_rate, rows=201, noise=0.002)
    estimated = pinn.fit(data, build_chain_model()).curves["k1"].band.value
    assert np.abs(estimated - compute_step_rate(data.t))[np.abs(data.t - 0.4) > 0.04].max() < 0.12


def test_interval_after_reactant_depletion_is_reported_as_uninformed():
    fit = pinn.fit(simulate_chain(lambda t: 14 + 6 * np.sin(12 * t), noise=0.01), build_chain_model())
    start, end = fit.curves["k1"].uninformed[-1]
    assert 0.2 < start < 0.7 and end == 1


def test_a_hidden_state_with_blank_unsorted_and_repeated_rows():
    times = np.sort(np.r_[0, np.random.default_rng(1).uniform(0, 12, 90)])
    data = simulate_table(lambda t, x, v: (v, -4 * x - 0.3 * v), {"x": 1.0, "v": 0.0}, times)
    observed = pd.concat([data, data[5:9]]).assign(height=lambda d: 2 + d.x.where(d.index % 7 > 0))[["t", "height"]]
    model = {
        "equations": {"x''": "-k*x - c*x'"},
        "parameters": {"k": {}, "c": {}, "h": {}},
        "observe": {"h + x": "height"},
    }
    fit = pinn.fit(observed.sample(frac=1, random_state=0), model)
    assert [estimate.value for estimate in fit.constants.values()] == pytest.approx([4, 0.3, 2], rel=1e-6)
    assert fit.runs[0].network.at(times)[:, 1] == pytest.approx(data.v, abs=1e-5)


def simulate_predator_prey(a=lambda t: 1.0, **options):
    def compute_derivatives(t, p, q):
        return p * (a(t) - 2 * q), q * (p - 0.3)

    return simulate_table(compute_derivatives, {"P": 0.2, "Q": 0.3}, np.linspace(0, 26, 120), **options)


def test_constants_suffice_where_free_curves_would_be_confounded():
    fit = pinn.fit(
        simulate_predator_prey(noise=0.01), {"equations": PREDATOR_PREY, "parameters": dict.fromkeys("abcd", VARYING)}
    )
    assert {curve.verdict for curve in fit.curves.values()} == {"constant"}
    assert any("would be confounded" in note for note in fit.notes)


def test_a_constant_that_a_curve_can_imitate_is_named_and_the_band_allows_for_it():
    def compute_seasonal_rate(t):
        return 1 + 0.3 * np.sin(1.3 * t)

    model = {"equations": PREDATOR_PREY, "parameters": {"a": VARYING, "b": {}, "c": {}, "d": {}}}
    fit = pinn.fit(simulate_predator_prey(compute_seasonal_rate, noise=0.01), model)
    assert fit.constants["b"].confounded_with == ("a",)
    assert compute_coverage(fit.curves["a"].band, compute_seasonal_rate(fit.table.times)) > 0.9


def test_product_of_two_constants_leaves_both_undetermined():
    model = {"equations": {"A": "-p*q*A"}, "parameters": {"p": {}, "q": {}}}
    fit = pinn.fit(simulate_chain(lambda t: 2, noise=0.01), model)
    assert fit.constants["p"].confounded_with == ("q",)
    assert fit.constants["p"].value * fit.constants["q"].value == pytest.approx(2, rel=0.02)


def test_a_model_that_misses_the_data_is_poor():
    fit = pinn.fit(
        simulate_predator_prey(noise=0.01), {"equations": {"P": "a*P", "Q": "-b*Q"}, "parameters": {"a": {}, "b": {}}}
    )
    assert fit.adequacy == "poor" and not fit.is_usable and "misses 'P'" in fit.message


def test_exhausted_budget_is_reported():
    assert pinn.fit(simulate_chain(compute_sinusoidal_rate), build_chain_model(), budget=1e-9).status == "out-of-budget"


def test_too_few_rows_are_refused():
    model = {"equations": {"A": "a + b*A + c*A^2"}, "parameters": {"a": {}, "b": {}, "c": {}}}
    with pytest.raises(InputError, match="too few rows"):
        pinn.fit(simulate_chain(compute_sinusoidal_rate, rows=4), model)


def test_correlated_noise_does_not_make_a_constant_vary():
    data, draws = simulate_predator_prey(), np.random.default_rng(0).normal(size=(120, 2))
    data[["P", "Q"]] += 0.003 * lfilter([1], [1, -0.8], draws, axis=0)
    fit = pinn.fit(data, {"equations": PREDATOR_PREY, "parameters": {"a": VARYING, "b": {}, "c": {}, "d": {}}})
    assert fit.curves["a"].verdict == "constant"
    assert any("correlated in time" in note for note in fit.notes)


@pytest.mark.parametrize(("amplitude", "verdict"), [(0.0, "constant"), (0.3, "varying")])
def test_correlated_noise_in_a_single_column_is_told_from_a_varying_rate(amplitude, verdict):
    t = np.linspace(0, 4, 150)
    clean = 10 * np.exp(-0.5 * t - amplitude * np.sin(t) ** 2 / 2)
    for draws in np.random.default_rng(0).normal(size=(5, len(t))):
        data = {"t": t, "x": clean + 0.03 * lfilter([1], [1, -0.8], draws)}
        fit = pinn.fit(data, {"equations": {"x": "-k*x"}, "parameters": {"k": VARYING}})
        assert fit.curves["k"].verdict == verdict


def test_dense_rows_are_averaged_without_loss():
    data = simulate_chain(compute_sinusoidal_rate, rows=60_000, noise=0.01)
    fit = pinn.fit(data, build_chain_model())
    assert len(fit.solution.problem.observations.data) == 10_000
    assert compute_coverage(fit.curves["k1"].band, compute_sinusoidal_rate(data.t)) > 0.85
    assert fit.measurements["A"].noise_level == pytest.approx(0.01 * data.A.std(), rel=0.03)
    assert fit.measurements["A"].errors.rmse == pytest.approx(0.01 * data.A.std(), rel=0.02)


def test_sparsely_sampled_seasons_are_not_taken_for_noise():
    def compute_rate(t):
        return 0.2 + 0.3 * np.sin(2 * np.pi * t)

    data = simulate_table(lambda t, x: [x * (compute_rate(t) - x / 100)], {"x": 3.0}, np.arange(180) / 12, noise=0.01)
    fit = pinn.fit(data, {"equations": {"x": "x*(r - x/100)"}, "parameters": {"r": VARYING}})
    assert compute_relative_l2(fit.curves["r"].band.value, compute_rate(data.t)) < 0.05


def test_outlier_is_reported():
    data = simulate_chain(lambda t: 2, noise=0.01)
    data.loc[40, "B"] = -9.99
    fit = pinn.fit(data, build_chain_model(k1={}))
    assert any("'B' lies far from the fit at t = 0.5" in note for note in fit.notes)


def test_fit_imports_no_unneeded_large_library():
    script = (
        "import sys, numpy as np, pinn; t = np.linspace(0, 4, 20);"
        "data = {'t': t, 'x': np.exp(-t - t**2 / 8) + np.random.default_rng(0).normal(0, 0.02, 20)};"
        "pinn.fit(data, {'equations': {'x': '-k*x'}, 'parameters': {'k': {'varying': True}}}, starts=4);"
        "print({'torch', 'scipy.signal', 'scipy.stats'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
