"""How often discovery finds the true equations, compared with other tools.

Results are appended to a file, so an interrupted run can resume.

    python -m benchmarks.discovery run builtin odebench kinetics --noise 0 0.01 0.05 --seeds 0 1
    python -m benchmarks.discovery run reactions mechanisms --noise 0.02   # `discover --reactions`, as a whole process
    python -m benchmarks.discovery table

A suite is a name, or the path of a JSON file in the same format.

The shared suites and their scoring module, `judge`, are read from ../shared/suites, and the others from systems/.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

import discover
import pipelines
from discover.symbolic.pysr.installation import require_installation

SUITE_DIRECTORY = Path(__file__).parents[2] / "shared" / "suites"
SHARED_SUITE_NAMES = (
    "odebench",
    "kinetics",
    "glycolysis",
    "nested",
    "biomodels",
    "biomodels-undecided",
    "attractors",
    "mechanisms",
)
SUITES = {name: SUITE_DIRECTORY / f"{name}.json" for name in SHARED_SUITE_NAMES}
SUITES |= {path.stem: path for path in sorted(Path(__file__).with_name("systems").glob("*.json"))}
SEARCHES = ("builtin", "auto", "pysr")
COMMAND_OPTIONS = {"command": [], "reactions": ["--reactions"]}
PEERS = {"pysindy": "pysindy", "weak": "weak", "plain-pysr": "pysr"}
KEY_FIELDS = ["method", "system", "noise", "seed"]

Record = dict[str, Any]


class Roles(NamedTuple):
    """The states of a simulated system that discovery is given as inputs, and those that it is not given."""

    inputs: list[str]
    unmeasured: list[str]


ALL_MEASURED = Roles([], [])


def load_judge() -> Any:
    sys.path.append(str(SUITE_DIRECTORY))
    return import_module("judge")


def load_suite(suite: str) -> dict[str, Any]:
    return json.loads(SUITES.get(suite, Path(suite)).read_text())


def load_systems(suite: str) -> list[tuple[Any, Roles]]:
    systems = []
    for entry in load_suite(suite)["systems"]:
        roles = Roles(entry.pop("inputs", []), entry.pop("unmeasured", []))
        systems.append((load_judge().System(**entry), roles))
    return systems


def evaluate_discovery(method: str, system: Any, noise: float, seed: int, roles: Roles = ALL_MEASURED) -> Record:
    """Run discovery on a simulated table, and return each equation's formula, its mark and whether it is exact."""
    judge = load_judge()
    data = judge.table(system, noise, seed).drop(columns=roles.unmeasured)
    data[roles.inputs] = judge.table(system)[roles.inputs]
    reactions = []
    if method in COMMAND_OPTIONS:
        result, seconds = run_command(data, COMMAND_OPTIONS[method])
        laws = {name: (result.equations[name], evidence.mark) for name, evidence in result.evidence.items()}
        reactions = [entry.reaction for entry in result.reactions]
    else:
        start_time = time.process_time()
        discovery = discover.equations(data, inputs=roles.inputs, search=method)
        seconds = time.process_time() - start_time
        laws = {discovery.symbols[name].name: (law.formula, law.mark) for name, law in discovery.laws.items()}
    states = list(system.equations)
    if roles.inputs:
        states = [state for state in states if state in data and state not in roles.inputs]
    formulas, marks = zip(*(laws.get(state, ("", "missing")) for state in states), strict=True)
    points = judge.probe_points(system)
    pairs = zip(states, formulas, strict=True)
    exact = [bool(judge.judge(system, state, str(formula), points).exact) for state, formula in pairs]
    outcome = {"exact": exact, "marks": marks, "seconds": round(seconds, 1), "formulas": list(map(str, formulas))}
    return outcome | {"reactions": reactions}


def run_command(data: pd.DataFrame, options: list[str]) -> tuple[pipelines.Result, float]:
    """Run `ratelaw discover` in a new process, and return its result and the wall-clock seconds."""
    with tempfile.TemporaryDirectory() as directory:
        table_path = Path(directory, "table.csv")
        data.to_csv(table_path, index=False)
        arguments = ["discover", str(table_path), "--search", "builtin", "--out", directory, *options]
        start_time = time.perf_counter()
        subprocess.run([sys.executable, "-m", "pipelines", *arguments], check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - start_time
        return pipelines.load(directory), seconds


def normalize_reaction(reaction: str) -> str:
    """Return 2A -> 2B for 2A -> A + B, which gives the same equations at twice the rate constant."""
    reactants, products = (side.split(" + ") for side in reaction.split(" -> "))
    if len(reactants) == len(products) == 2 and reactants[0] == reactants[1] and products.count(reactants[0]) == 1:
        products.remove(reactants[0])
        products *= 2
    return f"{' + '.join(sorted(reactants))} -> {' + '.join(sorted(products))}"


def run_peer(method: str, systems: list[Any], noise: float) -> Iterator[Record]:
    """Run the shared suite's script for another tool, which uses seed 0 and selects a model by BIC."""
    python, variables = [sys.executable], {}
    if method == "plain-pysr":
        installation = require_installation()
        python, variables = installation.command, installation.variables
    with tempfile.TemporaryDirectory() as directory:
        suite_path, script_path = Path(directory, "suite.json"), SUITE_DIRECTORY / "peers" / "run_discovery.py"
        suite_path.write_text(json.dumps({"systems": [asdict(system) for system in systems]}))
        command = [*python, str(script_path), PEERS[method], str(noise), str(suite_path)]
        options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=directory, env=os.environ | variables, **options) as process:
            for line in process.stdout or ():
                if line.startswith("{"):
                    entry = json.loads(line)
                    exact = list(map(bool, entry["chosen"]))
                    yield {"system": entry["system"], "exact": exact, "seconds": entry["cpu_s"]}


