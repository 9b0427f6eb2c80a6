"""SBML events that set a quantity to 0 below a threshold: translated with SBML's meaning, or refused."""

import libsbml
import numpy as np
import pandas as pd
import pytest

import ratelaw
from dynamics.formats.petab_problem import translate_problem

yaml = pytest.importorskip("yaml")
pytest.importorskip("petab.v1")

REFUSAL = "model.xml.*sets 'U' to 0 below 1, and"


def add_event(model, trigger, variable, value, initial_value=True):
    event = model.createEvent()
    event.setUseValuesFromTriggerTime(True)
    event.createTrigger().setMath(libsbml.parseL3Formula(trigger))
    event.getTrigger().setInitialValue(initial_value)
    event.getTrigger().setPersistent(True)
    assignment = event.createEventAssignment()
    assignment.setVariable(variable)
    assignment.setMath(libsbml.parseL3Formula(value))


def write_model(directory, start, events=(), initial_value=True):
    """Write U' = -k U with k = 1 and U0 = 0.5, where U is set to 0 below 1. `start` is U's initial assignment."""
    document = libsbml.SBMLDocument(3, 2)
    model = document.createModel()
    for name, value in {"U": 0, "k": 1, "U0": 0.5}.items():
        parameter = model.createParameter()
        parameter.setId(name)
        parameter.setValue(value)
        parameter.setConstant(name != "U")
    assignment, rule = model.createInitialAssignment(), model.createRateRule()
    assignment.setSymbol("U")
    assignment.setMath(libsbml.parseL3Formula(start))
    rule.setVariable("U")
    rule.setMath(libsbml.parseL3Formula("-k*U"))
    add_event(model, "U < 1", "U", "0", initial_value)
    for trigger, value in events:
        add_event(model, trigger, "U", value)
    libsbml.writeSBMLToFile(document, str(directory / "model.xml"))
    return directory / "model.xml"


def write_problem(model_path, starts=("",), lower_bound=None, times=(0.0, 1.0, 2.0)):
    """Write a PEtab problem with a condition for each of U's `starts`. U0 is estimated if it has a `lower_bound`."""
    names = [f"c{index}" for index in range(len(starts))]
    bounds = {"k": 0.1} if lower_bound is None else {"k": 0.1, "U0": lower_bound}
    tables = {
        "condition": {"conditionId": names, "U": starts},
        "observable": {"observableId": ["y"], "observableFormula": "U", "noiseFormula": 1},
        "measurement": [
            {"observableId": "y", "simulationConditionId": name, "time": time, "measurement": 1}
            for name in names
            for time in times
        ],
        "parameter": {
            "parameterId": list(bounds),
            "parameterScale": "lin",
            "lowerBound": list(bounds.values()),
            "upperBound": 10,
            "nominalValue": [1, 5][: len(bounds)],
            "estimate": 1,
        },
    }
    for name, table in tables.items():
        pd.DataFrame(table).to_csv(model_path.with_name(f"{name}.tsv"), sep="\t", index=False)
    files = {f"{name}_files": [f"{name}.tsv"] for name in ("condition", "observable", "measurement")}
    problem = {
        "format_version": 1,
        "parameter_file": "parameter.tsv",
        "problems": [{"sbml_files": ["model.xml"], **files}],
    }
    model_path.with_suffix(".yaml").write_text(yaml.safe_dump(problem))
    return model_path.with_suffix(".yaml")


@pytest.mark.parametrize("start", ["0.5", "U0", "4*U0^3", "-2"])
def test_initial_value_below_threshold_is_refused(tmp_path, start):
    with pytest.raises(ratelaw.InputError, match=f"{REFUSAL} its initial value"):
        translate_problem(write_model(tmp_path, start))


@pytest.mark.parametrize("options", [{"starts": (5, 0.5)}, {"starts": (5, "U0")}, {"lower_bound": 0.1}])
def test_condition_or_estimate_below_threshold_is_refused(tmp_path, options):
    with pytest.raises(ratelaw.InputError, match=f"{REFUSAL} its initial value"):
        translate_problem(write_problem(write_model(tmp_path, "2*U0 + 0.5"), **options))


@pytest.mark.parametrize("value", ["U0", "U + 0.5"])
def test_later_value_below_threshold_is_refused(tmp_path, value):
    with pytest.raises(ratelaw.InputError, match=f"{REFUSAL} the value"):
        translate_problem(write_model(tmp_path, "5", [("time > 3", value)]))


def test_second_threshold_is_refused(tmp_path):
    with pytest.raises(ratelaw.InputError, match="event that a state triggers"):
        translate_problem(write_model(tmp_path, "5", [("U < 0.1", "0")]))


def test_values_above_threshold_match_closed_form(tmp_path):
    model_path = write_model(tmp_path, "0.5", [("time > 3", "U + 4"), ("time > 3.5", "U/2")])
    times = np.array([0, 1, 2, 3.25, 3.6, 5])
    result = ratelaw.fit(write_problem(model_path, (0, "U0"), 2, times), evaluate=True)
    after_dose = 4 * np.exp(3 - times) * [0, 0, 0, 1, 0.5, 0]
    expected = np.r_[after_dose, after_dose + 5 * np.exp(-times) * (times < np.log(5))]
    assert result.measurements["y"].predicted == pytest.approx(expected, abs=1e-3)


def test_event_that_fires_at_start_gives_zero(tmp_path):
    result = ratelaw.fit(write_problem(write_model(tmp_path, "U0", initial_value=False)), evaluate=True)
    assert result.measurements["y"].predicted == pytest.approx([0, 0, 0], abs=1e-9)
