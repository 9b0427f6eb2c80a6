"""Delay, fractional, stochastic and partial differential equations: accuracy, discovery and CPU time.

python benchmarks/forms.py fit [--untuned] [--seeds 10] [CASE...]
python benchmarks/forms.py discover [--untuned] [--noise 0.4] [CASE...]
python benchmarks/forms.py shock        # the table that forms_rivals.py gives DeepXDE
python benchmarks/forms.py scratch      # needs ../shared/real
python benchmarks/forms.py command      # each case in a new process
python benchmarks/forms.py scaling
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import forms_cases
import numpy as np
import pandas as pd
import sympy as sp
import tomlkit
from measured_cases import FIT_CASES
from scipy.special import erfcx

import ratelaw
from dynamics.expressions import parse_formula
from dynamics.models.forms import DX

SCRATCH_TABLE = FIT_CASES["scratch-assay"].table_path
SCRATCH_MODEL = FIT_CASES["scratch-assay"].model | {"noise": {"all": "shared"}}
SHOCK_MODEL = forms_cases.DEVELOPMENT["burgers-shock"].model | {"initial": {"t": 0, "u": "-sin(pi*x)"}}
DISCOVERY_CASE_NAMES = ("burgers", "fisher-kpp", "advection-diffusion")
WARM_UP_CASE_NAMES = ("hutchinson", "advection-diffusion")


def run_timed(job, *arguments, **options):
    """Return the job's result, or None if it raises FitError, and its CPU seconds."""
    start_time = time.process_time()
    try:
        result = job(*arguments, **options)
    except ratelaw.FitError:
        result = None
    return result, time.process_time() - start_time


def format_seconds(seconds):
    return f"{np.median(seconds):.1f} s, at most {max(seconds):.1f}"


def print_accuracy(case_name, truth, outcomes):
    """`truth` maps constants to their values, and `outcomes` holds a value of `run_timed` for each seed."""
    estimates = [[result.parameters[name] for name in truth] for result, _ in outcomes if result]
    true_values = np.array(list(truth.values()))
    values = np.array([[estimate.value for estimate in row] for row in estimates])
    max_errors = np.abs(values / true_values - 1).max(axis=1)
    intervals = np.array([[estimate.interval for estimate in row] for row in estimates], float)
    covered_counts = ((intervals[..., 0] < true_values) & (true_values < intervals[..., 1])).sum(axis=0)
    print(
        f"{case_name}: {len(estimates)} of {len(outcomes)} fitted; "
        f"worst constant {np.median(max_errors):.2%} (median), {max_errors.max():.2%} (maximum); "
        f"covered {dict(zip(truth, covered_counts.tolist(), strict=True))}; "
        f"{format_seconds([seconds for _, seconds in outcomes])}",
        flush=True,
    )


def run_fits(cases, options):
    for name, case in cases.items():
        if case.truth:
            tables = (case.sample_table(seed, options.noise) for seed in range(options.seeds))
            print_accuracy(name, case.truth, [run_timed(ratelaw.fit, table, case.model) for table in tables])


def extract_terms(formula):
    """Return the set of additive terms, without their coefficients."""
    return {term.as_coeff_Mul()[1] for term in sp.Add.make_args(formula)}


def describe_discovery(result, true_terms):
    if not result:
        return "WRONG failed"
    is_exact = {state: extract_terms(formula) for state, formula in result.equations.items()} == true_terms
    marks = "/".join(evidence.mark for evidence in result.evidence.values())
    return f"{'exact' if is_exact else 'WRONG'} {marks}"


def run_discoveries(cases, options):
    for name, case in cases.items():
        if not case.terms:
            continue
        true_terms = {
            state: extract_terms(parse_formula(text, list(case.terms), functions={"dx": DX}))
            for state, text in case.terms.items()
        }
        tables = (case.sample_table(seed, options.noise) for seed in range(options.seeds))
        results, seconds = zip(*(run_timed(ratelaw.discover, table, space="x") for table in tables), strict=True)
        counts = Counter(describe_discovery(result, true_terms) for result in results)
        print(f"{name}, noise {options.noise:.0%}: {dict(counts)}; {format_seconds(seconds)}", flush=True)


def fit_shock(_, options):
    tables = (forms_cases.sample_shock_points(seed) for seed in range(options.seeds))
    outcomes = [run_timed(ratelaw.fit, table, SHOCK_MODEL) for table in tables]
    print("seed 0:", {name: parameter.value for name, parameter in outcomes[0][0].parameters.items()})
    print_accuracy("scattered shock", forms_cases.DEVELOPMENT["burgers-shock"].truth, outcomes)


