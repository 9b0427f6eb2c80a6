from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import sympy as sp
import torch
from numpy.polynomial import legendre

import pinn
from dynamics.errors import InputError
from dynamics.expressions import compile_array_function, parse_formula
from dynamics.models.file import load_model
from dynamics.runtime.deadline import Deadline
from dynamics.runtime.progress import skip_progress
from dynamics.table import read_table
from pinn import Recipe
from pinn.fitting import lower_for_recipe
from pinn.methods import checkpoints, solved_at
from pinn.recipes.collocation import TEST_FUNCTION_COUNT, build_legendre_projection
from pinn.recipes.loss import DATA, JUNCTIONS, PHYSICS
from pinn.recipes.recipe import ACTIVATIONS, RESIDUALS, WEIGHTINGS
from pinn.recipes.torch_formulas import convert_to_torch
from pinn.recipes.training import RecipeTrainer
from pinn.recipes.weighting import Causal, ResidualBased, SelfAdaptive, TangentKernel
from pinn.solvers.collocation.problem import compile_problem

TIMES = np.linspace(0, 2, 21)
DECAY = pd.DataFrame({"t": TIMES, "x": 3 * np.exp(-1.5 * TIMES)})
MODEL = {"equations": {"x": "-k*x"}, "parameters": {"k": {"min": 0}}, "initial": {"x": 3}}
VARYING_DECAY = pd.DataFrame({"t": TIMES, "x": 3 * np.exp(-1.5 * TIMES + 0.25 * TIMES**2)})
VARYING_MODEL = {**MODEL, "parameters": {"k": {"varying": True, "min": 0}}}
SMALL_RECIPE = Recipe(depth=1, width=8, epochs=300, learning_rate=1e-2, points=20)
FUNCTION_NAMES = "exp log log10 sqrt abs sign step min max sin cos tan cot asin acos atan sinh cosh tanh"

DOSED_MODEL = {
    "equations": {"x": "-k*x + feed*u", "y": "k*x - g*y^2"},
    "parameters": {"k": {"varying": True, "min": 0}, "g": {"per_run": True, "min": 0, "max": 2}, "feed": {}},
    "initial": {"x": "2*feed"},
    "inputs": {"u": {"column": "pump"}},
    "doses": [{"state": "x", "at": [0.75], "amount": "feed"}],
}
TWO_RUNS = [DECAY.assign(y=TIMES, pump=TIMES > 1.0).astype(float), VARYING_DECAY.assign(y=1 + TIMES, pump=0.5)[:15]]


def build_trainer(recipe, data=DECAY, model=MODEL):
    problem = compile_problem(lower_for_recipe(load_model(model), read_table(data)))
    return RecipeTrainer(problem, recipe, 0, Deadline(), skip_progress)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_state_derivatives_match_finite_differences(activation):
    networks = build_trainer(replace(SMALL_RECIPE, depth=2, activation=activation), TWO_RUNS, DOSED_MODEL).networks
    step = 1e-6 * networks.position_rates
    above, below = (
        networks.evaluate_states_and_derivatives(networks.positions + offset)[0] for offset in (step, -step)
    )
    assert torch.allclose(networks()[1], (above - below) / 2e-6, atol=1e-7) and networks()[1].any()


@pytest.mark.parametrize(("residual", "activation"), [*zip(RESIDUALS, ACTIVATIONS, strict=True), ("pointwise", "sin")])
@pytest.mark.parametrize("depth", [1, 3])
def test_gradient_matches_finite_difference_with_runs_doses_inputs_and_bounds(residual, activation, depth):
    recipe = replace(SMALL_RECIPE, windows=2, residual=residual, activation=activation, depth=depth)
    trainer, rng = build_trainer(recipe, TWO_RUNS, DOSED_MODEL), np.random.default_rng(0)
    initial_weights = [tensor + 0.1 * torch.tensor(rng.normal(size=tensor.shape)) for tensor in trainer.copy_weights()]
    direction = [torch.tensor(rng.normal(size=tensor.shape)) for tensor in initial_weights]

    def compute_loss(step):
        trainer.restore_weights(
            [tensor + step * change for tensor, change in zip(initial_weights, direction, strict=True)]
        )
        return trainer.terms(*trainer.networks()).square().sum()

    gradient = torch.autograd.grad(compute_loss(0.0), trainer.weights, materialize_grads=True)
    directional_derivative = sum(
        (tensor * change).sum().item() for tensor, change in zip(gradient, direction, strict=True)
    )
    assert directional_derivative == pytest.approx(
        (compute_loss(1e-6).item() - compute_loss(-1e-6).item()) / 2e-6, rel=1e-6
    )


@pytest.mark.parametrize("name", FUNCTION_NAMES.split())
def test_convert_to_torch_matches_numpy_and_is_differentiable(name):
    formula = parse_formula(f"2^x * {name}({'x, 0.5' if name in ('min', 'max') else 'x - 0.3'}) / 3", ["x"])
    x, symbols = torch.linspace(0.35, 0.9, 4, dtype=torch.float64, requires_grad=True), [sp.Symbol("x")]
    function = convert_to_torch(formula, symbols, "cpu")
    assert function([x]).tolist() == pytest.approx(compile_array_function(symbols, [formula])(x.detach().numpy())[0])
    assert torch.autograd.gradcheck(lambda x: function([x]), x)


