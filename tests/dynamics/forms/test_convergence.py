"""The solvers of delays, fractional orders, random forcing and space against mathematics, and their model files."""

import math
from dataclasses import replace

import numpy as np
import pytest
import sympy as sp
from scipy.special import erfcx
from scipy.stats import multivariate_normal

from dynamics.errors import InputError
from dynamics.forms.equations import Equations, Rows
from dynamics.forms.fixed_step import build_solver
from dynamics.models.file import load_model
from dynamics.models.forms import DELAY

SPACE = {"space": {"x": {"min": 0, "max": 1}}}
CLOSED = {"left": {"slope": 0}, "right": {"slope": 0}}


def prepare_run(document, times, positions=None, data=None, noise_scale=None, **settings):
    model, times = load_model(document), np.asarray(times, float)
    form, observables = replace(model.form, **{"step": 0.1} | settings), [sp.Symbol(model.states[0])]
    noise_scales = [] if noise_scale is None else [sp.Float(noise_scale)]
    equations = Equations(
        form, dict(zip(model.states, model.slopes, strict=True)), model.initial, [], [], observables, noise_scales
    )
    data = np.full(len(times), np.nan) if data is None else data
    rows = Rows(0.0, [], times, 0 * times if positions is None else positions, data[:, None])
    return build_solver(equations).prepare_run(rows)


def solve_run(*arguments, **settings):
    return prepare_run(*arguments, **settings)(np.empty(0))


def estimate_convergence_order(compute_error):
    """`compute_error` maps a number of halvings to the error."""
    return math.log2(compute_error(1) / compute_error(3)) / 2


@pytest.mark.parametrize(
    ("history", "exact"), [({}, 1 - 2.1 + 1.4**2 / 2 - 0.7**3 / 6), ({"y": 0}, 1 - 1.4 + 0.7**2 / 2)]
)
def test_delay_converges_at_second_order_with_discontinuous_history(history, exact):
    model = {"equations": {"y": "-delay(y, 0.7)"}, "initial": {"y": 1}, "history": history}
    errors = [abs(solve_run(model, [2.1], step=0.13, halvings=halvings)[0, 0] - exact) for halvings in (0, 4)]
    assert errors[1] < 2e-5 and errors[1] < errors[0] / 100


def test_lag_shorter_than_step_tends_to_ode():
    model = {"equations": {"y": "-delay(y, 1e-9)"}, "initial": {"y": 1}}
    assert solve_run(model, [1], halvings=4)[0, 0] == pytest.approx(math.exp(-1), rel=1e-4)


def test_order_one_half_matches_mittag_leffler_function():
    model, times = {"equations": {"y": "-y"}, "order": {"y": 0.5}, "initial": {"y": 1}}, np.array([0.01, 1, 50])
    errors = [
        np.abs(solve_run(model, times, step=1, halvings=halvings)[:, 0] - erfcx(times**0.5)).max()
        for halvings in (0, 3)
    ]
    assert errors[1] < 1e-5 and errors[1] < errors[0] / 25


@pytest.mark.parametrize("order", [0.05, 0.4, 0.999, 1])
def test_fractional_integral_is_exact_for_linear_rhs(order):
    model, times = {"equations": {"y": "t"}, "order": {"y": order}, "initial": {"y": 0}}, np.array([0.3, 7.0])
    assert solve_run(model, times)[:, 0] == pytest.approx(times ** (1 + order) / math.gamma(2 + order), rel=2e-5)


def test_filter_likelihood_is_exact_for_linear_process():
    times, data = np.array([0.2, 0.5, 0.5, 1.4, 2.0]), np.array([0.9, 0.1, 0.4, -0.3, 0.2])
    model = {"equations": {"y": "-2*y"}, "process_noise": {"y": 0.8}, "initial": {"y": 1}}
    *_, means, sds = solve_run(model, times, data=data, noise_scale=0.3, halvings=5).T
    process_covariance = 0.16 * (np.exp(-2 * np.abs(times - times[:, None])) - np.exp(-2 * (times + times[:, None])))
    exact = multivariate_normal(np.exp(-2 * times), process_covariance + 0.09 * np.eye(5)).logpdf(data)
    assert multivariate_normal(means, sds**2).logpdf(data) == pytest.approx(exact, abs=1e-4)


def test_filter_mean_uses_expected_nonlinear_drift():
    model = {"equations": {"z": "y^2", "y": 0}, "process_noise": {"y": 1}, "initial": {"y": 0, "z": 0}}
    assert solve_run(model, [2], noise_scale=1)[0, 0] == pytest.approx(2)  # the integral of t


def test_sample_paths_use_ito_interpretation():
    model = {"equations": {"y": "0.5*y"}, "process_noise": {"y": "0.6*y"}, "initial": {"y": 1}}
    integrate, random = prepare_run(model, [1], halvings=3), np.random.default_rng(0)
    logs = np.log([integrate(np.empty(0), None, random)[0, 0] for _ in range(3000)])
    assert (logs.mean(), logs.std()) == pytest.approx((0.5 - 0.18, 0.6), abs=0.03)


