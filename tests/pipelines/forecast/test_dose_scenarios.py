"""`simulate` and the exports under new doses, inputs and parameters, against closed forms."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pipelines
from dynamics.errors import InputError
from pipelines.storage.saving import encode_result

FAULTS = Path(__file__).parents[2] / "faults"
TIMES = np.arange(9.0)


def fit_fault(name):
    return pipelines.calibrate(FAULTS / name / "data.csv", FAULTS / name / "model.toml", search="builtin")


def evaluate_model(equations, parameters, columns=None, holdout=None, **sections):
    """Return the result at the given `parameters`. The measurements do not matter."""
    table = pd.DataFrame({"t": TIMES, **dict.fromkeys(equations, 1 + TIMES), **(columns or {})})
    guesses = {name: {"guess": value, "max": np.inf} for name, value in parameters.items()}
    model = {"equations": equations, "parameters": guesses, **sections}
    return pipelines.calibrate(table, model, evaluate=True, search="builtin", holdout=holdout)


def save_and_load(result, directory):
    path = directory / "result.json"
    path.write_bytes(b"".join(encode_result(result)))
    return pipelines.load(path)


def simulate_state(result, state, times, **changes):
    return result.simulate(times, **changes).bands[state].value


def simulate_python(result, times, run=None, **constants):
    namespace = {}
    exec(result.export("python", run), namespace)
    return namespace["simulate"](times, **constants)


def simulate_sbml(result, time, **constants):
    runner = pytest.importorskip("roadrunner").RoadRunner(result.export("sbml"))
    for name, value in constants.items():
        runner[f"init({name})"] = value
    runner.reset()
    return runner.simulate(0, time, 2)[-1, 1:]


@pytest.fixture(scope="module")
def dose_factor():
    return fit_fault("dose-factor")


def test_new_dose_is_multiplied_by_the_factor(dose_factor, run_cli, tmp_path):
    save_and_load(dose_factor, tmp_path)
    output = run_cli("simulate", tmp_path, "--until", 2, "--step", 1, "--dose", "C=100@0").stdout
    assert float(output.splitlines()[2].split(",")[1]) == pytest.approx(4.11, abs=0.01)


def test_changed_parameter_changes_the_initial_dose_in_exports(dose_factor):
    assert simulate_python(dose_factor, [1.0])[0, 0] == pytest.approx(4.11, abs=0.01)
    assert simulate_python(dose_factor, [1.0], V=40)[0, 0] == pytest.approx(2.05, abs=0.01)
    module = dose_factor.to_torch()
    module.compute_start()[0].backward()
    assert module.constants.grad.min().item() == pytest.approx(-100 / dose_factor.parameters["V"].value ** 2)
    assert simulate_sbml(dose_factor, 1.0, V=40)[0] == pytest.approx(2.05, abs=0.01)


def test_factor_may_use_terms_and_inputs_and_leaves_other_states_unscaled(tmp_path):
    result = evaluate_model(
        {"G": "-k*G", "A": "-k*A"},
        {"k": 0.5, "φ": 0.8},
        {"WT": 50.0, "given": np.where(TIMES == 2, 7.0, np.nan)},
        inputs={"WT": "WT"},
        terms={"scale": "φ/WT"},
        initial={"G": 0, "A": 0},
        doses=[{"state": "G", "column": "given", "factor": "scale"}],
    )
    result, doses = save_and_load(result, tmp_path), [("G", 1, 100), ("A", 1, 100)]
    bands = result.simulate([0, 3], doses=doses, parameters={"WT": 40}).bands
    assert_allclose([bands["G"].value[1], bands["A"].value[1]], np.array([2, 100]) * np.exp(-1), rtol=1e-6)


def test_different_factors_for_one_state_need_the_entry_number():
    doses = [{"state": "x", "at": 1, "amount": 1, "factor": "F"}, {"state": "x", "at": 2, "amount": 1}]
    result = evaluate_model({"x": "0"}, {"F": 0.25}, initial={"x": 0}, doses=doses)
    with pytest.raises(InputError, match=r"x#1 \(factor F\) or x#2 \(factor 1\)"):
        result.simulate(doses=[("x", 1, 8)])
    with pytest.raises(InputError, match="3 is not a dose into x"):
        result.simulate(doses=[("x#3", 1, 8)])
    assert_allclose(simulate_state(result, "x", [0, 2, 4], doses=[("x#1", 1, 8), ("x#2", 3, 8)]), [0, 2, 10])


def test_new_dose_replaces_an_infusion():
    result = fit_fault("dose-replaces-infusion")
    assert simulate_state(result, "C", [0, 4, 8], doses=[("C", 0, 100)])[1] == pytest.approx(44.9, abs=0.2)


def test_new_doses_stop_a_recorded_infusion_at_the_first_time():
    columns = {"given": np.where(TIMES == 1, 12.0, np.nan)}
    doses = [{"state": "x", "column": "given", "duration": 6.0}]
    result = evaluate_model({"x": "-k*x"}, {"k": 0.5}, columns, initial={"x": 0}, doses=doses)
    infused = 4 * (1 - np.exp(-1))
    assert_allclose(simulate_state(result, "x", [3, 5], doses=[]), [infused, infused * np.exp(-1)], rtol=1e-6)


@pytest.mark.parametrize("time", [4, 8])
def test_changes_apply_to_a_dose_that_precedes_its_sample(time):
    doses = [{"state": "x", "at": time, "amount": 10, "factor": "F", "sampled": "after"}]
    result = evaluate_model({"x": "0"}, {"F": 0.5}, initial={"x": 0}, doses=doses)
    assert_allclose(simulate_state(result, "x", [time, 9], doses=[("x", time, 2)]), [0, 1], atol=1e-9)
    assert_allclose(simulate_state(result, "x", [time, 9], parameters={"F": 2}), [20, 20])


def test_simultaneous_resets_in_exports():
    result = fit_fault("simultaneous-resets")
    expected = [simulate_state(result, state, [0, 7])[1] for state in "xy"]
    assert expected[1] == pytest.approx(2.03, abs=0.01)
    assert_allclose(simulate_python(result, [7.0])[0], expected, rtol=1e-6)
    assert_allclose(simulate_sbml(result, 7.0), expected, rtol=1e-4)


def test_simultaneous_resets_and_bolus_all_use_the_earlier_states():
    doses = [{"state": "x", "at": 2, "amount": 10}]
    doses += [{"state": state, "at": 2, "value": value} for state, value in ("xy", "yz", ("z", "p*x"))]
    result = evaluate_model(dict.fromkeys("xyz", "0"), {"p": 5}, initial={"x": 1, "y": 2, "z": 3}, doses=doses)
    assert_allclose(simulate_python(result, [3.0])[0], [12, 3, 5])
    assert_allclose(simulate_sbml(result, 3.0), [12, 3, 5])


@pytest.fixture(scope="module")
def start_reset():
    """y starts at 2 c + p, and x at c."""
    doses = [{"state": "y", "at": 0, "value": "y + p*x/c"}, {"state": "y", "at": 0, "amount": "c"}]
    return evaluate_model({"x": "0", "y": "0"}, {"c": 2, "p": 3}, initial={"x": "c", "y": "x"}, doses=doses)


def test_reset_at_the_start_follows_changed_parameters_unless_the_start_is_given(start_reset):
    assert_allclose(simulate_state(start_reset, "y", [1, 2]), 7)
    assert_allclose(simulate_state(start_reset, "y", [0, 2], parameters={"c": 5, "p": 1}), 11)
    assert_allclose(simulate_state(start_reset, "y", [0, 2], doses=[]), 5)
    assert_allclose(simulate_state(start_reset, "y", [0, 2], start={"y": 20}, doses=[]), 20)


def test_result_of_0_3_0_regains_its_initial_formulas(start_reset, tmp_path):
    (run,) = start_reset.system.courses
    run = replace(run, doses=(), values=np.r_[run.values[:2], 2, 7, 2, 7])
    old_result = replace(start_reset, system=replace(start_reset.system, initial={}, courses=(run,)))
    result = save_and_load(old_result, tmp_path)
    assert_allclose(simulate_state(result, "y", [1, 2]), 7)
    assert_allclose(simulate_state(result, "y", [0, 2], parameters={"c": 5, "p": 1}), 11)
    assert_allclose(simulate_python(result, [1.0], c=5, p=1)[0], [5, 11])


def test_steady_and_ordinary_starts_in_one_result(tmp_path):
    """Each run's x is multiplied by p at the start: from the steady state 4, or from the initial formula."""
    table = pd.concat(
        pd.DataFrame({"run": name, "t": TIMES, "x": 1 + TIMES, "rests": rests})
        for name, rests in (("ordinary", 0), ("steady", 1), ("held", 1))
    )
    model = {
        "equations": {"x": "4 - x"},
        "parameters": {"c": {"guess": 1}, "p": {"guess": 3}},
        "initial": {"x": "c"},
        "steady": {"start": "rests"},
        "doses": [{"state": "x", "at": 0, "value": "p*x"}],
    }
    result = save_and_load(pipelines.calibrate(table, model, evaluate=True, search="builtin", holdout="held"), tmp_path)
    assert_allclose(result.holdout.measurements["x"].predicted, 4 + 8 * np.exp(-TIMES), rtol=1e-6)
    for run, start in (("ordinary", 10), ("steady", 20)):
        expected = 4 + (start - 4) * np.exp(-TIMES)
        assert_allclose(simulate_state(result, "x", TIMES, run=run, parameters={"c": 2, "p": 5}), expected, rtol=1e-6)
        assert_allclose(simulate_python(result, TIMES, run, c=2, p=5)[:, 0], expected, rtol=1e-6)


