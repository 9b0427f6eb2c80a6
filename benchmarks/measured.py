"""`ratelaw fit` on measured tables with slightly misspecified models, compared with reference fits. Needs ../shared.

python benchmarks/measured.py [NAME...]

Each case runs in a new process with default settings, and again with the reference's noise model if that differs.
"""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from measured_cases import FIT_CASES

import ratelaw

# The cases to run, and the reference's figures to compare with.
REFERENCE_SUMMARIES = {
    "ball": "RMSE 0.152",
    "antibiotic": "mu 0.337, K 0.404",
    "wall": "RMSE 1.73",
    "heaters": "RMSE 1.20",
    "friction": "2.90, 2.11, 1.67, -0.26",
    "theophylline": "squares 274",
    "remifentanil": "squares of logs 201.03",
    "stat5": "k1 0.973, k2 0.0759, k4 1.68",
    "italy": "80% of days in the band",
}
SHARED_NOISE = '[noise]\nall = "shared"\n'
STAT5_NOISE = """[noise]
"st*(S + pS + 2*D)" = { sd = "sd_tSTAT5" }
"sp*(pS + 2*D)" = { sd = "sd_pSTAT5" }
"""


def format_options(options):
    """Convert keyword arguments of `ratelaw.fit` to command-line arguments."""
    arguments = []
    for name, value in options.items():
        if isinstance(value, dict):
            arguments += [f"--{name}={column}={cell}" for column, cell in value.items()]
        else:
            arguments.append(f"--{name}={value}")
    return arguments


def run_fit(case, model_text):
    """Fit in a new process, and yield lines that describe the outcome."""
    with tempfile.TemporaryDirectory() as directory:
        model_path, output_directory = Path(directory, "model.toml"), Path(directory, "out")
        model_path.write_text(model_text)
        command = [sys.executable, "-m", "pipelines", "fit", case.table_path, model_path, *format_options(case.options)]
        command += ["--out", output_directory, "--search", "builtin", "--budget", "100"]
        start_time = time.perf_counter()
        process = subprocess.run(command, capture_output=True, text=True)
        yield f"exit {process.returncode} in {time.perf_counter() - start_time:.0f} s {process.stderr.strip()[:300]}"
        if output_directory.exists():
            yield from describe_result(ratelaw.load(output_directory))


def format_interval(interval):
    return " ".join("-" if limit is None else f"{limit:.3g}" for limit in interval)


def describe_result(result):
    data = np.concatenate([series.data for series in result.measurements.values()])
    predicted = np.concatenate([series.predicted for series in result.measurements.values()])
    with np.errstate(all="ignore"):
        squared_errors, squared_log_errors = (predicted - data) ** 2, np.log(predicted / data) ** 2
    yield (
        f"{result.status}, {result.adequacy}, RMSE {np.nanmean(squared_errors) ** 0.5:.4g}, "
        f"squares {np.nansum(squared_errors):.5g}, of logs {np.nansum(squared_log_errors):.5g}, "
        f"starts {[minimum.starts for minimum in result.minima]}"
    )
    yield ", ".join(
        f"{name} {parameter.value:.4g} [{format_interval(parameter.interval)}]"
        for name, parameter in result.parameters.items()
        if parameter.interval
    )
    if not result.holdout:
        return
    run, times = result.holdout.runs[0], result.holdout.times
    for name, held_out in result.holdout.measurements.items():
        low = np.interp(times, run.times, run.predicted[name].low)
        high = np.interp(times, run.times, run.predicted[name].high)
        yield f"{np.sum((low <= held_out.data) & (held_out.data <= high))} of {len(times)} held-out rows in the band"


def main():
    for name in sys.argv[1:] or REFERENCE_SUMMARIES:
        case, reference = FIT_CASES[name], REFERENCE_SUMMARIES[name]
        default_text = case.model_source.read_text()
        model_texts = {"default": default_text}
        if not re.search(r"^\[noise\]", default_text, re.MULTILINE):
            model_texts["reference's noise"] = f"{default_text}\n{STAT5_NOISE if name == 'stat5' else SHARED_NOISE}"
        for label, model_text in model_texts.items():
            print(f"{name}, {label} ({reference}):", *run_fit(case, model_text), sep="\n    ", flush=True)


if __name__ == "__main__":
    main()
