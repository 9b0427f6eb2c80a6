"""Results with reactions: fitting, storage, the summary, the report and the SBML export."""

import base64
import json
from dataclasses import replace
from xml.etree import ElementTree

import libsbml
import numpy as np
import pandas as pd
import pytest
import sympy as sp
from numpy.testing import assert_allclose

import pipelines
from dynamics.errors import InputError
from dynamics.results.record import RivalSystem
from pipelines.jobs.importing import import_model
from pipelines.jobs.truth import read_truth
from pipelines.report import render_report
from pipelines.report.reaction_network import render_reaction_network

TIMES = np.linspace(0, 8, 33)
PRODUCT = "<b>dimer</b> $x$"
ENZYME_MODEL = {
    "equations": {"S": "0.1*step(S - 0.5) - 0.05*S", "heat": "P - heat"},
    "reactions": {
        "E + S -> E + P": {"rate": "kcat*E*S/(K + S)"},
        "2 P <-> β": ["kf", "kr"],
        "0 -> S": 0.2,
        "β -> 0": "kr*exp(-heat)",
    },
    "parameters": {"kcat": {"guess": 2}, "K": 0.7, "kf": {"guess": 0.4}, "kr": "kf_ratio/4", "kf_ratio": 1},
    "initial": {"E": 0.5, "S": 2, "P": 0, "β": 0, "heat": 0},
    "doses": [{"state": "S", "at": 3.1, "amount": 1}],
}


@pytest.fixture(scope="module")
def dimer_result():
    """A fit to the closed-form solution of 2 A -> dimer with k = 0.3, beside B <-> C with kf = 0.8 and kr = 0.2."""
    monomer, isomer = 2 / (1 + 2 * 0.3 * 2 * TIMES), 0.2 + 0.8 * np.exp(-TIMES)
    values = np.array([monomer, (2 - monomer) / 2, isomer, 1 - isomer])
    values += np.random.default_rng(0).normal(0, 0.002, values.shape)
    table = pd.DataFrame({"t": TIMES, **dict(zip(["A", PRODUCT, "B", "C"], values, strict=True))})
    return pipelines.calibrate(table, {"reactions": {f"2A -> `{PRODUCT}`": "k", "B <-> C": ["kf", "kr"]}})


@pytest.fixture(scope="module")
def marked_result(dimer_result):
    """`dimer_result` with the marks and alternative mechanisms of a discovery."""
    first, forward, backward = (replace(reaction, mark="supported") for reaction in dimer_result.reactions)
    backward = replace(backward, mark="ambiguous", reason="A second-order rate fits as well.")
    texts, equations = (first.reaction, forward.reaction), dimer_result.equations
    alternatives = (
        RivalSystem(equations, 1.5, (*texts, "C + C -> B + C")),
        RivalSystem(equations | {"C": 0.4321 * sp.Symbol("B")}, 2.5, (backward.reaction, *texts)),
    )
    return replace(dimer_result, reactions=(first, forward, backward), rival_systems=alternatives)


@pytest.fixture(scope="module")
def enzyme_result():
    result = pipelines.calibrate(pd.DataFrame({"t": TIMES, "S": 2 - TIMES / 5}), ENZYME_MODEL, evaluate=True)
    return replace(result, adequacy=None)


def test_fit_recovers_rate_constants_of_closed_form_solution(dimer_result):
    assert [reaction.reaction for reaction in dimer_result.reactions] == [f"A + A -> `{PRODUCT}`", "B -> C", "C -> B"]
    for reaction, name, expected in zip(dimer_result.reactions, ("k", "kf", "kr"), (0.3, 0.8, 0.2), strict=True):
        constant = dimer_result.parameters[name]
        assert constant.value == pytest.approx(expected, rel=0.02)
        assert reaction.constants == {name: constant}
        assert reaction.rate == reaction.template.subs(name, constant.value)
        assert reaction.mark is None


def test_open_rate_gets_a_formula_with_its_constants_substituted():
    substrate = 2 / (1 + 0.6 * TIMES) + np.random.default_rng(0).normal(0, 0.002, len(TIMES))
    model = {"reactions": {"A -> 0": {"rate": "unknown(A)"}}}
    (reaction,) = pipelines.identify(
        pd.DataFrame({"t": TIMES, "A": substrate}), model=model, search="builtin"
    ).reactions
    assert float(reaction.rate.subs("A", 1.5)) == pytest.approx(0.3 * 1.5**2, rel=0.02)


def test_truth_file_may_have_reactions():
    truth = read_truth({"reactions": {"A -> B": 2}}, ["A", "B", "C"], ["A", "B", "C"])
    assert truth == {"A": -2 * sp.Symbol("A"), "B": 2 * sp.Symbol("A")}


