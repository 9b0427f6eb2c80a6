"""SBML import: agreement with RoadRunner, the round trip through an export, and unsupported features."""

import libsbml
import numpy as np
import pandas as pd
import pytest

import ratelaw

pytest.importorskip("petab.v1")


def set_attributes(element, **attributes):
    for name, value in attributes.items():
        getattr(element, f"set{name}")(libsbml.parseL3Formula(value) if name == "Math" else value)
    return element


def update_sbml(problem_path, update_model):
    path = problem_path.with_suffix(".xml")
    document = libsbml.readSBMLFromFile(str(path))
    update_model(document.getModel())
    libsbml.writeSBMLToFile(document, str(path))
    return path


def add_event(model, trigger, target="R", value="R + 1"):
    event = set_attributes(model.createEvent(), UseValuesFromTriggerTime=True)
    set_attributes(event.createTrigger(), Math=trigger, InitialValue=True, Persistent=True)
    set_attributes(event.createEventAssignment(), Variable=target, Math=value)
    return event


def simulate_imported_model(path, times, state):
    files = ratelaw.import_model(path, path.with_name("imported"))
    result = ratelaw.fit(pd.DataFrame({"time": times, state: 1.0}), files.model, evaluate=True)
    return result.curves, result.simulate(times).bands


def test_simulation_matches_roadrunner(problem_path):
    roadrunner = pytest.importorskip("roadrunner")

    def update_model(model):
        set_attributes(model.createFunctionDefinition(), Id="hill", Math="lambda(x, K, x^2/(K^2 + x^2))")
        set_attributes(model.getCompartment("cell"), Size=2.0, Constant=False)
        set_attributes(model.createRateRule(), Variable="cell", Math="0.1*cell")
        set_attributes(
            model.getSpecies("Rp"), HasOnlySubstanceUnits=True, InitialConcentration=0.2, ConversionFactor="k_off"
        )
        set_attributes(model.createParameter(), Id="t", Constant=False)
        set_attributes(
            model.createAssignmentRule(),
            Variable="t",
            Math="piecewise(1, time < 1.1, 3, time < 2.1 || R > 9, log10(20))",
        )
        set_attributes(model.createInitialAssignment(), Symbol="k_off", Math="Rp + root(3, 8) - R")
        law = set_attributes(model.getReaction(0).getKineticLaw(), Math="t*k_on*hill(R, 0.5)")
        set_attributes(law.createLocalParameter(), Id="k_on", Value=0.3)
        set_attributes(model.getReaction(0).getProduct(0), Stoichiometry=2.0)
        add_event(model, "time >= 1.7", "R", "2*R + Rp")
        add_event(model, "3.3 < time", "cell", "cell/2")

    path, times = update_sbml(problem_path, update_model), np.linspace(0, 5, 11)
    runner = roadrunner.RoadRunner(str(path))
    runner.integrator.relative_tolerance, runner.integrator.absolute_tolerance = 1e-11, 1e-13
    expected = np.array(runner.simulate(0, 5, 11, ["[R]", "Rp", "cell"])).T
    for bands in simulate_imported_model(path, times, "R"):
        assert np.allclose([bands[name].value for name in ("R", "Rp", "cell")], expected, rtol=1e-6)


def test_export_and_import_round_trip_preserves_trajectory(tmp_path):
    times = np.arange(2, 12.1, 0.5)
    model = {
        "equations": {"x''": "-λ*x - c*x' + u*sign(sin(t)) + v", "y": "abs(x) - max(y, 0.1)*step(t - 6.2)"},
        "parameters": {"λ": {"guess": 2}, "c": "0.3 + t/100"},
        "inputs": {"u": "u", "v": {"column": "v", "between": "linear"}},
        "initial": {"x": 1, "x'": 0, "y": "λ"},
        "doses": [
            {"state": "y", "at": [4, 7.25], "amount": "λ/3"},
            {"state": "x", "at": 5, "amount": 1, "duration": 2},
        ],
    }
    table = pd.DataFrame({"t": times, "y": 1.0, "u": times // 3, "v": np.cos(times)})
    result = ratelaw.fit(table, model, evaluate=True)
    (tmp_path / "export.xml").write_text(result.export("sbml"), encoding="utf-8")
    expected = result.simulate(times).bands
    for bands in simulate_imported_model(tmp_path / "export.xml", times - 2, "y"):
        assert all(np.allclose(bands[name].value, expected[name].value, rtol=1e-6, atol=1e-6) for name in "xy")


@pytest.mark.parametrize(
    ("update_model", "message"),
    [
        (lambda model: set_attributes(model.createAlgebraicRule(), Math="R - 1"), "an algebraic rule"),
        (lambda model: set_attributes(model.createConstraint(), Math="R > 0"), "a constraint"),
        (
            lambda model: set_attributes(model.getReaction(0).getKineticLaw(), Math="delay(R, 1)"),
            "'activation': the function 'delay'",
        ),
        (
            lambda model: set_attributes(model.getReaction(0).getKineticLaw(), Math="k_of*R"),
            "'k_of' is not defined. Did you mean",
        ),
        (lambda model: model.getReaction(0).unsetKineticLaw(), "no kinetic law"),
        (lambda model: add_event(model, "R < 0.1", "R", "0"), "an event that a state triggers"),
        (
            lambda model: [model.removeReaction("recovery"), add_event(model, "R < 2", "R", "0")],
            "an event that a state triggers",
        ),
        (lambda model: add_event(model, "time > k_on"), "depends on 'k_on'"),
        (lambda model: set_attributes(add_event(model, "time > 1").createDelay(), Math="1"), "an event with a delay"),
        (
            lambda model: [add_event(model, "time > 1"), add_event(model, "time > 1", value="2*R")],
            "their order matters",
        ),
    ],
)
def test_unsupported_feature_is_rejected_by_name(problem_path, update_model, message):
    update_sbml(problem_path, update_model)
    with pytest.raises(ratelaw.InputError, match=f"receptor.xml.*{message}"):
        ratelaw.fit(problem_path)
