import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from discover.network import LearnedSystem, Recipe, growth, learn
from discover.network.candidates import candidates
from discover.network.gated import GATES, GatedNetwork, Units
from discover.network.grid import TimeGrid
from discover.network.joint_fit import JointFit
from discover.network.schemes import Scheme
from dynamics.errors import InputError
from dynamics.optimize.gauss_newton import solve_least_squares
from dynamics.simulation import integrate
from dynamics.statistics.metrics import compute_relative_l2
from dynamics.table import read_table

NAMES = ["prey", "predator"]


def evaluate_derivatives(states):
    prey, predator = np.asarray(states).T
    return np.array([prey * (1.1 - 0.4 * predator), predator * (0.3 * prey - 0.9)]).T


def simulate_run(initial_state=(5.0, 1.5), times=None):
    times = np.linspace(0, 14, 141) if times is None else times
    states = integrate(lambda _, state: evaluate_derivatives(state), initial_state, times, tolerance=1e-11)
    return pd.DataFrame(states, columns=NAMES).assign(t=times)


def compute_derivative_error(learned, table):
    return compute_relative_l2(learned(table[NAMES]), evaluate_derivatives(table[NAMES]))


def add_noise(table, additive=0.0, proportional=0.0):
    values = table[NAMES].to_numpy()
    draws = np.random.default_rng(1).normal(size=values.shape)
    return table.assign(**dict(zip(NAMES, (values + (additive + proportional * values) * draws).T, strict=True)))


def compute_central_differences(function, point):
    """Differentiate by each entry along the last axis of `point`, which becomes the last axis of the result."""
    shifts = 1e-6 * np.eye(point.shape[-1])
    return np.stack([(function(point + shift) - function(point - shift)) / 2e-6 for shift in shifts], axis=-1)


@pytest.fixture(scope="module")
def learned():
    return learn([simulate_run(), simulate_run((2.0, 2.0))])


def test_learned_system_predicts_new_initial_state(learned):
    test_run = simulate_run((4.0, 1.8))
    assert learned.status == "converged"
    assert learned.error < 2e-3
    assert compute_relative_l2(learned.simulate([4.0, 1.8], test_run.t), test_run[NAMES]) < 2e-3


def test_solutions_stay_finite_far_from_the_data(learned):
    assert np.isfinite(learned.simulate([-300.0, 500.0], np.linspace(0, 50, 20))).all()


def test_json_round_trip_preserves_network(learned):
    restored = LearnedSystem.from_dict(json.loads(json.dumps(learned.to_dict(), allow_nan=False)))
    assert restored.to_dict() == learned.to_dict()
    assert np.array_equal(restored([3.0, 2.0]), learned([3.0, 2.0]))
    with pytest.raises(InputError, match="damaged"):
        LearnedSystem.from_dict({"names": NAMES})


@pytest.mark.parametrize(("additive", "proportional"), [(0.05, 0.0), (0.0, 0.03)])
def test_learn_estimates_noise_and_denoises_states(additive, proportional):
    clean = simulate_run(times=np.linspace(0, 28, 401))
    table = add_noise(clean, additive, proportional)
    system = learn(table)
    (trajectory,) = system.trajectories
    assert compute_relative_l2(trajectory.states[trajectory.sampled], clean[NAMES]) < 0.4 * compute_relative_l2(
        table[NAMES], clean[NAMES]
    )
    assert compute_relative_l2(system.noise.sd(clean[NAMES]), additive + proportional * clean[NAMES]) < 0.2
    assert compute_derivative_error(system, clean) < 0.03


def test_substeps_reduce_error_under_coarse_sampling():
    table = simulate_run(times=np.linspace(0, 28, 41))
    assert compute_derivative_error(learn(table), table) < 0.1 * compute_derivative_error(
        learn(table, substeps=1), table
    )


def test_learn_accepts_irregular_times_missing_values_and_duplicates():
    times = np.r_[0, np.sort(np.random.default_rng(2).uniform(0, 14, 120))]
    clean = simulate_run(times=times)
    table = pd.concat([clean, clean[10:20]], ignore_index=True)
    table.loc[5::7, "prey"] = np.nan
    assert compute_derivative_error(learn(table), clean) < 0.01


@pytest.mark.parametrize(("scheme", "steps"), [("adams-moulton", 1), ("adams-bashforth", 2), ("bdf", 3)])
def test_derivative_error_converges_at_scheme_order(scheme, steps):
    def compute_error(row_count):
        times = np.linspace(0, 12, row_count)
        table = pd.DataFrame({"t": times, "x": np.cos(times), "y": np.sin(times)})
        system = learn(table, scheme=scheme, steps=steps, substeps=1)
        return compute_relative_l2(system(table[["x", "y"]]), np.c_[-table.y, table.x])

    order = steps + (scheme == "adams-moulton")
    assert np.log2(compute_error(61) / compute_error(121)) > order - 0.3


def test_nonconvergent_scheme_gives_warning():
    assert "does not converge" in learn(simulate_run(), steps=3).warnings[0]


