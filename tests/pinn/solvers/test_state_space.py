"""The state-space solver, against closed forms and against collocation on the problems that both accept."""

from itertools import islice

import numpy as np
import pandas as pd
import pytest
from scipy.integrate import solve_ivp
from scipy.stats import multivariate_normal

from dynamics.errors import InputError
from dynamics.models.file import load_model
from dynamics.models.problem import read_model_table
from dynamics.runtime.deadline import Deadline
from pinn.estimation.interfaces import NO_INFLATION, Hyperparameters, InitialGuess
from pinn.estimation.lowering import lower_problem
from pinn.solvers.collocation.solver import CollocationSolver
from pinn.solvers.state_space import KalmanFilter, StateSpaceSolver

TRUE_VALUES = {"a": 1.0, "b": 0.02, "c": 0.8, "d": 0.01}
MODEL = {
    "equations": {"x": "a*x - b*x*y", "y": "d*x*y - c*y"},
    "parameters": {"a": {"min": 0}, "b": {"min": 0}, "c": {}, "d": {}},
}
NOISE_SAMPLERS = {
    "normal": lambda values, rng: rng.normal(values, 3.0),
    "lognormal": lambda values, rng: values * rng.lognormal(0.0, 0.08, values.shape),
    "poisson": lambda values, rng: rng.poisson(values).astype(float),
}


@pytest.fixture(autouse=True)
def ignore_floating_point_errors():
    with np.errstate(all="ignore"):
        yield


def simulate_predator_prey(noise_kind, row_count=40):
    def evaluate_derivatives(_, states):
        (x, y), (a, b, c, d) = states, TRUE_VALUES.values()
        return a * x - b * x * y, d * x * y - c * y

    rng, times, runs = np.random.default_rng(0), np.linspace(0, 12, row_count), []
    for run, initial_states in enumerate([(40, 20), (150, 70)]):
        states = solve_ivp(evaluate_derivatives, (0, 12), initial_states, t_eval=times, rtol=1e-10).y
        x, y = NOISE_SAMPLERS[noise_kind](states, rng)
        runs.append(pd.DataFrame({"run": run, "t": times, "y": y, "x": x}))
    data = pd.concat(runs, ignore_index=True)
    data.loc[[0, 5, 6], "y"] = np.nan
    return data


def build_problem(data, **sections):
    return lower_problem(*read_model_table(load_model(MODEL | sections), data), adds_weekly_factors=False)


def minimize_from_first_guess(solver, problem, noise):
    return solver.minimize(problem, next(solver.generate_initial_guesses(problem, noise, 0, [], 1))[0], tolerance=1e-3)


def fit_with_estimated_scales(problem):
    """Return the state-space solution under the maximum-likelihood noise scales."""
    solver, observations = StateSpaceSolver(), problem.observations
    solution = minimize_from_first_guess(solver, problem, observations.build_initial_noise())
    noise = observations.maximize_scales(solution.predicted, solution.noise)
    return solver.minimize(problem, InitialGuess(Hyperparameters(noise), warm_start=solution), tolerance=1e-3)


@pytest.fixture(scope="module")
def white_noise_solution():
    with np.errstate(all="ignore"):
        return fit_with_estimated_scales(build_problem(simulate_predator_prey("normal"), noise={"all": "normal"}))


@pytest.mark.parametrize(
    ("noise_kind", "row_count"), [("normal", 40), ("lognormal", 40), ("poisson", 40), ("normal", 12)]
)
def test_estimates_errors_and_likelihood_match_collocation(noise_kind, row_count):
    problem = build_problem(simulate_predator_prey(noise_kind, row_count), noise={"all": noise_kind})
    assert StateSpaceSolver().list_unsupported_features(problem) == ()
    solution, collocation = fit_with_estimated_scales(problem), CollocationSolver()
    expected = collocation.finalize(minimize_from_first_guess(collocation, problem, solution.noise), Deadline())
    assert solution.converged and expected.converged

    posterior, expected_posterior = solution.build_posterior(), expected.linearize(for_errors=True).build_posterior()
    expected_errors = np.sqrt(expected_posterior.compute_covariance().diagonal())
    assert (np.abs(solution.parameters - expected.parameters) < 0.1 * expected_errors).all()
    assert np.sqrt(posterior.compute_covariance().diagonal()) == pytest.approx(expected_errors, rel=0.05)
    assert solution.objective == pytest.approx(expected.cost, abs=0.5)

    arguments = np.empty(0), NO_INFLATION, 50.0
    runs, expected_runs = (item.compute_run_covariances(*arguments) for item in (posterior, expected_posterior))
    for run, expected_run in zip(runs, expected_runs, strict=True):
        expected_errors = np.sqrt(expected_run.covariance.diagonal())
        assert run.names == expected_run.names
        assert (np.abs(run.values - expected_run.values) < 0.1 * expected_errors).all()
        assert np.sqrt(run.covariance.diagonal()) == pytest.approx(expected_errors, rel=0.05)


