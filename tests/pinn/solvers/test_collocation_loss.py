"""The solver's derivatives against finite differences, and its likelihood against a closed form."""

import numpy as np
import pytest
from scipy import stats

import pinn
from dynamics.models.file import load_model
from dynamics.table import read_table
from pinn.estimation.lowering import lower_problem
from pinn.solvers.collocation.initialization import build_initial_iterate, choose_initial_parameters
from pinn.solvers.collocation.loss import Linearization
from pinn.solvers.collocation.problem import compile_problem


def test_linearization_matches_finite_difference_of_loss():
    times = np.linspace(0, 4, 12)
    table = read_table({"t": times, "y": 2 + np.sin(times), "z": np.exp(-times / 4)})
    model = {
        "equations": {"a": "-k*a*b + c", "b": "k*a - b^2"},
        "parameters": {"k": {"varying": True, "min": 0}, "c": {}, "d": {}, "s": {}},
        "initial": {"b": "c*d"},
        "observe": {"s*a": "y", "b": "z"},
        "noise": {"b": "lognormal", "s*a": "student"},
        "doses": [{"state": "a", "at": [2], "amount": "d"}],
    }
    problem = compile_problem(lower_problem(load_model(model), table))
    iterate = build_initial_iterate(problem, *choose_initial_parameters(problem, None))
    proposal = Linearization(iterate, process_noise=1.0).propose_step(0.0)
    # Along a Gauss-Newton step, the initial slope of a sum of squares is twice the predicted reduction.
    forward, backward = (proposal.compute_cost(iterate.vector + size * proposal.step) for size in (1e-6, -1e-6))
    assert (backward - forward) / 2e-6 == pytest.approx(2 * proposal.predicted_reduction, rel=1e-4)


def test_straight_line_fit_matches_linear_regression():
    times = np.linspace(0, 5, 20)
    values = 1 + 0.7 * times + np.random.default_rng(0).normal(0, 0.1, 20)
    model = {"equations": {"x": "v"}, "parameters": {"v": {}}, "noise": {"x": {"sd": 0.1}}}
    fit, line = pinn.fit({"t": times, "x": values}, model), stats.linregress(times, values)
    design, residuals = np.c_[np.ones(20), times] / 0.1, values - line.intercept - line.slope * times
    assert fit.constants["v"].value == pytest.approx(line.slope)
    assert fit.constants["v"].std_error == pytest.approx(np.linalg.inv(design.T @ design)[1, 1] ** 0.5, rel=1e-4)
    assert fit.solution.cost == pytest.approx(-stats.norm.logpdf(residuals, 0, 0.1).sum())
    assert fit.solution.linearize().build_posterior().compute_leverages() == pytest.approx([2], rel=1e-4)
    chi_square, _ = fit.solution.linearize().compute_evidence({})
    assert chi_square == pytest.approx(np.sum((residuals / 0.1) ** 2))
