"""Fits by shooting: shared constants, and constants that runs draw from a population."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.stats import multivariate_normal

import ratelaw
from dynamics.models.file import load_model
from dynamics.models.problem import Problem
from dynamics.table import read_table
from pinn.estimation.interfaces import Hyperparameters
from pinn.estimation.problem import EstimationProblem
from pinn.solvers.shooting.compilation import compile_problem
from pinn.solvers.shooting.objective import Objective
from tests.simulated import REAL_DIRECTORY, requires_real_data

RANDOM = {"min": 0, "per_run": "random"}
POPULATION_TIMES = np.arange(1.0, 7)


def build_objective(model, table):
    problem = EstimationProblem(Problem.from_table(load_model(model), read_table(table)))
    return Objective(
        compile_problem(problem, {}, {}), Hyperparameters(problem.observations.build_initial_noise()), True
    )


def test_a_linear_population_has_its_exact_marginal_likelihood():
    rng = np.random.default_rng(0)
    values = rng.normal(2, 0.5, (15, 1)) * POPULATION_TIMES + rng.normal(0, 0.7, (15, len(POPULATION_TIMES)))
    table = pd.DataFrame(
        {"run": np.repeat(range(15), len(POPULATION_TIMES)), "t": np.tile(POPULATION_TIMES, 15), "x": values.ravel()}
    )
    model = {"equations": {"x": "v"}, "parameters": {"v": {"per_run": "random"}}, "initial": {"t": 0, "x": 0}}
    result = ratelaw.fit(table, model | {"noise": {"x": "normal"}})

    def compute_cost(numbers):
        covariance = numbers[1] ** 2 * np.outer(POPULATION_TIMES, POPULATION_TIMES) + numbers[2] ** 2 * np.eye(
            len(POPULATION_TIMES)
        )
        return -multivariate_normal(numbers[0] * POPULATION_TIMES, covariance).logpdf(values).sum()

    exact, estimated = minimize(compute_cost, [2, 0.5, 0.7]), result.parameters["v"]
    assert result.log_likelihood == pytest.approx(-exact.fun, abs=2e-3)
    assert [estimated.value, estimated.spread, result.measurements["x"].noise["level"]] == pytest.approx(
        exact.x, rel=5e-3
    )
    variance = exact.x[2] ** 2 / (POPULATION_TIMES @ POPULATION_TIMES)
    assert estimated.std_error == pytest.approx(np.sqrt((exact.x[1] ** 2 + variance) / 14), rel=0.02)
    shrinkage, individual = variance / (variance + exact.x[1] ** 2), result.parameters["v[3]"]
    assert (individual.value, individual.shrinkage) == pytest.approx(
        (
            shrinkage * exact.x[0]
            + (1 - shrinkage) * values[3] @ POPULATION_TIMES / (POPULATION_TIMES @ POPULATION_TIMES),
            shrinkage,
        ),
        rel=0.01,
    )


def test_zero_random_effect_sd_leaves_the_other_intervals_unchanged():
    rng = np.random.default_rng(0)
    values = 10 * np.exp(-rng.lognormal(-1.6, 0.3, (10, 1)) * POPULATION_TIMES) + rng.normal(
        0, 0.2, (10, len(POPULATION_TIMES))
    )
    table = pd.DataFrame(
        {"run": np.repeat(range(10), len(POPULATION_TIMES)), "t": np.tile(POPULATION_TIMES, 10), "x": values.ravel()}
    )
    model = {"equations": {"x": "-k*x"}, "initial": {"t": 0, "x": "c"}, "noise": {"x": "normal"}}
    shared, mixed = (ratelaw.fit(table, model | {"parameters": {"k": RANDOM, "c": c}}) for c in ({"min": 0}, RANDOM))
    assert mixed.parameters["c"].spread < 0.003
    for name in "kc":
        assert mixed.parameters[name].interval == pytest.approx(shared.parameters[name].interval, rel=0.005)


@requires_real_data
def test_phenobarbital_matches_its_reference(tmp_path):
    model = {
        "equations": {"A": "-CL/V*A"},
        "parameters": {"CL": RANDOM, "V": RANDOM},
        "inputs": {"Wt": "Wt"},
        "initial": {"A": 0},
        "observe": {"A/(V*Wt)": "conc"},
        "doses": [{"state": "A", "column": "dose"}],
    }
    result = ratelaw.fit(REAL_DIRECTORY / "phenobarbital.csv", model)
    estimated = [result.parameters[name] for name in ("CL", "V")]
    assert [estimate.value for estimate in estimated] == pytest.approx([0.00458, 1.005], rel=0.03)
    assert [estimate.spread for estimate in estimated] == pytest.approx([0.213, 0.184], rel=0.1)
    assert result.log_likelihood == pytest.approx(-438.57, abs=1)


def test_population_resolves_exchangeable_rates_and_predicts_a_new_subject(tmp_path):
    """Pooled, absorption and elimination can swap. They cannot once only one of them differs between subjects."""
    rng, t = np.random.default_rng(2), np.array([0.25, 0.5, 1, 2, 3, 4, 6, 9, 12, 18])
    rates = rng.lognormal(np.log(1.5), 0.5, (9, 1))
    values = 5 * rates / (rates - 0.15) * (np.exp(-0.15 * t) - np.exp(-rates * t)) + rng.normal(0, 0.05, (9, 10))
    table = pd.DataFrame({"run": np.repeat(range(9), 10), "t": np.tile(t, 9), "c": values.ravel()})
    model = {
        "equations": {"G": "-ka*G", "A": "ka*G - ke*A"},
        "parameters": {"ka": RANDOM, "ke": {"min": 0}, "V": {"min": 0}},
        "initial": {"t": 0, "G": 100, "A": 0},
        "observe": {"A/V": "c"},
    }
    ratelaw.fit(table, model, holdout="8", out=tmp_path)
    result = ratelaw.load(tmp_path)
    assert (result.parameters["ke"].value, result.parameters["V"].value) == pytest.approx((0.15, 20), rel=0.02)
    assert result.holdout.measurements["A/V"].errors.rmse < 0.15
    check = result.predictive_checks["A/V"]
    assert np.all((check.simulated[1].low < check.observed[1]) & (check.observed[1] < check.simulated[1].high))
    assert "Visual predictive check" in (tmp_path / "report.html").read_text(encoding="utf-8")


def build_decay_model(kind, sd="s"):
    return {
        "equations": {"x": "-k*x"},
        "parameters": {"k": {"min": 0}, "c": {"min": 0}, "s": {"min": 0}},
        "initial": {"t": 0, "x": 1},
        "terms": {"y": "c*x"},
        "observe": {"y": "y"},
        "noise": {"y": {"kind": kind, "sd": sd}},
    }


TIMES = np.linspace(0.2, 5, 40)
DECAY = pd.DataFrame({"t": TIMES, "y": 300 * np.exp(-0.6 * TIMES) * np.random.default_rng(1).lognormal(0, 0.1, 40)})


def test_lognormal_noise_is_a_regression_of_the_logarithms():
    result = ratelaw.fit(DECAY, build_decay_model("lognormal"), profile=True)
    (slope, intercept), covariance = np.polyfit(TIMES, np.log(DECAY.y), 1, cov=True)
    k, c = result.parameters["k"], result.parameters["c"]
    assert (k.value, np.log(c.value), k.std_error) == pytest.approx(
        (-slope, intercept, covariance[0, 0] ** 0.5), rel=1e-3
    )
    assert k.profile and np.diff(k.interval) == pytest.approx(2 * 2.024 * k.std_error, rel=0.05)


@pytest.mark.parametrize(("kind", "sd"), [("normal", "s"), ("lognormal", "s"), ("normal", "c*s")])
def test_scale_factor_and_noise_scale_are_solved_in_closed_form(kind, sd):
    objective = build_objective(build_decay_model(kind, sd), DECAY)
    with np.errstate(all="ignore"):
        point = objective.evaluate(np.log([0.5, 1.0, 1.0]), is_start=True)
        point = pickle.loads(pickle.dumps(objective)).evaluate(point.coordinates)  # as a worker would
    assert objective.has_closed_form.tolist() == [False, True, True]
    assert np.abs(point.gradient[1:]).max() < (1e-8 if sd == "s" else 1)


def test_laplace_noise_gives_the_least_absolute_deviations():
    result = ratelaw.fit(DECAY, build_decay_model("log-laplace"))
    exact = minimize(lambda p: np.abs(np.log(DECAY.y) - p[0] + p[1] * TIMES).mean(), [5.7, 0.6], method="Nelder-Mead")
    assert result.parameters["s"].value == pytest.approx(exact.fun, rel=2e-3)
    assert result.parameters["k"].std_error == pytest.approx(exact.fun / TIMES.std() / 38**0.5, rel=0.05)


@pytest.mark.cluster
def test_workers_give_the_same_digits():
    fits = [ratelaw.fit(DECAY, build_decay_model("normal"), jobs=jobs) for jobs in (1, 2)]
    assert fits[0].parameters == fits[1].parameters and fits[0].minima == fits[1].minima


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"parameters": {"k": RANDOM}}, "needs 3 runs"),
        ({"parameters": {"k": {"min": 1, "per_run": "random"}}}, "no other bound"),
        ({"noise": {"x": {"kind": "normal", "sd": "sdd"}}}, "no column 'sdd'"),
    ],
)
def test_invalid_model_is_rejected_with_its_reason(change, message):
    model = {"equations": {"x": "-k*x"}, "parameters": {"k": {}}, "initial": {"x": 1}, "observe": {"x": "y"}}
    with pytest.raises(ratelaw.InputError, match=message):
        ratelaw.fit(DECAY, model | change)


@pytest.mark.parametrize("limit", [-np.inf, 5.0])
def test_combined_noise_is_the_same_in_both_solvers(limit):
    expected = 300 * np.exp(-TIMES)
    values = expected + np.hypot(3, 0.1 * expected) * np.random.default_rng(0).normal(size=len(TIMES))
    cells = [f"<{limit}" if value < limit else str(value) for value in values]
    table = pd.DataFrame({"t": TIMES, "x": cells, "dose": 0.0})
    table.loc[len(TIMES) - 1, "dose"] = 1.0  # too late to matter, but a column of doses asks for shooting
    model = {"equations": {"x": "-k*x"}, "parameters": {"k": {"min": 0}}, "noise": {"x": "combined"}}
    doses = [{"state": "x", "column": "dose"}]
    by_collocation, by_shooting = ratelaw.fit(table, model), ratelaw.fit(table, model | {"doses": doses})
    assert by_shooting.parameters["k"].value == pytest.approx(by_collocation.parameters["k"].value, rel=0.02)
    assert by_shooting.log_likelihood == pytest.approx(by_collocation.log_likelihood, abs=0.05)
    assert by_shooting.measurements["x"].noise.keys() == by_collocation.measurements["x"].noise.keys()

    objective = build_objective(model | {"doses": doses}, table)
    coordinates = objective.to_coordinates({"k": 0.9, "_start_x[1]": 250, "_scale_0": 0.2, "_floor_0": 10})

    def evaluate(coordinates):
        values, derivatives = objective.compiled.to_run_values(coordinates)
        paths = objective.compiled.integrator.integrate(values, derivatives, 1e-11)
        return objective.assemble_point(coordinates, objective.compute_terms(values, derivatives, paths), paths)

    steps = 1e-4 * np.eye(4)
    differences = [(evaluate(coordinates + step).cost - evaluate(coordinates - step).cost) / 2e-4 for step in steps]
    assert evaluate(coordinates).gradient == pytest.approx(differences, rel=1e-3)


def test_time_that_prevents_a_steady_state_is_named():
    times = np.linspace(0, 10, 21)
    model = {"equations": {"x": "k*t - x"}, "parameters": {"k": {"min": 0}}, "initial": {"x": 0}}
    with pytest.raises(ratelaw.FitError, match=r"no steady state.* x depends on t"):
        ratelaw.fit({"t": times, "x": times - 1 + np.exp(-times)}, model | {"steady": {"start": True}})


@pytest.mark.parametrize(("initial_count", "seed"), [(100, 1), (15, 0)])
def test_poisson_noise_is_selected_in_a_population(initial_count, seed):
    rng = np.random.default_rng(seed)
    initial_counts, rates = initial_count * rng.lognormal(0, 0.4, (12, 1)), rng.lognormal(-1, 0.3, (12, 1))
    counts = rng.poisson(initial_counts * np.exp(-rates * POPULATION_TIMES))
    table = {"run": np.repeat(range(12), counts.shape[1]), "t": np.tile(POPULATION_TIMES, 12), "x": counts.ravel()}
    model = {"equations": {"x": "-k*x"}, "parameters": {"k": RANDOM, "a": RANDOM}, "initial": {"t": 0, "x": "a"}}
    assert ratelaw.fit(pd.DataFrame(table), model).measurements["x"].noise["kind"] == "poisson"
