import io
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click
import numpy as np
import pandas as pd
import pytest

import pipelines
from dynamics.models.file import load_model
from pipelines.cli import commands as cli
from pipelines.cli.examples import load_examples

TABLE = "t,x\n" + "".join(f"{t},{0.5**t}\n" for t in range(12))
MODEL = '[equations]\nx = "-rate*x"\n[parameters]\nrate = {}\n'
DIVERGENT_MODEL = '[equations]\nx = "rate*x^2"\n[parameters]\nrate = { min = 5 }\n[initial]\nx = 1\n'


@pytest.fixture
def working_directory(tmp_path, monkeypatch, fit_output):
    """The current directory, whose `out` contains a previous result and a user's file."""
    shutil.copytree(fit_output[0], tmp_path / "out")
    (tmp_path / "out" / "notes.txt").write_text("user content")
    (tmp_path / "table.csv").write_text(TABLE)
    (tmp_path / "model.toml").write_text(MODEL)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


ERROR_CASES = {
    "missing column": (TABLE, MODEL + '[observe]\nx = "conc"', "", 2, "conc"),
    "misspelt name": (TABLE, MODEL.replace("-rate", "-rtae"), "", 2, "Did you mean 'rate'?"),
    "text in a cell": (TABLE.replace("0.25", "n.d."), MODEL, "", 2, "table.csv, row 4, column 'x': 'n.d.'"),
    "too few rows": ("t,x\n0,1\n1,0.5\n", MODEL, "", 2, "too few rows"),
    "misspelt time": (TABLE, MODEL, "--time tt", 2, "no column 'tt'. Did you mean 't'?"),
    "no PySR": (TABLE, MODEL, "--search pysr", 2, "ratelaw setup-pysr"),
    "zero budget": (TABLE, MODEL, "--budget 0", 2, "positive number of seconds"),
    "no truth": (TABLE, MODEL, "--truth model.toml", 2, "model.toml gives no formula for any of: rate"),
    "divergence": (TABLE, DIVERGENT_MODEL, "", 1, "blows up"),
}


@pytest.mark.parametrize(("table", "model", "options", "exit_code", "message"), ERROR_CASES.values(), ids=ERROR_CASES)
def test_error_prints_one_message_and_leaves_output_unchanged(
    run_cli, working_directory, table, model, options, exit_code, message
):
    (working_directory / "table.csv").write_text(table)
    (working_directory / "model.toml").write_text(model)
    before = read_files("out")
    outcome = run_cli(*f"fit table.csv model.toml --out out {options}".split())
    assert (outcome.exit_code, outcome.stdout) == (exit_code, "")
    assert message in outcome.stderr
    assert len(outcome.stderr.splitlines()) == 1
    assert read_files("out") == before


@pytest.mark.parametrize("command", ["fit table.csv model.toml", "discover table.csv", "distil table.csv --target x"])
def test_invalid_input_is_rejected_before_torch_or_numba_is_imported(working_directory, command):
    (working_directory / "table.csv").write_text(TABLE.replace("0.25", "n.d."))
    arguments = [sys.executable, "-X", "importtime", "-m", "pipelines", *command.split(), "--out", "out"]
    outcome = subprocess.run(arguments, capture_output=True, text=True)
    assert outcome.returncode == 2
    assert not {"torch", "numba", "matplotlib"} & set(outcome.stderr.split())


def test_fit_from_model_file_does_not_import_libsbml(working_directory):
    command = ["fit", "table.csv", "model.toml", "--out", "out"]
    arguments = [sys.executable, "-X", "importtime", "-m", "pipelines", *command]
    assert "libsbml" not in subprocess.run(arguments, capture_output=True, text=True, check=True).stderr


def test_poor_fit_exits_with_code_1_and_writes_report(run_cli, working_directory):
    (working_directory / "table.csv").write_text("t,x\n" + "".join(f"{t / 4},{2 + np.sin(t / 4)}\n" for t in range(60)))
    outcome = run_cli("fit", "table.csv", "model.toml", "--out", "new")
    assert outcome.exit_code == 1
    assert pipelines.load("new").adequacy == "poor"
    assert "The fit failed" in Path("new/report.html").read_text(encoding="utf-8")