@pytest.mark.parametrize(
    "options",
    [
        *({"weighting": name} for name in WEIGHTINGS),
        {"residual": "variational"},
        {"residual": "none"},
        {"windows": 2},
        {"windows": 2, "marching": True},
    ],
    ids=str,
)
def test_training_method_recovers_rate_constant(options):
    fit = pinn.fit(DECAY, MODEL, recipe=replace(SMALL_RECIPE, lbfgs_steps=100, **options))
    assert fit.status == "converged"
    assert fit.constants["k"].value == pytest.approx(1.5, rel=0.02)
    assert np.isnan(fit.constants["k"].std_error)
    assert fit.measurements["x"].errors.relative_l2 < 0.02


@pytest.mark.parametrize("residual", ["pointwise", "none"])
def test_recipe_recovers_varying_parameter(residual):
    fit = pinn.fit(VARYING_DECAY, VARYING_MODEL, recipe=replace(SMALL_RECIPE, lbfgs_steps=200, residual=residual))
    assert fit.curves["k"].band.value == pytest.approx(1.5 - 0.5 * TIMES, abs=0.03)


def test_data_only_states_are_independent_of_equations():
    recipe = replace(SMALL_RECIPE, epochs=30, residual="none")
    cubic_model = {**MODEL, "equations": {"x": "-k*x^3"}}
    assert np.allclose(*(pinn.fit(DECAY, model, recipe=recipe).states["x"].value for model in (MODEL, cubic_model)))


def test_recipe_recovers_dose_amount():
    table = DECAY.assign(x=DECAY.x + 2 * np.exp(-1.5 * (TIMES - 0.95)) * (TIMES > 0.95))
    model = {**MODEL, "parameters": {"k": {}, "dose": {}}, "doses": [{"state": "x", "at": [0.95], "amount": "dose"}]}
    fit = pinn.fit(table, model, recipe=replace(SMALL_RECIPE, lbfgs_steps=100))
    assert [fit.constants[name].value for name in ("k", "dose")] == pytest.approx([1.5, 2], rel=0.01)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_initialization_interpolates_data(activation):
    fit = pinn.fit(DECAY, VARYING_MODEL, recipe=Recipe(depth=1, epochs=1, activation=activation))
    assert fit.measurements["x"].noise_level < 1e-4
    assert fit.curves["k"].band.value == pytest.approx(1.5, rel=1e-2)


def test_initialization_accepts_duplicate_times_and_empty_windows():
    table = pd.concat([DECAY[:4], DECAY[:4], DECAY[-1:]])
    assert np.isfinite(pinn.fit(table, MODEL, recipe=replace(SMALL_RECIPE, epochs=2, windows=4)).constants["k"].value)


def test_lbfgs_reduces_error_after_adam():
    adam, with_lbfgs = (
        pinn.fit(VARYING_DECAY, VARYING_MODEL, recipe=replace(SMALL_RECIPE, lbfgs_steps=steps)) for steps in (0, 100)
    )
    assert with_lbfgs.measurements["x"].noise_level < 0.2 * adam.measurements["x"].noise_level


def test_checkpoints_do_not_change_final_fit():
    recipe = replace(SMALL_RECIPE, epochs=60)
    early, last = checkpoints(DECAY, MODEL, recipe, [20])
    assert (early.steps, last.steps) == (20, 60)
    assert last.constants["k"].value == pinn.fit(DECAY, MODEL, recipe=recipe).constants["k"].value


def test_status_reports_underfit_and_exceeded_budget():
    oscillating = DECAY.assign(x=DECAY.x * np.exp(0.5 * np.sin(3 * TIMES)))  # the initial constant rate cannot fit this
    assert pinn.fit(oscillating, VARYING_MODEL, recipe=replace(SMALL_RECIPE, epochs=1), seed=1).status == "failed"
    assert pinn.fit(DECAY, MODEL, recipe=replace(SMALL_RECIPE, epochs=10**7), budget=0.05).status == "out-of-budget"


def test_status_is_failed_for_underfit_of_sparsely_sampled_oscillation():
    times = np.linspace(0, 30, 61)
    table = pd.DataFrame({"t": times, "x": np.cos(1.7 * times), "y": -np.sin(1.7 * times)})
    model = {"equations": {"x": "w*y", "y": "-w*x"}, "parameters": {"w": {}}}
    assert pinn.fit(table, model, recipe=SMALL_RECIPE).status == "failed"