def test_kalman_filter_matches_dense_gaussian_likelihood_and_posterior():
    rng, node_count = np.random.default_rng(0), 6
    transitions, increments = rng.normal(size=(node_count, 2, 2)), rng.normal(size=(node_count, 2))
    variances, process_covariances = rng.uniform(0.5, 2, (node_count, 2)), np.tile(0.3 * np.eye(2), (node_count, 1, 1))
    variances[2, 0] = np.inf
    kalman_filter = KalmanFilter(
        transitions, process_covariances, variances, np.arange(node_count) == 0, np.full(2, 4.0)
    )

    difference_matrix = np.eye(2 * node_count)
    for node in range(1, node_count):
        difference_matrix[2 * node : 2 * node + 2, 2 * node - 2 : 2 * node] = -transitions[node - 1]
    propagator, is_observed = np.linalg.inv(difference_matrix), np.isfinite(variances.ravel())
    mean, prior = (
        propagator @ np.r_[0, 0, increments[:-1].ravel()],
        propagator @ np.diag([4, 4] + [0.3] * 10) @ propagator.T,
    )
    covariance = prior[is_observed][:, is_observed] + np.diag(variances.ravel()[is_observed])
    gain = prior[:, is_observed] @ np.linalg.inv(covariance)

    innovations = kalman_filter.compute_innovations(increments)
    assert innovations @ innovations == pytest.approx(
        mean[is_observed] @ np.linalg.solve(covariance, mean[is_observed])
    )
    assert 2 * kalman_filter.half_log_determinant == pytest.approx(np.linalg.slogdet(covariance)[1])
    assert kalman_filter.smooth_states(increments).ravel() == pytest.approx(mean - gain @ mean[is_observed])
    assert kalman_filter.compute_state_covariances(np.array([0]))[0] == pytest.approx(
        (prior - gain @ prior[is_observed])[:2, :2]
    )


def test_marginal_likelihood_matches_closed_form_for_linear_decay():
    times = np.linspace(0, 3, 20)
    values = 5 * np.exp(-0.7 * times) + np.random.default_rng(0).normal(0, 0.1, len(times))
    sections = {"equations": {"x": "-k*x"}, "parameters": {"k": {}}, "noise": {"x": {"sd": 0.1}}}
    solution = fit_with_estimated_scales(build_problem(pd.DataFrame({"t": times, "x": values}), **sections))
    # The initial state's prior is centred on the first value, with three times the data's root mean square as its sd.
    decay = np.exp(-solution.parameters[0] * times)
    covariance = 9 * np.mean(values**2) * np.outer(decay, decay) + 0.1**2 * np.eye(len(times))
    expected = multivariate_normal(values[0] * decay, covariance).logpdf(values)
    assert solution.marginal_log_likelihood == pytest.approx(expected, abs=1e-3)


def test_fixed_value_one_standard_error_away_costs_half_a_nat(white_noise_solution):
    solution = white_noise_solution
    value = solution.parameters[0] + np.sqrt(solution.build_posterior().compute_covariance()[0, 0])
    guess = InitialGuess(solution.hyperparameters, warm_start=solution)
    profiled = StateSpaceSolver().minimize(solution.problem, guess, fixed_values={"a": value}, tolerance=1e-3)
    assert profiled.parameters[0] == pytest.approx(value)
    assert profiled.objective - solution.objective == pytest.approx(0.5, abs=0.05)


def test_random_starts_reach_the_same_optimum(white_noise_solution):
    solver, problem = StateSpaceSolver(), white_noise_solution.problem
    batches = solver.generate_initial_guesses(problem, white_noise_solution.noise, 0, [], 4)
    for guess in next(islice(batches, 1, None)):
        assert solver.minimize(problem, guess).objective == pytest.approx(white_noise_solution.objective, abs=0.5)


def test_expired_deadline_gives_unconverged_solution(white_noise_solution):
    guess = InitialGuess(white_noise_solution.hyperparameters)
    assert not StateSpaceSolver().minimize(white_noise_solution.problem, guess, deadline=Deadline(0)).converged


def test_undefined_equations_give_no_solution():
    problem = build_problem(simulate_predator_prey("normal"), equations={"x": "sqrt(-a*x) + b", "y": "d*x - c*y"})
    assert minimize_from_first_guess(StateSpaceSolver(), problem, problem.observations.build_initial_noise()) is None


@pytest.mark.parametrize(
    ("sections", "expected"),
    [
        ({"equations": MODEL["equations"] | {"z": "x - z"}}, "a state that is not measured directly"),
        ({"parameters": MODEL["parameters"] | {"a": {"varying": True}}}, "a varying parameter"),
        ({"parameters": MODEL["parameters"] | {"a": {"per_run": True}}}, "a constant that differs between runs"),
        ({"parameters": MODEL["parameters"] | {"a": {"min": 0, "max": 2}}}, "a bound other than a minimum of 0"),
        ({"initial": {"x": 40}}, "a given initial state"),
        ({"doses": [{"state": "x", "at": [3.0], "amount": 5}]}, "a dose"),
        ({"noise": {"all": "laplace"}}, "laplace noise"),
    ],
)
def test_unsupported_features_are_listed(sections, expected):
    problem = build_problem(simulate_predator_prey("normal"), **sections)
    assert expected in StateSpaceSolver().list_unsupported_features(problem)
    with pytest.raises(InputError, match="the state-space solver cannot take"):
        minimize_from_first_guess(StateSpaceSolver(), problem, problem.observations.build_initial_noise())
