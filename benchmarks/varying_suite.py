"""Accuracy, coverage and speed of `fit` on known equations with time-varying parameters. Needs ../shared.

python -m benchmarks.varying_suite accuracy|coverage|process|casadi|deepxde [--untuned] [--only NAME...]

Times are CPU seconds on one thread. Errors are relative L2 over the whole span, the largest among a case's parameters.
"""

import argparse
import os
import resource
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import numpy as np
import tomlkit

import pinn
from benchmarks.varying_cases import SUITE_FILE, build_model, list_varying_parameters, load_cases, varying
from discover.curves.parameters import distil_curves
from dynamics.expressions import TIME, compile_array_function, format_formula


class FitMetrics(NamedTuple):
    constant_error: float
    curve_error: float
    formula_error: float
    seconds: float  # of `pinn.fit`, without the formula search
    is_true_form_selected: bool  # for every varying parameter
    is_true_form_listed: bool  # selected, or among the alternatives
    has_failed: bool


def run_timed(function, *arguments):
    start_time = time.process_time()
    return function(*arguments), time.process_time() - start_time


def compute_curve_error(case, fit):
    return max(varying.curve_error(case, name, fit.curves[name].band.value) for name in case.varying)


def evaluate_fit(case, noise, seed):
    fit, seconds = run_timed(pinn.fit, varying.table(case, noise, seed), build_model(case))
    distilled = distil_curves(fit, search="builtin")
    constant_errors, curve_errors, formula_errors = [0.0], [0.0], [0.0]
    is_selected = is_listed = True
    for name in case.truth:
        if name not in list_varying_parameters(case):
            value = distilled.constants[name].value if name in distilled.constants else fit.curves[name].band.value
            constant_errors.append(varying.curve_error(case, name, value))
            continue
        curve_errors.append(varying.curve_error(case, name, fit.curves[name].band.value))
        law = distilled.laws[name]
        is_function_of_time = law.formula is not None and law.formula.free_symbols <= {TIME}
        values = compile_array_function([TIME], [law.formula])(case.times)[0] if is_function_of_time else np.inf
        formula_errors.append(varying.curve_error(case, name, values))
        matches = [
            varying.true_form(case, name, None if formula is None else format_formula(formula))
            for formula in (law.formula, *law.rivals)
        ]
        is_selected = is_selected and matches[0]
        is_listed = is_listed and any(matches)
    errors = max(constant_errors), max(curve_errors), max(formula_errors)
    return FitMetrics(*errors, seconds, is_selected, is_listed, fit.status != "converged")


def measure_accuracy(case):
    for noise, seed_count in ((0.0, 1), (0.01, 5)):
        metrics = np.array([evaluate_fit(case, noise, seed) for seed in range(seed_count)])
        constant_error, curve_error, formula_error, seconds = np.median(metrics[:, :4], axis=0)
        selected_count, listed_count, failure_count = metrics[:, 4:].sum(axis=0).astype(int)
        yield (
            f"noise {noise:4}  constants {constant_error:.1e}  network {curve_error:.1e}  formula {formula_error:.1e}  "
            f"true form {selected_count}/{seed_count}, or listed {listed_count}/{seed_count}  "
            f"failed {failure_count}  pinn.fit {seconds:.2f} s"
        )


def measure_coverage(case, seed_count=40):
    for noise in (0.01, 0.05):
        fits = [pinn.fit(varying.table(case, noise, seed), build_model(case)) for seed in range(seed_count)]
        fields = [f"noise {noise}  failed {sum(fit.status != 'converged' for fit in fits)}"]
        for name in case.varying:
            truth, curves = case.true_curve(name, case.times), [fit.curves[name] for fit in fits]
            coverage = np.mean([(curve.band.low <= truth) & (truth <= curve.band.high) for curve in curves])
            varying_fraction = np.mean([curve.verdict == "varying" for curve in curves])
            error = np.median([varying.curve_error(case, name, curve.band.value) for curve in curves])
            kind = "varies" if name in list_varying_parameters(case) else "constant"
            fields.append(
                f"{name} ({kind}): covered {coverage:.1%}, called varying {varying_fraction:.0%}, error {error:.1e}"
            )
        yield "  ".join(fields)


def measure_command(case):
    command = [sys.executable, "-m", "pipelines", "fit", "data.csv", "model.toml", "--search=builtin", "--out=out"]
    for noise in (0.0, 0.01):
        with tempfile.TemporaryDirectory() as directory:
            varying.table(case, noise).to_csv(Path(directory, "data.csv"), index=False)
            Path(directory, "model.toml").write_text(tomlkit.dumps(build_model(case)))
            start_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            subprocess.run(command, cwd=directory, check=True, capture_output=True)
        seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_seconds
        yield f"noise {noise:4}  ratelaw fit {seconds:.1f} s"


def _load_peer_fit(script_name):
    sys.argv = [script_name, "0", str(SUITE_FILE)]  # no case is named, so the script only defines its `fit`
    return runpy.run_path(str(SUITE_FILE.parent / "peers" / script_name))["fit"]


def _compare_with_peer(case, noise, peer_name, peer_error, peer_seconds):
    timed_fits = [run_timed(pinn.fit, varying.table(case, noise), build_model(case)) for _ in range(3)]
    fits, durations = zip(*timed_fits, strict=True)
    error, seconds = compute_curve_error(case, fits[0]), np.median(durations)
    return (
        f"noise {noise:4}  {peer_name} {peer_error:.1e} in {peer_seconds:.2f} s  "
        f"ratelaw {error:.1e} in {seconds:.2f} s  "
        f"{peer_error / error:.2g} times as accurate, {peer_seconds / seconds:.3g} times as fast"
    )


def compare_with_casadi(case):
    """CasADi's error is the lowest over up to six knot counts, and its time is that of the whole sweep."""
    fit = _load_peer_fit("run_casadi.py")
    interval_counts = [count for count in (1, 2, 4, 8, 16, 32) if count + 3 < case.points]
    for noise in (0.0, 0.01):
        data, errors = varying.table(case, noise), [np.inf]
        start_time = time.process_time()
        for interval_count in interval_counts:
            try:
                errors.append(max(fit(case, data, interval_count).values()))
            except RuntimeError:
                continue
        yield _compare_with_peer(case, noise, "CasADi", min(errors), time.process_time() - start_time)


def compare_with_deepxde(case):
    errors, seconds = run_timed(_load_peer_fit("run_deepxde.py"), case, 0.0)
    yield _compare_with_peer(case, 0.0, "DeepXDE", max(errors.values()), seconds)


def main():
    benchmarks = {
        "accuracy": measure_accuracy,
        "coverage": measure_coverage,
        "process": measure_command,
        "casadi": compare_with_casadi,
        "deepxde": compare_with_deepxde,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--untuned", action="store_true", help="use the cases of varying_untuned.json")
    parser.add_argument("--only", nargs="+", default=[""], help="substrings of the cases' names")
    options = parser.parse_args()
    cases = [case for case in load_cases(options.untuned) if any(substring in case.name for substring in options.only)]
    pinn.fit(varying.table(cases[0], 0.01), build_model(cases[0]))  # loads the libraries before timing
    for case in cases:
        for line in benchmarks[options.benchmark](case):
            print(f"{case.name:25}{line}", flush=True)


if __name__ == "__main__":
    main()