def test_new_result_replaces_previous_result_and_keeps_other_files(run_cli, working_directory):
    assert run_cli("fit", "table.csv", "model.toml", "--out", "out").exit_code == 0
    assert pipelines.load("out").parameters["rate"].value == pytest.approx(np.log(2))
    assert set(read_files("out")) - {".ratelaw.lock"} == {"result.json", "curves.csv", "report.html", "notes.txt"}


def test_files_in_different_formats_become_runs_of_one_fit(run_cli, working_directory):
    t = np.arange(6.0)
    pd.DataFrame({"Time (h)": t, "X (µM)": 3 * 0.5**t}).to_excel("short.xlsx", index=False)
    pd.DataFrame({"time": t, "species": "x", "value": 2 * 0.5**t}).to_csv("long.csv", sep=";", decimal=",", index=False)
    assert run_cli("fit", "table.csv", "short.xlsx", "long.csv", "model.toml", "--out", "out").exit_code == 0
    result = pipelines.load("out")
    assert result.data.run_names == ("table", "short", "long")
    assert [run.start["x"].value for run in result.runs] == pytest.approx([1, 3, 2])
    assert np.isfinite(result.measurements["x"].data).all()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("distil out/curves.csv --target k1 --out out", "would replace the input"),
        ("fit table.csv model.toml --out .", "report.html is not part of a ratelaw result"),
        ("fit table.csv model.toml --out table.csv/deeper", "not a writable directory"),
        ("fit model.toml table.csv --out out", "The table comes first"),
        ("fit absent.csv model.toml --out out", "Cannot read absent.csv"),
        ("discover table.csv --families hil --out out", "Did you mean 'hill'?"),
        ("distil table.csv --target x --input x --out out", "cannot be an input too"),
        ("example lynx", "Did you mean 'lynx-hare'?"),
    ],
)
def test_invalid_command_exits_with_code_2(run_cli, working_directory, command, message):
    (working_directory / "report.html").write_text("user content")
    outcome = run_cli(*command.split())
    assert outcome.exit_code == 2
    assert message in outcome.stderr


