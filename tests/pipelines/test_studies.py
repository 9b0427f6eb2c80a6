import json
import re
import runpy
import socket
import sys
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from discover.network import learn
from dynamics.errors import InputError
from pipelines.cli import main
from pipelines.studies import biomass, chain_reaction, glycolysis, italy_data, multistep_schemes, training_methods
from pipelines.studies.command import Options
from pipelines.studies.report import Report, Section, save_report
from pipelines.studies.simulated import Simulated

PAPERS_DIRECTORY = Path(__file__).parents[3] / "shared" / "papers"


def run_study_command(*arguments):
    return CliRunner().invoke(main, ["study", *map(str, arguments)])


def load_study_json(output_directory):
    return json.loads((output_directory / "study.json").read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def counts():
    """A simulated epidemic in the Civil Protection's layout. β falls below γ = 0.05 on day 45.3, which is 9 April."""
    trajectory = Simulated(
        {"I": "beta*(1 - (I + R)/59.44e6)*I - 0.05*I", "R": "0.05*I"},
        {"beta": "0.02 + 0.25/(1 + exp((t - 30)/7.68))"},
        {"I": 2000.0, "R": 100.0},
        np.arange(0.0, 90, 2),
    ).simulate()
    columns = {
        "totale_positivi": trajectory["I"].round(),
        "dimessi_guariti": trajectory["R"].round() - 7,
        "deceduti": 7,
    }
    return pd.DataFrame({"data": pd.Timestamp("2020-02-24T18:00") + pd.to_timedelta(trajectory["t"], "D"), **columns})


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(italy_data, "user_cache_path", lambda _: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def served_file(tmp_path, cache_directory, monkeypatch):
    """The path of the file that a loopback server returns instead of the official table."""
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setattr(italy_data, "DOWNLOAD_URL", f"http://127.0.0.1:{server.server_port}/counts.csv")
        yield tmp_path / "counts.csv"
        server.shutdown()


@pytest.mark.skipif(not PAPERS_DIRECTORY.is_dir(), reason="needs the papers")
@pytest.mark.parametrize(("script", "table"), [(chain_reaction, "Table 1."), (biomass, "Table 10.")])
def test_simulated_data_match_published_tables(script, table):
    text = next(PAPERS_DIRECTORY.glob("000*.txt")).read_text(encoding="utf-8").partition(f"\n{table} Observed")[2]
    printed = np.array([line.split() for line in re.findall(r"^\d\.\d\t.*", text, re.M)[:11]], float)
    assert script.SYSTEM.simulate().round(6).to_numpy() == pytest.approx(printed, abs=1e-12)


@pytest.mark.slow
def test_chain_reaction_script_runs_with_epoch_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(main, "commands", dict(main.commands))
    monkeypatch.setattr(sys, "argv", ["", "--out", str(tmp_path), "--recipe", "paper", "--epochs", "20"])
    with pytest.raises(SystemExit, match="^0$"):
        runpy.run_path(chain_reaction.__file__, run_name="__main__")
    tables = load_study_json(tmp_path)["tables"]
    default_rows = [row for row in tables["Parameters"] if row["Method"].startswith("Default")]
    assert len(default_rows) == 2
    assert all(row["k1"] < 8.6e-6 and row["k2"] < 4.95e-6 for row in default_rows)
    assert [row["Steps"] for row in tables["Cost of training"][1:3]] == [20, 20]
    assert {row["Layers"] for row in tables["Shallow and deep networks"]} == {1, 2, 3}
    assert all(row["Supported?"].startswith("no") and row["Swing"] < 1e-3 for row in tables["The suggested forms"])
    assert all(row["Formula's error"] < 1e-4 for row in tables["Data that really vary"])


def test_italy_download_is_cached_and_credited(served_file, counts, tmp_path):
    counts.to_csv(served_file, index=False)
    outcome = run_study_command("sir-italy", "--out", tmp_path / "out")
    assert re.search(r"below 1 on (08|10) April", outcome.output), outcome.output
    assert "Protezione Civile" in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    served_file.unlink()
    assert len(italy_data.load_counts(None)[0].times) == len(counts)


def test_invalid_download_is_not_cached(served_file, cache_directory):
    served_file.write_text("<html>Please log in</html>")
    with pytest.raises(InputError, match="--data"):
        italy_data.load_counts(None)
    assert not list(cache_directory.iterdir())


def test_connection_error_suggests_data_option(cache_directory, tmp_path, monkeypatch):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        monkeypatch.setattr(italy_data, "DOWNLOAD_URL", f"http://127.0.0.1:{closed_port.getsockname()[1]}/")
        outcome = run_study_command("sir-italy", "--out", tmp_path / "out")
    assert outcome.exit_code == 2
    assert f"--data {italy_data.FILE_NAME}" in outcome.output


def test_load_counts_truncates_at_end_date_and_rejects_unknown_columns(tmp_path):
    dates, file = pd.date_range("2020-11-20", "2021-01-10"), tmp_path / "counts.csv"
    pd.DataFrame({"Date": dates, "Confirmed": dates.day * 9, "Recovered": 2, "Deaths": 1}).to_csv(file, index=False)
    table, source = italy_data.load_counts(str(file))
    assert (len(table.times), source.credit) == (22, "Johns Hopkins University CSSE")
    pd.DataFrame({"Date": dates, "cases": 3}).to_csv(file, index=False)
    with pytest.raises(InputError, match="totale_positivi"):
        italy_data.load_counts(str(file))


def test_glycolysis_study_recovers_subsystem(monkeypatch):
    subsystem = Simulated({"S4": "-S4", "S7": "1.3*S4 - 3.1*S7"}, {}, {"S4": 1.0, "S7": 0.8}, np.linspace(0, 4, 80))
    monkeypatch.setattr(glycolysis, "SYSTEM", subsystem)
    monkeypatch.setattr(glycolysis, "PUBLISHED", {"S7": glycolysis.PUBLISHED["S7"]})
    formulas, _, networks = glycolysis.run(Options(recipe="paper", epochs=5, search="builtin")).sections
    assert [(row[3] < 1e-3, row[4]) for row in formulas.rows] == [(True, "builtin")] * 2
    assert networks.rows[0][1] != networks.rows[1][1]
    assert networks.rows[0][1] < 1e-2 and networks.rows[1][1] < 1e-2


@pytest.mark.parametrize("seed", range(3))
def test_multistep_recipe_initialization_approximates_glycolysis(seed):
    assert learn(glycolysis.SYSTEM.simulate(), recipe=replace(glycolysis.RECIPE, epochs=1), seed=seed).error < 0.15


@pytest.mark.slow
def test_trapezoid_rule_has_convergence_order_two(monkeypatch):
    monkeypatch.setattr(multistep_schemes, "FAMILIES", {"adams-moulton": "Adams-Moulton"})
    monkeypatch.setattr(multistep_schemes, "STEP_COUNTS", (1,))
    trapezoid, default = multistep_schemes.run(Options()).sections[0].rows
    assert trapezoid[-1] == pytest.approx(2, abs=0.2)
    assert default[1] < 0.1 * trapezoid[1]


def test_training_methods_study_compares_all_methods(monkeypatch):
    short_system = replace(training_methods.SYSTEMS["Long oscillation"], times=np.linspace(0, 3, 15))
    monkeypatch.setattr(training_methods, "SYSTEMS", {"Short": short_system})
    default, *recipe_rows = training_methods.run(Options(epochs=4)).sections[0].rows
    assert len(recipe_rows) == 10
    assert default[1] < 1e-6 < min(row[1] for row in recipe_rows)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bruselator"], "Did you mean 'brusselator'"),
        (["biomass"], "--out DIR"),
        (["biomass", "--data", "mine.csv"], "makes its own data"),
        (["biomass", "--epochs", "5"], "--recipe paper"),
        (["multistep-schemes", "--recipe", "paper"], "no published recipe"),
    ],
)
def test_invalid_options_exit_with_message(arguments, message):
    outcome = run_study_command(*arguments)
    assert outcome.exit_code == 2
    assert message in outcome.output


def test_save_report_escapes_html_and_overwrites_only_studies(tmp_path):
    report = Report("<b>", "", [Section("Table", "", ["a", "b"], [["<i>", np.float64("nan")]], findings=["<script>"])])
    for _ in range(2):
        save_report(report, tmp_path, {"study": "mine"}, {})
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert not re.search("<(b|i|script)>", page)
    assert load_study_json(tmp_path)["tables"] == {"Table": [{"a": "<i>", "b": None}]}
    (tmp_path / "study.json").unlink()
    assert "would be replaced" in run_study_command("biomass", "--out", tmp_path).output
    assert (tmp_path / "report.html").read_text(encoding="utf-8") == page
