"""Time every feature through the command line and through Python, with peak memory, and check each answer.

python benchmarks/speed.py [--small] [--only REGEX] [--via command|python] [--keep DIRECTORY]

Each measurement runs in a new process. A command's time includes its start-up and its report. A Python call is timed
alone, after a small call of the same kind has loaded the libraries. CPU seconds include child processes. Peak
memory is that of the largest process. Formulas come from the built-in search.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

BENCHMARK_DIRECTORY = Path(__file__).parent
sys.path.insert(0, str(BENCHMARK_DIRECTORY.parent))


@dataclass
class Case:
    name: str
    job: str
    generator: tuple  # NAME of a function `simulate_NAME` in speed_data.py, followed by its arguments
    small_arguments: tuple | None = None  # the arguments under --small, which skips the case if they are None
    target: str = ""  # the performance target, which is only printed
    measures_result_jobs: bool = False  # also time loading, saving, reporting, simulating and exporting the result
    since: float = 0.0  # the start time of `simulate`; a long chaotic run is forecast from its end


CASES = [
    Case("help", "help", ("chain", 60), (60,), "1 s"),
    Case("input error", "error", ("chain", 60), (60,), "1 s"),
    Case("read 1,000 rows", "read", ("chain", 1000), (1000,)),
    Case("read 1,000,000 rows", "read", ("chain", 1_000_000)),
    Case("fit chain, 60 rows", "fit", ("chain", 60), (60,), "15 s", measures_result_jobs=True),
    Case("fit Lorenz, 1,000 rows", "fit", ("lorenz", 1000, 3), (300, 3), "linear"),
    Case("fit Lorenz, 10,000 rows", "fit", ("lorenz", 10_000, 3), None, "linear"),
    Case("fit Lorenz, 100,000 rows", "fit", ("lorenz", 100_000, 3), None, "120 s, 2 GB", True, 1999.98),
    Case("fit chain, 1,000,000 rows", "fit", ("chain", 1_000_000), (10_000,), "30 s", measures_result_jobs=True),
    Case(
        "fit 20 states, 30 constants, 2 curves", "fit", ("long_chain", 20), (8, 100), "30 s", measures_result_jobs=True
    ),
    Case("fit 50 runs", "fit", ("chain_runs", 50), (5,), "linear"),
    Case("fit 200 runs", "fit", ("chain_runs", 200), None, "60 s", measures_result_jobs=True),
    Case("distil 200 rows", "distil", ("saturation", 200), (200,)),
    Case("distil 100,000 rows", "distil", ("saturation", 100_000)),
    Case("discover Lorenz, 1,000 rows", "discover", ("lorenz", 1000, 0), (500, 0), measures_result_jobs=True),
    Case("discover Lorenz, 100,000 rows", "discover", ("lorenz", 100_000, 0), None, "exact, 120 s", True, 1999.98),
    Case(
        "discover Lorenz-96, 20 states",
        "discover",
        ("lorenz_96", 20),
        (5, 400),
        "exact, 600 s",
        measures_result_jobs=True,
    ),
    Case("discover Lorenz-96, 2 workers", "discover 2", ("lorenz_96", 20), (5, 400)),
    Case("batch of 40 fits, 1 worker", "batch 1", ("chain_runs", 40, 0.5, "well"), (2, 0.5, "well")),
    Case("batch of 40 fits, 2 workers", "batch 2", ("chain_runs", 40, 0.5, "well"), (2, 0.5, "well"), "1.7 times"),
]
CHECKED_JOBS = ("fit", "discover", "discover 2", "distil")
RESULT_JOB_TARGETS = {"load": "", "save": "", "report": "5 s, 5 MB", "simulate": "", "export": ""}
BATCH_COMMAND = "batch fit table.csv model.toml --by well --search builtin --out out --jobs"
COMMANDS = {
    "help": "--help",
    "error": "fit table.csv wrong.toml --out out",
    "fit": "fit table.csv model.toml --search builtin --out out",
    "discover": "discover table.csv --search builtin --out out",
    "discover 2": "discover table.csv --search builtin --out out --jobs 2",
    "distil": "distil table.csv --target y --search builtin --out out",
    "batch 1": f"{BATCH_COMMAND} 1",
    "batch 2": f"{BATCH_COMMAND} 2",
    "simulate": "simulate out --since {since} --until +1 --out forecast.csv",
    "export": "export out --to sbml --out model.xml",
}


def write_case_files(problem_name, *arguments):
    """Write a case's files into the current directory."""
    import numpy as np
    import speed_data

    problem = getattr(speed_data, f"simulate_{problem_name}")(*arguments)
    problem.table.to_csv("table.csv", index=False, float_format="%.9g")
    np.savez("truth.npz", **problem.truth)
    lines = []
    for section, entries in problem.model.items():
        lines += [
            f"[{section}]",
            *(f"{key} = {json.dumps(value).replace(':', ' =')}" for key, value in entries.items()),
        ]
    Path("model.toml").write_text("\n".join(lines))
    Path("wrong.toml").write_text("\n".join([*lines, "[observe]", 'A = "absent"']))


