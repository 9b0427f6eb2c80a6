"""PEtab import: conformance cases, steady states, the exported parameter table, formulas and invalid files."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ratelaw
from dynamics.expressions import parse_formula
from dynamics.formats.petab_files import translate_formula
from dynamics.formats.petab_problem import translate_problem

yaml = pytest.importorskip("yaml")
petab = pytest.importorskip("petab.v1")

REPOSITORY_ROOT = Path(__file__).parents[3]
CONFORMANCE_CASES = sorted((REPOSITORY_ROOT.parent / "shared" / "petab" / "cases").glob("v*/*/_????.yaml"))
STATE_TRIGGERED_CASES = {"v2/0016", "v2/0023"}


@pytest.mark.parametrize("path", CONFORMANCE_CASES, ids=lambda path: "/".join(path.parts[-3:-1]))
def test_conformance_case_matches_reference_log_likelihood(path):
    if "/".join(path.parts[-3:-1]) in STATE_TRIGGERED_CASES:
        with pytest.raises(ratelaw.InputError, match="event that a state triggers"):
            ratelaw.fit(path, evaluate=True)
        return
    result = ratelaw.fit(path, evaluate=True)
    solution = yaml.safe_load(path.with_stem(f"{path.stem}_solution").read_text())
    assert result.log_likelihood == pytest.approx(solution["llh"], abs=solution["tol_llh"])
    if "unnorm_log_posterior" in solution:
        assert result.log_likelihood + result.log_prior == pytest.approx(solution["unnorm_log_posterior"], abs=1e-6)


def replace_in_file(problem_path, suffix, old, new):
    path = problem_path.with_name(f"receptor{suffix}")
    assert old in (text := path.read_text())
    path.write_text(text.replace(old, new, 1))


def test_preequilibration_and_steady_state_measurements_match_closed_form(problem_path):
    rows = [
        ("low", "high", 0.4),
        ("low", "high", 2.0),
        ("low", "high", np.inf),
        ("", "low", np.inf),
        ("high", "low", 0.0),
        ("high", "low", 1.0),
    ]
    table = pd.DataFrame(rows, columns=["preequilibrationConditionId", "simulationConditionId", "time"])
    table.assign(observableId="active", measurement=0.5).to_csv(
        problem_path.with_name("receptor-measurements.tsv"), sep="\t"
    )
    result = ratelaw.fit(problem_path, evaluate=True, holdout="low after high")
    expected = [0.75 + (1 / 3 - 0.75) * np.exp(-4 * 0.4), 0.75 + (1 / 3 - 0.75) * np.exp(-8), 0.75, 1 / 3]
    assert result.measurements["active"].predicted[1:] == pytest.approx(expected, rel=1e-7)
    assert result.holdout.measurements["active"].predicted == pytest.approx(
        [0.75, 1 / 3 + (0.75 - 1 / 3) * np.exp(-1.5)]
    )
    assert result.simulate([0, 0.4]).bands["Rp"].value == pytest.approx([1 / 3, expected[0]])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # raised inside the petab package
def test_exported_parameter_table_reproduces_log_likelihood(problem_path, tmp_path):
    fitted = ratelaw.fit(problem_path, out=tmp_path / "out")
    shutil.copy(tmp_path / "out" / "petab-estimates.tsv", problem_path.with_name("receptor-parameters.tsv"))
    assert not petab.lint_problem(petab.Problem.from_yaml(problem_path))
    assert ratelaw.fit(problem_path, evaluate=True).log_likelihood == pytest.approx(fitted.log_likelihood, abs=1e-6)
    assert ratelaw.load(tmp_path / "out").parameter_table == fitted.parameter_table
    files = ratelaw.import_model(problem_path, tmp_path / "imported")
    assert ratelaw.fit(files.table, files.model, evaluate=True).log_likelihood == pytest.approx(fitted.log_likelihood)
    with pytest.raises(ratelaw.InputError, match="may hold your changes"):
        ratelaw.import_model(problem_path, tmp_path / "imported")


def test_evaluated_parameters_have_no_intervals(problem_path):
    summary = repr(ratelaw.fit(problem_path, evaluate=True))
    assert "fixed" in summary and "interval" not in summary


def test_exported_estimate_keeps_reserved_identifier_and_bounds(problem_path):
    for suffix in (".xml", ".xml", "-parameters.tsv"):
        replace_in_file(problem_path, suffix, "k_on", "t")
    replace_in_file(problem_path, "-parameters.tsv", "0.001\t1000\t1\t1", "2\t3\t3\t1.0")
    replace_in_file(problem_path, "-parameters.tsv", "0.0001\t10", "0.0001\t0.08")
    rate, _, noise_sd = ratelaw.fit(problem_path).parameter_table
    assert rate["parameterId"] == "t" and 2 <= float(rate["nominalValue"]) < 2.001
    assert float(noise_sd["nominalValue"]) <= 0.08


@pytest.mark.parametrize(
    ("suffix", "old", "new", "message"),
    [
        (".yaml", "receptor.xml", "absent.xml", "absent.xml: cannot be read"),
        (".yaml", "receptor.xml", "'https://example.invalid/a.xml'", "nothing is fetched"),
        (".yaml", "[receptor.xml]", "&a [*a]", "aliases"),
        (".yaml", "[receptor.xml]", "!!python/name:os.getcwd ''", "not valid YAML"),
        (".yaml", "parameter_file", "parameters", "schema"),
        (".xml", "<sbml ", '<!DOCTYPE sbml [<!ENTITY x SYSTEM "receptor.yaml">]><sbml ', "DOCTYPE"),
        (".xml", "</sbml>", "", "is not XML"),
        (".xml", "</sbml>", "</sbml>" + " " * 10**7, "larger than the limit"),
        (".xml", "<ci>R</ci>", "<apply><exp/>" * 400 + "<ci>R</ci>" + "</apply>" * 400, "nested elements"),
        ("-observables.tsv", "Rp", "Rq", "row 2: 'Rq' is not in the model"),
        ("-observables.tsv", "Rp", "__import__('os')", "row 2: .* is not a formula"),
        ("-observables.tsv", "Rp", "9^9^9^9^9*Rp", "too large"),
        ("-measurements.tsv", "active\tlow", "active\tlo", "row 2: 'lo' is not a condition. Did you mean 'low'"),
        ("-measurements.tsv", "low\t0.25", "low\tsoon", "row 3: time 'soon' is not a finite number"),
        ("-conditions.tsv", "ligand", "k_on", "'k_on' is .*the parameter table"),
        ("-parameters.tsv", "0.001\t1000", "1000\t0.001", "row 2: lowerBound must be less"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_file_raises_input_error(problem_path, suffix, old, new, message):
    replace_in_file(problem_path, suffix, old, new)
    with pytest.raises(ratelaw.InputError, match=message):
        ratelaw.fit(problem_path)


FORMULAS = st.recursive(
    st.sampled_from(["a", "b", "2", "1.5e-1"]),
    lambda subformulas: (
        st.builds("{} {} {}".format, subformulas, st.sampled_from("+-*/"), subformulas)
        | st.builds("{}({})".format, st.sampled_from(["", "-", "cos", "abs", "arctan", "arcsinh"]), subformulas)
        | st.builds("({})^2".format, subformulas)
        | st.builds(
            "piecewise({}, ({}) {} b, {})".format,
            subformulas,
            subformulas,
            st.sampled_from(["<", ">=", "=="]),
            subformulas,
        )
    ),
    max_leaves=6,
)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(FORMULAS)
def test_translated_formula_matches_petab_package(text):
    values = {"a": "0.75", "b": "2"}
    try:
        actual = float(parse_formula(translate_formula(text, values.__getitem__), ()))
    except ratelaw.InputError:  # a division by zero
        return
    expected = petab.math.sympify_petab(text)
    assert actual == pytest.approx(
        float(expected.subs({symbol: float(values[symbol.name]) for symbol in expected.free_symbols}))
    )


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_corrupted_file_raises_only_single_line_input_error(tmp_path_factory, data):
    directory = tmp_path_factory.mktemp("corrupted")
    files = [Path(shutil.copy(file, directory)) for file in sorted((REPOSITORY_ROOT / "data").glob("receptor*"))]
    file = data.draw(st.sampled_from(files))
    text = file.read_text()
    offset = data.draw(st.integers(0, min(len(text), 2000)))
    inserted_text = data.draw(st.text('\t\n;:-<"x1', max_size=2))
    deleted_length = data.draw(st.integers(0, 12))
    file.write_text(text[:offset] + inserted_text + text[offset + deleted_length :])
    try:
        translate_problem(directory / "receptor.yaml")
    except ratelaw.InputError as error:
        assert "\n" not in str(error).strip()
