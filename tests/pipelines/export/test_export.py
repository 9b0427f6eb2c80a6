import re
from dataclasses import replace

import libsbml
import numpy as np
import pytest
import sympy as sp
import torch
from numpy.testing import assert_allclose
from scipy.integrate import quad, solve_ivp

import pipelines
from dynamics.expressions import make_safe_names, parse_formula
from dynamics.results.system import System, SystemRun

FORMULA_WITH_ALL_FUNCTIONS = (
    "sqrt(2)*exp(-x) + abs(sin(t))*pi - max(x, 0.5, t/9) + min(1, x)^(1/3) + step(t - 1950.7) + sign(x - 9) + 2^(-x)"
    " + atan(x)/cot(1 + x/99) + log(2 + cos(x)) - tanh(x)^2 + exp(0.5*t - 976.0) + max(x, 0.5, t/9) - x"
)


def execute_export(result, to):
    namespace = {}
    exec(result.export(to), namespace)
    return namespace


@pytest.fixture(params=["fit_output", "discover_output", "infusion_case", "free_curve_fit", "every function"])
def result(request):
    if request.param == "every function":
        run = SystemRun("1", 1950.0, 1952.0, np.array([1.0, 1.0]), np.zeros((2, 2)))
        system = System(
            slopes={"x": parse_formula(FORMULA_WITH_ALL_FUNCTIONS, "x")}, observed={}, constants=(), courses=(run,)
        )
        return replace(request.getfixturevalue("infusion_case").result, system=system)
    fixture_value = request.getfixturevalue(request.param)
    if request.param == "infusion_case":
        return fixture_value.result
    return fixture_value[0] if request.param == "free_curve_fit" else pipelines.load(fixture_value[0])


def load_roadrunner(result):
    """Skips without libRoadRunner, whose requirements exclude it from the environment with the lowest versions."""
    return pytest.importorskip("roadrunner").RoadRunner(result.export("sbml"))


def simulate_reference_trajectory(result):
    run = result.system.courses[0]
    times = np.linspace(run.start, run.end, 14)[:-1]
    bands = result.simulate(times).bands
    return times, np.column_stack([bands[result.symbols.get(name, name)].value for name in result.system.slopes])


def test_python_export_matches_simulation(result):
    times, trajectory = simulate_reference_trajectory(result)
    assert "import ratelaw" not in result.export("python")
    assert_allclose(execute_export(result, "python")["simulate"](times), trajectory, rtol=1e-4, atol=1e-6)


def test_sbml_export_is_valid_and_matches_simulation_in_roadrunner(result):
    times, trajectory = simulate_reference_trajectory(result)
    document = libsbml.readSBMLFromString(result.export("sbml"))
    document.checkConsistency()
    assert document.getNumErrors(libsbml.LIBSBML_SEV_ERROR) == 0, document.getErrorLog().toString()
    runner = load_roadrunner(result)
    runner.integrator.relative_tolerance = 1e-9
    assert_allclose(runner.simulate(0, times[-1] - times[0], len(times))[:, 1:], trajectory, rtol=1e-4, atol=1e-6)


def test_torch_export_matches_python_right_hand_side_on_a_batch(result):
    times, trajectory = simulate_reference_trajectory(result)
    right_hand_side = execute_export(result, "python")["slopes"]
    actual = result.to_torch()(torch.tensor(times), torch.tensor(trajectory))
    assert_allclose(
        actual.detach(), [right_hand_side(t, state) for t, state in zip(times, trajectory, strict=True)], atol=1e-12
    )


def test_torch_constants_are_trainable(fit_output):
    module = pipelines.load(fit_output[0]).to_torch()
    module(0.0, torch.tensor([0.0, 3.0]))[1].backward()
    assert module.constants.grad[0] == -3  # the derivative of B' = k1 A - k2 B with respect to k2