def prepare_python_call(job, since) -> Callable[[], object]:
    """Load the libraries by a small call of the same kind, and return the call to time."""
    import speed_data

    import pipelines
    import ratelaw
    from dynamics.table import read_table
    from pipelines.report import render_report

    if job == "read":
        return partial(read_table, "table.csv")
    if job in RESULT_JOB_TARGETS:
        result = pipelines.load("out")
        calls = {
            "load": partial(pipelines.load, "out"),
            "save": partial(pipelines.save, result, "again"),
            "report": partial(render_report, result),
            "simulate": partial(result.simulate, since=since, until="+1"),
            "export": partial(result.export, "sbml"),
        }
        return calls[job]
    if job.startswith("batch"):
        options = {"model": "model.toml", "by": "well", "search": "builtin", "jobs": int(job[-1])}
        return partial(pipelines.batch, "fit", "table.csv", out="again", **options)
    run, warm_up = partial(getattr(ratelaw, job.split()[0]), search="builtin"), speed_data.simulate_chain(20)
    if job == "fit":
        run(warm_up.table, warm_up.model)
        return partial(run, "table.csv", "model.toml")
    if job == "distil":
        run(warm_up.table[["t", "A"]], "A")
        return partial(run, "table.csv", "y")
    run(warm_up.table[["t", "A"]])
    return partial(run, "table.csv", jobs=2 if job == "discover 2" else 1)


def measure_python_call(job, since):
    call = prepare_python_call(job, since)
    start_wall, start_cpu = time.perf_counter(), sum(os.times()[:4])
    result = call()
    metrics = {"wall": time.perf_counter() - start_wall}
    if not job.endswith("2"):  # workers that are still alive are not counted
        metrics["cpu"] = sum(os.times()[:4]) - start_cpu
    if job in CHECKED_JOBS:
        import pipelines

        metrics["check"] = check_result(result)
        if not Path("out").exists():
            pipelines.save(result, "out")
    if job == "report":
        metrics["check"] = f"{len(result.encode()) / 1e6:.2f} MB"
    print(json.dumps(metrics))


def check_result(result):
    """Return the coverage of the 95% bands and intervals of a fit, or else the number of exact formulas, as text."""
    import numpy as np
    import sympy as sp

    from dynamics.expressions import parse_formula

    truth = dict(np.load("truth.npz"))
    if result.kind != "fit":
        pairs = [
            (result.equations[name], parse_formula(str(text), list(result.symbols))) for name, text in truth.items()
        ]
        return f"{sum(has_same_form(*map(sp.expand, pair)) for pair in pairs)} of {len(pairs)} exact"
    coverages = {"states": [], "curves": [], "constants": []}
    for name, value in truth.items():
        if value.ndim:
            band, kind = result.curves[name], "curves" if name in result.parameters else "states"
            coverages[kind].append(np.mean((band.low <= value) & (value <= band.high)))
        else:
            low, high = result.parameters[name].interval
            coverages["constants"].append((low is None or low <= value) and (high is None or value <= high))
    summary = ", ".join(f"{kind} {np.mean(fractions):.0%}" for kind, fractions in coverages.items() if fractions)
    return f"{result.status}; covered: {summary}"


