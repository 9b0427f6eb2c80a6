"""PEtab's own test cases and published problems, compared with pyPESTO. Needs ../shared.

python benchmarks/petab.py cases
python benchmarks/petab.py nominal [NAME...]
python benchmarks/petab.py export [NAME...]
python benchmarks/petab.py fit --log FILE [--peer PYTHON] [--seeds N] [--seconds 200] [NAME...]

`fit` gives each tool a copy of each problem with the nominal values of the estimated parameters blanked, a new process,
one thread and the same CPU seconds. Each fit appends a line to the log, and fits in the log are skipped.
PYTHON has `pypesto[fides,petab]` and `amici`. Either tool is stopped at the target, unless --whole is given.
"""

import argparse
import csv
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

if __name__ == "__main__":
    sys.path.remove(str(Path(__file__).resolve().parent))  # or this file would shadow the petab package

PETAB_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "petab"
# Negative log-posteriors: at the nominal values by AMICI 1.0.1, and the lower of that and the best that pyPESTO found.
REFERENCES = {
    "Armistead": (-301.916, -301.92),
    "Bachmann": (-419.129, -419.13),
    "Blasi": (-642.827, -1090.56),
    "Boehm": (138.222, 138.22),
    "Brannmark": (141.889, 141.89),
    "Bruno": (-46.688, -46.69),
    "Elowitz": (-63.203, -63.20),
    "Fiedler": (-58.584, -58.58),
    "Giordano": (287.628, -3484.08),
    "Liu": (918.737, 751.66),
    "Liu-amended": (723.357, 723.36),  # the one on which both tools have the same objective: see `copy_problem`
    "Okuonghae": (470490.349, 373.58),
    "Perelson": (432.039, 222.28),
    "Raia": (346.090, 345.31),
    "Sneyd": (-319.792, -319.79),
}
TARGET_TOLERANCE = 0.5  # a fit has reached the target if its objective exceeds it by less than this


def is_published(name):
    """Return False for an amended variant of a problem."""
    return "-" not in name


def get_problem_path(name):
    (directory,) = (PETAB_DIRECTORY / "problems").glob(f"{name.partition('-')[0]}_*")
    return directory / f"{directory.name}.yaml"


def compute_negative_log_posterior(result):
    return -result.log_likelihood - (result.log_prior or 0.0)


def evaluate_test_cases(version):
    """Return "right", "WRONG", or "refused" with the reason, for each of the format's test cases."""
    import yaml

    import ratelaw

    verdicts = {}
    for path in sorted((PETAB_DIRECTORY / "cases" / version).glob("*/_????.yaml")):
        solution = yaml.safe_load(path.with_stem(f"{path.stem}_solution").read_text())
        try:
            difference = abs(ratelaw.fit(path, evaluate=True).log_likelihood - solution["llh"])
            verdicts[path.parent.name] = "right" if difference < solution["tol_llh"] else "WRONG"
        except ratelaw.InputError as error:
            verdicts[path.parent.name] = f"refused: {str(error).split(': ', 1)[1]}"
    return verdicts


def check_test_cases():
    for version in ("v1", "v2"):
        verdicts = evaluate_test_cases(version)
        failures = [f"{name} {verdict}" for name, verdict in verdicts.items() if verdict != "right"]
        print(f"{version}: {len(verdicts) - len(failures)} of {len(verdicts)} right", *failures, sep="\n    ")


def check_nominal_values(names):
    import ratelaw

    for name in filter(is_published, names):
        cost, expected = (
            compute_negative_log_posterior(ratelaw.fit(get_problem_path(name), evaluate=True)),
            REFERENCES[name][0],
        )
        verdict = "agrees" if abs(cost - expected) <= max(0.05, 1e-4 * abs(expected)) else "DIFFERS"
        print(f"{name:<10} {cost:12.3f}  AMICI {expected:12.3f}  {verdict}")


def check_sbml_round_trip(names):
    """Export the longest run at the nominal values as SBML, import it again, and compare the two simulations."""
    import numpy as np
    import pandas as pd

    import ratelaw

    for name in filter(is_published, names):
        result = ratelaw.fit(get_problem_path(name), evaluate=True)
        run = max(result.runs, key=lambda run: np.ptp(run.times))
        times = np.linspace(0, np.ptp(run.times) or 1, 23)
        original = result.simulate(run.times[0] + times, run=run.name).bands
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "export.xml").write_text(result.export("sbml", run.name), encoding="utf-8")
            model = ratelaw.import_model(Path(directory, "export.xml"), Path(directory, "imported")).model
            imported = ratelaw.fit(pd.DataFrame({"time": times, min(run.states): 1.0}), model, evaluate=True).curves
        errors = [
            np.abs(imported[state].value - original[state].value).max() / (np.abs(original[state].value).max() or 1)
            for state in run.states
        ]
        print(f"{name:<10} {max(errors):.1e} of a state's peak")