def test_exported_right_hand_side_works_with_solve_ivp(fit_output):
    namespace = execute_export(pipelines.load(fit_output[0]), "python")
    final_value = solve_ivp(namespace["slopes"], namespace["SPAN"], namespace["START"], rtol=1e-8).y[0, -1]
    assert final_value == pytest.approx(np.exp(-3 + 0.8 / 9 * (np.cos(14) - np.cos(0.5))), rel=0.02)


def test_sympy_and_latex_exports_contain_fitted_values(infusion_case, fit_output):
    t, state = sp.symbols("t np")
    right_hand_side = infusion_case.result.to_sympy()["np"]
    assert float(right_hand_side.subs(sp.Function("rate")(t), 1).subs(state, 2)) == pytest.approx(0.2, abs=1e-6)
    namespace = execute_export(infusion_case.result, "sympy")
    assert namespace["EQUATIONS"][state].subs(namespace["CONSTANTS"]) == right_hand_side
    assert r"\lambda &= 0.4" in infusion_case.result.export("latex")
    assert r"k_{1} &= 0.80" in pipelines.load(fit_output[0]).export("latex")


def test_distilled_formula_exports_to_python_torch_and_sympy_but_not_sbml(run_cli, distil_output, tmp_path):
    result, namespace = pipelines.load(distil_output[0]), {}
    assert run_cli("export", distil_output[0], "--to", "python", "--out", tmp_path / "law.py").exit_code == 0
    exec((tmp_path / "law.py").read_text(), namespace)
    assert namespace["formula"](2.5) == pytest.approx(40, rel=0.01)
    assert result.to_torch()(torch.tensor([2.5])).item() == pytest.approx(namespace["formula"](2.5))
    assert float(result.to_sympy()["response"].subs("dose", 2.5)) == pytest.approx(namespace["formula"](2.5))
    assert run_cli("export", distil_output[0], "--to", "sbml").exit_code == 2


def test_names_in_loaded_result_are_not_executed_as_code(infusion_case):
    text = 'x"""\nraise SystemExit\n#\''
    run = SystemRun("1", 0.0, 1.0, np.array([2.0, 1.0, 1.0]), np.zeros((3, 3)))
    state, rate = sp.Symbol(text), sp.Symbol(f"k{text}")
    system = System(slopes={text: -rate * state}, observed={text: 2 * state}, constants=(rate.name,), courses=(run,))
    result = replace(infusion_case.result, system=system, data=replace(infusion_case.result.data, origin=text))
    assert execute_export(result, "python")["STATES"] == execute_export(result, "torch")["STATES"] == [text]
    assert list(execute_export(result, "sympy")["EQUATIONS"]) == [state]
    assert libsbml.readSBMLFromString(result.export("sbml")).getNumErrors() == 0


def test_exported_python_does_not_step_over_a_pulse(infusion_case):
    run = SystemRun("1", 0.0, 100.0, np.zeros(2), np.zeros((2, 2)))
    right_hand_sides = {"x": parse_formula("step(t - 50)*step(50.01 - t)", "x")}
    result = replace(
        infusion_case.result, system=System(slopes=right_hand_sides, observed={}, constants=(), courses=(run,))
    )
    for end_time in (100.0, np.nextafter(100.0, 101)):  # the second adds a segment one ulp long
        assert execute_export(result, "python")["simulate"]([end_time])[0, 0] == pytest.approx(0.01)


def build_scalar_result(result, values, right_hand_side):
    """Return `result` with the system x' = right_hand_side, x(0) = 0, and the constants `values`."""
    identifiers = make_safe_names(["x", *values])
    size = len(values) + 2
    run = SystemRun("1", 0.0, 80.0, np.array([*values.values(), 0.0, 0.0]), np.zeros((size, size)))
    right_hand_sides = {
        "x": parse_formula(right_hand_side, {name: sp.Symbol(identifier) for name, identifier in identifiers.items()})
    }
    system = System(slopes=right_hand_sides, observed={}, constants=tuple(identifiers.values())[1:], courses=(run,))
    return replace(result, system=system, symbols={identifier: name for name, identifier in identifiers.items()})


