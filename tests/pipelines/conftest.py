from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import pinn
import pipelines
from discover.curves.parameters import CurveLaws
from pipelines.cli import main
from pipelines.cli.examples import DATA_DIRECTORY
from pipelines.jobs.job import Job


@pytest.fixture(scope="session")
def run_cli():
    return lambda *arguments: CliRunner().invoke(main, [str(argument) for argument in arguments])


@pytest.fixture(scope="session")
def run_job(run_cli, tmp_path_factory):
    """Return a function that runs a job, asserts exit code 0, and returns its output directory and stdout."""

    def run_command(*arguments):
        output_directory = tmp_path_factory.mktemp("job") / "out"
        outcome = run_cli(*arguments, "--out", output_directory)
        assert outcome.exit_code == 0, outcome.output
        return output_directory, outcome.stdout

    return run_command


@pytest.fixture(scope="session")
def fit_output(run_job):
    table, model, truth = (DATA_DIRECTORY / f"chain-sine{suffix}" for suffix in (".csv", ".toml", "-truth.toml"))
    return run_job("fit", table, model, "--truth", truth)


@pytest.fixture(scope="session")
def discover_output(run_job, tmp_path_factory):
    """Two dated runs of logistic growth, with names that are markup in HTML, a spreadsheet or a terminal."""
    directory = tmp_path_factory.mktemp("markup-names")
    days = np.arange(25)
    noise = np.random.default_rng(0).normal(0, 0.005, (2, len(days)))
    name = "=<img src=x onerror=alert(1)> $\\frac$ [/b]"
    runs = [
        pd.DataFrame(
            {"run": run, "date": pd.date_range("2024-03-01", periods=len(days)), "private": 7, name: population}
        )
        for run, population in zip(
            ["@a", "<b>"], 2 / (1 + np.array([[19], [3]]) * np.exp(-0.3 * days)) + noise, strict=True
        )
    ]
    pd.concat(runs).to_csv(directory / "growth.csv", index=False)
    (directory / "truth.toml").write_text(f"[equations]\n'{name}' = '0.3*`{name}`*(1 - `{name}`/2)'", encoding="utf-8")
    return *run_job("discover", directory / "growth.csv", "--state", name, "--truth", directory / "truth.toml"), name


@pytest.fixture(scope="session")
def distil_output(run_job):
    return run_job("distil", DATA_DIRECTORY / "dose-response.csv", "--target", "Response")


def compute_infusion_amount(times, rate, dose, start=0.0, elimination=0.4):
    """Return the exact solution of A' = rate - 0.4 A, with the infusion from t = 2 to 5 and a bolus at t = 6."""
    infusion_response = np.exp(-elimination * np.maximum(times - 5, 0)) - np.exp(
        -elimination * np.maximum(times - 2, 0)
    )
    bolus_response = np.where(times > 6, dose * np.exp(-elimination * (times - 6)), 0)
    return start * np.exp(-elimination * times) + rate / elimination * infusion_response + bolus_response


@pytest.fixture(scope="session")
def infusion_case():
    """A fit to exact data from two runs, with an input, a dose, an initial value from a column and reserved names."""
    times = np.arange(0, 8.1, 0.5)
    runs = [
        pd.DataFrame({"run": run, "t": times, "Pump (mL/min)": rate * ((times >= 2) & (times < 5)), "Dose": dose})
        .assign(conc=compute_infusion_amount(times, rate, dose, dose / 2) / 4)
        for run, rate, dose in (("a", 1.0, 3.0), ("b", 2.0, 1.0))
    ]  # fmt: skip
    model = {
        "equations": {"np": "rate - λ*np"},
        "parameters": {"λ": {}, "half": 2, "V": "2*half"},
        "initial": {"np": "Dose/2"},
        "observe": {"np/V": "conc"},
        "inputs": {"rate": {"column": "Pump (mL/min)"}, "Dose": {"column": "Dose"}},
        "doses": [{"state": "np", "at": [6], "amount": "Dose"}],
    }
    data = pd.concat(runs)
    return SimpleNamespace(
        result=pipelines.calibrate(data, model), truth=compute_infusion_amount, data=data, model=model
    )


@pytest.fixture(scope="session")
def free_curve_fit():
    """A result whose curve has no formula, and the `pinn.Fit` that it was built from."""
    fit = pinn.fit(DATA_DIRECTORY / "chain-sine.csv", DATA_DIRECTORY / "chain-sine.toml")
    job = Job("builtin", seed=0, budget=None)
    return job.build_result(CurveLaws({}, None, fit.constants).to_record(fit), {}), fit