def has_same_form(actual_formula, expected_formula, tolerance=0.05):
    """Return whether both have the same terms, with constants equal within the relative `tolerance`."""
    import sympy as sp

    def extract_constants(formula):
        """Map each term, with its constants replaced by 1, to those constants."""
        constants = {}
        for term in sp.Add.make_args(formula):
            coefficient, factors = term.as_coeff_Mul()
            inner_constants = sorted(factors.atoms(sp.Float))
            constants[factors.xreplace(dict.fromkeys(inner_constants, sp.S.One))] = [coefficient, *inner_constants]
        return constants

    actual, expected = extract_constants(actual_formula), extract_constants(expected_formula)
    return actual.keys() == expected.keys() and all(
        abs(a / b - 1) < tolerance for term in expected for a, b in zip(actual[term], expected[term], strict=False)
    )


def measure_process(arguments, directory, expected_exit_code=0):
    """Run Python, and return its wall seconds, CPU seconds and peak megabytes, and the last line of its output."""
    with tempfile.TemporaryFile("w+") as output:
        start_time = time.perf_counter()
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(map(str, (BENCHMARK_DIRECTORY.parent, BENCHMARK_DIRECTORY))),
        }
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is compiled
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=directory, env=environment, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
        metrics = {"wall": time.perf_counter() - start_time, "cpu": usage.ru_utime + usage.ru_stime}
        output.seek(0)
        last_line = output.read().strip().rpartition("\n")[2]
    metrics["memory"] = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    if os.waitstatus_to_exitcode(status) != expected_exit_code:
        metrics["failure"] = f"FAILED: {last_line[:200]}"
    return metrics, last_line


def measure_code(code, directory):
    return measure_process(["-c", f"import speed; {code}"], directory)


def measure_job(name, job, target, directory, interfaces, since=0.0):
    if job in COMMANDS and "command" in interfaces:
        arguments = ["-m", "pipelines", *COMMANDS[job].format(since=since).split()]
        metrics, _ = measure_process(arguments, directory, expected_exit_code=2 if job == "error" else 0)
        if job in CHECKED_JOBS and "failure" not in metrics:
            code = "import pipelines; print(speed.check_result(pipelines.load('out')))"
            _, metrics["check"] = measure_code(code, directory)
        print_row(name, "command", metrics, target)
    if job not in ("help", "error") and ("python" in interfaces or job not in COMMANDS):
        metrics, last_line = measure_code(f"speed.measure_python_call({job!r}, {since})", directory)
        if "failure" not in metrics:
            metrics = {"memory": metrics["memory"]} | json.loads(last_line)
        print_row(name, "Python", metrics, target)


def print_row(name, interface, metrics, target):
    cpu_seconds = f"{metrics['cpu']:.2f}" if "cpu" in metrics else ""
    check = metrics.get("failure") or metrics.get("check", "")
    cells = [name, interface, f"{metrics['wall']:.2f}", cpu_seconds, f"{metrics['memory']:.0f}", target, check]
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true", help="shrink or skip the large cases")
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases whose names match")
    parser.add_argument("--via", choices=["command", "python"], help="one interface only, where a feature has both")
    parser.add_argument("--keep", type=Path, metavar="DIRECTORY", help="leave each case's files here")
    options = parser.parse_args()
    interfaces = [options.via] if options.via else ["command", "python"]
    print("| Work | Interface | Wall, s | CPU, s | Peak, MB | Target | Check |\n|---|---|---|---|---|---|---|")
    for case in CASES:
        if not re.search(options.only, case.name) or (options.small and case.small_arguments is None):
            continue
        generator = (case.generator[0], *case.small_arguments) if options.small else case.generator
        name = case.name if generator == case.generator else f"{case.name}, shrunk to {case.small_arguments}"
        with tempfile.TemporaryDirectory(prefix=f"{case.job[:5]}-") as directory:
            metrics, _ = measure_code(f"speed.write_case_files(*{generator!r})", directory)
            if "failure" in metrics:
                sys.exit(metrics["failure"])
            measure_job(name, case.job, case.target, directory, interfaces)
            if case.measures_result_jobs:
                for job, target in RESULT_JOB_TARGETS.items():
                    measure_job(f"… {job}", job, target, directory, interfaces, case.since)
            if options.keep:
                shutil.copytree(directory, options.keep / re.sub(r"\W+", "-", case.name), dirs_exist_ok=True)


if __name__ == "__main__":
    main()