def load_records(results_path: Path) -> list[Record]:
    return [json.loads(line) for line in results_path.read_text().splitlines()] if results_path.exists() else []


def run_suites(
    method: str, suites: list[str], noise_levels: list[float], seeds: list[int], name_pattern: str, results_path: Path
) -> None:
    completed = {tuple(record[field] for field in KEY_FIELDS) for record in load_records(results_path)}
    results_path.parent.mkdir(parents=True, exist_ok=True)
    for seed, noise, suite in itertools.product(seeds, noise_levels, suites):
        if seed and (noise == 0 or method in PEERS):
            continue
        pending = [
            (system, roles)
            for system, roles in load_systems(suite)
            if re.search(name_pattern, system.name) and (method, system.name, noise, seed) not in completed
        ]
        if not pending:
            continue
        if method in PEERS:
            outcomes = run_peer(method, [system for system, _ in pending], noise)
        else:
            outcomes = (
                {"system": system.name, **evaluate_discovery(method, system, noise, seed, roles)}
                for system, roles in pending
            )
        for outcome in outcomes:
            if method == "reactions":
                expected, found = load_suite(suite)["reactions"][outcome["system"]], outcome["reactions"]
                outcome["true_reactions"] = {*map(normalize_reaction, expected)} == {*map(normalize_reaction, found)}
            record = {"method": method, "suite": suite, "noise": noise, "seed": seed, **outcome}
            with results_path.open("a") as file:
                file.write(json.dumps(record) + "\n")
            key = [record[field] for field in KEY_FIELDS]
            print(*key, all(outcome["exact"]), f"{outcome['seconds']} s", flush=True)


def print_summary(results_path: Path) -> None:
    runs = pd.DataFrame(load_records(results_path))
    is_scored_by_equation = runs.suite == "glycolysis"
    runs["suite"] = runs.suite.where(~is_scored_by_equation, runs.system)
    runs["correct"] = runs.exact.map(all).astype(int).where(~is_scored_by_equation, runs.exact.map(sum))
    runs["total"] = runs.exact.map(len).where(is_scored_by_equation, 1)
    groups = runs.groupby(["suite", "method", "noise", "seed"])
    scores = groups[["correct", "total"]].sum()
    scores["fraction"] = scores.correct / scores.total
    print("Systems with every equation exact (glycolysis: equations), and CPU seconds excluding PySR's worker")
    print(scores.join(groups.seconds.agg(["median", "max"])).round(2).to_string())

    if "true_reactions" in runs:
        print("\nSystems with the true reactions")
        print(runs.dropna(subset="true_reactions").groupby(["suite", "noise", "seed"]).true_reactions.sum().to_string())

    equations = runs.dropna(subset="marks").explode(["exact", "marks"]).astype({"exact": bool})
    equations["supported"] = equations.marks == "supported"
    equations["both"] = equations.supported & equations.exact
    counts = equations.groupby(["method", "suite", "noise"])[["supported", "exact", "both"]].sum()
    counts = counts.assign(precision=counts.both / counts.supported, recall=counts.both / counts.exact)
    print("\nEquations marked supported")
    print(counts.round(3).to_string())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--results", type=Path, default=Path("build/discovery.jsonl"))
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("table")
    run_parser = commands.add_parser("run")
    run_parser.add_argument("method", choices=[*SEARCHES, *COMMAND_OPTIONS, *PEERS])
    run_parser.add_argument("suites", nargs="+", help=", ".join(SUITES))
    run_parser.add_argument("--noise", nargs="+", type=float, default=[0.0, 0.01, 0.05])
    run_parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    run_parser.add_argument("--only", default="", metavar="REGEX", help="select the systems whose names match")
    options = parser.parse_args()
    if options.command == "run":
        run_suites(options.method, options.suites, options.noise, options.seeds, options.only, options.results)
    else:
        print_summary(options.results)


if __name__ == "__main__":
    main()
