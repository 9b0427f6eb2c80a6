import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sympy as sp
from scipy.integrate import solve_ivp

import discover
from discover import Grammar
from discover.proposal.edits import list_specializations
from discover.symbolic.parsing import split_into_terms
from discover.symbolic.system import TermSystem
from discover.symbolic.terms import Term
from dynamics.errors import InputError

x, y, t = sp.symbols("x y t")


def simulate_runs(right_hand_side, initial_states, end_time, row_count, noise=0.0, names="xyz"):
    times, runs = np.linspace(0, end_time, row_count), []
    for run, initial_state in enumerate(initial_states):
        states = solve_ivp(
            lambda t, state: right_hand_side(t, *state),
            (0, end_time),
            initial_state,
            "LSODA",
            times,
            rtol=1e-11,
            atol=1e-12,
        ).y
        states += noise * states.std(axis=1, keepdims=True) * np.random.default_rng(run).normal(size=states.shape)
        runs.append(pd.DataFrame({"run": run, "t": times, **dict(zip(names, states, strict=False))}))
    return pd.concat(runs, ignore_index=True)


def simulate_logistic(row_count=60, noise=0.01):
    return simulate_runs(lambda t, x: [x - 0.2 * x**2], [[0.1], [12]], 8, row_count, noise)


def get_coefficients(formula):
    return {term: float(value) for term, value in formula.as_coefficients_dict().items()}


def evaluate_lotka_volterra(t, x, y):
    return [1.1 * x - 0.4 * x * y, 0.1 * x * y - 0.5 * y]


@pytest.fixture(scope="module")
def lotka_volterra_discovery():
    return discover.equations(simulate_runs(evaluate_lotka_volterra, [[10, 5], [4, 2]], 20, 80, 0.02))


def test_noisy_data_give_true_terms_within_standard_errors(lotka_volterra_discovery):
    for law, truth in zip(lotka_volterra_discovery.laws.values(), evaluate_lotka_volterra(t, x, y), strict=True):
        assert law.mark == "supported"
        assert get_coefficients(law.formula) == pytest.approx(get_coefficients(truth), rel=0.02)
        assert law.relative_error < 0.1
        assert law.formula in [entry.formula for entry in law.front]
        for name, constant in law.constants.items():
            assert (
                abs(constant.value - truth.coeff(law.template.coeff(name)).subs({x: 0, y: 0})) < 4 * constant.std_error
            )


def test_discovery_simulates_and_denoises_states(lotka_volterra_discovery):
    clean = simulate_runs(evaluate_lotka_volterra, [[10, 5], [4, 2]], 20, 80)[["x", "y"]].to_numpy()
    assert np.abs(lotka_volterra_discovery.states - clean).max() < 0.15
    assert lotka_volterra_discovery.simulate([10, 5], np.linspace(0, 20, 80)) == pytest.approx(clean[:80], abs=0.3)
    joint = lotka_volterra_discovery.system.courses[1]
    errors = np.sqrt(joint.covariance.diagonal())[-4:]
    assert (np.abs(joint.values[-4:] - clean[[80, -1]].ravel()) < 4 * errors).all()
    assert errors.max() < 0.05


@pytest.mark.slow
def test_shared_saturating_flux_and_conserved_total_are_recovered():
    data = simulate_runs(
        lambda t, x, y: [-2 * x / (0.7 + x) + 0.3 * y, 4 * x / (1.4 + 2 * x) - 0.3 * y], [[5, 0], [0, 9]], 6, 50
    )
    discovery = discover.equations(data)
    for formula, sign in zip(discovery.equations.values(), (-1, 1), strict=True):
        assert len(formula.args) == 2
        assert float(formula.subs({x: 30, y: 1})) == pytest.approx(sign * (60 / 30.7 - 0.3), rel=1e-5)
    assert list(discovery.laws["x"].constants) == list(discovery.laws["y"].constants) == ["c1", "c2", "c3"]
    assert [(total.formula, total.values) for total in discovery.conserved] == [(x + y, pytest.approx((5, 9)))]


def test_short_run_is_ambiguous_and_suggests_new_initial_state():
    discovery = discover.equations(simulate_runs(lambda t, x: [-3 * x / (2 + x)], [[5]], 1.2, 70, 0.03))
    assert discovery.laws["x"].mark == "ambiguous"
    assert discovery.laws["x"].rivals and discovery.rivals
    assert not 3 < discovery.next_start["x"] < 4.9


@pytest.mark.parametrize("walk", [False, True])
@pytest.mark.slow
def test_noise_and_random_walk_are_unexplained(walk):
    values = np.random.default_rng(1).normal(size=120)
    discovery = discover.equations({"t": np.arange(120), "x": values.cumsum() if walk else 5 + values})
    assert discovery.laws["x"].mark == "unexplained"


@pytest.mark.slow
def test_time_dependent_term_is_found_unless_grammar_excludes_time():
    data = simulate_runs(lambda t, x: [2 * np.sin(3.1 * t) - 0.5 * x], [[3]], 20, 150, 0.01)
    formula = discover.equations(data).equations["x"]
    assert float(formula.subs({t: 25, x: 1})) == pytest.approx(2 * np.sin(3.1 * 25) - 0.5, abs=0.05)
    assert not discover.equations(data, grammar=Grammar(time="never")).equations["x"].has(t)


