"""Population fits: two measured studies against their references, interval coverage, and a thousand subjects.

python benchmarks/populations.py --log FILE [measured] [coverage] [thousand]

The measured studies need ../shared. They and the large study run in new processes, and are timed in CPU seconds.
Each fit appends a line to the log, and fits that are already in the log are skipped.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import tomlkit

import ratelaw


class MeasuredStudy(NamedTuple):
    """A model, and the results of its reference fit."""

    model: dict
    typical_values: dict
    random_effect_sds: dict
    log_likelihood: float


REAL_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "real"
RANDOM_EFFECT = {"min": 0, "per_run": "random"}
MEASURED_STUDIES = {
    "theophylline": MeasuredStudy(
        model={
            "equations": {"G": "-ka*G", "A": "ka*G - ke*A"},
            "parameters": {"ka": RANDOM_EFFECT, "CL": RANDOM_EFFECT, "ke": {"min": 0}},
            "inputs": {"Dose": "Dose"},
            "initial": {"t": 0, "G": "Dose", "A": 0},
            "observe": {"A*ke/CL": "conc"},
        },
        typical_values={"ka": 1.62, "ke": 0.0855, "CL": 0.0397},
        random_effect_sds={"ka": 0.659, "CL": 0.168},
        log_likelihood=-177.74,
    ),
    "phenobarbital": MeasuredStudy(
        model={
            "equations": {"A": "-CL/V*A"},
            "parameters": {"CL": RANDOM_EFFECT, "V": RANDOM_EFFECT},
            "inputs": {"Wt": "Wt"},
            "initial": {"A": 0},
            "observe": {"A/(V*Wt)": "conc"},
            "doses": [{"state": "A", "column": "dose"}],
        },
        typical_values={"CL": 0.00458, "V": 1.005},
        random_effect_sds={"CL": 0.213, "V": 0.184},
        log_likelihood=-438.57,
    ),
}
TYPICAL_VALUES = {"ka": 1.2, "CL": 3.0, "V": 35.0}
RANDOM_EFFECT_SDS = {"ka": 0.4, "CL": 0.3, "V": 0.2}
ORAL_MODEL = {
    "equations": {"G": "-ka*G", "A": "ka*G - CL*(WT/70)^0.75/V*A"},
    "parameters": dict.fromkeys(TYPICAL_VALUES, RANDOM_EFFECT),
    "inputs": {"WT": "WT"},
    "initial": {"G": 0, "A": 0},
    "observe": {"A/V": "DV"},
    "doses": [{"state": "G", "column": "AMT"}],
}
SEED_COUNT = 40


def simulate_study(subject_count, seed):
    """Return a table in NONMEM's layout: three oral doses and eight samples per subject, with 12% noise."""
    rng, rows, dose_times = np.random.default_rng(seed), [], np.array([0.0, 12, 24])
    for subject in range(1, subject_count + 1):
        ka, clearance, volume = (
            value * rng.lognormal(0, RANDOM_EFFECT_SDS[name]) for name, value in TYPICAL_VALUES.items()
        )
        weight = round(70 * rng.lognormal(0, 0.15))
        ke = clearance * (weight / 70) ** 0.75 / volume
        times = (np.array([0.5, 1, 2, 4, 8, 11, 26, 40]) * rng.uniform(0.95, 1.05, 8)).round(2)
        elapsed = (times[:, None] - dose_times).clip(min=0)
        exact = 200 / volume * ka / (ka - ke) * (np.exp(-ke * elapsed) - np.exp(-ka * elapsed)).sum(axis=1)
        measured = exact * rng.normal(1, 0.12, 8)
        records = [(t, 200, 1, ".") for t in dose_times]
        records += [(t, ".", 0, f"{value:.4g}") for t, value in zip(times, measured, strict=True)]
        rows += [(subject, *record, weight) for record in sorted(records, key=lambda record: record[0])]
    return pd.DataFrame(rows, columns=["ID", "TIME", "AMT", "EVID", "DV", "WT"])


def summarize_fit(result, seconds):
    """`constants` holds each population parameter's value, lower limit, upper limit and random-effect sd."""
    constants = {
        name: [parameter.value, *parameter.interval, parameter.spread]
        for name, parameter in result.parameters.items()
        if "[" not in name
    }
    return {"cpu_s": seconds, "log_likelihood": result.log_likelihood, "status": result.status, "constants": constants}


def fit_in_subprocess(table, model):
    """`table` is a DataFrame or a path."""
    with tempfile.TemporaryDirectory() as directory:
        table_path, model_path, output_directory = table, Path(directory, "model.toml"), Path(directory, "out")
        model_path.write_text(tomlkit.dumps(model))
        if isinstance(table, pd.DataFrame):
            table_path = Path(directory, "study.csv")
            table.to_csv(table_path, index=False)
        start_seconds = sum(os.times()[2:4])
        command = [sys.executable, "-m", "pipelines", "fit", table_path, model_path, "--out", output_directory]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return summarize_fit(ratelaw.load(output_directory), sum(os.times()[2:4]) - start_seconds)


def fit_in_process(table, model):
    start_time = time.process_time()
    return summarize_fit(ratelaw.fit(table, model), time.process_time() - start_time)


def print_summary(label, summary, expected_values, expected_sds):
    status, seconds, log_likelihood = summary["status"], summary["cpu_s"], summary["log_likelihood"]
    print(f"{label}: {status} in {seconds:.1f} CPU s, log-likelihood {log_likelihood:.2f}")
    for name, (value, _, _, sd) in summary["constants"].items():
        sd_text = f", random-effect sd {sd:.3f} ({sd / expected_sds[name] - 1:+.1%})" if sd else ""
        print(f"  {name} {value:.4g} ({value / expected_values[name] - 1:+.1%}){sd_text}")


def main(benchmarks, log):
    summaries = dict(map(json.loads, log.read_text().splitlines())) if log.exists() else {}

    def load_or_fit(key, fit, table, model):
        if key not in summaries:
            summaries[key] = fit(table, model)
            with log.open("a") as file:
                print(json.dumps([key, summaries[key]]), file=file)
        return summaries[key]

    if "measured" in benchmarks:
        for name, study in MEASURED_STUDIES.items():
            summary = load_or_fit(name, fit_in_subprocess, REAL_DIRECTORY / f"{name}.csv", study.model)
            print_summary(name, summary, study.typical_values, study.random_effect_sds)
            print(f"  the reference's log-likelihood is {study.log_likelihood}")
    if "coverage" in benchmarks:
        fits = [
            load_or_fit(f"seed {seed}", fit_in_process, simulate_study(40, seed), ORAL_MODEL)
            for seed in range(SEED_COUNT)
        ]
        for name, true_value in TYPICAL_VALUES.items():
            low, high = np.array([fit["constants"][name][1:3] for fit in fits], float).T
            print(f"{name}: covered in {np.sum((low <= true_value) & (true_value <= high))} of {SEED_COUNT} studies")
        print(f"  {np.median([fit['cpu_s'] for fit in fits]):.1f} CPU s a study of 40")
    if "thousand" in benchmarks:
        for subject_count in (250, 1000):
            table = simulate_study(subject_count, seed=SEED_COUNT)
            summary = load_or_fit(str(subject_count), fit_in_subprocess, table, ORAL_MODEL)
            print_summary(f"{subject_count} subjects", summary, TYPICAL_VALUES, RANDOM_EFFECT_SDS)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmarks", nargs="*", default=["measured", "coverage", "thousand"])
    parser.add_argument("--log", type=Path, default=Path("populations.jsonl"))
    main(**vars(parser.parse_args()))
