"""Collocation and shooting give the same statistical answer to the same problem."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import ratelaw
from tests.simulated import build_chain_model, simulate_chain, simulate_table

SOLVER_DEPENDENCE = Path(__file__).parents[2] / "faults" / "solver-dependence"
SOLVERS = ("collocation", "shooting")
MAX_ESTIMATE_DIFFERENCE = 0.1  # in standard errors
MAX_STD_ERROR_DIFFERENCE = 0.05  # relative
MAX_LOG_LIKELIHOOD_DIFFERENCE = 0.5

DECAY = {"equations": {"x": "-k*x"}, "parameters": {"k": {"min": 0}}}
LOGISTIC = {"equations": {"x": "r*x*(1 - x/K)"}, "parameters": {"r": {"min": 0}, "K": {"min": 0}}}
CHAIN = build_chain_model(k1={"min": 0}, k2={"min": 0})
EPIDEMIC = {
    "equations": {"S": "-beta*S*I/N", "I": "beta*S*I/N - gamma*I", "R": "gamma*I"},
    "parameters": {"N": 10_000, "beta": {"min": 0}, "gamma": {"min": 0}},
    "initial": {"t": 0, "S": "N - I", "I": 20, "R": 0},
    "observe": {"increase(I + R)": "cases"},
}


def simulate_logistic(row_count=60, initial_value=0.5, max_time=10.0):
    """Return noise-free logistic growth with r = 0.9 and K = 10."""
    times = np.linspace(0, max_time, row_count)
    return simulate_table(lambda t, x: [0.9 * x * (1 - x / 10)], {"x": initial_value}, times)


def simulate_decay(row_count=60):
    """Return noise-free decay with k = 0.5, over a factor of 55."""
    times = np.linspace(0, 8, row_count)
    return pd.DataFrame({"t": times, "x": 20 * np.exp(-0.5 * times)})


def simulate_incidence():
    """Return the expected daily cases of EPIDEMIC with beta = 0.5 and gamma = 0.2."""

    def compute_derivatives(time, susceptible, infected):
        infections = 0.5 * susceptible * infected / 10_000
        return -infections, infections - 0.2 * infected

    states = simulate_table(compute_derivatives, {"S": 9980.0, "I": 20.0}, np.arange(51.0))
    return pd.DataFrame({"t": states["t"][1:], "cases": -np.diff(states["S"])})


def simulate_white_noise(rng):
    table = simulate_logistic()
    return table.assign(x=table["x"] + rng.normal(0, 0.15, len(table)))


def simulate_autocorrelated_noise(rng):
    table = simulate_logistic(row_count=150)
    return table.assign(x=table["x"] + lfilter([1], [1, -0.8], rng.normal(0, 0.08, len(table))))


def simulate_proportional_noise(rng):
    table = simulate_decay()
    return table.assign(x=table["x"] * rng.lognormal(0, 0.08, len(table)))


def simulate_combined_noise(rng):
    table = simulate_decay(row_count=100)
    return table.assign(x=rng.normal(table["x"], np.hypot(0.05 * table["x"], 0.08)))


def simulate_poisson_counts(rng):
    table = simulate_incidence()
    return table.assign(cases=rng.poisson(table["cases"]))


def simulate_negative_binomial_counts(rng):
    table, size = simulate_incidence(), 20
    return table.assign(cases=rng.negative_binomial(size, size / (size + table["cases"])))


def simulate_outliers(rng):
    table = simulate_logistic()
    table["x"] += 0.1 * rng.standard_t(4, len(table))
    table.loc[[17, 41], "x"] += [1.5, -2.0]
    return table


def simulate_censored_values(rng):
    """About 30% of the values are below the detection limit of 1.2."""
    table = simulate_decay()
    values = rng.normal(table["x"], 0.3)
    return table.assign(x=["<1.2" if value < 1.2 else f"{value:.6f}" for value in values])


def simulate_two_series(rng):
    table = simulate_chain(lambda t: 3.0, rows=40)
    return table.assign(A=rng.normal(table["A"], 0.02), B=rng.normal(table["B"], 0.004))


def simulate_runs_with_different_noise(rng):
    tables = []
    for run, (initial_value, noise_sd) in enumerate([(0.5, 0.03), (2.0, 0.3), (16.0, 0.1)]):
        table = simulate_logistic(row_count=40, initial_value=initial_value, max_time=8.0)
        tables.append(table.assign(x=rng.normal(table["x"], noise_sd), run=f"run{run}"))
    return pd.concat(tables, ignore_index=True)


def simulate_biexponential_decay(rng):
    """DECAY lacks the fast component, so its residuals are systematic."""
    table = simulate_decay()
    return table.assign(x=rng.normal(table["x"] + 6 * np.exp(-2.5 * table["t"]), 0.05))


@dataclass(frozen=True)
class Case:
    """`noise` is the entry under [noise]. An expectation of None is not checked."""

    simulate_table: Callable[[np.random.Generator], pd.DataFrame]
    model: dict
    noise: str
    expected_kind: str | None
    expected_adequacy: str | None = None
    expected_noise_field: str | None = None  # shows that the fit modelled this property of the noise


CASES = {
    "white-auto": Case(simulate_white_noise, LOGISTIC, "auto", "normal", "within-noise"),
    "white-named": Case(simulate_white_noise, LOGISTIC, "normal", "normal", "within-noise"),
    "autocorrelated-auto": Case(simulate_autocorrelated_noise, LOGISTIC, "auto", "normal", None, "correlation"),
    "autocorrelated-named": Case(simulate_autocorrelated_noise, LOGISTIC, "normal", "normal"),
    "proportional-auto": Case(simulate_proportional_noise, DECAY, "auto", "lognormal", "within-noise"),
    "proportional-named": Case(simulate_proportional_noise, DECAY, "lognormal", "lognormal", "within-noise"),
    "combined-named": Case(simulate_combined_noise, DECAY, "combined", "lognormal", "within-noise", "floor"),
    "poisson-auto": Case(simulate_poisson_counts, EPIDEMIC, "auto", "poisson", "within-noise"),
    "poisson-named": Case(simulate_poisson_counts, EPIDEMIC, "poisson", "poisson", "within-noise"),
    "negative-binomial": Case(simulate_negative_binomial_counts, EPIDEMIC, "negative-binomial", "negative-binomial"),
    "student": Case(simulate_outliers, LOGISTIC, "student", "student"),
    "censored-auto": Case(simulate_censored_values, DECAY, "auto", "normal", "within-noise", "below_limit"),
    "censored-named": Case(simulate_censored_values, DECAY, "normal", "normal", "within-noise", "below_limit"),
    "two-series": Case(simulate_two_series, CHAIN, "auto", "normal", "within-noise"),
    "noise-by-run": Case(simulate_runs_with_different_noise, LOGISTIC, "auto", "normal", "within-noise", "level[run0]"),
    "misspecified-auto": Case(simulate_biexponential_decay, DECAY, "auto", None, "approximate"),
    "misspecified-named": Case(simulate_biexponential_decay, DECAY, "normal", "normal", "approximate"),
}


def fit_with_both_solvers(table, model):
    results = [ratelaw.fit(table, model, solver=solver, search="builtin") for solver in SOLVERS]
    assert tuple(result.solver for result in results) == SOLVERS
    return results


def collect_estimates(result):
    """Return the fitted constants and the fitted initial states, by name."""
    estimates = {name: estimate for name, estimate in result.parameters.items() if estimate.value is not None}
    fitted_states = result.model["equations"].keys() - result.model.get("initial", {}).keys()
    for run in result.runs:
        estimates |= {f"{state}(0)[{run.name}]": run.start[state] for state in fitted_states}
    return estimates


def get_noise_kinds(result):
    return {name: measurement.noise["kind"] for name, measurement in result.measurements.items()}


def assert_results_agree(first, second, constant_names):
    """`constant_names` must be among the estimates that are compared."""
    assert get_noise_kinds(first) == get_noise_kinds(second)
    assert first.adequacy == second.adequacy
    assert first.log_likelihood == pytest.approx(second.log_likelihood, abs=MAX_LOG_LIKELIHOOD_DIFFERENCE)
    assert first.aic == pytest.approx(second.aic, abs=2 * MAX_LOG_LIKELIHOOD_DIFFERENCE)
    first_estimates, second_estimates = collect_estimates(first), collect_estimates(second)
    assert first_estimates.keys() == second_estimates.keys()
    assert set(constant_names) <= first_estimates.keys()
    for name, estimate in first_estimates.items():
        other = second_estimates[name]
        assert estimate.value == pytest.approx(other.value, abs=MAX_ESTIMATE_DIFFERENCE * other.std_error), name
        assert estimate.std_error == pytest.approx(other.std_error, rel=MAX_STD_ERROR_DIFFERENCE), name


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_solvers_agree(case):
    table = case.simulate_table(np.random.default_rng(1))
    collocation, shooting = fit_with_both_solvers(table, case.model | {"noise": {"all": case.noise}})
    constant_names = [name for name, entry in case.model["parameters"].items() if isinstance(entry, dict)]
    assert_results_agree(collocation, shooting, constant_names)
    if case.expected_kind is not None:
        assert set(get_noise_kinds(shooting).values()) == {case.expected_kind}
    if case.expected_adequacy is not None:
        assert shooting.adequacy == case.expected_adequacy
    if case.expected_noise_field is not None:
        for result in (collocation, shooting):
            assert case.expected_noise_field in result.measurements["x"].noise


def test_solvers_agree_on_varying_parameter():
    table = simulate_chain(lambda t: 1 + 4 * t, rows=50, noise=0.02)
    collocation, shooting = fit_with_both_solvers(table, build_chain_model())
    for result, other in [(collocation, shooting), (shooting, collocation)]:
        assert result.parameters["k1"].verdict == "varying"
        values, band = result.curves["k1"].value, other.curves["k1"]
        assert np.all((band.low <= values) & (values <= band.high))
    assert_results_agree(collocation, shooting, ["k2"])


@pytest.mark.parametrize("solver", ["auto", *SOLVERS])
def test_dose_times_and_dose_column_give_same_result(solver):
    table = SOLVER_DEPENDENCE / "data.csv"
    with_times = ratelaw.fit(table, SOLVER_DEPENDENCE / "at.toml", search="builtin")
    with_column = ratelaw.fit(table, SOLVER_DEPENDENCE / "column.toml", solver=solver, search="builtin")
    assert get_noise_kinds(with_times) == get_noise_kinds(with_column)
    assert with_times.aic == pytest.approx(with_column.aic, abs=0.1)
    for name in ("ka", "ke", "V"):
        first, second = with_times.parameters[name], with_column.parameters[name]
        assert first.value == pytest.approx(second.value, abs=MAX_ESTIMATE_DIFFERENCE * second.std_error), name
        assert first.std_error == pytest.approx(second.std_error, rel=MAX_STD_ERROR_DIFFERENCE), name