def fit_scratch_assay(*_):
    print(*run_timed(ratelaw.fit, SCRATCH_TABLE, SCRATCH_MODEL), sep="\n")


def measure_command(command, table, model):
    """Return the CPU seconds of `ratelaw fit` or `ratelaw discover`. `table` is a DataFrame or a path."""
    with tempfile.TemporaryDirectory() as directory:
        table_path, model_path = table, Path(directory, "model.toml")
        model_path.write_text(tomlkit.dumps(model))
        if isinstance(table, pd.DataFrame):
            table_path = Path(directory, "data.csv")
            table.to_csv(table_path, index=False)
        model_arguments = [model_path] if command == "fit" else ["--space", "x"]
        arguments = [command, table_path, *model_arguments, "--out", Path(directory, "out")]
        start_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run([sys.executable, "-m", "pipelines", *arguments], check=True, capture_output=True)
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_seconds


def measure_commands(cases, _):
    problems = {name: (case.sample_table(0), case.model) for name, case in cases.items()}
    problems["scattered shock"] = (forms_cases.sample_shock_points(), SHOCK_MODEL)
    if SCRATCH_TABLE.exists():
        problems["scratch assay"] = (SCRATCH_TABLE, SCRATCH_MODEL)
    jobs = [("fit", name) for name in problems]
    jobs += [("discover", name) for name in problems if name in DISCOVERY_CASE_NAMES]
    for command, name in jobs:
        print(f"{command} {name}: {measure_command(command, *problems[name]):.1f} s", flush=True)


def measure_scaling(*_):
    def simulate_relaxation(factor):
        times = np.linspace(0, 20, 2000 * factor)
        return pd.DataFrame({"t": times, "y": 2 * erfcx(0.8 * np.sqrt(times))})

    def simulate_ornstein_uhlenbeck(factor):
        return forms_cases.simulate_ornstein_uhlenbeck(np.random.default_rng(0), 4000 * factor)

    def simulate_runs(run_count):
        return pd.concat(forms_cases.simulate_burgers(21, 64).assign(run=run) for run in range(run_count))

    # The case, the dimension that is scaled, and a function from the scale factor to the noise-free table.
    experiments = [
        ("mackey-glass", "rows", lambda factor: forms_cases.simulate_mackey_glass(1000 * factor)),
        ("relaxation", "rows", simulate_relaxation),
        ("ornstein-uhlenbeck", "rows", simulate_ornstein_uhlenbeck),
        ("burgers", "positions", lambda factor: forms_cases.simulate_burgers(21, 100 * factor)),
        ("burgers", "times", lambda factor: forms_cases.simulate_burgers(21 * factor, 100)),
        ("burgers", "runs", simulate_runs),
    ]
    for name, dimension, simulate in experiments:
        model = forms_cases.DEVELOPMENT[name].model
        tables = [forms_cases.Case(partial(simulate, factor), model, {}).sample_table(0) for factor in (1, 10)]
        jobs = {"fit": partial(ratelaw.fit, model=model)}
        if dimension == "positions":
            jobs["discover"] = partial(ratelaw.discover, space="x")
        for command, job in jobs.items():
            small_seconds, large_seconds = (run_timed(job, table)[1] for table in tables)
            print(
                f"{command} {name}, {len(tables[0]):,} rows: {small_seconds:.1f} s; "
                f"ten times the {dimension}: {large_seconds:.1f} s",
                flush=True,
            )


def main():
    benchmarks = {
        "fit": run_fits,
        "discover": run_discoveries,
        "shock": fit_shock,
        "scratch": fit_scratch_assay,
        "command": measure_commands,
        "scaling": measure_scaling,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--untuned", action="store_true")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--noise", type=float, default=0.01)
    options = parser.parse_intermixed_args()
    if options.benchmark != "command":
        for name in WARM_UP_CASE_NAMES:  # to load the compiled kernels
            case = forms_cases.DEVELOPMENT[name]
            ratelaw.fit(case.sample_table(0).head(500), case.model)
    cases = forms_cases.UNTUNED if options.untuned else forms_cases.DEVELOPMENT
    benchmarks[options.benchmark]({name: cases[name] for name in options.names or cases}, options)


if __name__ == "__main__":
    main()