def test_restricted_grammar_uses_extra_terms():
    data = simulate_runs(lambda t, x: [-1.5 * np.arctan(2 * x)], [[4], [-2]], 5, 60, names=["x (m)"])
    grammar = Grammar(families=("polynomial",), degree=1, extra=("atan(1.0*`x (m)`)",))
    discovery = discover.equations(data, grammar=grammar)
    assert float(discovery.equations["x (m)"].subs(discovery.symbols["x (m)"], 50)) == pytest.approx(
        -1.5 * np.arctan(100)
    )


@pytest.mark.slow
def test_discovery_accepts_missing_values_duplicates_and_constant_column():
    data = pd.concat([simulate_logistic(), simulate_logistic().iloc[::7]]).assign(y=3.0)
    data.loc[data.index % 9 == 4, "x"] = np.nan
    discovery = discover.equations(data, time="t", run="run")
    assert get_coefficients(discovery.equations["x"]) == pytest.approx({x: 1, x**2: -0.2}, rel=0.02)
    assert discovery.equations["y"] == 0
    assert np.isfinite(discovery.states).all() and len(discovery.states) == len(data)


def test_long_table_is_averaged_without_loss_of_precision():
    discovery = discover.equations(simulate_logistic(6000, 0.05))
    assert get_coefficients(discovery.equations["x"]) == pytest.approx({x: 1, x**2: -0.2}, rel=0.007)
    assert len(discovery.states) == 12_000


def test_discovery_is_robust_to_outlier_and_rounded_times():
    data = simulate_logistic(80, 0.001).round({"t": 2})
    data.loc[20, "x"] *= 10
    discovery = discover.equations(data)
    assert get_coefficients(discovery.equations["x"]) == pytest.approx({x: 1, x**2: -0.2}, rel=0.002)
    assert discovery.laws["x"].mark == "supported"
    assert any("x at time 2.03" in note for note in discovery.notes)


def test_left_censored_zeros_are_not_treated_as_noise_free():
    times = np.linspace(0, 10, 70)
    values = 50 * np.exp(-0.6 * times) * (1 + 0.05 * np.random.default_rng(0).normal(size=70))
    discovery = discover.equations({"t": times, "x": np.where(values < 1, 0, values)})
    assert float(discovery.equations["x"].subs(x, 20)) == pytest.approx(-12, rel=0.05)
    assert discovery.noise["x"].additive > 0.25
    assert discovery.laws["x"].mark == "approximate"


@pytest.mark.slow
def test_lynx_hare_candidates_include_lotka_volterra():
    discovery = discover.equations(Path(__file__).parents[2] / "data" / "lynx-hare.csv")
    product = sp.Mul(*discovery.symbols.values())
    expected = [{symbol, product} for symbol in discovery.symbols.values()]
    systems = [discovery.equations, *(rival.equations for rival in discovery.rivals)]
    assert expected in [[set(get_coefficients(formula)) for formula in system.values()] for system in systems]


def test_seed_is_reproducible():
    assert (
        discover.equations(simulate_logistic(), seed=3).equations
        == discover.equations(simulate_logistic(), seed=3).equations
    )


def test_zero_budget_returns_unexplained_result():
    discovery = discover.equations(simulate_logistic(), budget=0)
    assert (discovery.status, discovery.laws["x"].mark) == ("out-of-budget", "unexplained")


def test_keyboard_interrupt_returns_incumbent():
    def raise_interrupt(stage, fraction):
        if stage == "Searching for equations":
            raise KeyboardInterrupt

    discovery = discover.equations(simulate_logistic(), progress=raise_interrupt)
    assert (discovery.status, discovery.laws["x"].mark) == ("out-of-budget", "ambiguous")
    assert float(discovery.equations["x"].subs(x, 2)) == pytest.approx(1.2, rel=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": simulate_logistic().iloc[:4]}, "too few rows"),
        ({"budget": -1}, "budget"),
        ({"grammar": Grammar(extra=("sin(z)",))}, "z"),
    ],
)
def test_invalid_input_raises_input_error(options, message):
    with pytest.raises(InputError, match=message):
        discover.equations(**{"data": simulate_logistic(), **options})


def test_misspelt_family_error_suggests_name():
    with pytest.raises(InputError, match="Did you mean 'hill'"):
        Grammar(families=("hil",))


def test_importing_loads_neither_torch_nor_numba():
    script = "import sys; from discover import distil, equations; print({'torch', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.pysr
def test_pysr_search_recovers_equation():
    law = discover.equations(simulate_logistic(), search="pysr").laws["x"]
    assert law.search == "pysr"
    assert get_coefficients(law.formula) == pytest.approx({x: 1, x**2: -0.2}, rel=0.02)


def test_constant_loss_is_ambiguous_with_saturated_loss():
    data = simulate_runs(lambda t, x: [x - 0.05 * x**2 - 2 * x / (0.05 + x)], [[3], [30]], 8, 80, noise=0.003)
    law = discover.equations(data, search="builtin").laws["x"]
    assert law.mark == "ambiguous"
    assert any(rival.subs(x, 0) == 0 for rival in (law.formula, *law.rivals))


def test_nearly_linear_sinusoid_is_simplified_to_linear_terms():
    sinusoid, symbols = 17 * x * sp.sin(0.02 * y + 3.1), [x, y]
    ((term, inner_constants),) = split_into_terms([sinusoid], symbols)
    system = TermSystem.from_equations([{term: 17.0}, {}], inner_constants)
    specializations = list_specializations(system, 1e6 * np.eye(3))
    assert {Term((1, 0)), Term((1, 1))} in [set(special.equations[0]) for special in specializations]
