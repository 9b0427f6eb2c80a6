import numpy as np
import pytest
import sympy as sp

import discover
from discover.symbolic.parsing import list_imitated_derivatives
from dynamics.errors import InputError
from dynamics.expressions import compile_array_function, format_formula, parse_formula

x, x1, x2 = sp.symbols("x x1 x2")
GRID = np.linspace(0.1, 6, 150)
NOISE = np.random.default_rng(0).normal(size=150)


@pytest.mark.parametrize(
    "truth",
    [
        5 + 1.5 * sp.sin(31.0 * x + 0.4),
        2e5 * x**3 / (1.7 + x**3),
        3e-4 * sp.exp(-4.0 / x) + 1e-5,
        2.0 * sp.exp(-0.5 * x) * sp.cos(9.0 * x),
        1.5 * sp.exp(-2.0 * x) + 0.7 * sp.exp(-0.3 * x),
    ],
    ids=str,
)
@pytest.mark.slow
def test_noise_free_curve_is_recovered_and_extrapolates(truth):
    result = discover.distil(GRID, sp.lambdify(x, truth)(GRID))
    assert float(result.formula.subs(x, 9)) == pytest.approx(float(truth.subs(x, 9)), rel=1e-5)
    assert len(sp.Add.make_args(result.formula)) == len(sp.Add.make_args(truth))
    assert result.law.mark == "supported"


def test_two_input_formula_is_recovered_under_proportional_noise():
    inputs = np.random.default_rng(1).uniform(0.05, 8, (150, 2))
    result = discover.distil(inputs, 3 * inputs[:, 0] * inputs[:, 1] / (1.2 + inputs[:, 0]) * (1 + 0.03 * NOISE))
    c1, c2 = sp.symbols("c1 c2")
    assert result.law.template == c1 * x1 * x2 / (c2 + x1)
    for constant, truth in zip(result.law.constants.values(), (3, 1.2), strict=True):
        assert abs(constant.value - truth) < 3 * constant.std_error < 0.05 * truth


@pytest.mark.parametrize("seed", range(3))
def test_proportional_noise_over_decades_adds_no_spurious_terms(seed):
    times = np.linspace(0, 10, 30)
    result = discover.distil(
        times, 100 * np.exp(-0.7 * times) * (1 + 0.03 * np.random.default_rng(seed).normal(size=30))
    )
    assert [constant.value for constant in result.law.constants.values()] == pytest.approx([100, -0.7], rel=0.03)


def test_outlier_is_excluded_and_reported():
    values = 3 * GRID / (1 + GRID) + 0.02 * NOISE
    values[40] = 25
    result = discover.distil(GRID, values)
    assert float(result.formula.subs(x, 20)) == pytest.approx(60 / 21, rel=0.01)
    assert any("25 at x = 1.68" in note for note in result.notes)


def test_linear_fit_matches_ordinary_least_squares():
    values = 2 + 0.5 * GRID + 0.1 * NOISE
    fitted, covariance = np.polyfit(GRID, values, 1, cov=True)
    constants = list(discover.distil(GRID, values).law.constants.values())[::-1]
    assert [constant.value for constant in constants] == pytest.approx(fitted)
    assert [constant.std_error for constant in constants] == pytest.approx(np.sqrt(covariance.diagonal()))


@pytest.mark.slow
def test_small_smooth_error_adds_no_spurious_terms():
    result = discover.distil(GRID, 1 + 2 * np.exp(-GRID) + 1e-4 * np.sin(GRID**2) * np.cos(7 * np.sqrt(GRID)))
    assert len(result.law.constants) == 3


@pytest.mark.parametrize("values", [NOISE, NOISE.cumsum()], ids=["noise", "walk"])
@pytest.mark.slow
def test_noise_and_random_walk_are_unexplained(values):
    assert discover.distil(GRID, values).law.mark == "unexplained"


@pytest.mark.parametrize(
    ("inputs", "values", "message"),
    [(GRID, GRID[1:], "one y"), ([1, 2, 3, np.nan], [1, 2, 3, 4], "too few rows"), (["a"] * 5, range(5), "numbers")],
)
def test_invalid_input_raises_input_error(inputs, values, message):
    with pytest.raises(InputError, match=message):
        discover.distil(inputs, values)


@pytest.mark.pysr
def test_pysr_search_recovers_formula():
    law = discover.distil(GRID, 2.5 * GRID / (0.8 + GRID), search="pysr").law
    assert law.search == "pysr"
    assert float(law.formula.subs(x, 40)) == pytest.approx(100 / 40.8, rel=1e-5)


def test_nearly_cancelling_terms_propose_their_derivative():
    (derivative,) = list_imitated_derivatives(96.3 * sp.log(x + 0.79) - 96.2 * sp.log(x + 0.81) + 2.5)
    assert float(1 / derivative.subs(x, 0)) == pytest.approx(0.8, abs=0.011)
    assert list_imitated_derivatives(2.0 * sp.exp(0.5 * x) - 1.0 * sp.exp(0.4 * x)) == []


def test_logistic_curve_with_large_time_offset_has_finite_constants():
    years = 1980 + 40 * GRID / 6
    truth = 80 / (1 + np.exp(-0.5 * (years - 2000)))
    formula = discover.distil(years, truth + 0.3 * NOISE, search="builtin").formula
    parsed = parse_formula(format_formula(formula), "x")
    assert np.abs(compile_array_function([x], [parsed])(years)[0] - truth).max() < 0.5


def test_ten_point_dose_response_is_ambiguous():
    dose = np.geomspace(0.01, 100, 10)
    response = 8 + 90 * dose**1.5 / (1.2**1.5 + dose**1.5) + 3 * np.random.default_rng(1).normal(size=10)
    law = discover.distil(dose, response).law
    assert law.mark == "ambiguous"
    assert any(sp.denom(sp.together(formula)).is_Add for formula in (law.formula, *law.rivals))


@pytest.mark.slow
def test_composite_formula_is_recovered():
    inputs = np.random.default_rng(2).uniform(0.05, 5, (150, 2))
    a, b = inputs.T
    law = discover.distil(inputs, 6 * a * b / (1 + 1.5 * a + 0.7 * b) ** 2 * (1 + 0.003 * NOISE)).law
    assert [constant.value for constant in law.constants.values()] == pytest.approx([6, 0.7, 1.5], rel=0.02)
    assert law.mark == "supported" and "could hide" in law.reason


@pytest.mark.slow
def test_power_law_under_lognormal_noise_matches_log_log_regression():
    mass = np.geomspace(0.01, 5000, 150)
    brain = 8 * mass**0.75 * np.exp(0.7 * NOISE)
    slope, offset = np.polyfit(np.log(mass), np.log(brain), 1)
    result = discover.distil(mass, brain, search="builtin")
    assert result.fitted == pytest.approx(np.exp(offset) * mass**slope, rel=0.02)


@pytest.mark.slow
def test_sparse_counts_give_unbiased_mean_without_spurious_terms():
    positions = np.linspace(0.5, 10, 1500)
    counts = np.random.default_rng(1).poisson(10 * np.exp(-0.8 * positions))
    result = discover.distil(positions, counts, search="builtin")
    assert result.fitted.sum() == pytest.approx(counts.sum(), rel=0.02)
    assert len(result.law.constants) == 2


def test_single_spike_is_not_supported():
    assert discover.distil(GRID, np.arange(150) == 70, search="builtin").law.mark != "supported"