def test_fitted_start_survives_a_reset_and_a_bolus_at_the_start():
    table = {"t": TIMES, "x": 8 * np.exp(-0.3 * TIMES), "y": 4 * np.exp(-0.3 * TIMES)}
    model = {
        "equations": {"x": "-k*x", "y": "-k*y"},
        "parameters": {"k": {}, "p": 2, "d": 1},
        "doses": [{"state": "x", "at": 0, "value": "p*x"}, {"state": "y", "at": 0, "amount": "d"}],
    }
    result = pipelines.calibrate(table, model, search="builtin")
    assert_allclose(simulate_state(result, "x", TIMES, parameters={"p": 3}), 1.5 * table["x"], rtol=1e-5)
    assert_allclose(simulate_python(result, [0.0], p=3, d=2)[0], [12, 5], rtol=1e-5)


def test_linear_input_keeps_its_fitted_values_until_the_new_table_begins():
    inputs = {"u": {"column": "u", "between": "linear"}}
    result = evaluate_model({"x": "k*u"}, {"k": 1}, {"u": 1.0}, inputs=inputs, initial={"x": 0})
    new_inputs = pd.DataFrame({"t": [4, 6], "u": [3.0, 5.0]})
    assert_allclose(simulate_state(result, "x", [0, 4, 6], inputs=new_inputs), [0, 4, 12], rtol=1e-5)


def test_exports_do_not_step_over_a_short_infusion():
    doses = [{"state": "x", "at": 5.3, "amount": 2, "duration": 0.001}]
    result = evaluate_model({"x": "-k*x"}, {"k": 1e-9}, initial={"x": 0}, doses=doses)
    assert simulate_python(result, [8.0])[0, 0] == pytest.approx(2, rel=1e-4)
    assert simulate_sbml(result, 8.0)[0] == pytest.approx(2, rel=1e-4)


def test_damaged_doses_in_a_saved_model_are_an_input_error(dose_factor, tmp_path):
    document = json.loads(b"".join(encode_result(dose_factor)))
    document["model"]["doses"] = [3]
    (tmp_path / "result.json").write_text(json.dumps(document))
    with pytest.raises(InputError, match="damaged"):
        pipelines.load(tmp_path)