def test_tangent_kernel_weights_equalise_the_mean_eigenvalues():
    rng, kinds = np.random.default_rng(0), np.repeat([DATA, PHYSICS, JUNCTIONS], [7, 30, 1])
    jacobian = rng.normal(size=(38, 50)) * np.array([1.0, 40.0, 0.1])[kinds, None]
    weights = torch.ones(50, dtype=torch.float64, requires_grad=True)
    factors = TangentKernel(torch.tensor(kinds), [weights], rng, 200)(torch.tensor(jacobian) @ weights).numpy()
    blocks = [(jacobian * np.sqrt(factors)[:, None])[kinds == kind] for kind in range(3)]
    means = [np.linalg.eigvalsh(block @ block.T).mean() for block in blocks]
    assert means == pytest.approx([means[0]] * 3, rel=0.05)


def test_self_adaptive_weights_increase_by_squared_residuals():
    residuals, weighting = np.array([0.0, -3.0, 1.0]), SelfAdaptive(torch.full([3], DATA))
    first, second = (weighting(torch.tensor(residuals)).numpy() for _ in range(2))
    assert (second - first) / (second - first)[2] == pytest.approx(residuals**2)


def test_residual_based_attention_converges_in_proportion_to_residuals():
    weighting = ResidualBased(torch.tensor([DATA, PHYSICS, PHYSICS]))
    for _ in range(10_000):
        factors = weighting(torch.tensor([9.0, -4.0, 1.0])).numpy()
    assert np.sqrt(factors) == pytest.approx([1, 10, 2.5], rel=1e-3)


def test_causal_weights_vanish_after_large_residual():
    time_fractions = np.linspace(0, 1, 64, endpoint=False)
    residuals = np.where((time_fractions >= 0.5) & (time_fractions < 0.53), 5.0, 0.0)
    factors = Causal(torch.full([64], PHYSICS), torch.tensor(time_fractions))(torch.tensor(residuals)).numpy()
    assert (factors[time_fractions < 0.53] == 1).all()
    assert (factors[time_fractions > 0.53] < 1e-10).all()


def test_legendre_projection_preserves_low_degrees_and_annihilates_next_degree():
    positions, projection = build_legendre_projection(3)
    positions = positions.reshape(3, -1).T
    assert np.mean((projection @ positions**4) ** 2) == pytest.approx(1 / 9)
    element_positions = (3 * (positions + 1)) % 2 - 1
    assert projection @ legendre.Legendre.basis(TEST_FUNCTION_COUNT)(element_positions) == pytest.approx(0, abs=1e-12)


def test_interface_terms_detect_discontinuous_state_and_residual():
    terms = build_trainer(replace(SMALL_RECIPE, windows=2)).terms
    exact = 3 * np.exp(-1.5 * terms.collocation.points.times)[:, None]

    def find_violations(states, derivatives):
        residuals = terms(*map(torch.tensor, (states, derivatives, np.full_like(states, 1.5)))).numpy()
        return np.abs(residuals[terms.kinds == JUNCTIONS][1:]) > 1e-12

    window_index = terms.collocation.points.window_index[:, None]
    assert find_violations(exact, -1.5 * exact).tolist() == [False, False]
    assert find_violations(exact * (1 + window_index), -1.5 * exact * (1 + window_index)).tolist() == [True, False]
    assert find_violations(exact, -1.5 * exact + window_index).tolist() == [False, True]


def test_marching_freezes_window_and_copies_weights_to_next():
    trainer = build_trainer(replace(SMALL_RECIPE, epochs=40, windows=2, marching=True))
    weights = list(trainer.networks.state_networks.parameters())
    history = {epoch: np.hstack([weight.detach().flatten(1) for weight in weights]) for epoch in trainer.run_epochs()}
    assert np.array_equal(history[1][1], history[20][1])
    assert np.array_equal(history[21][0], history[40][0])
    assert 0 < np.abs(history[21][1] - history[21][0]).max() <= 1.001 * SMALL_RECIPE.learning_rate


def test_solved_at_returns_identified_parameters_and_otherwise_nan():
    recipe = replace(SMALL_RECIPE, lbfgs_steps=100)
    assert solved_at(pinn.fit(VARYING_DECAY, VARYING_MODEL, recipe=recipe), [0.5, 1.2])["k"] == pytest.approx(
        [1.25, 0.9], abs=0.01
    )
    two_curve_model = {
        **VARYING_MODEL,
        "equations": {"x": "a - k*x"},
        "parameters": dict.fromkeys("ak", {"varying": True}),
    }
    assert np.isnan(
        solved_at(pinn.fit(VARYING_DECAY, two_curve_model, recipe=replace(SMALL_RECIPE, epochs=5)), 1.0)["k"]
    ).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depth": 0}, "depth must be a whole number"),
        ({"epochs": 1.5}, "epochs must be a whole number"),
        ({"weighting": "casual"}, "Did you mean 'causal'"),
        ({"learning_rate": -1}, "positive number"),
        ({"marching": True}, "Set windows"),
    ],
)
def test_invalid_recipe_raises_input_error(options, message):
    with pytest.raises(InputError, match=message):
        Recipe(**options)


def test_unknown_device_raises_input_error():
    with pytest.raises(InputError, match="Use 'cpu'"):
        pinn.fit(DECAY, MODEL, recipe=replace(SMALL_RECIPE, device="abacus"))