def test_learn_is_invariant_to_units():
    table = simulate_run()
    system = learn(table.assign(t=1e9 + 3600 * table.t, prey=1e8 * table.prey, predator=1e-7 * table.predator))
    units = np.array([1e8, 1e-7])
    assert compute_relative_l2(system(table[NAMES] * units) * 3600 / units, evaluate_derivatives(table[NAMES])) < 5e-3


def test_seed_is_reproducible_and_preserves_global_rng_state():
    table, before = add_noise(simulate_run(), 0.02), np.random.get_state()[1]
    assert learn(table, seed=3).to_dict() == learn(table, seed=3).to_dict()
    assert np.array_equal(before, np.random.get_state()[1])


@pytest.mark.parametrize("recipe", [None, Recipe()])
def test_zero_budget_returns_finite_network(recipe):
    system = learn(simulate_run(), budget=0, recipe=recipe)
    assert system.status == "out-of-budget"
    assert np.isfinite(system([3.0, 2.0])).all()


def test_constant_states_have_zero_derivative():
    system = learn(pd.DataFrame({"t": np.arange(12.0), "level": 4.0, "empty": 0.0}))
    restored = LearnedSystem.from_dict(json.loads(json.dumps(system.to_dict())))
    assert restored([4.0, 0.0]) == pytest.approx([0, 0], abs=1e-9)


def test_all_rows_of_long_table_are_denoised():
    clean = simulate_run(times=np.linspace(0, 100, 20_000))
    (trajectory,) = learn(add_noise(clean, 0.05)).trajectories
    assert np.array_equal(trajectory.times[trajectory.sampled], clean.t)
    assert np.std(trajectory.states[trajectory.sampled] - clean[NAMES].to_numpy()) < 0.01


def test_recipe_trains_serializable_ungated_layer():
    table = simulate_run()
    system = learn(table, recipe=Recipe(width=24, epochs=800, learning_rate=1e-2))
    assert system.network.output.shape == (25, 2)
    assert not system.network.units.gates.any()
    assert compute_derivative_error(LearnedSystem.from_dict(system.to_dict()), table) < 0.03


def test_network_jacobian_matches_finite_differences():
    rng = np.random.default_rng(0)
    states = rng.normal(size=(6, 3))
    units = candidates(states, Units(np.zeros((0, GATES), int), np.zeros((0, 3)), np.zeros(0)), rng)
    network = GatedNetwork(units, rng.normal(size=(len(units), 3)), np.array([[-1.0] * 3, [1.5] * 3]))
    assert network.jacobian(states) == pytest.approx(compute_central_differences(network, states), abs=1e-6)


def test_multistep_residual_jacobian_matches_finite_differences(learned):
    grid, network = TimeGrid.of(read_table(simulate_run(times=np.linspace(0, 1, 7) ** 2))), learned.network
    fit, states = JointFit(grid, Scheme("bdf", 2), np.random.default_rng(0)), learned.scaling.inward(grid.values)

    def compute_residuals(flat):
        perturbed_states = flat.reshape(states.shape)
        return np.ravel(fit.differences @ perturbed_states - fit.quadrature @ network(perturbed_states))

    coupling = fit.coupling(network.jacobian(states)).toarray()
    assert coupling == pytest.approx(compute_central_differences(compute_residuals, states.ravel()), abs=1e-6)


def test_hidden_weight_gradient_matches_finite_differences(monkeypatch):
    """Kaufman's Jacobian leaves out a part that is orthogonal to the residuals, so only the gradient is exact."""
    errors = []

    def check_gradient(residuals, jacobian, start, **limits):
        point = start + 0.05
        expected = compute_central_differences(lambda weights: np.sum(residuals(weights) ** 2) / 2, point)
        errors.append(compute_relative_l2(residuals(point) @ jacobian(point), expected))
        return solve_least_squares(residuals, jacobian, start, **limits)

    monkeypatch.setattr(growth, "solve_least_squares", check_gradient)
    times = np.linspace(0, 6, 60)
    learn(pd.DataFrame({"t": times, "x": integrate(lambda _, x: -x / (0.3 + x), [4.0], times)[:, 0]}))
    assert errors and max(errors) < 1e-4


def test_format_1_network_loads():
    saved = json.loads((Path(__file__).parent / "format-1-network.json").read_text(encoding="utf-8"))
    assert LearnedSystem.from_dict(saved).to_dict() == saved
    assert LearnedSystem.from_dict(saved)([2.0]) == pytest.approx([-2 / 2.3], rel=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"states": ["pray"]}, "Did you mean 'prey'"),
        ({"substeps": 0}, "substeps must be"),
        ({"budget": -1}, "budget must be"),
        ({"device": "abacus"}, "Use 'cpu'"),
    ],
)
def test_invalid_options_raise_input_error(options, message):
    with pytest.raises(InputError, match=message):
        learn(simulate_run(), **options)


def test_invalid_array_arguments_raise_input_error(learned):
    with pytest.raises(InputError, match="too few rows"):
        learn(simulate_run()[:3])
    with pytest.raises(InputError, match="holds 2 numbers"):
        learned([1.0, 2.0, 3.0])
    with pytest.raises(InputError, match="ascending"):
        learned.simulate([1.0, 2.0], [1.0, 0.0])