@pytest.mark.parametrize("name", load_examples())
def test_example_copies_its_files_and_does_not_overwrite_edited_file(run_cli, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    assert name in run_cli("example").stdout
    command = shlex.split(run_cli("example", name).stdout.splitlines()[-1])
    petab_text = "".join(path.read_text() for path in Path().glob("*.yaml"))  # a PEtab problem names its other files
    assert {word for word in command if "." in word} == {name for name in read_files(".") if name not in petab_text}
    Path(command[2]).write_text("edited")
    assert run_cli("example", name).exit_code == 2
    assert Path(command[2]).read_text() == "edited"


TABLE_DIRECTORY = Path(__file__).parent / "tables"
REAL_DATA_DIRECTORY = Path(__file__).parents[3] / "shared" / "real"


@pytest.mark.parametrize(
    ("table", "state", "run_count"),
    [("reactor-windows.csv", "débit", 1), ("reactor-unicode.txt", "débit", 1), ("units-row.csv", "Glucose", 2)],
)
def test_fit_reads_spreadsheet_exports(table, state, run_count):
    result = pipelines.calibrate(
        TABLE_DIRECTORY / table, {"equations": {state: f"-k*{state}"}, "parameters": {"k": {"min": 0}}}
    )
    assert (result.parameters["k"].value, len(result.runs)) == (pytest.approx(0.2, rel=0.005), run_count)


@pytest.mark.skipif(not REAL_DATA_DIRECTORY.is_dir(), reason="the measured tables are not part of the repository")
def test_fit_of_one_well_matches_reference_estimates():
    model = {**load_model(REAL_DATA_DIRECTORY / "models" / "bacteria.toml").document, "noise": {"all": "shared"}}
    parameters = pipelines.calibrate(
        REAL_DATA_DIRECTORY / "antibiotic.txt", model, where={"variable": "R_R3_0.156"}
    ).parameters
    assert [parameters["mu"].value, parameters["K"].value] == pytest.approx([0.337, 0.404], rel=0.005)


@pytest.mark.skipif(not REAL_DATA_DIRECTORY.is_dir(), reason="the measured tables are not part of the repository")
def test_fit_of_two_ball_drops_matches_reference_estimates(run_cli, working_directory):
    table, model = (
        REAL_DATA_DIRECTORY / "ball-drops.xls#Tennis Ball",
        REAL_DATA_DIRECTORY / "models" / "ball-drops.toml",
    )
    assert "2 runs by 'Drop #'" in run_cli("fit", str(table), str(model), "--out", "new").stdout
    parameters = pipelines.load("new").parameters
    assert [parameters["g"].value, parameters["c"].value] == pytest.approx([7.83, 0.0059], rel=0.01)


@pytest.mark.parametrize("command", ["fit headerless.csv model.toml", "distil headerless.csv --target x"])
def test_reading_options_are_applied_and_shown_in_summary(run_cli, working_directory, command):
    (working_directory / "headerless.csv").write_text(
        "".join(f"{well},{rate**t}\n" for well, rate in (("a", 0.9), ("b", 0.5)) for t in range(16))
    )
    options = "--columns well,x --every 2 --where well=b --since 2 --until 24 --out new"
    outcome = run_cli(*command.split(), *options.split())
    assert "12 rows" in outcome.stdout
    assert "chosen from 32 rows by well=b and times from 2 up to 24, a row every 2" in outcome.stdout
    result = pipelines.load("new")
    assert result.data.columns["x"] == pytest.approx(0.5 ** (result.data.times / 2))
    assert result.data.steps[-1] == "a row every 2"


def test_batch_filters_rows_before_grouping(run_cli, working_directory):
    rows = [f"{well},{lot},{t},{0.5**t}\n" for well in "abc" for lot in (1, 2) for t in range(12)]
    (working_directory / "headerless.csv").write_text("".join(rows))
    command = (
        "batch fit headerless.csv model.toml --by well --columns well,lot,t,value --where well=b --run lot --out new"
    )
    (working_directory / "model.toml").write_text(MODEL + '[observe]\nx = "value"')
    for options, expected_text in (
        ("", "1 of 1 groups have an answer; 0 were"),
        ("", "; 1 were"),
        ("--until 8", "; 0 were"),
    ):
        assert expected_text in run_cli(*f"{command} --jobs 1 {options}".split()).stdout


def test_simulate_applies_reading_options_to_inputs_table(run_cli, working_directory):
    model = {"equations": {"x": "u - k*x"}, "parameters": {"k": {}}, "inputs": {"u": "u"}}
    t = np.arange(12.0)
    pipelines.calibrate({"t": t, "u": 1.0, "x": 2 - np.exp(-t / 2)}, model, out="new")
    (working_directory / "plans.csv").write_text("low,0,0\nlow,9,0\nhigh,0,5\nhigh,9,5\n")
    command = "simulate new --inputs plans.csv --columns plan,t,u --where plan=high --until 50"
    outcome = run_cli(*command.split())
    assert pd.read_csv(io.StringIO(outcome.stdout))["x"].iloc[-1] == pytest.approx(10, rel=1e-3)
    assert "--inputs" in run_cli("simulate", "new", "--where", "plan=high").stderr


def test_glob_patterns_are_expanded_only_for_data_arguments(run_cli, working_directory, monkeypatch):
    main_options = {}
    with monkeypatch.context() as patch:
        patch.setattr(click.Group, "main", lambda self, **options: main_options.update(options))
        cli.main()
    assert main_options == {"windows_expand_args": False}
    (working_directory / "table2.csv").write_text(TABLE)
    assert "2 runs" in run_cli("fit", "table*.csv", "model.toml", "--out", "new").stdout
