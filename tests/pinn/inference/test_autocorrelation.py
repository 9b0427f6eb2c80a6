"""The log-likelihood, `compare` and a curve's band under autocorrelated residuals."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, optimize, signal, stats

import pinn
import ratelaw
from dynamics.observation.autocorrelation import maximize_ar1_likelihood
from tests.simulated import REAL_DIRECTORY, requires_real_data

FAULTS = Path(__file__).parents[2] / "faults"
TIMES = np.linspace(0, 10, 60)


def draw_ar1_noise(seed, count, autocorrelation):
    innovations = np.random.default_rng(seed).normal(size=count + 50) * np.sqrt(1 - autocorrelation**2)
    return signal.lfilter([1], [1, -autocorrelation], innovations)[50:]


def compute_ar1_log_density(residuals, sd, autocorrelation):
    lags = np.abs(np.subtract.outer(range(len(residuals)), range(len(residuals))))
    return stats.multivariate_normal.logpdf(residuals, cov=sd**2 * autocorrelation**lags)


def build_model(right_hand_side, **sections):
    parameters = {name: {} for name in "kbc" if name in right_hand_side}
    return {"equations": {"x": right_hand_side}, "parameters": parameters, **sections}


@pytest.mark.parametrize("autocorrelation", [-0.5, 0.0, 0.5, 0.99])
def test_ar1_optimum_matches_dense_maximization(autocorrelation):
    runs = [3 * draw_ar1_noise(seed, count, autocorrelation) for seed, count in enumerate((25, 1, 14))]
    is_run_start = np.concatenate([np.arange(len(run)) == 0 for run in runs])
    optimum = maximize_ar1_likelihood(np.concatenate(runs), is_run_start)

    def compute_cost(values):
        return -sum(compute_ar1_log_density(run, *values) for run in runs)

    expected = optimize.minimize(compute_cost, [3, 0.5], bounds=[(0.1, 30), (0, 0.9999)], method="Nelder-Mead")
    independent_cost = compute_cost([np.sqrt(np.mean(np.concatenate(runs) ** 2)), 0.0])
    assert (optimum.sd, optimum.autocorrelation) == pytest.approx(expected.x, abs=2e-3)
    assert optimum.log_likelihood_gain == pytest.approx(independent_cost - expected.fun, abs=1e-4)


@pytest.mark.parametrize("solver", ["collocation", "shooting"])
def test_log_likelihood_is_the_joint_maximum_under_ar1_noise(solver):
    data = 100 * np.exp(-0.5 * TIMES) + draw_ar1_noise(1, 60, 0.85)
    # Only shooting takes a prior of this form. It is flat over the values that matter.
    prior = {"prior": {"log_density": "-1e-9*k"}} if solver == "shooting" else {}
    result = ratelaw.fit({"t": TIMES, "x": data}, build_model("-k*x") | {"parameters": {"k": prior}})

    def compute_cost(values):
        return -compute_ar1_log_density(data - values[0] * np.exp(-values[1] * TIMES), *values[2:])

    bounds = [(90, 110), (0.4, 0.6), (0.1, 5), (0, 0.99)]
    expected = optimize.minimize(compute_cost, [100, 0.5, 1, 0.8], bounds=bounds, method="Nelder-Mead")
    assert result.log_likelihood == pytest.approx(-expected.fun, abs=0.01)
    assert result.aic == pytest.approx(2 * 4 + 2 * expected.fun, abs=0.02)
    assert result.measurements["x"].noise["correlation"] == pytest.approx(expected.x[3], abs=0.01)


MISSPECIFIED_TRUTHS = {
    "two exponentials": lambda seed: (
        5 * np.exp(-1.5 * TIMES) + 3 * np.exp(-0.2 * TIMES) + 0.02 * draw_ar1_noise(seed, 60, 0)
    ),
    "oscillation": lambda seed: (
        8 * np.exp(-0.3 * TIMES) + 0.2 * np.sin(2.5 * TIMES) + 0.05 * draw_ar1_noise(seed, 60, 0)
    ),
}


@pytest.mark.parametrize("truth", MISSPECIFIED_TRUTHS)
def test_larger_nested_model_has_no_lower_log_likelihood(truth):
    for seed in (0, 12):
        table = {"t": TIMES, "x": MISSPECIFIED_TRUTHS[truth](seed)}
        fits = [pinn.fit(table, build_model(formula)) for formula in ("-k*x", "b - k*x", "b - k*x + c*t")]
        assert np.diff([fit.score.log_likelihood for fit in fits]).min() > -0.01, seed


def test_prediction_of_zero_gains_nothing_from_proportional_ar1_noise():
    times = np.linspace(0.25, 12, 24)
    expected = 6 * np.exp(-1.2 * times) + 3 * np.exp(-0.3 * times) + 1 / (1 + 0.2 * times)
    values = np.outer([1, 2], expected).ravel() * np.exp(0.02 * draw_ar1_noise(0, 48, 0))
    table = {"run": np.repeat([1, 2], 24), "t": np.tile(times, 2), "x": values}
    small, large = (pinn.fit(table, build_model(formula)).score for formula in ("-k*x", "b - k*x"))
    assert large.log_likelihood > small.log_likelihood


def test_useless_parameter_does_not_lower_the_least_squares_log_likelihood():
    # The noise is orthogonal to the sensitivities of both models, so that they have the same residuals.
    times, decay = TIMES[::5], np.exp(-0.3 * TIMES[::5])
    sensitivities, noise = np.c_[decay, times * decay, 1 - decay], 0.05 * draw_ar1_noise(0, 12, 0)
    table = {"t": times, "x": 8 * decay + noise - sensitivities @ np.linalg.lstsq(sensitivities, noise)[0]}
    small, large = (pinn.fit(table, build_model(formula, noise={"all": "shared"})) for formula in ("-k*x", "b - k*x"))
    assert large.score.log_likelihood == pytest.approx(small.score.log_likelihood, abs=1e-3)


@requires_real_data
def test_battery_models_rank_by_their_errors():
    names = ["two-pairs", "one-pair", "resistor"]
    fits = {
        name: ratelaw.fit(REAL_DIRECTORY / "battery-pulse.csv", REAL_DIRECTORY / f"models/battery-{name}.toml")
        for name in names
    }
    comparison = ratelaw.compare(fits)
    assert ([fit.name for fit in comparison.fits], comparison.preferred) == (names, "two-pairs")
    assert fits["one-pair"].log_likelihood > 2223.1
    assert fits["one-pair"].parameters["tau1"].value == pytest.approx(3.659, rel=1e-3)


def test_poor_fit_is_never_preferred():
    table = {"t": TIMES, "x": np.sin(2 * TIMES) + 0.01 * draw_ar1_noise(0, 60, 0)}
    poor_fits = {}
    for formula in ("-k*x", "b - k*x"):
        with pytest.raises(ratelaw.FailedFit) as failure:
            ratelaw.fit(table, build_model(formula))
        poor_fits[formula] = failure.value.result
    # Its given sd is so large that its AIC is the worst.
    usable = ratelaw.fit(table, build_model("b*sin(2*t + pi/2)", noise={"x": {"sd": 100}}))
    comparison = ratelaw.compare(poor_fits | {"usable": usable})
    assert comparison.preferred == "usable" and [fit.weight for fit in comparison.fits] == [1, 0, 0]
    assert ratelaw.compare(poor_fits).preferred is None


def compute_band_coverage(table, model, expected):
    band = pinn.fit(table, model).curves["k"].band
    return np.mean((band.low <= expected) & (expected <= band.high))


def test_band_covers_the_rate_in_the_fault_table():
    directory = FAULTS / "autocorrelated-band"
    table = pd.read_csv(directory / "data.csv")
    assert compute_band_coverage(table, directory / "model.toml", 0.2 + 0.1 * np.sin(table.t)) >= 0.9


def test_band_covers_a_growth_rate_under_ar1_noise():
    times = np.linspace(0, 12, 150)
    rate, state = 0.3 * np.exp(-times / 5), 2 * np.exp(1.5 * (1 - np.exp(-times / 5)))
    model = {"equations": {"x": "k*x"}, "parameters": {"k": {"varying": True}}}
    tables = [{"t": times, "x": state + 0.05 * draw_ar1_noise(seed, 150, 0.8)} for seed in range(6)]
    assert np.mean([compute_band_coverage(table, model, rate) for table in tables]) >= 0.9


@pytest.mark.parametrize("seed", [1, 4])
def test_independent_noise_on_a_curve_near_its_bound_is_not_tempered(seed):
    def compute_input(time):
        return 0.01 + (time / 5) ** 2 * np.exp(2 - time / 2.5)

    times, rng = np.linspace(0, 30, 16), np.random.default_rng(seed)
    state = integrate.solve_ivp(lambda t, x: compute_input(t) - 0.5 * x, (0, 30), [0], t_eval=times, rtol=1e-8).y[0]
    data = {"t": times, "u": compute_input(times) * rng.lognormal(0, 0.25, 16), "x": state + rng.normal(0, 0.3, 16)}
    model = {
        "equations": {"x": "u - k*x"},
        "parameters": {"u": {"varying": True, "min": 0}, "k": {"min": 0}},
        "initial": {"x": 0},
        "observe": {"x": "x", "u": "u"},
        "noise": {"u": "lognormal", "x": "normal"},
    }
    fit = pinn.fit(data, model)
    assert fit.solution.hyperparameters.max_tempering == 1
    assert fit.curves["u"].band.value == pytest.approx(compute_input(times), abs=0.25)