@pytest.mark.parametrize(
    ("slope", "boundary", "exact"),
    [
        ("dx(dx(u))", {"left": {"value": "exp(t)"}, "right": {"slope": "exp(1 + t)"}}, "exp(x + t)"),
        ("dx(dx(u))", {"left": {"slope": "u"}, "right": {"value": "exp(1 + t)"}}, "exp(x + t)"),
        ("-u*dx(u)", {"left": {"value": 0}, "right": {"slope": "1/(1 + t)"}}, "x/(1 + t)"),
        ("dx(dx(dx(u)))/(2*pi)^2", "periodic", "sin(2*pi*(x - t))"),
        ("-dx(dx(dx(dx(u))))/(2*pi)^4", "periodic", "exp(-t)*sin(2*pi*x)"),
    ],
)
def test_fields_converge_to_closed_forms(slope, boundary, exact):
    model = {"equations": {"u": slope}, "boundary": {"u": boundary}, "initial": {"u": exact}, **SPACE}
    x, truth = np.linspace(0, 1, 7), sp.lambdify(sp.symbols("x t"), sp.sympify(exact))

    def compute_error(halvings):
        return np.abs(solve_run(model, 0.5 + 0 * x, x, step=0.02, halvings=halvings)[:, 0] - truth(x, 0.5)).max()

    assert compute_error(3) < 3e-5 and estimate_convergence_order(compute_error) > 1.5


@pytest.mark.parametrize("boundary", ["periodic", CLOSED])
def test_fluxes_are_conserved_across_cells_and_an_interface(boundary):
    layers = "(0.1 + step(x - 0.3) - step(x - 0.8))"
    equations = {"u": f"dx({layers}*u*dx(u) - 0.05*u*dx(v)) - u*v", "v": "0.02*dx(dx(v)) + u*v"}
    model = {"equations": equations, "initial": {"u": "1 + x", "v": "x^2"}, **SPACE}
    x = (np.arange(32) + 0.5) / 32
    first, last = solve_run(
        model | {"boundary": dict.fromkeys("uv", boundary)}, np.repeat([0, 1], 32), np.tile(x, 2), step=0.01
    ).reshape(2, 32, 2)
    assert np.abs(last - first).max() > 0.5 and last.sum() == pytest.approx(first.sum(), rel=1e-12)


def test_delay_and_dx_are_valid_user_names():
    model = load_model({"equations": {"dx": "-delay*dx(t) - delay(t)"}, "parameters": {"delay": {}}})
    assert model.form is None and model.slopes == [sp.sympify("-delay*dx - delay")]


def test_delay_distributes_over_formula():
    (slope,) = load_model({"equations": {"y": "delay(t*y^2, 3)"}}).slopes
    assert slope == (sp.Symbol("t") - 3) * DELAY(sp.Symbol("y"), 3) ** 2


@pytest.mark.parametrize(
    ("slope", "sections", "message"),
    [
        ("dx(y)", {}, r"needs \[space\]"),
        ("dx(y)", SPACE, "needs an entry for y"),
        ("dx(dx(dx(y)))", SPACE | {"boundary": {"y": CLOSED}}, "only with .periodic."),
        ("dx(y)", SPACE | {"boundary": {"y": {"left": 1, "right": 0}}}, "value = 1"),
        ("dx(y)", {"space": {"x": {}, "z": {}}}, "one dimension"),
        ("-y", {"boundary": {"y": CLOSED}}, r"needs \[space\]"),
        ("delay(y)", {}, r"write delay\(x, tau\)"),
        ("delay(y, y)", {}, "formula of constants"),
        ("delay(y, -1)", {}, "positive number"),
        ("sign(delay(y, 1))", {}, "tanh"),
        ("-y", {"history": {"y": 1}}, "that has a delay"),
        ("-y", {"order": {"y": 1.5}}, "up to 1"),
        ("-y", {"order": {"z": 0.5}}, "not a state"),
        ("-y", {"order": {"y": "a"}, "parameters": {"a": {"min": 1.2}}}, "between 0 and 1"),
        ("delay(y, 1)", {"process_noise": {"y": 1}}, "together with delay"),
        ("-y", {"process_noise": {"y": 1}, "noise": {"y": "poisson"}}, "together with poisson"),
        ("-y", {"order": {"y": 0.5}, "doses": [{"state": "y", "at": 1, "amount": 1}]}, "together with ..doses"),
        ("-y", {"order": {"y": 0.5}, "observe": {"increase(y)": "n"}}, "since a counter needs the ordinary"),
        ("-y", {"process_noise": {"y": 1}, "noise": {"y": "negative-binomial"}}, "since the Kalman filter needs"),
        ("-old", {"terms": {"old": "delay(y, 1)"}, "observe": {"increase(old)": "n"}}, "cannot hold delay"),
        ("-delay(y, 1)", {"steady": {"start": True}}, "since the fixed-step solver"),
        ("old", {"terms": {"old": "delay(y, 1)"}, "observe": {"y + old": "y"}}, r"\[equations\] only"),
    ],
)
def test_unsupported_model_is_refused(slope, sections, message):
    with pytest.raises(InputError, match=message):
        load_model({"equations": {"y": slope}, **sections})


@pytest.mark.parametrize("sections", [{"order": {"y": 0.5}}, SPACE])
def test_negative_binomial_noise_is_accepted(sections):
    assert load_model({"equations": {"y": "-y"}, "noise": {"y": "negative-binomial"}, **sections}).form