def test_distinct_names_get_distinct_identifiers(infusion_case):
    names = ["Λ", "λ", "lambda", "β", "beta", "k1", "k_1", "Größe", "Grosse", "ä", "ö", "a", "Δx", "time", "x_"]
    values = {name: float(index) for index, name in enumerate(names, 1)}
    result = build_scalar_result(infusion_case.result, values, " + ".join(names))
    left_sides = dict(zip(names, re.findall(r"  (.+) &= \d+\b", result.export("latex")), strict=True))
    assert len(set(left_sides.values())) == len(names)
    expected = [r"\Lambda", r"\lambda", r"\mathrm{\text{Größe}}", r"\text{ä}", r"\mathrm{\Delta x}", r"\mathtt{k\_1}"]
    assert [left_sides[name] for name in ("Λ", "λ", "Größe", "ä", "Δx", "k_1")] == expected
    defaults = execute_export(result, "python")["slopes"].__kwdefaults__
    assert list(defaults.values()) == list(values.values())
    assert (defaults["Lambda"], defaults["beta"], defaults["Grosse_"]) == (1, 5, 8)
    assert execute_export(result, "torch")["CONSTANTS"] == defaults
    assert {symbol.name: value for symbol, value in execute_export(result, "sympy")["CONSTANTS"].items()} == values
    document = libsbml.readSBMLFromString(result.export("sbml"))
    assert {entry.name: entry.value for entry in document.model.parameters if entry.constant} == values
    assert load_roadrunner(result).simulate(0, 1, 2)[1, 1] == pytest.approx(sum(values.values()))


def test_latex_export_distinguishes_upper_and_lower_case_lambda():
    times = np.arange(30.0)
    model = {"equations": {"x": "Λ - λ*x"}, "parameters": {"Λ": {}, "λ": {}}}
    text = pipelines.calibrate({"t": times, "x": 5 - 4 * np.exp(-0.15 * times)}, model).export("latex")
    assert r"\Lambda - \lambda\,x" in text and r"\Lambda &= 0.75" in text and r"\lambda &= 0.15" in text


def test_sbml_export_uses_mathml_e_notation(infusion_case):
    text = build_scalar_result(infusion_case.result, {"k": 1e-320}, "1.5e-9 - 2e22*k*x").export("sbml")
    assert text.count('type="e-notation"') == 2 and not re.search(r"<cn>[^<]*e", text)
    assert libsbml.readSBMLFromString(text).getNumErrors() == 0


def test_python_export_uses_numpy_1_function_names(infusion_case):
    text = build_scalar_result(infusion_case.result, {}, "asin(x) + acos(x) + atan(x)").export("python")
    assert set(re.findall(r"np\.(a\w+)\(x\)", text)) == {"arcsin", "arccos", "arctan"}


@pytest.mark.parametrize("k", [0.1, 30.0])
def test_state_stays_zero_before_gaussian_pulse(infusion_case, k):
    result = build_scalar_result(infusion_case.result, {"a": 3.0, "k": k}, "a*exp(-(t - 50)^2) - k*x")
    (run,) = result.system.courses
    result = replace(
        result, system=replace(result.system, courses=(replace(run, covariance=1e-6 * np.diag([1, 1, 0, 0])),))
    )
    times = np.linspace(0, 60, 201)
    expected = quad(lambda t: 3 * np.exp(-((t - 50) ** 2) - k * (51 - t)), 40, 51)[0]
    for trajectory in (
        result.simulate(times).bands["x"].value,
        execute_export(result, "python")["simulate"](times)[:, 0],
    ):
        assert np.abs(trajectory[times < 44]).max() < 1e-9 and trajectory[170] == pytest.approx(expected, rel=1e-5)