def test_reactions_round_trip_through_save_and_load(marked_result, tmp_path):
    pipelines.save(marked_result, tmp_path)
    loaded = pipelines.load(tmp_path)
    assert loaded.reactions == marked_result.reactions
    assert loaded.rival_systems == marked_result.rival_systems
    document = json.loads((tmp_path / "result.json").read_bytes())
    assert document["reactions"][0]["constants"]["k"] == document["parameters"]["k"]
    document["reactions"][0]["reactants"] = {"undefined": 1}
    (tmp_path / "result.json").write_text(json.dumps(document), encoding="utf-8")
    with pytest.raises(InputError, match="`reactions` does not agree"):
        pipelines.load(tmp_path)


def test_summary_lists_reactions_and_alternative_mechanisms(marked_result):
    summary = " ".join(repr(marked_result).split())
    for expected_text in (
        "2 B -> C kf*B kf = 0.",
        "ambiguous C -> B: A second-order rate fits as well.",
        "Not ruled out: C + C -> B + C in place of C -> B",
        "Not ruled out: the same reactions with other rate laws",
    ):
        assert expected_text in summary


def test_report_lists_reactions_with_escaped_names(marked_result):
    page = render_report(marked_result)
    for expected_text in (
        'added">C + C → B + C<',
        'removed">C → B<',
        "A second-order rate",
        "0.4321",
        "Reaction network",
    ):
        assert expected_text in page
    for html in (page, marked_result._repr_html_()):
        assert "<b>dimer" not in html
        assert "&lt;b&gt;dimer" in html


def test_network_diagram_has_names_as_text_and_dashes_only_unsupported_reactions(dimer_result, marked_result):
    plain, marked = (
        base64.b64decode(render_reaction_network(result).data_url.partition(",")[2])
        for result in (dimer_result, marked_result)
    )
    labels = {element.text for element in ElementTree.fromstring(marked).iterfind(".//{*}text")}
    assert labels >= {"A", "B", "C", *PRODUCT.split(), "1", "2", "3", "×2"}
    assert b">2,3<" in plain  # both directions have one style, and so share an arrow
    assert (plain.count(b"stroke-dasharray"), marked.count(b"stroke-dasharray")) == (0, 2)


def test_sbml_export_is_valid_and_has_reactions(enzyme_result):
    document = libsbml.readSBMLFromString(enzyme_result.export("sbml"))
    document.checkConsistency()
    assert document.getNumErrors(libsbml.LIBSBML_SEV_ERROR) == 0, document.getErrorLog().toString()
    actual = {
        reaction.getName(): (
            {reference.getSpecies(): reference.getStoichiometry() for reference in reaction.getListOfReactants()},
            {reference.getSpecies(): reference.getStoichiometry() for reference in reaction.getListOfProducts()},
            [reference.getSpecies() for reference in reaction.getListOfModifiers()],
            reaction.getReversible(),
        )
        for reaction in document.getModel().getListOfReactions()
    }
    assert actual == {
        "E + S -> E + P": ({"S": 1}, {"P": 1}, ["E"], False),
        "P + P -> β": ({"P": 2}, {"beta": 1}, [], False),
        "β -> P + P": ({"beta": 1}, {"P": 2}, [], False),
        "0 -> S": ({}, {"S": 1}, [], False),
        "β -> 0": ({"beta": 1}, {}, ["heat"], False),
        "Other terms of S": ({}, {"S": 1}, [], True),
    }
    assert {rule.getVariable() for rule in document.getModel().getListOfRules() if rule.isRate()} == {"E", "heat"}


def test_sbml_export_of_expanded_equations_has_no_remainder(dimer_result):
    """A search may write a rate in another algebraic form than the system's right-hand sides."""
    first, forward, backward = dimer_result.reactions
    symbol, system = sp.Symbol("B"), dimer_result.system
    template = forward.template * (1 + symbol)
    change = sp.expand(template) - forward.template
    system = replace(
        system, slopes=system.slopes | {"B": system.slopes["B"] - change, "C": system.slopes["C"] + change}
    )
    result = replace(dimer_result, system=system, reactions=(first, replace(forward, template=template), backward))
    document = libsbml.readSBMLFromString(result.export("sbml"))
    assert document.getModel().getNumReactions() == 3


def test_sbml_export_matches_simulation_in_roadrunner(enzyme_result):
    runner = pytest.importorskip("roadrunner").RoadRunner(enzyme_result.export("sbml"))
    runner.integrator.relative_tolerance = 1e-9
    actual = runner.simulate(0, TIMES[-1], len(TIMES), ["S", "P", "beta", "heat"])
    bands = enzyme_result.simulate(TIMES).bands
    assert_allclose(actual.T, [bands[name].value for name in ("S", "P", "β", "heat")], rtol=1e-4, atol=1e-6)


def test_sbml_export_matches_simulation_after_import(enzyme_result, tmp_path):
    (tmp_path / "model.xml").write_text(enzyme_result.export("sbml"), encoding="utf-8")
    files = import_model(tmp_path / "model.xml", tmp_path / "imported")
    imported = pipelines.calibrate(pd.DataFrame({"t": TIMES, "S": 2 - TIMES / 5}), files.model, evaluate=True)
    for name in ("S", "P", "heat"):
        assert_allclose(imported.curves[name].value, enzyme_result.curves[name].value, rtol=1e-4, atol=1e-6)