def copy_problem(name, directory):
    """Copy a problem without the nominal values of its estimated parameters, and return the path of its YAML file.

    An amended copy also has no initial assignment to a variable that every condition sets. In PEtab the condition
    takes precedence, but AMICI 1.0.1 keeps the assignment, so that Liu's control condition also receives the virus.
    """
    import libsbml
    import yaml

    problem_directory = Path(
        shutil.copytree(get_problem_path(name).parent, directory / "problem", copy_function=shutil.copyfile)
    )
    problem_directory.chmod(0o700)
    manifest = yaml.safe_load((problem_directory / get_problem_path(name).name).read_text())
    (files,) = manifest["problems"]

    def read_rows(file):
        return list(csv.DictReader((problem_directory / file).read_text(encoding="utf-8").splitlines(), delimiter="\t"))

    rows, conditions = read_rows(manifest["parameter_file"]), read_rows(files["condition_files"][0])
    with (problem_directory / manifest["parameter_file"]).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter="\t")
        writer.writeheader()
        writer.writerows(row | {"nominalValue": ""} if row["estimate"] == "1" else row for row in rows)
    if name.endswith("-amended"):
        document = libsbml.readSBMLFromFile(str(problem_directory / files["sbml_files"][0]))
        for column in conditions[0]:
            if all(row[column] for row in conditions):
                document.getModel().removeInitialAssignment(column)
        libsbml.writeSBMLToFile(document, str(problem_directory / files["sbml_files"][0]))
    return problem_directory / get_problem_path(name).name


def get_cpu_seconds():
    """Return the CPU seconds of this process and its terminated children, such as a compiler."""
    return time.process_time() + sum(os.times()[2:4])


def run_ratelaw(path, seed, seconds, target, whole):
    import ratelaw
    from pinn import stages
    from pinn.estimation.interfaces import Hyperparameters, InitialGuess

    run_multistart, found = stages.run_multistart, {"reached_s": None}

    def run_timed_multistart(solver, problem, *arguments):
        if "setup_s" not in found:
            guess = InitialGuess(Hyperparameters(problem.observations.build_initial_noise()))
            solver.minimize(problem, guess, max_step_count=0).predicted  # noqa: B018  (it compiles the model)
            found["setup_s"] = get_cpu_seconds()
        return run_multistart(solver, problem, *arguments)

    def record_progress(stage, _):
        if stage.startswith("Starts"):
            found["starts"] = int(stage.split()[1].rstrip(","))
            if (
                found["reached_s"] is None
                and -float(stage.split()[-1]) < target + TARGET_TOLERANCE
                and get_cpu_seconds() < seconds
            ):
                found["reached_s"] = get_cpu_seconds()
            if get_cpu_seconds() > seconds or (found["reached_s"] and not whole):
                raise KeyboardInterrupt  # at which a fit concludes with its best so far

    stages.run_multistart = run_timed_multistart
    try:
        result = ratelaw.fit(path, seed=seed, progress=record_progress)
    except ratelaw.FailedFit as failure:
        result = failure.result
    if (
        compute_negative_log_posterior(result) >= target + TARGET_TOLERANCE
    ):  # the search scores at a looser tolerance than the answer
        found["reached_s"] = None
    return found | {
        "best": compute_negative_log_posterior(result),
        "status": result.status,
        "adequacy": result.adequacy,
    }


def run_pypesto(path, seed, seconds, target, use_whole_budget):
    """Fit as pyPESTO documents: AMICI's forward sensitivities, Fides, and initial guesses drawn within the bounds."""
    import logging

    import numpy as np
    import petab.v1 as petab
    from pypesto.optimize import FidesOptimizer, minimize
    from pypesto.petab import PetabImporter

    logging.disable(logging.CRITICAL)
    tables = petab.Problem.from_yaml(str(path))
    if petab.lint.measurement_table_has_timepoint_specific_mappings(tables.measurement_df, True, False):
        petab.flatten_timepoint_specific_output_overrides(tables)
    problem = PetabImporter(tables, output_folder=str(path.parent / "model")).create_problem()
    measurement = {"setup_s": get_cpu_seconds(), "reached_s": None, "best": float("inf"), "starts": 0}
    np.random.seed(seed)
    # The time budget starts after compilation.
    while (remaining_seconds := measurement["setup_s"] + seconds - get_cpu_seconds()) > 0 and (
        use_whole_budget or not measurement["reached_s"]
    ):
        optimizer = FidesOptimizer(options={"maxiter": 1000, "maxtime": 2 * remaining_seconds}, verbose=0)
        cost = float(minimize(problem, optimizer, n_starts=1, progress_bar=False).optimize_result.fval[0])
        measurement |= {"best": min(measurement["best"], cost), "starts": measurement["starts"] + 1}
        if measurement["reached_s"] is None and cost < target + TARGET_TOLERANCE:
            measurement["reached_s"] = get_cpu_seconds()
    return measurement


def run_task(name, seed, tool, python, seconds, use_whole_budget):
    """Fit one problem in a new process of the interpreter `python`, and return its measurements."""
    search_path = os.pathsep.join([str(Path(python).parent), os.environ["PATH"]])  # for AMICI's swig
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PATH": search_path}
    with tempfile.TemporaryDirectory() as directory:
        task = [tool, str(copy_problem(name, Path(directory))), seed, seconds, REFERENCES[name][1], use_whole_budget]
        command = [python, __file__, "--task", json.dumps(task)]
        process = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=directory)
    if process.returncode:
        sys.exit(f"{tool} failed on {name} with seed {seed}:\n{process.stderr[-2000:]}")
    return json.loads(process.stdout.splitlines()[-1])


def run_fits(options):
    entries = [json.loads(line) for line in options.log.read_text().splitlines()] if options.log.exists() else []
    measurements = {(entry["name"], entry["seed"], entry["tool"]): entry for entry in entries}
    interpreters = {"ratelaw": sys.executable}
    if options.peer:
        interpreters["pypesto"] = options.peer
    for seed, name, tool in itertools.product(range(options.seeds), options.names, interpreters):
        if (name, seed, tool) in measurements:
            continue
        measurement = run_task(name, seed, tool, interpreters[tool], options.seconds, options.whole)
        measurements[name, seed, tool] = {"name": name, "seed": seed, "tool": tool} | measurement
        with options.log.open("a") as file:
            print(json.dumps(measurements[name, seed, tool]), file=file)
    print_report(measurements)


def print_report(measurements):
    """`measurements` maps (name, seed, tool) to an entry of the log."""
    print(f"{'':<10} seed {'tool':<8} {'best':>10} {'starts':>6} {'set-up':>7} {'reached':>8} {'whole':>6}  (CPU s)")
    for (name, seed, tool), entry in sorted(measurements.items()):
        reached = "missed" if entry["reached_s"] is None else f"{entry['reached_s']:.1f}"
        times = f"{entry['setup_s']:7.1f} {reached:>8} {entry['whole_s']:6.1f}"
        print(f"{name:<10} {seed:4} {tool:<8} {entry['best']:10.2f} {entry['starts']:6} {times}")
    for tool in sorted({entry["tool"] for entry in measurements.values()}):
        entries = [entry for entry in measurements.values() if entry["tool"] == tool and is_published(entry["name"])]
        print(f"{tool} reached {sum(entry['reached_s'] is not None for entry in entries)} of {len(entries)}")

    pairs = []
    for (name, seed, tool), entry in measurements.items():
        peer_entry = measurements.get((name, seed, "pypesto"), {})
        # On Liu the two tools have different objectives.
        if tool == "ratelaw" and name != "Liu" and entry["reached_s"] and peer_entry.get("reached_s"):
            pairs.append((entry, peer_entry))
    if not pairs:
        return
    for label, includes_setup in (("with", True), ("without", False)):
        times = [[entry["reached_s"] - (0 if includes_setup else entry["setup_s"]) for entry in pair] for pair in pairs]
        median, peer_median = map(statistics.median, zip(*times, strict=True))
        ratio = statistics.median(seconds / peer_seconds for seconds, peer_seconds in times)
        print(
            f"Over {len(pairs)} pairs, {label} set-up: medians {median:.2f} and {peer_median:.2f} s; "
            f"median ratio {ratio:.3f}"
        )


if __name__ == "__main__" and sys.argv[1:2] == ["--task"]:
    tool, path, *settings = json.loads(sys.argv[2])
    outcome = (run_ratelaw if tool == "ratelaw" else run_pypesto)(Path(path), *settings)
    print(json.dumps(outcome | {"whole_s": get_cpu_seconds()}))
elif __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=["cases", "nominal", "export", "fit"])
    parser.add_argument("names", nargs="*", default=list(REFERENCES))
    parser.add_argument("--log", type=Path, default=Path("petab.jsonl"))
    parser.add_argument("--peer", metavar="PYTHON")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=200.0)
    parser.add_argument("--whole", action="store_true")
    options = parser.parse_intermixed_args()
    if options.benchmark == "cases":
        check_test_cases()
    elif options.benchmark == "nominal":
        check_nominal_values(options.names)
    elif options.benchmark == "export":
        check_sbml_round_trip(options.names)
    else:
        run_fits(options)
